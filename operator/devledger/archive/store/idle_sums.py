"""The SQL for the measured and the idle seconds of a row, as `history/idle_time.py` defines them."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Table, case, func

from devledger.archive.store.arithmetic import Arithmetic, write_number
from devledger.archive.store.schema import RUNNING, uses
from devledger.history.usage import Period

_ZERO, _ONE = write_number(0), write_number(1)
_ACTIVE_SECONDS = func.coalesce(uses.c.active_seconds, _ZERO)
_IDLE_SECONDS = func.coalesce(uses.c.idle_seconds, _ZERO)


class IdleSeconds(NamedTuple):
    measured: ColumnElement[Any]
    idle: ColumnElement[Any]


def count_idle_seconds(arithmetic: Arithmetic, table: Table, period: Period, now: int) -> IdleSeconds:
    """Counts within the part of a row that is in the period. A row of `adjustments` must be joined with its use."""
    period_start, period_end = write_number(period.start), write_number(period.end)
    start = arithmetic.greatest(table.c.started_at, period_start)
    end = arithmetic.least(table.c.ended_at, period_end)
    before, after = _count_until(arithmetic, start, now), _count_until(arithmetic, end, now)

    # Nearly every use lies within the period, and then its totals are the answer.
    if table is uses:
        is_entire_use = (uses.c.started_at >= period_start) & (uses.c.ended_at <= period_end)
    else:
        is_entire_use = (start == uses.c.started_at) & (end == uses.c.ended_at)
    has_time = end > start
    return IdleSeconds(
        measured=case((is_entire_use, _ACTIVE_SECONDS + _IDLE_SECONDS), (has_time, after.measured - before.measured)),
        idle=case((is_entire_use, uses.c.idle_seconds), (has_time, after.idle - before.idle)),
    )


def _count_until(arithmetic: Arithmetic, time: ColumnElement[Any], now: int) -> IdleSeconds:
    least, greatest = arithmetic.least, arithmetic.greatest
    ended_at = func.nullif(uses.c.ended_at, write_number(RUNNING))
    totals_end = func.coalesce(uses.c.counted_until, ended_at, write_number(now))
    spread_end = func.coalesce(uses.c.last_idle_start, totals_end)

    spread_idle = _IDLE_SECONDS - (totals_end - spread_end)
    spread_measured = _ACTIVE_SECONDS + spread_idle
    spread_length = greatest(spread_end - uses.c.started_at, spread_measured, _ONE)
    measured = spread_measured * least(time - uses.c.started_at, spread_length) // spread_length
    idle = spread_idle * measured // greatest(spread_measured, _ONE)

    last_period = greatest(func.coalesce(time - uses.c.last_idle_start, _ZERO), _ZERO)
    return IdleSeconds(measured + last_period, idle + last_period)
