"""Checks a pod against the other pods, as the scheduler does: host ports, pod affinity and topology spread.

The operator needs this before a step that it cannot undo: tying a pod to a node, or evicting others for it. Namespaces'
labels are not read, so a `namespaceSelector` is taken in the way that forbids the most. This module does no I/O, and
takes pods as the API server sends them.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from devledger.api.core import Node, Pod
from devledger.api.model import Json
from devledger.api.selectors import has_labels, meets_requirement
from devledger.placement import hand_off
from devledger.placement.node_constraints import find_obstacle

_ANY_ADDRESS = "0.0.0.0"


class PeerQuery(NamedTuple):
    """A list of pods that a check needs. It may yield more pods than the check selects."""

    namespace: str | None
    labels: str


def matches_selector(selector: Json | None, pod: Json) -> bool:
    """An absent selector matches no pod, and an empty one matches all."""
    if selector is None:
        return False
    labels = pod["metadata"].get("labels", {})
    for requirement in selector.get("matchExpressions", ()):
        if not meets_requirement(
            requirement["operator"], labels.get(requirement["key"]), requirement.get("values", ())
        ):
            return False
    return has_labels(labels, selector.get("matchLabels", {}))


def _list_required_terms(pod: Json, kind: str) -> list[Json]:
    affinity = pod.get("spec", {}).get("affinity", {}).get(kind, {})
    return list(affinity.get("requiredDuringSchedulingIgnoredDuringExecution", ()))


def _list_hard_spreads(pod: Json) -> list[Json]:
    constraints = pod.get("spec", {}).get("topologySpreadConstraints", ())
    return [constraint for constraint in constraints if constraint["whenUnsatisfiable"] == "DoNotSchedule"]


def has_rules(pod: Json) -> bool:
    """Whether the pod itself asks for anything that `find_conflict` checks."""
    return bool(list_peer_queries(pod)) or any(_list_host_ports(pod))


def list_staying(pods: Iterable[Json]) -> list[Json]:
    """Returns, once each, the pods that have a node, and have neither ended nor been deleted."""
    staying = {}
    for pod in pods:
        has_ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
        if pod["spec"].get("nodeName") and not has_ended and not pod["metadata"].get("deletionTimestamp"):
            staying[pod["metadata"]["uid"]] = pod
    return list(staying.values())


def list_peer_queries(pod: Json) -> set[PeerQuery]:
    """Returns the lists of pods, beyond those of the node, that `find_conflict` needs for this pod."""
    terms = _list_required_terms(pod, "podAffinity") + _list_required_terms(pod, "podAntiAffinity")
    queries = set()
    for term in terms + _list_hard_spreads(pod):
        wanted_labels = term.get("labelSelector", {}).get("matchLabels", {})
        labels = ",".join(f"{key}={value}" for key, value in wanted_labels.items())
        if "namespaceSelector" in term:
            queries.add(PeerQuery(None, labels))
        else:
            for namespace in term.get("namespaces") or [pod["metadata"]["namespace"]]:
                queries.add(PeerQuery(namespace, labels))
    return queries


def find_conflict(
    pod: Json, node: Node, others: Sequence[Json], nodes: Mapping[str, Node], suitable_nodes: Container[str]
) -> str | None:
    """Returns what keeps the pod off the node, in words that follow the node's name.

    `others` are the pods that stay on the node, and those of `list_peer_queries`. The pod is spread only over the
    `suitable_nodes`, which have devices that its pin allows.
    """
    others = [other for other in others if other["spec"].get("nodeName") in nodes]
    for other in others:
        if other["spec"]["nodeName"] == node.name and _share_host_port(pod, other):
            return "has one of the pod's host ports in use"
        for term in _list_required_terms(other, "podAntiAffinity"):
            if _may_select(term, other, pod) and _is_in_domain(other, term["topologyKey"], node, nodes):
                return "is ruled out by another pod's anti-affinity"
        for term in _list_required_terms(pod, "podAntiAffinity"):
            if _may_select(term, pod, other) and _is_in_domain(other, term["topologyKey"], node, nodes):
                return "does not match the pod's anti-affinity"

    if not _has_partners(pod, node, others, nodes):
        return "does not match the pod's pod affinity"
    for constraint in _list_hard_spreads(pod):
        suitable = {name: candidate for name, candidate in nodes.items() if name in suitable_nodes}
        if _exceeds_skew(constraint, pod, node, others, suitable):
            return "does not match the pod's topology spread constraints"
    return None


def _is_in_domain(other: Json, topology_key: str, node: Node, nodes: Mapping[str, Node]) -> bool:
    """Whether `other` runs on a node that has the same value of this label as `node`."""
    domain = node.labels.get(topology_key)
    return domain is not None and nodes[other["spec"]["nodeName"]].labels.get(topology_key) == domain


def _has_partners(pod: Json, node: Node, others: Sequence[Json], nodes: Mapping[str, Node]) -> bool:
    """Checks the pod's affinity. Only pods that match all its terms count, and the first of a group needs no other."""
    terms = _list_required_terms(pod, "podAffinity")

    def is_partner(other: Json) -> bool:
        return all(_surely_selects(term, pod, other) for term in terms)

    partners = list(filter(is_partner, others))
    if not partners:
        return is_partner(pod) and all(term["topologyKey"] in node.labels for term in terms)

    def has_partner_nearby(term: Json) -> bool:
        return any(_is_in_domain(partner, term["topologyKey"], node, nodes) for partner in partners)

    return all(map(has_partner_nearby, terms))


def _list_host_ports(pod: Json) -> Iterator[tuple[int, str, str]]:
    spec = pod.get("spec", {})
    sidecars = [container for container in spec.get("initContainers", ()) if container.get("restartPolicy") == "Always"]
    for container in sidecars + spec.get("containers", []):
        for port in container.get("ports", ()):
            if port.get("hostPort"):
                yield port["hostPort"], port.get("protocol", "TCP"), port.get("hostIP") or _ANY_ADDRESS


def _share_host_port(pod: Json, other: Json) -> bool:
    for port, protocol, address in _list_host_ports(pod):
        for other_port, other_protocol, other_address in _list_host_ports(other):
            addresses_overlap = address == other_address or _ANY_ADDRESS in (address, other_address)
            if (port, protocol) == (other_port, other_protocol) and addresses_overlap:
                return True
    return False


def _surely_selects(term: Json, owner: Json, other: Json) -> bool:
    """Whether an affinity term of `owner` selects `other`, whatever the labels of its namespace."""
    namespaces = term.get("namespaces", ())
    if not namespaces and "namespaceSelector" not in term:
        namespaces = [owner["metadata"]["namespace"]]
    is_in_namespaces = term.get("namespaceSelector") == {} or other["metadata"]["namespace"] in namespaces
    return is_in_namespaces and matches_selector(term.get("labelSelector"), other)


def _may_select(term: Json, owner: Json, other: Json) -> bool:
    if "namespaceSelector" in term:
        return matches_selector(term.get("labelSelector"), other)
    return _surely_selects(term, owner, other)


def _exceeds_skew(constraint: Json, pod: Json, node: Node, others: Sequence[Json], nodes: Mapping[str, Node]) -> bool:
    key = constraint["topologyKey"]
    if key not in node.labels:
        return True
    parsed = hand_off.without_label_requirements(Pod.model_validate(pod))
    if constraint.get("nodeAffinityPolicy") == "Ignore":
        parsed = parsed.replace(node_selector={}, node_terms=[])

    domain_by_node = {}
    for name, candidate in nodes.items():
        if constraint.get("nodeTaintsPolicy") != "Honor":
            candidate = candidate.replace(taints=[], unschedulable=False)
        if key in candidate.labels and not find_obstacle(parsed, name, candidate):
            domain_by_node[name] = candidate.labels[key]

    counts = Counter(dict.fromkeys(domain_by_node.values(), 0))
    for other in others:
        domain = domain_by_node.get(other["spec"]["nodeName"])
        if domain is not None and _surely_selects(constraint, pod, other):
            counts[domain] += 1
    fewest = min(counts.values()) if len(counts) >= constraint.get("minDomains", 1) else 0
    with_pod = counts[node.labels[key]] + matches_selector(constraint.get("labelSelector"), pod)
    return bool(with_pod - fewest > constraint["maxSkew"])
