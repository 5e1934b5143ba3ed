"""Expresses a pinned pod's limits as a ResourceClaim, so that the stock scheduler keeps the pin.

A claim has one request for each device that the pod holds, that is, for each slot of `demand`. That lets containers
have some devices in common. It also lets a constraint tell any two devices apart, which Kubernetes 1.34 cannot do
within one request.

There are two kinds of claim:

- Usually the pin becomes CEL selectors and constraints, and the scheduler chooses the node and the devices.
- If those cannot express the pin, the claim names the exact devices that placement has chosen.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from devledger.api import limits
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.api.reasons import Waiting
from devledger.devices import dra
from devledger.devices.selector import Value
from devledger.devices.selector_cel import translate_term, write_has_attribute, write_is_one_of
from devledger.placement.decision import Decision, Send, Wait
from devledger.placement.demand import compute_demands
from devledger.placement.directory import Directory
from devledger.placement.nodes import NodeView
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.rule import Rule
from devledger.placement.selection import accepts_size
from devledger.placement.topology import Layout, Together

# The API server's limits on a ResourceClaim.
_MAX_CEL_BYTES = 10 * 1024
_MAX_SELECTORS = 32
_MAX_CONSTRAINTS = 32

_ATTRIBUTE_BY_TOGETHER = {Together.ISLAND: "island", Together.NUMA: "numaNode"}


class Claim(NamedTuple):
    devices: Json
    """The claim's `spec.devices`."""
    names_devices: bool
    """The claim names the exact devices of a `Send`, and so is outdated once the decision changes."""


class _RequestNames(NamedTuple):
    """The names of the claim's requests for one resource."""

    resource: str
    names: list[str]
    by_container: list[tuple[str, list[str]]]
    """Each container, with the requests that it uses."""


class _ResourceConditions(NamedTuple):
    """What a pod demands of the devices of one resource, in a form that holds on any node."""

    selectors: list[str]
    constraints: list[Json]


def check_claim_size(pod: Pod, resources: Collection[str]) -> str | None:
    """Returns why the pod's limits on `resources` are too large for a claim, or None.

    Call this before the other functions here, whose work grows with the number of devices.
    """
    total = sum(demand.total for demand in compute_demands(pod) if demand.resource in resources)
    if total > limits.DEVICES_PER_CLAIM:
        return f"the pod asks for {total} devices through DRA, and a claim holds {limits.DEVICES_PER_CLAIM}"
    return None


def list_requests_by_container(pod: Pod, resources: Collection[str]) -> dict[str, list[str]]:
    """Returns the names of the claim's requests that each container uses.

    They do not depend on any node, so the webhook can write them into the pod before the claim exists.
    """
    names_by_container: dict[str, list[str]] = {}
    for requests in _name_requests(pod, resources):
        for container, names in requests.by_container:
            names_by_container.setdefault(container, []).extend(names)
    return names_by_container


def _name_requests(pod: Pod, resources: Collection[str]) -> list[_RequestNames]:
    numbers = count()
    all_requests = []
    for demand in compute_demands(pod):
        if demand.resource not in resources:
            continue
        names = [f"device-{next(numbers)}" for _ in range(demand.total)]
        by_container = []
        for request, slots in zip(demand.requests, demand.assign_slots(), strict=True):
            by_container.append((request.container, [names[slot] for slot in slots]))
        all_requests.append(_RequestNames(demand.resource, names, by_container))
    return all_requests


def build_claim(pod: Pod, resources: Collection[str], nodes: Sequence[NodeView], decision: Decision) -> Claim | None:
    """Builds the claim for the pod's limits on `resources`.

    Returns None while there can be no claim yet, and the `decision` then says why. In particular, a claim cannot be
    changed, so none is built from a pin with IDs that no node has.
    """
    if isinstance(decision, Wait) and decision.reason is Waiting.INVALID_PIN:
        return None
    pin = read_pod_pin(pod) or Pin()
    directory = Directory(pin.entries, nodes)
    rule = Rule(pin, pod.resources, directory)
    if rule.mistake:
        return None
    shared = _find_resources_shared_by_memory(nodes)
    if pin.memory_mib and shared.isdisjoint(pod.resources):
        return None  # The pod wants a share of memory, and no node shares its resources that way.

    all_requests = _name_requests(pod, resources)
    choice = _leave_choice_to_scheduler(pod, resources, all_requests, rule, directory, nodes)
    names_devices = choice is None
    if choice is None:
        choice = _name_chosen_devices(all_requests, decision)
    if choice is None:
        return None  # The claim has to name its devices, and the pod still waits for them.

    device_requests = []
    for requests in all_requests:
        share_mib = pin.get_memory_share(requests.resource, pod.resources, shared)
        capacity = dra.capacity_requests(exclusive=pin.exclusive, memory_mib=share_mib)
        for name, selectors in choice.selectors[requests.resource].items():
            device_requests.append(_build_request(pod, name, requests.resource, selectors, capacity))
    devices: Json = {"requests": device_requests}
    if choice.constraints:
        devices["constraints"] = choice.constraints
    return Claim(devices, names_devices)


def _find_resources_shared_by_memory(nodes: Sequence[NodeView]) -> set[str]:
    resources = set()
    for view in nodes:
        for resource, pool in view.pools.items():
            if pool.share_memory:
                resources.add(resource)
    return resources


class _DeviceChoice(NamedTuple):
    """How a claim tells the scheduler which devices it accepts."""

    selectors: dict[str, dict[str, list[str]]]
    """The CEL expressions, by resource and request name."""
    constraints: list[Json]


def _leave_choice_to_scheduler(
    pod: Pod,
    resources: Collection[str],
    all_requests: Sequence[_RequestNames],
    rule: Rule,
    directory: Directory,
    nodes: Sequence[NodeView],
) -> _DeviceChoice | None:
    """Translates the pin into selectors and constraints. Returns None if they cannot express it."""
    together = rule.pin.together
    if together is Together.NUMA and not pod.resources.issubset(resources):
        return None  # A constraint cannot refer to the NUMA node of devices that are outside the claim.

    selectors = {}
    constraints = []
    for requests in all_requests:
        conditions = _translate_pin(requests, rule, directory, nodes)
        if conditions is None:
            return None
        selectors[requests.resource] = dict.fromkeys(requests.names, conditions.selectors)
        constraints += conditions.constraints
    if together:
        constraints += _build_together_constraints(together, pod, all_requests, resources)
    if len(constraints) > _MAX_CONSTRAINTS:
        return None
    return _DeviceChoice(selectors, constraints)


def _name_chosen_devices(all_requests: Sequence[_RequestNames], decision: Decision) -> _DeviceChoice | None:
    """Ties each request to the device that placement has chosen for it. Returns None if it has chosen none yet."""
    selectors = {}
    for requests in all_requests:
        if not isinstance(decision, Send):
            return None
        names_by_container = dict(requests.by_container)
        selectors_by_name = {}
        for reservation in decision.reservations:
            if reservation.resource != requests.resource:
                continue
            for name, device_id in zip(names_by_container[reservation.container], reservation.ids, strict=True):
                selectors_by_name[name] = [write_is_one_of("node", [decision.node]), write_is_one_of("id", [device_id])]
        if not selectors_by_name:
            return None
        selectors[requests.resource] = selectors_by_name
    return _DeviceChoice(selectors, constraints=[])


def _build_request(pod: Pod, name: str, resource: str, selectors: Sequence[str], capacity: dict[str, str]) -> Json:
    exactly: Json = {
        "deviceClassName": dra.class_name(resource),
        "selectors": [{"cel": {"expression": expression}} for expression in selectors],
        # A device that is kept for this pod has a taint with the pod's UID, which no other claim tolerates.
        "tolerations": [{"key": dra.KEPT_TAINT, "operator": "Equal", "value": pod.uid, "effect": "NoSchedule"}],
    }
    if capacity:
        exactly["capacity"] = {"requests": capacity}
    return {"name": name, "exactly": exactly}


class _ServingSetup(NamedTuple):
    """How a node serves a resource, as far as a claim depends on it."""

    layout: Layout | None
    has_replicas: bool
    allow_exclusive: bool


class _Shape(Enum):
    """Which sets of devices of one size a topology accepts."""

    ANY_DEVICES = auto()
    ONE_ISLAND = auto()
    """The devices must all be in the same island."""
    ALL_ISLANDS = auto()
    """The container takes every device that is in any island."""
    NOT_EXPRESSIBLE = auto()
    """The topology accepts no set of this size, or a claim cannot describe the sets that it accepts."""


def _translate_pin(
    requests: _RequestNames, rule: Rule, directory: Directory, nodes: Sequence[NodeView]
) -> _ResourceConditions | None:
    """Translates the pin and the topology for one resource. Returns None if a claim cannot express them."""
    resource = requests.resource
    pin = rule.pin
    dra_nodes = [view for view in nodes if resource in view.pools and view.pools[resource].via_dra]
    setups = _find_relevant_setups(resource, rule, directory, dra_nodes)
    if not setups:
        return None
    if pin.exclusive and any(setup.has_replicas and not setup.allow_exclusive for setup in setups):
        return None
    could_get_device_twice = pin.memory_mib or any(setup.has_replicas for setup in setups)

    selectors = _build_pin_selectors(resource, rule, directory, dra_nodes)
    constraints = []
    # Containers that use the same requests need their constraints only once.
    distinct_groups = dict.fromkeys(tuple(names) for _, names in requests.by_container)
    for names in distinct_groups:
        shapes = {_find_shape(setup.layout, len(names), pin.together) for setup in setups}
        if len(shapes) > 1 or _Shape.NOT_EXPRESSIBLE in shapes:
            return None
        # With `together: island`, the same constraint is added for that reason.
        if _Shape.ONE_ISLAND in shapes and pin.together is not Together.ISLAND:
            constraints.append(_build_constraint("matchAttribute", "island", names))
        if _Shape.ALL_ISLANDS in shapes:
            selectors.append(write_has_attribute("island"))
        if len(names) > 1 and could_get_device_twice:
            constraints.append(_build_constraint("distinctAttribute", "id", names))

    if len(selectors) > _MAX_SELECTORS or any(len(selector.encode()) > _MAX_CEL_BYTES for selector in selectors):
        return None
    return _ResourceConditions(selectors, constraints)


def _find_relevant_setups(
    resource: str, rule: Rule, directory: Directory, dra_nodes: Sequence[NodeView]
) -> list[_ServingSetup]:
    """Returns the distinct setups of the nodes that the pod could go to. One claim has to be right for all of them."""
    nodes_by_setup = defaultdict(list)
    for view in dra_nodes:
        pool = view.pools[resource]
        nodes_by_setup[_ServingSetup(pool.layout, pool.has_replicas, pool.allow_exclusive)].append(view)
    if len(nodes_by_setup) == 1:
        return list(nodes_by_setup)  # The usual case needs no look at any node's devices.

    def has_allowed_device(view: NodeView) -> bool:
        if not any(rule.allows(resource, entries) for entries in directory.get_device_entries(view, resource)):
            return False
        return any(view.match_devices(resource, rule.get_selector(resource)))

    relevant = []
    for setup, views in nodes_by_setup.items():
        if any(has_allowed_device(view) for view in views):
            relevant.append(setup)
    # If no node has an allowed device, the claim is for a node that is yet to come. It will likely be like the others.
    return relevant or list(nodes_by_setup)


def _find_shape(layout: Layout | None, size: int, together: Together | None) -> _Shape:
    if layout is None:
        return _Shape.ANY_DEVICES
    if not accepts_size(layout, size):
        return _Shape.NOT_EXPRESSIBLE
    if size == 1:
        return _Shape.ANY_DEVICES
    if size == len(layout.indexes):
        return _Shape.ALL_ISLANDS
    may_span_two_islands = layout.bridges and size % 2 == 0 and together is not Together.ISLAND
    if may_span_two_islands:
        return _Shape.NOT_EXPRESSIBLE  # No constraint can say "joined pairwise by links".
    return _Shape.ONE_ISLAND


def _build_pin_selectors(resource: str, rule: Rule, directory: Directory, dra_nodes: Sequence[NodeView]) -> list[str]:
    """Returns a CEL expression for each `use` list, for the `avoid` list, and for each term of the selector."""
    selectors = [_build_list_expression(entries, resource, directory) for entries in rule.get_use_lists(resource)]
    if rule.pin.avoid:
        selectors.append(f"!{_build_list_expression(rule.pin.avoid, resource, directory)}")
    for term in rule.get_selector(resource).terms:
        distinct_columns = {view.get_column(resource, term.key) for view in dra_nodes}
        present_values: set[Value] = set()
        for column in distinct_columns:
            present_values.update(value for value in column if value is not None)
        selectors.append(translate_term(term, present_values))
    return selectors


def _build_list_expression(entries: frozenset[str], resource: str, directory: Directory) -> str:
    """Returns CEL that is true of the devices that `entries` name, including devices that no node has yet."""
    relevant_entries = []
    for entry in entries:
        named_resources = directory.resources_by_entry.get(entry)
        if named_resources is None or resource in named_resources:
            relevant_entries.append(entry)

    ids_by_node = defaultdict(list)
    for entry in sorted(relevant_entries):
        if qualified := directory.split_qualified(entry):
            ids_by_node[qualified.node].append(qualified.device_id)

    alternatives = [_build_id_expression(relevant_entries)]
    for node, ids in ids_by_node.items():
        alternatives.append(f"{write_is_one_of('node', [node])} && ({_build_id_expression(ids)})")
    return f"({' || '.join(alternatives)})"


def _build_id_expression(ids: Collection[str]) -> str:
    return f"{write_is_one_of('id', ids)} || {write_is_one_of('parent', ids)}"


def _build_together_constraints(
    together: Together, pod: Pod, all_requests: Sequence[_RequestNames], resources: Collection[str]
) -> list[Json]:
    groups: list[list[str]] = []
    if together is Together.NUMA:
        # A NUMA node has devices of any resource, so one constraint covers all requests of a container.
        groups += list_requests_by_container(pod, resources).values()
    else:
        # An island has devices of one resource only, so each resource gets constraints of its own.
        for requests in all_requests:
            groups += [names for _, names in requests.by_container]
    attribute = _ATTRIBUTE_BY_TOGETHER[together]
    return [_build_constraint("matchAttribute", attribute, names) for names in groups if len(names) > 1]


def _build_constraint(kind: str, attribute: str, request_names: Sequence[str]) -> Json:
    return {"requests": list(request_names), kind: f"{dra.DRIVER}/{attribute}"}
