"""The query behind `devledger explain`: where a pod has been or would be placed, or why it cannot be.

For a pod that is on a node, or that has been refused, the answer comes from its binding. For any other, the operator's
own placement code runs on the inventories, so the prediction is the decision that the operator would make.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from devledger.api import names
from devledger.api.core import Node, Pod
from devledger.api.kinds import DeviceBinding, DeviceInventory, Phase
from devledger.api.reasons import DegradedReason, Waiting
from devledger.api.status import Assignment, HeldDevice
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.placement.admission import find_refusal, find_refusal_in_fleet, list_warnings
from devledger.placement.decide import decide_placements, is_scheduled_by_hami, predict_placement
from devledger.placement.decision import Release, Send, Wait
from devledger.placement.nodes import NodeView, build_node_view, describe_closure, is_closed
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.survey import survey_nodes
from devledger.placement.wait_messages import describe_holders
from devledger.queries.plain_limits import find_plain_limit_obstacle
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.reader import Reader


@dataclass(frozen=True)
class PlacementInputs:
    """The objects that placement is decided from. They come from the cluster or from a file."""

    inventories: Iterable[DeviceInventory]
    """Each iteration may build them anew, so that a large file's are never all in memory."""
    nodes: dict[str, Node]
    gaps: Sequence[Gap] = ()


@dataclass(frozen=True)
class Placed:
    """The node and the devices that a pod has, or would get."""

    node: str | None
    """None if devledger does not choose the node."""
    devices: list[str] = field(default_factory=list)
    notes: Sequence[str] = ()
    gaps: Sequence[Gap] = ()
    memory_mib: int | None = None
    """The pod's share of each device."""


@dataclass(frozen=True)
class NotPlaced:
    """Why a pod cannot be placed."""

    reason: str
    message: str


def predict(pod: Pod, dump: PlacementInputs, earlier: Sequence[Pod] = ()) -> Placed | NotPlaced:
    """Returns what the operator would decide for `pod`, after it has placed the `earlier` pods that wait too."""
    views = []
    inventory_of_pod = None
    plain_limit_obstacles = {}
    for inventory in dump.inventories:
        assignments = [assignment for assignment in inventory.status.assignments if assignment.pod_uid == pod.uid]
        running = [assignment for assignment in assignments if not assignment.ended_at]
        if running:
            return _describe_assignments(inventory, running)
        views.append(build_node_view(inventory, dump.nodes.get(inventory.metadata.name)))
        if inventory.metadata.name == pod.node_name:
            inventory_of_pod = inventory
        if obstacle := find_plain_limit_obstacle(inventory.status, pod.resources):
            plain_limit_obstacles[inventory.metadata.name] = obstacle

    decision = decide_placements([*earlier, pod], views)[pod.uid]
    if isinstance(decision, Wait) and decision.reason is Waiting.INVALID_PIN:
        return NotPlaced(decision.reason, decision.message)
    if refusal := _predict_refusal(pod, inventory_of_pod, views):
        return refusal

    notes = [f"warning: {warning}" for warning in list_warnings(pod, views)]
    if isinstance(decision, Release):  # The operator would leave the choice of the node to the scheduler.
        if is_scheduled_by_hami(pod):
            return Placed(
                None, notes=["HAMi's scheduler picks the devices, and devledger verifies the pin afterwards."]
            )
        return Placed(pod.node_name, notes=["The pod asks no device plugin for a device."])
    if isinstance(decision, Send) and decision.node in plain_limit_obstacles and not read_pod_pin(pod):
        decision = _place_plain_limit_elsewhere(pod, views, decision.node, plain_limit_obstacles)
    if isinstance(decision, Wait):
        return NotPlaced(decision.reason, decision.message + _name_holders(decision, dump))

    view = next(view for view in views if view.name == decision.node)
    notes += _list_caveats(pod, decision, view, dump)
    pin = read_pod_pin(pod) or Pin()
    return Placed(decision.node, decision.devices, notes, memory_mib=pin.memory_mib)


def _name_holders(wait: Wait, dump: PlacementInputs) -> str:
    """Names the pods of any namespace, because whoever may read the inventories sees all of them there."""
    if not wait.busy:
        return ""
    inventory = next(inventory for inventory in dump.inventories if inventory.metadata.name == wait.busy[0].node)
    return describe_holders(inventory.status, wait.busy, namespace=None)


def _predict_refusal(pod: Pod, inventory_of_pod: DeviceInventory | None, views: Sequence[NodeView]) -> NotPlaced | None:
    """Returns why the webhook would refuse the pod, or None."""
    if refusal := find_refusal(pod, inventory_of_pod):
        return NotPlaced(Waiting.NOT_STEERABLE, f"refused at creation: {refusal}")
    if pod.created_at:
        return None  # The pod has been admitted, so the operator places it whatever keys the devices have by now.
    if refusal := find_refusal_in_fleet(pod, views):
        return NotPlaced(Waiting.INVALID_PIN, f"refused at creation: {refusal}")
    return None


def _place_plain_limit_elsewhere(
    pod: Pod, views: Sequence[NodeView], first_choice: str, obstacles: Mapping[str, str]
) -> Send | Wait:
    """Places a pod without a pin on a node that has none of the `obstacles`, or says why its `first_choice` fails."""
    decision = predict_placement(pod, [view for view in views if view.name not in obstacles])
    if isinstance(decision, Send):
        return decision
    return Wait(Waiting.UNSCHEDULABLE, f"{first_choice} has free devices, but {obstacles[first_choice]}")


def _describe_assignments(inventory: DeviceInventory, assignments: Sequence[Assignment]) -> Placed:
    """Describes the devices that a pod already holds according to this inventory."""
    held: list[HeldDevice] = []
    for assignment in assignments:
        held += assignment.devices
    # An assignment with too many kubelet IDs to list names only their devices, and may just count the rest.
    unnamed_count = 0
    for assignment in assignments:
        held += [HeldDevice(id=device_id, kubelet_id=device_id) for device_id in assignment.omitted_devices]
        unnamed_count += assignment.omitted - sum(assignment.omitted_devices.values())
    cordon_notes = _describe_cordons(inventory, {device.id for device in held})
    notes = ["The pod is there already.", *cordon_notes]
    return _describe_held_devices(inventory.metadata.name, held, unnamed_count, notes)


def _describe_held_devices(node: str, held: Sequence[HeldDevice], unnamed_count: int, notes: Sequence[str]) -> Placed:
    gaps = []
    if unnamed_count:
        gaps.append(
            Gap(GapReason.LIST_CUT, f"The pod has {unnamed_count} more device IDs, which are counted but not listed.")
        )
    if any(device.unknown for device in held):
        gaps.append(Gap(GapReason.UNKNOWN_DEVICE, "The pod has a device that could not be identified."))
    device_ids = list(dict.fromkeys(device.id for device in held if not device.unknown))
    largest_share = max((device.memory_mib or 0 for device in held), default=0)
    return Placed(node, device_ids, notes, gaps, largest_share or None)


def _describe_cordons(inventory: DeviceInventory, device_ids: Collection[str]) -> list[str]:
    """Returns one note for each of the devices that is cordoned or tainted, even if it is listed in two resources."""
    note_by_id = {}
    for row in inventory.status.devices:
        if is_closed(row) and row.id in device_ids:
            note_by_id[row.id] = f"{row.id} is {describe_closure(row)}."
    return list(note_by_id.values())


def _list_caveats(pod: Pod, decision: Send, view: NodeView, dump: PlacementInputs) -> Iterator[str]:
    """Yields the reasons why the pod may end up elsewhere than predicted."""
    if not read_pod_pin(pod):
        yield "The pod has no pin, so the scheduler may pick another node."
    elif any(view.pools[resource].via_dra for resource in pod.resources & view.pools.keys()):
        yield "Under DRA the scheduler makes the final choice among the devices that the pin allows."
    elif _is_left_to_scheduler(pod, view):
        yield f"Any device of {view.name} satisfies the pin, so the scheduler picks among all such nodes."

    foreign_resources = pod.resources - {reservation.resource for reservation in decision.reservations}
    if foreign_resources:
        yield "Another plugin makes the final choice among the node's devices."
        inventory = next(inventory for inventory in dump.inventories if inventory.metadata.name == decision.node)
        foreign_ids = {row.id for row in inventory.status.devices if row.resource in foreign_resources}
        for cordon_note in _describe_cordons(inventory, foreign_ids):
            yield f"{cordon_note} That plugin may give it to the pod all the same."

    node = decision.node
    if (pod.node_selector or pod.node_terms) and node not in dump.nodes:
        yield f"Without the Node {node}, its labels were not checked against the pod's selector and affinity."


def _is_left_to_scheduler(pod: Pod, view: NodeView) -> bool:
    survey = survey_nodes([pod], [view]).get(pod.uid)
    if survey is None or view.name not in survey.uniform:
        return False
    return not (survey.names_devices and survey.is_served)


def describe_reported_placement(pod: Pod, binding: DeviceBinding | None) -> Placed | NotPlaced | None:
    """Returns what has already happened to the pod, or None if its placement is still open and must be predicted."""
    # A binding of the same name may be left from an earlier pod.
    status = binding.status if binding and binding.spec.pod_uid == pod.uid else None
    if status and status.reason in (DegradedReason.WRONG_DEVICE, Waiting.UNSCHEDULABLE, Waiting.CLAIM_REFUSED):
        return NotPlaced(status.reason or "", status.message or "")
    if not pod.node_name:
        return None
    if status and status.devices:
        notes = ["The pod has ended." if pod.ended else "The pod is there already."]
        if status.phase is Phase.DEGRADED:
            notes.append(f"{status.reason}: {status.message}")
        return _describe_held_devices(pod.node_name, status.devices, status.omitted, notes)
    if pod.phase == "Failed" and pod.reason:
        return NotPlaced(pod.reason, f"the pod failed on {pod.node_name} before it got a device")
    return Placed(pod.node_name, notes=["The pod is there already, and no device is known for it."])


def build_answer(result: Placed | NotPlaced, gaps: Sequence[Gap]) -> Answer[Placed | NotPlaced]:
    all_gaps = list(gaps)
    if isinstance(result, Placed):
        all_gaps += result.gaps
    return Answer([result], all_gaps)


@dataclass(frozen=True)
class Explain:
    pod: Pod | str
    """A pod that is not created yet, or the name of a pod in the cluster."""
    namespace: str | None = None
    dump: PlacementInputs | None = None
    """If this is set, the prediction uses it in place of the cluster's inventories and nodes."""

    async def answer(self, cluster: Reader) -> Answer[Placed | NotPlaced]:
        if isinstance(self.pod, Pod):
            return build_answer(await self._predict(cluster, self.pod), cluster.gaps)
        pod = await cluster.get(Pod, kinds.PODS, self.pod, self.namespace or cluster.client.namespace)
        if pod is None:
            return Answer([], cluster.gaps, found=False)
        if self.dump:
            return build_answer(await self._predict(cluster, pod), cluster.gaps)

        binding = await cluster.get(DeviceBinding, kinds.BINDINGS, pod.name, pod.namespace)
        try:
            result = describe_reported_placement(pod, binding) or await self._predict(cluster, pod)
        except ForbiddenError:
            # A tenant may not read what a prediction needs, but the operator may have put its reason in the binding.
            if not (binding and binding.spec.pod_uid == pod.uid and binding.status.reason):
                raise
            result = NotPlaced(binding.status.reason, binding.status.message or "")
        if isinstance(result, Placed) and binding and pod.node_name and not pod.ended:
            result = await _add_cordon_notes(cluster, pod.node_name, result)
        return build_answer(result, cluster.gaps)

    async def _predict(self, cluster: Reader, pod: Pod) -> Placed | NotPlaced:
        if self.dump:
            cluster.gaps += self.dump.gaps
            return predict(pod, self.dump)
        inventories = [inventory async for inventory in cluster.read(DeviceInventory, kinds.INVENTORIES)]
        nodes = {}
        with cluster.gap_if_forbidden("You may not list nodes, so their labels and taints were not checked."):
            nodes = {node.name: node async for node in cluster.read(Node, kinds.NODES)}
        pods_ahead = []
        with cluster.gap_if_forbidden(
            "You may not list all pods, so those that wait ahead of this one were not counted."
        ):
            unscheduled_pods = cluster.read(Pod, kinds.PODS, None, "spec.nodeName=")
            pods_ahead = [other async for other in unscheduled_pods if _is_ahead(other, pod)]
        return predict(pod, PlacementInputs(inventories, nodes), sorted(pods_ahead, key=_get_queue_position))


async def _add_cordon_notes(cluster: Reader, node: str, place: Placed) -> Placed:
    inventory = None
    with suppress(ForbiddenError):  # This needs no gap, because a tenant learns of a cordon from the pod's Event.
        inventory = await cluster.get(DeviceInventory, kinds.INVENTORIES, node)
    if inventory is None:
        return place
    notes = [*place.notes, *_describe_cordons(inventory, place.devices)]
    return replace(place, notes=list(dict.fromkeys(notes)))


def _get_queue_position(pod: Pod) -> tuple[int, float, str, str]:
    """Orders pods as the operator does: by priority, then by age. A pod that is not created yet is the youngest."""
    created_at = pod.created_at.timestamp() if pod.created_at else float("inf")
    return -pod.priority, created_at, pod.namespace, pod.name


def _is_ahead(other: Pod, pod: Pod) -> bool:
    """Returns whether the operator would place `other` before `pod`."""
    is_gated = any(gate.name == names.SCHEDULING_GATE for gate in other.gates)
    if other.deleted_at or not (is_gated or other.claimed):
        return False
    return _get_queue_position(other) < _get_queue_position(pod)
