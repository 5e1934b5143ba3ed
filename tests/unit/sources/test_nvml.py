import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from devledger.devices.fingerprint import find_differences
from devledger.sources.control import resolve_control_attachments
from tests.support import nvml as stand_in
from tests.support.machine import RESOURCE, given
from tests.support.nvml import (
    CRASH,
    HANG,
    LOST,
    MODEL,
    NO_PERMISSION,
    NOT_SUPPORTED,
    UNKNOWN_ERROR,
    Nvml,
    healthy_gpu,
    uuid,
)
from tests.support.pci import AUDIO, NVSWITCH, T4, VFIO


def unhealthy(rows):
    return {row.id: row.reason for row in rows.values() if row.health != "Healthy"}


def test_gpu_is_listed_in_the_inventory_s_units_and_nvml_is_closed_again(machine, nvml, probe):
    nvml.add_numa()
    assert probe()[uuid(0)].to_json() == {
        "id": uuid(0),
        "source": "nvml",
        "vendor": "nvidia",
        "type": "gpu",
        "model": MODEL,
        "serial": "1654123007480",
        "index": 0,
        "minor": 2,
        "health": "Healthy",
        "paths": ["/dev/nvidia2"],
        "pciBusID": "0000:3b:00.0",
        "numaNode": 0,
        "attributes": {
            "memoryMiB": 81559,
            "powerLimitW": 700,
            "bar1MiB": 131072,
            "pciBandwidthMBps": 63008,
            "coresClockMHz": 1980,
            "memoryClockMHz": 2619,
            "displayState": "Disabled",
            "persistenceMode": "Enabled",
            "driverVersion": "570.86.15",
            "migMode": "Disabled",
        },
    }
    assert nvml.users() == []


def test_node_without_library_or_driver_is_absent_until_one_is_installed(machine, probe, built_nvml):
    assert (probe(), machine.gpus.source.state) == ({}, "Absent")
    nvml = Nvml(machine.root, 1, directory="/home/kubernetes/bin/nvidia/lib64", built=built_nvml)
    nvml.change_driver(init=stand_in.DRIVER_NOT_LOADED)
    assert (probe(), machine.gpus.source.state) == ({}, "Absent")
    nvml.change_driver(init=stand_in.WORKS)
    assert (list(probe()), machine.gpus.source.state) == ([uuid(0)], "Ready")


def test_library_is_found_through_the_loader_s_path(probe, tmp_path, built_nvml, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Nvml(tmp_path / "elsewhere", 1, built=built_nvml).directory))
    assert list(probe()) == [uuid(0)]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"handle": LOST}, "GpuLost"),
        ({"memory": LOST}, "GpuLost"),
        ({"handle": CRASH}, "ProbeFailed"),
        ({"serial": CRASH}, "ProbeFailed"),
        ({"name": HANG}, "ProbeFailed"),
        ({"memory": UNKNOWN_ERROR}, "ProbeFailed"),
        ({"remap_pending": UNKNOWN_ERROR}, "ProbeFailed"),
        ({"recovery_action": UNKNOWN_ERROR}, "ProbeFailed"),
        ({"uncorrected_errors": UNKNOWN_ERROR}, "ProbeFailed"),
        ({"mig_mode": UNKNOWN_ERROR}, "ProbeFailed"),
        ({"recovery_action": LOST}, "GpuLost"),
        ({"recovery_action": 1}, "ResetRequired"),
        ({"remap_failed": 1}, "RowRemapFailed"),
        ({"uncorrected_errors": 12}, "UncorrectedMemoryErrors"),
        ({"uncorrected_errors": 2, "remap_pending": 1}, "UncorrectedMemoryErrors"),
    ],
)
def test_one_failing_gpu_is_unhealthy_under_its_uuid_and_recovers(machine, nvml, probe, fault, reason):
    before = probe()
    nvml.change(3, **fault)
    during = probe(timeout=2)
    assert (unhealthy(during), list(during)) == ({uuid(3): reason}, list(before))
    assert during[uuid(3)].attributes == before[uuid(3)].attributes
    assert nvml.users() == []
    nvml.change(3, **healthy_gpu(3))
    assert probe() == before


@pytest.mark.parametrize(
    ("sign", "reason"),
    [
        ({"remap_pending": 1, "recovery_action": 4, "uncorrected_errors": 1}, "RowRemapPending"),
        ({"recovery_action": 4}, "ResetAdvised"),
    ],
)
def test_gpu_whose_reset_can_wait_stays_as_it_is_and_is_reported(machine, nvml, probe, sign, reason):
    before = probe()
    nvml.change(3, **sign)
    assert probe() == before
    assert [(each.reason, uuid(3) in each.message) for each in machine.gpus.problems] == [(reason, True)]


def test_gpu_is_given_before_the_driver_has_made_its_uvm_node(machine, nvml, probe):
    nvml.add_nodes()
    machine.at("/dev/nvidia-uvm").unlink()
    probe()
    seen = machine.serve("nvml: {}")
    assert ([each.host_path for each in resolve_control_attachments(machine.host, seen.devices)], seen.problems) == (
        ["/dev/nvidiactl"],
        (),
    )


def test_gpus_remembered_without_their_variable_get_it_while_the_driver_fails(machine, nvml, probe):
    probe()
    machine.gpus = replace(machine.gpus, devices=tuple(each.replace(variables=()) for each in machine.gpus.devices))
    nvml.change_driver(init=CRASH)
    probe()
    assert {each.variables for each in machine.serve("nvml: {}").devices} == {("NVIDIA_VISIBLE_DEVICES",)}


def test_model_that_matches_no_gpu_is_a_problem(machine, nvml, probe):
    probe()
    (problem,) = machine.serve('nvml: {models: ["*H10O*"]}').problems
    assert (problem.reason, MODEL in problem.message) == ("GlobMatchesNothing", True)


def test_library_is_asked_for_only_while_it_is_absent(machine, probe, built_nvml):
    probe()
    assert [(each.prefix, each.problem.reason) for each in machine.apply({}).needed] == [
        ("nvidia.com/", "NvmlNotFound")
    ]
    Nvml(machine.root, 1, built=built_nvml)
    probe()
    assert machine.apply({}).needed == ()


def test_gpu_that_tells_only_its_uuid_from_the_start_is_unhealthy(nvml, probe):
    live_queries = healthy_gpu(1).keys() - {"handle", "uuid"}
    nvml.change(1, **dict.fromkeys(live_queries, UNKNOWN_ERROR))
    rows = probe()
    assert (unhealthy(rows), "error 999" in rows[uuid(1)].message) == ({uuid(1): "ProbeFailed"}, True)


def test_desktop_gpu_without_health_queries_is_healthy_and_so_is_one_that_fails_to_tell_its_power_limit(nvml, probe):
    nvml.change(
        0, **dict.fromkeys(("mig_mode", "remap_pending", "recovery_action", "uncorrected_errors"), NOT_SUPPORTED)
    )
    nvml.change(1, power_limit=UNKNOWN_ERROR)
    assert unhealthy(probe()) == {}


def test_mig_device_that_fails_to_tell_its_uuid_stays_listed_as_unhealthy(nvml, probe):
    first, second = nvml.partition(1, [7, 9])
    probe()
    nvml.gpus[1]["mig"][0]["uuid"] = UNKNOWN_ERROR
    nvml.save()
    assert unhealthy(probe()) == dict.fromkeys((uuid(1), first, second), "ProbeFailed")


def test_gpu_that_was_never_seen_working_is_reported(machine, nvml, probe):
    nvml.change(7, handle=LOST)
    assert len(probe()) == 7
    assert [each.reason for each in machine.gpus.problems] == ["GpuLost"]


@pytest.mark.parametrize("driver", ["nvidia", None])
def test_gpu_on_the_bus_that_nvml_lacks_from_the_start_is_named(machine, bus, probe, built_nvml, driver):
    nvml = Nvml(machine.root, 3, built=built_nvml)
    for number in range(3):
        bus.add(f"0000:{0x3B + number:02x}:00.0", T4)
    bus.add("0000:3e:00.0", T4 | {"driver": driver})
    bus.add("0000:3b:00.1", AUDIO | {"driver": None})
    bus.add("0000:3b:00.4", T4, parent="0000:3b:00.0")
    bus.add("0000:5e:00.0", T4 | VFIO)
    bus.add("0000:07:00.0", NVSWITCH | {"driver": None})
    assert len(probe()) == 3
    problems = machine.apply({}).problems
    assert [(problem.reason, "0000:3e:00.0" in problem.message) for problem in problems] == [("GpuNotListed", True)]

    nvml.gpus.append(healthy_gpu(3))
    nvml.save()
    assert (len(probe()), machine.gpus.problems) == (4, ())
    # Once it is known, its row tells that it is lost.
    nvml.gpus.pop()
    nvml.save()
    assert (unhealthy(probe()), machine.gpus.problems) == ({uuid(3): "GpuLost"}, ())


def test_gpu_that_does_not_tell_its_address_is_not_taken_for_an_unlisted_one(machine, bus, probe, built_nvml):
    Nvml(machine.root, 1, built=built_nvml).change(0, bus_id=NOT_SUPPORTED)
    bus.add("0000:3b:00.0", T4)
    assert (list(probe()), machine.gpus.problems) == ([uuid(0)], ())


def test_unlisted_gpu_is_lost_until_it_leaves_the_pci_bus(machine, nvml, probe):
    nvml.add_numa()
    probe()
    del nvml.gpus[0]
    nvml.save()
    assert unhealthy(probe()) == {uuid(0): "GpuLost"}
    shutil.rmtree(machine.at("/sys/bus/pci/devices/0000:3b:00.0"))
    assert uuid(0) not in probe()


@pytest.mark.parametrize(("fault", "words"), [(stand_in.VERSION_MISMATCH, "version mismatch"), (CRASH, "crashed")])
def test_devices_stay_listed_while_the_driver_fails(machine, nvml, probe, fault, words):
    before = probe()
    nvml.change_driver(init=fault)
    assert probe() == {name: row.replace(stale=True) for name, row in before.items()}
    assert machine.gpus.source.state == "Failed"
    assert words in machine.gpus.source.message
    nvml.change_driver(init=stand_in.WORKS)
    assert probe() == before


def test_unknown_values_are_left_out(nvml, probe):
    nvml.change(0, memory=NOT_SUPPORTED, minor=NOT_SUPPORTED, mig_mode=NO_PERMISSION, serial="0000000", name="H\udcff")
    row = probe()[uuid(0)]
    assert (row.health, row.model, row.minor, row.paths, row.serial) == ("Healthy", "H\ufffd", None, [], None)
    assert not {"memoryMiB", "migMode"} & row.attributes.keys()


def test_numa_node_is_read_for_the_whole_pci_address(machine, nvml, probe):
    for index, text in enumerate(["0", "1", "-1", "junk"]):
        nvml.change(index, bus_id=f"0000000{index + 1}:00:00.0")
        machine.at(f"/sys/bus/pci/devices/000{index + 1}:00:00.0/numa_node").write_text(text)
    rows = probe()
    assert [rows[uuid(index)].numa_node for index in range(4)] == [0, 1, None, None]
    assert [each.message for each in machine.gpus.problems] == [f"{uuid(3)}: {rows[uuid(3)].message}"]


def test_new_gpu_in_an_old_slot_is_a_replacement(machine, nvml, probe):
    probe()
    before = machine.gpus.devices
    nvml.change(2, uuid=uuid(99))
    assert uuid(2) not in probe()
    assert [(each.type, each.device) for each in find_differences(before, machine.gpus.devices)] == [
        ("DeviceReplaced", uuid(99))
    ]


def test_whole_gpus_are_served_with_their_control_nodes_once(machine, nvml, probe):
    nvml.add_nodes()
    machine.touch("/dev/nvidia-modeset")
    machine.at("/dev/nvidia4").unlink()
    slices = nvml.partition(1, [7, 9])
    nvml.change(7, name="NVIDIA T4", pending_mig_mode=1)
    probe()
    seen = {found.row.id: found for found in machine.serve('nvml: {models: ["*H100*"]}').devices}
    assert given(seen[uuid(0)]) == {"/dev/nvidia2": "/dev/nvidia2"}
    control = resolve_control_attachments(machine.host, [seen[uuid(0)], seen[uuid(2)]])
    assert [each.host_path for each in control] == ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-modeset"]
    assert [name for name, found in seen.items() if found.row.withheld] == [uuid(1)]
    assert [name for name, found in seen.items() if found.row.resource != RESOURCE] == [*slices, uuid(7)]
    assert (seen[slices[1]].row.parent, seen[uuid(6)].row.reason) == (uuid(1), "DeviceNodeMissing")
    assert seen[uuid(7)].row.attributes["pendingMigMode"] == "Enabled"


@pytest.mark.parametrize(("module", "unwanted"), [("nvidia.child", "pydantic"), ("watcher", "pynvml")])
def test_parent_and_child_do_not_load_each_other_s_libraries(module, unwanted):
    program = f"import sys, devledger.sources.{module}; print({unwanted!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
