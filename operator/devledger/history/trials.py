"""What the search for a bad card reads, and what it finds. What it reads is plain tuples, since it reads so many."""

from typing import NamedTuple

from devledger.api.model import Model, Time
from devledger.history.records import HoldRecord

MOST_TRIALS = 100_000
"""The archive has memory for only so many of the newest."""


class Card(NamedTuple):
    """These fields of a `DeviceUse`."""

    id: str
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
    outcome: str | None
    cards: tuple[Card, ...]


def trial_of(record: HoldRecord) -> Trial | None:
    if record.ended_at is None:
        return None
    cards = tuple(Card(use.id, use.resource, use.parent, use.serial, use.model) for use in record.uses)
    times = record.started_at.timestamp(), record.ended_at.timestamp()
    return Trial(record.node, record.namespace, record.pod, record.owner, *times, record.outcome, cards)


class Suspect(Model):
    """A device's record. A MIG device's holds count as its GPU's."""

    node: str
    """Where it was last held."""
    device: str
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
