"""Keeps the data of the Fleet view up to date, and sends each browser the nodes that it does not have yet.

Each node is parsed when its inventory changes, and is then kept only as encoded JSON. During the first list, the nodes
of one page are built while the API server prepares the next, and the browser fetches them as they become ready. So the
fleet is on the screen soon after the list has ended.
"""

import asyncio
from typing import NamedTuple

import orjson

from devledger.api.kinds import DeviceInventory
from devledger.api.model import Json
from devledger.cluster import kinds
from devledger.cluster.errors import ApiError, ForbiddenError
from devledger.queries.census import Census, Scope, build_brief_census
from devledger.web.device_names import DeviceNameIndex
from devledger.web.device_notes import RunningTests, read_running_tests
from devledger.web.fleet import build_fleet, read_fleet
from devledger.web.mirror import Mirror, WatchedKind, decompress
from devledger.web.troubles import describe_error

NO_REVISION = -1
"""A revision before all others, so that every node has changed since."""

_LOADING_PAUSE_SECONDS = 0.02
_REFRESH_PAUSE_SECONDS = 0.2
_TENANT_PAUSE_SECONDS = 1  # Any change makes a tenant's page read all its bindings again.
_RETRY_PAUSE_SECONDS = 1


class _EncodedNode(NamedTuple):
    revision: int
    """The revision at which the node last changed."""
    json: bytes | None
    """None if the node is gone. The entry stays, so that every browser learns of the removal."""


class LiveFleet:
    """Its owner starts `run` as a task, and ends it by cancelling that task."""

    def __init__(self, mirror: Mirror, scope: Scope) -> None:
        self.device_names: DeviceNameIndex | None = None
        """The index of all inventories. It is None until they are read, and for a user who may not read them."""
        self._mirror = mirror
        self._scope = scope
        self._revision = 0
        """It rises with each change in the cluster, so that the browser also knows when to ask about the past again."""
        self._general_fields: Json = {"loaded": False}
        self._nodes: dict[str, _EncodedNode] = {}
        self._cordoned_nodes: set[str] = set()
        """The nodes that have a cordoned device. The cordons are read only if there is one."""
        self._tests: RunningTests = {}
        self._error: ApiError | None = None

    def list_changes_since(self, revision: int) -> Json:
        """Returns the nodes that have changed after the revision, and the names of those that are gone."""
        changed = []
        gone = []
        for name, node in self._nodes.items():
            if node.revision <= revision:
                continue
            if node.json:
                changed.append(orjson.Fragment(node.json))
            else:
                gone.append(name)
        error = self._error or self._mirror.find_watch_error()
        return self._general_fields | {
            "origin": self._mirror.client.identity.endpoint.server,
            "revision": self._revision,
            "nodes": changed,
            "gone": gone,
            "trouble": describe_error(error) if error else None,
        }

    async def run(self) -> None:
        refreshed_at_revision = None
        while True:
            mirror_revision = self._mirror.revision
            try:
                if mirror_revision != refreshed_at_revision:
                    await self._refresh()
            except ApiError as error:
                self._error = error
                await asyncio.sleep(_RETRY_PAUSE_SECONDS)
            else:
                self._error = None
                refreshed_at_revision = mirror_revision
                await asyncio.sleep(_REFRESH_PAUSE_SECONDS if self.device_names else _TENANT_PAUSE_SECONDS)

    async def _refresh(self) -> None:
        try:
            inventories = await self._mirror.watch_kind(kinds.INVENTORIES)
        except ForbiddenError:
            await self._rebuild_from_bindings()
        else:
            self._error = None
            if self.device_names is None:
                await self._load_inventories(inventories)
            else:
                await self._rebuild_changed_nodes(inventories, self.device_names)
                await self._rebuild_nodes_with_changed_tests(inventories, self.device_names)
        self._revision += 1

    async def _load_inventories(self, inventories: WatchedKind) -> None:
        index = DeviceNameIndex()
        is_complete = False
        while not is_complete:
            await asyncio.sleep(_LOADING_PAUSE_SECONDS)
            is_complete = inventories.watch.synced.is_set()
            await self._rebuild_changed_nodes(inventories, index)
        await self._rebuild_nodes_with_changed_tests(inventories, index)
        self.device_names = index
        self._general_fields = build_fleet(Census(), self._scope)

    async def _rebuild_changed_nodes(self, inventories: WatchedKind, index: DeviceNameIndex) -> None:
        for name in sorted(self._mirror.take_changed_nodes()):
            await self._rebuild_node(name, inventories, index)

    async def _rebuild_nodes_with_changed_tests(self, inventories: WatchedKind, index: DeviceNameIndex) -> None:
        tests = await read_running_tests(self._mirror.create_reader()) if self._cordoned_nodes else {}
        started_or_ended = tests.items() ^ self._tests.items()
        self._tests = tests
        for name in {test.node for _, test in started_or_ended}:
            await self._rebuild_node(name, inventories, index)

    async def _rebuild_node(self, name: str, inventories: WatchedKind, index: DeviceNameIndex) -> None:
        reader = self._mirror.create_reader()
        inventory = None
        if compressed := inventories.cache.items.get(name):
            inventory = reader.parse(DeviceInventory, kinds.INVENTORIES, await decompress(compressed))
        census = build_brief_census(inventory) if inventory else Census(gaps=reader.gaps)
        index.update_node(name, census)
        if any(row.cordon for _, row in census.devices):
            self._cordoned_nodes.add(name)
        else:
            self._cordoned_nodes.discard(name)
        nodes = build_fleet(census, self._scope, name, self._tests)["nodes"]
        self._store_node(name, nodes[0] if nodes else None)

    async def _rebuild_from_bindings(self) -> None:
        """A tenant's bindings are not grouped by node, so all of them are read again."""
        fleet = await read_fleet(self._mirror.create_reader(), self._scope)
        node_by_name = {node["name"]: node for node in fleet.pop("nodes")}
        for name in self._nodes.keys() | node_by_name.keys():
            self._store_node(name, node_by_name.get(name))
        self._general_fields = fleet

    def _store_node(self, name: str, node: Json | None) -> None:
        # orjson's result keeps the spare room of its buffer, so it is copied.
        encoded = bytes(memoryview(orjson.dumps(node))) if node else None
        previous = self._nodes.get(name)
        if previous is None or previous.json != encoded:
            self._revision += 1
            self._nodes[name] = _EncodedNode(self._revision, encoded)
