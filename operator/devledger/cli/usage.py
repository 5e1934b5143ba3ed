"""`devledger usage`: adds up the device-hours of a period, and their cost. `bill.py` prints the result."""

from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.errors import InputError
from devledger.cli.output import Format, OutputFlag, say, warn_about_gaps
from devledger.cli.past import FailedFlag, PastFlags, add_past_flags, parse_flag
from devledger.cli.select_flag import SelectFlag, parse_select_flags

if TYPE_CHECKING:
    from devledger.history.prices import PriceList
    from devledger.history.usage import UsageTotal

_GROUPING_CHOICES = "namespace, device, model, node, resource or label:KEY"
_FACTS_THAT_NAME_A_DEVICE = {"model", "resource"}
"""A message about a missing price names the devices by these."""
_MAX_PRICE_WARNINGS = 3


def _parse_grouping(text: str) -> str:
    from devledger.history.parsing import parse_label_key
    from devledger.history.usage import BY_LABEL, GROUPINGS

    if text.lower().startswith(BY_LABEL):
        return BY_LABEL + parse_label_key(text[len(BY_LABEL) :])
    if text.lower() not in GROUPINGS:
        raise InputError(f'"{text}" is not {_GROUPING_CHOICES}')
    return text.lower()


def _parse_groupings(text: str) -> tuple[str, ...]:
    """Returns each of the groupings that are written with commas, once."""
    from devledger.history.usage import MAX_GROUPINGS

    groupings = tuple(dict.fromkeys(_parse_grouping(word.strip()) for word in text.split(",")))
    if len(groupings) > MAX_GROUPINGS:
        raise InputError(f"has {len(groupings)} keys, and may have {MAX_GROUPINGS}")
    return groupings


def _warn_about_unused_prices(prices: "PriceList", totals: Sequence["UsageTotal"]) -> None:
    """Points out the mistakes that would make a device silently get the price of another entry."""
    from devledger.history.usage import RECORDED_FACTS

    warnings = []
    for index, earlier_index in prices.find_shadowed_prices():
        warnings.append(f"prices[{index}] never applies, because prices[{earlier_index}] matches first. Swap them.")

    absent_facts = prices.tested_facts.difference(RECORDED_FACTS)
    described_parts = []
    for total in totals:
        described_parts += [part for part in total.parts if part.described]
    for part in described_parts:
        absent_facts.difference_update(part.facts)
    if described_parts and absent_facts:
        warnings.append(f"A price selects by {', '.join(sorted(absent_facts))}, which no billed device has.")

    for warning in warnings[:_MAX_PRICE_WARNINGS]:
        say(f"warning: {warning}")


def _describe_period(since: datetime | None, until: datetime, zone: tzinfo) -> str:
    def format_in_zone(time: datetime) -> str:
        text = time.astimezone(zone).isoformat()
        return text.replace("+00:00", "Z") if zone is UTC else text

    start = format_in_zone(since) if since else "the first hold"
    return f"The period is from {start} until {format_in_zone(until)}."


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
    """Add up device-hours, and their cost. A pod that shares a device pays for its share."""
    from devledger.cli.bill import Bill
    from devledger.cli.price_file import read_price_file
    from devledger.history.usage import DEFAULT_GROUPINGS, UsageOptions
    from devledger.queries.usage import Usage

    hold_filter = flags.build_filter(failed=failed)
    if prices == "-" and "-" in (flags.histories or ()):
        raise InputError("--prices and --histories cannot both read standard input")
    price_list = None if prices is None else read_price_file(prices)
    options = UsageOptions(
        by=parse_flag("--by", _parse_groupings, ",".join(by)) if by else DEFAULT_GROUPINGS,
        selector=parse_select_flags(select),
        unheld=unheld,
        split_by=tuple(sorted(price_list.tested_facts | _FACTS_THAT_NAME_A_DEVICE)) if price_list else None,
    )
    options.check_filter(hold_filter)
    question = Usage(hold_filter, options)
    answer = flags.ask(question)

    until = min(hold_filter.until or question.now, question.now)
    bill = Bill(answer.rows, answer.gaps, options, price_list, hold_filter.since, until)
    bill.print(output)
    if output is Format.TABLE:
        say(_describe_period(hold_filter.since, until, flags.parse_zone()))
    if any(total.estimated_hours for total in answer.rows):
        say("DEVICE_HOURS includes the estimated hours, whose exact start, end or share of the device is unknown.")
    if price_list:
        _warn_about_unused_prices(price_list, answer.rows)
    warn_about_gaps([*answer.gaps, *bill.find_price_gaps()])
