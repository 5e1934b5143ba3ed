"""What counts against the budget of devices, and how what it holds back is shown."""

import pytest

from devledger.api.kinds import DeviceInventory
from devledger.api.model import format_time
from devledger.cluster import kinds
from devledger.queries.budget import check_budget
from tests.unit.placement.builders import GPU, hold
from tests.unit.reactions.builders import BROKEN, gpus
from tests.unit.reactions.rig import Cluster, settle

DAY = 24 * 3600


@pytest.fixture
def cluster():
    cluster = Cluster()
    for name in "ab":
        cluster.add_node(name, devices=gpus(8))
    return cluster


async def report(cluster, node, change_type, indexes, **row_fields):
    """Plays an agent that reports the same change of several cards."""
    status = cluster.client.stored(kinds.INVENTORIES, node)["status"]
    devices, changes = list(status["devices"]), list(status.get("changes", []))
    for index in indexes:
        devices[index] = gpus(8)[index] | row_fields
        change = {"time": format_time(cluster.clock.now()), "type": change_type, "device": f"SIM-{index}"}
        changes.append(change | {"sequence": len(changes) + 1, "resource": GPU, "message": "news"})
    cluster.edit(kinds.INVENTORIES, node, {"status": {"devices": devices, "changes": changes}})
    await settle()


async def fail(cluster, node, *indexes):
    await report(cluster, node, "DeviceUnhealthy", indexes, **BROKEN)


async def pull(cluster, node, *indexes):
    await report(cluster, node, "DeviceRemoved", indexes, **BROKEN, missingSince=format_time(cluster.clock.now()))


def cordoned(cluster):
    specs = [cordon["spec"] for cordon in cluster.client.every(kinds.CORDONS)]
    return sorted(f"{spec['node']}/{spec['device']}" for spec in specs)


async def test_a_small_cluster_may_cordon_three_devices_and_the_handler_counts_the_rest(cluster):
    async with cluster.operator(budget="10%") as operator:
        await cluster.add_handler(cordon=True)
        await fail(cluster, "a", 0)
        await fail(cluster, "b", 0, 1, 2, 3)
        await cluster.pass_time(1)
        assert cordoned(cluster) == ["a/SIM-0", "b/SIM-0", "b/SIM-1"]
        status = cluster.handler_status()
        assert (status.ready.reason, status.waiting, status.held_back) == ("DisruptionBudgetExceeded", 1, 2)
        assert status.last_error == "cordon: the disruption budget holds back b/SIM-2, b/SIM-3"

        await report(cluster, "b", "DeviceRecovered", (2, 3))
        await operator.sweep()
        await cluster.pass_time(1)
        status = cluster.handler_status()
        assert (status.ready.reason, status.waiting, status.held_back) == ("Ready", 0, 0)


async def delete_node(cluster):
    cluster.client.remove(kinds.NODES, "a")


async def pull_the_card(cluster):
    await pull(cluster, "a", 0)


async def unlist_the_card(cluster):
    cluster.edit(kinds.INVENTORIES, "a", {"status": {"devices": gpus(8)[1:]}})


@pytest.mark.parametrize("take_away", [delete_node, pull_the_card, unlist_the_card])
async def test_the_cordon_of_what_is_gone_spends_nothing(cluster, take_away):
    async with cluster.operator(budget="1") as operator:
        await cluster.add_handler(cordon=True)
        await fail(cluster, "a", 0)
        await fail(cluster, "b", 0)
        await cluster.pass_time(5)
        assert cordoned(cluster) == ["a/SIM-0"]
        await take_away(cluster)
        await settle()
        await operator.sweep()
        assert cordoned(cluster) == ["a/SIM-0", "b/SIM-0"]


async def test_cards_that_all_vanish_at_once_are_cordoned_only_within_the_budget(cluster):
    async with cluster.operator(budget="2") as operator:
        await cluster.add_handler(cordon=True)
        await pull(cluster, "a", *range(8))
        for seconds in (10, DAY - 20, 20):
            await cluster.pass_time(seconds)
            await operator.sweep()
            assert cordoned(cluster) == ["a/SIM-0", "a/SIM-1"]
        await fail(cluster, "b", 0)
        assert "b/SIM-0" in cordoned(cluster)


async def test_a_replug_cordons_nothing_even_if_it_is_repeated(cluster):
    async with cluster.operator():
        await cluster.add_handler(changes=["DeviceUnhealthy", "DeviceRemoved"], cordon=True)
        for _ in range(2):
            await pull(cluster, "a", 0)
            await cluster.pass_time(4, step=1)
            await report(cluster, "a", "DeviceAdded", [0])
            await cluster.pass_time(1)
        await cluster.pass_time(10)
        assert cordoned(cluster) == []
        await pull(cluster, "a", 0)
        await cluster.pass_time(7)
        assert cordoned(cluster) == ["a/SIM-0"]


async def test_only_the_cordon_of_a_device_without_an_identity_goes_with_its_node(cluster):
    uuid = "GPU-8a2f0c1e-1111-2222-3333-444455556666"
    async with cluster.operator():
        await cluster.add_handler(cordon=True)
        for node, hardware_id in (("a", "a/path:/dev/snd"), ("b", uuid)):
            change = {"sequence": 1, "time": format_time(cluster.clock.now()), "type": "DeviceUnhealthy"}
            change |= {"device": "SIM-0", "hardwareID": hardware_id, "message": "news"}
            devices = gpus(1, hardwareID=hardware_id, **BROKEN)
            cluster.edit(kinds.INVENTORIES, node, {"status": {"devices": devices, "changes": [change]}})
            await settle()
    on_a, on_b = cluster.client.every(kinds.CORDONS)
    [owner] = on_a["metadata"]["ownerReferences"]
    assert (owner["kind"], owner["uid"]) == ("Node", cluster.client.stored(kinds.NODES, "a")["metadata"]["uid"])
    assert "ownerReferences" not in on_b["metadata"]


def doctor_says(cluster):
    inventories = [DeviceInventory.model_validate(stored) for stored in cluster.client.every(kinds.INVENTORIES)]
    return [finding.message for finding in check_budget(inventories)]


async def test_one_device_counts_once_and_doctor_names_the_evictions_that_wait(cluster):
    for node in "ab":
        cluster.edit(kinds.INVENTORIES, node, {"status": {"onChange": {"evict": True, "after": "0s"}}})
    async with cluster.operator(budget="1"):
        for pod in ("first", "second"):
            cluster.add_holder("a", pod)
            await cluster.break_card("a")
            await cluster.mend_card("a")
        cluster.add_holder("b", "third")
        await cluster.break_card("b")
        await cluster.pass_time(2)
        assert cluster.pod_names() == ["third"]
        assert doctor_says(cluster) == ["DisruptionBudgetExceeded: the budget holds back evictions on b (SIM-0)"]

    await cluster.mend_card("b")
    async with cluster.operator(budget="1"):
        await cluster.pass_time(2)
        assert doctor_says(cluster) == []


async def test_a_pod_with_more_failed_devices_than_the_budget_has_places_is_evicted(cluster):
    cluster.add_holder("a", "large")
    held = hold("SIM-0", "SIM-1", "SIM-2", pod="large", reason="DeviceUnhealthy")
    status = {"onChange": {"evict": True, "after": "0s"}, "devices": gpus(3, **BROKEN), "assignments": [held]}
    cluster.edit(kinds.INVENTORIES, "a", {"status": status})
    async with cluster.operator(budget="2"):
        assert cluster.pod_names() == []
    assert sorted(cluster.status_of("a").evicted_for) == [f"{GPU}=SIM-{index}" for index in range(3)]
