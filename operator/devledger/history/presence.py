"""Works out when each device was in its node, which a bill needs for the hours that no pod held.

The evidence is the node's hardware changes, and the *listings*: the times in which an inventory was seen to list a
device. The in-memory tier sees only the present inventory. The archive has watched it over time, so it also knows of
devices that left without a change, as those of a deleted node do.

Nothing is guessed. Time for which holds or changes may be missing has no unheld hours, and neither has a device whose
departure was not recorded. `NodePresence.unknown_until` says so.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from devledger.api.status import CORDON_CHANGES, ChangeType, Device
from devledger.devices.selector import Value, collect_facts
from devledger.history.filters import Filter
from devledger.history.stored import DeviceFacts
from devledger.history.ticks import WHOLE_DEVICE
from devledger.history.usage import RECORDED_FACTS, BilledDevice, Period, Tally

NEVER = 2**40
"""The end of what has not ended, in seconds since the epoch."""


def encode_details(row: Device) -> str:
    """Returns the row's facts that no hold records, as JSON. Equal texts share one object, to save memory."""
    details = {key: value for key, value in collect_facts(row).items() if key not in RECORDED_FACTS}
    return sys.intern(json.dumps(details, sort_keys=True))


def describe_device(node: str, hardware_id: str, recorded: DeviceFacts, details: str | None) -> BilledDevice:
    """Returns a device as a `Tally` takes it. `details` is what `encode_details` gave, if its row was ever seen."""
    facts: dict[str, Value] = json.loads(details) if details else {}
    for key, value in zip(recorded._fields, recorded, strict=True):
        if value is not None:
            facts[key] = value
    return BilledDevice(node, hardware_id, facts, described=details is not None)


class Listing(NamedTuple):
    """A time in which a node's inventory listed a device."""

    hardware_id: str
    facts: DeviceFacts
    details: str | None
    since: int | None
    """None if the first inventory that was seen of the node listed it already."""
    until: int


class HardwareEvent(NamedTuple):
    """The fields of a `Change` that tell when devices came and went. These tuples sort in the order of time."""

    time: int
    sequence: int
    lost: int
    type: str
    resource: str | None
    device: str
    model: str | None
    hardware_id: str | None
    replaced: str | None
    replaced_hardware_id: str | None


class Lapse(NamedTuple):
    """A `MissingPeriod` in seconds since the epoch."""

    since: int | None
    until: int
    node_joined_at: int | None


class PartitionUse(NamedTuple):
    """A pod's time on a partition of a GPU."""

    hardware_id: str
    resource: str
    parent: str
    start: int
    end: int


class NodeEvidence(NamedTuple):
    listings: Sequence[Listing]
    events: Sequence[HardwareEvent]
    """Oldest first."""
    lapses: Sequence[Lapse]
    """The periods in which holds of the node may be missing. One lacks `since`, if its history was ever read."""
    partition_uses: Sequence[PartitionUse]
    """At least those of the GPUs that are listed in the same resource, which a DRA driver divides on demand."""
    other_devices: Mapping[str, BilledDevice]
    """By hardware ID, what else is known of the devices that only the events name."""
    has_first_events: bool = True
    """False if old events were deleted on purpose, and only within `lapses`."""


class PresentDevice(NamedTuple):
    device: BilledDevice
    periods: list[Period]
    """When it is known to have been present, within the bill's period."""


class NodePresence(NamedTuple):
    devices: dict[str, PresentDevice]
    """By hardware ID, the devices whose presence is known. Their `periods` may be empty."""
    transient_ids: set[str]
    """The hardware IDs of the partitions that exist only while they are held. Their GPU is absent meanwhile."""
    unknown_until: int | None
    """The end of the last time within the bill's period for which some presence is not known."""


class _Step(Enum):
    ARRIVED = auto()
    RECOVERED = auto()
    """It was either absent or unhealthy before."""
    LEFT = auto()


def find_presence(node: str, evidence: NodeEvidence, period: Period) -> NodePresence:
    device_by_id, steps_by_id = _collect_steps(node, evidence)
    unknown_periods = _list_unknown_periods(evidence)
    known_periods = _subtract(period, unknown_periods)
    unknown_ends = _list_unknown_ends(unknown_periods, evidence.lapses, period)
    divided_periods, transient_ids = _find_divided_periods(evidence)

    listed_ids = {listing.hardware_id for listing in evidence.listings if listing.until == NEVER}
    devices = {}
    for hardware_id, device in device_by_id.items():
        if hardware_id in transient_ids:
            continue
        stays = _list_stays(steps_by_id[hardware_id])
        seems_present = bool(stays) and stays[-1].end == NEVER
        if seems_present != (hardware_id in listed_ids):  # Its last arrival or departure was not recorded.
            last_step_time = max(time for time, _ in steps_by_id[hardware_id])
            if last_step_time < period.end:
                unknown_ends.append(period.end)
            if seems_present:
                stays.pop()
        undivided = _subtract(period, divided_periods[device.facts["resource"], device.facts["id"]])
        devices[hardware_id] = PresentDevice(device, _intersect(_intersect(stays, known_periods), undivided))
    return NodePresence(devices, transient_ids, max(unknown_ends, default=None))


def _list_unknown_ends(unknown_periods: Iterable[Period], lapses: Iterable[Lapse], period: Period) -> list[int]:
    """Returns where each unknown time ends within the bill's period. Nothing is unknown before the node joined."""
    join_times = [lapse.node_joined_at for lapse in lapses if lapse.node_joined_at]
    if join_times and period.end <= min(join_times):
        return []
    return [min(unknown.end, period.end) for unknown in unknown_periods if period.count_common_seconds(*unknown)]


def _find_divided_periods(evidence: NodeEvidence) -> tuple[Mapping[tuple[Value, Value], list[Period]], set[str]]:
    """Returns when GPUs were divided on demand, by resource and ID, and the hardware IDs of those partitions."""
    listed_names = {(listing.facts.resource, listing.facts.id) for listing in evidence.listings}
    listed_ids = {listing.hardware_id for listing in evidence.listings}
    periods_by_gpu: defaultdict[tuple[Value, Value], list[Period]] = defaultdict(list)
    partition_ids = set()
    for use in evidence.partition_uses:
        if (use.resource, use.parent) in listed_names and use.hardware_id not in listed_ids:
            periods_by_gpu[use.resource, use.parent].append(Period(use.start, use.end))
            partition_ids.add(use.hardware_id)
    return periods_by_gpu, partition_ids


def _collect_steps(
    node: str, evidence: NodeEvidence
) -> tuple[dict[str, BilledDevice], Mapping[str, list[tuple[int, _Step]]]]:
    """Returns the devices that the evidence names, and the steps of each with their times, both by hardware ID."""
    device_by_id: dict[str, BilledDevice] = {}
    steps_by_id: defaultdict[str, list[tuple[int, _Step]]] = defaultdict(list)

    def note(event: HardwareEvent, hardware_id: str | None, device_id: str, model: str | None, step: _Step) -> None:
        if not hardware_id:
            return
        steps_by_id[hardware_id].append((event.time, step))
        if event.resource and step is not _Step.RECOVERED:
            from_event = describe_device(
                node, hardware_id, DeviceFacts(event.resource, device_id, model, None, None), None
            )
            device_by_id[hardware_id] = evidence.other_devices.get(hardware_id, from_event)

    for event in evidence.events:
        if event.type in (ChangeType.ADDED, ChangeType.REPLACED):
            note(event, event.replaced_hardware_id, event.replaced or "", None, _Step.LEFT)
            note(event, event.hardware_id, event.device, event.model, _Step.ARRIVED)
        elif event.type == ChangeType.REMOVED:
            note(event, event.hardware_id, event.device, event.model, _Step.LEFT)
        elif event.type == ChangeType.RECOVERED:
            note(event, event.hardware_id, event.device, event.model, _Step.RECOVERED)

    for listing in sorted(evidence.listings, key=lambda listing: listing.until):
        device_by_id[listing.hardware_id] = describe_device(node, listing.hardware_id, listing.facts, listing.details)
        if listing.since is not None:
            steps_by_id[listing.hardware_id].append((listing.since, _Step.ARRIVED))
        if listing.until != NEVER:
            steps_by_id[listing.hardware_id].append((listing.until, _Step.LEFT))
    return device_by_id, steps_by_id


def _list_stays(steps: Iterable[tuple[int, _Step]]) -> list[Period]:
    """Returns the times in which a device was present. They begin at 0, unless its first step is an arrival."""
    in_order = sorted(steps, key=lambda step: step[0])
    present_since: int | None = 0
    if in_order:
        _, first_step = in_order[0]
        if first_step is _Step.ARRIVED:
            present_since = None

    stays = []
    for time, step in in_order:
        if step is _Step.LEFT and present_since is not None:
            stays.append(Period(present_since, time))
            present_since = None
        elif step is not _Step.LEFT and present_since is None:
            present_since = time
    if present_since is not None:
        stays.append(Period(present_since, NEVER))
    return stays


def _list_unknown_periods(evidence: NodeEvidence) -> list[Period]:
    """Returns the times for which holds or hardware changes may be missing."""
    if not any(lapse.since is None for lapse in evidence.lapses):
        return [Period(0, NEVER)]
    periods = [Period(lapse.since or 0, lapse.until) for lapse in evidence.lapses]
    previous_time = 0
    next_sequence = 1 if evidence.has_first_events else None
    for event in evidence.events:
        if event.type in CORDON_CHANGES:  # The operator writes these, and they have no place in the agent's sequence.
            continue
        follows_missing_events = next_sequence is not None and event.sequence > next_sequence
        if event.lost or follows_missing_events:
            periods.append(Period(previous_time, event.time))
        previous_time = event.time
        next_sequence = event.sequence + 1
    return periods


def _subtract(period: Period, holes: Iterable[Period]) -> list[Period]:
    remaining = []
    start = period.start
    for hole in sorted(holes):
        remaining.append(Period(start, min(hole.start, period.end)))
        start = max(start, hole.end)
    remaining.append(Period(start, period.end))
    return [part for part in remaining if part.start < part.end]


def _intersect(periods: Iterable[Period], others: Sequence[Period]) -> list[Period]:
    common = []
    for period in periods:
        for other in others:
            if period.count_common_seconds(*other):
                common.append(Period(max(period.start, other.start), min(period.end, other.end)))
    return common


def is_wanted(device: BilledDevice, wanted: Filter) -> bool:
    """Returns whether the filter admits the device, as it would a use of it."""
    facts = device.facts
    model = facts.get("model")
    names = {device.hardware_id, facts.get("id"), facts.get("parent"), facts.get("serial")}
    return (
        (not wanted.devices or not names.isdisjoint(wanted.devices))
        and wanted.resource in (None, facts.get("resource"))
        and wanted.admits_model(None if model is None else str(model))
    )


def add_unheld_time(tally: Tally, present: PresentDevice, billed_ticks: int) -> None:
    """Adds the part of a device's presence that is not billed. `billed_ticks` is what lies within its `periods`."""
    ticks = sum(period.end - period.start for period in present.periods) * WHOLE_DEVICE - billed_ticks
    if ticks:
        tally.add(None, present.device, ticks)
        tally.note_name(present.device, present.periods[-1].end)
