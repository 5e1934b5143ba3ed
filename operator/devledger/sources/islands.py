"""Computes the islands of a resource with `topology: discovered` from where its devices are. This module is pure.

`HostDevice.places` has one entry for each level of nearness: first a fabric such as NVLink, then ever wider parts of
the PCIe tree. Each level divides the devices into islands, and the most useful division becomes the topology.
"""

from collections import defaultdict
from collections.abc import Sequence

from devledger.api.spec import Topology
from devledger.devices.device import HostDevice

_MAX_DEVICES = 64  # A topology can have this many islands, and this many devices in each.
_FABRIC_LEVEL = 0


def discover_topology(devices: Sequence[HostDevice]) -> Topology | None:
    """Returns the devices' islands, or None if the places of none, or of too many, are known.

    A fabric decides if it joins any two devices. Otherwise the widest level of PCIe decides that joins some devices and
    separates others.
    """
    places_by_index = {}
    for device in devices:
        if device.row.index is not None and device.places:
            places_by_index[device.row.index] = device.places
    device_count = len(places_by_index)
    if not 0 < device_count <= _MAX_DEVICES:
        return None

    fabric_islands = _group_by_place(places_by_index, _FABRIC_LEVEL)
    if len(fabric_islands) < device_count:
        return Topology(islands=fabric_islands)

    level_count = min(len(places) for places in places_by_index.values())
    for level in reversed(range(_FABRIC_LEVEL + 1, level_count)):
        pcie_islands = _group_by_place(places_by_index, level)
        if 1 < len(pcie_islands) < device_count:
            return Topology(islands=pcie_islands)

    # All devices are equally far from each other, so any set of them is as good as another.
    return Topology(islands=[sorted(places_by_index)])


def _group_by_place(places_by_index: dict[int, tuple[str, ...]], level: int) -> list[list[int]]:
    islands: dict[str | int, list[int]] = defaultdict(list)
    for index in sorted(places_by_index):
        place = places_by_index[index][level]
        # An empty place is shared with no other device, so the device is an island of its own.
        islands[place or index].append(index)
    return list(islands.values())
