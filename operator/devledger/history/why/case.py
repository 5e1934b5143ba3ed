"""The input and the output of `verdict.diagnose`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from pydantic import Field

from devledger.api.core import Pod
from devledger.api.model import Model, Time
from devledger.history.records import HoldRecord
from devledger.history.trials import Suspect


@dataclass(frozen=True)
class Case:
    """All that is known about the pod or the owner that the user asked about."""

    name: str
    """Its name as KIND/NAME."""
    holds: Sequence[HoldRecord]
    """The pods of the owner's latest run. For a pod, these are itself and the other pods of its controller's run."""
    pod: HoldRecord | None = None
    """The pod, if the question is about one."""
    earlier_holds: Sequence[HoldRecord] = ()
    """The pods of earlier runs, or earlier pods, of the same name. They are no evidence."""
    recreated_at: datetime | None = None
    """When the name was given to a new object that has had no device yet, if that happened after these holds."""
    failed_pod_count: int | None = None
    """How many of its pods have failed or were deleted, by the count of a Job that still exists."""
    live_pods: Mapping[str, Pod] = field(default_factory=dict)
    """By UID, the pods that still exist. Only they tell when a container was restarted, and only they have logs."""
    suspects: Sequence[Suspect] = ()
    """The ranking of the hardware around the time of the failure."""
    may_lack_failures: bool = False
    """Whether the record has a gap that could hide a pod of this run, or the end of one."""

    @property
    def namespace(self) -> str:
        return self.holds[0].namespace

    @property
    def own_holds(self) -> Sequence[HoldRecord]:
        """The holds that the question is about."""
        return [self.pod] if self.pod else self.holds


class Verdict(StrEnum):
    HARDWARE = "Hardware"
    WORKLOAD = "Workload"
    CLUSTER = "Cluster"
    UNKNOWN = "Unknown"
    NO_FAILURE = "NoFailure"


class FailedPod(Model):
    pod: str
    pod_uid: str
    node: str
    devices: list[str]
    time: Time | None = None
    """Absent for a restart whose time is not known."""


class NextStep(Model):
    purpose: str
    command: str
    needs_admin: bool = False
    """Whether the command needs more than the `view` role in the namespace."""
    changes_cluster: bool = Field(default=False, exclude=True)
    """Whether the command acts on the cluster, so that it cannot be pointed at saved files."""


class Diagnosis(Model):
    verdict: Verdict
    summary: str
    """The verdict as a sentence."""
    namespace: str
    name: str
    evidence: list[str]
    devices: list[str]
    """The IDs of the devices that the verdict is about."""
    first_failure: FailedPod | None = None
    next_steps: list[NextStep] = Field(default_factory=list)
