"""The agent, the operator and the kubelet, each killed or restarted in the middle of things."""

import pytest

from tests.support.cluster import sim_resource
from tests.support.pods import SIM_GPU
from tests.support.waiting import consistently, eventually

ONE = {SIM_GPU: 1}


def versions(cluster):
    return {each.metadata.name: each.metadata.resource_version for each in cluster.bindings()}


@pytest.mark.parametrize(
    "victim", ["operator", *(pytest.param(it, marks=pytest.mark.long) for it in ("agent", "kubelet"))]
)
def test_bindings_match_the_containers_after_a_kill_in_a_burst(cluster, victim):
    node = cluster.node2
    cluster.serve_cards(node)
    plugin = cluster.device_plugin(node, f"{victim}.example/card")
    pods = [
        cluster.run_pod(resources={plugin.resource if number % 3 == 2 else SIM_GPU: 1}, command=command)
        for number, command in enumerate(["sleep inf", "sleep 1"] * 5)
    ]
    # One pod at least has its card by then, so there is something to compare whichever pods the kubelet turns down.
    eventually(lambda: any(pod.has_started() for pod in pods))
    {"agent": node.agent, "operator": cluster.operator, "kubelet": node.kubelet}[victim].kill()

    started = 0
    for number, pod in enumerate(pods):
        # While a plugin is away the kubelet may turn a pod down for good. Such a pod never ran.
        pod.wait_for("Succeeded" if number % 2 else "Running", "Failed", timeout=60)
        if pod.has_started():
            started += 1
            ended = number % 2 or pod.phase == "Failed"
            binding = cluster.wait_for_binding(pod, phase="Released" if ended else "Bound")
            assert [each.id.replace("sim", "SIM-") for each in binding.status.devices] == pod.cards()
    cluster.wait_for_allocatable(node, 8)
    later = cluster.run_pod(resources=ONE)
    cluster.wait_for_binding(later, phase="Bound", device_ids=",".join(later.cards()))
    assert started


def test_a_kubelet_restart_changes_no_binding_and_capacity_returns(any_cluster):
    cluster, node = any_cluster, any_cluster.node1
    cluster.serve_cards(node)
    plugin = cluster.device_plugin(node, "restart.example/card", ids=["a", "b"])
    served, opaque = (cluster.run_pod(resources={name: 1}) for name in (SIM_GPU, plugin.resource))
    cluster.wait_for_binding(served.wait_for("Running"), phase="Bound", verified=True if cluster.real else None)
    cluster.wait_for_binding(opaque.wait_for("Running"), phase="Bound")
    before, registrations = versions(cluster), node.agent.log().count(f"serving {SIM_GPU}")

    node.kubelet.stop()
    socket = node.path("/var/lib/kubelet/device-plugins/kubelet.sock")
    socket.unlink(missing_ok=True)
    node.kubelet.start()

    eventually(socket.exists)
    eventually(lambda: node.agent.log().count(f"serving {SIM_GPU}") > registrations, timeout=5)
    everything_else = cluster.run_pod(resources={SIM_GPU: 7})
    cluster.wait_for_binding(everything_else, phase="Bound", device_ids=",".join(everything_else.cards()))
    assert before.items() < versions(cluster).items()


@pytest.mark.parametrize("state", ["kept", pytest.param("lost", marks=pytest.mark.long)])
def test_restarting_agent_and_operator_under_running_pods_writes_nothing(cluster, state):
    node = cluster.node1
    cluster.serve_cards(node)
    pod = cluster.run_pod(resources=ONE).wait_for("Running")
    plugin = cluster.device_plugin(node, f"{state}.example/card")
    other = cluster.run_pod(resources={plugin.resource: 1}).wait_for("Running")
    for holder in (pod, other):
        cluster.wait_for_binding(holder, phase="Bound", verified=True)
    cluster.wait_for_inventory(node, lambda status: status.handled_sequence == status.changes[-1].sequence)
    eventually(lambda: node.path("/var/lib/devledger/state.json").read_text().count('"verified":true') >= 2)
    before, written = versions(cluster), len(cluster.sandbox.writes())

    node.agent.stop(force=True)
    if state == "lost":
        node.path("/var/lib/devledger/state.json").write_text("{")
    node.agent.start()
    node.agent.wait_until_ready()
    cluster.operator.restart(force=True)
    cluster.operator.wait_until_ready()
    eventually(
        lambda: cluster.operator.metric("devledger_leader") and not cluster.operator.metric("devledger_queue_depth")
    )

    consistently(lambda: versions(cluster) == before, 2)
    if state == "kept":
        assert {write.resource for write in cluster.sandbox.writes()[written:]} <= {"leases", "devicehistories"}
    assert pod.status["containerStatuses"][0]["restartCount"] == 0
    assert pod.phase == "Running"


def test_pods_that_the_kubelet_fails_before_the_agent_is_back_are_replaced(cluster):
    node = cluster.node1
    cluster.serve_cards(node)
    node.agent.stop()
    cluster.wait_for_allocatable(node, 0)
    cluster.run_job("early", resources=ONE, node_name=node, command="true", job={"backoffLimit": 5})
    failed = eventually(lambda: [pod for pod in cluster.pods() if pod.phase == "Failed"])[0]
    node.agent.start()

    assert failed.status["reason"] == "UnexpectedAdmissionError"
    assert failed.name in cluster.devledger("doctor", "-o", "json", check=False).stdout
    (replacement,) = eventually(lambda: [pod for pod in cluster.pods() if pod.phase == "Succeeded"], 60)
    cluster.wait_for_binding(replacement, phase="Released", device_ids=",".join(replacement.cards()))
    assert cluster.binding(failed) is None


def test_a_card_that_a_forgetful_kubelet_gives_out_twice_starts_no_second_container(cluster):
    node = cluster.node2
    cluster.serve_cards(node, path="/dev/sim[01]", offered=2)
    first = cluster.run_pod(resources=ONE).wait_for("Running")
    (card,) = first.cards()
    registrations = node.agent.log().count(f"serving {SIM_GPU}")
    node.kubelet.stop()
    node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").unlink()
    # It would take the resources of earlier tests, which it has forgotten too, for ones that need no plugin.
    earlier = {
        name: None for name in cluster.get("nodes", node)["status"]["capacity"] if "/" in name and name != SIM_GPU
    }
    cluster.patch("nodes", node, {"status": {"capacity": earlier, "allocatable": earlier}}, subresource="status")
    node.kubelet.start()
    eventually(lambda: node.agent.log().count(f"serving {SIM_GPU}") > registrations)
    cluster.wait_for_allocatable(node, 2)

    second = cluster.run_pod(resources=ONE, node_name=node, annotations={"devledger.io/use": card})

    for pod in (first, second):
        cluster.wait_for_binding(pod, phase="Degraded", reason="DoubleAllocated", device_ids=card)
    assert not second.has_started()
    assert first.phase == "Running"


@pytest.mark.real_node
@pytest.mark.long
def test_one_setting_fixes_a_kubelet_root_that_is_elsewhere(new_cluster):
    cluster = new_cluster(kind="real", nodes=1, kubelet_root="/var/lib/k0s/kubelet", pins=False)
    node = cluster.node1
    node.agent.restart(["--kubelet-root=/var/lib/kubelet"])
    message = cluster.wait_for_condition(node, "Ready", "False", "SourceFailed").message
    assert "/var/lib/kubelet/pod-resources/kubelet.sock does not exist; set --kubelet-root" in message

    node.agent.restart(["--kubelet-root=/var/lib/k0s/kubelet"])
    cluster.set_spec(node, {"resources": [sim_resource()]}, allocatable={SIM_GPU: 8})
    cluster.wait_for_condition(node)
    pod = cluster.run_pod(resources=ONE)
    cluster.wait_for_binding(pod, phase="Bound", device_ids=",".join(pod.cards()))
    # In this cluster the control plane, too, is without the gates of 1.36.
    claimant = cluster.run_pod(claims=cluster.dra_driver(node).claim(index=6))
    cluster.wait_for_binding(claimant, phase="Bound", device_ids=claimant.env("DRA_CARD_6"))
