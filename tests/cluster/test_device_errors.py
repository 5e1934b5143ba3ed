"""Errors in a node's own kernel log, from the agent to a pod's binding, its Events and the history."""

import json

from tests.support.pods import SIM_GPU
from tests.support.waiting import eventually, until_passes

ONE = {SIM_GPU: 1}


def wait_for_errors(cluster, pod, expected):
    def check():
        errors = cluster.binding(pod).status.errors
        assert {error.code: (error.count, error.process) for error in errors} == expected

    until_passes(check)


def find_main_process(node, pod):
    """Returns the ID that the pod's container has among the node's own processes."""
    (status,) = pod.status["containerStatuses"]
    for line in node.run("ctr", "--namespace=k8s.io", "tasks", "list").splitlines():
        container_id, pid, _state = line.split()
        if status["containerID"].endswith(container_id):
            return int(pid)
    raise AssertionError(f"{pod} has no process")


def test_errors_reach_the_pods_of_a_shared_card_through_a_storm_and_a_restart(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim0", group={"count": 3}, offered=3)
    culprit, neighbour = cluster.run_pod(resources=ONE), cluster.run_pod(resources=ONE)
    for pod in (culprit, neighbour):
        pod.wait_for("Running")
        cluster.wait_for_binding(pod, phase="Bound", kernel_log="Complete")
    (card,) = cluster.inventory(node).status.devices

    node.kernel_log.write("NVRM: Xid (PCI:0000:00:00): 79, from a process", device="+sim:sim0", priority=12)
    node.kernel_log.log_xid(card, 31, pid=find_main_process(node, culprit))
    wait_for_errors(cluster, culprit, {"Xid 31": (1, "Own")})
    wait_for_errors(cluster, neighbour, {"Xid 31": (1, "Other")})

    node.agent.stop()
    node.kernel_log.log_xid(card, 13, repeats=10_000)
    node.agent.start()
    wait_for_errors(cluster, neighbour, {"Xid 31": (1, "Other"), "Xid 13": (10_000, "Unknown")})
    cluster.wait_for_allocatable(node, 3)
    node.kernel_log.log_xid(card, 13, repeats=10_000)
    cluster.wait_for_binding(cluster.run_pod(resources=ONE), phase="Bound")
    wait_for_errors(cluster, neighbour, {"Xid 31": (1, "Other"), "Xid 13": (20_000, "Unknown")})
    assert cluster.binding(neighbour).metadata.generation <= 8

    cluster.devledger("sandbox", "xid", "node-1/SIM-0", "48", "--dir", cluster.sandbox.folder)
    culprit.delete()
    cluster.wait_for_binding(neighbour, reason="DeviceUnhealthy", kernel_log="Complete")
    cluster.wait_for_allocatable(node, 0)
    assert len(cluster.events(neighbour, "DeviceError")) == 3
    assert eventually(lambda: cluster.events(node, "DeviceError"))[-1]["type"] == "Warning"

    def history_has_errors():
        holds = json.loads(cluster.devledger("history", "-n", cluster.namespace, "-o", "json").stdout)
        (ended,) = [hold for hold in holds if hold["pod"] == culprit.name and "endedAt" in hold]
        assert [error["code"] for error in ended["errors"]] == ["Xid 31", "Xid 13", "Xid 48"]

    until_passes(history_has_errors)
    node.kernel_log.reload_driver()
    cluster.wait_for_binding(neighbour, phase="Bound")

    unknown = cluster.devledger("sandbox", "xid", "SIM-9", "48", "--dir", cluster.sandbox.folder, check=False)
    assert (unknown.returncode, unknown.stderr.count("\n")) == (2, 1)
