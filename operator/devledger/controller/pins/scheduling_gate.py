"""Builds the patch that lifts a pod's scheduling gate. This module does no I/O."""

from devledger.api import names
from devledger.api.core import NodeTerm, Pod
from devledger.api.model import Json
from devledger.placement import hand_off
from devledger.placement.decision import Release, Send


def is_gated(pod: Pod) -> bool:
    """Whether the pod has devledger's gate."""
    return any(gate.name == names.SCHEDULING_GATE for gate in pod.gates)


def build_lifting_patch(pod: Pod, decision: Send | Release) -> Json:
    """Builds one merge patch that adds the node affinity and removes the gate. It fails if the pod has changed."""
    other_gates = [gate.to_json() for gate in pod.gates if gate.name != names.SCHEDULING_GATE]
    spec: Json = {"schedulingGates": other_gates}
    if terms := _build_terms(pod, decision):
        required = {"nodeSelectorTerms": [term.to_json() for term in terms]}
        spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return {"metadata": {"resourceVersion": pod.resource_version}, "spec": spec}


def _build_terms(pod: Pod, decision: Send | Release) -> list[NodeTerm] | None:
    """Returns the pod's new node affinity, or None if it stays as it is."""
    if isinstance(decision, Send):
        return hand_off.build_terms_for_node(pod, decision.node)
    if decision.exclusion_label is None:
        return None
    if decision.hostnames:
        return hand_off.build_terms_for_hosts(pod, decision.exclusion_label, decision.hostnames)
    return hand_off.build_open_terms(pod, decision.exclusion_label)
