"""What the runner, the budget and the cursors need of the operator's caches.

The caches are in `controller/`, which this package may not import. These protocols describe them instead.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Protocol

from devledger.api.core import Node
from devledger.api.model import Json
from devledger.api.status import InventoryStatus
from devledger.reactions.facts import NodeFacts


class InventoryDigest(Protocol):
    """A cached inventory. Its properties can be read without parsing its status."""

    @property
    def resources(self) -> Sequence[str]:
        """The resources that the node has or is expected to have."""

    @property
    def evicted_for(self) -> Sequence[tuple[str, datetime | None]]:
        """The entries of `status.evictedFor`. A time is None where it cannot be parsed."""

    @property
    def device_counts(self) -> Mapping[str, int]:
        """How many devices of each resource the node has. Ignored and vanished ones do not count."""

    def unpack(self) -> tuple[InventoryStatus, str | None]:
        """Parses the status, which is slow. The second value is the error if that fails."""


class InventoryCache(Protocol):
    @property
    def items(self) -> Mapping[str, InventoryDigest]:
        """Every inventory, by the name of its node."""


class ClusterState(Protocol):
    @property
    def nodes(self) -> Mapping[str, Node]:
        """Every Node, by name."""

    @property
    def inventories(self) -> InventoryCache: ...

    async def facts(self, name: str) -> NodeFacts | None:
        """Returns the present facts of a node, or None if the node has no inventory."""

    async def patch_status(self, node: NodeFacts, status: Json) -> None:
        """Applies a merge patch to the status of the node's inventory, and updates the cache with the result.

        Raises NotFoundError if the inventory that the facts came from is gone, even if another has its name.
        """
