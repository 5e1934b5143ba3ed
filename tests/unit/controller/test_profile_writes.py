"""When a profile's status is written. Every write goes to every agent, so there must be few."""

import pytest

from devledger.cluster.errors import ForbiddenError, NotFoundError
from devledger.cluster.kinds import NODES, PROFILES
from tests.unit.controller.world import SWEEP_SECONDS

FLEET = ["node-1", "node-2", "node-3"]


@pytest.fixture(autouse=True)
async def fleet(world):
    for node in FLEET:
        world.add_node(node)


def add_profile(world, name="all", **spec):
    world.edit(PROFILES, name, {"metadata": {"uid": name}, "spec": spec})


async def read_profile(world, node):
    await world.report(node, profiles=["all"], profileVersions={"all": "all/1"})


def summary(world, name="all"):
    status = world.api.stored(PROFILES, name)["status"]
    return status["conditions"][0]["reason"], f"{status['updatedNodes']}/{status['nodes']}"


async def test_progress_is_written_every_ten_seconds_and_completion_at_once(world):
    add_profile(world)
    await world.start_operator()
    assert summary(world) == ("Progressing", "0/3")

    await read_profile(world, "node-1")
    await world.run_for(9)
    assert summary(world) == ("Progressing", "0/3")
    await world.run_for(3)
    assert summary(world) == ("Progressing", "1/3")

    await read_profile(world, "node-2")
    await read_profile(world, "node-3")
    await world.run_for(1)
    assert summary(world) == ("Ready", "3/3")


async def test_neither_time_nor_a_restart_rewrites_a_settled_status(world):
    add_profile(world)
    for node in FLEET:
        await read_profile(world, node)
    operator = await world.start_operator()
    world.take_writes()
    await world.run_for(SWEEP_SECONDS)
    await world.stop(operator)
    await world.start_operator()
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == []


async def test_a_node_whose_agent_never_starts_fails_the_rollout_through_time_alone(world):
    add_profile(world, nodeSelector={"new": "yes"})
    await world.start_operator()
    assert summary(world) == ("NoNodes", "0/0")
    world.edit(NODES, "new", {"metadata": {"labels": {"new": "yes"}}})
    await world.run_for(170)
    assert summary(world) == ("Progressing", "0/1")
    await world.run_for(25)
    assert summary(world) == ("NodesUnreachable", "0/1")


async def test_a_refused_status_holds_up_no_other_profile_and_is_retried(world):
    add_profile(world)
    add_profile(world, "other")
    world.api.fail("patch", PROFILES, ForbiddenError("denied by policy"))
    await world.start_operator()
    assert ("status" in world.api.stored(PROFILES, "all"), summary(world, "other")) == (False, ("Progressing", "0/3"))
    await world.run_for(1)
    assert summary(world) == ("Progressing", "0/3")


async def test_a_profile_that_is_deleted_during_the_write_is_no_error(world, caplog):
    add_profile(world)
    caplog.set_level("DEBUG", "devledger.cluster.retry")
    world.api.fail("patch", PROFILES, NotFoundError("it has gone"))
    await world.start_operator()
    assert "it has gone" not in caplog.text


async def test_the_status_of_a_deleted_profile_does_not_land_on_a_new_one_of_the_same_name(world, monkeypatch):
    add_profile(world)
    for node in FLEET:
        await read_profile(world, node)
    patch = world.api.patch

    async def replace_profile_then_patch(kind, *arguments, **options):
        if kind == PROFILES and world.api.stored(PROFILES, "all")["metadata"]["uid"] == "all":
            world.api.remove(PROFILES, "all")
            world.edit(PROFILES, "all", {"metadata": {"uid": "second"}})
        return await patch(kind, *arguments, **options)

    monkeypatch.setattr(world.api, "patch", replace_profile_then_patch)
    await world.start_operator()
    await world.run_for(20)
    assert summary(world) == ("Progressing", "0/3")
