"""Works out each GPU's `places` from what NVML says about every pair of GPUs.

At each level of nearness, the pairs that are so near form a graph. The GPUs of one connected component share a place,
which is named after the lowest UUID among them.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from devledger.devices.device import HostDevice
from devledger.sources.nvidia.rows import GpuAnswers

# The values of nvmlGpuTopologyLevel_t for: through PCIe switches only, through one host bridge, within one processor.
_PCIE_LEVELS = (20, 30, 40)

_UuidPair = tuple[str, str]


def assign_places(
    devices: Sequence[HostDevice], answers: Sequence[GpuAnswers] | None, previous_devices: Sequence[HostDevice]
) -> list[HostDevice]:
    """Returns the devices with their places. `answers` is None if NVML was not asked about the links.

    The previous places are kept without answers, and also while a GPU is silent, since some pairs are unknown then.
    """
    gpus = {gpu.uuid: gpu for gpu in answers or () if gpu.uuid and not gpu.is_incomplete}
    components_by_level = [_find_components(gpus, pairs) for pairs in _list_pairs_by_level(gpus)]
    places = {}
    for uuid in gpus:
        places[uuid] = tuple(components[uuid] for components in components_by_level)
    if answers is None or len(gpus) < len(answers):
        places |= {device.row.id: device.places for device in previous_devices if device.places}
    return [device.replace(places=places.get(device.row.id, ())) for device in devices]


def _list_pairs_by_level(gpus: dict[str, GpuAnswers]) -> list[list[_UuidPair]]:
    """Returns the pairs of GPUs that are near each other, for each entry of `places`: first NVLink, then PCIe."""
    nvlink_pairs = []
    pcie_distances = {}
    for uuid, gpu in gpus.items():
        for other_uuid, other_gpu in gpus.items():
            if other_gpu.index in gpu.nvlinks:
                nvlink_pairs.append((uuid, other_uuid))
            distance = gpu.ancestors.get(other_gpu.index)
            if distance is not None:
                pcie_distances[uuid, other_uuid] = distance
    # All GPUs on an NVSwitch reach each other. A chain of pairs is enough to make them one component.
    nvlink_pairs += pairwise(uuid for uuid, gpu in gpus.items() if gpu.on_switch)

    pairs_by_level = [nvlink_pairs]
    for level in _PCIE_LEVELS:
        pairs_by_level.append([pair for pair, distance in pcie_distances.items() if distance <= level])
    return pairs_by_level


def _find_components(uuids: Iterable[str], pairs: Iterable[_UuidPair]) -> dict[str, str]:
    """Maps each UUID to the lowest UUID that the pairs connect it with, directly or not."""
    components = {uuid: uuid for uuid in uuids}
    for first, second in pairs:
        kept, merged = sorted((components[first], components[second]))
        for uuid, component in components.items():
            if component == merged:
                components[uuid] = kept
    return components
