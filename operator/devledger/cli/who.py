"""`devledger who`: lists the pods that hold a device, have held it, or can access it without requesting it."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.cli.connection import Connection, add_pod_scope_flags
from devledger.cli.device_argument import DeviceArgument, exit_with_unknown_device, parse_device_argument
from devledger.cli.name_check import report_unknown_name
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
from devledger.cli.past import parse_time_flag

if TYPE_CHECKING:
    from devledger.queries.device_users import DeviceUser


def _build_columns(*, includes_past: bool) -> Columns:
    return (
        "NODE",
        "DEVICE",
        "NAMESPACE",
        "POD",
        "STATE",
        "FROM",
        Column("UNTIL", wide=not includes_past),
        Column("CONTAINERS", wide=True),
        Column("RESOURCE", wide=True),
        Column("OWNER", wide=True),
        Column("SHARE", sparse=True),
        Column("LEFT", sparse=True),
        Column("KEPT-UNTIL", sparse=True),
        Column("PROCESS", sparse=True),
        Column("PID", sparse=True),
        Column("DISTURBED-SINCE", sparse=True),
    )


def _build_cells(user: "DeviceUser") -> tuple[Cell, ...]:
    return (
        user.node,
        user.device,
        user.namespace,
        user.pod,
        user.state,
        format_time_cell(user.started_at, estimated=user.start_estimated),
        format_time_cell(user.ended_at, estimated=user.end_estimated),
        ",".join(user.containers),
        user.resource,
        user.owner,
        format_memory(user.memory_mib),
        format_memory(user.memory_left_mib),
        format_time_cell(user.kept_until),
        user.process,
        user.pid,
        format_time_cell(user.disturbed_since),
    )


def _describe_no_holders(device: str, since: str | None, *, is_incomplete: bool) -> str:
    if is_incomplete:
        return f"No holder of {device} is known."
    if not since:
        return f"No pod holds {device}."
    is_duration = since.endswith(("s", "m", "h", "d"))
    period = f"in the last {since}" if is_duration else f"since {since}"
    return f"No pod has held {device} {period}."


@add_pod_scope_flags
def who(
    connection: Connection,
    device: DeviceArgument,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Also list past holders since an age such as 7d, a date or a time."),
    ] = None,
    output: OutputFlag = Format.TABLE,
) -> None:
    """List the pods that hold a device, and whatever uses it or can access it without holding it."""
    from devledger.queries.who import Who

    device = parse_device_argument(device)
    answer = connection.ask(Who(device, parse_time_flag("--since", since), connection.scope))
    if answer.source:
        say(f"From {answer.source}.")
    if not answer.found:
        exit_with_unknown_device(device, answer.gaps)

    if not answer.rows and report_unknown_name(connection) and not since:  # A deleted namespace still has a past.
        raise typer.Exit(1)

    columns = _build_columns(includes_past=bool(since))
    document = [user.to_json() for user in answer.rows]
    empty_message = _describe_no_holders(device, since, is_incomplete=bool(answer.gaps))
    print_result(output, columns, map(_build_cells, answer.rows), document, empty_message)
    if not output.is_structured and any(user.start_estimated or user.end_estimated for user in answer.rows):
        say(ESTIMATED_TIME_NOTE)
    warn_about_gaps(answer.gaps)
