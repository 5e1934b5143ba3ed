"""How commands print: results on standard output in the form that `-o` asks for, messages on standard error.

Cells and messages hold text from pods and hardware, so nothing here reads markup or lets a control code through.
"""

import csv
import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer
import yaml
from rich.cells import cell_len, set_cell_size

_GAP = "   "
_NARROWEST = 12
_FORMULA_STARTS = ("=", "+", "-", "@")


class Format(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    YAML = "yaml"
    CSV = "csv"

    @property
    def structured(self) -> bool:
        return self in (Format.JSON, Format.YAML)


Output = Annotated[
    Format, typer.Option("--output", "-o", case_sensitive=False, help="How to print. Only `table` shortens cells.")
]

Cell = str | int | None


@dataclass(frozen=True, slots=True)
class Column:
    header: str
    wide: bool = False
    """Shown only by `-o wide` and `-o csv`."""


def printable(text: str) -> str:
    """`text` on one line, with each character that a terminal would act on spelt as an escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(message: str) -> None:
    """Tell the user something that is not the result."""
    print(printable(message), file=sys.stderr)


def show(
    output: Format, columns: Sequence[Column | str], rows: Iterable[Sequence[Cell]], document: object, empty: str = ""
) -> None:
    """Print a result: `document` as JSON or YAML, else `rows`. An empty table gives way to the message `empty`."""
    if output.structured:
        show_document(output, document)
        return
    every = [Column(column) if isinstance(column, str) else column for column in columns]
    shown = [position for position, column in enumerate(every) if output is not Format.TABLE or not column.wide]
    headers = [every[position].header for position in shown]
    cells = [[row[position] for position in shown] for row in rows]
    if output is Format.CSV:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(headers)
        writer.writerows(map(_csv_cell, row) for row in cells)
    elif cells:
        print(table(headers, cells, _terminal_width() if output is Format.TABLE else None))
    elif empty:
        say(empty)


def show_document(output: Format, document: object) -> None:
    """Print plain data as JSON if that was asked for, else as YAML."""
    if output is Format.JSON:
        print(json.dumps(document, indent=2))
    else:
        print(yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=120), end="")


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]], width: int | None = None) -> str:
    """Aligned columns, as kubectl prints them. The widest are shortened until a line fits `width`."""
    lines = [list(headers), *(["<none>" if c in (None, "") else printable(str(c)) for c in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if width is not None:
        room = width - len(_GAP) * (len(widths) - 1)
        cap = next((cap for cap in range(room, _NARROWEST, -1) if sum(min(w, cap) for w in widths) <= room), _NARROWEST)
        widths = [min(w, max(cap, len(header))) for w, header in zip(widths, headers, strict=True)]
    return "\n".join(_GAP.join(map(_fitted, line, widths)).rstrip() for line in lines)


def _fitted(text: str, width: int) -> str:
    return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def _terminal_width() -> int | None:
    return (os.get_terminal_size(sys.stdout.fileno()).columns or None) if sys.stdout.isatty() else None


def _csv_cell(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    # A spreadsheet would run such a cell as a formula; the apostrophe makes it text.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
