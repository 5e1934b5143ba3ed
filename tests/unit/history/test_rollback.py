import pytest

from devledger.api import limits
from devledger.history import outcomes
from devledger.history.buffer import with_changes, with_holds
from devledger.history.rollback import undo_rollback, was_rolled_back
from tests.unit.history.test_buffer import EMPTY, change, past

FULL = limits.HISTORY_HOLDS


def lost(number):
    return past(number).replace(end_estimated=True, **outcomes.NODE_LOST._asdict())


@pytest.mark.parametrize(("in_backup", "in_all"), [(0, 1), (3, 5), (FULL, FULL + 10), (10, 3 * FULL)])
def test_a_restored_history_becomes_what_it_was(in_backup, in_all):
    backup = with_holds(EMPTY, map(past, range(in_backup)))
    latest = with_holds(backup, map(past, range(in_backup, in_all)))
    assert was_rolled_back(backup, latest)
    assert undo_rollback(backup, latest, running=[]) == latest
    assert not was_rolled_back(latest, backup)


def test_hardware_changes_are_written_again_too():
    backup = with_changes(EMPTY, [change(1, 0)])
    latest = with_changes(backup, [change(2, 5)])
    assert was_rolled_back(backup, latest)
    assert undo_rollback(backup, latest, running=[]).changes == latest.changes


def test_holds_that_the_operator_adds_after_a_restore_do_not_hide_it():
    latest = with_holds(EMPTY, [past(1)])
    stored = with_holds(EMPTY, [lost(2), lost(3)])
    assert was_rolled_back(stored, latest)
    repaired = undo_rollback(stored, latest, running=[past(3).replace(ended_at=None)])
    assert [(hold.pod, hold.sequence) for hold in repaired.holds] == [("job-1", 1), ("job-2", 2)]


def test_a_lost_hold_that_the_operator_takes_back_is_no_rollback():
    with_lost = with_holds(EMPTY, [past(1), lost(2)])
    assert not was_rolled_back(with_lost.replace(holds=with_lost.holds[:1]), with_lost)
