"""`devledger ui` on a real API server, in headless Chromium: a timeline of 10,000 holds, and then a large fleet."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Page

from benchmarks import bare, floor, objects, usage
from benchmarks.failing_fleet import Fleet, Shape
from benchmarks.figures import Figure, milliseconds, percentile, progress
from benchmarks.stage import Size, Stage, staged
from devledger.api import names
from devledger.cluster import kinds
from devledger.sandbox.options import Options
from tests.web import browser

_HOLDS = Shape(nodes=25, holds=152)  # A pod has three cards on average.
_CHANGES = 5
_UNTIL_DRAWN = """async (element, [type, given]) => {
  const started = performance.now();
  if (type === "input") element.value = given;
  element.dispatchEvent(type === "input" ? new Event(type) : new KeyboardEvent(type, given));
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  return (performance.now() - started) / 1000;
}"""


@contextmanager
def _page(stage: Stage) -> Iterator[tuple[Page, str, int]]:
    config = stage.sandbox.environment()["KUBECONFIG"]
    with browser.chromium() as started, browser.tab(started) as page, browser.serving("--kubeconfig", config) as ui:
        page.set_default_timeout(120_000)
        yield page, ui.address, ui.pid


def _seconds_until(page: Page, selector: str, started: float) -> float:
    page.locator(selector).first.wait_for()
    return time.monotonic() - started


def _opening(page: Page, address: str, selector: str) -> str:
    started = time.monotonic()
    page.goto(address)
    return f"{_seconds_until(page, selector, started):.1f} s"


def _response(what: str, page: Page, selector: str, events: list[tuple[str, object]]) -> Figure:
    times = [page.locator(selector).evaluate(_UNTIL_DRAWN, list(event)) for event in events]
    median = statistics.median(times)
    value = f"{milliseconds(median)}, p95 {milliseconds(percentile(times, 0.95))}"
    return Figure(f"{what}, until it is drawn, median", value, "", "< 100 ms", median < 0.1)


def _timeline(stage: Stage) -> list[Figure]:
    keys = [*[{"key": "+"}] * 3, *[{"key": "ArrowLeft", "shiftKey": True}] * 4, *[{"key": "-"}] * 3] * 4
    with _page(stage) as (page, address, _):
        opened = _opening(page, f"{address}#/timeline", ".labels a")
        return [
            Figure(f"Page: a timeline of {page.locator('.heading p').inner_text().partition(':')[0]} opens", opened),
            _response("A step of zoom or pan", page, ".rows canvas", [("keydown", key) for key in keys]),
        ]


def _fleet(stage: Stage, nodes: list[str]) -> list[Figure]:
    with _page(stage) as (page, address, pid):
        figures = [Figure(f"Page: a fleet of {len(nodes):,} nodes opens", _opening(page, address, ".cell"))]
        page.goto("about:blank")
        figures.append(Figure("The same once the server has it", _opening(page, address, ".cell")))
        delays = []
        for node in nodes[-_CHANGES:]:
            broken = [{"op": "replace", "path": "/status/devices/0/health", "value": "Unhealthy"}]
            stage.sandbox.api.patch("deviceinventories", node, broken, subresource="status", how="json")
            delays.append(_seconds_until(page, f"[data-key={node}] .unhealthy", time.monotonic()))
        figures.append(Figure("A fault shows, median", f"{statistics.median(delays):.1f} s"))
        typed: list[tuple[str, object]] = [("input", nodes[-1][:end]) for end in range(len(nodes[-1]) + 1)]
        figures.append(_response("A letter in the filter", page, ".heading input", typed))
        for what, view, selector in (
            ("A card's timeline", f"timeline?device={objects.gpu_row(nodes[0], 0)['id']}", ".portrait"),
            ("A search", f"search?q=train-{nodes[0]}-0", "[aria-label=Holds]"),
            ("The whole fleet's timeline", "timeline", ".labels a"),
        ):
            figures.append(Figure(f"{what} opens", _opening(page, f"{address}#/{view}", selector)))
        return [*figures, Figure("Peak memory of `devledger ui`", f"{usage.peak_mib(pid):.0f} MiB")]


async def measure(size: Size) -> list[Figure]:
    async with staged(Options(nodes=0)) as stage:
        for history in Fleet(_HOLDS, seed=1).histories():
            typed = {"apiVersion": names.API_VERSION, "kind": kinds.HISTORIES.kind, **history.to_json()}
            await stage.admin.send("POST", kinds.HISTORIES.path(), typed)
        figures = await asyncio.to_thread(_timeline, stage)

        async def add(node: str) -> None:
            held = []
            for index in range(objects.GPUS_A_NODE):
                pod = objects.pod(name := f"train-{node}-{index}", node)
                pod["metadata"] |= {"namespace": bare.NAMESPACE, "uid": name}
                held.append(floor.assignment(pod, objects.gpu_row(node, index)))
            await stage.admin.send("POST", bare.INVENTORIES, objects.inventory(node))
            status = {"status": objects.inventory_status(node, held)}
            await stage.admin.send("PATCH", f"{bare.INVENTORIES}/{node}/status", status)

        progress(f"making {size.nodes} busy nodes")
        nodes = [f"gpu-{number:05}" for number in range(size.nodes)]
        await bare.for_each(nodes, add)
        return figures + await asyncio.to_thread(_fleet, stage, nodes)
