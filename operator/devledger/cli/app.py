"""The commands, and the exit status that each kind of failure gets."""

import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from devledger.api.errors import InputError
from devledger.cli.output import say
from devledger.cluster.errors import ApiError

# Each command by the module that has it, in the order of `--help`. A start loads only the one that it runs.
_COMMANDS = {
    "devices": "devices",
    "free": "free",
    "who": "who",
    "history": "history",
    "usage": "usage",
    "suspects": "suspects",
    "ui": "ui",
    "explain": "explain.command",
    "cordon": "cordon",
    "uncordon": "cordon",
    "plan": "plan",
    "doctor": "doctor",
    "cleanup": "cleanup",
    "discover": "discover",
    "import-gdp": "gdp.command",
    "handler": "handler",
    "sandbox": "sandbox",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # Slow to load.

        print(f"devledger {version('devledger')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Which physical device each pod has, and what ran on it before."""


def _started_earlier() -> None:
    """The entry point starts these itself. They stand here for `--help`."""


def build(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in names:
        module = import_module(f"devledger.cli.{_COMMANDS[name]}")
        if command := getattr(module, name.replace("-", "_"), None):
            app.command()(command)
        else:
            app.add_typer(module.app, name=name)
    app.command("agent", help="Run a node's agent.")(_started_earlier)
    app.command("operator", help="Run the operator.")(_started_earlier)
    app.command("archive", help="Run the archive.")(_started_earlier)
    return app


def _fail(error: Exception, status: int) -> NoReturn:
    say(f"devledger: {' '.join(str(error).splitlines())}")
    sys.exit(status)


def main() -> None:
    as_plugin = Path(sys.argv[0]).name == "kubectl-devledger"
    try:
        build(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS)(
            prog_name="kubectl-devledger" if as_plugin else "devledger"
        )
    except InputError as error:
        _fail(error, 2)
    except ApiError as error:
        _fail(error, 1)
