"""Finds the device nodes of a GPU or a MIG device."""

from collections.abc import Mapping
from typing import NamedTuple

from devledger.devices.device import HostDevice
from devledger.sources.host import ResolvedFile
from devledger.sources.nvidia.driver import GPU_OPERATOR_ROOT
from devledger.sources.source import ScanContext

MIG_MINORS_FILE = "/proc/driver/nvidia-caps/mig-minors"


class DriverNode(NamedTuple):
    root: str
    """The driver root whose /dev has the node. It is empty for the host's own /dev."""
    file: ResolvedFile


def find_driver_node(scan: ScanContext, path: str) -> DriverNode | None:
    """Looks for a node on the host and then below each driver root, since a driver container has its own /dev."""
    configured_roots = [root.rstrip("/") for root in scan.host.driver_roots]
    for root in ("", *configured_roots, GPU_OPERATOR_ROOT):
        if file := scan.host.find_or_none(root + path):
            return DriverNode(root, file)
    return None


def list_mig_capability_nodes(scan: ScanContext, gpu: HostDevice, device: HostDevice) -> list[str]:
    """Returns the nodes of a MIG device's GPU instance and compute instance, or none if either is unknown."""
    if device.instance is None:
        return []
    gpu_instance, compute_instance = device.instance
    minors = scan.remember(_read_mig_minors)
    gpu_instance_name = f"gpu{gpu.row.minor}/gi{gpu_instance}"
    paths = []
    for capability in (f"{gpu_instance_name}/access", f"{gpu_instance_name}/ci{compute_instance}/access"):
        if capability not in minors:
            return []
        paths.append(f"/dev/nvidia-caps/nvidia-cap{minors[capability]}")
    return paths


def _read_mig_minors(scan: ScanContext) -> Mapping[str, str]:
    """Returns the minor number of each MIG capability, such as `gpu0/gi1/access`."""
    minors = {}
    for line in (scan.host.read_document(MIG_MINORS_FILE) or "").splitlines():
        match line.split():
            case [capability, minor] if minor.isdecimal():
                minors[capability] = minor
    return minors
