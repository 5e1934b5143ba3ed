"""The status of a DeviceInventory. The agent writes `AgentStatus`, and the operator the rest."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from devledger.api.model import Model, OpenEnum, Time, read_back
from devledger.api.reasons import ConditionType
from devledger.api.spec import Attributes, Expectation, OnChange, TopologyChoice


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


class Source(Model):
    name: str
    """A kind of group, like `usb`; `checkpoint`, `podResources`, `devicePlugin`, `dra`, `draDriver` or `state`."""
    state: SourceState
    """`Absent` is normal where the node has no such thing. While `Failed`, the last good answer stands."""
    message: str = ""
    """What failed, and what to do."""


class Problem(Model):
    reason: str
    """What kind of problem it is. `InvalidSpec`, `TooManyDevices` and `StatusTooLarge` make the inventory not ready."""
    field: str | None = None
    """The field of the spec that it concerns."""
    resource: str | None = None
    """The resource that it concerns, for a problem of serving through DRA."""
    message: str
    """What is wrong, and what to do."""


class ResourceStatus(Model):
    name: str
    """The name under which pods ask for it, or the name of a DRA driver."""
    served_by: ServedBy
    """Who hands out its devices."""
    via: Via | None = None
    """How devledger serves it. Absent for the device plugin."""
    share_memory: bool = False
    """Whether pods may share a device by `devledger.io/memory`."""
    capacity: int | None = None
    """How many healthy replicas the kubelet is offered."""
    allocated: int | None = None
    """How many replicas running pods hold."""
    topology: Annotated[TopologyChoice | None, read_back(TopologyChoice)] = None
    """The topology in force."""
    allow_exclusive: bool = False
    """Whether a pod may have a shared device to itself."""
    on_change: Annotated[OnChange | None, read_back(OnChange)] = None
    """The resource's own `onChange`."""


class DeviceGroup(Model):
    vendor: str | None = None
    """The maker."""
    type: str | None = None
    """The kind of device, like `gpu`, `mig` or `usb`."""
    model: str | None = None
    """The model's name."""
    count: int
    """How many such devices the node has, ignored ones aside."""
    healthy: int
    """How many of them are healthy."""


class CordonNote(Model):
    name: str
    """The DeviceCordon."""
    reason: str = ""
    """Why it was made."""
    by: str = ""
    """Who asked for it."""
    since: Time | None = None
    """When it was made."""
    hardware_id: str | None = None
    """The device that it was made for."""


class Device(Model):
    id: str
    """Names the physical device. It is unique in its resource on its node."""
    hardware_id: str | None = None
    """Identifies the physical device, under any name and, if it has a UUID or a serial number, on any node."""
    source: str
    """The entry of `sources` that found it, or `kubelet` where only another plugin or a DRA driver reports it."""
    resource: str | None = None
    """The resource under which pods get it."""
    vendor: str | None = None
    """The maker."""
    type: str | None = None
    """The kind of device, like `gpu`, `mig` or `usb`."""
    model: str | None = None
    """The model's name."""
    serial: str | None = None
    """The serial number."""
    index: int | None = None
    """NVML's index, or the digits that end the file's name. A topology refers to devices by it."""
    minor: int | None = None
    """A GPU's minor number: the N of `/dev/nvidiaN`."""
    health: Health
    """Whether the device works."""
    reason: str | None = None
    """Why it is not `Healthy`."""
    message: str | None = None
    """The reason in words."""
    stale: bool = False
    """The source has failed, and this is its last good answer."""
    paths: list[str] = Field(default_factory=list)
    """The device's own files on the host."""
    port: str | None = None
    """The USB port."""
    pci_bus_id: str | None = None
    """The PCI address, as sysfs spells it."""
    numa_node: int | None = None
    """The NUMA node that it is attached to."""
    attributes: Attributes = Field(default_factory=dict)
    """Further stable facts. A name ends in its unit."""
    ignored: bool = False
    """Whether `ignore` matches it."""
    replicas: int | None = None
    """How many holders may share it, where that is more than one."""
    parent: str | None = None
    """The ID of the GPU of a MIG device or a partition, or of an SR-IOV function's physical one."""
    group_id: int | None = None
    """The group that owns its file. A pod without root needs it in `supplementalGroups`."""
    mode: str | None = None
    """The permissions of its file, in octal."""
    withheld: bool = False
    """A served device that takes no new holders for now: in MIG mode, held under an earlier spec, or a second ID."""
    missing_since: Time | None = None
    """When it vanished. It stays listed for a day after that, and for as long as a pod holds it."""
    same_as: list[str] = Field(default_factory=list)
    """The rows of other resources that are this very device, each as `RESOURCE=ID`."""
    abridged: bool = False
    """Some of its attributes are left out, so that the status can be written."""
    given_by: GivenBy | None = None
    """How a container gets a served NVIDIA GPU with its driver. Any way but `CDI` is a fallback."""
    pod_needs: str | None = None
    """What a pod must have for that to work."""
    cordoned: bool = False
    """A DeviceCordon keeps it out of service. It stays listed, also once it is pulled."""
    cordon: CordonNote | None = None
    """The oldest of its cordons."""


class HeldDevice(Model):
    id: str
    """The physical device. It repeats `kubeletID` where that cannot be resolved."""
    hardware_id: str | None = None
    """The `hardwareID` of the device's row. Absent where the device has no row, and in holds from before 0.2.0."""
    kubelet_id: str
    """The plugin's own string for it."""
    model: str | None = None
    """The model's name."""
    serial: str | None = None
    """The serial number."""
    health: Health | None = None
    """Whether it works, or did when the pod ended."""
    paths: list[str] = Field(default_factory=list)
    """Its files on the host, where they can be tied to this one device."""
    numa_node: int | None = None
    """The NUMA node that it is attached to."""
    parent: str | None = None
    """The ID of a MIG device's GPU."""
    memory_mib: int | None = None
    """The container's share of the device's memory, where it has only a share."""
    device_memory_mib: int | None = None
    """Beside a share, all the memory that the device has."""
    unknown: bool = False
    """`kubeletID` is a placeholder, and nothing tells which device it stands for. `id` is then `unknown`."""


class Assignment(Model):
    namespace: str
    """The pod's namespace."""
    pod: str
    """The pod's name."""
    pod_uid: str
    """The pod's UID."""
    container: str
    """The container's name. Empty for a claim that no container uses."""
    resource: str
    """The resource, or the DRA driver if that is not devledger."""
    claim: str | None = None
    """The ResourceClaim that the devices come from."""
    devices: list[HeldDevice]
    """What the kubelet gave the container."""
    started_at: Time
    """When the kubelet gave them."""
    ended_at: Time | None = None
    """When the pod ended."""
    pin: PinVerdict | None = None
    """Whether the devices keep the pod's pin."""
    exclusive: bool = False
    """Whether the pod asked not to share them."""
    reason: str | None = None
    """What is wrong with it, as its binding shows it."""
    message: str | None = None
    """The reason in words."""
    other_reasons: list[str] = Field(default_factory=list)
    """What else is wrong with it, gravest first."""
    owner: str | None = None
    """The pod's controller, as KIND/NAME."""
    outcome: str | None = None
    """How the hold ended, in words for people. Programs read `endedBy`, `failed` and `exitCode`."""
    ended_by: EndedBy | None = None
    """Who ended the hold: the workload itself, a user or controller that deleted the pod, the cluster, or the node."""
    failed: bool = False
    """Whether the workload failed. A pod that the cluster evicted or refused, or that went with its node, did not."""
    exit_code: int | None = None
    """The exit code of the container's last run that ended by itself. A running hold has one after a restart."""
    restarts: int = 0
    """How often the kubelet has restarted the container in place."""
    labels: dict[str, str] = Field(default_factory=dict)
    """Those of the pod's labels that `--copy-label` names."""
    pod_created_at: Time | None = None
    """When the pod was made, by the API server's clock."""
    start_estimated: bool = False
    """`startedAt` is when the agent noticed. The hold may have begun earlier."""
    end_estimated: bool = False
    """`endedAt` is only a bound: the earliest possible end for `NodeLost`, and otherwise the latest."""
    omitted: int = 0
    """How many further kubelet IDs the container has, which `devices` has no room for."""
    omitted_devices: dict[str, int] = Field(default_factory=dict)
    """By device, how many of those are its replicas. IDs that resolve to no listed device are only counted."""

    @property
    def reasons(self) -> list[str]:
        return [self.reason, *self.other_reasons] if self.reason else []

    @property
    def unnamed(self) -> int:
        """How many of the omitted kubelet IDs belong to no device that `omitted_devices` names."""
        return max(self.omitted - sum(self.omitted_devices.values()), 0)

    @property
    def replicas(self) -> Counter[str]:
        """How many replicas it has of each known device, omitted ones included."""
        return Counter(device.id for device in self.devices if not device.unknown) + Counter(self.omitted_devices)


class Change(Model):
    sequence: int
    """Rises by one with each change."""
    time: Time
    """When the agent saw it."""
    type: ChangeType
    """What happened."""
    device: str
    """The device's ID."""
    hardware_id: str | None = None
    """The device's `hardwareID`."""
    replaced: str | None = None
    """For `DeviceReplaced`, the ID of the device that has left."""
    replaced_hardware_id: str | None = None
    """For `DeviceReplaced`, the `hardwareID` of the device that has left."""
    resource: str | None = None
    """The device's resource."""
    model: str | None = None
    """The device's model."""
    holders: list[str] = Field(default_factory=list)
    """The pods that held it then, each as NAMESPACE/NAME."""
    message: str
    """The change in words."""
    lost: int = 0
    """This entry stands for so many changes that were dropped before the operator had handled them."""


class Summary(Model):
    devices: int
    """How many devices are listed, ignored ones aside."""
    healthy: int
    """How many of them are healthy."""
    in_use: int
    """How many devices a running pod holds."""
    ignored: int
    """How many devices are ignored."""


def _known_fields(expectation: object) -> Expectation:
    """Without a later release's condition it counts more devices, never fewer, and so taints no sound node."""
    return Expectation.model_validate(expectation, extra="ignore")


class AgentStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that the agent has read."""
    profiles: list[str] = Field(default_factory=list)
    """The DeviceProfiles that apply, in the order in which they are merged."""
    profile_versions: dict[str, str] = Field(default_factory=dict)
    """For each of `profiles`, the one that the agent has read, as `UID/GENERATION`."""
    fingerprint: str | None = None
    """A hash of the devices' identity, health and stable attributes."""
    summary: Summary | None = None
    """The counts that `kubectl get` shows."""
    sources: list[Source] = Field(default_factory=list)
    """Where the agent looks, and how that went."""
    problems: list[Problem] = Field(default_factory=list)
    """What is wrong that only the node can tell."""
    resources: list[ResourceStatus] = Field(default_factory=list)
    """The node's resources, whoever serves them."""
    groups: list[DeviceGroup] = Field(default_factory=list)
    """The devices, counted by vendor, type and model."""
    devices: list[Device] = Field(default_factory=list)
    """One row for each physical device in each resource."""
    detected: list[Device] = Field(default_factory=list)
    """AMD's and Intel's GPUs and accelerators that are in no resource. They are in no count or fingerprint."""
    assignments: list[Assignment] = Field(default_factory=list)
    """Who holds what. An ended assignment stays while its pod exists, up to the newest 200."""
    changes: list[Change] = Field(default_factory=list)
    """The last 20 changes of the fingerprint, and every earlier one that the operator has yet to handle."""
    expect: list[Annotated[Expectation, BeforeValidator(_known_fields)]] = Field(default_factory=list)
    """The expectations in force, those of profiles included."""
    on_change: Annotated[OnChange | None, read_back(OnChange)] = None
    """The `onChange` in force."""
    node_labels: bool = False
    """The `nodeLabels` in force."""


class Condition(Model):
    type: str
    """`Ready` or `AsExpected`."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str = ""
    """Why, in one word."""
    message: str = ""
    """Why, in a sentence."""
    observed_generation: int | None = None
    """The generation of the spec that it speaks of."""
    last_transition_time: Time | None = None
    """When `status` last changed."""


class Reservation(Model):
    pod_uid: str
    """The pod that the devices are kept for."""
    container: str
    """The container that is to get them."""
    resource: str
    """Their resource."""
    ids: list[str]
    """The devices."""
    exclusive: bool = False
    """Whether the pod is to have them to itself."""


class InventoryStatus(AgentStatus):
    conditions: list[Condition] = Field(default_factory=list)
    """`Ready`: the agent reports, and the spec is in force. `AsExpected`: the node has what `expect` asks for."""
    expected: str | None = None
    """How many of the devices that `expect` asks for are healthy, like `7/8`. Absent without `expect`."""
    handled_sequence: int | None = None
    """The last entry of `changes` that the operator has acted on."""
    cursors: dict[str, int] = Field(default_factory=dict)
    """For each reaction that is ahead of `handledSequence`, the last change that it has had."""
    reservations: list[Reservation] = Field(default_factory=list)
    """Devices kept for pinned pods that are on their way to this node."""
    last_eviction_time: Time | None = None
    """Only objects stored before 0.2.0 have it. `evictedFor` tells when a pod was last evicted."""
    evicted_for: dict[str, Time] = Field(default_factory=dict)
    """By resource, when a pod was last evicted here. The node counts against that budget alone."""

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    @property
    def why_unready(self) -> str | None:
        ready = self.condition(ConditionType.READY)
        return ready.reason if ready and ready.status != "True" else None
