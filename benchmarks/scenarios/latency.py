"""From the kubelet's allocation to the binding at a watcher, against floor.py's two halves.

Another plugin serves the GPUs, so that the trigger is the same with and without devledger: the kubelet's checkpoint.
The node is simulated, since containers that start would take the cores from whichever is measured.
"""

import asyncio
from collections.abc import Iterable

from benchmarks import bare, objects, sightings
from benchmarks.figures import Figure, milliseconds, percentile
from benchmarks.gpu_node import install_gpus, wait_for_allocatable
from benchmarks.sightings import GONE, Sightings
from benchmarks.stage import Size, staged
from devledger.sandbox import installation
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR
from devledger.sandbox.options import Options
from tests.support.plugins import DevicePlugin

_SAMPLES = 100
_EARLY = 20  # Each pod leaves an ended assignment for up to a minute, so the later writes are larger on both sides.
_NEIGHBOURS = 4


async def measure(size: Size) -> list[Figure]:
    async with staged(Options(nodes=1, kind="simulated")) as stage:
        sandbox, admin, bindings = stage.sandbox, stage.admin, Sightings()
        node = sandbox.nodes[0]
        directory = node.path(DEVICE_PLUGIN_DIR)
        DevicePlugin(node, objects.GPU, ids=install_gpus(node))  # type: ignore[no-untyped-call]
        installation.start_agent(sandbox.state, sandbox.api, node)
        await stage.start_operator()
        await asyncio.to_thread(node.agent.wait_until_ready)
        await wait_for_allocatable(stage, node, objects.GPU, objects.GPUS_A_NODE)

        async with admin.watching(bare.BINDINGS, bindings.on_event), sightings.checkpoint(directory) as allocations:

            async def start(name: str) -> float:
                pod = await admin.send("POST", bare.PODS, objects.pod(name, node.name))
                return await bindings.of(name, "Bound") - await allocations.of(pod["metadata"]["uid"], "Allocated")

            async def one_at_a_time(names: Iterable[str]) -> list[float]:
                delays = []
                for name in names:
                    delays.append(await start(name))
                    await admin.send("DELETE", f"{bare.PODS}/{name}", gracePeriodSeconds="0")
                    await bindings.of(name, GONE)
                return delays

            first, *_ = [await start(f"neighbour-{number}") for number in range(_NEIGHBOURS)]
            ours = await one_at_a_time(f"ours-{number}" for number in range(_SAMPLES))
            await asyncio.sleep(0.5)  # The agent reports the last pod's end.
            await asyncio.gather(asyncio.to_thread(node.agent.stop), stage.stop_operator())
            async with (
                stage.floor(stage.token("devledger-agent", node.name), "agent", node.name, directory),
                stage.floor(stage.token("devledger-operator"), "operator"),
            ):
                floor = await one_at_a_time(f"floor-{number}" for number in range(_SAMPLES))

    figures = []
    for what, count, share, limit in (
        ("Allocation to binding, median", _SAMPLES, 0.5, 1.5),
        ("  p99", _SAMPLES, 0.99, 2.5),
        (f"  median of the first {_EARLY} pods", _EARLY, 0.5, 1.5),
    ):
        value, least = percentile(ours[:count], share), percentile(floor[:count], share)
        shown = f"{milliseconds(value)}, {value / least:.2f}x"
        figures.append(Figure(what, shown, milliseconds(least), f"<= {limit}x", value <= limit * least))
    return [*figures, Figure("  the first after a start", milliseconds(first))]
