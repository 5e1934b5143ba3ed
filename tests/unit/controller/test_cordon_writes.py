"""What the operator does for a DeviceCordon: its status, its Events and its drain."""

import pytest

from devledger.cluster.errors import (
    ConflictError,
    ForbiddenError,
    NoAnswerError,
    NotLeaderError,
    ServerUnavailableError,
    TooManyRequestsError,
)
from devledger.cluster.kinds import CORDONS, EVENTS, PODS
from tests.support.clock import settle
from tests.unit.controller.world import NODE, SWEEP_SECONDS
from tests.unit.placement.builders import cards, hold

WITHHELD = cards(2, changed={0: {"cordoned": True}})


@pytest.fixture(autouse=True)
async def held_device(world):
    world.add_pod()
    world.add_node(assignments=[hold("SIM-0")])
    await world.start_operator()
    world.take_writes()


async def cordon(world, *, drain=False):
    world.edit(CORDONS, "rma", {"spec": {"node": NODE, "device": "SIM-0", "by": "alice", "drain": drain}})
    await settle()


def status(world):
    return world.api.stored(CORDONS, "rma")["status"]


def pod_exists(world):
    return world.api.stored(PODS, "holder", "default") is not None


async def test_a_cordon_notifies_the_holder_once_and_leaves_it_running(world):
    await cordon(world)
    assert status(world)["phase"] == "Pending"
    await world.report(devices=WITHHELD)
    assert (status(world)["phase"], status(world)["holders"][0]["state"]) == ("Cordoned", "Holds")
    assert (world.event_reasons(), pod_exists(world)) == (["DeviceCordoned"], True)
    world.take_writes()
    await world.run_for(SWEEP_SECONDS)
    await world.report(devices=WITHHELD, fingerprint="other")
    assert world.take_writes() == []


async def test_a_drain_evicts_only_after_the_agent_withholds_the_device(world):
    await cordon(world, drain=True)
    await world.run_for(10)
    assert pod_exists(world)
    await world.report(devices=WITHHELD)
    assert not pod_exists(world)
    assert (status(world)["phase"], status(world)["holders"][0]["state"]) == ("Draining", "Evicted")
    await world.report(assignments=[hold("SIM-0", endedAt="2026-03-01T00:00:10Z")])
    assert (status(world)["phase"], status(world).get("holders")) == ("Cordoned", None)


async def test_a_disruption_budget_shows_in_the_status_and_the_eviction_is_retried(world):
    await world.report(devices=WITHHELD)
    world.api.fail("evict", PODS, TooManyRequestsError("the budget web allows no disruption"), times=4)
    await cordon(world, drain=True)
    assert status(world)["message"] == "1 pod left; not evicted: default/holder: the budget web allows no disruption"
    assert pod_exists(world)
    await world.run_for(12)
    assert (pod_exists(world), world.event_reasons()) == (False, ["DeviceCordoned"])


@pytest.mark.parametrize("error", [ServerUnavailableError, NoAnswerError, NotLeaderError])
async def test_an_eviction_that_never_reached_the_server_is_not_blamed_on_the_pod(world, error):
    await world.report(devices=WITHHELD)
    world.api.fail("evict", PODS, error("try again"))
    await cordon(world, drain=True)
    assert status(world)["holders"][0]["state"] == "Evicted"
    assert world.take_writes().count("patch devicecordons/rma") == 1


async def test_a_refused_event_does_not_hold_up_a_drain(world):
    await world.report(devices=WITHHELD)
    world.api.fail("create", EVENTS, ForbiddenError("exceeded quota"), times=10)
    await cordon(world, drain=True)
    assert not pod_exists(world)


async def test_a_pod_on_another_node_is_not_evicted_on_the_agents_report(world):
    world.add_pod("elsewhere", node="node-2")
    await world.report(devices=WITHHELD, assignments=[hold("SIM-0", pod="elsewhere")])
    await cordon(world, drain=True)
    await world.run_for(10)
    assert status(world)["holders"][0]["state"] == "Unconfirmed"
    assert world.take_writes() == ["patch devicecordons/rma", "create devicehistories/node-1"]


async def test_after_a_conflict_the_status_follows_the_edit_that_caused_it(world):
    world.api.fail("patch", CORDONS, ConflictError("the object has been modified"))
    await cordon(world)
    assert "status" not in world.api.stored(CORDONS, "rma")
    await cordon(world, drain=True)
    assert status(world)["observedGeneration"] == 2
