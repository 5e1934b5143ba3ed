"""Works out whether a node has the CPU and memory for a pod, counting as the scheduler does.

Devices are left out, because the inventories know them better. This module does no I/O.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from devledger.api import names
from devledger.api.model import Json
from devledger.api.quantities import quantity

Amounts = Counter[str]
"""Quantities by resource name, in thousandths. Of two of them, `+` gives the sums and `|` gives the maximums."""


def _parse_amounts(quantities: Json | None) -> Amounts:
    amounts = Amounts()
    for resource, amount in (quantities or {}).items():
        if not names.is_extended_resource(resource):
            amounts[resource] = quantity(amount, 1000)
    return amounts


def _parse_requests(container_or_pod_spec: Json) -> Amounts:
    return _parse_amounts(container_or_pod_spec.get("resources", {}).get("requests"))


def compute_pod_requests(pod: Json) -> Amounts:
    """Returns the pod's effective requests: the most that it needs at any one time, plus its overhead."""
    spec = pod.get("spec", {})
    running = Amounts()
    peak = Amounts()
    for container in spec.get("initContainers", ()):
        requests = _parse_requests(container)
        peak |= running + requests
        if container.get("restartPolicy") == "Always":  # A sidecar keeps running beside the later containers.
            running += requests
    for container in spec.get("containers", ()):
        running += _parse_requests(container)
    peak |= running
    peak |= _parse_requests(spec)
    return peak + _parse_amounts(spec.get("overhead"))


class PodLoad(NamedTuple):
    """What one pod takes of its node."""

    priority: int
    requests: Amounts


class NodeCapacity(NamedTuple):
    allocatable: Amounts
    pods: list[PodLoad]

    def with_pods(self, more_pods: Sequence[PodLoad]) -> "NodeCapacity":
        return NodeCapacity(self.allocatable, [*self.pods, *more_pods])

    def find_shortages(self, requests: Amounts, *, preempting_below: int | None = None) -> list[str]:
        """Returns, sorted, the resources among `requests` of which the node has too little left.

        With `preempting_below`, the pods of a lower priority are assumed to be gone.
        """
        total = requests.copy()
        for pod in self.pods:
            if preempting_below is None or pod.priority >= preempting_below:
                total += pod.requests
        return sorted(resource for resource in requests if total[resource] > self.allocatable[resource])


def measure_node_capacity(node: Json, pods_on_node: Iterable[Json]) -> NodeCapacity:
    loads = []
    for pod in pods_on_node:
        if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed"):
            loads.append(PodLoad(pod["spec"].get("priority", 0), compute_pod_requests(pod)))
    allocatable = _parse_amounts(node.get("status", {}).get("allocatable"))
    return NodeCapacity(allocatable, loads)
