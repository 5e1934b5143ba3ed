"""Tells how much of a span of time a use was measured, and how much of it was idle.

A use keeps only totals, and the start of its last idle period. So that period is placed where it was, and the rest of
the totals is spread evenly over the time before it. A span gets the difference of two running counts of whole seconds.
Consecutive spans therefore add up, and no span has more idle seconds than measured ones, or more of those than it
lasts.

`archive/store/idle_sums.py` is the same computation in SQL.
"""

from datetime import datetime
from typing import NamedTuple

from devledger.history.records import DeviceUse


class IdleTime(NamedTuple):
    """Its unit is seconds, or ticks once it is weighted by a share."""

    measured: int = 0
    idle: int = 0


def count_idle_seconds(use: DeviceUse, start: int, end: int, now: int) -> IdleTime:
    """Counts within a span that lies inside the use. All times are seconds since the epoch."""
    if end <= start or not use.has_activity:
        return IdleTime()
    before, after = _count_until(use, start, now), _count_until(use, end, now)
    return IdleTime(after.measured - before.measured, after.idle - before.idle)


def find_last_idle_start(use: DeviceUse) -> int | None:
    """Returns the time from which all of the use counts as idle, if it is idle or ended so.

    That is `idle_since`, unless the agent has missed a part of the time since then.
    """
    counted_until = use.counted_until or use.ended_at
    if use.idle_since is None or counted_until is None:
        return None
    return max(_to_seconds(use.idle_since), _to_seconds(counted_until) - (use.idle_seconds or 0))


def _count_until(use: DeviceUse, time: int, now: int) -> IdleTime:
    """Counts from the use's start."""
    started_at = _to_seconds(use.started_at)
    counted_until = use.counted_until or use.ended_at
    totals_end = _to_seconds(counted_until) if counted_until else now
    last_idle_start = find_last_idle_start(use)
    spread_end = totals_end if last_idle_start is None else last_idle_start

    spread_idle = (use.idle_seconds or 0) - (totals_end - spread_end)
    spread_measured = (use.active_seconds or 0) + spread_idle
    spread_length = max(spread_end - started_at, spread_measured, 1)
    measured = spread_measured * min(time - started_at, spread_length) // spread_length
    idle = spread_idle * measured // max(spread_measured, 1)

    last_period = 0 if last_idle_start is None else max(time - last_idle_start, 0)
    return IdleTime(measured + last_period, idle + last_period)


def _to_seconds(time: datetime) -> int:
    return int(time.timestamp())
