"""Decides where each waiting pod goes, or why it waits.

The pods are taken one after another. Each is tried against the nodes that it may go to, the fullest first, and is sent
to the first on which it fits. What it takes is recorded in the `Fleet`, so that later pods do not get it too. If it
fits nowhere, `waiting` works out why.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.reasons import Waiting
from devledger.api.status import Reservation
from devledger.api.wording import format_short_list
from devledger.placement.admission import describe_conflict_with_own_claims
from devledger.placement.decision import Decision, Release, Send, Wait
from devledger.placement.demand import PlannedAllocation
from devledger.placement.fleet import Cohort, Fleet, Vacancy
from devledger.placement.node_fit import NodeFit, PodToPlace
from devledger.placement.nodes import NO_RESOURCE, NodeView, Pool
from devledger.placement.other_gates import list_gates_ahead
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.resource_fit import ResourceFit
from devledger.placement.waiting import decide_wait


def decide_placements(
    pods: Sequence[Pod], nodes: Sequence[NodeView], excluded_nodes: Mapping[str, Mapping[str, str]] | None = None
) -> dict[str, Decision]:
    """Returns a decision for each pod, by UID. Each pod sees what the pods before it take or wait for.

    `excluded_nodes` has, by pod UID and node, what else keeps a pod off a node, in words that follow the node's name.
    A pod whose reservations are still valid is sent to them again, so a plan that was interrupted can be repeated.
    """
    excluded_nodes = excluded_nodes or {}
    earlier_sends = {}
    for uid, send in _recover_earlier_sends(pods, nodes).items():
        if send.node not in excluded_nodes.get(uid, ()):
            earlier_sends[uid] = send

    replanned_uids = {pod.uid for pod in pods} - earlier_sends.keys()
    fleet = _build_fleet(pods, nodes, replanned_uids)
    decisions: dict[str, Decision] = {}
    for pod in pods:
        decisions[pod.uid] = earlier_sends.get(pod.uid) or _decide(pod, fleet, excluded_nodes.get(pod.uid, {}))
    return decisions


def predict_placement(pod: Pod, nodes: Sequence[NodeView]) -> Send | Wait:
    """Predicts where the pod could run, even if `decide_placements` would leave that choice to a scheduler."""
    pin = read_pod_pin(pod) or Pin()
    fleet = _build_fleet([pod], nodes, replanned_uids=set())
    return _search(PodToPlace(pod, pin, fleet, excluded_nodes={}))


def is_scheduled_by_hami(pod: Pod) -> bool:
    """Whether the pod names HAMi's scheduler, which reads the pin and picks the devices itself."""
    return "hami" in re.split(r"[-.]", pod.scheduler_name)


def _recover_earlier_sends(pods: Sequence[Pod], nodes: Sequence[NodeView]) -> dict[str, Send]:
    """Rebuilds, by UID, the decisions for the pods whose reservations are still valid."""
    pods_by_uid = {pod.uid: pod for pod in pods}
    sends = {}
    for view in nodes:
        if view.not_ready_reason or not view.reservations:
            continue
        uids_with_reservations = {reservation.pod_uid for reservation in view.reservations} & pods_by_uid.keys()
        for uid in uids_with_reservations - view.pods_with_broken_reservations:
            reservations = [reservation for reservation in view.reservations if reservation.pod_uid == uid]
            if not _reservations_match_pod(reservations, pods_by_uid[uid]):
                continue
            ids = []
            for reservation in reservations:
                ids += reservation.ids
            distinct_ids = list(dict.fromkeys(ids))
            sends[uid] = Send(view.name, reservations, distinct_ids)
    return sends


def _reservations_match_pod(reservations: Sequence[Reservation], pod: Pod) -> bool:
    """Whether each reservation is for a container of the pod, and has as many devices as that container requests.

    Reservations are read from an inventory, which may have been edited, so they need not be what a plan once wrote.
    """
    unreserved = {(container, resource): count for container, resource, count in pod.requests()}
    for reservation in reservations:
        requested_count = unreserved.pop((reservation.container, reservation.resource), None)
        if requested_count != len(reservation.ids):
            return False
    # A claim needs the devices of all containers at once. With a device plugin, a container that lacks a reservation
    # may just have got its devices, and the reservations of the later containers must then stay as they are.
    return all(resource not in pod.claimed for _, resource in unreserved)


def _build_fleet(pods: Sequence[Pod], nodes: Sequence[NodeView], replanned_uids: set[str]) -> Fleet:
    pins: set[Pin] = set()
    resources: set[str] = set()
    for pod in pods:
        resources.update(pod.resources)
        with suppress(InputError):  # `_decide` reports an invalid pin.
            pins.add(read_pod_pin(pod) or Pin())
    return Fleet(nodes, pins, resources, replanned_uids)


def _decide(pod: Pod, fleet: Fleet, excluded_nodes: Mapping[str, str]) -> Decision:
    try:
        pin = read_pod_pin(pod)
    except InputError as error:
        return Wait(Waiting.INVALID_PIN, str(error))
    other_gates = list_gates_ahead(pod)
    if other_gates:
        message = f"devices are picked once the pod's other gates are gone: {format_short_list(other_gates)}"
        return Wait(Waiting.OTHER_GATES, message)
    if pin and pod.written_claims:
        return Wait(Waiting.NOT_STEERABLE, describe_conflict_with_own_claims(pin))
    if is_scheduled_by_hami(pod):
        return Release([])
    pod_to_place = PodToPlace(pod, pin or Pin(), fleet, excluded_nodes)
    return _try_release(pod_to_place) or _search(pod_to_place)


def _try_release(pod_to_place: PodToPlace) -> Release | None:
    """Releases a pod that needs no node picked: it requests no device, or only avoids devices of other plugins.

    Releasing is better than picking where it is possible, because an autoscaler does not see a gated pod.
    """
    pin = pod_to_place.pin
    if pin.uses:
        return None
    if not pod_to_place.demands:
        return Release([])
    only_avoids = bool(pin.avoid) and pin == Pin(avoid=pin.avoid)
    if not only_avoids:
        return None

    for cohort in pod_to_place.fleet.list_cohorts():
        if _serves_any(cohort.pools, pod_to_place.resources) and pod_to_place.find_eligible_node(cohort):
            return None  # The pod can be steered on this node, so its devices are picked.
    nodes_to_avoid = [view for view in pod_to_place.fleet.nodes if _has_avoided_device(pod_to_place, view)]
    # Releasing bars the pod from these nodes for good, because its affinity cannot be widened again. If devledger
    # serves the resource on one of them, the pod could use that node's other devices once it is eligible.
    if any(_serves_any(view.pools, pod_to_place.resources) for view in nodes_to_avoid):
        return None
    return Release([view.name for view in nodes_to_avoid])


def _serves_any(pools: Mapping[str, Pool], resources: Sequence[str]) -> bool:
    return any(resource in pools and pools[resource].served for resource in resources)


def _has_avoided_device(pod_to_place: PodToPlace, view: NodeView) -> bool:
    for resource in (*pod_to_place.resources, NO_RESOURCE):
        if resource not in view.ids:
            continue
        for device_entries in pod_to_place.fleet.directory.get_device_entries(view, resource):
            if device_entries and not pod_to_place.pin.avoid.isdisjoint(device_entries):
                return True
    return False


def _search(pod_to_place: PodToPlace) -> Send | Wait:
    """Sends the pod to the fullest node on which it fits, which keeps emptier nodes free for larger pods."""
    eligible = []
    ineligible = []
    for cohort in pod_to_place.fleet.list_cohorts():
        view = pod_to_place.find_eligible_node(cohort)
        if view:
            eligible.append((cohort, view))
        else:
            ineligible.append(cohort)

    def fullest_first(candidate: tuple[Cohort, NodeView]) -> tuple[Vacancy, str]:
        cohort, view = candidate
        return cohort.measure_vacancy(pod_to_place.resources), view.name

    node_fits = []
    for cohort, view in sorted(eligible, key=fullest_first):
        node_fit = pod_to_place.try_cohort(cohort, view)
        if not node_fit.reason and not pod_to_place.rule.mistake:
            return _send(pod_to_place, node_fit)
        node_fits.append(node_fit)
    return decide_wait(pod_to_place, node_fits, ineligible)


def _send(pod_to_place: PodToPlace, node_fit: NodeFit) -> Send:
    """Takes the pod's devices on a node where it fits, so that later pods of the plan cannot get them."""
    changed_pools = {}
    reservations = []
    device_ids: list[str] = []
    for fit in node_fit.resource_fits:
        allocation = fit.allocate()
        if allocation is None:
            raise ValueError(f"the pod fits {fit.resource} on {node_fit.view.name}, but no devices were found for it")
        changed_pools[fit.resource] = _take_from_pool(fit, allocation)
        device_ids += allocation.replicas.keys()
        if not fit.pool.served:
            continue
        for container, ids in allocation.ids_by_container.items():
            reservation = Reservation(
                pod_uid=pod_to_place.pod.uid,
                container=container,
                resource=fit.resource,
                ids=ids,
                exclusive=pod_to_place.pin.exclusive,
            )
            reservations.append(reservation)

    chosen_view = node_fit.view
    pod_to_place.fleet.split_cohort(node_fit.cohort, lambda view: view is chosen_view, changed_pools)
    return Send(chosen_view.name, reservations, device_ids)


def _take_from_pool(fit: ResourceFit, allocation: PlannedAllocation) -> Pool:
    """Returns the pool as it is once the pod holds the allocation."""
    replicas_by_position = {fit.ids.index(device_id): count for device_id, count in allocation.replicas.items()}
    pool = fit.pool.with_holders(replicas_by_position, exclusive=fit.rule.pin.exclusive, share_mib=fit.share_mib)
    replicas_of_no_listed_device = fit.demand.total - allocation.replicas.total()
    return pool._replace(held_unattributed=pool.held_unattributed + replicas_of_no_listed_device)
