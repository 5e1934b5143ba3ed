"""The types that all queries share.

A query is a dataclass of its parameters with an `answer` method. To add one, write that class and a command that prints
its answer.

A query that cannot learn everything still answers. The user may lack a permission, a node may not be ready, or a
history may not reach back far enough. The answer then has a `Gap` for each such cause, so it is either correct or says
that it is incomplete.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

if TYPE_CHECKING:
    from devledger.queries.reader import Reader

T = TypeVar("T")


class GapReason(StrEnum):
    """Why an answer may be incomplete. JSON output lists these values under `incomplete`."""

    FORBIDDEN = "Forbidden"
    UNREADABLE = "Unreadable"
    NOT_READY = "NotReady"
    LIST_CUT = "ListCut"
    UNKNOWN_DEVICE = "UnknownDevice"
    HISTORY_SHORT = "HistoryShort"
    NOT_RECORDED = "NotRecorded"
    NOT_MEASURED = "NotMeasured"
    ARCHIVE_DOWN = "ArchiveDown"
    ARCHIVE_BEHIND = "ArchiveBehind"
    UNLISTED = "Unlisted"
    PRESENCE_UNKNOWN = "PresenceUnknown"
    UNPRICED = "Unpriced"
    CLOCK_AHEAD = "ClockAhead"


@dataclass(frozen=True, slots=True)
class Gap:
    """A note that an answer may be incomplete. The web UI's JavaScript reads these fields by their names."""

    reason: GapReason
    message: str
    node: str | None = None
    """The node whose data is affected, or None if any part of the answer may be."""
    complete_since: datetime | None = None
    """If this is set, the gap affects only the time before it."""
    complete_until: datetime | None = None
    """If this is set, the gap affects only the time after it."""

    def may_affect(self, node: str | None, until: datetime | None) -> bool:
        """Returns whether it matters to a question about that node and a period with that end. None sets no bound."""
        if self.node and node and self.node != node:
            return False
        return self.complete_until is None or until is None or until > self.complete_until


@dataclass(frozen=True)
class Answer(Generic[T]):
    """The result of a query. The rows are complete unless there are gaps."""

    rows: Sequence[T]
    gaps: list[Gap] = field(default_factory=list)
    found: bool = True
    """False if the device, node or pod that was asked about does not exist."""
    why_empty: str | None = None
    """A hint for the user if a selector or filter has left no row, such as the values that come closest."""
    source: str | None = None
    """For an answer about the past, where it came from, such as "the archive"."""


class Query(Protocol[T]):
    async def answer(self, cluster: "Reader") -> Answer[T]:
        """Reads what the query needs from the cluster. The answer must account for everything in `cluster.gaps`."""


def select_gaps_of_nodes(gaps: Iterable[Gap], nodes: Collection[str]) -> list[Gap]:
    """Returns the gaps that affect one of the nodes, including those that are not limited to any node."""
    return [gap for gap in gaps if gap.node is None or gap.node in nodes]


def find_complete_since(gaps: Iterable[Gap]) -> datetime | None:
    """Returns the time after which none of the time-limited gaps applies, or None if there are no such gaps."""
    return max((gap.complete_since for gap in gaps if gap.complete_since), default=None)


def list_gap_reasons(gaps: Iterable[Gap]) -> list[GapReason]:
    """Returns the distinct reasons of the gaps. Each row carries them, because JSON output has only the rows."""
    return sorted({gap.reason for gap in gaps})
