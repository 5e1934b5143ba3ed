"""Tells which process has a PID, and lists the host's processes.

Two caches keep this cheap. A process's cgroup is read once for its identity. And a listing reads no file of a process
whose directory has the same inode number as before, since the kernel makes a new inode when a PID is given out again.

A young process is in neither cache. A runtime starts a container's process in its own cgroup and under its own name,
and only then moves it and runs the container's command.
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

from devledger.devices.processes import Cgroup, Process, ProcessId
from devledger.sources.processes.cgroups import parse_cgroup

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")

_YOUNG_SECONDS = 5
_MAX_CACHED_PROCESSES = 32_768
_MAX_FILE_BYTES = 16_384
# These are positions in /proc/PID/stat, counted from the field after the command.
_STATE, _PARENT_PID, _THREADS, _START_TICKS = 0, 1, 17, 19


class _Listed(NamedTuple):
    inode: int
    process: Process


def read_proc_file(path: str) -> str:
    """Reads a small file of /proc, at a fraction of the cost of `open`. Raises OSError if its process has ended."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _MAX_FILE_BYTES).decode(errors="replace")
    finally:
        os.close(descriptor)


def measure_age(process: ProcessId) -> float:
    """Returns for how many seconds the process has run."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - process.start_ticks / TICKS_PER_SECOND


class ProcessTable:
    """The processes in `proc`, the host's /proc. With None there are none. Each thread needs a table of its own."""

    def __init__(self, proc: Path | None) -> None:
        self.proc = proc
        self._settled: dict[int, Process] = {}
        self._listed: dict[int, _Listed] = {}

    def can_see_host(self) -> bool:
        """Whether the host's processes are visible. If not, the absence of a process proves nothing."""
        first_process = self.read(1)
        if first_process is None:
            return False
        # Without hostPID, the first process is the agent itself, or the one that holds its pod's namespaces.
        try:
            is_own_process = os.readlink(f"{self.proc}/self") == "1"
        except OSError:
            is_own_process = False
        return not is_own_process and first_process.command != "pause"

    def read(self, pid: int) -> Process | None:
        """Returns the process that has the PID now, or None if there is none or if it has exited."""
        if self.proc is None:
            return None
        try:
            before_command, _, after_command = read_proc_file(f"{self.proc}/{pid}/stat").rpartition(")")
            fields = after_command.split()
            # A process whose first thread has exited looks like a zombie, although its other threads still run.
            if fields[_STATE] in "ZX" and int(fields[_THREADS]) <= 1:
                return None
            identity = ProcessId(pid, int(fields[_START_TICKS]))
            command = before_command.partition("(")[2]
            process = Process(identity, command, self._find_cgroup(identity), int(fields[_PARENT_PID]))
        except (OSError, IndexError, ValueError):
            return None

        if measure_age(identity) >= _YOUNG_SECONDS:
            if len(self._settled) >= _MAX_CACHED_PROCESSES:
                self._settled = {}
            self._settled[pid] = process
        return process

    def _find_cgroup(self, identity: ProcessId) -> Cgroup:
        known = self._settled.get(identity.pid)
        if known and known.id == identity:
            return known.cgroup
        return parse_cgroup(read_proc_file(f"{self.proc}/{identity.pid}/cgroup"))

    def is_running(self, identity: ProcessId) -> bool:
        """Whether this very process still has its PID. Ask after reading anything else about that PID."""
        process = self.read(identity.pid)
        return process is not None and process.id == identity

    def list_processes(self) -> list[Process]:
        """Returns all processes. A command or a parent may be out of date, whereas `read` has the present ones.

        Raises OSError if /proc cannot be listed.
        """
        if self.proc is None:
            return []
        processes = []
        listed = {}
        with os.scandir(self.proc) as entries:
            for entry in entries:
                if not entry.name.isdigit():
                    continue
                pid = int(entry.name)
                known = self._listed.get(pid)
                if known and known.inode == entry.inode():
                    listed[pid] = known
                    processes.append(known.process)
                elif process := self.read(pid):
                    processes.append(process)
                    if self._settled.get(pid) is process:
                        listed[pid] = _Listed(entry.inode(), process)
        self._listed = listed
        self._settled = {pid: known.process for pid, known in listed.items()}
        return processes
