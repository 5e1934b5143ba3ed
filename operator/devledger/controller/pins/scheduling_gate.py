"""Builds the patch that lifts a pod's scheduling gate, and says when it is safe to send. This module does no I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from devledger.api import names
from devledger.api.core import NodeTerm, Pod, Requirement
from devledger.api.model import Json
from devledger.placement.decision import Release, Send
from devledger.placement.demand import compute_demands
from devledger.placement.node_constraints import find_obstacle
from devledger.placement.nodes import NodeView


def is_gated(pod: Pod) -> bool:
    """Whether the pod has devledger's gate."""
    return any(gate.name == names.SCHEDULING_GATE for gate in pod.gates)


def build_lifting_patch(pod: Pod, decision: Send | Release) -> Json:
    """Builds one merge patch that adds the node affinity and removes the gate. It fails if the pod has changed."""
    if isinstance(decision, Send):
        requirements = [Requirement(key="metadata.name", operator="In", values=[decision.node])]
    else:
        # A requirement on a field takes only one value.
        requirements = [
            Requirement(key="metadata.name", operator="NotIn", values=[node]) for node in decision.avoid_nodes
        ]

    other_gates = [gate.to_json() for gate in pod.gates if gate.name != names.SCHEDULING_GATE]
    spec: Json = {"schedulingGates": other_gates}
    if requirements:
        terms = [term.to_json() for term in _narrow_terms(pod.node_terms, requirements)]
        node_affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        spec["affinity"] = {"nodeAffinity": node_affinity}
    return {"metadata": {"resourceVersion": pod.resource_version}, "spec": spec}


def _narrow_terms(terms: list[NodeTerm], requirements: list[Requirement]) -> list[NodeTerm]:
    """Adds the requirements to each term, because the API server lets a gated pod's affinity only be narrowed."""
    if not terms:
        return [NodeTerm(match_fields=requirements)]
    narrowed = []
    for term in terms:
        if term.match_expressions or term.match_fields:
            narrowed.append(term.replace(match_fields=term.match_fields + requirements))
        else:
            narrowed.append(term)  # An empty term matches no node, but would match one with a requirement added.
    return narrowed


def is_contested(send: Send, view: NodeView, rivals: Iterable[Pod], uids_with_devices: Collection[str]) -> bool:
    """Whether a pod without a reservation may yet take one of the devices that are reserved on the node.

    The scheduler only counts devices, so it may fill the node with rivals. The pinned pod would then be scheduled as
    soon as any other device became free, would get that device, and would have to be replaced.

    `uids_with_devices` are the pods that already have their devices or a reservation.
    """
    resources = {reservation.resource for reservation in send.reservations}
    needed = _count_reserved_replicas(view)
    for rival in rivals:
        if rival.uid in uids_with_devices or resources.isdisjoint(rival.resources):
            continue
        if rival.node_name == view.name:
            return True  # It may be getting its devices right now, from an agent that has not seen the reservation.
        if rival.node_name:
            continue
        requested = {demand.resource: demand.total for demand in compute_demands(rival)}
        if _has_enough_free(view, requested) and find_obstacle(rival, view.name, view.node) is None:
            needed.update(requested)
    return any(needed[resource] > view.count_free_replicas(resource) for resource in resources)


def _count_reserved_replicas(view: NodeView) -> Counter[str]:
    """Counts by resource. A device that is reserved for several containers of one pod counts once."""
    reserved = set()
    for reservation in view.reservations:
        for device_id in reservation.ids:
            reserved.add((reservation.pod_uid, reservation.resource, device_id))
    return Counter(resource for _, resource, _ in reserved)


def _has_enough_free(view: NodeView, requested: Mapping[str, int]) -> bool:
    for resource, count in requested.items():
        if resource in view.pools and count > view.count_free_replicas(resource):
            return False
    return True
