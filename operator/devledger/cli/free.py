"""`devledger free`: free capacity by model."""

from typing import TYPE_CHECKING

from devledger.cli.connection import Connection, connected
from devledger.cli.output import Cell, Column, Format, Output, mebibytes, say, show, tell
from devledger.cli.select import Select, selector_of

if TYPE_CHECKING:
    from devledger.queries.free import Capacity

_CORDONS_TOLD = 5
_COLUMNS: tuple[Column | str, ...] = (
    *("RESOURCE", "MODEL", "NODES", "CAPACITY", "USED", "UNAVAILABLE", "FREE", "MOST-ON-A-NODE"),
    *(Column(header, wide=True) for header in ("DEVICES", "IDLE-DEVICES")),
    *(
        Column(header, sparse=True)
        for header in ("MEMORY", "MEMORY-USED", "MEMORY-FREE", "LARGEST-SHARE", "INCOMPLETE", "CORDONED")
    ),
)


def _cells(row: "Capacity") -> tuple[Cell, ...]:
    return (
        *(row.resource, row.model, row.nodes, row.capacity, row.used, row.unavailable, row.free, row.most_on_a_node),
        *(row.devices, row.idle_devices),
        *map(mebibytes, (row.memory_mib, row.memory_used_mib, row.memory_free_mib, row.largest_share_mib)),
        *(",".join(row.incomplete), len(row.cordoned)),
    )


@connected(namespace="With the archive: the namespace in which you have rights, if you may not read inventories.")
def free(connection: Connection, select: Select = None, output: Output = Format.TABLE) -> None:
    """Show free capacity by model."""
    from devledger.api.cordon import in_words
    from devledger.queries.free_in_namespace import FreeInNamespace

    answer = connection.ask(FreeInNamespace(selector_of(select), connection.namespace))
    empty = f"No node offers such a device: {answer.why_empty}." if answer.why_empty else "No node offers any device."
    show(output, _COLUMNS, map(_cells, answer.rows), [row.to_json() for row in answer.rows], empty)
    cordons = {f"{one.node}/{one.device}": one.cordon for row in answer.rows for one in row.cordoned}
    if not output.structured:
        for device, cordon in list(cordons.items())[:_CORDONS_TOLD]:
            say(f"{device} is {in_words(cordon)}.")
        if len(cordons) > _CORDONS_TOLD:
            say(f"And {len(cordons) - _CORDONS_TOLD} more; `kubectl get dcordon` lists them.")
    tell(answer.gaps)
