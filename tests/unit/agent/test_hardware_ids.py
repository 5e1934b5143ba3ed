"""The hardware ID that the agent gives a device, and where it shows."""

import pytest

from devledger.api.status import Device
from devledger.devices.device import HostDevice
from devledger.devices.fingerprint import find_differences
from devledger.devices.identity import hardware_id, infer_hardware_id, separate_equal_serials
from devledger.sources.host import Host
from tests.support.machine import Machine
from tests.unit.agent.lab import CARD, NAME, STICK, cards, sticks

USB = "{usb: [{vendor: 10c4, product: ea60}]%s}"


def hardware_ids(survey):
    return {device.row.id: device.row.hardware_id for device in survey.devices}


def other_node(directory):
    class OtherMachine(Machine):
        host = property(lambda self: Host(self.root, "lab-2", self.allowed))

    return OtherMachine(directory / "other")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "host")


def test_a_serial_number_survives_another_node_port_id_and_model(machine, tmp_path):
    machine.plug("1-1", serial="A10KZP45")
    elsewhere = other_node(tmp_path)
    elsewhere.plug("1-4", serial="A10KZP45", interfaces=(("ttyUSB3",),))
    (here,) = machine.serve(USB % "").devices
    (there,) = elsewhere.serve(USB % ", id: zigbee, model: Radio").devices
    assert here.row.hardware_id == there.row.hardware_id == "serial:10c4:ea60:A10KZP45"
    # A hold that was stored without a hardware ID gets the same one.
    assert infer_hardware_id("any", STICK, here.row.id, here.row.model, here.row.serial) == here.row.hardware_id


@pytest.mark.parametrize("serial", [None, "0001", "00000000", "0123456789ABCDEF", "123456", "A50285BI"])
def test_cheap_adapters_on_two_nodes_are_two_devices(machine, tmp_path, serial):
    found = set()
    for node in (machine, other_node(tmp_path)):
        node.plug("1-1", serial=serial)
        found.update(hardware_ids(node.serve(USB % "")).values())
    assert len(found) == 2


@pytest.mark.parametrize("serial", ["0001", "A10KZP45"])
def test_two_adapters_with_one_serial_number_never_share_an_id_and_each_keeps_its_own(machine, serial):
    machine.plug("1-1", serial=serial)
    (first,) = hardware_ids(machine.serve(USB % "")).values()
    machine.plug("1-2", serial=serial, interfaces=(("ttyUSB1",),))
    both = {device.row.port: device.row.hardware_id for device in machine.serve(USB % "").devices}
    assert both["1-1"] == first != both["1-2"]
    machine.unplug("1-1")
    assert list(hardware_ids(machine.serve(USB % "")).values()) == [both["1-2"]]


def test_the_ports_of_one_adapter_are_devices_of_their_own(machine):
    machine.plug("1-1", serial="A10KZP45", interfaces=(("ttyUSB0",), ("ttyUSB1",)))
    survey = machine.serve('{paths: [{path: "/dev/ttyUSB*"}]}')
    assert len(set(hardware_ids(survey).values())) == 2
    for row in (device.row for device in survey.devices):
        assert infer_hardware_id(NAME, row.resource, row.id, row.model, row.serial) == row.hardware_id


def test_cards_whose_firmware_gives_one_serial_number_are_told_apart_by_their_slots():
    row = Device(id="a", hardware_id="serial:X:77", source="drm", health="Healthy")
    devices = [HostDevice(row, "drm:pci-1"), HostDevice(row.replace(id="b"), "drm:pci-2")]
    assert [device.row.hardware_id for device in separate_equal_serials("n", devices)] == ["n/drm:pci-1", "n/drm:pci-2"]


def boot_with_accelerators(machine, addresses):
    for number, address in enumerate(addresses):
        directory = f"/sys/devices/pci0000:00/{address}/video4linux/video{number}"
        machine.touch(f"/dev/video{number}", f"{directory}/uevent")
        machine.at(f"{directory}/serial").write_text(f"card-at-{address}")
        machine.link(f"/sys/class/video4linux/video{number}", directory)


@pytest.mark.parametrize("naming", ["", ', idFrom: "/sys/class/video4linux/{name}/serial"'], ids=["slot", "idFrom"])
def test_a_pci_card_keeps_its_id_when_a_reboot_renumbers_the_files(tmp_path, naming):
    by_address = []
    for boot, order in enumerate((["0000:3b:00.0", "0000:5e:00.0"], ["0000:5e:00.0", "0000:3b:00.0"])):
        boot_with_accelerators(machine := Machine(tmp_path / str(boot)), order)
        survey = machine.serve('{paths: [{path: "/dev/video*"}]' + naming + "}")
        by_address.append({device.row.pci_bus_id: device.row.hardware_id for device in survey.devices})
    assert by_address[0] == by_address[1]
    assert len(set(by_address[0].values())) == 2


def test_a_device_that_two_resources_reach_has_one_id(machine):
    machine.touch("/dev/sim0")
    machine.link("/dev/alias0", "sim0")
    survey = machine.apply({"resources": [cards(), cards("example.com/alias", "/dev/alias*", id="A-{number}")]})
    assert hardware_ids(survey) == dict.fromkeys(["SIM-0", "A-0"], f"{NAME}/path:/dev/sim0")


def test_a_very_long_id_is_shortened_and_stays_its_own():
    first, second = (hardware_id("node", "x" * 300 + end) for end in "ab")
    assert (len(first), len(second), first == second) == (128, 128, False)


async def test_the_id_is_on_the_row_the_hold_and_the_change_and_outlasts_a_rename_and_a_restart(lab):
    slot = f"{NAME}/path:/dev/sim1"
    await lab.apply(cards())
    lab.admit("before", CARD, ["SIM-1"])
    assert lab.rows()["SIM-1"].hardware_id == slot
    lab.finish("before")
    await lab.apply(cards(id="NEW-{number}"))
    lab.admit("after", CARD, ["NEW-1"])
    assert [change.hardware_id for change in lab.status().changes if change.device == "NEW-1"] == [slot]
    await lab.restart(api=False)
    held = {assignment.pod: assignment.devices[0] for assignment in lab.status().assignments}
    assert [(device.id, device.hardware_id) for device in (held["before"], held["after"])] == [
        ("SIM-1", slot),
        ("NEW-1", slot),
    ]


async def test_another_plugins_device_has_an_id_too(lab):
    await lab.apply()
    lab.register("vendor.example/fpga", ["0"])
    lab.admit("job", "vendor.example/fpga", ["0"])
    (held,) = lab.status().assignments[0].devices
    assert held.hardware_id == lab.rows()["0"].hardware_id == f"{NAME}/vendor.example/fpga/0"


async def test_a_cordon_with_a_hardware_id_outlasts_a_rename(lab):
    await lab.apply(cards())
    spec = {"node": NAME, "device": "SIM-1", "hardwareID": lab.rows()["SIM-1"].hardware_id}
    lab.observers.cordons.store.put("out", {"metadata": {"name": "out"}, "spec": spec})
    await lab.apply(cards(id="NEW-{number}"))
    assert [name for name, row in lab.rows().items() if row.cordoned] == ["NEW-1"]
    assert "NEW-1" not in lab.offered()


async def test_a_stick_that_takes_anothers_id_has_replaced_it(lab):
    lab.machine.plug("1-1", serial="OLD111")
    resource = sticks()
    resource["groups"][0]["id"] = "radio"
    await lab.apply(resource)
    lab.status()
    lab.machine.unplug("1-1")
    lab.machine.plug("1-1", serial="NEW222")
    await lab.rescan()
    change = lab.status().changes[-1]
    assert (change.type, change.hardware_id[-6:], change.replaced_hardware_id[-6:]) == (
        "DeviceReplaced",
        "NEW222",
        "OLD111",
    )


def test_learning_the_hardware_id_is_no_change():
    stored = HostDevice(Device(id="a", source="paths", health="Healthy"), "path:/dev/a")
    assert find_differences([stored], [stored.replace_in_row(hardware_id="n/path:/dev/a")]) == []
