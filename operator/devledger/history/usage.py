"""Adds up device-hours. `sum_device_hours` defines the result, and the archive's SQL must give the same."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from devledger.api.model import Model
from devledger.devices.identity import display_name
from devledger.history.filters import Filter
from devledger.history.records import DeviceUse, HoldRecord

GROUPINGS = ("namespace", "device", "model", "node", "resource")
BY_LABEL = "label:"
"""The prefix of a grouping by a label, which is written `label:KEY`."""


class UsageTotal(Model):
    """The device-hours of one group, such as a namespace or a device."""

    key: str
    """Empty for the hours that have no such label, or no known model. For a device, its latest name."""
    hardware_id: str | None = None
    """Which device the row is of, where usage is grouped by device."""
    gone: bool = False
    """Whether another device has replaced this one under the same name. `key` is then this one's hardware ID."""
    device_hours: float
    estimated_hours: float = 0
    """How many of the hours come from uses that are estimated."""


class LastUse(NamedTuple):
    """When a device was last used, and under which name. The time comes first, so that `max` finds the latest."""

    started_at: float
    node: str
    resource: str
    device_id: str


class Tally:
    """Accumulates device-seconds by group. Both tiers build their rows with it, so they name devices alike."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._estimated_seconds: defaultdict[str, float] = defaultdict(float)
        self._last_uses: dict[str, LastUse] = {}

    def add(self, key: str, seconds: float, estimated_seconds: float, last_use: LastUse | None = None) -> None:
        """Where usage is grouped by device, `key` is the hardware ID, and `last_use` gives the device a name."""
        self._seconds[key] += seconds
        self._estimated_seconds[key] += estimated_seconds
        if last_use:
            self._last_uses[key] = max(last_use, self._last_uses.get(key, last_use))

    def totals(self) -> list[UsageTotal]:
        """Returns the rows, the largest first."""
        rows = {}
        for key, seconds in self._seconds.items():
            rows[key] = UsageTotal(
                key=key, device_hours=seconds / 3600, estimated_hours=self._estimated_seconds[key] / 3600
            )

        # Of several devices that have had one name, the one that was used last keeps it, and the others are shown by
        # their hardware IDs. Such a device is gone only if its resource is the same too: two resources may share an ID.
        names_taken = set()
        slots_taken = set()
        for hardware_id, use in sorted(self._last_uses.items(), key=lambda item: (item[1], item[0]), reverse=True):
            name = display_name(use.node, use.device_id)
            slot = use.node, use.resource, use.device_id
            key = hardware_id if name in names_taken else name
            rows[hardware_id] = rows[hardware_id].replace(key=key, hardware_id=hardware_id, gone=slot in slots_taken)
            names_taken.add(name)
            slots_taken.add(slot)
        return sorted(rows.values(), key=lambda total: (-total.device_hours, total.key))


def sum_device_hours(records: Iterable[HoldRecord], wanted: Filter, by: str, now: datetime) -> list[UsageTotal]:
    """Adds up each matching use, clipped to the period and multiplied by its share. A running use ends `now`."""
    tally = Tally()
    for record in filter(wanted.admits, records):
        for use in filter(wanted.admits_use, record.uses):
            seconds = _seconds_in_period(use, wanted, now) * use.share
            estimated_seconds = seconds if use.estimated else 0
            if by == "device":
                last_use = LastUse(use.started_at.timestamp(), record.node, use.resource, use.id)
                tally.add(use.hardware_id, seconds, estimated_seconds, last_use)
            else:
                tally.add(_key_of(record, use, by), seconds, estimated_seconds)
    return tally.totals()


def _seconds_in_period(use: DeviceUse, wanted: Filter, now: datetime) -> float:
    start = max(use.started_at, wanted.since) if wanted.since else use.started_at
    end = use.ended_at or now
    if wanted.until:
        end = min(end, wanted.until)
    return max((end - start).total_seconds(), 0)


def _key_of(record: HoldRecord, use: DeviceUse, by: str) -> str:
    match by:
        case "namespace":
            return record.namespace
        case "model":
            return use.model or ""
        case "node":
            return record.node
        case "resource":
            return use.resource
    return record.labels.get(by.removeprefix(BY_LABEL), "")
