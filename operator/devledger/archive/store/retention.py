"""Forgets what is old, a little at a time."""

from datetime import datetime

from sqlalchemy import Connection, exists, func, select, tuple_

from devledger.archive.store import rows
from devledger.archive.store.schema import changes, devices, holds, lapses, seconds, uses


def prune(connection: Connection, before: datetime, most: int) -> int:
    horizon = seconds(before)
    old = connection.scalars(select(holds.c.id).where(holds.c.ended_at < horizon).limit(most)).all()
    rows.delete(connection, old)
    old_changes = select(*changes.primary_key).where(changes.c.time < horizon).limit(most - len(old)).correlate(None)
    count = (
        len(old) + connection.execute(changes.delete().where(tuple_(*changes.primary_key).in_(old_changes))).rowcount
    )
    if count or connection.scalar(select(exists().where(lapses.c.until < horizon))):
        _note(connection, horizon)
    if count < most:
        connection.execute(devices.delete().where(~exists().where(uses.c.device_id == devices.c.id)))
    return count


def _note(connection: Connection, horizon: int) -> None:
    """One lapse of all nodes stands for what is forgotten. A longer retention brings nothing back, so it only rises."""
    until = max(horizon, connection.scalar(select(func.max(lapses.c.until)).where(lapses.c.node.is_(None))) or horizon)
    connection.execute(lapses.delete().where(lapses.c.until <= until))
    rows.insert(connection, lapses, [{"until": until}])
