"""Devices and their holders in one form, whether inventories tell of them or only the bindings that a user may read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from devledger.api import limits
from devledger.api.kinds import DeviceBinding, DeviceInventory, Phase
from devledger.api.model import Model, Time
from devledger.api.status import Assignment, Device, Health, HeldDevice, InventoryStatus
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.devices.identity import REPORTED
from devledger.devices.selector import Selector
from devledger.queries.query import Gap, Lack
from devledger.queries.reader import Reader

_REALLOCATED = "Reallocated"
_UNTOLD = HeldDevice(id="unknown", kubelet_id="", unknown=True)


class Holder(Model):
    """A pod, and its time on a device."""

    namespace: str
    pod: str
    pod_uid: str
    containers: list[str]
    started_at: Time | None = None
    start_estimated: bool = False
    memory_mib: int | None = None
    """Its containers' shares of the device's memory together, where it has only shares."""


class Tenure(Holder):
    """One pod's time on one device. Where `device` is unknown, it may be any of the resource."""

    node: str
    resource: str
    device: HeldDevice
    ended_at: Time | None = None
    end_estimated: bool = False
    owner: str | None = None
    outcome: str | None = None


@dataclass
class Census:
    devices: list[tuple[str, Device]] = field(default_factory=list)
    """Each with its node."""
    tenures: list[Tenure] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    statuses: dict[str, InventoryStatus] = field(default_factory=dict)
    """By node. Empty where only bindings could be read."""
    namespace: str | None = None
    """The only one whose pods it knows."""


@dataclass(frozen=True)
class Scope:
    """kubectl's -n and -A. With neither, a query covers every namespace that the user may see."""

    namespace: str | None = None
    all_namespaces: bool = False

    @property
    def only(self) -> str | None:
        return None if self.all_namespaces else self.namespace


def held_ids(status: InventoryStatus, resource: str) -> int:
    """How many of its kubelet IDs the running assignments tell of. An init container's are its successor's too."""
    live = [one for one in status.assignments if one.resource == resource and one.ended_at is None]
    omitted: defaultdict[str, int] = defaultdict(int)
    for one in live:
        omitted[one.pod_uid] = max(omitted[one.pod_uid], one.omitted)
    return len({device.kubelet_id for one in live for device in one.devices}) + sum(omitted.values())


def _cut_unmarked(assignment: Assignment, status: InventoryStatus | None) -> bool:
    """Whether an earlier release may have left devices out without saying so. It dropped further replicas first."""
    shown = len(assignment.devices)
    if assignment.omitted or len({device.id for device in assignment.devices}) < shown:
        return False
    allocated = next((one.allocated for one in status.resources if one.name == assignment.resource), 0) if status else 0
    if not (status and allocated) or assignment.ended_at:
        return shown == limits.IDS_SHOWN_PER_ASSIGNMENT
    # On a crowded node it halved the limit until all fitted.
    sizes = [len(one.devices) for one in status.assignments if one.ended_at is None]
    halved = shown == max(sizes) and shown.bit_count() == 1 and 2 * sum(sizes) > limits.IDS_SHOWN_PER_NODE
    return (halved or shown == limits.IDS_SHOWN_PER_ASSIGNMENT) and allocated > held_ids(status, assignment.resource)


def tenures_of(node: str, assignments: Iterable[Assignment], status: InventoryStatus | None = None) -> Iterator[Tenure]:
    for one in assignments:
        omitted = [HeldDevice(id=device_id, kubelet_id="") for device_id in one.omitted_devices]
        untold = [_UNTOLD] * _cut_unmarked(one, status)
        for device in (*one.devices, *omitted, *untold):
            yield Tenure(
                **{name: value for name, value in one if name in Tenure.model_fields},
                node=node,
                containers=[one.container] if one.container else [],
                device=device,
                memory_mib=device.memory_mib,
            )


def merged(tenures: Iterable[Tenure]) -> list[Tenure]:
    """One for each pod and device, however many containers, replicas and records tell of it.

    A time that ended because the kubelet allocated anew stands apart, since the pod may have got the same device again.
    """
    groups: defaultdict[tuple[object, ...], list[Tenure]] = defaultdict(list)
    for one in tenures:
        apart = one.started_at if one.outcome == _REALLOCATED else None
        groups[one.node, one.pod_uid, one.resource, one.device.id, apart].append(one)
    return [_joined(group) if group[1:] else group[0] for group in groups.values()]


def _joined(group: list[Tenure]) -> Tenure:
    first = min(group, key=lambda one: (one.started_at is None, one.started_at, one.start_estimated))
    last = max(group, key=lambda one: (bool(one.ended_at), not one.end_estimated, one.ended_at, bool(one.outcome)))
    containers = list(dict.fromkeys(container for one in group for container in one.containers))
    if set(containers) - {container for one in group if one.ended_at for container in one.containers}:
        last = next(one for one in group if not one.ended_at)
    shares = {one.device.kubelet_id: one.device.memory_mib or 0 for one in group}
    return first.replace(
        containers=containers,
        # One of the group may be the sum of the others already.
        memory_mib=max(sum(shares.values()), *(one.memory_mib or 0 for one in group)) or None,
        ended_at=last.ended_at,
        end_estimated=last.end_estimated,
        owner=next((one.owner for one in group if one.owner), None),
        outcome=next((one.outcome for one in (last, *group) if one.outcome and last.ended_at), None),
    )


def doubts(tenures: Iterable[Tenure]) -> Iterator[Gap]:
    for one in tenures:
        if one.device.unknown:
            pod = f"{one.node}: {one.namespace}/{one.pod}"
            if one.device == _UNTOLD:
                yield Gap(Lack.LIST_CUT, f"{pod}: its list of {one.resource} may have been cut short.", one.node)
            else:
                yield Gap(Lack.UNKNOWN_DEVICE, f"{pod}: nothing tells which {one.resource} it got.", one.node)


def unready_gap(node: str, reason: str) -> Gap:
    return Gap(Lack.NOT_READY, f"Not ready: {node} ({reason}). `devledger doctor` tells more.", node)


def gaps_of(inventory: DeviceInventory) -> Iterator[Gap]:
    if reason := inventory.status.why_unready:
        yield unready_gap(inventory.metadata.name, reason)


def abridged(node: str, rows: Iterable[Device], selector: Selector) -> Iterator[Gap]:
    if selector.reads_attributes and any(row.abridged for row in rows):
        yield Gap(Lack.LIST_CUT, f"{node}: its inventory has no room for all attributes of its devices.", node)


def _uncounted(node: str, assignments: Iterable[Assignment]) -> Iterator[Gap]:
    for one in assignments:
        if one.ended_at is None and (more := one.omitted - sum(one.omitted_devices.values())) > 0:
            message = f"{node}: {one.namespace}/{one.pod}: {more} more of its {one.resource} are counted, not named."
            yield Gap(Lack.LIST_CUT, message, node)


def from_inventories(inventories: Iterable[DeviceInventory]) -> Census:
    census = Census()
    for inventory in inventories:
        node, status = inventory.metadata.name, inventory.status
        census.statuses[node] = status
        census.devices += ((node, row) for row in (*status.devices, *status.detected))
        census.tenures += merged(tenures_of(node, status.assignments, status))
        census.gaps += (*gaps_of(inventory), *_uncounted(node, status.assignments))
    return census


def reported_row(resource: str, device: HeldDevice) -> Device:
    """The row of a device that is known only through a pod that got it."""
    facts = device.model_dump(include={"id", "model", "serial", "paths", "numa_node", "parent"})
    return Device(**facts, source=REPORTED, resource=resource, health=device.health or Health.UNKNOWN)


def _bound(binding: DeviceBinding) -> Iterator[Tenure]:
    status = binding.status
    devices: list[tuple[str, list[str], HeldDevice]] = [(one.resource, one.containers, one) for one in status.devices]
    for resource in dict.fromkeys(one.resource for one in status.devices):
        if status.omitted or sum(one.resource == resource for one in status.devices) == limits.IDS_SHOWN_PER_ASSIGNMENT:
            devices.append((resource, [], _UNTOLD))
    for resource, containers, device in devices:
        yield Tenure(
            node=binding.spec.node_name or "",
            namespace=binding.metadata.namespace or "",
            pod=binding.spec.pod_name,
            pod_uid=binding.spec.pod_uid,
            containers=containers,
            resource=resource,
            device=device,
            memory_mib=device.memory_mib,
            started_at=status.bound_at,
            ended_at=status.released_at,
            end_estimated=status.release_estimated,
            outcome=status.outcome,
        )


def from_bindings(bindings: Iterable[DeviceBinding]) -> Census:
    # A released binding remembers the health of its day, so a live one comes later and overwrites it.
    ordered = sorted(bindings, key=lambda binding: binding.status.phase is not Phase.RELEASED)
    tenures = merged(tenure for binding in ordered for tenure in _bound(binding))
    known = {(one.node, one.resource, one.device.id): one.device for one in tenures if not one.device.unknown}
    return Census([(key[0], reported_row(key[1], known[key])) for key in sorted(known)], tenures)


async def take(cluster: Reader, scope: Scope, node: str | None = None) -> Census:
    try:
        if node:
            inventory = await cluster.get(DeviceInventory, kinds.INVENTORIES, node)
            return from_inventories([inventory] if inventory else [])
        return from_inventories([one async for one in cluster.read(DeviceInventory, kinds.INVENTORIES)])
    except ForbiddenError:
        namespace = None if scope.all_namespaces else scope.namespace or cluster.client.namespace
        census = from_bindings([one async for one in cluster.read(DeviceBinding, kinds.BINDINGS, namespace)])
    census.namespace = namespace
    census.gaps.append(
        Gap(Lack.FORBIDDEN, "You may not list deviceinventories, so this is only what your bindings tell.")
    )
    return census
