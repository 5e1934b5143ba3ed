"""Works out what a pod's containers request of one resource, and finds devices for all of them together.

A pod holds fewer replicas than its containers request in sum, because the kubelet passes the devices of a finished
init container on to later containers. Each replica that the pod holds is a numbered slot. A pod whose init container
requests 1 and whose main container requests 2 has two slots: the init container uses slot 0, and the main container
uses slots 0 and 1. To allocate is to put a device into each slot, so that each container gets an acceptable set.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.placement.selection import FreeDevice, find_acceptable_sets
from devledger.placement.topology import Layout, Together

# Allocating for several containers is a backtracking search. Real pods need few steps; this bounds a contrived one.
_MAX_BACKTRACKING_STEPS = 200


class ContainerRequest(NamedTuple):
    container: str
    size: int
    passes_devices_on: bool
    """True for an init container that is no sidecar. The kubelet gives its devices to the next containers first."""


@dataclass(frozen=True, slots=True)
class Demand:
    """What one pod requests of one resource."""

    resource: str
    requests: tuple[ContainerRequest, ...]
    """They are in the order in which the kubelet gives the containers their devices."""
    total: int
    """How many replicas the pod holds in all, which is its number of slots."""

    def assign_slots(self) -> list[list[int]]:
        """Returns the slots of each of the `requests`, as the kubelet would hand them out."""
        slots_by_request = []
        reusable: list[int] = []
        next_slot = 0
        for request in self.requests:
            reused = reusable[: request.size]
            new = list(range(next_slot, next_slot + request.size - len(reused)))
            next_slot += len(new)
            slots_by_request.append(reused + new)
            if request.passes_devices_on:
                reusable += new
            else:
                del reusable[: request.size]
        return slots_by_request


class PlannedAllocation(NamedTuple):
    """The devices of one resource that a pod would get. The kubelet has not allocated them yet."""

    ids_by_container: dict[str, list[str]]
    replicas: Counter[str]
    """By device ID, how many replicas the containers take together."""


def compute_demands(pod: Pod) -> list[Demand]:
    """Returns a demand for each extended resource that the pod requests, sorted by the resource's name."""
    requests_by_resource: dict[str, list[ContainerRequest]] = {}
    for position, container in enumerate(pod.all_containers):
        is_init_container = position < len(pod.init_containers)
        passes_devices_on = is_init_container and container.restart_policy != "Always"
        for resource, size in container.devices.items():
            request = ContainerRequest(container.name, size, passes_devices_on)
            requests_by_resource.setdefault(resource, []).append(request)

    demands = []
    for resource, requests in sorted(requests_by_resource.items()):
        demands.append(Demand(resource, tuple(requests), _count_slots(requests)))
    return demands


def _count_slots(requests: Sequence[ContainerRequest]) -> int:
    """Returns the most replicas that are in use at any one time."""
    held_for_good = 0
    peak = 0
    for request in requests:
        peak = max(peak, held_for_good + request.size)
        if not request.passes_devices_on:
            held_for_good += request.size
    return peak


def build_allocation(demand: Demand, id_by_slot: Mapping[int, str]) -> PlannedAllocation:
    ids_by_container = {}
    for request, slots in zip(demand.requests, demand.assign_slots(), strict=True):
        ids_by_container[request.container] = [id_by_slot[slot] for slot in slots]
    replicas = Counter(id_by_slot[slot] for slot in sorted(id_by_slot))
    return PlannedAllocation(ids_by_container, replicas)


def find_allocation(
    demand: Demand, available: Mapping[FreeDevice, int], layout: Layout | None, together: Together | None = None
) -> PlannedAllocation | None:
    """Finds distinct devices for each container, or returns None.

    `available` says how many replicas of each device the pod may take. The search is depth-first, with one level for
    each container.
    """
    if demand.total > sum(available.values()):
        return None
    slot_groups = _order_slots_for_search(demand)
    stack = [_fill_slots(slot_groups[0], {}, available, layout, together)]
    for _ in range(len(slot_groups) + _MAX_BACKTRACKING_STEPS):
        id_by_slot = next(stack[-1], None)
        if id_by_slot is None:
            stack.pop()
            if not stack:
                return None
        elif len(stack) == len(slot_groups):
            return build_allocation(demand, id_by_slot)
        else:
            next_slots = slot_groups[len(stack)]
            stack.append(_fill_slots(next_slots, id_by_slot, available, layout, together))
    return None


def _order_slots_for_search(demand: Demand) -> list[list[int]]:
    """Returns each container's slots, the largest request first.

    An init container's one device must be among the four that the main container gets later, so the four come first.
    """
    slots_by_request = demand.assign_slots()

    def by_size(position: int) -> tuple[int, bool]:
        request = demand.requests[position]
        return -request.size, request.passes_devices_on

    positions = sorted(range(len(demand.requests)), key=by_size)
    return [slots_by_request[position] for position in positions]


def _fill_slots(
    slots: list[int],
    id_by_slot: dict[int, str],
    available: Mapping[FreeDevice, int],
    layout: Layout | None,
    together: Together | None,
) -> Iterator[dict[int, str]]:
    """Yields `id_by_slot` extended by each way to fill those of one container's `slots` that are still empty."""
    empty_slots = [slot for slot in slots if slot not in id_by_slot]
    if not empty_slots:
        yield id_by_slot
        return
    inherited_ids = {id_by_slot[slot] for slot in slots if slot in id_by_slot}
    taken = Counter(id_by_slot.values())
    replicas_left = {}
    for device, replicas in available.items():
        if replicas > taken[device.id] or device.id in inherited_ids:
            replicas_left[device] = replicas - taken[device.id]

    size = len(inherited_ids) + len(empty_slots)
    tried = []
    for candidates in _rank_candidates(replicas_left, taken, together):
        for ids in find_acceptable_sets(candidates, size, layout, inherited_ids, together):
            if ids in tried:
                continue
            tried.append(ids)
            new_ids = [device_id for device_id in ids if device_id not in inherited_ids]
            yield id_by_slot | dict(zip(empty_slots, new_ids, strict=True))


def _rank_candidates(
    replicas_left: Mapping[FreeDevice, int], taken: Counter[str], together: Together | None
) -> Iterator[list[FreeDevice]]:
    """Yields the candidates once for each ranking that is worth a try. Selection ranks devices by their `holders`."""
    # The usual ranking prefers the least shared devices. The pod's other containers count as holders too.
    if taken:
        yield [device._replace(holders=device.holders + taken[device.id]) for device in replicas_left]
    else:
        yield list(replicas_left)

    # Taking the devices with the most replicas left leaves the most distinct devices for the other containers.
    if max(replicas_left.values(), default=0) > 1:
        candidates = []
        for device, replicas in replicas_left.items():
            # Unless the pin demands one NUMA node, the preference for one must not override this ranking.
            numa_node = device.numa_node if together else None
            # Fewer holders rank first, so the negated count puts the most replicas first.
            candidates.append(device._replace(holders=-replicas, numa_node=numa_node))
        yield candidates
