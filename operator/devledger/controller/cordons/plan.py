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
    EnforcedBy,
    HolderState,
    WaitingFor,
    describe_cordon_note,
)
from devledger.api.names import is_retest_owner
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, Device, ServedBy
from devledger.api.wording import format_short_list
from devledger.cluster.events import Event
from devledger.controller.blocking.verdict import LEFT_TO_AGENT, Verdict
from devledger.devices.cordons import select_covered_rows
from devledger.reactions.expectations import find_replacement
from devledger.reactions.facts import NodeFacts

_NO_BINDING_MESSAGE = "no binding confirms it; it is starting, has been deleted by force, or is a static pod"
_GOT_DEVICE_LATE_MESSAGE = "it got the device despite the cordon, and so would its replacement"


class _PhaseAndMessage(NamedTuple):
    phase: CordonPhase
    message: str


def find_covered_devices(cordon: DeviceCordon, node: NodeFacts) -> list[Device]:
    return select_covered_rows(cordon, node.name, node.status.devices + node.status.detected)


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


def find_holders(cordon: DeviceCordon, node: NodeFacts | None, verdict: Verdict = LEFT_TO_AGENT) -> list[CordonHolder]:
    """Returns the pods that hold the device, sorted by namespace and name.

    A pod that is due for eviction is returned as `Blocked`. The caller changes that once the eviction is accepted.
    """
    if node is None:
        return []
    devices = find_covered_devices(cordon, node)
    # Evictions wait until the cordon has got as far as it can. Before that, a pod's replacement could get the device.
    is_taking_effect = verdict.phase is CordonPhase.PENDING and verdict.waiting_for is None
    may_evict = cordon.spec.drain and all(device.cordoned for device in devices) and not is_taking_effect
    # A blocker takes the device from a pod that has beaten it. Otherwise whatever let that pod in lets the next one in.
    has_blocker = verdict.enforced_by is EnforcedBy.BLOCKER_POD and verdict.phase is not CordonPhase.NOT_ENFORCED
    open_resources = [] if has_blocker else _list_resources_of_other_plugins(node)
    evicted_uids = {holder.pod_uid for holder in cordon.status.holders if holder.state is HolderState.EVICTED}
    holders_by_pod = {}
    for hold in _find_live_holds(devices, node):
        if hold.pod_uid in verdict.test_pod_uids or is_retest_owner(hold.owner):
            continue
        message = None
        if cordon.spec.drain and hold.pod_uid in evicted_uids:
            state = HolderState.EVICTED
        elif hold.pod_uid not in node.bound_pod_uids:
            # Only a binding proves that the pod is on this node. No pod is evicted on an agent's report alone.
            state = HolderState.UNCONFIRMED
            message = _NO_BINDING_MESSAGE
        elif DegradedReason.DEVICE_CORDONED in hold.reasons and hold.resource in open_resources:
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


def compute_status(
    cordon: DeviceCordon, node: NodeFacts | None, holders: list[CordonHolder], verdict: Verdict = LEFT_TO_AGENT
) -> CordonStatus:
    phase, message = _compute_phase(cordon, node, holders, verdict)
    # Until the agent has taken note of the cordon, the verdict does not tell who has to enforce it.
    is_noted = phase in (CordonPhase.CORDONED, CordonPhase.DRAINING) or verdict.enforced_by is not EnforcedBy.AGENT
    return CordonStatus(
        observed_generation=cordon.metadata.generation,
        phase=phase,
        enforced_by=verdict.enforced_by if is_noted and phase is not CordonPhase.NOT_ENFORCED else None,
        waiting_for=verdict.waiting_for if phase is CordonPhase.PENDING else None,
        blockers=list(verdict.blockers),
        message=message + _describe_whereabouts(cordon),
        since=cordon.metadata.creation_timestamp,
        holders=holders,
        roaming=cordon.status.roaming,
        found_on=cordon.status.found_on,
        shared_with=cordon.status.shared_with,
    )


def _describe_whereabouts(cordon: DeviceCordon) -> str:
    if cordon.node != cordon.spec.node:
        return f"; the cordon has followed it to {cordon.node}"
    if cordon.status.shared_with:
        nodes = format_short_list(cordon.status.shared_with)
        return f"; a device in {nodes} has the same hardware ID, and is not cordoned"
    return ""


def _compute_phase(
    cordon: DeviceCordon, node: NodeFacts | None, holders: Sequence[CordonHolder], verdict: Verdict
) -> _PhaseAndMessage:
    spec = cordon.spec
    if node is None or node.node is None:
        message = f"there is no node {cordon.node}; the cordon applies if one joins with the device"
        return _PhaseAndMessage(CordonPhase.NOT_FOUND, message)

    devices = find_covered_devices(cordon, node)
    is_noted = bool(devices) and all(device.cordoned for device in devices)
    if node.untrusted and not (is_noted and verdict.phase is CordonPhase.CORDONED):
        message = f"{node.name} is {node.untrusted.reason}: {node.untrusted.message}"
        return _PhaseAndMessage(CordonPhase.NOT_ENFORCED, message)
    if not devices:
        message = f"{node.name} has no device whose full ID is {spec.device}; the cordon applies if one appears"
        return _PhaseAndMessage(CordonPhase.NOT_FOUND, message)
    if not is_noted:
        advice = "if this lasts, check that the agent may watch devicecordons"
        return _PhaseAndMessage(CordonPhase.PENDING, f"waiting for the agent of {node.name}; {advice}")

    if verdict.phase is not CordonPhase.CORDONED:
        return _PhaseAndMessage(verdict.phase, _describe_unblocked_device(devices[0], node, holders, verdict))

    caveat = ""
    if node.untrusted:
        caveat = f"; this is the last report, since {node.name} is {node.untrusted.reason}"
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


def _describe_unblocked_device(
    device: Device, node: NodeFacts, holders: Sequence[CordonHolder], verdict: Verdict
) -> str:
    if verdict.waiting_for is WaitingFor.HOLDER and holders:
        return f"still held by {_format_pods(holders)}; {verdict.message}"
    if verdict.waiting_for is WaitingFor.PLUGIN and device.missing_since and not holders:
        return f"{_describe_cordoned_device(device, node, holders)}; {verdict.message}"
    return verdict.message
