"""Finds the process behind a PID that a driver or a scan has named.

That process may end before the look at /proc, and another may get its PID. So a PID counts only if its present process
was already running when the question was asked.
"""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from devledger.devices.processes import Process
from devledger.devices.use import Access, DeviceProcess
from devledger.sources.processes.table import TICKS_PER_SECOND, ProcessTable


def read_ticks() -> int:
    """Returns the present time in the unit of a process's start time."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND)


def find_own_pid(proc: Path) -> int | None:
    """Returns the PID that the agent has in `proc`, if it is there."""
    try:
        return int(os.readlink(proc / "self"))
    except (OSError, ValueError):
        return None


def identify_processes(proc: Path, pids: Iterable[int], asked_at_ticks: int) -> dict[int, Process]:
    """Returns those of the PIDs' processes that have been running since before `asked_at_ticks`."""
    table = ProcessTable(proc)
    processes = {}
    for pid in pids:
        process = table.read(pid)
        if process and process.id.start_ticks < asked_at_ticks:
            processes[pid] = process
    return processes


def describe_process(
    process: Process, access: Access, memory_bytes: int | None = None, busy_seconds: float | None = None
) -> DeviceProcess:
    return DeviceProcess(
        pid=process.id.pid,
        start_ticks=process.id.start_ticks,
        name=process.command,
        pod_uid=process.cgroup.pod_uid,
        container_id=process.cgroup.container_id,
        access=access,
        memory_mib=to_mebibytes(memory_bytes),
        busy_seconds=busy_seconds,
    )


def to_mebibytes(size_bytes: int | None) -> int | None:
    return None if size_bytes is None else round(size_bytes / 2**20)
