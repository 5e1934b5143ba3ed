"""Decides how each device is read, and finds its files.

One piece of hardware may have several rows, as when a `paths` group names a GPU's node. Such a row gets the reading of
the GPU, since the driver knows more than who has the file open.
"""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from devledger.devices.device import Attachment, HostDevice
from devledger.sources.contents import walk_device_directory
from devledger.sources.host import Host, ResolvedFile

_MEMORY_DEVICES_MAJOR = 1
# Each container numbers its own pseudo-terminals, so their numbers identify nothing.
_PSEUDO_TERMINAL_MAJORS = range(136, 144)
_FILES_OF_EVERY_PROCESS = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


@dataclass
class Targets:
    """The devices to read. Each mapping has a device's `hardware` as its key."""

    nvml: dict[str, HostDevice] = field(default_factory=dict)
    drm: dict[str, HostDevice] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)
    """The identities of the files of each device that NVML does not read, the main one first."""
    aliases: dict[str, str] = field(default_factory=dict)
    """For each device that is a GPU under another name, the GPU's `hardware`."""
    file_names: set[str] = field(default_factory=set)
    """The names that those files have on the host or in a container, without their directories."""


def identify_file(file: ResolvedFile) -> str:
    """Returns a text that is equal for a file of the host and for a container's copy of it."""
    if os.major(file.status.device) in _PSEUDO_TERMINAL_MAJORS:
        return f"inode/{file.status.inode}"
    return file.identity


def find_targets(host: Host, devices: Iterable[HostDevice]) -> Targets:
    targets = Targets()
    gpu_by_path: dict[str, str] = {}
    others = []
    for device in devices:
        if device.row.missing_since:
            continue
        if device.hardware.startswith("nvml:"):
            targets.nvml.setdefault(device.hardware, device)
        elif device.hardware.startswith("drm:"):
            targets.drm.setdefault(device.hardware, device)
        else:
            others.append(device)
            continue
        for path in device.row.paths:
            gpu_by_path.setdefault(path, device.hardware)

    files: dict[str, dict[str, None]] = {}
    for device in [*targets.drm.values(), *others]:
        main_path = device.attachments[0].host_path if device.attachments else next(iter(device.row.paths), "")
        gpu = gpu_by_path.get(main_path, device.hardware)
        if gpu != device.hardware:
            targets.aliases[device.hardware] = gpu
            continue
        for identity, paths in _list_files(host, device):
            files.setdefault(device.hardware, {})[identity] = None
            targets.file_names.update(posixpath.basename(path) for path in paths)

    # A control file that several devices have does not tell which of them a process uses.
    device_counts = Counter(identity for identities in files.values() for identity in identities)
    for hardware, (main_file, *other_files) in files.items():
        own_files = [identity for identity in other_files if device_counts[identity] == 1]
        targets.files[hardware] = [main_file, *own_files]
    return targets


def _list_files(host: Host, device: HostDevice) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the identity of each of the device's files, with the paths under which a process may have it."""
    attachments = device.attachments or [Attachment(path, path) for path in device.row.paths]
    for attachment in attachments:
        if attachment.type != "Device" and attachment is not attachments[0]:
            continue  # A mount that comes with a device, such as a library, is not the device.
        paths = (attachment.host_path, attachment.container_path)
        if _has_telling_number(attachment):
            yield f"{'block' if attachment.is_block else 'char'}/{attachment.number}", paths
            continue
        for file in _resolve_files(host, attachment):
            if file.path not in _FILES_OF_EVERY_PROCESS:
                yield identify_file(file), (file.path, *paths)


def _has_telling_number(attachment: Attachment) -> bool:
    """Whether the device number from the scan identifies the file, which saves looking at it again."""
    if attachment.number is None:
        return False
    major = int(attachment.number.partition(":")[0])
    return major != _MEMORY_DEVICES_MAJOR and major not in _PSEUDO_TERMINAL_MAJORS


def _resolve_files(host: Host, attachment: Attachment) -> list[ResolvedFile]:
    try:
        file = host.find(attachment.host_path)
        if not file.is_directory:
            return [file]
        if attachment.type != "Device":
            return []
        return [inner for inner in walk_device_directory(host, file.path) if not inner.is_directory]
    except OSError:
        return []  # The device is being unplugged, and the next scan of the host reports that.
