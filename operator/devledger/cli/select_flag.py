"""The `--select` flag of the commands that list devices."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.errors import InputError

if TYPE_CHECKING:
    from devledger.devices.selector import Selector

SelectFlag = Annotated[
    list[str] | None,
    typer.Option("--select", metavar="SELECTOR", help="Only devices that match, like 'model=*H100*, memory>=80G'."),
]


def parse_select_flags(values: list[str] | None) -> "Selector":
    """Combines the values of all `--select` flags into one selector."""
    from devledger.devices.selector import parse

    try:
        return parse(",".join(values or ()))
    except InputError as error:
        raise InputError(f"--select: {error}") from None
