"""Tells for which workload a pod's devices are kept while the pod is replaced, and which pods may take them over."""

from contextlib import suppress

from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.status import KeptDevices
from devledger.placement.pins import read_pod_pin

_STATEFUL_SET_PREFIX = "StatefulSet/"


def find_workload(pod: Pod) -> str | None:
    """Returns the pod's StatefulSet or Deployment as `KIND/NAME`, or None if it belongs to neither."""
    owner = pod.controller
    if owner is None:
        return None
    if owner.kind == "StatefulSet":
        return str(owner)
    template_hash = pod.labels.get("pod-template-hash")
    if owner.kind == "ReplicaSet" and template_hash:
        return f"Deployment/{owner.name.removesuffix(f'-{template_hash}')}"
    return None


def names_its_devices(pod: Pod) -> bool:
    """Whether the pod's pin has a `use` list. Any other pin can be satisfied by other devices after a restart."""
    with suppress(InputError):
        pin = read_pod_pin(pod)
        return bool(pin and pin.uses)
    return False


def identify_successors(namespace: str, workload: str, pod_name: str) -> str:
    """Returns a key that is equal for a pod and for the pods that may replace it.

    Any pod of a Deployment may replace any other. In a StatefulSet, only the pod of the same name does.
    """
    if workload.startswith(_STATEFUL_SET_PREFIX):
        return f"{namespace}/{workload}/{pod_name}"
    return f"{namespace}/{workload}"


def identify_pod(pod: Pod) -> str | None:
    """Returns the pod's key of `identify_successors`, or None if it belongs to no workload."""
    workload = find_workload(pod)
    return identify_successors(pod.namespace, workload, pod.name) if workload else None


def identify_keep(keep: KeptDevices) -> str:
    """Returns the key of `identify_successors` for the pods that the devices are kept for."""
    return identify_successors(keep.namespace, keep.workload, keep.pod)
