"""Joins what several assignments, or several versions of one, say about the trouble on a pod's devices.

Containers that share a device each have a copy of its errors, and a later version of a hold repeats the errors of an
earlier one with higher counts. So entries are matched up, and never added together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import chain
from typing import NamedTuple, Protocol

from devledger.api.device_errors import DeviceError, ErrorCause, HealthChange, LogCoverage
from devledger.api.unheld import Disturbance

_AFTERMATH_SECONDS = 15 * 60  # A job that hangs often times out after 10 minutes.

_ErrorKey = tuple[str, str, ErrorCause]
"""A device's ID, and the code and the cause of an error."""


class HasTrouble(Protocol):
    """An assignment, a record, or the status of a binding."""

    @property
    def errors(self) -> list[DeviceError]: ...
    @property
    def health_changes(self) -> list[HealthChange]: ...
    @property
    def disturbances(self) -> list[Disturbance]: ...
    @property
    def kernel_log(self) -> LogCoverage | None: ...


class Trouble(NamedTuple):
    """The fields about trouble that assignments, records and bindings have in common."""

    errors: list[DeviceError]
    health_changes: list[HealthChange]
    disturbances: list[Disturbance]
    kernel_log: LogCoverage | None


def join_trouble(parts: Sequence[HasTrouble]) -> Trouble:
    """Returns the trouble of a pod, from that of its parts. The log counts as complete only if it is for all parts."""
    if len(parts) == 1:
        return Trouble(parts[0].errors, parts[0].health_changes, parts[0].disturbances, parts[0].kernel_log)
    coverages = {part.kernel_log for part in parts}
    coverage = coverages.pop() if len(coverages) == 1 else LogCoverage.PARTIAL
    return Trouble(merge_errors(parts), merge_health_changes(parts), merge_disturbances(parts), coverage)


def merge_errors(parts: Iterable[HasTrouble]) -> list[DeviceError]:
    """Returns each error of the parts once, oldest first."""
    return merge_error_lists(part.errors for part in parts)


def merge_error_lists(versions: Iterable[Sequence[DeviceError]]) -> list[DeviceError]:
    """Takes each error of a device from the version that has counted it most often, or else from the first version.

    Neither its time nor its process identifies an error. An agent that reads it again may judge both differently.
    """
    best_entries: dict[_ErrorKey, list[DeviceError]] = {}
    for version in versions:
        entries_by_key: defaultdict[_ErrorKey, list[DeviceError]] = defaultdict(list)
        for error in version:
            entries_by_key[error.device, error.code, error.cause].append(error)
        for key, entries in entries_by_key.items():
            if _sum_counts(entries) > _sum_counts(best_entries.get(key, ())):
                best_entries[key] = entries
    return sorted(chain.from_iterable(best_entries.values()), key=lambda error: error.time)


def merge_health_changes(parts: Iterable[HasTrouble]) -> list[HealthChange]:
    """Returns each change once, oldest first. Changes within one second keep their order."""
    change_by_key = {}
    for part in parts:
        for change in part.health_changes:
            change_by_key[change.time, change.device, change.health] = change
    return sorted(change_by_key.values(), key=lambda change: change.time)


def merge_disturbances(parts: Iterable[HasTrouble]) -> list[Disturbance]:
    """Returns each disturbance once, oldest first. Where the parts disagree about its end, the first part is right."""
    disturbance_by_key: dict[tuple[datetime, str], Disturbance] = {}
    for part in parts:
        for disturbance in part.disturbances:
            disturbance_by_key.setdefault((disturbance.since, disturbance.device), disturbance)
    return [disturbance_by_key[key] for key in sorted(disturbance_by_key)]


def was_disturbed_around(disturbances: Iterable[Disturbance], timestamp: float | None) -> bool:
    """Returns whether a stranger could have caused a failure at this time. None stands for any time in the hold."""
    for disturbance in disturbances:
        if timestamp is None or disturbance.until is None:
            return True
        if timestamp - disturbance.until.timestamp() <= _AFTERMATH_SECONDS:
            return True
    return False


def coverage_of_unreported_end(running: HasTrouble) -> LogCoverage | None:
    """Returns the `kernel_log` of a hold whose end no agent has reported. Its last errors are not known either."""
    return LogCoverage.PARTIAL if running.kernel_log else None


def count_errors(part: HasTrouble) -> int:
    return _sum_counts(part.errors)


def _sum_counts(errors: Iterable[DeviceError]) -> int:
    return sum(error.count for error in errors)
