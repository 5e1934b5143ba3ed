"""Pods whose devices come from a device plugin: the reservation, the gate and the Pending binding."""

import pytest

from devledger.cluster.errors import (
    ConflictError,
    ForbiddenError,
    InvalidError,
    ServerUnavailableError,
)
from devledger.cluster.kinds import INVENTORIES, PODS
from tests.unit.controller.pin_cluster import PinCluster, manifest
from tests.unit.placement.builders import GPU, hold

NO_ANSWER = 'Unschedulable: the scheduler "default-scheduler" has not answered; check that it exists and runs'
REFUSED = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no free ports"}


@pytest.fixture
async def operator():
    async with PinCluster().running() as running:
        yield running


async def fill_cpu(operator, node, cpu="4", priority=0):
    spec = {"nodeName": node, "priority": priority}
    await operator.create_pod(manifest(f"filler-{node}", devices=0, cpu=cpu, spec=spec), phase="Running")


async def test_the_device_is_reserved_before_the_pod_is_sent_to_its_node(operator):
    await operator.add_node("node-1")
    await operator.add_node("node-2")
    await operator.create_pod(manifest(use="node-2/SIM-1"))
    assert operator.reserved("node-2") == {"pod": ["SIM-1"]}
    assert operator.node_sent_to() == "node-2"
    assert [write.plural for write in operator.client.writes] == ["deviceinventories", "pods", "pods"]


async def test_a_pod_says_why_it_waits_and_goes_once_its_device_is_free(operator):
    await operator.add_node(held=[hold("SIM-0")])
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.is_gated()
    assert operator.why_pending().startswith("DeviceBusy: SIM-0 is busy on node-1")

    await operator.report_holds("node-1")
    assert operator.node_sent_to() == "node-1"


async def test_neither_binding_nor_reservation_is_written_again_while_a_pod_waits_for_the_same_reason(operator):
    await operator.add_node(held=[hold("SIM-0")])
    await operator.create_pod(manifest(use="SIM-0"))
    operator.client.writes.clear()
    await operator.report_holds("node-1", hold("SIM-0"), hold("SIM-1", pod="another"))
    await operator.pass_time(600)
    assert {write.plural for write in operator.client.writes} == {"pods"}  # The node is full, so it is nominated.


@pytest.mark.parametrize(("priority_of_second", "winner"), [(0, "first"), (1, "second")])
async def test_a_freed_device_goes_to_the_highest_priority_and_then_to_the_oldest(operator, priority_of_second, winner):
    await operator.add_node(held=[hold("SIM-0")])
    await operator.create_pod(manifest("first", use="SIM-0"))
    await operator.create_pod(manifest("second", use="SIM-0", spec={"priority": priority_of_second}))
    await operator.report_holds("node-1")
    assert operator.reserved() == {winner: ["SIM-0"]}
    assert [name for name in ("first", "second") if not operator.is_gated(name)] == [winner]


async def test_a_reservation_lasts_until_its_pod_starts(operator):
    await operator.add_node()
    await operator.create_pod(manifest(use="SIM-0"))
    await operator.change_pod("pod", {"spec": {"nodeName": "node-1"}})
    await operator.pass_time(600)
    assert operator.reserved() == {"pod": ["SIM-0"]}
    await operator.change_pod("pod", {"status": {"phase": "Running"}})
    assert operator.reserved() == {}


async def test_the_device_of_a_deleted_pod_goes_to_the_next(operator):
    await operator.add_node()
    await operator.create_pod(manifest("first", use="SIM-0"))
    await operator.create_pod(manifest("second", use="SIM-0"))
    await operator.delete_pod("first")
    assert operator.reserved() == {"second": ["SIM-0"]}


async def test_a_replica_writes_nothing_until_it_leads(operator):
    await operator.add_node()
    operator.leading.clear()
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.client.writes == []
    operator.leading.set()
    await operator.settle()
    assert operator.node_sent_to() == "node-1"


async def test_a_new_operator_finishes_what_the_old_one_began(operator):
    await operator.add_node()
    operator.client.fail("patch", PODS, ServerUnavailableError("down"), times=3)
    await operator.create_pod(manifest(use="SIM-0,SIM-1"))
    assert (operator.reserved(), operator.is_gated()) == ({"pod": ["SIM-0"]}, True)
    operator.client.writes.clear()

    await operator.restart_operator()
    assert operator.node_sent_to() == "node-1"
    assert [write.plural for write in operator.client.writes] == ["pods", "pods"]


async def test_a_node_without_the_cpu_is_passed_over(operator):
    await operator.add_node("node-1")
    await operator.add_node("node-2")
    await fill_cpu(operator, "node-1")
    await operator.create_pod(manifest(use="SIM-0", cpu="1"))
    assert operator.node_sent_to() == "node-2"
    assert operator.reserved("node-1") == {}


async def test_the_search_for_cpu_goes_on_through_many_full_nodes(operator):
    for number in range(1, 7):
        await operator.add_node(f"node-{number}", cpu="1")
    await operator.add_node("node-7")
    await operator.create_pod(manifest(use="SIM-0", cpu="2"))
    assert operator.node_sent_to() == "node-7"


async def test_pods_that_are_sent_together_do_not_count_on_the_same_cpu(operator):
    await operator.add_node("node-1")
    await operator.add_node("node-2")
    operator.leading.clear()
    await operator.create_pod(manifest("first", use="SIM-0", cpu="3"))
    await operator.create_pod(manifest("second", use="SIM-1", cpu="3"))
    operator.leading.set()
    await operator.settle()
    assert (operator.node_sent_to("first"), operator.node_sent_to("second")) == ("node-1", "node-2")


async def test_a_pod_waits_while_all_its_nodes_are_full_and_looks_again_after_ten_seconds(operator):
    for node in ("node-1", "node-2"):
        await operator.add_node(node)
        await fill_cpu(operator, node)
    await operator.create_pod(manifest(use="SIM-0", cpu="1"))
    assert operator.why_pending() == "Unschedulable: node-1 has the devices, but has too little cpu left"

    await operator.delete_pod("filler-node-2")
    await operator.pass_time(9)
    assert operator.is_gated()
    await operator.pass_time(1)
    assert operator.node_sent_to() == "node-2"


async def test_with_all_nodes_full_a_pod_goes_where_it_may_preempt(operator):
    for node, priority in (("node-1", 9), ("node-2", 1)):
        await operator.add_node(node)
        await fill_cpu(operator, node, priority=priority)
    await operator.create_pod(manifest(use="SIM-0", cpu="1", spec={"priority": 5}))
    assert operator.node_sent_to() == "node-2"


async def test_a_silent_scheduler_is_reported_and_in_the_end_costs_the_reservation(operator):
    await operator.add_node()
    await operator.create_pod(manifest(use="SIM-0"))
    await operator.pass_time(4)
    assert operator.why_pending() is None
    await operator.pass_time(1)
    assert operator.why_pending() == f"{NO_ANSWER}; node-1 keeps SIM-0 for the pod, for 60 s"
    await operator.pass_time(56)
    assert operator.why_pending() == f"{NO_ANSWER}; no device is kept for the pod"
    assert operator.reserved() == {}


async def test_a_pod_that_the_scheduler_refuses_gives_way_after_twenty_seconds(operator):
    await operator.add_node()
    await operator.create_pod(manifest("refused", use="SIM-0"))
    await operator.create_pod(manifest("next", use="SIM-0"))
    await operator.change_pod("refused", {"status": {"conditions": [REFUSED]}})
    assert operator.why_pending("refused") == "Unschedulable: no free ports"
    await operator.pass_time(20)
    assert operator.reserved() == {"refused": ["SIM-0"]}
    await operator.pass_time(1)
    assert operator.reserved() == {"next": ["SIM-0"]}


@pytest.mark.parametrize("error_type", [ForbiddenError, InvalidError])
async def test_a_policy_that_forbids_lifting_the_gate_shows_in_the_binding(operator, error_type):
    await operator.add_node()
    operator.client.fail("patch", PODS, error_type("denied by policy"), times=100)
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.why_pending() == "Unschedulable: its gate cannot be lifted: denied by policy"


async def test_a_conflict_on_the_pod_is_retried_and_is_no_news_for_anybody(operator, caplog):
    await operator.add_node()
    operator.client.fail("patch", PODS, ConflictError("the pod has changed"))
    await operator.create_pod(manifest(use="SIM-0"))
    await operator.pass_time(1)
    assert operator.node_sent_to() == "node-1"
    assert (operator.why_pending(), caplog.messages) == (None, [])


async def test_a_reservation_that_cannot_be_written_holds_up_only_its_own_pod(operator, caplog):
    await operator.add_node("node-1")
    await operator.add_node("node-2", foreign=[GPU])
    operator.client.fail("patch", INVENTORIES, ForbiddenError("no right"), times=100)
    await operator.create_pod(manifest("stuck", use="node-1/SIM-0"))
    await operator.create_pod(manifest("other", use="node-2/SIM-0,node-2/SIM-1"))
    await operator.pass_time(30)
    assert (operator.is_gated("stuck"), operator.is_gated("other")) == (True, False)
    assert caplog.messages == ["placing pinned pods: no right"]
