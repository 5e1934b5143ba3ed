"""How commands print: results on standard output in the form that `-o` asks for, messages on standard error.

Cells and messages contain text from pods and hardware, which cannot be trusted. So nothing here interprets markup, and
control characters are always escaped.
"""

import codecs
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from rich.cells import cell_len, set_cell_size

from devledger.api.tables import Cell as Cell
from devledger.api.tables import Column as Column
from devledger.api.tables import escape_unprintable, iter_csv_lines

if TYPE_CHECKING:
    from devledger.queries.query import Gap

ESTIMATED_TIME_NOTE = "Times marked ~ are estimates, because the agent did not observe the event."

_COLUMN_SEPARATOR = "   "
_MIN_SHORTENED_WIDTH = 12
_MAX_WARNINGS_PER_REASON = 3
_MAX_NODES_PER_WARNING = 3
_WORD = re.compile(r"[\w.-]*\w")


class Format(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    YAML = "yaml"
    CSV = "csv"

    @property
    def is_structured(self) -> bool:
        return self in (Format.JSON, Format.YAML)

    @property
    def is_table(self) -> bool:
        return self in (Format.TABLE, Format.WIDE)


OutputFlag = Annotated[
    Format,
    typer.Option(
        "--output",
        "-o",
        case_sensitive=False,
        help="The output format. Only `table` shortens cells to fit the terminal.",
    ),
]


class TextFormat(StrEnum):
    """The formats of a command that tells a story, and so has no table."""

    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


TextOutputFlag = Annotated[TextFormat, typer.Option("--output", "-o", case_sensitive=False, help="The output format.")]

Columns = Sequence[Column | str]
"""A plain header stands for a column that is always shown."""


def _get_stdout_encoding() -> str:
    return codecs.lookup(sys.stdout.encoding or "utf-8").name


def make_printable(text: str) -> str:
    """Returns the text on one line, with an escape for each character that a terminal would act on or cannot show."""
    return _escape_unencodable(escape_unprintable(text))


def _escape_unencodable(text: str) -> str:
    if text.isascii():
        return text
    encoding = _get_stdout_encoding()
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    """Prints a message that is not part of the result. It goes to standard error, so it stays out of pipes."""
    print(make_printable(message), file=sys.stderr)


def exit_with_failure(message: str) -> NoReturn:
    """Ends a command whose input was valid, but which could not do what was asked."""
    say(f"devledger: {message}")
    raise typer.Exit(1)


def warn_about_gaps(gaps: Iterable["Gap"]) -> None:
    """Prints what an answer may be missing. Only the first few distinct warnings of each reason are shown."""
    gaps_by_reason: defaultdict[str, list[Gap]] = defaultdict(list)
    for gap in gaps:
        gaps_by_reason[gap.reason].append(gap)

    for reason in sorted(gaps_by_reason):
        messages = _merge_repeated_warnings(gaps_by_reason[reason])
        for message in messages[:_MAX_WARNINGS_PER_REASON]:
            say(f"warning: {message}")
        omitted_count = len(messages) - _MAX_WARNINGS_PER_REASON
        if omitted_count > 0:
            say(f"warning: {omitted_count} more with the reason {reason} not shown.")


def _merge_repeated_warnings(gaps: Iterable["Gap"]) -> list[str]:
    """Returns the gaps' messages. One that repeats for several nodes is given once, with the other nodes' names."""
    gaps_by_wording: defaultdict[str, list[Gap]] = defaultdict(list)
    for gap in gaps:
        gaps_by_wording[_remove_node_details(gap)].append(gap)

    messages = []
    for similar_gaps in gaps_by_wording.values():
        shown_node = _choose_node_to_show(similar_gaps)
        node_messages = list(dict.fromkeys(gap.message for gap in similar_gaps if gap.node == shown_node))
        other_nodes = sorted({gap.node for gap in similar_gaps if gap.node and gap.node != shown_node})
        if other_nodes:
            node_messages[0] += f" (similar on {_format_other_nodes(other_nodes)})"
        messages += node_messages
    return messages


def _remove_node_details(gap: "Gap") -> str:
    """Returns the message without what varies from node to node: the node's name, and counts, times and IDs."""
    if gap.node is None:
        return gap.message

    def mask(match: re.Match[str]) -> str:
        word = match[0]
        is_detail = word == gap.node or any(character.isdigit() for character in word)
        return "*" if is_detail else word

    return _WORD.sub(mask, gap.message)


def _choose_node_to_show(gaps: Sequence["Gap"]) -> str | None:
    """Prefers the node whose data starts last, because its time is the one from which the answer is complete."""
    from devledger.queries.query import find_complete_since

    latest_start = find_complete_since(gaps)
    nodes = [gap.node for gap in gaps if gap.node and gap.complete_since == latest_start]
    return min(nodes, default=None)


def _format_other_nodes(nodes: Sequence[str]) -> str:
    names = ", ".join(nodes[:_MAX_NODES_PER_WARNING])
    if len(nodes) > _MAX_NODES_PER_WARNING:
        names += ", ..."
    return f"{format_count(len(nodes), 'other node')}: {names}"


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def format_memory(mebibytes: int | None) -> Cell:
    """Formats an amount of memory in the form that a selector or `devledger.io/memory` accepts."""
    if mebibytes is None:
        return None
    if mebibytes and mebibytes % 1024 == 0:
        return f"{mebibytes // 1024}Gi"
    return f"{mebibytes}Mi"


def format_time_cell(time: datetime | None, *, estimated: bool = False) -> Cell:
    from devledger.api.model import format_time

    if time is None:
        return None
    return f"~{format_time(time)}" if estimated else format_time(time)


def build_incomplete_field(reasons: Sequence[str]) -> dict[str, list[str]]:
    """Returns the JSON field that says why an answer is incomplete. A complete answer has no such field."""
    if not reasons:
        return {}
    return {"incomplete": [str(reason) for reason in reasons]}


def print_result(
    output: Format, columns: Columns, rows: Iterable[Sequence[Cell]], document: object, empty_message: str = ""
) -> None:
    """Prints `document` as JSON or YAML, or `rows` as a table or CSV. `empty_message` replaces a table without rows.

    JSON and YAML do not consume `rows`, so a caller that passes an iterator does not pay for building the cells.
    """
    if output.is_structured:
        print_document(output, document)
        return

    if output is Format.CSV:  # It has every column, so the rows need not be collected first.
        _print_csv([column if isinstance(column, str) else column.header for column in columns], rows)
        return

    rows = list(rows)
    headers = []
    positions = []
    for position, column_or_header in enumerate(columns):
        column = Column(column_or_header) if isinstance(column_or_header, str) else column_or_header
        if _is_column_shown(column, output, cells=(row[position] for row in rows)):
            headers.append(column.header)
            positions.append(position)
    shown_rows = []
    for row in rows:
        shown_rows.append([row[position] for position in positions])

    if shown_rows:
        max_width = _get_terminal_width() if output is Format.TABLE else None
        print(format_table(headers, shown_rows, max_width))
    elif empty_message:
        say(empty_message)


def _is_column_shown(column: Column, output: Format, cells: Iterable[Cell]) -> bool:
    if column.wide and output is Format.TABLE:
        return False
    return not column.sparse or any(cells)


def print_document(output: Format, document: object) -> None:
    """Prints plain data as JSON if that was asked for, and as YAML otherwise. An iterator is printed as a list."""
    if isinstance(document, Iterator):
        _print_items(output, document)
    elif output is Format.JSON:
        print(json.dumps(document, indent=2))
    else:
        from devledger.cli.yaml_text import to_yaml

        print(to_yaml([document], unicode=_get_stdout_encoding() == "utf-8"), end="")


def _print_items(output: Format, items: Iterator[object]) -> None:
    """Prints a list without ever having all of it in memory."""
    is_empty = True
    for item in items:
        if output is Format.JSON:
            indented_item = json.dumps([item], indent=2).removeprefix("[\n").removesuffix("\n]")
            print("[" if is_empty else ",", indented_item, sep="\n", end="")
        else:
            print_document(output, [item])
        is_empty = False
    if is_empty:
        print("[]")
    elif output is Format.JSON:
        print("\n]")


def format_table(headers: Sequence[str], rows: Iterable[Sequence[Cell]], width: int | None = None) -> str:
    """Aligns the columns as kubectl does. If `width` is given, the widest columns are shortened so that lines fit."""
    text_rows = [list(headers)]
    for row in rows:
        text_rows.append([_format_table_cell(cell) for cell in row])

    # `cell_len` counts terminal cells, of which a Chinese character takes two.
    column_widths = [max(map(cell_len, column)) for column in zip(*text_rows, strict=True)]
    if width is not None:
        limit = _find_column_width_limit(column_widths, width)
        for position, header in enumerate(headers):
            limit_keeping_header = max(limit, len(header))
            column_widths[position] = min(column_widths[position], limit_keeping_header)

    lines = []
    for text_row in text_rows:
        fitted_cells = map(_fit_to_width, text_row, column_widths)
        lines.append(_COLUMN_SEPARATOR.join(fitted_cells).rstrip())
    return "\n".join(lines)


def _format_table_cell(cell: Cell) -> str:
    return "<none>" if cell in (None, "") else make_printable(str(cell))


def _find_column_width_limit(column_widths: Sequence[int], line_width: int) -> int:
    """Returns the largest limit on the width of each column with which a line fits."""
    available = line_width - len(_COLUMN_SEPARATOR) * (len(column_widths) - 1)
    for limit in range(available, _MIN_SHORTENED_WIDTH, -1):
        if sum(min(width, limit) for width in column_widths) <= available:
            return limit
    return _MIN_SHORTENED_WIDTH


def _fit_to_width(text: str, width: int) -> str:
    """Pads the text with spaces, or shortens it and marks the cut."""
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    ellipsis = "…" if _get_stdout_encoding() == "utf-8" else ">"
    return set_cell_size(text, width - 1) + ellipsis


def _get_terminal_width() -> int | None:
    """Returns None if the output is not a terminal, or is one that reports no width."""
    if not sys.stdout.isatty():
        return None
    return os.get_terminal_size(sys.stdout.fileno()).columns or None


def _print_csv(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    for line in iter_csv_lines(headers, rows):
        sys.stdout.write(_escape_unencodable(line))
