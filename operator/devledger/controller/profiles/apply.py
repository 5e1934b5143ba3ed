"""Writes the status of every DeviceProfile.

Every agent watches the profiles, so each write is sent to the entire fleet. A status is therefore written at once only
if a health check would see a difference. Mere progress, such as a count of nodes, is written at most every 10 s.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from devledger.api.profile import ProfileStatus
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError, NotFoundError
from devledger.cluster.kinds import PROFILES
from devledger.cluster.queue import run_all
from devledger.cluster.retry import retry_until_done
from devledger.cluster.watch import Cache, Watch
from devledger.controller.caches import Caches
from devledger.controller.inventories.uptake import Uptake
from devledger.controller.profiles import plan
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

_MIN_RECONCILE_INTERVAL_SECONDS = 1
_PROGRESS_INTERVAL_SECONDS = 10
_NO_UPTAKE = Uptake(profile_versions={}, profile_errors={}, device_counts={})


class ProfileStatusWriter:
    def __init__(self, client: Client, caches: Caches, watch_timeout: float, clock: Clock = SYSTEM_CLOCK) -> None:
        self._client = client
        self._clock = clock
        self._caches = caches
        self._reconcile_requested = caches.inventories.uptake_changed
        self._profiles = Cache(plan.Profile.parse, lambda *_: self.request_reconcile())
        self._watch = Watch(client, PROFILES, self._profiles, idle_timeout=watch_timeout)
        self._next_progress_write_at = 0.0

    def request_reconcile(self) -> None:
        self._reconcile_requested.set()

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]]) -> None:
        """Watches the profiles and reconciles their status, until it is cancelled."""

        async def reconcile_as_leader() -> bool:
            await wait_for_leadership()
            return await self._reconcile()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            await self._watch.synced.wait()
            while True:
                retrying = retry_until_done("updating the status of the DeviceProfiles").copy(sleep=self._clock.sleep)
                settled: bool = await retrying(reconcile_as_leader)
                await self._clock.sleep(_MIN_RECONCILE_INTERVAL_SECONDS)
                timeout = None if settled else _PROGRESS_INTERVAL_SECONDS
                await self._clock.wait_for(self._reconcile_requested, timeout)

    def _iterate_fleet(self) -> Iterator[plan.FleetNode]:
        for name, node in self._caches.nodes.items():
            inventory = self._caches.inventories.items.get(name)
            yield plan.FleetNode(name, node.labels, inventory.uptake if inventory else _NO_UPTAKE)

    async def _reconcile(self) -> bool:
        """Returns whether every status is settled, which means that the passing of time alone cannot change it."""
        profiles = self._profiles.items
        if not profiles:
            return True
        started_at = self._clock.monotonic()
        may_write_progress = started_at >= self._next_progress_write_at
        statuses = plan.compute_statuses(profiles.values(), self._iterate_fleet(), self._clock.now())
        settled = True
        writes = []
        for name, status in statuses.items():
            profile = profiles[name]
            differs = profile.status != status
            if plan.changes_health(profile.status, status) or (differs and may_write_progress):
                self._next_progress_write_at = started_at + _PROGRESS_INTERVAL_SECONDS
                writes.append(self._write_status(profile, status))
            if differs or status.updated_nodes != status.nodes:
                settled = False
        await run_all(*writes)  # A refusal is raised only after all writes, so it holds up no other profile.
        return settled

    async def _write_status(self, profile: plan.Profile, status: ProfileStatus) -> None:
        # The API server ignores a UID in a patch of a status, so only the version keeps this status off a new profile
        # of the same name.
        patch = {"metadata": {"resourceVersion": profile.resource_version}, "status": status.to_json()}
        # If the profile has been deleted or changed, the watch is about to report that, which starts a reconcile.
        with suppress(NotFoundError, ConflictError):
            await self._client.patch(PROFILES, profile.name, patch, subresource="status")
