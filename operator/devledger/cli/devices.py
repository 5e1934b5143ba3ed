"""`devledger devices`: every device with its holders."""

from collections import defaultdict
from typing import Annotated, NamedTuple

import typer

from devledger.api.model import Json
from devledger.api.status import Device
from devledger.cli.connection import AllNamespaces, Context, Kubeconfig, Namespace, open_cluster
from devledger.cli.ledger import Hold, Ledger, read_ledger, tell_gaps
from devledger.cli.output import Cell, Column, Format, Output, show

_COLUMNS: tuple[Column | str, ...] = (
    *("NODE", "ID", "RESOURCE", "MODEL", "HEALTH", "HOLDERS"),
    *(Column(header, wide=True) for header in ("REPLICAS", "SERIAL", "NUMA", "PATHS", "REASON")),
)


class Listed(NamedTuple):
    node: str
    device: Device
    holds: list[Hold]


def listed(ledger: Ledger, namespace: str | None = None, node: str | None = None) -> list[Listed]:
    """With a namespace, only the devices that its pods hold."""
    holders: defaultdict[tuple[str, str | None, str], list[Hold]] = defaultdict(list)
    for hold in ledger.holds:
        if hold.ended_at is None and namespace in (None, hold.namespace):
            holders[hold.node, hold.resource, hold.device.id].append(hold)
    rows = [Listed(at, row, holders.pop((at, row.resource, row.id), [])) for at, row in ledger.devices]
    # A resource with very many opaque IDs has no rows, but those that are held are known.
    for (at, resource, device_id), holds in holders.items():
        facts = {"id": device_id, "source": "kubelet", "resource": resource, "health": holds[0].device.health}
        rows.append(Listed(at, Device.model_validate(facts | {"health": facts["health"] or "Unknown"}), holds))
    wanted = (row for row in rows if node in (None, row.node) and (row.holds or not namespace))
    return sorted(wanted, key=lambda row: row.node)


def _cells(row: Listed) -> tuple[Cell, ...]:
    device = row.device
    flags = [flag for flag in ("ignored", "withheld", "stale") if getattr(device, flag)]
    holders = ",".join(f"{hold.namespace}/{hold.pod}" for hold in row.holds)
    return (
        *(row.node, device.id, device.resource, device.model, ",".join([device.health, *flags]), holders),
        *(device.replicas or 1, device.serial, device.numa_node, ",".join(device.paths), device.reason),
    )


def _document(row: Listed) -> Json:
    keys = ("namespace", "pod", "podUID", "containers", "startedAt")
    holders = [{key: value for key, value in hold.to_json().items() if key in keys} for hold in row.holds]
    return {"node": row.node, **row.device.to_json(), "holders": holders}


def devices(
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only this node's devices.")] = None,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """List every device with its holders."""
    with open_cluster(kubeconfig, context) as cluster:
        ledger = read_ledger(cluster, namespace, all_namespaces)
    rows = listed(ledger, None if all_namespaces else namespace, node)
    show(output, _COLUMNS, map(_cells, rows), list(map(_document, rows)), "No devices found.")
    tell_gaps(ledger, [node] if node else ledger.not_ready)
    if node and not rows:
        raise typer.Exit(1)
