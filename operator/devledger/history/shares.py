"""Decides what fraction of a device a container has, from its own assignment alone.

`sharing.py` later corrects these fractions for the times in which they depend on the device's other holders.
"""

import re
from typing import NamedTuple

from devledger.api.names import is_retest_owner
from devledger.api.status import Assignment, Device, HeldDevice
from devledger.devices.dra import memory_mib

_TIME_SLICE_SUFFIX = re.compile(r"(::|/vgpu)[0-9]+$")  # NVIDIA's plugin and devledger use the first, and GKE the other.


class Share(NamedTuple):
    fraction: float
    estimated: bool = False


def is_billed(assignment: Assignment) -> bool:
    """Returns whether a hold counts as its pod's usage. This is the one place that exempts pods from the bill.

    An exempt hold has a share of 0, so it takes nothing from the device's other holders, and its time counts as unheld.
    Admin access needs no rule here, because it is never an assignment.
    """
    return not assignment.is_for_others and not is_retest_owner(assignment.owner)


def find_share(assignment: Assignment, device: HeldDevice, row: Device | None) -> Share:
    """Returns what one of the assignment's kubelet IDs counts as. `row` is the device's row, if it is at hand."""
    if not is_billed(assignment):
        return Share(0)
    if device.share:
        return Share(device.share)
    if device.memory_mib:
        total_mib = device.device_memory_mib
        if not total_mib and row:
            total_mib = memory_mib(row)
        return Share(device.memory_mib / total_mib) if total_mib else Share(1, estimated=True)
    if assignment.exclusive:  # Nobody else gets the other replicas.
        return Share(1)
    if device.device_replicas:
        return Share(1 / device.device_replicas)
    predates_replica_counts = device.hardware_id is None
    return Share(1, estimated=predates_replica_counts and _TIME_SLICE_SUFFIX.search(device.kubelet_id) is not None)
