"""Reads the recent past from the cluster's own objects, for when there is no archive.

A node's inventory has its running holds and those that have just ended, and its DeviceHistory has the older ones. Both
are loaded into an in-memory tier. A tenant may read neither, so its bindings are loaded instead.
"""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from devledger.api import limits, names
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
from devledger.history.recent import RecentTier
from devledger.history.use_activity import stop_idle_counts
from devledger.queries.census import Census, find_not_ready_gaps
from devledger.queries.matching import Matches
from devledger.queries.query import Gap, GapReason
from devledger.queries.reader import Reader

M = TypeVar("M", bound=Model)

# An inventory drops all of a pod's assignments at once, so a full one may be somewhat below its limits.
_NEARLY_FULL = 0.8


@dataclass
class LoadedHistories:
    """An in-memory tier, with the devices and the gaps that were found while it was loaded."""

    tier: RecentTier
    census: Census = field(default_factory=Census)
    """Every device that is listed or was held, and what could not be read. The records are in `tier`."""

    @classmethod
    def for_filter(cls, wanted: Filter) -> "LoadedHistories":
        """Returns an empty one. It will keep all devices' holds, since the user's name for a device is not resolved."""
        return cls(RecentTier(wanted.replace(devices=())))

    def add(self, node: str, histories: Sequence[DeviceHistory], inventory: DeviceInventory | None) -> None:
        """Adds all that is known of one node."""
        status = inventory.status if inventory else InventoryStatus()
        recorded = [hold for history in histories for hold in history.holds]
        assignments = stop_idle_counts(status.assignments, status)
        if inventory and status.unready_reason:
            self.census.gaps += find_not_ready_gaps(inventory)
            # A silent node's inventory still shows the pods that were given up for lost.
            lost_pods = {hold.pod_uid for hold in recorded if hold.outcome == Outcome.NODE_LOST}
            assignments = [assignment for assignment in assignments if assignment.pod_uid not in lost_pods]
        if inventory:
            self.census.statuses[node] = status.replace(assignments=[], changes=[])
        self.census.devices += [(node, row) for row in status.devices]
        self.census.note_held_devices(node, [*assignments, *recorded])
        self.tier.add(node, histories, assignments, status.devices, status.changes)

    def add_histories(self, census: Census, histories: Mapping[str, DeviceHistory], nodes: Iterable[str]) -> None:
        """Adds histories whose inventories are in `census` already. Each of `nodes` that has no history gets a gap."""
        for node in sorted(histories.keys() | nodes):
            history = histories.get(node)
            status = census.statuses.get(node)
            self.census.gaps += _find_history_gaps(node, history, status)
            if history:
                self.census.note_held_devices(node, history.holds)
                self.tier.add(node, [history], rows=status.devices if status else ())


def _find_history_gaps(node: str, history: DeviceHistory | None, status: InventoryStatus | None) -> Iterator[Gap]:
    """Yields the gaps that a history cannot report itself: that it does not exist, or lags behind the inventory."""
    if history is None:
        yield Gap(GapReason.HISTORY_SHORT, f"{node} has no history, so pods that were deleted may be missing.", node)
    elif status and _is_history_behind(history, status):
        message = f"So many pods have just ended on {node} that some may be missing. Ask again in a minute."
        yield Gap(GapReason.HISTORY_SHORT, message, node)


def _is_history_behind(history: DeviceHistory, status: InventoryStatus) -> bool:
    """Returns whether the inventory is full of ended holds, of which the history has none yet.

    The inventory may then have dropped holds that are in neither object at the moment.
    """
    ended = [assignment for assignment in status.assignments if assignment.ended_at]
    id_count = sum(len(assignment.devices) for assignment in ended)
    is_full = (
        len(ended) > _NEARLY_FULL * limits.ENDED_ASSIGNMENTS or id_count > _NEARLY_FULL * limits.IDS_SHOWN_PER_NODE
    )
    ended_pods = {assignment.pod_uid for assignment in ended}
    return is_full and not any(hold.pod_uid in ended_pods for hold in history.holds)


async def _read_relevant_objects(
    cluster: Reader, model: type[M], kind: kinds.Kind, wanted: Filter, nodes: Container[str] = ()
) -> AsyncIterator[M]:
    """Yields the inventories or histories that may matter to the filter.

    Parsing is slow. So if the filter names one device by a globally unique ID, only the objects that contain that ID
    are parsed, and those of `nodes`.
    """
    if wanted.node:
        if parsed := await cluster.get(model, kind, wanted.node):
            yield parsed
        return
    unique_id = None
    if len(wanted.devices) == 1 and is_unique(wanted.devices[0]):
        unique_id = wanted.devices[0]
    async for item in cluster.items(kind):
        if unique_id is not None and item["metadata"]["name"] not in nodes and unique_id not in json.dumps(item):
            continue
        if parsed := cluster.parse(model, kind, item):
            yield parsed


async def _read_relevant_histories(
    cluster: Reader, wanted: Filter, nodes: Iterable[str]
) -> AsyncIterator[DeviceHistory]:
    """Yields the histories that may matter to the filter. The one that stands for the expired histories always does."""
    always_read = {*nodes, names.EXPIRED_HISTORIES}
    async for history in _read_relevant_objects(cluster, DeviceHistory, kinds.HISTORIES, wanted, always_read):
        yield history
    if wanted.node:
        expired = await cluster.get(DeviceHistory, kinds.HISTORIES, names.EXPIRED_HISTORIES)
        if expired:
            yield expired


async def load_from_nodes(cluster: Reader, wanted: Filter) -> LoadedHistories:
    """Loads the inventories and the histories. Raises ForbiddenError if the user may read neither."""
    loaded = LoadedHistories.for_filter(wanted)
    gaps = loaded.census.gaps

    # An ended hold leaves the inventory once the history has it. Reading the inventories first ensures that a hold
    # which moves in the meantime is seen in at least one of them.
    inventories: dict[str, DeviceInventory] = {}
    may_read_inventories = True
    try:
        async for listed in _read_relevant_objects(cluster, DeviceInventory, kinds.INVENTORIES, wanted):
            inventories[listed.metadata.name] = listed
    except ForbiddenError:
        may_read_inventories = False
        gaps.append(Gap(GapReason.FORBIDDEN, "You may not list deviceinventories, so the latest holds are missing."))

    try:
        async for history in _read_relevant_histories(cluster, wanted, inventories):
            node = history.metadata.name
            inventory = inventories.pop(node, None)
            loaded.add(node, [history], inventory)
            gaps += _find_history_gaps(node, history, inventory.status if inventory else None)
        # The inventories that are left have no history. That matters only on a node with devices.
        for node, inventory in inventories.items():
            if inventory.status.resources:
                gaps += _find_history_gaps(node, None, None)
    except ForbiddenError:
        if not may_read_inventories:
            raise
        gaps.append(
            Gap(GapReason.FORBIDDEN, "You may not list devicehistories, so pods that were deleted are missing.")
        )

    for node, inventory in inventories.items():
        loaded.add(node, [], inventory)
    return loaded


async def read_assignments_of_bindings(cluster: Reader, namespace: str | None) -> dict[str, list[Assignment]]:
    """Returns what the bindings of that namespace, or of all, show on each node."""
    bindings = [binding async for binding in cluster.read(DeviceBinding, kinds.BINDINGS, namespace)]
    pod_by_uid: dict[str, Pod] = {}
    with cluster.gap_if_forbidden("You may not list pods, so their owners are not known."):
        pod_by_uid = {pod.uid: pod async for pod in cluster.read(Pod, kinds.PODS, namespace)}

    assignments_by_node: defaultdict[str, list[Assignment]] = defaultdict(list)
    for binding in bindings:
        pod = pod_by_uid.get(binding.spec.pod_uid)
        assignments_by_node[binding.spec.node_name or ""] += assignments_of(binding, pod)
    return assignments_by_node


async def load_from_bindings(cluster: Reader, wanted: Filter) -> LoadedHistories:
    """Loads a tenant's bindings. A binding is deleted with its pod, so they cover only the pods that still exist."""
    assignments_by_node = await read_assignments_of_bindings(cluster, wanted.namespace)
    loaded = LoadedHistories.for_filter(wanted)
    for node, assignments in assignments_by_node.items():
        loaded.census.note_held_devices(node, assignments)
        loaded.tier.add(node, [], assignments)
    message = "You may not list devicehistories, so pods that were deleted are missing. The archive can show them."
    loaded.census.gaps.append(Gap(GapReason.FORBIDDEN, message))
    return loaded


async def read_histories_of_device(
    cluster: Reader, wanted: Filter, census: Census, query: str, matches: Matches
) -> LoadedHistories | None:
    """Reads the histories that may mention one device. The result is None if the user may not read histories.

    A card may have been in another node, so every history is listed. Parsing one is slow, so only those are parsed that
    are of a node with a match, or that have one of the device's names somewhere in their holds.
    """
    nodes = {name.node for name in matches}
    device_names = {query.partition("/")[2] or query}
    if len(nodes) == 1:  # Where many nodes have a device of this name, the name is not about one card.
        device_names.update(serial for match in matches.values() for serial in match.serials)
    # The names are searched for in JSON text, so they are escaped as JSON, without the quotes.
    needles = [json.dumps(name)[1:-1].lower() for name in device_names]

    histories = {}
    try:
        async for item in cluster.items(kinds.HISTORIES):
            node = item["metadata"]["name"]
            if node not in nodes and node != names.EXPIRED_HISTORIES:
                holds_text = json.dumps(item.get("holds")).lower()
                if not any(needle in holds_text for needle in needles):
                    continue
            if history := cluster.parse(DeviceHistory, kinds.HISTORIES, item):
                histories[node] = history
    except ForbiddenError:
        return None
    loaded = LoadedHistories.for_filter(wanted)
    loaded.add_histories(census, histories, nodes)
    return loaded
