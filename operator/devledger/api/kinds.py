"""The custom resources for which devices a node has, which pods hold them, and which pods held them before."""

from pydantic import Field

from devledger.api.activity import DeviceActivity
from devledger.api.device_errors import DeviceError, HealthChange, LogCoverage
from devledger.api.model import Metadata, Model, OpenEnum, Time
from devledger.api.profile import ProfileStatus
from devledger.api.spec import InventorySpec, ProfileSpec
from devledger.api.status import Assignment, Change, ChangeType, EndedBy, HeldDevice, InventoryStatus, PinVerdict
from devledger.api.unheld import Disturbance


class DeviceInventory(Model):
    """The devices of one node, and who holds them. It is named after the node."""

    metadata: Metadata
    spec: InventorySpec = Field(default_factory=InventorySpec)
    """Which devices to serve, name, ignore and expect. Anyone who can write it can give the node's devices to pods."""
    status: InventoryStatus = Field(default_factory=InventoryStatus)
    """What the node's agent observes, and what the operator concludes from that."""


class DeviceProfile(Model):
    """A spec for every node that has certain labels. Profiles merge in name order, before the inventory's own spec."""

    metadata: Metadata
    spec: ProfileSpec = Field(default_factory=ProfileSpec)
    """Which devices to serve, name, ignore and expect. Anyone who can write it can give the nodes' devices to pods."""
    status: ProfileStatus = Field(default_factory=ProfileStatus)
    """How far the matching nodes have applied the profile."""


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
    """The name of the device's resource, or of its DRA driver."""
    claim: str | None = None
    """The ResourceClaim that the device comes from."""
    containers: list[str] = Field(default_factory=list)
    """The containers that have the device."""


class BindingStatus(Model):
    phase: Phase
    """`Pending` means that a pinned pod waits for devices, and `Bound` that the pod has them. `Degraded` means that
    something is wrong, which `reason` names. `Released` means that the pod has ended.
    """
    reason: str | None = None
    """Why the pod is waiting, or what is wrong with its devices."""
    message: str | None = None
    """A human-readable explanation of `reason`."""
    resources: str | None = None
    """The resources that the pod has or waits for, joined with commas."""
    device_ids: str | None = None
    """The devices' IDs, joined with commas."""
    pin: PinVerdict | None = None
    """Whether the devices satisfy the pod's pin. It is absent if the pod has no pin."""
    verified: bool | None = None
    """True once the files of all the pod's devices have been seen inside its containers, and false if a container lacks
    one. It is absent until then, and where devledger cannot look.
    """
    bound_at: Time | None = None
    """When the pod got its devices."""
    released_at: Time | None = None
    """When the pod ended."""
    release_estimated: bool = False
    """If true, `releasedAt` is when the pod's end was noticed. The pod may have ended earlier."""
    outcome: str | None = None
    """A human-readable description of how the pod ended. Programs should read `endedBy`, `failed` and `exitCode`."""
    ended_by: EndedBy | None = None
    """Who ended the pod: the workload itself, a user or controller that deleted it, the cluster, or the node."""
    preempted_by: str | None = None
    """The pinned pod for which devledger preempted this one: its name in the same namespace, and otherwise its UID."""
    failed: bool = False
    """Whether the workload failed."""
    exit_code: int | None = None
    """The exit code of the last run that ended by itself, among the containers that have a device."""
    restarts: int = 0
    """How many times the kubelet has restarted the containers that have devices."""
    paths: str | None = None
    """The devices' files on the host, joined with commas."""
    omitted: int = 0
    """How many of the pod's kubelet IDs are left out of `devices` for lack of space."""
    devices: list[BoundDevice] = Field(default_factory=list)
    """The devices that the kubelet gave the pod."""
    errors: list[DeviceError] = Field(default_factory=list)
    """The errors of the devices while the pod held them, oldest first."""
    health_changes: list[HealthChange] = Field(default_factory=list)
    """When the devices became unhealthy, vanished or recovered while the pod held them, oldest first."""
    disturbed_since: Time | None = None
    """Since when a process that does not hold one of the pod's devices has been using it. It is absent while no such
    process is known.
    """
    disturbances: list[Disturbance] = Field(default_factory=list)
    """When such processes used the devices while the pod held them, oldest first."""
    kernel_log: LogCoverage | None = None
    """For how much of the hold the agent has read the kernel log. It is absent if the agent has read none of it. Unless
    it is `Complete`, the devices may have had errors that `errors` lacks.
    """
    idle_since: Time | None = None
    """When the running pod last worked on any of its devices, if all of them are idle. If only some are idle, it is
    absent, and `activity` names those.
    """
    active_seconds: int | None = None
    """For an ended pod, the sum of `activeSeconds` over the devices in `activity`."""
    idle_seconds: int | None = None
    """For an ended pod, the sum of `idleSeconds` over the devices in `activity`."""
    peak_memory_mib: int | None = None
    """For an ended pod, the most memory that it had on any one device."""
    energy_wh: float | None = None
    """For an ended pod, the energy that its devices consumed, in watt-hours. It is absent unless known for them all."""
    activity: list[DeviceActivity] = Field(default_factory=list)
    """What the pod has done with each device that can be measured. While the pod runs, only the devices that are or
    have been idle are listed.
    """


class DeviceBinding(Model):
    """The physical devices that one pod received. It is named after the pod, and is deleted with it."""

    metadata: Metadata
    spec: BindingSpec
    """Identifies the pod and its node."""
    status: BindingStatus
    """The pod's devices and their health."""


class PastHold(Assignment):
    sequence: int | None = None
    """A number that increases by one with each added or corrected hold, and by two where holds were lost. The oldest
    stored holds have none.
    """


class Outage(Model):
    """A period in which pods may have started and ended on the node without getting a hold."""

    since: Time
    """None of the missing holds began earlier."""
    until: Time
    """None of the missing holds ended later."""


class CordonEvent(Model):
    """A cordon was made, edited or lifted, or its device was tested."""

    time: Time
    """When it happened."""
    type: ChangeType
    """`DeviceCordoned`, `DeviceTested` or `DeviceUncordoned`."""
    device: str
    """The device's ID."""
    hardware_id: str | None = None
    """The device's `hardwareID`."""
    resource: str | None = None
    """The device's resource."""
    model: str | None = None
    """The device's model."""
    cordon_uid: str
    """The UID of the DeviceCordon."""
    reason: str = ""
    """Why the device was cordoned."""
    by: str = ""
    """Who asked for the cordon."""
    job: str | None = None
    """For a test, the name of its Job."""
    message: str | None = None
    """A test's result, or a remark on the cordon, in words for people."""


class DeviceHistory(Model):
    """The pods that have held one node's devices, kept after they are gone. It is named after the node."""

    metadata: Metadata
    holds: list[PastHold] = Field(default_factory=list)
    """The node's last 500 ended holds, oldest first."""
    count: int | None = None
    """The number of entries in `holds`."""
    sequence: int | None = None
    """The highest `sequence` that any hold has had."""
    changes: list[Change] = Field(default_factory=list)
    """The node's most recent hardware changes, oldest first."""
    cordon_log: list[CordonEvent] = Field(default_factory=list)
    """The last 100 events of the cordons on this node, oldest first. The operator writes them."""
    copied_labels: list[str] = Field(default_factory=list)
    """The keys of the pod labels that are copied into new holds."""
    labels_added_after: dict[str, Time] = Field(default_factory=dict)
    """For each of `copiedLabels` that was added later, the end of the last hold that was recorded without it."""
    complete_since: Time | None = None
    """Every hold that ended after this time is listed. Earlier ones may be missing."""
    outages: list[Outage] = Field(default_factory=list)
    """The exceptions to `completeSince`, oldest first: periods in which no agent ran, or whose record was lost."""
    node_joined_at: Time | None = None
    """When a Node of this name first joined the cluster, if that is known. No hold began earlier."""
    node_gone_at: Time | None = None
    """When the operator noticed that the Node was gone. It deletes the history 30 days later."""
    last_expired_node: str | None = None
    """Only in the history `expired.devledger.io`, which stands for all that the operator has deleted. It is the node
    whose deleted history reached furthest, which was until `completeSince`.
    """
