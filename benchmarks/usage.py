"""What a process takes: memory, processor time and writes."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.bare import BenchmarkError
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.processes import Component

# As the manifests have the kubelet probe, and as Prometheus commonly scrapes.
_PROBE_SECONDS = 5
_EVERY_NTH_PROBE = {"/readyz": 1, "/healthz": 4, "/metrics": 6}


def pid_of(component: Component) -> int:
    status = component.status
    if status.pid is None or status.crashes:
        raise BenchmarkError(f"{component.name} has failed: {component.log()[-2000:]}")
    return status.pid


class ChildMemory(NamedTuple):
    resident_mib: float = 0
    own_mib: float = 0
    """That without the pages of files, such as Python's program, which the parent has in memory too."""


def _read_status_mib(pid: int | str, *names: str) -> list[float]:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return [int(fields.get(name, "0").split()[0]) / 1024 for name in names]


def peak_mib(pid: int) -> float:
    """The most resident memory that the process has had, shared libraries included."""
    return _read_status_mib(pid, "VmHWM")[0]


def watch_children(pid: int, seconds: float) -> ChildMemory:
    """The most memory that any of the process's children has in the next seconds."""
    peak, end = ChildMemory(), time.monotonic() + seconds
    own_command = Path(f"/proc/{pid}/cmdline").read_bytes()
    while time.monotonic() < end:
        with suppress(OSError):
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                # Until it has started its own program, a child shows its parent's memory.
                if Path(f"/proc/{child}/cmdline").read_bytes() != own_command:
                    resident, of_files = _read_status_mib(child, "VmHWM", "RssFile")
                    peak = ChildMemory(max(peak.resident_mib, resident), max(peak.own_mib, resident - of_files))
        time.sleep(0.01)
    return peak


async def idle_share(component: Component, seconds: int) -> float:
    """The share of one core that it and its children take while it is only probed and scraped."""
    process = psutil.Process(pid_of(component))
    started, before = time.monotonic(), sum(process.cpu_times()[:4])
    for turn in range(seconds // _PROBE_SECONDS):
        for path, nth in _EVERY_NTH_PROBE.items():
            if turn % nth == 0:
                await asyncio.to_thread(component.fetch, path)
        await asyncio.sleep(started + (turn + 1) * _PROBE_SECONDS - time.monotonic())
    return (sum(process.cpu_times()[:4]) - before) / (time.monotonic() - started)


class Writes:
    """Counts, from the API server's audit log, what agents and operators send from now on, refused or not."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._before = len(sandbox.writes())

    def by_resource(self) -> Counter[str]:
        return Counter(each.resource.partition("/")[0] for each in self._sandbox.writes()[self._before :])

    def but_leases(self) -> int:
        return sum(count for resource, count in self.by_resource().items() if resource != "leases")
