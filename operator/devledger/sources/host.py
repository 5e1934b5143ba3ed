"""Reads the node's file system below a root directory that no symbolic link and no `..` can leave.

The agent sees the host's files under a mount point. The kernel would resolve an absolute link there against the
container's root, so `Host.find` resolves links itself. A *host path* is a path as the host spells it, and a *local
path* is where this process finds the same file.

The functions at the top of this module are the only ways in which a `Host` learns about a file. Each takes a local path
and returns a value that can be compared with an earlier one, which is how `memo` notices a change.
"""

import errno
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from devledger.devices.globs import is_below, normalise_path
from devledger.sources.deadline import read_in_time

_NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError)
"""The errors that prove that nothing is at a path. After any other error, the file may well exist."""

_MEMORY_DEVICES_MAJOR = 1
_MAX_LINKS = 40
_MAX_TEXT_BYTES = 4096
_MAX_DOCUMENT_BYTES = 4 * 2**20


class FileStatus(NamedTuple):
    """The result of `lstat`, without the times and sizes, which change while a device stays the same."""

    mode: int
    group: int
    inode: tuple[int, int]
    """The file system's device number and the inode number."""
    device: int
    target: str | None
    """The target of a symbolic link, or None for any other file."""


def read_file_status(path: str) -> FileStatus:
    result = os.lstat(path)
    target = os.readlink(path) if stat.S_ISLNK(result.st_mode) else None
    return FileStatus(result.st_mode, result.st_gid, (result.st_dev, result.st_ino), result.st_rdev, target)


def list_entries(path: str) -> frozenset[str]:
    return frozenset(os.listdir(path))


def list_directory_names(path: str) -> frozenset[str]:
    with os.scandir(path) as entries:
        return frozenset(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))


def read_small_text(path: str) -> str:
    with open(path, "rb") as file:
        return file.read(_MAX_TEXT_BYTES).decode(errors="replace").strip("\0 \t\r\n")


def read_size_and_mtime(path: str) -> tuple[int, int]:
    result = os.lstat(path)
    return result.st_size, result.st_mtime_ns


def _look_up(read: Callable[[str], Any], path: str) -> Any:
    """Calls a read function. Only a file's content comes from a driver, so only that read needs a deadline."""
    if read is read_small_text:
        return read_in_time(read, path)
    return read(path)


class ResolvedFile(NamedTuple):
    """The file that a host path leads to."""

    path: str
    """Its host path, with no link in it."""
    status: FileStatus

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.status.mode)

    @property
    def device_number(self) -> str | None:
        """The `major:minor` of a device node, or None for any other file."""
        if stat.S_ISCHR(self.status.mode) or stat.S_ISBLK(self.status.mode):
            return f"{os.major(self.status.device)}:{os.minor(self.status.device)}"
        return None

    @property
    def is_memory_device(self) -> bool:
        """Whether it is a node of /dev/null, /dev/zero or the like. Such nodes are the usual way to simulate cards."""
        return stat.S_ISCHR(self.status.mode) and os.major(self.status.device) == _MEMORY_DEVICES_MAJOR

    @property
    def identity(self) -> str:
        """A text that is equal for all paths to one file, and for all nodes of one device.

        For a device node it is also the device's name below /sys/dev. A memory device is not hardware, so each of its
        nodes counts as a file of its own.
        """
        number = self.device_number
        if number and not self.is_memory_device:
            kind = "block" if stat.S_ISBLK(self.status.mode) else "char"
            return f"{kind}/{number}"
        return f"inode/{self.status.inode}"


@dataclass(frozen=True)
class Host:
    """A node's file system. Methods take host paths, and their errors name host paths, which is what users know."""

    root: Path
    node_name: str
    allowed_paths: tuple[str, ...] = ()
    """The values of `--allow-path`."""
    driver_roots: tuple[str, ...] = ()
    """The values of `--driver-root`."""
    look_up: Callable[[Callable[[str], Any], str], Any] = field(default=_look_up, compare=False, repr=False)
    """Calls one of this module's read functions on a local path. A scan replaces it to record what it depends on."""

    def to_local_path(self, resolved: str) -> str:
        """Returns where this process finds a host path that has no link in it."""
        local_path = str(self.root).rstrip("/") + resolved.rstrip("/")
        return local_path or "/"

    def find(self, path: str) -> ResolvedFile:
        """Resolves a path name by name, following links as the host would. Raises `OSError` if that fails."""
        root = str(self.root).rstrip("/")
        remaining_names = path.split("/")[::-1]  # A stack, with the next name at the end.
        resolved = ""
        status: FileStatus | None = None  # The status of `resolved`, if it has been read.
        links_followed = 0
        while remaining_names:
            name = remaining_names.pop()
            if name in ("", "."):
                continue
            if name == "..":
                resolved = resolved.rpartition("/")[0]
                status = None
                continue
            try:
                status = self.look_up(read_file_status, f"{root}{resolved}/{name}")
            except OSError as error:
                raise _with_host_path(error, path) from None
            if status.target is None:
                resolved = f"{resolved}/{name}"
                continue
            links_followed += 1
            if links_followed > _MAX_LINKS:
                # A loop of links leads nowhere, so it counts as a missing file.
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ELOOP), path)
            remaining_names += status.target.split("/")[::-1]
            if status.target.startswith("/"):
                resolved = ""
            status = None
        if status is None:
            status = self.look_up(read_file_status, f"{root}{resolved or '/.'}")
        return ResolvedFile(resolved or "/", status)

    def find_or_none(self, path: str) -> ResolvedFile | None:
        """Works like `find`, but returns None if nothing is at the path. Other errors are still raised."""
        try:
            return self.find(path)
        except _NOT_FOUND_ERRORS:
            return None

    def list_names(self, directory: str) -> frozenset[str]:
        """Returns the names in a directory. A directory that is missing counts as empty."""
        return self._list(list_entries, directory)

    def list_subdirectories(self, directory: str) -> frozenset[str]:
        """Returns the names of the directories in a directory. Links are left out, since in sysfs they form cycles."""
        return self._list(list_directory_names, directory)

    def _list(self, list_directory: Callable[[str], frozenset[str]], directory: str) -> frozenset[str]:
        try:
            local_path = self.to_local_path(self.find(directory).path)
            return frozenset(self.look_up(list_directory, local_path))
        except _NOT_FOUND_ERRORS:
            return frozenset()
        except OSError as error:
            raise _with_host_path(error, directory) from None

    def read(self, path: str) -> str:
        """Returns the trimmed text of a small file, such as a sysfs attribute."""
        try:
            return str(self.look_up(read_small_text, self._locate_regular_file(path)))
        except OSError as error:
            raise _with_host_path(error, path) from None

    def read_attribute(self, path: str) -> str | None:
        """Works like `read`, but returns None if the file is missing or empty, or its device is being unplugged."""
        try:
            return self.read(path) or None
        except OSError as error:
            if isinstance(error, _NOT_FOUND_ERRORS) or error.errno == errno.ENODEV:
                return None
            raise

    def read_document(self, path: str) -> str | None:
        """Returns the complete text of a larger file, or None if it is missing.

        A scan records only the file's size and modification time, so it does not keep the text in memory.
        """
        try:
            local_path = self._locate_regular_file(path)
            self.look_up(read_size_and_mtime, local_path)
            with open(local_path, "rb") as file:
                content = file.read(_MAX_DOCUMENT_BYTES + 1)
        except _NOT_FOUND_ERRORS:
            return None
        except OSError as error:
            raise _with_host_path(error, path) from None
        if len(content) > _MAX_DOCUMENT_BYTES:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), path)
        return content.decode("utf-8-sig", errors="replace")

    def _locate_regular_file(self, path: str) -> str:
        """Returns the local path of a file that is safe to open."""
        file = self.find(path)
        # Opening a pipe would block, and opening a device node may act on the hardware.
        if not stat.S_ISREG(file.status.mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        return self.to_local_path(file.path)

    def read_link_name(self, directory: str, name: str) -> str | None:
        """Returns the last name in the target of a sysfs link, such as `vfio-pci` for the link `driver`.

        `directory` must have no link in it. The result is None if there is no such link.
        """
        path = f"{directory}/{name}"
        try:
            target = self.look_up(read_file_status, self.to_local_path(path)).target
        except _NOT_FOUND_ERRORS:
            return None
        except OSError as error:
            raise _with_host_path(error, path) from None
        return os.path.basename(target.rstrip("/")) if target else None

    def is_allowed(self, resolved: str, prefix: str) -> bool:
        """Says whether a path lies below `prefix`, or below a path that `--allow-path` names."""
        if is_below(resolved, prefix):
            return True
        for allowed_path in self.allowed_paths:
            allowed_target = self.find_or_none(allowed_path)
            if is_below(resolved, normalise_path(allowed_path)):
                return True
            if allowed_target and is_below(resolved, allowed_target.path):
                return True
        return False

    def exists(self, path: str) -> bool:
        """Returns False only if the path is known to be missing. A path that cannot be read counts as present."""
        try:
            return self.find_or_none(path) is not None
        except OSError:
            return True

    def read_device_number(self, path: str) -> str | None:
        """Returns the `major:minor` of a device node, or None if the path does not lead to one that can be read."""
        try:
            return self.find(path).device_number
        except OSError:
            return None


def _with_host_path(error: OSError, host_path: str) -> OSError:
    """Returns the same error about a host path. `OSError` picks its subclass from the error number."""
    return OSError(error.errno, error.strerror, host_path)


def describe_os_error(error: OSError) -> str:
    if error.filename:
        return f"cannot read {error.filename}: {error.strerror}"
    return str(error)
