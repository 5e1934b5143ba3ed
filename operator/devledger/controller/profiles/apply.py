"""Keeps the status of every profile. `run` owns the watch, and ends when it is cancelled.

Every agent watches the profiles, so each write goes out to the whole fleet. Writes are therefore few.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from devledger.api.model import now
from devledger.api.profile import ProfileStatus
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import PROFILES
from devledger.cluster.retry import until_done
from devledger.cluster.watch import Cache, Watch
from devledger.controller.caches import Caches
from devledger.controller.inventories.uptake import Uptake
from devledger.controller.profiles import plan
from devledger.runtime.process import wait

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1
_PROGRESS_SECONDS = 10


class ProfileStatuses:
    def __init__(self, client: Client, caches: Caches, silence: float) -> None:
        self._client = client
        self._caches = caches
        self._stirred = caches.inventories.uptake_changed
        self._profiles = Cache(plan.Profile.of, self.touch)
        self._watch = Watch(client, PROFILES, self._profiles, silence=silence, optional=True)
        self._progress_due = 0.0

    def touch(self, *_: object) -> None:
        self._stirred.set()

    async def run(self, permitted: Callable[[], Awaitable[None]]) -> None:
        async def look() -> bool:
            await permitted()
            return await self._look()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            await self._watch.synced.wait()
            while True:
                settled: bool = await until_done("keeping the profiles' status")(look)
                await asyncio.sleep(_LOOK_SECONDS)
                await wait(self._stirred, None if settled else _PROGRESS_SECONDS)

    def _fleet(self) -> Iterator[plan.Member]:
        inventories, nothing = self._caches.inventories.items, Uptake({}, {}, {})
        for name, node in self._caches.nodes.items():
            yield plan.Member(name, node.labels, inventories[name].uptake if name in inventories else nothing)

    async def _look(self) -> bool:
        """Says whether nothing is left that time alone could change."""
        profiles, clock, settled = dict(self._profiles.items), time.monotonic(), True
        with_progress = clock >= self._progress_due
        for name, status in plan.statuses(profiles.values(), self._fleet(), now()).items() if profiles else ():
            before = profiles[name].status
            if plan.is_news(before, status) or (with_progress and before != status):
                self._progress_due = clock + _PROGRESS_SECONDS
                await self._write(profiles[name], status)
            settled &= before == status and status.updated_nodes == status.nodes
        return settled

    async def _write(self, profile: plan.Profile, status: ProfileStatus) -> None:
        patch = {"metadata": {"uid": profile.uid}, "status": status.to_json()}
        try:
            await self._client.patch(PROFILES, profile.name, patch, subresource="status")
        except ApiError as error:
            if error.status not in (403, 404, 409, 422):  # It has gone, or the CRD or the role is an earlier release's.
                raise
            log.warning("cannot write the status of the DeviceProfile %s: %s", profile.name, error)
