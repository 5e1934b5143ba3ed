"""Works out why a pod that fits on no node waits, and keeps its place in the queue.

The reason is that of the node on which the pod comes closest to fitting. But the pin is blamed only if it is at fault:
if the devices are on a node that the pod may not go to, or no node has a healthy one, the reason says that instead.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from devledger.api.reasons import Waiting
from devledger.placement import wait_messages
from devledger.placement.decision import AwaitedDevices, Wait
from devledger.placement.fleet import Cohort
from devledger.placement.nodes import NodeView, Pool
from devledger.placement.resource_fit import MISMATCH_REASONS, RANKED_REASONS
from devledger.placement.rollouts import describe_deadlock
from devledger.placement.trial import PodToPlace, Trial, pick_most_promising

_MAX_AWAITED_NODES = 4
"""On how many nodes DRA devices are kept for one waiting pod."""

_TEMPORARY_REASONS = (
    Waiting.EXCLUSIVE_CONFLICT,
    Waiting.DEVICE_BUSY,
    Waiting.INSUFFICIENT_MEMORY,
    Waiting.NUMA_NOT_FIT,
)
"""These may go away when a holder ends."""


def decide_wait(placing: PodToPlace, trials: Sequence[Trial], ineligible: Sequence[Cohort]) -> Wait:
    """Explains why the pod waits, and marks the devices that it waits for in the fleet.

    `trials` has a failed trial for each cohort that the pod may go to, and `ineligible` has the other cohorts.
    """
    equipped = [trial for trial in trials if _has_all_resources(trial.cohort, placing.resources)]
    if not placing.demands or not equipped:
        return _blame_ineligible_node(placing, ineligible) or _blame_missing_resources(placing, bool(trials))
    if all(_has_impossible_size(trial) for trial in equipped):
        message = wait_messages.describe_trial(placing, pick_most_promising(equipped), Waiting.NUMA_NOT_FIT)
        return Wait(Waiting.NUMA_NOT_FIT, message)

    reason = max((trial.reason for trial in equipped if trial.reason), key=RANKED_REASONS.index)
    wait = None
    if reason in MISMATCH_REASONS:
        wait = _blame_ineligible_node(placing, ineligible)
    if wait is None and reason not in _TEMPORARY_REASONS and not placing.pin.uses:
        wait = _blame_lack_of_devices(placing, equipped, reason)
    if wait:
        return wait

    closest = pick_most_promising(trial for trial in equipped if trial.reason is reason)
    message = wait_messages.describe_trial(placing, closest, reason)
    blocked_by_holders = [trial for trial in equipped if trial.reason in _TEMPORARY_REASONS]
    if not blocked_by_holders:
        return Wait(reason, message)

    awaited = _choose_awaited_devices(placing, blocked_by_holders)
    for trial in blocked_by_holders:
        _keep_later_pods_off(placing, trial)
    if stuck_rollout := _describe_stuck_rollout(placing):
        message += f"; {stuck_rollout}"
    return Wait(reason, message, awaited)


def _has_all_resources(cohort: Cohort, resources: Sequence[str]) -> bool:
    return all(resource in cohort.pools for resource in resources)


def _has_impossible_size(trial: Trial) -> bool:
    return any(fit.find_impossible_size() for fit in trial.fits)


def _blame_ineligible_node(placing: PodToPlace, ineligible: Sequence[Cohort]) -> Wait | None:
    """Names a node that has the devices which the pin asks for, but that the pod may not go to, if there is one."""
    if placing.rule.mistake:
        return None
    for cohort in sorted(ineligible, key=lambda cohort: cohort.nodes[0].name):
        view = cohort.nodes[0]
        if placing.try_cohort(cohort, view).reason not in MISMATCH_REASONS:
            return Wait(Waiting.NO_ELIGIBLE_NODE, f"{view.name} has the devices, but {placing.find_obstacle(view)}")
    return None


def _blame_missing_resources(placing: PodToPlace, has_eligible_node: bool) -> Wait:
    """Explains the wait of a pod for which no eligible node has all the requested resources."""
    if placing.rule.mistake:
        return Wait(Waiting.CARD_UUID_MISMATCH, placing.rule.mistake)
    if has_eligible_node or not placing.fleet.nodes:
        return Wait(Waiting.NO_ELIGIBLE_NODE, f"no node that the pod may go to has {' and '.join(placing.resources)}")
    example = placing.fleet.nodes[0]
    return Wait(Waiting.NO_ELIGIBLE_NODE, f"the pod may go to no node; {example.name} {placing.find_obstacle(example)}")


def _blame_lack_of_devices(placing: PodToPlace, equipped: Sequence[Trial], reason: Waiting) -> Wait | None:
    """Explains the wait if the nodes have no healthy device, or too few devices, whatever the pin says."""
    for resource in placing.resources:
        pools = [trial.cohort.get_pool(resource) for trial in equipped]
        if any(_may_have_working_device(pool) for pool in pools):
            continue
        may_go_anywhere = all(placing.is_eligible(view) for view in placing.fleet.nodes)
        subject = "no node" if may_go_anywhere else "no node that the pod may go to"
        message = f"{subject} has a healthy device of {resource}"
        if any(_has_device_not_ignored(pool) for pool in pools):
            return Wait(Waiting.DEVICE_UNHEALTHY, message)
        return Wait(Waiting.NO_ELIGIBLE_NODE, message)

    # With neither `use` nor `avoid`, too few allowed devices means too few devices.
    if reason is Waiting.CARD_UUID_MISMATCH and not placing.pin.avoid:
        request = wait_messages.describe_request(placing.demands)
        return Wait(Waiting.NO_ELIGIBLE_NODE, f"no node that the pod may go to has {request}")
    return None


def _may_have_working_device(pool: Pool) -> bool:
    if pool.unlisted:
        return True
    return any((unit.healthy or unit.cordoned) and not unit.ignored for unit in pool.units)


def _has_device_not_ignored(pool: Pool) -> bool:
    return any(not unit.ignored for unit in pool.units)


class _AwaitableNode(NamedTuple):
    rank: tuple[int, int]
    view: NodeView
    trial: Trial


def _choose_awaited_devices(placing: PodToPlace, trials: Sequence[Trial]) -> list[AwaitedDevices]:
    """Chooses the DRA devices to keep for the pod, on the few most promising nodes where it will fit in time."""
    candidates = []
    for trial in trials:
        if not any(fit.pool.via_dra for fit in trial.fits) or not trial.fits_once_holders_end():
            continue
        rank = trial.rank()
        eligible_nodes = filter(placing.is_eligible, trial.cohort.nodes)
        for view in islice(eligible_nodes, _MAX_AWAITED_NODES):
            candidates.append(_AwaitableNode(rank, view, trial))
    candidates.sort(key=lambda candidate: (candidate.rank, candidate.view.name))

    awaited = []
    for _, view, trial in candidates[:_MAX_AWAITED_NODES]:
        for fit in trial.fits:
            if fit.pool.via_dra:
                ids = [view.ids[fit.resource][position] for position in fit.find_positions_worth_waiting_for()]
                awaited.append(AwaitedDevices(view.name, fit.resource, ids))
    return awaited


def _keep_later_pods_off(placing: PodToPlace, trial: Trial) -> None:
    """Counts the pod as a holder of the free devices on its `use` lists, for the rest of the plan.

    Otherwise a stream of small pods could take each device as it becomes free, and starve a pod that needs several.
    """
    changed_pools = {}
    for fit in trial.fits:
        if not fit.has_use_list:
            continue
        replicas_by_position = {}
        for position in fit.allowed:
            unit = fit.pool.units[position]
            if unit.free or unit.memory_left:
                replicas_by_position[position] = 1
        if replicas_by_position:
            pool = fit.pool.with_holders(replicas_by_position, exclusive=placing.pin.exclusive, waiting=True)
            changed_pools[fit.resource] = pool
    if changed_pools and trial.fits_once_holders_end():
        placing.fleet.split_cohort(trial.cohort, placing.is_eligible, changed_pools)


def _describe_stuck_rollout(placing: PodToPlace) -> str | None:
    """Returns a warning if the pod could use a device that an earlier pod of its own workload holds."""
    for view, holding in placing.fleet.rollouts.find_predecessors(placing.pod):
        resource = holding.resource
        ids = view.ids.get(resource, ())
        if resource not in placing.resources or holding.device not in ids or not placing.is_eligible(view):
            continue
        position = ids.index(holding.device)
        device_entries = placing.fleet.directory.get_device_entries(view, resource)
        if not placing.rule.allows(resource, device_entries[position]):
            continue
        matches_selector = view.match_devices(resource, placing.rule.get_selector(resource))
        if matches_selector[position]:
            return describe_deadlock(holding, view.name)
    return None
