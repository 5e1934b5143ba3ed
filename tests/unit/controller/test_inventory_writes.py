"""The life of an inventory and of its history: a node that joins, goes silent, is deleted and returns."""

from datetime import timedelta

import pytest

from devledger.api import names
from devledger.api.model import format_time
from devledger.cluster.errors import ForbiddenError, NoAnswerError
from devledger.cluster.kinds import HISTORIES, INVENTORIES, LEASES, NODES
from devledger.history.filters import Filter
from devledger.history.usage import UsageOptions
from devledger.queries.reader import Reader
from devledger.queries.usage import Usage
from tests.support.clock import START, settle
from tests.unit.controller.world import LEASE_SECONDS, NODE, SWEEP_SECONDS
from tests.unit.placement.builders import GPU, cards, hold

USER_SPEC = {"spec": {"ignore": ["SIM-7"]}}


async def delete_node(world):
    world.running_agents.clear()
    world.api.remove(NODES, NODE)
    await settle()


async def test_a_new_node_gets_an_inventory_that_waits_for_its_agent(world):
    await world.start_operator()
    world.edit(NODES, NODE, {})
    await settle()
    assert (world.ready()["status"], world.ready()["reason"]) == ("False", "WaitingForAgent")

    await world.run_for(5)
    await world.report(fingerprint="f", observedGeneration=1)
    assert (world.ready()["status"], world.ready()["lastTransitionTime"]) == ("True", "2026-03-01T00:00:05Z")


async def test_an_inventory_that_the_watch_has_missed_is_adopted(world):
    operator = await world.start_operator()
    operator.inventory_feed.deaf = True
    world.add_node()
    await settle()
    assert world.api.requests["create", "deviceinventories", 409] == 1
    assert world.ready()["reason"] == "Ready"


async def test_a_status_write_that_gets_no_answer_is_repeated(world):
    world.add_node()
    world.api.fail("patch", INVENTORIES, NoAnswerError("timed out"))
    await world.start_operator()
    assert world.ready()["reason"] == "Ready"


async def test_a_silent_agent_shows_after_its_lease_expires_and_its_return_within_seconds(world):
    world.add_node()
    await world.start_operator()
    world.running_agents.clear()
    await world.run_for(LEASE_SECONDS)
    assert world.ready()["reason"] == "Ready"
    await world.run_for(SWEEP_SECONDS)
    assert (world.ready()["status"], world.ready()["reason"]) == ("False", "AgentSilent")

    world.renew_lease()
    await world.run_for(2)
    assert world.ready()["reason"] == "Ready"


async def test_many_agents_that_return_together_are_all_seen_at_the_next_poll(world):
    nodes = [f"node-{number}" for number in range(20)]
    for node in nodes:
        world.add_node(node)
    await world.start_operator()
    world.running_agents.clear()
    await world.run_for(LEASE_SECONDS + SWEEP_SECONDS)
    assert {world.ready(node)["reason"] for node in nodes} == {"AgentSilent"}
    world.running_agents.update(nodes)
    await world.run_for(2)
    assert {world.ready(node)["reason"] for node in nodes} == {"Ready"}


async def test_a_restart_does_not_clear_the_condition_of_a_silent_agent(world):
    world.add_node()
    operator = await world.start_operator()
    world.running_agents.clear()
    await world.run_for(LEASE_SECONDS + SWEEP_SECONDS)
    await world.stop(operator)
    world.take_writes()
    await world.start_operator()
    await world.run_for(LEASE_SECONDS + SWEEP_SECONDS)
    assert (world.ready()["reason"], world.take_writes()) == ("AgentSilent", [])


async def test_after_an_outage_of_the_api_server_agents_get_a_full_lease_to_renew(world):
    world.add_node()
    await world.start_operator()
    world.running_agents.clear()
    await world.run_for(LEASE_SECONDS)
    world.api.fail("list", LEASES, NoAnswerError("connection refused"))
    await world.run_for(LEASE_SECONDS)
    assert world.ready()["reason"] == "Ready"
    await world.run_for(2 * SWEEP_SECONDS)
    assert world.ready()["reason"] == "AgentSilent"


async def test_an_agent_whose_status_is_refused_says_so_through_its_lease(world):
    world.add_node()
    await world.start_operator()
    world.renew_lease(annotations={names.UNWRITTEN_ANNOTATION: "denied by policy"})
    await world.run_for(SWEEP_SECONDS)
    assert world.ready()["message"] == "the agent cannot write its report: denied by policy"
    world.renew_lease(annotations=None)
    await world.run_for(2)
    assert world.ready()["reason"] == "Ready"


@pytest.mark.parametrize("spec", [None, {"renewTime": None}, {"renewTime": "0000-01-01T00:00:00.000000Z"}])
async def test_a_malformed_lease_counts_as_no_renewal(world, spec):
    world.add_node()
    world.running_agents.clear()
    world.edit(LEASES, names.AGENT_LEASE_PREFIX + NODE, {"spec": spec}, names.DEFAULT_NAMESPACE)
    await world.start_operator()
    await world.run_for(LEASE_SECONDS + SWEEP_SECONDS)
    assert world.ready()["reason"] == "AgentSilent"


async def test_an_unreadable_status_is_reported_once_and_outlives_the_node(world):
    world.add_node(devices=[{"id": "SIM-0", "index": "first"}])
    await world.start_operator()
    await world.run_for(SWEEP_SECONDS)
    assert (world.ready()["reason"], world.take_writes()) == ("StatusUnreadable", [f"patch deviceinventories/{NODE}"])
    await delete_node(world)
    assert world.ready()["reason"] == "NodeNotFound"


async def test_the_node_gets_model_labels_for_as_long_as_they_are_asked_for(world):
    world.add_node(devices=cards(2, model="A100"), nodeLabels=True)
    world.edit(NODES, NODE, {"metadata": {"labels": {"zone": "a"}}})
    await world.start_operator()
    assert world.api.stored(NODES, NODE)["metadata"]["labels"] == {"zone": "a", f"{names.MODEL_LABEL_PREFIX}A100": "2"}
    await world.report(nodeLabels=None)
    assert world.api.stored(NODES, NODE)["metadata"]["labels"] == {"zone": "a"}


async def test_a_resource_that_has_moved_to_dra_is_removed_from_the_nodes_status(world):
    world.add_node(problems=[{"reason": "StaleAllocatable", "resource": GPU, "message": "it is left over"}])
    amounts = {"cpu": "4", GPU: "0"}
    world.edit(NODES, NODE, {"status": {"capacity": amounts, "allocatable": amounts}})
    await world.start_operator()
    assert world.api.stored(NODES, NODE)["status"] == {"capacity": {"cpu": "4"}, "allocatable": {"cpu": "4"}}


async def test_a_deleted_nodes_holds_are_saved_in_its_history_before_its_inventory_goes(world):
    world.add_node(assignments=[hold("SIM-0")])
    await world.start_operator()
    await world.run_for(10)
    world.renew_lease()
    await world.clock.run_for(20)
    world.take_writes()
    await delete_node(world)
    assert world.take_writes() == [f"create devicehistories/{NODE}", f"delete deviceinventories/{NODE}"]
    history = world.api.stored(HISTORIES, NODE)
    (lost,) = history["holds"]
    assert (lost["outcome"], lost["endedAt"]) == ("NodeLost", "2026-03-01T00:00:10Z")
    assert history["nodeGoneAt"] == "2026-03-01T00:00:30Z"


@pytest.mark.parametrize(
    "edit", [USER_SPEC, {"metadata": {"labels": {"a": "b"}}}, {"metadata": {"managedFields": [{"manager": "kubectl"}]}}]
)
async def test_an_inventory_that_a_user_has_written_outlives_its_node(world, edit):
    world.add_node()
    world.edit(INVENTORIES, NODE, edit)
    await world.start_operator()
    await delete_node(world)
    assert world.ready()["reason"] == "NodeNotFound"


async def test_a_spec_that_arrives_just_before_the_deletion_saves_the_inventory(world):
    world.add_node()
    operator = await world.start_operator()
    operator.inventory_feed.deaf = True
    world.edit(INVENTORIES, NODE, USER_SPEC)
    await delete_node(world)
    assert (world.inventory()["spec"], world.ready()["reason"]) == (USER_SPEC["spec"], "NodeNotFound")


async def test_a_node_that_only_the_cache_lacks_is_not_taken_for_deleted(world):
    world.add_node(assignments=[hold("SIM-0")])
    operator = await world.start_operator()
    world.take_writes()
    del operator.caches.nodes[NODE]
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == []


async def test_a_node_that_returns_takes_its_running_holds_back_out_of_the_history(world):
    world.add_node(assignments=[hold("SIM-0")])
    world.edit(INVENTORIES, NODE, USER_SPEC)
    await world.start_operator()
    await delete_node(world)
    assert world.api.stored(HISTORIES, NODE)["count"] == 1
    world.edit(NODES, NODE, {})
    await settle()
    history = world.api.stored(HISTORIES, NODE)
    assert (history.get("holds"), history.get("nodeGoneAt"), world.ready()["reason"]) == (None, None, "Ready")


async def test_a_new_leader_finds_the_marked_history_of_a_node_that_has_returned(world):
    world.add_node()
    managed_fields = [{"manager": names.OPERATOR_MANAGER, "fieldsV1": {"f:nodeGoneAt": {}}}]
    world.edit(HISTORIES, NODE, {"metadata": {"managedFields": managed_fields}, "nodeGoneAt": format_time(START)})
    await world.start_operator()
    await world.run_for(SWEEP_SECONDS)
    assert "nodeGoneAt" not in world.api.stored(HISTORIES, NODE)


async def test_histories_without_a_node_are_marked_and_deleted_after_30_days(world):
    world.add_node()
    world.edit(HISTORIES, NODE, {})
    world.edit(HISTORIES, "unmarked", {})
    for days in (29, 31):
        world.edit(HISTORIES, f"gone-{days}", {"nodeGoneAt": format_time(START - timedelta(days=days))})
    await world.start_operator()
    world.take_writes()
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == ["delete devicehistories/gone-31", "patch devicehistories/unmarked"]
    assert world.api.stored(HISTORIES, "unmarked")["nodeGoneAt"] == "2026-03-01T00:01:00Z"


async def bill(world, **wanted):
    answer = await Usage(Filter(**wanted), UsageOptions(), now=world.clock.now()).answer(Reader(world.api))
    return sum(total.device_hours for total in answer.rows), [gap.reason for gap in answer.gaps]


def add_history_of_gone_node(world, node, ended_days_ago):
    """Its one hold lasted for 36 hours."""
    ended_at = START - timedelta(days=ended_days_ago)
    times = {"startedAt": format_time(ended_at - timedelta(hours=36)), "endedAt": format_time(ended_at)}
    history = {
        "holds": [hold("SIM-0", outcome="Succeeded", **times)],
        "completeSince": format_time(START - timedelta(days=90)),
        "nodeGoneAt": format_time(START - timedelta(days=31)),
    }
    world.edit(HISTORIES, node, history)


@pytest.mark.parametrize("selection", [{}, {"node": "gone-a"}], ids=["all nodes", "that node"])
async def test_a_bill_that_loses_the_hours_of_an_expired_history_is_marked(world, selection):
    add_history_of_gone_node(world, "gone-a", ended_days_ago=35)
    add_history_of_gone_node(world, "gone-b", ended_days_ago=50)
    since = START - timedelta(days=40)
    assert await bill(world, since=since, **selection) == (36, [])

    await world.start_operator()
    await world.run_for(SWEEP_SECONDS)
    assert await bill(world, since=since, **selection) == (0, ["HistoryShort"])
    assert await bill(world, since=START - timedelta(days=34), **selection) == (0, [])

    world.add_node()  # This makes the operator tidy the histories again.
    await world.run_for(3 * SWEEP_SECONDS)
    (expired,) = world.api.every(HISTORIES)
    assert (expired["metadata"]["name"], expired["lastExpiredNode"]) == (names.EXPIRED_HISTORIES, "gone-a")
    assert "nodeGoneAt" not in expired


async def test_a_bill_is_marked_if_nothing_tells_when_a_lost_node_was_last_alive(world):
    world.add_node(assignments=[hold("SIM-0")])
    await world.run_for(3600)
    await delete_node(world)
    world.api.remove(LEASES, names.AGENT_LEASE_PREFIX + NODE, names.DEFAULT_NAMESPACE)
    await world.start_operator()
    _, reasons = await bill(world, since=START + timedelta(minutes=30))
    assert reasons == ["HistoryShort"]


async def test_a_history_that_cannot_be_written_holds_up_no_other_and_is_tried_at_the_next_sweep(world):
    world.edit(HISTORIES, "a", {})
    world.edit(HISTORIES, "b", {})
    world.api.fail("patch", HISTORIES, ForbiddenError("denied by policy"))
    await world.start_operator()
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == ["patch devicehistories/b"]
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == ["patch devicehistories/a"]
