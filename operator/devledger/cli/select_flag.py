"""The `--select` flag of the commands that list devices."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.errors import InputError
from devledger.cli.output import say

if TYPE_CHECKING:
    from devledger.devices.selector import Selector

SelectFlag = Annotated[
    list[str] | None,
    typer.Option("--select", metavar="SELECTOR", help="Only devices that match, like 'model=*H100*, memory>=80G'."),
]


def parse_select_flags(values: list[str] | None) -> "Selector":
    """Combines the values of all `--select` flags into one selector, and warns of a misspelled field."""
    from devledger.devices.selector import STANDARD_KEYS, guess_intended_key, parse

    try:
        selector = parse(",".join(values or ()))
    except InputError as error:
        raise InputError(f"--select: {error}") from None
    for term in selector.terms:
        # Under any other operator a misspelled key gives an empty answer, which explains itself.
        intended_key = guess_intended_key(term.key, STANDARD_KEYS) if term.operator == "!=" else None
        if intended_key:
            effect = f"{term.text} excludes nothing unless devices have an attribute {term.key}"
            say(f"warning: --select: {effect}; did you mean {intended_key}?")
    return selector
