"""`devledger suspects`: which device makes jobs fail."""

from typing import TYPE_CHECKING

from devledger.cli.output import Cell, Column, Format, Output, moment, printable, say, show, tell
from devledger.cli.past import Asking, about_the_past, caveats

if TYPE_CHECKING:
    from devledger.history.trials import Suspect

_CLEARED_IN_A_TABLE = 5
_COLUMNS: tuple[Column | str, ...] = (
    *("NODE", "DEVICE", "HOLDS", "FAILED", "SUSPECT"),
    Column("GONE", sparse=True),
    *(Column(header, wide=True) for header in ("SCORE", "LAST_FAILED", "MODEL", "SERIAL", "EVIDENCE")),
)


def _cells(row: "Suspect") -> tuple[Cell, ...]:
    details = row.score, moment(row.last_failed_at), row.model, row.serial, row.evidence
    return row.node, row.device, row.holds, row.failed, row.verdict, "yes" if row.gone else None, *details


@about_the_past
def suspects(asking: Asking, output: Output = Format.TABLE) -> None:
    """Name the devices on which jobs fail more often than chance and the jobs themselves explain; the worst first."""
    from devledger.queries.suspects import Suspects

    answer = asking.ask(Suspects(asking.filter()))
    rows, marks = answer.rows, caveats(answer.gaps)
    accused = [row for row in rows if row.suspect or row.undecided]
    shown = rows[: len(accused) + _CLEARED_IN_A_TABLE] if output is Format.TABLE else rows
    document = [row.to_json() | marks for row in rows if output.structured]
    show(output, _COLUMNS, map(_cells, shown), document, "No hold is known that has ended.")
    if output is Format.TABLE and rows:
        print()
        for row in rows if asking.device else accused:
            print(printable(f"{row.device} on {row.node}: {row.evidence}"))
            if row.gone:
                print(printable(f"That device is gone from {row.node}. Its hardware ID is {row.hardware_id}."))
        if not (accused or asking.device):
            print("No device is a suspect.")
        if len(rows) > len(shown):
            say(f"-o wide lists all {len(rows)} devices, each with its evidence.")
    tell(answer.gaps)
