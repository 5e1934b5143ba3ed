"""The hardware errors that are still in effect, and the devices that they make unhealthy.

A driver announces an error, but never the end of its cause. So a fault is saved in the state file. It is dropped when
its device is taken out. Otherwise it is cleared only while the device works, and only if one of these holds too:

- The node has rebooted.
- The error needs no reset, and has not recurred for `QUIET_PERIOD`.
- The GPU has been reset. Nothing announces that either. But a reset shows when damage that NVML has reported is gone.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from devledger.api.reasons import DegradedReason
from devledger.api.status import Health
from devledger.devices.device import FLAPPING, HostDevice
from devledger.devices.identity import hardware_id_in_inventory
from devledger.devices.logged_errors import Effect

QUIET_PERIOD = timedelta(minutes=10)


class Fault(NamedTuple):
    """A hardware error of one device, with its recurrences. The state file stores these fields by name."""

    device: str
    """The device's ID, which is the `parent` of its partitions."""
    hardware_id: str
    code: str
    description: str
    effect: Effect
    is_xid: bool
    last_time: datetime
    boot_id: str
    may_be_reset: bool = False
    """From now on, a GPU that shows no damage has been reset.

    That is so once it has shown damage, once its driver has been loaded again, or if no agent has watched it.
    """


class Mark(NamedTuple):
    """What a fault writes into the rows of a device and its partitions."""

    device: str
    hardware_id: str
    reason: str
    message: str


def list_marks(faults: Iterable[Fault]) -> tuple[Mark, ...]:
    """Returns the marks of the faults that make a device unhealthy, the most severe first.

    A fault that recurs keeps an equal mark, so a storm of errors changes no row.
    """
    marks = []
    for fault in sorted(faults, key=lambda fault: fault.effect is not Effect.UNTIL_RESET):
        if fault.effect is Effect.NONE:
            continue
        if fault.is_xid:
            reason, message = "XidError", f"the driver reported {fault.code}"
        else:
            reason, message = "HardwareError", f"the kernel reported {fault.description}"
        if fault.effect is Effect.UNTIL_RESET:
            message += "; reset the GPU"
        marks.append(Mark(fault.device, fault.hardware_id, reason, message))
    return tuple(marks)


def apply_marks(device: HostDevice, marks: Sequence[Mark]) -> HostDevice:
    """Returns the device as unhealthy if it has a fault. That it is gone or flapping says more, and so stays."""
    row = device.row
    if row.reason in (DegradedReason.DEVICE_REMOVED, FLAPPING):
        return device
    for mark in marks:
        if row.hardware_id == mark.hardware_id or row.parent == mark.device:
            return device.replace_in_row(health=Health.UNHEALTHY, reason=mark.reason, message=mark.message)
    return device


def drop_cleared(faults: Iterable[Fault], devices: Iterable[HostDevice], boot_id: str, now: datetime) -> list[Fault]:
    """Returns the faults that remain. `devices` are as their sources report them, without any marks."""
    rows_by_hardware: defaultdict[str, list[HostDevice]] = defaultdict(list)
    for device in devices:
        rows_by_hardware[hardware_id_in_inventory(device.row)].append(device)

    remaining = []
    for fault in faults:
        rows = rows_by_hardware[fault.hardware_id]
        if rows and all(device.row.reason == DegradedReason.DEVICE_REMOVED for device in rows):
            continue
        shows_damage = any(device.shows_damage for device in rows)
        # Without a row, the device's plugin may only be restarting. Nothing then shows a reset, but time still passes.
        was_reset = bool(rows) and fault.may_be_reset and not shows_damage
        is_quiet = fault.effect is not Effect.UNTIL_RESET and now - fault.last_time >= QUIET_PERIOD
        is_cause_gone = was_reset or is_quiet or fault.boot_id != boot_id
        if is_cause_gone and (not rows or any(_is_working(device) for device in rows)):
            continue
        if shows_damage and fault.effect is Effect.UNTIL_RESET:
            fault = fault._replace(may_be_reset=True)
        remaining.append(fault)
    return remaining


def _is_working(device: HostDevice) -> bool:
    return device.row.health is not Health.UNHEALTHY and not device.row.stale
