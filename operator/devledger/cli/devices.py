"""`devledger devices`: lists every device with its holders."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.model import Json
from devledger.cli.connection import Connection, add_pod_scope_flags
from devledger.cli.name_check import report_unknown_name
from devledger.cli.output import (
    Cell,
    Column,
    Columns,
    Format,
    OutputFlag,
    build_incomplete_field,
    format_memory,
    format_time_cell,
    print_result,
    warn_about_gaps,
)
from devledger.cli.select_flag import SelectFlag, parse_select_flags

if TYPE_CHECKING:
    from devledger.api.status import Device
    from devledger.queries.devices import ListedDevice

_COLUMNS: Columns = (
    "NODE",
    "ID",
    "RESOURCE",
    "MODEL",
    "HEALTH",
    "HOLDERS",
    Column("REPLICAS", wide=True),
    Column("SERIAL", wide=True),
    Column("NUMA", wide=True),
    Column("PATHS", wide=True),
    Column("REASON", wide=True),
    Column("MEMORY", sparse=True),
    Column("MISSING-SINCE", sparse=True),
    Column("SAME-AS", sparse=True),
    Column("INCOMPLETE", sparse=True),
    Column("ISLAND", wide=True, sparse=True),
    Column("PCI", wide=True, sparse=True),
    Column("CORDON-REASON", sparse=True),
    Column("CORDONED-BY", sparse=True),
    Column("CORDONED-SINCE", sparse=True),
    Column("HARDWARE-ID", wide=True),
)


def _format_health(device: "Device") -> str:
    words: list[str] = [device.health]
    if device.ignored:
        words.append("ignored")
    if device.cordoned:
        words.append("cordoned")
    elif device.withheld:
        words.append("withheld")
    if device.stale:
        words.append("stale")
    return ",".join(words)


def _build_cells(row: "ListedDevice") -> tuple[Cell, ...]:
    device = row.device
    cordons = [device.cordon, *device.cordon.others] if device.cordon else []
    return (
        row.node,
        device.id,
        device.resource,
        device.model,
        _format_health(device),
        ",".join(f"{holder.namespace}/{holder.pod}" for holder in row.holders),
        device.replicas or 1,
        device.serial,
        device.numa_node,
        ",".join(device.paths),
        device.reason,
        format_memory(row.memory_mib),
        format_time_cell(device.missing_since),
        ",".join(device.same_as),
        ",".join(row.incomplete),
        # The island is given as text, because a sparse column would take the number 0 for an empty cell.
        None if row.island is None else str(row.island),
        device.pci_bus_id,
        "; ".join(cordon.reason for cordon in cordons) or None,
        "; ".join(cordon.by for cordon in cordons) or None,
        format_time_cell(cordons[0].since) if cordons else None,
        device.hardware_id,
    )


def _build_json_row(row: "ListedDevice") -> Json:
    json_row: Json = {"node": row.node, **row.device.to_json()}
    if row.island is not None:
        json_row["island"] = row.island
    json_row["holders"] = [holder.to_json() for holder in row.holders]
    return json_row | build_incomplete_field(row.incomplete)


@add_pod_scope_flags
def devices(
    connection: Connection,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only this node's devices.")] = None,
    select: SelectFlag = None,
    output: OutputFlag = Format.TABLE,
) -> None:
    """List every device with its holders."""
    from devledger.queries.devices import Devices

    answer = connection.ask(Devices(node, connection.scope, parse_select_flags(select)))
    document = [_build_json_row(row) for row in answer.rows]
    empty_message = f"No devices found: {answer.why_empty}." if answer.why_empty else "No devices found."
    print_result(output, _COLUMNS, map(_build_cells, answer.rows), document, empty_message)
    warn_about_gaps(answer.gaps)
    has_unknown_name = not answer.rows and report_unknown_name(connection, node)
    if has_unknown_name or not answer.found:
        raise typer.Exit(1)
