"""`devledger usage`: adds up the device-hours of a period, and their cost. `queries/bill.py` lays them out."""

from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.cli.output import Format, OutputFlag, print_result, say, warn_about_gaps
from devledger.cli.past import FailedFlag, PastFlags, add_past_flags, parse_flag
from devledger.cli.select_flag import SelectFlag, parse_select_flags

if TYPE_CHECKING:
    from devledger.history.usage import UsageTotal

_GROUPING_CHOICES = "namespace, device, model, node, resource or label:KEY"


def _describe_period(since: datetime | None, until: datetime, zone: tzinfo) -> str:
    def format_in_zone(time: datetime) -> str:
        text = time.astimezone(zone).isoformat()
        return text.replace("+00:00", "Z") if zone is UTC else text

    start = format_in_zone(since) if since else "the first hold"
    return f"The period is from {start} until {format_in_zone(until)}."


def _is_partly_measured(totals: Sequence["UsageTotal"]) -> bool:
    held = [total for total in totals if not total.unheld]
    has_idle_hours = any(total.idle_hours is not None for total in held)
    return has_idle_hours and any(total.measured_hours != total.device_hours for total in held)


@add_past_flags
def usage(
    flags: PastFlags,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT,...",
            help=f"Group the rows by {_GROUPING_CHOICES}. Repeat it or use commas. The default is namespace,resource.",
        ),
    ] = None,
    select: SelectFlag = None,
    prices: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add each row's cost, from this file of prices per hour.")
    ] = None,
    unheld: Annotated[
        bool, typer.Option("--unheld", help="Add the hours in which a device was present, and no pod held it.")
    ] = False,
    failed: FailedFlag = False,
    output: OutputFlag = Format.TABLE,
) -> None:
    """Add up device-hours, their idle part and their cost. A pod that shares a device pays for its share."""
    from devledger.cli.price_file import read_price_flag
    from devledger.history.parsing import parse_groupings
    from devledger.history.usage import DEFAULT_GROUPINGS, UsageOptions
    from devledger.queries.bill import Bill, list_facts_to_split_by
    from devledger.queries.usage import Usage

    hold_filter = flags.build_filter(failed=failed)
    price_list = read_price_flag(prices, flags.histories or ())
    options = UsageOptions(
        by=parse_flag("--by", parse_groupings, ",".join(by)) if by else DEFAULT_GROUPINGS,
        selector=parse_select_flags(select),
        unheld=unheld,
        split_by=list_facts_to_split_by(price_list),
    )
    options.check_filter(hold_filter)
    question = Usage(hold_filter, options)
    answer = flags.ask(question)

    bill = Bill.from_answer(question, answer, price_list)
    rows = bill.iter_table_rows() if output.is_table else bill.iter_csv_rows()
    document = bill.list_json_rows() if output.is_structured else None
    print_result(output, bill.list_columns(), rows, document, "No device usage found.")
    if output is Format.TABLE:
        say(_describe_period(bill.since, bill.until, flags.parse_zone()))
    if any(total.estimated_hours for total in answer.rows):
        say("DEVICE_HOURS includes the estimated hours, whose exact start, end or share of the device is unknown.")
    if _is_partly_measured(answer.rows):
        say("IDLE_HOURS counts only within MEASURED_HOURS. The other hours were not measured, or their pods still run.")
    for warning in bill.list_price_warnings():
        say(f"warning: {warning}")
    warn_about_gaps([*answer.gaps, *bill.find_price_gaps()])
