"""Chooses devices for one container.

With a topology, a container gets its devices in the first of these ways that works:

1. from the one island where it wastes least;
2. equally many from two islands, joined pairwise by links;
3. all devices of the topology;
4. if it requests one device, a device that is in no island.

Without a topology, one NUMA node is preferred. Ties go to the devices with the fewest holders, then to those
whose last run did not fail, so that a Job's retry gets another device, and then to the lowest index.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from devledger.api.spec import TopologyChoice
from devledger.placement.topology import (
    Layout,
    Together,
    build_layout,
    find_linked_pairs,
    measure_waste,
    number_islands,
)


class FreeDevice(NamedTuple):
    """A device that a search may choose. To explain a wait, a caller may also pass one that is not really free."""

    id: str
    index: int | None = None  # type: ignore[assignment]  # Hides tuple.index, which nobody calls.
    numa_node: int | None = None
    holders: int = 0
    """How many holders already share the device."""
    failure_rank: int = 0
    """The result of `rank_failures`, or 0 if the device's last run did not fail."""


_IndexOrder = tuple[bool, int, str]


def rank_failures(last_run_failed: Sequence[str]) -> dict[str, int]:
    """Numbers the IDs of the devices whose last run failed from 1, given the oldest failure first.

    The latest failure gets the highest rank. Retries thus go round the devices even if all of them have failed.
    """
    return {device_id: rank for rank, device_id in enumerate(last_run_failed, 1)}


def choose_devices(
    candidates: Sequence[FreeDevice],
    size: int,
    topology: TopologyChoice | None,
    must_include: Collection[str] = (),
    together: Together | None = None,
) -> list[str] | None:
    """Returns the IDs of the best `size` distinct devices that the topology accepts, in the order of their indexes."""
    return next(find_acceptable_sets(candidates, size, build_layout(topology), must_include, together), None)


def find_acceptable_sets(
    candidates: Sequence[FreeDevice],
    size: int,
    layout: Layout | None,
    must_include: Collection[str] = (),
    together: Together | None = None,
) -> Iterator[list[str]]:
    """Yields sets of `size` device IDs, best first: one for each island, pair of islands or NUMA node that has any.

    The sets are computed on demand, because most callers need only the first.
    """
    if size > len(candidates):
        return
    required_ids = set(must_include)
    ranked = sorted(
        candidates,
        key=lambda device: (device.id not in required_ids, device.holders, device.failure_rank, _by_index(device)),
    )

    groups = [ranked]
    if layout and together is Together.NUMA:
        # An island may span NUMA nodes, and so may its best devices. So each NUMA node is also tried by itself.
        for numa_node in {device.numa_node for device in ranked}:
            groups.append([device for device in ranked if device.numa_node == numa_node])

    for group in groups:
        proposals = _propose_by_layout(group, size, layout) if layout else _propose_by_numa_node(group, size)
        for devices in proposals:
            ids = [device.id for device in sorted(devices, key=_by_index)]
            if required_ids.issubset(ids) and are_together(devices, together, layout):
                yield ids


def are_together(devices: Sequence[FreeDevice], together: Together | None, layout: Layout | None) -> bool:
    """Whether the devices are all in one island, or all on one NUMA node, as `together` demands.

    A single device always passes. Several devices do not pass if their island or NUMA node is unknown.
    """
    if together is None or len(devices) < 2:
        return True
    if together is Together.NUMA:
        locations = {device.numa_node for device in devices}
    elif layout:
        locations = {layout.island_of(device.index) for device in devices}
    else:
        return False
    return len(locations) == 1 and None not in locations


def accepts_size(layout: Layout, size: int) -> bool:
    """Whether the topology accepts any set of `size` devices, on a node where all of them are free."""
    all_devices = [FreeDevice(str(index), index) for index in layout.indexes]
    return next(find_acceptable_sets(all_devices, size, layout), None) is not None


def _by_index(device: FreeDevice) -> _IndexOrder:
    """Sorts devices by index. Those without an index come last, sorted by ID."""
    return device.index is None, device.index or 0, device.id


def _by_preference(devices: Sequence[FreeDevice]) -> tuple[int, int, list[_IndexOrder]]:
    """Sorts sets of devices by their number of holders, then by their failures, then by their indexes."""
    holders = sum(device.holders for device in devices)
    failures = sum(device.failure_rank for device in devices)
    return holders, failures, sorted(map(_by_index, devices))


def _propose_by_numa_node(ranked: list[FreeDevice], size: int) -> Iterator[list[FreeDevice]]:
    """Yields the best devices of each NUMA node that has enough, and then the best devices overall."""
    if size > 1:
        devices_by_numa_node: defaultdict[int, list[FreeDevice]] = defaultdict(list)
        for device in ranked:
            if device.numa_node is not None:
                devices_by_numa_node[device.numa_node].append(device)
        local_sets = [devices[:size] for devices in devices_by_numa_node.values() if len(devices) >= size]
        yield from sorted(local_sets, key=_by_preference)
    yield ranked[:size]


def _propose_by_layout(ranked: list[FreeDevice], size: int, layout: Layout) -> Iterator[list[FreeDevice]]:
    """Yields sets of devices in the four ways that the module's docstring lists."""
    if layout.sizes and size not in layout.sizes:
        return
    island_numbers = number_islands(layout.islands)
    devices_by_island: defaultdict[int, list[FreeDevice]] = defaultdict(list)
    devices_by_index: dict[int, FreeDevice] = {}
    in_no_island = []
    for device in ranked:
        if device.index in island_numbers:
            devices_by_island[island_numbers[device.index]].append(device)
            devices_by_index.setdefault(device.index, device)
        else:
            in_no_island.append(device)

    large_enough = [devices for devices in devices_by_island.values() if len(devices) >= size]
    large_enough.sort(key=lambda devices: (measure_waste(len(devices), size), _by_preference(devices[:size])))
    for devices in large_enough:
        yield devices[:size]

    if size % 2 == 0:
        linked_sets = []
        for bridge in layout.bridges:
            if indexes := find_linked_pairs(bridge, list(devices_by_index), size // 2):
                linked_sets.append([devices_by_index[index] for index in indexes])
        yield from sorted(linked_sets, key=_by_preference)

    if size == len(island_numbers) == len(devices_by_index):
        yield list(devices_by_index.values())

    # A single device needs no neighbour, so a device that the topology leaves out can still be used by itself.
    if size == 1 and in_no_island:
        yield in_no_island[:1]
