"""Reduces a node's inventory to what placement needs.

    NodeView             one node
    └── Pool             the devices of one resource on that node
        └── DeviceState  the state of one device

The operator keeps a view of every node, so a view is made of tuples and holds no pydantic model of a device. The
device IDs are kept apart from the pools. Two nodes with the same hardware and the same load thus have equal pools,
which lets them share one object, and lets `fleet` try a pod against only one of them. A device's position is its place
in both `NodeView.ids[resource]` and the pool's device states.
"""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from devledger.api.cordon import describe_cordon_note
from devledger.api.core import Node
from devledger.api.kinds import DeviceInventory
from devledger.api.reasons import ConditionType, InventoryReason
from devledger.api.status import Assignment, Device, Health, InventoryStatus, KeptDevices, Reservation, ServedBy, Via
from devledger.api.wording import format_short_list
from devledger.devices.dra import memory_mib
from devledger.devices.identity import REPORTED, is_gpu
from devledger.devices.selector import Column, Selector
from devledger.placement.device_table import DeviceTable, build_device_table
from devledger.placement.selection import rank_failures
from devledger.placement.topology import Layout, build_layout
from devledger.placement.workloads import identify_keep

NO_RESOURCE = ""
"""The key in `NodeView.ids` of the devices that no plugin offers."""

SURGING_OWNER_PREFIXES = ("ReplicaSet/", "DaemonSet/")
"""The kinds of owner whose rolling update may start a pod before it ends the one that it replaces."""

_REASONS_THAT_KEEP_SERVING = (
    InventoryReason.INVALID_SPEC,
    InventoryReason.SOURCE_FAILED,
    InventoryReason.TOO_MANY_DEVICES,
    InventoryReason.STATUS_TOO_LARGE,
)
"""An inventory that is not Ready for one of these reasons still has an agent that hands out devices."""


class KeptReplica(NamedTuple):
    """A replica that nobody holds, and that is kept for a workload whose pod is being replaced."""

    successor_key: str
    """The key of `workloads.identify_successors`."""
    priority: int
    exclusive: bool
    memory_mib: int | None


class DeviceState(NamedTuple):
    """The state of one device. It has no ID, so that devices in the same state compare equal."""

    index: int | None  # type: ignore[assignment]  # Hides tuple.index, which nobody calls.
    numa_node: int | None
    healthy: bool
    """The device works and is not cordoned."""
    ignored: bool
    """The spec's `ignore` list has the device."""
    withheld: bool
    """The agent does not offer the device at the moment."""
    replicas: int
    holders: int
    """How many of the replicas are taken."""
    exclusive: bool
    """One of the holders does not share the device."""
    waiters: int = 0
    """How many of `holders` are pods that only wait for the device, and are counted to keep later pods off it."""
    missing: bool = False
    """The device has vanished, and only its entry in the inventory is left."""
    memory: int = 0
    """The MiB of which pods may take shares. It is 0 unless the resource is shared by memory."""
    memory_held: int = 0
    """The MiB that the holders have taken."""
    cordoned: bool = False
    """A DeviceCordon or a DeviceTaintRule keeps new pods off the device."""
    kept: tuple[KeptReplica, ...] = ()
    """They are not among `holders`, because some pods may take them. See `kept_devices`."""
    inherited: bool = False
    """The device is kept for the pod that is being placed."""
    failure_rank: int = 0
    """Above zero if the device's last run failed. See `selection.rank_failures`."""

    @property
    def unused_replicas(self) -> int:
        """The replicas that are neither held nor kept."""
        if self.kept and any(replica.exclusive for replica in self.kept):
            return 0
        return max(0, self.replicas - self.holders - len(self.kept))

    @property
    def is_advertised(self) -> bool:
        """Whether the device's plugin lists it to the kubelet, healthy or not."""
        return not (self.withheld or self.missing)

    @property
    def spare(self) -> int:
        """The replicas that are neither held nor kept, regardless of the device's health and of exclusive holders."""
        if self.withheld:
            return 0
        if self.memory:
            # A pod that names no amount of memory takes all of it, so it needs the device to itself.
            return 0 if self.holders or self.kept else 1
        return self.unused_replicas

    @property
    def free(self) -> int:
        """The replicas that a new pod can get."""
        if not self.healthy or self.exclusive:
            return 0
        return self.spare

    @property
    def memory_left(self) -> int:
        """The MiB that nobody has a share of."""
        if self.withheld:
            return 0
        memory_left = self.memory - self.memory_held
        for replica in self.kept:
            memory_left -= self.memory if replica.exclusive else replica.memory_mib or self.memory
        return max(0, memory_left)

    def count_spare_for_share(self, share_mib: int | None) -> int:
        """Counts how many more holders the device has room for, if each takes `share_mib` of its memory."""
        if share_mib is None:
            return self.spare
        shares_left = self.memory_left // share_mib
        if self.replicas == 1:
            return shares_left  # Without replicas, only the memory limits the number of holders.
        return min(shares_left, self.unused_replicas)

    def without_holders(self) -> "DeviceState":
        """Returns the device as it will be once all its holders have ended, and it is no longer kept."""
        return self._replace(holders=0, exclusive=False, memory_held=0, kept=())


class Pool(NamedTuple):
    """The devices of one resource on one node."""

    served: bool
    """devledger serves the resource, and so can steer a pod to a device. Otherwise another plugin does."""
    layout: Layout | None
    allow_exclusive: bool
    device_states: tuple[DeviceState, ...]
    unlisted: int = 0
    """The replicas of another plugin that count towards the capacity, but belong to no listed device."""
    held_unattributed: int = 0
    """The replicas of another plugin that are held, but cannot be tied to a listed device."""
    via_dra: bool = False
    share_memory: bool = False
    nominated: int = 0
    """How much room the scheduler leaves for workloads whose pods are being replaced, in replicas."""

    @property
    def free(self) -> int:
        """The replicas that new pods can get."""
        free = self.unlisted - self.held_unattributed
        for state in self.device_states:
            # Ignoring a device does not hide it from another plugin.
            if not (state.ignored and self.served):
                free += state.free
        return max(0, free)

    @property
    def schedulable(self) -> int:
        """The replicas that the scheduler would give to new pods that are not steered."""
        if not self.nominated:
            return self.free
        # `free` leaves out the kept devices that are idle already, which are part of that room.
        idle = sum(len(state.kept) for state in self.device_states)
        return max(0, min(self.free, self.free + idle - self.nominated))

    @property
    def held(self) -> int:
        """The replicas that are in use. An exclusive holder uses all replicas of its device, and a waiter uses none."""
        held = self.held_unattributed
        for state in self.device_states:
            if state.exclusive and not state.waiters:
                held += state.replicas
            else:
                held += state.holders - state.waiters
        return held

    @property
    def has_replicas(self) -> bool:
        return any(state.replicas > 1 for state in self.device_states)

    def with_holders(
        self,
        replicas_by_position: Mapping[int, int],
        *,
        exclusive: bool,
        waiting: bool = False,
        share_mib: int | None = None,
    ) -> "Pool":
        """Returns the pool with so many more replicas held of each device.

        Each new holder takes `share_mib` of the device's memory, or all of it if that is None.
        """
        states = list(self.device_states)
        for position, replicas in replicas_by_position.items():
            state = states[position]
            states[position] = state._replace(
                holders=state.holders + replicas,
                exclusive=state.exclusive or exclusive,
                waiters=state.waiters + replicas if waiting else state.waiters,
                memory_held=state.memory_held + replicas * (share_mib or state.memory),
            )
        return self._replace(device_states=tuple(states))


class ReplaceableHold(NamedTuple):
    """A device that is held by a pod which a rolling update may replace. See `SURGING_OWNER_PREFIXES`."""

    namespace: str
    owner: str
    resource: str
    device: str


@dataclass(frozen=True, slots=True)
class NodeView:
    """One node, as placement sees it."""

    name: str
    node: Node | None
    not_ready_reason: str | None
    """The reason why no pod should be sent to the node, if there is one. Its device IDs still count as known."""
    ids: dict[str, tuple[str, ...]]
    """For each resource, the device IDs in the order of its pool's device states."""
    parents: dict[str, str]
    """By device ID, the ID of the parent, for the devices that have one."""
    pools: dict[str, Pool]
    """The pools count what pods hold, but not what is reserved."""
    reservations: tuple[Reservation, ...]
    """The reservations for containers that the kubelet has not yet given their devices."""
    pods_with_broken_reservations: frozenset[str]
    """The UIDs of the pods for which a reserved device is gone, unhealthy, or taken by another pod."""
    tables: dict[str, DeviceTable] = field(default_factory=dict)
    replaceable_holds: tuple[ReplaceableHold, ...] = ()
    cordons: tuple[tuple[str, str], ...] = ()
    """The ID of each cordoned or tainted device, with a description of its cordon or taints."""
    kept: tuple[KeptDevices, ...] = ()
    """What is kept for workloads, including the devices that their pods still hold."""

    def get_column(self, resource: str, key: str) -> Column:
        """Returns the value of one attribute for each device of `resource`, with None where a device lacks it."""
        table = self.tables.get(resource)
        column = table.get_column(key) if table else None
        return column or (None,) * len(self.ids.get(resource, ()))

    def match_devices(self, resource: str, selector: Selector) -> list[bool]:
        """Returns, for each device of `resource`, whether it matches the selector."""
        matches = [True] * len(self.ids.get(resource, ()))
        for term in selector.terms:
            column = self.get_column(resource, term.key)
            matches = [matched and term.matches(value) for matched, value in zip(matches, column, strict=True)]
        return matches

    def count_free_replicas(self, resource: str) -> int:
        """Counts the replicas that the kubelet could hand out. The kubelet knows nothing of reservations or keeps."""
        pool = self.pools.get(resource)
        if pool is None:
            return 0
        if self.kept:
            pool = pool._replace(device_states=tuple(state._replace(kept=()) for state in pool.device_states))
        return pool.free

    def build_pools_with_reservations(self, reservations: Iterable[Reservation]) -> dict[str, Pool]:
        """Returns the pools with `reservations` counted as holders."""
        pools = dict(self.pools)
        for reservation in reservations:
            resource = reservation.resource
            if resource not in pools:
                continue
            ids = self.ids[resource]
            replicas = {position: 1 for position, device_id in enumerate(ids) if device_id in reservation.ids}
            pools[resource] = pools[resource].with_holders(replicas, exclusive=reservation.exclusive)
        return pools


class _Hold(NamedTuple):
    """The replicas of one device that a pod holds.

    An init container and the container that inherits its device make equal holds, so a set counts them once.
    """

    pod_uid: str
    replica_key: Hashable
    """Tells apart the different replicas that one pod holds of the device."""
    replicas: int
    exclusive: bool
    memory_mib: int | None = None


_HoldsByDevice = Mapping[tuple[str, str], set[_Hold]]
"""The key is the resource and the device's ID."""


def identify_omitted_ids(assignment: Assignment) -> Hashable:
    """Returns a key that is equal for those assignments of a pod that omit the same IDs.

    A long assignment lists only its first IDs, and counts the others. If two containers have the same lowest ID, one
    has inherited its devices from the other, so their omitted IDs must be counted only once.
    """
    lowest_id = min((device.kubelet_id for device in assignment.devices), default=assignment.container)
    return assignment.resource, lowest_id


def is_closed(device: Device) -> bool:
    """Tells whether an administrator keeps new pods off the device, by a DeviceCordon or a DeviceTaintRule."""
    return device.cordoned or bool(device.taints)


def describe_closure(device: Device) -> str:
    """Returns the words that follow "DEVICE is" for a device that `is_closed`."""
    if device.cordoned:
        return describe_cordon_note(device.cordon)
    return f"tainted {format_short_list(device.taints)}"


def build_node_view(inventory: DeviceInventory, node: Node | None) -> NodeView:
    """Builds the view of a node from its inventory."""
    status = inventory.status
    devices_by_resource = _group_devices_by_resource(status)
    holds = _collect_holds(status)

    ids = {}
    pools = {}
    tables = {}
    for resource, devices in devices_by_resource.items():
        ids[resource] = tuple(device.id for device in devices)
        if resource == NO_RESOURCE:
            continue
        pools[resource] = _build_pool(inventory, resource, devices, holds)
        if devices:
            tables[resource] = build_device_table(devices, ids[resource])

    reservations = _find_outstanding_reservations(status)
    pods_with_broken_reservations = []
    for reservation in reservations:
        if not _can_be_honoured(reservation, devices_by_resource.get(reservation.resource, ()), holds):
            pods_with_broken_reservations.append(reservation.pod_uid)

    cordons = {device.id: describe_closure(device) for device in status.devices if is_closed(device)}
    return NodeView(
        name=inventory.metadata.name,
        node=node,
        not_ready_reason=_find_reason_not_ready(status),
        ids=ids,
        parents={device.id: device.parent for device in status.devices if device.parent},
        pools=pools,
        reservations=reservations,
        pods_with_broken_reservations=frozenset(pods_with_broken_reservations),
        tables=tables,
        replaceable_holds=tuple(_find_replaceable_holds(status)),
        cordons=tuple(cordons.items()),
        kept=tuple(status.kept),
    )


def _group_devices_by_resource(status: InventoryStatus) -> dict[str, list[Device]]:
    """Returns each resource's devices in the order of their indexes. A resource without devices has an empty list."""
    devices_by_resource: dict[str, list[Device]] = {resource.name: [] for resource in status.resources}
    for device in sorted(status.devices, key=lambda device: (device.index is None, device.index or 0, device.id)):
        devices_by_resource.setdefault(device.resource or NO_RESOURCE, []).append(device)
    return devices_by_resource


def _collect_holds(status: InventoryStatus) -> _HoldsByDevice:
    dra_resources = {resource.name for resource in status.resources if resource.via is Via.DRA}
    holds: defaultdict[tuple[str, str], set[_Hold]] = defaultdict(set)
    for assignment in status.assignments:
        if assignment.ended_at is not None or assignment.borrowed:
            continue
        # Pods that share a claim are one holder. Leaving out their UIDs makes their holds equal.
        held_by_claim = assignment.resource in dra_resources and assignment.claim
        pod_uid = "" if held_by_claim else assignment.pod_uid
        for device in assignment.devices:
            hold = _Hold(pod_uid, device.kubelet_id, assignment.amount or 1, assignment.exclusive, device.memory_mib)
            holds[assignment.resource, device.id].add(hold)
        for device_id, replicas in assignment.omitted_devices.items():
            hold = _Hold(assignment.pod_uid, identify_omitted_ids(assignment), replicas, assignment.exclusive)
            holds[assignment.resource, device_id].add(hold)
    return holds


def list_vacant_keeps(status: InventoryStatus) -> list[KeptDevices]:
    """Returns the keeps whose pod no longer holds its devices."""
    if not status.kept:
        return []
    holder_uids = {assignment.pod_uid for assignment in status.assignments if not assignment.ended_at}
    return [keep for keep in status.kept if keep.pod_uid not in holder_uids]


def _collect_kept_replicas(status: InventoryStatus, resource: str) -> dict[str, list[KeptReplica]]:
    replicas_by_id: dict[str, list[KeptReplica]] = {}
    for keep in list_vacant_keeps(status):
        if keep.resource == resource:
            replica = KeptReplica(identify_keep(keep), keep.priority, keep.exclusive, keep.memory_mib)
            for device_id in keep.ids:
                replicas_by_id.setdefault(device_id, []).append(replica)
    return replicas_by_id


def _find_outstanding_reservations(status: InventoryStatus) -> tuple[Reservation, ...]:
    fulfilled = {(assignment.pod_uid, assignment.container, assignment.resource) for assignment in status.assignments}
    outstanding = []
    for reservation in status.reservations:
        if not reservation.container:
            continue  # The pod only waits for these devices, which others still hold.
        if (reservation.pod_uid, reservation.container, reservation.resource) not in fulfilled:
            outstanding.append(reservation)
    return tuple(outstanding)


def _find_reason_not_ready(status: InventoryStatus) -> str | None:
    ready = status.condition(ConditionType.READY)
    if ready is None or ready.status == "True" or ready.reason in _REASONS_THAT_KEEP_SERVING:
        return None
    return ready.reason or "Unknown"


def _find_replaceable_holds(status: InventoryStatus) -> Iterator[ReplaceableHold]:
    # To save memory, a hold points to the ID string that the view has anyway, and its other strings are interned.
    listed_ids = {device.id: device.id for device in status.devices}
    for assignment in status.assignments:
        owner = assignment.owner
        if assignment.ended_at is not None or not owner or not owner.startswith(SURGING_OWNER_PREFIXES):
            continue
        held_ids = {device.id for device in assignment.devices}
        for device_id in held_ids & listed_ids.keys():
            yield ReplaceableHold(
                namespace=sys.intern(assignment.namespace),
                owner=sys.intern(owner),
                resource=sys.intern(assignment.resource),
                device=listed_ids[device_id],
            )


def _build_pool(inventory: DeviceInventory, resource: str, devices: Sequence[Device], holds: _HoldsByDevice) -> Pool:
    # The status has the settings in force, including those from profiles. The spec fills in for an inventory that was
    # written by hand, such as a file that is given to `devledger explain`.
    status = next((entry for entry in inventory.status.resources if entry.name == resource), None)
    spec = next((entry for entry in inventory.spec.resources if entry.name == resource), None)
    settings = [entry for entry in (status, spec) if entry]
    if status:
        served = status.served_by is ServedBy.DEVLEDGER
    elif spec:
        served = spec.serve
    else:
        served = all(_looks_served(device) for device in devices)

    via_dra = False
    share_memory = False
    if served and settings and settings[0].via == Via.DRA:
        via_dra = True
        share_memory = settings[0].share_memory

    kept_replicas = _collect_kept_replicas(inventory.status, resource)
    failure_ranks = rank_failures(status.last_run_failed) if status else {}
    states = []
    for device in devices:
        device_holds = holds.get((resource, device.id), set())
        state = _build_device_state(device, device_holds, served=served, share_memory=share_memory)
        if device.id in kept_replicas:
            state = state._replace(kept=tuple(kept_replicas[device.id]))
        if device.id in failure_ranks:
            state = state._replace(failure_rank=failure_ranks[device.id])
        states.append(state)
    topology = next((entry.topology for entry in settings if entry.topology), None)
    pool = Pool(
        served=served,
        layout=build_layout(topology),
        allow_exclusive=any(entry.allow_exclusive for entry in settings),
        device_states=tuple(states),
        via_dra=via_dra,
        share_memory=share_memory,
        nominated=0 if via_dra else _count_nominated_replicas(inventory.status, resource),
    )
    if served or not status:
        return _intern_pool(pool)

    # Another plugin may advertise, and hand out, more than the agent can list.
    listed_replicas = sum(state.replicas for state in states if state.is_advertised)
    listed_holders = sum(state.holders for state in states)
    return pool._replace(
        unlisted=max(0, (status.capacity or 0) - listed_replicas),
        held_unattributed=max(0, (status.allocated or 0) - listed_holders),
    )


def _count_nominated_replicas(status: InventoryStatus, resource: str) -> int:
    """Counts what the stand-ins or the next pods of workloads ask for, while their last pods are being replaced."""
    return sum(len(keep.ids) for keep in status.kept if keep.resource == resource and keep.until)


def _looks_served(device: Device) -> bool:
    """Guesses whether devledger serves a device whose resource is in neither the status nor the spec.

    A device is listed without being served if the kubelet reports it, or if its ID comes from its maker.
    """
    return device.source != REPORTED and bool(device.resource) and not is_gpu(device)


@lru_cache(maxsize=1024)
def _intern_pool(pool: Pool) -> Pool:
    """Returns the first equal pool that the cache has seen. Thousands of nodes are in only a few distinct states."""
    return pool


def _build_device_state(device: Device, holds: set[_Hold], *, served: bool, share_memory: bool = False) -> DeviceState:
    # Another plugin often tells nothing of a device's health, and offers the device all the same.
    works = device.health is Health.HEALTHY or (device.health is Health.UNKNOWN and not served)
    memory = 0
    if share_memory:
        memory = memory_mib(device) or 0

    holders = 0
    memory_held = 0
    exclusive = False
    for hold in holds:
        holders += hold.replicas
        if memory:
            memory_held += hold.memory_mib or memory
        if served and hold.exclusive:
            exclusive = True

    withheld = device.withheld
    replicas = device.replicas or 1
    if device.offered_replicas and device.offered_replicas > holders:  # Only the other replicas are withheld.
        withheld = False
        replicas = device.offered_replicas

    return DeviceState(
        index=device.index,
        numa_node=device.numa_node,
        healthy=works and not is_closed(device),
        ignored=device.ignored,
        withheld=withheld,
        replicas=replicas,
        holders=holders,
        exclusive=exclusive,
        missing=device.missing_since is not None,
        memory=memory,
        memory_held=memory_held,
        cordoned=is_closed(device),
    )


def _can_be_honoured(reservation: Reservation, devices: Sequence[Device], holds: _HoldsByDevice) -> bool:
    """Whether every reserved device is still there, is healthy, and is not taken by another pod."""
    usable_ids = set()
    for device in devices:
        if device.id not in reservation.ids:
            continue
        device_holds = holds.get((reservation.resource, device.id), set())
        holds_of_others = {hold for hold in device_holds if hold.pod_uid != reservation.pod_uid}
        state = _build_device_state(device, holds_of_others, served=True)
        breaks_exclusive_use = reservation.exclusive and state.holders
        if state.free and not state.ignored and not breaks_exclusive_use:
            usable_ids.add(device.id)
    return usable_ids.issuperset(reservation.ids)
