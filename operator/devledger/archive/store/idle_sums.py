"""The SQL for the measured and the idle seconds of a row, as `history/idle_time.py` defines them."""

from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Table, Update, case, func

from devledger.archive.store.arithmetic import Arithmetic, write_number
from devledger.archive.store.schema import RUNNING, adjustments, uses
from devledger.history.usage import Period

IS_ADJUSTED_USE = (uses.c.hold_id == adjustments.c.hold_id) & (uses.c.position == adjustments.c.position)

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
    computed = _count_between(arithmetic, start, end, now)

    # Nearly every row lies within the period, and then its stored totals are the answer.
    has_totals = (table.c.started_at >= period_start) & (table.c.ended_at <= period_end)
    totals = IdleSeconds(_ACTIVE_SECONDS + _IDLE_SECONDS, uses.c.idle_seconds)
    if table is adjustments:
        has_totals &= adjustments.c.measured_seconds.is_not(None)
        totals = IdleSeconds(adjustments.c.measured_seconds, adjustments.c.idle_seconds)
    has_time = end > start
    return IdleSeconds(
        measured=case((has_totals, totals.measured), (has_time, computed.measured)),
        idle=case((has_totals, totals.idle), (has_time, computed.idle)),
    )


@cache
def build_totals_update(dialect: str) -> Update:
    """Returns the statement that fills in the totals which the adjustments of ended uses lack."""
    unused_now = 0  # Only a running use's seconds depend on the present time.
    seconds = _count_between(Arithmetic(dialect), adjustments.c.started_at, adjustments.c.ended_at, unused_now)
    return (
        adjustments.update()
        .where(adjustments.c.measured_seconds.is_(None), IS_ADJUSTED_USE, uses.c.ended_at + _ZERO != RUNNING)
        .values(measured_seconds=seconds.measured, idle_seconds=seconds.idle)
    )


def _count_between(arithmetic: Arithmetic, start: ColumnElement[Any], end: ColumnElement[Any], now: int) -> IdleSeconds:
    before, after = _count_until(arithmetic, start, now), _count_until(arithmetic, end, now)
    return IdleSeconds(after.measured - before.measured, after.idle - before.idle)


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
