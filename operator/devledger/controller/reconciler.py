"""Reconciles one node: first its bindings, then the reactions to its devices, and its inventory."""

from dataclasses import dataclass, field

from devledger.controller.bindings.per_node import NodeBindings
from devledger.controller.caches import Caches
from devledger.controller.inventories.apply import InventoryWriter
from devledger.reactions.runner import Runner


@dataclass(frozen=True)
class NodeReconciler:
    caches: Caches
    bindings: NodeBindings
    inventories: InventoryWriter
    reactions: Runner
    unsettled_nodes: set[str] = field(default_factory=set)
    """The nodes whose last reconcile failed, or left work that no watch will announce. Every sweep queues them."""

    async def reconcile(self, node_name: str) -> None:
        self.unsettled_nodes.add(node_name)  # It stays in the set if a step below raises.
        inventory = await self.caches.inventories.get_fresh(node_name)
        node = self.caches.build_facts(inventory) if inventory else None
        try:
            bindings_settled = await self.bindings.reconcile(node_name, node)
        finally:  # A failure on one binding must not keep the node's conditions from being updated.
            if inventory and node:
                self.reactions.enqueue_if_needed(node)
                await self.inventories.reconcile(inventory, node)
            else:
                await self.inventories.create_if_node_exists(node_name)
        if bindings_settled:
            self.unsettled_nodes.discard(node_name)
