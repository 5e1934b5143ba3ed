"""Keeps the part of a cordon's status up to date that lets it follow its device. follow_plan.py has the rules."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError, NotFoundError
from devledger.cluster.kinds import CORDONS
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.queue import QueueMetrics, WorkQueue
from devledger.controller.caches import Caches
from devledger.controller.cordons import follow_plan
from devledger.controller.inventories.packed import digest_hardware_id
from devledger.devices.cordons import get_hardware_id
from devledger.devices.identity import is_portable
from devledger.runtime.clock import Clock


class CordonFollower:
    def __init__(self, client: Client, caches: Caches, queue_metrics: QueueMetrics, clock: Clock) -> None:
        self._client = client
        self._caches = caches
        self._clock = clock
        self._queue = WorkQueue[str]("following the device of the cordon", queue_metrics, workers=4)
        self._digest_by_cordon: dict[str, bytes] = {}
        """For each cordon that may follow its device, by its name, the digest of the hardware ID."""

    def notify_node_change(self, node_name: str) -> None:
        """Queues the node's cordons, and those whose device it may have."""
        for cordon in self._caches.cordons.on_node(node_name):
            self._queue.add(cordon.metadata.name)
        if inventory := self._caches.inventories.items.get(node_name):
            for name, digest in self._digest_by_cordon.items():
                if digest in inventory.hardware_digests:
                    self._queue.add(name)

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]]) -> None:
        """Works through the queue until it is cancelled."""
        await self._queue.run(self._reconcile_cordon, wait_for_leadership)

    async def _reconcile_cordon(self, name: str) -> None:
        cordon = self._caches.cordons.get(name)
        self._digest_by_cordon.pop(name, None)
        if cordon is None:
            return
        hardware_id = get_hardware_id(cordon)
        whereabouts = follow_plan.Whereabouts(False, [], cordon.status.shared_with)
        if hardware_id and is_portable(hardware_id) and follow_plan.can_roam(hardware_id, cordon.status.shared_with):
            digest = digest_hardware_id(hardware_id)
            self._digest_by_cordon[name] = digest
            home = await self._caches.facts(cordon.spec.node)
            others = []
            for inventory in self._caches.inventories.items.values():
                if digest in inventory.hardware_digests and inventory.name != cordon.spec.node:
                    others.append(self._caches.build_facts(inventory))
                    if len(others) > 2 * follow_plan.MAX_NODES:  # A fleet may have one clone in every node.
                        break
            whereabouts = follow_plan.locate_device(cordon, hardware_id, home, others, self._clock.now())

        changes = compute_merge_patch(cordon.status.to_json(), cordon.status.replace(**whereabouts._asdict()).to_json())
        if changes:
            patch = {"metadata": {"resourceVersion": cordon.metadata.resource_version}, "status": changes}
            with suppress(NotFoundError, ConflictError):  # The watch is about to report that, which queues it again.
                await self._client.patch(CORDONS, name, patch, subresource="status")
