"""Works out why a pod that fits on no node waits, and keeps its place in the queue.

The reason is that of the node on which the pod comes closest to fitting. But the pin is blamed only if it is at fault:
if the devices are on a node that the pod may not go to, or no node has a healthy one, the reason says that instead.
"""

from collections.abc import Container, Sequence
from functools import partial
from itertools import islice
from operator import is_
from typing import NamedTuple

from devledger.api.reasons import Waiting
from devledger.placement import wait_messages
from devledger.placement.decision import AwaitedDevices, Wait
from devledger.placement.fleet import Cohort, Fleet
from devledger.placement.node_fit import NodeFit, PodToPlace, pick_most_promising
from devledger.placement.nodes import NodeView, Pool
from devledger.placement.resource_fit import MISMATCH_REASONS, RANKED_REASONS
from devledger.placement.rollouts import describe_deadlock

_MAX_AWAITED_NODES = 4
"""On how many nodes DRA devices are kept for one waiting pod. A device plugin's are kept on one node only, because the
pod has to be nominated to it."""

TEMPORARY_REASONS = (
    Waiting.EXCLUSIVE_CONFLICT,
    Waiting.DEVICE_BUSY,
    Waiting.INSUFFICIENT_MEMORY,
    Waiting.NUMA_NOT_FIT,
)
"""These may go away when a holder ends."""


def decide_wait(
    pod_to_place: PodToPlace,
    node_fits: Sequence[NodeFit],
    ineligible: Sequence[Cohort],
    steerable_nodes: Container[str] | None = None,
) -> Wait:
    """Explains why the pod waits, and marks the devices that it waits for in the fleet.

    `node_fits` has the failed attempt for each cohort that the pod may go to, and `ineligible` has the other cohorts.
    If `steerable_nodes` is given, devices are kept for the pod only there. Its scheduler decides about the others.
    """
    fits_with_resources = [
        node_fit for node_fit in node_fits if _has_all_resources(node_fit.cohort, pod_to_place.resources)
    ]
    if not pod_to_place.demands or not fits_with_resources:
        return _blame_ineligible_node(pod_to_place, ineligible) or _blame_missing_resources(
            pod_to_place, bool(node_fits)
        )
    if all(_has_impossible_size(node_fit) for node_fit in fits_with_resources):
        message = wait_messages.describe_misfit(
            pod_to_place, pick_most_promising(fits_with_resources), Waiting.NUMA_NOT_FIT
        )
        return Wait(Waiting.NUMA_NOT_FIT, message)

    reason = max((node_fit.reason for node_fit in fits_with_resources if node_fit.reason), key=RANKED_REASONS.index)
    wait = None
    if reason in MISMATCH_REASONS:
        wait = _blame_ineligible_node(pod_to_place, ineligible)
    if wait is None and reason not in TEMPORARY_REASONS and not pod_to_place.pin.uses:
        wait = _blame_lack_of_devices(pod_to_place, fits_with_resources, reason)
    if wait:
        return wait

    closest = pick_most_promising(node_fit for node_fit in fits_with_resources if node_fit.reason is reason)
    message = wait_messages.describe_misfit(pod_to_place, closest, reason)
    blocked_by_holders = [node_fit for node_fit in fits_with_resources if node_fit.reason in TEMPORARY_REASONS]
    if not blocked_by_holders:
        return Wait(reason, message)

    if steerable_nodes is not None:
        blocked_by_holders = [node_fit for node_fit in blocked_by_holders if node_fit.view.name in steerable_nodes]
    awaited = _choose_awaited_devices(pod_to_place, blocked_by_holders)
    for node_fit in blocked_by_holders:
        _keep_later_pods_off(pod_to_place, node_fit)
    if stuck_rollout := _describe_stuck_rollout(pod_to_place):
        message += f"; {stuck_rollout}"
    return Wait(reason, message, awaited, _list_busy_devices(closest))


def _list_busy_devices(node_fit: NodeFit) -> list[AwaitedDevices]:
    busy = []
    for fit in node_fit.resource_fits:
        ids = [fit.ids[position] for position in fit.allowed if fit.pool.device_states[position].holders]
        if ids and fit.find_reason() in TEMPORARY_REASONS:
            busy.append(AwaitedDevices(node_fit.view.name, fit.resource, ids))
    return busy


def _has_all_resources(cohort: Cohort, resources: Sequence[str]) -> bool:
    return all(resource in cohort.pools for resource in resources)


def _has_impossible_size(node_fit: NodeFit) -> bool:
    return any(fit.find_impossible_size() for fit in node_fit.resource_fits)


def _blame_ineligible_node(pod_to_place: PodToPlace, ineligible: Sequence[Cohort]) -> Wait | None:
    """Names a node that has the devices which the pin asks for, but that the pod may not go to, if there is one."""
    if pod_to_place.rule.mistake:
        return None
    for cohort in sorted(ineligible, key=lambda cohort: cohort.nodes[0].name):
        view = cohort.nodes[0]
        if pod_to_place.try_cohort(cohort, view).reason not in MISMATCH_REASONS:
            return Wait(
                Waiting.NO_ELIGIBLE_NODE, f"{view.name} has the devices, but {pod_to_place.find_obstacle(view)}"
            )
    return None


def _blame_missing_resources(pod_to_place: PodToPlace, has_eligible_node: bool) -> Wait:
    """Explains the wait of a pod for which no eligible node has all the requested resources."""
    if pod_to_place.rule.mistake:
        return Wait(Waiting.CARD_UUID_MISMATCH, pod_to_place.rule.mistake)
    if has_eligible_node or not pod_to_place.fleet.nodes:
        return Wait(
            Waiting.NO_ELIGIBLE_NODE, f"no node that the pod may go to has {' and '.join(pod_to_place.resources)}"
        )
    example = pod_to_place.fleet.nodes[0]
    return Wait(
        Waiting.NO_ELIGIBLE_NODE, f"the pod may go to no node; {example.name} {pod_to_place.find_obstacle(example)}"
    )


def _blame_lack_of_devices(
    pod_to_place: PodToPlace, fits_with_resources: Sequence[NodeFit], reason: Waiting
) -> Wait | None:
    """Explains the wait if the nodes have no healthy device, or too few devices, whatever the pin says."""
    for resource in pod_to_place.resources:
        pools = [node_fit.cohort.get_pool(resource) for node_fit in fits_with_resources]
        if any(_may_have_working_device(pool) for pool in pools):
            continue
        may_go_anywhere = all(pod_to_place.is_eligible(view) for view in pod_to_place.fleet.nodes)
        subject = "no node" if may_go_anywhere else "no node that the pod may go to"
        message = f"{subject} has a healthy device of {resource}"
        if any(_has_device_not_ignored(pool) for pool in pools):
            return Wait(Waiting.DEVICE_UNHEALTHY, message)
        return Wait(Waiting.NO_ELIGIBLE_NODE, message)

    # With neither `use` nor `avoid`, too few allowed devices means too few devices.
    if reason is Waiting.CARD_UUID_MISMATCH and not pod_to_place.pin.avoid:
        request = wait_messages.describe_request(pod_to_place.demands)
        return Wait(Waiting.NO_ELIGIBLE_NODE, f"no node that the pod may go to has {request}")
    return None


def _may_have_working_device(pool: Pool) -> bool:
    if pool.unlisted:
        return True
    return any((state.healthy or state.cordoned) and not state.ignored for state in pool.device_states)


def _has_device_not_ignored(pool: Pool) -> bool:
    return any(not state.ignored for state in pool.device_states)


class _AwaitableNode(NamedTuple):
    rank: tuple[int, int]
    view: NodeView
    node_fit: NodeFit


def _choose_awaited_devices(pod_to_place: PodToPlace, node_fits: Sequence[NodeFit]) -> list[AwaitedDevices]:
    """Chooses the devices to keep for the pod, on the few most promising nodes where it will fit in time."""
    candidates = []
    for node_fit in node_fits:
        if not any(fit.pool.served for fit in node_fit.resource_fits) or not node_fit.fits_once_holders_end():
            continue
        rank = node_fit.rank()
        eligible_nodes = filter(pod_to_place.is_eligible, node_fit.cohort.nodes)
        for view in islice(eligible_nodes, _MAX_AWAITED_NODES):
            candidates.append(_AwaitableNode(rank, view, node_fit))
    candidates.sort(key=lambda candidate: (candidate.rank, candidate.view.name))

    awaited = []
    for _, view, node_fit in candidates[:_MAX_AWAITED_NODES]:
        for fit in node_fit.resource_fits:
            if fit.pool.served:
                ids = [view.ids[fit.resource][position] for position in fit.find_positions_worth_waiting_for()]
                awaited.append(AwaitedDevices(view.name, fit.resource, ids))
        if any(fit.pool.served and not fit.pool.via_dra for fit in node_fit.resource_fits):
            break
    return awaited


def _keep_later_pods_off(pod_to_place: PodToPlace, node_fit: NodeFit) -> None:
    """Counts the pod as a holder of the free devices on its `use` lists, for the rest of the plan.

    Otherwise a stream of small pods could take each device as it becomes free, and starve a pod that needs several.
    """
    changed_pools = {}
    for fit in node_fit.resource_fits:
        if not fit.has_use_list:
            continue
        replicas_by_position = {}
        for position in fit.allowed:
            state = fit.pool.device_states[position]
            if state.free or state.memory_left:
                replicas_by_position[position] = 1
        if replicas_by_position:
            pool = fit.pool.with_holders(replicas_by_position, exclusive=pod_to_place.pin.exclusive, waiting=True)
            changed_pools[fit.resource] = pool
    if changed_pools and node_fit.fits_once_holders_end():
        pod_to_place.fleet.split_cohort(node_fit.cohort, pod_to_place.is_eligible, changed_pools)


def keep_promised_devices(fleet: Fleet, promised: Sequence[AwaitedDevices]) -> None:
    """Counts a preemptor as a holder of the devices that its victims have left already, for the rest of the plan."""
    for node, resource, ids in promised:
        for cohort in fleet.list_cohorts():
            view = next((view for view in cohort.nodes if view.name == node), None)
            if view is None or resource not in cohort.pools:
                continue
            pool = cohort.pools[resource]
            replicas_by_position = {}
            for position, state in enumerate(pool.device_states):
                if view.ids[resource][position] in ids and not state.waiters and (state.free or state.memory_left):
                    replicas_by_position[position] = 1
            changed_pool = pool.with_holders(replicas_by_position, exclusive=False, waiting=True)
            fleet.split_cohort(cohort, partial(is_, view), {resource: changed_pool})


def _describe_stuck_rollout(pod_to_place: PodToPlace) -> str | None:
    """Returns a warning if the pod could use a device that an earlier pod of its own workload holds."""
    for view, hold in pod_to_place.fleet.rollouts.find_predecessors(pod_to_place.pod):
        resource = hold.resource
        ids = view.ids.get(resource, ())
        if resource not in pod_to_place.resources or hold.device not in ids or not pod_to_place.is_eligible(view):
            continue
        position = ids.index(hold.device)
        device_entries = pod_to_place.fleet.directory.get_device_entries(view, resource)
        if not pod_to_place.rule.allows(resource, device_entries[position]):
            continue
        matches_selector = view.match_devices(resource, pod_to_place.rule.get_selector(resource))
        if matches_selector[position]:
            return describe_deadlock(hold, view.name)
    return None
