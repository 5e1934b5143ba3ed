"""The periodic sweep: reads the agents' Leases, and repairs whatever a watch or a handler has missed.

`run` ends when it is cancelled.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from devledger.cluster.errors import ApiError
from devledger.cluster.queue import WorkQueue
from devledger.cluster.retry import until_done
from devledger.controller.caches import Caches
from devledger.controller.collector import Collector
from devledger.controller.inventories.histories import Histories
from devledger.controller.inventories.leases import LeaseReader
from devledger.controller.kopf_app import KopfApp
from devledger.controller.leader import Leadership
from devledger.controller.reconciler import NodeReconciler

_NODES_A_SWEEP = 200  # A large fleet is gone through in turns, so that an idle operator stays idle.
_SWEEPS_A_HISTORY_CHECK = 60


@dataclass(frozen=True)
class Sweep:
    caches: Caches
    kopf: KopfApp
    leases: LeaseReader
    histories: Histories
    reconciler: NodeReconciler
    queue: WorkQueue[str]
    leadership: Leadership
    collector: Collector
    _turn: deque[str] = field(default_factory=deque)

    async def look(self) -> None:
        await until_done("the sweep")(self._look)

    async def run(self, period: float) -> None:
        sweeps = 0
        tidied: tuple[int, int] | None = None
        while True:
            nodes = hash(frozenset(self.caches.nodes)), sweeps // _SWEEPS_A_HISTORY_CHECK
            await asyncio.sleep(period)
            await until_done("the sweep")(self._look_in_one_pass)
            self._feed()
            sweeps += 1
            if self.leadership.leads() and nodes != tidied:
                tidied = nodes if await until_done("tidying histories")(self.histories.tidy) else None

    async def _look_in_one_pass(self) -> None:
        with self.collector.paused():  # The first look is no such pass: it lasts as long as kopf's list.
            await self._look()

    async def _look(self) -> None:
        try:
            await self.kopf.catch_up()
            await self.leases.read_all()
        except ApiError:
            self.caches.liveness.interrupted(time.monotonic())
            raise

    def _feed(self) -> None:
        if not self._turn:
            self._turn.extend({*self.caches.names(), *self.caches.bindings.nodes()})
        due = [self._turn.popleft() for _ in range(min(_NODES_A_SWEEP, len(self._turn)))]
        for name in (*self.reconciler.unsettled, *due):
            self.queue.add(name, urgent=False)
        self.reconciler.reactions.retry()
