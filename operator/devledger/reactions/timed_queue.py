"""A work queue to which a name can also be added after a delay.

The scheduled names are in a heap, and one task sleeps until the first of them is due. That costs far less memory than
a sleeping task for each of 5,000 nodes.
"""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from devledger.cluster.queue import QueueMetrics, WorkQueue
from devledger.runtime.clock import Clock


class _Timer(NamedTuple):
    deadline: float
    """On the monotonic clock."""
    name: str


class TimedQueue(WorkQueue[str]):
    def __init__(self, what: str, queue_metrics: QueueMetrics, clock: Clock, workers: int = 32) -> None:
        super().__init__(what, queue_metrics, workers)
        self._clock = clock
        self._timer_by_name: dict[str, _Timer] = {}
        self._timer_heap: list[_Timer] = []
        """Also has timers that were replaced by an earlier one. They are skipped when their turn comes."""
        self._check_timers = asyncio.Event()

    def add_within(self, name: str, seconds: float) -> None:
        """Adds the name after this many seconds, unless it is scheduled for an earlier time already."""
        timer = _Timer(self._clock.monotonic() + seconds, name)
        scheduled = self._timer_by_name.get(name)
        if scheduled and scheduled.deadline <= timer.deadline:
            return
        self._timer_by_name[name] = timer
        heapq.heappush(self._timer_heap, timer)
        if len(self._timer_heap) > 2 * len(self._timer_by_name):  # Replaced timers with far deadlines must not pile up.
            self._timer_heap = sorted(self._timer_by_name.values())
        if self._timer_heap[0] is timer:
            self._check_timers.set()

    async def run(
        self, work: Callable[[str], Awaitable[None]], wait_for_leadership: Callable[[], Awaitable[None]]
    ) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(super().run(work, wait_for_leadership))
            while True:
                self._check_timers.clear()
                self._add_due_names()
                alarm = tasks.create_task(self._wake_at_first_deadline())
                await self._check_timers.wait()
                alarm.cancel()

    def _add_due_names(self) -> None:
        present = self._clock.monotonic()
        while self._timer_heap and self._timer_heap[0].deadline <= present:
            timer = heapq.heappop(self._timer_heap)
            if self._timer_by_name.get(timer.name) is timer:
                del self._timer_by_name[timer.name]
                self.add(timer.name)

    async def _wake_at_first_deadline(self) -> None:
        if self._timer_heap:
            await self._clock.sleep(self._timer_heap[0].deadline - self._clock.monotonic())
            self._check_timers.set()
