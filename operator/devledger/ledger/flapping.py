"""Damps devices that keep coming and going, such as one on a loose cable.

A device "fails" when it vanishes or turns unhealthy. After `_FAILURES_TO_FLAP` failures within `WINDOW_SECONDS` it is
flapping. The inventory then shows an unhealthy and unchanging stand-in for it, until it has been steady for
`STEADY_SECONDS`. All times are readings of the monotonic clock.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from devledger.api.status import Health
from devledger.devices.device import FLAPPING, HostDevice
from devledger.devices.identity import hardware_id_in_inventory

WINDOW_SECONDS = 60
STEADY_SECONDS = 30
_FAILURES_TO_FLAP = 3
# The last failure before flapping is shown for at least this long. A loose cable then goes from that failure straight
# to flapping, without one more recovery in between.
_LAST_CHANCE_SECONDS = 1


@dataclass(frozen=True)
class Flap:
    """The record of one piece of hardware that has recently failed."""

    resources: frozenset[str | None]
    failed_at: tuple[float, ...] = ()
    stand_ins: Sequence[HostDevice] | None = None
    """The rows that are shown in place of its real ones. None shows the real ones, and an empty list shows none."""
    flapping: bool = False
    last_changed_at: float = math.inf
    """When it last came or went while flapping. Infinity, as after a restart of the agent, is replaced with now."""

    def with_failure(self, before: Sequence[HostDevice], after: Sequence[HostDevice], clock: float) -> "Flap":
        """Counts one more failure. `before` and `after` are the hardware's rows on either side of it."""
        recent_failures = [failure for failure in self.failed_at if clock - failure <= WINDOW_SECONDS]
        failed_at = (*recent_failures, clock)
        if len(failed_at) < _FAILURES_TO_FLAP:
            is_last_chance = len(failed_at) == _FAILURES_TO_FLAP - 1
            return replace(self, failed_at=failed_at, stand_ins=after if is_last_chance else None)
        message = f"it keeps coming and going, and is out of service until it has been steady for {STEADY_SECONDS}s"
        stand_ins = [
            device.replace_in_row(health=Health.UNHEALTHY, reason=FLAPPING, message=message) for device in before
        ]
        return replace(self, failed_at=failed_at, stand_ins=stand_ins, flapping=True)

    def advance_to(self, clock: float) -> "Flap | None":
        """Returns the record as of `clock`, or None once it has expired."""
        if self.flapping:
            if clock - self.last_changed_at >= STEADY_SECONDS:
                return None
            return replace(self, last_changed_at=min(self.last_changed_at, clock))
        since_failure = clock - self.failed_at[-1]
        if since_failure > WINDOW_SECONDS:
            return None
        if self.stand_ins is not None and since_failure >= _LAST_CHANCE_SECONDS:
            return replace(self, stand_ins=None)
        return self


@dataclass(frozen=True)
class Flaps:
    """The records of all of a node's hardware that has recently failed."""

    by_hardware_id: Mapping[str, Flap] = field(default_factory=dict)
    last_failure_at: float = -math.inf
    """When a device that was not flapping last failed."""

    @classmethod
    def from_stand_ins(cls, flapping: Iterable[HostDevice]) -> "Flaps":
        """Restores the records from the stand-ins that the state file has kept."""
        flaps = {}
        for hardware_id, devices in _group_by_hardware_id(flapping).items():
            resources = frozenset(device.row.resource for device in devices)
            flaps[hardware_id] = Flap(resources, stand_ins=devices, flapping=True)
        return cls(flaps)

    @property
    def flapping(self) -> list[HostDevice]:
        """The stand-ins of the devices that are flapping."""
        devices: list[HostDevice] = []
        for flap in self.by_hardware_id.values():
            if flap.flapping:
                devices.extend(flap.stand_ins or ())
        return devices

    @property
    def stand_ins(self) -> Mapping[str, Sequence[HostDevice]]:
        """All stand-ins, by hardware ID."""
        return {key: flap.stand_ins for key, flap in self.by_hardware_id.items() if flap.stand_ins is not None}

    def update(
        self, old: Sequence[HostDevice], new: Sequence[HostDevice], edited_resources: Collection[str], clock: float
    ) -> "Flaps":
        """Returns the records after the node's devices have gone from `old` to `new`.

        What an edit of the spec does to a resource's devices is no failure, and their records start afresh.
        """
        if not self.by_hardware_id and new[: len(old)] == old:
            return self  # Devices were added at most, which is the common case.
        flaps = dict(self.by_hardware_id)
        last_failure_at = self.last_failure_at

        changed_ids = self._find_changed_hardware(old, new)
        old_rows = _group_by_hardware_id(old, only=changed_ids)
        new_rows = _group_by_hardware_id(new, only=changed_ids)
        for hardware_id in changed_ids:
            before, after = old_rows[hardware_id], new_rows[hardware_id]
            was_working = _is_working(before)
            if was_working == _is_working(after):
                continue
            flap = flaps.get(hardware_id)
            if flap and flap.flapping:
                flaps[hardware_id] = replace(flap, last_changed_at=clock)
            elif was_working and (after or not _may_vanish_on_purpose(before[0])):
                flap = flap or Flap(frozenset(device.row.resource for device in before))
                flaps[hardware_id] = flap.with_failure(before, after, clock)
                last_failure_at = clock

        remaining = {}
        for hardware_id, flap in flaps.items():
            advanced = flap.advance_to(clock)
            if advanced and flap.resources.isdisjoint(edited_resources):
                remaining[hardware_id] = advanced
        return Flaps(remaining, last_failure_at)

    def _find_changed_hardware(self, old: Sequence[HostDevice], new: Sequence[HostDevice]) -> set[str]:
        """Returns the hardware IDs that may have failed or come back. An unchanged device is the same object."""
        unchanged = set(map(id, old)).intersection(map(id, new))
        changed_ids = {hardware_id_in_inventory(device.row) for device in old if id(device) not in unchanged}
        if self.by_hardware_id:
            appeared_ids = {hardware_id_in_inventory(device.row) for device in new if id(device) not in unchanged}
            changed_ids |= self.by_hardware_id.keys() & appeared_ids
        return changed_ids


def _group_by_hardware_id(
    devices: Iterable[HostDevice], only: Collection[str] | None = None
) -> defaultdict[str, list[HostDevice]]:
    groups: defaultdict[str, list[HostDevice]] = defaultdict(list)
    if only is not None and not only:
        return groups
    for device in devices:
        hardware_id = hardware_id_in_inventory(device.row)
        if only is None or hardware_id in only:
            groups[hardware_id].append(device)
    return groups


def _is_working(devices: Sequence[HostDevice]) -> bool:
    """Tells whether the hardware behind these rows is present and not unhealthy."""
    return bool(devices) and all(device.row.health is not Health.UNHEALTHY for device in devices)


def _may_vanish_on_purpose(device: HostDevice) -> bool:
    """Partitions come and go on purpose, and so do the devices of another DRA driver, whose name has no slash."""
    if device.row.parent:
        return True
    resource = device.row.resource
    return "/" not in resource if resource else False
