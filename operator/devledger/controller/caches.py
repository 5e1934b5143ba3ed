"""Everything that the operator remembers of the cluster, and the view of one node that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from devledger.api.core import Node
from devledger.api.model import Json
from devledger.controller.bindings.digests import BindingDigests
from devledger.controller.cordons.store import CordonStore
from devledger.controller.inventories.liveness import AgentLiveness
from devledger.controller.inventories.packed import PackedInventories, PackedInventory
from devledger.controller.inventories.plan import find_reason_to_distrust
from devledger.reactions.facts import NodeFacts


@dataclass(frozen=True)
class Caches:
    """Watches fill these on every replica. An inventory has the name of its node, so one name finds both."""

    nodes: Mapping[str, Node]
    inventories: PackedInventories
    bindings: BindingDigests
    liveness: AgentLiveness
    cordons: CordonStore = field(default_factory=CordonStore)

    def node_names(self) -> set[str]:
        """Returns every name that has a Node, an inventory or both."""
        return self.nodes.keys() | self.inventories.items.keys()

    async def facts(self, name: str) -> NodeFacts | None:
        """Returns the facts of a node, or None if it has no inventory. A stale inventory is fetched again first."""
        inventory = await self.inventories.get_fresh(name)
        return self.build_facts(inventory) if inventory else None

    def build_facts(self, inventory: PackedInventory) -> NodeFacts:
        """Joins an inventory with its Node, its bindings, its cordons and the liveness of its agent."""
        name = inventory.name
        status, parse_error = inventory.unpack()
        node = self.nodes.get(name)
        untrusted = find_reason_to_distrust(
            status,
            node_exists=node is not None,
            silent=self.liveness.is_silent(name),
            write_error=self.liveness.last_renewal(name).write_error,
            parse_error=parse_error,
        )
        bound_pod_uids = {binding.pod_uid for _, binding in self.bindings.on_node(name)}
        return NodeFacts(name, inventory.uid, status, node, bound_pod_uids, untrusted, self.cordons.on_node(name))

    async def patch_status(self, node: NodeFacts, status: Json) -> None:
        """Patches the status of the node's inventory."""
        await self.inventories.patch_status(node.name, node.uid, status)
