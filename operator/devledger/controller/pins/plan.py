"""Works out what the pin scheduler is to write: claims, reservations, lifted gates and the reasons why pods wait.

This module does no I/O. `now` is a monotonic time in seconds.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.reasons import Waiting
from devledger.api.status import Reservation
from devledger.api.wording import format_short_list
from devledger.controller.pins import scheduling_gate
from devledger.placement import decide, hand_off
from devledger.placement.claims import Claim, build_claim
from devledger.placement.decision import AwaitedDevices, Decision, Send, Wait
from devledger.placement.kept_devices import takes_kept_device
from devledger.placement.nodes import NodeView
from devledger.placement.other_gates import VOLCANO_GATE, waits_in_volcano_queue
from devledger.placement.survey import NodeSurvey

_MAX_UNSCHEDULABLE_SECONDS = 20
"""How long free devices are kept for a pod that the scheduler refuses.

This limit allows for the scheduler, which backs off for up to 10 s and hears of a node's new capacity only every 10 s.
"""
_MAX_UNANSWERED_SECONDS = 60
"""How long they are kept for a pod about which the scheduler says nothing."""
_USUAL_SCHEDULING_SECONDS = 5
"""After this long, a pod's binding says that the scheduler has not answered."""


class Plan(NamedTuple):
    decisions: dict[str, Decision]
    """By UID, in the order of the queue."""
    claims: dict[str, Claim | None]
    """By UID, the claims that have to be checked. None means that no claim can be built for the pod yet."""
    reserving_uids: set[str]
    """The pods for which devices are to be reserved."""

    def without_pods(self, uids: set[str]) -> "Plan":
        return Plan(
            decisions={uid: decision for uid, decision in self.decisions.items() if uid not in uids},
            claims={uid: claim for uid, claim in self.claims.items() if uid not in uids},
            reserving_uids=self.reserving_uids - uids,
        )


class Destination(NamedTuple):
    """Where a pod is sent, and since when that has been the same."""

    send: Send
    since: float


def uses_only_claim(pod: Pod) -> bool:
    """Whether all of the pod's devices come through its claim, so that it never had the gate."""
    return bool(pod.claimed) and pod.claimed == pod.resources


def is_movable(pod: Pod) -> bool:
    """Whether the pod can still be sent to another node. One that was sent as its gate was lifted cannot."""
    return _is_movable_without_gate(pod) or scheduling_gate.is_gated(pod)


def _is_movable_without_gate(pod: Pod) -> bool:
    return uses_only_claim(pod) or hand_off.can_be_invited(pod)


def make_plan(
    pods: Sequence[Pod],
    views: Sequence[NodeView],
    excluded_nodes: Mapping[str, Mapping[str, str]],
    claim_depends_on_decision: Mapping[str, bool],
    uids_with_reservations: Container[str],
    surveys: Mapping[str, NodeSurvey] | None = None,
    promised_devices: Mapping[str, Sequence[AwaitedDevices]] | None = None,
) -> Plan:
    """Decides for each pod, builds the claims that need it, and picks the pods for which devices are reserved.

    `claim_depends_on_decision` says, by UID, whether a pod's claim changes with the devices that are chosen for it. It
    lacks the pods whose claim has not been checked lately.
    """
    decisions = decide.decide_placements(pods, views, excluded_nodes, surveys, promised_devices)
    claims = {}
    reserving_uids = set()
    views_with_keeps = {view.name: view for view in views if view.kept}
    for pod in pods:
        decision = decisions[pod.uid]
        claim = None
        if _needs_claim_built(pod, decision, claim_depends_on_decision):
            claim = build_claim(pod, pod.claimed, views, decision)
            claims[pod.uid] = claim
        if pod.uid in uids_with_reservations or _needs_reservation(pod, decision, claim):
            reserving_uids.add(pod.uid)
        elif isinstance(decision, Send) and takes_kept_device(decision, views_with_keeps):
            reserving_uids.add(pod.uid)  # Only a reservation changes whose claim tolerates the device's taint.
    return Plan(decisions, claims, reserving_uids)


def _needs_claim_built(pod: Pod, decision: Decision, claim_depends_on_decision: Mapping[str, bool]) -> bool:
    """Building a claim walks the entire fleet, so it is skipped where the result would be the same as before."""
    if not pod.claimed:
        return False
    if pod.uid not in claim_depends_on_decision:
        return True
    return claim_depends_on_decision[pod.uid] and isinstance(decision, Send)


def _needs_reservation(pod: Pod, decision: Decision, claim: Claim | None) -> bool:
    """A claim that leaves the choice to the scheduler needs no device reserved, unless its pod has to wait.

    `claim` is None if none can be built, and also if building it was skipped because it cannot have changed.
    """
    if not uses_only_claim(pod) or isinstance(decision, Wait):
        return True
    return claim is not None and claim.names_devices


def find_scheduler_refusal(pod: Pod) -> str | None:
    """Returns the scheduler's message if it has found no node for the pod."""
    for condition in pod.conditions:
        if condition.type == "PodScheduled" and condition.reason == "Unschedulable":
            return condition.message or "the scheduler finds no node"
    return None


def track_ungated(previous: Mapping[str, float], pods: Iterable[Pod], now: float) -> dict[str, float]:
    """Returns, by UID, since when each pod whose gate was lifted has been a scheduler's to place."""
    ungated_since = {}
    for pod in pods:
        if not pod.gates and not uses_only_claim(pod):
            ungated_since[pod.uid] = previous.get(pod.uid, now)
    return ungated_since


def track_queued(previous: Mapping[str, float], pods: Iterable[Pod], now: float) -> dict[str, float]:
    """Returns, by UID, since when each pod whose gate was lifted has been waiting for Volcano to lift its own.

    A queue may be full for hours, so such a pod keeps its devices no longer than one that its scheduler ignores.
    """
    queued_since = {}
    for pod in pods:
        if waits_in_volcano_queue(pod) and not uses_only_claim(pod):
            queued_since[pod.uid] = previous.get(pod.uid, now)
    return queued_since


def select_pods_to_plan(
    pods: Iterable[Pod], ungated_since: Mapping[str, float], uids_with_refused_claim: Container[str], now: float
) -> list[Pod]:
    """Returns the pods that get a decision in this round, in the order in which they are served.

    A pod that its scheduler has refused or ignored for long is left out, so that it keeps no device from others. A pod
    whose claim was refused goes last, for the same reason. One that was handed off may wait for as long as it takes.
    """
    pods_to_plan = []
    for pod in pods:
        seconds_ungated = now - ungated_since.get(pod.uid, now)
        max_seconds = _MAX_UNSCHEDULABLE_SECONDS if find_scheduler_refusal(pod) else _MAX_UNANSWERED_SECONDS
        if seconds_ungated <= max_seconds or hand_off.is_handed_off(pod):
            pods_to_plan.append(pod)
    return sorted(pods_to_plan, key=lambda pod: pod.uid in uids_with_refused_claim)


def has_time_limit(pod: Pod, handed_over_since: Mapping[str, float], now: float) -> bool:
    """Whether time alone will change what is done or said about a planned pod that is its scheduler's to place."""
    if pod.uid not in handed_over_since:
        return False
    if hand_off.is_handed_off(pod):
        return now - handed_over_since[pod.uid] <= _USUAL_SCHEDULING_SECONDS
    return True


def track_destinations(
    previous: Mapping[str, Destination], pods: Iterable[Pod], decisions: Mapping[str, Decision], now: float
) -> dict[str, Destination]:
    """Returns, by UID, the destination of each movable pod that has one."""
    destinations = {}
    for pod in pods:
        decision = decisions.get(pod.uid)
        if not isinstance(decision, Send) or not is_movable(pod):
            continue
        destination = previous.get(pod.uid)
        if destination is None or destination.send != decision:
            destination = Destination(decision, since=now)
        destinations[pod.uid] = destination
    return destinations


def find_passed_over(
    pods_by_uid: Mapping[str, Pod], destinations: Mapping[str, Destination], now: float
) -> Iterator[tuple[Pod, str]]:
    """Yields each movable pod that is not scheduled although its devices have long been free, with their node.

    Something other than the devices keeps such a pod off that node.
    """
    for uid, destination in destinations.items():
        pod = pods_by_uid.get(uid)
        if pod and _is_movable_without_gate(pod) and now - destination.since > _MAX_UNSCHEDULABLE_SECONDS:
            yield pod, destination.send.node


def compute_reservation_changes(
    decisions: Mapping[str, Decision],
    reserving_uids: Container[str],
    stored: Mapping[str, Sequence[Reservation]],
    pods_by_uid: Mapping[str, Pod],
) -> dict[str, list[Reservation]]:
    """Returns the complete new list of reservations for each node on which it differs from the `stored` one."""
    wanted: dict[str, list[Reservation]] = {}
    for node, reservations in stored.items():
        wanted[node] = []
        for reservation in reservations:
            uid = reservation.pod_uid
            if uid not in decisions and _is_needed_by_bound_pod(reservation, node, pods_by_uid.get(uid)):
                wanted[node].append(reservation)

    for node, reservation in list_planned_reservations(decisions, reserving_uids):
        wanted.setdefault(node, []).append(reservation)

    changes = {}
    for node, reservations in wanted.items():
        if not _are_same_reservations(reservations, stored.get(node, ())):
            changes[node] = reservations
    return changes


def _is_needed_by_bound_pod(reservation: Reservation, node: str, pod: Pod | None) -> bool:
    """A bound pod already has its claim allocated, but it gets a device plugin's devices only as it starts."""
    return pod is not None and pod.node_name == node and reservation.resource not in pod.claimed


def list_planned_reservations(
    decisions: Mapping[str, Decision], reserving_uids: Container[str]
) -> Iterator[tuple[str, Reservation]]:
    """Yields each reservation that the decisions call for, with its node.

    No device is kept for a waiting pod if an earlier pod gets it or waits for it.
    """
    taken: set[tuple[str, str, str]] = set()
    for uid, decision in decisions.items():
        if isinstance(decision, Send):
            for reservation in decision.reservations:
                taken.update((decision.node, reservation.resource, device_id) for device_id in reservation.ids)
                if uid in reserving_uids:
                    yield decision.node, reservation
        elif isinstance(decision, Wait) and uid in reserving_uids:
            for node, resource, awaited_ids in decision.awaited:
                ids = [device_id for device_id in awaited_ids if (node, resource, device_id) not in taken]
                if ids:
                    taken.update((node, resource, device_id) for device_id in ids)
                    # A reservation without a container means that the pod only waits for the devices.
                    yield node, Reservation(pod_uid=uid, container="", resource=resource, ids=ids)


def _are_same_reservations(first: Sequence[Reservation], second: Sequence[Reservation]) -> bool:
    """Compares regardless of order. Reservations can be neither hashed nor sorted, but their `repr` can."""
    return sorted(map(repr, first)) == sorted(map(repr, second))


def explain_pending(pod: Pod, decision: Decision | None, seconds_with_scheduler: float) -> Wait | None:
    """Returns what the pod's `Pending` binding is to say, or None if there is nothing to report.

    `seconds_with_scheduler` is for how long the pod has been its scheduler's to place.
    """
    if isinstance(decision, Wait):
        explanation = decision
    elif waits_in_volcano_queue(pod):
        explanation = Wait(Waiting.OTHER_GATES, f"the pod waits for Volcano to lift its gate {VOLCANO_GATE}")
    elif pod.gates and isinstance(decision, Send) and seconds_with_scheduler >= _USUAL_SCHEDULING_SECONDS:
        devices = format_short_list(decision.devices)
        message = f"{decision.node} keeps {devices} for the pod, which waits for other pods there to start or to end"
        explanation = Wait(Waiting.UNSCHEDULABLE, message)
    elif pod.gates:
        return None
    else:
        delay = _describe_scheduling_delay(pod, decision, seconds_with_scheduler)
        if not delay:
            return None
        explanation = Wait(Waiting.UNSCHEDULABLE, delay)

    # A pod that requests no device never gets a later binding to replace this one, so it would keep an outdated reason.
    is_temporary = explanation.reason in (Waiting.OTHER_GATES, Waiting.UNSCHEDULABLE)
    if is_temporary and not pod.resources:
        return None
    return explanation


def _describe_scheduling_delay(pod: Pod, decision: Decision | None, seconds_with_scheduler: float) -> str | None:
    refusal = find_scheduler_refusal(pod)
    if seconds_with_scheduler < _USUAL_SCHEDULING_SECONDS:
        # The scheduler has seen a movable pod for longer, so its refusal may date from when the device was busy.
        return None if uses_only_claim(pod) or hand_off.is_handed_off(pod) else refusal
    if refusal:
        return refusal

    no_answer = f'the scheduler "{pod.scheduler_name}" has not answered; check that it exists and runs'
    if uses_only_claim(pod) or hand_off.is_handed_off(pod):
        return no_answer
    if isinstance(decision, Send) and decision.reservations:
        devices = format_short_list(decision.devices)
        return f"{no_answer}; {decision.node} keeps {devices} for the pod, for {_MAX_UNANSWERED_SECONDS} s"
    return f"{no_answer}; no device is kept for the pod"
