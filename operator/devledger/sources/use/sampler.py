"""Takes one reading of all devices.

NVML's reader and that of the other devices run side by side, and neither blocks the event loop. One that is late is not
interrupted, since a call into a driver cannot be. Its devices count as failed, and it gets no new work until it ends.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from devledger.devices.device import HostDevice
from devledger.devices.use import DeviceUse, Method
from devledger.sources.host import Host
from devledger.sources.use.files import FileReader, build_failures
from devledger.sources.use.nvml import NvmlReader, ShareChild
from devledger.sources.use.targets import find_targets

READING_SECONDS = 15.0

log = logging.getLogger(__name__)


class _Worker:
    """Does one job at a time."""

    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        self._task: asyncio.Task[str | None] | None = None

    async def run(self, job: Callable[[], Awaitable[None]], seconds: float) -> str | None:
        """Waits at most `seconds` for the job, and returns why it is not done, if it is not."""
        if self._task is None or self._task.done():
            self._task = self._tasks.create_task(self._report_errors(job))
            await asyncio.wait([self._task], timeout=seconds)
            if self._task.done():
                return self._task.result()
        return f"the reading did not end within {seconds:g}s"

    async def _report_errors(self, job: Callable[[], Awaitable[None]]) -> str | None:
        """Turns any error into a failed reading, so that an odd answer of a driver cannot stop the agent."""
        try:
            await job()
        except Exception as error:
            log.exception("reading what uses the devices has failed")
            return f"{type(error).__name__}: {error}"
        return None


class Sampler:
    def __init__(self, host: Host, proc: Path, tasks: asyncio.TaskGroup, share_child: ShareChild | None = None) -> None:
        """`tasks` owns the readers' tasks, which may outlast a reading."""
        self.reading_seconds = READING_SECONDS
        self.nvml = NvmlReader(host, proc, share_child)
        self._host = host
        self._files = FileReader(host, proc)
        self._nvml_worker = _Worker(tasks)
        self._file_worker = _Worker(tasks)

    @property
    def needs_polling(self) -> bool:
        """Whether `poll` must be called every few seconds between readings."""
        return self._files.needs_polling

    async def poll(self) -> None:
        await self._file_worker.run(lambda: asyncio.to_thread(self._files.poll), self.reading_seconds)

    async def read(self, devices: Sequence[HostDevice]) -> dict[str, DeviceUse]:
        """Returns the use of the devices, by their `hardware`. Of several with the same, the first is described."""
        targets = await asyncio.to_thread(find_targets, self._host, devices)
        nvml_uses: dict[str, DeviceUse] = {}
        file_uses: dict[str, DeviceUse] = {}

        async def read_files() -> None:
            file_uses.update(await asyncio.to_thread(self._files.read, targets))

        nvml_failure, file_failure = await asyncio.gather(
            self._nvml_worker.run(lambda: self.nvml.read(targets.nvml, nvml_uses), self.reading_seconds),
            self._file_worker.run(read_files, self.reading_seconds),
        )
        uses = build_failures(targets, file_failure) if file_failure else dict(file_uses)
        for hardware in targets.nvml:
            uses[hardware] = nvml_uses.get(hardware) or DeviceUse(Method.NVML, failure=nvml_failure)
        for hardware, gpu in targets.aliases.items():
            if gpu in uses:
                uses[hardware] = uses[gpu]
        return uses
