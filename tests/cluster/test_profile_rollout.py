"""How often a profile's status is written while a large fleet reads an edit. Every write goes to every agent."""

import asyncio
from contextlib import asynccontextmanager

from devledger.api.core import Node
from devledger.cluster.client import connect
from devledger.controller.bindings.digests import BindingDigests
from devledger.controller.caches import Caches
from devledger.controller.inventories.liveness import AgentLiveness
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.profiles.apply import ProfileStatusWriter
from tests.support.cluster import resource
from tests.support.waiting import eventually

NODES = [f"node-{number}" for number in range(5000)]


@asynccontextmanager
async def keeping(client, caches):
    leads = asyncio.Event()
    leads.set()
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(ProfileStatusWriter(client, caches, 60).run(leads.wait))
        yield
        task.cancel()


async def test_a_rollout_to_5000_nodes_takes_a_few_writes_and_a_restart_none(bare_cluster):
    uid = bare_cluster.create(resource("DeviceProfile", "all", spec={"ignore": ["x"]}))["metadata"]["uid"]
    read = {"fingerprint": "f", "profiles": ["all"], "profileVersions": {"all": f"{uid}/1"}}

    async def status_has(updated):
        def has():
            return bare_cluster.get("deviceprofiles", "all")["status"]["updatedNodes"] == updated

        await asyncio.to_thread(eventually, has)

    async with connect(bare_cluster.sandbox.kubeconfig) as client:
        nodes = {name: Node.model_validate({"metadata": {"name": name, "uid": name}}) for name in NODES}
        inventories = PackedInventories(client, lambda *_: None)
        caches = Caches(nodes, inventories, BindingDigests((), lambda *_: None), AgentLiveness())
        async with keeping(client, caches):
            await status_has(0)
            for position, name in enumerate(NODES):
                metadata = {"name": name, "uid": name, "resourceVersion": "1", "generation": 1}
                inventories.put({"metadata": metadata, "status": read})
                await asyncio.sleep(0 if position % 200 else 0.1)
            await status_has(5000)
        writes = client.requests["patch", "deviceprofiles", 200]
        assert 2 <= writes <= 3

        async with keeping(client, caches):
            await asyncio.sleep(1)
        assert client.requests["list", "deviceprofiles", 200] == 2
        assert client.requests["patch", "deviceprofiles", 200] == writes
