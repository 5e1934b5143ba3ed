"""A host whose files are in memory, so that the agent's own sources can survey a node without running on it."""

import errno
import os
import posixpath
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping

from devledger.sources.host import FileStatus, Host, list_directory_names, read_file_status, read_small_text

PLACEHOLDER_PREFIX = "unknown0x"
"""The start of every placeholder. It has only characters that stay unchanged when text is made into a device ID."""


def make_placeholder(seed: str) -> str:
    """Returns a substitute for text that only the node has. The same seed always gives the same placeholder."""
    return f"{PLACEHOLDER_PREFIX}{zlib.crc32(seed.encode()):08x}"


def has_placeholder(text: str | None) -> bool:
    return text is not None and PLACEHOLDER_PREFIX in text


class MemoryTree:
    """Directories, text files, symbolic links and device nodes. Adding a path also adds its parent directories."""

    def __init__(self) -> None:
        self._names_by_directory: defaultdict[str, set[str]] = defaultdict(set)
        self._file_contents: dict[str, str] = {}
        self._link_targets: dict[str, str] = {}
        self._minor_numbers: dict[str, int] = {}

    def add_directory(self, path: str) -> None:
        self._add_to_parent(path)
        self._names_by_directory.setdefault(path, set())

    def add_files(self, directory: str, contents_by_name: Mapping[str, object]) -> None:
        """Adds text files to a directory, except those whose content is None."""
        for name, content in contents_by_name.items():
            if content is not None:
                path = f"{directory}/{name}"
                self._add_to_parent(path)
                self._file_contents[path] = str(content)

    def add_link(self, path: str, target_directory: str) -> None:
        self.add_directory(target_directory)
        self._add_to_parent(path)
        self._link_targets[path] = target_directory

    def add_device_node(self, path: str, same_as: str | None = None) -> str:
        """Adds a device node and returns its `MAJOR:MINOR`. It shares that number with `same_as`, if that exists."""
        unused_minor = len(self._minor_numbers)
        minor = self._minor_numbers.get(same_as or path, unused_minor)
        self._add_to_parent(path)
        self._minor_numbers.setdefault(path, minor)
        return f"0:{self._minor_numbers[path]}"

    def _add_to_parent(self, path: str) -> None:
        parent, name = posixpath.split(path)
        if name and name not in self._names_by_directory[parent]:
            self._add_to_parent(parent)
            self._names_by_directory[parent].add(name)

    def look_up(self, operation: Callable[[str], object], path: str) -> object:
        """Returns what one of `Host`'s file operations would return if this tree were on disk."""
        if operation is read_file_status:
            return self._get_status("/" if path == "/." else path)
        if operation is read_small_text:
            return self._file_contents[path]
        names = self._names_by_directory.get(path, ())
        if operation is list_directory_names:
            return [name for name in names if f"{path}/{name}" in self._names_by_directory]
        return list(names)

    def _get_status(self, path: str) -> FileStatus:
        if path in self._names_by_directory:
            return FileStatus(stat.S_IFDIR, 0, (0, hash(path)), 0, None)
        if path in self._minor_numbers:
            return FileStatus(stat.S_IFCHR, 0, (0, 0), os.makedev(0, self._minor_numbers[path]), None)
        if path in self._link_targets or path in self._file_contents:
            return FileStatus(stat.S_IFREG, 0, (0, hash(path)), 0, self._link_targets.get(path))
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


class MemoryHost(Host):
    """A `Host` that reads every file through its `look_up` function, and never from the disk."""

    def read_attribute(self, path: str) -> str | None:
        return super().read(path) if self.find_or_none(path) else None

    def read_document(self, path: str) -> str | None:
        return self.read_attribute(path)

    def read(self, path: str) -> str:
        """Reads the file of an `idFrom`. The node may have a file that the tree lacks, so that gives a placeholder."""
        return self.read_attribute(path) or make_placeholder(path)
