"""What 10,000 logged Xids a second cost: writes, Events, the agent's resources, and the delay of bindings."""

import asyncio
import statistics
import time

import psutil

from benchmarks import bare, usage
from benchmarks.figures import Figure, milliseconds, progress
from benchmarks.gpu_node import GpuNode
from benchmarks.sightings import checkpoint, until
from benchmarks.stage import Size
from devledger.api.kinds import DeviceBinding, DeviceInventory
from devledger.api.status import Device
from devledger.sandbox.kernel_log import KernelLog
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR

_LINES_PER_SECOND = 10_000
_LINES_PER_WRITE = 200
_APPLICATION_XID = 13  # A hardware error would take the GPUs away from the pods whose bindings are timed.
_HOLDERS = 8
_TIMED_PODS = 20


def _log_storm(log: KernelLog, gpus: list[Device], seconds: float) -> dict[str, int]:
    """Logs Xids for the GPUs in turn, and returns how many each has got."""
    counts = {gpu.id: 0 for gpu in gpus}
    started = time.monotonic()
    for turn in range(int(seconds * _LINES_PER_SECOND / _LINES_PER_WRITE)):
        time.sleep(max(started + turn * _LINES_PER_WRITE / _LINES_PER_SECOND - time.monotonic(), 0))
        gpu = gpus[turn % len(gpus)]
        log.log_xid(gpu, _APPLICATION_XID, repeats=_LINES_PER_WRITE)
        counts[gpu.id] += _LINES_PER_WRITE
    return counts


async def _time_bindings(shared: GpuNode, prefix: str, count: int, seconds: float) -> list[float]:
    """Starts pods evenly over that many seconds, and returns the time from allocation to binding of each."""
    delays = []
    async with checkpoint(shared.node.path(DEVICE_PLUGIN_DIR)) as allocations:
        for number in range(count):
            name = f"{prefix}-{number}"
            await shared.create([name])
            bound_at = await shared.bindings.of(name, "Bound")
            pod = await asyncio.to_thread(shared.stage.sandbox.api.get, "pods", name, bare.NAMESPACE)
            assert pod
            delays.append(bound_at - await allocations.of(pod["metadata"]["uid"], "Allocated"))
            await asyncio.sleep(seconds / count)
    return delays


def _has_counted_all(shared: GpuNode, counts: dict[str, int]) -> bool:
    for pod in shared.running:
        status = DeviceBinding.model_validate(
            shared.stage.sandbox.api.get("devicebindings", pod, bare.NAMESPACE)
        ).status
        if [error.count for error in status.errors] != [counts[status.devices[0].id]]:
            return False
    return True


async def measure(shared: GpuNode, size: Size) -> list[Figure]:
    sandbox, log, seconds = shared.stage.sandbox, shared.node.kernel_log, size.idle_seconds
    await shared.fill(_HOLDERS)
    await shared.quiet()
    gpus = DeviceInventory.model_validate(sandbox.api.get("deviceinventories", shared.node.name)).status.devices

    progress(f"logging {_LINES_PER_SECOND:,} Xids a second for {seconds} s")
    agent = psutil.Process(usage.pid_of(shared.node.agent))
    writes, cpu_before = usage.Writes(sandbox), sum(agent.cpu_times()[:2])
    counts = await asyncio.to_thread(_log_storm, log, gpus, seconds)
    cpu_share = (sum(agent.cpu_times()[:2]) - cpu_before) / seconds
    await until("each holder's binding to count every Xid", lambda: _has_counted_all(shared, counts), pause=1)
    written, peak = writes.by_resource(), usage.peak_mib(agent.pid)

    progress("timing bindings without a storm, and in one")
    # A binding takes longer the more pods a node has. So half of the calm ones come before the storm, and half after.
    calm_delays = await _time_bindings(shared, "before", _TIMED_PODS // 2, seconds / 4)
    storm = asyncio.create_task(asyncio.to_thread(_log_storm, log, gpus, seconds))
    stormy = statistics.median(await _time_bindings(shared, "stormy", _TIMED_PODS, seconds / 2))
    await storm
    calm_delays += await _time_bindings(shared, "after", _TIMED_PODS // 2, seconds / 4)
    calm = statistics.median(calm_delays)

    inventory_writes, events = written["deviceinventories"], written["events"] / _HOLDERS
    max_writes = seconds // 10 + 8  # The pause between two batches doubles until it is 10 s.
    return [
        Figure(
            f"Storm of {sum(counts.values()):,} Xids: writes to the inventory",
            str(inventory_writes),
            target=f"<= {max_writes}",
            met=inventory_writes <= max_writes,
        ),
        Figure("  writes to each holder's binding", f"{written['devicebindings'] / _HOLDERS:.1f}"),
        Figure("  Events on each holder", f"{events:.1f}", "", "1", events == 1),
        Figure("  the agent's CPU", f"{cpu_share:.0%}"),
        Figure("  the agent's peak memory", f"{peak:.1f} MiB", "", "< 85 MiB", peak < 85),
        Figure(
            "  from allocation to binding, median",
            milliseconds(stormy),
            f"{milliseconds(calm)} without it",
            "<= 1.5x",
            stormy <= 1.5 * calm,
        ),
    ]
