"""The cache of inventories: what it unpacks, and a patch of a status while the watch lags behind the server."""

import weakref

import pytest

from devledger.cluster.errors import ConflictError, NotFoundError
from devledger.cluster.kinds import INVENTORIES
from devledger.controller.inventories.packed import PackedInventories
from tests.support.memory_client import MemoryClient

NAME = "node-1"
CURSOR = {"handledSequence": 7}


@pytest.fixture
def client():
    return MemoryClient()


@pytest.fixture
def inventories(client):
    """A cache that has one inventory, and no watch."""
    cache = PackedInventories(client, lambda *_: None)
    cache.put(client.put(INVENTORIES, {"metadata": {"name": NAME, "uid": "first"}}))
    return cache


async def test_a_patch_costs_one_request_and_its_answer_is_cached(client, inventories):
    await inventories.patch_status(NAME, "first", CURSOR)
    assert client.requests == {("patch", INVENTORIES.plural, 200): 1}
    assert inventories.items[NAME].unpack().status.handled_sequence == 7


@pytest.mark.parametrize("watch_has_caught_up", [False, True])
async def test_a_patch_stays_off_an_inventory_that_was_created_again(client, inventories, watch_has_caught_up):
    client.remove(INVENTORIES, NAME)
    recreated = client.put(INVENTORIES, {"metadata": {"name": NAME, "uid": "second"}})
    if watch_has_caught_up:
        inventories.put(recreated)
    with pytest.raises(NotFoundError):
        await inventories.patch_status(NAME, "first", CURSOR)
    assert client.stored(INVENTORIES, NAME) == recreated
    assert inventories.items[NAME].uid == "second"


async def test_a_patch_that_keeps_losing_races_is_left_to_the_caller(client, inventories):
    client.fail("patch", INVENTORIES, ConflictError("it has changed"), times=5)
    with pytest.raises(ConflictError):
        await inventories.patch_status(NAME, "first", CURSOR)
    await inventories.patch_status(NAME, "first", CURSOR)
    assert client.stored(INVENTORIES, NAME)["status"] == CURSOR


async def test_a_write_of_the_agent_does_not_make_a_patch_fail(client, inventories):
    client.put(INVENTORIES, {"metadata": {"name": NAME}, "status": {"fingerprint": "abc"}})
    await inventories.patch_status(NAME, "first", CURSOR)
    assert client.stored(INVENTORIES, NAME)["status"] == {"fingerprint": "abc", **CURSOR}


def test_readers_of_one_node_share_its_status_for_as_long_as_any_of_them_keeps_it(client, inventories):
    for number in range(10):
        inventory = {"metadata": {"name": f"gpu-{number}"}, "status": {"handledSequence": number}}
        inventories.put(client.put(INVENTORIES, inventory))

    def unpack_all():
        return [inventory.unpack().status for inventory in inventories.items.values()]

    kept = unpack_all()
    assert all(first is second for first, second in zip(kept, unpack_all(), strict=True))
    first_status = weakref.ref(kept[0])
    del kept
    assert first_status() is None
