"""Tells and evicts the holders of a node's cordoned devices, and writes each cordon's status.

A drain is somebody's explicit wish, so it spends no disruption budget. `run` ends when it is cancelled.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from devledger.api.cordon import CordonHolder, DeviceCordon, HolderState
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import CORDONS, PODS
from devledger.cluster.patches import difference
from devledger.cluster.queue import Meter, WorkQueue, all_of
from devledger.cluster.watch import SERVER_AWAY
from devledger.controller.caches import Caches
from devledger.controller.cordons import plan
from devledger.reactions.evict import evict
from devledger.reactions.facts import NodeFacts

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3
_UNSETTLED = (HolderState.BLOCKED, HolderState.UNCONFIRMED)


class CordonWriter:
    def __init__(self, client: Client, caches: Caches, meter: Meter) -> None:
        self._client = client
        self._caches = caches
        self._queue = WorkQueue[str]("seeing to the cordons of", meter, workers=8)
        self._unsettled: set[str] = set()
        """Nodes with a holder that waits for a PodDisruptionBudget or a binding, of which no news comes."""

    def notice(self, name: str) -> None:
        if self._caches.cordons.on_node(name):
            self._queue.add(name)

    async def run(self, permitted: Callable[[], Awaitable[None]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run(self._reconcile, permitted))
            while True:
                await asyncio.sleep(_RETRY_SECONDS)
                while self._unsettled:
                    self._queue.add(self._unsettled.pop(), urgent=False)

    async def _reconcile(self, name: str) -> None:
        node = await self._caches.facts(name)
        await all_of(*map(partial(self._see_to, node), self._caches.cordons.on_node(name)))

    async def _see_to(self, node: NodeFacts | None, cordon: DeviceCordon) -> None:
        holding = [await self._advance(cordon, holder) for holder in plan.holders(cordon, node)]
        if any(holder.state in _UNSETTLED for holder in holding):
            self._unsettled.add(cordon.spec.node)
        if changes := difference(cordon.status.to_json(), plan.status(cordon, node, holding).to_json()):
            patch = {"metadata": {"resourceVersion": cordon.metadata.resource_version}, "status": changes}
            try:
                await self._client.patch(CORDONS, cordon.metadata.name, patch, subresource="status")
            except ApiError as error:
                if error.status not in (404, 409):  # The watch is about to bring that news.
                    raise

    async def _advance(self, cordon: DeviceCordon, holder: CordonHolder) -> CordonHolder:
        """The Event goes first: once the status lists the holder, nothing would show that one is still owed."""
        if event := plan.event(cordon, holder):
            await self._tell(holder, event)
        if holder.state is not HolderState.BLOCKED:
            return holder
        try:
            await evict(self._client, holder.namespace, holder.pod, holder.pod_uid, f"{cordon.spec.device} is drained")
        except ApiError as error:
            if error.status in SERVER_AWAY:
                raise
            return holder.replace(message=str(error)[:1024])
        return holder.replace(state=HolderState.EVICTED)

    async def _tell(self, holder: CordonHolder, event: events.Event) -> None:
        try:
            await events.post(self._client, events.Subject(PODS, holder.pod, holder.pod_uid, holder.namespace), event)
        except ApiError as error:
            if error.status not in (403, 422):  # A tenant's quota or policy must not hold up a drain.
                raise
            log.warning("%s/%s: no Event: %s", holder.namespace, holder.pod, error)
