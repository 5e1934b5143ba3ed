"""`ErrorJournal`, what a node remembers of the errors in its kernel log, and the step that updates it.

Each error is counted once on each hold, although the agent may be killed at any moment:

- The state file has the holds, the journal and the log's cursor as of one step. A restarted agent reads on from there.
- The inventory may be ahead of that file. The errors in its assignments are the same that the agent reads again, so
  they are merged with the agent's own count, and not added to it.
- A hold may become known later than its errors, as after an outage. It then gets them from the recent errors.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from devledger.api.core import Pod
from devledger.api.device_errors import DeviceError, ErrorCause, LogCoverage
from devledger.api.status import Change, ChangeType
from devledger.devices.device import HostDevice
from devledger.devices.identity import hardware_id_in_inventory
from devledger.devices.logged_errors import DriverLoaded, Effect, LogEntry, LoggedError, Place
from devledger.devices.processes import Cgroup
from devledger.history.errors import merge_error_lists
from devledger.ledger.device_errors import on_holds, places
from devledger.ledger.device_errors.faults import QUIET_PERIOD, Fault, Mark, drop_cleared, list_marks
from devledger.ledger.device_errors.on_holds import NO_POD, Holders, TracedError
from devledger.ledger.holds import Hold
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Adopted, ErrorsLogged, Observations
from devledger.ledger.rows import Rows

_MAX_RECENT_ERRORS = 256
_MAX_CHANGES = 64


@dataclass(frozen=True)
class ErrorJournal:
    """The state file stores these fields by name."""

    recent: tuple[TracedError, ...] = ()
    """The latest errors, for the holds that are not known yet."""
    forgotten_until: datetime | None = None
    """The time of the latest error that `recent` had no room for."""
    faults: tuple[Fault, ...] = ()
    changes: tuple[Change, ...] = ()
    """A change for each of the latest faults. They get their sequence numbers in the inventory's log."""

    @cached_property
    def marks(self) -> tuple[Mark, ...]:
        return list_marks(self.faults)

    @cached_property
    def latest_time(self) -> datetime | None:
        """The time of the latest error, if there has been any."""
        times = [error.last_time for error in self.recent]
        if self.forgotten_until:
            times.append(self.forgotten_until)
        return max(times, default=None)


def record_errors(
    journal: ErrorJournal,
    ledger_before: Ledger,
    ledger: Ledger,
    rows: Rows,
    seen: Observations,
    pods: Mapping[str, Pod],
    now: datetime,
) -> tuple[ErrorJournal, Ledger]:
    """Applies the step's new errors, and clears the faults that are over.

    `ledger_before` is the ledger of the previous step. `pods` includes the pods that have just been deleted.
    """
    entries: list[LogEntry] = []
    for event in seen.news:
        if isinstance(event, ErrorsLogged):
            entries.extend(event.entries)
    has_late_holds = _has_late_holds(journal, ledger_before, ledger, seen)
    if not entries and not journal.faults and not has_late_holds:
        return journal, ledger

    # A GPU that is listed only through its partitions, or in no resource, is only in the survey.
    devices = [*rows.merged, *seen.survey.devices, *seen.survey.detected]
    holders = Holders((*ledger.ended, *ledger.live.values()) if entries or has_late_holds else ())
    reader = _EntryReader(journal, devices, holders, seen, pods, now)
    for entry in entries:
        reader.add(entry)
    if reader.errors or has_late_holds:
        ledger = _put_errors_on_holds(ledger_before, ledger, holders, journal, reader.errors)

    updated = replace(
        _with_recent_errors(journal, reader.errors),
        faults=tuple(drop_cleared(reader.faults.values(), devices, reader.boot_id, now)),
        changes=tuple(reader.changes[-_MAX_CHANGES:]),
    )
    return (journal if updated == journal else updated), ledger


def _has_late_holds(journal: ErrorJournal, ledger_before: Ledger, ledger: Ledger, seen: Observations) -> bool:
    """Tells whether the step has learnt of a hold that began before the latest error. Most new holds did not."""
    if journal.latest_time is None:
        return False
    if any(isinstance(event, Adopted) for event in seen.news):
        return True
    return any(hold.assignment.started_at <= journal.latest_time for hold in _list_new_holds(ledger_before, ledger))


def _list_new_holds(ledger_before: Ledger, ledger: Ledger) -> list[Hold]:
    if ledger.last_order == ledger_before.last_order:
        return []
    return [hold for hold in (*ledger.ended, *ledger.live.values()) if hold.order > ledger_before.last_order]


class _EntryReader:
    """Traces one step's entries of the log to devices, and collects the errors, faults and changes that result."""

    def __init__(
        self,
        journal: ErrorJournal,
        devices: Sequence[HostDevice],
        holders: Holders,
        seen: Observations,
        pods: Mapping[str, Pod],
        now: datetime,
    ) -> None:
        self.errors: list[TracedError] = []
        self.faults = {(fault.hardware_id, fault.code): fault for fault in journal.faults}
        self.changes = list(journal.changes)
        self.boot_id = seen.boot.id if seen.boot else ""
        self._devices = devices
        self._devices_by_place: dict[Place, list[HostDevice]] = {}
        self._holders = holders
        self._mirrors = seen.pods.mirrors
        self._pods = pods
        self._now = now

    def add(self, entry: LogEntry) -> None:
        if isinstance(entry, DriverLoaded):
            for key, fault in self.faults.items():
                if fault.is_xid:
                    self.faults[key] = fault._replace(may_be_reset=True)
            return
        if entry.place not in self._devices_by_place:
            self._devices_by_place[entry.place] = places.find_devices(entry.place, self._devices)
        for device in self._devices_by_place[entry.place]:
            error = TracedError(
                device=device.row.id,
                hardware_id=hardware_id_in_inventory(device.row),
                code=entry.kind.code,
                cause=entry.kind.cause,
                description=entry.kind.description,
                time=entry.time,
                last_time=entry.last_time,
                repeats=entry.repeats,
                culprit=self._find_culprit(entry.cgroup),
            )
            self.errors.append(error)
            if error.cause is ErrorCause.HARDWARE:
                self._add_fault(entry, error, device)

    def _find_culprit(self, cgroup: Cgroup | None) -> str | None:
        if cgroup is None:
            return None
        if cgroup.pod_uid:
            return self._mirrors.get(cgroup.pod_uid, cgroup.pod_uid)
        if cgroup.container_id is None:
            return NO_POD
        all_are_running = True
        for pod in self._pods.values():
            if any((status.container_id or "").endswith(cgroup.container_id) for status in pod.all_statuses):
                return pod.uid
            if not pod.ended and not (pod.statuses and all(status.running_since for status in pod.statuses)):
                all_are_running = False
        # A container that has only just started is not in its pod's status yet.
        return NO_POD if all_are_running else None

    def _add_fault(self, entry: LoggedError, error: TracedError, device: HostDevice) -> None:
        key = error.hardware_id, error.code
        earlier = self.faults.get(key)
        if earlier is None or self._has_ended_before(earlier, error, device):
            self.changes.append(self._build_change(error, device))
        kind = entry.kind
        was_unwatched = self._now - error.last_time >= QUIET_PERIOD
        self.faults[key] = Fault(
            device=error.device,
            hardware_id=error.hardware_id,
            code=error.code,
            description=error.description,
            effect=kind.effect,
            is_xid=kind.is_xid,
            last_time=error.last_time,
            boot_id=self.boot_id,
            may_be_reset=was_unwatched,
        )

    def _has_ended_before(self, fault: Fault, error: TracedError, device: HostDevice) -> bool:
        """Tells whether the error is a new fault, although no step has had the chance to clear the earlier one."""
        if fault.boot_id != self.boot_id:
            return True
        if fault.effect is not Effect.UNTIL_RESET and error.time - fault.last_time >= QUIET_PERIOD:
            return True
        was_watched = self._now - fault.last_time < QUIET_PERIOD
        return was_watched and fault.may_be_reset and not device.shows_damage

    def _build_change(self, error: TracedError, device: HostDevice) -> Change:
        assignments = [holder.hold.assignment for holder in self._holders.find(error)]
        return Change(
            sequence=0,
            time=error.time,
            type=ChangeType.ERROR,
            code=error.code,
            device=error.device,
            hardware_id=device.row.hardware_id,
            resource=device.row.resource,
            model=device.row.model,
            holders=sorted({f"{assignment.namespace}/{assignment.pod}" for assignment in assignments}),
            message=f"{error.device} had a hardware error, {error.code}: {error.description}",
        )


def _put_errors_on_holds(
    ledger_before: Ledger, ledger: Ledger, holders: Holders, journal: ErrorJournal, new_errors: Iterable[TracedError]
) -> Ledger:
    new_by_hold = on_holds.group_by_hold(new_errors, holders)
    recent_by_hold = {}
    if new_holds := _list_new_holds(ledger_before, ledger):
        earliest_start = min(hold.assignment.started_at for hold in new_holds)
        recent = [error for error in journal.recent if error.last_time >= earliest_start]
        recent_by_hold = on_holds.group_by_hold(recent, holders)
    previous_by_order = {hold.order: hold for hold in (*ledger_before.ended, *ledger_before.live.values())}

    updated = []
    for hold in (*ledger.ended, *ledger.live.values()):
        previous = previous_by_order.get(hold.order)
        counted = previous.assignment.errors if previous else recent_by_hold.get(hold.order, [])
        new = new_by_hold.get(hold.order, [])
        forgotten_until = None if previous else journal.forgotten_until
        may_lack_errors = forgotten_until is not None and hold.assignment.started_at <= forgotten_until
        if new or may_lack_errors or (counted and counted is not hold.assignment.errors):
            updated.append(_with_errors(hold, on_holds.add_errors(counted, new), may_lack_errors=may_lack_errors))
    return ledger.with_corrected_holds(updated)


def _with_errors(hold: Hold, counted: list[DeviceError], *, may_lack_errors: bool) -> Hold:
    """Merges the agent's own count with the errors that the hold has, which may have come from the inventory."""
    assignment = hold.assignment
    merged = merge_error_lists([assignment.errors, counted])
    errors = on_holds.keep_most_telling(merged)
    coverage = assignment.kernel_log
    if coverage and (may_lack_errors or len(errors) < len(merged)):
        coverage = LogCoverage.PARTIAL
    if (errors, coverage) == (assignment.errors, assignment.kernel_log):
        return hold
    return hold.with_assignment(errors=errors, kernel_log=coverage)


def _with_recent_errors(journal: ErrorJournal, new_errors: Sequence[TracedError]) -> ErrorJournal:
    """Adds the errors to `recent`. If there are too many, the oldest go first, but the hardware's go last."""
    errors = [*journal.recent, *new_errors]
    excess = len(errors) - _MAX_RECENT_ERRORS
    if excess <= 0:
        return replace(journal, recent=tuple(errors))
    errors.sort(key=lambda error: (error.cause is ErrorCause.HARDWARE, error.time))
    forgotten_times = [error.last_time for error in errors[:excess]]
    if journal.forgotten_until:
        forgotten_times.append(journal.forgotten_until)
    return replace(journal, recent=tuple(errors[excess:]), forgotten_until=max(forgotten_times))
