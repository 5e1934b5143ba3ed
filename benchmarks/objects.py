"""Generated objects, about as large as those of a real cluster of 8-GPU machines."""

import hashlib
import uuid

from benchmarks.bare import Json
from devledger.api import names
from devledger.api.model import format_lease_time_now, format_time, now
from devledger.api.status import InventoryStatus
from devledger.controller.inventories.plan import build_status_patch
from devledger.reactions.facts import NodeFacts
from devledger.sandbox.image import IMAGE

GPU = "nvidia.com/gpu"
GPUS_A_NODE = 8
_MODEL = "NVIDIA H100 80GB HBM3"
_IMAGES_A_NODE = 12
_ATTRIBUTES = {
    "memoryMiB": 81559,
    "powerLimitW": 700,
    "bar1MiB": 131072,
    "pciBandwidthMBps": 63008,
    "coresClockMHz": 1980,
    "memoryClockMHz": 2619,
    "displayState": "Disabled",
    "persistenceMode": "Enabled",
    "driverVersion": "570.86.15",
    "migMode": "Disabled",
}
_GPU_LABELS = {
    "cuda.driver-version.full": "570.86.15",
    "cuda.runtime-version.full": "12.8",
    "gpu.compute.major": "9",
    "gpu.compute.minor": "0",
    "gpu.count": "8",
    "gpu.family": "hopper",
    "gpu.memory": "81559",
    "gpu.present": "true",
    "gpu.product": "NVIDIA-H100-80GB-HBM3",
    "gpu.replicas": "1",
    "mig.capable": "true",
    "mig.strategy": "single",
}


def _hex(seed: str) -> str:
    return hashlib.sha256(seed.encode()).hexdigest()


def node_conditions() -> list[Json]:
    states = {"MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False", "Ready": "True"}
    times = {"lastHeartbeatTime": format_time(now()), "lastTransitionTime": "2025-01-01T00:00:00Z"}
    return [{"type": kind, "status": state, "reason": "KubeletReport", **times} for kind, state in states.items()]


def node(name: str) -> Json:
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    labels |= {"topology.kubernetes.io/region": "north", "topology.kubernetes.io/zone": "north-1"}
    capacity = {"cpu": "192", "memory": "2Ti", "ephemeral-storage": "7Ti", "pods": "110", GPU: str(GPUS_A_NODE)}
    images = [f"example.com/images/image-{number}" for number in range(_IMAGES_A_NODE)]
    return {
        "metadata": {"name": name, "labels": labels | {f"nvidia.com/{key}": text for key, text in _GPU_LABELS.items()}},
        "status": {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": node_conditions(),
            "addresses": [{"type": "Hostname", "address": name}],
            "nodeInfo": {"machineID": _hex(name)[:32], "kubeletVersion": "v1.34.3", "operatingSystem": "linux"},
            "images": [
                {"names": [f"{each}@sha256:{_hex(each)}", f"{each}:1.0"], "sizeBytes": 10**9} for each in images
            ],
        },
    }


def pod(name: str, node_name: str | None, command: str = "sleep inf") -> Json:
    container = {
        "name": "main",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": command.split(),
        "resources": {"limits": {GPU: "1"}},
    }
    return {
        "metadata": {"name": name, "labels": {"app": "training"}},
        "spec": {
            "nodeName": node_name,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        },
    }


def gpu_row(node_name: str, index: int) -> Json:
    digest = _hex(f"{node_name}/{index}")
    return {
        "id": f"GPU-{uuid.UUID(digest[:32])}",
        "source": "nvml",
        "resource": GPU,
        "vendor": "nvidia",
        "type": "gpu",
        "model": _MODEL,
        "serial": str(int(digest[32:], 16))[:13],
        "index": index,
        "minor": index,
        "health": "Healthy",
        "paths": [f"/dev/nvidia{index}"],
        "pciBusID": f"0000:{0x3B + index:02x}:00.0",
        "numaNode": index // 4,
        "attributes": _ATTRIBUTES,
    }


def holding(assignments: list[Json]) -> Json:
    """The fields of an inventory's status that an agent writes when the holders change."""
    used = sum("endedAt" not in each for each in assignments)
    return {
        "summary": {"devices": GPUS_A_NODE, "healthy": GPUS_A_NODE, "inUse": used, "ignored": 0},
        "resources": [{"name": GPU, "servedBy": "Other", "capacity": GPUS_A_NODE, "allocated": used}],
        "assignments": assignments,
    }


def inventory(name: str) -> Json:
    return {"apiVersion": names.API_VERSION, "kind": "DeviceInventory", "metadata": {"name": name}}


def inventory_status(name: str, assignments: list[Json]) -> Json:
    status = holding(assignments) | {
        "observedGeneration": 1,
        "fingerprint": _hex(name)[:12],
        "sources": [{"name": each, "state": "Ready"} for each in ("paths", "nvml", "checkpoint", "podResources")],
        "groups": [{"vendor": "nvidia", "type": "gpu", "model": _MODEL, "count": GPUS_A_NODE, "healthy": GPUS_A_NODE}],
        "devices": [gpu_row(name, index) for index in range(GPUS_A_NODE)],
    }
    return status | build_status_patch(NodeFacts(name, "", InventoryStatus.model_validate(status), None), 1, now())


def lease(node_object: Json) -> Json:
    name, uid = node_object["metadata"]["name"], node_object["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}
    return {
        "metadata": {"name": names.AGENT_LEASE_PREFIX + name, "ownerReferences": [owner]},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": 180, **renewal()},
    }


def renewal() -> Json:
    return {"renewTime": format_lease_time_now()}
