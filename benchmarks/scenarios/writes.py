"""The API writes for one pod's life, alone and in a burst, from the API server's audit log."""

from collections import Counter
from collections.abc import Sequence

from benchmarks import bare
from benchmarks.figures import Figure
from benchmarks.gpu_node import GpuNode
from benchmarks.sightings import GONE
from benchmarks.stage import Size
from benchmarks.usage import Writes

_BURST = 10


async def _live(shared: GpuNode, pods: Sequence[str], *, finish: bool) -> Counter[str]:
    """The pods finish and are deleted later, or are deleted while they run."""
    writes = Writes(shared.stage.sandbox)
    await shared.create(pods, "sleep 1" if finish else "sleep inf")
    if finish:
        await shared.bindings.of_all(pods, "Released")
    else:
        await shared.pods.of_all(pods, "Running")
        await shared.wait_until_verified(pods)
    await bare.for_each(pods, lambda name: shared.stage.admin.send("DELETE", f"{bare.PODS}/{name}"))
    await shared.bindings.of_all(pods, GONE)
    await shared.quiet()
    return writes.by_resource()


async def measure(shared: GpuNode, size: Size) -> list[Figure]:
    await shared.quiet()
    alone = await _live(shared, ["finishes"], finish=True) | await _live(shared, ["is-deleted"], finish=False)
    burst = await _live(shared, [f"burst-{number}" for number in range(_BURST)], finish=True)
    binding, inventory = alone["devicebindings"], alone["deviceinventories"]
    each_binding, each_inventory = burst["devicebindings"] / _BURST, burst["deviceinventories"] / _BURST
    return [
        Figure("Writes for a pod's life: to its binding", str(binding), "", "<= 3", binding <= 3),
        Figure("  to its inventory", str(inventory), "", "<= 3", inventory <= 3),
        Figure(f"  to its binding, in a burst of {_BURST}", f"{each_binding:.1f}", "", "<= 3", each_binding <= 3),
        Figure("  to its inventory, in that burst", f"{each_inventory:.1f}", "", "fewer", each_inventory < inventory),
    ]
