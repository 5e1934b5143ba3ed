"""A timeline of 10,000 holds in headless Chromium, from the DeviceHistories on a real API server."""

import asyncio
import time

from benchmarks.browser import measure_response, serve_page, wait_until_shown
from benchmarks.failing_fleet import Fleet, Shape
from benchmarks.figures import Figure
from benchmarks.stage import Size, Stage, staged
from devledger.api import names
from devledger.cluster import kinds
from devledger.sandbox.options import Options

_HOLDS = Shape(nodes=25, holds=152)  # A pod has three cards on average.


def _measure_in_browser(stage: Stage) -> list[Figure]:
    keys = [*[{"key": "+"}] * 3, *[{"key": "ArrowLeft", "shiftKey": True}] * 4, *[{"key": "-"}] * 3] * 4
    with serve_page(stage) as (tab, address, _):
        started = time.monotonic()
        tab.goto(f"{address}#/timeline")
        wait_until_shown(tab, ".labels a")
        seconds = time.monotonic() - started
        size, _, _ = tab.locator(".heading p").first.inner_text().partition(":")
        return [
            Figure(f"Page: a timeline of {size} opens", f"{seconds:.1f} s"),
            measure_response("  a step of zoom or pan", tab, ".rows canvas", [("keydown", key) for key in keys]),
        ]


async def measure(_: Size) -> list[Figure]:
    async with staged(Options(nodes=0)) as stage:
        for history in Fleet(_HOLDS, seed=1).histories():
            typed = {"apiVersion": names.API_VERSION, "kind": kinds.HISTORIES.kind, **history.to_json()}
            await stage.admin.send("POST", kinds.HISTORIES.path(), typed)
        return await asyncio.to_thread(_measure_in_browser, stage)
