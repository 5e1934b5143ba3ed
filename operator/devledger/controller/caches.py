"""All that the operator keeps of the cluster, and from that the facts of one node."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from devledger.api.core import Node
from devledger.api.model import Json
from devledger.controller.bindings.digests import BindingDigests
from devledger.controller.cordons.store import CordonStore
from devledger.controller.inventories.liveness import AgentLiveness
from devledger.controller.inventories.packed import PackedInventories, PackedInventory
from devledger.controller.inventories.plan import why_untrusted
from devledger.reactions.facts import NodeFacts


@dataclass(frozen=True)
class Caches:
    nodes: Mapping[str, Node]
    inventories: PackedInventories
    bindings: BindingDigests
    liveness: AgentLiveness
    cordons: CordonStore = field(default_factory=CordonStore)

    def names(self) -> set[str]:
        return self.nodes.keys() | self.inventories.items.keys()

    async def facts(self, name: str) -> NodeFacts | None:
        packed = await self.inventories.current(name)
        return self.facts_of(packed) if packed else None

    def facts_of(self, packed: PackedInventory) -> NodeFacts:
        name = packed.name
        (status, unreadable), node = packed.unpack(), self.nodes.get(name)
        untrusted = why_untrusted(
            status,
            node_exists=node is not None,
            silent=self.liveness.verdicts.get(name),
            unwritten=self.liveness.renewal(name).unwritten,
            unreadable=unreadable,
        )
        bound = {digest.pod_uid for _, digest in self.bindings.on_node(name)}
        return NodeFacts(name, packed.uid, status, node, bound, untrusted, self.cordons.on_node(name))

    async def patch_status(self, node: NodeFacts, status: Json) -> None:
        await self.inventories.patch_status(node.name, node.uid, status)
