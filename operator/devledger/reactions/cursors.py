"""Records how far each reaction has come in each node's changes.

A reaction's cursor is the sequence number of the last change that it has handled. Cursors advance in memory, and are
saved in the status of the node's inventory a little later:

- `handledSequence` is the cursor of the slowest reaction. The agent may drop the changes up to there.
- `cursors` has those of the reactions that are further ahead. Without it, a new leader would make every reaction
  repeat the changes that one slow reaction has held back.
"""

from collections.abc import Collection
from typing import NamedTuple

from devledger.api.model import Json
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.queue import QueueMetrics
from devledger.reactions.facts import NodeFacts
from devledger.reactions.state import ClusterState
from devledger.reactions.timed_queue import TimedQueue
from devledger.runtime.clock import Clock

# How long a save waits for the other reactions. They nearly always catch up by then, and one write does for all.
_CATCH_UP_SECONDS = 1


class _NodeCursors(NamedTuple):
    """The cursors of one node that are held in memory until `handledSequence` has reached them all."""

    inventory_uid: str
    """An inventory that is created again numbers its changes from the start, so the cursors hold only for this one."""
    by_reaction: dict[str, int]


class Cursors:
    def __init__(self, state: ClusterState, queue_metrics: QueueMetrics, clock: Clock) -> None:
        self.reaction_names: Collection[str] = ()
        """The reactions that follow changes. `handledSequence` waits for each of them."""
        self.save_queue = TimedQueue("saving the handled changes of", queue_metrics, clock)
        """The nodes whose cursors are to be saved. The runner runs this queue with `save`."""
        self._state = state
        self._in_memory: dict[str, _NodeCursors] = {}

    def get(self, reaction_name: str, node: NodeFacts) -> int:
        """Returns the sequence number of the last change that the reaction has handled on the node."""
        saved_for_all = node.status.handled_sequence or 0
        saved_for_reaction = node.status.cursors.get(reaction_name, 0)
        in_memory = self._get_in_memory(node).get(reaction_name, 0)
        return max(saved_for_all, saved_for_reaction, in_memory)

    def advance(self, reaction_name: str, node: NodeFacts, sequence: int) -> None:
        """Records that the reaction has handled the changes up to `sequence`. A cursor never moves back."""
        if sequence <= self.get(reaction_name, node):
            return
        by_reaction = self._get_in_memory(node) | {reaction_name: sequence}
        self._in_memory[node.name] = _NodeCursors(node.uid, by_reaction)
        self.save_queue.add_within(node.name, _CATCH_UP_SECONDS)

    def schedule_save(self, node: NodeFacts) -> None:
        """Queues a save if the inventory is out of date. It goes out at once if `handledSequence` can advance."""
        if not node.status.cursors and node.name not in self._in_memory:
            return
        patch = self._build_patch(node)
        if "handledSequence" in patch:
            self.save_queue.add(node.name)
        elif patch:
            self.save_queue.add_within(node.name, _CATCH_UP_SECONDS)

    def requeue_all(self) -> None:
        """Queues every node that has cursors in memory, which also forgets the nodes that have gone."""
        for node_name in self._in_memory:
            self.save_queue.add(node_name, urgent=False)

    async def save(self, node_name: str) -> None:
        """Writes the node's cursors to its inventory."""
        node = await self._state.facts(node_name)
        if node is None:
            self._in_memory.pop(node_name, None)
            return
        patch = self._build_patch(node)
        if patch:
            await self._state.patch_status(node, patch)
        handled_sequence = patch.get("handledSequence", node.status.handled_sequence or 0)
        # The cursors are read again, because one may have advanced during the write.
        if all(sequence <= handled_sequence for sequence in self._get_in_memory(node).values()):
            self._in_memory.pop(node_name, None)

    def _get_in_memory(self, node: NodeFacts) -> dict[str, int]:
        cursors = self._in_memory.get(node.name)
        if cursors is None or cursors.inventory_uid != node.uid:
            return {}
        return cursors.by_reaction

    def _build_patch(self, node: NodeFacts) -> Json:
        """Returns the merge patch that brings the inventory's status up to date. It is empty if nothing differs."""
        cursors = {name: self.get(name, node) for name in self.reaction_names}
        slowest = min(cursors.values(), default=0)
        cursors_ahead = {name: sequence for name, sequence in cursors.items() if sequence > slowest}

        patch: Json = {}
        if slowest > (node.status.handled_sequence or 0):
            patch["handledSequence"] = slowest
        if cursors_ahead != node.status.cursors:
            patch["cursors"] = compute_merge_patch(node.status.cursors, cursors_ahead) if cursors_ahead else None
        return patch
