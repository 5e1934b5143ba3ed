"""A work queue for reconcilers, like client-go's.

The queue holds the names of things to reconcile, never events, because a reconciler reads the present state. A name
that is added many times waits only once. There are two priorities, and each name that is being worked on has a task of
its own, in which it is retried after an API error.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from prometheus_client import Counter, Histogram

from devledger.cluster.errors import ApiError
from devledger.cluster.retry import retry_until_done

log = logging.getLogger(__name__)

Name = TypeVar("Name", bound=Hashable)


class QueueMetrics:
    """The metrics that the queues of a process share."""

    def __init__(self) -> None:
        self.errors = Counter("devledger_reconcile_errors_total", "Attempts at work that failed.", registry=None)
        self.durations = Histogram("devledger_reconcile_duration_seconds", "How long work took.", registry=None)


class WorkQueue(Generic[Name]):
    """Works on a name in one task at a time, and once more afterwards if the name was added in the meantime."""

    def __init__(self, what: str, meter: QueueMetrics, workers: int = 32) -> None:
        """`what` describes the work for the log, as in "reconciling the node". The name is appended to it."""
        self._description = what
        self._meter = meter
        # These two are ordered sets. A plain dict gets slow when items are taken from its front.
        self._urgent: OrderedDict[Name, None] = OrderedDict()
        self._background: OrderedDict[Name, None] = OrderedDict()
        self._active: set[Name] = set()
        self._added_while_active: set[Name] = set()
        self._name_added = asyncio.Event()
        self._worker_slots = asyncio.Semaphore(workers)

    def __len__(self) -> int:
        return len(self._urgent) + len(self._background) + len(self._active)

    def __contains__(self, name: Name) -> bool:
        return name in self._active or name in self._urgent or name in self._background

    def add(self, name: Name, *, urgent: bool = True) -> None:
        """Queues a name. Routine checks are not urgent, so a real change never waits behind thousands of them."""
        if name in self._active:
            self._added_while_active.add(name)
        elif urgent:
            self._background.pop(name, None)
            self._urgent[name] = None
        elif name not in self._urgent:
            self._background[name] = None
        self._name_added.set()

    async def run(
        self, work: Callable[[Name], Awaitable[None]], wait_for_leadership: Callable[[], Awaitable[None]]
    ) -> None:
        """Calls `work` for each name until the task is cancelled, which cancels all work in progress too.

        `wait_for_leadership` is awaited before each attempt. A standby replica blocks there, and so keeps its queue.
        """
        async with asyncio.TaskGroup() as tasks:
            while True:
                await wait_for_leadership()
                # A name stays queued until a slot is free, so that an urgent one can still overtake it. The slot is
                # released at once, for the new task to take.
                async with self._worker_slots:
                    waiting = self._urgent or self._background
                if not waiting:
                    self._name_added.clear()
                    await self._name_added.wait()
                    continue
                name, _ = waiting.popitem(last=False)
                self._active.add(name)
                tasks.create_task(self._work_until_done(name, work, wait_for_leadership))
                await asyncio.sleep(0)  # This lets the new task take its slot.

    async def _work_until_done(
        self, name: Name, work: Callable[[Name], Awaitable[None]], wait_for_leadership: Callable[[], Awaitable[None]]
    ) -> None:
        async def attempt() -> None:
            await wait_for_leadership()
            # The slot is released between attempts, so a name that keeps failing holds up no other.
            async with self._worker_slots:
                self._added_while_active.discard(name)  # This attempt sees whatever has changed so far.
                started = time.monotonic()
                with self._meter.errors.count_exceptions():
                    await work(name)
                self._meter.durations.observe(time.monotonic() - started)

        try:
            try:
                await attempt()  # Nearly all work succeeds at once, and is spared the cost of setting up retries.
            except ApiError:
                await retry_until_done(f"{self._description} {name}")(attempt)
        except Exception:
            # One node's unexpected data must not stop the work on all others. The next sweep queues the name again.
            log.exception("%s %s failed", self._description, name)
        self._active.remove(name)
        if name in self._added_while_active:
            self._added_while_active.remove(name)
            self.add(name)


async def run_all(*work: Awaitable[object]) -> None:
    """Runs the awaitables concurrently, lets all of them finish, and only then raises the first failure."""
    if len(work) == 1:  # The usual case needs no task.
        await work[0]
        return
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
