"""Keeps the node's ResourceSlices as the pool is, and learns what the cluster can do. `run` ends when cancelled."""

import asyncio
import time
from collections.abc import Callable, Sequence

from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import DEVICE_CLASSES, SLICES
from devledger.cluster.retry import until_done
from devledger.cluster.watch import SERVER_AWAY, Cache, Watch, version_of
from devledger.devices.dra import DRIVER
from devledger.ledger.observations import DraSupport
from devledger.ledger.pool import Entry
from devledger.runtime.process import wait
from devledger.serving.dra import slices

_ECHO_SECONDS = 2
_GATES_SECONDS = 600  # A gate that was off may have been turned on.


class SlicePublisher:
    def __init__(self, client: Client, node: str, silence: float, changed: Callable[[], object]) -> None:
        """`changed` is called whenever `support` or `failure` may have."""
        self.failure: str | None = None
        self._client = client
        self._node = node
        self._changed = changed
        self._pool: Sequence[Entry] | None = None
        self._on_1_34 = False
        self._new_sharer: str | None = None
        self._gates: dict[str, bool] = {}
        self._accepted: tuple[object, object] | None = None
        """The last slices that were sent, and what the API server made of them."""
        self._stirred = asyncio.Event()
        self._stored: Cache[Json] = Cache(lambda obj: obj, lambda *_: self._stirred.set())
        self._classes = Cache(lambda obj: obj["spec"].get("extendedResourceName", ""), lambda *_: changed())
        own = f"spec.nodeName={node},spec.driver={DRIVER}"
        self._slice_watch = Watch(
            client, SLICES, self._stored, silence=silence, fields=own, optional=True, on_listed=self._listed
        )
        self._class_watch = Watch(
            client, DEVICE_CLASSES, self._classes, silence=silence, optional=True, on_listed=changed
        )
        self._ever_listed = False

    @property
    def support(self) -> DraSupport:
        api = self._ever_listed or not self._slice_watch.synced.is_set()  # An API that is absent is synced too.
        classes = dict(self._classes.items) if self._class_watch.synced.is_set() else None
        return DraSupport(api, frozenset(gate for gate, on in self._gates.items() if not on), classes)

    @property
    def refusal(self) -> str | None:
        return self._slice_watch.refusal or self._class_watch.refusal

    def publish(self, pool: Sequence[Entry], *, on_1_34: bool) -> None:
        if (pool, on_1_34) != (self._pool, self._on_1_34):
            self._pool, self._on_1_34 = pool, on_1_34
            self._stirred.set()

    def announce_sharer(self, claim_uid: str) -> None:
        """Has the scheduler try its refused pods again, which any change of a slice does.

        It counts a share twice while it writes the claim. A pod that it refuses in that instant would wait 5 minutes.
        """
        self._new_sharer = claim_uid
        self._stirred.set()

    def _listed(self) -> None:
        """The API server may have been restarted, with other gates."""
        self._ever_listed, self._accepted = True, None
        self._stirred.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._slice_watch.run())
            tasks.create_task(self._class_watch.run())
            await self._slice_watch.synced.wait()
            while True:
                if self._ever_listed:
                    await until_done("publishing the node's slices")(self._attempt)
                self._changed()
                if not await wait(self._stirred, _GATES_SECONDS):
                    self._accepted = None

    async def _attempt(self) -> None:
        try:
            if self._pool is not None:
                await self._bring_in_line(slices.wanted(self._pool, self._node, on_1_34=self._on_1_34))
            await self._announce()
            self.failure = None
        except ApiError as error:
            if error.status not in (*SERVER_AWAY, 404, 409, 429):
                self.failure = f"cannot publish the node's devices: {error}"
                self._changed()
            raise

    async def _bring_in_line(self, wanted: dict[str, list[Json]]) -> None:
        stored = dict(self._stored.items)
        pools = [obj["spec"]["pool"] for obj in stored.values()]
        whole = all(pool == pools[0] and pool["resourceSliceCount"] == len(pools) for pool in pools)
        meant = {name: slices.meaning(devices) for name, devices in wanted.items()}
        if whole and (_meanings(stored) == meant or (meant, _meanings(stored)) == self._accepted):
            return
        generation = max((pool["generation"] for pool in pools), default=0) + 1
        written = {}
        for name, devices in wanted.items():
            body = slices.body(name, devices, self._node, generation, len(wanted))
            if name in stored:
                written[name] = await self._client.replace(SLICES, body | {"metadata": stored[name]["metadata"]})
            else:
                written[name] = await self._client.create(SLICES, body)
            self._gates.update(slices.gates(devices, written[name]["spec"]["devices"]))
        for name in stored.keys() - wanted.keys():
            await self._client.delete(SLICES, name)
        self._accepted = meant, _meanings(written)
        await self._echo(written)

    async def _announce(self) -> None:
        sharer, stored = self._new_sharer, dict(self._stored.items)
        if sharer and stored:
            name = min(stored)
            stored[name] = await self._client.replace(SLICES, slices.with_sharer(stored[name], sharer))
            await self._echo(stored)
        if self._new_sharer == sharer:
            self._new_sharer = None

    async def _echo(self, written: dict[str, Json]) -> None:
        """Until the watch has shown these writes, it would call for them again."""
        stored, deadline = self._stored.items, time.monotonic() + _ECHO_SECONDS
        while stored.keys() != written.keys() or any(version_of(stored[it]) < version_of(written[it]) for it in stored):
            if not await wait(self._stirred, deadline - time.monotonic()):
                break
        self._stirred.set()


def _meanings(objects: dict[str, Json]) -> dict[str, list[Json]]:
    return {name: slices.meaning(obj["spec"].get("devices") or ()) for name, obj in objects.items()}
