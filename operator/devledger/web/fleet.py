"""The answer of `devices`, node by node, so that a browser is sent only the nodes that have changed."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import orjson

from devledger.api.model import Json
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.queries.census import Census, Scope, take
from devledger.queries.devices import Devices, Listed
from devledger.queries.reader import Reader
from devledger.web.mirror import Mirror

_UNSHOWN = {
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


def _device(row: Listed) -> Json:
    holders = [one.model_dump(include={"namespace", "pod", "memory_mib"}, exclude_none=True) for one in row.holders]
    shown = row.device.model_dump(mode="json", exclude=_UNSHOWN, exclude_defaults=True)
    return shown | {"memoryMiB": row.memory_mib, "holders": holders}


def of_census(census: Census, scope: Scope, node: str | None = None) -> Json:
    # One namespace's bindings cannot tell that a device is idle, so then only those that it holds are shown.
    namespace = census.namespace or scope.only
    answer = Devices(node, Scope(namespace)).among(census)
    nodes: defaultdict[str | None, Json] = defaultdict(lambda: {"devices": [], "gaps": []})
    for row in answer.rows:
        nodes[row.node]["devices"].append(_device(row))
    for gap in answer.gaps:
        nodes[gap.node or node]["gaps"].append(gap)
    return {
        "loaded": True,
        "namespace": namespace,
        "gaps": nodes.pop(None, {}).get("gaps", []),
        "nodes": [{"name": name, **each} for name, each in nodes.items()],
    }


async def read_fleet(cluster: Reader, scope: Scope, node: str | None = None) -> Json:
    census = await take(cluster, scope, node)
    census.gaps += cluster.gaps
    return of_census(census, scope, node) | {"origin": cluster.client.identity.endpoint.server}


class LiveFleet:
    def __init__(self, mirror: Mirror, scope: Scope) -> None:
        self._mirror = mirror
        self._scope = scope
        self._revision = -1
        self._whole: Json = {}
        self._nodes: dict[str, tuple[int, bytes | None]] = {}
        """Each as JSON, or None once it is gone, with the revision at which it became so."""
        self._catching_up = asyncio.Lock()

    async def since(self, revision: int) -> Json:
        async with self._catching_up:
            if self._revision != self._mirror.revision:
                await self._catch_up()
        news = {name: node for name, (at, node) in self._nodes.items() if at > revision}
        return self._whole | {
            "revision": self._revision,
            "nodes": [orjson.Fragment(node) for node in news.values() if node],
            "gone": [name for name, node in news.items() if not node],
        }

    async def _catch_up(self) -> None:
        mirror, inventories = self._mirror, None
        with suppress(ForbiddenError):
            inventories = await mirror.objects(kinds.INVENTORIES)
        revision, changed = mirror.revision, set(mirror.changed_nodes)
        mirror.changed_nodes.clear()
        whole, self._whole = self._whole, {}  # Should this fail halfway, the next attempt reads all.
        for node in changed if inventories and whole else [None]:
            whole = await read_fleet(mirror.reader(), self._scope, node)
            found = {each["name"]: orjson.dumps(each) for each in whole.pop("nodes")}
            for name in [node] if node else {*self._nodes, *found}:
                self._nodes[name] = revision, found.get(name)
        self._whole, self._revision = whole, revision
