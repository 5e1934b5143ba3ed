"""Joins the activity of a pod's assignments, and adds it up over the pod's devices."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from devledger.api.activity import DeviceActivity
from devledger.api.status import Assignment
from devledger.history.records import DeviceUse


class ActivityTotals(NamedTuple):
    """The fields of these names in a record."""

    idle_since: datetime | None = None
    active_seconds: int | None = None
    idle_seconds: int | None = None
    peak_memory_mib: int | None = None
    energy_wh: float | None = None


class PodActivity(NamedTuple):
    """The fields of these names in a binding's status."""

    activity: list[DeviceActivity]
    idle_since: datetime | None = None
    active_seconds: int | None = None
    idle_seconds: int | None = None
    peak_memory_mib: int | None = None
    energy_wh: float | None = None


def list_activity(assignments: Iterable[Assignment]) -> list[DeviceActivity]:
    """Returns one entry for each device of a pod that has any, sorted by the device's ID.

    Work is measured for the pod, so containers that have the same device repeat one entry. The oldest hold has been
    measured for the longest time, so its entry is used.
    """
    by_device: dict[str, DeviceActivity] = {}
    for assignment in sorted(assignments, key=lambda assignment: (assignment.started_at, assignment.container)):
        for entry in assignment.activity:
            by_device.setdefault(entry.device, entry)
    return [by_device[device_id] for device_id in sorted(by_device)]


def summarise_activity(assignments: Sequence[Assignment]) -> PodActivity:
    """Returns whether all of a running pod's devices are idle, or what an ended pod has used in all."""
    entries = list_activity(assignments)
    has_ended = all(assignment.ended_at for assignment in assignments)
    covers_all_devices = _covers_all_devices(entries, assignments)
    return PodActivity(entries, *add_up_devices(entries, has_ended=has_ended, covers_all_devices=covers_all_devices))


def add_up_devices(
    entries: Sequence[DeviceActivity | DeviceUse], *, has_ended: bool, covers_all_devices: bool
) -> ActivityTotals:
    """Returns a pod's figures from those of its measured devices. Bindings and records both get theirs from this."""
    if not entries:
        return ActivityTotals()
    if not has_ended:
        idle_starts = [entry.idle_since for entry in entries if entry.idle_since]
        all_idle = covers_all_devices and len(idle_starts) == len(entries)
        return ActivityTotals(idle_since=max(idle_starts) if all_idle else None)

    active_seconds = [entry.active_seconds for entry in entries if entry.active_seconds is not None]
    idle_seconds = [entry.idle_seconds for entry in entries if entry.idle_seconds is not None]
    peaks = [entry.peak_memory_mib for entry in entries if entry.peak_memory_mib is not None]
    energies = [entry.energy_wh for entry in entries if entry.energy_wh is not None]
    has_all_energy = covers_all_devices and len(energies) == len(entries)
    return ActivityTotals(
        active_seconds=sum(active_seconds) if active_seconds else None,
        idle_seconds=sum(idle_seconds) if idle_seconds else None,
        peak_memory_mib=max(peaks, default=None),
        energy_wh=round(math.fsum(energies), 3) if has_all_energy else None,
    )


def _covers_all_devices(entries: Sequence[DeviceActivity], assignments: Sequence[Assignment]) -> bool:
    covered_ids = {entry.device for entry in entries}
    for assignment in assignments:
        if assignment.unattributed_id_count or not covered_ids.issuperset(assignment.omitted_devices):
            return False
        if any(device.id not in covered_ids for device in assignment.devices):
            return False
    return True
