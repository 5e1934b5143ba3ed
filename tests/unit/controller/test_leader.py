"""The election: one replica writes at a time, whatever happens to the other."""

from devledger.api import names
from devledger.cluster.errors import NoAnswerError
from devledger.cluster.kinds import LEASES, NODES
from devledger.controller.leader import Leadership
from tests.unit.controller.world import NODE

NAMESPACE = names.DEFAULT_NAMESPACE


def candidate(world, identity, client=None):
    return Leadership(client or world.api, NAMESPACE, identity, world.clock)


def lease_spec(world):
    return world.api.stored(LEASES, names.OPERATOR_LEASE, NAMESPACE)["spec"]


async def test_of_two_replicas_that_start_together_one_leads_and_stays_the_leader(world):
    replicas = [world.spawn(candidate(world, identity)) for identity in "ab"]
    await world.run_for(0)
    assert world.api.requests["create", "leases", 409] == 1
    for _ in range(60):
        assert [replica.is_leader() for replica in replicas] == [True, False]
        await world.run_for(1)
    assert (lease_spec(world)["holderIdentity"], lease_spec(world)["leaseTransitions"]) == ("a", 0)


async def test_a_leader_that_shuts_down_hands_over_within_two_seconds(world):
    leader = await world.start(candidate(world, "a"))
    standby = await world.start(candidate(world, "b"))
    await world.stop(leader)
    assert (leader.is_leader(), lease_spec(world)["holderIdentity"]) == (False, "")
    await world.run_for(2)
    assert (standby.is_leader(), lease_spec(world)["leaseTransitions"]) == (True, 1)


async def test_a_standby_that_shuts_down_leaves_the_lease_alone(world):
    await world.start(candidate(world, "a"))
    await world.stop(await world.start(candidate(world, "b")))
    assert lease_spec(world)["holderIdentity"] == "a"


async def test_a_leader_that_cannot_renew_stops_before_the_standby_takes_over(world):
    can_write = True
    leader = await world.start(candidate(world, "a", world.api.fenced(lambda: can_write)))
    standby = await world.start(candidate(world, "b"))
    can_write = False
    leader_each_second = ""
    for _ in range(16):
        leaders = [name for name, replica in (("a", leader), ("b", standby)) if replica.is_leader()]
        leader_each_second += "".join(leaders) or "-"
        await world.run_for(1)
    assert leader_each_second == "aaaaaaaa----bbbb"

    can_write = True
    await world.run_for(20)
    assert (leader.is_leader(), standby.is_leader()) == (False, True)


async def test_one_failed_renewal_does_not_cost_the_leadership(world):
    leader = await world.start(candidate(world, "a"))
    world.api.fail("update", LEASES, NoAnswerError("connection reset"))
    for _ in range(20):
        await world.run_for(1)
        assert leader.is_leader()


async def test_a_leader_whose_lease_is_taken_steps_down_without_overwriting_it(world):
    leader = await world.start(candidate(world, "a"))
    world.edit(LEASES, names.OPERATOR_LEASE, {"spec": {"holderIdentity": "b"}}, NAMESPACE)
    await world.run_for(4)
    assert (leader.is_leader(), lease_spec(world)["holderIdentity"]) == (False, "b")


async def test_a_deleted_lease_is_created_again(world):
    leader = await world.start(candidate(world, "a"))
    world.api.remove(LEASES, names.OPERATOR_LEASE, NAMESPACE)
    await world.run_for(4)
    assert (leader.is_leader(), lease_spec(world)["holderIdentity"]) == (True, "a")


async def test_an_operator_writes_nothing_until_the_lease_of_another_has_expired(world):
    world.edit(LEASES, names.OPERATOR_LEASE, {"spec": {"holderIdentity": "killed"}}, NAMESPACE)
    await world.start_operator()
    world.edit(NODES, NODE, {})
    await world.run_for(11)
    assert world.api.writes == []
    await world.run_for(1)
    assert world.ready()["reason"] == "WaitingForAgent"
