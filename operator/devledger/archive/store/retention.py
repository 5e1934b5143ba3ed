"""Deletes old holds and changes, in batches, so that a copy never waits long for the write lock.

The time before which rows have been deleted is the horizon. It is stored as the one row of `lapses` that has neither
a node nor a start, so answers report it like any other period whose holds may be missing. The copier refuses what ended
before the horizon, because a quiet node's history would otherwise bring back what was pruned.
"""

from datetime import datetime

from sqlalchemy import Connection, exists, func, select, tuple_

from devledger.archive.store import rows
from devledger.archive.store.schema import RUNNING, changes, cursors, devices, holds, lapses, listings, to_seconds, uses

_NO_HORIZON = -RUNNING
_HORIZON_SLACK_SECONDS = 3600  # The clocks of two archives that share a database differ a little.
_CONCERNS_ALL_NODES = lapses.c.node.is_(None)
_SELECT_HORIZON = select(func.coalesce(func.max(lapses.c.until), _NO_HORIZON)).where(
    _CONCERNS_ALL_NODES, lapses.c.since.is_(None)
)


def read_horizon(connection: Connection) -> int:
    """Returns the horizon in seconds since the epoch."""
    return int(connection.execute(_SELECT_HORIZON).scalar_one())


def move_horizon_back(connection: Connection, before: datetime, now: datetime) -> bool:
    """Moves a horizon that is later than `before` back to that time, and returns whether there was one.

    Such a horizon comes from a clock that was ahead, or from a shorter retention. The period that it covered stays
    marked as incomplete, up to the present. Each history is read from its start at its next copy.
    """
    cutoff = to_seconds(before)
    if read_horizon(connection) <= cutoff + _HORIZON_SLACK_SECONDS:
        return False
    pruned_until = connection.execute(select(func.max(lapses.c.until)).where(_CONCERNS_ALL_NODES)).scalar_one()
    connection.execute(lapses.delete().where(_CONCERNS_ALL_NODES))
    horizon = {"since": None, "until": cutoff}
    pruned_early = {"since": cutoff, "until": min(pruned_until, to_seconds(now))}
    rows.insert(connection, lapses, [horizon, pruned_early])
    connection.execute(cursors.update().values(history_uid=None))
    return True


def prune(connection: Connection, before: datetime, batch_size: int) -> int:
    """Deletes at most `batch_size` holds and changes that ended before that time, and returns how many."""
    cutoff = to_seconds(before)
    deleted = _delete_old_holds(connection, cutoff, batch_size)
    deleted += _delete_old_changes(connection, cutoff, batch_size - deleted)
    if deleted or _has_lapse_before(connection, cutoff):
        _advance_horizon(connection, cutoff)
    is_last_batch = deleted < batch_size
    if is_last_batch:
        _delete_unused_devices_and_cursors(connection, cutoff)
    return deleted


def _delete_old_holds(connection: Connection, cutoff: int, limit: int) -> int:
    hold_ids = connection.scalars(select(holds.c.id).where(holds.c.ended_at < cutoff).limit(limit)).all()
    rows.delete_records(connection, hold_ids)
    return len(hold_ids)


def _delete_old_changes(connection: Connection, cutoff: int, limit: int) -> int:
    old_keys = select(*changes.primary_key).where(changes.c.time < cutoff).limit(limit).correlate(None)
    return connection.execute(changes.delete().where(tuple_(*changes.primary_key).in_(old_keys))).rowcount


def _has_lapse_before(connection: Connection, cutoff: int) -> bool:
    return bool(connection.scalar(select(exists().where(lapses.c.until < cutoff))))


def _advance_horizon(connection: Connection, cutoff: int) -> None:
    """Stores the new horizon in place of the old one, and of all the nodes' lapses that it covers."""
    horizon = max(cutoff, read_horizon(connection))
    connection.execute(lapses.delete().where(lapses.c.until <= horizon))
    rows.insert(connection, lapses, [{"until": horizon}])


def _delete_unused_devices_and_cursors(connection: Connection, cutoff: int) -> None:
    is_used = exists().where(uses.c.device_id == devices.c.id)
    connection.execute(listings.delete().where(listings.c.until < cutoff))
    connection.execute(devices.delete().where(~is_used, devices.c.id.not_in(select(listings.c.device_id))))
    last_activity = func.coalesce(cursors.c.last_end, cursors.c.complete_since)
    connection.execute(cursors.delete().where(last_activity < cutoff))
