"""`devledger usage`: adds up the device-hours of a period."""

from typing import Annotated

import typer

from devledger.api.errors import InputError
from devledger.cli.output import (
    Cell,
    Column,
    Columns,
    Format,
    OutputFlag,
    format_time_cell,
    print_result,
    say,
    warn_about_gaps,
)
from devledger.cli.past import FailedFlag, PastFlags, add_past_flags, build_completeness_fields, parse_flag

_GROUPING_CHOICES = "namespace, device, model, node, resource or label:KEY"


def _parse_grouping(text: str) -> str:
    from devledger.history.parsing import parse_label_key
    from devledger.history.usage import BY_LABEL, GROUPINGS

    if text.startswith(BY_LABEL):
        return BY_LABEL + parse_label_key(text.removeprefix(BY_LABEL))
    if text.lower() not in GROUPINGS:
        raise InputError(f'"{text}" is not {_GROUPING_CHOICES}')
    return text.lower()


def _build_columns(grouping: str) -> Columns:
    columns: list[Column | str] = [
        grouping.upper(),
        "DEVICE_HOURS",
        Column("ESTIMATED_HOURS", sparse=True),
        Column("SINCE", wide=True),
        Column("UNTIL", wide=True),
        Column("COMPLETE_SINCE", wide=True),
        Column("INCOMPLETE", wide=True),
    ]
    if grouping == "device":
        columns += [Column("HARDWARE_ID", wide=True), Column("GONE", sparse=True)]
    return columns


def _format_hours(hours: float, output: Format) -> str:
    """CSV gets more digits than a table, because its values are added up in bills."""
    return f"{hours:.6f}" if output is Format.CSV else f"{hours:.3f}"


@add_past_flags
def usage(
    flags: PastFlags,
    by: Annotated[str, typer.Option(metavar="WHAT", help=f"Group the rows by {_GROUPING_CHOICES}.")] = "namespace",
    failed: FailedFlag = False,
    output: OutputFlag = Format.TABLE,
) -> None:
    """Add up device-hours. A device counts once per pod, and a memory share as its fraction of the device."""
    from devledger.queries.query import find_complete_since, list_gap_reasons
    from devledger.queries.usage import Usage

    hold_filter = flags.build_filter(failed=failed)
    question = Usage(hold_filter, parse_flag("--by", _parse_grouping, by))
    answer = flags.ask(question)

    since = format_time_cell(hold_filter.since)
    until = format_time_cell(min(hold_filter.until or question.now, question.now))
    complete_since = format_time_cell(find_complete_since(answer.gaps))
    incomplete = ",".join(list_gap_reasons(answer.gaps))
    rows = []
    for total in answer.rows:
        device_hours = _format_hours(total.device_hours, output)
        estimated_hours = None
        if total.estimated_hours or output is Format.CSV:
            estimated_hours = _format_hours(total.estimated_hours, output)
        cells: list[Cell] = [total.key, device_hours, estimated_hours, since, until, complete_since, incomplete]
        if question.by == "device":
            cells += [total.hardware_id, "yes" if total.gone else None]
        rows.append(cells)

    period_fields = {"since": since, "until": until} if since else {"until": until}
    shared_fields = period_fields | build_completeness_fields(answer.gaps)
    document = [total.to_json() | shared_fields for total in answer.rows]
    print_result(output, _build_columns(question.by), rows, document, "No device usage found.")
    if output is Format.TABLE:
        say(f"The period is from {since or 'the first hold'} until {until}.")
    if any(total.estimated_hours for total in answer.rows):
        say("DEVICE_HOURS includes the estimated hours, whose exact start, end or share of the device is unknown.")
    warn_about_gaps(answer.gaps)
