"""Chooses the pods to preempt on one node, so that a pinned pod gets its devices. This module does no I/O.

The method is the scheduler's. All holders of a lower priority are assumed to be gone. If the pod then fits, they are
put back one by one, the most important first, and those that cannot be put back are the victims.

The inventory only says which devices a pod holds. Whether a pod is on the node, and its priority, come from the API
server, so an agent cannot have a pod of another node evicted. Pods are as the API server sends them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from devledger.api.core import Node, NodeTerm, Pod
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json, Metadata
from devledger.api.spec import InventorySpec
from devledger.api.status import InventoryStatus, Reservation
from devledger.controller.pins import neighbours
from devledger.controller.pins.node_capacity import compute_pod_requests, measure_node_capacity
from devledger.history.outcomes import PREEMPTION_TARGET
from devledger.placement.decision import AwaitedDevices
from devledger.placement.fleet import Cohort
from devledger.placement.node_constraints import find_obstacle
from devledger.placement.node_fit import PodToPlace
from devledger.placement.nodes import build_node_view

_MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
_NEVER_STARTED = datetime.max.replace(tzinfo=UTC)


class Preemptor(NamedTuple):
    """A waiting pod, with what the scheduler would check apart from its devices."""

    pod_to_place: PodToPlace
    manifest: Json
    peers: Sequence[Json] = ()
    """The pods that `neighbours.list_peer_queries` asks for."""
    volume_terms: Sequence[list[NodeTerm]] = ()
    """The node affinity of each of its persistent volumes."""
    suitable_nodes: Container[str] = ()
    """The nodes that have devices which its pin allows."""


class NodeScene(NamedTuple):
    """One node, with the pods that are on it."""

    name: str
    status: InventoryStatus
    manifest: Json
    """The Node object."""
    pods: Sequence[Json]


class Victim(NamedTuple):
    pod: Pod
    manifest: Json
    device_count: int


class Preemption(NamedTuple):
    node: str
    victims: Sequence[Victim]
    """It is empty if the pods that are in the way are ending already."""
    devices: list[AwaitedDevices]
    """The devices that the preemptor gets once the victims have ended."""

    def measure_cost(self) -> tuple[float, int, int, int, float]:
        """Returns a sort key that puts first the lowest victims, then the fewest, then the youngest."""
        if not self.victims:
            return -float("inf"), 0, 0, 0, 0
        priorities = [victim.pod.priority for victim in self.victims]
        device_count = sum(victim.device_count for victim in self.victims)
        earliest_start = min(victim.pod.started_at or _NEVER_STARTED for victim in self.victims)
        return max(priorities), len(priorities), sum(priorities), device_count, -earliest_start.timestamp()


class Hindrance(NamedTuple):
    """Why nobody is preempted, although pods of a lower priority hold the devices."""

    message: str


FORBIDDEN_BY_BUDGET = Hindrance("a PodDisruptionBudget forbids it")


def name_preemptor(preemptor: Pod, victim: Pod) -> str:
    """Returns what a victim is told of its preemptor. Of a pod in another namespace, that is only the UID."""
    return preemptor.name if preemptor.namespace == victim.namespace else preemptor.uid


def _is_marked_for(victim: Pod, preemptor: Pod) -> bool:
    for condition in victim.conditions:
        if condition.type == PREEMPTION_TARGET and condition.message == name_preemptor(preemptor, victim):
            return True
    return False


def list_holders(scene: NodeScene) -> list[Victim]:
    """Returns the pods on the node that hold devices and have not ended."""
    device_counts: Counter[str] = Counter()
    for assignment in scene.status.assignments:
        if assignment.ended_at is None:
            device_counts[assignment.pod_uid] += len(assignment.devices) + assignment.omitted
    holders = []
    for manifest in scene.pods:
        if manifest["metadata"]["uid"] not in device_counts:
            continue
        pod = Pod.model_validate(manifest)
        if not pod.ended:
            holders.append(Victim(pod, manifest, device_counts[pod.uid]))
    return holders


def find_lowest_priority(scene: NodeScene) -> float:
    """Returns the lowest priority among the node's holders.

    A holder that the inventory lists and the API server does not has just ended, and counts as the lowest of all.
    """
    holders = list_holders(scene)
    listed_uids = {assignment.pod_uid for assignment in scene.status.assignments if assignment.ended_at is None}
    if listed_uids - _collect_uids(holders):
        return -float("inf")
    return min((holder.pod.priority for holder in holders), default=float("inf"))


def _may_be_preempted(holder: Pod, preemptor: Pod, status: InventoryStatus) -> bool:
    if holder.priority >= preemptor.priority or _MIRROR_ANNOTATION in holder.annotations:
        return False
    if not holder.containers_with_devices:
        return False  # The inventory is wrong about this pod.
    # A reservation pod of KAI Scheduler holds its GPU for other pods, which would go on using it.
    return not any(hold.pod_uid == holder.uid and hold.is_for_others for hold in status.assignments)


def choose_victims(
    preemptor: Preemptor,
    scene: NodeScene,
    nodes: Mapping[str, Node],
    budgets: Sequence[Json],
    promised: Sequence[AwaitedDevices] = (),
) -> Preemption | Hindrance | None:
    """Returns the cheapest preemption on the node, or None if pods of a lower priority are not what is in the way.

    `budgets` are the PodDisruptionBudgets of the holders' namespaces. `promised` are the devices that go to pods ahead
    of the preemptor in the queue.
    """
    pod = preemptor.pod_to_place.pod
    holders = list_holders(scene)
    staying = [holder for holder in holders if not holder.pod.deleted_at]
    candidates = [holder for holder in staying if _may_be_preempted(holder.pod, pod, scene.status)]

    def find_devices(victims: Iterable[Victim]) -> list[AwaitedDevices] | None:
        staying_uids = _collect_uids(staying) - _collect_uids(victims)
        return _find_devices(preemptor.pod_to_place, scene, staying_uids, promised)

    # While one victim is ending, no pod is evicted but those that were chosen with it.
    has_ending_victim = any(holder.pod.deleted_at and _is_marked_for(holder.pod, pod) for holder in holders)
    if has_ending_victim:
        candidates = [candidate for candidate in candidates if _is_marked_for(candidate.pod, pod)]
    wait_for_victims = Preemption(scene.name, victims=(), devices=[]) if has_ending_victim else None
    if find_devices(candidates) is None:
        return wait_for_victims

    options = []
    hindrance = None
    for order in _list_reprieve_orders(candidates, budgets):
        victims = _reprieve(order, fits=lambda victims: find_devices(victims) is not None)
        if obstacle := _find_other_obstacle(preemptor, scene, victims, nodes):
            hindrance = Hindrance(f"{scene.name} {obstacle}")
        elif _find_pods_over_budget(victims, budgets):
            hindrance = FORBIDDEN_BY_BUDGET
        else:
            options.append(Preemption(scene.name, victims, find_devices(victims) or []))
    if options:
        return min(options, key=Preemption.measure_cost)
    return wait_for_victims or hindrance


def _collect_uids(victims: Iterable[Victim]) -> set[str]:
    return {victim.pod.uid for victim in victims}


def _find_devices(
    pod_to_place: PodToPlace, scene: NodeScene, staying_uids: Collection[str], promised: Sequence[AwaitedDevices]
) -> list[AwaitedDevices] | None:
    """Returns the devices that the pod would get if only these holders stayed, or None if it would not fit."""
    assignments = [assignment for assignment in scene.status.assignments if assignment.pod_uid in staying_uids]
    status = scene.status.replace(assignments=assignments)
    inventory = DeviceInventory(metadata=Metadata(name=scene.name), spec=InventorySpec(), status=status)
    view = build_node_view(inventory, node=None)

    reservations = [entry for entry in view.reservations if entry.pod_uid != pod_to_place.pod.uid]
    for node, resource, ids in promised:
        if node == scene.name:
            reservations.append(Reservation(pod_uid="", container="", resource=resource, ids=ids))
    node_fit = pod_to_place.try_cohort(Cohort([view], view.build_pools_with_reservations(reservations)), view)
    if node_fit.reason:
        return None
    devices = []
    for fit in node_fit.resource_fits:
        allocation = fit.allocate()
        if allocation and fit.pool.served:
            devices.append(AwaitedDevices(scene.name, fit.resource, list(allocation.replicas)))
    return devices


def _list_reprieve_orders(candidates: Sequence[Victim], budgets: Sequence[Json]) -> list[list[Victim]]:
    """Returns the orders in which to try putting the candidates back. Pods that a budget protects always come first.

    Putting small pods back first leaves the fewest victims. Putting large ones back first frees the fewest devices.
    """
    orders = []
    for size_direction in (1, -1):
        keys = {}
        for victim in candidates:
            started_at = victim.pod.started_at or _NEVER_STARTED
            keys[victim.pod.uid] = (-victim.pod.priority, size_direction * victim.device_count, started_at)
        order = sorted(candidates, key=lambda victim: keys[victim.pod.uid])
        protected_uids = _find_pods_over_budget(order[::-1], budgets)
        orders.append(sorted(order, key=lambda victim: victim.pod.uid not in protected_uids))
    return orders


def _reprieve(order: Sequence[Victim], fits: Callable[[Sequence[Victim]], bool]) -> list[Victim]:
    victims = list(order)
    for candidate in order:
        others = [victim for victim in victims if victim is not candidate]
        if fits(others):
            victims = others
    return victims


def _find_pods_over_budget(victims: Sequence[Victim], budgets: Sequence[Json]) -> set[str]:
    """Returns the UIDs of the pods whose eviction the API server would refuse, if they were evicted in this order."""
    refused_uids = set()
    spent: Counter[str] = Counter()
    for victim in victims:
        if victim.pod.phase == "Pending":
            continue
        covering = [budget for budget in budgets if _covers(budget, victim)]
        if len(covering) > 1:
            refused_uids.add(victim.pod.uid)
        elif covering and _counts_against(covering[0], victim.pod):
            budget = covering[0]
            spent[budget["metadata"]["uid"]] += 1
            if spent[budget["metadata"]["uid"]] > budget.get("status", {}).get("disruptionsAllowed", 0):
                refused_uids.add(victim.pod.uid)
    return refused_uids


def _covers(budget: Json, victim: Victim) -> bool:
    if budget["metadata"]["namespace"] != victim.pod.namespace:
        return False
    return neighbours.matches_selector(budget["spec"].get("selector"), victim.manifest)


def _counts_against(budget: Json, pod: Pod) -> bool:
    """A pod that is not Ready may be evicted for free, if the budget says so or its workload is healthy."""
    if any(condition.type == "Ready" and condition.status == "True" for condition in pod.conditions):
        return True
    if budget["spec"].get("unhealthyPodEvictionPolicy") == "AlwaysAllow":
        return False
    status = budget.get("status", {})
    return not 0 < status.get("desiredHealthy", 0) <= status.get("currentHealthy", 0)


def _find_other_obstacle(
    preemptor: Preemptor, scene: NodeScene, victims: Sequence[Victim], nodes: Mapping[str, Node]
) -> str | None:
    """Returns what would keep the pod off the node although it had its devices, in words that follow its name."""
    pod = preemptor.pod_to_place.pod
    node = Node.model_validate(scene.manifest)
    if obstacle := find_obstacle(pod, scene.name, node):
        return obstacle
    for terms in preemptor.volume_terms:
        if find_obstacle(pod.replace(node_terms=terms), scene.name, node):
            return "cannot reach one of the pod's volumes"

    victim_uids = _collect_uids(victims)
    staying = neighbours.list_staying([*preemptor.peers, *scene.pods])
    remaining = [other for other in staying if other["metadata"]["uid"] not in victim_uids]
    on_node = [other for other in remaining if other["spec"]["nodeName"] == scene.name]

    # If pods of a lower priority have the CPU or memory, the scheduler preempts them once the devices are free.
    capacity = measure_node_capacity(scene.manifest, on_node)
    if shortages := capacity.find_shortages(compute_pod_requests(preemptor.manifest), preempting_below=pod.priority):
        return f"has too little {' and '.join(shortages)} left"
    return neighbours.find_conflict(preemptor.manifest, node, remaining, nodes, preemptor.suitable_nodes)
