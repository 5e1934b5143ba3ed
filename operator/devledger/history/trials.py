"""What the search for a bad card reads, and what it finds. What it reads is plain tuples, since it reads so many."""

from typing import NamedTuple

from devledger.api.model import Model, Time
from devledger.history.records import HoldRecord

MOST_TRIALS = 100_000
"""The archive has memory for only so many of the newest."""


class Card(NamedTuple):
    """These fields of a `DeviceUse`."""

    id: str
    hardware_id: str
    resource: str
    parent: str | None = None
    serial: str | None = None
    model: str | None = None


class Trial(NamedTuple):
    """These fields of a `HoldRecord` that has ended, with times in seconds since the epoch."""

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
    """A device's record. A MIG device's holds count as its GPU's."""

    node: str
    """Where it was last held."""
    device: str
    """The ID under which it was last held."""
    hardware_id: str
    gone: bool = False
    """It is no longer there under that ID, which may now be another device's."""
    resource: str
    model: str | None = None
    serial: str | None = None
    holds: int
    """How many have ended, in whatever way."""
    failed: int
    suspect: bool
    undecided: bool = False
    """It, or one that it nearly always ran with, is bad. The holds do not tell which."""
    score: float
    """The strength of the evidence against it: the logarithm of a likelihood ratio."""
    evidence: str
    """The same in words."""
    last_failed_at: Time | None = None

    @property
    def verdict(self) -> str:
        return "yes" if self.suspect else "undecided" if self.undecided else "no"
