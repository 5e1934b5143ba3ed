"""A DeviceCordon takes one device out of service.

It is a kind of its own because whoever writes a spec can give host devices to pods, while anyone on call may cordon.
"""

import re

from pydantic import Field

from devledger.api import limits, names
from devledger.api.model import Metadata, Model, OpenEnum, Time, format_time
from devledger.api.status import CordonNote


def cordon_name(node: str, device: str, by: str) -> str:
    """One for each device and author, so that asking twice adds nothing and nobody overwrites another's reason."""
    start = re.sub(r"[^a-z0-9]+", "-", f"{node}-{device}".lower())
    return names.with_hash(start.rstrip("-"), f"{node}/{device}/{by}")


def in_words(note: CordonNote | None) -> str:
    """Like `cordoned by alice since 2026-01-01T00:00:00Z (RMA-123)`."""
    if note is None:
        return "cordoned"
    since = f"since {format_time(note.since)}" if note.since else ""
    return " ".join(filter(None, ("cordoned", note.by and f"by {note.by}", since, note.reason and f"({note.reason})")))


class CordonPhase(OpenEnum):
    PENDING = "Pending"
    DRAINING = "Draining"
    CORDONED = "Cordoned"
    NOT_FOUND = "NotFound"
    NOT_ENFORCED = "NotEnforced"


class HolderState(OpenEnum):
    HOLDS = "Holds"
    BLOCKED = "Blocked"
    EVICTED = "Evicted"
    UNCONFIRMED = "Unconfirmed"


DRAINED = (HolderState.BLOCKED, HolderState.EVICTED)
"""The states of a holder that a drain has asked to go."""


class CordonSpec(Model):
    node: str = Field(min_length=1, max_length=253)
    """The node that has the device."""
    device: str = Field(min_length=1, max_length=limits.ID_LENGTH)
    """The device's whole ID."""
    hardware_id: str | None = Field(default=None, min_length=1, max_length=limits.ID_LENGTH)
    """The device's `hardwareID`. With it, the cordon also covers the device after a spec has renamed it."""
    reason: str = Field(default="", max_length=1024)
    """Why, such as a ticket's number."""
    by: str = Field(default="", max_length=253)
    """Who asked for it. Only a user who may impersonate others can write a name that is not their own."""
    drain: bool = False
    """Evicts the pods that hold it, as their PodDisruptionBudgets allow."""


class CordonHolder(Model):
    namespace: str
    """The pod's namespace."""
    pod: str
    """The pod's name."""
    pod_uid: str
    """The pod's UID."""
    state: HolderState
    """`Holds`; `Blocked`: its eviction is refused; `Evicted`: it is ending; `Unconfirmed`: it has no binding."""
    message: str | None = None
    """Why a drain has not evicted it."""


class CordonStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that it speaks of."""
    phase: CordonPhase | None = None
    """Only `Draining` and `Cordoned` mean that no new pod gets the device. `Pending` waits for the node's agent."""
    message: str | None = None
    """The phase in words, and what to do."""
    since: Time | None = None
    """When the cordon was made."""
    holders: list[CordonHolder] = Field(default_factory=list)
    """The pods that still hold the device."""

    @property
    def settled(self) -> bool:
        """Whether waiting would change nothing. Another plugin's device is drained under `NotEnforced`."""
        going = any(holder.state in DRAINED for holder in self.holders)
        return not (going or self.phase in (CordonPhase.PENDING, CordonPhase.DRAINING))


class DeviceCordon(Model):
    """Takes one device out of service, for as long as it exists. The node and its other devices keep working."""

    metadata: Metadata
    spec: CordonSpec
    """The device, and why."""
    status: CordonStatus = Field(default_factory=CordonStatus)
    """Whether it is in force, and how far a drain has come."""

    @property
    def note(self) -> CordonNote:
        metadata, spec = self.metadata, self.spec
        return CordonNote(
            name=metadata.name,
            reason=spec.reason,
            by=spec.by,
            since=metadata.creation_timestamp,
            hardware_id=spec.hardware_id,
        )
