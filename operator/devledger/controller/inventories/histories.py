"""Maintains the DeviceHistory of a node that has gone.

Normally a node's agent writes its history. When the Node is deleted, the operator adds the holds that the inventory
still had, and sets `nodeGoneAt`. It undoes that if the node returns, and otherwise deletes the history after 30 days.

A deleted history can no longer say that its holds are missing. So one further history, `names.EXPIRED_HISTORIES`,
says it for all of them: it has no holds, and is complete from the latest end that any of them had.
"""

import logging
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from devledger.api import names
from devledger.api.kinds import DeviceHistory
from devledger.api.model import Json, Metadata
from devledger.api.status import Assignment
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import HISTORIES, NODES
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.watch import PARSE_ERRORS
from devledger.controller.caches import Caches
from devledger.controller.inventories import plan
from devledger.history.buffer import find_last_activity, with_holds
from devledger.reactions.facts import NodeFacts
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_RETENTION = timedelta(days=30)


def _has_node_gone_at(metadata: Json) -> bool:
    """Tells from `managedFields` whether `nodeGoneAt` is set, which saves fetching the history, a large object."""
    return any("f:nodeGoneAt" in entry.get("fieldsV1", ()) for entry in metadata.get("managedFields", ()))


class Histories:
    def __init__(
        self, client: Client, caches: Caches, queue_node: Callable[[str], None], clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.lost_nodes: set[str] = set()
        """The nodes whose history has `nodeGoneAt`, which must be cleared if they return."""
        self._client = client
        self._clock = clock
        self._caches = caches
        self._queue_node = queue_node

    async def record_loss(self, node_name: str, holds: Sequence[Assignment], gap_until: datetime | None) -> None:
        """Adds the holds of a node that has gone. Until `gap_until`, the node may have had more than they show."""
        history = await self._fetch(node_name) or DeviceHistory(metadata=Metadata(name=node_name))
        self.lost_nodes.add(node_name)
        await self._write(history, with_holds(history, holds, gap_until).replace(node_gone_at=self._clock.now()))

    async def record_return(self, node: NodeFacts) -> None:
        history = await self._fetch(node.name)
        if history and history.node_gone_at:
            await self._write(history, plan.undo_node_loss(history, node.status))
        self.lost_nodes.discard(node.name)

    async def tidy(self) -> bool:
        """Marks the histories of nodes that have gone, and deletes expired ones. Returns whether all of that worked."""
        all_metadata = [history["metadata"] async for history in self._client.items(HISTORIES, metadata_only=True)]
        history_names = {metadata["name"] for metadata in all_metadata}
        self.lost_nodes &= history_names | self._caches.node_names()

        succeeded = True
        for metadata in all_metadata:
            node_name = metadata["name"]
            if node_name == names.EXPIRED_HISTORIES:
                continue
            is_marked = _has_node_gone_at(metadata)
            if is_marked:
                self.lost_nodes.add(node_name)
            if node_name in self._caches.nodes:
                if is_marked:
                    self._queue_node(node_name)  # The node has returned, and the reconciler records that.
                continue
            try:
                await self._mark_or_expire(node_name, metadata["uid"])
            except (ApiError, *PARSE_ERRORS) as error:
                log.warning("cannot tidy the history of %s: %s", node_name, error)
                succeeded = False
        return succeeded

    async def _mark_or_expire(self, node_name: str, history_uid: str) -> None:
        history = await self._fetch(node_name)
        if history is None:
            return
        if history.node_gone_at is None:
            if await self._client.get(NODES, node_name) is None:  # The cache of nodes may lag behind the server.
                self.lost_nodes.add(node_name)
                await self._write(history, history.replace(node_gone_at=self._clock.now()))
        elif self._clock.now() - history.node_gone_at > _RETENTION:
            await self._record_expiry(history)
            await self._client.delete(HISTORIES, node_name, preconditions={"uid": history_uid})

    async def _record_expiry(self, history: DeviceHistory) -> None:
        last_activity = find_last_activity(history)
        if last_activity is None:
            return
        expired = await self._fetch(names.EXPIRED_HISTORIES)
        if expired is None:
            expired = DeviceHistory(metadata=Metadata(name=names.EXPIRED_HISTORIES))
        if expired.complete_since is None or expired.complete_since < last_activity:
            updated = expired.replace(complete_since=last_activity, last_expired_node=history.metadata.name)
            await self._write(expired, updated)

    async def _fetch(self, node_name: str) -> DeviceHistory | None:
        history = await self._client.get(HISTORIES, node_name)
        return DeviceHistory.model_validate(history) if history else None

    async def _write(self, before: DeviceHistory, after: DeviceHistory) -> None:
        """Creates the history, or patches the version that was read, so that no write of the agent is overwritten."""
        if before.metadata.resource_version is None:
            await self._client.create(HISTORIES, after.to_json())
            return
        patch = compute_merge_patch(before.to_json(), after.to_json())
        if patch:
            patch["metadata"] = {"resourceVersion": before.metadata.resource_version}
            await self._client.patch(HISTORIES, before.metadata.name, patch)
