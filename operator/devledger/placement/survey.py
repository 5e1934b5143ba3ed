"""Sorts the nodes by whether a pin needs steering on them, regardless of who holds their devices.

    uniform     every choice that the kubelet or a plugin could make satisfies the pin
    mixed       the pod can run there, but only if devledger steers it to the right devices
    unsuitable  the node has the resource, but the pod can never run there

A node in none of these lacks the resource, or has not reported its devices. A scheduler may be left to choose among
the uniform nodes, and `hand_off` says how.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import orjson

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.reasons import Waiting
from devledger.placement.fleet import Cohort, Fleet
from devledger.placement.node_fit import NodeFit, PodToPlace
from devledger.placement.nodes import NO_RESOURCE, NodeView
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.resource_fit import MISMATCH_REASONS, ResourceFit
from devledger.placement.selection import FreeDevice, are_together
from devledger.placement.topology import Together

_HASH_CHARACTERS = 24
_HOPELESS_REASONS = (*MISMATCH_REASONS, Waiting.NOT_STEERABLE)


@dataclass(slots=True)
class NodeSurvey:
    """The names of the nodes of each sort, for all pods that have the same pin and the same requests."""

    exclusion_label: str
    """The key of the Node label that keeps these pods off a node."""
    resources: tuple[str, ...]
    names_devices: bool
    """The pin has a `use` list. Only the nodes with a device on that list are surveyed."""
    uniform: set[str] = field(default_factory=set)
    mixed: set[str] = field(default_factory=set)
    unsuitable: set[str] = field(default_factory=set)
    is_served: bool = False
    """On some uniform node, devledger serves one of the resources."""

    @property
    def suitable(self) -> set[str]:
        return self.uniform | self.mixed


def survey_nodes(pods: Sequence[Pod], nodes: Sequence[NodeView]) -> dict[str, NodeSurvey]:
    """Returns a survey for each pod, by UID. Pods without a valid pin, or without devices, get none."""
    pinned_pods = []
    resources: set[str] = set()
    for pod in pods:
        with suppress(InputError):
            pin = read_pod_pin(pod)
            if pin and pod.resources and not pod.node_name:
                pinned_pods.append((pod, pin))
                resources.update(pod.resources)
    if not pinned_pods:
        return {}

    fleet = Fleet(nodes, {pin for _, pin in pinned_pods}, resources, replanned_uids=())
    surveys_by_label: dict[str, NodeSurvey] = {}
    surveys = {}
    for pod, pin in pinned_pods:
        label = _build_exclusion_label(pod, pin)
        if label not in surveys_by_label:
            surveys_by_label[label] = _survey(PodToPlace(pod, pin, fleet, excluded_nodes={}), label)
        surveys[pod.uid] = surveys_by_label[label]
    return surveys


def _build_exclusion_label(pod: Pod, pin: Pin) -> str:
    """Hashes everything that a survey depends on. Waiting pods carry the result, so the hash must not change."""
    requests = []
    for container in pod.all_containers:
        if container.devices:
            requests.append([container.devices, container in pod.init_containers, container.restart_policy])
    description = [
        [sorted(use_list.entries) for use_list in pin.uses],
        sorted(pin.avoid),
        [[selection.annotation, str(selection.selector)] for selection in pin.selector_annotations],
        pin.exclusive,
        pin.together,
        pin.memory_mib,
        requests,
        sorted(pod.claimed),
    ]
    digest = hashlib.sha256(orjson.dumps(description, option=orjson.OPT_SORT_KEYS)).hexdigest()
    return names.EXCLUDED_LABEL_PREFIX + digest[:_HASH_CHARACTERS]


def _survey(pod_to_place: PodToPlace, label: str) -> NodeSurvey:
    survey = NodeSurvey(label, pod_to_place.resources, names_devices=bool(pod_to_place.pin.uses))
    if pod_to_place.rule.mistake:
        return survey
    for cohort in pod_to_place.fleet.list_cohorts():
        if not _is_relevant(pod_to_place, cohort):
            continue
        node_fit = pod_to_place.try_cohort(cohort, cohort.nodes[0])
        pools = {fit.resource: fit.pool for fit in node_fit.resource_fits}
        is_served = any(pool.served for pool in pools.values())
        uses_other_method = any(pool.via_dra != (name in pod_to_place.pod.claimed) for name, pool in pools.items())

        if uses_other_method:
            sort = survey.unsuitable
        elif _needs_no_steering(pod_to_place, node_fit):
            sort = survey.uniform
            survey.is_served = survey.is_served or is_served
        elif node_fit.reason in _HOPELESS_REASONS or not is_served:
            sort = survey.unsuitable
        else:
            sort = survey.mixed

        for view in cohort.nodes:
            if view.not_ready_reason and not view.ids:
                continue  # Only the Node object says that it has the resource.
            if not is_served and _may_hide_avoided_device(pod_to_place, view):
                survey.unsuitable.add(view.name)
            else:
                sort.add(view.name)
    return survey


def _is_relevant(pod_to_place: PodToPlace, cohort: Cohort) -> bool:
    """Whether the cohort has devices of every requested resource, and one of those on each `use` list."""
    for resource in pod_to_place.resources:
        pool = cohort.get_pool(resource)
        if not pool.device_states and not pool.unlisted:
            return False
        if pod_to_place.rule.has_use_list(resource):
            device_entries = pod_to_place.fleet.directory.get_device_entries(cohort.nodes[0], resource)
            if not any(entries and pod_to_place.rule.allows(resource, entries) for entries in device_entries):
                return False
    return True


def _may_hide_avoided_device(pod_to_place: PodToPlace, view: NodeView) -> bool:
    """Whether the node has an avoided device that no resource lists. Another plugin may offer it by an opaque ID."""
    avoid = pod_to_place.pin.avoid
    if not avoid:
        return False
    device_entries = pod_to_place.fleet.directory.get_device_entries(view, NO_RESOURCE)
    return any(not avoid.isdisjoint(entries) for entries in device_entries)


def _needs_no_steering(pod_to_place: PodToPlace, node_fit: NodeFit) -> bool:
    if not all(_is_any_choice_allowed(fit) for fit in node_fit.resource_fits):
        return False
    spans_resources = any(len(container.devices) > 1 for container in pod_to_place.pod.all_containers)
    if pod_to_place.pin.together is not Together.NUMA or not spans_resources:
        return True
    devices: list[FreeDevice] = []
    for fit in node_fit.resource_fits:
        if fit.pool.unlisted:
            return False
        devices += _list_offered_devices(fit).values()
    return are_together(devices, Together.NUMA, layout=None)


def _list_offered_devices(fit: ResourceFit) -> dict[int, FreeDevice]:
    """Returns, by position, the devices that a pod may get without steering, now or once they are free and healthy."""
    devices = {}
    for position, state in enumerate(fit.pool.device_states):
        is_offered = not (state.missing or state.ignored) if fit.pool.served else state.is_advertised
        if is_offered:
            devices[position] = FreeDevice(fit.ids[position], state.index, state.numa_node)
    return devices


def _is_any_choice_allowed(fit: ResourceFit) -> bool:
    pool = fit.pool
    pin = fit.rule.pin
    offered = _list_offered_devices(fit)
    if not offered.keys() <= set(fit.allowed):
        return False
    if pool.unlisted and (fit.has_use_list or fit.has_selector):
        return False  # Nothing is known of those replicas.
    if pin.memory_mib or (pin.exclusive and pool.has_replicas):
        return False
    if fit.find_impossible_size():
        return False
    if all(request.size == 1 for request in fit.demand.requests):
        return True

    devices = list(offered.values())
    if pin.together and (pool.unlisted or not are_together(devices, pin.together, pool.layout)):
        return False
    if not pool.served:
        return True
    # A pinned container gets distinct devices that its topology accepts. For any other, that is only a preference.
    return not pool.has_replicas and (pool.layout is None or are_together(devices, Together.ISLAND, pool.layout))
