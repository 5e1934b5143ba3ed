"""Finds the partitions of AMD's GPUs in the topology of KFD, the kernel's compute driver.

A GPU's first partition uses the GPU's own nodes. For further partitions, amdgpu creates many platform devices with
nodes of their own, whether they are used or not. Only KFD tells which of those are real, and which GPU they belong to.
"""

from typing import NamedTuple

from devledger.sources.source import ScanContext

_TOPOLOGY_NODES = "/sys/class/kfd/kfd/topology/nodes"
_PLATFORM_DEVICES = "/sys/devices/platform"
_PLATFORM_DEVICE_PREFIX = "amdgpu_xcp"


class Partition(NamedTuple):
    pci_slot: str
    """The PCI address of its GPU, without the function."""
    number: int
    render_node: str
    memory_bytes: int | None


class PlatformDevice(NamedTuple):
    """A device that amdgpu has created in case a partition needs it."""

    name: str
    node_names: frozenset[str]


def read_partitions(scan: ScanContext) -> list[Partition]:
    """Returns the partitions of all GPUs. A GPU that is not divided has one.

    Reading fails with EPERM in a process that may not open the GPU.
    """
    partitions = []
    for name in scan.host.list_names(_TOPOLOGY_NODES):
        properties = _read_properties(scan, f"{_TOPOLOGY_NODES}/{name}/properties")
        render_minor = properties.get("drm_render_minor")
        if not render_minor:
            continue  # This topology node is a CPU.
        # The location is a packed PCI address, with the partition's number in place of the function.
        location = properties.get("location_id", 0)
        bus = location >> 8
        slot = (location >> 3) & 0b11111
        number = location & 0b111
        pci_slot = f"{properties.get('domain', 0):04x}:{bus:02x}:{slot:02x}"
        memory = _read_properties(scan, f"{_TOPOLOGY_NODES}/{name}/mem_banks/0/properties")
        partitions.append(Partition(pci_slot, number, f"renderD{render_minor}", memory.get("size_in_bytes")))
    return sorted(partitions, key=lambda partition: (partition.pci_slot, partition.number, partition.render_node))


def read_gpu_ids(scan: ScanContext) -> dict[str, str]:
    """Returns the number by which KFD knows each GPU or partition, by the name of its render node."""
    gpu_ids = {}
    for name in scan.host.list_names(_TOPOLOGY_NODES):
        render_minor = _read_properties(scan, f"{_TOPOLOGY_NODES}/{name}/properties").get("drm_render_minor")
        gpu_id = scan.host.read_attribute(f"{_TOPOLOGY_NODES}/{name}/gpu_id")
        if render_minor and gpu_id:
            gpu_ids[f"renderD{render_minor}"] = gpu_id
    return gpu_ids


def index_platform_devices_by_node(scan: ScanContext) -> dict[str, PlatformDevice]:
    devices_by_node = {}
    for name in scan.host.list_names(_PLATFORM_DEVICES):
        if name.startswith(_PLATFORM_DEVICE_PREFIX):
            device = PlatformDevice(name, scan.host.list_names(f"{_PLATFORM_DEVICES}/{name}/drm"))
            for node_name in device.node_names:
                devices_by_node[node_name] = device
    return devices_by_node


def _read_properties(scan: ScanContext, path: str) -> dict[str, int]:
    """Parses a file whose lines each hold a name and a decimal number."""
    properties = {}
    for line in (scan.host.read_attribute(path) or "").splitlines():
        match line.split():
            case [name, value] if value.isdecimal():
                properties[name] = int(value)
    return properties
