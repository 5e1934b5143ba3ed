"""Decides how long an Xid error keeps a GPU unhealthy.

The driver announces an Xid, but never the end of its cause. So a fault is saved in the reading, where it survives a
restart of the agent. It is cleared only by a reading in which the GPU works, and only if one of these holds too:

- The node has rebooted.
- The Xid needs a reset, and the GPU has shown damage that it no longer shows.
- The Xid needs no reset, and has not recurred for a while.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, cast

from devledger.api.model import Json, Model, Time
from devledger.api.status import Health
from devledger.devices.device import HostDevice
from devledger.devices.survey import Reading
from devledger.sources.nvidia.rows import GpuAnswers
from devledger.sources.nvidia.xids import Xid

_QUIET_PERIOD = timedelta(minutes=10)
# These are memory errors that could not be corrected or contained.
_XIDS_THAT_NEED_RESET = frozenset({48, 64, 95, 140})


class XidFault(Model):
    """An Xid that has not been cleared. It is stored on disk, so a field may be added but not renamed or changed."""

    gpu: str
    """The GPU's UUID."""
    instance: int | None = None
    """The MIG GPU instance that the fault is confined to, if any."""
    xid: int
    at: Time
    boot: str
    """The kernel's boot ID at the time of the Xid."""
    showed: bool = False
    """A reading has shown damage that only a reset clears. So a later reading that shows none proves the reset."""

    @property
    def needs_reset(self) -> bool:
        return self.xid in _XIDS_THAT_NEED_RESET

    def affects(self, device: HostDevice) -> bool:
        if self.instance is None:
            return self.gpu in (device.row.id, device.row.parent)
        if device.row.parent != self.gpu or device.instance is None:
            return False
        gpu_instance, _ = device.instance
        return gpu_instance == self.instance


def _read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def load_faults(reading: Reading) -> list[XidFault]:
    saved_faults = cast(list[Json], reading.memory.get("xids", []))
    return [XidFault.model_validate(saved_fault) for saved_fault in saved_faults]


def record_xid(reading: Reading, xid: Xid, at: datetime) -> Reading:
    """Returns the reading with a new fault, which replaces an earlier one for the same Xid in the same place."""
    has_mig_devices = any(device.row.parent == xid.gpu for device in reading.devices)
    instance = xid.instance if has_mig_devices else None
    faults = []
    for fault in load_faults(reading):
        if (fault.gpu, fault.instance, fault.xid) != (xid.gpu, instance, xid.number):
            faults.append(fault)
    faults.append(XidFault(gpu=xid.gpu, instance=instance, xid=xid.number, at=at, boot=_read_boot_id()))
    return apply_faults(reading, faults)


def drop_cleared_faults(faults: Sequence[XidFault], gpus: Sequence[GpuAnswers], at: datetime) -> list[XidFault]:
    """Returns the faults that these answers do not clear, and notes in them whether their GPU shows damage."""
    working_uuids = {gpu.uuid for gpu in gpus if not gpu.fault}
    damaged_uuids = {gpu.uuid for gpu in gpus if gpu.shows_damage}
    remaining = []
    for fault in faults:
        shows_damage = fault.gpu in damaged_uuids
        if fault.gpu in working_uuids and _is_cause_gone(fault, shows_damage, at):
            continue
        remaining.append(fault.replace(showed=fault.showed or shows_damage))
    return remaining


def _is_cause_gone(fault: XidFault, shows_damage: bool, at: datetime) -> bool:
    if fault.needs_reset:
        if fault.showed and not shows_damage:
            return True
    elif at - fault.at >= _QUIET_PERIOD:
        return True
    return fault.boot != _read_boot_id()


def apply_faults(reading: Reading, faults: Sequence[XidFault]) -> Reading:
    """Returns the reading with these faults in its rows and its memory. Faults of a forgotten GPU are dropped."""
    listed_ids = {device.row.id for device in reading.devices}
    faults = [fault for fault in faults if fault.gpu in listed_ids]
    # A row shows the last fault that affects it. The sort is stable, so that is the latest of the most severe.
    faults.sort(key=lambda fault: fault.needs_reset)
    devices = tuple(_mark_if_affected(device, faults) for device in reading.devices)
    memory: Mapping[str, Any] = reading.memory
    if faults:
        memory = {**memory, "xids": [fault.to_json() for fault in faults]}
    return dataclasses.replace(reading, devices=devices, memory=memory)


def _mark_if_affected(device: HostDevice, faults: Sequence[XidFault]) -> HostDevice:
    for fault in reversed(faults):
        if fault.affects(device):
            message = f"the driver reported Xid {fault.xid}"
            if fault.needs_reset:
                message += "; reset the GPU"
            return device.replace_in_row(health=Health.UNHEALTHY, reason="XidError", message=message)
    return device
