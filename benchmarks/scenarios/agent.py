"""What an agent takes on a node with 8 GPUs and 110 pods, at its default periods."""

import asyncio

from benchmarks import usage
from benchmarks.figures import Figure, progress
from benchmarks.gpu_node import GpuNode
from benchmarks.stage import Size

_PODS = 110


async def measure(shared: GpuNode, size: Size) -> list[Figure]:
    agent = shared.node.agent
    await shared.fill(_PODS)
    await asyncio.sleep(1)  # The agent saves its state a moment after the last change.
    progress(f"leaving the agent idle for {size.idle_seconds} s")
    pid, writes = usage.pid_of(agent), usage.Writes(shared.stage.sandbox)
    share, child = await asyncio.gather(
        usage.idle_share(agent, size.idle_seconds), asyncio.to_thread(usage.children_peak_mib, pid, size.idle_seconds)
    )
    peak, written = usage.peak_mib(pid), writes.but_leases()
    how = "as in a pod" if shared.node.real else "with --kubeconfig"
    figures = [
        Figure(f"Agent's peak memory, {how}", f"{peak:.1f} MiB", "", "< 80 MiB", peak < 80),
        Figure("  its NVML child's, while that runs", f"{child:.1f} MiB"),
        Figure("Agent's CPU when idle, with its NVML child", f"{share:.2%}", "", "< 0.5%", share < 0.005),
        Figure("Writes when idle, Leases aside", str(written), "", "0", written == 0),
    ]
    if shared.node.real:
        await shared.start_agent(in_pod=False)
        figures.append(
            Figure("Agent's memory, restarted with --kubeconfig", f"{usage.peak_mib(usage.pid_of(agent)):.1f} MiB")
        )
    return figures
