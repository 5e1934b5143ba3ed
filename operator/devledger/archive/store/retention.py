"""Deletes old holds and changes, in batches, so that a copy never waits long for the write lock.

The time before which rows have been deleted is the horizon. It is stored as the one row of `lapses` that has no node,
so answers report it like any other period whose holds may be missing.
"""

from datetime import datetime

from sqlalchemy import Connection, exists, func, select, tuple_

from devledger.archive.store import rows
from devledger.archive.store.schema import RUNNING, changes, cursors, devices, holds, lapses, to_seconds, uses

_NO_HORIZON = -RUNNING
_SELECT_HORIZON = select(func.coalesce(func.max(lapses.c.until), _NO_HORIZON)).where(lapses.c.node.is_(None))


def read_horizon(connection: Connection) -> int:
    """Returns the horizon in seconds since the epoch. It never moves back: a longer retention restores nothing."""
    return int(connection.execute(_SELECT_HORIZON).scalar_one())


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
    connection.execute(devices.delete().where(~is_used))
    last_activity = func.coalesce(cursors.c.last_end, cursors.c.complete_since)
    connection.execute(cursors.delete().where(last_activity < cutoff))
