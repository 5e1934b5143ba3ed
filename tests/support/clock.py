"""A clock that stands still until a test moves it."""

import asyncio
from datetime import UTC, datetime, timedelta

from devledger.runtime.clock import Clock

START = datetime(2026, 3, 1, tzinfo=UTC)


async def settle():
    """Lets the other tasks run until all of them are waiting. No real time passes. One task may call it at a time."""
    loop = asyncio.get_running_loop()
    for _ in range(100_000):
        await asyncio.sleep(0)
        if not loop._ready:  # asyncio has no public way to ask whether anything else can run.
            return
    raise AssertionError("a task keeps running without ever waiting")


class ManualClock(Clock):
    def __init__(self, start=START):
        self._start = start
        self._elapsed = 0.0
        self._moved = asyncio.Event()

    def now(self):
        return self._start + timedelta(seconds=int(self._elapsed))

    def precise_now(self):
        return self._start + timedelta(seconds=self._elapsed)

    def monotonic(self):
        return self._elapsed

    async def sleep(self, seconds):
        await self._sleep_until(self._elapsed + seconds)

    async def _sleep_until(self, wake_at):
        while self._elapsed < wake_at:
            await self._moved.wait()

    async def wait_for(self, event, seconds):
        waiters = [asyncio.create_task(event.wait())]
        if seconds is not None:
            waiters.append(asyncio.create_task(self._sleep_until(self._elapsed + seconds)))
        try:
            await asyncio.wait(waiters, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for waiter in waiters:
                waiter.cancel()
        was_set = event.is_set()
        event.clear()
        return was_set

    async def run_for(self, seconds, step=1):
        """Moves the time on in steps, and after each lets the other tasks do what has become due."""
        end = self._elapsed + seconds
        await settle()
        while self._elapsed < end:
            self.advance(min(step, end - self._elapsed))
            await settle()

    def advance(self, seconds):
        """Moves the time on, and wakes every sleeper whose time has come."""
        self._elapsed += seconds
        self._moved.set()
        self._moved = asyncio.Event()
