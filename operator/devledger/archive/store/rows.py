"""A `HoldRecord` as rows of `holds`, `uses`, `devices` and `labels`, and back."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from sqlalchemy import Connection, RowMapping, Table, bindparam, func, select

from devledger.archive.store.schema import devices, escaped, holds, label_keys, labels, moment, seconds, uses
from devledger.history.records import DeviceUse, HoldRecord
from devledger.history.stored import DeviceFacts

Values = dict[str, Any]
"""A row, by the names of its columns."""


class DeviceKey(NamedTuple):
    """What tells the rows of one node's devices apart."""

    facts: DeviceFacts
    hardware_id: str

    @classmethod
    def of(cls, use: DeviceUse) -> "DeviceKey":
        return cls(DeviceFacts.of(use.resource, use), use.hardware_id)


DeviceIds = Mapping[DeviceKey, int]
"""The primary keys of one node's rows in `devices`."""

BATCH = 1000
"""How many IDs one statement names."""

IDS = bindparam("ids", expanding=True, type_=holds.c.id.type)
_FACTS = (
    devices.c.resource,
    devices.c.device,
    devices.c.model,
    devices.c.serial,
    devices.c.parent,
    devices.c.hardware_id,
)
_HOLDS = select(holds).where(holds.c.id.in_(IDS))
_USES = (
    select(uses, *_FACTS)
    .join(devices, devices.c.id == uses.c.device_id)
    .where(uses.c.hold_id.in_(IDS))
    .order_by(*uses.primary_key)
)
_LABELS = select(labels).where(labels.c.hold_id.in_(IDS)).order_by(*labels.primary_key)
_LAST_ID = {table: select(func.max(table.c.id)) for table in (holds, devices)}
_LABEL_KEYS = select(label_keys)
_DELETES = [column.table.delete().where(column.in_(IDS)) for column in (holds.c.id, uses.c.hold_id, labels.c.hold_id)]


class Entry(NamedTuple):
    """A record, and what `holds` notes of its origin."""

    record: HoldRecord
    digest: int | None = None
    vanished: bool = False


def _batches(ids: Sequence[int]) -> Iterable[Values]:
    return ({"ids": ids[start : start + BATCH]} for start in range(0, len(ids), BATCH))


def _period(row: RowMapping) -> Values:
    return {"started_at": moment(row["started_at"]), "ended_at": moment(row["ended_at"])}


def read(connection: Connection, ids: Sequence[int]) -> dict[int, HoldRecord]:
    found = {}
    for batch in _batches(ids):
        used: defaultdict[int, list[Values]] = defaultdict(list)
        for use in connection.execute(_USES, batch).mappings():
            containers = use["containers"] and json.loads(use["containers"])
            used[use["hold_id"]].append({**use, "id": use["device"], "containers": containers, **_period(use)})
        labelled: defaultdict[int, dict[str, str]] = defaultdict(dict)
        for hold_id, _, key, value in connection.execute(_LABELS, batch):
            labelled[hold_id][key] = value
        for hold in connection.execute(_HOLDS, batch).mappings():
            parts = {
                "pod_created_at": moment(hold["pod_created_at"]),
                "containers": json.loads(hold["containers"]),
                "restarts": hold["restarts"] or 0,
                "devices": list(dict.fromkeys(use["id"] for use in used[hold["id"]])),
                "uses": used[hold["id"]],
                "labels": labelled[hold["id"]],
            }
            found[hold["id"]] = HoldRecord.model_validate({**hold, **_period(hold), **parts})
    return found


def delete(connection: Connection, ids: Sequence[int]) -> None:
    for batch in _batches(ids):
        for statement in _DELETES:
            connection.execute(statement, batch)


def insert(connection: Connection, table: Table, rows: Sequence[Values]) -> None:
    """Each row may have further keys, and may lack those of columns that are to be NULL."""
    _insert_all(connection, {table: rows})


def _insert_all(connection: Connection, new: Mapping[Table, Sequence[Values]]) -> None:
    new = {table: rows for table, rows in new.items() if rows}
    if connection.dialect.name == "sqlite":
        for table, rows in new.items():
            connection.execute(table.insert(), rows)
    elif new:  # PostgreSQL's driver takes longer over a row or a statement than the server does.
        inserts = (
            f"into_{name} AS (INSERT INTO {name} SELECT * FROM json_populate_recordset(NULL::{name}, %s))"
            for name in (table.name for table in new)
        )
        connection.exec_driver_sql(f"WITH {', '.join(inserts)} SELECT", tuple(starmap(_as_json, new.items())))


def _as_json(table: Table, rows: Sequence[Values]) -> str:
    names = table.c.keys()
    return json.dumps(
        [{name: escaped(it) if isinstance(it := row.get(name), str) else it for name in names} for row in rows]
    )


def next_id(connection: Connection, table: Table) -> int:
    """Writers take turns, so no other can take it."""
    return (connection.scalar(_LAST_ID[table]) or 0) + 1


def note_label_keys(connection: Connection, keys: Collection[str]) -> None:
    if keys:
        new = set(keys).difference(connection.scalars(_LABEL_KEYS))
        insert(connection, label_keys, [{"key": key} for key in new])


def as_rows(entries: Iterable[Entry], first_id: int, device_ids: DeviceIds) -> dict[Table, list[Values]]:
    new: dict[Table, list[Values]] = {holds: [], uses: [], labels: []}
    for hold_id, (record, digest, vanished) in enumerate(entries, first_id):
        started_at = seconds(record.started_at)
        stored = {
            "id": hold_id,
            "started_at": started_at,
            "ended_at": seconds(record.ended_at),
            "pod_created_at": record.pod_created_at and seconds(record.pod_created_at),
            "containers": json.dumps(record.containers),
            "digest": digest,
            "vanished": vanished,
        }
        new[holds].append(vars(record) | stored)
        for position, use in enumerate(record.uses):
            stored = {
                "hold_id": hold_id,
                "position": position,
                "device_id": device_ids[DeviceKey.of(use)],
                "containers": None if use.containers is None else json.dumps(use.containers),
                "hold_started_at": started_at,
                "started_at": seconds(use.started_at),
                "ended_at": seconds(use.ended_at),
            }
            new[uses].append(vars(use) | stored)
        for position, (key, value) in enumerate(record.labels.items()):
            new[labels].append({"hold_id": hold_id, "position": position, "key": key, "value": value})
    return new


def write(connection: Connection, entries: Sequence[Entry], device_ids: DeviceIds) -> None:
    """Adds records whose devices all have a row."""
    if entries:
        _insert_all(connection, as_rows(entries, next_id(connection, holds), device_ids))
