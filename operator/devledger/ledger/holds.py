"""A hold: one container's devices of one resource, from the kubelet's allocation until the pod's end."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from devledger.api import limits
from devledger.api.core import Pod
from devledger.api.names import BLOCKER_CLASS, is_retest_owner
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, EndedBy, HeldDevice
from devledger.devices.device import HostDevice
from devledger.history import outcomes
from devledger.history.outcomes import Ending
from devledger.kubelet.allocation import Allocation, AllocationKey
from devledger.kubelet.claim import get_device_name

KubeletKey = tuple[str, str]
"""A resource and one of its kubelet IDs. It is a plain tuple, since a step may make one for thousands of IDs."""

Finding = tuple[DegradedReason, str]
"""Something that is wrong with a hold: the reason, and a message for the user."""

BLOCKER_OWNER = f"PriorityClass/{BLOCKER_CLASS}"
"""The controller of a blocker pod. The agent's pod observer removes it from any pod outside devledger's namespace."""

# A clock that jumps further ahead than this had no real date before, as on a board without a battery.
_MAX_CORRECTED_CLOCK_STEP = timedelta(days=1)
_TIMESTAMP_PRECISION = timedelta(seconds=1)


class ResolvedId(NamedTuple):
    """The device that one of a hold's kubelet IDs stands for."""

    kubelet_id: str
    device: HostDevice
    opaque: bool = False
    """Nothing is known of the device but this ID."""
    unknown: bool = False
    """The ID is a placeholder, and does not even tell which device the container has."""
    memory_mib: int | None = None
    """The container's share of the device's memory, where that is divided."""
    share: float | None = None
    """The fraction of the device that the container is billed for, where its claim or another scheduler says so."""


@dataclass(frozen=True, slots=True)
class Hold:
    """The state file stores these fields by name, except `resolved`, `faults` and `restarts_at_lookup`."""

    assignment: Assignment
    """The hold as the inventory shows it."""
    kubelet_ids: tuple[str, ...]
    """The IDs, sorted. If there are very many, only the first are kept, and the assignment counts the rest."""
    order: int
    """A serial number. It identifies the hold, and tells which of two pods with the same device came later."""
    device_paths: tuple[str, ...] = ()
    """The host's device files that the plugin gave the container. They help to identify another plugin's devices."""
    mount_paths: tuple[str, ...] = ()
    """The host paths that the plugin had mounted into the container, for the same purpose."""
    files: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    """For each device, the host paths and device numbers that the container was started with."""
    judged: tuple[str, ...] = ()
    """The IDs of the devices that the pod's pin was last checked against. It is empty before the first check."""
    breach: Finding | None = None
    """How the hold violates its pod's pin, or another pod's request to have the device alone."""
    resolved: tuple[ResolvedId, ...] = field(default=(), compare=False)
    """The present devices behind `kubelet_ids`. Only a live hold has them."""
    faults: tuple[Finding, ...] = field(default=(), compare=False)
    """What is wrong with the devices in `resolved`."""
    pod_gone: bool = False
    """The hold has ended, and its pod has been deleted."""
    in_history: bool = False
    """The hold has ended, and the history has recorded it or has no use for it."""
    clock_step_seconds: int = 0
    """How far the node's clock has been set forward since the hold began, or back if it is negative."""
    restarts_at_lookup: int | None = None
    """Under another DRA driver, the container's restarts when its devices' names were last looked up in the slices."""

    @classmethod
    def from_assignment(cls, assignment: Assignment, order: int) -> "Hold":
        """Makes a hold of which only the assignment is known."""
        return cls(assignment, _list_shown_ids(assignment), order, restarts_at_lookup=assignment.restarts)

    @property
    def key(self) -> AllocationKey:
        assignment = self.assignment
        return AllocationKey(assignment.pod_uid, assignment.container, assignment.resource, assignment.claim)

    @property
    def via_dra(self) -> bool:
        """Whether devledger is its DRA driver. Under another driver the resource is that one's name, with no slash."""
        return self.assignment.claim is not None and "/" in self.assignment.resource

    @property
    def recipient(self) -> str | tuple[str, str]:
        """Who was given the devices: the pod's UID, or the namespace and name of the claim, which pods may share."""
        assignment = self.assignment
        return (assignment.namespace, assignment.claim) if assignment.claim else assignment.pod_uid

    @property
    def size(self) -> int:
        """How many kubelet IDs it has, including those that are only counted."""
        return len(self.assignment.devices) + self.assignment.omitted

    @property
    def has_devices(self) -> bool:
        """False where the IDs only measure a share of a device that another hold names."""
        return bool(self.assignment.devices)

    @property
    def is_blocker(self) -> bool:
        """Whether its pod only keeps a cordoned device from other pods. See blocking.py."""
        return self.assignment.owner == BLOCKER_OWNER

    @property
    def is_test(self) -> bool:
        """Whether its pod tests a cordoned device. See retests.py."""
        return is_retest_owner(self.assignment.owner)

    @property
    def device_moved(self) -> bool:
        """Whether one of its devices has come back as a file that the container lacks."""
        return DegradedReason.DEVICE_MOVED in self.assignment.reasons

    @property
    def clock_correction(self) -> timedelta:
        """What to subtract from a time of the node's present clock to get it by the clock of the hold's start."""
        clock_step = timedelta(seconds=self.clock_step_seconds)
        return clock_step if clock_step <= _MAX_CORRECTED_CLOCK_STEP else timedelta()

    def get_offer_key(self, kubelet_id: str) -> KubeletKey:
        """Returns the key of one of its IDs in `Offers.by_id`. A DRA ID has more parts than the device's name."""
        offered_id = get_device_name(kubelet_id) if self.via_dra else kubelet_id
        return self.assignment.resource, offered_id

    def has_same_ids(self, kubelet_ids: tuple[str, ...]) -> bool:
        """Tells whether these are the hold's IDs, although either list may be truncated.

        The number of a container's IDs never changes, so it is enough that one list is a part of the other.
        """
        if self.kubelet_ids == kubelet_ids:
            return True
        shorter, longer = sorted((self.kubelet_ids, kubelet_ids), key=len)
        return set(shorter).issubset(longer)

    def list_container_names(self, pod: Pod) -> list[str]:
        """Returns the names of the containers whose runs tell how the hold went."""
        if self.assignment.container:
            return [self.assignment.container]
        return [container.name for container in pod.containers]  # No container names the claim, so all stand for it.

    def with_assignment(self, **changes: object) -> "Hold":
        return replace(self, assignment=self.assignment.replace(**changes))

    def with_clock_step(self, seconds: int) -> "Hold":
        """Returns the hold after the clock was set. Nobody knows which of the two clocks was right about its start."""
        marked = self.with_assignment(start_estimated=True)
        return replace(marked, clock_step_seconds=self.clock_step_seconds + seconds)

    def without_files(self) -> "Hold":
        """Returns the hold for a container that has restarted. The next evaluation records the present files."""
        return replace(self, files={}, resolved=())

    def with_facts_of(self, pod: Pod, copied_labels: Iterable[str]) -> "Hold":
        """Returns the hold with what it copies from its running pod. It stays the same object if nothing differs."""
        labels = {key: pod.labels[key] for key in copied_labels if key in pod.labels}
        containers = self.list_container_names(pod)
        restarts = outcomes.restarts_of(pod, containers)
        exit_code = outcomes.last_exit_code_of_running_pod(pod, containers) if restarts else None

        assignment = self.assignment
        previous_facts = assignment.labels, assignment.pod_created_at, assignment.restarts, assignment.exit_code
        if (labels, pod.created_at, restarts, exit_code) == previous_facts:
            return self
        return self.with_assignment(
            labels=labels, pod_created_at=pod.created_at, restarts=restarts, exit_code=exit_code
        )


def begin(allocation: Allocation, pod: Pod, order: int, started_at: datetime, *, estimated: bool) -> Hold:
    """Makes a live hold. Its devices are bare kubelet IDs until `findings.describe_hold` resolves them."""
    devices = []
    for kubelet_id in allocation.ids[: limits.IDS_SHOWN_PER_ASSIGNMENT]:
        memory_mib = allocation.memory_mib.get(kubelet_id)
        share = allocation.shares.get(kubelet_id)
        devices.append(HeldDevice(id=kubelet_id, kubelet_id=kubelet_id, memory_mib=memory_mib, share=share))
    assignment = Assignment(
        namespace=pod.namespace,
        pod=pod.name,
        pod_uid=pod.uid,
        container=allocation.container,
        resource=allocation.resource,
        claim=allocation.claim,
        devices=devices,
        omitted=len(allocation.ids) + allocation.omitted - len(devices),
        started_at=started_at,
        start_estimated=estimated,
        owner=str(pod.controller) if pod.controller else None,
    )
    return Hold(assignment, allocation.ids, order, allocation.device_paths, allocation.mount_paths)


def close(hold: Hold, ended_at: datetime, ending: Ending, *, estimated: bool) -> Hold:
    """Returns the hold as an ended one, without what only a live hold needs."""
    started_at = hold.assignment.started_at
    if hold.clock_step_seconds:
        estimated = True
        ended_at -= hold.clock_correction  # The end is then by the same clock as the start, so the duration is true.
    if ended_at < started_at - _TIMESTAMP_PRECISION:  # The clock was set back while no agent ran.
        estimated = True
    ended_at = max(ended_at, started_at)
    assignment = hold.assignment.replace(ended_at=ended_at, end_estimated=estimated, **ending._asdict())
    return replace(
        hold,
        assignment=assignment,
        kubelet_ids=_list_shown_ids(assignment),
        resolved=(),
        faults=(),
        in_history=not hold.has_devices,
    )


def end(hold: Hold, pod: Pod | None, now: datetime, *, watch_caught_up: bool) -> Hold:
    """Ends the hold with its pod. `pod` is the pod's last known state, if there is one.

    The time comes from the containers' statuses where possible, since that is right even if the agent was away.
    """
    if pod is None:
        return close(hold, now, outcomes.UNKNOWN, estimated=True)
    containers = hold.list_container_names(pod)
    breach_reason, _message = hold.breach or (None, None)
    if breach_reason is DegradedReason.WRONG_DEVICE and pod.reason == outcomes.DEADLINE_EXCEEDED:
        ending = outcomes.WRONG_DEVICE  # The operator ends such a pod by giving it a deadline.
    elif watch_caught_up or pod.ended or pod.deleted_at:
        ending = outcomes.ending_of(pod, containers)
    else:
        ending = outcomes.UNKNOWN
    # If the kubelet refuses a pod after a reboot, the pod's statuses start again at zero restarts.
    restarts = max(hold.assignment.restarts, outcomes.restarts_of(pod, containers))
    if hold.assignment.verified is False:
        ending = outcomes.ending_without_files(ending, restarts)
    ended_at = min(pod.finished_at or now, now)
    if hold.clock_step_seconds and watch_caught_up:
        ended_at = now  # The containers may have exited before the clock was set, or after.
    estimated = pod.finished_at is None and not watch_caught_up
    return close(hold.with_assignment(restarts=restarts), ended_at, ending, estimated=estimated)


def with_job_failure(hold: Hold, job_reason: str) -> Hold:
    """Corrects an ended hold that counts as deleted by a user, once its Job is known to have failed."""
    if hold.assignment.ended_by is not EndedBy.USER:
        return hold
    ending = outcomes.ending_in_failed_job(job_reason, hold.assignment.exit_code)
    if ending is None:
        return hold
    if hold.assignment.verified is False:
        ending = outcomes.ending_without_files(ending, hold.assignment.restarts)
    return replace(hold.with_assignment(**ending._asdict()), in_history=not hold.has_devices)


def _list_shown_ids(assignment: Assignment) -> tuple[str, ...]:
    return tuple(sorted({device.kubelet_id for device in assignment.devices}))
