"""What the agent has seen: how things stand, and the news that no later look would show."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.spec import ResourceSpec
from devledger.api.status import Assignment, Reservation, Source
from devledger.devices.cordons import Cordons
from devledger.devices.device import HostDevice
from devledger.devices.survey import Survey
from devledger.kubelet.allocation import Allocation, Registered
from devledger.kubelet.claim import Claim, ClaimUse
from devledger.ledger.configuration import Configuration
from devledger.ledger.plugin_ids.dra import SliceDevice


class Moment(NamedTuple):
    time: datetime
    """For the record."""
    clock: float
    """Monotonic seconds, for waiting: a node's time may jump after a boot."""


@dataclass(frozen=True)
class Questions:
    """What a snapshot depends on beyond the survey. Only the kubelet's IDs and the holds tell what that is."""

    paths: frozenset[str] = frozenset()
    nodes: bool = False
    earlier: tuple[ResourceSpec, ...] = ()

    def __or__(self, other: "Questions") -> "Questions":
        earlier = self.earlier + tuple(spec for spec in other.earlier if spec not in self.earlier)
        return Questions(self.paths | other.paths, self.nodes or other.nodes, earlier)


@dataclass(frozen=True)
class Answers:
    asked: Questions = Questions()
    files: Mapping[str, HostDevice | None] = field(default_factory=dict)
    """The device that each path is. None where it cannot be described."""
    absent: frozenset[str] = frozenset()
    """The paths that are known not to exist."""
    nodes: tuple[str, ...] = ()
    """Everything below /dev."""
    earlier: tuple[tuple[HostDevice, ...], ...] = ()
    """What each resource that is no longer in force would find now."""

    def cover(self, questions: Questions) -> bool:
        return self.asked | questions == self.asked


@dataclass(frozen=True)
class KubeletAllocations:
    current: tuple[Allocation, ...] = ()
    """What the checkpoint has now. Those of ended pods stay in it for a while."""
    registered: Mapping[str, Registered] = field(default_factory=dict)
    """The healthy IDs of each plugin's resource. A resource has none while its plugin is away."""
    numa: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By resource and ID, where the plugin tells."""


@dataclass(frozen=True)
class NodePods:
    """Those that ask for devices."""

    by_uid: Mapping[str, Pod] = field(default_factory=dict)
    mirrors: Mapping[str, str] = field(default_factory=dict)
    """For a static pod, from the kubelet's UID to the API server's."""
    listed: bool = False
    """Until they are, a pod that is missing has not ended."""
    current: bool = False
    """False while they may be stale."""
    first_hand: bool = False
    """What is new about them has just happened, and is no backlog from an outage."""

    def live(self) -> list[Pod]:
        return [pod for pod in self.by_uid.values() if not pod.ended]


@dataclass(frozen=True)
class DraSupport:
    """What the cluster has shown that it can do."""

    api: bool = True
    gates_off: frozenset[str] = frozenset()
    classes: Mapping[str, str] | None = None
    """The extended resource of each DeviceClass, or "". None until they are listed."""


@dataclass(frozen=True)
class Driver:
    """What devledger knows as a DRA driver."""

    prepared: Mapping[str, Claim] = field(default_factory=dict)
    """By UID. A container may have their devices, even one whose pod is gone from the API server."""
    asked: frozenset[str] = frozenset()
    """The claims of live pods that have ever been prepared."""
    support: DraSupport = DraSupport()


class Allocated(NamedTuple):
    """In a burst an allocation can leave the checkpoint again within milliseconds."""

    allocation: Allocation


class HandedOut(NamedTuple):
    """The agent has answered Allocate, and the kubelet has yet to write that down."""

    resource: str
    ids: tuple[str, ...]


class Restarted(NamedTuple):
    """A container starts anew, and so gets the present number of a device that has moved."""

    order: int


class PodDeleted(NamedTuple):
    last: Pod


class Adopted(NamedTuple):
    """What an earlier run published, in case its disk lagged behind or was lost."""

    assignments: tuple[Assignment, ...]


class Recorded(NamedTuple):
    """The history has these holds."""

    written: Mapping[int, Assignment]
    """By the hold's `order`, what was written of it."""


class Published(NamedTuple):
    """The inventory has been written, without the recorded holds of deleted pods."""


News = Allocated | HandedOut | Restarted | PodDeleted | Adopted | Recorded | Published


@dataclass(frozen=True)
class Observations:
    """A part that has not changed is the same object as before, which spares the work that depends on it."""

    node: str
    configuration: Configuration = field(default_factory=Configuration)
    survey: Survey = field(default_factory=Survey)
    """Made under `configuration`."""
    answers: Answers = field(default_factory=Answers)
    kubelet: KubeletAllocations = field(default_factory=KubeletAllocations)
    pods: NodePods = field(default_factory=NodePods)
    job_failures: Mapping[str, str] = field(default_factory=dict)
    """By the UID of a pod that was deleted while it ran, the reason for which its Job had failed."""
    copied_labels: tuple[str, ...] = ()
    """The keys of the pods' labels that their holds keep."""
    capacity: Mapping[str, int] | None = None
    """The Node's. None while it is not known."""
    kubelet_version: str = ""
    claims: tuple[Allocation, ...] = ()
    """Of other DRA drivers."""
    uses: tuple[ClaimUse, ...] = ()
    """The claims on devledger's own devices."""
    driver: Driver = field(default_factory=Driver)
    slices: Mapping[str, Mapping[str, SliceDevice]] = field(default_factory=dict)
    """By driver, and then by POOL/DEVICE."""
    reservations: tuple[Reservation, ...] = ()
    cordons: Cordons = field(default_factory=dict)
    sources: tuple[Source, ...] = ()
    """How the agent's own ways of looking, serving and saving are doing."""
    news: tuple[News, ...] = ()
    """Since the last snapshot, oldest first."""

    @property
    def on_1_34(self) -> bool:
        """Whether the scheduler may be that of Kubernetes 1.34. It is never older than the kubelet."""
        return self.kubelet_version.startswith("v1.34.")
