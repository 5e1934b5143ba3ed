"""`devledger devices`: every device with its holders."""

from typing import TYPE_CHECKING, Annotated

import typer

from devledger.api.model import Json, format_time
from devledger.cli.connection import Connection, about_pods
from devledger.cli.output import Cell, Column, Format, Output, marks, mebibytes, show, tell
from devledger.cli.select import Select, selector_of

if TYPE_CHECKING:
    from devledger.queries.devices import Listed

_COLUMNS: tuple[Column | str, ...] = (
    *("NODE", "ID", "RESOURCE", "MODEL", "HEALTH", "HOLDERS"),
    *(Column(header, wide=True) for header in ("REPLICAS", "SERIAL", "NUMA", "PATHS", "REASON")),
    *(Column(header, sparse=True) for header in ("MEMORY", "MISSING-SINCE", "SAME-AS", "INCOMPLETE")),
    *(Column(header, wide=True, sparse=True) for header in ("ISLAND", "PCI")),
    *(Column(header, sparse=True) for header in ("CORDON-REASON", "CORDONED-BY", "CORDONED-SINCE")),
    Column("HARDWARE-ID", wide=True),
)


def _cells(row: "Listed") -> tuple[Cell, ...]:
    device = row.device
    flags = [
        flag for flag in ("ignored", "cordoned" if device.cordoned else "withheld", "stale") if getattr(device, flag)
    ]
    note = device.cordon
    cordon = (note.reason, note.by, format_time(note.since) if note.since else None) if note else (None,) * 3
    holders = ",".join(f"{one.namespace}/{one.pod}" for one in row.holders)
    missing_since = format_time(device.missing_since) if device.missing_since else None
    return (
        *(row.node, device.id, device.resource, device.model, ",".join([device.health, *flags]), holders),
        *(device.replicas or 1, device.serial, device.numa_node, ",".join(device.paths), device.reason),
        *(mebibytes(row.memory_mib), missing_since, ",".join(device.same_as), ",".join(row.incomplete)),
        *(None if row.island is None else str(row.island), device.pci_bus_id),
        *cordon,
        device.hardware_id,
    )


def _document(row: "Listed") -> Json:
    holders = [holder.to_json() for holder in row.holders]
    island = {} if row.island is None else {"island": row.island}
    return {"node": row.node, **row.device.to_json(), **island, "holders": holders, **marks(row.incomplete)}


@about_pods
def devices(
    connection: Connection,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only this node's devices.")] = None,
    select: Select = None,
    output: Output = Format.TABLE,
) -> None:
    """List every device with its holders."""
    from devledger.queries.devices import Devices

    answer = connection.ask(Devices(node, connection.scope, selector_of(select)))
    empty = f"No devices found: {answer.why_empty}." if answer.why_empty else "No devices found."
    show(output, _COLUMNS, map(_cells, answer.rows), list(map(_document, answer.rows)), empty)
    tell(answer.gaps)
    if not answer.found:
        raise typer.Exit(1)
