"""The devices of other plugins and of DRA drivers, merged with what the node itself finds wherever IDs resolve."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from devledger.agent.holds import Hold
from devledger.agent.offers import KubeletKey, removed
from devledger.api import limits
from devledger.api.model import Model
from devledger.api.reasons import Trouble
from devledger.api.status import Device, Health
from devledger.discovery.device import Found

PLUGIN_UNHEALTHY = "PluginUnhealthy"
PLUGIN_SILENT = "PluginSilent"


class Other(Model):
    """One physical device of a resource that devledger does not serve."""

    device: Found
    ids: list[str]
    """The kubelet IDs that mean it."""
    opaque: bool = False
    """Nothing is known of it but its ID."""


@dataclass(frozen=True)
class Report:
    """What the kubelet says of one such resource."""

    name: str
    offered: Collection[str] | None
    """The healthy IDs. Empty while the plugin is away, and None once the kubelet has dropped the resource."""
    held: Mapping[str, Hold]
    unhealthy: Collection[str] = ()
    """IDs that the status of a pod calls unhealthy."""
    capacity: int | None = 0
    """The Node's count, which includes unhealthy IDs. None while the Node is not known."""
    numa: Mapping[str, int | None] = field(default_factory=dict)
    silent: bool = False
    """It has offered nothing for longer than a restart takes."""


@dataclass(frozen=True)
class Lookup:
    resolve: Callable[[str, str, Hold | None], Found | None]
    present: Collection[str]
    """The hardware that the node's own survey has."""
    exists: Callable[[str], bool]


def opaque_device(resource: str, kubelet_id: str, name: str | None = None) -> Found:
    row = Device(id=name or kubelet_id, source="kubelet", resource=resource, health=Health.HEALTHY)
    return Found(row=row, hardware=f"{resource}/{kubelet_id}")


def _has_vanished(device: Found, lookup: Lookup) -> bool:
    if device.row.source != "kubelet" and device.hardware in lookup.present:
        return False
    path = next(iter(device.row.paths), "")
    return device.row.source == "nvml" or (path.startswith("/dev/") and not lookup.exists(path))


def _was_swapped(before: Other, now: Found, hold: Hold) -> bool:
    """Another USB device has taken the path of the one that the pod got."""
    had = before.device
    return (
        bool(had.row.port)
        and had.hardware != now.hardware
        and had.row.id in hold.judged
        and had.row.source == now.row.source
    )


def _identify(kubelet_id: str, report: Report, before: Other | None, lookup: Lookup) -> tuple[Found, bool]:
    hold = report.held.get(kubelet_id)
    if before and hold and _has_vanished(before.device, lookup):
        return removed(before.device), before.opaque
    if found := lookup.resolve(report.name, kubelet_id, hold):
        if before and hold and _was_swapped(before, found, hold):
            return removed(before.device), False
        return found, False
    if before and before.device.row.source == "kubelet":
        # Some IDs resolve only through the paths of a pod that holds them, and stay known after it.
        if not hold and _has_vanished(before.device, lookup):
            return removed(before.device), before.opaque
        return before.device.with_row(health=Health.HEALTHY, reason=None, message=None), before.opaque
    return opaque_device(report.name, kubelet_id), True


def _judged(device: Found, ids: Sequence[str], report: Report, before: Other | None) -> Found:
    """With the plugin's verdict. The kubelet lists healthy IDs only, so the verdict shows in what is missing."""
    offered = report.offered or ()
    if device.row.health is Health.UNHEALTHY:
        return device
    if any(each in offered for each in ids):
        return device.with_row(health=Health.HEALTHY, reason=None) if device.row.source == "kubelet" else device
    was_unhealthy = before is not None and before.device.row.reason == PLUGIN_UNHEALTHY
    if offered or was_unhealthy or any(each in report.unhealthy for each in ids):
        return device.with_row(health=Health.UNHEALTHY, reason=PLUGIN_UNHEALTHY, message="its plugin has withdrawn it")
    was_silent = before is not None and before.device.row.reason == PLUGIN_SILENT
    if (report.silent or was_silent) and device.row.source == "kubelet":
        return device.with_row(health=Health.UNKNOWN, reason=PLUGIN_SILENT, message="its plugin offers nothing")
    return (
        device.with_row(health=before.device.row.health) if before and device.row.health is Health.UNKNOWN else device
    )


def _is_remembered(report: Report) -> bool:
    """Whether an ID that is neither offered nor held is still there: unhealthy, or its plugin is only restarting."""
    if report.offered is None:
        return False
    return not report.offered or report.capacity is None or report.capacity > len(report.offered)


def devices_of(report: Report, previous: Sequence[Other], lookup: Lookup) -> list[Other]:
    before = {kubelet_id: other for other in previous for kubelet_id in other.ids}
    offered = report.offered or ()
    current = {*offered, *report.held}
    members: dict[str, list[str]] = defaultdict(list)
    identified: dict[str, tuple[Found, bool]] = {}
    for kubelet_id in sorted(current | before.keys() if _is_remembered(report) else current):
        device, opaque = _identify(kubelet_id, report, before.get(kubelet_id), lookup)
        members[device.row.id].append(kubelet_id)
        if device.row.id not in identified or device.row.reason == Trouble.DEVICE_REMOVED:
            identified[device.row.id] = device, opaque

    others = []
    for device_id, ids in members.items():
        device, opaque = identified[device_id]
        healthy = [each for each in ids if each in offered]
        replicas = len(healthy or ids)
        numa_node = device.row.numa_node
        if numa_node is None:
            numa_node = report.numa.get(ids[0], before[ids[0]].device.row.numa_node if ids[0] in before else None)
        device = device.with_row(resource=report.name, replicas=replicas if replicas > 1 else None, numa_node=numa_node)
        kept = [each for each in ids if each in current] if healthy else ids
        others.append(Other(device=_judged(device, ids, report, before.get(ids[0])), ids=kept, opaque=opaque))
    return others


def listed(others: Sequence[Other]) -> list[Found]:
    """The rows of one resource. One with very many opaque IDs is only counted."""
    too_many = sum(other.opaque for other in others) > limits.OPAQUE_IDS_LISTED
    return [other.device for other in others if not (too_many and other.opaque)]


def by_kubelet_id(others: Sequence[Other]) -> dict[KubeletKey, Other]:
    return {(other.device.row.resource or "", each): other for other in others for each in other.ids}
