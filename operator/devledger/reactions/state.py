"""What the runner needs of the operator's caches."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Protocol

from devledger.api.core import Node
from devledger.api.model import Json
from devledger.reactions.facts import NodeFacts


class InventoryDigest(Protocol):
    @property
    def resources(self) -> Sequence[str]: ...
    @property
    def last_eviction(self) -> datetime | None: ...
    @property
    def evicted_for(self) -> Sequence[tuple[str, datetime | None]]: ...


class Inventories(Protocol):
    @property
    def items(self) -> Mapping[str, InventoryDigest]: ...


class ClusterState(Protocol):
    @property
    def nodes(self) -> Mapping[str, Node]: ...
    @property
    def inventories(self) -> Inventories: ...
    async def facts(self, name: str) -> NodeFacts | None: ...
    async def patch_status(self, node: NodeFacts, status: Json) -> None: ...
