"""Creates an inventory for each node, maintains its conditions and the Node's labels, and deletes it after the Node."""

from dataclasses import dataclass

from devledger.api.core import Node
from devledger.api.reasons import InventoryReason
from devledger.api.status import InventoryStatus
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ConflictError
from devledger.cluster.kinds import INVENTORIES, NODES
from devledger.controller.caches import Caches
from devledger.controller.inventories import plan
from devledger.controller.inventories.histories import Histories
from devledger.controller.inventories.leases import LeaseReader
from devledger.controller.inventories.node_labels import build_label_patch
from devledger.controller.inventories.packed import PackedInventory
from devledger.reactions.facts import NodeFacts
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

_REASONS_THAT_A_LEASE_CAN_CLEAR = (InventoryReason.AGENT_SILENT, InventoryReason.STATUS_NOT_WRITTEN)


def _may_delete(inventory: PackedInventory) -> bool:
    """An inventory outlives its Node if a user has written to it, or if it is unreadable and so may hide holds."""
    return inventory.written_only_by_devledger and not inventory.unpack().parse_error


@dataclass(frozen=True)
class InventoryWriter:
    client: Client
    caches: Caches
    leases: LeaseReader
    histories: Histories
    pins_enabled: bool
    clock: Clock = SYSTEM_CLOCK

    async def create_if_node_exists(self, node_name: str) -> None:
        self.leases.stop_polling(node_name)
        if node_name not in self.caches.nodes:
            return
        try:
            created = await self.client.create(INVENTORIES, {"metadata": {"name": node_name}})
        except ConflictError:  # It exists, and the watch has not delivered it yet.
            self.caches.inventories.mark_stale(node_name)
        else:
            self.caches.inventories.put(created)

    async def reconcile(self, inventory: PackedInventory, node: NodeFacts) -> None:
        """Records the loss or the return of the Node, and then deletes the inventory or updates it and its Node."""
        self._start_or_stop_polling(node)

        # The history is written first. The `NodeNotFound` condition, or the inventory's absence, is then the proof
        # that the loss has been recorded, which holds even if the operator is killed in between.
        node_is_gone = node.node is None
        must_delete = node_is_gone and _may_delete(inventory)
        loss_is_new = node_is_gone and plan.get_ready_reason(node.status) != InventoryReason.NODE_NOT_FOUND
        if must_delete or loss_is_new:
            if await self.client.get(NODES, node.name):
                return  # The watch on nodes only lags behind the watch on inventories.
            await self._record_node_loss(node)
            if must_delete:
                await self._delete(inventory)
                return
        elif node.name in self.histories.lost_nodes and not node.untrusted:
            await self.histories.record_return(node)

        await self._update_status(inventory, node)
        if node.node:
            await self._update_node(node.name, node.node, node.status)

    def _start_or_stop_polling(self, node: NodeFacts) -> None:
        """Has the agent's Lease polled for as long as a renewal could make its report trusted again."""
        if node.untrusted and node.untrusted.reason in _REASONS_THAT_A_LEASE_CAN_CLEAR:
            self.leases.start_polling(node.name)
        else:
            self.leases.stop_polling(node.name)

    async def _update_status(self, inventory: PackedInventory, node: NodeFacts) -> None:
        patch = plan.build_status_patch(node, inventory.generation, self.clock.now())
        if node.status.reservations and not self.pins_enabled:
            patch["reservations"] = None  # With pins turned off, nothing else would ever remove them.
        if node.status.kept and not self.pins_enabled:
            patch["kept"] = None
        if patch:
            await self.caches.patch_status(node, patch)

    async def _update_node(self, node_name: str, node: Node, status: InventoryStatus) -> None:
        label_patch = build_label_patch(status, node.labels)
        if label_patch:
            await self.client.patch(NODES, node_name, {"metadata": {"labels": label_patch}})
        stale_resources = plan.find_stale_allocatable(status, node)
        if stale_resources:
            removals = dict.fromkeys(stale_resources, None)
            patch = {"status": {"capacity": removals, "allocatable": removals}}
            await self.client.patch(NODES, node_name, patch, subresource="status")

    async def _record_node_loss(self, node: NodeFacts) -> None:
        if not node.status.assignments:
            return
        # The Lease tells best when the node was last alive. The inventory owns it too, so it outlasts the Node.
        await self.leases.read_one(node.name)
        renewed_at = self.caches.liveness.last_renewal(node.name).renewed_at
        # Without a Lease, a running hold may have lasted for any time after the last thing that the inventory shows.
        has_running_holds = any(hold.ended_at is None for hold in node.status.assignments)
        gap_until = self.clock.now() if has_running_holds and renewed_at is None else None
        await self.histories.record_loss(node.name, plan.end_holds_of_lost_node(node.status, renewed_at), gap_until)

    async def _delete(self, inventory: PackedInventory) -> None:
        """Deletes only the version that was examined, since a user may have added a spec in the meantime."""
        preconditions = {"resourceVersion": str(inventory.version)}
        try:
            await self.client.delete(INVENTORIES, inventory.name, preconditions=preconditions)
        except ApiError:
            self.caches.inventories.stale_names.add(inventory.name)  # The retry then fetches it first.
            raise
        self.caches.inventories.drop(inventory.name, inventory.uid)
