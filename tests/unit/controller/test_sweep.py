"""The sweep repairs what the watches have missed, and costs little when they have missed nothing."""

import gc

from devledger.cluster.kinds import INVENTORIES, NODES
from devledger.controller.garbage_collector import GarbageCollector
from tests.unit.controller.world import NODE, SWEEP_SECONDS
from tests.unit.placement.builders import hold


async def test_a_missed_report_is_found_by_the_next_sweep(world):
    world.add_node()
    world.add_pod()
    operator = await world.start_operator()
    operator.inventory_feed.deaf = True
    await world.report(assignments=[hold("SIM-0")])
    assert world.binding() is None
    await world.run_for(SWEEP_SECONDS + 5)
    assert world.binding()["status"]["phase"] == "Bound"


async def test_an_inventory_whose_deletion_was_missed_is_created_again(world):
    world.add_node()
    operator = await world.start_operator()
    operator.inventory_feed.deaf = True
    world.api.remove(INVENTORIES, NODE)
    await world.run_for(SWEEP_SECONDS)
    assert world.ready()["reason"] == "WaitingForAgent"


async def test_a_large_fleet_is_covered_over_several_sweeps(world, monkeypatch):
    for number in range(250):
        world.edit(NODES, f"node-{number}", {})
    operator = await world.start_operator()
    queued = []
    monkeypatch.setattr(operator.queue, "add", lambda name, urgent: queued.append(name))
    await world.run_for(SWEEP_SECONDS)
    assert len(queued) == 200
    await world.run_for(SWEEP_SECONDS)
    assert len(queued) == len(set(queued)) == 250


async def test_histories_are_listed_again_only_after_the_set_of_nodes_has_changed(world):
    world.add_node()
    await world.start_operator()
    await world.run_for(3 * SWEEP_SECONDS)
    # A new leader also lists those that have an open cordon, once.
    assert world.api.requests["list", "devicehistories", 200] == 2
    world.add_node("node-2")
    await world.run_for(3 * SWEEP_SECONDS)
    assert world.api.requests["list", "devicehistories", 200] == 3


async def test_a_bug_in_the_bindings_of_a_node_does_not_hide_its_condition(world, monkeypatch):
    async def crash(*_):
        raise KeyError("odd data")

    world.add_node()
    world.add_pod()
    operator = await world.start_operator()
    with monkeypatch.context() as patched:
        patched.setattr(operator.binding_writer, "ensure", crash)
        await world.report(assignments=[hold("SIM-0")], sources=[{"name": "nvml", "state": "Failed"}])
    assert (world.ready()["reason"], world.binding()) == ("SourceFailed", None)
    await world.run_for(SWEEP_SECONDS)
    assert world.binding()["status"]["phase"] == "Bound"


def test_garbage_collection_resumes_when_the_last_of_overlapping_pauses_ends():
    collector = GarbageCollector()
    with collector.paused():
        with collector.paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
    assert gc.isenabled()


def test_the_usual_collection_thresholds_return_after_startup():
    usual = gc.get_threshold()
    try:
        with GarbageCollector().tuned_for_startup():
            assert gc.get_threshold()[0] > usual[0]
        assert gc.get_threshold() == usual
    finally:
        gc.unfreeze()
