"""Writes the taints and evictions that the disruption budget holds back to their node's inventory, for `doctor`.

A handler's cordons are left out. The handler's own status counts them, which takes one write for the entire fleet.
"""

from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.queue import QueueMetrics
from devledger.reactions.budget import Budget
from devledger.reactions.evict import EvictReaction
from devledger.reactions.facts import NodeFacts
from devledger.reactions.state import ClusterState
from devledger.reactions.taint import TaintReaction
from devledger.reactions.timed_queue import TimedQueue
from devledger.runtime.clock import Clock

_REPORTED_REACTIONS = (TaintReaction.name, EvictReaction.name)
# A new leader's reactions have asked the budget again by then, so it does not remove an entry only to write it back.
_SAVE_DELAY_SECONDS = 2


class HeldBackWriter:
    def __init__(self, state: ClusterState, budget: Budget, queue_metrics: QueueMetrics, clock: Clock) -> None:
        self.save_queue = TimedQueue("saving what the budget holds back on", queue_metrics, clock)
        """The runner runs this queue with `save`."""
        self._state = state
        self._budget = budget
        budget.blocked_listeners.append(self._on_blocked_changed)

    def schedule_save(self, node: NodeFacts) -> None:
        """Queues a save if the inventory is out of date, as it is when an earlier leader has left an entry."""
        if node.status.held_back != self._collect_devices_by_reaction(node.name):
            self.save_queue.add_within(node.name, _SAVE_DELAY_SECONDS)

    async def save(self, node_name: str) -> None:
        node = await self._state.facts(node_name)
        held_back = self._collect_devices_by_reaction(node_name)
        if node is None or node.status.held_back == held_back:
            return
        patch = compute_merge_patch(node.status.held_back, held_back) if held_back else None
        await self._state.patch_status(node, {"heldBack": patch})

    def _on_blocked_changed(self, reaction_name: str, node_name: str) -> None:
        if reaction_name in _REPORTED_REACTIONS:
            self.save_queue.add_within(node_name, _SAVE_DELAY_SECONDS)

    def _collect_devices_by_reaction(self, node_name: str) -> dict[str, list[str]]:
        devices_by_reaction: dict[str, list[str]] = {}
        for blocked in self._budget.list_blocked(node_name):
            if blocked.reaction in _REPORTED_REACTIONS:
                devices = devices_by_reaction.setdefault(blocked.reaction, [])
                if blocked.device:
                    devices.append(blocked.device)
        return devices_by_reaction
