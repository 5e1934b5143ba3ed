"""The question that a bill asks, its answer, and the `Tally` in which both tiers add it up.

A tier feeds the tally with the device time of pods, after `sharing.py` has divided the devices among them. The tally
applies the device selector, groups the time, and names the rows. All sums are integers, so both tiers give the same
answer to the last digit.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from pydantic import Field

from devledger.api.errors import InputError
from devledger.api.model import Model, Time
from devledger.devices.identity import display_name
from devledger.devices.selector import MATCH_ALL, Selector, Value
from devledger.history.filters import Filter
from devledger.history.idle_time import IdleTime
from devledger.history.ticks import TICKS_PER_HOUR, Ticks

GROUPINGS = ("namespace", "device", "model", "node", "resource")
BY_LABEL = "label:"
"""The prefix of a grouping by a label, which is written `label:KEY`."""
DEFAULT_GROUPINGS = ("namespace", "resource")
"""With the resource among them, the hours of GPUs are never added to those of USB sticks."""
MAX_GROUPINGS = 8
RECORDED_FACTS = ("id", "resource", "model", "serial", "parent")
"""The facts that a hold records of its device. Any other fact is known only from the device's row in an inventory."""


@dataclass(frozen=True)
class UsageOptions:
    """How device time is added up. Raises `InputError` for groupings that do not exist."""

    by: tuple[str, ...] = DEFAULT_GROUPINGS
    """Each of these is one of `GROUPINGS`, or `label:KEY`."""
    selector: Selector = MATCH_ALL
    """Only the devices that match it count."""
    unheld: bool = False
    """Whether to add rows for the time in which devices were present, and billed to no pod."""
    split_by: tuple[str, ...] | None = None
    """If this is set, each row has `parts`, which split its time by the values of these device facts."""

    def __post_init__(self) -> None:
        if not 1 <= len(self.by) <= MAX_GROUPINGS:
            raise InputError(f"usage is grouped by 1 to {MAX_GROUPINGS} keys")
        for grouping in self.by:
            is_label = grouping.startswith(BY_LABEL) and grouping != BY_LABEL
            if grouping not in GROUPINGS and not is_label:
                raise InputError(f"usage is by {', '.join(GROUPINGS)} or {BY_LABEL}KEY, not by {grouping[:80]!a}")

    @property
    def pod_groupings(self) -> list[str]:
        """The groupings whose values come from the pod, as opposed to the device."""
        return [grouping for grouping in self.by if grouping == "namespace" or grouping.startswith(BY_LABEL)]

    @property
    def label_keys(self) -> list[str]:
        return [grouping.removeprefix(BY_LABEL) for grouping in self.by if grouping.startswith(BY_LABEL)]

    @property
    def tested_facts(self) -> set[str]:
        """The device facts that the selector or the split looks at."""
        return {term.key for term in self.selector.terms}.union(self.split_by or ())

    @cached_property
    def needs_details(self) -> bool:
        """Whether a tested fact is one that only a device's row has."""
        return not self.tested_facts.issubset(RECORDED_FACTS)

    def check_filter(self, wanted: Filter) -> None:
        """Raises `InputError` if the filter cannot be combined with these options."""
        if self.unheld and wanted.selects_pods:
            raise InputError(
                "unheld hours belong to no pod, so they need all namespaces (-A), and no filter on pods or labels"
            )


class Period(NamedTuple):
    """A span of time in seconds since the epoch. It includes its start, and excludes its end."""

    start: int
    end: int

    @classmethod
    def of_bill(cls, wanted: Filter, now: datetime) -> "Period":
        """Returns the time that a bill covers. Nothing after `now` is billed."""
        start = int(wanted.since.timestamp()) if wanted.since else 0
        return cls(start, int(min(wanted.until or now, now).timestamp()))

    def count_common_seconds(self, start: int, end: int) -> int:
        return max(min(end, self.end) - max(start, self.start), 0)


def match_known_facts(selector: Selector, facts: Mapping[str, Value], described: bool) -> bool | None:
    """Returns whether a device matches, or None if that depends on a fact which is not known.

    Of a device that is not `described`, only the `RECORDED_FACTS` are known.
    """
    is_decided = True
    for term in selector.terms:
        if not described and term.key not in RECORDED_FACTS:
            is_decided = False
        elif not term.matches(facts.get(term.key)):
            return False
    return True if is_decided else None


class UsagePart(Model):
    """The time that one row has on devices which agree in the facts of `UsageOptions.split_by`."""

    facts: dict[str, Value] = Field(default_factory=dict)
    """Those of the facts that the devices have."""
    described: bool = True
    """False if some of the facts are not known, because no inventory that was read lists the devices."""
    ticks: Ticks

    def matches(self, selector: Selector) -> bool | None:
        """Returns None if the answer is not known. The selector may test only the facts of `split_by`."""
        return match_known_facts(selector, self.facts, self.described)


class UsageTotal(Model):
    """The device-hours of one group, such as a namespace's hours on one model."""

    key: str
    """The first of `keys`."""
    keys: dict[str, str]
    """The value of each grouping. It is empty for hours that have no such label, no known model, or no pod.

    The value of `device` is the device's latest name.
    """
    unheld: bool = False
    """Whether the row has the hours that were billed to no pod."""
    hardware_id: str | None = None
    """Which device the row is of, where usage is grouped by device."""
    gone: bool = False
    """Whether another device has replaced this one under the same name. The row then names it by its hardware ID."""
    device_hours: float
    estimated_hours: float = 0
    """How many of the hours have a start, an end or a share that is estimated."""
    idle_hours: float | None = None
    """In how many of `measured_hours` the pods did no work on their devices. Absent if nothing was measured."""
    measured_hours: float | None = None
    """For how many of the hours it is known whether the pods worked. The others may have been idle too."""
    parts: list[UsagePart] = Field(default_factory=list)
    """The exact time, if `UsageOptions.split_by` asks for it."""


class UsageReport(Model):
    """A tier's answer, with what it could not know beyond its `Coverage`."""

    totals: list[UsageTotal]
    """The largest comes first, and the unheld hours come last."""
    has_undescribed_devices: bool = False
    """Whether time is left out because the selector tests a fact that is not known of its devices."""
    presence_unknown_until: dict[str, Time] = Field(default_factory=dict)
    """By node, the time until which it is not known which devices it had, so that unheld hours may be missing."""


class BilledDevice(NamedTuple):
    """A device, or several that the question does not tell apart. What the question does not need may be empty."""

    node: str
    hardware_id: str
    facts: Mapping[str, Value]
    described: bool
    """Whether `facts` has more than the `RECORDED_FACTS`."""


class _LastUse(NamedTuple):
    """When a device was last used, and under which name. The time comes first, so that `max` finds the latest."""

    started_at: int
    node: str
    resource: str
    device_id: str


class _DeviceName(NamedTuple):
    name: str
    gone: bool


class _Group(NamedTuple):
    unheld: bool
    values: tuple[str, ...]
    """The value of each grouping. A device is given by its hardware ID."""


class _PartKey(NamedTuple):
    facts: tuple[tuple[str, Value], ...]
    described: bool


@dataclass(slots=True)
class _Sums:
    ticks: int = 0
    estimated_ticks: int = 0
    measured_ticks: int = 0
    idle_ticks: int = 0
    first_part: _PartKey | None = None
    ticks_of_other_parts: dict[_PartKey, int] | None = None
    """Most groups have one part, and so need no dictionary. The first part has the ticks that are not in here."""

    def add_to_part(self, part: _PartKey, ticks: int) -> None:
        self.first_part = self.first_part or part
        if part != self.first_part:
            self.ticks_of_other_parts = self.ticks_of_other_parts or {}
            self.ticks_of_other_parts[part] = self.ticks_of_other_parts.get(part, 0) + ticks

    def build_parts(self) -> list[UsagePart]:
        if self.first_part is None:
            return []
        ticks_by_part = dict(self.ticks_of_other_parts or {})
        ticks_by_part[self.first_part] = self.ticks - sum(ticks_by_part.values())
        parts = []
        for part in sorted(ticks_by_part, key=repr):  # A fact may be a number for one device and a text for another.
            if ticks_by_part[part]:
                parts.append(UsagePart(facts=dict(part.facts), described=part.described, ticks=ticks_by_part[part]))
        return parts


class Tally:
    """Accumulates device time by group. It takes a small part of the memory that its rows do, and builds them last."""

    def __init__(self, options: UsageOptions, max_rows: int | None = None) -> None:
        self._options = options
        self._max_rows = max_rows
        self._part_keys: dict[_PartKey, _PartKey] = {}
        """Each distinct key once, for all groups to share."""
        self._split_by = sorted(set(options.split_by or ()))
        self._splits_by_recorded_facts = set(self._split_by).issubset(RECORDED_FACTS)
        self._sums: defaultdict[_Group, _Sums] = defaultdict(_Sums)
        self._last_uses: dict[str, _LastUse] = {}
        self._has_undescribed_devices = False
        self._presence_unknown_until: dict[str, int] = {}

    def add(
        self,
        pod_values: Mapping[str, str] | None,
        device: BilledDevice,
        ticks: int,
        estimated_ticks: int = 0,
        idle_ticks: IdleTime | None = None,
    ) -> None:
        """Adds time, which may be negative. `pod_values` has the value of each pod grouping, or is None if unheld."""
        is_selected = match_known_facts(self._options.selector, device.facts, device.described)
        if is_selected is None and ticks > 0:
            self._has_undescribed_devices = True
        if not is_selected:
            return

        values = tuple(sys.intern(_get_value(grouping, pod_values or {}, device)) for grouping in self._options.by)
        sums = self._sums[_Group(pod_values is None, values)]
        if self._max_rows and len(self._sums) > self._max_rows:
            raise InputError(f"usage has more than {self._max_rows:,} rows; group it by fewer keys, or ask for a part")
        sums.ticks += ticks
        sums.estimated_ticks += estimated_ticks
        if idle_ticks:
            sums.measured_ticks += idle_ticks.measured
            sums.idle_ticks += idle_ticks.idle
        if self._options.split_by is not None:
            facts = tuple((key, device.facts[key]) for key in self._split_by if key in device.facts)
            part = _PartKey(facts, device.described or self._splits_by_recorded_facts)
            sums.add_to_part(self._part_keys.setdefault(part, part), ticks)

    def note_name(self, device: BilledDevice, used_at: int) -> None:
        """Notes a time at which the device had its name. A bill by device must do so for each device that it adds."""
        resource, device_id = str(device.facts["resource"]), str(device.facts["id"])
        use = _LastUse(used_at, sys.intern(device.node), sys.intern(resource), sys.intern(device_id))
        self._last_uses[sys.intern(device.hardware_id)] = max(use, self._last_uses.get(device.hardware_id, use))

    def note_unknown_presence(self, node: str, until: int | None) -> None:
        """Notes that the node may lack unheld hours before that time, if there is one."""
        if until is not None:
            self._presence_unknown_until[node] = max(until, self._presence_unknown_until.get(node, until))

    def build_report(self) -> UsageReport:
        return self.build_empty_report().replace(totals=list(self.iter_totals()))

    def build_empty_report(self) -> UsageReport:
        """Returns the report without its rows, for a caller that takes those from `iter_totals`."""
        unknown_until = {node: datetime.fromtimestamp(time, UTC) for node, time in self._presence_unknown_until.items()}
        return UsageReport(
            totals=[], has_undescribed_devices=self._has_undescribed_devices, presence_unknown_until=unknown_until
        )

    def iter_totals(self) -> Iterator[UsageTotal]:
        name_by_hardware_id = self._name_devices() if "device" in self._options.by else {}
        # Sorting is stable, and three passes need less memory than one with a tuple for each row.
        groups = sorted(self._sums)
        groups.sort(key=lambda group: self._sums[group].ticks, reverse=True)
        groups.sort(key=lambda group: group.unheld)
        for group in groups:
            sums = self._sums[group]
            keys = dict(zip(self._options.by, group.values, strict=True))
            hardware_id = keys.get("device")
            gone = False
            if hardware_id is not None:
                keys["device"], gone = name_by_hardware_id[hardware_id]
            yield UsageTotal(
                key=keys[self._options.by[0]],
                keys=keys,
                unheld=group.unheld,
                hardware_id=hardware_id,
                gone=gone,
                device_hours=sums.ticks / TICKS_PER_HOUR,
                estimated_hours=sums.estimated_ticks / TICKS_PER_HOUR,
                idle_hours=sums.idle_ticks / TICKS_PER_HOUR if sums.measured_ticks else None,
                measured_hours=sums.measured_ticks / TICKS_PER_HOUR if sums.measured_ticks else None,
                parts=sums.build_parts(),
            )

    def _name_devices(self) -> dict[str, _DeviceName]:
        """Returns the name of each device by its hardware ID.

        Of several devices that have had one name, the one that was used last keeps it, and the others are shown by
        their hardware IDs. Such a device is gone only if its resource is the same too: two resources may share an ID.
        """
        latest_first = sorted(((use, hardware_id) for hardware_id, use in self._last_uses.items()), reverse=True)
        name_by_hardware_id = {}
        names_taken = set()
        slots_taken = set()
        for use, hardware_id in latest_first:
            name = display_name(use.node, use.device_id)
            slot = use.node, use.resource, use.device_id
            shown_name = hardware_id if name in names_taken else name
            name_by_hardware_id[hardware_id] = _DeviceName(shown_name, gone=slot in slots_taken)
            names_taken.add(name)
            slots_taken.add(slot)
        return name_by_hardware_id


def _get_value(grouping: str, pod_values: Mapping[str, str], device: BilledDevice) -> str:
    match grouping:
        case "device":
            return device.hardware_id
        case "node":
            return device.node
        case "model" | "resource":
            return str(device.facts.get(grouping, ""))
    return pod_values.get(grouping, "")
