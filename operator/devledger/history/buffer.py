"""A DeviceHistory is a buffer of the newest ended holds and changes, which says from when it is whole."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import accumulate

from devledger.api import limits
from devledger.api.kinds import DeviceHistory, PastHold
from devledger.api.model import Model
from devledger.api.status import Assignment, Change, EndedBy

_MAX_BYTES = 1_000_000  # An object may have 1.5 MiB, and a hold may have very many devices.
_CHANGES_BYTES = 200_000


def key_of(hold: Assignment) -> tuple[object, ...]:
    """A container has a second hold where its kubelet lost the checkpoint and allocated anew."""
    first_id = min((device.kubelet_id for device in hold.devices), default="")
    return hold.pod_uid, hold.container, hold.resource, hold.claim, first_id, hold.started_at


def _end(hold: Assignment) -> datetime:
    return hold.ended_at or hold.started_at


def _size(entry: Model) -> int:
    return len(entry.model_dump_json(exclude_defaults=True))


def _fitting(entries: Sequence[Model], most: int, room: int) -> int:
    """How many of the first entries fit in so many bytes. One always does."""
    return max(1, sum(size <= room for size in accumulate(map(_size, entries[:most]))))


def one_step(holds: Sequence[Assignment], changes: Sequence[Change]) -> tuple[int, int]:
    """How many of each a write may add: half of what a history has room for, so that a reader may miss a version."""
    return (
        _fitting(holds, limits.HISTORY_HOLDS // 2, _MAX_BYTES // 2),
        _fitting(changes, limits.HISTORY_CHANGES // 2, _CHANGES_BYTES // 2),
    )


def complete_since(history: DeviceHistory) -> datetime | None:
    """Every hold that ended after this time is in the history. For one that does not say, its oldest hold tells."""
    if history.complete_since:
        return history.complete_since
    return min(map(_end, history.holds), default=history.metadata.creation_timestamp)


def _corrects(hold: Assignment, recorded: Assignment) -> bool:
    """Returns whether the hold tells its true end, or that a pod which seemed only deleted had failed."""
    if recorded.end_estimated and not hold.end_estimated:
        return True
    return hold.failed and recorded.ended_by is EndedBy.USER


def extended(history: DeviceHistory, ended: Iterable[Assignment], gap_until: datetime | None = None) -> DeviceHistory:
    """With these holds too. Holds that ended until `gap_until` may have been lost on their way here.

    A hold that is recorded already stays as it is, unless the new version corrects it. Those that
    came first make room, so even one that ended long ago is listed for long enough to be copied.
    """
    by_key, sequence = {key_of(hold): hold for hold in history.holds}, history.sequence or 0
    if gap_until and gap_until > (complete_since(history) or gap_until):
        sequence += 1
    for hold in ended:
        known = by_key.get(key_of(hold))
        if known is None or _corrects(hold, known):
            by_key[key_of(hold)] = PastHold(**dict(hold) | {"sequence": (sequence := sequence + 1)})
    arrived = sorted(by_key.values(), key=lambda hold: (hold.sequence or 0, _end(hold)))
    room = _fitting(arrived[::-1], limits.HISTORY_HOLDS, _MAX_BYTES)
    kept = sorted(arrived[-room:], key=_end)
    since = max(filter(None, (complete_since(history), gap_until, *map(_end, arrived[:-room]))), default=None)
    return history.replace(holds=kept, count=len(kept), sequence=sequence or None, complete_since=since)


def with_changes(history: DeviceHistory, changes: Iterable[Change]) -> DeviceHistory:
    """The sequence alone names no change: it starts again if the inventory is lost while the agent is down."""
    once = {(change.time, change.sequence): change for change in (*changes, *history.changes)}
    newest = [once[key] for key in sorted(once, reverse=True)]
    return history.replace(changes=newest[: _fitting(newest, limits.HISTORY_CHANGES, _CHANGES_BYTES)][::-1])
