"""Free capacity by model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import AliasPath, Field

from devledger.api import names
from devledger.api.core import DeviceCounts, Node, PodCondition
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Model
from devledger.api.status import CordonNote, Device, InventoryStatus
from devledger.cluster import kinds
from devledger.devices.selector import MATCH_ALL, RESOURCE, Selector, Value, collect_facts
from devledger.placement.nodes import DeviceState, Pool, build_node_view
from devledger.queries.census import abridged, gaps_of, held_ids
from devledger.queries.query import Answer, Gap, Lack, concerning, lacks
from devledger.queries.reader import Reader
from devledger.queries.reservations import kept

# Any other taint may be there to keep the node for the very pods that ask for its devices.
_CLOSING_TAINTS = (
    names.TAINT_KEY,
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/out-of-service",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/pid-pressure",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
)


_Tallies = dict[str | None, Counter[str]]
"""By model. None has the devices that the selector leaves out."""


class SchedulableNode(Node):
    allocatable: DeviceCounts = Field(default_factory=dict, validation_alias=AliasPath("status", "allocatable"))
    conditions: list[PodCondition] = Field(default_factory=list, validation_alias=AliasPath("status", "conditions"))

    @property
    def closed(self) -> bool:
        down = any(one.type == "Ready" and one.status != "True" for one in self.conditions)
        return down or self.unschedulable or any(taint.key in _CLOSING_TAINTS for taint in self.taints)


class CordonedDevice(Model):
    node: str
    device: str
    cordon: CordonNote | None = None


class Capacity(Model):
    """Counted in replicas, which is what a pod asks for, but for `devices` and `idle_devices`."""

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
    memory_mib: int | None = None
    """This and the next three are there only under `shareMemory`."""
    memory_used_mib: int | None = None
    memory_free_mib: int | None = None
    largest_share_mib: int | None = None
    """The most that is free on any one device."""
    cordoned: list[CordonedDevice] = Field(default_factory=list)
    """Their replicas are `unavailable`, or `used` until their holders end."""
    incomplete: list[Lack] = Field(default_factory=list)


@dataclass(frozen=True)
class Free:
    selector: Selector = MATCH_ALL

    async def answer(self, cluster: Reader) -> Answer[Capacity]:
        inventories = [one async for one in cluster.read(DeviceInventory, kinds.INVENTORIES)]
        nodes = {}
        with cluster.optional("You may not list nodes, so the devices of a cordoned or tainted one count as free."):
            nodes = {node.name: node async for node in cluster.read(SchedulableNode, kinds.NODES)}
        return capacities(inventories, nodes, cluster.gaps, self.selector)


def capacities(
    inventories: Iterable[DeviceInventory],
    nodes: Mapping[str, SchedulableNode],
    gaps: Iterable[Gap] = (),
    selector: Selector = MATCH_ALL,
) -> Answer[Capacity]:
    """In each row, `free`, `used` and `unavailable` add up to `capacity`."""
    gaps = list(gaps)
    tallies: defaultdict[tuple[str, str], dict[str, Counter[str]]] = defaultdict(dict)
    left_out: list[dict[str, Value]] = []
    cordoned: defaultdict[tuple[str, str], list[CordonedDevice]] = defaultdict(list)
    for inventory in inventories:
        name, status = inventory.metadata.name, inventory.status
        node = nodes.get(name)
        view = build_node_view(inventory, node)
        rows = {(row.resource, row.id): row for row in status.devices}
        taken = {
            f"{one.resource}={device}" for one in status.assignments if not one.ended_at for device in one.replicas
        }
        awaited = {(one.resource, one.device) for one in kept(name, status, {}) if not one.containers}
        gaps += (*gaps_of(inventory), *abridged(name, status.devices, selector))
        for resource, pool in view.count_reservations_as_holders(view.reservations).items():
            own = [rows[resource, one] for one in view.ids[resource]]
            by_model = _tally(resource, pool, own, taken, awaited, selector)
            left_out += (collect_facts(row) for row in own if not row.ignored and not selector.matches(row))
            for row in own:
                if row.cordoned and not row.ignored and selector.matches(row):
                    cordoned[resource, row.model or ""] += [CordonedDevice(node=name, device=row.id, cordon=row.cordon)]
            if (
                pool.unlisted
                and selector.matches_resource(resource)
                and any(it.key != RESOURCE for it in selector.terms)
            ):
                message = f"{name}: {pool.unlisted} of {resource} are counted but not listed, so may match or not."
                gaps.append(Gap(Lack.LIST_CUT, message, name))
            if _place(by_model, _unplaced(status, resource, view.pools[resource]), pool.unlisted):
                gaps.append(_guessed(status, name, resource))
            closed = view.not_ready_reason or (node and node.closed)
            _cap(by_model, 0 if closed else _room(status, resource, pool, node))
            for model, tally in by_model.items():
                if closed or not _offered(status, resource):
                    tally["memory_free"] = tally["largest"] = 0
                if model is not None:
                    tallies[resource, model][name] = tally
    found = [_capacity(*key, each, gaps).replace(cordoned=cordoned[key]) for key, each in sorted(tallies.items())]
    return Answer(found, gaps, why_empty=selector.explain_mismatch(left_out) if left_out and not found else None)


def _replicas(unit: DeviceState) -> int:
    """A limit without an amount of memory takes a whole device."""
    return 1 if unit.memory else unit.replicas


def _tally(
    resource: str, pool: Pool, rows: list[Device], taken: set[str], awaited: set[tuple[str, str]], selector: Selector
) -> _Tallies:
    by_model: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    if pool.unlisted:
        by_model["" if selector.matches_facts({RESOURCE: resource}) else None].update(
            capacity=pool.unlisted, free=pool.unlisted
        )
    for row, unit in zip(rows, pool.units, strict=True):
        if unit.ignored:
            continue
        tally, replicas = by_model[(row.model or "") if selector.matches(row) else None], _replicas(unit)
        is_open = (resource, row.id) not in awaited and not (unit.replicas == 1 and taken.intersection(row.same_as))
        used, free = replicas if unit.exclusive else min(unit.holders, replicas), unit.free * is_open
        tally.update(capacity=replicas, used=used, free=free, devices=1, idle=int(free == replicas))
        if unit.memory:
            left = (
                unit.memory_left
                if is_open and unit.healthy and not unit.exclusive and unit.count_spare_for_share(1)
                else 0
            )
            held = unit.memory if unit.exclusive else min(unit.memory_held, unit.memory)
            tally.update(memory=unit.memory, memory_used=held, memory_free=left)
            tally["largest"] = max(tally["largest"], left)
    return by_model


def _offered(status: InventoryStatus, resource: str) -> bool:
    return any(one.name == resource and one.capacity != 0 for one in status.resources)


def _unplaced(status: InventoryStatus, resource: str, pool: Pool) -> int:
    """How many replicas are held that no row accounts for."""
    allocated = next((one.allocated for one in status.resources if one.name == resource), None)
    return max(0, (held_ids(status, resource) if allocated is None else allocated) - sum(u.holders for u in pool.units))


def _place(by_model: _Tallies, unplaced: int, unlisted: int) -> bool:
    """Counts `unplaced` as used, those without a row first. Says whether it had to guess which rows they are."""
    left = unplaced
    for tally in by_model.values():
        moved = min(left, tally["free"])
        tally.update(used=moved, free=-moved)
        tally["idle"] = max(0, tally["idle"] - moved)
        left -= moved
    return unplaced - left > unlisted


def _guessed(status: InventoryStatus, node: str, resource: str) -> Gap:
    live = (one for one in status.assignments if one.resource == resource and not one.ended_at)
    unknown = any(device.unknown for one in live for device in one.devices)
    message = f"{node}: it is known how many of {resource} are used, but not which ones."
    return Gap(Lack.UNKNOWN_DEVICE if unknown else Lack.LIST_CUT, message, node)


def _room(status: InventoryStatus, resource: str, pool: Pool, node: SchedulableNode | None) -> int | None:
    """The most that the kubelet would hand out, where that is known. Rows outlive their resource and their plugin."""
    listed = next((one for one in status.resources if one.name == resource), None)
    # Only a DRA driver, whose name has no slash, is ever without a capacity while it offers devices.
    if listed is None or (listed.capacity is None and not pool.served and names.is_extended_resource(resource)):
        return 0
    # A Node lists no DRA resource, but for a 0 that the device plugin has left behind.
    allocatable = node.allocatable.get(resource) if node and not pool.via_dra else None
    offered = [count for count in (listed.capacity, allocatable) if count is not None]
    usable = (unit for unit in pool.units if unit.healthy and not (unit.withheld or unit.ignored or unit.exclusive))
    held = sum(min(unit.holders, _replicas(unit)) for unit in usable)
    if not pool.via_dra and names.is_extended_resource(resource):
        # The scheduler only counts, so the holder of a failed or cordoned device takes up the room of a sound one.
        held += sum(unit.holders for unit in pool.units if not unit.healthy)
    return max(0, min(offered) - held) if offered else None


def _cap(by_model: _Tallies, room: int | None) -> None:
    if room is None:
        return
    for tally in by_model.values():
        tally["free"] = min(tally["free"], room)
        tally["idle"] = min(tally["idle"], tally["free"])
        room -= tally["free"]


def _capacity(resource: str, model: str, by_node: Mapping[str, Counter[str]], gaps: list[Gap]) -> Capacity:
    total = sum(by_node.values(), Counter[str]())
    largest = max(tally["largest"] for tally in by_node.values())
    shares = (total["memory"], total["memory_used"], total["memory_free"], largest)
    memory, memory_used, memory_free, largest_share = shares if total["memory"] else (None,) * 4
    return Capacity(
        resource=resource,
        model=model or None,
        nodes=len(by_node),
        capacity=total["capacity"],
        used=total["used"],
        unavailable=total["capacity"] - total["used"] - total["free"],
        free=total["free"],
        most_on_a_node=max(tally["free"] for tally in by_node.values()),
        devices=total["devices"],
        idle_devices=total["idle"],
        memory_mib=memory,
        memory_used_mib=memory_used,
        memory_free_mib=memory_free,
        largest_share_mib=largest_share,
        incomplete=lacks(concerning(gaps, by_node)),
    )
