"""The disruption budget: one bad driver must not take every node out.

Each resource has a budget of its own, counted in nodes. What is spent is read from the cluster, so a new leader
knows it.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from devledger.api.model import format_time, now
from devledger.api.reasons import InventoryReason
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.reactions.event import inventory_of
from devledger.reactions.facts import NodeFacts
from devledger.reactions.reaction import Action, Disruption
from devledger.reactions.state import ClusterState
from devledger.reactions.taint import is_tainted

log = logging.getLogger(__name__)

_EVICTION_COUNTS = timedelta(hours=1)
_NO_RESOURCE = ""


def budget_of(setting: str, nodes: int) -> int:
    if not setting.endswith("%"):
        return int(setting)
    share = int(setting[:-1])
    return max(1, nodes * share // 100) if share else 0


def _resource(disruption: Disruption) -> str:
    return disruption.resource or _NO_RESOURCE


@dataclass(slots=True)
class _Request:
    """What one reaction wants to disrupt on one node."""

    granted: set[str]
    """The resources whose budget it has spent, which the caches may not show yet."""
    blocked: set[str]
    """The devices whose disruptions are held back."""
    warned_of: str | None


class Budget:
    def __init__(self, client: Client, state: ClusterState, setting: str) -> None:
        self.marks: Callable[[], Iterable[tuple[str, str]]] = tuple
        """Gives the node and the resource of further disruptions that last."""
        self._client = client
        self._state = state
        self._setting = setting
        self._requests: dict[tuple[str, str], _Request] = {}

    @property
    def size(self) -> int:
        return budget_of(self._setting, len(self._state.nodes))

    def used(self) -> dict[str, set[str]]:
        """By resource, the nodes that count against its budget."""
        used = defaultdict(set)
        for node, resource in (*self._lasting(), *self.marks()):
            used[resource].add(node)
        for (_, node), request in self._requests.items():
            for resource in request.granted:
                used[resource].add(node)
        return used

    def _lasting(self) -> Iterator[tuple[str, str]]:
        inventories, since = self._state.inventories.items, now() - _EVICTION_COUNTS
        whole = [name for name, node in self._state.nodes.items() if node.taints and is_tainted(node)]
        for name, inventory in inventories.items():
            if inventory.last_eviction and inventory.last_eviction > since:
                recent = [resource for resource, time in inventory.evicted_for if time and time > since]
                yield from ((name, resource) for resource in recent)
                if not recent:  # An earlier release did not note what for.
                    whole.append(name)
        for name in whole:
            resources = inventories[name].resources if name in inventories else ()
            yield from ((name, resource) for resource in (_NO_RESOURCE, *resources))

    def blocked(self) -> Iterator[tuple[str, str, str]]:
        """Node, device and reaction of all that is held back."""
        for (reaction, node), request in self._requests.items():
            yield from ((node, device, reaction) for device in request.blocked)

    def forget(self, reaction: str, node: str) -> None:
        self._requests.pop((reaction, node), None)

    async def allowed(self, reaction: str, node: NodeFacts, actions: Sequence[Action]) -> list[Action]:
        """Those that may go ahead. This takes the place of what the reaction has asked for on that node before."""
        disruptions = [action.disruption for action in actions if action.disruption]
        if not disruptions:
            self.forget(reaction, node.name)
            return list(actions)
        used, wanted = self.used(), set(map(_resource, disruptions))
        granted = {each for each in wanted if node.name in used[each] or len(used[each]) < self.size}
        blocked = {device for each in disruptions if _resource(each) not in granted for device in each.devices or ("",)}
        earlier = self._requests.get((reaction, node.name))
        request = _Request(granted, blocked, earlier.warned_of if earlier else None)
        self._requests[reaction, node.name] = request
        if blocked and request.warned_of != node.status.fingerprint:
            await self._warn(node, wanted - granted)
            request.warned_of = node.status.fingerprint
        await self._note_evictions(node, granted & {_resource(each) for each in disruptions if each.evicts})
        return [action for action in actions if not action.disruption or _resource(action.disruption) in granted]

    async def _note_evictions(self, node: NodeFacts, resources: set[str]) -> None:
        noted = node.status.evicted_for if node.status.last_eviction_time else {}
        if old := [each for each in resources if each not in noted or now() - noted[each] > _EVICTION_COUNTS / 2]:
            time = format_time(now())
            await self._state.patch_status(node, {"lastEvictionTime": time, "evictedFor": dict.fromkeys(old, time)})

    async def _warn(self, node: NodeFacts, resources: set[str]) -> None:
        message = f"not tainting, evicting or cordoning here: the budget of {self.size} disrupted nodes is used up"
        if named := ", ".join(sorted(resources - {_NO_RESOURCE})):
            message += f" for {named}"
        log.warning("%s: %s", node.name, message)
        occasion = max((change.sequence for change in node.status.changes), default=None)
        event = events.Event(InventoryReason.BUDGET_EXCEEDED, message, str(occasion), warning=True)
        await events.post(self._client, inventory_of(node), event)
