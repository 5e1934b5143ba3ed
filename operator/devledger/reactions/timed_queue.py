"""A work queue to which a name can also be added after a delay."""

import asyncio

from devledger.cluster.queue import Meter, WorkQueue


class TimedQueue(WorkQueue[str]):
    def __init__(self, what: str, meter: Meter, workers: int = 32) -> None:
        super().__init__(what, meter, workers)
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def add_within(self, name: str, seconds: float) -> None:
        """Adds the name after this many seconds, unless it is scheduled for an earlier time already."""
        loop = asyncio.get_running_loop()
        if timer := self._timers.get(name):
            if timer.when() <= loop.time() + seconds:
                return
            timer.cancel()
        self._timers[name] = loop.call_later(seconds, self._add_scheduled, name)

    def _add_scheduled(self, name: str) -> None:
        del self._timers[name]
        self.add(name)
