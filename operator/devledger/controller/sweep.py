"""The periodic sweep, which covers what no watch announces.

Each sweep repairs the cache of inventories, reads the agents' Leases, and queues some nodes to be reconciled. On the
leader it also tidies the histories: it marks those of nodes that have gone, and deletes those that have expired.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from devledger.cluster.errors import ApiError
from devledger.cluster.queue import WorkQueue
from devledger.cluster.retry import retry_until_done
from devledger.controller.caches import Caches
from devledger.controller.garbage_collector import GarbageCollector
from devledger.controller.inventories.histories import Histories
from devledger.controller.inventories.leases import LeaseReader
from devledger.controller.kopf_app import KopfApp
from devledger.controller.leader import Leadership
from devledger.controller.reconciler import NodeReconciler
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

_NODES_PER_SWEEP = 200  # A large fleet is covered over several sweeps, so that an idle operator stays idle.
_SWEEPS_PER_TIDY = 60

_Result = TypeVar("_Result")


class _TidyTrigger(NamedTuple):
    """The histories are tidied when this value changes: when a node comes or goes, and every so many sweeps."""

    node_names_hash: int
    interval_number: int


@dataclass(frozen=True)
class Sweep:
    caches: Caches
    kopf: KopfApp
    leases: LeaseReader
    histories: Histories
    reconciler: NodeReconciler
    queue: WorkQueue[str]
    leadership: Leadership
    collector: GarbageCollector
    clock: Clock = SYSTEM_CLOCK
    _nodes_left_in_round: deque[str] = field(default_factory=deque)

    async def load_caches(self) -> None:
        """Waits for kopf's first list of inventories, and reads the Leases.

        Unlike a later sweep, this leaves the garbage collector on, because it lasts as long as that list.
        """
        await self._retry_until_done("the sweep", self._refresh_caches)

    async def run(self, period: float) -> None:
        """Sweeps once a period, until it is cancelled."""
        sweep_count = 0
        last_tidied_for: _TidyTrigger | None = None
        while True:
            # This is taken before the sleep, so a node that goes during it triggers only the sweep after this one.
            trigger = _TidyTrigger(hash(frozenset(self.caches.nodes)), sweep_count // _SWEEPS_PER_TIDY)
            await self.clock.sleep(period)
            await self._retry_until_done("the sweep", self._refresh_caches_without_gc)
            self._queue_nodes()
            sweep_count += 1
            if self.leadership.is_leader() and trigger != last_tidied_for:
                succeeded = await self._retry_until_done("tidying histories", self.histories.tidy)
                last_tidied_for = trigger if succeeded else None

    async def _retry_until_done(self, what: str, work: Callable[[], Awaitable[_Result]]) -> _Result:
        retrying = retry_until_done(what).copy(sleep=self.clock.sleep)
        return await retrying(work)

    async def _refresh_caches_without_gc(self) -> None:
        with self.collector.paused():
            await self._refresh_caches()

    async def _refresh_caches(self) -> None:
        try:
            await self.kopf.catch_up()
            await self.leases.read_all()
        except ApiError:
            self.caches.liveness.record_outage(self.clock.monotonic())
            raise

    def _queue_nodes(self) -> None:
        """Queues the unsettled nodes, and the next batch of a round that goes through all nodes."""
        if not self._nodes_left_in_round:
            self._nodes_left_in_round.extend(self.caches.node_names().union(self.caches.bindings.node_names()))
        for node_name in self.reconciler.unsettled_nodes:
            self.queue.add(node_name, urgent=False)
        batch_size = min(_NODES_PER_SWEEP, len(self._nodes_left_in_round))
        for _ in range(batch_size):
            self.queue.add(self._nodes_left_in_round.popleft(), urgent=False)
        self.reconciler.reactions.requeue_unfinished()
