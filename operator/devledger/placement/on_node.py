"""Evaluates a pin for an agent, which knows only the devices of its own node."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from devledger.api import names
from devledger.api.spec import TopologyChoice
from devledger.api.status import Device
from devledger.api.wording import format_short_list
from devledger.placement.directory import Directory
from devledger.placement.pins import Pin
from devledger.placement.rule import Rule
from devledger.placement.selection import FreeDevice, are_together
from devledger.placement.topology import Together, build_layout


@dataclass(frozen=True, slots=True)
class _LocalNode:
    """The agent's node, as the `NodeDevices` that a `Directory` needs."""

    name: str
    ids: Mapping[str, Collection[str]]
    parents: Mapping[str, str]


def find_allowed_ids(
    pin: Pin, node: str, rows: Iterable[Device], requested: Collection[str], *, placed: bool
) -> dict[str, frozenset[str]]:
    """Returns, for each requested resource, the IDs among the node's devices (`rows`) that the pin allows.

    `placed` means that the operator has picked the pod's node or made its claim. It has then checked the pin for typos
    against the IDs of all nodes. Otherwise an ID that this node lacks may be a typo.
    """
    devices_by_resource: defaultdict[str, dict[str, Device]] = defaultdict(dict)
    for device in rows:
        devices_by_resource[device.resource or ""].setdefault(device.id, device)
    parents = {}
    for devices_by_id in devices_by_resource.values():
        for device in devices_by_id.values():
            if device.parent:
                parents[device.id] = device.parent

    local_node = _LocalNode(node, dict(devices_by_resource), parents)
    directory = Directory(pin.entries, [local_node])
    rule = Rule(pin, set(requested), directory, unknown_may_be_typo=not placed)

    allowed_by_resource = {}
    for resource in requested:
        devices = devices_by_resource[resource].values()
        allowed_ids = []
        for device, entries in zip(devices, directory.get_device_entries(local_node, resource), strict=True):
            if rule.allows(resource, entries) and rule.get_selector(resource).matches(device):
                allowed_ids.append(device.id)
        allowed_by_resource[resource] = frozenset(allowed_ids)
    return allowed_by_resource


def describe_violation(
    pin: Pin, held: Sequence[tuple[Device, int | None]], topology: TopologyChoice | None, share_mib: int | None
) -> str | None:
    """Describes how one container's devices violate the pin's `together` or its memory share, if they do.

    `held` has each device with the MiB that the container got of it. `share_mib` is what the pin demands.
    """
    devices_by_id = {device.id: FreeDevice(device.id, device.index, device.numa_node) for device, _ in held}
    if not are_together(list(devices_by_id.values()), pin.together, build_layout(topology)):
        location = "island" if pin.together == Together.ISLAND else "NUMA node"
        return f"the pod got {format_short_list(list(devices_by_id))}, which are not in one {location}"

    if not share_mib:
        return None
    ids_short_of_memory = [device.id for device, memory_mib in held if (memory_mib or 0) < share_mib]
    if not ids_short_of_memory:
        return None
    return (
        f"the pod got {format_short_list(ids_short_of_memory)} without a share of {share_mib} MiB; "
        f"{names.MEMORY_ANNOTATION} needs a resource with `shareMemory`"
    )
