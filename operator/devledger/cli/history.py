"""`devledger history`: lists the pods that ran, the devices that they had, and how they ended."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.cli.output import (
    ESTIMATED_TIME_NOTE,
    Cell,
    Column,
    Columns,
    Format,
    OutputFlag,
    format_memory,
    format_time_cell,
    print_result,
    say,
    warn_about_gaps,
)
from devledger.cli.past import FailedFlag, PastFlags, add_past_flags, build_completeness_fields

if TYPE_CHECKING:
    from devledger.history.records import HoldRecord

_DEFAULT_TABLE_ROWS = 200
_COLUMNS: Columns = (
    "NODE",
    "NAMESPACE",
    "POD",
    "DEVICES",
    "FROM",
    "UNTIL",
    "OUTCOME",
    Column("EXIT", wide=True),
    Column("OWNER", wide=True),
    Column("MODEL", wide=True),
    Column("LABELS", wide=True),
    Column("SHARE", sparse=True),
    Column("RESTARTS", sparse=True),
    Column("ENDED_BY", wide=True),
    Column("ACTIVE_SECONDS", wide=True, sparse=True),
    Column("IDLE_SECONDS", wide=True, sparse=True),
    Column("PEAK_MEMORY_MIB", wide=True, sparse=True),
    Column("ENERGY_WH", wide=True, sparse=True),
    Column("IDLE_SINCE", wide=True, sparse=True),
)


def _format_outcome(hold: "HoldRecord") -> str:
    if hold.preempted_by:
        return f"{hold.outcome} by {hold.preempted_by}"
    if hold.outcome:
        return hold.outcome
    return "Ended" if hold.ended_at else "Running"


def _format_figure(figure: float | None) -> Cell:
    """Returns a measured 0 as text, so that it does not count as an empty cell."""
    return None if figure is None else str(figure)


def _build_cells(hold: "HoldRecord") -> tuple[Cell, ...]:
    distinct_models = dict.fromkeys(use.model for use in hold.uses if use.model)
    labels = [f"{key}={value}" for key, value in hold.labels.items()]
    memory_shares = [str(format_memory(use.memory_mib)) for use in hold.uses if use.memory_mib]
    return (
        hold.node,
        hold.namespace,
        hold.pod,
        ",".join(hold.devices),
        format_time_cell(hold.started_at, estimated=hold.start_estimated),
        format_time_cell(hold.ended_at, estimated=hold.end_estimated),
        _format_outcome(hold),
        hold.exit_code,
        hold.owner,
        ",".join(distinct_models),
        ",".join(labels),
        ",".join(memory_shares),
        hold.restarts or None,
        hold.ended_by,
        _format_figure(hold.active_seconds),
        _format_figure(hold.idle_seconds),
        _format_figure(hold.peak_memory_mib),
        _format_figure(hold.energy_wh),
        format_time_cell(hold.idle_since),
    )


@add_past_flags
def history(
    flags: PastFlags,
    failed: FailedFlag = False,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=10**9, help=f"Only the latest N. A table defaults to {_DEFAULT_TABLE_ROWS}."
        ),
    ] = None,
    output: OutputFlag = Format.TABLE,
) -> None:
    """List the pods that ran, their devices and how they ended, latest first."""
    from devledger.queries.history import History

    if limit is None and output.is_table:
        limit = _DEFAULT_TABLE_ROWS
    answer = flags.ask(History(flags.build_filter(failed=failed), limit))

    completeness = build_completeness_fields(answer.gaps)
    # A history can be long, so each hold is serialised only as it is printed.
    document = (hold.to_json() | completeness for hold in answer.rows)
    print_result(output, _COLUMNS, map(_build_cells, answer.rows), document, "No matching holds found.")
    if not output.is_structured and any(hold.start_estimated or hold.end_estimated for hold in answer.rows):
        say(ESTIMATED_TIME_NOTE)
    warn_about_gaps(answer.gaps)
