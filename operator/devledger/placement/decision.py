"""The three things that placement can decide for a pod."""

from dataclasses import dataclass, field
from typing import NamedTuple

from devledger.api.reasons import Waiting
from devledger.api.status import Reservation


@dataclass(frozen=True, slots=True)
class Send:
    """The pod goes to this node."""

    node: str
    reservations: list[Reservation]
    """There is no reservation for the devices of another plugin, because devledger cannot keep those for a pod."""
    devices: list[str]
    """The IDs that the pod gets. For another plugin's devices, they are only some that it could get."""


@dataclass(frozen=True, slots=True)
class Release:
    """The pod is handed off: its gate is lifted at once, and its scheduler picks the node."""

    exclusion_label: str | None = None
    """The pod is kept off the nodes that have this label. Without one, its affinity stays as it is."""
    hostnames: tuple[str, ...] = ()
    """If there are any, the pod may go only to these hosts."""


class AwaitedDevices(NamedTuple):
    node: str
    resource: str
    ids: list[str]


@dataclass(frozen=True, slots=True)
class Wait:
    """The pod cannot run yet."""

    reason: Waiting
    message: str
    awaited: list[AwaitedDevices] = field(default_factory=list, compare=False)
    """The devices to keep for the pod, so that it is their next holder."""
    busy: list[AwaitedDevices] = field(default_factory=list, compare=False)
    """The allowed devices that other pods hold, on the node that the message is about."""


Decision = Send | Release | Wait
