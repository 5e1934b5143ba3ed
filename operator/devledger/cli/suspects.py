"""`devledger suspects`: finds the devices and nodes that make jobs fail."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from devledger.cli.output import (
    Cell,
    Column,
    Columns,
    Format,
    OutputFlag,
    format_time_cell,
    make_printable,
    print_result,
    say,
    warn_about_gaps,
)
from devledger.cli.past import PastFlags, add_past_flags, build_completeness_fields

if TYPE_CHECKING:
    from devledger.history.trials import Suspect

_CLEARED_DEVICES_SHOWN = 5
"""How many devices that are not under suspicion the default table shows for comparison."""
_COLUMNS: Columns = (
    "NODE",
    "DEVICE",
    "HOLDS",
    "FAILED",
    "SUSPECT",
    Column("GONE", sparse=True),
    Column("SCORE", wide=True),
    Column("LAST_FAILED", wide=True),
    Column("MODEL", wide=True),
    Column("SERIAL", wide=True),
    Column("EVIDENCE", wide=True),
    Column("SCOPE", wide=True),
)


def _build_cells(row: "Suspect", output: Format) -> tuple[Cell, ...]:
    return (
        row.node,
        row.device if output is Format.CSV else row.label,
        row.holds,
        row.failed,
        row.verdict,
        "yes" if row.gone else None,
        row.score,
        format_time_cell(row.last_failed_at),
        row.model,
        row.serial,
        row.evidence,
        row.scope,
    )


def _print_evidence(rows: Iterable["Suspect"]) -> None:
    from devledger.history.trials import Scope

    for row in rows:
        if row.scope is Scope.NODE:
            print(make_printable(f"The node {row.node}: {row.evidence}"))
            if row.suspect:
                print(make_printable(f"To keep new pods off it, run `kubectl cordon {row.node}`."))
            continue
        print(make_printable(f"{row.device} on {row.node}: {row.evidence}"))
        if row.gone:
            print(make_printable(f"That device is gone from {row.node}. Its hardware ID is {row.hardware_id}."))


@add_past_flags
def suspects(flags: PastFlags, output: OutputFlag = Format.TABLE) -> None:
    """List the devices and nodes on which jobs fail unusually often, most suspicious first."""
    from devledger.queries.suspects import Suspects

    answer = flags.ask(Suspects(flags.build_filter()))
    rows = answer.rows
    suspected_rows = [row for row in rows if row.suspect or row.undecided]
    shown_rows = rows[: len(suspected_rows) + _CLEARED_DEVICES_SHOWN] if output is Format.TABLE else rows

    document = []
    if output.is_structured:
        completeness = build_completeness_fields(answer.gaps)
        document = [row.to_json() | completeness for row in rows]
    print_result(
        output,
        _COLUMNS,
        (_build_cells(row, output) for row in shown_rows),
        document,
        "No ended holds found, so there is nothing to evaluate.",
    )

    # The default table has no room for the evidence, so that follows as text.
    if output is Format.TABLE and rows:
        print()
        if flags.device:
            _print_evidence(rows)
        elif suspected_rows:
            _print_evidence(suspected_rows)
        else:
            print("No device is a suspect.")
        if len(rows) > len(shown_rows):
            device_count = sum(bool(row.device) for row in rows)
            say(f"-o wide lists all {device_count} devices, each with its evidence.")
    warn_about_gaps(answer.gaps)
