"""Bindings are verified inside real containers, whoever serves the device and however the node is misconfigured."""

import json
import os

import pytest

from tests.support import dra
from tests.support.dra import DRA_GPU, dra_resource
from tests.support.gpu_nodes import QUICK, gpu_rows
from tests.support.nvml import uuid
from tests.support.pods import SIM_GPU, container
from tests.support.waiting import consistently, eventually

ONE = {SIM_GPU: 1}


def wait_for_missing_file(cluster, pod):
    """Returns the binding's message."""
    return cluster.wait_for_binding(pod, phase="Degraded", reason="DeviceNotInContainer", verified=False).status.message


def test_each_agent_is_in_the_pid_namespace_of_its_own_node_alone(cluster):
    namespaces = {os.readlink("/proc/self/ns/pid")}
    for node in cluster.nodes:
        namespace = os.readlink(f"/proc/{node.agent.pid}/ns/pid")
        assert os.readlink(f"/proc/{node.agent.pid}/root/proc/1/ns/pid") == namespace
        assert os.readlink(f"/proc/{node.kubelet.pid}/ns/pid") == namespace
        namespaces.add(namespace)
    assert len(namespaces) == 3


def test_containers_with_their_files_are_verified_in_one_write_and_never_degraded(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim[0-3]", offered=4)
    plugin = cluster.device_plugin(node, "verified.example/card", paths=["/dev/sim7"])
    function = cluster.device_plugin(node, "verified.example/vf", ids=["0000:3b:00.1"])
    pods = [
        cluster.run_pod(resources=ONE),
        cluster.run_pod(resources={plugin.resource: 1}),
        cluster.run_pod(init=[container("flash", ONE, "sleep 1")], containers=[container("main", ONE)]),
        cluster.run_pod(containers=[container("main", ONE, securityContext={"privileged": True})]),
    ]
    without_file = cluster.run_pod(resources={function.resource: 1}).wait_for("Running")

    for pod in pods:
        assert cluster.wait_for_binding(pod, phase="Bound", verified=True).metadata.generation <= 2
        assert cluster.events(pod, "DeviceNotInContainer") == []
    consistently(lambda: cluster.binding(without_file).metadata.generation == 1, 1)
    cluster.wait_for_binding(without_file, phase="Bound", verified=None)


def test_nvidias_plugin_without_nvidias_runtime_degrades_the_binding_and_blames_no_card(cluster, install_gpus):
    node = cluster.node2
    gpus = install_gpus(node, 2)
    cluster.set_spec(node, QUICK)
    cluster.wait_for_inventory(node, lambda status: len(gpu_rows(status)) == 2)
    first_node, second_node = (f"/dev/nvidia{gpu['minor']}" for gpu in gpus.gpus)
    cluster.device_plugin(node, "nvidia.com/gpu", ids=[uuid(0)], variable="NVIDIA_VISIBLE_DEVICES")
    cluster.device_plugin(node, "nvidia.com/with-node", ids={uuid(1): [second_node]})
    sound = cluster.run_pod(resources={"nvidia.com/with-node": 1})
    script = "until [ -e /signals/verification-crash ]; do sleep 0.1; done; exit 3"
    main = container("main", {"nvidia.com/gpu": 1}, script, volumeMounts=[{"name": "s", "mountPath": "/signals"}])
    folder = f"/run/{cluster.namespace}"
    volume = {"name": "s", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
    pod = cluster.run_pod(containers=[main], spec={"volumes": [volume]})

    message = wait_for_missing_file(cluster, pod)
    assert f"the container main lacks {first_node} of {uuid(0)}" in message
    assert "runtimeClassName: nvidia" in message
    assert (pod.env("NVIDIA_VISIBLE_DEVICES"), pod.devices()) == (uuid(0), {})
    assert [event["message"] for event in eventually(lambda: cluster.events(pod, "DeviceNotInContainer"))] == [message]
    cluster.wait_for_binding(sound, phase="Bound", verified=True)

    node.path(f"{folder}/verification-crash").touch()
    cluster.wait_for_binding(pod, phase="Released", outcome="Failed: DeviceNotInContainer", failed=False, exit_code=3)
    answer = cluster.devledger("why", pod.name, "-n", cluster.namespace, "-o", "json", check=False)
    assert json.loads(answer.stdout)["verdict"] == "Cluster"
    assert {row.health for row in gpu_rows(cluster.inventory(node).status).values()} == {"Healthy"}


def test_a_kubelet_without_the_gate_degrades_a_plain_limit_but_not_a_claim(cluster):
    dra.serve(cluster, cluster.node2, dra_resource())
    plain = cluster.run_pod(resources={DRA_GPU: 1})
    claimed = cluster.run_pod(claims=dra.template(cluster, dra.request()))

    assert "turn on the feature gate DRAExtendedResource in the kubelet" in wait_for_missing_file(cluster, plain)
    assert plain.cards() == []
    cluster.wait_for_binding(claimed, phase="Bound", verified=True)


@pytest.fixture
def set_cdi(cluster):
    node = cluster.node1
    config = node.folder / "containerd.toml"
    original = config.read_text()

    def restart_runtime(*, enabled):
        wanted = original if enabled else original.replace("enable_cdi = true", "enable_cdi = false")
        if config.read_text() != wanted:
            config.write_text(wanted)
            node.containerd.restart()
            eventually(lambda: "Server:" in node.run("ctr", "--timeout=2s", "version", check=False))

    yield restart_runtime
    restart_runtime(enabled=True)


def test_a_runtime_with_cdi_off_degrades_claims_until_a_container_restarts_with_it_on(cluster, install_gpus, set_cdi):
    node = cluster.node1
    gpus = install_gpus(node, 1)
    set_cdi(enabled=False)
    dra.serve(cluster, node, dra_resource(path="/dev/sim[4-7]"), ids=dra.sims(4, 5, 6, 7), **QUICK)
    cluster.wait_for_inventory(node, gpu_rows)
    driver = cluster.dra_driver(node)
    driver.publish("cards", {"card-0": uuid(0)}, generation=3)
    ours = cluster.run_pod(claims=dra.template(cluster, dra.request()), spec={"restartPolicy": "Always"})
    plain = cluster.run_pod(resources={DRA_GPU: 1})
    theirs = cluster.run_pod(claims=driver.template(index=0))

    for pod in (ours, plain, theirs):
        assert "enable_cdi = true" in wait_for_missing_file(cluster, pod)
        assert pod.devices() == {}
    assert "DRAExtendedResource" not in wait_for_missing_file(cluster, plain)
    assert f"/dev/nvidia{gpus.gpus[0]['minor']} of {uuid(0)}" in wait_for_missing_file(cluster, theirs)

    set_cdi(enabled=True)
    container_id = ours.status["containerStatuses"][0]["containerID"].rpartition("/")[2]
    node.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", container_id)
    cluster.wait_for_binding(ours, phase="Bound", verified=True, restarts=1)
    for pod in (ours, plain, theirs):
        pod.delete(grace=1)  # A claim is given back only while its driver runs.


@pytest.mark.long
def test_a_file_that_goes_from_a_running_container_is_noticed_within_30_seconds(cluster):
    node = cluster.node1
    cluster.serve_cards(node, path="/dev/sim0", offered=1)
    pod = cluster.run_pod(resources=ONE)
    cluster.wait_for_binding(pod, verified=True)

    container_id = pod.status["containerStatuses"][0]["containerID"].rpartition("/")[2]
    node.run("ctr", "--namespace=k8s.io", "tasks", "exec", "--exec-id=remove", container_id, "rm", "/dev/sim0")
    cluster.wait_for_binding(pod, phase="Degraded", reason="DeviceNotInContainer", timeout=30)

    node.agent.restart(["--proc-dir="])
    cluster.wait_for_binding(pod, phase="Bound", verified=None)
