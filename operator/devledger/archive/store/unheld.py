"""Adds the time in which devices were present and billed to no pod. history/presence.py decides when they were present.

One query gives each device's billed time in the whole period. Nearly always all of that lies within one stay of the
device. Only for the other devices is each stay asked for by itself.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from sqlalchemy import Connection, bindparam, exists, func, literal_column, select

from devledger.archive.store import selecting
from devledger.archive.store.schema import RUNNING, adjustments, changes, devices, lapses, listings, uses
from devledger.archive.store.tick_sums import TickSums
from devledger.history import presence
from devledger.history.filters import Filter
from devledger.history.presence import HardwareEvent, Lapse, Listing, NodeEvidence, PartitionUse, PresentDevice
from devledger.history.stored import DeviceFacts
from devledger.history.usage import Period, Tally

_SELECT_EVENTS = (
    select(*(changes.c[name] for name in HardwareEvent._fields))
    .where(changes.c.node == bindparam("node"))
    .order_by(changes.c.time, changes.c.sequence)
)
_SELECT_LISTINGS = (
    select(devices, listings.c.since, listings.c.until)
    .join_from(listings, devices, devices.c.id == listings.c.device_id)
    .where(listings.c.node == bindparam("node"))
)
_IS_UNLISTED_PARTITION = devices.c.parent.is_not(None) & ~exists().where(
    listings.c.node == devices.c.node, listings.c.device_id == devices.c.id
)
_SELECT_PARTITION_USES = (
    select(devices.c.hardware_id, devices.c.resource, devices.c.parent, uses.c.started_at, uses.c.ended_at)
    .join_from(devices, uses, uses.c.device_id == devices.c.id)
    .where(devices.c.node == bindparam("node"), _IS_UNLISTED_PARTITION)
    .where(uses.c.ended_at > bindparam("start"), uses.c.started_at < bindparam("end"))
)


@dataclass
class _BilledTime:
    """What is billed of one device within the bill's period."""

    ticks: int = 0
    first_start: int = RUNNING
    last_end: int = 0
    row_ids: set[int] = field(default_factory=set)


def add_unheld_time(connection: Connection, tally: Tally, wanted: Filter, period: Period) -> None:
    billed_by_node = _read_billed_time(connection, wanted, period)
    for node, evidence in _read_evidence(connection, wanted, period, billed_by_node.keys()):
        node_presence = presence.find_presence(node, evidence, period)
        tally.note_unknown_presence(node, node_presence.unknown_until)
        billed_by_hardware = billed_by_node.get(node, {})
        for hardware_id in billed_by_hardware.keys() - node_presence.devices.keys() - node_presence.transient_ids:
            tally.note_unknown_presence(node, billed_by_hardware[hardware_id].last_end)
        for hardware_id, present in node_presence.devices.items():
            if presence.is_wanted(present.device, wanted):
                ticks = _count_ticks_while_present(connection, present, billed_by_hardware.get(hardware_id))
                presence.add_unheld_time(tally, present, ticks)


def _read_billed_time(connection: Connection, wanted: Filter, period: Period) -> dict[str, dict[str, _BilledTime]]:
    """Returns it by node and hardware ID, for all resources, since a device may be held through several."""
    billed_by_node: defaultdict[str, dict[str, _BilledTime]] = defaultdict(dict)
    for table in (uses, adjustments):
        sums = TickSums(connection.dialect.name, table, period)
        device_row = (table.c.device_id + literal_column("0")).label("device_row")  # As in billing.py.
        span = func.min(table.c.started_at).label("first_start"), func.max(table.c.ended_at).label("last_end")
        by_device = select(device_row, *span, *sums.columns).group_by(device_row)
        by_device = by_device.where(table.c.ended_at > period.start, table.c.started_at < period.end)
        if wanted.node is not None:
            by_device = by_device.where(table.c.device_id.in_(selecting.select_device_ids(Filter(node=wanted.node))))
        grouped = by_device.subquery()
        query = select(grouped, devices.c.node, devices.c.hardware_id).where(devices.c.id == grouped.c.device_row)
        for row in connection.execute(query).mappings():
            ticks, _ = sums.read_ticks(dict(row))
            if not ticks:
                continue
            billed = billed_by_node[row["node"]].setdefault(row["hardware_id"], _BilledTime())
            billed.ticks += ticks
            billed.first_start = min(billed.first_start, max(row["first_start"], period.start))
            billed.last_end = max(billed.last_end, min(row["last_end"], period.end))
            billed.row_ids.add(row["device_row"])
    return billed_by_node


def _count_ticks_while_present(connection: Connection, present: PresentDevice, billed: _BilledTime | None) -> int:
    if billed is None:
        return 0
    if any(stay.start <= billed.first_start and billed.last_end <= stay.end for stay in present.periods):
        return billed.ticks
    total = 0
    for stay in present.periods:
        for table in (uses, adjustments):
            sums = TickSums(connection.dialect.name, table, stay)
            query = select(*sums.columns).where(table.c.device_id.in_(billed.row_ids), table.c.ended_at > stay.start)
            ticks, _ = sums.read_ticks(dict(connection.execute(query).mappings().one()))
            total += ticks
    return total


def _read_evidence(
    connection: Connection, wanted: Filter, period: Period, billed_nodes: Collection[str]
) -> Iterator[tuple[str, NodeEvidence]]:
    """Yields the nodes one at a time, so that the changes of a whole fleet are never in memory."""
    lapses_by_node: defaultdict[str | None, list[Lapse]] = defaultdict(list)
    for node, *fields in connection.execute(select(lapses.c.node, *(lapses.c[name] for name in Lapse._fields))):
        lapses_by_node[node].append(Lapse(*fields))
    pruned_periods = lapses_by_node[None]

    dividing_nodes = set(connection.scalars(select(devices.c.node).distinct().where(_IS_UNLISTED_PARTITION)))
    nodes = {*billed_nodes, *connection.scalars(select(listings.c.node).distinct())}
    for node in sorted(nodes):
        if wanted.node in (None, node):
            parameters = {"node": node, **period._asdict()}
            partition_rows = (
                connection.execute(_SELECT_PARTITION_USES, parameters).all() if node in dividing_nodes else []
            )
            evidence = NodeEvidence(
                listings=_read_listings(connection, node),
                events=[HardwareEvent(*row) for row in connection.execute(_SELECT_EVENTS, {"node": node})],
                lapses=lapses_by_node[node] + pruned_periods,
                partition_uses=[PartitionUse(*row) for row in partition_rows],
                other_devices={},  # A device that left before any inventory was copied is known only by its changes.
                has_first_events=not pruned_periods,
            )
            yield node, evidence


def _read_listings(connection: Connection, node: str) -> list[Listing]:
    node_listings = []
    for row in connection.execute(_SELECT_LISTINGS, {"node": node}):
        facts = DeviceFacts(row.resource, row.device, row.model, row.serial, row.parent)
        node_listings.append(Listing(row.hardware_id, facts, row.details, row.since, row.until))
    return node_listings
