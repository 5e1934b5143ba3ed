"""Lists what is in a directory that a spec gives as a device, such as /dev/snd.

The rules are those of containerd when a device plugin gives it a directory: it descends into subdirectories, follows no
links, and leaves out what every container has of its own.
"""

from collections.abc import Iterator

from devledger.sources.host import Host, ResolvedFile
from devledger.sources.source import make_printable

_SKIPPED_DIRECTORIES = ("pts", "shm", "fd", "mqueue", ".lxc", ".lxd-mounts", ".udev")
_SKIPPED_FILE = "console"


def walk_device_directory(host: Host, directory: str) -> Iterator[ResolvedFile]:
    """Yields the files and directories below a host path that has no link in it, in the order of their names."""
    for name in sorted(host.list_names(directory)):
        path = f"{directory}/{name}"
        file = host.find_or_none(path)
        is_link = file is not None and file.path != path
        if file is None or is_link or make_printable(name) != name:
            continue
        if not file.is_directory:
            if name != _SKIPPED_FILE:
                yield file
        elif name not in _SKIPPED_DIRECTORIES:
            yield file
            yield from walk_device_directory(host, path)
