"""`devledger ui` on a large fleet with the archive, in headless Chromium: its first opening, search and memory."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Sequence
from datetime import timedelta
from urllib.parse import urlencode

from playwright.sync_api import Error as BrowserError
from playwright.sync_api import Page

from benchmarks import bare, floor, objects, usage
from benchmarks.bare import BenchmarkError, Json
from benchmarks.browser import measure_response, serve_page, wait_until_shown
from benchmarks.figures import Figure, progress
from benchmarks.scenarios.fleet import judge_at_full_size
from benchmarks.stage import Size, Stage, staged
from devledger.api import names
from devledger.api.kinds import DeviceHistory
from devledger.api.model import Metadata, format_time, now
from devledger.api.status import Assignment
from devledger.cluster import kinds
from devledger.history.buffer import with_holds
from devledger.sandbox.options import Options

_OPENINGS = 3
_FAULTS = 5
_COPY_PATIENCE_SECONDS = 1800
_MEMORY_TARGET_MIB = 300
_HOLD_TABLE = "[aria-label=Holds]"


def _build_assignment(job: str, node: str, index: int) -> Json:
    name = f"{job}-{node}-{index}"
    pod = {"metadata": {"name": name, "namespace": bare.NAMESPACE, "uid": name}}
    details = {"owner": f"Job/{job}-{node}", "labels": {"app": job}, "podCreatedAt": format_time(now() - timedelta(1))}
    return floor.assignment(pod, objects.gpu_row(node, index)) | details


async def _add_inventory(stage: Stage, node: str) -> None:
    running = [_build_assignment("train", node, index) for index in range(objects.GPUS_A_NODE)]
    await stage.admin.send("POST", bare.INVENTORIES, objects.inventory(node))
    status = {"status": objects.inventory_status(node, running)}
    await stage.admin.send("PATCH", f"{bare.INVENTORIES}/{node}/status", status)


async def _add_history(stage: Stage, node: str) -> None:
    """The history has one failed pod, which is older than all running ones."""
    ending = {
        "startedAt": now() - timedelta(hours=3),
        "endedAt": now() - timedelta(hours=2),
        "outcome": "Failed: Error, exit code 1",
        "endedBy": "Workload",
        "exitCode": 1,
        "failed": True,
    }
    hold = Assignment.model_validate(_build_assignment("eval", node, 0) | ending)
    empty = DeviceHistory(metadata=Metadata(name=node), complete_since=now() - timedelta(1), copied_labels=["app"])
    history = with_holds(empty, [hold]).to_json()
    typed = {"apiVersion": names.API_VERSION, "kind": kinds.HISTORIES.kind, **history}
    await stage.admin.send("POST", kinds.HISTORIES.path(), typed)


async def _wait_until_copied(stage: Stage) -> None:
    """Copying a large fleet takes minutes, which is longer than `until` waits."""
    for _ in range(_COPY_PATIENCE_SECONDS):
        coverage = await stage.admin.send("GET", kinds.ARCHIVE_GAPS.path(), fieldSelector="node=none")
        if not coverage["behind"]:
            return
        await asyncio.sleep(1)
    raise BenchmarkError(f"the archive has not copied the fleet within {_COPY_PATIENCE_SECONDS} s")


def _time_opening(tab: Page, address: str, selector: str) -> float:
    started = time.monotonic()
    tab.goto(address, wait_until="domcontentloaded")
    wait_until_shown(tab, selector)
    return time.monotonic() - started


def _time_first_opening(stage: Stage) -> float:
    """The page draws its first cell only once it has the whole fleet."""
    with serve_page(stage) as (tab, address, _):
        return _time_opening(tab, address, ".cell")


async def _measure_first_opening(stage: Stage, node_count: int) -> Figure:
    floors = []
    openings = []
    for _ in range(_OPENINGS):
        started = time.monotonic()
        await stage.admin.count(bare.INVENTORIES)
        floors.append(time.monotonic() - started)
        openings.append(await asyncio.to_thread(_time_first_opening, stage))
        progress(f"listed in {floors[-1]:.1f} s; the page opened in {openings[-1]:.1f} s")
    opening, listing = statistics.median(openings), statistics.median(floors)
    return Figure(
        f"Page: a fleet of {node_count:,} nodes first opens",
        f"{opening:.1f} s, {opening / listing:.2f}x",
        f"{listing:.1f} s",
        *judge_at_full_size(node_count, "<= 1.5x", opening <= 1.5 * listing),
    )


def _time_view(tab: Page, address: str, view: str, params: dict[str, str], selector: str) -> float:
    """Goes there from the Fleet view, so that nothing of the previous answer can match the selector."""
    _time_opening(tab, f"{address}#/fleet", ".cell")
    return _time_opening(tab, f"{address}#/{view}?{urlencode(params)}", f"body:not(:has(.tally)) {selector}")


def _measure_searches(tab: Page, address: str, node: str) -> Figure:
    card = objects.gpu_row(node, 1)
    searches = {
        "a pod": (f"eval-{node}-0", _HOLD_TABLE),
        "NAMESPACE/POD": (f"{bare.NAMESPACE}/train-{node}-1", _HOLD_TABLE),
        "a Job": (f"job/eval-{node}", _HOLD_TABLE),
        "a node": (node, _HOLD_TABLE),
        "a namespace": (bare.NAMESPACE, _HOLD_TABLE),
        "a short ID": (card["id"][:12], _HOLD_TABLE),
        "a serial number": (card["serial"], _HOLD_TABLE),
        "NODE/PATH": (node + card["paths"][0], _HOLD_TABLE),
        "a path that every node has": (card["paths"][0], "[aria-label=Devices]"),
        "a part of a name": ("rain-gpu", _HOLD_TABLE),
        "an unknown name": ("no-such-name", ".blank:not(.loading)"),
    }
    seconds_by_kind = {}
    for kind, (text, selector) in searches.items():
        seconds_by_kind[kind] = _time_view(tab, address, "search", {"q": text}, selector)
        progress(f"searched for {kind} in {seconds_by_kind[kind]:.2f} s")
    slowest_kind = max(seconds_by_kind, key=seconds_by_kind.__getitem__)
    slowest = seconds_by_kind[slowest_kind]
    value = f"{slowest:.2f} s ({slowest_kind}), median {statistics.median(seconds_by_kind.values()):.2f} s"
    return Figure(f"  the slowest of {len(searches)} kinds of search", value, "", "< 1 s", slowest < 1)


def _measure_other_views(tab: Page, address: str, node: str) -> list[Figure]:
    short_id = objects.gpu_row(node, 0)["id"][:12]
    views = {
        "a device's page": ("device", {"name": short_id}, ".source"),
        "a device's timeline": ("timeline", {"device": short_id}, ".labels a"),
        "why a pod failed": ("why", {"namespace": bare.NAMESPACE, "name": f"eval-{node}-0"}, ".source"),
        "usage": ("usage", {}, "main table"),
        "suspects": ("suspects", {}, ".source"),
        "the whole fleet's timeline": ("timeline", {}, ".labels a"),
    }
    figures = []
    for what, (view, params, selector) in views.items():
        try:
            seconds = _time_view(tab, address, view, params, selector)
            figures.append(Figure(f"  opening {what}", f"{seconds:.1f} s"))
        except BrowserError as error:  # The other figures have taken minutes to get, and are still valid.
            progress(f"{what} did not open: {error.message}")
            figures.append(Figure(f"  opening {what}", "failed", met=False))
    return figures


def _measure_faults(stage: Stage, tab: Page, nodes: Sequence[str]) -> Figure:
    delays = []
    for node in nodes:
        broken = [{"op": "replace", "path": "/status/devices/0/health", "value": "Unhealthy"}]
        stage.sandbox.api.patch("deviceinventories", node, broken, subresource="status", how="json")
        started = time.monotonic()
        wait_until_shown(tab, f"[data-key={node}] .unhealthy")
        delays.append(time.monotonic() - started)
    return Figure("  a fault shows, median", f"{statistics.median(delays):.1f} s")


def _measure_session(stage: Stage, nodes: Sequence[str]) -> list[Figure]:
    """Visits every view in one run of `devledger ui`, so that its peak memory covers them all."""
    node = nodes[len(nodes) // 2 + 1]
    with serve_page(stage) as (tab, address, pid):
        _time_opening(tab, address, ".cell")
        opened_mib = usage.peak_mib(pid)
        tab.goto("about:blank")
        figures = [Figure("  it opens once the server has it", f"{_time_opening(tab, address, '.cell'):.1f} s")]
        typed: list[tuple[str, object]] = [("input", node[:end]) for end in range(len(node) + 1)]
        figures.append(measure_response("  a letter in the filter", tab, ".heading input", typed))
        figures.append(_measure_searches(tab, address, node))
        figures += _measure_other_views(tab, address, node)
        _time_opening(tab, f"{address}#/fleet", ".cell")
        figures.append(_measure_faults(stage, tab, nodes[:_FAULTS]))
        peak = usage.peak_mib(pid)
    value = f"{peak:.0f} MiB ({opened_mib:.0f} MiB once it is open)"
    target = f"< {_MEMORY_TARGET_MIB} MiB"
    return [*figures, Figure("  peak memory of `devledger ui`", value, "", target, peak < _MEMORY_TARGET_MIB)]


async def measure_on_fleet(stage: Stage, nodes: Sequence[str]) -> list[Figure]:
    """Adds histories and the archive to a cluster whose nodes have inventories with a pod on each GPU."""
    progress("adding the histories, and copying the fleet into the archive")
    await stage.admin.send("DELETE", kinds.HISTORIES.path())  # The operator has made one for each node with a cordon.
    await bare.for_each(nodes, lambda node: _add_history(stage, node))
    with tempfile.TemporaryDirectory(prefix="devledger-archive-") as folder:
        await asyncio.to_thread(stage.sandbox.start_archive, f"--database-url=sqlite:///{folder}/archive.db")
        await _wait_until_copied(stage)
        opening = await _measure_first_opening(stage, len(nodes))
        return [opening, *await asyncio.to_thread(_measure_session, stage, nodes)]


async def measure(size: Size) -> list[Figure]:
    async with staged(Options(nodes=0)) as stage:
        progress(f"making {size.nodes:,} busy nodes")
        nodes = [f"gpu-{number:05}" for number in range(size.nodes)]
        await bare.for_each(nodes, lambda node: _add_inventory(stage, node))
        return await measure_on_fleet(stage, nodes)
