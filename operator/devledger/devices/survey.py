"""The result of a scan: the devices and problems that the sources have found on a host."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue

from devledger.api.spec import ResourceSpec
from devledger.api.status import Problem, Source
from devledger.devices.device import HostDevice


@dataclass(frozen=True)
class Reading:
    """What one source lists without any configuration."""

    source: Source
    devices: tuple[HostDevice, ...] = ()
    """The listed devices. Their rows name no resource."""
    problems: tuple[Problem, ...] = ()
    memory: Mapping[str, JsonValue] = field(default_factory=dict)
    """Data that the source gets back at its next reading, even after a restart of the agent."""


@dataclass(frozen=True)
class ConditionalProblem:
    """A problem to report if another plugin offers a resource that starts with `prefix`."""

    prefix: str
    problem: Problem
    """The problem's message has the placeholder `{resource}` for that resource's name."""


@dataclass(frozen=True)
class Survey:
    devices: tuple[HostDevice, ...] = ()
    """The devices of every resource in force, then the listed devices in no resource. `ignore` is not applied."""
    resources: tuple[ResourceSpec, ...] = ()
    """The resources in force, with `topology: discovered` replaced by the islands that were found.

    A resource whose configuration is unusable on this host appears with its last good configuration, if it had one.
    """
    problems: tuple[Problem, ...] = ()
    sources: tuple[Source, ...] = ()
    readings: tuple[Reading, ...] = ()
    """The readings of the sources that list devices without configuration and must remember them."""
    needed: tuple[ConditionalProblem, ...] = ()
    detected: tuple[HostDevice, ...] = ()
    """Devices that were found without configuration and are in no resource. They are shown, but not counted."""
    contested_ids: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For each resource, the ID given to each device that has clashed with another, even if it is unplugged.

    A device is known here by its hashed ID. The value is that hashed ID, or the plain one if the device has kept it.
    """
    shared_usb_serials: Mapping[str, str] = field(default_factory=dict)
    """The serial numbers that two USB devices have had at once, each with the port of the one that was there first.

    A serial number is written as the ID that it would give. The port is empty if both devices appeared together.
    """
