"""Caches each node as placement sees it.

The views are built only when a pinned pod needs them, so a cluster without pins does not pay for them. After that, a
view is rebuilt only when its inventory or its Node has changed. The caches replace an object when it changes, so
comparing identities is enough to tell, and is cheap for thousands of nodes.
"""

import asyncio
from typing import NamedTuple

from devledger.api.core import Node
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Metadata
from devledger.api.reasons import InventoryReason
from devledger.api.spec import InventorySpec
from devledger.controller.caches import Caches
from devledger.controller.garbage_collector import GarbageCollector
from devledger.controller.inventories.packed import PackedInventory
from devledger.placement.nodes import NodeView, build_node_view

_EMPTY_SPEC = InventorySpec()
_NODES_BETWEEN_YIELDS = 100


class CachedView(NamedTuple):
    inventory: PackedInventory
    """The inventory from which the view was built."""
    view: NodeView


class NodeViewCache:
    def __init__(self, caches: Caches, collector: GarbageCollector) -> None:
        self._caches = caches
        self._python_gc = collector
        self._cached_by_node: dict[str, CachedView] = {}
        self._lock = asyncio.Lock()
        """The webhook and the pin scheduler share this object, and should not both build the same views."""

    async def refresh(self) -> dict[str, CachedView]:
        """Brings the views up to date, and returns them by node. A later refresh does not change the result."""
        cached_by_node = {}
        async with self._lock:
            with self._python_gc.paused():
                inventories = list(self._caches.inventories.items.items())  # The cache may change at an `await`.
                for number, (name, inventory) in enumerate(inventories, start=1):
                    node = self._caches.nodes.get(name)
                    cached = self._cached_by_node.get(name)
                    if cached is None or cached.inventory is not inventory or cached.view.node is not node:
                        cached = CachedView(inventory, _build_view(inventory, node))
                        if number % _NODES_BETWEEN_YIELDS == 0:
                            await asyncio.sleep(0)  # Building a large fleet's views must not block other tasks.
                    cached_by_node[name] = cached
            self._cached_by_node = cached_by_node
        return cached_by_node


def _build_view(inventory: PackedInventory, node: Node | None) -> NodeView:
    status, parse_error = inventory.unpack()
    if parse_error:
        return NodeView(
            name=inventory.name,
            node=node,
            not_ready_reason=InventoryReason.STATUS_UNREADABLE,
            ids={},
            parents={},
            pools={},
            reservations=(),
            pods_with_broken_reservations=frozenset(),
        )
    return build_node_view(
        DeviceInventory(metadata=Metadata(name=inventory.name), spec=_EMPTY_SPEC, status=status), node
    )
