"""DeviceHandlers, from their spec to their Jobs, cordons and status in an API server in memory."""

import base64

import pytest

from devledger.api import names
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from tests.unit.placement.builders import GPU
from tests.unit.reactions.builders import failed
from tests.unit.reactions.rig import HOME, SWEEP_SECONDS, Cluster, nodes_charged

JOB = {"fromCronJob": "diagnose"}
FAULTS = ["DeviceUnhealthy"]
OVER_QUOTA = ForbiddenError("exceeded quota")


@pytest.fixture
def cluster():
    cluster = Cluster()
    cluster.add_node("a")
    cluster.add_node("b")
    add_cron_job(cluster, "diagnose")
    return cluster


def add_cron_job(cluster, name):
    template = {"spec": {"template": {"spec": {"containers": [{"name": "main"}]}}}}
    cluster.client.put(
        kinds.CRON_JOBS, {"metadata": {"name": name, "namespace": HOME}, "spec": {"jobTemplate": template}}
    )


def jobs(cluster):
    """Returns the node and the change that each Job was told of, in the order of their creation."""
    told = []
    for job in cluster.client.every(kinds.JOBS):
        [container] = job["spec"]["template"]["spec"]["containers"]
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        told.append((variables["DEVLEDGER_NODE"], variables["DEVLEDGER_CHANGE"]))
    return told


def cordoned_nodes(cluster):
    return [cordon["spec"]["node"] for cordon in cluster.client.every(kinds.CORDONS)]


def uncordon(cluster):
    [cordon] = cluster.client.every(kinds.CORDONS)
    cluster.client.remove(kinds.CORDONS, cordon["metadata"]["name"])


async def edit_handler(cluster, **patch):
    cluster.edit(kinds.HANDLERS, "look", patch, HOME)
    await cluster.pass_time(1)


async def test_each_change_starts_a_job_and_is_counted(cluster):
    async with cluster.operator() as operator:
        await cluster.add_handler(job=JOB)
        await cluster.break_card("a")
        await cluster.mend_card("a")
        await cluster.pass_time(1)
        await cluster.break_card("b")
        await cluster.pass_time(1)
        assert operator.metrics("devledger_handler_attempts_total")["look", "delivered"] == 3
        assert operator.metrics("devledger_handler_failing") == {}
    assert jobs(cluster) == [("a", "DeviceUnhealthy"), ("a", "DeviceRecovered"), ("b", "DeviceUnhealthy")]
    status = cluster.handler_status()
    assert (status.ready.status, status.delivered, status.failed) == ("True", 3, 0)


async def test_a_leader_that_repeats_a_change_makes_no_second_job(cluster):
    async with cluster.operator():
        await cluster.add_handler(job=JOB)
        await cluster.break_card("a")
    cluster.edit(kinds.INVENTORIES, "a", {"status": {"handledSequence": None}})
    async with cluster.operator():
        await cluster.pass_time(1)
    assert (len(jobs(cluster)), cluster.handler_status().failed, cluster.status_of("a").handled_sequence) == (1, 0, 1)


async def test_a_restart_that_finds_nothing_changed_writes_nothing(cluster):
    async with cluster.operator():
        await cluster.add_handler(job=JOB, cordon=True)
        await cluster.break_card("a")
        await cluster.pass_time(2, step=1)
    cluster.client.writes.clear()
    async with cluster.operator():
        await cluster.pass_time(2 * SWEEP_SECONDS, step=30)
    assert cluster.client.writes == []


async def test_a_handler_gets_the_changes_since_its_creation_although_no_operator_ran(cluster):
    await cluster.break_card("a")
    await cluster.pass_time(10)
    await cluster.add_handler(job=JOB)
    await cluster.break_card("b")
    await cluster.pass_time(10)
    async with cluster.operator():
        assert jobs(cluster) == [("b", "DeviceUnhealthy")]


async def test_for_delays_a_change_and_skips_one_that_is_undone(cluster):
    async with cluster.operator():
        await cluster.add_handler(job=JOB, changes=FAULTS, **{"for": "30s"})
        await cluster.break_card("a")
        await cluster.break_card("b")
        await cluster.pass_time(30)
        await cluster.mend_card("a")
        assert jobs(cluster) == []
        await cluster.pass_time(2)
        assert jobs(cluster) == [("b", "DeviceUnhealthy")]


async def test_a_failing_action_keeps_its_changes_in_order_and_holds_up_no_other(cluster):
    async with cluster.operator() as operator:
        await cluster.add_handler(job=JOB, cordon=True)
        cluster.client.fail("create", kinds.JOBS, OVER_QUOTA, times=2)
        await cluster.break_card("a")
        await cluster.mend_card("a")
        await cluster.pass_time(0.21)
        status = cluster.handler_status()
        assert (status.ready.reason, status.last_error, status.waiting) == ("Failing", "job: exceeded quota", 1)
        assert operator.metrics("devledger_handler_failing") == {("look", "Failing"): 1}
        assert (cordoned_nodes(cluster), len(cluster.events("DeviceRecovered"))) == (["a"], 1)
        assert cluster.status_of("a").handled_sequence is None

        await cluster.pass_time(3, step=0.5)
    assert jobs(cluster) == [("a", "DeviceUnhealthy"), ("a", "DeviceRecovered")]
    status = cluster.handler_status()
    assert (status.ready.reason, status.failed, status.waiting) == ("Ready", 2, 0)
    assert cluster.status_of("a").handled_sequence == 2


async def test_a_change_is_given_up_after_give_up_after_and_the_status_names_it(cluster):
    async with cluster.operator():
        await cluster.add_handler(job=JOB, giveUpAfter="10m")
        cluster.client.fail("create", kinds.JOBS, OVER_QUOTA, times=100)
        await cluster.break_card("a")
        await cluster.pass_time(600, step=60)
        assert cluster.handler_status().dropped == 0
        await cluster.pass_time(120, step=60)
    status = cluster.handler_status()
    assert (status.dropped, status.waiting, status.ready.reason) == (1, 0, "Failing")
    assert status.last_dropped == "job: DeviceUnhealthy of SIM-0 on a: exceeded quota"
    assert cluster.status_of("a").handled_sequence == 1


@pytest.mark.parametrize("is_created_again", [False, True])
async def test_changes_that_wait_when_their_inventory_is_deleted_count_as_dropped(cluster, is_created_again):
    async with cluster.operator():
        await cluster.add_handler(job=JOB)
        await cluster.break_card("a")
        cluster.client.fail("create", kinds.JOBS, OVER_QUOTA, times=100)
        await cluster.mend_card("a")
        await cluster.break_card("a")
        await cluster.pass_time(2, step=0.5)

        cluster.client.remove(kinds.INVENTORIES, "a")
        if is_created_again:
            cluster.add_node("a")
        await cluster.pass_time(60, step=5)
    status = cluster.handler_status()
    assert (status.delivered, status.dropped, status.waiting) == (1, 2, 0)
    assert status.last_dropped == "job: DeviceUnhealthy of SIM-0 on a: the node's inventory was deleted"


async def test_a_fault_that_has_not_lasted_when_its_inventory_is_deleted_is_not_dropped(cluster):
    async with cluster.operator() as operator:
        await cluster.add_handler(job=JOB, **{"for": "10m"})
        await cluster.break_card("a")
        cluster.client.remove(kinds.INVENTORIES, "a")
        await operator.sweep()
        await cluster.pass_time(1200, step=60)
    assert (jobs(cluster), cluster.handler_status().dropped) == ([], 0)


async def test_a_handler_that_is_deleted_releases_the_changes_that_it_held_back(cluster):
    async with cluster.operator() as operator:
        await cluster.add_handler(job={"fromCronJob": "missing"})
        await cluster.break_card("a")
        await cluster.pass_time(2, step=1)
        assert cluster.status_of("a").handled_sequence is None
        cluster.client.remove(kinds.HANDLERS, "look", HOME)
        await cluster.pass_time(1)
        assert operator.metrics("devledger_handler_failing") == {}
    assert (cluster.status_of("a").handled_sequence, cluster.status_of("a").cursors) == (1, {})


async def test_a_cron_job_that_is_applied_after_its_handler_is_found_within_seconds(cluster):
    async with cluster.operator():
        await cluster.add_handler(job={"fromCronJob": "late"})
        status = cluster.handler_status()
        assert (status.ready.reason, status.last_error) == ("BrokenReference", f"job: {HOME} has no CronJob late")
        add_cron_job(cluster, "late")
        await cluster.pass_time(5)
        assert cluster.handler_status().ready.reason == "Ready"


async def test_a_secret_that_loses_its_key_is_noticed_at_the_next_sweep(cluster):
    url = base64.b64encode(b"https://receiver.invalid/hook").decode()
    cluster.client.put(kinds.SECRETS, {"metadata": {"name": "hook", "namespace": HOME}, "data": {"url": url}})
    async with cluster.operator():
        await cluster.add_handler(webhook={"urlFrom": {"secretKeyRef": {"name": "hook", "key": "url"}}})
        cluster.edit(kinds.SECRETS, "hook", {"data": {"url": None}}, HOME)
        await cluster.pass_time(SWEEP_SECONDS - 2)
        assert cluster.handler_status().ready.reason == "Ready"
        await cluster.pass_time(2)
    assert cluster.handler_status().last_error == "webhook: the Secret hook has no key url"


async def test_a_reference_that_the_operator_may_not_read_is_broken(cluster):
    async with cluster.operator():
        cluster.client.fail("get", kinds.CRON_JOBS, ForbiddenError("cronjobs is forbidden"), times=10)
        await cluster.add_handler(job=JOB)
    status = cluster.handler_status()
    assert (status.ready.reason, status.last_error) == ("BrokenReference", "job: cronjobs is forbidden")


async def test_changes_wait_for_a_selector_to_be_corrected(cluster):
    async with cluster.operator():
        await cluster.add_handler(job=JOB, select="model")
        await cluster.break_card("a")
        await cluster.pass_time(10)
        status = cluster.handler_status()
        assert (status.ready.reason, jobs(cluster)) == ("InvalidSpec", [])
        assert status.last_error.startswith("spec.select: ")
        await edit_handler(cluster, spec={"select": "model=*H100*"})
    assert (cluster.handler_status().ready.reason, jobs(cluster)) == ("Ready", [("a", "DeviceUnhealthy")])


async def test_an_action_that_is_added_gets_no_earlier_change_although_another_still_waits_for_it(cluster):
    async with cluster.operator():
        await cluster.add_handler(job={"fromCronJob": "missing"})
        await cluster.break_card("a")
        await edit_handler(cluster, spec={"job": JOB, "cordon": True})
        await cluster.break_card("b")
    assert (jobs(cluster), cordoned_nodes(cluster)) == ([("a", "DeviceUnhealthy"), ("b", "DeviceUnhealthy")], ["b"])


async def test_a_handler_with_a_field_of_a_later_release_does_nothing(cluster):
    async with cluster.operator():
        await cluster.add_handler(job=JOB, onlyOnWeekdays=True)
        await cluster.break_card("a")
    status = cluster.handler_status()
    assert (status.ready.reason, jobs(cluster)) == ("InvalidSpec", [])
    assert "onlyOnWeekdays" in status.last_error


async def test_a_test_is_answered_for_each_action_and_creates_nothing(cluster):
    async with cluster.operator():
        await cluster.add_handler(job=JOB, cordon=True)
        await edit_handler(cluster, status={"test": {"id": "first"}})
        passed = cluster.handler_status().test
        cluster.client.fail("create", kinds.JOBS, OVER_QUOTA)
        await edit_handler(cluster, status={"test": {"id": "second", "results": None}})
        refused = cluster.handler_status().test
    assert [(result.action, result.passed) for result in passed.results] == [("job", True), ("cordon", True)]
    assert (refused.id, refused.results[0].passed, refused.results[0].answer) == ("second", False, "exceeded quota")
    assert (jobs(cluster), cordoned_nodes(cluster), cluster.handler_status().delivered) == ([], [], 0)


async def test_a_cordon_names_its_handler_and_cause_and_outlasts_a_recovery(cluster):
    async with cluster.operator():
        await cluster.add_handler(cordon=True)
        await cluster.break_card("a")
        await cluster.mend_card("a")
    [cordon] = cluster.client.every(kinds.CORDONS)
    spec = cordon["spec"]
    assert (spec["node"], spec["device"], spec["by"]) == ("a", "SIM-0", "handler/look")
    assert spec["reason"] == "DeviceUnhealthy: news of SIM-0 on a"
    assert cordon["metadata"]["labels"] == {names.HANDLER_LABEL: "look"}


async def test_a_cordon_spends_the_budget_also_under_a_new_leader_until_somebody_uncordons(cluster):
    async with cluster.operator(budget="1"):
        await cluster.add_handler(cordon=True)
        await cluster.break_card("a")
    async with cluster.operator(budget="1") as operator:
        await cluster.break_card("b")
        assert (cordoned_nodes(cluster), nodes_charged(operator.runner)) == (["a"], {GPU: {"a"}})
        assert list(operator.runner.budget.list_blocked()) == [("b", "SIM-0", "handler/look/cordon")]
        uncordon(cluster)
        await cluster.pass_time(1)
        await operator.sweep()
        assert cordoned_nodes(cluster) == ["b"]


async def test_a_cordon_waits_until_the_report_can_be_trusted(cluster):
    cluster.edit(kinds.INVENTORIES, "a", {"status": failed("nvml")})
    async with cluster.operator():
        await cluster.add_handler(cordon=True)
        await cluster.break_card("a")
        await cluster.pass_time(1)
        assert cordoned_nodes(cluster) == []
        assert cluster.handler_status().last_error == "cordon: the node's report is not trusted (SourceFailed)"
        cluster.edit(kinds.INVENTORIES, "a", {"status": {"sources": None}})
        await cluster.pass_time(30)
    assert cordoned_nodes(cluster) == ["a"]
