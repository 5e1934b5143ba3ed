"""What a live hold's devices are, and what is wrong with it whatever other pods hold."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from devledger.api import limits
from devledger.api.cordon import in_words
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.names import PINNED_LABEL
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, CordonNote, Health, HeldDevice, PinVerdict
from devledger.devices import dra
from devledger.devices.device import HostDevice
from devledger.ledger.device_index import DeviceIndex
from devledger.ledger.holds import Finding, Hold, Resolved
from devledger.ledger.observations import Observations
from devledger.ledger.plugin_ids.dra import SliceDevice
from devledger.ledger.plugin_ids.resolve import Resolver
from devledger.ledger.shown import distinct_first
from devledger.placement import on_node
from devledger.placement.pins import Pin, format_short_list, read_pod_pin

_GRAVITY = {reason: rank for rank, reason in enumerate(DegradedReason)}
_CLOCK_SKEW = timedelta(seconds=5)


def allowed(pin: Pin, pod: Pod, resource: str, node: str, devices: Sequence[HostDevice]) -> frozenset[str]:
    """The IDs of the resource that the pin allows among the node's devices."""
    # The operator names a pod's node in its affinity, or makes its claim, once it has checked the pin on every node.
    placed = bool(pod.claimed) or (PINNED_LABEL in pod.labels and any(term.match_fields for term in pod.node_terms))
    rows = (device.row for device in devices)
    return on_node.find_allowed_ids(pin, node, rows, pod.resources | {resource}, placed=placed)[resource]


def _as_shown(held: Resolved, in_slice: SliceDevice | None) -> HeldDevice:
    row = held.device.row
    whole = (in_slice.memory_mib if in_slice else None) or dra.memory_mib(row)
    return HeldDevice(
        id=row.id,
        hardware_id=row.hardware_id,
        kubelet_id=held.kubelet_id,
        model=row.model,
        serial=row.serial,
        health=row.health,
        paths=row.paths,
        numa_node=row.numa_node,
        parent=row.parent,
        memory_mib=held.memory_mib,
        device_memory_mib=whole if held.memory_mib else None,
        unknown=held.unknown,
    )


def _shown(hold: Hold, resolved: Sequence[Resolved], slices: Mapping[str, SliceDevice]) -> dict[str, object]:
    kept = distinct_first([held.device.row.id for held in resolved], limits.IDS_SHOWN_PER_ASSIGNMENT)
    cut = (resolved[position] for position in sorted(set(range(len(resolved))).difference(kept)))
    return {
        "devices": [_as_shown(resolved[position], slices.get(resolved[position].kubelet_id)) for position in kept],
        "omitted": hold.size - len(kept),
        "omitted_devices": dict(Counter(held.device.row.id for held in cut if not held.opaque)),
    }


def files_key(device: HostDevice) -> str:
    return f"{device.row.source}/{device.row.id}"


def files_of(device: HostDevice, *, served: bool) -> dict[str, str | None]:
    """Of another plugin's device, only the main file is sure to be in the container."""
    return {each.host_path: each.number for each in (device.attachments if served else device.attachments[:1])}


def _has_moved(then: Mapping[str, str | None], now: Mapping[str, str | None]) -> bool:
    """A device may gain a file or lose one, as when its driver binds late, and still be where it was."""
    return not (then.items() <= now.items() or now.items() <= then.items())


def _faults(device: HostDevice, started_with: Mapping[str, str | None], *, served: bool) -> Iterator[Finding]:
    row = device.row
    if row.reason == DegradedReason.DEVICE_REMOVED:
        yield DegradedReason.DEVICE_REMOVED, f"{row.id} is no longer present"
    elif row.health is Health.UNHEALTHY:
        yield DegradedReason.DEVICE_UNHEALTHY, f"{row.id} is unhealthy: {row.message or row.reason}"
    elif _has_moved(started_with, files_of(device, served=served)):
        advice = "which the container lacks; replace the pod"
        yield DegradedReason.DEVICE_MOVED, f"{row.id} is back as another device file, {advice}"


def _pin(hold: Hold, pod: Pod, index: DeviceIndex, seen: Observations) -> tuple[PinVerdict | None, bool, str]:
    """The verdict, whether the pod is exclusive, and what breaks the pin."""
    resource = hold.assignment.resource
    try:
        pin = read_pod_pin(pod)
    except InputError as error:
        return PinVerdict.VIOLATED, False, str(error)
    if pin is None:
        return None, False, ""
    by_facts = bool(pin.selections or pin.together)
    if any(held.unknown or (held.opaque and by_facts) for held in hold.resolved):
        return PinVerdict.UNVERIFIABLE, pin.exclusive, ""
    permitted = allowed(pin, pod, resource, seen.node, [*index.rows.present, *(held.device for held in hold.resolved)])
    wrong = [held for held in hold.resolved if held.device.row.id not in permitted]
    if wrong and not permitted and all(held.opaque and held.device.row.id not in pin.entries for held in wrong):
        return PinVerdict.UNVERIFIABLE, pin.exclusive, ""  # The pin may well name this device, in other words.
    if wrong:
        names = format_short_list([held.device.row.id for held in wrong])
        return PinVerdict.VIOLATED, pin.exclusive, f"the pod got {names}, which its pin does not allow"
    spec = next((each for each in seen.survey.resources if each.name == resource), None)
    divided = [offer.resource.name for offer in index.offers.by_name.values() if offer.resource.share_memory]
    given = [(held.device.row, held.memory_mib) for held in hold.resolved]
    share = pin.get_memory_share(resource, pod.resources | {resource}, divided)
    if broken := on_node.describe_violation(pin, given, spec.topology if spec else None, share):
        return PinVerdict.VIOLATED, pin.exclusive, broken
    shared = resource in index.offers.resources and any(held.device.row.replicas for held in hold.resolved)
    if pin.exclusive and shared and not (spec and spec.allow_exclusive):
        return PinVerdict.VIOLATED, False, f"{resource} is shared, and its spec lacks `allowExclusive`"
    return PinVerdict.SATISFIED, pin.exclusive, ""


def _has_started(hold: Hold, pod: Pod) -> bool:
    return any(status.container_id for status in pod.all_statuses if status.name == hold.assignment.container)


def broken_pin(hold: Hold, pod: Pod, *, served: bool) -> DegradedReason:
    """devledger refuses to start a container on a wrong device of its own. Any other it can only report."""
    return DegradedReason.WRONG_DEVICE if served and not _has_started(hold, pod) else DegradedReason.PIN_VIOLATED


def _began_after(note: CordonNote, shown: Assignment, *, about_to_start: bool) -> bool:
    """The two times are of different clocks, and in whole seconds. In doubt, only a pod that has run is spared."""
    if note.since is None or (shown.start_estimated and not about_to_start):
        return False
    return shown.started_at > note.since - _CLOCK_SKEW * about_to_start


def after_cordon(hold: Hold, pod: Pod | None, index: DeviceIndex, *, new: bool) -> Iterator[Finding]:
    """For each device that was cordoned before the hold began. `new` says that the agent has only just learnt of it."""
    shown = hold.assignment
    # What devledger has handed out as a device plugin, it handed out in time.
    if not index.rows.cordons or (shown.resource in index.offers.resources and not hold.via_dra):
        return
    about_to_start = new and pod is not None and pod.phase == "Pending" and not _has_started(hold, pod)
    known = DegradedReason.DEVICE_CORDONED in shown.reasons
    for device in (held.device for held in hold.resolved):
        note = index.rows.cordoned.note(device)
        if note and (known or _began_after(note, shown, about_to_start=about_to_start)):
            yield DegradedReason.DEVICE_CORDONED, f"{device.row.id} was already {in_words(note)}; replace the pod"


def describe(hold: Hold, pod: Pod | None, index: DeviceIndex, seen: Observations, resolver: Resolver) -> Hold:
    """The hold with its devices' present state. It stays the same object while they do."""
    hold = hold.with_facts_of(pod, seen.copied_labels) if pod else hold
    resolved = index.resolve(seen.node, hold, pod, resolver)
    if resolved == hold.resolved and (hold.judged if resolved else not hold.has_devices):
        return hold
    served = hold.assignment.resource in index.offers.resources
    devices = {files_key(held.device): held.device for held in resolved}
    files = {key: hold.files.get(key) or files_of(device, served=served) for key, device in devices.items()}
    faults = tuple(fault for key, device in devices.items() for fault in _faults(device, files[key], served=served))
    shown = _shown(hold, resolved, seen.slices.get(hold.assignment.resource, {}))
    hold = replace(hold.with_assignment(**shown), resolved=resolved, files=files, faults=faults)
    ids = tuple(sorted(device.id for device in hold.assignment.devices))
    # A pin is judged once. A card that is unplugged later must not turn a kept pin into a typo.
    if pod is None or ids == hold.judged:
        return hold
    verdict, exclusive, broken = _pin(hold, pod, index, seen)
    breach = (broken_pin(hold, pod, served=served), broken) if broken else None
    return replace(hold.with_assignment(pin=verdict, exclusive=exclusive), judged=ids, breach=breach)


def with_findings(hold: Hold, more: Sequence[Finding]) -> Hold:
    """The gravest is its reason."""
    every = sorted(filter(None, (*hold.faults, *more, hold.breach)), key=lambda finding: _GRAVITY[finding[0]])
    reasons, message = list(dict.fromkeys(reason for reason, _ in every)), every[0][1] if every else None
    if (reasons, message) == (hold.assignment.reasons, hold.assignment.message):
        return hold
    return hold.with_assignment(reason=next(iter(reasons), None), other_reasons=reasons[1:], message=message)
