"""The operator in a fleet that grows tenfold. Every GPU has a pod and a binding, and every Lease is renewed.

It has ten handlers throughout. Beside another plugin, one node in 25 also has a cordon with a blocker pod.
"""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence

from benchmarks import bare, cordons, objects, usage
from benchmarks.bare import BenchmarkError
from benchmarks.figures import Figure, milliseconds, progress
from benchmarks.generated import GeneratedNodes
from benchmarks.scenarios.handlers import add_handler, receiving
from benchmarks.sightings import Sightings, until
from benchmarks.stage import WITH_DRA, Size, Stage, staged
from devledger.api import names
from devledger.api.model import format_time, now
from devledger.sandbox.options import Options

_IDLE_FROM_NODES = 1000  # A smaller fleet says nothing about the target, and a sweep takes a minute to come.
STATED_NODES = 5000
"""The size for which the targets are stated."""
_GROWTH = 10
_CHANGES = 50
_NODES_PER_CORDON = 25
_HANDLERS = [f"handler-{number}" for number in range(10)]
_QUIET_LOOKS = 25  # A page that follows a shorter pause belongs to a sweep that is under way.

FleetScenario = Callable[[Stage, Sequence[str]], Awaitable[list[Figure]]]
"""Measures something on a cluster that has a busy node of each of the names."""


def judge_at_full_size(nodes: int, target: str, met: bool) -> tuple[str, bool | None]:
    """No verdict where a small fleet shows only fixed costs: Python's start, or one page of a list."""
    return (target, met) if nodes >= STATED_NODES else (f"{target} at {STATED_NODES:,}", None)


async def _one_change(stage: Stage, nodes: GeneratedNodes, index: int) -> tuple[float, float]:
    """The median time from a node's report, that one pod has ended and another has its GPU, to the new binding.

    The second figure is the report's own request, in which the operator has no part.
    """
    bindings, delays, requests = Sightings(), [], []
    async with stage.admin.watching(bare.BINDINGS, bindings.on_event):
        for node in nodes.names[:: max(1, len(nodes.names) // _CHANGES)]:
            assignments = (await stage.admin.send("GET", f"{bare.INVENTORIES}/{node}"))["status"]["assignments"]
            _, new = await nodes.new_pod(node, index, "next")
            assignments[index]["endedAt"] = new["startedAt"]
            started = time.monotonic()
            await nodes.report(node, objects.holding([*assignments, new]))
            requests.append(time.monotonic() - started)
            delays.append(await bindings.of(new["pod"], "Bound") - started)
            await bindings.of(assignments[index]["pod"], "Released")
    return statistics.median(delays), statistics.median(requests)


async def _add_handlers(stage: Stage, url: str) -> None:
    """Each has a selector, a Secret to read, and beside its webhook a cordon that no change here calls for."""
    api, home = stage.sandbox.api, names.DEFAULT_NAMESPACE
    urls = {name: f"{url}/{name}" for name in _HANDLERS}
    api.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "urls"}, "stringData": urls}, home)
    for name in _HANDLERS:
        webhook = {"urlFrom": {"secretKeyRef": {"name": "urls", "key": name}}}
        await add_handler(stage.admin, name, {"select": "type=gpu", "webhook": webhook, "cordon": True})
    await until("the handlers' statuses", lambda: all("status" in each for each in api.items("devicehandlers", home)))


async def _tell_handlers(admin: bare.Bare, among: Sequence[str], heard: Sightings) -> float:
    """The time until every handler has heard of a change on each of these nodes."""
    gpus = {node: objects.gpu_row(node, 0)["id"] for node in among}
    change = {"sequence": 1, "time": format_time(now()), "type": "DeviceChanged", "message": "its firmware is new"}

    async def report(node: str) -> None:
        changes = [change | {"device": gpus[node], "resource": objects.GPU}]
        await admin.send("PATCH", f"{bare.INVENTORIES}/{node}/status", {"status": {"changes": changes}})

    started = time.monotonic()
    await bare.for_each(among, report)
    arrivals = await heard.of_all((f"{gpu}/{name}" for gpu in gpus.values() for name in _HANDLERS), "DeviceChanged")
    return max(arrivals) - started


async def _list_everything(stage: Stage, nodes: int) -> float:
    sandbox, token = stage.sandbox, stage.token("devledger-operator")
    started = time.monotonic()
    async with bare.connect(sandbox.server, sandbox.authority, token) as client:
        counts = await asyncio.gather(
            *map(client.count, (bare.NODES, bare.INVENTORIES, bare.ALL_BINDINGS, bare.LEASES))
        )
    if min(counts) < nodes:
        raise BenchmarkError(f"the floor listed only {counts} objects")
    return time.monotonic() - started


async def _restarts(stage: Stage, nodes: int) -> list[Figure]:
    """Leaves the operator running."""
    writes, floors, starts, peaks = usage.Writes(stage.sandbox), [], [], []
    for _ in range(3 if nodes >= STATED_NODES else 1):
        await stage.stop_operator()
        floors.append(await _list_everything(stage, nodes))
        starts.append(await stage.start_operator())
        peaks.append(usage.peak_mib(usage.pid_of(stage.operator)))
        progress(f"listed in {floors[-1]:.1f} s; the operator was ready in {starts[-1]:.1f} s, in {peaks[-1]:.0f} MiB")
    ours, floor, written = statistics.median(starts), statistics.median(floors), writes.but_leases()
    target, met = judge_at_full_size(nodes, "<= 1.5x", ours <= 1.5 * floor)
    return [
        Figure("  ready after a start", f"{ours:.1f} s, {ours / floor:.2f}x", f"{floor:.1f} s", target, met),
        Figure("  writes by a restart, its Lease aside", str(written), "", "0", written == 0),
    ]


async def _next_sweep(stage: Stage) -> None:
    """Returns as one begins. Sweeps are a little over a minute apart, so any other minute might hold none."""

    def pages() -> float:
        return stage.operator.metric("devledger_api_requests_total", verb="list", resource="deviceinventories")

    seen = [pages()]

    def begins() -> bool:
        seen.append(pages())
        return len(seen) > _QUIET_LOOKS and seen[-_QUIET_LOOKS] == seen[-2] < seen[-1]

    await until("a sweep to begin", begins, pause=0.2)


async def _first_pin(stage: Stage, node: str) -> float:
    """The time until a pod that is pinned to a busy GPU is told why it waits. It makes the operator read every node."""
    pod, bindings = objects.pod("pinned", None), Sightings()
    pod["metadata"]["annotations"] = {names.USE_ANNOTATION: objects.gpu_row(node, 0)["id"]}
    await asyncio.to_thread(stage.sandbox.wait_for_webhook)
    async with stage.admin.watching(bare.BINDINGS, bindings.on_event):
        started = time.monotonic()
        await stage.admin.send("POST", bare.PODS, pod)
        return await bindings.of("pinned", "Pending") - started


async def measure(size: Size, *, via_dra: bool = False, afterwards: FleetScenario | None = None) -> list[Figure]:
    """`afterwards` runs on the same cluster once the operator has stopped, which saves making the fleet again."""
    few = size.nodes // _GROWTH
    options = Options(nodes=0, feature_gates=WITH_DRA if via_dra else {})
    async with staged(options) as stage, receiving() as (url, heard), asyncio.TaskGroup() as tasks:
        nodes = GeneratedNodes(stage.admin, via_dra=via_dra)

        def peak() -> float:
            return usage.peak_mib(usage.pid_of(stage.operator))

        await stage.start_operator()
        empty = peak()
        await _add_handlers(stage, url)
        await stage.stop_operator()

        progress(f"loading {few:,} nodes")
        await nodes.add(few, busy=True)
        alive = tasks.create_task(nodes.keep_alive())
        await stage.start_operator()
        (change_in_few, report_in_few), peak_in_few = await _one_change(stage, nodes, 0), peak()
        await stage.stop_operator()

        progress(f"growing to {size.nodes:,} nodes")
        await nodes.add(size.nodes - few, busy=True)
        cordon_count = 0 if via_dra else size.nodes // _NODES_PER_CORDON
        if cordon_count:
            progress(f"cordoning a GPU on each of {cordon_count:,} nodes")
            await cordons.add_cordons(stage, nodes, nodes.names[few : few + cordon_count])
            await stage.start_operator()
            await cordons.wait_until_in_force(stage)
        restarts = await _restarts(stage, size.nodes)
        change, report = await _one_change(stage, nodes, 1)
        idle = []
        if size.nodes >= _IDLE_FROM_NODES:
            progress(f"leaving the operator idle for {size.idle_seconds} s")
            await _next_sweep(stage)
            writes = usage.Writes(stage.sandbox)
            share, written = await usage.idle_share(stage.operator, size.idle_seconds), writes.but_leases()
            idle.append(Figure("  its CPU when idle", f"{share:.2%}", "", "< 3%", share < 0.03))
            idle.append(Figure("  its writes when idle, its Lease aside", str(written), "", "0", written == 0))
        most = peak()
        pin, with_pin = await _first_pin(stage, nodes.names[-1]), peak()
        told, with_changes = await _tell_handlers(stage.admin, nodes.names[:few], heard), peak()
        alive.cancel()
        further_figures = []
        if afterwards:
            await stage.stop_operator()
            further_figures = await afterwards(stage, nodes.names)

    slowing, swelling = change / change_in_few, (most - empty) / (peak_in_few - empty)
    bindings = size.nodes * objects.GPUS_A_NODE
    return [
        Figure(
            f"{size.nodes:,} nodes{' on DRA' * via_dra}, {bindings:,} bindings, {len(_HANDLERS)} handlers, "
            f"{cordon_count} cordons: peak",
            f"{most:.0f} MiB",
            "",
            "< 250 MiB",
            most < 250,
        ),
        *idle,
        *restarts,
        Figure("  its first answer to a pinned pod", f"{pin:.2f} s", "", "< 2 s", pin < 2),
        Figure("  its peak after that", f"{with_pin:.0f} MiB", "", "< 250 MiB", with_pin < 250),
        Figure(f"  telling every handler of a change on {few:,} nodes", f"{told:.1f} s"),
        Figure("  its peak after that", f"{with_changes:.0f} MiB", "", "< 250 MiB", with_changes < 250),
        Figure(
            f"From {few:,} to {size.nodes:,} nodes: one change",
            f"{milliseconds(change)}, {slowing:.2f}x",
            milliseconds(change_in_few),
            "<= 1.5x",
            slowing <= 1.5,
        ),
        Figure(
            "  of that, the node's own request",
            f"{milliseconds(report)}, {report / report_in_few:.2f}x",
            milliseconds(report_in_few),
        ),
        Figure(
            f"  memory above an empty cluster's {empty:.0f} MiB",
            f"{most - empty:.0f} MiB, {swelling:.1f}x",
            f"{peak_in_few - empty:.0f} MiB",
            *judge_at_full_size(size.nodes, f"<= {_GROWTH}x", swelling <= size.nodes / few),
        ),
        *further_figures,
    ]
