"""Follows the kernel log, and hands its errors to the node loop in batches.

The first error after a quiet time goes out at once. While errors keep coming, the pause between batches doubles up to a
limit, so a storm causes few steps and few writes. Two things cut a pause short: a hardware error that the storm has not
had yet, and the end of a hold, which must have its errors before the history records it.

The log is read in short slices, so that other tasks never wait long. `run` ends when it is cancelled.
"""

import asyncio
import math
import time
from pathlib import Path

from devledger.agent.observers.inbox import Inbox
from devledger.agent.settings import AgentSettings
from devledger.api.status import SourceState
from devledger.devices.logged_errors import ErrorKind, LogStatus, Place
from devledger.devices.processes import Cgroup
from devledger.ledger.observations import ErrorsLogged
from devledger.runtime.process import wait_and_clear
from devledger.sources.kernel_log.collector import Clocks, Collector
from devledger.sources.kernel_log.file import LogFile
from devledger.sources.processes.table import ProcessTable

SOURCE_NAME = "kernelLog"

_SHORTEST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10
_STORM_OVER_SECONDS = 2 * _LONGEST_PAUSE_SECONDS
# A log without errors moves the cursor too. It is passed on this often, since each time the state file is written.
_CURSOR_SECONDS = 60
# The log is read at least this often. That bounds the error in a record's time, and a regular file wakes nobody.
_POLL_SECONDS = 0.5
_GATHER_SECONDS = 0.01  # Waking for each record of a storm would cost far more than parsing it.
_REOPEN_SECONDS = 5
_SLICE_SECONDS = 0.001
_DRAIN_SECONDS = 0.05
_REPLAY_SECONDS = 5


def _read_clocks() -> Clocks:
    return Clocks(time.time(), time.monotonic())


class KernelLogObserver:
    def __init__(self, options: AgentSettings, saved: LogStatus, boot_id: str, inbox: Inbox) -> None:
        self._is_off = options.kernel_log == ""
        self._is_default = options.kernel_log is None
        self._path = Path(options.kernel_log or options.host_root / "dev/kmsg")
        self._inbox = inbox
        self._processes = ProcessTable(options.proc)
        self._collector = Collector(saved.cursor, boot_id, _read_clocks(), self._find_cgroup)
        self._file: LogFile | None = None
        self._status = LogStatus(saved.cursor)
        self._started = asyncio.Event()
        self._delivered_at = -math.inf
        self._errors_delivered_at = -math.inf
        self._pause_seconds = 0.0
        self._hardware_errors_in_storm: set[tuple[ErrorKind, Place]] = set()

    def _find_cgroup(self, pid: int) -> Cgroup | None:
        """The log has the host's PIDs, which mean other processes in any other PID namespace."""
        process = self._processes.read(pid) if self._processes.can_see_host() else None
        return process.cgroup if process else None

    def observe(self, *, drain: bool) -> LogStatus:
        """Returns the status that goes with the errors in the inbox. With `drain`, those are all that were logged.

        The first call reads what was logged while no agent ran, so that the first step has it.
        """
        if not self._started.is_set():
            self._started.set()
            self._open()
        elif drain and self._file:
            self._read(_DRAIN_SECONDS)
            if self._collector.has_entries:
                self._deliver()
        return self._status

    async def run(self) -> None:
        await self._started.wait()
        try:
            while not self._is_off:
                if self._file is None:
                    await asyncio.sleep(_REOPEN_SECONDS)
                    self._open()
                    continue
                is_drained = self._read(_SLICE_SECONDS)
                if self._is_batch_due():
                    self._deliver()
                await (self._wait_for_records() if is_drained else asyncio.sleep(0))
        finally:
            self._close()

    async def _wait_for_records(self) -> None:
        file = self._file
        if file is None or not file.can_be_awaited:
            await asyncio.sleep(_POLL_SECONDS)
            return
        readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(file.descriptor, readable.set)
        try:
            has_records = await wait_and_clear(readable, _POLL_SECONDS)
        finally:
            if self._file is file:  # Otherwise `_close` has removed the reader.
                asyncio.get_running_loop().remove_reader(file.descriptor)
        if has_records:
            await asyncio.sleep(_GATHER_SECONDS)

    def _open(self) -> None:
        if self._is_off:
            return
        try:
            self._file = LogFile(self._path)
        except OSError as error:
            self._report_failure(error)
            return
        self._collector.begin_replay()
        self._read(_REPLAY_SECONDS)
        if self._file:
            self._inbox.report_source(SOURCE_NAME, None, otherwise=SourceState.READY)
            self._deliver()

    def _close(self) -> None:
        if self._file:
            asyncio.get_running_loop().remove_reader(self._file.descriptor)
            self._file.close()
            self._file = None

    def _read(self, max_seconds: float) -> bool:
        """Reads until the log has no more records, or the time is up. Returns False in the second case."""
        assert self._file
        deadline = time.monotonic() + max_seconds
        try:
            while True:
                before_read = time.monotonic()
                if before_read > deadline:
                    return False
                records = self._file.read_records()
                if records is None:
                    break
                self._collector.add(records, _read_clocks())
            if self._file.was_replaced():
                self._close()
                self._file = LogFile(self._path)
                return False
            self._collector.mark_drained(before_read)
        except OSError as error:
            self._close()
            self._deliver()
            self._report_failure(error)
        return True

    def _report_failure(self, error: OSError) -> None:
        if self._is_default and isinstance(error, FileNotFoundError):
            self._inbox.report_source(SOURCE_NAME, None, otherwise=SourceState.ABSENT)
            return
        message = (
            f"{self._path}: {error.strerror}; errors of devices go unseen. Let the agent read the log, "
            "or turn it off with the chart's agent.kernelLog=false"
        )
        self._inbox.report_source(SOURCE_NAME, message)

    def _is_batch_due(self) -> bool:
        collector = self._collector
        now = time.monotonic()
        if collector.has_entries:
            has_new_hardware_error = not collector.hardware_errors <= self._hardware_errors_in_storm
            pause = min(self._pause_seconds, _SHORTEST_PAUSE_SECONDS) if has_new_hardware_error else self._pause_seconds
            return now - self._errors_delivered_at >= pause
        delivered, cursor = self._status.cursor, collector.cursor
        if delivered is None or cursor.sequence == delivered.sequence:
            return False
        has_lost_records = cursor.complete_since != delivered.complete_since
        return now - self._delivered_at >= (_LONGEST_PAUSE_SECONDS if has_lost_records else _CURSOR_SECONDS)

    def _deliver(self) -> None:
        """Passes on the waiting errors and the cursor after them together, so that a snapshot has both or neither."""
        now = _read_clocks()
        if self._collector.has_entries:
            if now.monotonic - self._errors_delivered_at > _STORM_OVER_SECONDS:
                self._pause_seconds = _SHORTEST_PAUSE_SECONDS
                self._hardware_errors_in_storm = set()
            else:
                self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
            self._hardware_errors_in_storm |= self._collector.hardware_errors
            self._errors_delivered_at = now.monotonic
            self._inbox.tell(ErrorsLogged(tuple(self._collector.take_entries(now))))
        self._delivered_at = now.monotonic
        self._status = LogStatus(self._collector.cursor, is_read=self._file is not None)
        self._inbox.wake_loop()
