"""Tracks since when a node's holds keep each pod label.

A hold without a label is ambiguous: either its pod had none, or the agent did not copy that label at the time. A bill
by the label is right only in the first case. So a node's history lists the keys that its agent copies, and for each key
that was added later, the end of the last hold that was recorded without it.

Only the ends of holds matter, because a restarted agent copies the labels of the running pods again.
"""

from collections.abc import Collection, Iterable
from datetime import datetime

from pydantic import Field

from devledger.api.kinds import DeviceHistory
from devledger.api.model import Model, Time
from devledger.api.status import Assignment


def _find_latest(times: Iterable[datetime | None]) -> datetime | None:
    return max((time for time in times if time), default=None)


class LabelKeys(Model):
    """Which labels the ended holds of one node have kept."""

    keys: list[str] = Field(default_factory=list)
    """The keys that are copied. It is empty if they are not known, as in the oldest stored histories."""
    added_after: dict[str, Time] = Field(default_factory=dict)
    """For each of `keys` that was added later, the end of the last hold that was recorded without it."""
    last_end: Time | None = None
    """The end of the node's latest hold."""

    @classmethod
    def from_history(cls, history: DeviceHistory) -> "LabelKeys":
        last_end = _find_latest(hold.ended_at for hold in history.holds)
        return cls(keys=history.copied_labels, added_after=history.labels_added_after, last_end=last_end)

    def find_unrecorded_until(self, key: str) -> datetime | None:
        """Returns the end of the last hold that was recorded without the label, or None if no such hold is known."""
        if key in self.keys or not self.keys:
            return self.added_after.get(key)
        return self.last_end

    def merge_later(self, later: "LabelKeys") -> "LabelKeys":
        """Returns the later state of the same node, together with what only this one remembers."""
        last_end = _find_latest([self.last_end, later.last_end])
        if not later.keys:
            return self.replace(last_end=last_end)
        added_after = {}
        for key in later.keys:
            until = _find_latest([self.find_unrecorded_until(key), later.find_unrecorded_until(key)])
            if until:
                added_after[key] = until
        return LabelKeys(keys=later.keys, added_after=added_after, last_end=last_end)


def with_copied_labels(history: DeviceHistory, keys: list[str], older_holds: Iterable[Assignment]) -> DeviceHistory:
    """Returns the history for an agent that copies `keys`.

    `older_holds` ended under the agent's previous settings, but are not in the history yet.
    """
    if history.copied_labels == keys:
        return history
    previous = LabelKeys.from_history(history)
    older_ends = [hold.ended_at for hold in older_holds]
    previous = previous.replace(last_end=_find_latest([previous.last_end, *older_ends]))
    merged = previous.merge_later(LabelKeys(keys=keys))
    return history.replace(copied_labels=keys, labels_added_after=merged.added_after)


def find_unrecorded_labels(
    nodes: Collection[LabelKeys], keys: Iterable[str], since: datetime | None
) -> dict[str, datetime]:
    """Returns the keys that some hold after `since` was recorded without, each with the end of the last such hold."""
    until_by_key = {}
    for key in keys:
        until = _find_latest(node.find_unrecorded_until(key) for node in nodes)
        if until and (since is None or until > since):
            until_by_key[key] = until
    return until_by_key
