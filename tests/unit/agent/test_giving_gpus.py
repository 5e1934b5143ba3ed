"""What a container gets with a served NVIDIA GPU, on each platform."""

import json
import os
import stat

import pytest
import yaml

from tests.support.nvml import DRIVER_NOT_LOADED, NOT_SUPPORTED, Nvml, uuid

GPU = "nvidia.com/gpu"
IDS = "DEVLEDGER_NVIDIA_COM_GPU_IDS"
VISIBLE = "NVIDIA_VISIBLE_DEVICES"
CONTROL = ["/dev/nvidiactl", "/dev/nvidia-uvm"]
GKE = "/home/kubernetes/bin/nvidia"
MINORS = "config 1\nmonitor 2\ngpu3/gi7/access 471\ngpu3/gi7/ci0/access 472\ngpu3/gi9/access 489\n"
CAPS = ["/dev/nvidia-caps/nvidia-cap471", "/dev/nvidia-caps/nvidia-cap472"]


def write_spec(machine, path, devices, kind=GPU, **common_edits):
    def entry(name, nodes):
        return {"name": name, "containerEdits": {"deviceNodes": [{"path": node} for node in nodes]}}

    spec = {"cdiVersion": "0.5.0", "kind": kind, "devices": [entry(*each) for each in devices.items()]}
    spec["containerEdits"] = common_edits
    machine.at(path).write_text(json.dumps(spec) if path.endswith(".json") else yaml.dump(spec).replace("'", ""))


@pytest.fixture
def nvml(lab, built_nvml):
    return Nvml(lab.machine.root, 2, built=built_nvml)


@pytest.fixture
def serve(lab):
    async def apply(via="DevicePlugin", **selector):
        await lab.restart()
        await lab.apply({"name": GPU, "via": via, "groups": [{"nvml": selector}]})

    return apply


def granted(lab, *ids):
    grant = lab.allocator.prepare(GPU, list(ids))
    assert grant.variables[IDS] == ",".join(ids)
    return list(grant.cdi_names), grant.variables.get(VISIBLE), [path for _, path, _ in grant.devices]


@pytest.mark.parametrize(
    ("path", "devices", "name"),
    [
        ("/run/cdi/nvidia.yaml", {"0": ["/dev/nvidia2"], uuid(0): ["/dev/nvidia2"], "all": []}, uuid(0)),
        ("/etc/cdi/nvidia.json", {uuid(0): ["/dev/nvidia2"]}, uuid(0)),
        ("/etc/cdi/nvidia.yaml", {"0": ["/dev/nvidia3"], "1": ["/dev/nvidia2", "/dev/dri/card1"]}, "1"),
    ],
    ids=["toolkit", "Bottlerocket", "indexes of an earlier boot"],
)
async def test_gpu_is_given_by_its_cdi_name_alone(lab, nvml, serve, path, devices, name):
    nvml.add_nodes()
    write_spec(lab.machine, path, devices)
    await serve()
    assert granted(lab, uuid(0)) == ([f"{GPU}={name}"], None, [])
    assert (lab.rows()[uuid(0)].given_by, lab.rows()[uuid(0)].pod_needs) == ("CDI", None)


@pytest.mark.parametrize(
    ("runtime", "name_is_enough"),
    [
        ("containerd://2.0.4-k3s2", True),
        ("containerd://2.1.5+bottlerocket", True),
        ("cri-o://1.31.5-5.rhaos4.18.git6dfa0a6.el9", True),
        ("containerd://1.7.24", False),
        ("containerd://1.7.23-k3s2", False),
        ("docker://28.2.2", False),
        ("containerd://Unknown", False),
        ("", False),
    ],
)
async def test_cdi_name_comes_with_nodes_and_variable_unless_the_runtime_is_sure_to_act_on_it(
    lab, nvml, serve, runtime, name_is_enough
):
    nvml.add_nodes()
    write_spec(lab.machine, "/run/cdi/nvidia.yaml", {uuid(0): ["/dev/nvidia2"]})
    lab.container_runtime = runtime
    await serve()
    fallback = (None, []) if name_is_enough else (uuid(0), ["/dev/nvidia2", *CONTROL])
    assert granted(lab, uuid(0)) == ([f"{GPU}={uuid(0)}"], *fallback)
    assert lab.rows()[uuid(0)].given_by == ("CDI" if name_is_enough else "Variable")


@pytest.mark.parametrize("on_gke", [False, True])
async def test_upgrade_of_the_runtime_changes_the_method_and_leaves_a_running_pod_alone(lab, nvml, serve, on_gke):
    if on_gke:
        lab.machine.at(GKE).mkdir()
    nvml.add_nodes()
    write_spec(lab.machine, "/run/cdi/nvidia.yaml", {uuid(0): ["/dev/nvidia2"], uuid(1): ["/dev/nvidia3"]})
    lab.container_runtime = "containerd://1.7.24"
    await serve()
    lab.admit("job", GPU, [uuid(0)])
    lab.run("job")
    before = lab.status()
    lab.container_runtime = "containerd://2.0.4"
    lab.set_capacity(lab.capacity)
    await lab.rescan()
    assert granted(lab, uuid(1)) == ([f"{GPU}={uuid(1)}"], None, [])
    assert (lab.shown("job"), lab.status().changes) == ((uuid(0), "Bound", None), before.changes)
    await lab.allocator.check(GPU, [uuid(0)])  # It raises if the container may not restart.


async def test_claim_is_prepared_with_the_cdi_name_and_a_spec_without_nodes(lab, nvml, serve):
    nvml.add_nodes()
    write_spec(lab.machine, "/run/cdi/nvidia.yaml", {uuid(1): ["/dev/nvidia3"]})
    lab.container_runtime = "containerd://1.7.24"
    await serve("DRA")
    lab.schedule("job", claim := lab.claim("job", ("gpu", uuid(1)), resource=GPU))
    (prepared, *_) = await lab.prepare(claim)
    assert prepared[-1][0] == f"{GPU}={uuid(1)}"
    (spec,) = lab.settings.cdi_dir.glob("*.json")
    edits = json.loads(spec.read_text())["devices"][0]["containerEdits"]
    assert (edits["env"], edits["deviceNodes"]) == ([f"{IDS}={uuid(1)}"], [])


@pytest.mark.parametrize(
    ("selector", "way", "prefix"),
    [({}, "Variable", ""), ({"givenBy": "RuntimeCDI"}, "RuntimeCDI", "runtime.nvidia.com/gpu=")],
)
async def test_without_a_name_the_variable_is_used_and_the_row_says_what_a_pod_needs(
    lab, nvml, serve, selector, way, prefix
):
    nvml.add_nodes()
    write_spec(lab.machine, "/etc/cdi/nvidia.yaml", {"all": ["/dev/nvidia2"], "0": ["/dev/nvidia7"]})
    await serve(**selector)
    nodes = ["/dev/nvidia2", "/dev/nvidia3", *CONTROL]
    assert granted(lab, uuid(0), uuid(1)) == ([], f"{prefix}{uuid(0)},{prefix}{uuid(1)}", nodes)
    row = lab.rows()[uuid(0)]
    assert (row.given_by, "runtimeClassName: nvidia" in row.pod_needs) == (way, True)


async def test_spec_that_comes_later_is_used_and_changes_no_hardware(lab, nvml, serve):
    nvml.add_nodes()
    lab.machine.at("/etc/cdi/broken.yaml").write_text("kind: nvidia.com/gpu\ndevices: [")
    await serve()
    before = lab.status()
    assert [each.reason for each in before.problems] == ["CdiSpecUnreadable"]
    write_spec(lab.machine, "/etc/cdi/broken.yaml", {uuid(0): []})
    await lab.rescan()
    after = lab.status()
    assert ([row.given_by for row in after.devices], after.problems) == (["CDI", "Variable"], [])
    assert (after.fingerprint, after.changes) == (before.fingerprint, before.changes)
    await serve(givenBy="Variable")
    assert granted(lab, uuid(0))[:2] == ([], uuid(0))


async def test_spec_from_before_two_gpus_swapped_their_minors_is_not_used_until_it_is_written_again(lab, nvml, serve):
    nvml.add_nodes()
    write_spec(lab.machine, "/etc/cdi/nvidia.yaml", {uuid(0): ["/dev/nvidia2"], uuid(1): ["/dev/nvidia3"]})
    await serve()
    nvml.change(0, minor=3)
    nvml.change(1, minor=2)
    await lab.restart()
    assert granted(lab, uuid(0)) == ([], f"runtime.{GPU}={uuid(0)}", ["/dev/nvidia3", *CONTROL])
    (problem,) = lab.status().problems
    assert (problem.reason, problem.message) == (
        "CdiSpecOutdated",
        f"/etc/cdi/nvidia.yaml is not used, because it gives /dev/nvidia2 for {uuid(0)}, which has /dev/nvidia3;"
        " run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
    )

    # The runtime prefers /run/cdi, so the old spec does no harm beside this one.
    write_spec(lab.machine, "/run/cdi/nvidia.yaml", {uuid(0): ["/dev/nvidia3"], uuid(1): ["/dev/nvidia2"]})
    await lab.rescan()
    assert (granted(lab, uuid(0)), lab.status().problems) == (([f"{GPU}={uuid(0)}"], None, []), [])


@pytest.mark.parametrize("name", [uuid(0), "0"])
@pytest.mark.parametrize(
    ("then", "words"),
    [
        ({"driver": "550.54.15"}, "it is for the driver 550.54.15, and the host runs 570.86.15"),
        ({"uvm_major": 234}, "it has the number 234:0 for /dev/nvidia-uvm, which is 240:0"),
        ({"render_node": "renderD129"}, "it gives /dev/dri/renderD129 for"),
    ],
)
async def test_spec_that_disagrees_with_the_host_in_another_way_is_not_used(lab, nvml, serve, name, then, words):
    def generate(driver="570.86.15", uvm_major=240, render_node="renderD128"):
        library = f"/usr/lib64/libcuda.so.{driver}"
        write_spec(
            lab.machine,
            "/etc/cdi/nvidia.yaml",
            {name: ["/dev/nvidia2", f"/dev/dri/{render_node}"]},
            deviceNodes=[{"path": "/dev/nvidia-uvm", "major": uvm_major}],
            mounts=[{"hostPath": library, "containerPath": library}],
        )

    try:
        os.mknod(lab.machine.at("/dev/nvidia-uvm"), stat.S_IFCHR | 0o666, os.makedev(240, 0))
    except PermissionError:
        pytest.skip("making a device node needs root")
    nvml.add_nodes()
    lab.machine.touch("/sys/bus/pci/devices/0000:3b:00.0/drm/renderD128/dev")
    generate(**then)
    await serve()
    (problem,) = lab.status().problems
    assert (granted(lab, uuid(0))[0], problem.reason, words in problem.message) == ([], "CdiSpecOutdated", True)
    generate()
    await lab.rescan()
    assert (granted(lab, uuid(0))[0], lab.status().problems) == ([f"{GPU}={name}"], [])


async def test_claim_is_not_prepared_with_the_name_of_a_mig_device_that_has_other_nodes(lab, nvml, serve):
    nvml.add_nodes()
    (mig,) = nvml.partition(1, [7])
    lab.machine.at("/proc/driver/nvidia-caps/mig-minors").write_text(MINORS)
    lab.machine.touch(*CAPS)
    write_spec(lab.machine, "/run/cdi/nvidia.yaml", {mig: ["/dev/nvidia3", "/dev/nvidia-caps/nvidia-cap489"]})
    await serve("DRA", migProfiles=["*"])
    lab.schedule("job", claim := lab.claim("job", ("gpu", mig), resource=GPU))
    (prepared, *_) = await lab.prepare(claim)
    assert f"{GPU}={mig}" not in prepared.cdi_names
    (spec,) = lab.settings.cdi_dir.glob("*.json")
    nodes = json.loads(spec.read_text())["devices"][0]["containerEdits"]["deviceNodes"]
    assert [node["path"] for node in nodes] == ["/dev/nvidia3", *CAPS, *CONTROL]


async def test_under_gpu_operator_nodes_come_from_the_driver_s_root(lab, nvml, serve):
    nvml.add_nodes(below="run/nvidia/driver/dev")
    write_spec(lab.machine, "/run/cdi/management.yaml", {"all": []}, f"management.{GPU}")
    await serve()
    await lab.restart(api=False)
    grant = lab.allocator.prepare(GPU, [uuid(0)])
    assert grant.devices == [(f"/run/nvidia/driver{path}", path, "rw") for path in ("/dev/nvidia2", *CONTROL)]
    assert grant.variables[VISIBLE] == f"runtime.{GPU}={uuid(0)}"


async def test_on_gke_the_driver_is_mounted_once(lab, built_nvml, serve):
    Nvml(lab.machine.root, 2, directory=f"{GKE}/lib64", built=built_nvml).add_nodes()
    await serve()
    assert lab.allocator.prepare(GPU, [uuid(0), uuid(1)]).mounts == [(GKE, "/usr/local/nvidia", True)]
    assert {row.given_by for row in lab.rows().values()} == {"DriverMount"}


async def test_on_wsl2_gpus_are_served_through_their_one_node(lab, built_nvml, serve):
    nvml = Nvml(lab.machine.root, 2, directory="/usr/lib/wsl/lib", built=built_nvml)
    for index in range(2):
        nvml.change(index, minor=NOT_SUPPORTED)
    of_distribution = Nvml(lab.machine.root, 0, directory="/usr/lib64", built=built_nvml)
    of_distribution.change_driver(init=DRIVER_NOT_LOADED)
    lab.machine.touch("/dev/dxg")
    await serve(givenBy="Variable")
    assert granted(lab, uuid(1)) == ([], uuid(1), ["/dev/dxg"])

    await serve()
    assert (lab.offered(GPU), lab.status().problems) == ([uuid(0), uuid(1)], [])

    grant = lab.allocator.prepare(GPU, [uuid(1)])
    assert grant.devices == [("/dev/dxg", "/dev/dxg", "rw")]
    assert grant.mounts == [
        ("/usr/lib/wsl", "/usr/lib/wsl", True),
        ("/usr/lib/wsl/lib", "/usr/local/nvidia/lib64", True),
    ]
    assert grant.variables == {IDS: uuid(1), "CUDA_VISIBLE_DEVICES": uuid(1)}
    for name, device in {"a": uuid(0), "b": uuid(1)}.items():
        lab.admit(name, GPU, [device])
        await lab.allocator.check(GPU, [device])
        assert lab.shown(name) == (device, "Bound", None)


async def test_mig_device_has_its_gpu_s_node_and_its_two_capabilities(lab, nvml, serve):
    nvml.add_nodes()
    small, large = nvml.partition(1, [7, 9])
    nvml.gpus[1]["mig"][2]["name"] = "NVIDIA H100 80GB HBM3 MIG 3g.40gb"
    nvml.save()
    lab.machine.at("/proc/driver/nvidia-caps/mig-minors").write_text(MINORS)
    lab.machine.touch(*CAPS)
    await serve(migProfiles=["1g.10gb"])
    assert lab.offered(GPU) == [small]
    assert granted(lab, small) == ([], small, ["/dev/nvidia3", *CAPS, *CONTROL])

    names = {
        "1": ["/dev/nvidia3"],
        "1:0": ["/dev/nvidia3", "/dev/nvidia-caps/nvidia-cap9"],
        "1:1": ["/dev/nvidia3", *CAPS],
    }
    write_spec(lab.machine, "/etc/cdi/nvidia.yaml", names)
    await serve(migProfiles=["*"])
    assert (granted(lab, small)[0], granted(lab, large)[:2]) == ([f"{GPU}=1:1"], ([], large))

    await serve(migProfiles=["7g.*"])
    assert "the node has 1g.10gb, 3g.40gb" in lab.status().problems[0].message


async def test_two_pods_hold_mig_devices_of_one_gpu(lab, nvml, serve):
    nvml.add_nodes()
    devices = nvml.partition(1, [7, 9])
    await serve(migProfiles=["*"])
    for name, device in zip("ab", devices, strict=True):
        lab.admit(name, GPU, [device])
        await lab.allocator.check(GPU, [device])
    assert [lab.shown(name) for name in "ab"] == [(device, "Bound", None) for device in devices]
    assert lab.status().problems == []
