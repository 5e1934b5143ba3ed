"""`devledger free`: shows free capacity by model."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from devledger.cli.connection import Connection, add_connection_flags
from devledger.cli.output import (
    Cell,
    Column,
    Columns,
    Format,
    OutputFlag,
    format_memory,
    print_result,
    say,
    warn_about_gaps,
)
from devledger.cli.select_flag import SelectFlag, parse_select_flags

if TYPE_CHECKING:
    from devledger.queries.free import Capacity

_MAX_CORDONS_SHOWN = 5
_ONLY_BY_CLAIM_NOTE = (
    "Only a claim or a pinned pod can get the devices under ONLY-BY-CLAIM, and a pod with a plain limit waits. "
    "`devledger doctor` says why."
)
_COLUMNS: Columns = (
    "RESOURCE",
    "MODEL",
    "NODES",
    "CAPACITY",
    "USED",
    "UNAVAILABLE",
    "FREE",
    Column("ONLY-BY-CLAIM", sparse=True),
    "MOST-ON-A-NODE",
    Column("DEVICES", wide=True),
    Column("IDLE-DEVICES", wide=True),
    Column("MEMORY", sparse=True),
    Column("MEMORY-USED", sparse=True),
    Column("MEMORY-FREE", sparse=True),
    Column("LARGEST-SHARE", sparse=True),
    Column("INCOMPLETE", sparse=True),
    Column("CORDONED", sparse=True),
    Column("KEPT", sparse=True),
)


def _build_cells(row: "Capacity") -> tuple[Cell, ...]:
    return (
        row.resource,
        row.model,
        row.nodes,
        row.capacity,
        row.used,
        row.unavailable,
        row.free,
        row.free_only_by_claim,
        row.most_on_a_node,
        row.devices,
        row.idle_devices,
        format_memory(row.memory_mib),
        format_memory(row.memory_used_mib),
        format_memory(row.memory_free_mib),
        format_memory(row.largest_share_mib),
        ",".join(row.incomplete),
        len(row.cordoned),
        row.kept,
    )


def _report_cordons(rows: Iterable["Capacity"]) -> None:
    """Says who cordoned the first few devices and why, since cordons explain missing capacity."""
    from devledger.api.cordon import describe_cordon_note

    cordons_by_device = {}
    for row in rows:
        for cordoned in row.cordoned:
            cordons_by_device[f"{cordoned.node}/{cordoned.device}"] = cordoned.cordon

    for device, cordon in list(cordons_by_device.items())[:_MAX_CORDONS_SHOWN]:
        say(f"{device} is {describe_cordon_note(cordon)}.")
    omitted_count = len(cordons_by_device) - _MAX_CORDONS_SHOWN
    if omitted_count > 0:
        say(f"And {omitted_count} more; `kubectl get dcordon` lists them.")


@add_connection_flags(
    namespace_help="If you may not read inventories, ask the archive with your permissions in this namespace."
)
def free(connection: Connection, select: SelectFlag = None, output: OutputFlag = Format.TABLE) -> None:
    """Show free capacity by model."""
    from devledger.queries.free_in_namespace import FreeInNamespace

    answer = connection.ask(FreeInNamespace(parse_select_flags(select), connection.namespace))
    empty_message = "No node offers any device."
    if answer.why_empty:
        empty_message = f"No node offers such a device: {answer.why_empty}."
    document = [row.to_json() for row in answer.rows]
    print_result(output, _COLUMNS, map(_build_cells, answer.rows), document, empty_message)
    if not output.is_structured:
        _report_cordons(answer.rows)
        if any(row.free_only_by_claim for row in answer.rows):
            say(_ONLY_BY_CLAIM_NOTE)
    warn_about_gaps(answer.gaps)
