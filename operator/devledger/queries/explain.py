"""Where a pod would go or has gone, or why not."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from devledger.api import names
from devledger.api.cordon import in_words
from devledger.api.core import Node, Pod
from devledger.api.kinds import DeviceBinding, DeviceInventory, Phase
from devledger.api.reasons import DegradedReason, Waiting
from devledger.api.status import HeldDevice
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.placement.admission import find_refusal, list_warnings
from devledger.placement.decide import decide_placements, is_scheduled_by_hami, predict_placement
from devledger.placement.decision import Release, Send, Wait
from devledger.placement.nodes import build_node_view
from devledger.placement.pins import Pin, format_short_list, read_pod_pin
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.reader import Reader


@dataclass(frozen=True)
class Dump:
    """What placement goes by, from the cluster or from a file."""

    inventories: list[DeviceInventory]
    nodes: dict[str, Node]
    gaps: Sequence[Gap] = ()


@dataclass(frozen=True)
class Place:
    node: str | None
    """None where devledger has no say in it."""
    devices: list[str] = field(default_factory=list)
    notes: Sequence[str] = ()
    gaps: Sequence[Gap] = ()
    memory_mib: int | None = None
    """The pod's share of each device."""


@dataclass(frozen=True)
class NoPlace:
    reason: str
    message: str


def predict(pod: Pod, dump: Dump, earlier: Sequence[Pod] = ()) -> Place | NoPlace:
    """What the operator would decide for `pod`, after the `earlier` pods that wait at its gate."""
    by_node = {inventory.metadata.name: inventory for inventory in dump.inventories}
    for name, inventory in by_node.items():
        own = [one for one in inventory.status.assignments if one.pod_uid == pod.uid and not one.ended_at]
        if own:
            held = [device for assignment in own for device in assignment.devices]
            held += (HeldDevice(id=each, kubelet_id=each) for one in own for each in one.omitted_devices)
            counted = sum(one.omitted - sum(one.omitted_devices.values()) for one in own)
            cordons = _cordons(inventory, {device.id for device in held})
            return _placed(name, held, counted, ["The pod is there already.", *cordons])
    views = [build_node_view(inventory, dump.nodes.get(name)) for name, inventory in by_node.items()]
    decision = decide_placements([*earlier, pod], views)[pod.uid]
    if isinstance(decision, Wait) and decision.reason is Waiting.INVALID_PIN:
        return NoPlace(decision.reason, decision.message)
    if refused := find_refusal(pod, by_node.get(pod.node_name or "")):
        return NoPlace(Waiting.NOT_STEERABLE, f"refused at creation: {refused}")
    notes = [f"warning: {each}" for each in list_warnings(pod, views)]
    if isinstance(decision, Release):
        if is_scheduled_by_hami(pod):
            return Place(None, notes=["HAMi's scheduler picks the devices, and devledger verifies the pin afterwards."])
        if not pod.resources:
            return Place(pod.node_name, notes=["The pod asks no device plugin for a device."])
        kept_off = f", but not {format_short_list(decision.avoid_nodes)}" if decision.avoid_nodes else ""
        notes.append(f"The gate is lifted at once, and the scheduler may pick any node{kept_off}.")
        decision = predict_placement(pod, views)
    if isinstance(decision, Wait):
        return NoPlace(decision.reason, decision.message)
    pools = next(view.pools for view in views if view.name == decision.node)
    if read_pod_pin(pod) and any(pools[name].via_dra for name in pod.resources & pools.keys()):
        notes.append("Under DRA the scheduler makes the final choice among the devices that the pin allows.")
    notes += _caveats(pod, decision, dump)
    return Place(decision.node, decision.devices, notes, memory_mib=(read_pod_pin(pod) or Pin()).memory_mib)


def _placed(node: str, held: Sequence[HeldDevice], omitted: int, notes: Sequence[str]) -> Place:
    gaps = [Gap(Lack.LIST_CUT, f"The pod has {omitted} further IDs, which are only counted.")] * bool(omitted)
    if any(device.unknown for device in held):
        gaps.append(Gap(Lack.UNKNOWN_DEVICE, "The pod has a device, and nothing tells which."))
    share = max((device.memory_mib or 0 for device in held), default=0) or None
    return Place(node, list(dict.fromkeys(device.id for device in held if not device.unknown)), notes, gaps, share)


def _cordons(inventory: DeviceInventory, ids: Collection[str]) -> list[str]:
    rows = (row for row in inventory.status.devices if row.cordoned and row.id in ids)
    return list({row.id: f"{row.id} is {in_words(row.cordon)}." for row in rows}.values())


def _caveats(pod: Pod, send: Send, dump: Dump) -> Iterator[str]:
    if not read_pod_pin(pod):
        yield "The pod has no pin, so the scheduler may pick another node."
    if foreign := pod.resources - {reservation.resource for reservation in send.reservations}:
        yield "Another plugin makes the final choice among the node's devices."
        inventory = next(one for one in dump.inventories if one.metadata.name == send.node)
        for cordon in _cordons(inventory, {row.id for row in inventory.status.devices if row.resource in foreign}):
            yield f"{cordon} That plugin may give it to the pod all the same."
    if (pod.node_selector or pod.node_terms) and send.node not in dump.nodes:
        yield f"Without the Node {send.node}, its labels were not checked against the pod's selector and affinity."


def reported(pod: Pod, binding: DeviceBinding | None) -> Place | NoPlace | None:
    """What has happened to the pod so far, where that leaves nothing to predict."""
    status = binding.status if binding and binding.spec.pod_uid == pod.uid else None
    if status and status.reason in (DegradedReason.WRONG_DEVICE, Waiting.UNSCHEDULABLE, Waiting.CLAIM_REFUSED):
        return NoPlace(status.reason or "", status.message or "")
    if not pod.node_name:
        return None
    if status and status.devices:
        trouble = [f"{status.reason}: {status.message}"] if status.phase is Phase.DEGRADED else []
        notes = ["The pod has ended." if pod.ended else "The pod is there already.", *trouble]
        return _placed(pod.node_name, status.devices, status.omitted, notes)
    if pod.phase == "Failed" and pod.reason:
        return NoPlace(pod.reason, f"the pod failed on {pod.node_name} before it got a device")
    return Place(pod.node_name, notes=["The pod is there already, and no device is known for it."])


def answer_of(outlook: Place | NoPlace, gaps: Sequence[Gap]) -> Answer[Place | NoPlace]:
    return Answer([outlook], [*gaps, *(outlook.gaps if isinstance(outlook, Place) else ())])


@dataclass(frozen=True)
class Explain:
    pod: Pod | str
    """One that is not created yet, or the name of one in the cluster."""
    namespace: str | None = None
    dump: Dump | None = None
    """In place of the cluster's inventories."""

    async def answer(self, cluster: Reader) -> Answer[Place | NoPlace]:
        if isinstance(self.pod, Pod):
            return answer_of(await self._predict(cluster, self.pod), cluster.gaps)
        pod = await cluster.get(Pod, kinds.PODS, self.pod, self.namespace or cluster.client.namespace)
        if pod is None:
            return Answer([], cluster.gaps, found=False)
        binding = None if self.dump else await cluster.get(DeviceBinding, kinds.BINDINGS, pod.name, pod.namespace)
        try:
            outlook = (not self.dump and reported(pod, binding)) or await self._predict(cluster, pod)
        except ForbiddenError:
            if not (binding and binding.spec.pod_uid == pod.uid and binding.status.reason):
                raise
            outlook = NoPlace(binding.status.reason, binding.status.message or "")
        if isinstance(outlook, Place) and binding and pod.node_name and not (pod.ended or self.dump):
            with suppress(ForbiddenError):  # A tenant learns of a cordon from the pod's Event.
                if inventory := await cluster.get(DeviceInventory, kinds.INVENTORIES, pod.node_name):
                    notes = dict.fromkeys([*outlook.notes, *_cordons(inventory, outlook.devices)])
                    outlook = replace(outlook, notes=list(notes))
        return answer_of(outlook, cluster.gaps)

    async def _predict(self, cluster: Reader, pod: Pod) -> Place | NoPlace:
        if self.dump:
            cluster.gaps += self.dump.gaps
            return predict(pod, self.dump)
        inventories = [one async for one in cluster.read(DeviceInventory, kinds.INVENTORIES)]
        nodes, ahead = {}, []
        with cluster.optional("You may not list nodes, so their labels and taints were not checked."):
            nodes = {node.name: node async for node in cluster.read(Node, kinds.NODES)}
        with cluster.optional("You may not list all pods, so those that wait ahead of this one were not counted."):
            ahead = [one async for one in cluster.read(Pod, kinds.PODS, None, "spec.nodeName=") if _is_ahead(one, pod)]
        return predict(pod, Dump(inventories, nodes), sorted(ahead, key=_place_in_line))


def _place_in_line(pod: Pod) -> tuple[int, float, str, str]:
    return -pod.priority, pod.created_at.timestamp() if pod.created_at else float("inf"), pod.namespace, pod.name


def _is_ahead(other: Pod, pod: Pod) -> bool:
    gated = any(gate.name == names.SCHEDULING_GATE for gate in other.gates)
    return bool(gated or other.claimed) and not other.deleted_at and _place_in_line(other) < _place_in_line(pod)
