"""Lays out the answer of `devledger usage` as the rows of a table, CSV or JSON, for the command and the web page.

A table ends with a total, which is the sum of the rows as they are shown. CSV and JSON have none, because a program
would add it to the rows.

Programs read standard output alone. So in their formats, a bill that may be incomplete always has a row that says so,
even if no usage is known.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from devledger.api.model import Json, format_time
from devledger.api.tables import Cell, Column, iter_csv_lines
from devledger.history.prices import PriceList
from devledger.history.usage import UsageOptions, UsagePart, UsageTotal
from devledger.queries.price_warnings import find_unpriced_gaps, list_price_warnings
from devledger.queries.query import Answer, Gap, GapReason, find_complete_since, list_gap_reasons
from devledger.queries.usage import Usage

_FACTS_THAT_NAME_A_DEVICE = {"model", "resource"}
"""A message about a missing price names the devices by these."""
_TABLE_HOUR_DECIMALS = 3
_CSV_HOUR_DECIMALS = 6  # CSV gets more digits than a table, because its values are multiplied and added up.
_BLANK = " "  # A table would show an empty cell as <none>.

_Cells = dict[str, Cell]
"""The cells of one row, by the name of their column."""


class _Line(NamedTuple):
    total: UsageTotal
    cost: Decimal | None = None
    unpriced: Sequence[UsagePart] = ()


def list_facts_to_split_by(prices: PriceList | None) -> tuple[str, ...] | None:
    """Returns the `split_by` of the `UsageOptions` whose answer can be billed at these prices."""
    return tuple(sorted(prices.tested_facts | _FACTS_THAT_NAME_A_DEVICE)) if prices else None


@dataclass(frozen=True)
class Bill:
    totals: Sequence[UsageTotal]
    gaps: list[Gap]
    options: UsageOptions
    prices: PriceList | None
    since: datetime | None
    until: datetime

    @classmethod
    def from_answer(cls, question: Usage, answer: Answer[UsageTotal], prices: PriceList | None) -> "Bill":
        until = min(question.wanted.until or question.now, question.now)
        return cls(answer.rows, answer.gaps, question.options, prices, question.wanted.since, until)

    @cached_property
    def _lines(self) -> list[_Line]:
        if self.prices is None:
            return [_Line(total) for total in self.totals]
        return [_Line(total, *self.prices.compute_cost(total.parts)) for total in self.totals]

    @property
    def _lines_for_programs(self) -> list[_Line]:
        if self._lines or not self.gaps:
            return self._lines
        return [_Line(UsageTotal(key="", keys=dict.fromkeys(self.options.by, ""), device_hours=0))]

    def list_columns(self) -> list[Column]:
        return list(self._build_columns().values())

    def build_table(self) -> tuple[list[_Cells], _Cells | None]:
        """Returns the cells of each of `totals`, and those of the total if the rows can be added up."""
        cells_of_rows = [self._build_cells(line, for_csv=False) for line in self._lines]
        has_total = cells_of_rows and (self.prices or self._has_total_of_hours)
        return cells_of_rows, self._build_total_cells(cells_of_rows) if has_total else None

    def iter_table_rows(self) -> Iterator[list[Cell]]:
        cells_of_rows, total = self.build_table()
        return self._put_in_column_order([*cells_of_rows, total] if total else cells_of_rows)

    def iter_csv_rows(self) -> Iterator[list[Cell]]:
        return self._put_in_column_order(self._build_cells(line, for_csv=True) for line in self._lines_for_programs)

    def format_csv(self) -> str:
        headers = [column.header for column in self.list_columns()]
        return "".join(iter_csv_lines(headers, self.iter_csv_rows()))

    def list_json_rows(self) -> list[Json]:
        return [self._build_json_row(line) for line in self._lines_for_programs]

    def _put_in_column_order(self, cells_of_rows: Iterable[_Cells]) -> Iterator[list[Cell]]:
        names = list(self._build_columns())
        for cells in cells_of_rows:
            yield [cells.get(name) for name in names]

    def list_price_warnings(self) -> list[str]:
        if self.prices is None:
            return []
        return list_price_warnings(self.prices, chain.from_iterable(total.parts for total in self.totals))

    def find_price_gaps(self) -> Iterator[Gap]:
        """Yields a gap that names the devices without a price. It concerns only their rows, so it is not in `gaps`."""
        return find_unpriced_gaps(chain.from_iterable(line.unpriced for line in self._lines))

    def _build_columns(self) -> dict[str, Column]:
        """Returns the columns by name. That is the header, or for a key its grouping, since labels differ in case."""
        columns = [Column("UNHELD")] if self.options.unheld else []
        columns += [Column("DEVICE_HOURS"), Column("ESTIMATED_HOURS", sparse=True)]
        if self.prices:
            columns += [Column("COST"), Column("CURRENCY")]
        columns += [Column(header, wide=True) for header in ("SINCE", "UNTIL", "COMPLETE_SINCE", "INCOMPLETE")]
        if "device" in self.options.by:
            columns += [Column("HARDWARE_ID", wide=True), Column("GONE", sparse=True)]
        columns += [Column("IDLE_HOURS", sparse=True), Column("MEASURED_HOURS", sparse=True)]
        key_columns = {grouping: Column(grouping.upper()) for grouping in self.options.by}
        return key_columns | {column.header: column for column in columns}

    @cached_property
    def _shared_reasons(self) -> list[GapReason]:
        return list_gap_reasons(self.gaps)

    @cached_property
    def _shared_cells(self) -> _Cells:
        complete_since = find_complete_since(self.gaps)
        return {
            "CURRENCY": self.prices.currency if self.prices else None,
            "SINCE": format_time(self.since) if self.since else None,
            "UNTIL": format_time(self.until),
            "COMPLETE_SINCE": format_time(complete_since) if complete_since else None,
        }

    def _list_reasons(self, line: _Line) -> list[GapReason]:
        if line.unpriced:
            return sorted([*self._shared_reasons, GapReason.UNPRICED])
        return self._shared_reasons

    def _build_cells(self, line: _Line, *, for_csv: bool) -> _Cells:
        total = line.total
        decimals = _CSV_HOUR_DECIMALS if for_csv else _TABLE_HOUR_DECIMALS
        cells: _Cells = {
            **total.keys,
            **self._shared_cells,
            "UNHELD": "yes" if total.unheld else "no",
            "DEVICE_HOURS": f"{total.device_hours:.{decimals}f}",
            "INCOMPLETE": ",".join(self._list_reasons(line)),
            "HARDWARE_ID": total.hardware_id,
            "GONE": "yes" if total.gone else None,
        }
        if total.estimated_hours or for_csv:
            cells["ESTIMATED_HOURS"] = f"{total.estimated_hours:.{decimals}f}"
        if total.idle_hours is not None:
            cells["IDLE_HOURS"] = f"{total.idle_hours:.{decimals}f}"
            cells["MEASURED_HOURS"] = f"{total.measured_hours:.{decimals}f}"
        if line.cost is not None:
            cells["COST"] = f"{line.cost:f}"
        elif not for_csv:
            cells["COST"] = GapReason.UNPRICED
        return cells

    @property
    def _has_total_of_hours(self) -> bool:
        """Rows that are kept apart by their resource stay apart, since GPU hours plus USB hours mean nothing."""
        resources = {total.keys.get("resource") for total in self.totals}
        return len(resources) == 1

    def _build_total_cells(self, cells_of_rows: Sequence[_Cells]) -> _Cells:
        cells: _Cells = {}
        for name in self._build_columns():
            if any(row.get(name) for row in cells_of_rows) or name in self.options.by:
                cells[name] = _BLANK
        cells[self.options.by[0]] = "TOTAL"
        if self._has_total_of_hours:
            for name in ("DEVICE_HOURS", "ESTIMATED_HOURS", "IDLE_HOURS", "MEASURED_HOURS"):
                cells[name] = _add_up_column(name, cells_of_rows)
        if self.prices:
            is_unpriced = any(line.unpriced for line in self._lines)
            cells["COST"] = GapReason.UNPRICED if is_unpriced else _add_up_column("COST", cells_of_rows)
            cells["CURRENCY"] = self.prices.currency
        return cells

    def _build_json_row(self, line: _Line) -> Json:
        row = line.total.replace(parts=[]).to_json()
        if line.cost is not None:
            row["cost"] = f"{line.cost:f}"  # Most JSON parsers would turn a number into a float.
        other_fields = {
            "currency": self._shared_cells["CURRENCY"],
            "since": self._shared_cells["SINCE"],
            "until": self._shared_cells["UNTIL"],
            "incomplete": [str(reason) for reason in self._list_reasons(line)],
            "completeSince": self._shared_cells["COMPLETE_SINCE"],
        }
        return row | {name: value for name, value in other_fields.items() if value}


def _add_up_column(name: str, cells_of_rows: Sequence[_Cells]) -> Cell:
    """Returns the sum of the numbers as they are shown, or None if the column is empty."""
    numbers = [Decimal(str(cells[name])) for cells in cells_of_rows if name in cells]
    return f"{sum(numbers):f}" if numbers else None
