"""The commands, and the exit status that each kind of failure gets."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from devledger.api.errors import InputError
from devledger.cli import (
    cleanup,
    cordon,
    devices,
    discover,
    doctor,
    free,
    handler,
    history,
    plan,
    sandbox,
    suspects,
    ui,
    usage,
    who,
)
from devledger.cli.explain.command import explain
from devledger.cli.gdp.command import import_gdp
from devledger.cli.output import say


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


def build() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for command in (
        devices.devices,
        free.free,
        who.who,
        history.history,
        usage.usage,
        suspects.suspects,
        ui.ui,
        explain,
        cordon.cordon,
        cordon.uncordon,
        plan.plan,
        doctor.doctor,
        cleanup.cleanup,
        discover.discover,
        import_gdp,
    ):
        app.command()(command)
    app.add_typer(handler.app, name="handler")
    app.add_typer(sandbox.app, name="sandbox")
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
        build()(prog_name="kubectl-devledger" if as_plugin else "devledger")
    except InputError as error:
        _fail(error, 2)
    except Exception as error:
        from devledger.cluster.client import ApiError  # Slow to load, and only cluster commands raise these.
        from devledger.queries.reader import ForbiddenError

        if not isinstance(error, ApiError | ForbiddenError):
            raise
        _fail(error, 1)
