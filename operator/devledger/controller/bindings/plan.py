"""Computes the binding that a pod should have, the step that leads to it, and its Events. Nothing here does I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.device_errors import DeviceError, ErrorCause, ErrorProcess
from devledger.api.kinds import BindingSpec, BindingStatus, BoundDevice, Phase
from devledger.api.model import Json, format_time
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, ChangeType, PinVerdict
from devledger.api.unheld import DEVICE_DISTURBED, find_disturbed_since
from devledger.cluster.events import Event
from devledger.controller.bindings.digests import NO_NODE, BindingDigest, hash_content, identify_error
from devledger.history.activity import summarise_activity
from devledger.history.errors import join_trouble
from devledger.history.merge import count_restarts, pick_decisive
from devledger.history.outcomes import ending_of
from devledger.placement.nodes import identify_omitted_ids

_SEVERITY_RANKS = {reason.value: rank for rank, reason in enumerate(DegradedReason)}
"""The most severe reason has the lowest rank."""
_REASONS_KEPT_AFTER_RELEASE = (
    DegradedReason.WRONG_DEVICE,
    DegradedReason.DEVICE_NOT_IN_CONTAINER,
    DegradedReason.PIN_VIOLATED,
)
_PIN_VERDICTS_WORST_FIRST = (PinVerdict.VIOLATED, PinVerdict.UNVERIFIABLE, PinVerdict.SATISFIED)
_APPLICATION_ERRORS = {
    ErrorProcess.OWN: "an error in a process of this pod",
    ErrorProcess.OTHER: "an error in a process outside this pod",
}


@dataclass(frozen=True, slots=True)
class DesiredBinding:
    namespace: str
    spec: BindingSpec
    status: BindingStatus
    device_labels: frozenset[str] = frozenset()
    """The keys of the labels by which users select the bindings of a device."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.spec.pod_name}"


def group_by_pod(assignments: Iterable[Assignment]) -> dict[str, list[Assignment]]:
    """Groups assignments by the UID of their pod."""
    grouped: dict[str, list[Assignment]] = {}
    for assignment in assignments:
        grouped.setdefault(assignment.pod_uid, []).append(assignment)
    return grouped


def _drop_superseded(assignments: Sequence[Assignment]) -> list[Assignment]:
    """Keeps the latest assignment for each container, resource and claim. A live one counts as later than an ended one.

    A kubelet that has lost its checkpoint gives a container new devices in place of those that it had.
    """
    oldest_first = sorted(
        assignments, key=lambda assignment: (assignment.ended_at is None, assignment.started_at, assignment.ended_at)
    )
    latest = {}
    for assignment in oldest_first:
        latest[assignment.container, assignment.resource, assignment.claim] = assignment
    return list(latest.values())


def _merge_devices(assignments: Sequence[Assignment]) -> list[BoundDevice]:
    """Returns one entry for each replica of a device, which names all the containers that have it."""
    devices: dict[tuple[str, str, str, str], BoundDevice] = {}
    for assignment in assignments:
        for device in assignment.devices:
            replica = (assignment.resource, device.id, device.kubelet_id, assignment.claim or "")
            containers = set(devices[replica].containers) if replica in devices else set()
            if assignment.container:
                containers.add(assignment.container)
            devices[replica] = BoundDevice(
                **device.__dict__, resource=assignment.resource, claim=assignment.claim, containers=sorted(containers)
            )
    return [devices[replica] for replica in sorted(devices)]


def _rank_severity(assignment: Assignment) -> int:
    """Ranks a reason that only a later release knows as the least severe."""
    return _SEVERITY_RANKS.get(assignment.reason or "", len(_SEVERITY_RANKS))


def _find_most_degraded(assignments: Sequence[Assignment], *, released: bool) -> Assignment | None:
    """Returns the assignment whose reason and message the binding shows, if any has one."""
    degraded = [assignment for assignment in assignments if assignment.reason]
    if released:
        degraded = [assignment for assignment in degraded if assignment.reason in _REASONS_KEPT_AFTER_RELEASE]
    return min(degraded, key=_rank_severity, default=None)


def _find_worst_pin_verdict(assignments: Sequence[Assignment]) -> PinVerdict | None:
    verdicts = {assignment.pin for assignment in assignments}
    for verdict in _PIN_VERDICTS_WORST_FIRST:
        if verdict in verdicts:
            return verdict
    return None


def _combine_verdicts(assignments: Sequence[Assignment]) -> bool | None:
    """A device must have been seen in any one container, since an init container may end before it is inspected."""
    all_devices = set()
    verified_devices = set()
    for assignment in assignments:
        if assignment.verified is False:
            return False
        devices = {(assignment.resource, device.id) for device in assignment.devices}
        all_devices |= devices
        if assignment.verified:
            verified_devices |= devices
    return True if verified_devices and verified_devices == all_devices else None


def _list_omitted_device_ids(assignments: Sequence[Assignment]) -> list[str]:
    """Returns the devices whose details the agent has left out to keep its status small."""
    device_ids: set[str] = set()
    for assignment in assignments:
        device_ids.update(assignment.omitted_devices)
    return sorted(device_ids)


def _count_omitted(assignments: Sequence[Assignment]) -> int:
    """Counts the entries that the agent has left out. Containers that share an allocation count it once."""
    counts = {identify_omitted_ids(assignment): assignment.omitted for assignment in assignments if assignment.omitted}
    return sum(counts.values())


def _build_device_labels(devices: Sequence[BoundDevice], omitted_ids: Sequence[str]) -> frozenset[str]:
    """Returns a label for each identified device. A partition also gets the label of its GPU."""
    device_ids = list(omitted_ids)
    for device in devices:
        if device.unknown:
            continue
        if device.id:
            device_ids.append(device.id)
        if device.parent:
            device_ids.append(device.parent)
    return frozenset(names.device_label(device_id) for device_id in device_ids)


def _find_disturbed_since(assignments: Sequence[Assignment]) -> datetime | None:
    disturbances = []
    for assignment in assignments:
        if assignment.ended_at is None:
            disturbances += assignment.disturbances
    return find_disturbed_since(disturbances)


def _join_distinct(values: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(values))


def build_binding(node_name: str, assignments: Sequence[Assignment]) -> DesiredBinding:
    """Builds the binding of one pod from all its assignments. Their order does not affect the result."""
    trouble = join_trouble(assignments)
    assignments = _drop_superseded(assignments)
    released = all(assignment.ended_at for assignment in assignments)
    most_degraded = _find_most_degraded(assignments, released=released)
    if released:
        phase = Phase.RELEASED
    elif most_degraded:
        phase = Phase.DEGRADED
    else:
        phase = Phase.BOUND

    devices = _merge_devices(assignments)
    omitted_ids = _list_omitted_device_ids(assignments)
    paths: list[str] = []
    for device in devices:
        paths.extend(device.paths)

    decisive = pick_decisive(assignments)
    status = BindingStatus(
        phase=phase,
        reason=most_degraded.reason if most_degraded else None,
        message=most_degraded.message if most_degraded else None,
        resources=",".join(sorted({assignment.resource for assignment in assignments})),
        device_ids=_join_distinct([device.id for device in devices] + omitted_ids),
        paths=_join_distinct(paths) or None,
        pin=_find_worst_pin_verdict(assignments),
        verified=_combine_verdicts(assignments),
        bound_at=min(assignment.started_at for assignment in assignments),
        released_at=decisive.ended_at,
        release_estimated=decisive.end_estimated,
        outcome=decisive.outcome,
        ended_by=decisive.ended_by,
        preempted_by=decisive.preempted_by,
        failed=decisive.failed,
        exit_code=decisive.exit_code,
        restarts=count_restarts(assignments),
        omitted=_count_omitted(assignments),
        devices=devices,
        disturbed_since=_find_disturbed_since(assignments),
        **trouble._asdict(),
        **summarise_activity(assignments)._asdict(),
    )
    first = assignments[0]
    spec = BindingSpec(pod_name=first.pod, pod_uid=first.pod_uid, node_name=node_name)
    return DesiredBinding(first.namespace, spec, status, _build_device_labels(devices, omitted_ids))


def build_pending_binding(pod: Pod, reason: str, message: str) -> DesiredBinding:
    """Builds the binding of a pinned pod that is still waiting for its devices."""
    resources = ",".join(sorted(pod.resources)) or None
    status = BindingStatus(phase=Phase.PENDING, reason=reason, message=message, resources=resources)
    return DesiredBinding(pod.namespace, BindingSpec(pod_name=pod.name, pod_uid=pod.uid), status)


def build_release_patch(pod: Pod, now: datetime) -> Json:
    """Builds the patch of a binding's status for a pod that has ended without an agent reporting it."""
    ending = ending_of(pod, pod.containers_with_devices)
    return {
        "phase": Phase.RELEASED,
        "releasedAt": format_time(pod.finished_at or now),
        "releaseEstimated": None if pod.finished_at else True,
        "outcome": ending.outcome,
        "endedBy": ending.ended_by,
        "preemptedBy": ending.preempted_by,
        "failed": ending.failed or None,
        "exitCode": ending.exit_code,
        "kernelLog": None,  # The pod's last errors are not known. The agent's report sets this again.
        "idleSince": None,
        "disturbedSince": None,
        "reason": None,
        "message": None,
    }


class Step(Enum):
    """What it takes to bring a binding to its desired state."""

    NONE = auto()
    WRITE = auto()
    FETCH_POD = auto()
    """Only the pod can tell whether to write, or what."""


def choose_step(current: BindingDigest | None, desired: DesiredBinding) -> Step:
    """Chooses the cheapest step that is safe.

    A pod's UID and node never change. A binding that already has the right ones was checked against the pod when it got
    them, so it can be updated without fetching the pod again.
    """
    if current is None or current.stale or current.pod_uid != desired.spec.pod_uid:
        return Step.FETCH_POD
    if would_move_backwards(current, desired, pod_ended=False):
        return Step.NONE
    if _has_wrong_metadata(current, desired):
        return Step.FETCH_POD
    if current.node_name != (desired.spec.node_name or NO_NODE):
        return Step.FETCH_POD
    if would_move_backwards(current, desired, pod_ended=True):
        return Step.FETCH_POD  # A `Released` binding may be revived, but only if its pod is still running.
    if current.content_hash == hash_content(desired.spec.to_json(), desired.status.to_json()):
        return Step.NONE
    return Step.WRITE


def _has_wrong_metadata(current: BindingDigest, desired: DesiredBinding) -> bool:
    if not current.owned_by_pod or current.copied_labels_edited:
        return True
    return desired.device_labels != frozenset(current.device_labels)


def would_move_backwards(current: BindingDigest, desired: DesiredBinding, *, pod_ended: bool) -> bool:
    """Returns whether the desired state comes from a report that the binding has already overtaken.

    A binding that has a node never returns to `Pending`. `Released` is final too, but only once the pod has ended.
    """
    if desired.status.phase is Phase.PENDING and current.node_name != NO_NODE:
        return True
    return pod_ended and current.phase == Phase.RELEASED and desired.status.phase is not Phase.RELEASED


def build_events(before: BindingDigest, status: BindingStatus) -> Iterator[Event]:
    """Yields the pod's Events for a change of its binding to this status.

    The name of an Event that can recur derives from the version of the binding before the change. A retried write
    therefore posts no duplicate, while a second failure of the device does get an Event.
    """
    occasion = str(before.version)
    if status.pin != before.pin:
        if status.pin == PinVerdict.SATISFIED:
            yield Event("PinSatisfied", f"got {status.device_ids}, which its pin allows", occasion="")
        elif status.pin == PinVerdict.VIOLATED:
            message = status.message or f"got {status.device_ids}"
            yield Event(DegradedReason.PIN_VIOLATED, message, occasion="", warning=True)
    if status.reason and status.reason not in (before.reason, DegradedReason.PIN_VIOLATED):
        yield Event(status.reason, status.message or "", occasion, warning=True)
    if before.phase == Phase.DEGRADED and status.phase == Phase.BOUND:
        yield Event(ChangeType.RECOVERED, f"{status.device_ids}: {before.reason} is over", occasion)
    for error in status.errors:
        error_key = identify_error(error.to_json())
        if error_key not in before.error_keys:  # The binding counts the repeats, so a storm posts one Event.
            yield Event(ChangeType.ERROR, _describe_error(error), occasion=error_key, warning=True)
    if status.disturbed_since and not before.is_disturbed:
        yield Event(DEVICE_DISTURBED, _describe_disturbance(status), format_time(status.disturbed_since), warning=True)


def _describe_disturbance(status: BindingStatus) -> str:
    device_ids = _join_distinct(disturbance.device for disturbance in status.disturbances if disturbance.until is None)
    return (
        f"{device_ids} is also used by a process that does not hold it, which may slow this pod or make it fail. "
        "Your cluster's admin can see whose it is with `devledger who`."
    )


def _describe_error(error: DeviceError) -> str:
    if error.cause is ErrorCause.HARDWARE:
        kind = "a hardware error"
    elif error.cause is ErrorCause.APPLICATION:
        kind = _APPLICATION_ERRORS.get(error.process, "an error in an application")
    else:
        kind = "an error of unknown cause"
    return f"{error.device} had {kind} at {format_time(error.time)}, {error.code}: {error.message}"
