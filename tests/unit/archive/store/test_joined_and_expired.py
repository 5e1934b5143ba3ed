"""What the archive says of the time before a node joined, and of the histories that the operator has deleted."""

import pytest

from devledger.api import limits, names
from devledger.api.kinds import Outage
from devledger.history.buffer import with_outages
from devledger.history.filters import Filter
from devledger.history.recent import RecentTier
from tests.unit.archive.store.builders import NODE, at, history, hold, lapses


@pytest.mark.parametrize(
    ("since", "until", "is_marked"), [(0, 100, False), (0, 101, True), (105, 106, True), (111, 200, False)]
)
async def test_an_outage_marks_only_the_periods_that_overlap_it_in_both_tiers(store, since, until, is_marked):
    with_outage = history(hold("train", 120, 130), outages=[Outage(since=at(100), until=at(110))])
    wanted = Filter(since=at(since), until=at(until))
    store.copy_history(with_outage)
    store.copy_history(with_outage)
    recent = RecentTier(wanted)
    recent.add(NODE, [with_outage, with_outage])
    archived = store.coverage(wanted, at(200)).lapses
    assert [(period.since, period.until) for period in archived] == ([(at(100), at(110))] if is_marked else [])
    assert archived == (await recent.coverage(wanted)).lapses


def test_the_archive_keeps_outages_apart_that_a_full_history_has_joined(store):
    outages = [Outage(since=at(10 * number), until=at(10 * number + 1)) for number in range(limits.HISTORY_OUTAGES + 1)]
    full = with_outages(history(), outages[:-1])
    overfull = with_outages(full, outages[-1:])
    assert overfull.outages == [Outage(since=at(0), until=at(11)), *outages[2:]]
    store.copy_history(full)
    store.copy_history(overfull)
    assert len(lapses(store, since=at(0))) == len(outages)
    assert lapses(store, since=at(3), until=at(8)) == []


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
