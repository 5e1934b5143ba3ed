"""Checks whether a pod's own spec allows a node: its nodeName, node selector, node affinity and tolerations."""

from collections.abc import Mapping

from devledger.api.core import Node, NodeTerm, Pod, Taint, Toleration
from devledger.api.selectors import meets_requirement

HOSTNAME_LABEL = "kubernetes.io/hostname"


def find_obstacle(pod: Pod, node_name: str, node: Node | None) -> str | None:
    """Returns what keeps the pod off the node, in words that follow the node's name in a sentence.

    Without the Node object, only the node's name is checked, and requirements on other labels are assumed to hold.
    """
    if pod.node_name and pod.node_name != node_name:
        return "is not the pod's nodeName"

    labels_complete = node is not None
    labels = node.labels if node else {HOSTNAME_LABEL: node_name}
    for key, value in pod.node_selector.items():
        if (labels_complete or key in labels) and labels.get(key) != value:
            return "does not match the pod's nodeSelector"
    if pod.node_terms and not any(_matches_term(term, node_name, labels, labels_complete) for term in pod.node_terms):
        return "does not match the pod's node affinity"

    if node is None:
        return None
    return _find_taint_obstacle(pod, node)


def weigh_preferences(pod: Pod, node_name: str, node: Node | None) -> int:
    """Returns the sum of the weights of those terms of the pod's preferred node affinity that the node matches."""
    labels = node.labels if node else {HOSTNAME_LABEL: node_name}
    weight = 0
    for term in pod.preferred_terms:
        if _matches_term(term.preference, node_name, labels, labels_complete=True):
            weight += term.weight
    return weight


def _matches_term(term: NodeTerm, node_name: str, labels: Mapping[str, str], labels_complete: bool) -> bool:
    if not term.match_expressions and not term.match_fields:
        return False  # In Kubernetes, an empty term matches no node.
    for requirement in term.match_expressions:
        can_be_checked = labels_complete or requirement.key in labels
        if can_be_checked and not meets_requirement(
            requirement.operator, labels.get(requirement.key), requirement.values
        ):
            return False
    for requirement in term.match_fields:
        if requirement.key != "metadata.name" or not meets_requirement(
            requirement.operator, node_name, requirement.values
        ):
            return False
    return True


def _find_taint_obstacle(pod: Pod, node: Node) -> str | None:
    # A pod with a nodeName skips the scheduler, and the kubelet enforces only NoExecute.
    enforced_effects = ("NoExecute",) if pod.node_name else ("NoSchedule", "NoExecute")
    if node.unschedulable and not pod.node_name:
        cordon_taint = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
        if not _tolerates(pod, cordon_taint):
            return "is cordoned"
    for taint in node.taints:
        if taint.effect in enforced_effects and not _tolerates(pod, taint):
            return f"has the taint {taint.key}, which the pod does not tolerate"
    return None


def _tolerates(pod: Pod, taint: Taint) -> bool:
    return any(_matches_taint(toleration, taint) for toleration in pod.tolerations)


def _matches_taint(toleration: Toleration, taint: Taint) -> bool:
    # An empty effect or key matches any.
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    return toleration.operator == "Exists" or toleration.value == taint.value
