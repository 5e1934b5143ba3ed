"""Each source's devices in a container on a real kubelet, through the device plugin and through DRA."""

import itertools
import os
import shutil
import stat

import pytest

from devledger.api import names
from tests.support import dra
from tests.support.nvml import Nvml, uuid
from tests.support.pci import I350, I350_VF, T4, VFIO, Bus
from tests.support.waiting import eventually

ROOT = "/run/machine"


@pytest.fixture
def bus(cluster):
    """A real node shares the host's sysfs. So its agent reads another root, as it reads /host in a pod."""
    node, minors, made = cluster.node1, itertools.count(300), []

    def make_node(file):
        made.append(outside := node.path(f"/{file.relative_to(node.path(ROOT))}"))
        outside.parent.mkdir(parents=True, exist_ok=True)
        number = os.makedev(240, next(minors))
        for each in (file, outside):
            os.mknod(each, stat.S_IFCHR | 0o666, number)

    yield Bus(node.path(ROOT), make_node)
    for pod in cluster.list("pods", namespace=cluster.namespace):  # A claim is given back only while its driver runs.
        cluster.sandbox.api.delete("pods", pod["metadata"]["name"], cluster.namespace, grace=1)
    eventually(lambda: not cluster.list("pods", namespace=cluster.namespace))
    node.agent.stop()
    shutil.rmtree(node.path(ROOT))
    for file in (*made, node.path("/var/lib/devledger/state.json")):
        file.unlink()
    node.agent.restart()


def serve_both_ways(cluster, groups, through_dra):
    """`groups` has two for each kind of device. Gives a pod for each, by its resource."""
    node = cluster.node1
    node.agent.restart([f"--host-root={ROOT}"])
    resources = [
        {"name": f"example.com/{kind}.{via.lower()}", "via": via, "groups": [group]}
        for kind, both in groups.items()
        for via, group in zip(("DevicePlugin", "DRA"), both, strict=True)
    ]
    dra.serve(cluster, node, *resources, ids=through_dra)
    return {it["name"]: cluster.run_pod(resources={it["name"]: 1}, on=node) for it in resources}


def check(cluster, pods, resource, device, files, **variables):
    pod, node = pods[f"example.com/{resource}"], cluster.node1
    assert pod.devices() == {inside: node.device_number(outside) for inside, outside in files.items()}
    variables[names.ids_variable(f"example.com/{resource}")] = device
    assert {name: pod.env(name) for name in variables} == variables
    cluster.wait_for_binding(pod, phase="Bound", device_ids=device)


def same(*paths):
    return {path: path for path in paths}


def test_drm_pci_and_udev_devices_reach_their_containers(cluster, bus):
    bus.add_mi300("0000:c5:00.0", "00000000000000bb", 0, partitions=1)
    bus.add_mi300("0000:63:00.0", "00000000000000aa", 1, partitions=1)
    bus.write("/sys/bus/pci/devices/0000:63:00.0/product_name", "AMD Instinct MI325X")
    bus.add("0000:3b:00.0", T4 | VFIO, group=17)
    bus.add("0000:5e:00.0", T4 | VFIO, group=3)
    bus.add("0000:05:00.0", I350)
    for number, name in enumerate(("ttyAMA1", "ttyAMA0")):
        bus.add(f"0000:05:10.{number}", I350_VF, parent="0000:05:00.0")
        bus.add_class_device("tty", name, 204, number)
        bus.record(f"c204:{number}", ID_SERIAL_SHORT=f"stick{number}")
    radio = {"subsystem": "tty", "mountPath": "/dev/radio"}
    groups = {
        "gpu": [{"drm": {"models": [model]}} for model in ("*MI300X*", "*MI325X")],
        "vfio": [{"pci": [{"address": address}]} for address in ("0000:3b:00.0", "0000:5e:00.0")],
        "vf": [{"pci": [{"address": address}]} for address in ("0000:05:10.0", "0000:05:10.1")],
        "tty": [
            {"udev": [radio | {"properties": {"ID_SERIAL_SHORT": serial}}], "id": "{udev.ID_SERIAL_SHORT}"}
            for serial in ("stick0", "stick1")
        ],
    }
    pods = serve_both_ways(cluster, groups, ["GPU-00000000000000aa", "pci-0000-5e-00.0", "pci-0000-05-10.1", "stick1"])

    for via, gpu, card, render in (("deviceplugin", "bb", 1, 128), ("dra", "aa", 9, 136)):
        files = same("/dev/kfd", f"/dev/dri/card{card}", f"/dev/dri/renderD{render}")
        check(cluster, pods, f"gpu.{via}", f"GPU-00000000000000{gpu}", files)
    for via, place, group in (("deviceplugin", "3b", 17), ("dra", "5e", 3)):
        files = same("/dev/vfio/vfio", f"/dev/vfio/{group}")
        kubevirt = {f"PCI_RESOURCE_EXAMPLE_COM_VFIO_{via.upper()}": f"0000:{place}:00.0"}
        check(cluster, pods, f"vfio.{via}", f"pci-0000-{place}-00.0", files, **kubevirt)
    for number, (via, port) in enumerate((("deviceplugin", "/dev/ttyAMA1"), ("dra", "/dev/ttyAMA0"))):
        sriov = {f"PCIDEVICE_EXAMPLE_COM_VF_{via.upper()}": f"0000:05:10.{number}"}
        check(cluster, pods, f"vf.{via}", f"pci-0000-05-10.{number}", {}, **sriov)
        check(cluster, pods, f"tty.{via}", f"stick{number}", {"/dev/radio": port})


def test_under_gpu_operator_a_container_has_the_driver_root_s_nodes_and_the_runtime_s_name(cluster, bus):
    driver = "/run/nvidia/driver"
    gpus = Nvml(bus.machine.root, 2)
    gpus.change(1, name="NVIDIA T4")
    gpus.add_nodes(lambda file: bus.node(f"{driver}/dev/{file.name}"), below=f"{driver[1:]}/dev")
    bus.write("/run/cdi/management.yaml", "kind: management.nvidia.com/gpu\ndevices: [{name: all}]")
    pods = serve_both_ways(cluster, {"gpu": [{"nvml": {"models": [it]}} for it in ("*H100*", "*T4")]}, [uuid(1)])

    for gpu, via in zip(gpus.gpus, ("deviceplugin", "dra"), strict=True):
        files = {path: driver + path for path in (f"/dev/nvidia{gpu['minor']}", "/dev/nvidiactl", "/dev/nvidia-uvm")}
        check(
            cluster,
            pods,
            f"gpu.{via}",
            gpu["uuid"],
            files,
            NVIDIA_VISIBLE_DEVICES=f"runtime.nvidia.com/gpu={gpu['uuid']}",
        )
