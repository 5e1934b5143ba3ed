"""What the archive says of the time before a node joined, and of the histories that the operator has deleted."""

import pytest

from devledger.api import names
from devledger.history.filters import Filter
from devledger.history.recent import RecentTier
from tests.unit.archive.store.builders import NODE, at, history, hold, lapses


@pytest.mark.parametrize(
    ("joined_at", "until", "is_marked"),
    [(at(100), at(100), False), (at(100), at(101), True), (at(100), None, True), (None, at(50), True)],
)
async def test_both_tiers_miss_nothing_of_a_node_before_it_joined(store, joined_at, until, is_marked):
    joined = history(hold("train", 120, 130), whole_from=110, node_joined_at=joined_at)
    wanted = Filter(since=at(0), until=until)
    store.copy_history(joined)
    recent = RecentTier(wanted)
    recent.add(NODE, [joined])
    archived = store.coverage(wanted, at(200)).lapses
    assert bool(archived) == is_marked
    assert archived == (await recent.coverage(wanted)).lapses


async def test_a_node_that_takes_the_name_of_an_earlier_one_has_not_just_joined(store):
    earlier = history(hold("train", 0, 5), node_joined_at=at(-2))
    later = history(uid="second", whole_from=110, node_joined_at=at(100))
    wanted = Filter(since=at(0), until=at(50))
    recent = RecentTier(wanted)
    recent.add(NODE, [earlier, later])
    store.copy_history(earlier)
    store.copy_history(later)
    assert [period.until for period in (await recent.coverage(wanted)).lapses] == [at(110)]
    assert lapses(store, since=at(0), until=at(50)) == [(NODE, at(-1), at(110))]


@pytest.mark.parametrize("was_copied", [True, False])
def test_an_expired_history_is_a_gap_only_if_the_archive_never_copied_it(store, was_copied):
    if was_copied:
        store.copy_history(history(hold("train", 0, 5)))
    for _ in range(2):
        store.copy_history(history(node=names.EXPIRED_HISTORIES, whole_from=5, last_expired_node=NODE))
    expected = [] if was_copied else [(names.EXPIRED_HISTORIES, None, at(5))]
    assert lapses(store, since=at(0)) == lapses(store, since=at(0), node=NODE) == expected
