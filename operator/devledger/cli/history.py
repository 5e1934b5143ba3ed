"""`devledger history`: what ran, on what, and how it ended."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.cli.output import ESTIMATES, Cell, Column, Format, Output, mebibytes, moment, say, show, tell
from devledger.cli.past import Asking, Failed, about_the_past, caveats

if TYPE_CHECKING:
    from devledger.history.records import HoldRecord

_ROWS_OF_A_TABLE = 200
_COLUMNS: tuple[Column | str, ...] = (
    *("NODE", "NAMESPACE", "POD", "DEVICES", "FROM", "UNTIL", "OUTCOME"),
    *(Column(header, wide=True) for header in ("EXIT", "OWNER", "MODEL", "LABELS")),
    Column("SHARE", sparse=True),
    Column("RESTARTS", sparse=True),
    Column("ENDED_BY", wide=True),
)


def _cells(hold: "HoldRecord") -> tuple[Cell, ...]:
    times = moment(hold.started_at, estimated=hold.start_estimated), moment(hold.ended_at, estimated=hold.end_estimated)
    models = ",".join(dict.fromkeys(use.model for use in hold.uses if use.model))
    labels = ",".join(f"{key}={value}" for key, value in hold.labels.items())
    shares = ",".join(str(mebibytes(use.memory_mib)) for use in hold.uses if use.memory_mib)
    ending = hold.outcome or ("Ended" if hold.ended_at else "Running"), hold.exit_code
    return (
        hold.node,
        hold.namespace,
        hold.pod,
        ",".join(hold.devices),
        *times,
        *ending,
        hold.owner,
        models,
        labels,
        shares,
        hold.restarts or None,
        hold.ended_by,
    )


@about_the_past
def history(
    asking: Asking,
    failed: Failed = False,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10**9, help=f"Only the latest N. A table has {_ROWS_OF_A_TABLE}."),
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """List what ran, on which devices, and how it ended; the latest first."""
    from devledger.queries.history import History

    is_table = output in (Format.TABLE, Format.WIDE)
    answer = asking.ask(History(asking.filter(failed=failed), limit or (_ROWS_OF_A_TABLE if is_table else None)))
    marks = caveats(answer.gaps)
    document = [hold.to_json() | marks for hold in answer.rows if output.structured]
    show(output, _COLUMNS, map(_cells, answer.rows), document, "No hold is known that matches.")
    if not output.structured and any(hold.start_estimated or hold.end_estimated for hold in answer.rows):
        say(ESTIMATES)
    tell(answer.gaps)
