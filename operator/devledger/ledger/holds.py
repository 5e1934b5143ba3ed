"""A hold: one container's devices of one resource, from the kubelet's allocation to the pod's end."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from devledger.api import limits
from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, EndedBy, HeldDevice
from devledger.devices.device import HostDevice
from devledger.history import outcomes
from devledger.history.outcomes import Ending
from devledger.kubelet.allocation import Allocation, AllocationKey
from devledger.kubelet.claim import get_device_name

KubeletKey = tuple[str, str]
"""A resource and one of its kubelet IDs."""

Finding = tuple[DegradedReason, str]


class Resolved(NamedTuple):
    """What one of a hold's kubelet IDs stands for."""

    kubelet_id: str
    device: HostDevice
    opaque: bool = False
    """Its ID is all that is known of it."""
    unknown: bool = False
    """Not even that: the ID is a placeholder."""
    memory_mib: int | None = None


@dataclass(frozen=True, slots=True)
class Hold:
    assignment: Assignment
    """What the inventory shows of it."""
    kubelet_ids: tuple[str, ...]
    """Sorted. Of very many only the first are kept, and the assignment counts the rest."""
    order: int
    """Rises with each new hold: it names the hold, and of two pods with one device it tells which came later."""
    device_paths: tuple[str, ...] = ()
    mount_paths: tuple[str, ...] = ()
    files: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    """For each device, the host paths and device numbers that the container was started with."""
    judged: tuple[str, ...] = ()
    """The IDs that the pod's pin was last checked against."""
    breach: Finding | None = None
    """How the hold breaks a pin."""
    resolved: tuple[Resolved, ...] = field(default=(), compare=False)
    faults: tuple[Finding, ...] = field(default=(), compare=False)
    """What is wrong with the devices in `resolved`."""
    pod_gone: bool = False
    in_history: bool = False

    @classmethod
    def shown_as(cls, assignment: Assignment, order: int) -> "Hold":
        return cls(assignment, tuple(sorted({device.kubelet_id for device in assignment.devices})), order)

    @property
    def key(self) -> AllocationKey:
        assignment = self.assignment
        return assignment.pod_uid, assignment.container, assignment.resource, assignment.claim

    @property
    def via_dra(self) -> bool:
        """Whether devledger is its DRA driver. Under another, the resource is the driver's name, without a slash."""
        return self.assignment.claim is not None and "/" in self.assignment.resource

    @property
    def taker(self) -> object:
        """Who was given the devices: the pod, or the claim, which pods may share."""
        assignment = self.assignment
        return (assignment.namespace, assignment.claim) if assignment.claim else assignment.pod_uid

    def offered_as(self, kubelet_id: str) -> KubeletKey:
        return self.assignment.resource, get_device_name(kubelet_id) if self.via_dra else kubelet_id

    @property
    def size(self) -> int:
        """How many kubelet IDs it has."""
        return len(self.assignment.devices) + self.assignment.omitted

    @property
    def has_devices(self) -> bool:
        """False where the IDs only measure a share of a device that another hold names."""
        return bool(self.assignment.devices)

    def stands_for(self, kubelet_ids: tuple[str, ...]) -> bool:
        """Either list may be a cut one. A container's number of IDs never changes, so a part tells the whole."""
        if self.kubelet_ids == kubelet_ids:
            return True
        fewer, more = sorted((self.kubelet_ids, kubelet_ids), key=len)
        return set(fewer).issubset(more)

    def with_assignment(self, **changes: object) -> "Hold":
        return replace(self, assignment=self.assignment.replace(**changes))

    def holders_in(self, pod: Pod) -> list[str]:
        """Returns the names of the containers whose runs tell how the hold went."""
        if self.assignment.container:
            return [self.assignment.container]
        return [container.name for container in pod.containers]  # No container names the claim, so all stand for it.

    def with_facts_of(self, pod: Pod, copied_labels: Iterable[str]) -> "Hold":
        """Returns the hold with what it copies from its running pod. It stays the same object if nothing differs."""
        labels = {key: pod.labels[key] for key in copied_labels if key in pod.labels}
        holders = self.holders_in(pod)
        restarts = outcomes.restarts_of(pod, holders)
        exit_code = outcomes.last_exit_code_of_running_pod(pod, holders) if restarts else None
        shown = self.assignment
        if (labels, pod.created_at, restarts, exit_code) == (
            shown.labels,
            shown.pod_created_at,
            shown.restarts,
            shown.exit_code,
        ):
            return self
        return self.with_assignment(
            labels=labels, pod_created_at=pod.created_at, restarts=restarts, exit_code=exit_code
        )


def begin(allocation: Allocation, pod: Pod, order: int, started_at: datetime, *, estimated: bool) -> Hold:
    shown = allocation.ids[: limits.IDS_SHOWN_PER_ASSIGNMENT]
    assignment = Assignment(
        namespace=pod.namespace,
        pod=pod.name,
        pod_uid=pod.uid,
        container=allocation.container,
        resource=allocation.resource,
        claim=allocation.claim,
        devices=[HeldDevice(id=each, kubelet_id=each, memory_mib=allocation.memory_mib.get(each)) for each in shown],
        omitted=len(allocation.ids) + allocation.omitted - len(shown),
        started_at=started_at,
        start_estimated=estimated,
        owner=str(pod.controller) if pod.controller else None,
    )
    return Hold(assignment, allocation.ids, order, allocation.device_paths, allocation.mount_paths)


def close(hold: Hold, ended_at: datetime, ending: Ending, *, estimated: bool) -> Hold:
    """Returns the hold as an ended one, without what only a live hold needs."""
    ended_at = max(ended_at, hold.assignment.started_at)
    ended = hold.assignment.replace(ended_at=ended_at, end_estimated=estimated, **ending._asdict())
    kept = Hold.shown_as(ended, hold.order).kubelet_ids
    return replace(hold, assignment=ended, kubelet_ids=kept, resolved=(), faults=(), in_history=not hold.has_devices)


def end(hold: Hold, pod: Pod | None, now: datetime, *, first_hand: bool) -> Hold:
    """Ends the hold with its pod, whose last known state `pod` is.

    The containers' own times are right even if the agent was away.
    """
    if pod is None:
        return close(hold, now, outcomes.UNKNOWN, estimated=True)
    holders = hold.holders_in(pod)
    if hold.breach and hold.breach[0] is DegradedReason.WRONG_DEVICE and pod.reason == outcomes.DEADLINE_EXCEEDED:
        ending = outcomes.WRONG_DEVICE  # The operator ends such a pod by giving it a deadline.
    elif first_hand or pod.ended or pod.deleted_at:
        ending = outcomes.ending_of(pod, holders)
    else:
        ending = outcomes.UNKNOWN
    # The statuses of a pod that the kubelet has refused after a reboot start again at no restarts.
    hold = hold.with_assignment(restarts=max(hold.assignment.restarts, outcomes.restarts_of(pod, holders)))
    estimated = pod.finished_at is None and not first_hand
    return close(hold, min(pod.finished_at or now, now), ending, estimated=estimated)


def with_job_failure(hold: Hold, job_reason: str) -> Hold:
    """Corrects an ended hold that counts as deleted, once its Job is known to have failed."""
    if hold.assignment.ended_by is not EndedBy.USER:
        return hold
    ending = outcomes.ending_in_failed_job(job_reason, hold.assignment.exit_code)
    if ending is None:
        return hold
    return replace(hold.with_assignment(**ending._asdict()), in_history=not hold.has_devices)
