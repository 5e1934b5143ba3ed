"""What each live hold's devices are, and what is wrong with it. Pure."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from devledger.agent.holds import Hold
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.names import PINNED_LABEL
from devledger.api.reasons import Trouble
from devledger.api.status import Health, HeldDevice, PinVerdict
from devledger.discovery.device import Found
from devledger.kubelet.allocation import Key
from devledger.placement.pins import Pin, allowed_here, listing, read_pin

# The kubelet hands a device on as soon as its holder has stopped, which may be before the API server shows that.
HANDOVER = timedelta(seconds=15)

Finding = tuple[Trouble, str]


@dataclass(frozen=True)
class Resolved:
    kubelet_id: str
    device: Found
    opaque: bool = False


@dataclass(frozen=True)
class NodeDevices:
    """The node's devices, as a pin sees them."""

    name: str
    devices: Sequence[Found]
    served: Collection[str]
    exclusive_allowed: Collection[str]

    @cached_property
    def _ids(self) -> dict[str, list[str]]:
        ids = defaultdict(list)
        for device in self.devices:
            ids[device.row.resource or ""].append(device.row.id)
        return dict(ids)

    def allowed(self, pin: Pin, pod: Pod, resource: str, held: Sequence[Found] = ()) -> frozenset[str]:
        """`held` are devices of the resource that may have no row."""
        ids = self._ids | {resource: list({*self._ids.get(resource, ()), *(each.row.id for each in held)})}
        parents = {each.row.id: each.row.parent for each in (*self.devices, *held) if each.row.parent}
        # The operator names a pod's node in its affinity, once it has checked the pin against every node's IDs.
        placed = PINNED_LABEL in pod.labels and any(term.match_fields for term in pod.node_terms)
        return allowed_here(pin, self.name, ids, pod.resources | {resource}, placed=placed, parents=parents)[resource]


def _shown(resolved: Resolved) -> HeldDevice:
    row = resolved.device.row
    return HeldDevice(
        id=row.id,
        kubelet_id=resolved.kubelet_id,
        model=row.model,
        serial=row.serial,
        health=row.health,
        paths=row.paths,
        numa_node=row.numa_node,
        parent=row.parent,
    )


def files_key(device: Found) -> str:
    return f"{device.row.source}/{device.row.id}"


def files_of(device: Found, *, served: bool) -> dict[str, str | None]:
    """Of another plugin's device, only the main file is sure to be in the container."""
    return {each.host_path: each.number for each in (device.attachments if served else device.attachments[:1])}


def _has_moved(then: Mapping[str, str | None], now: Mapping[str, str | None]) -> bool:
    """A device may gain a file or lose one, as when its driver binds late, and still be where it was."""
    return not (then.items() <= now.items() or now.items() <= then.items())


def _device_findings(hold: Hold, device: Found, *, served: bool) -> Iterator[Finding]:
    row = device.row
    if row.reason == Trouble.DEVICE_REMOVED:
        yield Trouble.DEVICE_REMOVED, f"{row.id} is no longer present"
    elif row.health is Health.UNHEALTHY:
        yield Trouble.DEVICE_UNHEALTHY, f"{row.id} is unhealthy: {row.message or row.reason}"
    elif _has_moved(hold.files[files_key(device)], files_of(device, served=served)):
        yield (
            Trouble.DEVICE_MOVED,
            f"{row.id} is back as another device file, which the container lacks; replace the pod",
        )


def _pin(hold: Hold, held: Sequence[Resolved], pod: Pod, node: NodeDevices) -> tuple[PinVerdict | None, bool, str]:
    """The verdict, whether the pod is exclusive, and what breaks the pin."""
    resource = hold.assignment.resource
    try:
        pin = read_pin(pod.annotations)
    except InputError as error:
        return PinVerdict.VIOLATED, False, str(error)
    if pin is None:
        return None, False, ""
    allowed = node.allowed(pin, pod, resource, [each.device for each in held])
    wrong = [each for each in held if each.device.row.id not in allowed]
    if wrong and not allowed and all(each.opaque and each.device.row.id not in pin.entries for each in wrong):
        return PinVerdict.UNVERIFIABLE, pin.exclusive, ""  # The pin may well name this device, in other words.
    if wrong:
        names = listing([each.device.row.id for each in wrong])
        return PinVerdict.VIOLATED, pin.exclusive, f"the pod got {names}, which its pin does not allow"
    shared = any(each.device.row.replicas for each in held)
    if pin.exclusive and shared and resource in node.served and resource not in node.exclusive_allowed:
        return PinVerdict.VIOLATED, False, f"{resource} is shared, and its spec lacks `allowExclusive`"
    return PinVerdict.SATISFIED, pin.exclusive, ""


def _broken_pin(hold: Hold, pod: Pod, node: NodeDevices) -> Trouble:
    """devledger refuses to start a container on a wrong device of its own. Any other it can only report."""
    started = any(status.container_id for status in pod.all_statuses if status.name == hold.assignment.container)
    return Trouble.WRONG_DEVICE if hold.assignment.resource in node.served and not started else Trouble.PIN_VIOLATED


def describe(hold: Hold, held: Sequence[Resolved], pod: Pod | None, node: NodeDevices) -> tuple[Hold, list[Finding]]:
    """The hold with its devices' present state, and what is wrong with it whatever other pods hold."""
    served = hold.assignment.resource in node.served
    devices = [_shown(each) for each in held]
    ids = sorted(device.id for device in devices)
    files = {
        files_key(each.device): hold.files.get(files_key(each.device)) or files_of(each.device, served=served)
        for each in held
    }
    changes: dict[str, object] = {"files": files}
    shown: dict[str, object] = {"devices": devices}
    # A pin is judged once. A card that is unplugged later must not turn a kept pin into a typo.
    if pod and ids != hold.judged:
        shown["pin"], shown["exclusive"], broken = _pin(hold, held, pod, node)
        changes |= {"judged": ids, "breach": (_broken_pin(hold, pod, node), broken) if broken else None}
    hold = hold.replace(assignment=hold.assignment.replace(**shown), **changes)
    return hold, [finding for each in held for finding in _device_findings(hold, each.device, served=served)]


@dataclass(frozen=True)
class Neighbours:
    """Judges holds against each other."""

    holds: Sequence[Hold]
    """The live ones."""
    on_record: Collection[Key]
    """Those that the kubelet's checkpoint has now. It drops a stopped pod's before it hands anything on."""
    pods: Mapping[str, Pod]
    now: datetime | None
    """None while the pods may be stale, so that a holder's end could have been missed."""

    @cached_property
    def _by_device(self) -> dict[tuple[str, str], list[Hold]]:
        holders = defaultdict(list)
        for hold in self.holds:
            if not hold.assignment.claim:  # Pods may share a claim.
                for device in hold.assignment.devices:
                    holders[hold.assignment.resource, device.id].append(hold)
        return holders

    @cached_property
    def _by_kubelet_id(self) -> dict[tuple[str, str], list[Hold]]:
        holders = defaultdict(list)
        for hold in self.holds:
            for device in () if hold.assignment.claim else hold.assignment.devices:
                holders[hold.assignment.resource, device.kubelet_id].append(hold)
        return holders

    @cached_property
    def _any_exclusive(self) -> bool:
        return any(hold.assignment.exclusive for hold in self.holds)

    def rivals(self, hold: Hold) -> Iterator[tuple[HeldDevice, Hold]]:
        """Holds of other pods on the very same kubelet IDs."""
        for device in hold.assignment.devices:
            for other in self._by_kubelet_id.get((hold.assignment.resource, device.kubelet_id), ()):
                if other.assignment.pod_uid != hold.assignment.pod_uid:
                    yield device, other

    def overlap(self, one: Hold, other: Hold) -> bool:
        pods = [self.pods.get(hold.assignment.pod_uid) for hold in (one, other)]
        if any(pod and pod.ended for pod in pods):
            return False
        if one.key in self.on_record and other.key in self.on_record:
            return True
        if self.now is None or any(pod is None or pod.deleted_at for pod in pods):
            return False
        return self.now - max(one.assignment.started_at, other.assignment.started_at) > HANDOVER

    def double_allocations(self, hold: Hold) -> Iterator[Finding]:
        for device, other in self.rivals(hold):
            if self.overlap(hold, other):
                yield Trouble.DOUBLE_ALLOCATED, f"the kubelet has given {device.id} to another pod as well"

    def with_exclusion(self, hold: Hold, node: NodeDevices) -> Hold:
        """Of two pods that share against the wish of either, the later is in the wrong where it can be refused."""
        pod, assignment = self.pods.get(hold.assignment.pod_uid), hold.assignment
        if not self._any_exclusive or hold.breach or pod is None:
            return hold
        served = assignment.resource in node.served
        for device in assignment.devices:
            for other in self._by_device.get((assignment.resource, device.id), ()):
                at_fault = other.order < hold.order if served else assignment.exclusive
                wished = assignment.exclusive or other.assignment.exclusive
                if other.assignment.pod_uid != pod.uid and at_fault and wished and self.overlap(hold, other):
                    breach = _broken_pin(hold, pod, node), f"{device.id} has another holder, and is not to be shared"
                    verdict = PinVerdict.VIOLATED if assignment.exclusive else assignment.pin
                    return hold.with_assignment(pin=verdict).replace(breach=breach)
        return hold


def concluded(hold: Hold, findings: Sequence[Finding]) -> Hold:
    """With the gravest of the findings as its reason."""
    every = [*findings, hold.breach] if hold.breach else findings
    reason, message = min(every, key=lambda each: list(Trouble).index(each[0])) if every else (None, None)
    if (reason, message) == (hold.assignment.reason, hold.assignment.message):
        return hold
    return hold.with_assignment(reason=reason, message=message)
