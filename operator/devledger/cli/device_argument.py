"""The ID argument by which `who`, `cordon` and `uncordon` name a device, and its shell completion."""

import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from devledger.api.errors import InputError
from devledger.cli.connection import Connection
from devledger.cli.output import exit_with_failure, warn_about_gaps

if TYPE_CHECKING:
    from devledger.queries.query import Gap

DEVICE_HELP = "A device's ID, a prefix of it, NODE/ID, a serial number or a path."


def _complete_device_id(ctx: typer.Context, incomplete: str) -> list[str]:
    from devledger.queries.census import read_census

    connection = Connection.pop_from(dict(ctx.params))
    try:
        census = connection.run(lambda cluster: read_census(cluster, connection.scope))
    except Exception:  # A shell that is completing a word has no way to show an error.
        return []

    completions = set()
    for node, row in census.devices:
        candidate = f"{node}/{row.id}" if "/" in incomplete else row.id
        # Another plugin may report any text as an ID, and the shell splits and expands what it is given.
        is_safe_for_shell = shlex.quote(candidate) == candidate
        if candidate.startswith(incomplete) and is_safe_for_shell:
            completions.add(candidate)
    return sorted(completions)


DeviceArgument = Annotated[str, typer.Argument(metavar="ID", autocompletion=_complete_device_id, help=DEVICE_HELP)]


def parse_device_argument(argument: str) -> str:
    device = argument.strip()
    if not device:
        raise InputError("ID: is empty; `devledger devices` lists the IDs")
    return device


def exit_with_unknown_device(device: str, gaps: Iterable["Gap"]) -> NoReturn:
    """Reports that no device matches. The gaps are printed first, since they may be the reason."""
    warn_about_gaps(gaps)
    exit_with_failure(f'no device matches "{device}"; `devledger devices` lists them')
