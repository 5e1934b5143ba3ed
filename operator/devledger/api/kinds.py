"""The custom resources that say what there is, who holds it, and who did."""

from pydantic import Field

from devledger.api.model import Metadata, Model, OpenEnum, Time
from devledger.api.profile import ProfileStatus
from devledger.api.spec import InventorySpec, ProfileSpec
from devledger.api.status import Assignment, Change, EndedBy, HeldDevice, InventoryStatus, PinVerdict


class DeviceInventory(Model):
    """The devices of one node, and who holds them. It is named after the node."""

    metadata: Metadata
    spec: InventorySpec = Field(default_factory=InventorySpec)
    """What to serve, name, ignore and expect. Whoever can write it can give the node's devices to pods."""
    status: InventoryStatus = Field(default_factory=InventoryStatus)
    """What the node's agent sees, and what the operator concludes."""


class DeviceProfile(Model):
    """A spec for every node that has certain labels. Profiles merge in name order, before the inventory's own spec."""

    metadata: Metadata
    spec: ProfileSpec = Field(default_factory=ProfileSpec)
    """What to serve, name, ignore and expect. Whoever can write it can give the nodes' devices to pods."""
    status: ProfileStatus = Field(default_factory=ProfileStatus)
    """What has come of it on the nodes."""


class Phase(OpenEnum):
    PENDING = "Pending"
    BOUND = "Bound"
    DEGRADED = "Degraded"
    RELEASED = "Released"


class BindingSpec(Model):
    pod_name: str
    """The pod's name."""
    pod_uid: str
    """The pod's UID."""
    node_name: str | None = None
    """The node that has the devices. A `Pending` binding has none."""


class BoundDevice(HeldDevice):
    resource: str
    """The resource, or the DRA driver."""
    claim: str | None = None
    """The ResourceClaim that it comes from."""
    containers: list[str] = Field(default_factory=list)
    """The containers that have it."""


class BindingStatus(Model):
    phase: Phase
    """`Pending`: a pinned pod waits. `Bound`: it has its devices. `Degraded`: see `reason`. `Released`: it ended."""
    reason: str | None = None
    """Why the pod waits, or what is wrong."""
    message: str | None = None
    """The reason in words."""
    resources: str | None = None
    """The resources that the pod has or waits for, joined with commas."""
    device_ids: str | None = None
    """The devices' IDs, joined with commas."""
    pin: PinVerdict | None = None
    """Whether the devices keep the pod's pin. Absent without a pin."""
    bound_at: Time | None = None
    """When the pod got its devices."""
    released_at: Time | None = None
    """When the pod ended."""
    release_estimated: bool = False
    """`releasedAt` is when the end was noticed. The pod may have ended earlier."""
    outcome: str | None = None
    """How the pod ended, in words for people. Programs read `endedBy`, `failed` and `exitCode`."""
    ended_by: EndedBy | None = None
    """Who ended the pod: the workload itself, a user or controller that deleted it, the cluster, or the node."""
    failed: bool = False
    """Whether the workload failed."""
    exit_code: int | None = None
    """The exit code of the last run, of a container with a device, that ended by itself."""
    restarts: int = 0
    """How often the kubelet has restarted the containers that have devices."""
    paths: str | None = None
    """The devices' files on the host, joined with commas."""
    omitted: int = 0
    """How many further kubelet IDs the pod has, which `devices` has no room for."""
    devices: list[BoundDevice] = Field(default_factory=list)
    """What the kubelet gave the pod."""


class DeviceBinding(Model):
    """The physical devices that one pod received. It is named after the pod, and is deleted with it."""

    metadata: Metadata
    spec: BindingSpec
    """The pod."""
    status: BindingStatus
    """Its devices, and how they are doing."""


class PastHold(Assignment):
    sequence: int | None = None
    """Rises by one with each added or corrected hold, and by two past a loss. The oldest stored holds have none."""


class DeviceHistory(Model):
    """What ran on the devices of one node, kept after the pods are gone. It is named after the node."""

    metadata: Metadata
    holds: list[PastHold] = Field(default_factory=list)
    """The node's last 500 ended holds, oldest first."""
    count: int | None = None
    """How many holds it has."""
    sequence: int | None = None
    """The highest `sequence` that a hold has had."""
    changes: list[Change] = Field(default_factory=list)
    """The node's last hardware changes, oldest first."""
    copied_labels: list[str] = Field(default_factory=list)
    """The keys of the pods' labels that new holds keep."""
    complete_since: Time | None = None
    """Every hold that ended after this time is listed. Earlier ones may be missing."""
    node_gone_at: Time | None = None
    """When the operator found the node gone. It deletes the history 30 days later."""
