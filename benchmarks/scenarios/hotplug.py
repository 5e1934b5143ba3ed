"""From a new device file to the kubelet's record of it, against a scan of the same directory every 5 s."""

import asyncio
import random
import time

from benchmarks import sightings
from benchmarks.figures import Figure, milliseconds, percentile
from benchmarks.gpu_node import GpuNode
from benchmarks.sightings import Sightings
from benchmarks.stage import Size
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR

_DEVICES = 100
_SCAN_SECONDS = 5
_SCANS = 2
_FIRST_MINOR = 300


async def measure(shared: GpuNode, size: Size) -> list[Figure]:
    node, scanned, made_at = shared.node, Sightings(), {}
    dev = node.path("/dev")
    drafts = dev / ".drafts"
    for number in range(_DEVICES):
        node.add_device(f"/dev/{drafts.name}/plug{number}", _FIRST_MINOR + number)

    async def scan() -> None:
        for _ in range(_SCANS):
            await asyncio.sleep(_SCAN_SECONDS)
            for file in dev.glob("plug*"):
                scanned.note(file.name, "Found", time.monotonic())

    async def plug_in() -> None:
        started, chance = time.monotonic(), random.Random(0)
        moments = sorted(chance.uniform(0, _SCANS * _SCAN_SECONDS - 0.1) for _ in range(_DEVICES))
        for number, moment in enumerate(moments):
            await asyncio.sleep(started + moment - time.monotonic())
            made_at[name := f"plug{number}"] = time.monotonic()
            (drafts / name).rename(dev / name)

    async with sightings.checkpoint(node.path(DEVICE_PLUGIN_DIR)) as told:
        node.add_device("/dev/plug-first", _FIRST_MINOR + _DEVICES)
        shared.serve("plugs", {"name": "example.com/plug", "groups": [{"paths": [{"path": "/dev/plug*"}]}]})
        await told.of("plug-first", "Offered")
        await asyncio.gather(scan(), plug_in())
        delays = [await told.of(name, "Offered") - at for name, at in made_at.items()]
    ours = percentile(delays, 0.99)
    floor = percentile((scanned.at[name, "Found"] - at for name, at in made_at.items()), 0.99)
    value = f"{milliseconds(ours)}, {floor / ours:.0f}x sooner"
    return [
        Figure("Device file to kubelet, p99", value, milliseconds(floor), ">= 25x sooner", floor >= 25 * ours),
        Figure("  median", milliseconds(percentile(delays, 0.5))),
    ]
