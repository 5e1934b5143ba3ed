"""Edits a pinned pod at its creation. This module does no I/O.

The pod gets a label by which the operator watches it. Its limits on resources that are served through DRA move into an
annotation, and are replaced by a reference to a claim. Unless all of its devices come through that claim, it also gets
a scheduling gate.
"""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from devledger.api import names
from devledger.api.core import PIN_CLAIM, Pod, read_claimed_limits, with_limits, with_resources
from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.api.wording import format_short_list
from devledger.controller.pins import queues
from devledger.placement import hand_off
from devledger.placement.claims import check_claim_size, list_requests_by_container
from devledger.placement.decide import predict_placement
from devledger.placement.decision import Send
from devledger.placement.nodes import NodeView
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.resource_fit import RANKED_REASONS

_PINNED_LABELS = {names.PINNED_LABEL: "true"}
_MAX_CLAIM_NAME_PREFIX = 48


class ClaimChoice(NamedTuple):
    """Which of a pod's resources it gets through a claim."""

    claimed: frozenset[str] = frozenset()
    warning: str | None = None
    """Tells the pod's author that the choice rules out some nodes."""


def restore_original(obj: Json) -> Json:
    """Undoes the claim that `rewrite_pinned_pod` adds.

    A pod that was copied from an admitted one thus gets a claim of its own, and a forged annotation is only a limit.
    """

    def remove_claim(_container: str, resources: Json) -> Json:
        return resources | {"claims": _without_name(resources.get("claims"), PIN_CLAIM)}

    if limits := read_claimed_limits(obj):
        obj = with_limits(obj, limits)
        obj = with_resources(obj, remove_claim)
        obj["spec"]["resourceClaims"] = _without_name(obj["spec"]["resourceClaims"], PIN_CLAIM)
    annotations = dict(obj["metadata"].get("annotations") or {})
    annotations.pop(names.CLAIMED_ANNOTATION, None)
    return obj | {"metadata": obj["metadata"] | {"annotations": annotations}}


def _without_name(entries: list[Json] | None, name: str) -> list[Json]:
    return [entry for entry in entries or () if entry.get("name") != name]


class _Serving(NamedTuple):
    """How the nodes that a pod could go to serve the resources that it requests."""

    any_node_has_them: bool
    shared_by_memory: bool
    """Some node shares one of them by memory."""
    through_dra: frozenset[str]
    """Those that some node serves through DRA."""
    through_plugin: frozenset[str]
    """Those of which some node has devices behind a device plugin."""


def _survey_nodes(pod: Pod, nodes: Sequence[NodeView]) -> _Serving:
    requested = pod.resources
    any_node_has_them = False
    shared_by_memory = False
    through_dra = set()
    through_plugin = set()
    for view in nodes:
        if pod.node_name not in (None, view.name):
            continue
        for resource in requested & view.pools.keys():
            pool = view.pools[resource]
            any_node_has_them = True
            if pool.share_memory:
                shared_by_memory = True
            if pool.via_dra:
                through_dra.add(resource)
            elif pool.device_states or pool.unlisted:
                through_plugin.add(resource)
    return _Serving(any_node_has_them, shared_by_memory, frozenset(through_dra), frozenset(through_plugin))


def choose_claimed_resources(pod: Pod, pin: Pin, nodes: Sequence[NodeView]) -> ClaimChoice:
    """Chooses the resources that the pod gets through a claim. Raises `InputError` if the pod could never run.

    The choice cannot be changed once the pod exists. If only some nodes serve a resource through DRA, the pod follows
    the node on which it comes closest to running, unless Kueue would not admit it with a claim.
    """
    serving = _survey_nodes(pod, nodes)
    if pin.memory_mib and serving.any_node_has_them and not serving.shared_by_memory:
        raise InputError(
            f"annotation {names.MEMORY_ANNOTATION}: "
            f"no node shares {format_short_list(sorted(pod.resources))} by memory; "
            "the resource's spec needs `via: DRA` and `shareMemory: true`"
        )
    claimed = serving.through_dra
    if claimed and pod.node_name:
        raise InputError(
            f"{pod.node_name} serves {format_short_list(sorted(claimed))} through DRA. "
            "Only the scheduler fills a claim, so a pod with nodeName gets none; "
            "use a nodeSelector on kubernetes.io/hostname instead"
        )

    warning = None
    served_both_ways = serving.through_dra & serving.through_plugin
    if served_both_ways:
        usable_nodes = "those"
        fewer_claimed = claimed - served_both_ways
        if _is_better_off(pod, fewer_claimed, claimed, nodes):
            claimed = fewer_claimed
            usable_nodes = "the others"
        warning = (
            f"only some nodes serve {format_short_list(sorted(served_both_ways))} through DRA, "
            f"and this pinned pod can run only on {usable_nodes}"
        )

    if refusal := check_claim_size(pod, claimed) or queues.find_refusal(pod, claimed):
        raise InputError(refusal)
    return ClaimChoice(claimed, warning)


def _is_better_off(pod: Pod, fewer_claimed: frozenset[str], claimed: frozenset[str], nodes: Sequence[NodeView]) -> bool:
    """Whether the pod is more likely to run if it gets only `fewer_claimed` by a claim, and not all of `claimed`."""
    if queues.is_copied_into_kueue_workload(pod):
        return True
    return _rate_closeness_to_running(pod, fewer_claimed, nodes) > _rate_closeness_to_running(pod, claimed, nodes)


def _rate_closeness_to_running(pod: Pod, claimed: frozenset[str], nodes: Sequence[NodeView]) -> int:
    """Rates how close the pod would be to running if it got the `claimed` resources by a claim. Higher is closer."""
    admitted_pod = pod.replace(claimed=claimed, labels=pod.labels | _PINNED_LABELS)
    decision = predict_placement(admitted_pod, nodes)
    if isinstance(decision, Send):
        return len(RANKED_REASONS)
    if decision.reason in RANKED_REASONS:
        return RANKED_REASONS.index(decision.reason)
    return -1


def rewrite_pinned_pod(obj: Json, pod: Pod, claimed: Collection[str], claim_suffix: str) -> Json:
    """Returns the pod as it is to be stored. `pod` is the parsed `obj`, and `claim_suffix` makes the claim unique."""
    gates = _without_name(obj["spec"].get("schedulingGates"), names.SCHEDULING_GATE)
    gets_everything_by_claim = claimed and pod.resources.issubset(claimed)
    # A pod with a nodeName skips the scheduler, and the API server allows it no gate.
    if not pod.node_name and not gets_everything_by_claim:
        gates.append({"name": names.SCHEDULING_GATE})

    metadata = obj["metadata"] | {"labels": pod.labels | _PINNED_LABELS}
    spec = obj["spec"] | {"schedulingGates": gates}
    pin = read_pod_pin(pod)
    if pin and not pin.uses and not claimed and not pod.node_name:
        spec = hand_off.repeat_node_terms(spec)
    obj = obj | {"metadata": metadata, "spec": spec}
    if claimed:
        obj = _replace_limits_with_claim(obj, pod, claimed, claim_suffix)
    return obj


def _replace_limits_with_claim(obj: Json, pod: Pod, claimed: Collection[str], claim_suffix: str) -> Json:
    limits_by_container: dict[str, dict[str, int]] = {}
    for container, resource, count in pod.requests():
        if resource in claimed:
            limits_by_container.setdefault(container, {})[resource] = count
    annotations = pod.annotations | {names.CLAIMED_ANNOTATION: json.dumps(limits_by_container)}

    pod_name = pod.name or obj["metadata"].get("generateName", "")
    claim_name = f"{pod_name[:_MAX_CLAIM_NAME_PREFIX].rstrip('-.')}-pin-{claim_suffix}"
    requests_by_container = list_requests_by_container(pod, claimed)

    def edit_container(container: str, resources: Json) -> Json:
        if container not in requests_by_container:
            return resources
        edited = dict(resources)
        for key in ("limits", "requests"):
            edited[key] = {name: amount for name, amount in resources.get(key, {}).items() if name not in claimed}
        edited["claims"] = _build_container_claims(container, requests_by_container)
        return edited

    metadata = obj["metadata"] | {"annotations": annotations}
    spec = obj["spec"] | {"resourceClaims": [{"name": PIN_CLAIM, "resourceClaimName": claim_name}]}
    return with_resources(obj | {"metadata": metadata, "spec": spec}, edit_container)


def _build_container_claims(container: str, requests_by_container: dict[str, list[str]]) -> list[Json]:
    """Returns the container's `resources.claims`."""
    own_requests = requests_by_container[container]
    uses_entire_claim = all(set(requests) <= set(own_requests) for requests in requests_by_container.values())
    if uses_entire_claim:
        return [{"name": PIN_CLAIM}]

    def count_users(request: str) -> int:
        return sum(request in requests for requests in requests_by_container.values())

    # A container gets the environment variables of its last request. Those list only the devices that all users of
    # that request have, so the request with the fewest users must come last.
    most_shared_first = sorted(own_requests, key=count_users, reverse=True)
    return [{"name": PIN_CLAIM, "request": request} for request in most_shared_first]
