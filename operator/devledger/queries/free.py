"""The query behind `devledger free`: how much of each model of device is free.

Each resource on each node is counted in three steps:

1. `_tally_by_model` adds up the devices that the inventory lists, with their holders and reservations.
2. `_count_unattributed_as_used` accounts for replicas that are held although no listed device shows a holder.
3. `_limit_free` lowers the free count to what the kubelet and the scheduler would really hand out.

The tallies of all nodes are then added up into one row for each resource and model.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import AliasPath, Field

from devledger.api import names
from devledger.api.core import DeviceCounts, Node, PodCondition
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Model
from devledger.api.status import CordonNote, Device, Health, InventoryStatus, Via
from devledger.cluster import kinds
from devledger.devices.selector import MATCH_ALL, RESOURCE, Selector, Value, collect_facts
from devledger.placement.nodes import DeviceState, Pool, build_node_view
from devledger.queries.census import count_held_ids, find_abridged_gaps, find_not_ready_gaps
from devledger.queries.plain_limits import find_plain_limit_obstacle
from devledger.queries.query import Answer, Gap, GapReason, list_gap_reasons, select_gaps_of_nodes
from devledger.queries.reader import Reader
from devledger.queries.reservations import list_reserved_devices

# These taints close a node to new pods. Any other may be there to keep the node for the pods that want its devices.
_CLOSING_TAINTS = (
    names.TAINT_KEY,
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/out-of-service",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/pid-pressure",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
)


@dataclass(slots=True)
class _Tally:
    """The counts of one model in one resource on one node. `Capacity` explains the fields."""

    capacity: int = 0
    used: int = 0
    free: int = 0
    kept: int = 0
    free_only_by_claim: int = 0
    devices: int = 0
    idle_devices: int = 0
    memory_mib: int = 0
    memory_used_mib: int = 0
    memory_free_mib: int = 0
    largest_share_mib: int = 0


_TalliesByModel = dict[str | None, _Tally]
"""The key "" is for devices without a model, and None is for those that the selector does not match."""


class SchedulableNode(Node):
    """A Node with the parts of its status that decide whether a new pod can get its devices."""

    allocatable: DeviceCounts = Field(default_factory=dict, validation_alias=AliasPath("status", "allocatable"))
    conditions: list[PodCondition] = Field(default_factory=list, validation_alias=AliasPath("status", "conditions"))

    @property
    def accepts_pods(self) -> bool:
        is_down = any(condition.type == "Ready" and condition.status != "True" for condition in self.conditions)
        has_closing_taint = any(taint.key in _CLOSING_TAINTS for taint in self.taints)
        return not (is_down or self.unschedulable or has_closing_taint)


class CordonedDevice(Model):
    node: str
    device: str
    cordon: CordonNote | None = None


class Capacity(Model):
    """One row of the answer. The counts are in replicas, which pods request, except `devices` and `idle_devices`."""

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
    free_only_by_claim: int | None = None
    """How many of the free replicas only a claim or a pinned pod can get at present, if there are any."""
    kept: int = 0
    """How many of the `unavailable` replicas are kept for workloads whose pods are being replaced."""
    memory_mib: int | None = None
    """This field and the next three are set only under `shareMemory`."""
    memory_used_mib: int | None = None
    memory_free_mib: int | None = None
    largest_share_mib: int | None = None
    """The most memory that is free on any one device."""
    cordoned: list[CordonedDevice] = Field(default_factory=list)
    """Their replicas are `unavailable`, or `used` until their holders end."""
    incomplete: list[GapReason] = Field(default_factory=list)


@dataclass(frozen=True)
class Free:
    selector: Selector = MATCH_ALL

    async def answer(self, cluster: Reader) -> Answer[Capacity]:
        inventories = [inventory async for inventory in cluster.read(DeviceInventory, kinds.INVENTORIES)]
        nodes = {}
        with cluster.gap_if_forbidden(
            "You may not list nodes, so the devices of a cordoned or tainted one count as free."
        ):
            nodes = {node.name: node async for node in cluster.read(SchedulableNode, kinds.NODES)}
        return compute_capacities(inventories, nodes, cluster.gaps, self.selector)


def compute_capacities(
    inventories: Iterable[DeviceInventory],
    nodes: Mapping[str, SchedulableNode],
    gaps: Iterable[Gap] = (),
    selector: Selector = MATCH_ALL,
) -> Answer[Capacity]:
    """Computes the answer without reading the cluster. In each row, free, used and unavailable add up to capacity."""
    counter = _CapacityCounter(selector, gaps)
    for inventory in inventories:
        counter.add_node(inventory, nodes.get(inventory.metadata.name))
    return counter.build_answer()


class _CapacityCounter:
    """Collects the tallies and the gaps of one node after another."""

    def __init__(self, selector: Selector, gaps: Iterable[Gap]) -> None:
        self._selector = selector
        self._gaps = list(gaps)
        self._tallies: defaultdict[tuple[str, str], dict[str, _Tally]] = defaultdict(dict)
        """By resource and model, and then by node."""
        self._cordoned: defaultdict[tuple[str, str], list[CordonedDevice]] = defaultdict(list)
        """By resource and model."""
        self._unmatched_facts: list[dict[str, Value]] = []
        """The facts of the devices that the selector does not match, which explain an empty answer."""

    def add_node(self, inventory: DeviceInventory, node: SchedulableNode | None) -> None:
        node_name, status = inventory.metadata.name, inventory.status
        self._gaps += find_not_ready_gaps(inventory)
        self._gaps += find_abridged_gaps(node_name, status.devices, self._selector)

        view = build_node_view(inventory, node)
        is_closed = bool(view.not_ready_reason) or (node is not None and not node.accepts_pods)
        row_by_id = {(row.resource, row.id): row for row in status.devices}
        held_aliases = _collect_held_aliases(status)
        awaited = _collect_awaited_devices(node_name, status)

        for resource, pool in view.build_pools_with_reservations(view.reservations).items():
            rows = [row_by_id[resource, device_id] for device_id in view.ids[resource]]
            self._note_unmatched_and_cordoned(node_name, resource, rows)
            self._note_unlisted(node_name, resource, pool)

            tallies = _tally_by_model(resource, pool, rows, held_aliases, awaited, self._selector)
            unattributed = _count_unattributed_replicas(status, resource, view.pools[resource])
            moved_to_used = _count_unattributed_as_used(tallies, unattributed)
            if moved_to_used > pool.unlisted:  # Some were charged to listed devices, which is a guess.
                self._gaps.append(_build_unattributed_gap(status, node_name, resource))
            room = 0 if is_closed else _compute_room(status, resource, pool, node)
            if room is not None:
                _limit_free(tallies, room)

            for model, tally in tallies.items():
                if find_plain_limit_obstacle(status, [resource]):
                    tally.free_only_by_claim = tally.free
                if is_closed or not _is_offered(status, resource):
                    tally.memory_free_mib = 0
                    tally.largest_share_mib = 0
                if model is not None:
                    self._tallies[resource, model][node_name] = tally

    def build_answer(self) -> Answer[Capacity]:
        rows = []
        for resource, model in sorted(self._tallies):
            row = _add_up_nodes(resource, model, self._tallies[resource, model], self._gaps)
            rows.append(row.replace(cordoned=self._cordoned[resource, model]))
        why_empty = None
        if self._unmatched_facts and not rows:
            why_empty = self._selector.explain_mismatch(self._unmatched_facts)
        return Answer(rows, self._gaps, why_empty=why_empty)

    def _note_unmatched_and_cordoned(self, node_name: str, resource: str, rows: list[Device]) -> None:
        for row in rows:
            if row.ignored:
                continue
            if not self._selector.matches(row):
                self._unmatched_facts.append(collect_facts(row))
            elif row.cordoned:
                cordoned = CordonedDevice(node=node_name, device=row.id, cordon=row.cordon)
                self._cordoned[resource, row.model or ""].append(cordoned)

    def _note_unlisted(self, node_name: str, resource: str, pool: Pool) -> None:
        """Notes a gap if the selector asks for facts of devices of which only the resource is known."""
        if not pool.unlisted or not self._selector.matches_resource(resource):
            return
        if any(term.key != RESOURCE for term in self._selector.terms):
            message = f"{node_name}: {pool.unlisted} of {resource} are not listed, so the selector cannot check them."
            self._gaps.append(Gap(GapReason.LIST_CUT, message, node_name))


def _collect_held_aliases(status: InventoryStatus) -> set[str]:
    """Returns the held devices as RESOURCE=ID, the form in which `Device.same_as` names them."""
    held: set[str] = set()
    for assignment in status.assignments:
        if not assignment.ended_at:
            held.update(f"{assignment.resource}={device_id}" for device_id in assignment.replicas)
    return held


def _collect_awaited_devices(node_name: str, status: InventoryStatus) -> set[tuple[str, str]]:
    """Returns the resource and ID of each DRA device that a pod waits in line for. No new pod would get such a device.

    A device plugin's free device stays open to pods without a pin, although a pod waits for it.
    """
    dra_resources = {resource.name for resource in status.resources if resource.via is Via.DRA}
    awaited = set()
    for reserved in list_reserved_devices(node_name, status, {}):
        if not reserved.containers and reserved.resource in dra_resources:
            awaited.add((reserved.resource, reserved.device))
    return awaited


def _count_replicas(device: DeviceState) -> int:
    """A device that is shared by memory counts as one, because a request without an amount takes all of it."""
    return 1 if device.memory else device.replicas


def _tally_by_model(
    resource: str,
    pool: Pool,
    rows: list[Device],
    held_aliases: set[str],
    awaited: set[tuple[str, str]],
    selector: Selector,
) -> _TalliesByModel:
    tallies: defaultdict[str | None, _Tally] = defaultdict(_Tally)
    if pool.unlisted:  # These come first, so that unattributed replicas are charged to them first.
        model = "" if selector.matches_facts({RESOURCE: resource}) else None
        tallies[model] = _Tally(capacity=pool.unlisted, free=pool.unlisted)
    for row, device in zip(rows, pool.device_states, strict=True):
        if device.ignored:
            continue
        model = (row.model or "") if selector.matches(row) else None
        is_held_in_other_resource = device.replicas == 1 and not held_aliases.isdisjoint(row.same_as)
        is_available = (resource, row.id) not in awaited and not is_held_in_other_resource
        _add_device(tallies[model], device, is_available=is_available)
    return tallies


def _add_device(tally: _Tally, device: DeviceState, *, is_available: bool) -> None:
    replicas = _count_replicas(device)
    free = device.free if is_available else 0
    tally.capacity += replicas
    used = replicas if device.exclusive else min(device.holders, replicas)
    tally.used += used
    tally.kept += min(len(device.kept), replicas - used)
    tally.free += free
    tally.devices += 1
    if free == replicas:
        tally.idle_devices += 1
    if not device.memory:
        return

    accepts_share = is_available and device.healthy and not device.exclusive and device.count_spare_for_share(1)
    memory_free = device.memory_left if accepts_share else 0
    tally.memory_mib += device.memory
    tally.memory_used_mib += device.memory if device.exclusive else min(device.memory_held, device.memory)
    tally.memory_free_mib += memory_free
    tally.largest_share_mib = max(tally.largest_share_mib, memory_free)


def _is_offered(status: InventoryStatus, resource: str) -> bool:
    return any(listed.name == resource and listed.capacity != 0 for listed in status.resources)


def _count_unattributed_replicas(status: InventoryStatus, resource: str, pool: Pool) -> int:
    """Returns how many replicas are held that no listed device accounts for."""
    allocated = next((listed.allocated for listed in status.resources if listed.name == resource), None)
    if allocated is None:
        allocated = count_held_ids(status, resource)
    attributed = sum(device.holders for device in pool.device_states)
    return max(0, allocated - attributed)


def _count_unattributed_as_used(tallies: _TalliesByModel, unattributed: int) -> int:
    """Moves up to `unattributed` replicas from free to used, in the order of the tallies. Returns how many it moved."""
    remaining = unattributed
    for tally in tallies.values():
        moved = min(remaining, tally.free)
        tally.used += moved
        tally.free -= moved
        tally.idle_devices = max(0, tally.idle_devices - moved)
        remaining -= moved
    return unattributed - remaining


def _build_unattributed_gap(status: InventoryStatus, node_name: str, resource: str) -> Gap:
    reason = GapReason.LIST_CUT
    for assignment in status.assignments:
        is_running = assignment.resource == resource and not assignment.ended_at
        if is_running and any(device.unknown for device in assignment.devices):
            reason = GapReason.UNKNOWN_DEVICE
    message = f"{node_name}: the number of {resource} in use is known, but not which devices they are."
    return Gap(reason, message, node_name)


def _compute_room(status: InventoryStatus, resource: str, pool: Pool, node: SchedulableNode | None) -> int | None:
    """Returns how many more replicas the kubelet would hand out, or None if that is not known.

    This can be fewer than the listed devices suggest, because they stay listed after their resource or plugin has gone.
    """
    listed = next((listed for listed in status.resources if listed.name == resource), None)
    if listed is None:
        return 0
    # Only a DRA driver, whose name has no slash, is ever without a capacity while it offers devices.
    if listed.capacity is None and not pool.served and names.is_extended_resource(resource):
        return 0
    # A Node does not list a DRA resource, except for a 0 that the device plugin has left behind.
    allocatable = node.allocatable.get(resource) if node and not pool.via_dra else None
    upper_bounds = [count for count in (listed.capacity, allocatable) if count is not None]
    if not upper_bounds:
        return None

    held = 0
    for device in pool.device_states:
        if device.healthy and not (device.withheld or device.ignored or device.exclusive):
            held += min(device.holders, _count_replicas(device))
    if not pool.via_dra and names.is_extended_resource(resource):
        # The scheduler only counts, so the holder of a failed or cordoned device takes up the room of a healthy one.
        held += sum(device.holders for device in pool.device_states if not device.healthy)
        held -= _count_claims_on_unusable_devices(status, resource)
    return max(0, min(upper_bounds) - held - pool.nominated)


def _count_claims_on_unusable_devices(status: InventoryStatus, resource: str) -> int:
    """Counts the claims that are left from when DRA served the resource, on devices that have failed or are cordoned.

    The scheduler does not count a claim against what a device plugin offers.
    """
    unusable_ids = set()
    for row in status.devices:
        if row.resource == resource and (row.health is not Health.HEALTHY or row.cordoned):
            unusable_ids.add(row.id)
    claimed_ids: set[str] = set()
    for assignment in status.assignments:
        if assignment.resource == resource and assignment.claim and not assignment.ended_at:
            claimed_ids.update(device.kubelet_id for device in assignment.devices if device.id in unusable_ids)
    return len(claimed_ids)


def _limit_free(tallies: _TalliesByModel, room: int) -> None:
    """Lowers the free counts until they add up to no more than `room`."""
    for tally in tallies.values():
        tally.free = min(tally.free, room)
        tally.idle_devices = min(tally.idle_devices, tally.free)
        room -= tally.free


def _add_up_nodes(resource: str, model: str, tally_by_node: Mapping[str, _Tally], gaps: list[Gap]) -> Capacity:
    tallies = tally_by_node.values()
    capacity = sum(tally.capacity for tally in tallies)
    used = sum(tally.used for tally in tallies)
    free = sum(tally.free for tally in tallies)
    memory = sum(tally.memory_mib for tally in tallies)
    return Capacity(
        resource=resource,
        model=model or None,
        nodes=len(tallies),
        capacity=capacity,
        used=used,
        unavailable=capacity - used - free,
        free=free,
        free_only_by_claim=sum(tally.free_only_by_claim for tally in tallies) or None,
        most_on_a_node=max(tally.free for tally in tallies),
        devices=sum(tally.devices for tally in tallies),
        idle_devices=sum(tally.idle_devices for tally in tallies),
        kept=sum(tally.kept for tally in tallies),
        memory_mib=memory or None,
        memory_used_mib=sum(tally.memory_used_mib for tally in tallies) if memory else None,
        memory_free_mib=sum(tally.memory_free_mib for tally in tallies) if memory else None,
        largest_share_mib=max(tally.largest_share_mib for tally in tallies) if memory else None,
        incomplete=list_gap_reasons(select_gaps_of_nodes(gaps, tally_by_node)),
    )
