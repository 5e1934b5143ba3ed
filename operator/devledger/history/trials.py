"""The input and the output of `suspects.rank`.

The input is plain tuples, because a ranking reads so many holds that pydantic models would be too large and too slow.
"""

from typing import NamedTuple

from devledger.api.model import Model, Time
from devledger.history.records import HoldRecord

MAX_TRIALS = 100_000
"""The archive ranks at most this many of the newest holds, to stay within its memory limit."""


class Card(NamedTuple):
    """One device of a trial. The fields are those of a `DeviceUse`."""

    id: str
    hardware_id: str
    resource: str
    parent: str | None = None
    serial: str | None = None
    model: str | None = None


class Trial(NamedTuple):
    """A hold that has ended. The fields are those of a `HoldRecord`, with times in seconds since the epoch."""

    node: str
    namespace: str
    pod: str
    owner: str | None
    started_at: float
    ended_at: float
    ended_by: str | None
    failed: bool
    exit_code: int | None
    cards: tuple[Card, ...]


def trial_of(record: HoldRecord) -> Trial | None:
    """Returns the record as a trial, or None if the hold is still running."""
    if record.ended_at is None:
        return None
    cards = tuple(Card(use.id, use.hardware_id, use.resource, use.parent, use.serial, use.model) for use in record.uses)
    return Trial(
        node=record.node,
        namespace=record.namespace,
        pod=record.pod,
        owner=record.owner,
        started_at=record.started_at.timestamp(),
        ended_at=record.ended_at.timestamp(),
        ended_by=record.ended_by,
        failed=record.failed,
        exit_code=record.exit_code,
        cards=cards,
    )


class Suspect(Model):
    """One row of the ranking, whether or not the device is suspected. A MIG device's holds count as its GPU's."""

    node: str
    """The node on which the device was last held."""
    device: str
    """The ID under which it was last held."""
    hardware_id: str
    gone: bool = False
    """Whether the device has left the node. Its ID may belong to another device by now."""
    resource: str
    model: str | None = None
    serial: str | None = None
    holds: int
    """How many of its holds have ended, in whatever way."""
    failed: int
    suspect: bool
    undecided: bool = False
    """Whether either this device or one that nearly always ran with it is bad, and the holds do not show which."""
    score: float
    """The strength of the evidence that the device is bad, as the natural logarithm of a Bayes factor."""
    evidence: str
    """The evidence in words."""
    last_failed_at: Time | None = None

    @property
    def verdict(self) -> str:
        if self.suspect:
            return "yes"
        return "undecided" if self.undecided else "no"
