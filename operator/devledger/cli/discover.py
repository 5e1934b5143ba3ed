"""`devledger discover`: shows what an agent on this host would report. It needs no cluster."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.api.errors import InputError
from devledger.cli.output import Cell, Column, Columns, Format, OutputFlag, print_document, print_result, say

if TYPE_CHECKING:
    from devledger.api.spec import InventorySpec
    from devledger.api.status import AgentStatus, Device

_REVIEW_ADVICE = "Without a nodeSelector this applies to every node. Take out any resource that another plugin serves."
_COLUMNS: Columns = (
    "ID",
    "RESOURCE",
    "MODEL",
    "HEALTH",
    "REPLICAS",
    "PATHS",
    Column("SOURCE", wide=True),
    Column("SERIAL", wide=True),
    Column("INDEX", wide=True),
    Column("NUMA", wide=True),
    Column("PCI", wide=True),
    Column("PORT", wide=True),
    Column("PARENT", wide=True),
    Column("REASON", wide=True),
)


def _build_cells(row: "Device") -> tuple[Cell, ...]:
    health: list[str] = [row.health]
    if row.ignored:
        health.append("Ignored")
    if row.withheld:
        health.append("Withheld")
    return (
        row.id,
        row.resource,
        row.model,
        ",".join(health),
        row.replicas or 1,
        ",".join(row.paths),
        row.source,
        row.serial,
        row.index,
        row.numa_node,
        row.pci_bus_id,
        row.port,
        row.parent,
        row.reason,
    )


def _parse_absolute_paths(flag: str, values: list[str] | None) -> tuple[str, ...]:
    """Parses a flag that may be repeated, and whose values may be lists with commas."""
    paths = []
    for value in values or ():
        paths += [path for path in value.split(",") if path]
    for path in paths:
        if not path.startswith("/"):
            raise InputError(f"{flag}: {path} must be an absolute path on the host")
    return tuple(paths)


def _print_warnings(status: "AgentStatus", suggestion_failures: Sequence[str] = ()) -> None:
    from devledger.api.status import SourceState

    for failure in suggestion_failures:
        say(f"warning: {failure}")
    for source in status.sources:
        if source.state == SourceState.FAILED:
            say(f"warning: the source {source.name} has failed: {source.message}")
    for problem in status.problems:
        parts = ("warning", problem.field, problem.message)
        say(": ".join(part for part in parts if part))


def _print_suggested_profile(spec: "InventorySpec", output: Format) -> None:
    profile = {
        "apiVersion": names.API_VERSION,
        "kind": "DeviceProfile",
        "metadata": {"name": "suggested"},
        "spec": spec.to_json(),
    }
    print_document(output, profile)
    if spec.resources:
        say(_REVIEW_ADVICE)
    else:
        say("No GPUs, VFIO or SR-IOV functions, USB serial ports or cameras found.")


def discover(
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename", "-f", help="Inventories, profiles or bare specs; `-` is standard input. Repeatable."
        ),
    ] = None,
    host_root: Annotated[Path, typer.Option(help="Read /dev and /sys below this directory only.")] = Path("/"),
    allow_path: Annotated[
        list[str] | None,
        typer.Option(help="Allow paths with this prefix outside /dev and /sys, like the agent's flag. Repeatable."),
    ] = None,
    driver_root: Annotated[
        list[str] | None, typer.Option(help="Also look here for NVIDIA's library, like the agent's flag. Repeatable.")
    ] = None,
    node_name: Annotated[
        str | None,
        typer.Option(
            help="Selects the inventory and fills in {node}. By default the inventory's name, or the hostname."
        ),
    ] = None,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Print a DeviceProfile that serves this host's devices.")
    ] = False,
    output: OutputFlag = Format.TABLE,
) -> None:
    """Show the devices that this host would report, with no cluster."""
    import asyncio

    from devledger.api.merge import merge
    from devledger.api.reasons import InventoryReason
    from devledger.cli.spec_files import read_spec
    from devledger.sources.host import Host
    from devledger.sources.preview import preview_status, suggest_spec

    if not host_root.is_dir():
        raise InputError(f"--host-root: {host_root} is not a directory")
    if suggest and files:
        raise InputError("--suggest generates a spec, so it cannot be combined with -f")
    spec, node = read_spec(files or [], node_name)
    allowed_paths = _parse_absolute_paths("--allow-path", allow_path)
    driver_roots = _parse_absolute_paths("--driver-root", driver_root)
    host = Host(host_root.resolve(), node, allowed_paths, driver_roots)

    if suggest:
        suggested_spec, failures = asyncio.run(suggest_spec(host))
        _print_suggested_profile(suggested_spec, output)
        suggested_status = asyncio.run(preview_status(host, merge(suggested_spec)))
        _print_warnings(suggested_status, failures)
        return

    status = asyncio.run(preview_status(host, spec))
    for problem in status.problems:
        if problem.reason in (InventoryReason.INVALID_SPEC, InventoryReason.TOO_MANY_DEVICES):
            raise InputError(f"{problem.field}: {problem.message}")
    empty_message = "No devices found."
    if not spec.resources:
        empty_message = "No GPUs found. Other devices need a spec: pass one with -f."
    print_result(output, _COLUMNS, map(_build_cells, status.devices), status.to_json(), empty_message)
    _print_warnings(status)
