"""`devledger usage`: device-hours in a period."""

from typing import Annotated

import typer

from devledger.api.errors import InputError
from devledger.cli.output import Column, Format, Output, moment, say, show, tell
from devledger.cli.past import Asking, Failed, about_the_past, caveats, parsed

_GROUPINGS = "namespace, device, model, node, resource or label:KEY"


def _grouping(text: str) -> str:
    from devledger.history.parsing import label_key
    from devledger.history.usage import BY_LABEL, GROUPINGS

    if text.startswith(BY_LABEL):
        return BY_LABEL + label_key(text.removeprefix(BY_LABEL))
    if text.lower() not in GROUPINGS:
        raise InputError(f'"{text}" is not {_GROUPINGS}')
    return text.lower()


@about_the_past
def usage(
    asking: Asking,
    by: Annotated[str, typer.Option(metavar="WHAT", help=f"A row for each {_GROUPINGS}.")] = "namespace",
    failed: Failed = False,
    output: Output = Format.TABLE,
) -> None:
    """Add up device-hours. A device counts once for a pod, and a share of its memory as that fraction."""
    from devledger.queries.query import lacks, whole_from
    from devledger.queries.usage import Usage

    wanted = asking.filter(failed=failed)
    question = Usage(wanted, parsed("--by", _grouping, by))
    answer = asking.ask(question)
    since, until = moment(wanted.since), moment(min(wanted.until or question.now, question.now))
    columns: tuple[Column | str, ...] = (
        *(question.by.upper(), "DEVICE_HOURS", Column("ESTIMATED_HOURS", sparse=True)),
        *(Column(header, wide=True) for header in ("SINCE", "UNTIL", "COMPLETE_SINCE", "INCOMPLETE")),
    )
    by_device = question.by == "device"
    if by_device:
        columns += (Column("HARDWARE_ID", wide=True), Column("GONE", sparse=True))
    period = since, until, moment(whole_from(answer.gaps)), ",".join(lacks(answer.gaps))
    form = ".6f" if output is Format.CSV else ".3f"
    rows = [
        (
            total.key,
            format(total.device_hours, form),
            format(total.estimated_hours, form) if total.estimated_hours or output is Format.CSV else None,
            *period,
            *((total.hardware_id, "yes" if total.gone else None) if by_device else ()),
        )
        for total in answer.rows
    ]
    shared = ({"since": since} if since else {}) | {"until": until} | caveats(answer.gaps)
    show(output, columns, rows, [total.to_json() | shared for total in answer.rows], "No use of a device is known.")
    if output is Format.TABLE:
        say(f"The period is from {since or 'the first hold'} until {until}.")
    if any(total.estimated_hours for total in answer.rows):
        say("Estimated hours are part of the total. Their start, their end or their share of the device is not known.")
    tell(answer.gaps)
