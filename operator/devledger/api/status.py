"""The status of a DeviceInventory. The agent writes `AgentStatus`, and the operator the rest."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from devledger.api.activity import DeviceActivity, IdleHold
from devledger.api.blocking import Blocking
from devledger.api.device_errors import DeviceError, HealthChange, LogCoverage
from devledger.api.measuring import Measuring
from devledger.api.model import Model, OpenEnum, Time, make_lenient_validator
from devledger.api.reasons import ConditionType
from devledger.api.spec import Attributes, Expectation, OnChange, TopologyChoice
from devledger.api.unheld import Disturbance, UnheldUse


class Health(OpenEnum):
    HEALTHY = "Healthy"
    UNHEALTHY = "Unhealthy"
    UNKNOWN = "Unknown"


class PinVerdict(OpenEnum):
    SATISFIED = "Satisfied"
    VIOLATED = "Violated"
    UNVERIFIABLE = "Unverifiable"


class SourceState(OpenEnum):
    READY = "Ready"
    ABSENT = "Absent"
    FAILED = "Failed"


class ServedBy(OpenEnum):
    DEVLEDGER = "Devledger"
    OTHER = "Other"


class Via(OpenEnum):
    DRA = "DRA"


class GivenBy(OpenEnum):
    CDI = "CDI"
    DRIVER_MOUNT = "DriverMount"
    RUNTIME_CDI = "RuntimeCDI"
    VARIABLE = "Variable"


class EndedBy(OpenEnum):
    WORKLOAD = "Workload"
    USER = "User"
    CLUSTER = "Cluster"
    NODE = "Node"
    UNKNOWN = "Unknown"


class ChangeType(OpenEnum):
    ADDED = "DeviceAdded"
    REMOVED = "DeviceRemoved"
    UNHEALTHY = "DeviceUnhealthy"
    RECOVERED = "DeviceRecovered"
    CHANGED = "DeviceChanged"
    REPLACED = "DeviceReplaced"
    ERROR = "DeviceError"
    SUSPECT = "DeviceSuspect"
    IDLE = "HoldIdle"
    UNHELD_USE = "UnheldUse"
    CORDONED = "DeviceCordoned"
    TESTED = "DeviceTested"
    UNCORDONED = "DeviceUncordoned"


CORDON_CHANGES = (ChangeType.CORDONED, ChangeType.TESTED, ChangeType.UNCORDONED)
"""The changes that come from a history's `cordonLog`. No inventory has them, so no reaction or handler gets them."""

TRANSIENT_CHANGES = (ChangeType.IDLE, ChangeType.UNHELD_USE)
"""The changes that tell of pods and not of hardware, so that tenants can cause any number of them.

They take no room from the others: an inventory limits them apart, and no history keeps them. A handler gets them only
if it names them.
"""


class Source(Model):
    name: str
    """The source's name. It is a kind of group, such as `usb`, or one of `checkpoint`, `podResources`, `devicePlugin`,
    `dra`, `draDriver`, `kernelLog` and `state`.
    """
    state: SourceState
    """Whether the source works. `Absent` is normal on a node that does not have it. While it is `Failed`, its last good
    result is used.
    """
    message: str = ""
    """What failed, and what to do."""


class Problem(Model):
    reason: str
    """The kind of problem. `InvalidSpec`, `TooManyDevices` and `StatusTooLarge` make the inventory not ready."""
    field: str | None = None
    """The field of the spec that the problem concerns."""
    resource: str | None = None
    """The resource that the problem concerns, if it is about serving through DRA."""
    message: str
    """What is wrong, and what to do."""
    blocks_plain_limits: bool = False
    """Whether a pod without a pin or a claim gets no device of the resource on this node while the problem lasts."""


class ResourceStatus(Model):
    name: str
    """The name under which pods ask for the resource, or the name of a DRA driver."""
    served_by: ServedBy
    """Whether devledger or another plugin hands out the resource's devices."""
    via: Via | None = None
    """How devledger serves the resource. It is absent if devledger serves it as a device plugin."""
    share_memory: bool = False
    """Whether pods may share a device by asking for `devledger.io/memory`."""
    capacity: int | None = None
    """How many healthy replicas the kubelet is offered."""
    allocated: int | None = None
    """How many replicas running pods hold."""
    topology: Annotated[TopologyChoice | None, make_lenient_validator(TopologyChoice)] = None
    """The topology in force."""
    allow_exclusive: bool = False
    """Whether a pod may have a shared device to itself."""
    on_change: Annotated[OnChange | None, make_lenient_validator(OnChange)] = None
    """The `onChange` that is set on this resource itself."""
    last_run_failed: list[str] = Field(default_factory=list)
    """The served devices whose last run failed, the oldest failure first. They are chosen last among equals."""


class DeviceGroup(Model):
    vendor: str | None = None
    """The manufacturer."""
    type: str | None = None
    """The kind of device, like `gpu`, `mig` or `usb`."""
    model: str | None = None
    """The model name."""
    count: int
    """How many such devices the node has, not counting ignored ones."""
    healthy: int
    """How many of these devices are healthy."""


class CordonFacts(Model):
    name: str
    """The name of the DeviceCordon."""
    reason: str = ""
    """Why the device was cordoned."""
    by: str = ""
    """Who asked for the cordon."""
    since: Time | None = None
    """When the cordon was created."""


class CordonNote(CordonFacts):
    hardware_id: str | None = None
    """The `hardwareID` of the device that the cordon was created for."""
    from_node: str | None = None
    """If the cordon has followed the device here, the node on which it was made."""
    others: list[CordonFacts] = Field(default_factory=list)
    """The device's later cordons, oldest first."""


class Device(Model):
    id: str
    """The name of the physical device. It is unique within its resource on its node."""
    hardware_id: str | None = None
    """Identifies the physical device, under any name and, if it has a UUID or a serial number, on any node."""
    source: str
    """The entry of `sources` that found the device, or `kubelet` if only another plugin or a DRA driver reports it."""
    resource: str | None = None
    """The resource under which pods get the device."""
    vendor: str | None = None
    """The manufacturer."""
    type: str | None = None
    """The kind of device, like `gpu`, `mig` or `usb`."""
    model: str | None = None
    """The model name."""
    serial: str | None = None
    """The serial number."""
    index: int | None = None
    """NVML's index of the device, or the digits at the end of its file name. A topology refers to devices by this
    index.
    """
    minor: int | None = None
    """A GPU's minor number: the N of `/dev/nvidiaN`."""
    health: Health
    """Whether the device works."""
    reason: str | None = None
    """Why the device is not `Healthy`."""
    message: str | None = None
    """A human-readable explanation of `reason`."""
    stale: bool = False
    """If true, the device's source has failed, and this row is its last good result."""
    paths: list[str] = Field(default_factory=list)
    """The device's own files on the host."""
    port: str | None = None
    """The USB port."""
    pci_bus_id: str | None = None
    """The PCI address, written as in sysfs."""
    numa_node: int | None = None
    """The NUMA node that the device is attached to."""
    attributes: Attributes = Field(default_factory=dict)
    """Additional properties that do not change in normal use. A name ends in the unit of its value."""
    ignored: bool = False
    """Whether the spec's `ignore` matches the device."""
    replicas: int | None = None
    """How many holders may share the device. It is absent if only one may hold it."""
    parent: str | None = None
    """For a MIG device or a partition, the ID of its GPU. For an SR-IOV virtual function, the ID of its physical
    function.
    """
    group_id: int | None = None
    """The group that owns the device's file. A pod that does not run as root needs it in `supplementalGroups`."""
    mode: str | None = None
    """The permissions of the device's file, in octal."""
    withheld: bool = False
    """If true, the device is served but takes no new holders at present. It is in MIG mode, is held under an earlier
    spec or through another resource, or is a second ID of the same device. Under another DRA driver, a claim on another
    device has taken its name or a part of it.
    """
    offered_replicas: int | None = None
    """If only some replicas of a `withheld` device are withheld, how many are still offered, held ones included."""
    missing_since: Time | None = None
    """When the device vanished. It stays listed for a day after that, and for as long as a pod holds it."""
    same_as: list[str] = Field(default_factory=list)
    """The other rows that are the same physical device, or a directory and a node in it, each as `RESOURCE=ID`."""
    abridged: bool = False
    """If true, some attributes are left out to keep the status small enough to be written."""
    given_by: GivenBy | None = None
    """How a container gets a served NVIDIA GPU and its driver. Any value other than `CDI` is a fallback."""
    pod_needs: str | None = None
    """What a pod must have for the method in `givenBy` to work."""
    cordoned: bool = False
    """If true, a DeviceCordon keeps the device out of service. It stays listed even after it is physically removed."""
    cordon: CordonNote | None = None
    """The oldest of the device's cordons, with the others."""
    taints: list[str] = Field(default_factory=list)
    """The taints by which DeviceTaintRules keep new claims off the device, each with the name of its rule."""


class HeldDevice(Model):
    id: str
    """The ID of the physical device. It repeats `kubeletID` if that cannot be resolved to a device."""
    hardware_id: str | None = None
    """The `hardwareID` of the device's row. Absent where the device has no row, and in holds from before 0.2.0."""
    kubelet_id: str
    """The ID under which the plugin offers the device to the kubelet."""
    model: str | None = None
    """The model name."""
    serial: str | None = None
    """The serial number."""
    health: Health | None = None
    """Whether the device works. For an ended pod, it is the health at the time that the pod ended."""
    paths: list[str] = Field(default_factory=list)
    """The files on the host that can be attributed to this device alone."""
    numa_node: int | None = None
    """The NUMA node that the device is attached to."""
    parent: str | None = None
    """For a MIG device, the ID of its GPU."""
    memory_mib: int | None = None
    """The container's share of the device's memory. It is absent unless the container has only a share."""
    device_memory_mib: int | None = None
    """The device's total memory. It is set only together with `memoryMiB`."""
    device_replicas: int | None = None
    """How many replicas the device had when the hold began. It is absent if the device had only one."""
    share: float | None = None
    """The fraction of the device that the container is billed for, where KAI Scheduler or Alibaba Cloud's plugin
    divides it, or a claim takes more than one replica. It is 0 for a pod that only reserves the device for others.
    """
    unknown: bool = False
    """If true, `kubeletID` is a placeholder that cannot be traced to a device, and `id` is `unknown`."""


class Assignment(Model):
    namespace: str
    """The pod's namespace."""
    pod: str
    """The pod's name."""
    pod_uid: str
    """The pod's UID."""
    container: str
    """The container's name. It is empty for a claim that no container uses."""
    resource: str
    """The name of the resource, or of the DRA driver if that is not devledger."""
    claim: str | None = None
    """The ResourceClaim that the devices come from."""
    devices: list[HeldDevice]
    """The devices that the kubelet gave the container."""
    started_at: Time
    """When the kubelet allocated the devices."""
    ended_at: Time | None = None
    """When the pod ended."""
    pin: PinVerdict | None = None
    """Whether the devices satisfy the pod's pin."""
    exclusive: bool = False
    """Whether the pod asked not to share the devices."""
    verified: bool | None = None
    """Whether the container has the devices' files. It is absent unless the agent has looked inside and can tell."""
    reason: str | None = None
    """What is wrong with the assignment. The pod's DeviceBinding shows this reason."""
    message: str | None = None
    """A human-readable explanation of `reason`."""
    other_reasons: list[str] = Field(default_factory=list)
    """What else is wrong with the assignment, the most severe first."""
    owner: str | None = None
    """The pod's controller, as KIND/NAME."""
    outcome: str | None = None
    """A human-readable description of how the hold ended. Programs should read `endedBy`, `failed` and `exitCode`."""
    ended_by: EndedBy | None = None
    """Who ended the hold: the workload itself, a user or controller that deleted the pod, the cluster, or the node."""
    preempted_by: str | None = None
    """The pinned pod for which devledger preempted this one: its name in the same namespace, and otherwise its UID."""
    failed: bool = False
    """Whether the workload failed. It is false for a pod that the cluster evicted or refused, or that was lost with its
    node.
    """
    exit_code: int | None = None
    """The exit code of the container's last run that ended by itself. A running hold has one after a restart."""
    restarts: int = 0
    """How many times the kubelet has restarted the container in place."""
    labels: dict[str, str] = Field(default_factory=dict)
    """The pod labels that `--copy-label` names."""
    pod_created_at: Time | None = None
    """When the pod was created, by the API server's clock."""
    start_estimated: bool = False
    """If true, `startedAt` is when the agent noticed the hold. It may have begun earlier."""
    end_estimated: bool = False
    """If true, `endedAt` is only a bound: the earliest possible end for `NodeLost`, and otherwise the latest."""
    omitted: int = 0
    """How many of the container's kubelet IDs are left out of `devices` for lack of space."""
    omitted_devices: dict[str, int] = Field(default_factory=dict)
    """For each device, how many of the omitted IDs are its replicas. An ID that resolves to no listed device is counted
    only in `omitted`.
    """
    amount: int = 0
    """How many units the container has, if the resource's kubelet IDs measure an amount, such as memory. `devices` then
    has one entry for all of them.
    """
    borrowed: bool = False
    """If true, the kubelet gave the devices to reservation pods of KAI Scheduler, and this pod uses a share of them."""
    errors: list[DeviceError] = Field(default_factory=list)
    """The errors of the devices while the pod held them, oldest first."""
    health_changes: list[HealthChange] = Field(default_factory=list)
    """When the devices became unhealthy, vanished or recovered while the pod held them, oldest first."""
    disturbances: list[Disturbance] = Field(default_factory=list)
    """When processes that did not hold the devices used them during this hold, oldest first."""
    kernel_log: LogCoverage | None = None
    """For how much of the hold the agent has read the kernel log. It is absent if the agent has read none of it. Unless
    it is `Complete`, the devices may have had errors that `errors` lacks.
    """
    activity: list[DeviceActivity] = Field(default_factory=list)
    """What the pod has done with each device that can be measured. While the pod runs, only the devices that are or
    have been idle are listed. Containers of one pod that have the same device repeat its entry.
    """

    @property
    def is_for_others(self) -> bool:
        """Whether the pod only reserves its devices for pods that borrow them."""
        return bool(self.devices) and self.devices[0].share == 0

    @property
    def reasons(self) -> list[str]:
        """Everything that is wrong with the assignment, the most severe first."""
        return [self.reason, *self.other_reasons] if self.reason else []

    @property
    def unattributed_id_count(self) -> int:
        """How many of the omitted kubelet IDs belong to no device that `omitted_devices` names."""
        return max(self.omitted - sum(self.omitted_devices.values()), 0)

    @property
    def replicas(self) -> Counter[str]:
        """How many replicas of each known device the container has, including omitted ones."""
        return Counter(device.id for device in self.devices if not device.unknown) + Counter(self.omitted_devices)


class AdminAccess(Model):
    namespace: str
    """The pod's namespace."""
    pod: str
    """The pod's name."""
    pod_uid: str
    """The pod's UID."""
    container: str
    """The container's name. It is empty for a claim that no container uses."""
    resource: str
    """The name of the resource, or of the DRA driver if that is not devledger."""
    claim: str
    """The ResourceClaim that has the access."""
    devices: list[str]
    """The IDs of the devices."""


class Change(Model):
    sequence: int
    """A number that increases by one with each change. It is negative for an entry of a history's `cordonLog`."""
    time: Time
    """When the agent noticed the change. For `DeviceError`, when the error occurred."""
    type: ChangeType
    """What happened. `DeviceError` is always an error of the hardware, never one of an application."""
    code: str | None = None
    """For `DeviceError`, the kind of error, such as `Xid 48`."""
    device: str
    """The device's ID."""
    hardware_id: str | None = None
    """The device's `hardwareID`."""
    replaced: str | None = None
    """For `DeviceReplaced`, the ID of the device that was removed."""
    replaced_hardware_id: str | None = None
    """For `DeviceReplaced`, the `hardwareID` of the device that was removed."""
    resource: str | None = None
    """The device's resource."""
    model: str | None = None
    """The device's model."""
    holders: list[str] = Field(default_factory=list)
    """The pods that held the device at that time, each as NAMESPACE/NAME."""
    unheld_use: UnheldUse | None = None
    """For `UnheldUse`, the pod or host program that uses the device."""
    hold: IdleHold | None = None
    """For `HoldIdle`, the pod and all of the devices that have become idle. `device` is the first of them."""
    message: str
    """A human-readable description of the change."""
    lost: int = 0
    """If set, this entry stands for that many changes that were dropped before the operator had handled them."""
    skipped: int = 0
    """How many of the sequence numbers directly before this one belong to changes that no history keeps, such as
    `HoldIdle`. Their absence does not mean that anything was lost.
    """

    @property
    def previous_sequence(self) -> int:
        """The number of the last change before this entry that is not transient, or 0 if there was none."""
        return self.sequence - (self.lost or 1) - self.skipped


def drop_transient(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if change.type not in TRANSIENT_CHANGES]


class Summary(Model):
    devices: int
    """How many devices are listed, not counting ignored ones."""
    healthy: int
    """How many of the counted devices are healthy."""
    in_use: int
    """How many devices are held by running pods."""
    ignored: int
    """How many devices are ignored."""


def _parse_expectation_leniently(expectation: object) -> Expectation:
    """Skips the fields of a later release.

    Without such a field an expectation counts more devices, never fewer, so it cannot taint a healthy node.
    """
    return Expectation.model_validate(expectation, extra="ignore")


class AgentStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that the agent has read."""
    profiles: list[str] = Field(default_factory=list)
    """The DeviceProfiles that apply, in the order in which they are merged."""
    profile_versions: dict[str, str] = Field(default_factory=dict)
    """For each entry of `profiles`, the version that the agent has read, as `UID/GENERATION`."""
    fingerprint: str | None = None
    """A hash of the devices' identity, health and stable attributes."""
    summary: Summary | None = None
    """The counts that `kubectl get` shows."""
    sources: list[Source] = Field(default_factory=list)
    """The sources that the agent reads, and whether each works."""
    measuring: list[Measuring] = Field(default_factory=list)
    """What the agent can measure of the use of the devices, with one entry for those that are alike in that."""
    problems: list[Problem] = Field(default_factory=list)
    """The problems that only the node's agent can detect."""
    resources: list[ResourceStatus] = Field(default_factory=list)
    """The node's resources, including those that other plugins serve."""
    groups: list[DeviceGroup] = Field(default_factory=list)
    """The devices, counted by vendor, type and model."""
    devices: list[Device] = Field(default_factory=list)
    """One row for each physical device in each resource."""
    detected: list[Device] = Field(default_factory=list)
    """AMD and Intel GPUs and accelerators that belong to no resource. Counts and the fingerprint exclude them."""
    assignments: list[Assignment] = Field(default_factory=list)
    """Which containers hold which devices. An ended assignment stays while its pod exists, up to the newest 200."""
    admin_access: list[AdminAccess] = Field(default_factory=list)
    """The running containers whose claims have `adminAccess` to devices. They do not count as holders."""
    unheld_uses: list[UnheldUse] = Field(default_factory=list)
    """The pods and host programs that use a device without holding it, oldest first, up to 64."""
    unheld_uses_omitted: bool = False
    """If true, there are more such uses than `unheldUses` has room for."""
    blocking: list[Blocking] = Field(default_factory=list)
    """The resources of other plugins and DRA drivers that have a cordoned device or a blocker pod."""
    changes: list[Change] = Field(default_factory=list)
    """The last 20 changes of the hardware, the last 10 that tell of pods, and every earlier one that the operator has
    yet to handle.
    """
    expect: list[Annotated[Expectation, BeforeValidator(_parse_expectation_leniently)]] = Field(default_factory=list)
    """The expectations in force, including those from profiles."""
    on_change: Annotated[OnChange | None, make_lenient_validator(OnChange)] = None
    """The `onChange` in force after the profiles are merged."""
    node_labels: bool = False
    """The `nodeLabels` in force after the profiles are merged."""


class Condition(Model):
    type: str
    """The condition's name, which is `Ready` or `AsExpected`."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str = ""
    """A machine-readable cause of the condition's status, in one CamelCase word."""
    message: str = ""
    """A human-readable explanation of `reason`."""
    observed_generation: int | None = None
    """The generation of the spec that this condition describes."""
    last_transition_time: Time | None = None
    """When `status` last changed."""


class Reservation(Model):
    pod_uid: str
    """The UID of the pod that the devices are reserved for."""
    container: str
    """The container that will get the devices."""
    resource: str
    """The resource that the devices belong to."""
    ids: list[str]
    """The IDs of the reserved devices."""
    exclusive: bool = False
    """Whether the pod will have the devices to itself."""


class KeptDevices(Model):
    namespace: str
    """The workload's namespace."""
    workload: str
    """The StatefulSet or Deployment that the devices are kept for, as `KIND/NAME`."""
    pod: str
    """The name of the workload's pod that holds the devices, or that held them last."""
    pod_uid: str
    """That pod's UID."""
    priority: int = 0
    """That pod's priority. A pod of a higher priority may take the devices."""
    priority_class: str | None = None
    """That pod's PriorityClass."""
    resource: str
    """The resource that the devices belong to."""
    ids: list[str]
    """The IDs of the kept devices, once for each replica."""
    exclusive: bool = False
    """Whether the pod has the devices to itself."""
    memory_mib: int | None = None
    """The pod's share of each device's memory."""
    until: Time | None = None
    """When the devices are given up, unless the workload's next pod has taken them. Absent until the pod is deleted or
    has ended.
    """


class NamedSuspect(Model):
    hardware_id: str
    """The device's `hardwareID`."""
    device: str
    """The device's ID."""
    resource: str
    """The resource under which pods had the device."""
    model: str | None = None
    """The device's model."""
    time: Time
    """When the device was first named."""
    after_sequence: int
    """The `sequence` of the node's last change at that time. The device's `DeviceSuspect` has a higher one."""
    message: str
    """The evidence against the device."""


class InventoryStatus(AgentStatus):
    conditions: list[Condition] = Field(default_factory=list)
    """`Ready` is true while the agent reports and the spec is in force. `AsExpected` is true while the node has the
    devices that `expect` asks for.
    """
    expected: str | None = None
    """How many of the devices that `expect` asks for are healthy, like `7/8`. Absent without `expect`."""
    handled_sequence: int | None = None
    """The `sequence` of the last entry of `changes` that the operator has acted on."""
    cursors: dict[str, int] = Field(default_factory=dict)
    """For each reaction that is ahead of `handledSequence`, the `sequence` of the last change that it has handled."""
    reservations: list[Reservation] = Field(default_factory=list)
    """The devices that are reserved for pinned pods on their way to this node."""
    kept: list[KeptDevices] = Field(default_factory=list)
    """The devices that stay with a pinned StatefulSet or Deployment while its pod is replaced."""
    last_eviction_time: Time | None = None
    """Only objects stored before 0.2.0 have it. `evictedFor` tells when a pod was last evicted."""
    evicted_for: dict[str, Time] = Field(default_factory=dict)
    """For each device, as `RESOURCE=ID`, when a pod was last evicted for it. The device then counts against the
    disruption budget of that resource for an hour.
    """
    held_back: dict[str, list[str]] = Field(default_factory=dict)
    """What waits for the disruption budget, as `taint` or `evict`, each with the IDs of the failed devices."""
    suspects: list[NamedSuspect] = Field(default_factory=list)
    """The devices that have been named as suspects while a handler asked for `DeviceSuspect`."""

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    @property
    def unready_reason(self) -> str | None:
        """The reason of the `Ready` condition, or None if that is true or absent."""
        ready = self.condition(ConditionType.READY)
        return ready.reason if ready and ready.status != "True" else None
