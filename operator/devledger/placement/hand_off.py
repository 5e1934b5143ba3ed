"""Builds and reads the node affinity with which a pinned pod is handed off to its scheduler.

A pod's affinity cannot change once its gate is lifted, but the labels of nodes can. So the affinity refers to two
labels, and has the same small size in any fleet:

    excluded.devledger.io/HASH does not exist    HASH stands for the pin. The operator puts this label on each node
                                                 where the pod could get a wrong device. A node that an autoscaler
                                                 considers adding does not have it.
    or invited.devledger.io/UID exists           The operator puts this label on one such node once it has reserved
                                                 devices there for the pod with this UID.

A pod with a `use` list can run only on nodes that are known already, so its affinity names them, and it gets no
invitations.
"""

from collections.abc import Sequence

from devledger.api import names
from devledger.api.core import NodeTerm, Pod, Requirement
from devledger.api.model import Json
from devledger.placement.node_constraints import HOSTNAME_LABEL

LABEL_PREFIXES = (names.EXCLUDED_LABEL_PREFIX, names.INVITED_LABEL_PREFIX)


def build_invitation_label(pod_uid: str) -> str:
    return names.INVITED_LABEL_PREFIX + pod_uid


def repeat_node_terms(pod_spec: Json) -> Json:
    """Returns the spec of a new pod with its required node affinity twice over, which allows the same nodes.

    The API server lets a gated pod's terms be narrowed, but lets none be added. The second half is for the invitation.
    """
    affinity = pod_spec.get("affinity") or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    required = node_affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    terms = required.get("nodeSelectorTerms")
    if not terms or _is_repeated(terms):
        return pod_spec
    node_affinity = node_affinity | {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms * 2}}
    return pod_spec | {"affinity": affinity | {"nodeAffinity": node_affinity}}


def _is_repeated(terms: Sequence[object]) -> bool:
    middle = len(terms) // 2
    return terms[:middle] == terms[middle:]


def has_room_for_invitation(pod: Pod) -> bool:
    """Whether `build_open_terms` can be applied to the gated pod."""
    return _is_repeated(pod.node_terms)


def build_open_terms(pod: Pod, exclusion_label: str) -> list[NodeTerm]:
    """Returns the pod's terms, narrowed to the nodes that do not exclude it and those that invite it."""
    own_terms = pod.node_terms[: len(pod.node_terms) // 2]
    invited = NodeTerm(match_expressions=[Requirement(key=build_invitation_label(pod.uid), operator="Exists")])
    return _narrow_terms(own_terms, _build_exclusion_term(exclusion_label)) + _narrow_terms(own_terms, invited)


def build_terms_for_hosts(pod: Pod, exclusion_label: str, hostnames: Sequence[str]) -> list[NodeTerm]:
    """Returns the pod's terms, narrowed to these hosts for as long as they do not exclude it."""
    listed = Requirement(key=HOSTNAME_LABEL, operator="In", values=list(hostnames))
    not_excluded = _build_exclusion_term(exclusion_label).match_expressions
    return _narrow_terms(pod.node_terms, NodeTerm(match_expressions=[listed, *not_excluded]))


def build_terms_for_node(pod: Pod, node: str) -> list[NodeTerm]:
    """Returns the pod's terms, narrowed to one node. This is no hand-off: it is for a pod that is steered there."""
    named = Requirement(key="metadata.name", operator="In", values=[node])
    return _narrow_terms(pod.node_terms, NodeTerm(match_fields=[named]))


def _build_exclusion_term(exclusion_label: str) -> NodeTerm:
    return NodeTerm(match_expressions=[Requirement(key=exclusion_label, operator="DoesNotExist")])


def _narrow_terms(terms: Sequence[NodeTerm], addition: NodeTerm) -> list[NodeTerm]:
    """Adds the requirements of `addition` to each term."""
    if not terms:
        return [addition]
    narrowed = []
    for term in terms:
        if term.match_expressions or term.match_fields:
            expressions = term.match_expressions + addition.match_expressions
            fields = term.match_fields + addition.match_fields
            narrowed.append(NodeTerm(match_expressions=expressions, match_fields=fields))
        else:
            narrowed.append(term)  # An empty term matches no node, but would match one with a requirement added.
    return narrowed


def is_handed_off(pod: Pod) -> bool:
    return refers_to_label(pod, names.EXCLUDED_LABEL_PREFIX)


def can_be_invited(pod: Pod) -> bool:
    """Whether the pod is handed off, and can still be steered to a node that excludes others with its pin."""
    return refers_to_label(pod, build_invitation_label(pod.uid))


def refers_to_label(pod: Pod, key_prefix: str) -> bool:
    if any(gate.name == names.SCHEDULING_GATE for gate in pod.gates):
        return False  # Its author has copied the affinity from another pod.
    for term in pod.node_terms:
        if any(requirement.key.startswith(key_prefix) for requirement in term.match_expressions):
            return True
    return False


def is_beyond_its_scheduler(pod: Pod) -> bool:
    """Whether the pod's scheduler has found no node for it, and is making room for it on none."""
    if pod.nominated_node:
        return False
    return any(condition.type == "PodScheduled" and condition.reason == "Unschedulable" for condition in pod.conditions)


def without_label_requirements(pod: Pod) -> Pod:
    """Returns a pod that was handed off as it is apart from the two labels. Placement knows what they stand for."""
    if not is_handed_off(pod):
        return pod
    terms = []
    for term in pod.node_terms:
        kept = [entry for entry in term.match_expressions if not entry.key.startswith(LABEL_PREFIXES)]
        if term.match_expressions and not kept and not term.match_fields:
            return pod.replace(node_terms=[])  # The pod's author wrote no terms.
        terms.append(term.replace(match_expressions=kept))
    return pod.replace(node_terms=terms)
