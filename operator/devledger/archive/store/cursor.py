"""Tracks how far a node's DeviceHistory has been copied, and detects holds that left it before they were copied.

A history is a bounded buffer. Its writer gives each hold the next sequence number, and drops the oldest holds when the
buffer is full. The archive stores a `Cursor` for each node, and compares it with the next version of the history.
Nothing here touches the database.
"""

from dataclasses import dataclass, field
from datetime import datetime

from devledger.api import limits
from devledger.api.kinds import DeviceHistory, PastHold
from devledger.history.buffer import complete_since
from devledger.history.label_keys import LabelKeys
from devledger.history.tier import MissingPeriod


def _end_of(hold: PastHold) -> datetime:
    return hold.ended_at or hold.started_at


def _is_later(time: datetime | None, other: datetime | None) -> bool:
    return time is not None and (other is None or time > other)


@dataclass(frozen=True)
class Cursor:
    """The state of a DeviceHistory when it was last copied."""

    history_uid: str | None = None
    sequence: int | None = None
    complete_since: datetime | None = None
    last_end: datetime | None = None
    """The latest end of any of its holds."""
    last_pod_uid: str | None = None
    """The pod of the hold that was added last. The history drops that hold only after all others that it had then."""
    label_keys: LabelKeys = field(default_factory=LabelKeys)

    @classmethod
    def after(cls, history: DeviceHistory) -> "Cursor":
        """Returns the cursor to store once this version of the history is copied."""
        last_end = last_pod_uid = None
        if history.holds:
            last_end = max(_end_of(hold) for hold in history.holds)
            # Reversed, so that among holds without a number the last in the list wins.
            last_pod_uid = max(reversed(history.holds), key=lambda hold: hold.sequence or 0).pod_uid
        label_keys = LabelKeys.from_history(history)
        return cls(history.metadata.uid, history.sequence, complete_since(history), last_end, last_pod_uid, label_keys)

    def select_uncopied(self, history: DeviceHistory) -> list[PastHold]:
        """Returns the holds that may be new, together with the other holds of their pods."""
        copied_up_to = 0 if self._was_renumbered(history) else self._last_copied_sequence(history)
        pod_uids = set()
        for hold in history.holds:
            if hold.sequence is None or hold.sequence > copied_up_to:
                pod_uids.add(hold.pod_uid)
        return [hold for hold in history.holds if hold.pod_uid in pod_uids]

    def is_ahead_of(self, other: "Cursor") -> bool:
        """Returns whether `other` belongs to an earlier version of the same history.

        An archive sees such a version if it shares its database with another one, and has fallen behind that. A history
        that was restored from a backup is an earlier version too, but only until it gets a hold that ended later.
        """
        if other.history_uid != self.history_uid or (other.sequence or 0) >= (self.sequence or 0):
            return False
        ends_later = _is_later(other.last_end, self.last_end)
        return not ends_later and not _is_later(other.complete_since, self.complete_since)

    def find_lapse(self, history: DeviceHistory, next_cursor: "Cursor") -> MissingPeriod | None:
        """Returns the period whose holds may have left the history uncopied. `next_cursor` is `Cursor.after(history)`.

        A later `completeSince` does not prove a loss, since it also moves when the history drops copied holds.
        """
        new_complete_since = next_cursor.complete_since
        if new_complete_since is None:
            return None
        node = history.metadata.name
        was_overrun = self._was_overrun(history)
        skipped_numbers = self._has_skipped_numbers(history, was_overrun)

        if self.complete_since is None or new_complete_since > self.complete_since:
            passed_last_end = self.last_end is None or new_complete_since > self.last_end
            if skipped_numbers or was_overrun or passed_last_end:
                # Holds do not arrive in the order of their ends, so a lost one may have ended before `last_end`.
                return MissingPeriod(node=node, since=self.complete_since, until=new_complete_since)
            return None

        # A corrected or withdrawn hold leaves its number unused too, but does not make the history drop anything.
        is_full = len(history.holds) >= limits.HISTORY_HOLDS
        if skipped_numbers and (was_overrun or is_full):
            earliest_end = min((_end_of(hold) for hold in history.holds), default=new_complete_since)
            return MissingPeriod(node=node, until=max(new_complete_since, earliest_end))
        return None

    def _last_copied_sequence(self, history: DeviceHistory) -> int:
        """Returns 0 for a history that was recreated or restored from a backup, so that all of it is read."""
        copied_up_to = self.sequence or 0
        if history.metadata.uid == self.history_uid and (history.sequence or 0) >= copied_up_to:
            return copied_up_to
        return 0

    def _was_renumbered(self, history: DeviceHistory) -> bool:
        """Returns whether another pod has the last copied number, as after a restore from a backup."""
        return any(hold.sequence == self.sequence and hold.pod_uid != self.last_pod_uid for hold in history.holds)

    def _was_overrun(self, history: DeviceHistory) -> bool:
        """Returns whether the history has dropped even the newest hold that it had at the last copy."""
        if self.last_pod_uid is None:
            return False
        return all(hold.pod_uid != self.last_pod_uid for hold in history.holds)

    def _has_skipped_numbers(self, history: DeviceHistory, was_overrun: bool) -> bool:
        """Returns whether more sequence numbers were given out since the last copy than there are new holds."""
        # A recreated history continues its predecessor's numbers, and so always lacks those that were copied.
        if history.metadata.uid != self.history_uid and not was_overrun:
            return False
        copied_up_to = self._last_copied_sequence(history)
        new_holds = [hold for hold in history.holds if (hold.sequence or 0) > copied_up_to]
        return (history.sequence or 0) - copied_up_to > len(new_holds)
