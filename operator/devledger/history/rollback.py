"""Detects that a node's DeviceHistory has been set back, as by a restore from a backup, and undoes that.

A restored history lacks the holds that were added after the backup, and still claims to be complete. Nothing in the
cluster shows that, so the agent compares the stored history with the last version that it has seen.
"""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import TypeVar

from devledger.api import limits
from devledger.api.kinds import DeviceHistory, Outage, PastHold
from devledger.api.status import Assignment
from devledger.history.buffer import (
    complete_since,
    find_last_activity,
    identify_hold,
    with_changes,
    with_holds,
    with_outages,
)
from devledger.history.cordon_log import with_cordon_events
from devledger.history.outcomes import Outcome

HoldT = TypeVar("HoldT", bound=Assignment)


def was_rolled_back(stored: DeviceHistory, last_seen: DeviceHistory) -> bool:
    """Returns whether the stored history lacks something that it had, and has not dropped to make room."""
    if (stored.sequence or 0) < (last_seen.sequence or 0):
        return True
    if _list_change_keys(stored)[-1:] < _list_change_keys(last_seen)[-1:]:
        return True
    if with_outages(stored, last_seen.outages).outages != stored.outages:
        return True
    if _lacks_latest_cordon_event(stored, last_seen):
        return True
    # The sequence is not enough, since the operator may have added a lost node's holds after the restore.
    # Those are also the only holds that it ever takes back.
    return any(hold.outcome != Outcome.NODE_LOST for hold in _find_unaccounted(last_seen.holds, stored))


def undo_rollback(stored: DeviceHistory, last_seen: DeviceHistory, running: Iterable[Assignment]) -> DeviceHistory:
    """Returns the history with the entries of both versions. `running` are the node's running holds.

    It builds on `last_seen`, so that no sequence number which a reader has copied is given to another hold.
    """
    running_keys = {identify_hold(hold) for hold in running}
    kept_holds = _without_wrongly_lost(last_seen.holds, running_keys)
    history = last_seen.replace(metadata=stored.metadata, holds=kept_holds, node_gone_at=stored.node_gone_at)

    added_holds = _without_wrongly_lost(stored.holds, running_keys)
    all_keys = {identify_hold(hold) for hold in (*kept_holds, *added_holds)}
    if len(all_keys) > limits.HISTORY_HOLDS:
        # The holds that have been dropped since the backup must not push newer ones out.
        added_holds = _find_unaccounted(added_holds, history)
    history = with_holds(history, added_holds, gap_until=complete_since(stored))
    history = with_cordon_events(history, stored.cordon_log)
    return with_changes(with_outages(history, stored.outages), stored.changes)


def repair_without_copy(
    stored: DeviceHistory, recorded: Iterable[Assignment], unknown_until: datetime | None
) -> DeviceHistory:
    """Repairs a history that may have been set back, for an agent that has lost its last version of it.

    `recorded` are the ended holds that the agent remembers having written. It no longer knows of those that ended up to
    `unknown_until`. If the history stops before then, the rest becomes an outage. No missing hold began before the
    backup was taken, because the inventory in that backup has the holds that were running.
    """
    last_activity = find_last_activity(stored)
    history = with_holds(stored, _find_unaccounted(recorded, stored))
    if last_activity and unknown_until and last_activity < unknown_until:
        history = with_outages(history, [Outage(since=last_activity, until=unknown_until)])
    return history


def _find_unaccounted(holds: Iterable[HoldT], history: DeviceHistory) -> list[HoldT]:
    """Returns the holds that the history does not list, although it claims to be complete at their ends."""
    listed_keys = {identify_hold(hold) for hold in history.holds}
    start = complete_since(history)
    unaccounted = []
    for hold in holds:
        is_before_start = start and hold.ended_at and hold.ended_at <= start
        if not is_before_start and identify_hold(hold) not in listed_keys:
            unaccounted.append(hold)
    return unaccounted


def _without_wrongly_lost(holds: Iterable[PastHold], running_keys: Collection[object]) -> list[PastHold]:
    """Leaves out the holds that were given up with their node, but still run."""
    return [hold for hold in holds if hold.outcome != Outcome.NODE_LOST or identify_hold(hold) not in running_keys]


def _lacks_latest_cordon_event(stored: DeviceHistory, last_seen: DeviceHistory) -> bool:
    restored = with_cordon_events(stored, last_seen.cordon_log[-1:])
    return restored.cordon_log != stored.cordon_log


def _list_change_keys(history: DeviceHistory) -> list[tuple[object, ...]]:
    return [(change.time, change.sequence) for change in history.changes]
