"""The SQL that adds up ticks exactly, although a fleet's total does not fit the 64 bits that SQLite has.

Each rate is split into a high and a low half, which are summed apart and joined in Python. Most uses have an entire
device and need no multiplication, so only their seconds are summed.
"""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Table, cast, func, true

from devledger.archive.store.arithmetic import Arithmetic, write_number
from devledger.archive.store.idle_sums import count_idle_seconds
from devledger.archive.store.schema import uses
from devledger.history.idle_time import IdleTime
from devledger.history.ticks import WHOLE_DEVICE
from devledger.history.usage import Period

_HALF = 2**14


class TickSums:
    """The sums of a period, over `uses` or `adjustments`."""

    def __init__(self, dialect: str, table: Table, period: Period) -> None:
        self._arithmetic = Arithmetic(dialect)
        self._table = table
        self._period = period
        end = self._arithmetic.least(table.c.ended_at, write_number(period.end))
        start = self._arithmetic.greatest(table.c.started_at, write_number(period.start))
        seconds = self._arithmetic.greatest(end - start, write_number(0))

        self.columns: list[ColumnElement[Any]] = []
        """What a query must select, so that `read_ticks` can read its rows."""
        self._rate: ColumnElement[Any]
        if table is uses:
            # This is `ticks.to_rate`. A cast cuts the fraction off in SQLite, but rounds it in PostgreSQL.
            unrounded = uses.c.share * write_number(WHOLE_DEVICE) + write_number(0.5)
            self._rate = cast(unrounded if dialect == "sqlite" else func.floor(unrounded), BigInteger)
            self._add_halves("estimated", seconds, self._rate, uses.c.estimated)
        else:
            self._rate = table.c.rate
            self._add_halves("estimated", seconds, table.c.estimated_rate, table.c.estimated_rate != write_number(0))
        self._add_ticks("billed", seconds)

    def add_idle_time(self, now: int) -> None:
        """Adds the columns for `read_idle_ticks`. A query of `adjustments` must then join `uses`."""
        seconds = count_idle_seconds(self._arithmetic, self._table, self._period, now)
        self._add_ticks("measured", seconds.measured)
        self._add_ticks("idle", seconds.idle)

    def _add_ticks(self, name: str, seconds: ColumnElement[Any]) -> None:
        if self._table is not uses:
            self._add_halves(name, seconds, self._rate, true())
            return
        is_whole = uses.c.share == write_number(1)
        self.columns.append(func.sum(seconds).filter(is_whole).label(f"{name}_whole"))
        self._add_halves(name, seconds, self._rate, ~is_whole)

    def _add_halves(
        self, name: str, seconds: ColumnElement[Any], rate: ColumnElement[Any], condition: ColumnElement[bool]
    ) -> None:
        divisor = write_number(_HALF)
        for half, part in (("high", rate // divisor), ("low", rate % divisor)):
            total = func.sum(seconds * part).filter(condition)
            self.columns.append(total.label(f"{name}_{half}"))

    def read_ticks(self, row: Mapping[str, Any]) -> tuple[int, int]:
        """Returns the ticks of a row, and the estimated part of them."""
        return _join_sums(row, "billed"), _join_sums(row, "estimated")

    def read_idle_ticks(self, row: Mapping[str, Any]) -> IdleTime:
        return IdleTime(_join_sums(row, "measured"), _join_sums(row, "idle"))


def _join_sums(row: Mapping[str, Any], name: str) -> int:
    whole_seconds = int(row.get(f"{name}_whole") or 0)
    return whole_seconds * WHOLE_DEVICE + int(row[f"{name}_high"] or 0) * _HALF + int(row[f"{name}_low"] or 0)
