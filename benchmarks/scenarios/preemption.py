"""A real node whose GPUs are all taken: how long a pod that has to preempt takes to run, with and without a pin."""

import asyncio
import statistics
import time

from benchmarks import bare, objects
from benchmarks.figures import Figure, progress
from benchmarks.gpu_node import GpuNode, gpu_node
from benchmarks.sightings import until
from benchmarks.stage import Size
from devledger.api import names
from devledger.cluster.kinds import PRIORITY_CLASSES

_TURNS = 8
_MAX_RATIO = 1.5
_PRIORITY_CLASS = "urgent"

_Pin = dict[str, str]


async def _fill(shared: GpuNode) -> None:
    await shared.stage.admin.send(
        "POST", PRIORITY_CLASSES.path(), {"metadata": {"name": _PRIORITY_CLASS}, "value": 1000}
    )
    await asyncio.to_thread(shared.stage.sandbox.wait_for_webhook)
    await shared.fill(objects.GPUS_A_NODE)


async def _time_preemption(shared: GpuNode, name: str, pin: _Pin, turn: int) -> float:
    """Returns the seconds from the pod's creation until it runs. Afterwards the node is full again."""
    # The kubelet notices containers once a second. Starts are spread over that second, or it would hide a cost.
    await asyncio.sleep(turn / _TURNS)
    pod = objects.pod(name, None)
    pod["metadata"]["annotations"] = pin
    pod["spec"]["priorityClassName"] = _PRIORITY_CLASS
    started = time.monotonic()
    await shared.stage.admin.send("POST", bare.PODS, pod)
    seconds = await shared.pods.of(name, "Running") - started

    api = shared.stage.sandbox.api
    api.delete("pods", name, bare.NAMESPACE)
    await until(f"{name} to be gone", lambda: api.get("pods", name, bare.NAMESPACE) is None)
    await shared.create([f"after-{name}"])
    await shared.pods.of(f"after-{name}", "Running")
    await shared.bindings.of(f"after-{name}", "Bound")
    return seconds


def _pin_to_one_gpu(shared: GpuNode, turn: int) -> _Pin:
    return {names.USE_ANNOTATION: shared.uuids[turn % len(shared.uuids)]}


async def measure(size: Size) -> list[Figure]:
    """The scheduler does not preempt for a claim, so DRA is measured against the device plugin's pod without a pin."""
    unpinned, by_selector, by_id, through_dra = [], [], [], []
    any_gpu = {names.SELECT_ANNOTATION: "memory>=1Gi"}
    async with gpu_node(replicas=1) as shared:
        await _fill(shared)
        for turn in range(_TURNS):
            progress(f"preempting through the device plugin, turn {turn + 1} of {_TURNS}")
            unpinned.append(await _time_preemption(shared, f"unpinned-{turn}", {}, turn))
            by_selector.append(await _time_preemption(shared, f"select-{turn}", any_gpu, turn))
            by_id.append(await _time_preemption(shared, f"use-{turn}", _pin_to_one_gpu(shared, turn), turn))
    async with gpu_node(via_dra=True, replicas=1) as shared:
        await _fill(shared)
        progress("preempting through DRA")
        for turn in range(_TURNS):
            through_dra.append(await _time_preemption(shared, f"use-{turn}", _pin_to_one_gpu(shared, turn), turn))

    floor = statistics.mean(unpinned)
    figures = []
    for kind, samples in (("`select`", by_selector), ("`use`", by_id), ("`use` through DRA", through_dra)):
        mean = statistics.mean(samples)
        what = f"A pod with {kind} that preempts, from creation to Running, mean of {_TURNS}"
        ratio = mean / floor
        figures.append(
            Figure(what, f"{mean:.2f} s, {ratio:.2f}x", f"{floor:.2f} s", f"<= {_MAX_RATIO}x", ratio <= _MAX_RATIO)
        )
    return figures
