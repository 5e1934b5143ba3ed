"""Matches a `udev` group. Each device node whose udev properties match becomes a device."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass, replace

from devledger.api.spec import PathSpec, UdevSpec
from devledger.devices import globs
from devledger.sources.host import Host
from devledger.sources.paths.describe import MatchedFile, describe_files
from devledger.sources.source import Group, Match, ScanContext, Source
from devledger.sources.udev import database

_NO_UDEV_MESSAGE = "the host has no udev, or the agent is not given /run/udev; use a `paths` or `usb` group"


@dataclass(frozen=True, eq=False, slots=True)
class _UdevNode:
    path: str
    properties: Mapping[str, str]
    """The properties that `udevadm info` shows: the kernel's, and those that udev has added."""


class Udev(Source):
    name = "udev"

    def is_present(self, host: Host) -> bool:
        return host.exists(database.DIRECTORY)

    def match(self, scan: ScanContext, group: Group) -> list[Match]:
        if scan.host.find_or_none(database.DIRECTORY) is None:
            raise FileNotFoundError(errno.ENOENT, _NO_UDEV_MESSAGE, database.DIRECTORY)
        # sysfs sends no inotify events, but each new device gets a record, some time after its node. Listing the
        # records makes this step run again then.
        scan.host.list_names(database.DIRECTORY)

        # A node that several entries of the group select belongs to the first of them.
        calls_by_path: dict[str, tuple[Group, int, _UdevNode]] = {}
        for position, selector in enumerate(group.spec.udev):
            for node in _list_nodes(scan, selector.subsystem):
                if _is_selected(selector, node):
                    calls_by_path.setdefault(node.path, (group, position, node))
        if not calls_by_path:
            subsystems = " or ".join(dict.fromkeys(selector.subsystem for selector in group.spec.udev))
            message = f"no device of {subsystems} has this group's properties; compare it with `udevadm info /dev/NAME`"
            scan.report_no_match(f"{group.field_path}.udev", message)
        calls = [calls_by_path[path] for path in sorted(calls_by_path)]
        return [match for match in scan.remember_each(_describe_node, calls) if match]


def _list_nodes(scan: ScanContext, subsystem: str) -> list[_UdevNode]:
    """Returns the nodes of a subsystem that udev has handled. A subsystem is a class or a bus."""
    calls = []
    for directory in (f"/sys/class/{subsystem}", f"/sys/bus/{subsystem}/devices"):
        for name in sorted(scan.host.list_names(directory)):
            calls.append((subsystem, f"{directory}/{name}"))
    return [node for node in scan.remember_each(_read_node, calls) if node]


def _read_node(scan: ScanContext, subsystem: str, sysfs_link: str) -> _UdevNode | None:
    directory = scan.host.find_or_none(sysfs_link)
    if directory is None:
        return None
    uevent = scan.host.read_attribute(f"{directory.path}/uevent") or ""
    kernel_properties = database.parse_properties(uevent.split("\n"))
    if not {"DEVNAME", "MAJOR", "MINOR"} <= kernel_properties.keys():
        return None  # This device has no node in /dev.
    node_type = "b" if subsystem == "block" else "c"
    record_name = f"{node_type}{kernel_properties['MAJOR']}:{kernel_properties['MINOR']}"
    udev_properties = database.read_record(scan.host, record_name)
    if udev_properties is None:
        return None
    path = globs.normalise_path(f"/dev/{kernel_properties['DEVNAME'].removeprefix('/dev/')}")
    derived_properties = {"DEVNAME": path, "DEVPATH": directory.path.removeprefix("/sys"), "SUBSYSTEM": subsystem}
    return _UdevNode(path, kernel_properties | udev_properties | derived_properties)


def _is_selected(selector: UdevSpec, node: _UdevNode) -> bool:
    for key, glob in selector.properties.items():
        matches = globs.make_matcher(glob)
        value = node.properties.get(key)
        if value is None:
            return False
        # DEVLINKS is a list, of which one link has to match.
        candidates = value.split() if key == "DEVLINKS" else [value]
        if not any(matches(candidate) for candidate in candidates):
            return False
    return True


def _describe_node(scan: ScanContext, group: Group, position: int, node: _UdevNode) -> Match | None:
    """Describes the node as a `paths` group would, and fills the gaps from its udev properties."""
    resolved = scan.host.find_or_none(node.path)
    if resolved is None:
        return None
    if not scan.check_path_allowed(group, node.path, resolved.path, f"{group.field_path}.udev[{position}]"):
        return None
    path_spec = PathSpec.model_construct(path=node.path, mount_path=group.spec.udev[position].mount_path)
    match = describe_files(scan, (MatchedFile(path_spec, node.path, resolved),), 0)
    row = match.device.row
    device = match.device.replace_in_row(
        source=Udev.name,
        vendor=row.vendor or node.properties.get("ID_VENDOR") or None,
        model=row.model or node.properties.get("ID_MODEL") or None,
        serial=row.serial or node.properties.get("ID_SERIAL_SHORT") or None,
    )
    placeholders = {f"udev.{key}": value for key, value in node.properties.items()}
    return replace(match, device=device, placeholders=placeholders)
