"""Converts between a `HoldRecord` and its rows in `holds`, `uses`, `devices` and `labels`.

A record is never updated in place. A changed one is deleted, and inserted again under a new ID.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, RowMapping, Table, bindparam, func, select

from devledger.api.model import Model
from devledger.archive.store.schema import (
    adjustments,
    devices,
    escape,
    holds,
    label_keys,
    labels,
    to_datetime,
    to_seconds,
    uses,
)
from devledger.history.idle_time import find_last_idle_start
from devledger.history.records import DeviceUse, HoldRecord
from devledger.history.stored import DeviceFacts
from devledger.history.use_activity import with_activity_totals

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


class ArchivedRecord(NamedTuple):
    """A record, with the columns of `holds` that only the copying needs."""

    record: HoldRecord
    digest: int | None = None
    """A hash of the ended assignments that the record was last copied from."""
    vanished: bool = False
    """Whether the hold left its inventory without an end, so that its end is the archive's own guess."""


BATCH_SIZE = 1000
"""How many IDs one statement names at most."""

HOLD_IDS = bindparam("ids", expanding=True, type_=holds.c.id.type)
_DEVICE_COLUMNS = (
    devices.c.resource,
    devices.c.device,
    devices.c.model,
    devices.c.serial,
    devices.c.parent,
    devices.c.hardware_id,
)
_SELECT_HOLDS = select(holds).where(holds.c.id.in_(HOLD_IDS))
_SELECT_USES = (
    select(uses, *_DEVICE_COLUMNS)
    .join(devices, devices.c.id == uses.c.device_id)
    .where(uses.c.hold_id.in_(HOLD_IDS))
    .order_by(*uses.primary_key)
)
_SELECT_LABELS = select(labels).where(labels.c.hold_id.in_(HOLD_IDS)).order_by(*labels.primary_key)
_SELECT_HIGHEST_ID = {table: select(func.max(table.c.id)) for table in (holds, devices)}
_SELECT_LABEL_KEYS = select(label_keys)
_DELETE_RECORDS = (
    holds.delete().where(holds.c.id.in_(HOLD_IDS)),
    uses.delete().where(uses.c.hold_id.in_(HOLD_IDS)),
    adjustments.delete().where(adjustments.c.hold_id.in_(HOLD_IDS)),
    labels.delete().where(labels.c.hold_id.in_(HOLD_IDS)),
)


def read_records(connection: Connection, hold_ids: Sequence[int]) -> dict[int, HoldRecord]:
    """Returns the records by their IDs."""
    records = {}
    for batch in _in_batches(hold_ids):
        uses_by_hold = _read_uses(connection, batch)
        labels_by_hold = _read_labels(connection, batch)
        for row in connection.execute(_SELECT_HOLDS, batch).mappings():
            hold_id = row["id"]
            records[hold_id] = _parse_record(row, uses_by_hold[hold_id], labels_by_hold[hold_id])
    return records


def _in_batches(hold_ids: Sequence[int]) -> Iterator[Values]:
    """Yields the parameters for each run of a statement that has `HOLD_IDS`."""
    for start in range(0, len(hold_ids), BATCH_SIZE):
        yield {"ids": hold_ids[start : start + BATCH_SIZE]}


def _read_uses(connection: Connection, batch: Values) -> defaultdict[int, list[Values]]:
    uses_by_hold: defaultdict[int, list[Values]] = defaultdict(list)
    for row in connection.execute(_SELECT_USES, batch).mappings():
        use = {
            **row,
            "id": row["device"],
            "containers": json.loads(row["containers"]) if row["containers"] else None,
            "claims": json.loads(row["claims"]) if row["claims"] else {},
            "started_at": to_datetime(row["started_at"]),
            "ended_at": to_datetime(row["ended_at"]),
            "idle_since": to_datetime(row["idle_since"]),
            "counted_until": to_datetime(row["counted_until"]),
        }
        uses_by_hold[row["hold_id"]].append(use)
    return uses_by_hold


def _read_labels(connection: Connection, batch: Values) -> defaultdict[int, dict[str, str]]:
    labels_by_hold: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for hold_id, _position, key, value in connection.execute(_SELECT_LABELS, batch):
        labels_by_hold[hold_id][key] = value
    return labels_by_hold


def _parse_record(row: RowMapping, hold_uses: list[Values], hold_labels: dict[str, str]) -> HoldRecord:
    fields = {
        **row,
        "started_at": to_datetime(row["started_at"]),
        "ended_at": to_datetime(row["ended_at"]),
        "pod_created_at": to_datetime(row["pod_created_at"]),
        "containers": json.loads(row["containers"]),
        "restarts": row["restarts"] or 0,
        "lacks_files": bool(row["lacks_files"]),
        "errors": _decode_list(row["errors"]),
        "health_changes": _decode_list(row["health_changes"]),
        "disturbances": _decode_list(row["disturbances"]),
        "devices": list(dict.fromkeys(use["id"] for use in hold_uses)),
        "uses": hold_uses,
        "labels": hold_labels,
    }
    return with_activity_totals(HoldRecord.model_validate(fields))


def _encode_list(entries: Sequence[Model]) -> str | None:
    return json.dumps([entry.to_json() for entry in entries]) if entries else None


def _decode_list(stored: str | None) -> Any:
    return json.loads(stored) if stored else []


def delete_records(connection: Connection, hold_ids: Sequence[int]) -> None:
    for batch in _in_batches(hold_ids):
        for statement in _DELETE_RECORDS:
            connection.execute(statement, batch)


def insert_records(connection: Connection, records: Sequence[ArchivedRecord], device_ids: DeviceIds) -> None:
    """Inserts the records under new IDs. All their devices must have a row already."""
    if records:
        _insert_into_tables(connection, build_rows(records, next_id(connection, holds), device_ids))


def build_rows(records: Iterable[ArchivedRecord], first_id: int, device_ids: DeviceIds) -> dict[Table, list[Values]]:
    """Returns the rows of the records by table, with hold IDs that count up from `first_id`.

    A row starts as all the fields of its model, which is quicker than picking them. Inserting ignores the extra ones.
    """
    hold_rows: list[Values] = []
    use_rows: list[Values] = []
    label_rows: list[Values] = []
    for hold_id, (record, digest, vanished) in enumerate(records, first_id):
        hold_started_at = to_seconds(record.started_at)
        hold_columns = {
            "id": hold_id,
            "started_at": hold_started_at,
            "ended_at": to_seconds(record.ended_at),
            "pod_created_at": to_seconds(record.pod_created_at) if record.pod_created_at else None,
            "containers": json.dumps(record.containers),
            "errors": _encode_list(record.errors),
            "health_changes": _encode_list(record.health_changes),
            "disturbances": _encode_list(record.disturbances),
            "digest": digest,
            "vanished": vanished,
        }
        hold_rows.append(vars(record) | hold_columns)
        for position, use in enumerate(record.uses):
            use_columns = {
                "hold_id": hold_id,
                "position": position,
                "device_id": device_ids[DeviceKey.of(use)],
                "containers": None if use.containers is None else json.dumps(use.containers),
                "claims": json.dumps(use.claims) if use.claims else None,
                "hold_started_at": hold_started_at,
                "started_at": to_seconds(use.started_at),
                "ended_at": to_seconds(use.ended_at),
                "idle_since": to_seconds(use.idle_since) if use.idle_since else None,
                "counted_until": to_seconds(use.counted_until) if use.counted_until else None,
                "last_idle_start": find_last_idle_start(use),
            }
            use_rows.append(vars(use) | use_columns)
        for position, (key, value) in enumerate(record.labels.items()):
            label_rows.append({"hold_id": hold_id, "position": position, "key": key, "value": value})
    return {holds: hold_rows, uses: use_rows, labels: label_rows}


def next_id(connection: Connection, table: Table) -> int:
    """Returns the first unused ID of `holds` or `devices`. Writers take turns, so no other writer can take it."""
    highest_id = connection.scalar(_SELECT_HIGHEST_ID[table]) or 0
    return highest_id + 1


def add_label_keys(connection: Connection, keys: Collection[str]) -> None:
    """Remembers that agents copy these labels, so that an answer can warn of a label that no hold could have."""
    if not keys:
        return
    new_keys = set(keys).difference(connection.scalars(_SELECT_LABEL_KEYS))
    insert(connection, label_keys, [{"key": key} for key in new_keys])


def insert(connection: Connection, table: Table, rows: Sequence[Values]) -> None:
    """Inserts the rows. A key that is not a column is ignored, and a column without a key becomes NULL."""
    _insert_into_tables(connection, {table: rows})


def _insert_into_tables(connection: Connection, rows_by_table: Mapping[Table, Sequence[Values]]) -> None:
    rows_by_table = {table: rows for table, rows in rows_by_table.items() if rows}
    if not rows_by_table:
        return
    if connection.dialect.name == "sqlite":
        for table, rows in rows_by_table.items():
            connection.execute(table.insert(), rows)
    else:
        _insert_into_postgresql(connection, rows_by_table)


def _insert_into_postgresql(connection: Connection, rows_by_table: Mapping[Table, Sequence[Values]]) -> None:
    """Sends one statement, with one JSON document for each table.

    PostgreSQL's driver spends more time on each row and each statement than the server does.
    """
    inserts = []
    documents = []
    for table, rows in rows_by_table.items():
        name = table.name
        inserts.append(f"into_{name} AS (INSERT INTO {name} SELECT * FROM json_populate_recordset(NULL::{name}, %s))")
        documents.append(_encode_as_json(table, rows))
    connection.exec_driver_sql(f"WITH {', '.join(inserts)} SELECT", tuple(documents))


def _encode_as_json(table: Table, rows: Sequence[Values]) -> str:
    """Escapes the texts itself, since these values do not pass through `AnyText`."""
    column_names = table.c.keys()
    encoded_rows = []
    for row in rows:
        encoded = {}
        for name in column_names:
            value = row.get(name)
            encoded[name] = escape(value) if isinstance(value, str) else value
        encoded_rows.append(encoded)
    return json.dumps(encoded_rows)
