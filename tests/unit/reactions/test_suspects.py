"""DeviceSuspect, from the ranking to a handler's cordon. The agent's change log plays its part."""

import pytest

from devledger.api import limits
from devledger.api.status import ChangeType
from devledger.cluster import kinds
from devledger.controller.handlers.suspects import RankingError
from devledger.history.trials import Scope, Suspect
from devledger.ledger.changes import ChangeLog
from tests.unit.placement.builders import GPU
from tests.unit.reactions.rig import HOME, Cluster

PERIOD = 900
ASKING = {"changes": ["DeviceSuspect"], "cordon": True}


@pytest.fixture
def cluster():
    cluster = Cluster()
    cluster.add_node("a")
    cluster.add_node("b")
    cluster.ranking = [accuse("a")]
    return cluster


def accuse(node):
    device = {"node": node, "device": "SIM-1", "hardware_id": "serial:7", "resource": GPU}
    return Suspect(scope=Scope.DEVICE, **device, holds=9, failed=9, suspect=True, score=9, evidence="9 of 9 failed.")


async def start_agent(cluster, node):
    """Does what a new agent does with the node's inventory."""
    status = cluster.status_of(node)
    log = ChangeLog().resume_from(status, []).record_suspects(status.suspects, [], cluster.clock.now())
    cluster.edit(kinds.INVENTORIES, node, {"status": {"changes": [change.to_json() for change in log.changes]}})
    await cluster.pass_time(1)


async def test_a_suspect_is_raised_once_across_restarts_and_nodes(cluster):
    async with cluster.operator():
        await cluster.add_handler(**ASKING)
        await start_agent(cluster, "a")
        [cordon] = cluster.client.every(kinds.CORDONS)
        assert cordon["spec"]["reason"] == "DeviceSuspect: SIM-1 is a suspect: 9 of 9 failed."
        cluster.client.remove(kinds.CORDONS, cordon["metadata"]["name"])
        await cluster.pass_time(2)

    async with cluster.operator():
        for ranking in ([accuse("a")], [], [accuse("a")], [accuse("b")]):
            cluster.ranking = ranking
            await cluster.pass_time(PERIOD)
            for node in "ab":
                await start_agent(cluster, node)
    assert cluster.ranking_count >= 5
    assert (cluster.client.every(kinds.CORDONS), cluster.handler_status().delivered) == ([], 1)


async def test_a_device_that_was_cleared_for_a_month_may_be_named_again(cluster):
    async with cluster.operator():
        await cluster.add_handler(**ASKING)
        await cluster.pass_time(31 * 86400)
        assert len(cluster.status_of("a").suspects) == 1
        cluster.ranking = []
        await cluster.pass_time(PERIOD)
        assert cluster.status_of("a").suspects == []


async def test_nothing_is_ranked_or_delivered_for_a_handler_that_does_not_ask(cluster):
    template = {"spec": {"template": {"spec": {"containers": [{"name": "main"}]}}}}
    cron_job = {"metadata": {"name": "diagnose", "namespace": HOME}, "spec": {"jobTemplate": template}}
    cluster.client.put(kinds.CRON_JOBS, cron_job)
    async with cluster.operator():
        await cluster.add_handler("all", cordon=True, job={"fromCronJob": "diagnose"})
        await cluster.pass_time(PERIOD)
        assert cluster.ranking_count == 0

        await cluster.add_handler("asks", **ASKING, select="id=SIM-0")
        await start_agent(cluster, "a")
        assert len(cluster.events("DeviceSuspect")) == 1
        assert cluster.client.every(kinds.CORDONS) == cluster.client.every(kinds.JOBS) == []

        cluster.client.remove(kinds.HANDLERS, "asks", HOME)
        await cluster.pass_time(1)
        await cluster.pass_time(PERIOD)
        assert cluster.ranking_count == 1


async def test_a_ranking_that_fails_shows_in_the_handler_until_one_succeeds(cluster):
    cluster.ranking = RankingError("no memory")
    async with cluster.operator():
        await cluster.add_handler(**ASKING)
        await cluster.pass_time(1)
        ready = cluster.handler_status().ready
        assert (ready.reason, ready.message) == ("RankingFailed", "the search for suspects failed: no memory")
        cluster.ranking = []
        await cluster.pass_time(62, step=31)
        await cluster.pass_time(1)
        assert cluster.handler_status().ready.reason == "Ready"


async def test_the_agent_does_not_repeat_a_suspect_that_has_left_its_log(cluster):
    async with cluster.operator():
        await cluster.add_handler(**ASKING)
        await start_agent(cluster, "a")
    status = cluster.status_of("a")
    [raised] = status.changes
    later = [raised.replace(sequence=2 + count, type=ChangeType.CHANGED) for count in range(limits.CHANGES)]
    log = ChangeLog().resume_from(status.replace(changes=later), [])
    assert log.record_suspects(status.suspects, [], cluster.clock.now()).changes == later
