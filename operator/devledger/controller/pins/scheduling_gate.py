"""Builds the patch that lifts a pod's scheduling gate. This module does no I/O."""

from devledger.api import names
from devledger.api.core import NodeTerm, Pod, Requirement
from devledger.api.model import Json
from devledger.placement.decision import Release, Send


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
