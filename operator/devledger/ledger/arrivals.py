"""Allocations on their way to being holds: handed out but not written down, or written down for an unknown pod."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from devledger.api.core import Pod
from devledger.kubelet.allocation import Allocation, AllocationKey, list_allocations_in_status
from devledger.ledger import claims
from devledger.ledger.claims import Claimed
from devledger.ledger.holds import KubeletKey
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Allocated, HandedOut, Moment, NodePods, Observations
from devledger.ledger.offers import Offers

_PASSING_SECONDS = 5  # From Allocate to the checkpoint, or from there to the pod watch, takes far less.
_REMEMBER_SECONDS = 900


@dataclass(frozen=True)
class Arrivals:
    """Each with the clock's reading when it was first seen."""

    handed_out: Mapping[KubeletKey, float] = field(default_factory=dict)
    podless: Mapping[AllocationKey, tuple[Allocation, float]] = field(default_factory=dict)
    passing: frozenset[KubeletKey] = frozenset()
    """The IDs that count as held though no hold has them yet."""
    claimed: Claimed = field(default_factory=Claimed)


def as_known(allocation: Allocation, pods: NodePods) -> Allocation:
    """Under the UID that the API server has for the pod."""
    mirror = pods.mirrors.get(allocation.pod_uid)
    return replace(allocation, pod_uid=mirror) if mirror else allocation


def _keys(allocation: Allocation) -> Iterator[KubeletKey]:
    return ((allocation.resource, each) for each in allocation.ids)


def admit(
    before: Arrivals, ledger: Ledger, offers: Offers, seen: Observations, pods: Mapping[str, Pod], now: Moment
) -> tuple[Arrivals, Ledger]:
    """Joins allocations with their pods. `pods` has the last state of deleted ones too."""
    recent, first_hand = now.clock - _PASSING_SECONDS, seen.pods.first_hand
    handed_out = {key: at for key, at in before.handed_out.items() if at > recent}
    written = dict(before.podless)
    for news in seen.news:
        match news:
            case HandedOut(resource, ids):
                handed_out |= {(resource, each): now.clock for each in ids}
            case Allocated(allocation):
                written[allocation.key] = allocation, now.clock
                for key in _keys(allocation) if handed_out else ():
                    handed_out.pop(key, None)

    for allocation in (*(allocation for allocation, _ in written.values()), *seen.kubelet.current):
        if pod := pods.get((known := as_known(allocation, seen.pods)).pod_uid):
            ledger = ledger.follow(known, pod, now.time, first_hand=first_hand)
    reported = (
        each for pod in pods.values() if pod.uid not in ledger.retired for each in list_allocations_in_status(pod)
    )
    own = (each for use in seen.uses if claims.is_served(use.claim, offers) for each in claims.allocations(use, offers))
    for allocation in (*seen.claims, *own, *reported):
        if pod := pods.get(allocation.pod_uid):
            ledger = ledger.begin(allocation, pod, now.time, first_hand=first_hand)

    podless = {
        key: (allocation, at)
        for key, (allocation, at) in written.items()
        if (known := as_known(allocation, seen.pods)).pod_uid not in pods
        and known.key not in ledger.keys
        and (at > now.clock - _REMEMBER_SECONDS or not seen.pods.current)
    }
    unclaimed = (allocation for allocation, at in podless.values() if at > recent or not seen.pods.current)
    passing = frozenset(handed_out).union(*map(_keys, unclaimed))
    return Arrivals(handed_out, podless, passing, claims.claimed(seen, offers)), ledger
