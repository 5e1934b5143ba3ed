"""The disruption budget, which keeps one bad driver from taking every node out of service.

Each resource has a budget of its own, counted in nodes. A node counts against the budget of:

- all its resources, while it has devledger's taint;
- one resource, for an hour after a pod was evicted for a device of that resource;
- one resource, while a handler's cordon of a device of that resource exists.

All three are read from the cluster, so a new leader knows what has been spent. What this leader has just granted is
also kept in memory, because the caches may not show it yet. A node that counts already may be disrupted further.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from devledger.api.model import format_time
from devledger.api.reasons import InventoryReason
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.reactions.event import refer_to_inventory
from devledger.reactions.facts import NodeFacts
from devledger.reactions.reaction import Action, Disruption
from devledger.reactions.state import ClusterState
from devledger.reactions.taint import is_tainted
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)

_EVICTION_WINDOW = timedelta(hours=1)
"""For how long a node counts against the budget after an eviction."""
_NO_RESOURCE = ""
"""The name of the budget that devices in no resource share."""
_UNLISTED_DEVICE = ""
"""Stands in for the ID of a missing device that the inventory does not list."""


class Charge(NamedTuple):
    """Says that a node counts against the budget of a resource."""

    node: str
    resource: str


class BlockedDisruption(NamedTuple):
    """A disruption that the budget holds back. The fields are the labels of `devledger_disruption_blocked`."""

    node: str
    device: str
    reaction: str


class _RequestKey(NamedTuple):
    reaction: str
    node: str


@dataclass(slots=True)
class _Request:
    """The outcome of what one reaction last asked to disrupt on one node."""

    granted_resources: set[str]
    """The resources whose budget the request has spent, which the caches may not show yet."""
    blocked_devices: set[str]
    """The devices whose disruptions are held back."""
    warned_fingerprint: str | None
    """The node's fingerprint at the last warning. The warning is repeated only once the hardware has changed."""


def compute_budget_size(setting: str, node_count: int) -> int:
    """Turns `--disruption-budget` into a number of nodes. A percentage above zero allows at least one node."""
    if not setting.endswith("%"):
        return int(setting)
    percent = int(setting.removesuffix("%"))
    if percent == 0:
        return 0
    return max(1, node_count * percent // 100)


def _charged_resource(disruption: Disruption) -> str:
    return disruption.resource or _NO_RESOURCE


class Budget:
    def __init__(self, client: Client, state: ClusterState, setting: str, clock: Clock) -> None:
        self.list_cordon_charges: Callable[[], Iterable[Charge]] = lambda: ()
        """Lists what the handlers' cordons spend. The handlers' controller sets this, since it follows the cordons."""
        self._client = client
        self._state = state
        self._setting = setting
        self._clock = clock
        self._requests: dict[_RequestKey, _Request] = {}

    @property
    def size(self) -> int:
        """How many nodes may count against the budget of each resource."""
        return compute_budget_size(self._setting, len(self._state.nodes))

    def list_nodes_by_resource(self) -> dict[str, set[str]]:
        """Returns, for each resource, the names of the nodes that count against its budget."""
        nodes_by_resource = defaultdict(set)
        for charge in self._list_charges():
            nodes_by_resource[charge.resource].add(charge.node)
        return nodes_by_resource

    def list_blocked(self) -> Iterator[BlockedDisruption]:
        """Lists the disruptions that are held back."""
        for key, request in self._requests.items():
            for device in request.blocked_devices:
                yield BlockedDisruption(key.node, device, key.reaction)

    def forget_request(self, reaction_name: str, node_name: str) -> None:
        """Drops what the reaction was granted or refused on the node. What it did in the cluster still counts."""
        self._requests.pop(_RequestKey(reaction_name, node_name), None)

    async def admit(self, reaction_name: str, node: NodeFacts, actions: Sequence[Action]) -> list[Action]:
        """Returns the actions that may go ahead, and charges the budget for them.

        This replaces the reaction's previous request for the node. An action that disrupts nothing is always admitted.
        """
        disruptions = [action.disruption for action in actions if action.disruption]
        if not disruptions:
            self.forget_request(reaction_name, node.name)
            return list(actions)

        # Nothing is awaited between counting and recording, so two nodes cannot both take the last place.
        wanted_resources = {_charged_resource(disruption) for disruption in disruptions}
        granted_resources = self._select_affordable(node.name, wanted_resources)
        request = self._record_request(_RequestKey(reaction_name, node.name), disruptions, granted_resources)

        if request.blocked_devices and request.warned_fingerprint != node.status.fingerprint:
            await self._warn_of_exhaustion(node, wanted_resources - granted_resources)
            request.warned_fingerprint = node.status.fingerprint

        evicting_resources = {_charged_resource(disruption) for disruption in disruptions if disruption.evicts}
        await self._record_evictions(node, evicting_resources & granted_resources)

        admitted = []
        for action in actions:
            if not action.disruption or _charged_resource(action.disruption) in granted_resources:
                admitted.append(action)
        return admitted

    def _list_charges(self) -> Iterator[Charge]:
        yield from self._list_eviction_charges()
        for node_name, node in self._state.nodes.items():
            if node.taints and is_tainted(node):  # Most nodes have no taints, and the first test is much cheaper.
                yield from self._charge_every_resource(node_name)
        yield from self.list_cordon_charges()
        for key, request in self._requests.items():
            for resource in request.granted_resources:
                yield Charge(key.node, resource)

    def _list_eviction_charges(self) -> Iterator[Charge]:
        """Skips the expired entries of `evictedFor`. Nothing removes those, since each resource has at most one."""
        window_start = self._clock.now() - _EVICTION_WINDOW
        for node_name, inventory in self._state.inventories.items.items():
            for resource, eviction_time in inventory.evicted_for:
                if eviction_time and eviction_time > window_start:
                    yield Charge(node_name, resource)

    def _charge_every_resource(self, node_name: str) -> Iterator[Charge]:
        yield Charge(node_name, _NO_RESOURCE)
        if inventory := self._state.inventories.items.get(node_name):
            for resource in inventory.resources:
                yield Charge(node_name, resource)

    def _select_affordable(self, node_name: str, resources: set[str]) -> set[str]:
        """Returns the resources whose budget has room for the node, or counts it already."""
        nodes_by_resource = self.list_nodes_by_resource()
        affordable = set()
        for resource in resources:
            disrupted_nodes = nodes_by_resource.get(resource, set())
            if node_name in disrupted_nodes or len(disrupted_nodes) < self.size:
                affordable.add(resource)
        return affordable

    def _record_request(
        self, key: _RequestKey, disruptions: Sequence[Disruption], granted_resources: set[str]
    ) -> _Request:
        blocked_devices: set[str] = set()
        for disruption in disruptions:
            if _charged_resource(disruption) not in granted_resources:
                blocked_devices.update(disruption.devices or [_UNLISTED_DEVICE])
        previous = self._requests.get(key)
        warned_fingerprint = previous.warned_fingerprint if previous else None
        request = _Request(granted_resources, blocked_devices, warned_fingerprint)
        self._requests[key] = request
        return request

    async def _record_evictions(self, node: NodeFacts, resources: set[str]) -> None:
        """Writes the time to the inventory before the evictions, so that a leader's crash cannot leave one uncounted.

        A time is renewed only after half the window, so an eviction that is tried again and again costs few writes.
        """
        present = self._clock.now()
        new_times = {}
        for resource in resources:
            recorded_time = node.status.evicted_for.get(resource)
            if recorded_time is None or present - recorded_time > _EVICTION_WINDOW / 2:
                new_times[resource] = format_time(present)
        if new_times:
            await self._state.patch_status(node, {"evictedFor": new_times})

    async def _warn_of_exhaustion(self, node: NodeFacts, resources: set[str]) -> None:
        message = f"not tainting, evicting or cordoning here: the budget of {self.size} disrupted nodes is used up"
        resource_names = sorted(resources - {_NO_RESOURCE})
        if resource_names:
            message += f" for {', '.join(resource_names)}"
        log.warning("%s: %s", node.name, message)
        # The Event's name follows from the node's last change, so there is at most one such Event for each change.
        last_sequence = max((change.sequence for change in node.status.changes), default=None)
        event = events.Event(InventoryReason.BUDGET_EXCEEDED, message, str(last_sequence), warning=True)
        await events.post(self._client, refer_to_inventory(node), event)
