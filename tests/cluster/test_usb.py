"""USB sticks that are plugged in and out of a running node."""

import shutil

import pytest

from tests.support.machine import Machine

STICK = "example.com/zigbee"


@pytest.fixture
def machine(simulated_cluster):
    node = simulated_cluster.node1
    machine = Machine(node.path("/"))
    machine.plug("1-9", vendor="1d6b", product="0002", interfaces=[])
    yield machine
    for tty in node.path("/dev").glob("ttyUSB*"):
        tty.unlink()
    for tree in ("/dev/bus", "/sys/bus/usb", "/sys/class/tty", "/sys/devices"):
        shutil.rmtree(node.path(tree), ignore_errors=True)


def test_sticks_are_served_as_they_come_and_a_replugged_one_has_moved(simulated_cluster, machine):
    cluster, node = simulated_cluster, simulated_cluster.node1
    group = {"usb": [{"vendor": "10c4", "product": "ea60", "mountPath": "/dev/zigbee"}]}
    # So long a period that only the watch on /dev can be what notices.
    cluster.set_spec(node, {"fingerprintPeriod": "1h", "resources": [{"name": STICK, "groups": [group]}]})

    bus_node = machine.plug("1-1", serial="0001A7")
    first = cluster.run_pod(resources={STICK: 1})
    cluster.wait_for_binding(first, phase="Bound", device_ids="usb-10c4-ea60-0001A7")
    assert sorted(first.devices()) == [bus_node, "/dev/zigbee"]

    # Its twin has the same serial number, which gives both IDs by port. The held one keeps its own.
    machine.plug("1-2", serial="0001A7", interfaces=[["ttyUSB1"]])
    second = cluster.run_pod(resources={STICK: 1})
    cluster.wait_for_binding(second, phase="Bound", device_ids="usb-10c4-ea60-port-1-2")
    cluster.run_pod(resources={STICK: 1}, node_name=node).wait_for("Failed")
    cluster.wait_for_binding(first, phase="Bound", device_ids="usb-10c4-ea60-0001A7")

    machine.unplug("1-2")
    cluster.wait_for_binding(second, phase="Degraded", reason="DeviceRemoved")
    machine.plug("1-2", serial="0001A7", interfaces=[["ttyUSB1"]])
    cluster.wait_for_binding(second, phase="Degraded", reason="DeviceMoved")
    assert cluster.binding(first).status.phase == "Bound"
