"""Describes which of a node's devices work well together.

Devices are identified by their index. An island is a group of devices with a fast interconnect among them. A link
connects one device to a device of another island.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from devledger.api.spec import TopologyChoice

Link = tuple[int, int]
"""The indexes of two connected devices."""


class Together(StrEnum):
    """What all devices of a container must have in common."""

    ISLAND = "island"
    NUMA = "numa"


@dataclass(frozen=True, slots=True)
class Layout:
    """A topology in a hashable form, so that nodes with the same topology compare equal."""

    islands: tuple[frozenset[int], ...]
    bridges: tuple[tuple[Link, ...], ...]
    """A bridge is all the links between two islands. Each of its links starts in the island that is listed first."""
    sizes: frozenset[int]
    """The numbers of devices that a container may request. If it is empty, any number is accepted."""

    @property
    def indexes(self) -> frozenset[int]:
        """The devices of all islands."""
        return frozenset().union(*self.islands)

    def island_of(self, index: int | None) -> int | None:
        """Returns the number of the island that has the device, or None if it is in no island."""
        for number, island in enumerate(self.islands):
            if index in island:
                return number
        return None


KUNLUN_P800 = Layout(
    islands=(frozenset({0, 1, 2, 3}), frozenset({4, 5, 6, 7})),
    bridges=(((0, 4), (1, 5), (2, 6), (3, 7)),),
    sizes=frozenset({1, 2, 4, 8}),
)

_LAYOUTS_BY_NAME = {"kunlun-p800": KUNLUN_P800}
"""`discovered` has no entry, because an agent reports the islands that it has found in place of that name."""


def build_layout(topology: TopologyChoice | None) -> Layout | None:
    """Converts the `topology` of a resource. Returns None if the resource has no known topology."""
    if topology is None:
        return None
    if isinstance(topology, str):
        return _LAYOUTS_BY_NAME.get(topology)

    island_numbers = number_islands(topology.islands)
    links_by_islands: defaultdict[tuple[int, int], list[Link]] = defaultdict(list)
    for link in topology.links:
        near, far = sorted(link, key=lambda index: island_numbers[index])
        links_by_islands[island_numbers[near], island_numbers[far]].append((near, far))
    return Layout(
        islands=tuple(frozenset(island) for island in topology.islands),
        bridges=tuple(tuple(links) for links in links_by_islands.values()),
        sizes=frozenset(topology.sizes),
    )


def number_islands(islands: Iterable[Iterable[int]]) -> dict[int, int]:
    """Maps each device's index to the number of its island."""
    island_numbers = {}
    for number, island in enumerate(islands):
        for index in island:
            island_numbers[index] = number
    return island_numbers


class Waste(NamedTuple):
    """How much an allocation fragments an island. Less is better, and the first field counts most."""

    pairs_used_up: int
    devices_left: int


def measure_waste(free: int, size: int) -> Waste:
    """Measures the cost of taking `size` devices from an island that has `free` of them."""
    left = free - size
    return Waste(pairs_used_up=free // 2 - left // 2, devices_left=left)


def find_linked_pairs(bridge: Iterable[Link], best_first: Sequence[int], pairs: int) -> set[int] | None:
    """Picks `pairs` links that have no device in common, and returns their devices, or None if there are too few.

    Only the devices in `best_first` are used, and earlier ones are preferred. A device may have several links, so this
    is a weighted bipartite matching. It grows by the best augmenting path each time, which keeps it the best matching
    of its size without trying subsets.
    """
    # With powers of two, a device outweighs all of the less preferred ones together.
    weights = {index: 1 << rank for rank, index in enumerate(reversed(best_first))}
    neighbours: defaultdict[int, list[int]] = defaultdict(list)
    for near, far in bridge:
        if near in weights and far in weights:
            neighbours[near].append(far)

    partners: dict[int, int] = {}
    for _ in range(pairs):
        if not _grow_matching(neighbours, weights, partners):
            return None
    return set(partners)


def _grow_matching(neighbours: Mapping[int, list[int]], weights: Mapping[int, int], partners: dict[int, int]) -> bool:
    """Adds one pair to the matching in `partners`, which has each pair in both directions. Returns whether it could."""
    # Search breadth-first from each unmatched near device for a path that ends at an unmatched far device.
    reached_from: dict[int, int] = {}
    path_weight_by_end: dict[int, int] = {}
    unmatched = neighbours.keys() - partners.keys()
    for start in sorted(unmatched, key=lambda index: weights[index], reverse=True):
        queue = deque([start])
        while queue:
            near = queue.popleft()
            for far in neighbours[near]:
                if far in reached_from:
                    continue
                reached_from[far] = near
                if far in partners:
                    queue.append(partners[far])
                else:
                    path_weight_by_end[far] = weights[start] + weights[far]
    if not path_weight_by_end:
        return False

    # Walk the heaviest path backwards, and give each device on it a new partner.
    end: int | None = max(path_weight_by_end, key=lambda far: (path_weight_by_end[far], far))
    while end is not None:
        near = reached_from[end]
        displaced = partners.get(near)
        partners[near] = end
        partners[end] = near
        end = displaced
    return True
