"""Builds the command line from the commands' modules, and turns errors into exit statuses."""

import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from devledger.api.errors import InputError
from devledger.cli.output import say
from devledger.cluster.errors import ApiError

_EXIT_API_ERROR = 1
_EXIT_OUT_OF_MEMORY = 1
_EXIT_BAD_INPUT = 2

# The module of each command, in the order of `--help`. The module has either a function named after the command, or a
# Typer `app` with subcommands.
_MODULE_BY_COMMAND = {
    "devices": "devices",
    "free": "free",
    "who": "who",
    "why": "why",
    "describe": "describe",
    "history": "history",
    "usage": "usage",
    "idle": "idle",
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


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"devledger {version('devledger')}")
        raise typer.Exit


def _declare_global_flags(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Which physical device each pod has, and what ran on it before."""


def _do_nothing() -> None:
    """Stands for a long-running program in `--help`. `__main__` starts those before this module is loaded."""


def build_app(command_names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_declare_global_flags)
    for name in command_names:
        module = import_module(f"devledger.cli.{_MODULE_BY_COMMAND[name]}")
        function = getattr(module, name.replace("-", "_"), None)
        if function:
            app.command()(function)
        else:
            app.add_typer(module.app, name=name)
    app.command("agent", help="Run a node's agent.")(_do_nothing)
    app.command("operator", help="Run the operator.")(_do_nothing)
    app.command("archive", help="Run the archive.")(_do_nothing)
    return app


def _choose_commands_to_load() -> list[str]:
    """Returns only the command that is being run. Help, completion and a mistyped command need all of them."""
    if len(sys.argv) > 1 and sys.argv[1] in _MODULE_BY_COMMAND:
        return [sys.argv[1]]
    return list(_MODULE_BY_COMMAND)


def _exit_with_error(error: Exception, exit_status: int) -> NoReturn:
    message = " ".join(str(error).splitlines())
    say(f"devledger: {message}")
    sys.exit(exit_status)


def main() -> None:
    is_kubectl_plugin = Path(sys.argv[0]).name == "kubectl-devledger"
    try:
        app = build_app(_choose_commands_to_load())
        app(prog_name="kubectl-devledger" if is_kubectl_plugin else "devledger")
    except InputError as error:
        _exit_with_error(error, _EXIT_BAD_INPUT)
    except ApiError as error:
        _exit_with_error(error, _EXIT_API_ERROR)
    except MemoryError as error:
        # The tracebacks keep all that the command had built, and printing needs a little memory too.
        error.__traceback__ = None
        error.__context__ = None
        say("devledger: out of memory; allow it more, or give it fewer or smaller files, or a narrower question")
        sys.exit(_EXIT_OUT_OF_MEMORY)
