"""How far a node's history has been copied, and what may have left it unseen. Pure."""

from dataclasses import dataclass
from datetime import datetime

from devledger.api import limits
from devledger.api.kinds import DeviceHistory, PastHold
from devledger.history.buffer import complete_since
from devledger.history.tier import Lapse


def _end(hold: PastHold) -> datetime:
    return hold.ended_at or hold.started_at


@dataclass(frozen=True)
class Cursor:
    """A DeviceHistory as it was last copied."""

    history_uid: str | None = None
    sequence: int | None = None
    complete_since: datetime | None = None
    last_end: datetime | None = None
    last_pod_uid: str | None = None
    """Of the hold that came last. The history drops it only after all others that it had then."""

    @classmethod
    def after(cls, history: DeviceHistory) -> "Cursor":
        last = max(reversed(history.holds), key=lambda hold: hold.sequence or 0, default=None)
        newest = (max(map(_end, history.holds)), last.pod_uid) if last else ()
        return cls(history.metadata.uid, history.sequence, complete_since(history), *newest)

    def _position_in(self, history: DeviceHistory) -> int:
        """A history that was made anew, or restored from a backup, counts anew."""
        continued = history.metadata.uid == self.history_uid and (history.sequence or 0) >= (self.sequence or 0)
        return (self.sequence or 0) if continued else 0

    def uncopied(self, history: DeviceHistory) -> list[PastHold]:
        """All holds of each pod that has one which may be new."""
        position = self._position_in(history)
        pods = {hold.pod_uid for hold in history.holds if hold.sequence is None or hold.sequence > position}
        return [hold for hold in history.holds if hold.pod_uid in pods]

    def lapse(self, history: DeviceHistory, after: "Cursor") -> Lapse | None:
        """That `completeSince` has moved is not enough: it does so too as the history drops what has been copied."""
        if (whole_from := after.complete_since) is None:
            return None
        position = self._position_in(history)
        arrived = sum((hold.sequence or 0) > position for hold in history.holds)
        overrun = self.last_pod_uid is not None and all(hold.pod_uid != self.last_pod_uid for hold in history.holds)
        # A history that is made anew counts on from the one before, and so lacks the numbers that were copied.
        skipped = (history.sequence or 0) - position > arrived and (overrun or history.metadata.uid == self.history_uid)
        node, before = history.metadata.name, self.complete_since
        if before is None or whole_from > before:
            beyond = self.last_end is None or whole_from > self.last_end
            # Holds do not arrive in the order of their ends, so a lost one may have ended before `last_end`.
            return Lapse(node=node, since=before, until=whole_from) if skipped or overrun or beyond else None
        # A corrected or withdrawn hold leaves its number unused too, but makes the history drop nothing.
        if skipped and (overrun or len(history.holds) >= limits.HISTORY_HOLDS):
            return Lapse(node=node, until=max(whole_from, min(map(_end, history.holds), default=whole_from)))
        return None
