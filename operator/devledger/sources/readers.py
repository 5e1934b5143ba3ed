"""Keeps the reading of each source current. Each has its own task, so that one that fails or hangs delays no other."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable

from devledger.api import status
from devledger.devices.survey import Reading
from devledger.runtime.process import wait_and_clear
from devledger.sources.host import Host
from devledger.sources.source import Source

# udev, sysfs and a driver may finish a moment after a device's file appears.
SETTLE_SECONDS = 0.5
# Starting a driver can take seconds, and a source that is merely slow should not show as failed.
_FIRST_READING_SECONDS = 15

log = logging.getLogger(__name__)


async def read_source(source: Source, host: Host, last: Reading | None) -> Reading | None:
    """Calls `source.read`, and turns any error into a failed reading, so that one source cannot stop the agent."""
    try:
        return await source.read(host, last)
    except Exception as error:
        log.exception("the source %s has failed", source.name)
        return _build_failed_reading(source, last, f"{type(error).__name__}: {error}")


def _build_failed_reading(source: Source, last: Reading | None, message: str) -> Reading:
    """Returns a reading in the state `Failed` that keeps the last one's devices, marked stale."""
    source_status = status.Source(name=source.name, state=status.SourceState.FAILED, message=message)
    if last is None:
        return Reading(source_status)
    stale_devices = tuple(device.replace_in_row(stale=True) for device in last.devices)
    return dataclasses.replace(last, source=source_status, devices=stale_devices)


class SourceReader:
    """Reads one source periodically, and calls `on_change` whenever its reading differs from the one before."""

    def __init__(self, source: Source, host: Host, last: Reading | None, on_change: Callable[[], None]) -> None:
        self.source = source
        self.reading = last
        """The latest reading. It stays the same object while nothing changes, so that the memo keeps its steps."""
        self._host = host
        self._on_change = on_change
        self._reading_requested = asyncio.Event()
        self._first_reading_done = asyncio.Event()
        self._reading_lock = asyncio.Lock()
        self._read_at = 0.0

    def request_reading(self) -> None:
        """Asks for a reading before the period is over."""
        self._reading_requested.set()

    def is_due_within(self, seconds: float, period_seconds: float) -> bool:
        """Whether the next periodic reading is at most so many seconds away, and has not begun."""
        if self._reading_lock.locked() or not self._read_at:
            return False
        return self._read_at + period_seconds - time.monotonic() <= seconds

    async def wait_for_first_reading(self) -> None:
        """Waits for the first reading. If it takes too long, the source counts as failed until it arrives."""
        if not await wait_and_clear(self._first_reading_done, _FIRST_READING_SECONDS):
            message = f"no answer within {_FIRST_READING_SECONDS}s of the start"
            self._publish(_build_failed_reading(self.source, self.reading, message))

    async def run(self, get_period_seconds: Callable[[], float]) -> None:
        """Runs until it is cancelled. For a source that has no readings, it returns at once."""
        await self.read()
        self._first_reading_done.set()
        while self.reading:
            read_at = self._read_at
            if await wait_and_clear(self._reading_requested, read_at + get_period_seconds() - time.monotonic()):
                await asyncio.sleep(SETTLE_SECONDS)
                self._reading_requested.clear()
            elif self._read_at != read_at:
                continue  # Somebody has had the source read in the meantime.
            await self.read()

    async def read(self) -> None:
        """Takes a reading now. The period starts again after it."""
        async with self._reading_lock:
            reading = await read_source(self.source, self._host, self.reading)
            self._read_at = time.monotonic()
        if reading is not None:
            self._publish(reading)

    def _publish(self, reading: Reading) -> None:
        if reading != self.reading:
            self.reading = reading
            self._on_change()
