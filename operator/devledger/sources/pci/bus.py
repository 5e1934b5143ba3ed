"""Reads PCI functions from sysfs, and describes each as a device."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from devledger.api.spec import Attributes
from devledger.api.status import Device, Health
from devledger.devices.device import HostDevice
from devledger.sources import numa
from devledger.sources.source import ScanContext
from devledger.sources.udev import database

AMD_VENDOR_ID = "1002"
NVIDIA_VENDOR_ID = "10de"
_VENDOR_NAMES = {AMD_VENDOR_ID: "amd", "8086": "intel", NVIDIA_VENDOR_ID: "nvidia"}

_ROOT_COMPLEX_NAME = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")


@dataclass(frozen=True, eq=False, slots=True)
class PciFunction:
    """One PCI function. Its IDs and class are hexadecimal, in lower case and without `0x`."""

    address: str
    directory: str
    vendor_id: str
    device_id: str
    class_code: str
    driver: str | None

    @property
    def is_on_vfio(self) -> bool:
        """Whether its driver is vfio-pci or a variant of it, such as mlx5_vfio_pci."""
        return "vfio" in (self.driver or "")


def normalise_hex(text: str | None) -> str:
    return (text or "").lower().removeprefix("0x")


def get_vendor_name(vendor_id: str) -> str:
    """Returns the `vendor` of a row, which is the ID itself for all but a few well-known vendors."""
    return _VENDOR_NAMES.get(vendor_id, vendor_id)


def format_default_id(address: str) -> str:
    return f"pci-{address.replace(':', '-')}"


def format_hardware(address: str) -> str:
    return f"pci:{address}"


def read_functions(scan: ScanContext, addresses: Iterable[str]) -> list[PciFunction]:
    """Returns the functions that exist at these addresses, in the order of the bus."""
    valid_addresses = {address for address in addresses if numa.parse_pci_address(address)}
    # A domain may have more than four digits, so a longer address comes later.
    ordered_addresses = sorted(valid_addresses, key=lambda address: (len(address), address))
    functions = scan.remember_each(_read_function, [(address,) for address in ordered_addresses])
    return [function for function in functions if function]


def read_all_functions(scan: ScanContext) -> list[PciFunction]:
    return read_functions(scan, scan.host.list_names(numa.PCI_DEVICES))


def _read_function(scan: ScanContext, address: str) -> PciFunction | None:
    host = scan.host
    directory = host.find_or_none(f"{numa.PCI_DEVICES}/{address}")
    if directory is None:
        return None
    vendor_id = normalise_hex(host.read_attribute(f"{directory.path}/vendor"))
    device_id = normalise_hex(host.read_attribute(f"{directory.path}/device"))
    class_code = normalise_hex(host.read_attribute(f"{directory.path}/class"))
    if not vendor_id or not device_id:
        return None
    driver = host.read_link_name(directory.path, "driver")
    return PciFunction(address, directory.path, vendor_id, device_id, class_code, driver)


def find_physical_function(scan: ScanContext, function: PciFunction) -> str | None:
    """Returns the address of an SR-IOV virtual function's parent, or None for any other function."""
    return scan.host.read_link_name(function.directory, "physfn")


def describe_function(scan: ScanContext, function: PciFunction, source_name: str) -> HostDevice:
    """Returns the function as a device under its default ID, without any files."""
    numa_node = numa.read_numa_node(scan.host, function.address)
    parent_address = find_physical_function(scan, function)
    # The directory looks like /sys/devices/ROOT_COMPLEX/ROOT_PORT/.../FUNCTION.
    path_names = function.directory.split("/")
    root_complex = next((name for name in path_names if _ROOT_COMPLEX_NAME.fullmatch(name)), "")
    root_port = next((name for name in path_names[:-1] if numa.parse_pci_address(name)), "")

    facts = {
        "vendorID": function.vendor_id,
        "deviceID": function.device_id,
        "class": function.class_code,
        "driver": function.driver,
        "pcieRoot": root_complex,
    }
    attributes: Attributes = {name: value for name, value in facts.items() if value}
    row = Device(
        id=format_default_id(function.address),
        source=source_name,
        vendor=get_vendor_name(function.vendor_id),
        type="pci",
        model=_read_model(scan, function),
        health=Health.HEALTHY,
        message=numa_node.error,
        pci_bus_id=function.address,
        numa_node=numa_node.number,
        parent=format_default_id(parent_address) if parent_address else None,
        attributes=attributes,
    )
    fabric = ""  # sysfs shows none.
    processor = "" if numa_node.number is None else f"numa{numa_node.number}"
    return HostDevice(row, format_hardware(function.address), places=(fabric, root_port, root_complex, processor))


def _read_model(scan: ScanContext, function: PciFunction) -> str:
    """Returns the name from udev's copy of the PCI ID database, since sysfs has none, or else the function's IDs."""
    try:
        properties = database.read_record(scan.host, f"+pci:{function.address}") or {}
    except OSError:
        properties = {}
    return properties.get("ID_MODEL_FROM_DATABASE") or f"{function.vendor_id}:{function.device_id}"
