"""The read model. Every command, the archive and the page see holds as these records, whatever their source.

`merge.py` builds them from the assignments that the agents write.
"""

from typing import NamedTuple

from pydantic import Field

from devledger.api.device_errors import DeviceError, HealthChange, LogCoverage
from devledger.api.model import Model, Time
from devledger.api.status import Change, EndedBy
from devledger.api.unheld import Disturbance
from devledger.history.outcomes import Outcome

UNKNOWN = "unknown"
"""The ID that stands for devices which a pod had, but whose real IDs were not recorded."""


def _has_any_figure(part: "DeviceUse | HoldRecord") -> bool:
    figures = part.idle_since, part.idle_seconds, part.active_seconds, part.peak_memory_mib, part.energy_wh
    return figures != (None,) * len(figures)


class DeviceUse(Model):
    """A pod's continuous time on one device, however many of its containers or of the device's replicas took part."""

    id: str
    hardware_id: str
    resource: str
    model: str | None = None
    serial: str | None = None
    parent: str | None = None
    """The ID of a MIG device's GPU."""
    share: float = 1
    """How many devices it counts as: one, or the pod's fraction of the replicas or of the memory.

    Under `UNKNOWN`, it may be several. The pod is billed for less while `sharing.py` divides the device further.
    """
    claims: dict[str, float] = Field(default_factory=dict)
    """The part of `share` that comes from each ResourceClaim, which other pods of the namespace may share."""
    memory_mib: int | None = None
    """The pod's share of the device's memory, where it had only a share."""
    containers: list[str] | None = None
    """The containers that had the device. Absent if they are the same as the record's."""
    started_at: Time
    ended_at: Time | None = None
    estimated: bool = False
    """Whether its start, its end or its share is an estimate."""
    # These mean what they do in `DeviceActivity`, and each is absent if it was not measured.
    idle_since: Time | None = None
    idle_seconds: int | None = None
    counted_until: Time | None = None
    active_seconds: int | None = None
    peak_memory_mib: int | None = None
    energy_wh: float | None = None

    @property
    def has_activity(self) -> bool:
        """Whether anything was measured of what the pod did with the device."""
        return _has_any_figure(self)

    def overlaps(self, other: "DeviceUse") -> bool:
        """Returns whether the times overlap. Two uses with the same start do, even if one has no length."""
        earlier, later = (self, other) if self.started_at <= other.started_at else (other, self)
        if earlier.ended_at is None or earlier.started_at == later.started_at:
            return True
        return later.started_at < earlier.ended_at


class HoldRecord(Model):
    """What one pod held on one node. `node` and `pod_uid` identify it."""

    node: str
    namespace: str
    pod: str
    pod_uid: str
    owner: str | None = None
    """The pod's controller, as KIND/NAME."""
    workload: str | None = None
    """The Deployment or CronJob that the controller's name points to."""
    devices: list[str]
    """The IDs of `uses`, each once."""
    started_at: Time
    ended_at: Time | None = None
    outcome: str | None = None
    """How it ended, in words for people. Absent while it runs."""
    ended_by: EndedBy | None = None
    """Absent while it runs."""
    preempted_by: str | None = None
    """The pinned pod for which devledger preempted this one: its name in the same namespace, and otherwise its UID."""
    exit_code: int | None = None
    """The exit code of a container with a device, from its last run that was not stopped from outside."""
    failed: bool = False
    """Whether the workload failed."""
    restarts: int = 0
    """How often the containers with devices were restarted in place."""
    lacks_files: bool = False
    """Whether a container was found without its device's files, when it was last inspected."""
    start_estimated: bool = False
    end_estimated: bool = False
    containers: list[str] = Field(default_factory=list)
    """The containers that had devices."""
    labels: dict[str, str] = Field(default_factory=dict)
    pod_created_at: Time | None = None
    """Absent in the oldest stored holds. Then `labels` are not known, and `owner` may not be."""
    uses: list[DeviceUse]
    errors: list[DeviceError] = Field(default_factory=list)
    """The errors of the devices while the pod held them, oldest first."""
    health_changes: list[HealthChange] = Field(default_factory=list)
    """When the devices became unhealthy, vanished or recovered while the pod held them, oldest first."""
    disturbances: list[Disturbance] = Field(default_factory=list)
    """When processes that did not hold the devices used them while the pod held them, oldest first."""
    kernel_log: LogCoverage | None = None
    """For how much of the hold the kernel log was read. Absent if for none. `errors` may lack some unless complete."""
    idle_since: Time | None = None
    """When the running pod last worked on any of its devices, if all of them are idle."""
    active_seconds: int | None = None
    """For an ended hold, the sum over the uses that were measured. So is `idle_seconds`."""
    idle_seconds: int | None = None
    peak_memory_mib: int | None = None
    """For an ended hold, the most memory that the pod had on any one device."""
    energy_wh: float | None = None
    """For an ended hold, the energy that its devices consumed. Absent unless it is known for them all."""

    @property
    def has_activity(self) -> bool:
        return _has_any_figure(self)

    @property
    def predates_labels(self) -> bool:
        """Whether the hold was stored before holds kept their pod's labels."""
        return self.pod_created_at is None and not self.labels


class Holding(NamedTuple):
    """One use with its record: a pod on a device."""

    record: HoldRecord
    use: DeviceUse

    @property
    def containers(self) -> list[str]:
        return self.record.containers if self.use.containers is None else self.use.containers

    @property
    def start_estimated(self) -> bool:
        """A use has one flag for all of its estimates, so the record's flag is used where their times agree."""
        return self.record.start_estimated if self.use.started_at == self.record.started_at else self.use.estimated

    @property
    def end_estimated(self) -> bool:
        if self.use.ended_at is None:
            return False
        return self.record.end_estimated if self.use.ended_at == self.record.ended_at else self.use.estimated

    @property
    def outcome(self) -> str | None:
        """How the pod's time on this device ended. A pod that went on without the device was given other ones."""
        if self.use.ended_at is None:
            return None
        return self.record.outcome if self.use.ended_at == self.record.ended_at else Outcome.REALLOCATED


class NodeChange(Change):
    """A change to the hardware, with the node that it happened on."""

    node: str
