"""Hardware that comes, goes and moves, and what the operator does about it."""

import json
import time

from devledger.api.names import TAINT_KEY
from tests.support.cluster import resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import consistently, eventually

ONE = {SIM_GPU: 1}
EXPECT = [{"model": "Simulated*", "count": 8}]


def index_of(pod):
    return int(pod.cards()[0].removeprefix("SIM-"))


def tainted(cluster):
    return [
        node["metadata"]["name"]
        for node in cluster.list("nodes")
        if any(taint["key"] == TAINT_KEY for taint in node["spec"].get("taints", ()))
    ]


def forget_evictions(cluster, node):
    """The device would count against the budget for an hour."""
    cluster.patch("deviceinventories", node, {"status": {"evictedFor": None}}, subresource="status")


def wait_until_handled(cluster, node):
    cluster.wait_for_inventory(node, lambda status: status.handled_sequence == status.changes[-1].sequence)


def test_a_held_card_that_vanishes_degrades_its_binding_until_it_is_back(any_cluster):
    cluster, node = any_cluster, any_cluster.node1
    cluster.serve_cards(node)
    pod = cluster.run_pod(resources=ONE).wait_for("Running")
    whole = cluster.inventory(node).status.fingerprint

    node.remove_card(index_of(pod))
    binding = cluster.wait_for_binding(pod, phase="Degraded", reason="DeviceRemoved")
    assert binding.status.devices[0].health == "Unhealthy"
    assert [(each["type"], each["message"]) for each in cluster.events(pod, "DeviceRemoved")] == [
        ("Warning", f"{pod.cards()[0]} is no longer present")
    ]
    cluster.wait_for_allocatable(node, 7)
    assert cluster.inventory(node).status.fingerprint != whole

    node.restore_card(index_of(pod))
    cluster.wait_for_binding(pod, phase="Bound", reason=None)
    cluster.wait_for_allocatable(node, 8)
    status = cluster.inventory(node).status
    assert status.fingerprint == whole
    assert [change.type for change in status.changes[-2:]] == ["DeviceRemoved", "DeviceRecovered"]
    assert len(cluster.events(pod, "DeviceRecovered")) == 1


def test_a_held_card_that_returns_under_another_number_has_moved(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim0", offered=1)
    pod = cluster.run_pod(resources=ONE).wait_for("Running")
    node.remove_card(0)
    cluster.wait_for_binding(pod, reason="DeviceRemoved")

    node.restore_card(0, moved=True)
    cluster.wait_for_binding(pod, phase="Degraded", reason="DeviceMoved")
    assert pod.devices()["/dev/sim0"] != node.device_number("/dev/sim0")

    pod.delete()
    replacement = cluster.run_pod(resources=ONE)
    cluster.wait_for_binding(replacement, phase="Bound")
    assert replacement.devices()["/dev/sim0"] == node.device_number("/dev/sim0")


def test_changes_while_the_operator_is_down_are_handled_once_and_no_change_is_no_write(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    cluster.serve_cards(node, spec={"fingerprintPeriod": "1s"})
    wait_until_handled(cluster, node)
    handled = cluster.inventory(node).status.handled_sequence
    cluster.operator.stop(force=True)
    node.remove_card(5)
    node.add_device("/dev/sim11", 11)
    cluster.wait_for_allocatable(node, 8)
    cluster.wait_for_inventory(node, lambda status: status.changes[-1].sequence == handled + 2)

    def told():
        messages = [event["message"] for event in cluster.events(node)]
        return messages.count("SIM-5 is gone"), messages.count("SIM-11 has appeared (Simulated A100)")

    before = told()
    cluster.operator.start()
    wait_until_handled(cluster, node)
    # As if the operator had died between posting the Events and noting that it had.
    cluster.patch("deviceinventories", node, {"status": {"handledSequence": handled}}, subresource="status")
    wait_until_handled(cluster, node)
    assert told() == (before[0] + 1, 1)

    version = cluster.inventory(node).metadata.resource_version
    patches = node.agent.metric("devledger_api_requests_total", verb="patch", resource="deviceinventories")
    consistently(lambda: cluster.inventory(node).metadata.resource_version == version, 3)
    assert node.agent.metric("devledger_api_requests_total", verb="patch", resource="deviceinventories") == patches


def test_a_handler_that_fails_is_tried_again(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    cluster.serve_cards(node)
    wait_until_handled(cluster, node)
    cluster.refuse("no-events", "", "events", "CREATE", when="object.reason == 'DeviceRemoved'")
    probe = resource("Event", "probe", "v1", reason="DeviceRemoved", involvedObject={"namespace": cluster.namespace})
    eventually(
        lambda: (
            "no-events"
            in cluster.kubectl("create", "--dry-run=server", "-f-", stdin=json.dumps(probe), check=False).stderr
        )
    )
    errors = cluster.operator.metric("devledger_reconcile_errors_total")

    node.remove_card(2)
    eventually(lambda: cluster.operator.metric("devledger_reconcile_errors_total") > errors + 1)
    cluster.delete("validatingadmissionpolicybindings", "no-events")

    wait_until_handled(cluster, node)
    assert [event["message"] for event in cluster.events(node, "DeviceRemoved")].count("SIM-2 is gone") == 1


def test_missing_devices_taint_nodes_within_the_budget_until_they_recover(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(spec={"expect": EXPECT, "onChange": {"taint": True, "after": "0s"}})
    cluster.wait_for_condition(cluster.node1, "AsExpected")

    cluster.node1.remove_card(0)
    message = cluster.wait_for_condition(cluster.node1, "AsExpected", "False", "DevicesMissing").message
    assert message == "7 of 8 expected Simulated* devices are healthy"
    eventually(lambda: tainted(cluster) == ["node-1"])
    cluster.node2.remove_card(0)
    eventually(lambda: cluster.events(cluster.node2, "DisruptionBudgetExceeded"))
    assert tainted(cluster) == ["node-1"]

    cluster.node1.restore_card(0)
    eventually(lambda: tainted(cluster) == ["node-2"])
    cluster.node2.restore_card(0)
    eventually(lambda: not tainted(cluster))


def test_a_blip_disrupts_nothing_and_a_lasting_fault_is_acted_on_by_the_next_operator_with_no_sweep(simulated_cluster):
    cluster, node = simulated_cluster, simulated_cluster.node1
    cluster.serve_cards(node, spec={"expect": EXPECT, "onChange": {"taint": True, "evict": True, "after": "4s"}})
    lucky, unlucky = (cluster.run_pod(resources=ONE).wait_for("Running") for _ in range(2))
    node.remove_card(index_of(lucky))
    cluster.wait_for_binding(lucky, phase="Degraded")
    node.restore_card(index_of(lucky))
    cluster.wait_for_binding(lucky, phase="Bound")

    failed = time.monotonic()
    node.remove_card(index_of(unlucky))
    cluster.wait_for_binding(unlucky, phase="Degraded")
    cluster.operator.restart(["--sweep-period=1h"])

    def evicted(pod):
        return (found := pod.get()) is None or "deletionTimestamp" in found["metadata"]

    eventually(lambda: tainted(cluster) or evicted(unlucky))
    assert time.monotonic() - failed > 4
    eventually(lambda: tainted(cluster) and evicted(unlucky))
    assert not evicted(lucky)
    forget_evictions(cluster, node)


def test_only_the_holder_of_a_failed_card_is_evicted_and_a_spec_edit_evicts_nobody(any_cluster):
    cluster, node = any_cluster, any_cluster.node1
    cluster.serve_cards(node, onChange={"evict": True, "after": "0s"})
    evicted_earlier = cluster.inventory(node).status.evicted_for.keys()
    unlucky, other = (cluster.run_pod(resources=ONE).wait_for("Running") for _ in range(2))
    index = index_of(unlucky)
    edited = {"onChange": {"evict": True, "after": "0s"}, "ignore": other.cards()}
    cluster.set_spec(node, edited)

    node.remove_card(index)
    eventually(lambda: unlucky.get() is None)
    assert other.phase == "Running"
    assert "deletionTimestamp" not in other.get()["metadata"]
    assert cluster.binding(other).status.phase == "Bound"
    assert set(cluster.inventory(node).status.evicted_for) == {*evicted_earlier, f"{SIM_GPU}=SIM-{index}"}
    forget_evictions(cluster, node)
    cluster.operator.restart()
