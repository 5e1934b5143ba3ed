"""A reading of what really uses the node's devices: the processes on each device, and the work that was done.

A reading covers the interval since the reading before it, so that work between two readings is not missed. Whatever
could not be measured is None, never zero or empty. A device whose reading failed or hung has nothing but None.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from devledger.api.measuring import Measure


class Method(StrEnum):
    """How a device is read."""

    NVML = "NVML"
    DRM = "DRM"
    """The DRM drivers' statistics for each open file, and for AMD's GPUs also KFD."""
    OPEN_FILES = "OpenFiles"
    """Only who has one of the device's files open."""


class Access(StrEnum):
    """What a process has of a device."""

    OPEN = "Open"
    """It has one of the device's files open. On a GPU, the driver shows neither memory nor work for it."""
    CONTEXT = "Context"
    """The driver lists it as a client of the GPU, with a context or with memory."""
    MPS_CLIENT = "MpsClient"
    """It uses an NVIDIA GPU through the MPS server, to which the driver may attribute its work."""


class Abilities(NamedTuple):
    """What can be measured of a device. Unlike the figures, this stays the same from one reading to the next."""

    measured: frozenset[Measure] = frozenset()
    limit: str = ""
    """Why the rest cannot be measured."""


OPEN_FILES_ABILITIES = Abilities(frozenset({Measure.PROCESSES}), "only who has a device's file open can be seen")


@dataclass(frozen=True, slots=True)
class DeviceProcess:
    """A process on a device. It was alive both before and after the driver named it, so its PID was not reused."""

    pid: int
    start_ticks: int
    """When it started, in clock ticks since the boot. Together with `pid`, this identifies it within one boot."""
    name: str
    pod_uid: str | None = None
    """The kubelet's UID of its pod. Some cgroup layouts have only the container's ID."""
    container_id: str | None = None
    """The ID of its container, without the runtime's prefix. A process of the host has neither this nor `pod_uid`."""
    access: Access = Access.OPEN
    memory_mib: int | None = None
    """How much of the device's memory it has now."""
    busy_seconds: float | None = None
    """For about how long it kept the device busy in the interval. It is above 0 if it did any work at all."""

    @property
    def worked(self) -> bool | None:
        return None if self.busy_seconds is None else self.busy_seconds > 0


@dataclass(frozen=True, slots=True)
class DeviceUse:
    """What one reading tells about one device, MIG device or partition."""

    method: Method
    processes: tuple[DeviceProcess, ...] | None = None
    """The processes on the device now, or None if that is unknown. The agent and its children are left out."""
    unnamed_processes: int = 0
    """How many more processes the driver listed that could not be identified, as when one has just ended."""
    seconds: float | None = None
    """The length of the interval. It is None for the first reading of a device and the first after a failure, which
    then have no `busy_seconds` and no `energy_joules` either.
    """
    busy_seconds: float | None = None
    """For about how long the device was busy in the interval. It is above 0 if it did any work at all."""
    unattributed_work: bool = False
    """Whether some of that work is in no process's `busy_seconds`, as when a process came and went in the interval.

    Any holder may have done that work, so the interval does not show that a holder was idle.
    """
    memory_mib: int | None = None
    """How much of the device's memory is in use now."""
    energy_joules: float | None = None
    """What the device consumed in the interval. A divided GPU has this figure, and its parts do not."""
    failure: str | None = None
    """Why the reading of this device failed. Everything else is then unknown."""
    abilities: Abilities = field(default_factory=Abilities)

    @property
    def worked(self) -> bool | None:
        return None if self.busy_seconds is None else self.busy_seconds > 0


@dataclass(frozen=True)
class UseReading:
    """One reading of all of the node's devices."""

    sequence: int
    """Counts the readings of this run of the agent, from 1. Many steps see a reading, and only one may add it up."""
    time: datetime
    """The wall-clock time at which the interval ended."""
    clock: float
    """The same moment in monotonic seconds."""
    devices: Mapping[str, DeviceUse] = field(default_factory=dict)
    """The devices by their `HostDevice.hardware`. A device of which no file and no driver is known has no entry."""
