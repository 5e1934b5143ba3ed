"""Helpers with which the sources fill in a device's inventory row and the files that a container gets."""

import posixpath
import stat
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from devledger.api.status import Device, Health
from devledger.devices.device import Attachment
from devledger.sources.host import ResolvedFile
from devledger.sources.source import Group, Match, ScanContext


def make_attachment(
    path: str,
    file: ResolvedFile,
    mount_path: str | None = None,
    kind: Literal["Device", "Mount"] = "Device",
    permissions: str = "mrw",
    read_only: bool = False,
) -> Attachment:
    """Describes how the file that `path` leads to goes into a container. A `mount_path` with a final / is a folder."""
    container_path = mount_path or path
    if container_path.endswith("/"):
        container_path += posixpath.basename(path)
    return Attachment(
        host_path=file.path,
        container_path=container_path,
        type=kind,
        permissions=permissions,
        read_only=read_only,
        number=file.device_number,
        is_block=stat.S_ISBLK(file.status.mode),
    )


def resolve_allowed_nodes(
    scan: ScanContext, group: Group, paths: Iterable[str], field_path: str
) -> dict[str, ResolvedFile]:
    """Returns the file behind each path that exists and that the group may use."""
    nodes = {}
    for path in paths:
        node = scan.host.find_or_none(path)
        if node and scan.check_path_allowed(group, path, node.path, field_path):
            nodes[path] = node
    return nodes


def attach_device_nodes(scan: ScanContext, group: Group, match: Match) -> Match:
    """Returns the match with its row's `paths` as attachments. A served device without its main node is unhealthy."""
    row = match.device.row
    nodes = resolve_allowed_nodes(scan, group, row.paths, f"{group.field_path}.{group.source.name}")
    main_path = row.paths[0]
    if main_path in nodes:
        row = add_group_and_mode(row, nodes[main_path])
    elif group.resource.serve:
        row = mark_node_missing(row, f"{main_path} is missing")
    attachments = tuple(make_attachment(path, node, permissions="rw") for path, node in nodes.items())
    return replace(match, device=match.device.replace(row=row, attachments=attachments))


def mark_node_missing(row: Device, cause: str) -> Device:
    return mark_unhealthy(row, "DeviceNodeMissing", f"{cause}, so no container can be given this device")


def mark_unhealthy(row: Device, reason: str, message: str) -> Device:
    """Returns the row as unhealthy. A row that is unhealthy already keeps its first reason."""
    if row.health == Health.UNHEALTHY:
        return row
    return row.replace(health=Health.UNHEALTHY, reason=reason, message=message)


def add_group_and_mode(row: Device, file: ResolvedFile) -> Device:
    """Returns the row with the group ID and mode of its main file, which tell who may open the device."""
    if file.is_directory:
        return row  # A directory's owner says nothing about who may open the nodes in it.
    return row.replace(group_id=file.status.group, mode=f"{stat.S_IMODE(file.status.mode):04o}")
