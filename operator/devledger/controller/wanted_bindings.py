"""From a node's assignments to the bindings that show them, and the Events that their changes deserve. Pure."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.kinds import BindingSpec, BindingStatus, BoundDevice, Phase
from devledger.api.reasons import Trouble
from devledger.api.status import Assignment, ChangeType, PinVerdict
from devledger.cluster.events import Event

_GRAVITY = {reason.value: rank for rank, reason in enumerate(Trouble)}
_OUTLASTING = (Trouble.WRONG_DEVICE, Trouble.PIN_VIOLATED)
_WORST_FIRST = (PinVerdict.VIOLATED, PinVerdict.UNVERIFIABLE, PinVerdict.SATISFIED)


@dataclass(frozen=True, slots=True)
class Wanted:
    namespace: str
    spec: BindingSpec
    status: BindingStatus

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.spec.pod_name}"

    @property
    def labels(self) -> set[str]:
        ids = (each for device in self.status.devices for each in (device.id, device.parent) if each)
        return set(map(names.device_label, ids))


def by_pod(assignments: Iterable[Assignment]) -> dict[str, list[Assignment]]:
    grouped: dict[str, list[Assignment]] = {}
    for assignment in assignments:
        grouped.setdefault(assignment.pod_uid, []).append(assignment)
    return grouped


def _devices(assignments: Sequence[Assignment]) -> list[BoundDevice]:
    """One entry for each replica, however many containers have it."""
    devices: dict[tuple[str, str, str, str], BoundDevice] = {}
    for assignment in assignments:
        for device in assignment.devices:
            key = assignment.resource, device.id, device.kubelet_id, assignment.claim or ""
            containers = {*(devices[key].containers if key in devices else ()), assignment.container} - {""}
            devices[key] = BoundDevice(
                **device.__dict__, resource=assignment.resource, claim=assignment.claim, containers=sorted(containers)
            )
    return [device for _, device in sorted(devices.items())]


def bound(node: str, assignments: Sequence[Assignment]) -> Wanted:
    """The binding of one pod."""
    first, devices = assignments[0], _devices(assignments)
    endings = [each.ended_at for each in assignments if each.ended_at]
    ended = len(endings) == len(assignments)
    troubled = [each for each in assignments if each.reason and (not ended or each.reason in _OUTLASTING)]
    worst = min(troubled, key=lambda each: _GRAVITY.get(each.reason or "", len(_GRAVITY)), default=None)
    verdicts = {each.pin for each in assignments}
    return Wanted(
        first.namespace,
        BindingSpec(pod_name=first.pod, pod_uid=first.pod_uid, node_name=node),
        BindingStatus(
            phase=Phase.RELEASED if ended else Phase.DEGRADED if worst else Phase.BOUND,
            reason=worst.reason if worst else None,
            message=worst.message if worst else None,
            resources=",".join(dict.fromkeys(device.resource for device in devices)),
            device_ids=",".join(dict.fromkeys(device.id for device in devices)),
            pin=next((verdict for verdict in _WORST_FIRST if verdict in verdicts), None),
            bound_at=min(each.started_at for each in assignments),
            released_at=max(endings) if ended else None,
            devices=devices,
        ),
    )


def pending(pod: Pod, reason: str, message: str) -> Wanted:
    resources = ",".join(sorted(pod.resources)) or None
    status = BindingStatus(phase=Phase.PENDING, reason=reason, message=message, resources=resources)
    return Wanted(pod.namespace, BindingSpec(pod_name=pod.name, pod_uid=pod.uid), status)


@dataclass(frozen=True, slots=True)
class Standing:
    """What an existing binding says, as far as Events depend on it."""

    phase: str | None = None
    reason: str | None = None
    pin: str | None = None
    version: int = 0


def events(before: Standing, status: BindingStatus) -> Iterator[Event]:
    """Each is named after the version that it leaves behind, so a write that is tried again adds none."""
    occasion = str(before.version)
    if status.pin == PinVerdict.SATISFIED and before.pin != status.pin:
        yield Event("PinSatisfied", f"got {status.device_ids}, which its pin allows", "")
    if status.pin == PinVerdict.VIOLATED and before.pin != status.pin:
        yield Event(Trouble.PIN_VIOLATED, status.message or f"got {status.device_ids}", "", warning=True)
    if status.reason and status.reason not in (before.reason, Trouble.PIN_VIOLATED):
        yield Event(status.reason, status.message or "", occasion, warning=True)
    if (before.phase, status.phase) == (Phase.DEGRADED, Phase.BOUND):
        yield Event(ChangeType.RECOVERED, f"{status.device_ids}: {before.reason} is over", occasion)
