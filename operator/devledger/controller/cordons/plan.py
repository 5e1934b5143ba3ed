"""From a cordon and its node's facts to its holders and its status. Pure."""

from collections.abc import Sequence

from devledger.api.cordon import DRAINED, CordonHolder, CordonPhase, CordonStatus, DeviceCordon, HolderState, in_words
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, Device, ServedBy
from devledger.cluster.events import Event
from devledger.devices.cordons import covers
from devledger.placement.pins import listing
from devledger.reactions.expectations import successor
from devledger.reactions.facts import NodeFacts

_UNBOUND = "no binding confirms it; it is starting, has been deleted by force, or is a static pod"
_LATECOMER = "it got the device despite the cordon, and so would its replacement"


def _rows(cordon: DeviceCordon, node: NodeFacts) -> list[Device]:
    return [row for row in (*node.status.devices, *node.status.detected) if covers(cordon.spec.device, row)]


def _of_other_plugins(node: NodeFacts) -> list[str]:
    return [each.name for each in node.status.resources if each.served_by is not ServedBy.DEVLEDGER]


def _holds(rows: Sequence[Device], node: NodeFacts) -> list[Assignment]:
    keys = {(row.resource, row.id) for row in rows}
    live = (hold for hold in node.status.assignments if hold.ended_at is None)
    return [hold for hold in live if any((hold.resource, device) in keys for device in hold.replicas)]


def holders(cordon: DeviceCordon, node: NodeFacts | None) -> list[CordonHolder]:
    """Those to evict now are `Blocked`, until their eviction is accepted."""
    if node is None:
        return []
    rows = _rows(cordon, node)
    # Before the device is withheld, an evicted pod's replacement could get it again.
    draining = cordon.spec.drain and all(row.cordoned for row in rows)
    evicted = {each.pod_uid for each in cordon.status.holders if each.state is HolderState.EVICTED}
    found = {}
    for hold in _holds(rows, node):
        if cordon.spec.drain and hold.pod_uid in evicted:
            state, message = HolderState.EVICTED, None
        elif hold.pod_uid not in node.bound:  # An agent's word alone evicts nobody.
            state, message = HolderState.UNCONFIRMED, _UNBOUND
        elif DegradedReason.DEVICE_CORDONED in hold.reasons and hold.resource in _of_other_plugins(node):
            state, message = HolderState.HOLDS, _LATECOMER
        else:
            state, message = HolderState.BLOCKED if draining else HolderState.HOLDS, None
        found[hold.namespace, hold.pod, hold.pod_uid] = CordonHolder(
            namespace=hold.namespace, pod=hold.pod, pod_uid=hold.pod_uid, state=state, message=message
        )
    return [found[key] for key in sorted(found)]


def event(cordon: DeviceCordon, holder: CordonHolder) -> Event | None:
    """What a holder has yet to be told: once of the cordon, and once of a drain. A latecomer's binding tells it."""
    drained = holder.state in DRAINED
    told = DRAINED if drained else (HolderState.HOLDS, *DRAINED)
    if holder.message or any(each.pod_uid == holder.pod_uid and each.state in told for each in cordon.status.holders):
        return None
    if cordon.spec.drain and not drained:
        return None  # The drain is about to begin.
    fate = "the pod is to be evicted" if drained else "the pod keeps running"
    message = f"{cordon.spec.device} is {in_words(cordon.note)}; {fate}"
    return Event(DegradedReason.DEVICE_CORDONED, message, f"{cordon.metadata.uid}/{drained}", warning=True)


def status(cordon: DeviceCordon, node: NodeFacts | None, holding: list[CordonHolder]) -> CordonStatus:
    phase, message = _phase(cordon, node, holding)
    metadata = cordon.metadata
    return CordonStatus(
        observed_generation=metadata.generation,
        phase=phase,
        message=message,
        since=metadata.creation_timestamp,
        holders=holding,
    )


def _phase(cordon: DeviceCordon, node: NodeFacts | None, holding: Sequence[CordonHolder]) -> tuple[CordonPhase, str]:
    spec = cordon.spec
    if node is None or node.node is None:
        return CordonPhase.NOT_FOUND, f"there is no node {spec.node}; the cordon applies if one joins with the device"
    rows = _rows(cordon, node)
    enforced = bool(rows) and all(row.cordoned for row in rows)
    if node.untrusted and not enforced:
        return CordonPhase.NOT_ENFORCED, f"{spec.node} is {node.untrusted.reason}: {node.untrusted.message}"
    if not rows:
        return (
            CordonPhase.NOT_FOUND,
            f"{spec.node} has no device with the whole ID {spec.device}; it applies if one comes",
        )
    if not enforced:
        advice = "if this lasts, check that the agent is up to date and may watch devicecordons"
        return CordonPhase.PENDING, f"waiting for the agent of {spec.node}; {advice}"
    if foreign := [name for name in _of_other_plugins(node) if any(row.resource == name for row in rows)]:
        return CordonPhase.NOT_ENFORCED, (
            f"another plugin serves {listing(foreign)} and can still give the device to a pod; "
            f"exclude it in that plugin, let devledger serve the resource, or run `kubectl cordon {spec.node}`"
        )
    stale = f"; this is the last report, since {spec.node} is {node.untrusted.reason}" if node.untrusted else ""
    if spec.drain and holding:
        return CordonPhase.DRAINING, _progress(holding) + stale
    return CordonPhase.CORDONED, _settled(rows[0], node, holding) + stale


def _pods(holding: Sequence[CordonHolder]) -> str:
    return listing([f"{each.namespace}/{each.pod}" for each in holding])


def _progress(holding: Sequence[CordonHolder]) -> str:
    ending = [each for each in holding if each.state is HolderState.EVICTED]
    stuck = [each for each in holding if each.state is not HolderState.EVICTED]
    parts = [f"{len(holding)} {'pods' if holding[1:] else 'pod'} left"]
    if ending:
        parts.append(f"evicted and ending: {_pods(ending)}")
    if stuck:
        parts.append(f"not evicted: {_pods(stuck)}: {stuck[0].message}")
    return "; ".join(parts)


def _settled(row: Device, node: NodeFacts, holding: Sequence[CordonHolder]) -> str:
    if holding:
        return f"no new pod gets it; still held by {_pods(holding)}"
    if other := successor(row, node.status.devices):
        return f"{other.id} has replaced it, so the cordon can be deleted"
    return "it has been pulled" if row.missing_since else "no pod holds it, and none gets it"
