"""The periodic sweep: reads the agents' Leases, and repairs whatever a watch or a handler has missed.

`run` ends when it is cancelled.
"""

import asyncio
import gc
import time
from collections import deque
from datetime import UTC, datetime, timedelta

from devledger.api import names
from devledger.api.model import format_time, now
from devledger.cluster.client import ApiError
from devledger.cluster.kinds import HISTORIES, INVENTORIES, LEASES
from devledger.cluster.retry import until_done
from devledger.cluster.watch import version_of
from devledger.controller.leader import Leadership
from devledger.controller.nodes import NodeReconciler
from devledger.controller.queue import WorkQueue
from devledger.controller.silence import Renewal

_NODES_A_SWEEP = 200  # A large fleet is gone through in turns, so that an idle operator stays idle.
_SWEEPS_A_HISTORY_CHECK = 60
_KEEP_HISTORY = timedelta(days=30)
_LISTING_SECONDS = 3


class Sweep:
    def __init__(self, reconciler: NodeReconciler, queue: WorkQueue, leadership: Leadership) -> None:
        self.done_once = asyncio.Event()
        self._reconciler = reconciler
        self._client = reconciler.client
        self._queue = queue
        self._leadership = leadership
        self._turn: deque[str] = deque()
        self._histories_checked: tuple[int, int] | None = None

    async def run(self) -> None:
        await until_done("the sweep")(self._look)
        self.done_once.set()
        sweeps = 0
        while True:
            nodes = hash(frozenset(self._reconciler.nodes)), sweeps // _SWEEPS_A_HISTORY_CHECK
            await asyncio.sleep(self._reconciler.settings.sweep_period)
            await until_done("the sweep")(self._look)
            self._feed()
            sweeps += 1
            if self._leadership.leads() and nodes != self._histories_checked:
                await until_done("tidying histories")(self._tidy_histories)
                self._histories_checked = nodes

    async def _look(self) -> None:
        # The pages make many objects and no cycle. Collecting meanwhile would lead to a walk through the whole fleet.
        if self.done_once.is_set():  # The first look lasts as long as kopf's list, which does leave cycles.
            gc.disable()
        try:
            await self._compare_inventories()
            await self._read_leases()
        except ApiError:
            self._reconciler.silence.interrupted(time.monotonic())
            raise
        finally:
            gc.enable()

    async def _compare_inventories(self) -> None:
        """After a relist kopf tells of no deletion that it has missed, so names are compared with the server's."""
        inventories = self._reconciler.inventories
        known = set(inventories.items)
        listed: dict[str, int] = {}
        async for page in self._client.pages(INVENTORIES, metadata_only=True):
            listed |= {obj["metadata"]["name"]: version_of(obj) for obj in page["items"]}
            # At the start kopf has missed nothing, so a count tells that its list is complete, and spares the rest.
            remaining = page["metadata"].get("remainingItemCount")
            if remaining and not self.done_once.is_set() and len(listed) + remaining == len(inventories.items):
                return

        def behind() -> list[str]:
            items = inventories.items
            return [name for name, version in listed.items() if name not in items or items[name].version < version]

        # kopf may still be listing. Only what it stops catching up on is fetched one by one.
        late, progress_at = behind(), time.monotonic()
        while late and time.monotonic() - progress_at < _LISTING_SECONDS:
            await asyncio.sleep(0.1)
            if len(still := behind()) < len(late):
                late, progress_at = still, time.monotonic()
        for name in (*late, *(known - listed.keys())):
            inventories.doubt(name)

    async def _read_leases(self) -> None:
        leases = {}
        async for lease in self._client.items(LEASES, self._reconciler.settings.namespace):
            name, spec = lease["metadata"]["name"], lease.get("spec", {})
            if name.startswith(names.AGENT_LEASE_PREFIX) and spec.get("renewTime") and spec.get("leaseDurationSeconds"):
                renewal = Renewal(datetime.fromisoformat(spec["renewTime"]), spec["leaseDurationSeconds"])
                leases[name.removeprefix(names.AGENT_LEASE_PREFIX)] = renewal
        reconciler = self._reconciler
        for name in reconciler.silence.observe(reconciler.nodes, leases, datetime.now(UTC), time.monotonic()):
            self._queue.add(name, urgent=False)

    def _feed(self) -> None:
        reconciler = self._reconciler
        if not self._turn:
            self._turn.extend({*reconciler.nodes, *reconciler.inventories.items, *reconciler.bindings.nodes()})
        due = [self._turn.popleft() for _ in range(min(_NODES_A_SWEEP, len(self._turn)))]
        for name in (*reconciler.unsettled, *due):
            self._queue.add(name, urgent=False)

    async def _tidy_histories(self) -> None:
        if not self._leadership.leads():
            return
        listed = [obj["metadata"] async for obj in self._client.items(HISTORIES, metadata_only=True)]
        for metadata in listed:
            name = metadata["name"]
            marked = any(each.get("manager") == names.OPERATOR_MANAGER for each in metadata.get("managedFields", ()))
            if name in self._reconciler.nodes:
                if marked:
                    await self._client.patch(HISTORIES, name, {"nodeGoneAt": None})
            elif history := await self._client.get(HISTORIES, name):
                if "nodeGoneAt" not in history:
                    await self._client.patch(HISTORIES, name, {"nodeGoneAt": format_time(now())})
                elif now() - datetime.fromisoformat(history["nodeGoneAt"]) > _KEEP_HISTORY:
                    await self._client.delete(HISTORIES, name, preconditions={"uid": metadata["uid"]})
