"""The operator's part in a DeviceHistory: what the agent of a node that has gone can no longer do."""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta

from devledger.api.kinds import DeviceHistory
from devledger.api.model import Json, Metadata, now
from devledger.api.status import Assignment
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import HISTORIES, NODES
from devledger.cluster.patches import difference
from devledger.cluster.watch import UNREADABLE
from devledger.controller.caches import Caches
from devledger.controller.inventories import plan
from devledger.history.buffer import extended
from devledger.reactions.facts import NodeFacts

log = logging.getLogger(__name__)

_KEEP = timedelta(days=30)


class Histories:
    def __init__(self, client: Client, caches: Caches, changed: Callable[[str], None]) -> None:
        self.marked: set[str] = set()
        """The nodes whose history says that they have gone, and that may yet come back."""
        self._client = client
        self._caches = caches
        self._changed = changed

    async def record_loss(self, name: str, holds: Sequence[Assignment]) -> None:
        history = await self._read(name) or DeviceHistory(metadata=Metadata(name=name))
        self.marked.add(name)
        await self._write(history, extended(history, holds).replace(node_gone_at=now()))

    async def record_return(self, node: NodeFacts) -> None:
        if (history := await self._read(node.name)) and history.node_gone_at:
            await self._write(history, plan.node_returned(history, node.status))
        self.marked.discard(node.name)

    async def tidy(self) -> bool:
        """Marks the histories of nodes that have gone, and deletes them in time. Says whether all went well."""
        listed = [obj["metadata"] async for obj in self._client.items(HISTORIES, metadata_only=True)]
        self.marked &= {metadata["name"] for metadata in listed} | self._caches.names()
        return all([await self._tidy(metadata) for metadata in listed])

    async def _tidy(self, metadata: Json) -> bool:
        name = metadata["name"]
        marked = any("f:nodeGoneAt" in each.get("fieldsV1", ()) for each in metadata.get("managedFields", ()))
        if marked:
            self.marked.add(name)
        if name in self._caches.nodes:
            if marked:
                self._changed(name)
            return True
        try:
            history = await self._read(name)
            if history and history.node_gone_at is None and await self._client.get(NODES, name) is None:
                self.marked.add(name)
                await self._write(history, history.replace(node_gone_at=now()))
            elif history and history.node_gone_at and now() - history.node_gone_at > _KEEP:
                await self._client.delete(HISTORIES, name, preconditions={"uid": metadata["uid"]})
        except (ApiError, *UNREADABLE) as error:
            log.warning("cannot tidy the history of %s: %s", name, error)
            return False
        return True

    async def _read(self, name: str) -> DeviceHistory | None:
        obj = await self._client.get(HISTORIES, name)
        return DeviceHistory.model_validate(obj) if obj else None

    async def _write(self, before: DeviceHistory, after: DeviceHistory) -> None:
        if before.metadata.resource_version is None:
            await self._client.create(HISTORIES, after.to_json())
        elif patch := difference(before.to_json(), after.to_json()):
            version = {"resourceVersion": before.metadata.resource_version}
            await self._client.patch(HISTORIES, before.metadata.name, patch | {"metadata": version})
