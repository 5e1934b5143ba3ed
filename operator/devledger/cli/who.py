"""`devledger who`: the pods that have, had, or can reach a device."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.errors import InputError
from devledger.cli.connection import Connection, about_pods
from devledger.cli.output import ESTIMATES, Cell, Column, Format, Output, mebibytes, moment, say, show, tell
from devledger.cli.past import no_such_device, parsed_time

if TYPE_CHECKING:
    from devledger.queries.who import User


def _cells(user: "User") -> tuple[Cell, ...]:
    times = moment(user.started_at, estimated=user.start_estimated), moment(user.ended_at, estimated=user.end_estimated)
    details = ",".join(user.containers), user.resource, user.owner
    shares = mebibytes(user.memory_mib), mebibytes(user.memory_left_mib)
    return user.node, user.device, user.namespace, user.pod, user.state, *times, *details, *shares


def _complete(ctx: typer.Context, incomplete: str) -> list[str]:
    from devledger.queries.census import take

    connection = Connection.among(dict(ctx.params))
    try:
        census = connection.run(lambda cluster: take(cluster, connection.scope))
    except Exception:  # Whatever went wrong, a shell that is completing a word cannot show it.
        return []
    spelt = {f"{node}/{row.id}" if "/" in incomplete else row.id for node, row in census.devices}
    # Another plugin may report any text, and the shell splits and expands what it is given.
    return sorted(one for one in spelt if one.startswith(incomplete) and shlex.quote(one) == one)


DeviceArgument = Annotated[
    str,
    typer.Argument(metavar="ID", autocompletion=_complete, help="An ID, its start, NODE/ID, a serial or a path."),
]


@about_pods
def who(
    connection: Connection,
    device: DeviceArgument,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="Past holders too: 7d, a date or a time.")] = None,
    output: Output = Format.TABLE,
) -> None:
    """Name the pods that hold a device, or can reach it without asking."""
    from devledger.queries.who import Who

    if not (query := device.strip()):
        raise InputError("ID: is empty; `devledger devices` lists the IDs")
    answer = connection.ask(Who(query, parsed_time("--since", since), connection.scope))
    if answer.source:
        say(f"From {answer.source}.")
    if not answer.found:
        no_such_device(query, answer.gaps)
    columns: tuple[Column | str, ...] = (
        *("NODE", "DEVICE", "NAMESPACE", "POD", "STATE", "FROM", Column("UNTIL", wide=not since)),
        *(Column(header, wide=True) for header in ("CONTAINERS", "RESOURCE", "OWNER")),
        *(Column(header, sparse=True) for header in ("SHARE", "LEFT")),
    )
    if answer.gaps:
        empty = f"No holder of {query} is known."
    else:
        period = f"in the last {since}" if since and since[-1] in "smhd" else f"since {since}"
        empty = f"No pod has held {query} {period}." if since else f"No pod holds {query}."
    show(output, columns, map(_cells, answer.rows), [user.to_json() for user in answer.rows], empty)
    if not output.structured and any(user.start_estimated or user.end_estimated for user in answer.rows):
        say(ESTIMATES)
    tell(answer.gaps)
