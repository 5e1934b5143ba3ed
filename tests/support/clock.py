"""A clock that stands still until a test moves it."""

import asyncio
from datetime import UTC, datetime, timedelta

from devledger.runtime.clock import Clock

START = datetime(2026, 3, 1, tzinfo=UTC)


class ManualClock(Clock):
    def __init__(self, start=START):
        self._start = start
        self._elapsed = 0.0
        self._moved = asyncio.Event()

    def now(self):
        return self._start + timedelta(seconds=int(self._elapsed))

    def monotonic(self):
        return self._elapsed

    async def sleep(self, seconds):
        wake_at = self._elapsed + seconds
        while self._elapsed < wake_at:
            await self._moved.wait()

    def advance(self, seconds):
        """Moves the time on, and wakes every sleeper whose time has come."""
        self._elapsed += seconds
        self._moved.set()
        self._moved = asyncio.Event()
