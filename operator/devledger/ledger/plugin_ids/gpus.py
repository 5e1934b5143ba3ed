"""The schemes of plugins for NVIDIA's GPUs, and the search for the GPU that they name."""

import re
from collections.abc import Mapping

from devledger.api.status import Health
from devledger.devices.device import HostDevice
from devledger.ledger.plugin_ids.scheme import GpuName, IdQuery, IdScheme

_TIME_SLICE = re.compile(r"(?P<device>.+)::[0-9]+")
_OLD_MIG_ID = re.compile(r"MIG-(?P<gpu>GPU-[^/]+)/(?P<gpu_instance>[0-9]{1,9})/(?P<compute_instance>[0-9]{1,9})")
_GPU_INDEX = re.compile(r"[0-9]{1,9}")
_GKE_ID = re.compile(r"(?P<device>(?P<gpu>nvidia(?P<minor>[0-9]{1,9}))(/gi(?P<instance>[0-9]{1,9}))?)(/vgpu[0-9]+)?")
# Under other names in the domain nvidia.com, the plugins for KubeVirt give the numbers of IOMMU groups.
_NVIDIA_RESOURCES = ("nvidia.com/gpu", "nvidia.com/gpu.shared")


def strip_time_slice(kubelet_id: str) -> str:
    """Removes the `::N` with which NVIDIA's plugin numbers the replicas of a shared GPU."""
    match = _TIME_SLICE.fullmatch(kubelet_id)
    return match["device"] if match else kubelet_id


class NvidiaScheme(IdScheme):
    """NVIDIA's device plugin gives a UUID or an index, with `::N` after it for a time slice."""

    def identify(self, query: IdQuery) -> GpuName | None:
        if any(path.startswith("/dev/vfio/") for path in query.container_paths):
            return None  # The device is passed through to a virtual machine, which this plugin does not do.
        base_id = query.base_id
        if match := _OLD_MIG_ID.fullmatch(base_id):
            instance = (int(match["gpu_instance"]), int(match["compute_instance"]))
            return GpuName(base_id, fallback_parent_id=match["gpu"], uuid=match["gpu"], instance=instance)
        if _GPU_INDEX.fullmatch(base_id) and self._is_gpu_resource(query.resource):
            return GpuName(fallback_id=None, gpu_index=int(base_id))
        if base_id.startswith(("GPU-", "MIG-")):
            return GpuName(base_id, uuid=base_id)
        return None

    def _is_gpu_resource(self, resource: str) -> bool:
        """Any plugin may number its devices, so a number is an index only in a resource that is known to have GPUs."""
        return resource in _NVIDIA_RESOURCES or resource in self.devices.gpu_resources


class GkeScheme(IdScheme):
    """GKE's device plugin gives a minor number: `nvidia0`, `nvidia0/gi7` with MIG, or `nvidia0/vgpu1` when shared."""

    def identify(self, query: IdQuery) -> GpuName | None:
        match = _GKE_ID.fullmatch(query.base_id)
        if match is None:
            return None
        minor = int(match["minor"])
        if not match["instance"]:
            return GpuName(match["device"], minor=minor)
        instance = (int(match["instance"]),)
        return GpuName(match["device"], fallback_parent_id=match["gpu"], minor=minor, instance=instance)


def find_gpu(name: GpuName, gpus: Mapping[str, HostDevice]) -> HostDevice | None:
    """Returns the GPU or MIG device of that name. `gpus` has both kinds, by device ID."""
    gpu = gpus.get(name.uuid) if name.uuid else _find_gpu_by_number(name, gpus)
    if gpu is None or not name.instance:
        return gpu
    for device in gpus.values():
        if device.row.parent == gpu.row.id and device.instance:
            # GKE's name has only the GPU instance, so compare as many numbers as the name has.
            compared = device.instance[: len(name.instance)]
            if compared == name.instance:
                return device
    return None


def _find_gpu_by_number(name: GpuName, gpus: Mapping[str, HostDevice]) -> HostDevice | None:
    physical_gpus = [gpu for gpu in gpus.values() if not gpu.row.parent]
    if name.gpu_index is None:
        matching = [gpu for gpu in physical_gpus if gpu.row.minor == name.minor]
    else:
        matching = [gpu for gpu in physical_gpus if gpu.row.index == name.gpu_index]
    # A lost GPU is remembered under numbers that a working one may have taken since, so a healthy one is preferred.
    return min(matching, key=lambda gpu: gpu.row.health != Health.HEALTHY, default=None)
