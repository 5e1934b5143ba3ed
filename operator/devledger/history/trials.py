"""The input and the output of `suspects.rank`.

The input is plain tuples, because a ranking reads so many holds that pydantic models would be too large and too slow.
"""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from devledger.api.device_errors import DeviceError, ErrorCause
from devledger.api.model import Model, Time
from devledger.api.unheld import Disturbance
from devledger.history.filters import Filter
from devledger.history.records import HoldRecord

MAX_TRIALS = 100_000
"""The archive ranks at most this many of the newest holds, to stay within its memory limit."""
MAX_ERROR_CHANGES = 5_000
"""The same for the changes of the type `DeviceError`."""


class Card(NamedTuple):
    """One device of a trial. The fields are those of a `DeviceUse`."""

    id: str
    hardware_id: str
    resource: str
    parent: str | None = None
    serial: str | None = None
    model: str | None = None


class HardwareError(NamedTuple):
    """An error that was the fault of a device."""

    time: float
    code: str
    device: str
    """The device's ID."""


class Trial(NamedTuple):
    """A hold. The fields are those of a `HoldRecord`, with times in seconds since the epoch."""

    node: str
    namespace: str
    pod: str
    owner: str | None
    started_at: float
    ended_at: float | None
    ended_by: str | None
    failed: bool
    exit_code: int | None
    cards: tuple[Card, ...]
    restarts: int = 0
    errors: tuple[HardwareError, ...] = ()
    disturbances: tuple[Disturbance, ...] = ()
    lacks_files: bool = False


def trial_of(record: HoldRecord) -> Trial:
    cards = tuple(Card(use.id, use.hardware_id, use.resource, use.parent, use.serial, use.model) for use in record.uses)
    return Trial(
        node=record.node,
        namespace=record.namespace,
        pod=record.pod,
        owner=record.owner,
        started_at=record.started_at.timestamp(),
        ended_at=record.ended_at.timestamp() if record.ended_at else None,
        ended_by=record.ended_by,
        failed=record.failed,
        exit_code=record.exit_code,
        cards=cards,
        restarts=record.restarts,
        errors=select_hardware_errors(record.errors),
        disturbances=tuple(record.disturbances),
        lacks_files=record.lacks_files,
    )


def sort_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Returns the trials in the order that a ranking needs: the running holds, and then the latest end first."""
    return sorted(trials, key=lambda trial: -math.inf if trial.ended_at is None else -trial.ended_at)


def admits_error_changes(wanted: Filter) -> bool:
    """Returns whether a ranking also uses the errors that are recorded as changes, such as those of an idle device.

    A ranking of some pods uses only the errors of their own holds. That keeps other namespaces' errors from a tenant.
    """
    return not (wanted.namespace or wanted.pod or wanted.owners or wanted.labels or wanted.failed)


def select_hardware_errors(errors: Iterable[DeviceError]) -> tuple[HardwareError, ...]:
    """Returns the first and the last occurrence of each of a hold's errors that is the hardware's fault."""
    selected = []
    for error in errors:
        if error.cause != ErrorCause.HARDWARE:
            continue
        selected.append(HardwareError(error.time.timestamp(), error.code, error.device))
        if error.last_time:
            selected.append(HardwareError(error.last_time.timestamp(), error.code, error.device))
    return tuple(selected)


class Scope(StrEnum):
    """What a row of the ranking is about."""

    DEVICE = "device"
    NODE = "node"


class Suspect(Model):
    """One row of the ranking. A MIG device's holds count as its GPU's.

    Every device with an ended hold has a row, whether or not it is suspected. A node has one only if it is.
    """

    scope: Scope
    node: str
    """The node itself, or the node on which the device was last held."""
    device: str
    """The ID under which the device was last held. A node's row has an empty ID, hardware ID and resource."""
    hardware_id: str
    resource: str
    gone: bool = False
    """Whether the device has left the node. Its ID may belong to another device by now."""
    model: str | None = None
    serial: str | None = None
    holds: int
    """How many of its holds have ended, in whatever way."""
    failed: int
    hardware_errors: int = 0
    """On how many separate occasions the device logged a hardware error."""
    suspect: bool
    undecided: bool = False
    """Whether either this one or another that nearly always ran with it is bad, and the holds do not show which."""
    score: float
    """How strongly its failed runs suggest that it is bad, as the natural logarithm of a Bayes factor."""
    evidence: str
    """The evidence in words."""
    last_failed_at: Time | None = None

    @property
    def label(self) -> str:
        """What a table shows in its column of devices."""
        return "(whole node)" if self.scope is Scope.NODE else self.device

    @property
    def verdict(self) -> str:
        if self.suspect:
            return "yes"
        return "undecided" if self.undecided else "no"
