"""Reads the USB bus from sysfs: which devices are plugged in, and which nodes in /dev belong to each.

sysfs names a device after its port, such as `1-2.3`, and an interface `PORT:CONFIGURATION.NUMBER`. The nodes that a
driver creates, such as `ttyUSB0`, are directories below their interface. Each device also has a *bus node* in
/dev/bus/usb, which gives raw access to all of it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from devledger.sources.host import Host
from devledger.sources.source import ScanContext

USB_DEVICES = "/sys/bus/usb/devices"
SYSFS_CLASS_BY_PREFIX = {"tty": "tty", "video": "video4linux", "hidraw": "hidraw"}
"""The sysfs class for each start of a node's name. The order decides which node is a device's main one."""

_BUS_NODES = "/dev/bus/usb"
_PORT_NAME = re.compile(r"[0-9]+-[0-9]+(\.[0-9]+)*|usb[0-9]+")
_INTERFACE_NAME = re.compile(r"(?P<port>[0-9]+-[0-9.]+):[0-9]+\.(?P<number>[0-9]{1,3})")
_NODE_NAME = re.compile(r"(?P<prefix>tty|video|hidraw)[A-Za-z_]*(?P<number>[0-9]+)")
_MAX_NODE_DEPTH = 3  # How far below its interface a node's directory may be.


@dataclass(frozen=True)
class UsbDevice:
    directory: str
    port: str
    vendor_id: str
    product_id: str
    serial: str | None
    manufacturer: str | None
    product_name: str | None
    bus_node: str | None

    @property
    def label(self) -> str:
        return f"{self.vendor_id}:{self.product_id} in port {self.port}"


class UsbNode(NamedTuple):
    """A node that a driver has created for one interface of a device."""

    path: str
    interface: int
    sysfs_directory: str


class NodeOwner(NamedTuple):
    """The USB device that a node in /dev belongs to."""

    device: UsbDevice
    suffix: str
    """Tells the node from the device's first one, such as `-if01` or `-index1`. It is empty for the first."""


class _BusListing(NamedTuple):
    names: frozenset[str]
    """The names of all devices and interfaces."""
    devices: list[UsbDevice]


def format_interface_suffix(interface: int | None) -> str:
    return f"-if{interface:02d}" if interface else ""


def list_devices(scan: ScanContext) -> list[UsbDevice]:
    return scan.remember(_read_bus).devices


def _read_bus(scan: ScanContext) -> _BusListing:
    host = scan.host
    # sysfs sends no inotify events. Listing the bus nodes makes this step run again when a device is plugged in.
    for bus_number in host.list_names(_BUS_NODES):
        host.list_names(f"{_BUS_NODES}/{bus_number}")
    names = host.list_names(USB_DEVICES)
    devices = []
    for name in sorted(names):
        if not _PORT_NAME.fullmatch(name):
            continue
        directory = host.find_or_none(f"{USB_DEVICES}/{name}")
        if directory is None:
            continue
        if device := _read_device(host, directory.path, name):
            devices.append(device)
    return _BusListing(names, devices)


def _read_device(host: Host, directory: str, port: str) -> UsbDevice | None:
    vendor_id = host.read_attribute(f"{directory}/idVendor")
    product_id = host.read_attribute(f"{directory}/idProduct")
    if not vendor_id or not product_id:
        return None
    bus_number = host.read_attribute(f"{directory}/busnum") or ""
    device_number = host.read_attribute(f"{directory}/devnum") or ""
    bus_node = None
    if bus_number.isdecimal() and device_number.isdecimal():
        bus_node = f"{_BUS_NODES}/{int(bus_number):03d}/{int(device_number):03d}"
    return UsbDevice(
        directory=directory,
        port=port,
        vendor_id=vendor_id.lower(),
        product_id=product_id.lower(),
        serial=host.read_attribute(f"{directory}/serial"),
        manufacturer=host.read_attribute(f"{directory}/manufacturer"),
        product_name=host.read_attribute(f"{directory}/product"),
        bus_node=bus_node,
    )


def find_interfaces(scan: ScanContext, device: UsbDevice) -> dict[int, str]:
    """Returns the sysfs directory of each of the device's interfaces, by the interface's number."""
    names_by_parent = {
        USB_DEVICES: scan.remember(_read_bus).names,
        device.directory: scan.host.list_names(device.directory),
    }
    directories = {}
    for parent, names in names_by_parent.items():
        for name in sorted(names):
            interface = _INTERFACE_NAME.fullmatch(name)
            if interface is None or interface["port"] != device.port:
                continue
            if directory := scan.host.find_or_none(f"{parent}/{name}"):
                directories[int(interface["number"])] = directory.path
    return directories


def list_nodes(scan: ScanContext, device: UsbDevice) -> list[UsbNode]:
    """Returns the device's tty, video and hidraw nodes, the main one first."""
    nodes_by_name = {}
    for interface, interface_directory in find_interfaces(scan, device).items():
        for name, directory in _find_node_directories(scan.host, interface_directory, _MAX_NODE_DEPTH):
            nodes_by_name[name] = UsbNode(f"/dev/{name}", interface, directory)
    return sorted(nodes_by_name.values(), key=_rank_node)


def _find_node_directories(host: Host, directory: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yields the name and the directory of each node that is at most `depth` levels below a sysfs directory."""
    for name in sorted(host.list_subdirectories(directory)):
        if _NODE_NAME.fullmatch(name):
            yield name, f"{directory}/{name}"
        elif depth > 1:
            yield from _find_node_directories(host, f"{directory}/{name}", depth - 1)


def _rank_node(node: UsbNode) -> tuple[int, int, int]:
    name = _NODE_NAME.fullmatch(node.path.removeprefix("/dev/"))
    assert name
    class_rank = list(SYSFS_CLASS_BY_PREFIX).index(name["prefix"])
    return class_rank, node.interface, int(name["number"])


def find_owner(host: Host, sysfs_directory: str) -> NodeOwner | None:
    """Walks up from a sysfs directory to the USB device that it belongs to, if there is one."""
    names = sysfs_directory.split("/")
    interface_number = None
    for depth in reversed(range(1, len(names))):
        name = names[depth]
        if interface := _INTERFACE_NAME.fullmatch(name):
            interface_number = int(interface["number"])
        elif _PORT_NAME.fullmatch(name):
            device_directory = "/".join(names[: depth + 1])
            if device := _read_device(host, device_directory, name):
                suffix = format_interface_suffix(interface_number) + _read_index_suffix(host, sysfs_directory)
                return NodeOwner(device, suffix)
    return None


def index_owners_by_node(scan: ScanContext) -> dict[str, NodeOwner]:
    """Returns the owner of every USB node by its path, for nodes that sysfs does not know by their device number."""
    devices = list_devices(scan)
    owners = {device.bus_node: NodeOwner(device, "") for device in devices if device.bus_node}
    for device in devices:
        for node in list_nodes(scan, device):
            suffix = format_interface_suffix(node.interface) + _read_index_suffix(scan.host, node.sysfs_directory)
            owners[node.path] = NodeOwner(device, suffix)
    return owners


def _read_index_suffix(host: Host, sysfs_directory: str) -> str:
    """Returns a suffix that tells apart several nodes of one interface.

    It uses the driver's own number for the node. Unlike the number in the node's name, that does not depend on which
    other devices are plugged in.
    """
    for attribute in ("index", "port_number", "device/port_number", "partition"):
        text = host.read_attribute(f"{sysfs_directory}/{attribute}")
        if text and text.isdecimal():
            index = int(text)
            return f"-index{index}" if index else ""
    return ""
