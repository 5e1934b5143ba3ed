"""A real node whose GPUs are served through DRA: what a pin costs, how fresh bindings are, and the agent's memory."""

import asyncio
import statistics
import time

from benchmarks import bare, objects, usage
from benchmarks.bare import Json
from benchmarks.figures import Figure
from benchmarks.gpu_node import GpuNode
from benchmarks.scenarios import freshness
from benchmarks.stage import Size
from devledger.api import names
from devledger.cluster.kinds import CLAIMS
from devledger.devices import dra
from devledger.devices.dra_classes import choose_class_name

_PAIRS = 10
_PODS = 110
_CLASS_NAME = choose_class_name(objects.GPU, {})


def _pinned(name: str, device: str) -> Json:
    pod = objects.pod(name, None)
    pod["metadata"]["annotations"] = {names.USE_ANNOTATION: device}
    return pod


async def _with_a_claim(shared: GpuNode, name: str, device: str) -> Json:
    """The claim is made beforehand, which is the quickest that a person could do."""
    selectors = [{"cel": {"expression": f'device.attributes["{dra.DRIVER}"].id == "{device}"'}}]
    request = {"name": "gpu", "exactly": {"deviceClassName": _CLASS_NAME, "selectors": selectors}}
    claim = {"metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}
    await shared.stage.admin.send("POST", CLAIMS.path(bare.NAMESPACE), claim)
    pod = objects.pod(name, None)
    pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    pod["spec"]["containers"][0]["resources"] = {"claims": [{"name": "gpu"}]}
    return pod


async def measure_pins(shared: GpuNode, size: Size) -> list[Figure]:
    async def to_running(pod: Json, turn: int) -> float:
        # The kubelet notices containers once a second. Starts are spread over that second, or it would hide a cost.
        await asyncio.sleep(turn / _PAIRS)
        name, started = pod["metadata"]["name"], time.monotonic()
        await shared.stage.admin.send("POST", bare.PODS, pod)
        shared.running.append(name)
        return await shared.pods.of(name, "Running") - started

    await asyncio.to_thread(shared.stage.sandbox.wait_for_webhook)
    await to_running(await _with_a_claim(shared, "warming", shared.uuids[0]), 0)
    pinned, written = [], []
    for turn in range(_PAIRS):
        device = shared.uuids[turn % len(shared.uuids)]
        pinned.append(await to_running(_pinned(f"pinned-{turn}", device), turn))
        written.append(await to_running(await _with_a_claim(shared, f"written-{turn}", device), turn))
    ours, floor = statistics.mean(pinned), statistics.mean(written)
    what = f"DRA: a pinned pod from creation to Running, mean of {_PAIRS}"
    return [Figure(what, f"{ours:.2f} s, {ours / floor:.2f}x", f"{floor:.2f} s", "<= 1.2x", ours <= 1.2 * floor)]


async def measure_freshness(shared: GpuNode, size: Size) -> list[Figure]:
    await shared.fill(_PODS)
    return freshness.figures(shared, "DRA: bindings seen before their pod is Running")


async def measure_agent(shared: GpuNode, size: Size) -> list[Figure]:
    await shared.fill(_PODS)
    await shared.quiet()
    peak = usage.peak_mib(usage.pid_of(shared.node.agent))
    return [Figure(f"DRA: agent's peak memory, with {_PODS} pods", f"{peak:.1f} MiB", "", "< 85 MiB", peak < 85)]
