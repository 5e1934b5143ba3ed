"""Reads the past that the cluster's own objects tell: histories and inventories, or for a tenant its bindings."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from devledger.api import limits
from devledger.api.core import Pod
from devledger.api.kinds import DeviceBinding, DeviceHistory, DeviceInventory
from devledger.api.model import Model
from devledger.api.status import Assignment, InventoryStatus
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.devices.identity import is_unique
from devledger.history.bindings import assignments_of
from devledger.history.filters import Filter
from devledger.history.outcomes import Outcome
from devledger.history.recent import Recent
from devledger.queries.census import Census, gaps_of
from devledger.queries.matching import Matches
from devledger.queries.query import Gap, Lack
from devledger.queries.reader import Reader

M = TypeVar("M", bound=Model)

# An inventory leaves out whole pods, so a full one may stop somewhat short of its limits.
_NEARLY = 0.8


@dataclass
class Reading:
    """The tier of the nodes' histories, with what else was learnt while it was read."""

    tier: Recent
    census: Census = field(default_factory=Census)
    """Every device that is listed or was held, and what could not be read. The records are in `tier`."""

    @classmethod
    def of(cls, wanted: Filter) -> "Reading":
        """It keeps the holds of all devices, since the user's name for a device has yet to be resolved."""
        return cls(Recent(wanted.replace(devices=())))

    def add(self, node: str, histories: Sequence[DeviceHistory], inventory: DeviceInventory | None) -> None:
        """Adds all that is known of one node."""
        status = inventory.status if inventory else InventoryStatus()
        recorded = [hold for history in histories for hold in history.holds]
        assignments = status.assignments
        if inventory and status.why_unready:
            self.census.gaps += gaps_of(inventory)
            # A silent node's inventory still shows the pods that were given up for lost.
            lost_pods = {hold.pod_uid for hold in recorded if hold.outcome == Outcome.NODE_LOST}
            assignments = [assignment for assignment in assignments if assignment.pod_uid not in lost_pods]
        if inventory:
            self.census.statuses[node] = status.replace(assignments=[], changes=[])
        self.census.devices += [(node, row) for row in status.devices]
        self.census.note_held_devices(node, [*assignments, *recorded])
        self.tier.add(node, histories, assignments, status.devices, status.changes)

    def add_beside(self, census: Census, histories: Mapping[str, DeviceHistory], nodes: Iterable[str]) -> None:
        """Adds histories whose inventories the census has already. `nodes` are those that ought to have a history."""
        for node in sorted(histories.keys() | nodes):
            history, status = histories.get(node), census.statuses.get(node)
            self.census.gaps += shortfall(node, history, status)
            if history:
                self.census.note_held_devices(node, history.holds)
                self.tier.add(node, [history], rows=status.devices if status else ())


def shortfall(node: str, history: DeviceHistory | None, status: InventoryStatus | None) -> Iterator[Gap]:
    """What a node's history lacks that it cannot say itself."""
    if history is None:
        yield Gap(Lack.HISTORY_SHORT, f"{node} has no history, so pods that were deleted may be missing.", node)
    elif status and _is_behind(history, status):
        message = f"So many pods have just ended on {node} that some may be missing. Ask again in a minute."
        yield Gap(Lack.HISTORY_SHORT, message, node)


def _is_behind(history: DeviceHistory, status: InventoryStatus) -> bool:
    """Whether the inventory is full of ended holds, and the history has none of them yet."""
    ended = {one.pod_uid for one in status.assignments if one.ended_at}
    sizes = [len(one.devices) for one in status.assignments if one.ended_at]
    full = len(sizes) > _NEARLY * limits.ENDED_ASSIGNMENTS or sum(sizes) > _NEARLY * limits.IDS_SHOWN_PER_NODE
    return full and not any(hold.pod_uid in ended for hold in history.holds)


async def _concerned(
    cluster: Reader, model: type[M], kind: kinds.Kind, wanted: Filter, nodes: Container[str] = ()
) -> AsyncIterator[M]:
    """For one card, only the objects that have its UUID are parsed, and those of `nodes`."""
    if wanted.node:
        if one := await cluster.get(model, kind, wanted.node):
            yield one
        return
    trace = wanted.devices[0] if len(wanted.devices) == 1 and is_unique(wanted.devices[0]) else None
    async for item in cluster.items(kind):
        promising = trace is None or item["metadata"]["name"] in nodes or trace in json.dumps(item)
        if promising and (one := cluster.parse(model, kind, item)):
            yield one


async def read_nodes(cluster: Reader, wanted: Filter) -> Reading:
    """Raises ForbiddenError where the user may read neither inventories nor histories."""
    reading, inventories = Reading.of(wanted), dict[str, DeviceInventory]()
    gaps = reading.census.gaps
    # An ended hold leaves the inventory once the history has it. In this order, none slips between the two.
    try:
        async for inventory in _concerned(cluster, DeviceInventory, kinds.INVENTORIES, wanted):
            inventories[inventory.metadata.name] = inventory
    except ForbiddenError:
        gaps.append(Gap(Lack.FORBIDDEN, "You may not list deviceinventories, so the latest holds are missing."))
    refused = bool(gaps)
    try:
        async for history in _concerned(cluster, DeviceHistory, kinds.HISTORIES, wanted, inventories):
            known = inventories.pop(node := history.metadata.name, None)
            reading.add(node, [history], known)
            gaps += shortfall(node, history, known.status if known else None)
        gaps += (
            gap for node, one in inventories.items() if one.status.resources for gap in shortfall(node, None, None)
        )
    except ForbiddenError:
        if refused:
            raise
        gaps.append(Gap(Lack.FORBIDDEN, "You may not list devicehistories, so pods that were deleted are missing."))
    for node, inventory in inventories.items():
        reading.add(node, [], inventory)
    return reading


async def read_bindings(cluster: Reader, wanted: Filter) -> Reading:
    reading, by_node = Reading.of(wanted), defaultdict[str, list[Assignment]](list)
    bindings = [one async for one in cluster.read(DeviceBinding, kinds.BINDINGS, wanted.namespace)]
    pods: dict[str, Pod] = {}
    with cluster.optional("You may not list pods, so their owners are not known."):
        pods = {pod.uid: pod async for pod in cluster.read(Pod, kinds.PODS, wanted.namespace)}
    for binding in bindings:
        by_node[binding.spec.node_name or ""] += assignments_of(binding, pods.get(binding.spec.pod_uid))
    for node, assignments in by_node.items():
        reading.census.note_held_devices(node, assignments)
        reading.tier.add(node, [], assignments)
    message = "You may not list devicehistories, so pods that were deleted are missing. The archive would tell of them."
    reading.census.gaps.append(Gap(Lack.FORBIDDEN, message))
    return reading


async def read_histories_of_device(
    cluster: Reader, wanted: Filter, census: Census, query: str, matches: Matches
) -> Reading | None:
    """Reads the histories that may tell of one device. The result is None if the user may not read histories.

    A card may have been in another node, so every history is listed. Parsing one is slow, so only those are parsed that
    are of a node with a match, or that have one of the device's names somewhere in their holds.
    """
    nodes = {name.node for name in matches}
    traces = {query.partition("/")[2] or query}
    if len(nodes) == 1:  # Where many nodes have a device of this name, the name is not about one card.
        traces.update(serial for match in matches.values() for serial in match.serials)
    json_traces = [json.dumps(trace)[1:-1].lower() for trace in traces]

    histories = {}
    try:
        async for item in cluster.items(kinds.HISTORIES):
            node = item["metadata"]["name"]
            if node not in nodes:
                holds_text = json.dumps(item.get("holds")).lower()
                if not any(trace in holds_text for trace in json_traces):
                    continue
            if history := cluster.parse(DeviceHistory, kinds.HISTORIES, item):
                histories[node] = history
    except ForbiddenError:
        return None
    reading = Reading.of(wanted)
    reading.add_beside(census, histories, nodes)
    return reading
