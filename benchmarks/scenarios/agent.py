"""What an agent takes on a node with 8 GPUs and 110 pods, at its default periods.

It is measured idle, and then while every pod works on its GPU and the node has 2,000 more processes.
"""

import asyncio
import sys
import time
from typing import NamedTuple

from benchmarks import bare, crowd, objects, usage
from benchmarks.bare import Json
from benchmarks.figures import Figure, progress
from benchmarks.gpu_node import GpuNode, wait_for_allocatable
from benchmarks.sightings import until
from benchmarks.stage import Size
from tests.support.nvml import Nvml

_PODS = 110
_PROCESSES = 2000
_AWAKE_PROCESSES = 500
_CARD = "example.com/card"
_CARD_FILE = "/dev/sim0"


class _Cost(NamedTuple):
    cpu_share: float
    peak_mib: float
    child: usage.ChildMemory
    writes: int


async def measure(shared: GpuNode, size: Size) -> list[Figure]:
    await shared.fill(_PODS)
    await asyncio.sleep(1)  # The agent saves its state a moment after the last change.
    progress(f"leaving the agent idle for {size.idle_seconds} s")
    idle = await _measure_cost(shared, size)
    how = "as in a pod" if shared.node.real else "with --kubeconfig"
    share = idle.cpu_share
    figures = [
        Figure(f"Agent's peak memory, {how}", f"{idle.peak_mib:.1f} MiB", "", "< 85 MiB", idle.peak_mib < 85),
        Figure("  its NVML child's, while that runs", f"{idle.child.resident_mib:.1f} MiB"),
        Figure("Agent's CPU when idle, with its NVML child", f"{share:.2%}", "", "< 0.5%", share < 0.005),
        Figure("Writes when idle, Leases aside", str(idle.writes), "", "0", idle.writes == 0),
    ]
    if shared.node.real:  # A simulated node has no processes of its own.
        figures += await _measure_among_processes(shared, size)
        await shared.start_agent(in_pod=False)
        restarted_mib = usage.peak_mib(usage.pid_of(shared.node.agent))
        figures.append(Figure("Agent's memory, restarted with --kubeconfig", f"{restarted_mib:.1f} MiB"))
    return figures


async def _measure_cost(shared: GpuNode, size: Size) -> _Cost:
    agent = shared.node.agent
    pid = usage.pid_of(agent)
    writes = usage.Writes(shared.stage.sandbox)
    cpu_share, child = await asyncio.gather(
        usage.idle_share(agent, size.idle_seconds), asyncio.to_thread(usage.watch_children, pid, size.idle_seconds)
    )
    return _Cost(cpu_share, usage.peak_mib(pid), child, writes.but_leases())


async def _measure_among_processes(shared: GpuNode, size: Size) -> list[Figure]:
    """A served device that is no GPU makes the agent look through the descriptors of all processes."""
    node, api = shared.node, shared.stage.sandbox.api

    def list_strangers() -> list[Json]:
        inventory = api.get("deviceinventories", node.name) or {}
        return list(inventory["status"].get("unheldUses", []))

    shared.serve("card", {"name": _CARD, "groups": [{"paths": [{"path": _CARD_FILE}]}]})
    await wait_for_allocatable(shared.stage, node, _CARD, 1)
    _put_pods_to_work(shared)
    progress(f"starting {_PROCESSES} processes")
    command = [sys.executable, "-S", "-P", crowd.__file__, str(_PROCESSES), str(_AWAKE_PROCESSES), _CARD_FILE]
    processes = node.spawn("crowd", command)
    await until("the processes to start", lambda: "ready" in processes.log())
    opened_at = time.monotonic()
    await until("the agent to name the process that has the card open", list_strangers, pause=0.25)
    seconds = time.monotonic() - opened_at
    await shared.quiet()

    progress(f"leaving the agent among them for {size.idle_seconds} s")
    cost = await _measure_cost(shared, size)
    working_pods = [sample for sample in node.agent.metrics("devledger_binding_busy_seconds_total") if sample.value]
    if len(working_pods) != _PODS:
        raise bare.BenchmarkError(f"the agent has seen {len(working_pods)} of the {_PODS} pods work")

    processes.forget()
    _install_idle_gpus(shared)
    api.delete("deviceprofiles", "card")
    await until("the agent to drop that process", lambda: not list_strangers(), pause=0.25)
    await shared.quiet()

    both_mib = cost.peak_mib + cost.child.own_mib
    among = f"Among {_PROCESSES:,} processes"
    return [
        Figure(f"{among}: agent's peak memory", f"{cost.peak_mib:.1f} MiB"),
        Figure("  with what its NVML child adds", f"{both_mib:.1f} MiB", "", "< 90 MiB", both_mib < 90),
        Figure(f"{among}: CPU, with the child", f"{cost.cpu_share:.2%}", "", "< 1%", cost.cpu_share < 0.01),
        Figure(f"{among}: writes, Leases aside", str(cost.writes), "", "0", cost.writes == 0),
        Figure(f"{among}: time to name a stranger", f"{seconds:.0f} s", "", "< 60 s", seconds < 60),
    ]


def _install_idle_gpus(shared: GpuNode) -> Nvml:
    """Puts the same GPUs in place again, with no process on them."""
    return Nvml(shared.node.path("/"), gpus=objects.GPUS_A_NODE)  # type: ignore[no-untyped-call]


def _put_pods_to_work(shared: GpuNode) -> None:
    """Has NVML list the process of each pod as working on the GPU that the pod holds."""
    api = shared.stage.sandbox.api
    pid_by_container = {}
    for line in shared.node.run("ctr", "--namespace=k8s.io", "tasks", "list").splitlines()[1:]:
        container_id, pid_text, *_ = line.split()
        pid_by_container[container_id] = int(pid_text)
    pods = {pod["metadata"]["name"]: pod for pod in api.items("pods", bare.NAMESPACE)}
    nvml = _install_idle_gpus(shared)
    for binding in api.items("devicebindings", bare.NAMESPACE):
        (container,) = pods[binding["metadata"]["name"]]["status"]["containerStatuses"]
        pid = pid_by_container[container["containerID"].partition("://")[2]]
        nvml.use(binding["status"]["devices"][0]["id"], pid, percent=5)  # type: ignore[no-untyped-call]
