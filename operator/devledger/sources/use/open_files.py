"""Finds the processes that have certain files open, by going through /proc/PID/fd.

A node has tens of thousands of descriptors, so two things keep a scan cheap:

- A process that has not run since the last scan cannot have opened or closed anything. Its CPU clock tells that to the
  nanosecond in one system call, and its last result is used again.
- Only the link of a descriptor is read, which never waits for a file system. The file itself is looked at only if it
  lies in /dev or has the name of a wanted file.
"""

import os
import time
from collections.abc import Iterable, Set
from pathlib import Path
from typing import NamedTuple

from devledger.sources.deadline import attempt_all
from devledger.sources.host import FileStatus, ResolvedFile
from devledger.sources.use.identify import find_own_pid
from devledger.sources.use.targets import identify_file

_SCHEDULER_CLOCK = 2  # CPUCLOCK_SCHED, the kind of clock that clock_getcpuclockid(3) gives.


class OpenFile(NamedTuple):
    pid: int
    descriptor: str
    identity: str


class NotPermittedError(Exception):
    """The agent may not look at the descriptors of other processes."""


def _identify_descriptor(path: str) -> str:
    result = os.stat(path)
    status = FileStatus(result.st_mode, result.st_gid, (result.st_dev, result.st_ino), result.st_rdev, None)
    return identify_file(ResolvedFile(path, status))


class OpenFileScanner:
    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._own_pid = find_own_pid(proc)
        self._wanted: Set[str] = frozenset()
        self._cpu_nanoseconds: dict[int, int] = {}
        """How long each process had run before its descriptors were last read."""
        self._open_files: list[OpenFile] = []

    def scan(self, wanted: Set[str], file_names: Set[str]) -> list[OpenFile]:
        """Returns the descriptors of the files that have the `wanted` identities. The agent's own are left out.

        Raises `NotPermittedError` if most processes cannot be read, and `OSError` if /proc cannot be listed.
        """
        pids = [int(name) for name in os.listdir(self._proc) if name.isdigit()]
        cpu_nanoseconds = self._read_cpu_clocks(pids)
        unchanged_pids = set()
        if wanted == self._wanted:
            unchanged_pids = {pid for pid, used in cpu_nanoseconds.items() if self._cpu_nanoseconds.get(pid) == used}

        candidates: list[tuple[int, str]] = []
        readable_count = len(unchanged_pids)
        denied_count = 0
        for pid in pids:
            if pid in unchanged_pids or pid == self._own_pid:
                continue
            try:
                links = self._read_links(pid)
            except OSError as error:  # Unless it is denied, the process has most likely ended.
                cpu_nanoseconds.pop(pid, None)
                if isinstance(error, PermissionError):
                    denied_count += 1
                continue
            if links:
                readable_count += 1
            else:
                cpu_nanoseconds.pop(pid, None)  # It is a thread of the kernel, which must not count as readable.
            candidates += [(pid, descriptor) for descriptor, target in links if _may_be_wanted(target, file_names)]
        # A security module may hide a few processes even from a privileged agent.
        if denied_count > readable_count:
            raise NotPermittedError

        open_files = [file for file in self._open_files if file.pid in unchanged_pids]
        lookups = [(_identify_descriptor, f"{self._proc}/{pid}/fd/{descriptor}") for pid, descriptor in candidates]
        for (pid, descriptor), identity in zip(candidates, attempt_all(lookups), strict=True):
            if isinstance(identity, str) and identity in wanted:
                open_files.append(OpenFile(pid, descriptor, identity))
        self._wanted = wanted
        self._cpu_nanoseconds = cpu_nanoseconds
        self._open_files = open_files
        return open_files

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
