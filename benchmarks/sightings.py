"""When things were first seen: objects by a watcher, and entries in the kubelet's checkpoint."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import orjson
from asyncinotify import Inotify, Mask

from benchmarks.bare import BenchmarkError, Json
from devledger.kubelet.checkpoint import FILE_NAME

_PATIENCE_SECONDS = 240
GONE = "Gone"


class Sightings:
    """Times by name and state. An object's states are its phases, and `GONE`."""

    def __init__(self) -> None:
        self.at: dict[tuple[str, str], float] = {}
        self._news = asyncio.Event()

    def note(self, name: str, state: str, moment: float) -> None:
        self.at.setdefault((name, state), moment)
        self._news.set()

    def on_event(self, change: str, obj: Json) -> None:
        self.note(obj["metadata"]["name"], GONE if change == "DELETED" else obj["status"]["phase"], time.monotonic())

    async def of(self, name: str, state: str) -> float:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while (name, state) not in self.at:
                    self._news.clear()
                    await self._news.wait()
        except TimeoutError:
            raise BenchmarkError(f"{name} was not {state} within {_PATIENCE_SECONDS} s") from None
        return self.at[name, state]

    async def of_all(self, names: Iterable[str], state: str) -> list[float]:
        return [await self.of(name, state) for name in names]


@asynccontextmanager
async def checkpoint(directory: Path) -> AsyncIterator[Sightings]:
    """A pod's UID is `Allocated`, and a kubelet ID `Offered`, once a checkpoint that has it is in place."""
    seen = Sightings()

    async def follow(inotify: Inotify) -> None:
        async for event in inotify:
            if str(event.name) == FILE_NAME:
                moment = time.monotonic()
                data = orjson.loads((directory / FILE_NAME).read_bytes())["Data"]
                for entry in data["PodDeviceEntries"] or ():
                    seen.note(entry["PodUID"], "Allocated", moment)
                for ids in data["RegisteredDevices"].values():
                    for each in ids or ():
                        seen.note(each, "Offered", moment)

    with Inotify() as inotify:
        inotify.add_watch(directory, Mask.MOVED_TO)
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(follow(inotify))
            yield seen
            following.cancel()


async def until(what: str, holds: Callable[[], object], pause: float = 0.05) -> None:
    """For what no watch tells of. `holds` may block, and may find nobody listening yet."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            if await asyncio.to_thread(holds):
                return
        except ConnectionError:
            pass
        await asyncio.sleep(pause)
    raise BenchmarkError(f"waited {_PATIENCE_SECONDS} s for {what}")
