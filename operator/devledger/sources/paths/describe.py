"""Describes the device that some files make together, with what sysfs knows about the hardware behind them."""

import posixpath
import string
from dataclasses import dataclass

from devledger.api.spec import PathSpec
from devledger.api.status import Device, Health
from devledger.devices import ids
from devledger.devices.device import Attachment, HostDevice
from devledger.devices.identity import hardware_id
from devledger.sources import numa
from devledger.sources.contents import walk_device_directory
from devledger.sources.host import Host, ResolvedFile
from devledger.sources.rows import add_group_and_mode, make_attachment
from devledger.sources.source import Match, ScanContext
from devledger.sources.usb import bus as usb_bus
from devledger.sources.usb.identity import identify_usb_device

_STANDARD_MEMORY_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


@dataclass(frozen=True, eq=False, slots=True)
class MatchedFile:
    """A file that one entry of a `paths` group has matched."""

    spec: PathSpec
    path: str
    """The host path that matched, which may be a link."""
    resolved: ResolvedFile

    @property
    def identity(self) -> str:
        """The file's identity, except that each link to /dev/null or the like simulates a card of its own."""
        if self.resolved.is_memory_device and self.resolved.path in _STANDARD_MEMORY_DEVICES:
            return f"simulated:{self.path}"
        return self.resolved.identity

    def to_attachment(self) -> Attachment:
        spec = self.spec
        return make_attachment(self.path, self.resolved, spec.mount_path, spec.type, spec.permissions, spec.read_only)


def find_sysfs_directory(host: Host, node: ResolvedFile) -> str | None:
    """Finds a node's directory in sysfs by its device number, or else by its name."""
    candidates = []
    if node.device_number and not node.is_memory_device:
        candidates.append(f"/sys/dev/{node.identity}")
    name = node.path.removeprefix("/dev/")
    for prefix, sysfs_class in usb_bus.SYSFS_CLASS_BY_PREFIX.items():
        if name.startswith(prefix):
            candidates.append(f"/sys/class/{sysfs_class}/{name}")
    for candidate in candidates:
        if directory := host.find_or_none(candidate):
            return directory.path
    return None


def describe_files(scan: ScanContext, files: tuple[MatchedFile, ...], main_position: int) -> Match:
    """Returns the device that these files make together. The file at `main_position` names it."""
    main_file = files[main_position]
    other_files = files[:main_position] + files[main_position + 1 :]
    main_first = (main_file, *other_files)
    name = posixpath.basename(main_file.path)

    sysfs_directory = find_sysfs_directory(scan.host, main_file.resolved)
    usb_owner = _find_usb_owner(scan, main_file, sysfs_directory)
    if usb_owner:
        row, hardware = identify_usb_device(scan, usb_owner.device, usb_owner.suffix)
    else:
        row = _build_row_from_path(scan.host, main_file.path, sysfs_directory)
        hardware = f"path:{main_file.path}"

    paths = list(dict.fromkeys(file.path for file in main_first))
    row = row.replace(source="paths", index=ids.find_index(name), paths=paths)
    device = HostDevice(
        row=add_group_and_mode(row, main_file.resolved),
        hardware=hardware,
        attachments=tuple(file.to_attachment() for file in main_first),
        # generic-device-plugin hashes the paths in the order of the spec.
        hashed="".join(file.path for file in files),
    )

    exclusive_parts = [main_file.identity]
    for file in other_files:
        # Several devices may share a mount, or a file with a `limit` above 1.
        if file.spec.limit == 1 and file.spec.type == "Device":
            exclusive_parts.append(file.identity)
    return Match(
        device,
        label=main_file.path,
        name=name,
        exclusive_parts=tuple(dict.fromkeys(exclusive_parts)),
        contained_parts=_list_contained_parts(scan.host, main_file, other_files),
        may_share_hardware=usb_owner is not None,
    )


def _list_contained_parts(host: Host, main_file: MatchedFile, other_files: tuple[MatchedFile, ...]) -> tuple[str, ...]:
    """Returns the identities of the files in the directories that belong to this device alone."""
    parts: list[str] = []
    for file in (main_file, *other_files):
        is_exclusive = file is main_file or file.spec.limit == 1
        if is_exclusive and file.spec.type == "Device" and file.resolved.is_directory:
            parts.extend(inner.identity for inner in walk_device_directory(host, file.resolved.path))
    return tuple(parts)


def _find_usb_owner(scan: ScanContext, file: MatchedFile, sysfs_directory: str | None) -> usb_bus.NodeOwner | None:
    if sysfs_directory:
        if owner := usb_bus.find_owner(scan.host, sysfs_directory):
            return owner
        if sysfs_directory.startswith("/sys/devices/"):
            return None  # sysfs shows where the device is, and that is not on the USB bus.
    return scan.remember(usb_bus.index_owners_by_node).get(file.resolved.path)


def _identify_by_pci_function(host: Host, sysfs_directory: str | None, pci_address: str | None) -> str | None:
    """Returns a hardware ID from the file's PCI function, if the file is the function's only one of its kind.

    The number in a name such as `accel0` depends on the order in which the kernel finds the cards. A slot does not.
    """
    if sysfs_directory is None or pci_address is None:
        return None
    class_directory, name = posixpath.split(sysfs_directory)
    function_directory, class_name = posixpath.split(class_directory)
    if posixpath.basename(function_directory) != pci_address:
        return None
    kind = name.rstrip(string.digits)
    siblings = [sibling for sibling in host.list_names(class_directory) if sibling.rstrip(string.digits) == kind]
    if len(siblings) != 1:
        return None
    return hardware_id(host.node_name, f"pci:{pci_address}/{class_name}/{kind}")


def _build_row_from_path(host: Host, path: str, sysfs_directory: str | None) -> Device:
    pci_address = numa.find_owning_pci_address(sysfs_directory or "")
    numa_node = numa.read_numa_node(host, pci_address)
    return Device(
        id=ids.path_text(path),
        hardware_id=_identify_by_pci_function(host, sysfs_directory, pci_address),
        source="paths",
        health=Health.HEALTHY,
        message=numa_node.error,
        pci_bus_id=pci_address,
        numa_node=numa_node.number,
    )
