"""How commands print: results on standard output in the form that `-o` asks for, messages on standard error.

Cells and messages hold text from pods and hardware, so nothing here reads markup or lets a control code through.
"""

import codecs
import csv
import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer
from rich.cells import cell_len, set_cell_size

if TYPE_CHECKING:
    from devledger.queries.query import Gap

ESTIMATES = "A time with ~ is an estimate: nobody saw it happen."

_GAP = "   "
_NARROWEST = 12
_GAPS_TOLD = 3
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

Cell = str | float | None


@dataclass(frozen=True, slots=True)
class Column:
    header: str
    wide: bool = False
    """Shown only by `-o wide` and `-o csv`."""
    sparse: bool = False
    """A table has it only where some row has a value for it."""


def _encoding() -> str:
    return codecs.lookup(sys.stdout.encoding or "utf-8").name


def printable(text: str) -> str:
    """`text` on one line, with each character that a terminal would act on or cannot show spelt as an escape."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    return text if text.isascii() else text.encode(_encoding(), "backslashreplace").decode(_encoding())


def say(message: str) -> None:
    """Tell the user something that is not the result."""
    print(printable(message), file=sys.stderr)


def tell(gaps: Iterable["Gap"]) -> None:
    """Say what an answer may lack: the first few gaps of each kind."""
    for reason, group in groupby(sorted(gaps, key=lambda gap: gap.reason), key=lambda gap: gap.reason):
        messages = list(dict.fromkeys(gap.message for gap in group))
        for message in messages[:_GAPS_TOLD]:
            say(f"warning: {message}")
        if messages[_GAPS_TOLD:]:
            say(f"warning: and {len(messages) - _GAPS_TOLD} more of the kind {reason}.")


def mebibytes(amount: int | None) -> Cell:
    """As a selector or `devledger.io/memory` takes it."""
    if amount is None:
        return None
    return f"{amount // 1024}Gi" if amount and amount % 1024 == 0 else f"{amount}Mi"


def moment(time: datetime | None, *, estimated: bool = False) -> Cell:
    from devledger.api.model import format_time  # Slow to load.

    return "~" * estimated + format_time(time) if time else None


def marks(reasons: Sequence[str]) -> dict[str, list[str]]:
    """The key that tells a reader of JSON that the answer is not whole."""
    return {"incomplete": list(map(str, reasons))} if reasons else {}


def show(
    output: Format, columns: Sequence[Column | str], rows: Iterable[Sequence[Cell]], document: object, empty: str = ""
) -> None:
    """Print a result: `document` as JSON or YAML, else `rows`. An empty table gives way to the message `empty`."""
    if output.structured:
        show_document(output, document)
        return
    every = [Column(column) if isinstance(column, str) else column for column in columns]
    rows = list(rows)
    shown = [
        position
        for position, column in enumerate(every)
        if output is not Format.TABLE or not column.wide
        if output is Format.CSV or not column.sparse or any(row[position] for row in rows)
    ]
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
        from devledger.cli.yaml_text import to_yaml  # Slow to load.

        print(to_yaml([document], unicode=_encoding() == "utf-8"), end="")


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
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    return set_cell_size(text, width - 1) + ("…" if _encoding() == "utf-8" else ">")


def _terminal_width() -> int | None:
    return (os.get_terminal_size(sys.stdout.fileno()).columns or None) if sys.stdout.isatty() else None


def _csv_cell(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    # A spreadsheet would run such a cell as a formula; the apostrophe makes it text.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
