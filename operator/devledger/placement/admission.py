"""Finds the pods whose pin could never be kept. It is better to refuse them at creation than to leave them waiting."""

import json
from collections.abc import Sequence

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.wording import format_short_list
from devledger.placement import selector_keys
from devledger.placement.directory import Directory
from devledger.placement.nodes import NodeView, build_node_view
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.spelling import find_unknown_keys

_CEL_UUID = "device.attributes[device.driver].uuid"


def find_refusal(pod: Pod, inventory: DeviceInventory | None) -> str | None:
    """Returns why the pod must not be created, or None. `inventory` is that of the pod's `nodeName`, if it has one."""
    try:
        pin = read_pod_pin(pod)
    except InputError as error:
        return str(error)
    if pin is None:
        return None
    if pod.written_claims:
        return describe_conflict_with_own_claims(pin)
    if not pod.node_name:
        return None

    # A pod with a nodeName cannot be gated, so it cannot wait and say why. Only the node's agent can keep its pin.
    if pin.uses and not pod.resources:
        return f"{pin.uses[0].annotation} is set, but the pod asks for no device"
    if unsteerable := _find_unsteerable_resources(pod, pin, inventory):
        return (
            f"devledger does not serve {format_short_list(unsteerable)} on {pod.node_name}, "
            "so it cannot keep the pin of a pod with nodeName; "
            "use a nodeSelector on kubernetes.io/hostname instead"
        )
    return None


def find_refusal_in_fleet(pod: Pod, nodes: Sequence[NodeView]) -> str | None:
    """Returns a reason to refuse the pod that shows only beside all `nodes` of the cluster, or None."""
    for unknown_key in selector_keys.find_unknown_keys(pod, read_pod_pin(pod) or Pin(), nodes):
        if unknown_key.is_refused:
            return unknown_key.message
    return None


def list_warnings(pod: Pod, nodes: Sequence[NodeView] | None) -> list[str]:
    """Returns a warning for each likely mistake in a pod that is not refused.

    `nodes` must be all nodes of the cluster. If it is None, the IDs and keys in the pin are not checked.
    """
    messages = []
    pin_words = ", ".join(key.removeprefix(f"{names.GROUP}/") for key in names.PIN_ANNOTATIONS)
    for key in find_unknown_keys(pod.annotations):
        messages.append(f"annotation {key} is unknown and has no effect; the pins are {pin_words}")

    pin = read_pod_pin(pod)
    if pin and pin.avoid and nodes is not None:
        unknown = Directory(pin.avoid, nodes).find_unknown(pin.avoid)
        if unknown:
            messages.append(
                f"the pod avoids {format_short_list(unknown)}, which no node has; compare with `devledger devices`"
            )
    if pin and nodes is not None:
        messages += [unknown_key.message for unknown_key in selector_keys.find_unknown_keys(pod, pin, nodes)]
    return messages


def _find_unsteerable_resources(pod: Pod, pin: Pin, inventory: DeviceInventory | None) -> list[str]:
    """Returns the resources that the pin applies to, but that devledger does not serve on the pod's node."""
    if inventory is None:
        return sorted(pod.resources)
    view = build_node_view(inventory, None)
    served = {resource for resource, pool in view.pools.items() if pool.served}
    not_served = pod.resources - served
    if not_served == pod.resources or pin.exclusive or pin.together:
        return sorted(not_served)

    constrained: set[str] = set()
    for resources in Directory(pin.entries, [view]).resources_by_entry.values():
        constrained.update(resources)
    for annotation in pin.selector_annotations:
        constrained.update(annotation.find_affected_resources(pod.resources))
    return sorted(not_served & constrained)


def describe_conflict_with_own_claims(pin: Pin) -> str:
    """Tells the author of a pod with both a pin and `resourceClaims` how to say the same in the claim."""
    problem = "devledger cannot keep a pin on a pod with resourceClaims; remove the annotations"
    if pin.selector_annotations or pin.together or pin.memory_mib:
        return f"{problem} and use the claim's selectors, constraints and capacity, or ask with a limit instead"

    conditions = [f"{_CEL_UUID} in {_format_cel_list(use_list.entries)}" for use_list in pin.uses]
    if pin.avoid:
        conditions.append(f"!({_CEL_UUID} in {_format_cel_list(pin.avoid)})")
    if not conditions:
        return f"{problem}, since a claim already has its devices to itself"
    return f"{problem} and give the claim's request this in selectors[].cel.expression: {' && '.join(conditions)}"


def _format_cel_list(entries: frozenset[str]) -> str:
    # A JSON list of strings is valid CEL too, and has its quotes and backslashes escaped.
    return json.dumps(sorted(entries), ensure_ascii=False)
