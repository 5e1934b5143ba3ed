import os
import stat
from dataclasses import replace

import pytest
import yaml

from tests.support.machine import ids
from tests.support.nvml import uuid

SIM = '{paths: [{path: /dev/sim*}], id: "SIM-{number}"}'


def resources(**groups):
    return {"resources": [{"name": f"a.io/{name}", "groups": [yaml.safe_load(each)]} for name, each in groups.items()]}


def reasons(seen):
    return [each.reason for each in seen.problems]


@pytest.mark.parametrize("way", ["link", "hard link", "node"])
def test_second_way_to_a_device_is_refused_and_the_first_keeps_serving(machine, way):
    def node(path):
        try:
            os.mknod(machine.at(path), stat.S_IFCHR | 0o600, os.makedev(240, 7))
        except PermissionError:
            pytest.skip("making a device node needs root")

    node("/dev/sim5") if way == "node" else machine.touch("/dev/sim5")
    before = machine.serve(SIM)
    {
        "link": lambda: machine.link("/dev/sim1", "sim5"),
        "hard link": lambda: machine.at("/dev/sim1").hardlink_to(machine.at("/dev/sim5")),
        "node": lambda: node("/dev/sim1"),
    }[way]()
    seen = machine.serve(SIM)
    assert (seen.devices, reasons(seen)) == (before.devices, ["InvalidSpec"])
    assert seen.problems[0].message.startswith('/dev/sim1 as "SIM-1" is the same device as /dev/sim5 as "SIM-5";')


def test_device_that_turns_into_a_link_to_another_gives_way(machine):
    machine.touch("/dev/sim1", "/dev/sim5")
    machine.serve(SIM)
    machine.at("/dev/sim1").unlink()
    machine.link("/dev/sim1", "sim5")
    assert ids(machine.serve(SIM)) == ["SIM-5"]


def test_second_id_that_an_earlier_release_served_stays_listed_and_takes_no_new_holder(machine):
    machine.touch("/dev/sim0")
    machine.link("/dev/sim9", "sim0")
    (link,) = machine.serve(SIM.replace("*", "9")).devices
    machine.at("/dev/sim9").unlink()
    alone = machine.serve(SIM)
    machine.link("/dev/sim9", "sim0")
    machine.last = replace(alone, devices=(*alone.devices, link))
    for _ in range(2):
        seen = machine.serve(SIM)
        assert (seen.devices, reasons(seen)) == ((*alone.devices, link.replace_in_row(withheld=True)), ["InvalidSpec"])


@pytest.mark.parametrize(
    ("first", "second", "twice"),
    [
        ("{path: /dev/a}", "{path: /dev/a}", True),
        ("{path: /dev/a}", "{path: /dev/b}, {path: /dev/a}", True),
        ("{path: /dev/a}, {path: /dev/b}", "{path: /dev/to-a}, {path: /dev/ctl}", True),
        ("{path: /dev/a}, {path: /dev/b, type: Mount}", "{path: /dev/a}, {path: /dev/ctl, type: Mount}", True),
        ("{path: /dev/ctl}, {path: /dev/a}", "{path: /dev/ctl}, {path: /dev/b}", False),
        ("{path: /dev/a}, {path: /dev/ctl, limit: 8}", "{path: /dev/ctl}", False),
    ],
)
def test_groups_may_have_a_file_in_common_but_not_a_device(machine, first, second, twice):
    machine.touch("/dev/a", "/dev/b", "/dev/ctl")
    machine.link("/dev/to-a", "a")
    seen = machine.serve(f"{{id: one, paths: [{first}]}}", f"{{id: two, paths: [{second}]}}")
    assert (ids(seen), reasons(seen)) == (([], ["InvalidSpec"]) if twice else (["one", "two"], []))


def test_file_in_two_resources_stays_served_and_each_row_names_the_other(machine):
    machine.touch("/dev/sim0", "/dev/sim1")
    machine.link("/dev/card", "sim0")
    seen = machine.apply(resources(sim=SIM, card="paths: [{path: /dev/card}]"))
    assert {found.row.id: found.row.same_as for found in seen.devices if not found.row.withheld} == {
        "SIM-0": ["a.io/card=card"],
        "SIM-1": [],
        "card": ["a.io/sim=SIM-0"],
    }
    assert reasons(seen) == ["DeviceInTwoResources"]
    assert seen.problems[0].message.startswith("SIM-0 of a.io/sim and card of a.io/card are one device")
    assert machine.apply(resources(sim=SIM)).devices[0].row.same_as == []


def test_stick_is_one_device_by_usb_and_by_path(machine):
    machine.plug("1-1", serial="A")
    seen = machine.apply(resources(usb='usb: [{vendor: "10c4", product: "ea60"}]', tty="paths: [{path: /dev/tty*}]"))
    assert [found.row.same_as for found in seen.devices] == [["a.io/tty=usb-10c4-ea60-A"], ["a.io/usb=usb-10c4-ea60-A"]]


def test_gpu_is_one_device_whole_shared_and_by_path(machine, nvml, probe):
    nvml.add_nodes()
    probe()
    seen = machine.apply(
        resources(whole="nvml: {}", shared="{nvml: {}, count: 4}", file="paths: [{path: /dev/nvidia2}]")
    )
    assert (len(seen.devices), reasons(seen)) == (17, ["DeviceInTwoResources"] * 3)
    assert seen.devices[0].row.same_as == ["a.io/file=nvidia2", f"a.io/shared={uuid(0)}"]
    assert "as are 7 more pairs" in seen.problems[0].message
