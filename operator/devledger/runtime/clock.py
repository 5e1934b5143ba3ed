"""The passing of time, as an argument, so that a test of a loop can move it by hand."""

import asyncio
import time
from datetime import datetime

from devledger.api import model


class Clock:
    """The machine's own clock. Tests give a subclass whose time moves only when they say so."""

    def now(self) -> datetime:
        """Returns the time of day, in the whole seconds that Kubernetes stores."""
        return model.now()

    def monotonic(self) -> float:
        """Returns a number of seconds that never steps back. Only the difference of two means something."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Returns once `monotonic` has advanced by so many seconds."""
        await asyncio.sleep(seconds)
