"""The disruption budget, which keeps one bad driver from taking the entire fleet out of service.

Each resource has two limits, which are spent separately:

- Nodes. A node counts against all its resources while it has devledger's taint.
- Devices. A device counts for an hour after a pod was evicted for it, and while a handler's cordon covers it.

`charges.py` reads these from the cluster. What this leader has just granted is also kept in memory, because the caches
may not show it yet. A node or device that counts already may be disrupted further.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from devledger.api.model import Json, format_time
from devledger.api.reasons import InventoryReason
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.reactions.charges import EVICTION_WINDOW, NO_RESOURCE, Charge, StoredCharges
from devledger.reactions.event import refer_to_inventory
from devledger.reactions.facts import NodeFacts
from devledger.reactions.reaction import Action, Disruption, DisruptionKind
from devledger.reactions.state import ClusterState
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)

_MIN_NODES = 1
_MIN_DEVICES = 3
_EXHAUSTION_VALID_SECONDS = 1
"""For how long a limit that was found used up refuses without a new count. A count reads the entire fleet, and in a
false alarm every node asks at every sweep.
"""
_UNLISTED_DEVICE = ""
"""Stands in for the ID of a missing device that the inventory does not list."""


class Limit(NamedTuple):
    """One of the two limits of a resource."""

    resource: str
    counts_devices: bool
    """Otherwise it counts tainted nodes."""


class BlockedDisruption(NamedTuple):
    """A disruption that the budget holds back. The fields are the labels of `devledger_disruption_blocked`."""

    node: str
    device: str
    reaction: str


class _Exhaustion(NamedTuple):
    """Says that a limit was found used up."""

    spent: set[Charge]
    valid_until: float
    """On the monotonic clock."""


@dataclass(slots=True)
class _Request:
    """The outcome of what one reaction last asked to disrupt on one node."""

    granted: set[Charge] = field(default_factory=set)
    """What the request has spent, which the caches may not show yet."""
    blocked_devices: set[str] = field(default_factory=set)
    """The devices whose disruptions are held back."""
    warned_fingerprint: str | None = None
    """The node's fingerprint at the last warning. The warning is repeated only once the hardware has changed."""


def compute_budget_size(setting: str, total: int, minimum: int) -> int:
    """Applies `--disruption-budget` to a total of nodes or devices. A percentage above zero allows the minimum."""
    if not setting.endswith("%"):
        return int(setting)
    percent = int(setting.removesuffix("%"))
    if percent == 0:
        return 0
    return max(minimum, total * percent // 100)


def _find_limit(disruption: Disruption) -> Limit:
    return Limit(disruption.resource or NO_RESOURCE, counts_devices=disruption.kind is not DisruptionKind.TAINT)


def _build_charges(node_name: str, disruption: Disruption) -> set[Charge]:
    limit = _find_limit(disruption)
    if limit.counts_devices:
        return {Charge(node_name, limit.resource, device) for device in disruption.devices}
    return {Charge(node_name, limit.resource)}


class Budget:
    def __init__(self, client: Client, state: ClusterState, setting: str, clock: Clock) -> None:
        self.stored_charges = StoredCharges(state)
        self.blocked_listeners: list[Callable[[str, str], None]] = []
        """Each gets the names of a reaction and a node whenever what is held back for the two has changed."""
        self._client = client
        self._state = state
        self._setting = setting
        self._clock = clock
        self._requests_by_node: dict[str, dict[str, _Request]] = {}
        """The inner keys are the names of reactions."""
        self._exhaustion_by_limit: dict[Limit, _Exhaustion] = {}

    def compute_size(self, limit: Limit) -> int:
        """Returns how many devices or nodes may count against the limit."""
        if limit.counts_devices:
            return compute_budget_size(self._setting, self.stored_charges.count_devices(limit.resource), _MIN_DEVICES)
        return self.node_limit

    @property
    def node_limit(self) -> int:
        """How many nodes of each resource may be tainted."""
        return compute_budget_size(self._setting, len(self._state.nodes), _MIN_NODES)

    def collect_charges(self) -> defaultdict[Limit, set[Charge]]:
        """Returns what counts against each limit."""
        charges = list(self.stored_charges.list_charges(self._clock.now()))
        for requests in self._requests_by_node.values():
            for request in requests.values():
                charges.extend(request.granted)
        charges_by_limit = defaultdict(set)
        for charge in charges:
            charges_by_limit[Limit(charge.resource, counts_devices=charge.device is not None)].add(charge)
        return charges_by_limit

    def list_blocked(self, node_name: str | None = None) -> Iterator[BlockedDisruption]:
        """Lists the disruptions that are held back on one node, or on all."""
        for name in [node_name] if node_name else self._requests_by_node:
            for reaction_name, request in self._requests_by_node.get(name, {}).items():
                for device in sorted(request.blocked_devices):
                    yield BlockedDisruption(name, device, reaction_name)

    def forget_exhaustion(self) -> None:
        """Has the next request count anew, so that it sees any room that has been made."""
        self._exhaustion_by_limit.clear()

    def forget_request(self, reaction_name: str, node_name: str) -> None:
        """Drops what the reaction was granted or refused on the node. What it did in the cluster still counts."""
        requests = self._requests_by_node.get(node_name, {})
        request = requests.pop(reaction_name, None)
        if not requests:
            self._requests_by_node.pop(node_name, None)
        if request and request.granted:
            self.forget_exhaustion()
        if request and request.blocked_devices:
            self._announce_blocked(reaction_name, node_name)

    async def admit(
        self, reaction_name: str, node: NodeFacts, actions: Sequence[Action], queued_behind: Sequence[Action] = ()
    ) -> list[Action]:
        """Returns the actions that may go ahead, and charges the budget for them.

        This replaces the reaction's previous request for the node. An action that disrupts nothing is always admitted.
        `queued_behind` are the actions that must wait if one of these does, and so count as held back with it.
        """
        disruptions = [action.disruption for action in actions if action.disruption]
        if not disruptions:
            self.forget_request(reaction_name, node.name)
            return list(actions)

        # Nothing is awaited between counting and recording, so two nodes cannot both take the last place.
        granted = self._select_affordable(node.name, disruptions)
        refused = [disruption for disruption in disruptions if disruption not in granted]
        blocked = list(refused)
        if refused:
            blocked += [action.disruption for action in queued_behind if action.disruption]
        request = self._record_request(reaction_name, node.name, granted, blocked)

        if refused and request.warned_fingerprint != node.status.fingerprint:
            await self._warn_of_exhaustion(node, _find_limit(refused[0]))
            request.warned_fingerprint = node.status.fingerprint
        await self._record_evictions(node, granted)
        return [action for action in actions if not action.disruption or action.disruption in granted]

    def _select_affordable(self, node_name: str, disruptions: Sequence[Disruption]) -> list[Disruption]:
        """Returns the disruptions whose limit has room, or counts them already.

        One free place is enough to evict a pod with several failed devices. It might never fit otherwise.
        """
        if all(self._is_known_to_exceed(node_name, disruption) for disruption in disruptions):
            return []
        self.forget_exhaustion()
        charges_by_limit = self.collect_charges()
        size_by_limit = {limit: self.compute_size(limit) for limit in set(map(_find_limit, disruptions))}
        affordable = []
        for disruption in disruptions:
            limit = _find_limit(disruption)
            spent = charges_by_limit[limit]
            wanted = _build_charges(node_name, disruption)
            if wanted <= spent or len(spent) < size_by_limit[limit]:
                spent.update(wanted)
                affordable.append(disruption)
            else:
                valid_until = self._clock.monotonic() + _EXHAUSTION_VALID_SECONDS
                self._exhaustion_by_limit[limit] = _Exhaustion(spent, valid_until)
        return affordable

    def _is_known_to_exceed(self, node_name: str, disruption: Disruption) -> bool:
        exhaustion = self._exhaustion_by_limit.get(_find_limit(disruption))
        if exhaustion is None or self._clock.monotonic() >= exhaustion.valid_until:
            return False
        return not _build_charges(node_name, disruption) <= exhaustion.spent

    def _record_request(
        self, reaction_name: str, node_name: str, granted: Iterable[Disruption], blocked: Iterable[Disruption]
    ) -> _Request:
        request = self._requests_by_node.setdefault(node_name, {}).setdefault(reaction_name, _Request())
        request.granted = set()
        for disruption in granted:
            request.granted.update(_build_charges(node_name, disruption))

        blocked_devices: set[str] = set()
        for disruption in blocked:
            blocked_devices.update(disruption.devices or [_UNLISTED_DEVICE])
        if blocked_devices != request.blocked_devices:
            request.blocked_devices = blocked_devices
            self._announce_blocked(reaction_name, node_name)
        return request

    def _announce_blocked(self, reaction_name: str, node_name: str) -> None:
        for listener in self.blocked_listeners:
            listener(reaction_name, node_name)

    async def _record_evictions(self, node: NodeFacts, granted: Iterable[Disruption]) -> None:
        """Writes the time to the inventory before the evictions, so that a leader's crash cannot leave one uncounted.

        A time is renewed only after half the window, so an eviction that is tried again and again costs few writes.
        The same write removes the entries that have expired.
        """
        present = self._clock.now()
        new_times: Json = {}
        for disruption in granted:
            if disruption.kind is not DisruptionKind.EVICTION:
                continue
            for charge in _build_charges(node.name, disruption):
                recorded_time = node.status.evicted_for.get(charge.eviction_key)
                if recorded_time is None or present - recorded_time > EVICTION_WINDOW / 2:
                    new_times[charge.eviction_key] = format_time(present)
        if new_times:
            expired = {key: None for key, time in node.status.evicted_for.items() if present - time > EVICTION_WINDOW}
            await self._state.patch_status(node, {"evictedFor": expired | new_times})

    async def _warn_of_exhaustion(self, node: NodeFacts, limit: Limit) -> None:
        size = self.compute_size(limit)
        if limit.counts_devices:
            message = f"not evicting or cordoning here: the budget of {size} disrupted devices is used up"
        else:
            message = f"not tainting this node: the budget of {size} tainted nodes is used up"
        if limit.resource != NO_RESOURCE:
            message += f" for {limit.resource}"
        log.warning("%s: %s", node.name, message)
        # The Event's name follows from the node's last change, so there is at most one such Event for each change.
        last_sequence = max((change.sequence for change in node.status.changes), default=None)
        event = events.Event(InventoryReason.BUDGET_EXCEEDED, message, str(last_sequence), warning=True)
        await events.post(self._client, refer_to_inventory(node), event)
