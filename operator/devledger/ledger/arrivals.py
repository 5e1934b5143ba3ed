"""Allocations on their way to becoming holds.

The agent learns of an allocation in up to three stages: it answers the kubelet's Allocate call, the kubelet writes its
checkpoint, and the pod watch delivers the pod. A hold needs the last two. Until then the IDs are "in flight": they
count as held, so that their device is not offered under another ID in the meantime.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.kubelet.allocation import Allocation, AllocationKey, list_allocations_in_status
from devledger.ledger import borrowing, claims, unseen
from devledger.ledger.claims import ClaimedDevices
from devledger.ledger.holds import KubeletKey
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Allocated, HandedOut, Moment, NodePods, Observations
from devledger.ledger.offers import Offers
from devledger.ledger.plugin_ids import amounts

# Getting from Allocate to the checkpoint, or from there to the pod watch, takes far less than this.
_IN_FLIGHT_SECONDS = 5
# An allocation still becomes a hold if its pod appears within this time.
_WAIT_FOR_POD_SECONDS = 900


class PendingAllocation(NamedTuple):
    allocation: Allocation
    seen_at: float
    """The monotonic clock's reading when it appeared in the checkpoint."""


@dataclass(frozen=True)
class Arrivals:
    """What has been allocated but has no hold yet."""

    handed_out_at: Mapping[KubeletKey, float] = field(default_factory=dict)
    """The IDs that Allocate has handed out and the checkpoint lacks so far, with the monotonic clock's reading."""
    awaiting_pod: Mapping[AllocationKey, PendingAllocation] = field(default_factory=dict)
    """The allocations from the checkpoint whose pod is not known."""
    in_flight_ids: frozenset[KubeletKey] = frozenset()
    """The IDs that count as held although no hold has them yet."""
    claimed: ClaimedDevices = field(default_factory=ClaimedDevices)
    waiting_borrowers: frozenset[str] = frozenset()
    """The UIDs of pods that share a GPU through KAI Scheduler, whose reservation pods have no hold yet."""


def with_api_pod_uid(allocation: Allocation, pods: NodePods) -> Allocation:
    """Returns the allocation under the UID that the API server has for its pod, which differs for a static pod."""
    mirror_uid = pods.mirrors.get(allocation.pod_uid)
    return replace(allocation, pod_uid=mirror_uid) if mirror_uid else allocation


def admit(
    before: Arrivals,
    ledger: Ledger,
    offers: Offers,
    seen: Observations,
    pods: Mapping[str, Pod],
    previous_pods: Mapping[str, Pod],
    now: Moment,
) -> tuple[Arrivals, Ledger]:
    """Begins a hold for each new allocation whose pod is known, and returns the others as `Arrivals`.

    `pods` includes the last state of pods that have just been deleted. `previous_pods` are those of the last step.
    """
    handed_out_at, pending = _apply_allocation_events(before, seen, now.clock)
    watch_caught_up = seen.pods.watch_caught_up

    from_events = [entry.allocation for entry in pending.values()]
    for in_checkpoint in (*from_events, *seen.kubelet.current):
        allocation = with_api_pod_uid(in_checkpoint, seen.pods)
        if pod := pods.get(allocation.pod_uid):
            if _may_be_amount(allocation):
                ledger = _follow_amount(ledger, allocation, pod, offers, seen, now)
            else:
                ledger = ledger.follow_checkpoint(allocation, pod, now.time, watch_caught_up=watch_caught_up)
    # The status of an unchanged pod was read in an earlier step. Most pods on a busy node are ended and never change.
    changed_pods = [pod for uid, pod in pods.items() if pod is not previous_pods.get(uid)]
    for allocation in _list_allocations_outside_checkpoint(seen, offers, changed_pods, ledger, now):
        if pod := pods.get(allocation.pod_uid):
            if _may_be_amount(allocation) and allocation.key not in ledger.keys:
                ledger = _follow_amount(ledger, allocation, pod, offers, seen, now)
            else:
                ledger = ledger.begin(allocation, pod, now.time, watch_caught_up=watch_caught_up)

    borrowers = before.waiting_borrowers.union(pod.uid for pod in changed_pods if pod.kai_role)
    if borrowers:
        ledger, borrowers = borrowing.admit(ledger, borrowers, pods, seen.pods, now.time)

    ledger = unseen.add_holds(ledger, changed_pods, seen, now.time)

    awaiting_pod = {}
    in_flight_ids = set(handed_out_at)
    pods_may_be_stale = not seen.pods.current  # Nothing expires then, since the pod may well exist.
    for key, entry in pending.items():
        allocation = with_api_pod_uid(entry.allocation, seen.pods)
        if allocation.pod_uid in pods or allocation.key in ledger.keys:
            continue
        if pods_may_be_stale or entry.seen_at > now.clock - _WAIT_FOR_POD_SECONDS:
            awaiting_pod[key] = entry
        if pods_may_be_stale or entry.seen_at > now.clock - _IN_FLIGHT_SECONDS:
            in_flight_ids.update(_list_kubelet_keys(allocation.resource, allocation.ids))

    claimed = claims.find_claimed_devices(seen, offers)
    return Arrivals(handed_out_at, awaiting_pod, frozenset(in_flight_ids), claimed, borrowers), ledger


def _may_be_amount(allocation: Allocation) -> bool:
    if allocation.claim or not allocation.ids:
        return False
    return amounts.is_amount_id(allocation.resource, allocation.ids[0])


def _follow_amount(
    ledger: Ledger, allocation: Allocation, pod: Pod, offers: Offers, seen: Observations, now: Moment
) -> Ledger:
    """Begins or updates the hold of an allocation whose IDs seem to measure an amount. See plugin_ids/amounts.py."""
    amount = 0 if allocation.resource in offers.resources else amounts.measure(allocation, seen)
    if amount:
        allocation = amounts.keep_first_id(allocation)
    ledger = ledger.follow_checkpoint(allocation, pod, now.time, watch_caught_up=seen.pods.watch_caught_up)
    hold = ledger.live.get(allocation.key)
    if hold is None or hold.assignment.amount == amount:
        return ledger
    return ledger.update([hold.with_assignment(amount=amount)])


def _apply_allocation_events(
    before: Arrivals, seen: Observations, clock: float
) -> tuple[dict[KubeletKey, float], dict[AllocationKey, PendingAllocation]]:
    """Returns the IDs that are only handed out, and the allocations that have reached the checkpoint."""
    cutoff = clock - _IN_FLIGHT_SECONDS
    handed_out_at = {key: since for key, since in before.handed_out_at.items() if since > cutoff}
    pending = dict(before.awaiting_pod)
    for event in seen.news:
        match event:
            case HandedOut(resource, ids):
                for key in _list_kubelet_keys(resource, ids):
                    handed_out_at[key] = clock
            case Allocated(allocation):
                pending[allocation.key] = PendingAllocation(allocation, clock)
                if handed_out_at:  # Another plugin's allocation can have thousands of IDs.
                    for key in _list_kubelet_keys(allocation.resource, allocation.ids):
                        handed_out_at.pop(key, None)
    return handed_out_at, pending


def _list_allocations_outside_checkpoint(
    seen: Observations, offers: Offers, pods: Iterable[Pod], ledger: Ledger, now: Moment
) -> Iterator[Allocation]:
    """Yields the allocations of other DRA drivers, then those of devledger's claims, then those in pods' statuses."""
    yield from seen.claims
    for use in seen.uses:
        if claims.is_served(use.claim, offers):
            yield from claims.list_claim_allocations(use, offers)
    for pod in pods:
        if pod.uid in ledger.retired:
            continue
        for allocation in list_allocations_in_status(pod):
            # The status of a pod that has come back names the devices of its first run.
            if not ledger.has_come_back(pod, allocation.key, now.time):
                yield allocation


def _list_kubelet_keys(resource: str, kubelet_ids: Iterable[str]) -> list[KubeletKey]:
    return [(resource, kubelet_id) for kubelet_id in kubelet_ids]
