"""Finds the processes that have certain files open, by going through /proc/PID/fd.

A node has tens of thousands of descriptors, so three things keep a scan cheap:

- A process that has not run since the last scan cannot have opened or closed anything. Its CPU clock tells that to the
  nanosecond in one system call, and its last result is used again.
- Of the processes that have run, a limited number are read in turn. The others are read too if their number of
  descriptors has changed or they had a wanted file. So on a busy node, only a process that has closed exactly as many
  files as it has opened may be found a few scans late.
- Only the link of a descriptor is read, which never waits for a file system. The file itself is looked at only if it
  lies in /dev or has the name of a wanted file.
"""

import os
import time
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import NamedTuple

from devledger.sources.deadline import attempt_all
from devledger.sources.host import FileStatus, ResolvedFile
from devledger.sources.use.identify import find_own_pid
from devledger.sources.use.targets import identify_file

_DESCRIPTORS_IN_TURN = 6000
_SCHEDULER_CLOCK = 2  # CPUCLOCK_SCHED, the kind of clock that clock_getcpuclockid(3) gives.


class OpenFile(NamedTuple):
    pid: int
    descriptor: str
    identity: str


class _Table(NamedTuple):
    """A process's descriptors when they were last read."""

    cpu_nanoseconds: int | None
    """For how long the process had run before that."""
    size: int


class NotPermittedError(Exception):
    """The agent may not look at the descriptors of other processes."""


def _identify_descriptor(path: str) -> str:
    result = os.stat(path)
    status = FileStatus(result.st_mode, result.st_gid, (result.st_dev, result.st_ino), result.st_rdev, None)
    return identify_file(ResolvedFile(path, status))


class OpenFileScanner:
    def __init__(self, proc: Path) -> None:
        self.descriptors_in_turn = _DESCRIPTORS_IN_TURN
        self._proc = proc
        self._own_pid = find_own_pid(proc)
        self._wanted: Set[str] = frozenset()
        self._tables: dict[int, _Table] = {}
        """By PID, in the order in which they were last read, so the first have waited longest for their turn."""
        self._open_files: list[OpenFile] = []

    def scan(self, wanted: Set[str], file_names: Set[str]) -> list[OpenFile]:
        """Returns the descriptors of the files that have the `wanted` identities. The agent's own are left out.

        Raises `NotPermittedError` if most processes cannot be read, and `OSError` if /proc cannot be listed.
        """
        pids = [int(name) for name in os.listdir(self._proc) if name.isdigit() and int(name) != self._own_pid]
        cpu_nanoseconds = self._read_cpu_clocks(pids)
        tables = self._select_tables_to_keep(set(pids), cpu_nanoseconds) if wanted == self._wanted else {}
        open_files = [file for file in self._open_files if file.pid in tables]

        candidates: list[tuple[int, str]] = []
        denied_count = 0
        for pid in pids:
            if pid in tables:
                continue
            try:
                links = self._read_links(pid)
            except PermissionError:
                denied_count += 1
                continue
            except OSError:
                continue  # The process has ended.
            tables[pid] = _Table(cpu_nanoseconds.get(pid), len(links))
            candidates += [(pid, descriptor) for descriptor, target in links if _may_be_wanted(target, file_names)]
        # A security module may hide a few processes even from a privileged agent. The kernel's threads have no files.
        if denied_count > sum(1 for table in tables.values() if table.size):
            raise NotPermittedError

        lookups = [(_identify_descriptor, f"{self._proc}/{pid}/fd/{descriptor}") for pid, descriptor in candidates]
        for (pid, descriptor), identity in zip(candidates, attempt_all(lookups), strict=True):
            if isinstance(identity, str) and identity in wanted:
                open_files.append(OpenFile(pid, descriptor, identity))
        self._wanted = wanted
        self._tables = tables
        self._open_files = open_files
        return open_files

    def _select_tables_to_keep(self, pids: Set[int], cpu_nanoseconds: Mapping[int, int]) -> dict[int, _Table]:
        """Returns the processes whose descriptors need not be read this time."""
        pids_with_wanted_files = {file.pid for file in self._open_files}
        spare_descriptors = self.descriptors_in_turn
        kept = {}
        for pid, table in self._tables.items():
            if pid not in pids:
                continue
            if pid in cpu_nanoseconds and cpu_nanoseconds[pid] == table.cpu_nanoseconds:
                kept[pid] = table
            elif spare_descriptors > 0:
                spare_descriptors -= table.size
            elif pid not in pids_with_wanted_files and self._count_descriptors(pid) == table.size:
                kept[pid] = table
        return kept

    def _count_descriptors(self, pid: int) -> int | None:
        directory = f"{self._proc}/{pid}/fd"
        try:
            # From Linux 6.2 on, the directory's size is the number of its entries.
            return os.stat(directory).st_size or len(os.listdir(directory))
        except OSError:
            return None

    def _read_cpu_clocks(self, pids: Iterable[int]) -> dict[int, int]:
        if self._own_pid != os.getpid():
            return {}  # A CPU clock goes by the PID in the caller's namespace, and `proc` is of another.
        cpu_nanoseconds = {}
        for pid in pids:
            try:
                cpu_nanoseconds[pid] = time.clock_gettime_ns(~pid << 3 | _SCHEDULER_CLOCK)
            except OSError:
                continue
        return cpu_nanoseconds

    def _read_links(self, pid: int) -> list[tuple[str, str]]:
        """Returns each of a process's descriptors with the target of its link."""
        links = []
        directory = os.open(f"{self._proc}/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
        try:
            for descriptor in os.listdir(directory):
                try:
                    links.append((descriptor, os.readlink(descriptor, dir_fd=directory)))
                except FileNotFoundError:
                    continue  # It has just been closed.
        finally:
            os.close(directory)
        return links


def _may_be_wanted(target: str, file_names: Set[str]) -> bool:
    if not target.startswith("/") or target == "/dev/null":
        return False  # Most descriptors are sockets, pipes or this file.
    return target.startswith("/dev/") or target.rpartition("/")[2] in file_names
