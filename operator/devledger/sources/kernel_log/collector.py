"""Turns the records of the kernel log into dated errors, and keeps the cursor.

**The cursor.** The kernel numbers its records, and replays all that it still has to each new reader. So a restarted
agent skips the records up to its saved cursor, and a jump in the numbers tells it that some were overwritten unread.

**The time.** NTP does not correct the clock that stamps the records, so after weeks it can be minutes off. But a record
was logged after the log was last found empty, and before it was read. Whenever a stamp falls outside those bounds, the
collector corrects its estimate of the drift.

**Storms.** The repeats of an error within one second are folded into one entry. That keeps enough of their times to
tell which hold they belong to.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from devledger.api.device_errors import ErrorCause
from devledger.devices.logged_errors import DriverLoaded, ErrorKind, LogCursor, LogEntry, LoggedError, Place
from devledger.devices.processes import Cgroup
from devledger.sources.kernel_log.patterns import ErrorLine, GpuNamed, interpret
from devledger.sources.kernel_log.records import Record, parse_record

# Beyond this many waiting entries, repeats are folded whatever their second. Beyond twice as many, errors are lost.
_MAX_ENTRIES = 1000
_MAX_GPUS = 256
_ECHO_SECONDS = 5
# The ID that an older error names may belong to another process by now.
_PID_VALID_SECONDS = 5
_MAX_PID_LOOKUPS_PER_SECOND = 64


class Clocks(NamedTuple):
    """One moment, in seconds by two clocks."""

    wall: float
    monotonic: float

    def to_datetime(self, monotonic: float) -> datetime:
        """Returns the wall-clock time of another moment, cut to whole seconds."""
        return datetime.fromtimestamp(int(self.wall - self.monotonic + monotonic), UTC)


class _FoldKey(NamedTuple):
    kind: ErrorKind
    place: Place
    cgroup: Cgroup | None
    second: int | None


@dataclass(slots=True)
class _Fold:
    first_at: float
    last_at: float
    repeats: int = 0


class Collector:
    def __init__(
        self, saved: LogCursor | None, boot_id: str, now: Clocks, find_cgroup: Callable[[int], Cgroup | None]
    ) -> None:
        if saved is None or saved.boot_id != boot_id:
            saved = LogCursor(boot_id, complete_since=now.to_datetime(0))
        self.hardware_errors: set[tuple[ErrorKind, Place]] = set()
        """The distinct hardware errors among the waiting entries."""
        self._boot_id = boot_id
        self._complete_since = saved.complete_since
        self._sequence = saved.sequence
        self._read_until = saved.read_until
        self._drift = saved.drift
        self._is_replaying = True
        self._find_cgroup = find_cgroup
        self._cgroup_by_pid: dict[int, Cgroup | None] = {}
        self._cgroups_second = 0
        self._uuid_by_address: dict[str | None, str] = {}
        self._last_hardware_error: tuple[ErrorKind, Place, float] | None = None
        self._entries: list[LogEntry] = []
        self._folds: dict[_FoldKey, _Fold] = {}

    @property
    def cursor(self) -> LogCursor:
        """The position after the waiting entries. It may be saved only together with their effects."""
        return LogCursor(self._boot_id, self._complete_since, self._sequence, self._read_until, self._drift)

    @property
    def has_entries(self) -> bool:
        return bool(self._entries or self._folds)

    def begin_replay(self) -> None:
        """Notes that the log was opened again, so that the next records may have been read before."""
        self._is_replaying = True

    def mark_drained(self, monotonic: float) -> None:
        """Notes that the log had no further record at this time."""
        self._read_until = monotonic
        self._is_replaying = False

    def add(self, raw_records: Iterable[bytes], now: Clocks) -> None:
        """Takes records that have just been read."""
        for raw in raw_records:
            if record := parse_record(raw):
                self._add_record(record, now)

    def take_entries(self, now: Clocks) -> list[LogEntry]:
        """Returns the waiting entries, oldest first, and forgets them."""
        self._close_folds(now)
        entries = self._entries
        self._entries = []
        self.hardware_errors = set()
        return entries

    def _add_record(self, record: Record, now: Clocks) -> None:
        meaning = interpret(record)
        if isinstance(meaning, GpuNamed) and len(self._uuid_by_address) < _MAX_GPUS:
            self._uuid_by_address[meaning.pci_address] = meaning.uuid  # A replayed one counts, since none is saved.
        if self._is_replaying and self._sequence is not None and record.sequence <= self._sequence:
            return

        logged_at = min(max(record.seconds + self._drift, self._read_until), now.monotonic)
        self._drift = logged_at - record.seconds
        if record.sequence > (self._sequence or 0) + 1:
            self._note_loss(logged_at, now)
        self._sequence = record.sequence

        if isinstance(meaning, ErrorLine):
            self._add_error(meaning, logged_at, now)
        elif isinstance(meaning, DriverLoaded):
            self._close_folds(now)
            if not (self._entries and isinstance(self._entries[-1], DriverLoaded)):
                self._entries.append(meaning)

    def _note_loss(self, until: float, now: Clocks) -> None:
        self._complete_since = now.to_datetime(until + 1)  # The time is cut to whole seconds, and must not be early.

    def _add_error(self, line: ErrorLine, logged_at: float, now: Clocks) -> None:
        kind, place = line.kind, line.place
        if kind.is_xid and place.pci_address in self._uuid_by_address:
            place = place._replace(gpu_uuid=self._uuid_by_address[place.pci_address])
        if line.may_be_echo and self._has_just_seen(kind, place, logged_at):
            return
        is_hardware = kind.cause is ErrorCause.HARDWARE

        cgroup = None
        if line.pid and now.monotonic - logged_at < _PID_VALID_SECONDS:
            cgroup = self._look_up_process(line.pid, now)
        entry_count = len(self._entries) + len(self._folds)
        key = _FoldKey(kind, place, cgroup, second=math.floor(now.wall - now.monotonic + logged_at))
        if entry_count >= _MAX_ENTRIES and key not in self._folds:
            key = key._replace(second=None)
        if key not in self._folds:
            is_new_hardware_error = is_hardware and (kind, place) not in self.hardware_errors
            if entry_count >= 2 * _MAX_ENTRIES and not is_new_hardware_error:
                self._note_loss(logged_at, now)
                return
            self._folds[key] = _Fold(logged_at, logged_at)
        fold = self._folds[key]
        fold.last_at = logged_at
        fold.repeats += 1
        if is_hardware:
            self.hardware_errors.add((kind, place))
            self._last_hardware_error = kind, place, logged_at

    def _has_just_seen(self, kind: ErrorKind, place: Place, logged_at: float) -> bool:
        if self._last_hardware_error is None:
            return False
        last_kind, last_place, last_at = self._last_hardware_error
        return (kind, place) == (last_kind, last_place) and logged_at - last_at < _ECHO_SECONDS

    def _look_up_process(self, pid: int, now: Clocks) -> Cgroup | None:
        if int(now.monotonic) != self._cgroups_second:
            self._cgroups_second = int(now.monotonic)
            self._cgroup_by_pid = {}
        if pid not in self._cgroup_by_pid and len(self._cgroup_by_pid) < _MAX_PID_LOOKUPS_PER_SECOND:
            self._cgroup_by_pid[pid] = self._find_cgroup(pid)
        return self._cgroup_by_pid.get(pid)

    def _close_folds(self, now: Clocks) -> None:
        for key, fold in self._folds.items():
            first_time, last_time = now.to_datetime(fold.first_at), now.to_datetime(fold.last_at)
            self._entries.append(LoggedError(key.kind, key.place, key.cgroup, first_time, last_time, fold.repeats))
        self._folds = {}
