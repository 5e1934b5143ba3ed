"""Resolves control files, such as /dev/nvidiactl, which a container gets once however many devices it has.

A scan checks them, so that a mistake shows in the inventory. An allocation looks them up again, since a driver may
create its control nodes late, and their device numbers change when it is reloaded.
"""

import errno
from collections.abc import Iterable

from devledger.devices.device import Attachment, HostDevice
from devledger.devices.globs import normalise_path
from devledger.sources.host import Host
from devledger.sources.source import Group, ScanContext, describe_forbidden_path


def resolve_group_control_files(
    scan: ScanContext, group: Group, source_files: tuple[Attachment, ...]
) -> tuple[Attachment, ...]:
    """Returns the source's control files and the group's `controlPaths`, without those that may not be served."""
    if not group.resource.serve:
        return ()
    candidates = [(group.field_path, attachment) for attachment in source_files]
    for position, control_path in enumerate(group.spec.control_paths):
        path = normalise_path(control_path)
        candidates.append((f"{group.field_path}.controlPaths[{position}]", Attachment(path, path)))

    attachments = []
    for field_path, attachment in candidates:
        path = attachment.root + attachment.container_path
        file = scan.host.find_or_none(path)
        resolved = file.path if file else path
        if not scan.check_path_allowed(group, path, resolved, field_path, attachment.root):
            continue
        if file:
            attachments.append(attachment.replace(host_path=file.path))
            continue
        if not attachment.optional:
            message = f"{path} is missing, so a pod that is given one of these devices fails"
            scan.report("ControlPathMissing", field_path, message)
        attachments.append(attachment)
    return tuple(attachments)


def resolve_control_attachments(host: Host, devices: Iterable[HostDevice]) -> list[Attachment]:
    """Returns the control files for a container with these devices, as the host has them at this moment.

    Raises `OSError` if a required file is missing, or if a file leads outside the allowed paths.
    """
    by_container_path: dict[str, Attachment] = {}
    for device in devices:
        for attachment in device.control:
            # A file is required if any of the devices requires it.
            if attachment.container_path not in by_container_path or not attachment.optional:
                by_container_path[attachment.container_path] = attachment

    attachments = []
    for attachment in by_container_path.values():
        path = attachment.root + attachment.container_path
        file = host.find_or_none(path)
        if file is None:
            if attachment.optional:
                continue
            raise FileNotFoundError(errno.ENOENT, "A control path is missing on the host", path)
        if not host.is_allowed(file.path, f"{attachment.root}/dev"):
            raise PermissionError(describe_forbidden_path(path, file.path, "/dev"))
        attachments.append(attachment.replace(host_path=file.path, number=file.device_number))
    return attachments
