"""What the operator writes into a node's history about its cordons."""

import pytest

from devledger.api import limits
from devledger.api.kinds import DeviceHistory
from devledger.cluster.kinds import CORDONS, HISTORIES
from devledger.history.cordon_log import list_cordon_changes
from devledger.history.rollback import undo_rollback, was_rolled_back
from tests.support.clock import settle
from tests.unit.controller.world import NODE, SWEEP_SECONDS

CORDONED = "SIM-0 is cordoned by alice (RMA-1)"
LIFTED = "SIM-0 is no longer cordoned by alice (RMA-1)"


@pytest.fixture(autouse=True)
async def operator(world):
    world.add_node()
    return await world.start_operator()


def put_cordon(world, name="rma", **spec):
    world.edit(CORDONS, name, {"spec": {"node": NODE, "device": "SIM-0", "by": "alice", "reason": "RMA-1"} | spec})


def read_history(world, node=NODE):
    return DeviceHistory.model_validate(world.api.stored(HISTORIES, node))


def read_messages(world, node=NODE):
    return [change.message for change in list_cordon_changes(read_history(world, node))]


async def test_a_cordon_its_edit_and_its_lifting_are_logged_and_wake_nothing(world):
    put_cordon(world)
    await world.run_for(5)
    put_cordon(world, reason="RMA-2")
    await world.run_for(5)
    put_cordon(world, reason="RMA-2", drain=True)
    await world.run_for(5)
    world.api.remove(CORDONS, "rma")
    await settle()
    assert read_messages(world) == [
        CORDONED,
        "SIM-0 is cordoned by alice (RMA-2); the cordon was edited",
        "SIM-0 is no longer cordoned by alice (RMA-2)",
    ]
    assert (world.inventory()["status"].get("changes"), world.event_reasons()) == (None, [])


async def test_a_cordon_that_is_gone_before_the_history_can_be_written_is_logged_all_the_same(world):
    put_cordon(world)
    world.api.remove(CORDONS, "rma")
    await settle()
    assert read_messages(world) == [CORDONED, LIFTED]


async def test_a_restarted_operator_writes_nothing_and_notices_a_lifting_that_it_has_missed(world, operator):
    put_cordon(world)
    await settle()
    await world.stop(operator)
    world.take_writes()
    operator = await world.start_operator()
    await world.run_for(SWEEP_SECONDS)
    assert (operator.leadership.is_leader(), world.take_writes()) == (True, [])

    await world.stop(operator)
    world.api.remove(CORDONS, "rma")
    await world.start_operator()
    await world.run_for(SWEEP_SECONDS)
    assert read_messages(world) == [
        CORDONED,
        f"{LIFTED}; it was lifted some time before, while no operator was watching",
    ]


async def test_the_test_that_lifts_a_cordon_is_logged_once_and_before_the_lifting(world, operator):
    put_cordon(world)
    await settle()
    cordon = operator.caches.cordons.get("rma")
    for _ in range(2):
        await operator._cordons._log.record_test(cordon, "burn-1", world.clock.now(), "the test burn passed")
    world.api.remove(CORDONS, "rma")
    await settle()
    changes = sorted(list_cordon_changes(read_history(world)), key=lambda change: (change.time, change.sequence))
    assert [change.message for change in changes] == [CORDONED, "SIM-0: the test burn passed", LIFTED]


async def test_a_cordon_is_logged_once_its_node_has_joined(world):
    put_cordon(world, node="node-2")
    await settle()
    assert world.api.stored(HISTORIES, "node-2") is None
    world.add_node("node-2")
    await settle()
    assert read_messages(world, "node-2") == [CORDONED]


async def test_a_full_log_keeps_the_cordon_that_still_stands(world, monkeypatch):
    monkeypatch.setattr(limits, "HISTORY_CORDON_EVENTS", 3)
    put_cordon(world)
    for number in range(3):
        await world.run_for(1)
        put_cordon(world, "brief", device="SIM-1", reason=str(number))
        await world.run_for(1)
        world.api.remove(CORDONS, "brief")
    await settle()
    assert read_messages(world) == [
        CORDONED,
        "SIM-1 is cordoned by alice (2)",
        "SIM-1 is no longer cordoned by alice (2)",
    ]


async def test_the_agent_puts_back_the_entries_that_a_restore_has_removed(world):
    put_cordon(world)
    await world.run_for(1)
    backup = read_history(world)
    world.api.remove(CORDONS, "rma")
    await settle()
    latest = read_history(world)
    assert (was_rolled_back(backup, latest), was_rolled_back(latest, backup)) == (True, False)
    assert undo_rollback(backup, latest, running=[]).cordon_log == latest.cordon_log
