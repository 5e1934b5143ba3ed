"""Makes a bill from records in memory. This defines the result, and the archive's SQL must give the same.

A tier keeps only the records that its filter admits. But a pod's share depends on its neighbours, and unheld hours on
the node's hardware. So the tier shows `UsageBook` everything about each node, and the book keeps the little of it that
a bill needs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from devledger.api.status import Device
from devledger.devices.partitions import name_billed_model, select_fleet_rows
from devledger.history import presence
from devledger.history.filters import Filter
from devledger.history.idle_time import IdleTime, count_idle_seconds
from devledger.history.presence import NEVER, HardwareEvent, Lapse, Listing, NodeEvidence, NodePresence, PartitionUse
from devledger.history.records import UNKNOWN, DeviceUse, HoldRecord, NodeChange
from devledger.history.sharing import Adjustment, Demand, compute_adjustments
from devledger.history.stored import DeviceFacts
from devledger.history.ticks import to_rate
from devledger.history.tier import MissingPeriod
from devledger.history.usage import BY_LABEL, Period, Tally, UsageOptions, UsageReport


class _UseKey(NamedTuple):
    node: str
    pod_uid: str
    position: int


class _DeviceKey(NamedTuple):
    node: str
    resource: str
    hardware_id: str


class _Charge(NamedTuple):
    """The ticks for each second that a use, or an adjustment to it, has in a span of time."""

    start: int
    end: int
    rate: int
    estimated_rate: int


def _to_seconds(time: datetime | None) -> int:
    return int(time.timestamp()) if time else NEVER


def _identify_row(node: str, row: Device) -> str:
    if row.hardware_id:
        return row.hardware_id
    inferred_id, _ = DeviceFacts.of(row.resource, row).inferred_hardware_ids(node)
    return inferred_id


class UsageBook:
    """What a bill needs beside the matching records."""

    def __init__(self) -> None:
        self._adjustments: defaultdict[_UseKey, list[Adjustment[_UseKey]]] = defaultdict(list)
        self._details: dict[_DeviceKey, str] = {}
        self._listings_by_node: dict[str, list[Listing]] = {}
        self._gone_at_by_node: dict[str, int] = {}
        self._unlisted_by_node: defaultdict[str, dict[str, DeviceFacts]] = defaultdict(dict)
        """By hardware ID, the facts of the devices that were held or are missing, and so have no listing."""
        self._partition_uses_by_node: defaultdict[str, list[PartitionUse]] = defaultdict(list)
        self._open_node = ""
        self._open_demands: defaultdict[str, list[Demand[_UseKey]]] = defaultdict(list)
        """By hardware ID, the uses of the node that is being added."""

    def add(self, node: str, records: Iterable[HoldRecord], rows: Sequence[Device], gone_at: datetime | None) -> None:
        """Notes a node's records and its inventory's rows. If a node takes several calls, they must be consecutive."""
        if node != self._open_node:
            self._divide_open_node()
            self._open_node = node
        if gone_at:
            self._gone_at_by_node[node] = _to_seconds(gone_at)
        if not self._listings_by_node.get(node):
            self._note_rows(node, rows)

        listed_ids = {listing.hardware_id for listing in self._listings_by_node[node]}
        listed_names = {(listing.facts.resource, listing.facts.id) for listing in self._listings_by_node[node]}
        for record in records:
            for position, use in enumerate(record.uses):
                if use.id == UNKNOWN:
                    continue
                demand = _build_demand(record, position, use)
                self._open_demands[use.hardware_id].append(demand)
                if rows and use.hardware_id not in listed_ids:
                    self._unlisted_by_node[node][use.hardware_id] = DeviceFacts.of(use.resource, use)
                if use.parent and (use.resource, use.parent) in listed_names:
                    partition_use = PartitionUse(use.hardware_id, use.resource, use.parent, demand.start, demand.end)
                    self._partition_uses_by_node[node].append(partition_use)

    def _note_rows(self, node: str, rows: Sequence[Device]) -> None:
        for row in rows:
            self._details[_DeviceKey(node, row.resource or "", _identify_row(node, row))] = presence.encode_details(row)
            if row.missing_since and row.resource:
                self._unlisted_by_node[node][_identify_row(node, row)] = DeviceFacts.of(row.resource, row)
        listings: dict[str, Listing] = {}
        for row in select_fleet_rows(rows):
            hardware_id = _identify_row(node, row)
            facts = DeviceFacts.of(row.resource, row)._replace(model=name_billed_model(row))
            details = self._details[_DeviceKey(node, facts.resource, hardware_id)]
            listings.setdefault(hardware_id, Listing(hardware_id, facts, details, None, NEVER))
        self._listings_by_node[node] = list(listings.values())

    def _divide_open_node(self) -> None:
        for demands in self._open_demands.values():
            demands.sort(key=lambda demand: demand.start)
            for adjustment in compute_adjustments(demands):
                self._adjustments[adjustment.ref].append(adjustment)
        self._open_demands.clear()

    def sum_device_hours(
        self,
        records: Iterable[HoldRecord],
        changes: Iterable[NodeChange],
        missing_periods: Iterable[MissingPeriod],
        wanted: Filter,
        options: UsageOptions,
        now: datetime,
    ) -> UsageReport:
        """Makes the bill. For unheld hours, `records` must have all holds of the devices, through any resource."""
        options.check_filter(wanted)
        self._divide_open_node()
        period = Period.of_bill(wanted, now)
        tally = Tally(options)
        presence_by_node = self._find_presence(changes, missing_periods, wanted, period) if options.unheld else {}

        ticks_while_present: Counter[tuple[str, str]] = Counter()
        for record in records:
            if wanted.admits(record):
                self._add_record(tally, record, wanted, options, period, _to_seconds(now))
            if record.node in presence_by_node:
                self._count_while_present(tally, record, presence_by_node[record.node], period, ticks_while_present)

        for node, node_presence in presence_by_node.items():
            tally.note_unknown_presence(node, node_presence.unknown_until)
            for hardware_id, present in node_presence.devices.items():
                if presence.is_wanted(present.device, wanted):
                    presence.add_unheld_time(tally, present, ticks_while_present[node, hardware_id])
        return tally.build_report()

    def _list_charges(self, record: HoldRecord, position: int, use: DeviceUse) -> Iterator[_Charge]:
        rate = to_rate(use.share)
        yield _Charge(_to_seconds(use.started_at), _to_seconds(use.ended_at), rate, rate if use.estimated else 0)
        for adjustment in self._adjustments.get(_UseKey(record.node, record.pod_uid, position), ()):
            yield _Charge(adjustment.start, adjustment.end, adjustment.rate, adjustment.estimated_rate)

    def _add_record(
        self, tally: Tally, record: HoldRecord, wanted: Filter, options: UsageOptions, period: Period, now: int
    ) -> None:
        pod_values = {BY_LABEL + key: value for key, value in record.labels.items()} | {"namespace": record.namespace}
        for position, use in enumerate(record.uses):
            if not wanted.admits_use(use):
                continue
            details = None
            if options.needs_details:
                details = self._details.get(_DeviceKey(record.node, use.resource, use.hardware_id))
            device = presence.describe_device(record.node, use.hardware_id, DeviceFacts.of(use.resource, use), details)
            ticks = estimated_ticks = measured_ticks = idle_ticks = 0
            for charge in self._list_charges(record, position, use):
                seconds = period.count_common_seconds(charge.start, charge.end)
                ticks += seconds * charge.rate
                estimated_ticks += seconds * charge.estimated_rate
                counted = count_idle_seconds(use, max(charge.start, period.start), min(charge.end, period.end), now)
                measured_ticks += counted.measured * charge.rate
                idle_ticks += counted.idle * charge.rate
            tally.add(pod_values, device, ticks, estimated_ticks, IdleTime(measured_ticks, idle_ticks))
            tally.note_name(device, _to_seconds(use.started_at))

    def _count_while_present(
        self,
        tally: Tally,
        record: HoldRecord,
        node_presence: NodePresence,
        period: Period,
        ticks_by_device: Counter[tuple[str, str]],
    ) -> None:
        """Adds the record's time within its devices' presence to `ticks_by_device`, by node and hardware ID."""
        for position, use in enumerate(record.uses):
            if use.hardware_id in node_presence.transient_ids:
                continue
            present = node_presence.devices.get(use.hardware_id)
            if present is None:
                if period.count_common_seconds(_to_seconds(use.started_at), _to_seconds(use.ended_at)):
                    tally.note_unknown_presence(record.node, min(_to_seconds(use.ended_at), period.end))
                continue
            for charge in self._list_charges(record, position, use):
                seconds = sum(stay.count_common_seconds(charge.start, charge.end) for stay in present.periods)
                ticks_by_device[record.node, use.hardware_id] += seconds * charge.rate

    def _find_presence(
        self, changes: Iterable[NodeChange], missing_periods: Iterable[MissingPeriod], wanted: Filter, period: Period
    ) -> dict[str, NodePresence]:
        events_by_node: defaultdict[str, list[HardwareEvent]] = defaultdict(list)
        for change in changes:
            fields = {name: getattr(change, name) for name in HardwareEvent._fields}
            events_by_node[change.node].append(HardwareEvent(**fields)._replace(time=_to_seconds(change.time)))
        lapses_by_node: defaultdict[str | None, list[Lapse]] = defaultdict(list)
        for missing in missing_periods:
            since = _to_seconds(missing.since) if missing.since else None
            joined_at = _to_seconds(missing.node_joined_at) if missing.node_joined_at else None
            lapses_by_node[missing.node].append(Lapse(since, _to_seconds(missing.until), joined_at))

        presence_by_node = {}
        for node, listings in self._listings_by_node.items():
            if wanted.node not in (None, node):
                continue
            lapses = lapses_by_node[node]
            gone_at = self._gone_at_by_node.get(node)
            if gone_at and listings:  # A saved inventory has outlasted its node.
                listings = [listing._replace(until=gone_at) for listing in listings]
            elif gone_at:  # The inventory went with its node, and with it the list of the devices that were idle.
                lapses = [*lapses, Lapse(None, gone_at, None)]
            other_devices = {}
            for hardware_id, facts in self._unlisted_by_node[node].items():
                details = self._details.get(_DeviceKey(node, facts.resource, hardware_id))
                other_devices[hardware_id] = presence.describe_device(node, hardware_id, facts, details)
            events = sorted(events_by_node[node])
            evidence = NodeEvidence(listings, events, lapses, self._partition_uses_by_node[node], other_devices)
            presence_by_node[node] = presence.find_presence(node, evidence, period)
        return presence_by_node


def _build_demand(record: HoldRecord, position: int, use: DeviceUse) -> Demand[_UseKey]:
    return Demand(
        ref=_UseKey(record.node, record.pod_uid, position),
        start=_to_seconds(use.started_at),
        end=_to_seconds(use.ended_at),
        pod_uid=record.pod_uid,
        namespace=record.namespace,
        share=use.share,
        is_memory_share=use.memory_mib is not None,
        claims=use.claims,
        estimated=use.estimated,
    )
