"""Builds and parses the pods that keep a device from another device plugin's pods. This module does no I/O."""

from enum import StrEnum
from typing import NamedTuple

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.controller.blocking.image import BlockerImage
from devledger.controller.device_classes import MANAGED_BY_LABEL
from devledger.controller.pins.stand_ins import STAND_IN

BARRIER_CLASS = "devledger-barrier"
"""The PriorityClass of barriers. It is just below that of blockers, and above any that a workload should have."""
CORDON_LABEL = f"{names.GROUP}/cordon-uid"
"""On a test pod, the UID of the cordon whose device it is to get."""
HAND_OVER_GATE = f"{names.GROUP}/hand-over"

NOTICE_SECONDS = 10
"""The grace period of a pod that keeps a device. In that time the operator puts up a barrier.

`sleep` is the first process of its container, so it ignores SIGTERM and stays for all of this time.
"""
_SLEEP = ["sleep", "2147483647"]


class Role(StrEnum):
    """The values of `names.BLOCKER_LABEL`."""

    BLOCKER = "blocker"
    """It sleeps on one replica of a device."""
    BARRIER = "barrier"
    """It never runs. While it is nominated to a node, no workload gets a device of its resource there."""
    TEST = "test"
    """It is to get the cordoned device."""


class BlockingPod(NamedTuple):
    """What the operator remembers of a pod with any of the roles."""

    name: str
    uid: str
    role: Role
    node: str
    """The node that it is meant for."""
    resources: frozenset[str]
    gated: bool = False
    nominated: bool = False
    bound: bool = False
    ending: bool = False
    """It is being deleted, or its containers have exited. It may still have its device."""
    ended: bool = False
    problem: str | None = None
    """Why the scheduler or the kubelet has refused it."""
    cordon_uid: str | None = None


def parse_blocking_pod(obj: Json) -> BlockingPod:
    pod = Pod.model_validate(obj)
    has_exited = bool(pod.statuses) and all(status.terminated for status in pod.statuses)
    problem = obj["status"].get("message") if pod.ended else None
    for condition in pod.conditions:
        if condition.type == "PodScheduled" and condition.reason == "Unschedulable":
            problem = condition.message
    return BlockingPod(
        name=pod.name,
        uid=pod.uid,
        role=Role(pod.labels[names.BLOCKER_LABEL]),
        node=pod.node_terms[0].match_fields[0].values[0],
        resources=frozenset(pod.resources),
        gated=bool(pod.gates),
        nominated=pod.nominated_node is not None,
        bound=pod.node_name is not None,
        ending=pod.deleted_at is not None or (has_exited and pod.restart_policy != "Always"),
        ended=pod.ended,
        problem=problem,
        cordon_uid=pod.labels.get(CORDON_LABEL),
    )


def build_node_affinity(node: str) -> Json:
    """A pod with `nodeName` would race with the pods that the scheduler sends, and the kubelet would fail the loser."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


def build_sleeping_container(name: str, image: BlockerImage, limits: Json) -> Json:
    security_context: Json = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if image.user is not None:
        security_context["runAsUser"] = image.user
    return {
        "name": name,
        "image": image.name,
        "imagePullPolicy": "IfNotPresent",
        "command": _SLEEP,
        # It must fit on a node that is full, so the zeros keep a LimitRange from adding requests.
        "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": limits},
        "securityContext": security_context,
    }


def build_blocker(node: str, resource: str, image: BlockerImage, owner: Json) -> Json:
    """A blocker asks for one replica, since a request for several may be spread over good devices too."""
    pod = _build_pod(Role.BLOCKER, node, {resource: "1"}, image, owner)
    pod["metadata"]["generateName"] = "devledger-blocker-"
    pod["metadata"]["annotations"] = {
        "kubernetes.io/description": f"Keeps a cordoned device of {resource} on {node} from other pods.",
        # With this annotation the pod does not keep Cluster Autoscaler from removing its node.
        "cluster-autoscaler.kubernetes.io/daemonset-pod": "true",
    }
    pod["spec"]["priorityClassName"] = names.BLOCKER_CLASS
    return pod


def build_barrier(name: str, node: str, resource: str, count: int, image: BlockerImage, owner: Json) -> Json:
    """A barrier is a stand-in, as the pins have them, that asks for all `count` replicas of the node."""
    pod = _build_pod(Role.BARRIER, node, {resource: str(count)}, image, owner)
    description = f"Keeps new pods from {resource} on {node} until a blocker pod can take a cordoned device."
    pod["metadata"] |= {"name": name, "annotations": {"kubernetes.io/description": description}}
    pod["spec"] |= {"priorityClassName": BARRIER_CLASS, "schedulingGates": [{"name": STAND_IN}]}
    return pod


def _build_pod(role: Role, node: str, limits: Json, image: BlockerImage, owner: Json) -> Json:
    metadata = {"labels": MANAGED_BY_LABEL | {names.BLOCKER_LABEL: role.value}, "ownerReferences": [owner]}
    spec = {
        "affinity": build_node_affinity(node),
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": NOTICE_SECONDS,
        "imagePullSecrets": [{"name": name} for name in image.pull_secrets],
        "containers": [build_sleeping_container(role.value, image, limits)],
    }
    return {"metadata": metadata, "spec": spec}
