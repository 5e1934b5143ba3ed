"""A hold: one container's devices of one resource, from the kubelet's allocation to the pod's end."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from devledger.api import limits
from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, HeldDevice
from devledger.devices.device import HostDevice
from devledger.kubelet.allocation import Allocation, Key
from devledger.kubelet.claim import device_of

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
    def key(self) -> Key:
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
        return self.assignment.resource, device_of(kubelet_id) if self.via_dra else kubelet_id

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

    def with_facts_of(self, pod: Pod, copied_labels: Iterable[str]) -> "Hold":
        labels = {key: pod.labels[key] for key in copied_labels if key in pod.labels}
        if (labels, pod.created_at) == (self.assignment.labels, self.assignment.pod_created_at):
            return self
        return self.with_assignment(labels=labels, pod_created_at=pod.created_at)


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
        owner=next((f"{owner.kind}/{owner.name}" for owner in pod.owners if owner.controller), None),
    )
    return Hold(assignment, allocation.ids, order, allocation.device_paths, allocation.mount_paths)


def close(hold: Hold, ended_at: datetime, outcome: str, *, estimated: bool) -> Hold:
    shown = hold.assignment
    ended = shown.replace(ended_at=max(ended_at, shown.started_at), outcome=outcome, end_estimated=estimated)
    kept = Hold.shown_as(ended, hold.order).kubelet_ids
    return replace(hold, assignment=ended, kubelet_ids=kept, resolved=(), faults=(), in_history=not hold.has_devices)


def end(hold: Hold, pod: Pod | None, now: datetime, *, first_hand: bool) -> Hold:
    """`pod` is its last known state. The containers' own times are right even if the agent was away."""
    witnessed = pod is not None and first_hand
    outcome = pod.outcome if pod and (witnessed or pod.ended or pod.deleted_at) else "Unknown"
    finished = pod.finished_at if pod else None
    hold = hold.with_assignment(exit_code=pod.exit_code(hold.assignment.container)) if pod else hold
    return close(hold, min(finished or now, now), outcome, estimated=not (finished or witnessed))
