"""`devledger discover`: what an agent on this host would report, with no cluster."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api import names
from devledger.api.errors import InputError
from devledger.cli.output import Cell, Column, Format, Output, say, show, show_document

if TYPE_CHECKING:
    from devledger.api.spec import InventorySpec
    from devledger.api.status import AgentStatus, Device

_REVIEW = "Without a nodeSelector this applies to every node. Take out any resource that another plugin serves."
_COLUMNS: tuple[Column | str, ...] = (
    "ID",
    "RESOURCE",
    "MODEL",
    "HEALTH",
    "REPLICAS",
    "PATHS",
    *(Column(header, wide=True) for header in ("SOURCE", "SERIAL", "INDEX", "NUMA", "PCI", "PORT", "PARENT", "REASON")),
)


def _cells(row: "Device") -> list[Cell]:
    health = ",".join([row.health, *["Ignored"] * row.ignored, *["Withheld"] * row.withheld])
    narrow: list[Cell] = [row.id, row.resource, row.model, health, row.replicas or 1, ",".join(row.paths)]
    return [*narrow, row.source, row.serial, row.index, row.numa_node, row.pci_bus_id, row.port, row.parent, row.reason]


def _absolute(flag: str, paths: list[str] | None) -> tuple[str, ...]:
    every = tuple(part for path in paths or () for part in path.split(",") if part)
    for path in every:
        if not path.startswith("/"):
            raise InputError(f"{flag}: {path} must be an absolute path on the host")
    return every


def _warn(status: "AgentStatus", failures: Sequence[str] = ()) -> None:
    from devledger.api.status import SourceState

    failed = (source for source in status.sources if source.state == SourceState.FAILED)
    for failure in (*failures, *(f"the source {source.name} has failed: {source.message}" for source in failed)):
        say(f"warning: {failure}")
    for problem in status.problems:
        say(": ".join(filter(None, ("warning", problem.field, problem.message))))


def _print_profile(spec: "InventorySpec", output: Format) -> None:
    kind = {"apiVersion": names.API_VERSION, "kind": "DeviceProfile"}
    profile = kind | {"metadata": {"name": "suggested"}, "spec": spec.to_json()}
    show_document(output, profile)
    say(_REVIEW if spec.resources else "No GPUs, VFIO or SR-IOV functions, USB serial ports or cameras found.")


def discover(
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename", "-f", help="Inventories, profiles or bare specs; `-` is standard input. Repeatable."
        ),
    ] = None,
    host_root: Annotated[Path, typer.Option(help="Read /dev and /sys below this directory only.")] = Path("/"),
    allow_path: Annotated[
        list[str] | None, typer.Option(help="As the agent's flag: a prefix outside /dev and /sys. Repeatable.")
    ] = None,
    driver_root: Annotated[
        list[str] | None, typer.Option(help="As the agent's flag: a further place for NVIDIA's library. Repeatable.")
    ] = None,
    node_name: Annotated[
        str | None, typer.Option(help="Picks the inventory, and fills {node}. By default its name, or the host's.")
    ] = None,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Print a DeviceProfile that serves this host's devices.")
    ] = False,
    output: Output = Format.TABLE,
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
        raise InputError("--suggest writes a spec, so it takes none with -f")
    spec, node = read_spec(files or [], node_name)
    host = Host(
        host_root.resolve(), node, _absolute("--allow-path", allow_path), _absolute("--driver-root", driver_root)
    )
    if suggest:
        suggested, failures = asyncio.run(suggest_spec(host))
        _print_profile(suggested, output)
        _warn(asyncio.run(preview_status(host, merge(suggested))), failures)
        return
    status = asyncio.run(preview_status(host, spec))
    for problem in status.problems:
        if problem.reason in (InventoryReason.INVALID_SPEC, InventoryReason.TOO_MANY_DEVICES):
            raise InputError(f"{problem.field}: {problem.message}")
    empty = "No devices found." if spec.resources else "No GPUs found. Other devices need a spec: pass one with -f."
    show(output, _COLUMNS, map(_cells, status.devices), status.to_json(), empty)
    _warn(status)
