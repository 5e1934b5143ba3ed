"""ResourceSlices with the attributes that the DRA drivers of NVIDIA, AMD and Intel publish."""

import uuid as uuids

from tests.support.nvml import MODEL, uuid

NVIDIA, AMD, INTEL = "gpu.nvidia.com", "gpu.amd.com", "gpu.intel.com"
XID = {"key": "gpu.nvidia.com/xid", "value": "74", "effect": "NoSchedule"}
_BUS_ID = "resource.kubernetes.io/pciBusID"


def entry(name, attributes, taints=()):
    typed = {key: {"string": text} for key, text in attributes.items()}
    return {"name": name, "attributes": typed, "taints": list(taints)}


def address(number):
    """Where the simulated NVML has this GPU."""
    return f"0000:{0x3B + number:02x}:00.0"


def nvidia_gpu(name, number, *taints):
    return entry(name, {"type": "gpu", "uuid": uuid(number), "productName": MODEL, _BUS_ID: address(number)}, taints)


def nvidia_vfio(number):
    made_up = str(uuids.uuid5(uuids.NAMESPACE_DNS, address(number)))
    attributes = {"type": "vfio", "uuid": made_up, "productName": "GH100 [H100 SXM5 80GB]", _BUS_ID: address(number)}
    return entry(f"gpu-vfio-{number}", attributes)


def nvidia_mig(name, number, profile, **more):
    attributes = {"type": "mig", "parentUUID": uuid(number), "profile": profile, "productName": MODEL}
    return entry(name, attributes | {_BUS_ID: address(number)} | more)


def amd_gpu(name, pci_address, **more):
    return entry(name, {"type": "amdgpu", "productName": "AMD_Instinct", _BUS_ID: pci_address} | more)


def amd_vfio(name, pci_address):
    return entry(name, {"type": "vfio", "pciAddr": pci_address})


def intel_gpu(pci_address, health):
    name = f"{pci_address}-0x46a6".replace(":", "-").replace(".", "-")
    return entry(name, {"model": "Iris Xe", "pciId": "0x46a6", "pciAddress": pci_address, "health": health})


def resource_slice(driver, node, entries, generation=1, written_at=None):
    pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node}-{driver}", "managedFields": [{"manager": driver, "time": written_at}]},
        "spec": {"driver": driver, "nodeName": node, "pool": pool, "devices": list(entries)},
    }
