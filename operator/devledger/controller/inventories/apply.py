"""Makes an inventory for a node, keeps its conditions and the node's labels, and deletes it after the node."""

from dataclasses import dataclass

from devledger.api.model import now
from devledger.api.reasons import InventoryReason
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import INVENTORIES, NODES
from devledger.controller.caches import Caches
from devledger.controller.inventories import plan
from devledger.controller.inventories.histories import Histories
from devledger.controller.inventories.leases import LeaseReader
from devledger.controller.inventories.node_labels import label_patch
from devledger.controller.inventories.packed import PackedInventory
from devledger.reactions.facts import NodeFacts

_MISSED = (InventoryReason.AGENT_SILENT, InventoryReason.STATUS_NOT_WRITTEN)


@dataclass(frozen=True)
class InventoryWriter:
    client: Client
    caches: Caches
    leases: LeaseReader
    histories: Histories
    pins: bool

    async def create(self, name: str) -> None:
        """If there is such a node."""
        self.leases.miss(name, missed=False)
        if name not in self.caches.nodes:
            return
        try:
            self.caches.inventories.put(await self.client.create(INVENTORIES, {"metadata": {"name": name}}))
        except ApiError as error:
            if error.status != 409:
                raise
            self.caches.inventories.doubt(name)

    async def reconcile(self, packed: PackedInventory, node: NodeFacts) -> None:
        self.leases.miss(node.name, missed=node.untrusted is not None and node.untrusted.reason in _MISSED)
        # The history comes first: the condition, or the inventory's absence, is what shows that it has been seen to.
        goes = node.node is None and packed.only_ours and not packed.unpack()[1]  # An unreadable one may have holds.
        if goes or (node.node is None and plan.ready_reason(node.status) != InventoryReason.NODE_NOT_FOUND):
            if await self.client.get(NODES, node.name):  # The watch on nodes may lag behind that on inventories.
                return
            await self._record_loss(node)
            if goes:
                await self._delete(packed)
                return
        elif node.name in self.histories.marked and not node.untrusted:
            await self.histories.record_return(node)
        patch = plan.status_patch(node, packed.generation, now())
        if node.status.reservations and not self.pins:
            patch["reservations"] = None
        if patch:
            await self.caches.patch_status(node, patch)
        if node.node and (labels := label_patch(node.status, node.node.labels)):
            await self.client.patch(NODES, node.name, {"metadata": {"labels": labels}})
        if node.node and (stale := dict.fromkeys(plan.stale_resources(node.status, node.node))):
            patch = {"status": {"capacity": stale, "allocatable": stale}}
            await self.client.patch(NODES, node.name, patch, subresource="status")

    async def _record_loss(self, node: NodeFacts) -> None:
        if node.status.assignments:
            await self.leases.read(node.name)  # The garbage collector may not have got to it yet.
            renewed_at = self.caches.liveness.renewal(node.name).at
            await self.histories.record_loss(node.name, plan.lost_holds(node.status, renewed_at))

    async def _delete(self, packed: PackedInventory) -> None:
        try:
            await self.client.delete(INVENTORIES, packed.name, preconditions={"resourceVersion": str(packed.version)})
        except ApiError:
            self.caches.inventories.doubted.add(packed.name)
            raise
        self.caches.inventories.drop(packed.name, packed.uid)
