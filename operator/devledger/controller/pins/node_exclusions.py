"""Remembers the nodes that a pod is kept off for a while, for reasons that no inventory shows.

Placement knows only devices. The node that it picks may lack the CPU or memory for the pod, other pods may keep it off
that node, or the scheduler may not choose it. The node is then excluded for that pod, and the next plan picks another.
This module does no I/O: `now` is a monotonic time in seconds.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from devledger.api.core import Pod
from devledger.api.reasons import Waiting
from devledger.controller.pins.node_capacity import Amounts, NodeCapacity
from devledger.placement.decision import Decision, Wait

_FULL_NODE_SECONDS = 10
_PASSED_OVER_SECONDS = 60


@dataclass
class _PodExclusions:
    reasons_by_node: dict[str, str] = field(default_factory=dict)
    """Each reason is in words that follow the node's name in a sentence."""
    expires_at: float = 0
    """All of a pod's exclusions expire together. If the first expired early, a search of many nodes would never end."""
    preemptible_node: str | None = None
    """The first excluded node on which the pod would fit by preempting pods of a lower priority."""

    def find_fallback_node(self) -> str | None:
        if self.preemptible_node:
            return self.preemptible_node
        if len(self.reasons_by_node) == 1:
            return next(iter(self.reasons_by_node))
        return None


class NodeExclusions:
    """The excluded nodes of all waiting pods. It is false while there are none."""

    def __init__(self) -> None:
        self._exclusions_by_uid: dict[str, _PodExclusions] = {}
        self._settled_node_by_uid: dict[str, str] = {}
        """For each pod, the node about which the question of CPU and memory is closed.

        Either the node had enough, or it is the pod's fallback, or the scheduler has passed it over. Its capacity is
        not read again, and it does not become the fallback again.
        """

    def __bool__(self) -> bool:
        return bool(self._exclusions_by_uid)

    def copy_reasons(self) -> dict[str, dict[str, str]]:
        """Returns, by pod UID and node, why the node is excluded. It is a copy, which another thread may read."""
        return {uid: dict(exclusions.reasons_by_node) for uid, exclusions in self._exclusions_by_uid.items()}

    def expire(self, waiting_uids: Container[str], now: float) -> None:
        """Forgets the exclusions that have expired, and everything about the pods that no longer wait."""
        for uid, exclusions in list(self._exclusions_by_uid.items()):
            if uid not in waiting_uids or now >= exclusions.expires_at:
                del self._exclusions_by_uid[uid]
        for uid in list(self._settled_node_by_uid):
            if uid not in waiting_uids:
                del self._settled_node_by_uid[uid]

    def is_settled(self, pod: Pod, node: str) -> bool:
        """Whether the node's capacity needs no further check for this pod."""
        return self._settled_node_by_uid.get(pod.uid) == node

    def exclude_if_full(self, pod: Pod, requests: Amounts, node: str, capacity: NodeCapacity, now: float) -> bool:
        """Excludes the node if it is too full for the pod, and returns whether it did."""
        shortages = capacity.find_shortages(requests)
        if not shortages:
            self._settled_node_by_uid[pod.uid] = node
            return False
        exclusions = self._exclude(
            pod, node, f"has too little {' and '.join(shortages)} left", now + _FULL_NODE_SECONDS
        )
        if not exclusions.preemptible_node and not capacity.find_shortages(requests, preempting_below=pod.priority):
            exclusions.preemptible_node = node
        return True

    def exclude_for_neighbours(self, pod: Pod, node: str, conflict: str, now: float) -> None:
        """Excludes a node that other pods keep the pod off."""
        self._exclude(pod, node, conflict, now + _FULL_NODE_SECONDS)

    def exclude_passed_over(self, pod: Pod, node: str, now: float) -> None:
        """Excludes a node that the scheduler has not chosen for the pod, although its devices were free."""
        self._exclude(pod, node, "was not chosen by the scheduler", now + _PASSED_OVER_SECONDS)
        self._settled_node_by_uid[pod.uid] = node

    def allow_fallback_node(self, pod: Pod, decision: Decision) -> bool:
        """Lifts one exclusion of a pod that has no other node left, and returns whether it did.

        The pod is let onto a node where it may preempt other pods, or onto its only possible node. The scheduler can
        then make room there, or start the pod as soon as there is room.
        """
        if not self.has_run_out_of_nodes(pod, decision):
            return False
        exclusions = self._exclusions_by_uid[pod.uid]
        node = exclusions.find_fallback_node()
        if node is None or self.is_settled(pod, node):
            return False
        del exclusions.reasons_by_node[node]
        exclusions.preemptible_node = None
        self._settled_node_by_uid[pod.uid] = node
        if not exclusions.reasons_by_node:
            del self._exclusions_by_uid[pod.uid]
        return True

    def has_run_out_of_nodes(self, pod: Pod, decision: Decision | None) -> bool:
        """Whether the pod waits only because of its exclusions."""
        if pod.uid not in self._exclusions_by_uid:
            return False
        return isinstance(decision, Wait) and decision.reason is Waiting.NO_ELIGIBLE_NODE

    def _exclude(self, pod: Pod, node: str, reason: str, expires_at: float) -> _PodExclusions:
        exclusions = self._exclusions_by_uid.setdefault(pod.uid, _PodExclusions())
        exclusions.reasons_by_node[node] = reason
        exclusions.expires_at = max(exclusions.expires_at, expires_at)
        return exclusions
