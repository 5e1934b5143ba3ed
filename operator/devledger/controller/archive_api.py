"""Withdraws the archive's APIService while the archive does not answer.

An unavailable APIService fails discovery. kubectl then complains, and no namespace in the cluster can finish being
deleted. The archive registers its API again when it is back (see `archive/registration.py`).

Kubernetes retries a namespace's deletion about 10, 15, 25, 45 and 90 seconds after its start. The times here let the
third or the fourth of those attempts succeed.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from devledger.api import archive
from devledger.cluster.api_service import is_available
from devledger.cluster.client import Client
from devledger.cluster.kinds import API_SERVICES
from devledger.cluster.retry import retry_until_done
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_CHECK_SECONDS = 5
_PATIENCE_SECONDS = 10  # A new APIService is unavailable until the archive's pod has passed a readiness probe.


class _Outage(NamedTuple):
    api_service_uid: str
    first_seen_at: float


class ArchiveApiGuard:
    def __init__(self, client: Client, clock: Clock = SYSTEM_CLOCK) -> None:
        self._client = client
        self._clock = clock
        self._outage: _Outage | None = None

    async def run(self, wait_for_leadership: Callable[[], Awaitable[object]]) -> None:
        """Checks the APIService regularly while this replica is the leader, until the task is cancelled."""

        async def check_as_leader() -> None:
            await wait_for_leadership()
            await self._check()

        while True:
            await retry_until_done("checking the archive's APIService").copy(sleep=self._clock.sleep)(check_as_leader)
            await self._clock.sleep(_CHECK_SECONDS)

    async def _check(self) -> None:
        api_service = await self._client.get(API_SERVICES, archive.API_SERVICE)
        if api_service is None or is_available(api_service):
            self._outage = None
            return
        metadata = api_service["metadata"]
        if self._outage is None or self._outage.api_service_uid != metadata["uid"]:
            self._outage = _Outage(metadata["uid"], self._clock.monotonic())
        if self._clock.monotonic() - self._outage.first_seen_at < _PATIENCE_SECONDS:
            return
        # The precondition spares an APIService that has just become available.
        unchanged = {"resourceVersion": metadata["resourceVersion"]}
        await self._client.delete(API_SERVICES, archive.API_SERVICE, preconditions=unchanged)
        log.warning("withdrew the APIService %s, because the archive does not answer", archive.API_SERVICE)
