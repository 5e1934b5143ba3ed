"""Bindings made a second when many nodes report new holders at once, against floor.py's operator."""

import statistics
import time

from benchmarks import bare, objects
from benchmarks.bare import Json
from benchmarks.figures import Figure
from benchmarks.generated import GeneratedNodes
from benchmarks.sightings import Sightings
from benchmarks.stage import Size, staged
from devledger.sandbox.options import Options

_NODES_A_ROUND = 25


async def _round(nodes: GeneratedNodes, idle: list[str], bindings: Sightings) -> float:
    assignments: dict[str, list[Json]] = {}

    async def make_pods(node: str) -> None:
        assignments[node] = [(await nodes.new_pod(node, index))[1] for index in range(objects.GPUS_A_NODE)]

    await bare.for_each([idle.pop() for _ in range(_NODES_A_ROUND)], make_pods)
    pods = [each["pod"] for of_node in assignments.values() for each in of_node]
    started = time.monotonic()
    await bare.for_each(assignments, lambda node: nodes.report(node, objects.holding(assignments[node])))
    return len(pods) / (max(await bindings.of_all(pods, "Bound")) - started)


async def measure(size: Size) -> list[Figure]:
    async with staged(Options(nodes=0)) as stage:
        nodes, bindings, token = GeneratedNodes(stage.admin), Sightings(), stage.token("devledger-operator")
        idle = await nodes.add(10 * _NODES_A_ROUND, busy=False)
        async with stage.admin.watching(bare.BINDINGS, bindings.on_event):
            # The floor's rounds lie on both sides of the operator's, so that a drift favours neither.
            async with stage.floor(token, "operator"):
                floors = [await _round(nodes, idle, bindings) for _ in range(2)]
            await stage.start_operator()
            rates = [await _round(nodes, idle, bindings) for _ in range(5)]
            await stage.stop_operator()
            async with stage.floor(token, "operator"):
                floors += [await _round(nodes, idle, bindings) for _ in range(3)]
    ours, floor = statistics.median(rates), statistics.median(floors)
    value = f"{ours:.0f}/s, {ours / floor:.2f}x"
    return [Figure("Bindings made in a burst, median of 5", value, f"{floor:.0f}/s", ">= 0.9x", ours >= 0.9 * floor)]
