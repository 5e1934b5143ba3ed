"""What every query is. To add one, write a dataclass of its parameters with `answer`, and a command that shows it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

if TYPE_CHECKING:
    from devledger.queries.reader import Reader

T = TypeVar("T")


class Lack(StrEnum):
    """Why an answer is not whole."""

    FORBIDDEN = "Forbidden"
    UNREADABLE = "Unreadable"
    NOT_READY = "NotReady"
    LIST_CUT = "ListCut"
    UNKNOWN_DEVICE = "UnknownDevice"
    HISTORY_SHORT = "HistoryShort"
    NOT_RECORDED = "NotRecorded"
    ARCHIVE_DOWN = "ArchiveDown"
    ARCHIVE_BEHIND = "ArchiveBehind"
    UNLISTED = "Unlisted"


@dataclass(frozen=True, slots=True)
class Gap:
    reason: Lack
    message: str
    node: str | None = None
    """None where it may concern any part of the answer."""
    whole_from: datetime | None = None
    """Where it concerns only the time before this."""


@dataclass(frozen=True)
class Answer(Generic[T]):
    """It is right, or its gaps say what it may lack."""

    rows: list[T]
    gaps: list[Gap] = field(default_factory=list)
    found: bool = True
    """False where the thing that was asked about does not exist."""
    why_empty: str | None = None
    """Where a selector has left no row, what it comes closest to."""
    source: str | None = None
    """Where the past may come from more than one place, the one that answered."""


class Query(Protocol[T]):
    async def answer(self, cluster: "Reader") -> Answer[T]: ...


def concerning(gaps: Iterable[Gap], nodes: Collection[str]) -> list[Gap]:
    return [gap for gap in gaps if gap.node is None or gap.node in nodes]


def whole_from(gaps: Iterable[Gap]) -> datetime | None:
    return max((gap.whole_from for gap in gaps if gap.whole_from), default=None)


def lacks(gaps: Iterable[Gap]) -> list[Lack]:
    """For a row's `incomplete`, since JSON has the rows alone."""
    return sorted({gap.reason for gap in gaps})
