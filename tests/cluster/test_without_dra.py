"""A cluster that lacks DRA or one of its gates says so, and is not written to over and over."""

import asyncio
import contextlib

from devledger.cluster.client import connect
from devledger.ledger.offers import Offer
from devledger.ledger.pool import PoolEntry
from devledger.serving.dra.publisher import SlicePublisher
from tests.support.dra import dra_resource
from tests.unit.ledger.builders import found, resource

SHARED = resource(count=2, via="DRA")
POOL = [PoolEntry(Offer.for_device(SHARED, device), reserved_for="some-pod") for device in found(SHARED)]


@contextlib.asynccontextmanager
async def publishing(cluster, until):
    changed = asyncio.Event()
    async with connect(cluster.sandbox.folder / "kubeconfig") as client, asyncio.TaskGroup() as tasks:
        publisher = SlicePublisher(client, "lab-1", 90, changed.set)
        publisher.publish(POOL, on_1_34=True)
        running = tasks.create_task(publisher.run())
        async with asyncio.timeout(20):
            while not until(publisher.support):
                await changed.wait()
                changed.clear()
        yield client, publisher
        running.cancel()


async def test_fields_that_the_api_server_drops_name_their_gates(bare_cluster):
    async with publishing(bare_cluster, lambda support: support.gates_off) as (client, publisher):
        assert publisher.support.gates_off == {"DRAConsumableCapacity", "DRADeviceTaints"}
        await asyncio.sleep(0.5)
        assert [verb for verb, *_ in client.requests.elements() if verb not in ("list", "watch")] == ["create"]
    bare_cluster.api.delete("resourceslices", None)


async def test_a_cluster_without_the_api_is_recognised(new_cluster):
    flags = ["--runtime-config=resource.k8s.io/v1=false", "--feature-gates=DynamicResourceAllocation=false"]
    cluster = await asyncio.to_thread(new_cluster, nodes=0, manifests=False, devledger=False, api_server_flags=flags)
    async with publishing(cluster, lambda support: not support.api) as (client, _):
        assert {verb for verb, *_ in client.requests} == {"list"}


def test_the_inventory_names_the_gate_for_plain_limits_and_a_kubelet_that_does_not_call(simulated_cluster):
    node = simulated_cluster.node1
    simulated_cluster.set_spec(node, {"resources": [dra_resource()]})
    simulated_cluster.wait_for_inventory(
        node, lambda status: any("turn on DRAExtendedResource" in each.message for each in status.problems)
    )
    assert "plugins_registry" in simulated_cluster.wait_for_condition(node, status="False").message
    simulated_cluster.set_spec(node, {})
    simulated_cluster.wait_for_condition(node)
