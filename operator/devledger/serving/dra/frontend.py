"""Serving through DRA. It does nothing until the node needs it. `run` owns its tasks, and ends when it is cancelled."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from devledger.cluster.client import Client
from devledger.kubelet.cdi import CdiDirectory
from devledger.kubelet.claim import PreparedDevice
from devledger.kubelet.dra_plugin import DraPlugin
from devledger.ledger.observations import Driver
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait
from devledger.serving.allocator import Allocator
from devledger.serving.dra.preparer import Preparer
from devledger.serving.dra.publisher import SlicePublisher
from devledger.sources.directories import DirectoryWatch

log = logging.getLogger(__name__)

_FAILURE_SECONDS = 10
_PERIOD_SECONDS = 30
_NO_API = "the cluster lacks resource.k8s.io/v1, so no resource with `via: DRA` is served"


@dataclass(frozen=True)
class DraSettings:
    node: str
    kubelet_root: Path
    cdi_dir: Path
    watch_timeout: float


class DraFrontend:
    _allocator: Allocator
    _node: NodeSnapshot

    def __init__(self, settings: DraSettings, client: Client, see: Callable[[Driver, str | None], None]) -> None:
        """`see` gets what the driver knows, and what is wrong with it or None."""
        self.preparer = Preparer(CdiDirectory(settings.cdi_dir), self._tell)
        self._publisher = SlicePublisher(client, settings.node, settings.watch_timeout, self._tell)
        self._plugin = DraPlugin(settings.kubelet_root, settings.node, self)
        self._directories = settings.cdi_dir, self._plugin.socket.parent
        self._see = see
        self._needed = False
        self._registered = False
        self._failure: str | None = None
        self._suspect = asyncio.Event()
        self._tell()

    async def run(self, snapshots: AsyncIterator[NodeSnapshot], allocator: Allocator) -> None:
        self._allocator = allocator
        self._plugin.remove_sockets()
        async for node in snapshots:
            self._take(node)
            if self._needed:
                break
        # It stays from here on: a pod that ever had a claim here ends only once the driver has answered for it.
        watch = DirectoryWatch(lambda _: self._suspect.set())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch.run())
            tasks.create_task(self._publisher.run())
            tasks.create_task(self._listen(watch))
            async for node in snapshots:
                self._take(node)
                self._follow(thoroughly=False)

    def _take(self, node: NodeSnapshot) -> None:
        self._node = node
        self._needed = bool(node.index.offers.via_dra or node.seen.uses or self.preparer.prepared)

    async def prepare(self, claim_uid: str) -> Sequence[PreparedDevice]:
        devices = await self.preparer.prepare(self._allocator, claim_uid)
        offers = self._node.index.offers.by_name
        if any((offer := offers.get(each.share.device)) and offer.sharers > 1 for each in devices):
            self._publisher.announce_sharer(claim_uid)
        return devices

    def unprepare(self, claim_uid: str) -> None:
        self.preparer.unprepare(claim_uid)

    def registered(self, refusal: str | None) -> None:
        log.info("the kubelet has %s the DRA driver", "refused" if refusal else "registered")
        self._registered, self._failure = not refusal, refusal and f"the kubelet refuses the driver: {refusal}"
        self.preparer.start_over()
        self._suspect.set()

    def _tell(self) -> None:
        preparer, publisher = self.preparer, self._publisher
        failure = self._failure or publisher.failure or publisher.refusal or preparer.failure
        support = publisher.support
        failure = failure if support.api else _NO_API
        self._see(Driver(preparer.prepared, preparer.asked, support), failure if self._needed else None)

    def _follow(self, *, thoroughly: bool) -> None:
        self.preparer.follow(self._allocator, self._node, time.monotonic(), thoroughly=thoroughly)
        offers = self._node.index.offers
        held = (offers.by_name[name] for _, name in self._node.arrivals.claimed.kept if name in offers.by_name)
        self._plugin.report({offer.ids[0]: offer.whole.healthy for offer in held})
        # A pod that comes before the registration waits for over a minute.
        if self._registered and self._node.seen.kubelet_version:
            self._publisher.publish(self._node.pool, on_1_34=self._node.seen.on_1_34)
        self._tell()

    async def _listen(self, watch: DirectoryWatch) -> None:
        socket = self._plugin.socket
        while True:
            try:
                async with self._plugin.listening():
                    self._failure, since = None, time.monotonic()
                    while socket.exists():
                        watch.follow(self._directories)
                        if not (self._registered or self._failure) and time.monotonic() - since > _FAILURE_SECONDS:
                            self._failure = f"the kubelet has not called {socket}; is --kubelet-root its --root-dir?"
                        self._follow(thoroughly=True)
                        await wait(self._suspect, _PERIOD_SECONDS if self._registered and watch.complete else 2)
            except (OSError, RuntimeError) as error:  # gRPC cannot bind: RuntimeError.
                self._failure = f"cannot listen at {socket}: {error}; is --kubelet-root the kubelet's --root-dir?"
                self._tell()
                await asyncio.sleep(2)
