"""Resources whose kubelet IDs measure an amount, such as gibibytes of memory or percent of a GPU's cores.

The kubelet can only count IDs, so a plugin that divides a device registers one ID for each unit. The kubelet hands out
any of them, and the plugin or its scheduler chooses the device by other means. Such an ID therefore is no device, and
does not tell which device its container has.

A hold keeps only the first of these IDs, and their number as its `amount`. Its device is `unknown`, unless devledger
knows where the plugin records its choice, as in aliyun.py.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from devledger.devices.device import HostDevice
from devledger.kubelet.allocation import Allocation
from devledger.ledger.observations import Observations
from devledger.ledger.plugin_ids import volcano

# Only entire words count. `aws.amazon.com/neuroncore` has real devices, and so has `smarter-devices/gpiomem`.
_AMOUNT_WORD = re.compile(r"(gpu|v)?(mem|memory|cores?)|vram|millicores")
_NUMBERED_ID = re.compile(r"(.*[-_])?[0-9]{1,9}")
_UNIT_OF_GPU = re.compile(r"GPU-[0-9a-f-]{36}-(_|mem|memory|cores?)-[0-9]{1,9}")


@lru_cache(maxsize=256)
def _has_name_of_amount(resource: str) -> bool:
    _domain, _, name = resource.partition("/")
    return any(_AMOUNT_WORD.fullmatch(word) for word in re.split(r"[._-]", name.lower()))


def is_amount_id(resource: str, kubelet_id: str) -> bool:
    """Tells whether the ID only numbers a unit of memory or of computing time, by its own or its resource's name."""
    pattern = _NUMBERED_ID if _has_name_of_amount(resource) else _UNIT_OF_GPU
    return pattern.fullmatch(kubelet_id) is not None


def are_opaque_ids_amounts(resource: str, identified: Mapping[str, HostDevice | None]) -> bool:
    """Tells whether the IDs that resolve to no device measure an amount. A plugin spells all of its IDs alike."""
    for kubelet_id, device in identified.items():
        if device is None:
            return is_amount_id(resource, kubelet_id)
    return False


def measure(allocation: Allocation, seen: Observations) -> int:
    """Returns how many units the allocation has, or 0 if the spec shows that its IDs are devices after all."""
    if allocation.resource in volcano.QUANTITY_RESOURCES:
        return 0  # Their holds have no device at all, because another hold of the container names it.
    for device in seen.survey.devices:
        if device.row.resource == allocation.resource and device.row.id in allocation.ids:
            return 0
    return len(allocation.ids) + allocation.omitted


def keep_first_id(allocation: Allocation) -> Allocation:
    return replace(allocation, ids=allocation.ids[:1], omitted=0)
