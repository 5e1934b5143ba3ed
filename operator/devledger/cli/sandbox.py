"""`devledger sandbox`: starts and stops a throwaway cluster, and fails, pulls and plugs its devices."""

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
from devledger.cli.output import format_count
from devledger.sandbox.errors import SandboxError

if TYPE_CHECKING:
    from devledger.api.status import Device
    from devledger.sandbox.cluster import Sandbox
    from devledger.sandbox.nodes import Node

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run a throwaway cluster with devledger in it.")

FolderFlag = Annotated[
    Path | None,
    typer.Option("--dir", metavar="DIR", help="The sandbox's folder. By default ~/.cache/devledger/sandbox."),
]
SandboxDeviceArgument = Annotated[str, typer.Argument(metavar="ID", help="A device's ID, or NODE/ID.")]
SimulatedFlag = Annotated[
    bool, typer.Option("--simulated", help="Use simulated nodes, which need no root and run no containers.")
]


@contextlib.contextmanager
def _exit_on_sandbox_error() -> Iterator[None]:
    """Reports a failure of the sandbox in one line, without a traceback."""
    try:
        yield
    except (SandboxError, ConnectionError) as error:
        message = " ".join(str(error).splitlines())
        typer.echo(f"devledger: {message}", err=True)
        raise typer.Exit(1) from error


def _resolve_folder(folder: Path | None) -> Path:
    from devledger.sandbox.lifecycle import default_folder

    return (folder or default_folder()).resolve()


def _make_progress_printer() -> Callable[[str], None]:
    """Returns a function that prints a step together with the seconds that have passed since this call."""
    start_time = time.monotonic()

    def print_progress(step: str) -> None:
        typer.echo(f"[{time.monotonic() - start_time:3.0f}s] {step}", err=True)

    return print_progress


def _print_heading(heading: str) -> None:
    typer.secho(f"\n# {heading}", bold=True)


def _parse_feature_gates(text: str) -> dict[str, bool]:
    gates = {}
    for part in text.split(","):
        entry = part.strip()
        if not entry:
            continue
        match = re.fullmatch(r"(?P<name>\w+)=(?P<value>true|false)", entry)
        if match is None:
            raise InputError(f"--feature-gates: {entry!r} must be NAME=true or NAME=false")
        gates[match["name"]] = match["value"] == "true"
    return gates


def _find_program_name() -> str:
    """Returns `devledger` if that name runs this installation, and the script's full path if it does not."""
    script = Path(sys.executable).with_name("devledger")
    if not script.exists():
        return "devledger"
    script_on_path = shutil.which("devledger")
    if script_on_path and script.samefile(script_on_path):
        return "devledger"
    return str(script)


def _format_command(subcommand: str, folder: Path | None) -> str:
    """Returns a `devledger sandbox` command that the user can paste into their shell."""
    words = [_find_program_name(), "sandbox", subcommand]
    if folder:
        words += ["--dir", str(_resolve_folder(folder))]
    return shlex.join(words)


def _format_next_steps(sandbox: "Sandbox", folder: Path | None) -> str:
    nodes = "no nodes"
    if sandbox.nodes:
        node_count = format_count(len(sandbox.nodes), f"{sandbox.kind} node")
        nodes = f"{node_count} ({sandbox.state.why})"
    return (
        f"The sandbox is running, with {nodes}.\n"
        f'  To use it:   eval "$({_format_command("env", folder)})"\n'
        f"  To stop it:  {_format_command('down', folder)}\n"
        f"  Its logs:    {sandbox.folder / 'logs'}"
    )


@app.command()
def up(
    folder: FolderFlag = None,
    simulated: SimulatedFlag = False,
    nodes: Annotated[int, typer.Option(metavar="N", help="How many nodes. 0 starts only the API server.")] = 2,
    feature_gates: Annotated[str, typer.Option(metavar="NAME=true,...", help="Kubernetes' feature gates.")] = "",
    devledger: Annotated[bool, typer.Option(help="Whether devledger's operator and agents run.")] = True,
    archive: Annotated[
        bool | None, typer.Option(help="Whether the archive runs, on SQLite. By default it does if devledger does.")
    ] = None,
) -> None:
    """Start a cluster, and leave it running. Its nodes are real where this host allows that, else simulated."""
    from devledger.sandbox.lifecycle import running
    from devledger.sandbox.options import MAX_NODES, Options

    if not 0 <= nodes <= MAX_NODES:
        raise InputError(f"--nodes: must be from 0 to {MAX_NODES}")
    gates = _parse_feature_gates(feature_gates)
    if archive is None:
        archive = devledger
    options = Options(
        nodes=nodes, kind="simulated" if simulated else None, feature_gates=gates, devledger=devledger, archive=archive
    )
    with (
        _exit_on_sandbox_error(),
        running(_resolve_folder(folder), options, _make_progress_printer(), detach=True) as sandbox,
    ):
        typer.echo(_format_next_steps(sandbox, folder), err=True)


@app.command()
def down(folder: FolderFlag = None) -> None:
    """Stop the cluster, and delete all of it but its logs."""
    from devledger.sandbox.lifecycle import stop

    with _exit_on_sandbox_error():
        was_running = stop(_resolve_folder(folder))
    if was_running:
        typer.echo("The sandbox is stopped.", err=True)
    else:
        typer.echo(f"No sandbox runs in {_resolve_folder(folder)}.", err=True)


@app.command()
def env(folder: FolderFlag = None) -> None:
    """Print the shell exports with which kubectl and devledger reach the cluster."""
    from devledger.sandbox.lifecycle import attach

    with _exit_on_sandbox_error():
        sandbox = attach(_resolve_folder(folder))
    for name, value in sandbox.environment().items():
        if name == "PATH":
            # The sandbox's programs go in front of the PATH that the user's shell has when it evaluates this.
            bin_folder = shlex.quote(str(sandbox.folder / "bin"))
            typer.echo(f'export PATH={bin_folder}:"$PATH"')
        else:
            typer.echo(f"export {name}={shlex.quote(value)}")


def _find_device(sandbox: "Sandbox", name: str) -> tuple["Node", "Device"]:
    """Returns the node and the inventory's row of a device that is named by its ID, or as NODE/ID."""
    from devledger.api.kinds import DeviceInventory

    row_by_node = {}
    for node in sandbox.nodes:
        inventory = sandbox.api.get("deviceinventories", node.name)
        rows = DeviceInventory.model_validate(inventory).status.devices if inventory else []
        for row in rows:
            if name in (row.id, f"{node.name}/{row.id}"):
                row_by_node[node.name] = row
    if not row_by_node:
        raise InputError(f'ID: no device has the ID "{name}"; `devledger devices` lists them')
    node_name, *other_nodes = row_by_node
    if other_nodes:
        raise InputError(f'ID: several nodes have a device "{name}"; name one, as in {node_name}/{name}')
    return sandbox.node(node_name), row_by_node[node_name]


@app.command()
def xid(
    device: SandboxDeviceArgument,
    number: Annotated[int, typer.Argument(metavar="XID", min=1, max=999, help="Such as 48 or 31.")],
    folder: FolderFlag = None,
) -> None:
    """Log an Xid error for a device in its node's kernel log, as NVIDIA's driver would."""
    from devledger.sandbox.lifecycle import attach

    with _exit_on_sandbox_error():
        node, row = _find_device(attach(_resolve_folder(folder)), device)
        node.kernel_log.log_xid(row, number)
    typer.echo(f"Logged Xid {number} for {row.id} on {node.name}.", err=True)


@app.command()
def fail(device: SandboxDeviceArgument, folder: FolderFlag = None) -> None:
    """Give a device a memory error, which makes it unhealthy and kills the containers that have it."""
    from devledger.sandbox import hardware
    from devledger.sandbox.lifecycle import attach

    with _exit_on_sandbox_error():
        sandbox = attach(_resolve_folder(folder))
        node, row = _find_device(sandbox, device)
        killed_pods = hardware.fail(sandbox, node, row)
    typer.echo(f"{row.id} on {node.name} has failed with Xid {hardware.MEMORY_ERROR_XID}.", err=True)
    for pod in killed_pods:
        typer.echo(f"That killed the container of {pod}.", err=True)


@app.command()
def pull(device: SandboxDeviceArgument, folder: FolderFlag = None) -> None:
    """Pull a device out of its node."""
    from devledger.sandbox import hardware
    from devledger.sandbox.lifecycle import attach

    with _exit_on_sandbox_error():
        node, row = _find_device(attach(_resolve_folder(folder)), device)
        hardware.pull(node, row)
    typer.echo(f"Pulled {row.id} out of {node.name}.", err=True)


def _find_pulled_device(sandbox: "Sandbox", name: str) -> tuple["Node", str]:
    """Returns the node and the ID of a pulled device that is named by its ID, or as NODE/ID."""
    from devledger.sandbox import hardware

    pulled = {}
    for node in sandbox.nodes:
        for device_id in hardware.list_pulled(node):
            pulled[f"{node.name}/{device_id}"] = node, device_id
    matches = [full_name for full_name, (_, device_id) in pulled.items() if name in (full_name, device_id)]
    if not matches:
        raise InputError(f'ID: "{name}" has not been pulled; these have: {", ".join(pulled) or "none"}')
    if len(matches) > 1:
        raise InputError(f'ID: several nodes have a pulled device "{name}"; name one, as in {matches[0]}')
    return pulled[matches[0]]


@app.command()
def plug(device: SandboxDeviceArgument, folder: FolderFlag = None) -> None:
    """Plug a pulled device in again. It is healthy then, even if it had failed."""
    from devledger.sandbox import hardware
    from devledger.sandbox.lifecycle import attach

    with _exit_on_sandbox_error():
        node, device_id = _find_pulled_device(attach(_resolve_folder(folder)), device)
        hardware.plug(node, device_id)
    typer.echo(f"Plugged {device_id} into {node.name}.", err=True)


@app.command()
def demo(folder: FolderFlag = None, simulated: SimulatedFlag = False) -> None:
    """Start a cluster unless one runs, show devledger at work in it, and leave it running."""
    from devledger.sandbox.demo import Demo
    from devledger.sandbox.lifecycle import attach, running
    from devledger.sandbox.options import DRA_GATES, Options

    progress = _make_progress_printer()
    with _exit_on_sandbox_error(), contextlib.ExitStack() as stack:
        try:
            sandbox = attach(_resolve_folder(folder))
            progress(f"Using the sandbox that runs in {sandbox.folder}")
        except SandboxError:
            gates = dict.fromkeys(DRA_GATES, True)
            options = Options(kind="simulated" if simulated else None, feature_gates=gates, archive=True)
            sandbox = stack.enter_context(running(_resolve_folder(folder), options, progress, detach=True))
        if not (sandbox.nodes and sandbox.state.options.devledger):
            raise SandboxError(f"the demo needs nodes and devledger; first run `{_format_command('down', folder)}`")
        Demo(sandbox, _print_heading, typer.echo).run()
        typer.echo(f"\n{_format_next_steps(sandbox, folder)}")
