"""A queue of work. It holds names, never events: a reconciler reads present state.

`run` owns every task, and ends when it is cancelled.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from prometheus_client import Counter, Histogram

from devledger.cluster.errors import ApiError
from devledger.cluster.retry import until_done

log = logging.getLogger(__name__)

Name = TypeVar("Name", bound=Hashable)


class Meter:
    """The metrics that the queues of a process share."""

    def __init__(self) -> None:
        self.errors = Counter("devledger_reconcile_errors_total", "Attempts at work that failed.", registry=None)
        self.durations = Histogram("devledger_reconcile_duration_seconds", "How long work took.", registry=None)


class WorkQueue(Generic[Name]):
    """A name is worked on by one task at a time, once more if it was added meanwhile, and again if that fails."""

    def __init__(self, what: str, meter: Meter, workers: int = 32) -> None:
        self._what = what
        self._meter = meter
        self._urgent: OrderedDict[Name, None] = OrderedDict()
        self._background: OrderedDict[Name, None] = OrderedDict()
        self._active: set[Name] = set()
        self._again: set[Name] = set()
        self._added = asyncio.Event()
        self._slots = asyncio.Semaphore(workers)

    def __len__(self) -> int:
        return len(self._urgent) + len(self._background) + len(self._active)

    def __contains__(self, name: Name) -> bool:
        return name in self._active or name in self._urgent or name in self._background

    def add(self, name: Name, *, urgent: bool = True) -> None:
        """What a start or a sweep adds is not urgent, so that news never waits behind thousands of checks."""
        if name in self._active:
            self._again.add(name)
        elif urgent:
            self._background.pop(name, None)
            self._urgent[name] = None
        elif name not in self._urgent:
            self._background[name] = None
        self._added.set()

    async def run(self, work: Callable[[Name], Awaitable[None]], permitted: Callable[[], Awaitable[None]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await permitted()
                async with self._slots:  # Only waits for one to be free. The task takes it.
                    waiting = self._urgent or self._background
                if not waiting:
                    self._added.clear()
                    await self._added.wait()
                    continue
                name, _ = waiting.popitem(last=False)
                self._active.add(name)
                tasks.create_task(self._finish(name, work, permitted))
                await asyncio.sleep(0)

    async def _finish(
        self, name: Name, work: Callable[[Name], Awaitable[None]], permitted: Callable[[], Awaitable[None]]
    ) -> None:
        async def attempt() -> None:
            await permitted()
            async with self._slots:  # Not held between attempts, so a name that keeps failing holds up no other.
                self._again.discard(name)
                started = time.monotonic()
                with self._meter.errors.count_exceptions():
                    await work(name)
                self._meter.durations.observe(time.monotonic() - started)

        try:
            try:
                await attempt()
            except ApiError:
                await until_done(f"{self._what} {name}")(attempt)
        except Exception:  # One node's odd data must not stop the work on all others. The sweep tries it again.
            log.exception("%s %s failed", self._what, name)
        self._active.remove(name)
        if name in self._again:
            self._again.remove(name)
            self.add(name)


async def all_of(*work: Awaitable[object]) -> None:
    """Runs all to their end, and only then raises the first failure."""
    if len(work) == 1:
        await work[0]
        return
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
