"""Runs the DRA driver: its socket for the kubelet, the publisher of its slices, and the preparer of its claims.

The driver stays off until the node has a resource that is served through DRA, or a claim on one. A cluster without DRA
therefore sees no requests from it.
"""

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
from devledger.ledger.observations import DraDriverState
from devledger.ledger.pool import mark_failures
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear
from devledger.serving.allocator import Allocator
from devledger.serving.dra.preparer import Preparer
from devledger.serving.dra.publisher import SlicePublisher
from devledger.sources.directories import DirectoryWatch

log = logging.getLogger(__name__)

_REGISTRATION_TIMEOUT_SECONDS = 10
_IDLE_CHECK_SECONDS = 30
_RETRY_SECONDS = 2
_NO_API = "the cluster lacks resource.k8s.io/v1, so no resource with `via: DRA` is served"


@dataclass(frozen=True)
class DraSettings:
    node: str
    kubelet_root: Path
    cdi_dir: Path
    watch_timeout: float


class DraFrontend:
    """A `Frontend`, and also the backend of its own `DraPlugin`."""

    # `run` sets these two.
    _allocator: Allocator
    _snapshot: NodeSnapshot

    def __init__(
        self, settings: DraSettings, client: Client, report: Callable[[DraDriverState, str | None], None]
    ) -> None:
        """`report` is called with the driver's state, and with what is wrong with the driver or None."""
        self.preparer = Preparer(CdiDirectory(settings.cdi_dir), self._report_state)
        self._publisher = SlicePublisher(client, settings.node, settings.watch_timeout, self._report_state)
        self._plugin = DraPlugin(settings.kubelet_root, settings.node, self)
        self._watched_directories = (settings.cdi_dir, self._plugin.socket.parent)
        self._report = report
        self._is_needed = False
        self._is_registered = False
        self._socket_failure: str | None = None
        """Why the driver cannot listen, or why the kubelet has not registered it."""
        self._check_needed = asyncio.Event()
        self._report_state()

    async def run(self, snapshots: AsyncIterator[NodeSnapshot], allocator: Allocator) -> None:
        """Serves until it is cancelled."""
        self._allocator = allocator
        self._plugin.remove_sockets()
        async for snapshot in snapshots:
            self._store_snapshot(snapshot)
            if self._is_needed:
                break
        # From here on the driver keeps running, even when it is no longer needed: a pod that ever had a claim on this
        # node ends only once the driver has unprepared that claim.
        directory_watch = DirectoryWatch(lambda _name: self._check_needed.set())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(directory_watch.run())
            tasks.create_task(self._publisher.run())
            tasks.create_task(self._keep_listening(directory_watch))
            async for snapshot in snapshots:
                self._store_snapshot(snapshot)
                self._reconcile(thoroughly=False)

    def _store_snapshot(self, snapshot: NodeSnapshot) -> None:
        self._snapshot = snapshot
        self._is_needed = bool(snapshot.index.offers.via_dra or snapshot.seen.uses or self.preparer.prepared)

    async def prepare(self, claim_uid: str) -> Sequence[PreparedDevice]:
        prepared_devices = await self.preparer.prepare(self._allocator, claim_uid)
        for prepared in prepared_devices:
            offer = self._snapshot.index.offers.by_name.get(prepared.share.device)
            if offer and offer.max_holders > 1:
                self._publisher.announce_sharer(claim_uid)
                break
        return prepared_devices

    def unprepare(self, claim_uid: str) -> None:
        self.preparer.unprepare(claim_uid)

    def record_registration(self, refusal: str | None) -> None:
        log.info("the kubelet has %s the DRA driver", "refused" if refusal else "registered")
        self._is_registered = not refusal
        self._socket_failure = f"the kubelet refuses the driver: {refusal}" if refusal else None
        self.preparer.restart_orphan_timers()
        self._check_needed.set()

    def _report_state(self) -> None:
        support = self._publisher.support
        if not self._is_needed:
            failure = None
        elif not support.api:
            failure = _NO_API
        else:
            failure = (
                self._socket_failure or self._publisher.failure or self._publisher.refusal or self.preparer.failure
            )
        self._report(DraDriverState(self.preparer.prepared, self.preparer.asked, support), failure)

    def _reconcile(self, *, thoroughly: bool) -> None:
        """Brings the CDI specs, the health reports and the slices in line with the latest snapshot."""
        snapshot = self._snapshot
        self.preparer.reconcile(self._allocator, snapshot, time.monotonic(), thoroughly=thoroughly)

        health_by_device = {}
        for _resource, device_name in snapshot.arrivals.claimed.active_ids:
            if offer := snapshot.index.offers.by_name.get(device_name):
                health_by_device[device_name] = offer.full_listing.healthy
        self._plugin.report_health(health_by_device)

        # A pod that reaches the kubelet before the driver is registered waits for over a minute, so no slices are
        # published until then.
        if self._is_registered and snapshot.seen.kubelet_version:
            pool = mark_failures(snapshot.pool, snapshot.ledger.ended.last_run_failed)
            self._publisher.publish(pool, on_1_34=snapshot.seen.may_run_kubernetes_1_34)
        self._report_state()

    async def _keep_listening(self, directory_watch: DirectoryWatch) -> None:
        """Listens for the kubelet, and creates the socket again whenever it disappears."""
        while True:
            try:
                async with self._plugin.listening():
                    await self._supervise_while_socket_exists(directory_watch)
            except (OSError, RuntimeError) as error:  # gRPC raises RuntimeError if it cannot bind.
                advice = "is --kubelet-root the kubelet's --root-dir?"
                self._socket_failure = f"cannot listen at {self._plugin.socket}: {error}; {advice}"
                self._report_state()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _supervise_while_socket_exists(self, directory_watch: DirectoryWatch) -> None:
        """Repairs the CDI directory when it changes, and reports a kubelet that does not register the driver."""
        socket = self._plugin.socket
        self._socket_failure = None
        listening_since = time.monotonic()
        while socket.exists():
            listed_directories = self.preparer.listed_directories
            directory_watch.set_directories([*self._watched_directories, *listed_directories])
            awaits_kubelet = not self._is_registered and not self._socket_failure
            if awaits_kubelet and time.monotonic() - listening_since > _REGISTRATION_TIMEOUT_SECONDS:
                self._socket_failure = f"the kubelet has not called {socket}; is --kubelet-root its --root-dir?"
            self._reconcile(thoroughly=True)
            if self.preparer.listed_directories != listed_directories:
                self._check_needed.set()  # The next round watches the new ones, and then lists them again.
            is_idle = self._is_registered and directory_watch.is_watching_all
            await wait_and_clear(self._check_needed, _IDLE_CHECK_SECONDS if is_idle else _RETRY_SECONDS)
