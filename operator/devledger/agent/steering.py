"""Which of the kubelet's free IDs a container should get. Pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from devledger.api.spec import TopologyChoice
from devledger.api.status import Device
from devledger.placement.selection import Candidate, choose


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
            Candidate(each, rows[each].index, rows[each].numa_node, request.holders.get(each, 0))
            for each in dict.fromkeys((*reused, *devices))
        ]
        # The topology is only a preference here: a pod that needs it has a reservation.
        if best := choose(candidates, size, request.topology, reused) or choose(candidates, size, None, reused):
            return [*request.required, *(free[each][0] for each in best if each not in reused)]
    # There are too few distinct devices, so replicas of the same ones have to do.
    by_depth = sorted((depth, each) for device in devices for depth, each in enumerate(free[device]))
    return [*request.required, *(each for _, each in by_depth[:missing])]
