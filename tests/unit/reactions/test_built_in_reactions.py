"""Events, taints, evictions and their budget, from an agent's report to the objects in an API server in memory."""

import pytest

from devledger.api.names import TAINT_KEY
from devledger.cluster import kinds
from devledger.cluster.errors import (
    ConflictError,
    ForbiddenError,
    NamespaceTerminatingError,
    NotFoundError,
    TooManyRequestsError,
)
from devledger.reactions.evict import EvictPod
from devledger.reactions.taint import SetTaint
from tests.support.clock import START
from tests.unit.placement.builders import GPU
from tests.unit.reactions.builders import TWO
from tests.unit.reactions.rig import Cluster

FOREIGN_TAINT = {"key": "example.com/maintenance", "effect": "NoSchedule"}
EVICT_AT_ONCE = {"evict": True, "after": "0s"}


@pytest.fixture
def cluster():
    return Cluster()


def add_nodes_with_holders(cluster, *nodes):
    for node in nodes:
        cluster.add_node(node, onChange=EVICT_AT_ONCE)
        cluster.add_holder(node, f"on-{node}")


async def test_each_change_becomes_one_event_even_if_a_new_leader_handles_it_again(cluster):
    cluster.add_node("a")
    async with cluster.operator():
        await cluster.break_card("a")
        await cluster.mend_card("a")
    assert cluster.status_of("a").handled_sequence == 2

    cluster.edit(kinds.INVENTORIES, "a", {"status": {"handledSequence": None}})
    async with cluster.operator():
        assert cluster.status_of("a").handled_sequence == 2
    events = cluster.client.every(kinds.EVENTS)
    assert [(event["involvedObject"]["name"], event["reason"], event["type"]) for event in events] == [
        ("a", "DeviceUnhealthy", "Warning"),
        ("a", "DeviceRecovered", "Normal"),
    ]


async def test_a_node_is_tainted_once_its_fault_has_lasted_and_keeps_its_other_taints(cluster):
    cluster.add_node("a", [FOREIGN_TAINT], onChange={"taint": True}, **TWO)
    async with cluster.operator():
        await cluster.break_card("a")
        await cluster.pass_time(6.25)
        assert cluster.taint_keys("a") == [FOREIGN_TAINT["key"]]
        await cluster.pass_time(0.25)
        assert cluster.taint_keys("a") == [FOREIGN_TAINT["key"], TAINT_KEY]
        await cluster.mend_card("a")
        assert cluster.taint_keys("a") == [FOREIGN_TAINT["key"]]


async def test_a_fault_that_passes_in_time_neither_taints_nor_evicts(cluster):
    cluster.add_node("a", onChange={"taint": True, "evict": True}, **TWO)
    cluster.add_holder("a", "train")
    async with cluster.operator():
        await cluster.break_card("a")
        await cluster.pass_time(4)
        await cluster.mend_card("a")
        await cluster.pass_time(60)
    assert (cluster.taint_keys("a"), cluster.pod_names(), cluster.status_of("a").evicted_for) == ([], ["train"], {})


async def test_a_taint_does_not_overwrite_one_that_somebody_sets_at_the_same_moment(cluster, monkeypatch):
    cluster.add_node("a")
    read = cluster.client.get

    async def read_and_then_lose_the_race(*arguments):
        node = await read(*arguments)
        cluster.edit(kinds.NODES, "a", {"spec": {"taints": [FOREIGN_TAINT]}})
        return node

    monkeypatch.setattr(cluster.client, "get", read_and_then_lose_the_race)
    with pytest.raises(ConflictError):
        await SetTaint("a", tainted=True).apply(cluster.client)
    assert await SetTaint("a", tainted=True).apply(cluster.client)
    assert cluster.taint_keys("a") == [FOREIGN_TAINT["key"], TAINT_KEY]


@pytest.mark.parametrize(("node", "tainted"), [("tainted", True), ("clean", False), ("gone", True)])
async def test_a_node_that_needs_no_change_of_taint_is_not_written(cluster, node, tainted):
    cluster.add_node("tainted", [{"key": TAINT_KEY, "effect": "NoSchedule"}])
    cluster.add_node("clean")
    assert await SetTaint(node, tainted).apply(cluster.client)
    assert cluster.client.writes == []


async def test_an_eviction_is_recorded_for_its_resource_and_in_no_other_field(cluster):
    add_nodes_with_holders(cluster, "a", "b")
    async with cluster.operator():
        await cluster.break_card("a")
    status = cluster.status_of("a")
    assert (cluster.pod_names(), status.evicted_for, status.last_eviction_time) == (
        ["on-b"],
        {f"{GPU}=SIM-0": START},
        None,
    )


async def test_an_eviction_that_a_pod_disruption_budget_forbids_is_tried_again_at_the_next_sweep(cluster, caplog):
    add_nodes_with_holders(cluster, "a")
    async with cluster.operator() as operator:
        cluster.client.fail("evict", kinds.PODS, TooManyRequestsError("the budget web needs 1 healthy pod"), times=5)
        await cluster.break_card("a")
        assert cluster.pod_names() == ["on-a"]
        assert "cannot evict default/on-a yet: the budget web needs 1 healthy pod" in caplog.text
        for _ in range(5):
            await operator.sweep()
    assert cluster.pod_names() == []


@pytest.mark.parametrize("error", [NotFoundError("gone"), NamespaceTerminatingError("going")], ids=str)
async def test_a_pod_that_is_going_anyway_counts_as_evicted(cluster, error):
    cluster.client.fail("evict", kinds.PODS, error)
    assert await EvictPod("default", "train", "uid", "").apply(cluster.client)


async def test_an_eviction_that_is_forbidden_is_an_error(cluster):
    cluster.client.fail("evict", kinds.PODS, ForbiddenError("no role allows it"))
    with pytest.raises(ForbiddenError):
        await EvictPod("default", "train", "uid", "").apply(cluster.client)


async def test_a_new_pod_with_the_name_of_the_holder_is_not_evicted(cluster):
    cluster.client.put(kinds.PODS, {"metadata": {"name": "train", "namespace": "default", "uid": "new"}})
    assert await EvictPod("default", "train", "old", "").apply(cluster.client)
    assert cluster.pod_names() == ["train"]


async def test_an_eviction_spends_the_budget_for_an_hour_also_under_a_new_leader(cluster):
    add_nodes_with_holders(cluster, "a", "b")
    async with cluster.operator(budget="1"):
        await cluster.break_card("a")
        await cluster.mend_card("a")

    async with cluster.operator(budget="1") as operator:
        await cluster.break_card("b")
        await cluster.pass_time(3599)
        await operator.sweep()
        assert cluster.pod_names() == ["on-b"]
        assert list(operator.runner.budget.list_blocked()) == [("b", "SIM-0", "evict")]
        [warning] = cluster.events("DisruptionBudgetExceeded")
        assert warning["involvedObject"]["name"] == "b"
        assert warning["message"].endswith(f"the budget of 1 disrupted devices is used up for {GPU}")

        await cluster.pass_time(1)
        await operator.sweep()
        assert (cluster.pod_names(), list(operator.runner.budget.list_blocked())) == ([], [])


async def test_the_time_of_an_earlier_eviction_is_renewed_only_after_half_an_hour(cluster):
    add_nodes_with_holders(cluster, "a")
    recorded_minutes = []
    async with cluster.operator():
        for pod in ("first", "second", "third"):
            cluster.add_holder("a", pod)
            await cluster.break_card("a")
            assert pod not in cluster.pod_names()
            await cluster.mend_card("a")
            recorded_minutes.append((cluster.status_of("a").evicted_for[f"{GPU}=SIM-0"] - START).total_seconds() / 60)
            await cluster.pass_time(20 * 60)
    assert recorded_minutes == [0, 0, 40]


async def test_of_nodes_that_fail_together_only_the_budget_is_tainted_and_the_rest_wait_their_turn(cluster):
    for node in "abc":
        cluster.add_node(node, onChange={"taint": True}, **TWO)

    def tainted_nodes():
        return [node for node in "abc" if cluster.taint_keys(node)]

    async with cluster.operator(budget="1") as operator:
        for node in "abc":
            await cluster.break_card(node)
        await cluster.pass_time(7)
        assert tainted_nodes() == ["a"]
        await cluster.mend_card("a")
        await operator.sweep()
        assert tainted_nodes() in (["b"], ["c"])
