"""How far each reaction has come in each node's changes.

An inventory has the slowest one's place as `handledSequence`, and in `cursors` those of the reactions that are ahead,
so that a new leader does not make them repeat what another has held back.
"""

from collections.abc import Collection

from devledger.api.model import Json
from devledger.cluster.patches import difference
from devledger.cluster.queue import Meter
from devledger.reactions.facts import NodeFacts
from devledger.reactions.state import ClusterState
from devledger.reactions.timed_queue import TimedQueue

_CATCH_UP_SECONDS = 1  # Nearly always the others follow by then, and one write does for all.


class Cursors:
    def __init__(self, state: ClusterState, meter: Meter) -> None:
        self.reactions: Collection[str] = ()
        """The names of those that follow changes."""
        self.queue = TimedQueue("noting the handled changes of", meter)
        """Its work is `save`."""
        self._state = state
        self._reached: dict[str, tuple[str, dict[str, int]]] = {}
        """By node, its inventory's UID and the places that `handledSequence` has yet to reach."""

    def of(self, reaction: str, node: NodeFacts) -> int:
        status = node.status
        return max(status.handled_sequence or 0, status.cursors.get(reaction, 0), self._own(node).get(reaction, 0))

    def advance(self, reaction: str, node: NodeFacts, sequence: int) -> None:
        if sequence > self.of(reaction, node):
            self._reached[node.name] = node.uid, self._own(node) | {reaction: sequence}
            self.queue.add_within(node.name, _CATCH_UP_SECONDS)

    def notice(self, node: NodeFacts) -> None:
        if node.status.cursors or node.name in self._reached:
            patch = self._patch(node)
            if "handledSequence" in patch:
                self.queue.add(node.name)
            elif patch:
                self.queue.add_within(node.name, _CATCH_UP_SECONDS)

    def retry(self) -> None:
        for name in self._reached:
            self.queue.add(name, urgent=False)

    async def save(self, name: str) -> None:
        node = await self._state.facts(name)
        if node is None:
            self._reached.pop(name, None)
            return
        patch = self._patch(node)
        if patch:
            await self._state.patch_status(node, patch)
        handled = patch.get("handledSequence", node.status.handled_sequence or 0)
        if all(sequence <= handled for sequence in self._own(node).values()):
            self._reached.pop(name, None)

    def _own(self, node: NodeFacts) -> dict[str, int]:
        uid, reached = self._reached.get(node.name, (None, {}))
        return reached if uid == node.uid else {}

    def _patch(self, node: NodeFacts) -> Json:
        places = {reaction: self.of(reaction, node) for reaction in self.reactions}
        handled = min(places.values(), default=0)
        patch: Json = {"handledSequence": handled} if handled > (node.status.handled_sequence or 0) else {}
        ahead = {reaction: sequence for reaction, sequence in places.items() if sequence > handled}
        if ahead != node.status.cursors:
            patch["cursors"] = difference(node.status.cursors, ahead) if ahead else None
        return patch
