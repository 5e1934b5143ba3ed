"""The passing of time, as an argument, so that a test of a loop can move it by hand."""

import asyncio
import time
from datetime import UTC, datetime

from devledger.api import model
from devledger.runtime import process


class Clock:
    """The machine's own clock. Tests give a subclass whose time moves only when they say so."""

    def now(self) -> datetime:
        """Returns the time of day, in the whole seconds that Kubernetes stores."""
        return model.now()

    def precise_now(self) -> datetime:
        """Returns the time of day with its fraction of a second."""
        return datetime.now(UTC)

    def monotonic(self) -> float:
        """Returns a number of seconds that never steps back. Only the difference of two means something."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Returns once `monotonic` has advanced by so many seconds."""
        await asyncio.sleep(seconds)

    async def wait_for(self, event: asyncio.Event, seconds: float | None) -> bool:
        """Waits until the event is set or the seconds have passed, clears it, and returns whether it was set."""
        return await process.wait_and_clear(event, seconds)


SYSTEM_CLOCK = Clock()
"""The default for an argument of this type."""
