"""Finds the GPUs that are on the PCI bus although NVML does not list them.

A GPU that the driver fails to start is simply absent from NVML's answers. Without this comparison, a node that boots
with one dead GPU of four would show three healthy GPUs and nothing else.
"""

import functools
from collections.abc import Sequence

from devledger.api.status import Problem
from devledger.devices.device import HostDevice
from devledger.sources import numa
from devledger.sources.host import Host, describe_os_error
from devledger.sources.pci import bus
from devledger.sources.pci.bus import PciFunction
from devledger.sources.source import ScanContext

# VGA and 3D controllers. A card's audio and USB functions and an NVSwitch have other classes.
_GPU_CLASSES = ("0300", "0302")


def report_unlisted_gpus(host: Host, devices: Sequence[HostDevice]) -> list[Problem]:
    """Returns a problem for each GPU on the bus that is not among these devices."""
    gpu_addresses = [device.row.pci_bus_id for device in devices if device.row.type == "gpu"]
    try:
        functions = _find_gpus_meant_for_nvml(host)
    except OSError as error:
        message = f"the PCI bus cannot be searched for GPUs that NVML lacks: {describe_os_error(error)}"
        return [Problem(reason="DetectionFailed", message=message)]
    unlisted = [function for function in functions if function.address not in gpu_addresses]
    # A listed GPU that does not tell its address may be any of these.
    if len(unlisted) <= gpu_addresses.count(None):
        return []
    return [_describe_unlisted_gpu(function) for function in unlisted]


def _find_gpus_meant_for_nvml(host: Host) -> list[PciFunction]:
    """Leaves out SR-IOV virtual functions, and the GPUs that someone has given to another driver, such as vfio-pci."""
    gpu_addresses = _select_gpu_addresses(host, host.list_names(numa.PCI_DEVICES))
    scan = ScanContext(host)
    gpus = []
    for function in bus.read_functions(scan, gpu_addresses):
        if function.driver in ("nvidia", None) and not bus.find_physical_function(scan, function):
            gpus.append(function)
    return gpus


@functools.lru_cache(maxsize=1)
def _select_gpu_addresses(host: Host, addresses: frozenset[str]) -> tuple[str, ...]:
    """Picks NVIDIA's GPUs. A server has hundreds of functions, so they are read again only when one comes or goes."""
    gpu_addresses = []
    for function in bus.read_functions(ScanContext(host), addresses):
        if function.vendor_id == bus.NVIDIA_VENDOR_ID and function.class_code.startswith(_GPU_CLASSES):
            gpu_addresses.append(function.address)
    return tuple(gpu_addresses)


def _describe_unlisted_gpu(function: PciFunction) -> Problem:
    cause = "NVML does not list it" if function.driver else "no driver is bound to it"
    message = (
        f"the GPU at {function.address} ({function.vendor_id}:{function.device_id}) is on the PCI bus, but {cause};"
        " look for NVRM in the kernel's log, or bind the GPU to pci-stub if it is not meant to be used"
    )
    return Problem(reason="GpuNotListed", message=message)
