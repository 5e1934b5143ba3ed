"""The input of a step: what the agent has observed.

Most of it is state, such as the pods and the checkpoint as they are now. `Observations.news` adds the events that a
later look at the state would not reveal, such as the last status of a pod that has been deleted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.spec import ResourceSpec
from devledger.api.status import Assignment, KeptDevices, Reservation, Source
from devledger.api.unheld import UnheldUse
from devledger.devices.container_files import Inspection
from devledger.devices.cordons import Cordons
from devledger.devices.device import HostDevice
from devledger.devices.dra_classes import ClassFacts
from devledger.devices.logged_errors import LogEntry, LogStatus
from devledger.devices.survey import Survey
from devledger.devices.use import UseReading
from devledger.kubelet.allocation import Allocation, Registered
from devledger.kubelet.claim import Claim, ClaimUse
from devledger.ledger.configuration import Configuration
from devledger.ledger.plugin_ids.dra import SliceDevice
from devledger.ledger.pod_directory import PodDirectory
from devledger.ledger.strangers.allowances import Allowances

_NO_PODS = PodDirectory()

IDLE_AFTER_SECONDS = 30 * 60


class Moment(NamedTuple):
    """The time of a step, by two clocks."""

    time: datetime
    """The wall-clock time, which is recorded and shown."""
    clock: float
    """Monotonic seconds, which timeouts use, since a node's wall clock may jump after a boot."""


class Boot(NamedTuple):
    """The node's present boot. The same `id` with another `time` means that the wall clock has been set."""

    id: str
    time: float
    """When the node booted, in seconds since the epoch."""


@dataclass(frozen=True)
class Questions:
    """What a step needs to know about the host beyond the survey. inquiry.py explains the mechanism."""

    paths: frozenset[str] = frozenset()
    """The host paths to look at."""
    nodes: bool = False
    """Whether everything below /dev is to be listed."""
    earlier: tuple[ResourceSpec, ...] = ()
    """The specs to scan for although they are no longer in force, because pods still hold their devices."""

    def __or__(self, other: "Questions") -> "Questions":
        earlier = self.earlier + tuple(spec for spec in other.earlier if spec not in self.earlier)
        return Questions(self.paths | other.paths, self.nodes or other.nodes, earlier)


@dataclass(frozen=True)
class Answers:
    """What the agent found on the host for the questions in `asked`."""

    asked: Questions = Questions()
    files: Mapping[str, HostDevice | None] = field(default_factory=dict)
    """The device at each path, or None where it cannot be described."""
    absent: frozenset[str] = frozenset()
    """The paths that are known not to exist."""
    nodes: tuple[str, ...] = ()
    """The paths of everything below /dev."""
    earlier: tuple[tuple[HostDevice, ...], ...] = ()
    """For each spec in `asked.earlier`, the devices that it finds now."""

    def cover(self, questions: Questions) -> bool:
        """Tells whether all of the questions have been answered."""
        return self.asked | questions == self.asked


@dataclass(frozen=True)
class KubeletAllocations:
    """What the kubelet says of device plugins and their allocations."""

    current: tuple[Allocation, ...] = ()
    """The allocations in the checkpoint now. Those of ended pods stay in it for a while."""
    registered: Mapping[str, Registered] = field(default_factory=dict)
    """The healthy IDs of each plugin's resource. A resource has none while its plugin is away."""
    numa: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The NUMA node by resource and ID, where the plugin reports it."""


@dataclass(frozen=True)
class NodePods:
    """The node's pods that ask for devices."""

    by_uid: Mapping[str, Pod] = field(default_factory=dict)
    mirrors: Mapping[str, str] = field(default_factory=dict)
    """For each static pod, the UID of its mirror pod in the API server, by the kubelet's UID."""
    listed: bool = False
    """Whether the first list of pods has arrived. Until then, a pod that is missing does not count as ended."""
    current: bool = False
    """False while the watch is disconnected, so that the pods may be stale."""
    watch_caught_up: bool = False
    """Whether a change to a pod has only just happened, and is not part of the backlog after an outage."""
    directory: PodDirectory = _NO_PODS
    """A few facts about all of the node's pods, including those that ask for no device."""

    def live(self) -> Sequence[Pod]:
        """Returns the pods that have not ended."""
        return self._live

    @cached_property
    def _live(self) -> Sequence[Pod]:
        """A step asks for these several times, and there may be hundreds of ended pods to skip."""
        return [pod for pod in self.by_uid.values() if not pod.ended]


@dataclass(frozen=True)
class DraSupport:
    """Which parts of DRA the cluster has been seen to support."""

    api: bool = True
    """Whether the API server has resource.k8s.io/v1."""
    gates_off: frozenset[str] = frozenset()
    """The feature gates that have turned out to be off."""
    classes: Mapping[str, ClassFacts] | None = None
    """The DeviceClasses by name. None until they are listed."""


@dataclass(frozen=True)
class DraDriverState:
    """What devledger knows as a DRA driver."""

    prepared: Mapping[str, Claim] = field(default_factory=dict)
    """The prepared claims by UID. A container may have their devices, even if its pod is gone from the API server."""
    ever_prepared_uids: frozenset[str] = frozenset()
    """The UIDs of live pods' claims that have ever been prepared."""
    support: DraSupport = DraSupport()


class TaintRule(NamedTuple):
    """A DeviceTaintRule that keeps new claims off devices. A part of its selector that is None matches anything."""

    name: str
    taint: str
    """The taint as KEY=VALUE:EFFECT."""
    driver: str | None = None
    pool: str | None = None
    device: str | None = None


class Allocated(NamedTuple):
    """An allocation has appeared in the checkpoint. In a burst it can leave again within milliseconds."""

    allocation: Allocation


class HandedOut(NamedTuple):
    """The agent has answered Allocate, and the kubelet has yet to write its checkpoint."""

    resource: str
    ids: tuple[str, ...]


class Restarted(NamedTuple):
    """A container is starting again, and so gets the present files of a device that has moved."""

    order: int
    """The `order` of its hold."""


class ClockStepped(NamedTuple):
    """The node's wall clock was set."""

    seconds: int
    """How far it was set forward, or back if this is negative."""


class TimesInDoubt(NamedTuple):
    """The clock was set while no agent ran, so a pod's times from that outage may be by the old clock or the new."""

    after_order: int
    """The holds with a higher `order` are affected."""


class ErrorsLogged(NamedTuple):
    """The kernel has logged errors, which may be of any device."""

    entries: tuple[LogEntry, ...]


class PodDeleted(NamedTuple):
    last: Pod
    """The pod's last known state."""


class Adopted(NamedTuple):
    """The inventory has these assignments from an earlier run, whose state file may be behind or lost."""

    assignments: tuple[Assignment, ...]
    silent_since: datetime | None = None
    """When the operator noticed that the earlier run had stopped. It is None if that run has only just stopped."""
    unheld_uses: tuple[UnheldUse, ...] = ()


class Recorded(NamedTuple):
    """The history has recorded these holds."""

    written: Mapping[int, Assignment]
    """By the hold's `order`, what was written of it."""


class Published(NamedTuple):
    """The inventory has been written, without the recorded holds of deleted pods."""


News = (
    Allocated
    | HandedOut
    | Restarted
    | ClockStepped
    | TimesInDoubt
    | ErrorsLogged
    | PodDeleted
    | Adopted
    | Recorded
    | Published
)


@dataclass(frozen=True)
class Observations:
    """All that a step reads. A part that has not changed is the same object, so work that depends on it is skipped."""

    node: str
    """The node's name."""
    configuration: Configuration = field(default_factory=Configuration)
    survey: Survey = field(default_factory=Survey)
    """The latest scan of the host's devices, made under `configuration`."""
    answers: Answers = field(default_factory=Answers)
    kubelet: KubeletAllocations = field(default_factory=KubeletAllocations)
    pods: NodePods = field(default_factory=NodePods)
    job_failures: Mapping[str, str] = field(default_factory=dict)
    """By the UID of a pod that was deleted while it ran, the reason for which its Job had failed."""
    copied_labels: tuple[str, ...] = ()
    """The keys of the pods' labels that their holds keep."""
    capacity: Mapping[str, int] | None = None
    """The Node's `status.capacity`, or None while it is not known."""
    kubelet_version: str = ""
    claims: tuple[Allocation, ...] = ()
    """The allocations of other DRA drivers."""
    admin_claims: tuple[Allocation, ...] = ()
    """The devices of other DRA drivers to which claims have only admin access."""
    uses: tuple[ClaimUse, ...] = ()
    """The claims on devledger's own devices."""
    driver: DraDriverState = field(default_factory=DraDriverState)
    slices: Mapping[str, Mapping[str, SliceDevice]] = field(default_factory=dict)
    """The devices in other DRA drivers' ResourceSlices, by driver and then by POOL/DEVICE."""
    taint_rules: tuple[TaintRule, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    """The devices that the operator has set aside for pinned pods."""
    kept: tuple[KeptDevices, ...] = ()
    """The devices that it keeps for pinned workloads."""
    cordons: Cordons = field(default_factory=dict)
    under_test: frozenset[tuple[str, str]] = frozenset()
    """The resource and the ID of each cordoned device whose test is running."""
    sources: tuple[Source, ...] = ()
    """The health of the agent's own parts, which observe, serve and save."""
    boot: Boot | None = None
    """The boot as of the last `ClockStepped`. It is saved with the holds, so that no step is applied to them twice."""
    kernel_log: LogStatus = field(default_factory=LogStatus)
    """How far the kernel log has been read. The errors up to there are in `news`, or were in an earlier step's."""
    device_use: UseReading | None = None
    """The latest reading of what uses the devices. It is None before the first, and where processes are not read."""
    idle_after_seconds: float = IDLE_AFTER_SECONDS
    """For how long a held device must do no work to be idle."""
    allowances: Allowances = field(default_factory=Allowances)
    """The processes that may use a device without holding it."""
    inspections: Mapping[int, Inspection] | None = None
    """By the `order` of a hold, the latest look inside its container. It is None if the agent cannot look."""
    news: tuple[News, ...] = ()
    """The events since the last snapshot, oldest first."""

    @property
    def may_run_kubernetes_1_34(self) -> bool:
        """Whether the scheduler may be that of Kubernetes 1.34. It is never older than the kubelet."""
        return self.kubelet_version.startswith("v1.34.")
