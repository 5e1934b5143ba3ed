"""Puts errors on the holds that they concern: those that had the device, or a partition of it, at that time.

Errors are matched by their time, so it does not matter whether the agent reads one before or after its hold has ended.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from devledger.api import limits
from devledger.api.device_errors import DeviceError, ErrorCause, ErrorProcess
from devledger.api.status import Assignment
from devledger.ledger.holds import Hold

NO_POD = ""
"""The `culprit` of an error whose process belongs to no pod that has devices."""

# A driver may log an error while it cleans up after a process, so just after the container has exited.
_CLEANUP_TIME = timedelta(seconds=2)


class TracedError(NamedTuple):
    """An error that has been traced to a device. The state file stores these fields by name."""

    device: str
    hardware_id: str
    code: str
    cause: ErrorCause
    description: str
    time: datetime
    last_time: datetime
    repeats: int
    culprit: str | None
    """The UID of the pod whose process the driver named, or `NO_POD`. None if that is not known."""


class Holder(NamedTuple):
    """A hold, with the ID and the hardware ID of one of its devices."""

    hold: Hold
    device: str
    hardware_id: str | None


class Holders:
    """Tells who held a device at the time of an error."""

    def __init__(self, holds: Iterable[Hold]) -> None:
        self._by_hardware: defaultdict[str | None, list[Holder]] = defaultdict(list)
        self._by_parent: defaultdict[str | None, list[Holder]] = defaultdict(list)
        for hold in holds:
            if hold.is_blocker:
                continue
            # A live hold's assignment may have no room for all of its devices.
            rows = [held.device.row for held in hold.resolved] or hold.assignment.devices
            for row in {row.id: row for row in rows}.values():
                holder = Holder(hold, row.id, row.hardware_id)
                self._by_hardware[row.hardware_id].append(holder)
                self._by_parent[row.parent].append(holder)

    def find(self, error: TracedError) -> list[Holder]:
        candidates = [*self._by_hardware[error.hardware_id], *self._by_parent[error.device]]
        holders = [holder for holder in candidates if _was_holding(holder.hold.assignment, error, timedelta(0))]
        if holders:
            return holders
        return [holder for holder in candidates if _was_holding(holder.hold.assignment, error, _CLEANUP_TIME)]


def _was_holding(assignment: Assignment, error: TracedError, grace: timedelta) -> bool:
    if error.last_time < assignment.started_at:
        return False
    return assignment.ended_at is None or error.time <= assignment.ended_at + grace


def group_by_hold(errors: Iterable[TracedError], holders: Holders) -> dict[int, list[DeviceError]]:
    """Returns the errors of each hold that has any, by the hold's `order`."""
    errors_by_hold: defaultdict[int, list[DeviceError]] = defaultdict(list)
    for error in errors:
        concerned = holders.find(error)
        assignments = [holder.hold.assignment for holder in concerned]
        user_uids = {assignment.pod_uid for assignment in assignments if not assignment.is_for_others}
        for holder in concerned:
            device_error = DeviceError(
                device=holder.device,
                hardware_id=holder.hardware_id,
                code=error.code,
                cause=error.cause,
                time=error.time,
                last_time=error.last_time if error.last_time != error.time else None,
                count=error.repeats,
                process=_judge_process(error, holder.hold.assignment.pod_uid, user_uids),
                message=error.description,
            )
            errors_by_hold[holder.hold.order].append(device_error)
    return dict(errors_by_hold)


def _judge_process(error: TracedError, pod_uid: str, user_uids: set[str]) -> ErrorProcess:
    if error.culprit is not None:
        return ErrorProcess.OWN if error.culprit == pod_uid else ErrorProcess.OTHER
    if error.cause is ErrorCause.APPLICATION and user_uids == {pod_uid}:
        return ErrorProcess.PRESUMED_OWN
    return ErrorProcess.UNKNOWN


def add_errors(recorded: Sequence[DeviceError], new: Iterable[DeviceError]) -> list[DeviceError]:
    """Returns the errors with the new ones added. A repeat of an error raises its count."""
    error_by_key: dict[tuple[object, ...], DeviceError] = {}
    for error in (*recorded, *new):
        key = error.device, error.code, error.cause, error.process
        if earlier := error_by_key.get(key):
            time = min(earlier.time, error.time)
            last_time = max(earlier.latest_time, error.latest_time)
            count = earlier.count + error.count
            error = earlier.replace(time=time, last_time=last_time if last_time != time else None, count=count)
        error_by_key[key] = error
    return list(error_by_key.values())


def keep_most_telling(errors: Sequence[DeviceError], limit: int = limits.ERRORS_PER_HOLD) -> list[DeviceError]:
    """Returns at most `limit` errors in their order. The hardware's are kept first, and then the pod's own."""

    def rank(error: DeviceError) -> tuple[bool, bool]:
        is_own = error.process in (ErrorProcess.OWN, ErrorProcess.PRESUMED_OWN)
        return error.cause is not ErrorCause.HARDWARE, not (is_own and error.cause is ErrorCause.APPLICATION)

    kept = sorted(errors, key=rank)[:limit]
    return [error for error in errors if error in kept]
