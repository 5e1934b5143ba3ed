"""The status of a DeviceInventory. The agent writes `AgentStatus`, and the operator the rest."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from devledger.api.model import Model, Time
from devledger.api.spec import Attributes, Expectation, OnChange, TopologyChoice


class Health(StrEnum):
    HEALTHY = "Healthy"
    UNHEALTHY = "Unhealthy"
    UNKNOWN = "Unknown"


class PinVerdict(StrEnum):
    SATISFIED = "Satisfied"
    VIOLATED = "Violated"
    UNVERIFIABLE = "Unverifiable"


class SourceState(StrEnum):
    READY = "Ready"
    ABSENT = "Absent"
    FAILED = "Failed"


class ServedBy(StrEnum):
    DEVLEDGER = "Devledger"
    OTHER = "Other"


class ChangeType(StrEnum):
    ADDED = "DeviceAdded"
    REMOVED = "DeviceRemoved"
    UNHEALTHY = "DeviceUnhealthy"
    RECOVERED = "DeviceRecovered"
    CHANGED = "DeviceChanged"
    REPLACED = "DeviceReplaced"


class Source(Model):
    name: str
    """`paths`, `usb`, `nvml`, `checkpoint`, `podResources`, `devicePlugin`, `dra` or `state`."""
    state: SourceState
    """`Absent` is normal where the node has no such thing. While `Failed`, the last good answer stands."""
    message: str = ""
    """What failed, and what to do."""


class Problem(Model):
    reason: str
    """What kind of problem it is. Only `InvalidSpec` and `TooManyDevices` make the inventory not ready."""
    field: str | None = None
    """The field of the spec that it concerns."""
    message: str
    """What is wrong, and what to do."""


class ResourceStatus(Model):
    name: str
    """The name under which pods ask for it, or the name of a DRA driver."""
    served_by: ServedBy
    """Who hands out its devices."""
    capacity: int | None = None
    """How many healthy replicas the kubelet is offered."""
    allocated: int | None = None
    """How many replicas running pods hold."""
    topology: TopologyChoice | None = None
    """The topology in force."""
    allow_exclusive: bool = False
    """Whether a pod may have a shared device to itself."""
    on_change: OnChange | None = None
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


class Device(Model):
    id: str
    """Names the physical device. It is unique in its resource on its node."""
    source: Literal["paths", "usb", "nvml", "kubelet"]
    """How the device was found. `kubelet` means that only another plugin or a DRA driver reports it."""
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
    """The ID of a MIG device's GPU."""
    group_id: int | None = None
    """The group that owns its file. A pod without root needs it in `supplementalGroups`."""
    mode: str | None = None
    """The permissions of its file, in octal."""
    withheld: bool = False
    """A served device that takes no new holders for now: it is in MIG mode, or held under an earlier spec."""


class HeldDevice(Model):
    id: str
    """The physical device. It repeats `kubeletID` where that cannot be resolved."""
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
    """The resource, or the DRA driver."""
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


class Change(Model):
    sequence: int
    """Rises by one with each change."""
    time: Time
    """When the agent saw it."""
    type: ChangeType
    """What happened."""
    device: str
    """The device's ID."""
    resource: str | None = None
    """The device's resource."""
    message: str
    """The change in words."""


class Summary(Model):
    devices: int
    """How many devices are listed, ignored ones aside."""
    healthy: int
    """How many of them are healthy."""
    in_use: int
    """How many devices a running pod holds."""
    ignored: int
    """How many devices are ignored."""


class AgentStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that the agent has read."""
    profiles: list[str] = Field(default_factory=list)
    """The DeviceProfiles that apply, in the order in which they are merged."""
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
    assignments: list[Assignment] = Field(default_factory=list)
    """Who holds what. An ended assignment stays while its pod exists, up to the newest 200."""
    changes: list[Change] = Field(default_factory=list)
    """The last 20 changes of the fingerprint."""
    expect: list[Expectation] = Field(default_factory=list)
    """The expectations in force, those of profiles included."""
    on_change: OnChange | None = None
    """The `onChange` in force."""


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
    handled_sequence: int | None = None
    """The last entry of `changes` that the operator has acted on."""
    reservations: list[Reservation] = Field(default_factory=list)
    """Devices kept for pinned pods that are on their way to this node."""
    last_eviction_time: Time | None = None
    """When the operator last evicted a pod here. The node counts against the disruption budget for an hour."""

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)
