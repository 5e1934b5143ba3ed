"""`devledger free`: free capacity by model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from devledger.api.core import Node
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Model
from devledger.cli.connection import Context, Kubeconfig, UnusedAllNamespaces, UnusedNamespace, open_cluster
from devledger.cli.output import Column, Format, Output, show
from devledger.placement.nodes import Pool, node_view

_COLUMNS: tuple[Column | str, ...] = (
    *("RESOURCE", "MODEL", "NODES", "CAPACITY", "USED", "UNAVAILABLE", "FREE", "MOST-ON-A-NODE"),
    *(Column(header, wide=True) for header in ("DEVICES", "IDLE-DEVICES")),
)


class Capacity(Model):
    """Counted in replicas, which is what a pod asks for, but for the last two fields."""

    resource: str
    model: str | None
    nodes: int
    capacity: int
    used: int
    unavailable: int
    free: int
    most_on_a_node: int
    devices: int
    idle_devices: int


def capacities(inventories: Iterable[DeviceInventory], nodes: Mapping[str, Node]) -> list[Capacity]:
    tallies: defaultdict[tuple[str, str], list[Counter[str]]] = defaultdict(list)
    for inventory in inventories:
        view = node_view(inventory, nodes.get(inventory.metadata.name))
        closed = bool(view.not_ready or (view.node and view.node.unschedulable))
        models = {(row.resource, row.id): row.model or "" for row in inventory.status.devices}
        for resource, pool in view.reserved(view.reservations).items():
            for model, tally in _tally(pool, [models[resource, one] for one in view.ids[resource]]).items():
                if closed:
                    tally["free"] = tally["idle"] = 0
                tallies[resource, model].append(tally)
    return [_capacity(resource, model, each) for (resource, model), each in sorted(tallies.items())]


def _tally(pool: Pool, models: list[str]) -> dict[str, Counter[str]]:
    tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for model, unit in zip(models, pool.units, strict=True):
        if not unit.ignored:
            used = unit.replicas if unit.exclusive else min(unit.holders, unit.replicas)
            idle = int(unit.free == unit.replicas)
            tallies[model].update(capacity=unit.replicas, used=used, free=unit.free, devices=1, idle=idle)
    if pool.unlisted:
        used = min(pool.unplaced, pool.unlisted)
        tallies[""].update(capacity=pool.unlisted, used=used, free=pool.unlisted - used)
    return tallies


def _capacity(resource: str, model: str, each: list[Counter[str]]) -> Capacity:
    total = sum(each, Counter[str]())
    return Capacity(
        resource=resource,
        model=model or None,
        nodes=len(each),
        capacity=total["capacity"],
        used=total["used"],
        unavailable=total["capacity"] - total["used"] - total["free"],
        free=total["free"],
        most_on_a_node=max(tally["free"] for tally in each),
        devices=total["devices"],
        idle_devices=total["idle"],
    )


def free(
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: UnusedNamespace = None,
    all_namespaces: UnusedAllNamespaces = False,
) -> None:
    """Show free capacity by model."""
    with open_cluster(kubeconfig, context) as cluster:
        nodes = cluster.nodes()
        found = [capacity.to_json() for capacity in capacities(cluster.inventories(), nodes)]
    show(output, _COLUMNS, (list(capacity.values()) for capacity in found), found, "No node offers any device.")
