"""Computes a cordon's holders, their Events and its status from the facts of its node. Nothing here does I/O.

A holder is a pod that has the cordoned device. One cordon can cover several entries of an inventory: a GPU may be in
several resources, and may be divided into partitions.
"""

from collections.abc import Sequence
from typing import NamedTuple

from devledger.api.cordon import (
    EVICTION_REQUESTED_STATES,
    CordonHolder,
    CordonPhase,
    CordonStatus,
    DeviceCordon,
    HolderState,
    describe_cordon_note,
)
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, Device, ServedBy
from devledger.api.wording import format_short_list
from devledger.cluster.events import Event
from devledger.devices.cordons import covers
from devledger.reactions.expectations import find_replacement
from devledger.reactions.facts import NodeFacts

_NO_BINDING_MESSAGE = "no binding confirms it; it is starting, has been deleted by force, or is a static pod"
_GOT_DEVICE_LATE_MESSAGE = "it got the device despite the cordon, and so would its replacement"


class _PhaseAndMessage(NamedTuple):
    phase: CordonPhase
    message: str


def _find_covered_devices(cordon: DeviceCordon, node: NodeFacts) -> list[Device]:
    devices = node.status.devices + node.status.detected
    return [device for device in devices if covers(cordon.spec.device, cordon.spec.hardware_id, device)]


def _list_resources_of_other_plugins(node: NodeFacts) -> list[str]:
    return [resource.name for resource in node.status.resources if resource.served_by is not ServedBy.DEVLEDGER]


def _find_live_holds(devices: Sequence[Device], node: NodeFacts) -> list[Assignment]:
    device_keys = {(device.resource, device.id) for device in devices}
    live_holds = []
    for hold in node.status.assignments:
        if hold.ended_at is not None:
            continue
        if any((hold.resource, device_id) in device_keys for device_id in hold.replicas):
            live_holds.append(hold)
    return live_holds


def find_holders(cordon: DeviceCordon, node: NodeFacts | None) -> list[CordonHolder]:
    """Returns the pods that hold the device, sorted by namespace and name.

    A pod that is due for eviction is returned as `Blocked`. The caller changes that once the eviction is accepted.
    """
    if node is None:
        return []
    devices = _find_covered_devices(cordon, node)
    # Evictions wait until the agent withholds the device. Before that, a pod's replacement could get it again.
    may_evict = cordon.spec.drain and all(device.cordoned for device in devices)
    evicted_uids = {holder.pod_uid for holder in cordon.status.holders if holder.state is HolderState.EVICTED}
    holders_by_pod = {}
    for hold in _find_live_holds(devices, node):
        message = None
        if cordon.spec.drain and hold.pod_uid in evicted_uids:
            state = HolderState.EVICTED
        elif hold.pod_uid not in node.bound_pod_uids:
            # Only a binding proves that the pod is on this node. No pod is evicted on an agent's report alone.
            state = HolderState.UNCONFIRMED
            message = _NO_BINDING_MESSAGE
        elif DegradedReason.DEVICE_CORDONED in hold.reasons and hold.resource in _list_resources_of_other_plugins(node):
            state = HolderState.HOLDS
            message = _GOT_DEVICE_LATE_MESSAGE
        elif may_evict:
            state = HolderState.BLOCKED
        else:
            state = HolderState.HOLDS
        holders_by_pod[hold.namespace, hold.pod, hold.pod_uid] = CordonHolder(
            namespace=hold.namespace, pod=hold.pod, pod_uid=hold.pod_uid, state=state, message=message
        )
    return [holders_by_pod[pod] for pod in sorted(holders_by_pod)]


def build_due_event(cordon: DeviceCordon, holder: CordonHolder) -> Event | None:
    """Returns the Event that the holder has not had yet. A pod gets one for the cordon, and one for a drain."""
    if holder.message:
        # The pod is either unconfirmed, or got the device despite the cordon, in which case its binding posts an Event.
        return None
    is_drained = holder.state in EVICTION_REQUESTED_STATES
    if cordon.spec.drain and not is_drained:
        return None  # The drain is about to begin, so "keeps running" would be wrong.
    already_notified_states = (
        EVICTION_REQUESTED_STATES if is_drained else (HolderState.HOLDS, *EVICTION_REQUESTED_STATES)
    )
    for listed in cordon.status.holders:
        if listed.pod_uid == holder.pod_uid and listed.state in already_notified_states:
            return None
    consequence = "the pod is to be evicted" if is_drained else "the pod keeps running"
    message = f"{cordon.spec.device} is {describe_cordon_note(cordon.note)}; {consequence}"
    occasion = f"{cordon.metadata.uid}/{is_drained}"
    return Event(DegradedReason.DEVICE_CORDONED, message, occasion, warning=True)


def compute_status(cordon: DeviceCordon, node: NodeFacts | None, holders: list[CordonHolder]) -> CordonStatus:
    phase, message = _compute_phase(cordon, node, holders)
    return CordonStatus(
        observed_generation=cordon.metadata.generation,
        phase=phase,
        message=message,
        since=cordon.metadata.creation_timestamp,
        holders=holders,
    )


def _compute_phase(cordon: DeviceCordon, node: NodeFacts | None, holders: Sequence[CordonHolder]) -> _PhaseAndMessage:
    spec = cordon.spec
    if node is None or node.node is None:
        message = f"there is no node {spec.node}; the cordon applies if one joins with the device"
        return _PhaseAndMessage(CordonPhase.NOT_FOUND, message)

    devices = _find_covered_devices(cordon, node)
    is_enforced = bool(devices) and all(device.cordoned for device in devices)
    if node.untrusted and not is_enforced:
        message = f"{spec.node} is {node.untrusted.reason}: {node.untrusted.message}"
        return _PhaseAndMessage(CordonPhase.NOT_ENFORCED, message)
    if not devices:
        message = f"{spec.node} has no device whose full ID is {spec.device}; the cordon applies if one appears"
        return _PhaseAndMessage(CordonPhase.NOT_FOUND, message)
    if not is_enforced:
        advice = "if this lasts, check that the agent may watch devicecordons"
        return _PhaseAndMessage(CordonPhase.PENDING, f"waiting for the agent of {spec.node}; {advice}")

    covered_resources = {device.resource for device in devices}
    foreign_resources = [name for name in _list_resources_of_other_plugins(node) if name in covered_resources]
    if foreign_resources:
        message = (
            f"another plugin serves {format_short_list(foreign_resources)} and can still give the device to a pod; "
            f"exclude it in that plugin, let devledger serve the resource, or run `kubectl cordon {spec.node}`"
        )
        return _PhaseAndMessage(CordonPhase.NOT_ENFORCED, message)

    caveat = ""
    if node.untrusted:
        caveat = f"; this is the last report, since {spec.node} is {node.untrusted.reason}"
    if spec.drain and holders:
        return _PhaseAndMessage(CordonPhase.DRAINING, _describe_drain(holders) + caveat)
    return _PhaseAndMessage(CordonPhase.CORDONED, _describe_cordoned_device(devices[0], node, holders) + caveat)


def _format_pods(holders: Sequence[CordonHolder]) -> str:
    return format_short_list([f"{holder.namespace}/{holder.pod}" for holder in holders])


def _describe_drain(holders: Sequence[CordonHolder]) -> str:
    evicted = [holder for holder in holders if holder.state is HolderState.EVICTED]
    not_evicted = [holder for holder in holders if holder.state is not HolderState.EVICTED]
    noun = "pods" if len(holders) > 1 else "pod"
    parts = [f"{len(holders)} {noun} left"]
    if evicted:
        parts.append(f"evicted and ending: {_format_pods(evicted)}")
    if not_evicted:
        parts.append(f"not evicted: {_format_pods(not_evicted)}: {not_evicted[0].message}")
    return "; ".join(parts)


def _describe_cordoned_device(device: Device, node: NodeFacts, holders: Sequence[CordonHolder]) -> str:
    if holders:
        return f"no new pod gets it; still held by {_format_pods(holders)}"
    replacement = find_replacement(device, node.status.devices)
    if replacement:
        return f"{replacement.id} has replaced it, so the cordon can be deleted"
    if device.missing_since:
        return "it has been pulled"
    return "no pod holds it, and none gets it"
