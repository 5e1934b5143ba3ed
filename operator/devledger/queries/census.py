"""Reads the census: which devices exist at present, and which pods hold them.

The census normally comes from the nodes' inventories. A tenant may not read those, because they name the pods of every
namespace. Its census comes from its DeviceBindings instead, and has only the devices that its own pods got.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from devledger.api.kinds import DeviceBinding, DeviceInventory, Phase
from devledger.api.status import Assignment, Device, Health, HeldDevice, InventoryStatus
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.devices.identity import REPORTED
from devledger.devices.selector import Selector
from devledger.history.bindings import assignments_of
from devledger.history.merge import build_records
from devledger.history.records import UNKNOWN, Holding, HoldRecord
from devledger.queries.query import Gap, GapReason
from devledger.queries.reader import Reader


class DeviceName(NamedTuple):
    """Identifies one device in one inventory. An ID is unique only within its node and resource."""

    node: str
    resource: str | None
    id: str

    @classmethod
    def from_holding(cls, holding: Holding) -> "DeviceName":
        return cls(holding.record.node, holding.use.resource, holding.use.id)


@dataclass
class Census:
    """The devices and holds of the cluster, as far as the user may see them."""

    devices: list[tuple[str, Device]] = field(default_factory=list)
    """The devices as the inventories list them (their rows), each with the name of its node."""
    records: list[HoldRecord] = field(default_factory=list)
    """The running holds, and the ended ones that an inventory or a binding still shows."""
    held_devices: list[tuple[DeviceName, HeldDevice]] = field(default_factory=list)
    """The devices as assignments show them. They have names that no row has, such as kubelet IDs."""
    gaps: list[Gap] = field(default_factory=list)
    statuses: dict[str, InventoryStatus] = field(default_factory=dict)
    """The inventories' statuses by node. This is empty if only bindings could be read."""
    tenant_assignments: dict[str, list[Assignment]] = field(default_factory=dict)
    """The assignments that a tenant can see, by node. They are set in place of `statuses`."""
    namespace: str | None = None
    """If this is set, the census covers only the pods of this namespace."""
    only_counted: set[tuple[str, str]] = field(default_factory=set)
    """The pod UID and resource of each running pod with more kubelet IDs than its inventory lists. Each has a gap."""
    simple_holds: list[tuple[str, Assignment]] = field(default_factory=list)
    """The running holds that `build_brief_census` has made no record of, each with the name of its node."""

    def iter_holdings(self) -> Iterator[Holding]:
        """Yields one holding for each device of each record."""
        for record in self.records:
            for use in record.uses:
                yield Holding(record, use)

    def is_only_counted(self, holding: Holding) -> bool:
        """Returns whether the holding stands for kubelet IDs that an inventory had no room for."""
        return holding.use.id == UNKNOWN and (holding.record.pod_uid, holding.use.resource) in self.only_counted

    def note_held_devices(self, node: str, assignments: Iterable[Assignment]) -> None:
        """Adds the assignments' devices to `held_devices`, so that a user can find them by any of their names."""
        noted = set()
        for assignment in assignments:
            for device in assignment.devices:
                key = assignment.resource, device.id, device.kubelet_id, device.serial, device.hardware_id
                if key not in noted:
                    noted.add(key)
                    self.held_devices.append((DeviceName(node, assignment.resource, device.id), device))

    def add_assignments(self, node: str, assignments: Sequence[Assignment], rows: Sequence[Device] = ()) -> None:
        self.records += build_records(node, assignments, rows)
        self.note_held_devices(node, assignments)
        for assignment in assignments:
            if assignment.omitted and assignment.ended_at is None and assignment.unattributed_id_count:
                self.only_counted.add((assignment.pod_uid, assignment.resource))
                pod = f"{node}: {assignment.namespace}/{assignment.pod}"
                count = assignment.unattributed_id_count
                message = f"{pod}: {count} more of its {assignment.resource} are counted but not listed."
                self.gaps.append(Gap(GapReason.LIST_CUT, message, node))

    def find_unknown_device_gaps(self, holdings: Iterable[Holding]) -> Iterator[Gap]:
        """Yields a gap for each holding whose device could not be identified."""
        for holding in holdings:
            record, use = holding
            if use.id == UNKNOWN and not self.is_only_counted(holding):
                message = f"{record.node}: it is not known which {use.resource} {record.namespace}/{record.pod} got."
                yield Gap(GapReason.UNKNOWN_DEVICE, message, record.node)


@dataclass(frozen=True)
class Scope:
    """kubectl's -n and -A. With neither, a query covers every namespace that the user may see."""

    namespace: str | None = None
    all_namespaces: bool = False

    @property
    def only_namespace(self) -> str | None:
        """The namespace to which the answer is limited, if any."""
        return None if self.all_namespaces else self.namespace


def count_held_ids(status: InventoryStatus, resource: str) -> int:
    """Counts the resource's kubelet IDs in running assignments.

    An init container passes its IDs on to the next container, so each ID of a pod is counted only once.
    """
    listed_ids: set[str] = set()
    omitted_by_pod: defaultdict[str, int] = defaultdict(int)
    for assignment in status.assignments:
        if assignment.resource == resource and assignment.ended_at is None:
            listed_ids.update(device.kubelet_id for device in assignment.devices)
            omitted_by_pod[assignment.pod_uid] = max(omitted_by_pod[assignment.pod_uid], assignment.omitted)
    return len(listed_ids) + sum(omitted_by_pod.values())


def build_not_ready_gap(node: str, reason: str) -> Gap:
    return Gap(GapReason.NOT_READY, f"Not ready: {node} ({reason}). Run `devledger doctor` for details.", node)


def find_not_ready_gaps(inventory: DeviceInventory) -> Iterator[Gap]:
    if reason := inventory.status.unready_reason:
        yield build_not_ready_gap(inventory.metadata.name, reason)


def find_abridged_gaps(node: str, rows: Iterable[Device], selector: Selector) -> Iterator[Gap]:
    """Yields a gap if the selector reads attributes, and the inventory had to leave some out to save space."""
    if selector.reads_attributes and any(row.abridged for row in rows):
        message = f"{node}: the inventory is too large to list all device attributes, so matches may be missing."
        yield Gap(GapReason.LIST_CUT, message, node)


def build_census(inventories: Iterable[DeviceInventory]) -> Census:
    census = Census()
    for inventory in inventories:
        node, status = inventory.metadata.name, inventory.status
        census.statuses[node] = status
        census.devices += [(node, row) for row in status.devices + status.detected]
        census.gaps += find_not_ready_gaps(inventory)
        census.add_assignments(node, status.assignments, status.devices)
    return census


def build_brief_census(inventory: DeviceInventory) -> Census:
    """Returns a census that is good only for listing the devices with their holders, and is much quicker to build.

    A record joins all of a pod's assignments and replicas. Most pods have nothing to join, and get no record here.
    """
    node, status = inventory.metadata.name, inventory.status
    census = Census(statuses={node: status}, gaps=list(find_not_ready_gaps(inventory)))
    census.devices = [(node, row) for row in status.devices + status.detected]
    census.note_held_devices(node, status.assignments)

    assignment_counts = Counter(assignment.pod_uid for assignment in status.assignments)
    to_join = []
    for assignment in status.assignments:
        if assignment_counts[assignment.pod_uid] > 1 or not _lists_each_device_once(assignment):
            to_join.append(assignment)
        elif assignment.ended_at is None and not assignment.is_for_others:
            census.simple_holds.append((node, assignment))
    if to_join:
        census.add_assignments(node, to_join, status.devices)
    return census


def _lists_each_device_once(assignment: Assignment) -> bool:
    known_devices = {device.hardware_id or device.id for device in assignment.devices if not device.unknown}
    return len(known_devices) == len(assignment.devices) and not assignment.omitted


def build_reported_row(resource: str | None, device: HeldDevice) -> Device:
    """Returns the row of a device that is known only through a pod that got it."""
    facts = device.model_dump(include={"id", "hardware_id", "model", "serial", "paths", "numa_node", "parent"})
    return Device(**facts, source=REPORTED, resource=resource, health=device.health or Health.UNKNOWN)


def _build_census_from_bindings(bindings: Iterable[DeviceBinding]) -> Census:
    # A released binding remembers a device's health as it was then, so the live ones come first, and win.
    assignments_by_node: defaultdict[str, list[Assignment]] = defaultdict(list)
    for binding in sorted(bindings, key=lambda binding: binding.status.phase is Phase.RELEASED):
        assignments_by_node[binding.spec.node_name or ""] += assignments_of(binding)

    census = Census(tenant_assignments=dict(assignments_by_node))
    for node, assignments in assignments_by_node.items():
        census.add_assignments(node, assignments)
    rows: dict[DeviceName, Device] = {}
    for name, device in census.held_devices:
        if not device.unknown and name not in rows:
            rows[name] = build_reported_row(name.resource, device)
    census.devices = [(name.node, rows[name]) for name in sorted(rows)]
    return census


async def read_census(cluster: Reader, scope: Scope, node: str | None = None) -> Census:
    """Reads the inventory of one node, or of all. If the user may not, it reads the bindings in `scope` instead."""
    try:
        if node:
            inventory = await cluster.get(DeviceInventory, kinds.INVENTORIES, node)
            return build_census([inventory] if inventory else [])
        return build_census([inventory async for inventory in cluster.read(DeviceInventory, kinds.INVENTORIES)])
    except ForbiddenError:
        namespace = None
        if not scope.all_namespaces:
            namespace = scope.namespace or cluster.client.namespace
        bindings = [binding async for binding in cluster.read(DeviceBinding, kinds.BINDINGS, namespace)]
    census = _build_census_from_bindings(bindings)
    census.namespace = namespace
    message = "You may not list deviceinventories, so only the devices in your DeviceBindings are shown."
    census.gaps.append(Gap(GapReason.FORBIDDEN, message))
    return census
