"""Chooses which of the kubelet's free IDs a container should get. All functions are pure.

`build_request` gathers what matters from a snapshot, and `prefer` chooses. It works with devices, and translates to
kubelet IDs at the end, so that a container gets distinct devices before it gets several replicas of one.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.spec import TopologyChoice
from devledger.api.status import Device
from devledger.ledger import findings
from devledger.ledger.holds import ResolvedId
from devledger.ledger.snapshot import NodeSnapshot
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.selection import FreeDevice, choose_devices, rank_failures
from devledger.placement.topology import Together


@dataclass(frozen=True)
class Request:
    """The kubelet's question, together with what devledger knows that bears on the answer."""

    available: Sequence[str]
    """The kubelet IDs to choose from."""
    required: Sequence[str]
    """Kubelet IDs that must be in the answer: the pod's init containers had them, and the kubelet reuses them."""
    size: int
    """How many kubelet IDs the container asks for."""
    rows: Mapping[str, Device]
    """The device behind each kubelet ID."""
    topology: TopologyChoice | None = None
    held: Collection[str] = ()
    """Kubelet IDs that live pods hold. The kubelet offers one just after its holder stops, or if it forgot it."""
    holders: Mapping[str, int] = field(default_factory=dict)
    """By device ID, how many of the replicas that the kubelet does not offer are held by other pods."""
    reserved: Counter[str] = field(default_factory=Counter)
    """How many replicas of each device are kept for other pods."""
    awaited: Collection[str] = ()
    """The IDs of the devices that pinned pods wait for."""
    own: Sequence[str] = ()
    """The IDs of the devices that are reserved for this container."""
    allowed: Collection[str] | None = None
    """The IDs of the devices that the pod's pin allows, or None for a pod without a pin."""
    exclusive: bool = False
    together: Together | None = None
    failure_ranks: Mapping[str, int] = field(default_factory=dict)
    """By device ID, the ranks of the devices whose last run failed."""


def read_valid_pin(pod: Pod) -> Pin | None:
    try:
        return read_pod_pin(pod)
    except InputError:
        return None  # No device satisfies an invalid pin, so the container is refused whichever device it gets.


def build_request(
    node: NodeSnapshot, resource: str, pod: Pod | None, available: Sequence[str], required: Sequence[str], size: int
) -> Request:
    """`pod` is the pod that is being admitted. It is None if that is unknown, or does not matter."""
    pod_uid = pod.uid if pod else None
    pin = read_valid_pin(pod) if pod else None
    allowed = None
    if pod and pin:
        allowed = findings.find_ids_allowed_by_pin(pin, pod, resource, node.seen.node, node.index.rows.present)

    rows = {}
    for kubelet_id in (*available, *required):
        if offer := node.index.offers.by_id.get((resource, kubelet_id)):
            rows[kubelet_id] = offer.device.row
    # The kubelet may not have heard yet that a device is closed to new pods.
    closed_ids = {kubelet_id for kubelet_id, row in rows.items() if (resource, row.id) in node.index.rows.closed}
    # Nor that another pod has just been given the device through another resource.
    closed_ids.update(kubelet_id for kubelet_id, row in rows.items() if row.withheld and not row.offered_replicas)

    held_by_others = _list_held_by_other_pods(node, resource, pod_uid)
    own_reservation, reserved_for_others = _split_reservations(node, resource, pod)
    return Request(
        available=[kubelet_id for kubelet_id in available if kubelet_id not in closed_ids],
        required=required,
        size=size,
        rows=rows,
        topology=_find_topology(node, resource),
        held={held.kubelet_id for held in held_by_others},
        holders=Counter(held.device.row.id for held in held_by_others if held.kubelet_id not in rows),
        reserved=reserved_for_others,
        awaited=_collect_awaited_ids(node, resource),
        own=own_reservation,
        allowed=allowed,
        exclusive=bool(pin and pin.exclusive),
        together=pin.together if pin else None,
        failure_ranks=rank_failures(node.ledger.ended.last_run_failed.get(resource, ())),
    )


def _list_held_by_other_pods(node: NodeSnapshot, resource: str, pod_uid: str | None) -> list[ResolvedId]:
    held: list[ResolvedId] = []
    for hold in node.ledger.live.values():
        if hold.assignment.resource == resource and hold.assignment.pod_uid != pod_uid:
            held.extend(hold.resolved)
    return held


def _split_reservations(node: NodeSnapshot, resource: str, pod: Pod | None) -> tuple[Sequence[str], Counter[str]]:
    """Returns the devices reserved for the container, and how many replicas of each are reserved for other pods."""
    container = _find_next_container(node, resource, pod) if pod else None
    own_reservations = []
    reserved_for_others: Counter[str] = Counter()
    for reservation in node.list_due_reservations():
        if reservation.resource != resource or not reservation.container:
            continue
        if pod is None or reservation.pod_uid != pod.uid:
            reserved_for_others.update(reservation.ids)
        elif reservation.container == container:
            own_reservations.append(reservation)
    for (kept_resource, device_id), _last_pod_uid in node.list_kept_devices():
        if kept_resource == resource:
            reserved_for_others[device_id] += 1
    own_ids = own_reservations[0].ids if own_reservations else ()
    return own_ids, reserved_for_others


def _collect_awaited_ids(node: NodeSnapshot, resource: str) -> set[str]:
    awaited_ids: set[str] = set()
    for reservation in node.seen.reservations:
        if reservation.resource == resource and not reservation.container:
            awaited_ids.update(reservation.ids)
    return awaited_ids


def _find_next_container(node: NodeSnapshot, resource: str, pod: Pod) -> str | None:
    """The kubelet allocates in the order of a pod's containers, so it is asking about the first without devices."""
    for container, requested_resource in node.list_unallocated_requests(pod):
        if requested_resource == resource:
            return container
    return None


def _find_topology(node: NodeSnapshot, resource: str) -> TopologyChoice | None:
    for resource_spec in node.seen.survey.resources:
        if resource_spec.name == resource:
            return resource_spec.topology
    return None


def prefer(request: Request) -> list[str]:
    """Returns the preferred kubelet IDs, which may be fewer than were asked for.

    The kubelet then adds IDs of its own choice. A pinned container that gets a wrong device that way is not started.
    """
    free_ids = _group_free_ids_by_device(request)
    reused_rows = {}
    for kubelet_id in request.required:
        if row := request.rows.get(kubelet_id):
            reused_rows[row.id] = row
    row_by_device = {device_id: request.rows[ids[0]] for device_id, ids in free_ids.items()} | reused_rows
    missing_count = request.size - len(request.required)
    device_count = missing_count + len(reused_rows)

    device_ids: list[str] = []
    for device_ids in _list_candidate_sets(request, free_ids):
        candidates = []
        for device_id in dict.fromkeys((*reused_rows, *device_ids)):
            row = row_by_device[device_id]
            holders = request.holders.get(device_id, 0)
            failure_rank = request.failure_ranks.get(device_id, 0)
            candidates.append(FreeDevice(device_id, row.index, row.numa_node, holders, failure_rank))
        # The topology is only a preference here, because a pod that needs it has a reservation.
        for topology in (request.topology, None):
            if chosen := choose_devices(candidates, device_count, topology, reused_rows, request.together):
                new_ids = [free_ids[device_id][0] for device_id in chosen if device_id not in reused_rows]
                return [*request.required, *new_ids]

    # Even the last and widest set has too few distinct devices, so several replicas of the same ones have to do.
    return [*request.required, *_spread_over_devices(device_ids, free_ids)[:missing_count]]


def _group_free_ids_by_device(request: Request) -> Mapping[str, list[str]]:
    """Returns each device's free kubelet IDs, best first: those that no pod holds, in the order of their numbers."""
    best_first = sorted(
        request.available, key=lambda kubelet_id: (kubelet_id in request.held, len(kubelet_id), kubelet_id)
    )
    free_ids: dict[str, list[str]] = defaultdict(list)
    for kubelet_id in best_first:
        if kubelet_id in request.rows and kubelet_id not in request.required:
            free_ids[request.rows[kubelet_id].id].append(kubelet_id)
    return free_ids


def _list_candidate_sets(request: Request, free_ids: Mapping[str, list[str]]) -> Iterator[list[str]]:
    """Yields sets of device IDs to choose from, the most desirable first."""
    permitted = [device_id for device_id in free_ids if request.allowed is None or device_id in request.allowed]
    if request.exclusive:
        without_holders = [device_id for device_id in permitted if not request.holders.get(device_id)]
        permitted = without_holders or permitted

    def count_unheld(device_id: str) -> int:
        return sum(kubelet_id not in request.held for kubelet_id in free_ids[device_id])

    # The devices that are reserved for this container.
    yield [device_id for device_id in permitted if device_id in request.own]
    not_awaited = [device_id for device_id in permitted if device_id not in request.awaited]
    for device_ids in (not_awaited, permitted):
        # Those with a replica that no other pod holds or has reserved.
        yield [device_id for device_id in device_ids if count_unheld(device_id) > request.reserved[device_id]]
        # Those with a replica that is not reserved, although its last holder may not have ended yet.
        yield [device_id for device_id in device_ids if len(free_ids[device_id]) > request.reserved[device_id]]
    yield permitted


def _spread_over_devices(device_ids: Sequence[str], free_ids: Mapping[str, list[str]]) -> list[str]:
    """Orders the free kubelet IDs so that every device's first comes before any device's second, and so on."""
    ranked: list[tuple[int, str]] = []
    for device_id in device_ids:
        ranked.extend(enumerate(free_ids[device_id]))
    return [kubelet_id for _rank, kubelet_id in sorted(ranked)]
