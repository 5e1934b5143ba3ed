"""The room that the scheduler keeps for a gated pod, and the pods on its node that are in the way of its gate."""

import pytest

from tests.unit.controller.pin_cluster import PinCluster, manifest
from tests.unit.placement.builders import hold

ON_THE_NODE = {"nodeName": "node-1"}


@pytest.fixture
async def operator():
    async with PinCluster().running() as running:
        yield running


async def test_a_backlog_does_not_hold_up_the_gate_of_a_nominated_pod(operator):
    await operator.add_node()
    await operator.create_pod(manifest("backlog", devices=2))
    await operator.create_pod(manifest(use="SIM-0"))
    assert (operator.nominated_node(), operator.node_sent_to()) == ("node-1", "node-1")


async def test_only_the_first_pod_that_waits_for_a_device_is_nominated_and_to_one_node(operator):
    for node in ("node-1", "node-2"):
        await operator.add_node(node, devices=1, held=[hold("SIM-0")])
    for name in ("first", "second"):
        await operator.create_pod(manifest(name, use="SIM-0"))
    assert (operator.nominated_node("first"), operator.nominated_node("second")) == ("node-1", None)
    assert (operator.reserved("node-1"), operator.reserved("node-2")) == ({"first": ["SIM-0"]}, {})


async def test_a_waiting_pod_loses_its_nomination_to_a_higher_priority(operator):
    await operator.add_node(devices=1, held=[hold("SIM-0")])
    await operator.create_pod(manifest("low", use="SIM-0"))
    await operator.create_pod(manifest("high", use="SIM-0", spec={"priority": 5}))
    assert (operator.nominated_node("low"), operator.nominated_node("high")) == (None, "node-1")


async def test_a_waiting_pod_is_nominated_only_while_no_device_is_free(operator):
    await operator.add_node(held=[hold("SIM-0")])
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.nominated_node() is None
    await operator.report_holds("node-1", hold("SIM-0", "SIM-1"))
    assert operator.nominated_node() == "node-1"
    await operator.report_holds("node-1", hold("SIM-0"))
    assert operator.nominated_node() is None


async def test_a_pod_that_waits_for_two_devices_leaves_the_free_one_to_pods_without_a_pin(operator):
    await operator.add_node(held=[hold("SIM-0")])
    await operator.create_pod(manifest(devices=2, use="SIM-0,SIM-1"))
    assert operator.nominated_node() is None


async def test_a_waiting_pod_gives_way_to_a_pod_whose_device_is_free(operator):
    await operator.add_node(held=[hold("SIM-0")])
    await operator.create_pod(manifest("waiting", use="SIM-0"))
    await operator.create_pod(manifest(use="SIM-1"))
    assert (operator.node_sent_to(), operator.nominated_node("waiting")) == ("node-1", None)


async def test_a_nomination_is_renewed_for_a_scheduler_that_has_restarted(operator):
    await operator.add_node(devices=1, held=[hold("SIM-0")])
    await operator.create_pod(manifest(use="SIM-0"))
    await operator.restart_operator()
    version = operator.pod()["metadata"]["resourceVersion"]
    await operator.pass_time(300)
    assert operator.pod()["metadata"]["resourceVersion"] != version
    assert operator.nominated_node() == "node-1"


@pytest.mark.parametrize(("taken", "node"), [("SIM-1", "node-1"), ("SIM-0", None)])
async def test_the_gate_stays_until_a_pod_that_was_bound_earlier_has_its_device(operator, taken, node):
    await operator.add_node()
    await operator.create_pod(manifest("holder", spec=ON_THE_NODE))
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.is_gated()
    await operator.create_pod(manifest("later", devices=0, spec=ON_THE_NODE))
    await operator.report_holds("node-1", hold(taken))
    assert operator.node_sent_to() == node


async def test_the_gate_stays_while_the_scheduler_still_counts_the_last_holder(operator):
    await operator.add_node(devices=1)
    await operator.create_pod(manifest("holder", spec=ON_THE_NODE), phase="Running")
    await operator.change_pod("holder", {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})
    await operator.create_pod(manifest(use="SIM-0"))
    await operator.pass_time(30)
    assert operator.why_pending() == (
        "Unschedulable: node-1 keeps SIM-0 for the pod, which waits for other pods there to start or to end"
    )
    await operator.delete_pod("holder")
    await operator.pass_time(1)
    assert operator.node_sent_to() == "node-1"
