"""What goes wrong for one node, namespace or object costs no other, and leaves no false record."""

import asyncio
from datetime import timedelta

import pytest

from devledger.api import names
from devledger.api.kinds import DeviceHistory
from devledger.api.model import format_lease_time_now, now
from devledger.cluster.client import connect
from devledger.cluster.kinds import NODES
from devledger.cluster.watch import Cache, Watch
from devledger.sandbox import installation
from tests.support.cluster import resource, sim_resource
from tests.support.etcd import copy_etcd
from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually

ONE = {SIM_GPU: 1}


def report(cluster, name, **status):
    cluster.patch("deviceinventories", name, {"status": {"fingerprint": "3f9a", **status}}, subresource="status")


def node_without_agent(cluster, name):
    cluster.create(resource("Node", name, "v1"))
    cluster.wait_for_condition(name, "Ready", "False", "WaitingForAgent")


def ready_reason(cluster, name):
    return cluster.get("deviceinventories", name)["status"]["conditions"][0]["reason"]


def past(cluster, node, *pods):
    found = cluster.get("devicehistories", node)
    holds = DeviceHistory.model_validate(found).holds if found else []
    return {hold.pod: hold for hold in holds if hold.pod_uid in {pod.uid for pod in pods}}


def test_an_inventory_that_cannot_be_read_costs_only_its_node(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    node_without_agent(cluster, "later")
    node_without_agent(cluster, "odd")
    report(cluster, "later", devices=[{"id": "x", "source": "pci", "health": "Healthy"}])
    # The API server takes this for a time, and Python has no year 0.
    report(cluster, "odd", evictedFor={SIM_GPU: "0000-01-01T00:00:00Z"})
    eventually(lambda: ready_reason(cluster, "odd") == "StatusUnreadable")
    cluster.wait_for_inventory("later", lambda status: status.condition("Ready").reason != "WaitingForAgent")

    pod = cluster.run_pod(resources=ONE, annotations={names.USE_ANNOTATION: "SIM-4"})
    cluster.wait_for_binding(pod, phase="Bound", device_ids="SIM-4", paths="/dev/sim4")
    cluster.delete("deviceinventories", "odd")


async def test_a_watch_goes_on_past_an_object_that_its_store_cannot_read(simulated_cluster):
    def even_number(node):
        return {"node-2": 2}[node["metadata"]["name"]]

    nodes = Cache(even_number, lambda *_: None)
    async with connect(simulated_cluster.sandbox.kubeconfig) as client, asyncio.TaskGroup() as tasks:
        watch = Watch(client, NODES, nodes, idle_timeout=90)
        running = tasks.create_task(watch.run())
        await asyncio.wait_for(watch.synced.wait(), 30)
        running.cancel()
    assert nodes.items == {"node-2": 2}


def test_a_namespace_that_refuses_bindings_is_retried_apart_from_its_node(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    strict, hard = cluster.new_namespace(), {"count/devicebindings.devledger.io": "0"}
    cluster.create(resource("ResourceQuota", "none", "v1", spec={"hard": hard}), strict)
    used = {"status": {"hard": hard, "used": hard}}
    cluster.patch("resourcequotas", "none", used, strict, subresource="status")

    def refusals():
        return cluster.operator.metric("devledger_api_requests_total", resource="devicebindings", code="403")

    before = refusals()
    refused = cluster.run_pod(resources=ONE, namespace=strict)
    eventually(lambda: refusals() >= before + 7)  # By now the pauses are seconds long.
    start = len(cluster.sandbox.writes())
    for _ in range(6):
        cluster.wait_for_binding(cluster.run_pod(resources=ONE), phase="Bound")
    # Were they made by the retries, there would be a refusal for each.
    writes = [each.code for each in cluster.sandbox.writes()[start:] if each.resource == "devicebindings"]
    assert writes.count(403) < writes.count(201)

    cluster.delete("resourcequotas", "none", strict)
    cluster.wait_for_binding(refused, phase="Bound")


def test_a_long_list_of_changes_loses_no_event_and_holds_up_no_taint(simulated_cluster):
    cluster = simulated_cluster
    node_without_agent(cluster, "flapping")
    common = {"time": "2026-01-01T00:00:00Z", "device": "x", "message": "x"}
    changes = [{"sequence": n, "type": "DeviceChanged" if n > 1 else "DeviceRemoved", **common} for n in range(1, 251)]
    start = len(cluster.sandbox.writes())
    report(cluster, "flapping", changes=changes, expect=[{"count": 1}], onChange={"taint": True, "after": "0s"})

    status = cluster.wait_for_inventory("flapping", lambda status: status.handled_sequence == 250).status
    assert (status.expected, len(cluster.events("flapping"))) == ("0/1", 250)
    written = [each.resource for each in cluster.sandbox.writes()[start:]]
    assert written[: written.index("nodes")].count("events") < 100
    assert written[: written.index("deviceinventories/status")].count("events") < 100


def test_what_the_budget_holds_back_is_a_series_that_names_node_and_device(simulated_cluster):
    cluster = simulated_cluster
    broken = {"devices": [{"id": "x", "source": "paths", "health": "Unhealthy"}], "expect": [{"count": 1}]}
    for name in ("first", "second"):
        node_without_agent(cluster, name)
        report(cluster, name, **broken, onChange={"taint": True, "after": "0s"})
        cluster.wait_for_inventory(name, lambda status: status.expected)
    (series,) = eventually(lambda: cluster.operator.metrics("devledger_disruption_blocked"))
    assert series.labels == {"node": "second", "device": "x", "reaction": "taint"}

    report(cluster, "second", expect=None)
    eventually(lambda: not cluster.operator.metrics("devledger_disruption_blocked"))


def test_the_binding_of_a_running_pod_is_mended_from_the_pod(simulated_cluster):
    cluster = simulated_cluster
    cluster.serve_cards(cluster.node1)
    pod = cluster.run_pod(resources=ONE, labels={"app": "train"})
    cluster.wait_for_binding(pod, phase="Bound")

    def shown():
        binding = cluster.get("devicebindings", pod)
        return binding["status"], binding["metadata"].get("labels"), binding["metadata"].get("ownerReferences")

    true = shown()
    for edit in (
        {"status": {"phase": "Released", "releasedAt": "2026-01-01T00:00:00Z"}},
        {"metadata": {"ownerReferences": None}},
        {"metadata": {"labels": None}},
        {"metadata": {"labels": {"app": None}}},
    ):
        cluster.patch("devicebindings", pod, edit)
        eventually(lambda: shown() == true, what=f"{edit} is undone")
    assert not cluster.events(pod, "DeviceRecovered")


@pytest.mark.parametrize("spec", [False, True], ids=["the inventory goes", "the inventory stays"])
def test_the_holds_of_a_lost_node_reach_its_history_and_leave_it_if_they_still_run(simulated_cluster, spec):
    cluster, node = simulated_cluster, simulated_cluster.node2
    cluster.delete("deviceinventories", node)  # One that nobody has written to.
    cluster.create(resource("DeviceProfile", "cards", spec={"resources": [sim_resource()]}))
    if spec:
        cluster.set_spec(node, {"ignore": ["x"]})
    cluster.wait_for_allocatable(node, 8)
    pod = cluster.run_pod(resources=ONE, on=node)
    cluster.wait_for_binding(pod, phase="Bound")
    kubelet = cluster.sandbox.process(f"{node.name}-kubelet")
    for process in (node.agent, kubelet):
        process.stop(force=True)
    stopped = now()

    cluster.delete("nodes", node)
    lost = eventually(lambda: past(cluster, node, pod))[pod.name]
    assert (lost.outcome, lost.end_estimated) == ("NodeLost", True)
    assert lost.started_at <= lost.ended_at <= stopped + timedelta(seconds=1)
    if spec:
        cluster.wait_for_condition(node, "Ready", "False", "NodeNotFound")
    else:
        eventually(lambda: cluster.get("deviceinventories", node) is None)

    kubelet.start()
    eventually(lambda: cluster.get("nodes", node))
    installation.renew_agent_token(cluster.api, node)
    node.agent.start()
    cluster.wait_for_condition(node)
    eventually(lambda: not past(cluster, node, pod))
    assert "nodeGoneAt" not in cluster.get("devicehistories", node)


def test_an_agent_that_is_missed_is_looked_for_between_sweeps(simulated_cluster):
    cluster, name = simulated_cluster, names.AGENT_LEASE_PREFIX + "away"
    node_without_agent(cluster, "away")
    report(cluster, "away", observedGeneration=1)
    lease = resource(
        "Lease", name, "coordination.k8s.io/v1", spec={"leaseDurationSeconds": 1, "renewTime": format_lease_time_now()}
    )
    cluster.create(lease, names.DEFAULT_NAMESPACE)
    cluster.wait_for_condition("away", "Ready", "False", "AgentSilent")
    cluster.operator.restart(["--sweep-period=1h"])

    def renew(unwritten):
        metadata = {"annotations": {names.UNWRITTEN_ANNOTATION: unwritten}}
        spec = {"leaseDurationSeconds": 180, "renewTime": format_lease_time_now()}
        cluster.patch("leases", name, {"metadata": metadata, "spec": spec}, names.DEFAULT_NAMESPACE)

    eventually(lambda: cluster.operator.metric("devledger_leader") == 1)
    renew("request is too large")
    assert "too large" in cluster.wait_for_condition("away", "Ready", "False", "StatusNotWritten").message
    renew(None)
    cluster.wait_for_condition("away")


def test_the_operator_follows_a_server_that_was_restored(new_cluster):
    cluster = new_cluster(kind="simulated", nodes=0, operator_flags=["--sweep-period=1h"])

    def expect(count):
        report(cluster, "a", expect=[{"count": count}])
        cluster.wait_for_inventory("a", lambda status: status.expected == f"0/{count}")

    node_without_agent(cluster, "a")
    expect(1)
    copy_etcd(cluster, "etcd", "backup")
    for number in range(400):
        cluster.patch("nodes", "a", {"metadata": {"labels": {"number": str(number)}}})
    expect(2)

    copy_etcd(cluster, "backup", "etcd")
    expect(3)
    node_without_agent(cluster, "b")
