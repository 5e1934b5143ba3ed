"""From a new device file to the kubelet's record of it: against a scan every 5 s, and among few and many devices."""

import asyncio
import os
import random
import signal
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from benchmarks import bare, bare_plugin, objects, sightings
from benchmarks.figures import Figure, milliseconds, percentile
from benchmarks.gpu_node import GpuNode
from benchmarks.sightings import Sightings
from benchmarks.stage import Size
from devledger.sandbox.nodes import DEVICE_PLUGIN_DIR

_RESOURCE = "example.com/plug"
_DEVICES = 100
_SCAN_SECONDS = 5
_SCANS = 2
_SOONER = 50
_FIRST_MINOR = 300
_FEW, _MANY = 10, 1000
_AT_ONCE = 20  # With these, a node of 1,000 devices stays within its limit.
_ROUNDS = 5
_GAP_SECONDS = 0.1


@dataclass
class _Plugs:
    shared: GpuNode
    told: Sightings
    count: int = 0
    made_at: dict[str, float] = field(default_factory=dict)

    def draft(self, count: int) -> list[str]:
        """Makes device files where the spec does not look."""
        numbers, self.count = range(self.count, self.count + count), self.count + count
        for number in numbers:
            self.shared.node.add_device(f"/dev/.drafts/plug{number}", _FIRST_MINOR + number)
        return [f"plug{number}" for number in numbers]

    def plug_in(self, name: str) -> None:
        draft, file = self.shared.node.path(f"/dev/.drafts/{name}"), self.shared.node.path(f"/dev/{name}")
        self.made_at[name] = time.monotonic()
        draft.rename(file)

    async def delays(self, names: Sequence[str], seconds: float) -> list[float]:
        """Plugs them in at random moments within that time."""
        started, chance = time.monotonic(), random.Random(0)
        for name, moment in zip(names, sorted(chance.uniform(0, seconds) for _ in names), strict=True):
            await asyncio.sleep(started + moment - time.monotonic())
            self.plug_in(name)
        return [await self.told.of(name, "Offered") - self.made_at[name] for name in names]

    async def among(self, present: int, rounds: int) -> list[float]:
        """Each round plugs a few in beside that many devices, and takes them out. The same ones would be flapping."""
        others = self.draft(present - objects.GPUS_A_NODE - len(self.made_at))
        for name in others:
            self.plug_in(name)
        await self.told.of_all(others, "Offered")
        node, delays = self.shared.node, []
        await self.settled(len(self.made_at))
        for _ in range(rounds):
            names = self.draft(_AT_ONCE)
            delays += await self.delays(names, _AT_ONCE * _GAP_SECONDS)
            for name in names:
                node.path(f"/dev/{name}").unlink()
                del self.made_at[name]
            await self.settled(len(self.made_at))
        return delays

    async def settled(self, files: int) -> None:
        """Until the inventory shows so many files and the operator has handled that, so that rounds are apart."""

        def is_shown() -> bool:
            status = self.shared.stage.sandbox.api.items("deviceinventories")[0]["status"]
            capacity = next((each.get("capacity", 0) for each in status["resources"] if each["name"] == _RESOURCE), 0)
            return capacity == files and status.get("handledSequence") == status["changes"][-1]["sequence"]

        await self.shared.quiet()
        await sightings.until("the inventory to show the devices", is_shown, pause=0.5)
        await self.shared.quiet()


@asynccontextmanager
async def _serving_plugs(shared: GpuNode) -> AsyncIterator[_Plugs]:
    async with sightings.checkpoint(shared.node.path(DEVICE_PLUGIN_DIR)) as told:
        plugs = _Plugs(shared, told)
        shared.serve("plugs", {"name": _RESOURCE, "groups": [{"paths": [{"path": "/dev/plug*"}]}]})
        await plugs.delays(plugs.draft(1), 0)
        yield plugs
    await shared.stage.admin.send("DELETE", f"{bare.PROFILES}/plugs")
    await plugs.settled(0)  # Or the writes for a thousand removals would count as the next scenario's.


async def measure(shared: GpuNode, size: Size) -> list[Figure]:
    scanned = Sightings()

    async def scan() -> None:
        for _ in range(_SCANS):
            await asyncio.sleep(_SCAN_SECONDS)
            for file in shared.node.path("/dev").glob("plug*"):
                scanned.note(file.name, "Found", time.monotonic())

    async with _serving_plugs(shared) as plugs:
        few = await plugs.among(_FEW, _ROUNDS)
        names = plugs.draft(_DEVICES)
        _, delays = await asyncio.gather(scan(), plugs.delays(names, _SCANS * _SCAN_SECONDS - 0.1))
        many = await plugs.among(_MANY, _ROUNDS)
    ours = percentile(delays, 0.99)
    floor = percentile((scanned.at[name, "Found"] - plugs.made_at[name] for name in names), 0.99)
    value, target = f"{milliseconds(ours)}, {floor / ours:.0f}x sooner", f">= {_SOONER}x sooner"
    figures = [
        Figure("Device file to kubelet, p99", value, milliseconds(floor), target, floor >= _SOONER * ours),
        Figure("  median", milliseconds(percentile(delays, 0.5))),
    ]
    for what, share in ((f"  median among {_MANY:,} devices", 0.5), (f"  p99 among {_MANY:,}", 0.99)):
        shown, ratio = _compared(many, few, share)
        figures.append(Figure(what, shown, "", "<= 2x", ratio <= 2))
    return figures


def _compared(many: Sequence[float], few: Sequence[float], share: float) -> tuple[str, float]:
    value, least = percentile(many, share), percentile(few, share)
    return f"{milliseconds(value)}, {value / least:.2f}x {milliseconds(least)} among {_FEW}", value / least


async def _kubelet_alone(shared: GpuNode) -> tuple[list[float], list[float]]:
    """From a signal to a plugin that has its next list ready, to the checkpoint: among few IDs, and among many."""
    node = shared.node
    sizes = [present + more for present in (_FEW, _MANY) for more in range(_AT_ONCE + 1)]
    command = [sys.executable, bare_plugin.__file__, node.inner_path(DEVICE_PLUGIN_DIR), "sizes", *map(str, sizes), "0"]
    async with sightings.checkpoint(node.path(DEVICE_PLUGIN_DIR)) as told:
        plugin, delays = node.spawn("bare-plugin", command), []
        await told.of("bare0", "Offered")
        pid = plugin.status.pid
        assert pid
        for size in sizes[1:]:
            await asyncio.sleep(_GAP_SECONDS)
            sent = time.monotonic()
            os.kill(pid, signal.SIGUSR1)
            delays.append(await told.of(f"bare{size - 1}", "Offered") - sent)
        os.kill(pid, signal.SIGUSR1)
    return delays[:_AT_ONCE], delays[-_AT_ONCE:]


async def measure_without_pods(shared: GpuNode, size: Size) -> list[Figure]:
    floor_few, floor_many = await _kubelet_alone(shared)
    async with _serving_plugs(shared) as plugs:
        few, many = await plugs.among(_FEW, 1), await plugs.among(_MANY, 1)
    what = f"Device file to kubelet on a node without pods, median among {_MANY:,}"
    return [Figure(what, _compared(many, few, 0.5)[0], _compared(floor_many, floor_few, 0.5)[0])]
