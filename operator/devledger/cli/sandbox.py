"""`devledger sandbox`: a throwaway cluster."""

import contextlib
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.errors import InputError
from devledger.sandbox.errors import SandboxError

if TYPE_CHECKING:
    from devledger.sandbox.cluster import Sandbox

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run a throwaway cluster with devledger in it.")

Folder = Annotated[
    Path | None,
    typer.Option("--dir", metavar="DIR", help="The sandbox's folder. By default ~/.cache/devledger/sandbox."),
]
Simulated = Annotated[
    bool, typer.Option("--simulated", help="Use simulated nodes, which need no root and run no containers.")
]


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (SandboxError, ConnectionError) as error:
        typer.echo(f"devledger: {' '.join(str(error).splitlines())}", err=True)
        raise typer.Exit(1) from error


def _folder(chosen: Path | None) -> Path:
    from devledger.sandbox.lifecycle import default_folder

    return (chosen or default_folder()).resolve()


def _progress() -> Callable[[str], None]:
    began = time.monotonic()
    return lambda step: typer.echo(f"[{time.monotonic() - began:3.0f}s] {step}", err=True)


def _gates(text: str) -> dict[str, bool]:
    gates = {}
    for entry in filter(None, (each.strip() for each in text.split(","))):
        if (found := re.fullmatch(r"(\w+)=(true|false)", entry)) is None:
            raise InputError(f"--feature-gates: {entry!r} must be NAME=true or NAME=false")
        gates[found[1]] = found[2] == "true"
    return gates


def _command(verb: str, chosen: Path | None) -> str:
    """The command as the user can type it, whether or not devledger is on their PATH."""
    script = Path(sys.executable).with_name("devledger")
    on_path = shutil.which("devledger")
    program = "devledger" if not script.exists() or (on_path and script.samefile(on_path)) else str(script)
    return shlex.join([program, "sandbox", verb, *(["--dir", str(_folder(chosen))] if chosen else [])])


def _how_to_go_on(sandbox: "Sandbox", chosen: Path | None) -> str:
    count = len(sandbox.nodes)
    nodes = f"{count} {sandbox.kind} node{'s' * (count > 1)} ({sandbox.state.why})" if count else "no nodes"
    return (
        f"The sandbox is running, with {nodes}.\n"
        f'  To use it:   eval "$({_command("env", chosen)})"\n'
        f"  To stop it:  {_command('down', chosen)}\n"
        f"  Its logs:    {sandbox.folder / 'logs'}"
    )


@app.command()
def up(
    folder: Folder = None,
    simulated: Simulated = False,
    nodes: Annotated[int, typer.Option(metavar="N", help="How many nodes. 0 starts only the API server.")] = 2,
    feature_gates: Annotated[str, typer.Option(metavar="NAME=true,...", help="Kubernetes' feature gates.")] = "",
    devledger: Annotated[bool, typer.Option(help="Whether devledger's operator and agents run.")] = True,
    archive: Annotated[bool, typer.Option("--archive", help="Run the archive too, on SQLite.")] = False,
) -> None:
    """Start a cluster, and leave it running. Its nodes are real where this host allows that, else simulated."""
    from devledger.sandbox.lifecycle import running
    from devledger.sandbox.options import MAX_NODES, Options

    if not 0 <= nodes <= MAX_NODES:
        raise InputError(f"--nodes: must be from 0 to {MAX_NODES}")
    gates = _gates(feature_gates)
    options = Options(
        nodes=nodes, kind="simulated" if simulated else None, feature_gates=gates, devledger=devledger, archive=archive
    )
    with _plain_errors(), running(_folder(folder), options, _progress(), detach=True) as sandbox:
        typer.echo(_how_to_go_on(sandbox, folder), err=True)


@app.command()
def down(folder: Folder = None) -> None:
    """Stop the cluster, and delete all of it but its logs."""
    from devledger.sandbox.lifecycle import stop

    with _plain_errors():
        was_running = stop(_folder(folder))
    typer.echo("The sandbox is stopped." if was_running else f"No sandbox runs in {_folder(folder)}.", err=True)


@app.command()
def env(folder: Folder = None) -> None:
    """Print the shell exports with which kubectl and devledger reach the cluster."""
    from devledger.sandbox.lifecycle import attach

    with _plain_errors():
        sandbox = attach(_folder(folder))
    for name, value in sandbox.environment().items():
        word = f'{shlex.quote(str(sandbox.folder / "bin"))}:"$PATH"' if name == "PATH" else shlex.quote(value)
        typer.echo(f"export {name}={word}")


@app.command()
def demo(folder: Folder = None, simulated: Simulated = False) -> None:
    """Start a cluster unless one runs, show devledger at work in it, and leave it running."""
    from devledger.sandbox.demo import Demo
    from devledger.sandbox.lifecycle import attach, running
    from devledger.sandbox.options import DRA_GATES, Options

    progress = _progress()
    with _plain_errors(), contextlib.ExitStack() as stack:
        try:
            sandbox = attach(_folder(folder))
            progress(f"Using the sandbox that runs in {sandbox.folder}")
        except SandboxError:
            options = Options(kind="simulated" if simulated else None, feature_gates=dict.fromkeys(DRA_GATES, True))
            sandbox = stack.enter_context(running(_folder(folder), options, progress, detach=True))
        if not (sandbox.nodes and sandbox.state.options.devledger):
            raise SandboxError(f"the demo needs nodes and devledger; first run `{_command('down', folder)}`")
        Demo(sandbox, lambda heading: typer.secho(f"\n# {heading}", bold=True), typer.echo).run()
        typer.echo(f"\n{_how_to_go_on(sandbox, folder)}")
