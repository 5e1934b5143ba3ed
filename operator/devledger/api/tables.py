"""The cells and columns of a table, and its form as CSV. The commands and the web page write the same CSV.

Cells contain text from pods and hardware, which cannot be trusted. So control characters are escaped, and no cell can
become a formula in a spreadsheet.
"""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

_FORMULA_PREFIXES = ("=", "+", "-", "@")

Cell = str | float | None


@dataclass(frozen=True, slots=True)
class Column:
    header: str
    wide: bool = False
    """Whether the column is left out of the default table. `-o wide` and `-o csv` show it."""
    sparse: bool = False
    """Whether a table leaves the column out when no row has a value for it. CSV always has it."""


def escape_unprintable(text: str) -> str:
    """Returns the text on one line, with an escape for each character that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(_escape_if_unprintable(character) for character in text)


def _escape_if_unprintable(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()


def iter_csv_lines(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Iterator[str]:
    """Yields the header and then each row, with their line ends."""
    line = io.StringIO()
    writer = csv.writer(line, lineterminator="\n")
    for row in chain([headers], rows):
        line.seek(0)
        line.truncate()
        writer.writerow([_format_csv_cell(cell) for cell in row])
        yield line.getvalue()


def _format_csv_cell(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = escape_unprintable(cell)
    if text.lstrip().startswith(_FORMULA_PREFIXES):
        # A spreadsheet would run this cell as a formula. The apostrophe makes it text.
        return f"'{text}"
    return text
