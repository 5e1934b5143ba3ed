"""A StatefulSet's pod is replaced, and at each step the scheduler counts room for the old pod or for the next."""

from datetime import timedelta

import pytest

from devledger.api import names
from devledger.api.model import format_time
from devledger.cluster.errors import ForbiddenError
from devledger.cluster.kinds import INVENTORIES, PODS
from tests.support.memory_client import merge_patch
from tests.unit.controller.pin_cluster import PinCluster, manifest
from tests.unit.placement.builders import GPU, hold

OWNER = {"kind": "StatefulSet", "name": "db", "controller": True}


async def create_replica(operator, uid, phase="Pending", **spec):
    pod = manifest("db-0", cpu="2", use="SIM-0", spec={"priority": 7, "priorityClassName": "mid", **spec})
    admitted, _ = await operator.webhook.admit(merge_patch(pod, {"metadata": {"ownerReferences": [OWNER]}}))
    operator.client.put(PODS, merge_patch(admitted, {"metadata": {"uid": uid}, "status": {"phase": phase}}))
    await operator.settle()


async def start_deleting(operator):
    deadline = format_time(operator.clock.now() + timedelta(seconds=30))
    await operator.change_pod("db-0", {"metadata": {"deletionTimestamp": deadline}})


async def end_replica(operator, *other_holds):
    await operator.delete_pod("db-0")
    await operator.report_holds("node-1", *other_holds)


def list_stand_ins(operator):
    return [pod for pod in operator.client.every(PODS) if pod["metadata"]["namespace"] == names.DEFAULT_NAMESPACE]


def list_keeping_uids(operator):
    return [keep["podUID"] for keep in operator.client.stored(INVENTORIES, "node-1")["status"].get("kept", [])]


@pytest.fixture
async def operator():
    async with PinCluster().running() as running:
        await running.add_node()
        await create_replica(running, "old", "Running", nodeName="node-1")
        await running.report_holds("node-1", hold("SIM-0", pod="old"))
        yield running


async def test_a_stand_in_is_nominated_from_the_deletion_of_a_pod_until_the_next_one_is(operator):
    assert (list_keeping_uids(operator), list_stand_ins(operator)) == (["old"], [])
    await start_deleting(operator)
    (stand_in,) = list_stand_ins(operator)
    assert (stand_in["status"]["nominatedNodeName"], stand_in["spec"]["priorityClassName"]) == ("node-1", "mid")
    assert stand_in["spec"]["containers"][0]["resources"] == {"limits": {"cpu": "2000m", GPU: "1"}}

    await end_replica(operator)
    operator.client.writes.clear()
    await create_replica(operator, "new")
    pod_writes = [(write.verb, write.name) for write in operator.client.writes if write.plural == "pods"]
    assert pod_writes[:2] == [("patch", "db-0"), ("delete", stand_in["metadata"]["name"])]
    assert (operator.node_sent_to("db-0"), list_stand_ins(operator)) == ("node-1", [])

    await operator.change_pod("db-0", {"spec": {"nodeName": "node-1"}, "status": {"nominatedNodeName": None}})
    await operator.report_holds("node-1", hold("SIM-0", pod="new"))
    assert (list_keeping_uids(operator), list_stand_ins(operator)) == (["new"], [])


async def test_another_pinned_pod_gets_the_device_after_the_period_which_a_restart_does_not_prolong(operator):
    await operator.create_pod(manifest(use="SIM-0", spec={"priority": 7}))
    assert operator.nominated_node() is None
    await end_replica(operator)
    await operator.pass_time(30)
    operator.client.writes.clear()
    await operator.restart_operator()
    await operator.pass_time(29)
    assert (operator.is_gated(), len(list_stand_ins(operator)), operator.client.writes) == (True, 1, [])

    await operator.pass_time(1)
    assert (operator.node_sent_to(), list_stand_ins(operator), list_keeping_uids(operator)) == ("node-1", [], [])


async def test_any_replica_nominates_the_stand_in_before_the_pod_is_deleted(operator):
    operator.leading.clear()
    await operator.announce_deletion("db-0")
    (stand_in,) = list_stand_ins(operator)
    assert stand_in["status"]["nominatedNodeName"] == "node-1"

    operator.leading.set()
    await operator.pass_time(5)
    await end_replica(operator)
    await operator.pass_time(30)
    assert list_stand_ins(operator) == [stand_in]


async def test_the_stand_in_goes_if_the_pod_is_not_deleted_after_all(operator):
    await operator.announce_deletion("db-0")
    await operator.pass_time(10)
    assert (list_keeping_uids(operator), list_stand_ins(operator)) == (["old"], [])


async def test_the_stand_in_goes_when_another_pod_has_taken_the_device(operator):
    await start_deleting(operator)
    await end_replica(operator, hold("SIM-0", pod="urgent"))
    assert (list_keeping_uids(operator), list_stand_ins(operator)) == ([], [])


async def test_a_pod_stays_gated_while_a_stand_in_and_the_old_pod_fill_the_node(operator):
    await start_deleting(operator)
    await operator.create_pod(manifest(use="SIM-1"))
    assert operator.is_gated()
    await end_replica(operator)
    assert operator.node_sent_to() == "node-1"


async def test_a_refused_stand_in_is_logged_and_the_device_is_still_kept_from_pinned_pods(operator, caplog):
    operator.client.fail("create", PODS, ForbiddenError("exceeded quota"), times=99)
    await end_replica(operator)
    await operator.create_pod(manifest(use="SIM-0"))
    assert "its stand-in is refused: exceeded quota" in caplog.text
    assert "kept for a workload" in operator.why_pending()
