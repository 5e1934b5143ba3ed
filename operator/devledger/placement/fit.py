"""Whether a pod's own spec lets it onto a node: its selector, affinity and tolerations."""

from collections.abc import Mapping

from devledger.api.core import Node, NodeTerm, Pod, Taint, Toleration
from devledger.api.selectors import holds

_HOSTNAME = "kubernetes.io/hostname"


def admits(pod: Pod, node: Node) -> bool:
    return obstacle(pod, node.name, node) is None


def obstacle(pod: Pod, name: str, node: Node | None) -> str | None:
    """What keeps the pod off the node, to follow its name in a sentence. Without the Node, only its name is judged."""
    if pod.node_name and pod.node_name != name:
        return "is not the pod's nodeName"
    labels, partial = (node.labels, False) if node else ({_HOSTNAME: name}, True)
    if any(labels.get(key) != value for key, value in pod.node_selector.items() if key in labels or not partial):
        return "does not match the pod's nodeSelector"
    if pod.node_terms and not any(_matches(term, name, labels, partial) for term in pod.node_terms):
        return "does not match the pod's node affinity"
    return _repels(pod, node) if node else None


def _matches(term: NodeTerm, name: str, labels: Mapping[str, str], partial: bool) -> bool:
    known = (one for one in term.match_expressions if one.key in labels or not partial)
    return (
        bool(term.match_expressions or term.match_fields)
        and all(holds(one.operator, labels.get(one.key), one.values) for one in known)
        and all(one.key == "metadata.name" and holds(one.operator, name, one.values) for one in term.match_fields)
    )


def _repels(pod: Pod, node: Node) -> str | None:
    # A pod with a nodeName skips the scheduler, and the kubelet heeds only NoExecute.
    effects = ("NoExecute",) if pod.node_name else ("NoSchedule", "NoExecute")
    if node.unschedulable and not pod.node_name:
        cordon = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
        if not any(_tolerates(toleration, cordon) for toleration in pod.tolerations):
            return "is cordoned"
    for taint in node.taints:
        if taint.effect in effects and not any(_tolerates(toleration, taint) for toleration in pod.tolerations):
            return f"has the taint {taint.key}, which the pod does not tolerate"
    return None


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    return toleration.operator == "Exists" or toleration.value == taint.value
