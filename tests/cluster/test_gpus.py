"""NVIDIA GPUs, as the real pynvml reads them from a stand-in for the library."""

import json

import yaml

from devledger.api import names
from tests.support import dra, nvml
from tests.support.gpu_nodes import CDI_SPEC, QUICK, gpu_rows
from tests.support.nvml import uuid
from tests.support.plugins import IDS_VARIABLE
from tests.support.waiting import eventually

GPU = "example.com/gpu"


def test_every_shape_of_id_resolves_to_the_physical_gpu(simulated_cluster, install_gpus):
    cluster, node = simulated_cluster, simulated_cluster.node2
    gpus = install_gpus(node)
    first, second, third = gpus.partition(3, [7, 8, 9])
    cluster.set_spec(node, QUICK)
    cluster.wait_for_inventory(node, lambda status: len(gpu_rows(status)) == 7)
    meant = {
        "nvidia.com/gpu.shared": {f"{uuid(0)}::0": uuid(0), f"{uuid(0)}::1": uuid(0)},
        # Minor 0 is index 2, and minor 1 is index 3.
        "nvidia.com/gke": {"nvidia0/vgpu0": uuid(2), "nvidia0/vgpu1": uuid(2), "nvidia1/gi9": third},
        "nvidia.com/mig": {first: first, f"MIG-{uuid(3)}/8/0": second},
    }
    pods = []
    for name, ids in meant.items():
        cluster.device_plugin(node, name, ids=list(ids))
        pods += [(cluster.run_pod(resources={name: 1}), ids) for _ in ids]

    for pod, ids in pods:
        given = pod.env(IDS_VARIABLE)
        (device,) = cluster.wait_for_binding(pod, phase="Bound", device_ids=ids[given]).status.devices
        assert (device.kubelet_id, device.health, device.numa_node) == (
            given,
            "Healthy",
            0 if ids[given] == uuid(0) else 1,
        )
        assert device.model.startswith(nvml.MODEL)
        assert device.parent == (uuid(3) if ids[given].startswith("MIG") else None)
    assert len(cluster.bindings(labels=f"device.devledger.io/{uuid(3)}")) == 3
    assert node.agent.metric("devledger_binding_info", UUID=uuid(3)) == 3

    cluster.device_plugin(node, "nvidia.com/hami", ids=[f"{uuid(0)}-0"])
    chosen = {"hami.io/vgpu-devices-allocated": f"{uuid(1)},NVIDIA,3000,0:;"}
    hami = cluster.run_pod(resources={"nvidia.com/hami": 1}, annotations=chosen)
    assert cluster.wait_for_binding(hami, device_ids=uuid(1)).status.devices[0].kubelet_id == f"{uuid(0)}-0"


def test_pods_that_share_a_gpu_through_kai_or_gpushare_are_billed_for_their_shares(cluster, install_gpus):
    node = cluster.node2
    install_gpus(node, 2)
    cluster.set_spec(node, QUICK)
    cluster.wait_for_inventory(node, lambda status: len(gpu_rows(status)) == 2)
    cluster.device_plugin(node, "nvidia.com/gpu", ids=[uuid(0)])
    units = [f"{uuid(gpu)}-_-{unit}" for gpu in range(2) for unit in range(16)]
    cluster.device_plugin(node, "aliyun.com/gpu-mem", ids=units)

    # The pods are as each scheduler leaves them once it has bound them.
    group = {"runai-gpu-group": "0b9d2f0e-6f4c-4b57-9a55-3f1e0c7d8a21"}
    kai_namespace = cluster.new_namespace("kai-resource-reservation")
    reservation = cluster.run_pod(
        namespace=kai_namespace, resources={"nvidia.com/gpu": 1}, labels=group, node_name=node
    ).wait_for("Running")
    copier = cluster.run_pod("copier", labels=group, node_name=node).wait_for("Running")
    half = cluster.run_pod("half", labels=group, annotations={"gpu-fraction": "0.5"}, node_name=node)
    quarter = cluster.run_pod(
        "quarter", labels=group, annotations={"gpu-fraction": "0.25"}, node_name=node, command="exit 7"
    )
    gpushare = cluster.run_pod(
        "gpushare", resources={"aliyun.com/gpu-mem": 4}, annotations={"ALIYUN_COM_GPU_MEM_IDX": "1"}, node_name=node
    )

    cluster.wait_for_binding(half, device_ids=uuid(0))
    cluster.wait_for_binding(quarter, phase="Released", device_ids=uuid(0), exit_code=7)
    cluster.wait_for_binding(gpushare, device_ids=uuid(1))
    assert cluster.wait_for_binding(reservation, device_ids=uuid(0)).status.devices[0].share == 0
    assert cluster.binding(copier) is None
    rows = cluster.inventory(node).status.devices
    assert [row.id for row in rows if row.resource == "aliyun.com/gpu-mem"] == [uuid(0), uuid(1)]

    history = json.loads(cluster.devledger("history", "-A", "-o", "json").stdout)
    shares = {}
    for record in history:
        if record["namespace"] in (cluster.namespace, kai_namespace):
            shares[record["pod"]] = [(use["id"], use["share"]) for use in record["uses"]]
    assert shares == {"half": [(uuid(0), 0.5)], "quarter": [(uuid(0), 0.25)], "gpushare": [(uuid(1), 0.25)]}
    usage = cluster.devledger("usage", "-A").stdout
    assert cluster.namespace in usage
    assert kai_namespace not in usage


def test_a_served_gpu_comes_with_its_node_and_the_control_devices(cluster, install_gpus):
    node = cluster.node2
    gpus = install_gpus(node)
    gpus.partition(3, [7])
    cluster.set_spec(node, QUICK | {"resources": [{"name": GPU, "groups": [{"nvml": {"models": ["*H100*"]}}]}]})
    cluster.wait_for_allocatable(node, 3, GPU)
    pod, without = cluster.run_pod(resources={GPU: 2}), cluster.run_pod(on=node)

    binding = cluster.wait_for_binding(pod, phase="Bound", verified=True)
    assert pod.env("NVIDIA_VISIBLE_DEVICES") == binding.status.device_ids
    minors = {gpu["uuid"]: gpu["minor"] for gpu in gpus.gpus}
    paths = ["/dev/nvidiactl", "/dev/nvidia-uvm", *(f"/dev/nvidia{minors[each.id]}" for each in binding.status.devices)]
    assert pod.devices() == {path: node.device_number(path) for path in paths}
    assert without.devices() == {}

    node.path("/dev/nvidia-uvm").unlink()  # As after a boot.
    early = cluster.run_pod(resources={GPU: 1}, node_name=node, command="true").wait_for("Succeeded")
    assert "/dev/nvidiactl" in early.devices()
    assert "/dev/nvidia-uvm" not in early.devices()

    node.path("/dev/nvidiactl").unlink()
    refused = cluster.run_pod(resources={GPU: 1}, node_name=node).wait_for("Failed")
    assert "/dev/nvidiactl" in refused.status["message"]


def test_gpus_fail_and_recover_under_a_running_agent(simulated_cluster, install_gpus):
    cluster, node = simulated_cluster, simulated_cluster.node2
    gpus = install_gpus(node)
    spec = {"resources": [{"name": GPU, "groups": [{"nvml": {}}]}], "expect": [{"model": "*H100*", "count": 4}]}
    cluster.set_spec(node, QUICK | spec, allocatable={GPU: 4})
    pod = cluster.run_pod(resources={GPU: 1}, annotations={"devledger.io/use": uuid(1)})
    cluster.wait_for_binding(pod, phase="Bound", device_ids=uuid(1))
    checkpoint = node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
    assert f'"0":["{uuid(1)}"]' in checkpoint.read_text().replace(" ", ""), "the kubelet knows its NUMA node"
    agent = node.agent.pid

    gpus.change(1, handle=nvml.CRASH)
    cluster.wait_for_binding(pod, phase="Degraded", reason="DeviceUnhealthy")
    cluster.wait_for_allocatable(node, 3, GPU)
    cluster.wait_for_condition(node, "AsExpected", "False")
    gpus.change(1, handle=nvml.WORKS)
    cluster.wait_for_binding(pod, phase="Bound")

    gpus.change_driver(init=nvml.VERSION_MISMATCH)
    cluster.wait_for_condition(node, "Ready", "False", "SourceFailed")
    cluster.wait_for_condition(node, "AsExpected", "Unknown")
    assert [row.stale for row in gpu_rows(cluster.inventory(node).status).values()] == [True] * 4
    assert cluster.binding(pod).status.phase == "Bound"

    gpus.gpus[3]["uuid"] = uuid(9)
    gpus.change_driver(init=nvml.WORKS)
    cluster.wait_for_condition(node)
    eventually(lambda: cluster.events(node, "DeviceReplaced"))
    assert sorted(gpu_rows(cluster.inventory(node).status)) == [uuid(0), uuid(1), uuid(2), uuid(9)]
    assert node.agent.pid == agent


def test_a_container_has_the_library_variable_and_nodes_of_a_cdi_spec_either_way(cluster, install_gpus):
    node = cluster.node1
    gpus = install_gpus(node, 2)
    gpus.change(1, name="NVIDIA T4")
    (gpus.directory / "libcuda.so.1").write_text("a made-up driver\n")
    library = {"hostPath": "/run/nvidia/driver/usr/lib64/libcuda.so.1", "containerPath": "/libcuda.so.1"}
    edits = {"env": ["NVIDIA_VISIBLE_DEVICES=void"], "mounts": [library | {"options": ["ro", "bind"]}]}
    devices = [
        {"name": gpu["uuid"], "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{gpu['minor']}"}]}}
        for gpu in gpus.gpus
    ]
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits}
    node.path(CDI_SPEC).write_text(yaml.dump(spec))

    plugged = {"name": GPU, "groups": [{"nvml": {"models": ["*H100*"]}}]}
    claimed = {"name": dra.DRA_GPU, "via": "DRA", "groups": [{"nvml": {"models": ["*T4"]}}]}
    dra.serve(cluster, node, plugged, claimed, ids=[uuid(1)], **QUICK)
    command = "cat /libcuda.so.1; sleep inf"
    pods = {name: cluster.run_pod(resources={name: 1}, command=command, on=node) for name in (GPU, dra.DRA_GPU)}
    runtime = cluster.get("nodes", node.name)["status"]["nodeInfo"]["containerRuntimeVersion"]
    for gpu, (name, pod) in zip(gpus.gpus, pods.items(), strict=True):
        path = f"/dev/nvidia{gpu['minor']}"
        # The sandbox turns CDI on, which the agent cannot tell from the version of an older containerd.
        has_fallback = name == GPU and runtime.startswith("containerd://1.")
        paths = [path, "/dev/nvidiactl", "/dev/nvidia-uvm"] if has_fallback else [path]
        assert pod.devices() == {path: node.device_number(path) for path in paths}
        assert (pod.env("NVIDIA_VISIBLE_DEVICES"), pod.env(names.ids_variable(name))) == ("void", gpu["uuid"])
        eventually(lambda pod=pod: "a made-up driver" in pod.log())
        cluster.wait_for_binding(pod, phase="Bound", device_ids=gpu["uuid"], verified=True)
    pods[dra.DRA_GPU].delete(grace=1)  # A claim is given back only while its driver runs.

    # The GPUs swap their minor numbers, and the spec stays as it is.
    pods[GPU].delete(grace=1)
    gpus.gpus[0]["minor"], gpus.gpus[1]["minor"] = gpus.gpus[1]["minor"], gpus.gpus[0]["minor"]
    gpus.save()
    cluster.wait_for_inventory(
        node, lambda status: "CdiSpecOutdated" in [problem.reason for problem in status.problems]
    )
    pod = cluster.run_pod(resources={GPU: 1}, on=node)
    paths = [f"/dev/nvidia{gpus.gpus[0]['minor']}", "/dev/nvidiactl", "/dev/nvidia-uvm"]
    assert pod.devices() == {path: node.device_number(path) for path in paths}
    assert pod.env("NVIDIA_VISIBLE_DEVICES") == f"runtime.nvidia.com/gpu={uuid(0)}"
