"""Describes one live hold: which devices it has, and what is wrong with it regardless of other pods.

A finding is a reason with a message. It comes from a device (removed, unhealthy, moved or cordoned) or from the pod's
pin. conflicts.py adds those that concern other pods, and `with_findings` writes all of them into the assignment.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from devledger.api import limits
from devledger.api.cordon import describe_cordon_note
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.names import PINNED_LABEL
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, CordonNote, Health, HeldDevice, PinVerdict
from devledger.api.wording import format_short_list
from devledger.devices import dra
from devledger.devices.device import HostDevice
from devledger.devices.partitions import name_billed_model
from devledger.ledger import borrowing
from devledger.ledger.device_index import DeviceIndex
from devledger.ledger.holds import Finding, Hold, ResolvedId
from devledger.ledger.observations import Observations
from devledger.ledger.plugin_ids.dra import SliceDevice
from devledger.ledger.plugin_ids.resolve import Resolver
from devledger.ledger.shown import choose_positions_to_show
from devledger.placement import hand_off, on_node
from devledger.placement.pins import Pin, read_pod_pin

# `DegradedReason` lists the most severe reason first.
_SEVERITY_RANK = {reason: rank for rank, reason in enumerate(DegradedReason)}
_CLOCK_SKEW = timedelta(seconds=5)


def describe_hold(hold: Hold, pod: Pod | None, index: DeviceIndex, seen: Observations, resolver: Resolver) -> Hold:
    """Returns the hold with the present state of its devices. It stays the same object while nothing changes."""
    if pod:
        hold = hold.with_facts_of(pod, seen.copied_labels)
    resolved = index.resolve(seen.node, hold, pod, resolver)
    resolved = borrowing.apply_shares(hold, pod, resolved)
    if _is_up_to_date(hold, resolved):
        return hold

    served = hold.assignment.resource in index.offers.resources
    hold = _with_files_and_faults(hold, resolved, served=served)
    hold = _with_shown_devices(hold, seen.slices.get(hold.assignment.resource, {}))

    # A pin is checked only once for the same devices. Otherwise a card that is unplugged later would make a satisfied
    # pin look like one with a typo.
    device_ids = tuple(sorted(device.id for device in hold.assignment.devices))
    if pod is None or device_ids == hold.judged:
        return hold
    check = _check_pin(hold, pod, index, seen)
    breach = None
    if check.violation:
        breach = choose_breach_reason(hold, pod, served=served), check.violation
    hold = hold.with_assignment(pin=check.verdict, exclusive=check.exclusive)
    return replace(hold, judged=device_ids, breach=breach)


def with_findings(hold: Hold, further_findings: Sequence[Finding]) -> Hold:
    """Writes the reasons of all findings into the assignment. The most severe one also gives the message."""
    findings = [*hold.faults, *further_findings]
    if hold.breach:
        findings.append(hold.breach)
    findings.sort(key=_get_severity_rank)

    reasons = list(dict.fromkeys(reason for reason, _message in findings))
    main_reason, message = findings[0] if findings else (None, None)
    if reasons == hold.assignment.reasons and message == hold.assignment.message:
        return hold
    return hold.with_assignment(reason=main_reason, other_reasons=reasons[1:], message=message)


def _get_severity_rank(finding: Finding) -> int:
    reason, _message = finding
    return _SEVERITY_RANK[reason]


def _is_up_to_date(hold: Hold, resolved: tuple[ResolvedId, ...]) -> bool:
    if resolved != hold.resolved:
        return False
    if resolved:
        return bool(hold.judged)
    return not hold.has_devices


# The devices that an assignment shows


def _with_shown_devices(hold: Hold, slice_devices: Mapping[str, SliceDevice]) -> Hold:
    """Lists as many of `hold.resolved` in the assignment as it has room for, and counts the rest."""
    device_ids = [held.device.row.id for held in hold.resolved]
    shown_positions = set(choose_positions_to_show(device_ids, limits.IDS_SHOWN_PER_ASSIGNMENT))
    shown_before = {device.kubelet_id: device for device in hold.assignment.devices}
    shown = []
    omitted_devices: Counter[str] = Counter()
    for position, held in enumerate(hold.resolved):
        if position in shown_positions:
            replicas = _choose_replica_count(held, shown_before.get(held.kubelet_id))
            shown.append(_build_held_device(held, slice_devices.get(held.kubelet_id), replicas))
        elif not held.opaque:
            omitted_devices[held.device.row.id] += 1
    return hold.with_assignment(devices=shown, omitted=hold.size - len(shown), omitted_devices=dict(omitted_devices))


def _choose_replica_count(held: ResolvedId, shown_before: HeldDevice | None) -> int | None:
    """Returns how many replicas the device had when the hold was first traced to it.

    The count applies to the entire hold, so it must not follow an edit of the plugin's settings, or a plugin that is
    away and seems to have only the held replicas. A hold from before 0.2.0 has no hardware ID, and gets its count here.
    """
    row = held.device.row
    if shown_before and shown_before.hardware_id and shown_before.id == row.id:
        return shown_before.device_replicas
    return row.replicas


def _build_held_device(held: ResolvedId, slice_device: SliceDevice | None, replicas: int | None) -> HeldDevice:
    row = held.device.row
    memory_in_slice = slice_device.memory_mib if slice_device else None
    total_memory_mib = memory_in_slice or dra.memory_mib(row)
    return HeldDevice(
        id=row.id,
        hardware_id=row.hardware_id,
        kubelet_id=held.kubelet_id,
        model=name_billed_model(row),
        serial=row.serial,
        health=row.health,
        paths=row.paths,
        numa_node=row.numa_node,
        parent=row.parent,
        memory_mib=held.memory_mib,
        device_memory_mib=total_memory_mib if held.memory_mib else None,
        device_replicas=replicas,
        share=held.share,
        unknown=held.unknown,
    )


# The faults of devices


def make_files_key(device: HostDevice) -> str:
    """Returns the device's key in `Hold.files`."""
    return f"{device.row.source}/{device.row.id}"


def list_device_files(device: HostDevice, *, served: bool) -> dict[str, str | None]:
    """Returns the device number of each host path that a container gets with the device.

    Of another plugin's device, only the main file is sure to be in the container.
    """
    attachments = device.attachments if served else device.attachments[:1]
    return {attachment.host_path: attachment.number for attachment in attachments}


def _with_files_and_faults(hold: Hold, resolved: tuple[ResolvedId, ...], *, served: bool) -> Hold:
    devices = {make_files_key(held.device): held.device for held in resolved}  # Replicas of a device count once.
    files = {}
    faults = []
    for key, device in devices.items():
        files[key] = hold.files.get(key) or list_device_files(device, served=served)
        if fault := _find_fault(device, files[key], served=served):
            faults.append(fault)
    return replace(hold, resolved=resolved, files=files, faults=tuple(faults))


def _find_fault(device: HostDevice, files_at_start: Mapping[str, str | None], *, served: bool) -> Finding | None:
    row = device.row
    if row.reason == DegradedReason.DEVICE_REMOVED:
        return DegradedReason.DEVICE_REMOVED, f"{row.id} is no longer present"
    if row.health is Health.UNHEALTHY:
        return DegradedReason.DEVICE_UNHEALTHY, f"{row.id} is unhealthy: {row.message or row.reason}"
    if _has_moved(files_at_start, list_device_files(device, served=served)):
        message = f"{row.id} is back as another device file, which the container lacks; replace the pod"
        return DegradedReason.DEVICE_MOVED, message
    return None


def _has_moved(files_at_start: Mapping[str, str | None], files_now: Mapping[str, str | None]) -> bool:
    """A device that only gains or only loses files, as when its driver binds late, has not moved."""
    only_gained = files_at_start.items() <= files_now.items()
    only_lost = files_now.items() <= files_at_start.items()
    return not (only_gained or only_lost)


# Pins


class _PinCheck(NamedTuple):
    verdict: PinVerdict | None
    """None for a pod without a pin."""
    exclusive: bool = False
    """Whether the pod is to have its devices alone."""
    violation: str = ""
    """The message that says how the pin is violated."""


def find_ids_allowed_by_pin(
    pin: Pin, pod: Pod, resource: str, node: str, devices: Sequence[HostDevice]
) -> frozenset[str]:
    """Returns the IDs of the resource's devices that the pin allows on this node."""
    # The operator narrows a pod's affinity, or makes its claim, once it has checked the pin on every node.
    node_was_chosen = PINNED_LABEL in pod.labels and any(term.match_fields for term in pod.node_terms)
    placed = bool(pod.claimed) or node_was_chosen or (PINNED_LABEL in pod.labels and hand_off.is_handed_off(pod))
    rows = (device.row for device in devices)
    return on_node.find_allowed_ids(pin, node, rows, pod.resources | {resource}, placed=placed)[resource]


def choose_breach_reason(hold: Hold, pod: Pod, *, served: bool) -> DegradedReason:
    """devledger refuses to start a container on a wrong device that it serves. Otherwise it can only report it."""
    if served and not _has_container_started(hold, pod):
        return DegradedReason.WRONG_DEVICE
    return DegradedReason.PIN_VIOLATED


def _check_pin(hold: Hold, pod: Pod, index: DeviceIndex, seen: Observations) -> _PinCheck:
    try:
        pin = read_pod_pin(pod)
    except InputError as error:
        return _PinCheck(PinVerdict.VIOLATED, violation=str(error))
    if pin is None:
        return _PinCheck(None)

    needs_attributes = bool(pin.selector_annotations or pin.together)
    if any(held.unknown or (held.opaque and needs_attributes) for held in hold.resolved):
        return _PinCheck(PinVerdict.UNVERIFIABLE, pin.exclusive)

    resource = hold.assignment.resource
    held_devices = [held.device for held in hold.resolved]
    allowed_ids = find_ids_allowed_by_pin(pin, pod, resource, seen.node, [*index.rows.present, *held_devices])
    disallowed = [held for held in hold.resolved if held.device.row.id not in allowed_ids]
    if disallowed:
        if not allowed_ids and all(held.opaque and held.device.row.id not in pin.entries for held in disallowed):
            # The pin may well mean these devices, by a name that their opaque IDs do not reveal.
            return _PinCheck(PinVerdict.UNVERIFIABLE, pin.exclusive)
        names = format_short_list([held.device.row.id for held in disallowed])
        return _PinCheck(PinVerdict.VIOLATED, pin.exclusive, f"the pod got {names}, which its pin does not allow")

    spec = next((spec for spec in seen.survey.resources if spec.name == resource), None)
    memory_resources = [offer.resource.name for offer in index.offers.by_name.values() if offer.resource.share_memory]
    memory_share = pin.get_memory_share(resource, pod.resources | {resource}, memory_resources)
    rows_with_memory = [(held.device.row, held.memory_mib) for held in hold.resolved]
    if violation := on_node.describe_violation(pin, rows_with_memory, spec.topology if spec else None, memory_share):
        return _PinCheck(PinVerdict.VIOLATED, pin.exclusive, violation)

    is_shared = resource in index.offers.resources and any(device.row.replicas for device in held_devices)
    if pin.exclusive and is_shared and not (spec and spec.allow_exclusive):
        return _PinCheck(PinVerdict.VIOLATED, violation=f"{resource} is shared, and its spec lacks `allowExclusive`")
    return _PinCheck(PinVerdict.SATISFIED, pin.exclusive)


def _has_container_started(hold: Hold, pod: Pod) -> bool:
    return any(status.container_id for status in pod.all_statuses if status.name == hold.assignment.container)


# Cordons


def list_cordon_findings(hold: Hold, pod: Pod | None, index: DeviceIndex, *, new: bool) -> Iterator[Finding]:
    """Yields a finding for each device that was already cordoned when the hold began.

    `new` says that the agent has only just learnt of the hold.
    """
    assignment = hold.assignment
    if not index.rows.cordons or hold.is_test:
        return
    if assignment.resource in index.offers.resources and not hold.via_dra and not assignment.borrowed:
        return  # devledger's device plugin hands out no cordoned device, so this hold came before the cordon.

    about_to_start = new and pod is not None and pod.phase == "Pending" and not _has_container_started(hold, pod)
    # A finding that was made by the strict rule stays by it. Its cordon may have been replaced with a later one.
    strict = about_to_start or DegradedReason.DEVICE_CORDONED in assignment.reasons
    for held in hold.resolved:
        cordon = index.rows.cordoned.note(held.device)
        if cordon and _has_begun_after(cordon, assignment, strict=strict):
            message = f"{held.device.row.id} was already {describe_cordon_note(cordon)}; replace the pod"
            yield DegradedReason.DEVICE_CORDONED, message


def _has_begun_after(cordon: CordonNote, assignment: Assignment, *, strict: bool) -> bool:
    """Compares two times that come from different clocks and are in whole seconds.

    A pod that has already run gets the benefit of the doubt. One that is about to start does not, which is `strict`.
    """
    if cordon.since is None:
        return False
    if strict:
        return assignment.started_at > cordon.since - _CLOCK_SKEW
    return not assignment.start_estimated and assignment.started_at > cordon.since
