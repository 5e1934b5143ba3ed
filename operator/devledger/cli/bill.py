"""Prints the answer of `devledger usage` as a table, CSV, JSON or YAML.

A table ends with a total, which is the sum of the rows as they are shown. CSV and JSON have none, because a program
would add it to the rows.

Programs read standard output alone. So in their formats, a bill that may be incomplete always has a row that says so,
even if no usage is known.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from devledger.api.model import Json
from devledger.api.wording import format_short_list
from devledger.cli.output import Cell, Column, Format, build_incomplete_field, format_time_cell, print_result
from devledger.cli.past import build_completeness_fields
from devledger.history.prices import PriceList
from devledger.history.usage import RECORDED_FACTS, UsageOptions, UsagePart, UsageTotal
from devledger.queries.query import Gap, GapReason, find_complete_since, list_gap_reasons

_TABLE_HOUR_DECIMALS = 3
_CSV_HOUR_DECIMALS = 6  # CSV gets more digits than a table, because its values are multiplied and added up.
_BLANK = " "  # A table would show an empty cell as <none>.

_Cells = dict[str, Cell]
"""The cells of one row, by the name of their column."""


class _Line(NamedTuple):
    total: UsageTotal
    cost: Decimal | None = None
    unpriced: Sequence[UsagePart] = ()


@dataclass(frozen=True)
class Bill:
    totals: Sequence[UsageTotal]
    gaps: list[Gap]
    options: UsageOptions
    prices: PriceList | None
    since: datetime | None
    until: datetime

    @cached_property
    def _lines(self) -> list[_Line]:
        if self.prices is None:
            return [_Line(total) for total in self.totals]
        return [_Line(total, *self.prices.compute_cost(total.parts)) for total in self.totals]

    def print(self, output: Format) -> None:
        lines = self._lines
        if not lines and self.gaps and not output.is_table:
            lines = [_Line(UsageTotal(key="", keys=dict.fromkeys(self.options.by, ""), device_hours=0))]

        columns = self._build_columns()
        cells_of_rows = [self._build_cells(line, output) for line in lines]
        if output.is_table and lines and (self.prices or self._has_total_of_hours):
            cells_of_rows.append(self._build_total_cells(cells_of_rows))
        rows = []
        for cells in cells_of_rows:
            rows.append([cells.get(name) for name in columns])
        document = [self._build_json_row(line) for line in lines]
        print_result(output, list(columns.values()), rows, document, "No device usage found.")

    def find_price_gaps(self) -> Iterator[Gap]:
        """Yields a gap that names the devices without a price. It concerns only their rows, so it is not in `gaps`."""
        without_match = set()
        undescribed = set()
        for line in self._lines:
            for part in line.unpriced:
                device = str(part.facts.get("model") or part.facts["resource"])
                if part.described:
                    without_match.add(device)
                else:
                    undescribed.add(device)

        if without_match:
            message = f"No price matches {format_short_list(sorted(without_match))}, so some rows have no cost."
            yield Gap(GapReason.UNPRICED, message)
        if undescribed:
            message = (
                f"The price of {format_short_list(sorted(undescribed))} is not known, so some rows have no cost. "
                f"A device that no inventory lists can be priced only by {', '.join(RECORDED_FACTS)}."
            )
            yield Gap(GapReason.UNPRICED, message)

    def _build_columns(self) -> dict[str, Column]:
        """Returns the columns by name. That is the header, or for a key its grouping, since labels differ in case."""
        columns = [Column("UNHELD")] if self.options.unheld else []
        columns += [Column("DEVICE_HOURS"), Column("ESTIMATED_HOURS", sparse=True)]
        if self.prices:
            columns += [Column("COST"), Column("CURRENCY")]
        columns += [Column(header, wide=True) for header in ("SINCE", "UNTIL", "COMPLETE_SINCE", "INCOMPLETE")]
        if "device" in self.options.by:
            columns += [Column("HARDWARE_ID", wide=True), Column("GONE", sparse=True)]
        key_columns = {grouping: Column(grouping.upper()) for grouping in self.options.by}
        return key_columns | {column.header: column for column in columns}

    @cached_property
    def _shared_reasons(self) -> list[GapReason]:
        return list_gap_reasons(self.gaps)

    @cached_property
    def _shared_cells(self) -> _Cells:
        return {
            "CURRENCY": self.prices.currency if self.prices else None,
            "SINCE": format_time_cell(self.since),
            "UNTIL": format_time_cell(self.until),
            "COMPLETE_SINCE": format_time_cell(find_complete_since(self.gaps)),
        }

    @cached_property
    def _shared_fields(self) -> Json:
        fields: Json = {}
        if self.prices:
            fields["currency"] = self.prices.currency
        if self.since:
            fields["since"] = format_time_cell(self.since)
        fields["until"] = format_time_cell(self.until)
        return fields | build_completeness_fields(self.gaps)

    def _list_reasons(self, line: _Line) -> list[GapReason]:
        if line.unpriced:
            return sorted([*self._shared_reasons, GapReason.UNPRICED])
        return self._shared_reasons

    def _build_cells(self, line: _Line, output: Format) -> _Cells:
        total = line.total
        decimals = _CSV_HOUR_DECIMALS if output is Format.CSV else _TABLE_HOUR_DECIMALS
        cells: _Cells = {
            **total.keys,
            **self._shared_cells,
            "UNHELD": "yes" if total.unheld else "no",
            "DEVICE_HOURS": f"{total.device_hours:.{decimals}f}",
            "INCOMPLETE": ",".join(self._list_reasons(line)),
            "HARDWARE_ID": total.hardware_id,
            "GONE": "yes" if total.gone else None,
        }
        if total.estimated_hours or output is Format.CSV:
            cells["ESTIMATED_HOURS"] = f"{total.estimated_hours:.{decimals}f}"
        if line.cost is not None:
            cells["COST"] = f"{line.cost:f}"
        elif output.is_table:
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
            cells["DEVICE_HOURS"] = _add_up_column("DEVICE_HOURS", cells_of_rows)
            cells["ESTIMATED_HOURS"] = _add_up_column("ESTIMATED_HOURS", cells_of_rows)
        if self.prices:
            is_unpriced = any(line.unpriced for line in self._lines)
            cells["COST"] = GapReason.UNPRICED if is_unpriced else _add_up_column("COST", cells_of_rows)
            cells["CURRENCY"] = self.prices.currency
        return cells

    def _build_json_row(self, line: _Line) -> Json:
        row = line.total.replace(parts=[]).to_json()
        if line.cost is not None:
            row["cost"] = f"{line.cost:f}"  # Most JSON parsers would turn a number into a float.
        return row | self._shared_fields | build_incomplete_field(self._list_reasons(line))


def _add_up_column(name: str, cells_of_rows: Sequence[_Cells]) -> Cell:
    """Returns the sum of the numbers as they are shown, or None if the column is empty."""
    numbers = [Decimal(str(cells[name])) for cells in cells_of_rows if name in cells]
    return f"{sum(numbers):f}" if numbers else None
