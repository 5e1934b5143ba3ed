"""Works out the stand-in pods that keep a workload's room on a node. This module does no I/O.

Only a nominated pod makes the scheduler leave a device plugin's device free, as `nominations` explains. But a
StatefulSet creates its next pod only once the old one is gone, and by then a pod that was waiting has taken the room.
So from the moment at which the old pod is deleted until its successor is nominated, a stand-in is nominated instead.

A stand-in is a pod in devledger's namespace with the old pod's requests and priority. It has a gate that nobody lifts,
so it never runs, and its image is never pulled.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from devledger.api import names
from devledger.api.model import Json
from devledger.api.status import InventoryStatus, KeptDevices, Via
from devledger.api.wording import format_short_list
from devledger.controller.device_classes import MANAGED_BY_LABEL
from devledger.controller.pins.keeps import WorkloadPod
from devledger.placement.workloads import identify_keep

STAND_IN = f"{names.GROUP}/stand-in"
"""The name of a stand-in's gate, and the key of its label."""


def name_stand_in(pod_uid: str) -> str:
    return names.build_hashed_name("stand-in", pod_uid)


def choose_stand_ins(
    keeps: Sequence[KeptDevices], status: InventoryStatus, successor_keys: Iterable[str]
) -> dict[str, list[KeptDevices]]:
    """Returns the name of each stand-in that the node needs, with the keeps of the pod that it stands for.

    `successor_keys` has the key of each pod for which the scheduler counts room on the node, and that has no keep yet.
    """
    dra_resources = {resource.name for resource in status.resources if resource.via is Via.DRA}
    keeps_by_uid: defaultdict[str, list[KeptDevices]] = defaultdict(list)
    for keep in keeps:
        if keep.until and keep.resource not in dra_resources:
            keeps_by_uid[keep.pod_uid].append(keep)

    successors = Counter(successor_keys)
    stand_ins = {}
    for uid, pod_keeps in keeps_by_uid.items():
        key = identify_keep(pod_keeps[0])
        if successors[key]:
            successors[key] -= 1
        else:
            stand_ins[name_stand_in(uid)] = pod_keeps
    return stand_ins


def build_stand_in(name: str, node: str, keeps: Sequence[KeptDevices], old_pod: WorkloadPod | None) -> Json:
    """`old_pod` is None if it has ended without notice. The stand-in then keeps no CPU or memory."""
    keep = keeps[0]
    device_counts = {kept.resource: str(len(kept.ids)) for kept in keeps}
    requests = {resource: f"{amount}m" for resource, amount in old_pod.requests.items()} if old_pod else {}
    container = {
        "name": "stand-in",
        "image": "devledger-stand-in",
        "imagePullPolicy": "Never",
        # The API server wants a limit for devices and for huge pages, and a namespace's policy may want the others.
        "resources": {"limits": requests | device_counts},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    spec = {
        "schedulingGates": [{"name": STAND_IN}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
    }
    if keep.priority_class:
        spec["priorityClassName"] = keep.priority_class
    if old_pod:
        spec["schedulerName"] = old_pod.scheduler_name  # A scheduler counts only the nominations of its own pods.

    description = f"Keeps {format_short_list(keep.ids)} on {node} for {keep.workload} in {keep.namespace}."
    metadata = {
        "name": name,
        "labels": MANAGED_BY_LABEL | {STAND_IN: "true"},
        "annotations": {"kubernetes.io/description": description},
    }
    return {"metadata": metadata, "spec": spec}
