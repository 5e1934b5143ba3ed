"""Which of the kubelet's free IDs a container should get. Pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.spec import TopologyChoice
from devledger.api.status import Device
from devledger.ledger import findings
from devledger.ledger.snapshot import NodeSnapshot
from devledger.placement.pins import Pin, pod_pin
from devledger.placement.selection import FreeDevice, choose
from devledger.placement.topology import Together


@dataclass(frozen=True)
class Request:
    available: Sequence[str]
    required: Sequence[str]
    """What the pod's init containers had, which the kubelet reuses."""
    size: int
    rows: Mapping[str, Device]
    """The device behind each kubelet ID."""
    topology: TopologyChoice | None = None
    held: Collection[str] = ()
    """Kubelet IDs that live pods hold. The kubelet calls one free just after its holder stops, or once it forgets."""
    holders: Mapping[str, int] = field(default_factory=dict)
    reserved: Counter[str] = field(default_factory=Counter)
    """How many replicas of each device are kept for other pods."""
    own: Sequence[str] = ()
    """The devices reserved for this container."""
    allowed: Collection[str] | None = None
    """None for a pod without a pin."""
    exclusive: bool = False
    together: Together | None = None


def pin_of(pod: Pod) -> Pin | None:
    try:
        return pod_pin(pod)
    except InputError:
        return None  # No device would do, and its container is refused whichever it gets.


def request(
    node: NodeSnapshot, resource: str, pod: Pod | None, available: Sequence[str], required: Sequence[str], size: int
) -> Request:
    """`pod` is the one being admitted, where that matters and is known."""
    pin, uid = pin_of(pod) if pod else None, pod.uid if pod else None
    container = next((name for name, each in node.unallocated(pod) if each == resource), "") if pod else ""
    due = [one for one in node.due_reservations() if one.resource == resource and one.container]
    others = (hold for key, hold in node.ledger.live.items() if key[2] == resource and key[0] != uid)
    held = [each for hold in others for each in hold.resolved]
    offers = node.index.offers.by_id
    rows = {each: offers[resource, each].device.row for each in (*available, *required) if (resource, each) in offers}
    closed = node.index.rows.closed  # The kubelet may not have heard of that yet.
    return Request(
        available=[each for each in available if each not in rows or (resource, rows[each].id) not in closed],
        required=required,
        size=size,
        rows=rows,
        topology=next((each.topology for each in node.seen.survey.resources if each.name == resource), None),
        held={each.kubelet_id for each in held},
        holders=Counter(each.device.row.id for each in held if each.kubelet_id not in rows),
        reserved=Counter(each for one in due if one.pod_uid != uid for each in one.ids),
        own=next((one.ids for one in due if (one.pod_uid, one.container) == (uid, container)), ()),
        allowed=findings.allowed(pin, pod, resource, node.seen.node, node.index.rows.present) if pin and pod else None,
        exclusive=bool(pin and pin.exclusive),
        together=pin.together if pin else None,
    )


def _choices(request: Request, free: Mapping[str, list[str]]) -> Iterator[list[str]]:
    """Sets of devices to choose from, best first."""
    permitted = [each for each in free if request.allowed is None or each in request.allowed]
    if request.exclusive:
        permitted = [each for each in permitted if not request.holders.get(each)] or permitted
    yield [each for each in permitted if each in request.own]
    unheld = {each: sum(one not in request.held for one in free[each]) for each in permitted}
    yield [each for each in permitted if unheld[each] > request.reserved[each]]
    yield [each for each in permitted if len(free[each]) > request.reserved[each]]
    yield permitted


def prefer(request: Request) -> list[str]:
    """May be short. The kubelet then fills it up, and a pinned container that gets a wrong device is not started."""
    free: dict[str, list[str]] = defaultdict(list)
    for kubelet_id in sorted(request.available, key=lambda each: (each in request.held, len(each), each)):
        if kubelet_id in request.rows and kubelet_id not in request.required:
            free[request.rows[kubelet_id].id].append(kubelet_id)
    reused = {request.rows[each].id: request.rows[each] for each in request.required if each in request.rows}
    rows = {device: request.rows[ids[0]] for device, ids in free.items()} | reused
    missing = request.size - len(request.required)
    size = missing + len(reused)

    devices: list[str] = []
    for devices in _choices(request, free):
        candidates = [
            FreeDevice(each, rows[each].index, rows[each].numa_node, request.holders.get(each, 0))
            for each in dict.fromkeys((*reused, *devices))
        ]
        # The topology is only a preference here: a pod that needs it has a reservation.
        for topology in (request.topology, None):
            if best := choose(candidates, size, topology, reused, request.together):
                return [*request.required, *(free[each][0] for each in best if each not in reused)]
    # There are too few distinct devices, so replicas of the same ones have to do.
    by_depth = sorted((depth, each) for device in devices for depth, each in enumerate(free[device]))
    return [*request.required, *(each for _, each in by_depth[:missing])]
