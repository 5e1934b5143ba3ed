"""Writes the message that says why a pod does not fit on a node.

    SIM-3 is busy on node-1: 7/8 CardUuidMismatch, 1/8 DeviceBusy; the pod asks for 1 of example.com/sim-gpu

The message has a headline about the devices that the pod asked for, the node's name, a count of the node's devices by
the reason against each, the pod's request, and then any details that the counts do not show.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from devledger.api import names
from devledger.api.reasons import Waiting
from devledger.api.status import InventoryStatus
from devledger.api.wording import format_short_list
from devledger.placement.decision import AwaitedDevices
from devledger.placement.demand import Demand, find_allocation
from devledger.placement.node_fit import NodeFit, PodToPlace
from devledger.placement.nodes import NodeView
from devledger.placement.resource_fit import RANKED_REASONS, ResourceFit
from devledger.placement.topology import Together

_MAX_CORDONS_SHOWN = 3
_MAX_SELECTOR_CHARACTERS_SHOWN = 200

_DEVICE_STATES = {
    Waiting.DEVICE_UNHEALTHY: "unhealthy",
    Waiting.DEVICE_CORDONED: "cordoned",
    Waiting.EXCLUSIVE_CONFLICT: "in conflict over exclusive use",
    Waiting.DEVICE_BUSY: "busy",
    Waiting.INSUFFICIENT_MEMORY: "short of memory",
}
_GENERAL_HEADLINES = {
    Waiting.CARD_UUID_MISMATCH: "too few devices are allowed on ",
    Waiting.NOT_STEERABLE: "the pin cannot be enforced on ",
    Waiting.NUMA_NOT_FIT: "no suitable set of devices is free on ",
}


def describe_request(demands: Sequence[Demand]) -> str:
    return " and ".join(f"{demand.total} of {demand.resource}" for demand in demands)


def describe_misfit(pod_to_place: PodToPlace, node_fit: NodeFit, reason: Waiting) -> str:
    """Returns the entire message for a node on which the pod does not fit for `reason`."""
    parts = []
    if counts := _count_devices_by_reason(node_fit, reason):
        parts.append(counts)
    parts.append(f"the pod asks for {describe_request(pod_to_place.demands)}")

    if pod_to_place.rule.mistake:
        parts.append(pod_to_place.rule.mistake)
    elif unknown := pod_to_place.fleet.directory.find_unknown(pod_to_place.pin.entries - pod_to_place.pin.avoid):
        parts.append(f"no node has {format_short_list(unknown)}")

    for fit in node_fit.resource_fits:
        parts += _describe_resource_problems(fit, reason)
        parts += _describe_unavailable_devices(fit)
    parts += _describe_cordons(node_fit)
    if reason is Waiting.NUMA_NOT_FIT and not pod_to_place.fleet.find_reason(node_fit.resource_fits):
        parts.append("no single NUMA node has all the requested devices")  # Each resource fits by itself.

    return f"{_write_headline(pod_to_place, node_fit, reason)}{node_fit.view.name}: {'; '.join(parts)}"


def _count_devices_by_reason(node_fit: NodeFit, node_reason: Waiting) -> str:
    counts: Counter[Waiting | None] = Counter()
    for fit in node_fit.resource_fits:
        for _, device_reason in fit.find_device_reasons(node_reason):
            counts[device_reason] += 1
    total = counts.total()
    return ", ".join(f"{counts[reason]}/{total} {reason}" for reason in RANKED_REASONS if counts[reason])


def _write_headline(pod_to_place: PodToPlace, node_fit: NodeFit, reason: Waiting) -> str:
    """Says what has become of the devices that the pod asked for. The node's name follows it directly."""
    for fit in node_fit.resource_fits:
        if pod_to_place.fleet.find_reason([fit]) is not reason:
            continue
        if reason is Waiting.CARD_TYPE_MISMATCH:
            return f"{_describe_selector_mismatch(pod_to_place, node_fit.view, fit)}; "
        if reason not in _DEVICE_STATES:
            continue
        ids = [device_id for device_id, against in fit.find_device_reasons(reason) if against is reason]
        if ids:
            verb = "is" if len(ids) == 1 else "are"
            return f"{format_short_list(ids)} {verb} {_DEVICE_STATES[reason]} on "
    return _GENERAL_HEADLINES.get(reason, "too few devices are free on ")


def describe_holders(status: InventoryStatus, devices: Sequence[AwaitedDevices], namespace: str | None) -> str:
    """Returns the end of a message, which names the pods that hold these devices of one node. It may be empty.

    With `namespace`, only the pods of that namespace are named, since a tenant may read the message.
    """
    ids_by_resource = {resource: ids for _, resource, ids in devices}
    holders = set()
    for assignment in status.assignments:
        held_ids = {device.id for device in assignment.devices} | assignment.omitted_devices.keys()
        if assignment.ended_at or held_ids.isdisjoint(ids_by_resource.get(assignment.resource, ())):
            continue
        if namespace in (None, assignment.namespace):
            holders.add(f"{assignment.namespace}/{assignment.pod}")
    return f"; held by {format_short_list(sorted(holders))}" if holders else ""


def _describe_selector_mismatch(pod_to_place: PodToPlace, view: NodeView, fit: ResourceFit) -> str:
    selector = pod_to_place.rule.get_selector(fit.resource)
    if fit.has_use_list:
        # Only the devices on the list matter, however well others match.
        columns = {term.key: view.get_column(fit.resource, term.key) for term in selector.terms}
        listed_devices = []
        for position in fit.allowed_by_id:
            listed_devices.append({key: column[position] for key, column in columns.items()})
        message = selector.explain_mismatch(listed_devices, "allowed device")
    else:
        message = pod_to_place.fleet.explain_selector_mismatch(fit.resource, selector)

    if not message:
        message = f"too few devices match {str(selector)[:_MAX_SELECTOR_CHARACTERS_SHOWN]}"
    if len(pod_to_place.resources) > 1:
        message += "; resource=NAME in a selector leaves the pod's other resources alone"
    return message


def _describe_resource_problems(fit: ResourceFit, reason: Waiting) -> Iterator[str]:
    """Yields what is in the way with the resource as such: its plugin, its topology, or how it is shared."""
    resource = fit.resource
    pool = fit.pool
    if reason is Waiting.NOT_STEERABLE and fit.find_reason() is reason:
        yield f"another plugin serves {resource}, and could give the pod a device that its pin does not allow"

    if size := fit.find_impossible_size():
        yield f"the topology of {resource} never accepts {size} devices for a container"
    elif fit.is_steered and not fit.allocate() and fit.fits_ignoring_topology():
        yield _describe_topology_problem(fit)

    forbids_exclusive_use = pool.served and not pool.allow_exclusive
    if fit.rule.pin.exclusive and forbids_exclusive_use and fit.has_allowed_device_with_replicas():
        yield f"{resource} is shared, and exclusive use needs allowExclusive in its spec"
    if fit.share_mib and fit.find_reason() is Waiting.INSUFFICIENT_MEMORY:
        yield _describe_lack_of_memory(fit, fit.share_mib)


def _describe_topology_problem(fit: ResourceFit) -> str:
    """Says why the free devices, of which there are enough, form no acceptable set."""
    free_devices = fit.list_free_devices()
    free_ids = format_short_list([device.id for device in free_devices])
    if not find_allocation(fit.demand, free_devices, fit.pool.layout):
        return f"the topology accepts no such set among {free_ids}"

    if fit.rule.pin.together is Together.ISLAND:
        if fit.pool.layout is None:
            return f"{fit.resource} has no topology, and so no islands"
        return f"no island has enough of {free_ids}"

    if all(device.numa_node is None for device in free_devices):
        return f"the NUMA nodes of {free_ids} are unknown"
    return f"no NUMA node has enough of {free_ids}"


def _describe_lack_of_memory(fit: ResourceFit, share_mib: int) -> str:
    if not fit.pool.share_memory:
        return f"{names.MEMORY_ANNOTATION} needs via: DRA and shareMemory in the spec of {fit.resource}"
    largest_device = max(state.memory for state in fit.allowed_states)
    if not largest_device:
        return f"the devices of {fit.resource} have no attribute memoryMiB to share"
    if largest_device < share_mib:
        return f"the pod needs {share_mib} MiB of each device, and the largest device has {largest_device} MiB"
    most_left = max(state.memory_left for state in fit.allowed_states)
    return f"the pod needs {share_mib} MiB of each device, and the most that a device has left is {most_left} MiB"


def _describe_unavailable_devices(fit: ResourceFit) -> Iterator[str]:
    """Names the devices that look usable in the inventory, but that the pod cannot have."""
    states = fit.pool.device_states
    ignored = []
    if fit.has_use_list:
        for position, entries in enumerate(fit.device_entries):
            is_on_a_use_list = bool(entries - fit.rule.pin.avoid)
            if is_on_a_use_list and states[position].ignored:
                ignored.append(fit.ids[position])

    withheld = []
    kept = []
    awaited_by_others = []
    for position in fit.allowed:
        state = states[position]
        if state.withheld and not state.cordoned:
            withheld.append(fit.ids[position])
        if state.kept:
            kept.append(fit.ids[position])
        if state.waiters:
            awaited_by_others.append(fit.ids[position])

    if ignored:
        yield f"ignored by the spec: {format_short_list(ignored)}"
    if withheld:
        yield f"withheld for now: {format_short_list(withheld)}"
    if kept:  # The workload is not named, because it may be in another namespace.
        yield f"kept for a workload whose pod is being replaced: {format_short_list(kept)}"
    if awaited_by_others:
        yield f"an earlier pod waits for: {format_short_list(awaited_by_others)}"


def _describe_cordons(node_fit: NodeFit) -> list[str]:
    """Says who cordoned the first few of the allowed devices, and why."""
    allowed_ids: set[str] = set()
    for fit in node_fit.resource_fits:
        allowed_ids.update(fit.ids[position] for position in fit.allowed)
    cordons = [f"{device_id} is {cordon}" for device_id, cordon in node_fit.view.cordons if device_id in allowed_ids]
    return cordons[:_MAX_CORDONS_SHOWN]
