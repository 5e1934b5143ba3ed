import json
import re
from pathlib import Path

import pytest

from tests.support import commands, pci
from tests.support.machine import Machine
from tests.support.nvml import Nvml, uuid

DOCS = Path(__file__).parents[3] / "docs"
SIM = 'resources: [{name: example.com/sim, groups: [{paths: [{path: /dev/sim*}], id: "SIM-{number}", count: 2}]}]'


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.chdir(tmp_path)
    machine = Machine(tmp_path / "host")
    machine.touch("/dev/sim1", "/dev/sim2")
    return machine


@pytest.fixture
def discover(machine):
    def run(spec, *flags):
        Path("spec.yaml").write_text(spec)
        done = commands.run("discover", "--host-root", "host", "-f", "spec.yaml", *flags)
        return done.returncode, done.stdout, done.stderr

    return run


def test_json_is_the_inventory_s_status_with_host_paths(discover):
    code, out, _ = discover(f"{SIM}\nignore: [SIM-2]\nexpect:", "-o", "json")
    status = json.loads(out)
    assert (code, [row["paths"] for row in status["devices"]]) == (0, [["/dev/sim1"], ["/dev/sim2"]])
    assert status["resources"] == [{"name": "example.com/sim", "servedBy": "Devledger", "capacity": 2}]
    assert status["summary"] == {"devices": 1, "healthy": 1, "inUse": 0, "ignored": 1}


def test_table_goes_to_standard_output_and_warnings_to_standard_error(discover):
    _, out, err = discover(f"{SIM}\nignore: [SIM]")
    assert out.splitlines()[1].split() == ["SIM-1", "example.com/sim", "<none>", "Healthy", "2", "/dev/sim1"]
    assert err == 'warning: ignore: "SIM" matches no device; did you mean "SIM-1"?\n'


def test_node_s_inventory_is_merged_over_the_profiles(discover):
    own = SIM.replace("SIM-", "{node}-")
    objects = [
        ("DeviceInventory", "a", own),
        ("DeviceInventory", "b", ""),
        ("DeviceProfile", "p", SIM),
        ("Pod", "x", ""),
    ]
    text = "\n---\n".join(
        f"{{kind: {kind}, metadata: {{name: {name}}}, spec: {{{spec}}}}}" for kind, name, spec in objects
    )
    assert "\na-1," in discover(text, "--node-name", "a", "-o", "csv")[1]
    assert "\nSIM-1," in discover(text, "--node-name", "b", "-o", "csv")[1]
    assert "--node-name: a, b" in discover(text)[2]


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        (
            SIM,
            'resources[0].groups[0]: /dev/sim1 and /dev/sim01 both get the ID "SIM-1";'
            " use {name} in `id` to tell them apart",
        ),
        (SIM.replace("count", "cuont"), "resources[0].groups[0].cuont: unknown field"),
        (f"kind: DeviceProfile\n{SIM}", "resources: unknown field; a spec's fields go under `spec`"),
        (
            f"{SIM}\n---\napiVersion: devledger.io/v1alpha1\nkind: Profile",
            "kind: must be DeviceInventory or DeviceProfile, not 'Profile'",
        ),
        ("kind: Pod", "contains no DeviceInventory, DeviceProfile or spec"),
    ],
)
def test_invalid_spec_is_one_line_and_status_2(discover, machine, spec, line):
    machine.touch("/dev/sim01")
    assert discover(spec) == (2, "", f"devledger: spec.yaml: {line}\n")


def test_path_outside_dev_needs_the_flag(discover, machine):
    machine.touch("/opt/sim7")
    assert discover(SIM.replace("/dev", "/opt"))[0] == 2
    assert "SIM-7" in discover(SIM.replace("/dev", "/opt"), "--allow-path", "/opt")[1]


@pytest.mark.parametrize(
    ("page", "devices"),
    [
        ("reference/specs.md", [{"SIM-1", "SIM-2"}, {"usb-10c4-ea60-0001A7"}]),
        ("reference/nvidia.md", [{uuid(0)}]),
        ("tasks/migrate-from-generic-device-plugin.md", [{"SIM-1", "SIM-2"}, {"sim1", "sim2"}]),
    ],
)
def test_specs_in_the_manual_find_their_devices(discover, machine, page, devices):
    machine.plug("1-1.2", serial="0001A7")
    Nvml(machine.root, gpus=1).add_nodes()
    specs = re.findall(r"```yaml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    statuses = [json.loads(discover(spec, "-o", "json")[1]) for spec in specs]
    assert [{row["id"] for row in status["devices"] if "resource" in row} for status in statuses] == devices


def test_suggested_profile_serves_what_is_worth_serving(machine, discover, built_nvml):
    bus, nvml = pci.Bus(machine.root), Nvml(machine.root, 2, built=built_nvml)
    nvml.add_nodes()
    (mig,) = nvml.partition(1, [7])
    bus.add_mi300("0000:c5:00.0", "00000000000000bb", 0, partitions=2)
    bus.add("0000:00:02.0", pci.IRIS, nodes=("card20", "renderD150"))
    bus.record("+pci:0000:00:02.0", ID_MODEL_FROM_DATABASE="Alder Lake-P GT2 [Iris Xe Graphics]")
    bus.add("0000:00:0b.0", pci.NPU, nodes=("accel3",))
    bus.add("0000:05:00.0", pci.I350)
    bus.add("0000:05:10.0", pci.I350_VF, parent="0000:05:00.0")
    bus.add("0000:5e:00.0", pci.T4 | pci.VFIO, group=3)
    bus.add("0000:5e:00.1", pci.AUDIO | pci.VFIO, group=3)
    machine.plug("1-1", "0403", "6001", "A1")
    machine.plug("1-2", "046d", "c52b", interfaces=[["hidraw0"]])

    suggested = commands.run("discover", "--host-root", "host", "--suggest")
    assert (suggested.returncode, "warning" in suggested.stderr) == (0, False)
    code, out, err = discover(suggested.stdout, "-o", "json")
    assert (code, err) == (0, "")
    assert {row["id"]: row["resource"] for row in json.loads(out)["devices"] if "resource" in row} == {
        uuid(1): "nvidia.com/gpu",  # It is withheld while it is in MIG mode.
        "usb-0403-6001-A1": "example.com/usb-0403-6001",
        uuid(0): "nvidia.com/gpu",
        mig: "nvidia.com/mig-1g.10gb",
        "pci-0000-05-10.0": "example.com/sriov-8086-1520",
        "pci-0000-5e-00.0": "example.com/vfio-10de-1eb8",
        "pci-0000-00-02.0": "gpu.intel.com/i915",
        "pci-0000-00-0b.0": "npu.intel.com/accel",
        "GPU-00000000000000bb-p0": "amd.com/gpu",
        "GPU-00000000000000bb-p1": "amd.com/gpu",
    }


def test_gpus_of_any_vendor_are_listed_without_a_spec(machine):
    pci.Bus(machine.root).add("0000:00:02.0", pci.IRIS, nodes=("card1", "renderD128"))
    done = commands.run("discover", "--host-root", "host", "-o", "json")
    assert [(row["id"], row["source"]) for row in json.loads(done.stdout)["devices"]] == [("pci-0000-00-02.0", "drm")]


def test_nothing_to_suggest_is_said_and_a_spec_is_refused(discover):
    assert "No GPUs" in commands.run("discover", "--host-root", "host", "--suggest").stderr
    code, out, err = discover(SIM, "--suggest")
    assert (bool(code), out, "cannot be combined with -f" in err) == (True, "", True)
