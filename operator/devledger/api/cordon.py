"""A DeviceCordon takes one device out of service.

It is a separate kind so that it can have separate RBAC rules: writing an inventory's spec can give host devices to
pods, while anyone on call should be able to cordon.
"""

import re

from pydantic import Field

from devledger.api import limits, names
from devledger.api.model import Metadata, Model, OpenEnum, Time, format_time
from devledger.api.retest import RetestRequest, RetestRun
from devledger.api.status import CordonFacts, CordonNote


def build_cordon_name(node: str, device: str, by: str, hardware_id: str | None = None) -> str:
    """Builds a cordon's name, which is unique for each device and author.

    Asking twice therefore adds nothing, and nobody overwrites another person's reason. With `hardware_id`, the name
    also differs from that of a cordon on an earlier device with this ID.
    """
    start = re.sub(r"[^a-z0-9]+", "-", f"{node}-{device}".lower())
    identity = f"{node}/{device}/{by}"
    if hardware_id and hardware_id != device:
        identity += f"/{hardware_id}"
    return names.build_hashed_name(start.rstrip("-"), identity)


def describe_cordon_note(note: CordonNote | None) -> str:
    """Describes a device's cordons, like `cordoned by alice since 2026-01-01T00:00:00Z (RMA-123)`."""
    if note is None:
        return "cordoned"
    return ", and ".join(_describe_cordon(cordon) for cordon in (note, *note.others))


def _describe_cordon(note: CordonFacts) -> str:
    parts = ["cordoned"]
    if note.by:
        parts.append(f"by {note.by}")
    if note.since:
        parts.append(f"since {format_time(note.since)}")
    if note.reason:
        parts.append(f"({note.reason})")
    return " ".join(parts)


class CordonPhase(OpenEnum):
    PENDING = "Pending"
    DRAINING = "Draining"
    CORDONED = "Cordoned"
    TESTING = "Testing"
    NOT_FOUND = "NotFound"
    NOT_ENFORCED = "NotEnforced"


class EnforcedBy(OpenEnum):
    AGENT = "Agent"
    DEVICE_TAINT_RULE = "DeviceTaintRule"
    BLOCKER_POD = "BlockerPod"


class WaitingFor(OpenEnum):
    HOLDER = "Holder"
    PLUGIN = "Plugin"


class HolderState(OpenEnum):
    HOLDS = "Holds"
    BLOCKED = "Blocked"
    EVICTED = "Evicted"
    UNCONFIRMED = "Unconfirmed"


EVICTION_REQUESTED_STATES = (HolderState.BLOCKED, HolderState.EVICTED)
"""The states of a holder that a drain has tried to evict."""


class CordonSpec(Model):
    node: str = Field(min_length=1, max_length=253)
    """The node that has the device when the cordon is made."""
    device: str = Field(min_length=1, max_length=limits.ID_LENGTH)
    """The device's complete ID."""
    hardware_id: str | None = Field(default=None, min_length=1, max_length=limits.ID_LENGTH)
    """The device's `hardwareID`. If set, the cordon follows the device through a rename, and to another node."""
    reason: str = Field(default="", max_length=1024)
    """Why the device is cordoned, such as a ticket number."""
    by: str = Field(default="", max_length=253)
    """Who asked for the cordon. Only a user who may impersonate others can write a name other than their own."""
    drain: bool = False
    """Evicts the pods that hold the device, as far as their PodDisruptionBudgets allow."""
    test: RetestRequest | None = None
    """Tests the device once it is healthy and has no holder, and deletes the cordon after enough passes."""


class CordonHolder(Model):
    namespace: str
    """The pod's namespace."""
    pod: str
    """The pod's name."""
    pod_uid: str
    """The pod's UID."""
    state: HolderState
    """`Holds` means that the pod holds the device, `Blocked` that its eviction was refused, `Evicted` that it is
    terminating, and `Unconfirmed` that it has no DeviceBinding.
    """
    message: str | None = None
    """Why a drain has not evicted the pod."""


class CordonStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    phase: CordonPhase | None = None
    """The state of the cordon. Only `Draining`, `Cordoned` and `Testing` mean that no new pod gets the device, other
    than a test's. `Pending` means that the cordon has not taken effect yet.
    """
    enforced_by: EnforcedBy | None = None
    """How the device is kept from new pods, or will be while the phase is `Pending`: by devledger's own agent, by a
    rule for another DRA driver, or by a pod that holds another device plugin's device.
    """
    waiting_for: WaitingFor | None = None
    """Why `Pending` may last. `Holder` means that a pod still holds the device, and `Plugin` that its plugin or driver
    does not offer it at present.
    """
    blockers: list[str] = Field(default_factory=list)
    """The names of the blocker pods that hold the device, in devledger's namespace."""
    message: str | None = None
    """A human-readable explanation of the phase, and what to do."""
    since: Time | None = None
    """When the cordon was created."""
    holders: list[CordonHolder] = Field(default_factory=list)
    """The pods that still hold the device."""
    tests: list[RetestRun] = Field(default_factory=list)
    """The latest runs of the device's tests, oldest first."""
    roaming: bool = False
    """If true, the device may have left `spec.node`, and every node withholds it when it arrives."""
    found_on: list[str] = Field(default_factory=list)
    """The nodes that list the device while the cordon roams. The rest of the status describes the first."""
    shared_with: list[str] = Field(default_factory=list)
    """Other nodes that have a different device with the same `hardwareID`. The cordon never applies there."""

    @property
    def settled(self) -> bool:
        """Whether waiting longer would change nothing.

        The phase alone does not tell, because another plugin's device is drained in the phases `Pending` and
        `NotEnforced`, and because a device that its plugin does not offer stays `Pending` until it is repaired.
        """
        if self.phase in (CordonPhase.PENDING, CordonPhase.DRAINING) and self.waiting_for is not WaitingFor.PLUGIN:
            return False
        return not any(holder.state in EVICTION_REQUESTED_STATES for holder in self.holders)


class DeviceCordon(Model):
    """Takes one device out of service, for as long as it exists. The node and its other devices keep working."""

    metadata: Metadata
    spec: CordonSpec
    """Which device to cordon, and why."""
    status: CordonStatus = Field(default_factory=CordonStatus)
    """Whether the cordon is in force, and how far a drain has progressed."""

    @property
    def node(self) -> str:
        """The node that has the device, as far as that is known."""
        return self.status.found_on[0] if self.status.found_on else self.spec.node

    @property
    def nodes(self) -> list[str]:
        """The cordon's own node, and those to which it has followed the device."""
        return list(dict.fromkeys([self.spec.node, *self.status.found_on]))

    @property
    def note(self) -> CordonNote:
        """The summary of this cordon that the device's row in the inventory shows."""
        return CordonNote(
            name=self.metadata.name,
            reason=self.spec.reason,
            by=self.spec.by,
            since=self.metadata.creation_timestamp,
            hardware_id=self.spec.hardware_id,
        )
