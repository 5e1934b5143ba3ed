"""The data of the Fleet view: the answer of `devledger devices`, grouped by node.

The browser polls with the last revision that it has seen, and `LiveFleet` sends only the nodes that have changed since.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import orjson

from devledger.api.model import Json
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.queries.census import Census, Scope, read_census
from devledger.queries.devices import Devices, ListedDevice
from devledger.queries.reader import Reader
from devledger.web.answers import gap_to_json
from devledger.web.mirror import Mirror

NO_REVISION = -1
"""A revision before all others, so that every node has changed since."""

_HOLDER_FIELDS = {"namespace", "pod", "memory_mib"}
# The page does not show these, and in a large fleet they would be much of the response.
_OMITTED_DEVICE_FIELDS = {
    "hardware_id",
    "source",
    "attributes",
    "paths",
    "vendor",
    "type",
    "index",
    "minor",
    "numa_node",
    "pci_bus_id",
}


def _device_to_json(row: ListedDevice) -> Json:
    holders = [holder.model_dump(include=_HOLDER_FIELDS, exclude_none=True) for holder in row.holders]
    device = row.device.model_dump(mode="json", exclude=_OMITTED_DEVICE_FIELDS, exclude_defaults=True)
    return device | {"memoryMiB": row.memory_mib, "holders": holders}


def build_fleet(census: Census, scope: Scope, node: str | None = None) -> Json:
    """Returns the Fleet view's data for all nodes of the census, or only for `node`."""
    # One namespace's bindings cannot show that a device is idle, so then only the devices that it holds are listed.
    namespace = census.namespace or scope.only_namespace
    answer = Devices(node, Scope(namespace)).answer_from_census(census)

    nodes: defaultdict[str | None, Json] = defaultdict(lambda: {"devices": [], "gaps": []})
    for row in answer.rows:
        nodes[row.node]["devices"].append(_device_to_json(row))
    general_gaps = []
    for gap in answer.gaps:
        node_name = gap.node or node
        if node_name is None:
            general_gaps.append(gap_to_json(gap))
        else:
            nodes[node_name]["gaps"].append(gap_to_json(gap))
    return {
        "loaded": True,
        "namespace": namespace,
        "gaps": general_gaps,
        "nodes": [{"name": name, **contents} for name, contents in nodes.items()],
    }


async def read_fleet(cluster: Reader, scope: Scope, node: str | None = None) -> Json:
    """Reads the Fleet view's data from the cluster, and adds the API server's address."""
    census = await read_census(cluster, scope, node)
    census.gaps += cluster.gaps
    return build_fleet(census, scope, node) | {"origin": cluster.client.identity.endpoint.server}


class _EncodedNode(NamedTuple):
    revision: int
    """The mirror's revision when the node was last read."""
    json: bytes | None
    """None if the node is gone. The entry stays, so that every browser learns of the removal."""


class LiveFleet:
    """Keeps each node's data as encoded JSON, and rebuilds only the nodes whose inventories have changed."""

    def __init__(self, mirror: Mirror, scope: Scope) -> None:
        self._mirror = mirror
        self._scope = scope
        self._revision = NO_REVISION
        self._general_fields: Json = {}
        """The fields of the answer other than `nodes`. It is empty if the next refresh must read all nodes."""
        self._nodes: dict[str, _EncodedNode] = {}
        self._refresh_lock = asyncio.Lock()

    async def read_changes_since(self, revision: int) -> Json:
        """Returns the nodes that have changed after the revision, and the names of those that are gone."""
        async with self._refresh_lock:
            if self._revision != self._mirror.revision:
                await self._refresh()

        changed = []
        gone = []
        for name, node in self._nodes.items():
            if node.revision <= revision:
                continue
            if node.json:
                changed.append(orjson.Fragment(node.json))
            else:
                gone.append(name)
        return self._general_fields | {"revision": self._revision, "nodes": changed, "gone": gone}

    async def _refresh(self) -> None:
        inventories = None
        with suppress(ForbiddenError):  # A tenant's view comes from bindings, and is always read in full.
            inventories = await self._mirror.read_objects(kinds.INVENTORIES)
        revision = self._mirror.revision
        changed_nodes = self._mirror.take_changed_nodes()

        # The fields stay empty until the end, so if this fails or is cancelled halfway, the next refresh reads all.
        general_fields = self._general_fields
        self._general_fields = {}
        if inventories and general_fields:
            for node in changed_nodes:
                general_fields = await self._read_nodes(revision, node)
        else:
            general_fields = await self._read_nodes(revision, None)
        self._general_fields = general_fields
        self._revision = revision

    async def _read_nodes(self, revision: int, only_node: str | None) -> Json:
        """Reads and stores one node, or all if `only_node` is None. It returns the other fields of the answer."""
        fleet = await read_fleet(self._mirror.create_reader(), self._scope, only_node)
        json_by_name = {node["name"]: orjson.dumps(node) for node in fleet.pop("nodes")}
        names = {only_node} if only_node else {*self._nodes, *json_by_name}
        for name in names:
            self._nodes[name] = _EncodedNode(revision, json_by_name.get(name))
        return fleet
