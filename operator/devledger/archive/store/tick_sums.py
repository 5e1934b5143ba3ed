"""The SQL that adds up ticks exactly, although a fleet's total does not fit the 64 bits that SQLite has.

Each rate is split into a high and a low half, which are summed apart and joined in Python. Most uses have an entire
device and need no multiplication, so only their seconds are summed.
"""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Table, cast, func, literal_column, true

from devledger.archive.store.schema import uses
from devledger.history.ticks import WHOLE_DEVICE
from devledger.history.usage import Period

_HALF = 2**14


def _write_number(number: float) -> ColumnElement[Any]:
    """Returns a number as a part of the statement's text, which a database evaluates faster than a parameter."""
    return literal_column(str(number), BigInteger)


class TickSums:
    """The sums of a period, over `uses` or `adjustments`."""

    def __init__(self, dialect: str, table: Table, period: Period) -> None:
        least, greatest = (func.min, func.max) if dialect == "sqlite" else (func.least, func.greatest)
        end = least(table.c.ended_at, _write_number(period.end))
        start = greatest(table.c.started_at, _write_number(period.start))
        self._seconds = greatest(end - start, _write_number(0))

        self.columns: list[ColumnElement[Any]] = []
        """What a query must select, so that `read_ticks` can read its rows."""
        if table is not uses:
            self._add_halves("billed", table.c.rate, true())
            self._add_halves("estimated", table.c.estimated_rate, table.c.estimated_rate != _write_number(0))
            return
        # This is `ticks.to_rate`. A cast cuts the fraction off in SQLite, but rounds it in PostgreSQL.
        unrounded = uses.c.share * _write_number(WHOLE_DEVICE) + _write_number(0.5)
        rate = cast(unrounded if dialect == "sqlite" else func.floor(unrounded), BigInteger)
        is_whole = uses.c.share == _write_number(1)
        self.columns.append(func.sum(self._seconds).filter(is_whole).label("whole_seconds"))
        self._add_halves("billed", rate, ~is_whole)
        self._add_halves("estimated", rate, uses.c.estimated)

    def _add_halves(self, name: str, rate: ColumnElement[Any], condition: ColumnElement[bool]) -> None:
        divisor = _write_number(_HALF)
        for half, part in (("high", rate // divisor), ("low", rate % divisor)):
            total = func.sum(self._seconds * part).filter(condition)
            self.columns.append(total.label(f"{name}_{half}"))

    def read_ticks(self, row: Mapping[str, Any]) -> tuple[int, int]:
        """Returns the ticks of a row, and the estimated part of them."""

        def join_halves(name: str) -> int:
            return int(row[f"{name}_high"] or 0) * _HALF + int(row[f"{name}_low"] or 0)

        return int(row.get("whole_seconds") or 0) * WHOLE_DEVICE + join_halves("billed"), join_halves("estimated")
