"""Looks up host files in order to name the devices of another plugin, which reveals only their paths."""

from collections import deque
from collections.abc import Sequence

from devledger.api.spec import PathSpec
from devledger.devices import ids
from devledger.devices.device import HostDevice
from devledger.sources.host import Host
from devledger.sources.paths.describe import MatchedFile, describe_files
from devledger.sources.source import ScanContext

_MAX_PATHS = 2048
_DIRECTORIES_WITHOUT_HARDWARE = {"/dev/shm", "/dev/pts", "/dev/mqueue", "/dev/hugepages", "/dev/char", "/dev/block"}


def describe_file(host: Host, known: Sequence[HostDevice], path: str) -> HostDevice | None:
    """Describes one file as a device in no resource, or returns None if it is missing or cannot be read.

    `known` are the devices of the last survey.
    """
    try:
        resolved = host.find_or_none(path)
        if resolved is None:
            return None
        file = MatchedFile(PathSpec.model_construct(path=path), path, resolved)
        device = describe_files(ScanContext(host, known), (file,), 0).device
    except OSError:
        return None
    return device.replace_in_row(id=ids.make_id(device.row.id))


def list_dev_paths(host: Host) -> tuple[str, ...]:
    """Lists the paths below /dev breadth first, so that the limit on their number cuts off the deepest ones."""
    paths: list[str] = []
    pending_directories = deque(["/dev"])
    while pending_directories and len(paths) < _MAX_PATHS:
        directory = pending_directories.popleft()
        try:
            for name in sorted(host.list_names(directory)):
                paths.append(f"{directory}/{name}")
            subdirectory_names = sorted(host.list_subdirectories(directory))
        except OSError:
            continue
        for name in subdirectory_names:
            subdirectory = f"{directory}/{name}"
            if subdirectory not in _DIRECTORIES_WITHOUT_HARDWARE:
                pending_directories.append(subdirectory)
    return tuple(paths[:_MAX_PATHS])
