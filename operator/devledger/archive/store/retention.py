"""Forgets what is old, a little at a time. One lapse of all nodes stands for what is forgotten."""

from datetime import datetime

from sqlalchemy import Connection, exists, func, select, tuple_

from devledger.archive.store import rows
from devledger.archive.store.schema import RUNNING, changes, cursors, devices, holds, lapses, seconds, uses

_HORIZON = select(func.coalesce(func.max(lapses.c.until), -RUNNING)).where(lapses.c.node.is_(None))


def horizon(connection: Connection) -> int:
    """What ended before this is forgotten. A longer retention brings nothing back, so it only rises."""
    return int(connection.execute(_HORIZON).scalar_one())


def prune(connection: Connection, before: datetime, most: int) -> int:
    limit = seconds(before)
    old = connection.scalars(select(holds.c.id).where(holds.c.ended_at < limit).limit(most)).all()
    rows.delete(connection, old)
    old_changes = select(*changes.primary_key).where(changes.c.time < limit).limit(most - len(old)).correlate(None)
    deleted = connection.execute(changes.delete().where(tuple_(*changes.primary_key).in_(old_changes)))
    count = len(old) + deleted.rowcount
    if count or connection.scalar(select(exists().where(lapses.c.until < limit))):
        until = max(limit, horizon(connection))
        connection.execute(lapses.delete().where(lapses.c.until <= until))
        rows.insert(connection, lapses, [{"until": until}])
    if count < most:
        connection.execute(devices.delete().where(~exists().where(uses.c.device_id == devices.c.id)))
        connection.execute(cursors.delete().where(func.coalesce(cursors.c.last_end, cursors.c.complete_since) < limit))
    return count
