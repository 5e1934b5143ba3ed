"""Joins what several assignments, or several versions of one, say about the trouble on a pod's devices.

Containers that share a device each have a copy of its errors, and a later version of a hold repeats the errors of an
earlier one with higher counts. So entries are matched up, and never added together.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from devledger.api.device_errors import DeviceError, HealthChange, LogCoverage


class HasTrouble(Protocol):
    """An assignment, a record, or the status of a binding."""

    @property
    def errors(self) -> list[DeviceError]: ...
    @property
    def health_changes(self) -> list[HealthChange]: ...
    @property
    def kernel_log(self) -> LogCoverage | None: ...


class Trouble(NamedTuple):
    """The fields about trouble that assignments, records and bindings have in common."""

    errors: list[DeviceError]
    health_changes: list[HealthChange]
    kernel_log: LogCoverage | None


def join_trouble(parts: Sequence[HasTrouble]) -> Trouble:
    """Returns the trouble of a pod, from that of its parts. The log counts as complete only if it is for all parts."""
    if len(parts) == 1:
        return Trouble(parts[0].errors, parts[0].health_changes, parts[0].kernel_log)
    coverages = {part.kernel_log for part in parts}
    coverage = coverages.pop() if len(coverages) == 1 else LogCoverage.PARTIAL
    return Trouble(merge_errors(parts), merge_health_changes(parts), coverage)


def merge_errors(parts: Iterable[HasTrouble]) -> list[DeviceError]:
    """Returns each error once, with its highest count, oldest first."""
    error_by_key: dict[tuple[object, ...], DeviceError] = {}
    for part in parts:
        for error in part.errors:
            key = error.time, error.device, error.code, error.cause, error.process
            if key not in error_by_key or error.count > error_by_key[key].count:
                error_by_key[key] = error
    return [error_by_key[key] for key in sorted(error_by_key)]


def merge_health_changes(parts: Iterable[HasTrouble]) -> list[HealthChange]:
    """Returns each change once, oldest first. Changes within one second keep their order."""
    change_by_key = {}
    for part in parts:
        for change in part.health_changes:
            change_by_key[change.time, change.device, change.health] = change
    return sorted(change_by_key.values(), key=lambda change: change.time)


def count_errors(part: HasTrouble) -> int:
    return sum(error.count for error in part.errors)
