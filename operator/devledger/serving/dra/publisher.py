"""Keeps the node's ResourceSlices in line with its pool, and learns which parts of DRA the cluster supports.

The publisher watches its own slices, and rewrites all of them under a new generation whenever they differ from what
`slices.py` builds. The API server silently drops the fields of a feature gate that is off. The publisher learns the
gates from that, and remembers what the server made of its last write, so that it does not keep repeating the write.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import (
    ApiError,
    ConflictError,
    NotFoundError,
    ServerUnavailableError,
    TooManyRequestsError,
)
from devledger.cluster.kinds import DEVICE_CLASSES, SLICES
from devledger.cluster.retry import retry_until_done
from devledger.cluster.watch import Cache, Watch, version_of
from devledger.devices.dra import DRIVER
from devledger.devices.dra_classes import ClassFacts
from devledger.ledger.observations import DraSupport
from devledger.ledger.pool import PoolEntry
from devledger.runtime.process import wait_and_clear
from devledger.serving.dra import slices

_WATCH_ECHO_SECONDS = 2  # How long to wait for the watch to show a write.
_RETRY_GATES_SECONDS = 600  # A gate that was off may have been turned on since.

DevicesBySlice = dict[str, list[Json]]


class _LastWrite(NamedTuple):
    """The devices that were last sent, and what the API server stored of them. Both are normalised."""

    sent: DevicesBySlice
    stored: DevicesBySlice


class SlicePublisher:
    def __init__(self, client: Client, node: str, idle_timeout: float, on_change: Callable[[], object]) -> None:
        """`on_change` is called whenever `support` or `failure` may have changed."""
        self.failure: str | None = None
        self._client = client
        self._node = node
        self._on_change = on_change
        self._pool: Sequence[PoolEntry] | None = None
        self._on_1_34 = False
        self._unannounced_sharer: str | None = None
        self._is_gate_on: dict[str, bool] = {}
        self._last_write: _LastWrite | None = None
        self._has_listed_slices = False
        self._wake = asyncio.Event()

        self._stored_slices: Cache[Json] = Cache(lambda resource_slice: resource_slice, lambda *_: self._wake.set())
        self._slice_watch = Watch(
            client,
            SLICES,
            self._stored_slices,
            idle_timeout=idle_timeout,
            fields=f"spec.nodeName={node},spec.driver={DRIVER}",
            optional=True,
            on_listed=self._on_slices_listed,
        )
        self._classes = Cache(ClassFacts.from_object, lambda *_: on_change())
        self._class_watch = Watch(
            client,
            DEVICE_CLASSES,
            self._classes,
            idle_timeout=idle_timeout,
            optional=True,
            on_listed=on_change,
        )

    @property
    def support(self) -> DraSupport:
        """What the cluster has shown that it can do."""
        # The watch of an API that the cluster lacks becomes synced without ever listing.
        lacks_api = self._slice_watch.synced.is_set() and not self._has_listed_slices
        gates_off = frozenset(gate for gate, is_on in self._is_gate_on.items() if not is_on)
        classes = dict(self._classes.items) if self._class_watch.synced.is_set() else None
        return DraSupport(not lacks_api, gates_off, classes)

    @property
    def refusal(self) -> str | None:
        """Why the API server refuses one of the two watches, if it does."""
        return self._slice_watch.refusal or self._class_watch.refusal

    def publish(self, pool: Sequence[PoolEntry], *, on_1_34: bool) -> None:
        """Sets the devices that the slices should have. `run` writes them."""
        if (pool, on_1_34) != (self._pool, self._on_1_34):
            self._pool = pool
            self._on_1_34 = on_1_34
            self._wake.set()

    def announce_sharer(self, claim_uid: str) -> None:
        """Has a slice annotated with this claim, because any change of a slice makes the scheduler retry its pods.

        The scheduler counts a share twice while it writes the claim. A pod that it rejects in that instant would
        otherwise wait for 5 minutes.
        """
        self._unannounced_sharer = claim_uid
        self._wake.set()

    def _on_slices_listed(self) -> None:
        self._has_listed_slices = True
        self._last_write = None  # The API server may have been restarted with other gates.
        self._wake.set()

    async def run(self) -> None:
        """Publishes until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._slice_watch.run())
            tasks.create_task(self._class_watch.run())
            await self._slice_watch.synced.wait()
            while True:
                if self._has_listed_slices:
                    await retry_until_done("publishing the node's slices")(self._reconcile)
                self._on_change()
                was_woken = await wait_and_clear(self._wake, _RETRY_GATES_SECONDS)
                if not was_woken:
                    self._last_write = None

    async def _reconcile(self) -> None:
        try:
            if self._pool is not None:
                await self._reconcile_slices(
                    slices.build_devices_by_slice(self._pool, self._node, on_1_34=self._on_1_34)
                )
            await self._write_sharer_annotation()
            self.failure = None
        except (ServerUnavailableError, NotFoundError, ConflictError, TooManyRequestsError):
            raise  # A retry is likely to succeed, so these are not reported as failures.
        except ApiError as error:
            self.failure = f"cannot publish the node's devices: {error}"
            self._on_change()
            raise

    async def _reconcile_slices(self, wanted: DevicesBySlice) -> None:
        stored = dict(self._stored_slices.items)
        pools = [resource_slice["spec"]["pool"] for resource_slice in stored.values()]
        normalised = {name: slices.normalise_devices(devices) for name, devices in wanted.items()}
        if _is_complete_generation(pools) and self._is_up_to_date(normalised, _normalise_slices(stored)):
            return

        generation = max((pool["generation"] for pool in pools), default=0) + 1
        written = {}
        for name, devices in wanted.items():
            body = slices.build_slice(name, devices, self._node, generation, slice_count=len(wanted))
            if name in stored:
                written[name] = await self._client.replace(SLICES, body | {"metadata": stored[name]["metadata"]})
            else:
                written[name] = await self._client.create(SLICES, body)
            self._is_gate_on.update(slices.detect_gates(devices, written[name]["spec"]["devices"]))
        for name in stored.keys() - wanted.keys():
            await self._client.delete(SLICES, name)
        self._last_write = _LastWrite(sent=normalised, stored=_normalise_slices(written))
        await self._wait_for_watch(written)

    def _is_up_to_date(self, wanted: DevicesBySlice, stored: DevicesBySlice) -> bool:
        """The slices are also up to date if they are what the API server made of the same devices the last time."""
        return stored == wanted or self._last_write == _LastWrite(sent=wanted, stored=stored)

    async def _write_sharer_annotation(self) -> None:
        sharer = self._unannounced_sharer
        stored = dict(self._stored_slices.items)
        if sharer and stored:
            name = min(stored)
            stored[name] = await self._client.replace(SLICES, slices.annotate_with_sharer(stored[name], sharer))
            await self._wait_for_watch(stored)
        if self._unannounced_sharer == sharer:  # Another may have arrived during the write.
            self._unannounced_sharer = None

    async def _wait_for_watch(self, written: dict[str, Json]) -> None:
        """Waits until the watch shows these slices. Before that, the stale cache would call for the writes again."""
        cached = self._stored_slices.items
        deadline = time.monotonic() + _WATCH_ECHO_SECONDS
        while not _has_caught_up(cached, written):
            was_woken = await wait_and_clear(self._wake, deadline - time.monotonic())
            if not was_woken:
                break
        self._wake.set()  # The waits above may have consumed a wake-up that was meant for `run`.


def _is_complete_generation(pools: Sequence[Json]) -> bool:
    """Tells whether the slices, given by their `spec.pool`, are of one generation, with none of it missing."""
    return all(pool == pools[0] and pool["resourceSliceCount"] == len(pools) for pool in pools)


def _has_caught_up(cached: dict[str, Json], written: dict[str, Json]) -> bool:
    if cached.keys() != written.keys():
        return False
    return all(version_of(cached[name]) >= version_of(written[name]) for name in cached)


def _normalise_slices(slice_by_name: dict[str, Json]) -> DevicesBySlice:
    normalised = {}
    for name, resource_slice in slice_by_name.items():
        normalised[name] = slices.normalise_devices(resource_slice["spec"].get("devices") or ())
    return normalised
