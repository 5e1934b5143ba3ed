"""When a cordon follows its device to another node, and when it must not."""

import pytest

from devledger.api.cordon import DeviceCordon
from devledger.api.kinds import DeviceHistory
from devledger.api.model import format_time
from devledger.cluster.kinds import CORDONS, HISTORIES, NODES
from devledger.devices.cordons import find_name_on_node
from devledger.history.cordon_log import list_cordon_changes
from tests.support.clock import settle
from tests.unit.controller.world import LEASE_SECONDS, SWEEP_SECONDS
from tests.unit.history.builders import UUID
from tests.unit.placement.builders import cards

SERIAL = "serial:FT232R:A10KZP45"
both_kinds = pytest.mark.parametrize("hardware_id", [UUID, SERIAL])


@pytest.fixture(autouse=True)
async def fleet(world):
    for node in ("a", "b", "c"):
        world.add_node(node, devices=[])
    operator = await world.start_operator()
    await world.run_for(1)
    return operator


async def plug(world, node, hardware_id, **fields):
    added = {"sequence": 1, "time": format_time(world.clock.now()), "type": "DeviceAdded", "message": "it is new"}
    change = added | {"device": "SIM-0", "hardwareID": hardware_id}
    await world.report(node, devices=cards(1, hardwareID=hardware_id, **fields), changes=[change])
    await world.run_for(1)


async def pull(world, node, hardware_id):
    row = cards(1, hardwareID=hardware_id, cordoned=True, missingSince=format_time(world.clock.now()))
    await world.report(node, devices=row)


async def cordon_on_a(world, hardware_id):
    await plug(world, "a", hardware_id, cordoned=True)
    world.edit(CORDONS, "rma", {"spec": {"node": "a", "device": "SIM-0", "hardwareID": hardware_id, "reason": "RMA"}})
    await world.run_for(1)


def get_cordon(world):
    return DeviceCordon.model_validate(world.api.stored(CORDONS, "rma"))


def list_withholding_nodes(world):
    return [node for node in "abc" if find_name_on_node(get_cordon(world), node)]


@both_kinds
async def test_a_cordon_awaits_its_pulled_card_on_every_node_and_goes_home_with_it(world, hardware_id):
    await cordon_on_a(world, hardware_id)
    assert list_withholding_nodes(world) == ["a"]
    await pull(world, "a", hardware_id)
    assert list_withholding_nodes(world) == ["a", "b", "c"]

    await plug(world, "b", hardware_id, cordoned=True)
    cordon = get_cordon(world)
    assert (cordon.node, cordon.status.phase) == ("b", "Cordoned")
    assert cordon.status.message == "no pod holds it, and none gets it; the cordon has followed it to b"
    world.take_writes()
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == []

    await pull(world, "b", hardware_id)
    await plug(world, "a", hardware_id, cordoned=True)
    assert (list_withholding_nodes(world), get_cordon(world).status.shared_with) == (["a"], [])

    world.api.remove(CORDONS, "rma")
    await settle()
    log = list_cordon_changes(DeviceHistory.model_validate(world.api.stored(HISTORIES, "b")))
    assert [change.message for change in log] == [
        "SIM-0 is cordoned (RMA); the cordon has followed it from a",
        "SIM-0 is no longer cordoned (RMA)",
    ]


@both_kinds
@pytest.mark.parametrize("fate", ["silent", "deleted"])
async def test_a_card_is_followed_out_of_a_node_that_was_switched_off(world, hardware_id, fate):
    await cordon_on_a(world, hardware_id)
    world.running_agents.discard("a")
    await plug(world, "b", hardware_id)  # This is before anybody has noticed the silence.
    assert ("b" in list_withholding_nodes(world)) == (hardware_id == UUID)
    if fate == "deleted":
        world.api.remove(NODES, "a")
    await world.run_for(LEASE_SECONDS + SWEEP_SECONDS)
    assert (get_cordon(world).node, "b" in list_withholding_nodes(world)) == ("b", True)


@pytest.mark.parametrize("clone_comes", ["before the cordon", "after the cordon"])
async def test_an_adapter_whose_serial_number_another_has_too_is_not_followed(world, clone_comes):
    if clone_comes == "before the cordon":
        await plug(world, "b", SERIAL)
    await cordon_on_a(world, SERIAL)
    if clone_comes == "after the cordon":
        await plug(world, "b", SERIAL)
    await world.run_for(60)
    await pull(world, "a", SERIAL)
    await plug(world, "b", SERIAL)  # A replug does not make the clone look like the cordoned one.
    assert (list_withholding_nodes(world), get_cordon(world).status.shared_with) == (["a"], ["b"])


async def test_a_device_that_is_identified_by_its_slot_is_not_followed(world):
    await cordon_on_a(world, "a/pci:0000:3b:00.0")
    await pull(world, "a", "a/pci:0000:3b:00.0")
    assert list_withholding_nodes(world) == ["a"]


async def test_a_node_that_reports_the_uuid_of_anothers_card_does_not_get_it_cordoned(world):
    await plug(world, "b", UUID)
    await cordon_on_a(world, UUID)
    await plug(world, "b", UUID)
    await pull(world, "a", UUID)
    assert list_withholding_nodes(world) == ["a", "c"]


@both_kinds
@pytest.mark.parametrize("mistaken_node", ["a", "c"])
async def test_a_node_that_reports_the_card_too_does_not_free_it(world, fleet, hardware_id, mistaken_node):
    await cordon_on_a(world, hardware_id)
    await pull(world, "a", hardware_id)
    await plug(world, "b", hardware_id, cordoned=True)
    await plug(world, mistaken_node, hardware_id, cordoned=True)
    assert "b" in list_withholding_nodes(world)
    assert fleet.caches.cordons.on_node("b") == [get_cordon(world)]  # So its blockers stay too.
