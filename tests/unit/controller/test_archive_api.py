"""The archive registers its APIService, and the operator withdraws it. The test plays the API server's probe."""

import asyncio
from contextlib import asynccontextmanager

from devledger.api import archive, names
from devledger.archive.registration import Registration
from devledger.cluster import kinds
from devledger.controller.archive_api import ArchiveApiGuard
from tests.support.clock import ManualClock
from tests.support.memory_client import MemoryClient


class World:
    def __init__(self):
        self.clock = ManualClock()
        self.client = MemoryClient(self.clock)
        self.role = self.client.put(kinds.CLUSTER_ROLES, {"metadata": {"name": archive.NAME}})
        self.ca_bundle = b"a certificate"
        self.is_reachable = True

    @property
    def api_service(self):
        return self.client.stored(kinds.API_SERVICES, archive.API_SERVICE)

    async def run_for(self, seconds):
        """Returns the seconds in which the APIService existed."""
        registered_at = []
        for second in range(seconds):
            if self.api_service:
                registered_at.append(second)
                status = {"conditions": [{"type": "Available", "status": str(self.is_reachable)}]}
                self.client.put(kinds.API_SERVICES, self.api_service | {"status": status})
            await self.clock.run_for(1)
        return registered_at


@asynccontextmanager
async def running(world):
    """Runs the operator's part and the archive's, and gives the archive's task."""
    registration = Registration(world.client, names.DEFAULT_NAMESPACE, 443, lambda: world.ca_bundle, world.clock)
    async with asyncio.TaskGroup() as tasks:
        guard_task = tasks.create_task(ArchiveApiGuard(world.client, world.clock).run(lambda: asyncio.sleep(0)))
        archive_task = tasks.create_task(registration.run())
        yield archive_task
        guard_task.cancel()
        archive_task.cancel()


async def test_the_api_is_registered_only_once_the_archive_listens_and_then_left_alone():
    world = World()
    world.ca_bundle = None
    async with running(world):
        assert await world.run_for(30) == []
        world.ca_bundle = b"a certificate"
        await world.run_for(120)
    assert [write.verb for write in world.client.writes] == ["create"]


async def test_the_api_of_a_dead_archive_is_withdrawn_within_15_seconds():
    world = World()
    async with running(world) as archive_task:
        await world.run_for(11)
        archive_task.cancel()
        world.is_reachable = False
        assert 10 <= max(await world.run_for(120)) <= 15


async def test_a_short_outage_withdraws_nothing():
    world = World()
    async with running(world):
        for _ in range(3):
            world.is_reachable = False
            await world.run_for(8)
            world.is_reachable = True
            await world.run_for(8)
    assert [write.verb for write in world.client.writes] == ["create"]


async def test_an_archive_behind_a_firewall_tries_ever_more_rarely_and_gets_through_in_the_end():
    world = World()
    world.is_reachable = False
    async with running(world):
        registered_at = await world.run_for(600)
        attempts = [second for second in registered_at if second - 1 not in registered_at]
        assert (len(attempts), len(registered_at) <= 3 * 16) == (3, True)
        assert attempts[1] > 90
        world.is_reachable = True
        await world.run_for(200)
        assert len(await world.run_for(60)) == 60


async def test_an_api_service_from_a_manifest_is_adopted_and_replaced_at_once_when_helm_prunes_it():
    world = World()
    world.client.put(kinds.API_SERVICES, {"metadata": {"name": archive.API_SERVICE}})
    async with running(world):
        await world.run_for(1)
        (owner,) = world.api_service["metadata"]["ownerReferences"]
        assert owner["uid"] == world.role["metadata"]["uid"]
        world.client.remove(kinds.API_SERVICES, archive.API_SERVICE)
        assert min(await world.run_for(10)) <= 5


async def test_an_archive_that_is_being_uninstalled_registers_nothing():
    world = World()
    world.client.remove(kinds.CLUSTER_ROLES, archive.NAME)
    async with running(world):
        assert await world.run_for(30) == []
