"""A host whose files are in memory, so that the agent's own sources can look at a node that is far away."""

import errno
import os
import posixpath
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable

from devledger.sources.host import FileStatus, Host, list_directory_names, read_file_status, read_small_text

UNKNOWN = "unknown0x"
"""Starts a stand-in for text that only the node has. It passes through an ID unchanged."""


def stand_in(seed: str) -> str:
    return f"{UNKNOWN}{zlib.crc32(seed.encode()):08x}"


class Tree:
    def __init__(self) -> None:
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        self._texts: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._minors: dict[str, int] = {}

    def directory(self, path: str) -> None:
        self._enter(path)
        self._names.setdefault(path, set())

    def write(self, directory: str, **texts: object) -> None:
        """Files by name. None makes no file."""
        for name, text in texts.items():
            if text is not None:
                self._texts[self._enter(f"{directory}/{name}")] = str(text)

    def link(self, path: str, target: str) -> None:
        self.directory(target)
        self._links[self._enter(path)] = target

    def node(self, path: str, same_as: str | None = None) -> str:
        """Makes a device node, and gives its `MAJOR:MINOR`."""
        minor = self._minors.get(same_as or path, len(self._minors))
        return f"0:{self._minors.setdefault(self._enter(path), minor)}"

    def _enter(self, path: str) -> str:
        parent, name = posixpath.split(path)
        if name and name not in self._names[parent]:
            self._names[self._enter(parent)].add(name)
        return path

    def answer(self, look: Callable[[str], object], path: str) -> object:
        """For `Host.ask`."""
        if look is read_file_status:
            return self._status("/" if path == "/." else path)
        if look is read_small_text:
            return self._texts[path]
        names = self._names.get(path, ())
        return [name for name in names if look is not list_directory_names or f"{path}/{name}" in self._names]

    def _status(self, path: str) -> FileStatus:
        if path in self._names:
            return FileStatus(stat.S_IFDIR, 0, (0, hash(path)), 0, None)
        if path in self._minors:
            return FileStatus(stat.S_IFCHR, 0, (0, 0), os.makedev(0, self._minors[path]), None)
        if path in self._links or path in self._texts:
            return FileStatus(stat.S_IFREG, 0, (0, hash(path)), 0, self._links.get(path))
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


class TreeHost(Host):
    def read_attribute(self, path: str) -> str | None:
        return super().read(path) if self.find_or_none(path) else None

    def read_document(self, path: str) -> str | None:
        return self.read_attribute(path)

    def read(self, path: str) -> str:
        """That the tree lacks the file of an `idFrom` does not mean that the node does."""
        return self.read_attribute(path) or stand_in(path)
