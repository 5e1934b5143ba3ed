"""A queue of nodes that can also take one at a later time."""

import asyncio

from devledger.cluster.queue import Meter, WorkQueue


class TimedQueue(WorkQueue[str]):
    def __init__(self, what: str, meter: Meter, workers: int = 32) -> None:
        super().__init__(what, meter, workers)
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def add_within(self, name: str, seconds: float) -> None:
        """Of several times for one name, only the earliest is kept."""
        loop = asyncio.get_running_loop()
        if timer := self._timers.get(name):
            if timer.when() <= loop.time() + seconds:
                return
            timer.cancel()
        self._timers[name] = loop.call_later(seconds, self._ring, name)

    def _ring(self, name: str) -> None:
        del self._timers[name]
        self.add(name)
