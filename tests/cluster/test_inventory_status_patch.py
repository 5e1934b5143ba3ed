"""The real API server keeps the operator's patch of a status off an inventory that was created again."""

import pytest

from devledger.cluster.client import connect
from devledger.cluster.errors import NotFoundError
from devledger.cluster.kinds import INVENTORIES
from devledger.controller.inventories.packed import PackedInventories

NAME = "created-again"


@pytest.fixture
async def client(bare_cluster):
    async with connect(bare_cluster.sandbox.kubeconfig) as real_client:
        yield real_client
        await real_client.delete(INVENTORIES, NAME)


async def test_a_patch_survives_another_write_but_not_the_inventory(client):
    inventories = PackedInventories(client, lambda *_: None)  # No watch feeds it, so it misses the writes of others.
    first = await client.create(INVENTORIES, {"metadata": {"name": NAME}})
    inventories.put(first)
    uid = first["metadata"]["uid"]

    await client.patch(INVENTORIES, NAME, {"status": {"expected": "8/8"}}, subresource="status")
    await inventories.patch_status(NAME, uid, {"handledSequence": 7})
    assert (await client.get(INVENTORIES, NAME))["status"] == {"expected": "8/8", "handledSequence": 7}

    await client.delete(INVENTORIES, NAME)
    second = await client.create(INVENTORIES, {"metadata": {"name": NAME}})
    with pytest.raises(NotFoundError):
        await inventories.patch_status(NAME, uid, {"handledSequence": 8})
    assert await client.get(INVENTORIES, NAME) == second
