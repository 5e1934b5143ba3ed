import pytest

from devledger.devices.fingerprint import find_differences
from tests.support.machine import given, ids

STICK = 'usb: [{vendor: "10C4", product: "ea60"}]'
TTYS = "paths: [{path: /dev/ttyUSB*}]"
either_way = pytest.mark.parametrize("group", [STICK, TTYS])


@either_way
def test_sticks_that_swap_their_ttys_keep_their_ids(machine, group):
    def plug(first, second):
        machine.plug("1-1", serial="A", interfaces=[[first]])
        machine.plug("1-2", serial="B", interfaces=[[second]])
        return {found.row.id: (found.hardware, found.row.paths[0]) for found in machine.serve(group).devices}

    before = plug("ttyUSB0", "ttyUSB1")
    machine.unplug("1-1")
    machine.unplug("1-2")
    after = plug("ttyUSB1", "ttyUSB0")
    assert after["usb-10c4-ea60-A"] == (before["usb-10c4-ea60-A"][0], "/dev/ttyUSB1")
    assert after["usb-10c4-ea60-B"] == (before["usb-10c4-ea60-B"][0], "/dev/ttyUSB0")


@either_way
@pytest.mark.parametrize("serial", [None, "0001"])
def test_twins_are_named_by_port_and_neither_is_taken_for_the_other(machine, group, serial):
    machine.plug("1-1.2", serial=serial)
    (first,) = machine.serve(group).devices
    machine.plug("1-1.3", serial=serial, interfaces=[["ttyUSB1"]])
    seen = machine.serve(group)
    assert ids(seen) == ["usb-10c4-ea60-port-1-1.2", "usb-10c4-ea60-port-1-1.3"]
    assert [found.hardware == first.hardware for found in seen.devices] == [True, False]
    machine.unplug("1-1.2")
    assert machine.serve(group).devices == seen.devices[1:]


@either_way
@pytest.mark.parametrize("replugged", [0, 1], ids=["the first", "the second"])
def test_one_of_two_sticks_with_one_serial_is_the_same_when_it_comes_back_alone(machine, group, replugged):
    ports = ["1-1.2", "1-1.3"]
    for number, port in enumerate(ports):
        machine.plug(port, serial="A10KZP45", interfaces=[[f"ttyUSB{number}"]])
        together = machine.serve(group).devices
    for port in ports:
        machine.unplug(port)
    assert machine.serve(group).devices == ()

    machine.plug(ports[replugged], serial="A10KZP45")
    (alone,) = machine.serve(group).devices
    before = together[replugged]
    assert (alone.row.id, alone.row.hardware_id) == (before.row.id, before.row.hardware_id)


def test_stick_with_a_serial_is_the_same_hardware_in_any_port_and_any_kind_of_group(machine):
    machine.plug("1-1", serial="A")
    (before,) = machine.serve(STICK).devices
    machine.unplug("1-1")
    machine.plug("1-4", serial="A", interfaces=[["ttyUSB3"]])
    (after,) = machine.serve(TTYS).devices
    assert (after.row.id, after.hardware) == (before.row.id, before.hardware)


def test_serial_stick_comes_with_its_tty(machine):
    bus_node = machine.plug("1-1", serial="0001A7", interfaces=[["ttyUSB0"], ["hidraw2"]])
    (found,) = machine.serve(STICK).devices
    assert list(given(found)) == ["/dev/ttyUSB0", "/dev/hidraw2", bus_node]
    assert (found.row.id, found.row.port, found.row.serial) == ("usb-10c4-ea60-0001A7", "1-1", "0001A7")


def test_two_resources_each_take_one_interface(machine):
    machine.plug("1-1", serial="A", interfaces=[["ttyUSB0"], ["ttyUSB1"]])
    resources = [
        {
            "name": f"example.com/{name}",
            "groups": [{"usb": [{"vendor": "10c4", "product": "ea60", "interface": n, "mountPath": f"/dev/{name}"}]}],
        }
        for n, name in enumerate(["zwave", "zigbee", "absent"])
    ]
    assert {found.row.id: given(found) for found in machine.apply({"resources": resources}).devices} == {
        "usb-10c4-ea60-A": {"/dev/zwave": "/dev/ttyUSB0"},
        "usb-10c4-ea60-A-if01": {"/dev/zigbee": "/dev/ttyUSB1"},
    }


def test_accelerator_that_changes_vendor_and_product_stays_one_device(machine):
    group = '{usb: [{vendor: "1a6e", product: "089a"}, {vendor: "18d1", product: "9302"}], id: "tpu-{port}"}'
    machine.plug("1-3", "1a6e", "089a", interfaces=[[]])
    before = machine.serve(group).devices
    machine.unplug("1-3")
    machine.plug("1-3", "18d1", "9302", interfaces=[[]])
    after = machine.serve(group).devices
    assert [(found.row.id, found.hardware) for found in after] == [("tpu-1-3", before[0].hardware)]
    assert [each.type for each in find_differences(before, after)] == ["DeviceChanged"]


def test_webcam_is_one_device_by_usb_and_two_by_path(machine):
    bus_node = machine.plug("1-1", serial="A", interfaces=[["video0", "video1"]])
    assert [found.row.paths for found in machine.serve(STICK).devices] == [["/dev/video0", "/dev/video1", bus_node]]
    assert ids(machine.serve("paths: [{path: /dev/video*}]")) == ["usb-10c4-ea60-A", "usb-10c4-ea60-A-index1"]


def test_serial_and_port_narrow_the_match(machine):
    machine.plug("1-1", serial="A")
    machine.plug("1-2", serial="B", interfaces=[["ttyUSB1"]])
    assert ids(machine.serve('usb: [{vendor: "10c4", product: "ea60", serial: B}]')) == ["usb-10c4-ea60-B"]
    assert ids(machine.serve('usb: [{vendor: "10c4", product: "ea60", port: "1-1"}]')) == ["usb-10c4-ea60-A"]


def test_bundle_is_one_device_with_only_the_bus_nodes(machine):
    nodes = [machine.plug("1-1", serial="A"), machine.plug("1-2", serial="B", interfaces=[["ttyUSB1"]])]
    (found,) = machine.serve(f"{{{STICK}, bundle: true}}").devices
    assert (list(given(found)), found.hashed) == (nodes, "".join(nodes))
    machine.unplug("1-1")
    assert machine.serve(f"{{{STICK}, bundle: true}}").devices[0].hardware == found.hardware


def test_losing_sight_of_the_bus_is_not_an_unplug(machine):
    machine.plug("1-1", serial="A")
    machine.serve(STICK)
    machine.at("/sys").rename(machine.at("/elsewhere"))
    seen = machine.serve(STICK)
    assert (seen.sources[1].state, [found.row.stale for found in seen.devices]) == ("Failed", [True])


def test_nodes_of_one_interface_are_told_apart_by_name_across_groups(machine):
    machine.plug("1-1", serial="A", interfaces=[["ttyACM0", "hidraw0"]])
    seen = machine.serve("paths: [{path: /dev/ttyACM*}]", "paths: [{path: /dev/hidraw*}]")
    assert (ids(seen), seen.problems) == (["usb-10c4-ea60-A-ttyACM0", "usb-10c4-ea60-A-hidraw0"], ())


def test_failed_bus_costs_a_resource_only_its_usb_devices(machine):
    machine.plug("1-1", serial="A")
    machine.serve(STICK, "paths: [{path: /dev/sim*}]")
    machine.at("/sys").rename(machine.at("/elsewhere"))
    machine.touch("/dev/sim1")
    seen = machine.serve(STICK, "paths: [{path: /dev/sim*}]")
    assert {found.row.id: found.row.stale for found in seen.devices} == {"sim1": False, "usb-10c4-ea60-A": True}
    assert [source.state for source in seen.sources[:2]] == ["Ready", "Failed"]
