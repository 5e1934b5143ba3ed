import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api import limits
from devledger.api.kinds import DeviceHistory
from devledger.api.status import Change
from devledger.history.buffer import complete_since, count_for_one_write, with_changes, with_holds
from tests.unit.ledger.builders import at, ended, hold

EMPTY = DeviceHistory(metadata={"name": "node-1"}, complete_since=at(-5))


def past(number, ids=("A",)):
    return ended(hold(f"job-{number}", ids=ids), number).assignment


@given(st.lists(st.integers(0, 30)), st.lists(st.integers(0, 30)))
def test_a_history_has_each_hold_once_oldest_first_however_often_it_is_recorded(first, second):
    once = with_holds(with_holds(EMPTY, map(past, first)), map(past, second))
    assert [each.pod for each in once.holds] == [f"job-{number}" for number in sorted({*first, *second})]
    assert with_holds(once, map(past, first)) == once
    assert (once.count, complete_since(once)) == (len(once.holds), at(-5))


def test_a_history_keeps_its_newest_holds_and_says_from_when_it_is_whole():
    kept = with_holds(EMPTY, map(past, range(limits.HISTORY_HOLDS + 3)))
    assert (kept.count, kept.holds[0].pod, kept.complete_since) == (limits.HISTORY_HOLDS, "job-3", at(2))


def test_a_history_of_large_holds_fits_in_one_object():
    ids = [f"{number:063}" for number in range(100)]
    kept = with_holds(EMPTY, (past(number, ids) for number in range(150)))
    assert kept.holds[-1].pod == "job-149"
    assert len(kept.model_dump_json(exclude_defaults=True)) < 1.5 * 2**20


def test_a_true_end_replaces_an_estimate_and_not_the_other_way():
    estimate, true = past(7), past(7).replace(ended_at=at(9), end_estimated=False)
    for order in ((estimate, true), (true, estimate)):
        assert [each.ended_at for each in with_holds(EMPTY, order).holds] == [at(9)]


@pytest.mark.parametrize(
    ("said", "holds", "since"), [(None, 3, 0), (at(-5), limits.HISTORY_HOLDS, -5), (at(-5), 3, -5)]
)
def test_a_stored_history_that_does_not_say_is_complete_from_its_oldest_hold(said, holds, since):
    history = with_holds(EMPTY, map(past, range(holds))).replace(complete_since=said)
    assert complete_since(history) == at(since)


def test_each_new_or_corrected_hold_gets_the_next_sequence_and_an_earlier_releases_none():
    released = DeviceHistory(metadata={"name": "node-1"}, holds=[past(1).to_json()])
    corrected = past(3).replace(end_estimated=False)
    history = with_holds(with_holds(released, [past(1), past(3), past(2)]), [corrected, past(2)])
    assert [(each.pod, each.sequence) for each in history.holds] == [("job-1", None), ("job-2", 2), ("job-3", 3)]
    assert history.sequence == 3


def test_a_loss_leaves_out_one_sequence_however_often_it_is_told():
    history = with_holds(with_holds(with_holds(EMPTY, [past(1)]), [past(3)], at(2)), [past(4)], at(2))
    assert [each.sequence for each in history.holds] == [1, 3, 4]


def test_a_hold_that_comes_late_to_a_full_history_is_listed_all_the_same():
    history = with_holds(with_holds(EMPTY, map(past, range(10, 10 + limits.HISTORY_HOLDS))), [past(1)])
    assert ([each.pod for each in history.holds[:2]], complete_since(history)) == (["job-1", "job-11"], at(10))


@pytest.mark.parametrize(("holds", "devices"), [(1200, 1), (200, 100)])
def test_a_backlog_comes_in_steps_of_which_every_second_shows_each_hold(holds, devices):
    backlog = [past(number, [f"{each:063}" for each in range(devices)]) for number in range(holds)]
    versions = [EMPTY]
    while backlog:
        step, _ = count_for_one_write(backlog, [])
        versions.append(with_holds(versions[-1], backlog[:step]))
        del backlog[:step]
    copied = {each.sequence for version in (*versions[::2], versions[-1]) for each in version.holds}
    assert copied == set(range(1, holds + 1))


def change(sequence, seconds, holders=0):
    pods = [f"team/{number:060}" for number in range(holders)]
    return Change(sequence=sequence, time=at(seconds), type="DeviceRemoved", device="A", message="gone", holders=pods)


def test_a_history_has_each_change_once_also_where_the_sequence_has_started_again():
    history = with_changes(with_changes(EMPTY, [change(1, 0), change(2, 0)]), [change(2, 0), change(1, 9)])
    assert history.changes == [change(1, 0), change(2, 0), change(1, 9)]


@pytest.mark.parametrize(("holders", "kept"), [(0, limits.HISTORY_CHANGES), (100, 28)])
def test_a_history_keeps_its_newest_changes_within_their_number_and_size(holders, kept):
    history = with_changes(EMPTY, (change(number, number, holders) for number in range(300)))
    assert [each.sequence for each in history.changes] == list(range(300 - kept, 300))
