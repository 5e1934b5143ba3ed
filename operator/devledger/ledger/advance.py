"""`advance`, the step from one snapshot of a node to the next. The package's docstring walks through it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from devledger.api.core import Pod
from devledger.ledger import admin_access, arrivals, crowding, findings, offers, pool, retests, slice_names
from devledger.ledger.activity import accounts
from devledger.ledger.conflicts import Conflicts
from devledger.ledger.device_errors import health, journal
from devledger.ledger.device_index import index_devices
from devledger.ledger.holds import Hold
from devledger.ledger.inquiry import Inquiry
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import (
    Adopted,
    ClockStepped,
    Moment,
    Observations,
    PodDeleted,
    Published,
    Recorded,
    Restarted,
    TimesInDoubt,
)
from devledger.ledger.observed_drivers import follow_restarts
from devledger.ledger.offers import DeviceKey
from devledger.ledger.plugin_ids.resolve import Resolver
from devledger.ledger.snapshot import NodeSnapshot
from devledger.ledger.strangers.step import track_strangers
from devledger.ledger.twins import Twins
from devledger.ledger.verification import verdicts


class HoldEvent(NamedTuple):
    """A hold has begun ("bind") or ended ("release") in this step."""

    what: Literal["bind", "release"]
    hold: Hold


class _Step(NamedTuple):
    """The inputs that stay the same throughout one step."""

    seen: Observations
    pods: Mapping[str, Pod]
    """The node's pods by UID, including the last state of those that were deleted since the previous step."""
    resolver: Resolver
    now: Moment
    last_order_before: int
    """A hold with a higher `order` has begun in this step."""


def advance(before: NodeSnapshot, seen: Observations, now: Moment) -> tuple[NodeSnapshot, list[HoldEvent]]:
    """Returns the next snapshot, and the holds that have begun or ended on the way.

    The result is valid only if `seen.answers` covers its `questions`. See inquiry.py.
    """
    if before.is_due_only_for_reading(seen):  # On an idle node most steps are of this kind.
        return _apply_reading(replace(before, seen=seen), before.activity, now), []

    pods = _collect_present_and_deleted_pods(seen)
    inquiry = Inquiry(seen.answers)
    resolver = Resolver(seen.survey.devices, inquiry, seen.survey.detected)

    initial_ledger = _reset_files_of_restarted_containers(before.ledger, before.seen.pods.by_uid, pods)
    initial_ledger = _apply_events(initial_ledger, seen, now)
    if seen.kernel_log is not before.seen.kernel_log:
        covered = [health.with_log_coverage(hold, seen.kernel_log) for hold in initial_ledger.live.values()]
        initial_ledger = initial_ledger.update(covered)
    activity = accounts.apply_events(before.activity, initial_ledger, seen, now.time)
    step = _Step(seen, pods, resolver, now, initial_ledger.last_order)

    new_arrivals, ledger = arrivals.admit(
        before.arrivals, initial_ledger, before.index.offers, seen, pods, before.seen.pods.by_uid, now
    )
    names = before.slice_names
    if seen.slices is not before.seen.slices:
        names = slice_names.update_names(names, seen.slices)
    ledger = slice_names.mark_ambiguous_devices(ledger, names)
    node = replace(before, ledger=ledger, arrivals=new_arrivals, slice_names=names)

    # Only live holds are evaluated. One that begins and ends in this same step must learn its devices before it ends.
    if any(hold.order > step.last_order_before for hold in ledger.list_holds_to_end(seen.pods)):
        node = _evaluate_holds(node, step)

    ledger = node.ledger.end_finished_holds(seen.pods, pods, now.time)
    ledger = ledger.end_early(admin_access.list_holds_with_only_admin_access(ledger, seen), now.time)
    ledger = ledger.with_job_failures(seen.job_failures)
    node = _evaluate_holds(replace(node, ledger=ledger), step)
    if node.index.drivers:
        node = _follow_restarts_under_other_drivers(node, step)
    node = _record_errors(node, before.ledger, step)
    node = _note_health_changes(node, before.ledger, now)
    node = _apply_reading(node, activity, now)

    events = _list_hold_events(initial_ledger, node.ledger)
    ledger = node.ledger
    if seen.pods.listed:
        ledger = ledger.prune(seen.pods.by_uid)
    node = _compute_offers(node)
    return replace(node, ledger=ledger, questions=inquiry.questions()), events


def _apply_reading(node: NodeSnapshot, activity: accounts.Accounts, now: Moment) -> NodeSnapshot:
    """Adds up what the holders have done with their devices, and looks for strangers."""
    activity, ledger = accounts.settle(activity, node.ledger, node.seen, now)
    return track_strangers(replace(node, activity=activity, ledger=ledger), now)


def _collect_present_and_deleted_pods(seen: Observations) -> dict[str, Pod]:
    pods = {event.last.uid: event.last for event in seen.news if isinstance(event, PodDeleted)}
    pods.update(seen.pods.by_uid)
    return pods


def _reset_files_of_restarted_containers(
    ledger: Ledger, previous_pods: Mapping[str, Pod], current_pods: Mapping[str, Pod]
) -> Ledger:
    """Notices that a DRA container has restarted, which gives it the present files of a device that has moved.

    The kubelet tells a device plugin of each start, which makes a `Restarted` event. It does not tell a DRA driver.
    """
    restarted = []
    for hold in ledger.live.values():
        if hold.via_dra and hold.device_moved and _has_container_restarted(hold, previous_pods, current_pods):
            restarted.append(hold.without_files())
    return ledger.update(restarted)


def _has_container_restarted(hold: Hold, previous_pods: Mapping[str, Pod], current_pods: Mapping[str, Pod]) -> bool:
    previous_ids = _list_container_ids(hold, previous_pods)
    return bool(previous_ids) and _list_container_ids(hold, current_pods) != previous_ids


def _list_container_ids(hold: Hold, pods: Mapping[str, Pod]) -> list[str | None]:
    pod = pods.get(hold.assignment.pod_uid)
    if pod is None:
        return []
    return [status.container_id for status in pod.all_statuses if status.name == hold.assignment.container]


def _apply_events(ledger: Ledger, seen: Observations, now: Moment) -> Ledger:
    """Applies the events that concern existing holds. `arrivals.admit` handles those about new allocations."""
    if ledger.complete_since is None:
        ledger = replace(ledger, complete_since=now.time)
    for event in seen.news:
        match event:
            case Adopted(assignments):
                ledger = ledger.adopt(assignments)
            case Recorded(written):
                ledger = ledger.mark_recorded(written)
            case ClockStepped(seconds):
                ledger = ledger.with_clock_step(seconds)
            case TimesInDoubt(after_order):
                ledger = ledger.with_estimated_starts(after_order)
            case Published():
                ledger = ledger.forget_deleted()
            case Restarted(order):
                restarted = [hold.without_files() for hold in ledger.live.values() if hold.order == order]
                ledger = ledger.update(restarted)
    return ledger


def _evaluate_holds(node: NodeSnapshot, step: _Step) -> NodeSnapshot:
    """Indexes the devices as they are now, and gives each live hold its devices and its findings."""
    seen = step.seen
    index = index_devices(
        node.index, node.seen, seen, node.ledger, node.arrivals, step.resolver, node.errors.marks, step.now
    )

    described = []
    for key, hold in node.ledger.live.items():
        current = findings.describe_hold(hold, step.pods.get(key.pod_uid), index, seen, step.resolver)
        if current is not hold:
            current = health.with_log_coverage(current, seen.kernel_log)
        described.append(verdicts.with_verdict(current, step.pods.get(key.pod_uid), seen))

    conflicts = _find_conflicts(described, seen, step.now)
    full_device_findings = crowding.find_claims_without_room(seen, index.offers)
    twins = Twins(index.offers, described, seen)
    evaluated = []
    for hold in described:
        pod_uid, claim = hold.assignment.pod_uid, hold.assignment.claim
        is_new = hold.order > step.last_order_before
        further_findings = list(findings.list_cordon_findings(hold, step.pods.get(pod_uid), index, new=is_new))
        is_served = hold.assignment.resource in index.offers.resources
        further_findings += verdicts.list_findings(hold, step.pods.get(pod_uid), seen, served=is_served)
        if claim and (pod_uid, claim) in full_device_findings:
            further_findings.append(full_device_findings[pod_uid, claim])
        for obstacle in twins.list_obstacles(hold):
            if conflicts.are_concurrent(hold, obstacle.rival):
                further_findings.append(obstacle.finding)
        evaluated.append(conflicts.apply_findings(hold, index.offers.resources, further_findings))

    return replace(node, seen=seen, ledger=node.ledger.update(evaluated), index=index, conflicts=conflicts)


def _follow_restarts_under_other_drivers(node: NodeSnapshot, step: _Step) -> NodeSnapshot:
    ledger = follow_restarts(node.ledger, node.index.drivers, step.seen, step.now.time)
    if ledger.last_order == node.ledger.last_order:
        return replace(node, ledger=ledger)
    # The new holds learn their devices, and then note at which restart they did.
    node = _evaluate_holds(replace(node, ledger=ledger), step)
    return replace(node, ledger=follow_restarts(node.ledger, node.index.drivers, step.seen, step.now.time))


def _record_errors(node: NodeSnapshot, previous_ledger: Ledger, step: _Step) -> NodeSnapshot:
    """Applies the kernel log's errors. That needs the holds' devices, and may in turn change their health."""
    errors, ledger = journal.record_errors(
        node.errors, previous_ledger, node.ledger, node.index.rows, step.seen, step.pods, step.now.time
    )
    updated = replace(node, errors=errors, ledger=ledger)
    return updated if errors.marks == node.errors.marks else _evaluate_holds(updated, step)


def _note_health_changes(node: NodeSnapshot, previous_ledger: Ledger, now: Moment) -> NodeSnapshot:
    """This comes after the errors, since a device may look healthy until they are applied."""
    noted = []
    for key, hold in node.ledger.live.items():
        if hold is not previous_ledger.live.get(key):
            noted.append(health.with_health_changes(hold, now.time))
    return replace(node, ledger=node.ledger.update(noted))


def _find_conflicts(live_holds: list[Hold], seen: Observations, now: Moment) -> Conflicts:
    still_allocated = {arrivals.with_api_pod_uid(allocation, seen.pods).key for allocation in seen.kubelet.current}
    # Claims are not in the checkpoint, but a claim is freed only after its pods have ended.
    still_allocated.update(hold.key for hold in live_holds if hold.assignment.claim)
    return Conflicts(live_holds, still_allocated, seen.pods.by_uid, now.time if seen.pods.current else None)


def _compute_offers(node: NodeSnapshot) -> NodeSnapshot:
    """Returns the snapshot with the devices that the kubelet and the scheduler are to see."""
    served = node.index.offers
    closed = node.index.rows.closed
    marked = node.index.rows.marked
    reservations = node.list_due_reservations()

    exclusive: set[DeviceKey] = set()
    for hold in node.ledger.live.values():
        if hold.assignment.exclusive and not hold.breach:
            exclusive.update((hold.assignment.resource, device_id) for device_id in hold.assignment.replicas)
    pool_entries: Sequence[pool.PoolEntry] = ()
    if served.via_dra:
        kept = node.list_kept_devices()
        pool_entries = pool.list_entries(served, reservations, kept, closed=closed | marked, exclusive=exclusive)
        pool_entries = [*pool_entries, *retests.list_pool_entries(node.index, node.seen.under_test)]

    # The pool marks a reserved device with its pod. A device plugin cannot, so it lists one replica of the device.
    for reservation in reservations:
        if reservation.exclusive and reservation.container:
            exclusive.update((reservation.resource, device_id) for device_id in reservation.ids)
    listings = offers.build_listings(served, closed=closed, exclusive=exclusive, marked=marked)
    alias_listings = retests.build_alias_listings(node.index, node.seen.under_test)
    return replace(node, listings=listings, alias_listings=alias_listings, pool=pool_entries)


def _list_hold_events(before: Ledger, after: Ledger) -> list[HoldEvent]:
    """Returns the events in the order of their holds. A hold that both began and ended has "bind" first."""
    newly_ended = []
    if after.ended is not before.ended:
        already_ended = {hold.order for hold in before.ended}
        newly_ended = [hold for hold in after.ended if hold.order not in already_ended]
    events = []
    for hold in (*newly_ended, *after.in_use):
        if hold.order > before.last_order and hold.has_devices:
            events.append(HoldEvent("bind", hold))
    for hold in newly_ended:
        if hold.has_devices:
            events.append(HoldEvent("release", hold))
    return sorted(events, key=lambda event: event.hold.order)
