"""Runs the scenarios one after another, and prints their figures. A missed target does not make it fail."""

import argparse
import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from benchmarks.bare import BenchmarkError
from benchmarks.figures import Figure, progress, table
from benchmarks.gpu_node import gpu_node
from benchmarks.scenarios import (
    agent,
    archive,
    burst,
    commands,
    dra,
    fleet,
    freshness,
    handlers,
    hardware,
    hotplug,
    input_files,
    latency,
    opaque,
    page,
    page_timeline,
    preemption,
    storm,
    suspects,
    suspects_at_work,
    suspects_memory,
    writes,
)
from benchmarks.stage import Size
from devledger.runtime.process import unwrap_first_error
from devledger.sandbox.errors import SandboxError

# In this order, since the agent is measured before the node has further devices, a history or more pods.
_ON_ONE_NODE = {
    "agent": agent.measure,
    "hotplug": hotplug.measure,
    "writes": writes.measure,
    "freshness": freshness.measure,
}
_ON_A_NEW_NODE = {"hotplug": hotplug.measure_without_pods, "opaque": opaque.measure}
_ON_THEIR_OWN = {
    "latency": latency.measure,
    "burst": burst.measure,
    "handlers": handlers.measure,
    "fleet": fleet.measure,
}
# These run only when they are named.
_ON_A_DRA_NODE = {"dra-pins": dra.measure_pins, "dra-freshness": dra.measure_freshness, "dra-agent": dra.measure_agent}
_NAMED_ON_A_NEW_NODE = {"storm": storm.measure}
_NAMED_ON_THEIR_OWN: dict[str, Callable[[Size], Awaitable[list[Figure]]]] = {
    "dra-fleet": partial(fleet.measure, via_dra=True),
    "preemption": preemption.measure,
    "hardware": hardware.measure,
    "commands": commands.measure,
    "input-files": input_files.measure,
    "input-files-yaml": input_files.measure_yaml,
    "suspects": suspects.measure,
    "suspects-at-work": suspects_at_work.measure,
    "suspects-memory": suspects_memory.measure,
    "page": page.measure,
    "page-timeline": page_timeline.measure,
    "archive-sqlite": lambda size: archive.measure(size.holds, "sqlite"),
    "archive-postgresql": lambda size: archive.measure(size.holds, "postgresql"),
}


async def _run(chosen: Collection[str], size: Size, figures: list[Figure]) -> None:
    for scenarios in (_ON_ONE_NODE, _ON_A_DRA_NODE):
        if scenarios.keys() & chosen:
            async with gpu_node(via_dra=scenarios is _ON_A_DRA_NODE) as shared:
                for name, measure_on in scenarios.items():
                    if name in chosen:
                        progress(name)
                        figures += await measure_on(shared, size)
    for name, measure_on in (_ON_A_NEW_NODE | _NAMED_ON_A_NEW_NODE).items():
        if name in chosen:
            progress(name)
            async with gpu_node() as new:
                figures += await measure_on(new, size)
    on_their_own = _ON_THEIR_OWN | _NAMED_ON_THEIR_OWN
    if "fleet" in chosen and "page" in chosen:
        on_their_own["fleet"] = partial(fleet.measure, afterwards=page.measure_on_fleet)
        del on_their_own["page"]
    for name, measure in on_their_own.items():
        if name in chosen:
            progress(name)
            figures += await measure(size)


def main() -> None:
    names = [*_ON_ONE_NODE | _ON_A_NEW_NODE, *_ON_THEIR_OWN]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--nodes", type=int, default=100, help=f"the fleet's size; the targets are for {fleet.STATED_NODES}"
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=[*names, *_ON_A_DRA_NODE, *_NAMED_ON_A_NEW_NODE, *_NAMED_ON_THEIR_OWN],
        help="a scenario to run; may be repeated. docs/reference/performance.md tells which run only if named",
    )
    parser.add_argument("--idle-minutes", type=int, default=1, help="for how long idle CPU is measured")
    parser.add_argument("--holds", type=int, default=Size.holds, help="the archive's size")
    options = parser.parse_args()
    if not 10_000 <= options.holds <= 100_000_000:
        parser.error("--holds must be from 10000 to 100000000")
    if not 100 <= options.nodes <= 20_000:
        parser.error("--nodes must be from 100 to 20000")
    if not 1 <= options.idle_minutes <= 20:
        parser.error("--idle-minutes must be from 1 to 20")
    figures: list[Figure] = []
    started = time.monotonic()
    try:
        asyncio.run(_run(options.only or names, Size(options.nodes, 60 * options.idle_minutes, options.holds), figures))
    except* (BenchmarkError, SandboxError) as errors:
        print(f"benchmarks: {unwrap_first_error(errors)}", file=sys.stderr)
        sys.exit(1)
    except* KeyboardInterrupt:
        sys.exit(130)
    finally:
        print(table(figures))
        progress(f"took {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
