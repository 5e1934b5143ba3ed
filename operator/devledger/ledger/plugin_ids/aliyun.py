"""Alibaba Cloud's gpushare plugin, which divides the memory of NVIDIA's GPUs.

It registers the ID `GPU-<uuid>-_-N` for each gibibyte of each GPU, or for each mebibyte if it is so configured. The
kubelet may take a container's IDs from any GPU. The plugin's scheduler extender chooses the real one, and writes its
index into an annotation of the pod. The plugin passes that number on in `NVIDIA_VISIBLE_DEVICES`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.devices.device import HostDevice
from devledger.devices.identity import is_gpu
from devledger.ledger.holds import Hold, ResolvedId
from devledger.ledger.plugin_ids.gpus import find_gpu
from devledger.ledger.plugin_ids.node_devices import make_removed_device, make_unknown_device
from devledger.ledger.plugin_ids.scheme import GpuName, IdQuery, IdScheme

RESOURCE = "aliyun.com/gpu-mem"

_INDEX_ANNOTATION = "ALIYUN_COM_GPU_MEM_IDX"
_INDEX = re.compile(r"[0-9]{1,9}")
_UNIT_ID = re.compile(r"(?P<uuid>GPU-[0-9a-f-]{36})-_-[0-9]{1,9}")
_MIB_PER_GIB = 1024


class AliyunScheme(IdScheme):
    """The GPU in an ID is the right one for counting units. It says nothing of who holds what: `resolve` does."""

    def identify(self, query: IdQuery) -> GpuName | None:
        match = _UNIT_ID.fullmatch(query.kubelet_id)
        if match is None:
            return None
        return GpuName(match["uuid"], uuid=match["uuid"])


class Supply(NamedTuple):
    """What the plugin has registered."""

    gpus: Sequence[HostDevice] = ()
    units_per_gpu: int = 0
    """The plugin gives every GPU the same number. It is 0 while that is not known."""


def count_supply(plugin_rows: Sequence[HostDevice], capacity: int, rows: Sequence[HostDevice]) -> Supply:
    """`capacity` is the number of healthy IDs, `plugin_rows` are the plugin's devices, and `rows` all of the node's."""
    if not capacity:
        return Supply(plugin_rows)
    units_of_rows = [device.row.replicas or 1 for device in plugin_rows]
    if sum(units_of_rows) >= capacity:
        return Supply(plugin_rows, max(units_of_rows))
    # The IDs are so many that they are only counted. The plugin serves all GPUs of the node.
    gpus = {device.row.id: device for device in rows if is_gpu(device.row) and not device.row.parent}
    return Supply(list(gpus.values()), capacity // len(gpus) if gpus else 0)


def resolve(hold: Hold, pod: Pod | None, supply: Supply, rows: Sequence[HostDevice]) -> ResolvedId:
    """Returns the hold's GPU and its share of that.

    The share comes from the kubelet's count, and never from the annotations, which the pod's owner can edit.
    """
    shown = hold.assignment.devices[0]
    share, memory_mib = shown.share, shown.memory_mib
    if share is None and supply.units_per_gpu:
        amount = hold.assignment.amount
        share = min(amount / supply.units_per_gpu, 1)
        counts_gibibytes = supply.units_per_gpu < _MIB_PER_GIB
        memory_mib = amount * _MIB_PER_GIB if counts_gibibytes else amount

    gpu = _find_held_gpu(hold, pod, supply, rows) if share else None
    device = gpu or make_unknown_device(RESOURCE)
    unknown = gpu is None
    return ResolvedId(hold.kubelet_ids[0], device, opaque=unknown, unknown=unknown, memory_mib=memory_mib, share=share)


def _find_held_gpu(hold: Hold, pod: Pod | None, supply: Supply, rows: Sequence[HostDevice]) -> HostDevice | None:
    shown = hold.assignment.devices[0]
    if shown.share and not shown.unknown:
        # A container keeps its GPU, although its annotation is edited or the GPUs are numbered anew.
        for device in (*supply.gpus, *rows):
            if device.row.id == shown.id:
                return device
        return make_removed_device(RESOURCE, shown)

    gpus = {device.row.id: device for device in (*rows, *supply.gpus) if is_gpu(device.row)}
    index = pod.annotations.get(_INDEX_ANNOTATION, "") if pod else ""
    if _INDEX.fullmatch(index):
        gpu = find_gpu(GpuName(fallback_id=None, gpu_index=int(index)), gpus)
        if gpu:
            return gpu
    if len(supply.gpus) == 1 and len(gpus) <= 1:
        return supply.gpus[0]  # The plugin needs no annotation to choose among one.
    return None
