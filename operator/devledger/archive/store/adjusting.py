"""Keeps the table `adjustments`, which has what `history/sharing.py` takes off the uses of shared devices.

They are computed when holds are written, and not when a bill is made. So a bill is a plain sum, under any filter, and
never reads a pod's neighbours. Holds arrive late and out of order, and their ends are corrected. Each write therefore
recomputes its devices for all the time that the old and the new versions of its holds cover.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select

from devledger.archive.store import rows
from devledger.archive.store.idle_sums import build_totals_update
from devledger.archive.store.rows import DeviceIds
from devledger.archive.store.schema import RUNNING, adjustments, devices, holds, to_seconds, uses
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.history.sharing import Demand, compute_adjustments
from devledger.history.usage import Period

_DEVICE_IDS = bindparam("devices", expanding=True, type_=uses.c.device_id.type)
_SELECT_USES = (
    select(
        uses.c.hold_id,
        uses.c.position,
        uses.c.device_id,
        uses.c.started_at,
        uses.c.ended_at,
        holds.c.pod_uid,
        holds.c.namespace,
        uses.c.share,
        uses.c.memory_mib,
        uses.c.claims,
        uses.c.estimated,
    )
    .join_from(uses, holds, holds.c.id == uses.c.hold_id)
    # Adding 0 hides the start from the planner, which must take the index by device and end.
    .where(uses.c.device_id.in_(_DEVICE_IDS), uses.c.ended_at > bindparam("start"))
    .where(uses.c.started_at + 0 < bindparam("end", type_=uses.c.started_at.type))
    .order_by(uses.c.started_at)
)
_DELETE_ADJUSTMENTS = (
    adjustments.delete()
    .where(adjustments.c.device_id.in_(_DEVICE_IDS))
    .where(adjustments.c.ended_at > bindparam("start"), adjustments.c.started_at < bindparam("end"))
    .returning(*adjustments.c)
)


class _UseRef(NamedTuple):
    hold_id: int
    position: int
    device_id: int


def adjust_for_records(connection: Connection, records: Iterable[HoldRecord], device_ids: DeviceIds) -> None:
    """Recomputes what these records of one node affect. They must include the versions that were just replaced."""
    hardware_ids = set()
    start, end = RUNNING, 0
    for record in records:
        for use in record.uses:
            if use.id != UNKNOWN:
                hardware_ids.add(use.hardware_id)
                start = min(start, to_seconds(use.started_at))
                end = max(end, to_seconds(use.ended_at))
    if start >= end:
        return
    window = Period(start, end)
    hardware_by_row = {row_id: key.hardware_id for key, row_id in device_ids.items() if key.hardware_id in hardware_ids}
    parameters = {"devices": list(hardware_by_row), **window._asdict()}

    new_rows: list[rows.Values] = []
    for old_row in connection.execute(_DELETE_ADJUSTMENTS, parameters).mappings():
        without_totals = {**old_row, "measured_seconds": None, "idle_seconds": None}
        if old_row["started_at"] < window.start:
            new_rows.append({**without_totals, "ended_at": window.start})
        if old_row["ended_at"] > window.end:
            new_rows.append({**without_totals, "started_at": window.end})

    demands_by_hardware: defaultdict[str, list[Demand[_UseRef]]] = defaultdict(list)
    for row in connection.execute(_SELECT_USES, parameters):
        demand = _build_demand(row, window)
        demands_by_hardware[hardware_by_row[demand.ref.device_id]].append(demand)
    rows.insert(connection, adjustments, new_rows)
    if _insert_in_batches(connection, _compute_rows(demands_by_hardware.values())) or new_rows:
        is_near_window = adjustments.c.device_id.in_(hardware_by_row) & (adjustments.c.ended_at >= window.start)
        connection.execute(build_totals_update(connection.dialect.name).where(is_near_window))


def adjust_all(connection: Connection) -> None:
    """Fills the empty table from all stored uses. It reads them as a stream, one device after another."""
    row_ids_by_hardware: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    known_devices = select(devices.c.id, devices.c.node, devices.c.hardware_id).where(devices.c.device != UNKNOWN)
    for row_id, node, hardware_id in connection.execute(known_devices).all():
        row_ids_by_hardware[node, hardware_id].append(row_id)
    streams = (_stream_demands(connection, row_ids) for row_ids in row_ids_by_hardware.values())
    _insert_in_batches(connection, _compute_rows(streams))
    connection.execute(build_totals_update(connection.dialect.name))


def _stream_demands(connection: Connection, row_ids: Collection[int]) -> Iterator[Demand[_UseRef]]:
    all_time = Period(0, RUNNING)
    query = _SELECT_USES.execution_options(yield_per=rows.BATCH_SIZE)
    with connection.execute(query, {"devices": row_ids, **all_time._asdict()}) as result:
        for row in result:
            yield _build_demand(row, all_time)


def _build_demand(row: Row[*tuple[Any, ...]], window: Period) -> Demand[_UseRef]:
    hold_id, position, device_id, started_at, ended_at, pod_uid, namespace, share, memory_mib, claims, estimated = row
    return Demand(
        ref=_UseRef(hold_id, position, device_id),
        start=max(started_at, window.start),
        end=min(ended_at, window.end),
        pod_uid=pod_uid,
        namespace=namespace,
        share=share,
        is_memory_share=memory_mib is not None,
        claims=json.loads(claims) if claims else {},
        estimated=estimated,
    )


def _compute_rows(demands_by_device: Iterable[Iterable[Demand[_UseRef]]]) -> Iterator[rows.Values]:
    for demands in demands_by_device:
        for adjustment in compute_adjustments(demands):
            yield {
                **adjustment.ref._asdict(),
                "started_at": adjustment.start,
                "ended_at": adjustment.end,
                "rate": adjustment.rate,
                "estimated_rate": adjustment.estimated_rate,
            }


def _insert_in_batches(connection: Connection, new_rows: Iterable[rows.Values]) -> int:
    """Returns how many rows there were."""
    batch = []
    count = 0
    for row in new_rows:
        count += 1
        batch.append(row)
        if len(batch) == rows.BATCH_SIZE:
            rows.insert(connection, adjustments, batch)
            batch = []
    rows.insert(connection, adjustments, batch)
    return count
