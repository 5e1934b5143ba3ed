"""Weighs what happened to a pod's devices against the time of a failure.

Each error and each loss of health on a hold becomes a `Sign`. Its `Bearing` says whether it can explain the failure,
and otherwise why it cannot.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from devledger.api.device_errors import DeviceError, ErrorCause, ErrorProcess, HealthChange, HoldHealth
from devledger.history.records import HoldRecord

RECENT = timedelta(minutes=15)
"""How long after an error a pod may still die of it. A job that hangs often times out after 10 minutes."""


class Bearing(Enum):
    """What a sign means for a failure. The evidence is told in this order."""

    BLAMES_HARDWARE = auto()
    BLAMES_WORKLOAD = auto()
    AFTER_FAILURE = auto()
    LONG_BEFORE = auto()
    """The pod ran on for long, and the device was not unhealthy when it failed."""
    ORDER_UNKNOWN = auto()
    OTHER_PROCESS = auto()
    PROCESS_UNKNOWN = auto()
    CAUSE_UNKNOWN = auto()


class Sign(NamedTuple):
    hold: HoldRecord
    event: DeviceError | HealthChange
    time: datetime
    """For an error that was repeated, the last time before the failure at which it is known to have occurred."""
    bearing: Bearing

    @property
    def concerns_hardware(self) -> bool:
        return isinstance(self.event, HealthChange) or self.event.cause is ErrorCause.HARDWARE


def list_signs(hold: HoldRecord, failed_at: datetime | None) -> list[Sign]:
    """Returns the hold's errors and then its losses of health. `failed_at` is None if it is not known exactly."""
    return [*_weigh_errors(hold, failed_at), *_weigh_health_changes(hold, failed_at)]


def _has_stayed_faulty(hold: HoldRecord, device: str, since: datetime, until: datetime) -> bool:
    """Returns whether the device was unhealthy or gone at `until`, and had not recovered after `since`."""
    is_faulty = False
    for change in hold.health_changes:
        if change.device != device or change.time > until:
            continue
        is_faulty = change.health is not HoldHealth.HEALTHY
        if not is_faulty and change.time > since:
            return False
    return is_faulty


def _weigh_errors(hold: HoldRecord, failed_at: datetime | None) -> Iterator[Sign]:
    for error in hold.errors:
        time = error.latest_time if failed_at and error.latest_time <= failed_at else error.time
        yield Sign(hold, error, time, _weigh_error(hold, error, time, failed_at))


def _weigh_error(hold: HoldRecord, error: DeviceError, time: datetime, failed_at: datetime | None) -> Bearing:
    if failed_at is None:
        return Bearing.ORDER_UNKNOWN
    if time > failed_at:
        return Bearing.AFTER_FAILURE

    is_hardware = error.cause is ErrorCause.HARDWARE
    if is_hardware and _has_stayed_faulty(hold, error.device, time, failed_at):
        return Bearing.BLAMES_HARDWARE
    if failed_at - time > RECENT:
        return Bearing.LONG_BEFORE
    # A hardware error that leaves the device healthy was contained, and has harmed only the process that it names.
    if error.process is ErrorProcess.OTHER:
        return Bearing.OTHER_PROCESS
    if is_hardware:
        return Bearing.BLAMES_HARDWARE
    if error.cause is not ErrorCause.APPLICATION:
        return Bearing.CAUSE_UNKNOWN
    is_own = error.process in (ErrorProcess.OWN, ErrorProcess.PRESUMED_OWN)
    return Bearing.BLAMES_WORKLOAD if is_own else Bearing.PROCESS_UNKNOWN


def _weigh_health_changes(hold: HoldRecord, failed_at: datetime | None) -> Iterator[Sign]:
    for change in hold.health_changes:
        if change.health is HoldHealth.HEALTHY:
            continue
        if failed_at is None:
            bearing = Bearing.ORDER_UNKNOWN
        elif change.time > failed_at:
            bearing = Bearing.AFTER_FAILURE
        elif failed_at - change.time <= RECENT or _has_stayed_faulty(hold, change.device, change.time, failed_at):
            bearing = Bearing.BLAMES_HARDWARE
        else:
            bearing = Bearing.LONG_BEFORE
        yield Sign(hold, change, change.time, bearing)
