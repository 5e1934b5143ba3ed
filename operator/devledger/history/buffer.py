"""Adds ended holds and hardware changes to a node's DeviceHistory, which is a bounded buffer of the newest ones.

A history is limited both in entries and in bytes. When holds are dropped to make room, `completeSince` moves forward,
so a reader always knows from when the history is complete. Each added hold gets the next `sequence` number, by which
the archive finds the holds that it has not copied yet, and notices any that it has missed.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime

from devledger.api import limits
from devledger.api.kinds import DeviceHistory, Outage, PastHold
from devledger.api.model import Model
from devledger.api.status import Assignment, Change, EndedBy
from devledger.history.errors import count_errors

# An object may have 1.5 MiB. A limit on entries is not enough, because one hold may have very many devices.
_MAX_HOLDS_BYTES = 1_000_000
_MAX_CHANGES_BYTES = 200_000


def identify_hold(hold: Assignment) -> tuple[object, ...]:
    """Returns what identifies a hold among all of its versions.

    The key includes a device and the start, because a container gets a second hold if its kubelet loses the checkpoint
    and allocates again.
    """
    first_id = min((device.kubelet_id for device in hold.devices), default="")
    return hold.pod_uid, hold.container, hold.resource, hold.claim, first_id, hold.started_at


def count_for_one_write(holds: Sequence[Assignment], changes: Sequence[Change]) -> tuple[int, int]:
    """Returns how many of the holds, and how many of the changes, one write may add.

    A write fills at most half of a history, so a reader that misses one version of the object loses nothing.
    """
    hold_count = _count_fitting(holds, limits.HISTORY_HOLDS // 2, _MAX_HOLDS_BYTES // 2)
    change_count = _count_fitting(changes, limits.HISTORY_CHANGES // 2, _MAX_CHANGES_BYTES // 2)
    return hold_count, change_count


def complete_since(history: DeviceHistory) -> datetime | None:
    """Returns the time after which every hold that ended is in the history.

    For a history that does not state it, that is the earliest end among its holds, or else its own creation.
    """
    if history.complete_since:
        return history.complete_since
    return min(map(_end_of, history.holds), default=history.metadata.creation_timestamp)


def with_holds(history: DeviceHistory, ended: Iterable[Assignment], gap_until: datetime | None = None) -> DeviceHistory:
    """Returns the history with the ended holds added. A recorded hold is only replaced by a version that corrects it.

    `gap_until` says that holds which ended up to that time may have been lost before they could be recorded, as
    when the agent had no room left for them.
    """
    previous_start = complete_since(history)
    sequence = history.sequence or 0
    if gap_until and previous_start and gap_until > previous_start:
        sequence += 1  # The skipped number tells the archive that holds are missing.

    hold_by_key = {identify_hold(hold): hold for hold in history.holds}
    for hold in ended:
        key = identify_hold(hold)
        recorded = hold_by_key.get(key)
        if recorded is None or _is_correction(hold, recorded):
            sequence += 1
            hold_by_key[key] = PastHold(**dict(hold) | {"sequence": sequence})

    # Holds are dropped in the order of their arrival, so one that ended long ago still stays until it has been copied.
    by_arrival = sorted(hold_by_key.values(), key=lambda hold: (hold.sequence or 0, _end_of(hold)))
    kept_count = _count_fitting(by_arrival[::-1], limits.HISTORY_HOLDS, _MAX_HOLDS_BYTES)
    kept = sorted(by_arrival[-kept_count:], key=_end_of)
    dropped = by_arrival[:-kept_count]

    incomplete_until = [time for time in (previous_start, gap_until) if time]
    incomplete_until += [_end_of(hold) for hold in dropped]
    new_start = max(incomplete_until, default=None)
    return history.replace(holds=kept, count=len(kept), sequence=sequence or None, complete_since=new_start)


def with_changes(history: DeviceHistory, changes: Iterable[Change]) -> DeviceHistory:
    """Returns the history with the hardware changes added. A change that is already recorded stays as it is."""
    # The key needs the time, because the sequence starts again if the inventory is lost while the agent is down.
    change_by_key = {(change.time, change.sequence): change for change in (*changes, *history.changes)}
    newest_first = [change_by_key[key] for key in sorted(change_by_key, reverse=True)]
    kept_count = _count_fitting(newest_first, limits.HISTORY_CHANGES, _MAX_CHANGES_BYTES)
    kept = newest_first[:kept_count]
    return history.replace(changes=kept[::-1])


def with_outages(history: DeviceHistory, outages: Iterable[Outage]) -> DeviceHistory:
    """Returns the history with the outages added. Those that overlap are joined, and so are the oldest of too many."""
    joined: list[Outage] = []
    for outage in sorted((*history.outages, *outages), key=lambda outage: outage.since):
        if joined and outage.since <= joined[-1].until:
            joined[-1] = joined[-1].replace(until=max(joined[-1].until, outage.until))
        else:
            joined.append(outage)
    if len(joined) > limits.HISTORY_OUTAGES:
        since = joined[0].since
        joined = joined[-limits.HISTORY_OUTAGES :]
        joined[0] = joined[0].replace(since=since)
    return history.replace(outages=joined)


def find_last_activity(history: DeviceHistory) -> datetime | None:
    """Returns the latest time at which a hold of the node has ended, or may have ended without being listed."""
    times = [_end_of(hold) for hold in history.holds]
    if history.complete_since:
        times.append(history.complete_since)
    return max(times, default=None)


def _end_of(hold: Assignment) -> datetime:
    return hold.ended_at or hold.started_at


def _count_fitting(entries: Sequence[Model], max_entries: int, max_bytes: int) -> int:
    """Returns how many of the first entries fit in both limits. It is at least 1, so a huge entry blocks nothing."""
    count = 0
    total_bytes = 0
    for entry in entries[:max_entries]:
        total_bytes += len(entry.model_dump_json(exclude_defaults=True))
        if total_bytes > max_bytes:
            break
        count += 1
    return max(1, count)


def _is_correction(hold: Assignment, recorded: Assignment) -> bool:
    """Returns whether the hold has the true end, shows that a deleted pod had failed, or has errors that came late."""
    if hold.ended_at == recorded.ended_at and count_errors(hold) > count_errors(recorded):
        return True
    if recorded.end_estimated and not hold.end_estimated:
        return True
    return hold.failed and recorded.ended_by is EndedBy.USER
