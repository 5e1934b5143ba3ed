"""Finds the node's GPUs and accelerators in sysfs.

The kernel numbers card, render and accel nodes in the order in which their drivers start, so the numbers do not tell
which nodes go together. This module starts from each PCI function, whose directory lists its nodes.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence

from devledger.api.spec import Attributes
from devledger.devices import ids
from devledger.devices.device import Attachment, HostDevice
from devledger.sources import numa
from devledger.sources.drm import gaudi, kfd
from devledger.sources.host import describe_os_error
from devledger.sources.pci import bus
from devledger.sources.pci.bus import PciFunction
from devledger.sources.rows import mark_unhealthy
from devledger.sources.source import Match, ScanContext

DEV_DIRECTORY_BY_CLASS = {"drm": "/dev/dri", "accel": "/dev/accel"}
"""The directory that holds the nodes of each sysfs class."""

_NODE_NAME = re.compile(r"(?P<kind>renderD|accel|card)[0-9]+")
_COMPUTE_NODE_KINDS = ("renderD", "accel")
_NODE_KINDS_MAIN_FIRST = (*_COMPUTE_NODE_KINDS, "card")
_FIRST_RENDER_MINOR = 128
_DEVICE_MEMORY_REGIONS = "/sys/fs/cgroup/dmem.capacity"
_KFD_CONTROL_NODE = Attachment("/dev/kfd", "/dev/kfd", permissions="rw", optional=True)
_PARTITIONED_MODES = ("DPX", "TPX", "QPX", "CPX")


def find_cards(scan: ScanContext) -> list[Match]:
    """Returns the cards in the order of the bus, each followed by its partitions. NVIDIA's are left to NVML."""
    compute_nodes = _find_compute_nodes(scan)
    functions = bus.read_functions(scan, compute_nodes)
    functions = [function for function in functions if function.vendor_id != bus.NVIDIA_VENDOR_ID]
    unique_ids = {function: _read_unique_id(scan, function) for function in functions}
    occurrences = Counter(unique_ids.values())

    calls: list[tuple[PciFunction, str | None, frozenset[str]]] = []
    gpu_ids_by_pci_id: dict[str | None, str] = {}
    for function, unique_id in unique_ids.items():
        node_names = frozenset(compute_nodes[function.address])
        # An SR-IOV virtual function may repeat the unique ID of its GPU, which then identifies neither.
        if unique_id and occurrences[unique_id] == 1:
            calls.append((function, unique_id, node_names))
            gpu_ids_by_pci_id[bus.format_default_id(function.address)] = f"GPU-{unique_id}"
        else:
            calls.append((function, None, node_names))

    matches = []
    for card_and_partitions in scan.remember_each(_describe_card, calls):
        for match in card_and_partitions:
            # A virtual function names its parent by the PCI address, but the parent may go by its unique ID.
            if parent_id := gpu_ids_by_pci_id.get(match.device.row.parent):
                matches.append(_build_match(scan, match.device.replace_in_row(parent=parent_id), match.exclusive_parts))
            else:
                matches.append(match)
    return matches


def _find_compute_nodes(scan: ScanContext) -> dict[str, set[str]]:
    """Returns the names of the nodes to compute with, by PCI address. A server's console adapter has none."""
    names_by_address: dict[str, set[str]] = {}
    for sysfs_class, dev_directory in DEV_DIRECTORY_BY_CLASS.items():
        # sysfs sends no inotify events. Listing the nodes makes this step run again when a card appears.
        scan.host.list_names(dev_directory)
        for name in scan.host.list_names(f"/sys/class/{sysfs_class}"):
            if not _NODE_NAME.fullmatch(name) or not name.startswith(_COMPUTE_NODE_KINDS):
                continue
            if address := _find_pci_address(scan, f"/sys/class/{sysfs_class}/{name}/device"):
                names_by_address.setdefault(address, set()).add(name)
    return names_by_address


def _find_pci_address(scan: ScanContext, device_path: str) -> str | None:
    directory = scan.host.find_or_none(device_path)
    if directory is None:
        return None
    if address := numa.find_owning_pci_address(directory.path):
        return address
    # Some releases of the vendor's driver for Gaudi register a virtual device, which names its function in a file.
    return numa.parse_pci_address(scan.host.read_attribute(f"{directory.path}/pci_addr") or "")


def _read_unique_id(scan: ScanContext, function: PciFunction) -> str | None:
    """Returns the `unique_id` of an AMD GPU that has one.

    A read error, as during a reset of the GPU, is passed on. Ignoring it would change the GPU's ID.
    """
    if function.vendor_id != bus.AMD_VENDOR_ID:
        return None
    unique_id = scan.host.read_attribute(f"{function.directory}/unique_id")
    return unique_id if unique_id and unique_id.strip("0") else None


def _read_optional_attribute(scan: ScanContext, function: PciFunction, name: str) -> str | None:
    """Reads an attribute and ignores errors, since many cards have files that their driver cannot fill."""
    try:
        return scan.host.read_attribute(f"{function.directory}/{name}")
    except TimeoutError:
        raise  # The card hangs. Its row stays as it was, and does not lose the value.
    except OSError:
        return None


def _read_memory_size(scan: ScanContext, function: PciFunction) -> str | int | None:
    if function.driver != "xe":
        return _read_optional_attribute(scan, function, "mem_info_vram_total")
    # xe has no such attribute. From Linux 6.14 it registers the memory of each tile with the dmem cgroup controller.
    try:
        regions = scan.host.read_attribute(_DEVICE_MEMORY_REGIONS) or ""
    except PermissionError:
        return None
    total_bytes = 0
    for line in regions.splitlines():
        region, _, size_bytes = line.partition(" ")
        if region.startswith(f"drm/{function.address}/vram") and size_bytes.isdecimal():
            total_bytes += int(size_bytes)
    return total_bytes


def _build_memory_attribute(size_bytes: str | int | None) -> Attributes:
    """Returns `memoryMiB` for a size in bytes, or no attribute if the size is unknown."""
    try:
        mebibytes = int(str(size_bytes), 0) // 2**20
    except ValueError:
        return {}
    return {"memoryMiB": mebibytes} if mebibytes else {}


def _set_node_paths(device: HostDevice, node_names: Collection[str]) -> HostDevice:
    """Returns the device with these nodes as its paths, and with the type and index that its main node implies."""
    ranked_names = []
    for name in node_names:
        if parsed := _NODE_NAME.fullmatch(name):
            ranked_names.append((_NODE_KINDS_MAIN_FIRST.index(parsed["kind"]), name))
    paths = []
    for _, name in sorted(ranked_names):
        sysfs_class = "accel" if name.startswith("accel") else "drm"
        paths.append(f"{DEV_DIRECTORY_BY_CLASS[sysfs_class]}/{name}")

    node_number = ids.find_index(paths[0])
    if "/renderD" not in paths[0]:
        return device.replace_in_row(paths=paths, index=node_number, type="accelerator")
    index = None
    if node_number is not None and node_number >= _FIRST_RENDER_MINOR:
        index = node_number - _FIRST_RENDER_MINOR
    return device.replace_in_row(paths=paths, index=index, type="gpu")


def _build_match(scan: ScanContext, device: HostDevice, further_parts: Sequence[str] = ()) -> Match:
    exclusive_parts = []
    for path in device.row.paths:
        if node := scan.host.find_or_none(path):
            exclusive_parts.append(node.identity)
    exclusive_parts.append(device.hardware)
    exclusive_parts += further_parts
    name = posixpath.basename(device.row.paths[0]) if device.row.paths else device.row.id
    return Match(device, label=device.row.id, name=name, exclusive_parts=tuple(dict.fromkeys(exclusive_parts)))


def _describe_card(
    scan: ScanContext, function: PciFunction, unique_id: str | None, compute_node_names: frozenset[str]
) -> Sequence[Match]:
    """Returns the card, followed by its partitions if it is divided."""
    node_names = set(compute_node_names)
    for sysfs_class in DEV_DIRECTORY_BY_CLASS:
        node_names |= scan.host.list_names(f"{function.directory}/{sysfs_class}")

    pci_device = _set_node_paths(bus.describe_function(scan, function, "drm"), node_names)
    partition_mode = scan.host.read_attribute(f"{function.directory}/current_compute_partition")
    attributes = pci_device.row.attributes | _build_memory_attribute(_read_memory_size(scan, function))
    if partition_mode:
        attributes["computePartition"] = partition_mode
    row = pci_device.row.replace(
        id=ids.make_id(f"GPU-{unique_id}") if unique_id else pci_device.row.id,
        model=_read_optional_attribute(scan, function, "product_name") or pci_device.row.model,
        serial=_read_optional_attribute(scan, function, "serial_number"),
        attributes=attributes,
    )
    control = (_KFD_CONTROL_NODE,) if function.driver == "amdgpu" else ()
    card = pci_device.replace(row=row, hardware=f"drm:{row.id}", control=control)
    if function.driver == gaudi.DRIVER:
        card = gaudi.complete_card(scan, card, function)

    partitions: list[Match] = []
    if partition_mode in _PARTITIONED_MODES:
        card, partitions = _divide_gpu(scan, card, function, node_names, partition_mode)
    # The function's own `hardware` is among the parts, so that a `pci` group that has this card is noticed.
    return [_build_match(scan, card, [pci_device.hardware]), *partitions]


def _divide_gpu(
    scan: ScanContext, gpu: HostDevice, function: PciFunction, gpu_node_names: Collection[str], partition_mode: str
) -> tuple[HostDevice, list[Match]]:
    """Returns a partitioned GPU as it is to be listed, and its partitions.

    The GPU's nodes give access only to its first partition, so the GPU itself can never be handed out. It is listed
    without paths, or as unhealthy if its partitions are unknown.
    """
    try:
        partitions = _describe_partitions(scan, gpu, function, gpu_node_names)
    except OSError as error:
        if any(device.row.parent == gpu.row.id and device.row.type == "partition" for device in scan.previous_devices):
            raise  # The source fails, so that the known partitions become stale and do not count as removed.
        cause = f"{describe_os_error(error)}, which takes a privileged agent"
    else:
        if partitions:
            return gpu.replace_in_row(paths=[], index=None), partitions
        cause = "KFD lists none of them"
    message = f"it is divided ({partition_mode}), but its partitions are unknown: {cause}"
    scan.report("PartitionsUnreadable", None, f"{gpu.row.id}: {message}")
    return gpu.replace(row=mark_unhealthy(gpu.row, "PartitionsUnreadable", message)), []


def _describe_partitions(
    scan: ScanContext, gpu: HostDevice, function: PciFunction, gpu_node_names: Collection[str]
) -> list[Match]:
    platform_devices = scan.remember(kfd.index_platform_devices_by_node)
    gpu_slot = function.address.rpartition(".")[0]
    matches = []
    for partition in scan.remember(kfd.read_partitions):
        platform_device = platform_devices.get(partition.render_node)
        node_names = platform_device.node_names if platform_device else gpu_node_names
        if partition.pci_slot != gpu_slot or partition.render_node not in node_names:
            continue
        attributes = {name: value for name, value in gpu.row.attributes.items() if name != "memoryMiB"}
        attributes |= _build_memory_attribute(partition.memory_bytes)
        if platform_device:
            attributes["platformDevice"] = platform_device.name
        suffix = f"-p{partition.number}"
        # The partitions of one GPU are as near to each other as devices on a fabric, which is the first of the places.
        places = (gpu.row.id, *gpu.places[1:])
        device = _set_node_paths(gpu, node_names).replace(hardware=gpu.hardware + suffix, places=places)
        device = device.replace_in_row(
            id=gpu.row.id + suffix, type="partition", parent=gpu.row.id, attributes=attributes
        )
        matches.append(_build_match(scan, device))
    return matches
