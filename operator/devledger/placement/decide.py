"""Decides where each waiting pod goes, or why it waits.

The pods are taken one after another. Each is tried against the nodes that it may go to, the best first, and is sent to
the first on which it fits. What it takes is recorded in the `Fleet`, so that later pods do not get it too. If it fits
nowhere, `waiting` works out why.

A gated pod is handed off to its scheduler instead wherever it can do without steering, because the scheduler knows
far more than devices, and because an autoscaler does not see a gated pod.
"""

import re
from collections.abc import Collection, Container, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.reasons import Waiting
from devledger.api.status import Reservation
from devledger.api.wording import format_short_list
from devledger.placement import hand_off
from devledger.placement.admission import describe_conflict_with_own_claims
from devledger.placement.decision import AwaitedDevices, Decision, Release, Send, Wait
from devledger.placement.demand import PlannedAllocation
from devledger.placement.fleet import Cohort, Fleet, Vacancy
from devledger.placement.kept_devices import is_successor
from devledger.placement.node_constraints import HOSTNAME_LABEL, weigh_preferences
from devledger.placement.node_fit import NodeFit, PodToPlace
from devledger.placement.nodes import NodeView, Pool
from devledger.placement.other_gates import list_gates_ahead
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.resource_fit import ResourceFit
from devledger.placement.survey import NodeSurvey
from devledger.placement.waiting import decide_wait, keep_promised_devices


def decide_placements(
    pods: Sequence[Pod],
    nodes: Sequence[NodeView],
    excluded_nodes: Mapping[str, Mapping[str, str]] | None = None,
    surveys: Mapping[str, NodeSurvey] | None = None,
    promised_devices: Mapping[str, Sequence[AwaitedDevices]] | None = None,
) -> dict[str, Decision]:
    """Returns a decision for each pod, by UID. Each pod sees what the pods before it take or wait for.

    `excluded_nodes` has, by pod UID and node, what else keeps a pod off a node, in words that follow the node's name.
    Only a pod that has one of the `surveys` is handed off. `promised_devices` are those that preemptions free.
    A pod whose reservations are still valid is sent to them again, so a plan that was interrupted can be repeated.
    """
    excluded_nodes = excluded_nodes or {}
    surveys = surveys or {}
    promised_devices = promised_devices or {}
    earlier_sends = {}
    for uid, send in _recover_earlier_sends(pods, nodes).items():
        if send.node not in excluded_nodes.get(uid, ()):
            earlier_sends[uid] = send

    replanned_uids = {pod.uid for pod in pods} - earlier_sends.keys()
    fleet = _build_fleet(pods, nodes, replanned_uids)
    decisions: dict[str, Decision] = {}
    for pod in pods:
        decision: Decision | None = earlier_sends.get(pod.uid)
        if decision is None:
            decision = _decide(pod, fleet, excluded_nodes.get(pod.uid, {}), surveys.get(pod.uid))
        if isinstance(decision, Wait):
            keep_promised_devices(fleet, promised_devices.get(pod.uid, ()))
        decisions[pod.uid] = decision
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


def _decide(pod: Pod, fleet: Fleet, excluded_nodes: Mapping[str, str], survey: NodeSurvey | None) -> Decision:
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
    if is_scheduled_by_hami(pod) or not (pod.resources or (pin and pin.uses)):
        return Release()
    pod_to_place = PodToPlace(hand_off.without_label_requirements(pod), pin or Pin(), fleet, excluded_nodes)
    if survey is None:
        return _search(pod_to_place)
    if hand_off.is_handed_off(pod):
        may_steer = hand_off.can_be_invited(pod) and hand_off.is_beyond_its_scheduler(pod)
        return _follow_handed_off_pod(pod_to_place, survey, survey.mixed if may_steer else ())
    if pod.claimed:
        # On a uniform node the pod queues like any other. No device is kept for it there, unless it names that device.
        return _search(pod_to_place, None if survey.names_devices else survey.mixed)
    return _try_hand_off(pod_to_place, survey) or _search(pod_to_place)


def _try_hand_off(pod_to_place: PodToPlace, survey: NodeSurvey) -> Release | None:
    """Leaves a gated pod to its scheduler, unless it is better off on a node where it needs steering."""
    pod = pod_to_place.pod
    if not pod.gates:
        return None
    if survey.names_devices:
        return _try_hand_off_to_hosts(pod_to_place, survey)
    if not hand_off.has_room_for_invitation(pod):
        return None

    release = Release(survey.exclusion_label)
    if not _is_allowed_on_any(pod_to_place, survey.mixed):
        return release
    if not _is_allowed_on_any(pod_to_place, survey.uniform):
        return None
    best_fit = _try_nodes(pod_to_place, favoured_nodes=survey.uniform).best_fit
    return None if best_fit and best_fit.view.name in survey.mixed else release


def _try_hand_off_to_hosts(pod_to_place: PodToPlace, survey: NodeSurvey) -> Release | None:
    """Hands off a pod whose `use` list names devices of another plugin. One of devledger's is reserved instead."""
    if survey.is_served or survey.mixed or not survey.uniform:
        return None
    hostnames = []
    for view in pod_to_place.fleet.nodes:
        if view.name in survey.uniform:
            hostnames.append(view.node.labels.get(HOSTNAME_LABEL, view.name) if view.node else view.name)
    return Release(survey.exclusion_label, tuple(hostnames))


def _is_allowed_on_any(pod_to_place: PodToPlace, nodes: Collection[str]) -> bool:
    """Whether the pod may go to one of the nodes, regardless of their devices and of their free CPU and memory."""
    if not nodes:
        return False
    find_obstacle = pod_to_place.fleet.make_obstacle_finder(pod_to_place.pod)
    return any(view.name in nodes and not find_obstacle(view) for view in pod_to_place.fleet.nodes)


def _follow_handed_off_pod(pod_to_place: PodToPlace, survey: NodeSurvey, steerable_nodes: Collection[str]) -> Decision:
    """Steers the pod to one of the `steerable_nodes` if it fits there, and otherwise finds out why it waits."""
    search = _try_nodes(pod_to_place, favoured_nodes=steerable_nodes, preferences_first=False)
    if search.best_fit is None:
        return decide_wait(pod_to_place, search.failed_fits, search.ineligible, steerable_nodes)
    if search.best_fit.view.name in steerable_nodes:
        return _send(pod_to_place, search.best_fit)
    return Release(survey.exclusion_label)


def _search(pod_to_place: PodToPlace, steerable_nodes: Container[str] | None = None) -> Send | Wait:
    search = _try_nodes(pod_to_place)
    if search.best_fit:
        return _send(pod_to_place, search.best_fit)
    return decide_wait(pod_to_place, search.failed_fits, search.ineligible, steerable_nodes)


class _SearchResult(NamedTuple):
    best_fit: NodeFit | None
    failed_fits: list[NodeFit]
    """If the pod fits nowhere, there is one for each cohort that it may go to."""
    ineligible: list[Cohort]


def _try_nodes(
    pod_to_place: PodToPlace, favoured_nodes: Container[str] = (), *, preferences_first: bool = True
) -> _SearchResult:
    """Finds the best node on which the pod fits.

    A node that keeps devices for the pod's workload comes first. Next, the pod's preferred affinity and
    `favoured_nodes` decide. Then the fullest node wins, which keeps emptier nodes free for larger pods.
    """
    eligible = []
    ineligible = []
    for cohort in pod_to_place.fleet.list_cohorts():
        view = _find_preferred_node(pod_to_place, cohort)
        if view:
            eligible.append((cohort, view))
        else:
            ineligible.append(cohort)

    def best_first(candidate: tuple[Cohort, NodeView]) -> tuple[bool, tuple[int, int], Vacancy, str]:
        cohort, view = candidate
        dislike = -weigh_preferences(pod_to_place.pod, view.name, view.node)
        is_other_node = view.name not in favoured_nodes
        rank = (dislike, is_other_node) if preferences_first else (is_other_node, dislike)
        keeps_nothing = not (view.kept and is_successor(pod_to_place.pod, view))
        return keeps_nothing, rank, cohort.measure_vacancy(pod_to_place.resources), view.name

    failed_fits: list[NodeFit] = []
    for cohort, view in sorted(eligible, key=best_first):
        node_fit = pod_to_place.try_cohort(cohort, view)
        if not node_fit.reason and not pod_to_place.rule.mistake:
            return _SearchResult(node_fit, failed_fits, ineligible)
        failed_fits.append(node_fit)
    return _SearchResult(None, failed_fits, ineligible)


def _find_preferred_node(pod_to_place: PodToPlace, cohort: Cohort) -> NodeView | None:
    """Returns the node of the cohort that the pod likes best, among those that it may go to."""
    pod = pod_to_place.pod
    if not pod.preferred_terms:
        return pod_to_place.find_eligible_node(cohort)
    eligible_nodes = filter(pod_to_place.is_eligible, cohort.nodes)
    return max(eligible_nodes, key=lambda view: weigh_preferences(pod, view.name, view.node), default=None)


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
