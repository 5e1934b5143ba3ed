"""A node as placement sees it. The operator holds one for every node, so it is small and has no models of devices."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from devledger.api.cordon import in_words
from devledger.api.core import Node
from devledger.api.kinds import DeviceInventory
from devledger.api.reasons import ConditionType, InventoryReason
from devledger.api.status import Assignment, Device, Health, InventoryStatus, Reservation, ServedBy, Via
from devledger.devices.dra import memory_mib
from devledger.devices.identity import REPORTED, identity
from devledger.devices.selector import Column, Selector
from devledger.placement.table import Table, table_of
from devledger.placement.topology import Layout, layout_of

NO_RESOURCE = ""
"""Stands for the resource of devices that no plugin offers."""

SURGING = ("ReplicaSet/", "DaemonSet/")
"""The owners whose rolling update may start a pod before it ends the one that it replaces."""

_STILL_SERVING = (
    InventoryReason.INVALID_SPEC,
    InventoryReason.SOURCE_FAILED,
    InventoryReason.TOO_MANY_DEVICES,
    InventoryReason.STATUS_TOO_LARGE,
)


class Unit(NamedTuple):
    """The state of one device, without its ID, so that nodes in the same state compare equal."""

    index: int | None  # type: ignore[assignment]  # Hides tuple.index, which nobody calls.
    numa_node: int | None
    healthy: bool
    """It works, and is not cordoned."""
    ignored: bool
    withheld: bool
    replicas: int
    holders: int
    exclusive: bool
    """One of its holders does not share."""
    awaited: int = 0
    """How many of `holders` are pods that only stand in line for it."""
    missing: bool = False
    """It has vanished, and only its row is left."""
    memory: int = 0
    """The MiB that pods may take shares of."""
    memory_held: int = 0
    cordoned: bool = False

    @property
    def on_offer(self) -> bool:
        """Whether its plugin lists it, healthy or not."""
        return not (self.withheld or self.missing)

    @property
    def spare(self) -> int:
        """The replicas that nobody holds."""
        if self.memory:  # A pod that names no amount takes all of it.
            return int(not (self.withheld or self.holders))
        return 0 if self.withheld else max(0, self.replicas - self.holders)

    def spare_for(self, share: int | None) -> int:
        """How many more holders it has room for, if each takes `share` MiB."""
        if share is None:
            return self.spare
        shares = self.memory_left // share
        return shares if self.replicas == 1 else min(shares, max(0, self.replicas - self.holders))

    def vacated(self) -> "Unit":
        return self._replace(holders=0, exclusive=False, memory_held=0)

    @property
    def free(self) -> int:
        """The replicas that a new pod can get."""
        return self.spare if self.healthy and not self.exclusive else 0

    @property
    def memory_left(self) -> int:
        """The MiB that nobody has a share of."""
        return 0 if self.withheld else max(0, self.memory - self.memory_held)


class Pool(NamedTuple):
    """The devices of one resource on one node."""

    served: bool
    layout: Layout | None
    allow_exclusive: bool
    units: tuple[Unit, ...]
    unlisted: int = 0
    """Replicas of another plugin that are counted but have no row."""
    unplaced: int = 0
    """Replicas of another plugin that are held, but cannot be tied to a row."""
    via_dra: bool = False
    share_memory: bool = False

    @property
    def free(self) -> int:
        # Ignoring a device does not hide it from another plugin.
        listed = sum(unit.free for unit in self.units if not (unit.ignored and self.served))
        return max(0, listed + self.unlisted - self.unplaced)

    @property
    def replicated(self) -> bool:
        return any(unit.replicas > 1 for unit in self.units)

    @property
    def held(self) -> int:
        return self.unplaced + sum(
            unit.replicas if unit.exclusive and not unit.awaited else unit.holders - unit.awaited for unit in self.units
        )

    def holding(
        self, replicas: Mapping[int, int], *, exclusive: bool, awaited: bool = False, share: int | None = None
    ) -> "Pool":
        """The pool once so many more `replicas` are held of the device at each position, each with `share` MiB."""
        units = list(self.units)
        for position, more in replicas.items():
            unit = units[position]
            units[position] = unit._replace(
                holders=unit.holders + more,
                exclusive=unit.exclusive or exclusive,
                awaited=unit.awaited + more * awaited,
                memory_held=unit.memory_held + more * (share or unit.memory),
            )
        return self._replace(units=tuple(units))


class Holding(NamedTuple):
    """A device of a pod with a `SURGING` owner."""

    namespace: str
    owner: str
    resource: str
    device: str


@dataclass(frozen=True, slots=True)
class NodeView:
    name: str
    node: Node | None
    not_ready: str | None
    """Why nothing should be sent here. The node's IDs are known all the same."""
    ids: dict[str, tuple[str, ...]]
    """For each resource, the IDs in the order of its pool's units."""
    parents: dict[str, str]
    pools: dict[str, Pool]
    """With what pods hold, but not what is reserved."""
    reservations: tuple[Reservation, ...]
    """Those that the kubelet has yet to act on."""
    let_down: frozenset[str]
    """The pods whose reservations can no longer be met."""
    tables: dict[str, Table] = field(default_factory=dict)
    holdings: tuple[Holding, ...] = ()
    cordons: tuple[tuple[str, str], ...] = ()
    """The ID of each cordoned device, with its cordon in words."""

    def column(self, resource: str, key: str) -> Column:
        table = self.tables.get(resource)
        return (table and table.column(key)) or (None,) * len(self.ids.get(resource, ()))

    def matching(self, resource: str, selector: Selector) -> list[bool]:
        """Whether each device of `resource` matches, in the order of its IDs."""
        matching = [True] * len(self.ids.get(resource, ()))
        for term in selector.terms:
            column = self.column(resource, term.key)
            matching = [so_far and term.holds(value) for so_far, value in zip(matching, column, strict=True)]
        return matching

    def free_replicas(self, resource: str) -> int:
        """How many replicas the kubelet could hand out now. It knows nothing of reservations."""
        return self.pools[resource].free if resource in self.pools else 0

    def keeps(self, pod_uid: str) -> bool:
        """Whether the devices reserved for the pod are still there, healthy, and not taken by another."""
        return pod_uid not in self.let_down

    def reserved(self, reservations: Iterable[Reservation]) -> dict[str, Pool]:
        """The pools with `reservations` counted as holders."""
        pools = dict(self.pools)
        for reservation in reservations:
            if pool := pools.get(reservation.resource):
                positions = {at: 1 for at, one in enumerate(self.ids[reservation.resource]) if one in reservation.ids}
                pools[reservation.resource] = pool.holding(positions, exclusive=reservation.exclusive)
        return pools


class _Taken(NamedTuple):
    """Replicas of one device that a pod holds. An init container and its successor make equal ones."""

    pod_uid: str
    which: Hashable
    replicas: int
    exclusive: bool
    memory: int | None = None


_Holds = Mapping[tuple[str, str], set[_Taken]]


def origin(assignment: Assignment) -> Hashable:
    """Tells a pod's omitted IDs apart. Containers that begin with the same ID have had theirs passed on."""
    return assignment.resource, min((each.kubelet_id for each in assignment.devices), default=assignment.container)


def node_view(inventory: DeviceInventory, node: Node | None) -> NodeView:
    status = inventory.status
    rows: defaultdict[str, list[Device]] = defaultdict(list, {resource.name: [] for resource in status.resources})
    for row in sorted(status.devices, key=lambda row: (row.index is None, row.index or 0, row.id)):
        rows[row.resource or NO_RESOURCE].append(row)
    holds: defaultdict[tuple[str, str], set[_Taken]] = defaultdict(set)
    through_dra = {resource.name for resource in status.resources if resource.via is Via.DRA}
    for hold in status.assignments:
        if hold.ended_at is None:
            # Pods that share a claim are one holder.
            holder = "" if hold.resource in through_dra and hold.claim else hold.pod_uid
            for device in hold.devices:
                taken = _Taken(holder, device.kubelet_id, 1, hold.exclusive, device.memory_mib)
                holds[hold.resource, device.id].add(taken)
            for device_id, replicas in hold.omitted_devices.items():
                holds[hold.resource, device_id].add(_Taken(hold.pod_uid, origin(hold), replicas, hold.exclusive))

    done = {(assignment.pod_uid, assignment.container, assignment.resource) for assignment in status.assignments}
    placed = (one for one in status.reservations if one.container)  # The others only stand in line.
    due = tuple(one for one in placed if (one.pod_uid, one.container, one.resource) not in done)
    ready = status.condition(ConditionType.READY)
    serving = ready is None or ready.status == "True" or ready.reason in _STILL_SERVING
    ids = {resource: tuple(row.id for row in devices) for resource, devices in rows.items()}
    return NodeView(
        name=inventory.metadata.name,
        node=node,
        not_ready=None if serving or ready is None else ready.reason or "Unknown",
        ids=ids,
        parents={row.id: row.parent for row in status.devices if row.parent},
        pools={name: _pool(inventory, name, devices, holds) for name, devices in rows.items() if name != NO_RESOURCE},
        reservations=due,
        let_down=frozenset(one.pod_uid for one in due if not _can_be_met(one, rows.get(one.resource, ()), holds)),
        tables={
            name: table_of(devices, ids[name]) for name, devices in rows.items() if devices and name != NO_RESOURCE
        },
        holdings=tuple(_holdings(status)),
        cordons=tuple({row.id: in_words(row.cordon) for row in status.devices if row.cordoned}.items()),
    )


def _holdings(status: InventoryStatus) -> Iterator[Holding]:
    ids = {row.id: row.id for row in status.devices}  # The view has these strings already.
    for hold in status.assignments:
        if hold.ended_at is None and hold.owner and hold.owner.startswith(SURGING):
            namespace, owner, resource = map(sys.intern, (hold.namespace, hold.owner, hold.resource))
            for device in {each.id for each in hold.devices} & ids.keys():
                yield Holding(namespace, owner, resource, ids[device])


def _pool(inventory: DeviceInventory, resource: str, rows: Sequence[Device], holds: _Holds) -> Pool:
    # The status has what is in force, profiles included. The spec fills in for a file written by hand.
    status = next((one for one in inventory.status.resources if one.name == resource), None)
    spec = next((one for one in inventory.spec.resources if one.name == resource), None)
    if status:
        served = status.served_by is ServedBy.DEVLEDGER
    elif spec:
        served = spec.serve
    else:  # A device is listed without being served where the kubelet reports it, or its maker has named it.
        served = all(row.source != REPORTED and identity(row)[0] for row in rows)
    settings = [one for one in (status, spec) if one]
    dra = served and bool(settings) and settings[0].via == Via.DRA
    shares = dra and settings[0].share_memory
    units = tuple(_unit(row, holds.get((resource, row.id), set()), served, shares=shares) for row in rows)
    topology = next((one.topology for one in settings if one.topology), None)
    allow_exclusive = any(one.allow_exclusive for one in settings)
    pool = Pool(served, layout_of(topology), allow_exclusive, units, via_dra=dra, share_memory=shares)
    if served or not status:
        return _first_equal(pool)
    return pool._replace(
        unlisted=max(0, (status.capacity or 0) - sum(unit.replicas for unit in units if unit.on_offer)),
        unplaced=max(0, (status.allocated or 0) - sum(unit.holders for unit in units)),
    )


@lru_cache(maxsize=1024)
def _first_equal(pool: Pool) -> Pool:
    """Nodes are many, and their states few."""
    return pool


def _unit(row: Device, holds: set[_Taken], served: bool, *, shares: bool = False) -> Unit:
    # Another plugin often tells nothing of a device's health, and offers it all the same.
    healthy = row.health is Health.HEALTHY or (row.health is Health.UNKNOWN and not served)
    exclusive = served and any(hold.exclusive for hold in holds)
    holders, missing = sum([hold.replicas for hold in holds]), row.missing_since is not None
    unit = Unit(
        row.index, row.numa_node, healthy, row.ignored, row.withheld, row.replicas or 1, holders, exclusive, 0, missing
    )
    if row.cordoned:
        unit = unit._replace(healthy=False, cordoned=True)
    if memory := shares and memory_mib(row):
        return unit._replace(memory=memory, memory_held=sum(hold.memory or memory for hold in holds))
    return unit


def _can_be_met(reservation: Reservation, rows: Sequence[Device], holds: _Holds) -> bool:
    met = set()
    for row in rows:
        if row.id in reservation.ids:
            held = holds.get((reservation.resource, row.id), set())
            unit = _unit(row, {hold for hold in held if hold.pod_uid != reservation.pod_uid}, served=True)
            if unit.free and not unit.ignored and not (reservation.exclusive and unit.holders):
                met.add(row.id)
    return met.issuperset(reservation.ids)
