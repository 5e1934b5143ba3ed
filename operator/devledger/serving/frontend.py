"""The interface of a way of serving, which connects the node's ledger to one of the kubelet's protocols."""

from collections.abc import AsyncIterator
from typing import Protocol

from devledger.ledger.snapshot import NodeSnapshot
from devledger.serving.allocator import Allocator


class Frontend(Protocol):
    async def run(self, snapshots: AsyncIterator[NodeSnapshot], allocator: Allocator) -> None:
        """Offers each snapshot's devices, and passes the kubelet's questions to the allocator, until cancelled."""
