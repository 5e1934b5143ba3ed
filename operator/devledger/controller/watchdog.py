"""Tells whether kopf's watches are alive. kopf does not say, so this goes by the requests that it makes."""

import time

import aiohttp

from devledger.cluster.watch import stuck_after


class Watchdog:
    """Each watch is opened anew within `period`, so one that has not asked for much longer is stuck."""

    def __init__(self, period: float) -> None:
        self._patience = stuck_after(period)
        self._asked_at: dict[str, float] = {}

    def expect(self, plural: str) -> None:
        self._asked_at[plural] = time.monotonic()

    def stuck(self) -> list[str]:
        """An API server that is away does not count, since a failed attempt is still one."""
        return [plural for plural, at in self._asked_at.items() if time.monotonic() - at > self._patience]

    async def note(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        # Any other request is kopf's discovery of the kinds, which all its watches wait for.
        for plural in self._asked_at.keys() & {request.url.name} or list(self._asked_at):
            self.expect(plural)
        return await send(request)
