"""The archive's time of day, checked against the API server's.

A machine can start with a clock that is far off. The archive would then delete holds that are not old, and end or bill
running holds at a time that has not come.
"""

import asyncio
import logging
from datetime import datetime, timedelta

from devledger.api.model import format_time
from devledger.cluster.client import Client
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)

_TOLERANCE = timedelta(minutes=5)


class CheckedClock(Clock):
    """Gives the machine's own time while the API server agrees with it, and the API server's time otherwise."""

    def __init__(self, client: Client, own: Clock) -> None:
        self._client = client
        self._own = own
        self._server_time: datetime | None = None
        self._checked_at = own.monotonic()

    async def check(self) -> None:
        """Reads the API server's time. Raises `ApiError` if the server does not answer."""
        self._server_time = await self._client.read_server_time()
        self._checked_at = self._own.monotonic()
        if self.agreed_now() is None:
            log.warning(
                "nothing is pruned, since this machine's time is %s and the API server's is %s; set the wrong clock",
                format_time(self._own.now()),
                format_time(self._server_time),
            )

    def agreed_now(self) -> datetime | None:
        """Returns the time if both clocks agree on it, and None otherwise."""
        own_now = self._own.now()
        server_now = self._estimate_server_now()
        if server_now is None or abs(own_now - server_now) > _TOLERANCE:
            return None
        return own_now

    def now(self) -> datetime:
        return self.agreed_now() or self._estimate_server_now() or self._own.now()

    def monotonic(self) -> float:
        return self._own.monotonic()

    async def sleep(self, seconds: float) -> None:
        await self._own.sleep(seconds)

    async def wait_for(self, event: asyncio.Event, seconds: float | None) -> bool:
        return await self._own.wait_for(event, seconds)

    def _estimate_server_now(self) -> datetime | None:
        """Counts on from the last check with the monotonic clock, so a step of the machine's clock shows at once."""
        if self._server_time is None:
            return None
        elapsed_seconds = int(self._own.monotonic() - self._checked_at)
        return self._server_time + timedelta(seconds=elapsed_seconds)
