"""The devices of other plugins and of DRA drivers, merged with what the node itself finds wherever IDs resolve."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from devledger.api import limits
from devledger.api.reasons import DegradedReason
from devledger.api.status import Health
from devledger.devices.device import HostDevice
from devledger.devices.identity import REPORTED, is_gpu, with_hardware_id
from devledger.devices.ids import make_hashed_id, path_text
from devledger.kubelet.allocation import list_unhealthy_ids_in_status
from devledger.ledger.holds import Hold, KubeletKey
from devledger.ledger.missing import removed
from devledger.ledger.observations import Observations
from devledger.ledger.plugin_ids.dra import SliceDevice
from devledger.ledger.plugin_ids.resolve import Resolver, make_opaque_device

PLUGIN_UNHEALTHY = "PluginUnhealthy"
PLUGIN_SILENT = "PluginSilent"
SILENCE_SECONDS = 60


class PluginDevice(NamedTuple):
    """One physical device of a resource that devledger does not serve."""

    device: HostDevice
    ids: tuple[str, ...]
    """The kubelet IDs that mean it."""
    opaque: bool = False
    """Nothing is known of it but its ID."""


@dataclass(frozen=True)
class Report:
    """What the kubelet says of one such resource."""

    name: str
    offered: Collection[str] | None
    """The healthy IDs. Empty while the plugin is away, and None once the kubelet has dropped the resource."""
    omitted: int = 0
    """How many healthy IDs it has that are too many to keep."""
    held: Mapping[str, Hold] = field(default_factory=dict)
    unhealthy: Collection[str] = ()
    """IDs that the status of a pod calls unhealthy."""
    capacity: int | None = 0
    """The Node's count, which includes unhealthy IDs. None while the Node is not known."""
    numa: Mapping[str, int | None] = field(default_factory=dict)
    slices: Mapping[str, SliceDevice] = field(default_factory=dict)
    silent: bool = False
    """It has offered nothing for longer than a restart takes."""


@dataclass(frozen=True)
class ObservedPlugin:
    devices: Sequence[PluginDevice] = ()
    counted: bool = False
    """It has so many opaque IDs that they get no rows, and only those that a binding shows are in `devices`."""
    report: Report | None = None
    quiet_since: float | None = None

    @property
    def capacity(self) -> int:
        return len(self.report.offered or ()) + self.report.omitted if self.report else 0

    @cached_property
    def by_id(self) -> Mapping[str, PluginDevice]:
        return {each: known for known in self.devices for each in known.ids}

    @cached_property
    def rows(self) -> Sequence[HostDevice]:
        return [each.device for each in self.devices if not (self.counted and each.opaque)]


def _has_vanished(device: HostDevice, resolver: Resolver) -> bool:
    if device.row.source != REPORTED and device.hardware in resolver.hardware:
        return False
    return is_gpu(device.row) or any(map(resolver.inquiry.has_vanished, device.row.paths[:1]))


def _was_swapped(before: PluginDevice, now: HostDevice, hold: Hold) -> bool:
    """Another USB device has taken the path of the one that the pod got."""
    had = before.device
    return (
        bool(had.row.port)
        and had.hardware != now.hardware
        and had.row.id in hold.judged
        and had.row.source == now.row.source
    )


def _identify(
    kubelet_id: str, report: Report, before: PluginDevice | None, resolver: Resolver, *, few: bool
) -> HostDevice | None:
    """None for an opaque ID. `few` says that the resource would have rows even if all its IDs were."""
    hold = report.held.get(kubelet_id)
    known = before.device if before and not before.opaque else None
    if known and hold and _has_vanished(known, resolver):
        return removed(known)
    if in_slice := report.slices.get(kubelet_id):
        return resolver.resolve_slice_device(report.name, kubelet_id, in_slice)
    if not (hold and hold.assignment.claim) and (found := resolver.resolve(report.name, kubelet_id, hold)):
        return removed(known) if known and before and hold and _was_swapped(before, found, hold) else found
    # What has the plugin's own ID, or is only counted, stays so until a spec names it: upgrades rename nothing.
    if few and not (before and before.opaque) and (found := resolver.find_unlisted(report.name, kubelet_id)):
        return found
    if known is None or known.row.source != REPORTED:
        return None
    # Some IDs resolve only through the paths of a pod that holds them, and stay known after it.
    if _has_vanished(known, resolver):
        return removed(known)
    return known.with_row(health=Health.HEALTHY, reason=None, message=None)


def _judged(device: HostDevice, ids: Sequence[str], report: Report, before: PluginDevice | None) -> HostDevice:
    """With the plugin's verdict. The kubelet lists healthy IDs only, so the verdict shows in what is missing."""
    offered = report.offered or ()
    if device.row.health is Health.UNHEALTHY:
        return device
    if any(each in offered for each in ids):
        return device.with_row(health=Health.HEALTHY, reason=None) if device.row.source == REPORTED else device
    was_unhealthy = before is not None and before.device.row.reason == PLUGIN_UNHEALTHY
    if offered or was_unhealthy or any(each in report.unhealthy for each in ids):
        return device.with_row(health=Health.UNHEALTHY, reason=PLUGIN_UNHEALTHY, message="its plugin has withdrawn it")
    was_silent = before is not None and before.device.row.reason == PLUGIN_SILENT
    if (report.silent or was_silent) and device.row.source == REPORTED:
        return device.with_row(health=Health.UNKNOWN, reason=PLUGIN_SILENT, message="its plugin offers nothing")
    return (
        device.with_row(health=before.device.row.health) if before and device.row.health is Health.UNKNOWN else device
    )


def _is_remembered(report: Report) -> bool:
    """Whether an ID that is neither offered nor held is still there: unhealthy, or its plugin is only restarting."""
    if report.offered is None:
        return False
    return not report.offered or report.capacity is None or report.capacity > len(report.offered)


def _told_apart(found: dict[str, HostDevice | None]) -> dict[str, HostDevice | None]:
    """Two files whose names differ only in characters that an ID cannot have are still two devices."""
    files = {
        (it.row.id, it.row.paths[0]) for it in found.values() if it and it.row.paths and it.hardware.startswith("path:")
    }
    alike = Counter(device_id for device_id, _ in files)
    if len(alike) == len(files):
        return found
    return {
        each: it.with_row(id=make_hashed_id(path_text(it.row.paths[0]))) if it and alike[it.row.id] > 1 else it
        for each, it in found.items()
    }


def observe(node: str, report: Report, before: ObservedPlugin, resolver: Resolver) -> ObservedPlugin:
    offered, known = report.offered or (), before.by_id
    current = {*offered, *report.held}
    ids = current | known.keys() if _is_remembered(report) else current
    few = len(ids) <= limits.OPAQUE_IDS_LISTED
    found = {each: _identify(each, report, known.get(each), resolver, few=few) for each in sorted(ids)}
    found = _told_apart(found)
    counted = sum(device is None for device in found.values()) + report.omitted > limits.OPAQUE_IDS_LISTED
    holds = {hold.order: hold for hold in report.held.values()}.values()
    shown = {device.kubelet_id for hold in holds for device in hold.assignment.devices}

    members: dict[str, list[str]] = defaultdict(list)
    identified: dict[str, tuple[HostDevice, bool]] = {}
    for kubelet_id, resolved in found.items():
        if resolved or not counted or kubelet_id in shown:
            device = resolved or make_opaque_device(report.name, kubelet_id)
            members[device.row.id].append(kubelet_id)
            if device.row.id not in identified or device.row.reason == DegradedReason.DEVICE_REMOVED:
                identified[device.row.id] = device, resolved is None

    devices = []
    for device_id, its_ids in members.items():
        (device, opaque), was = identified[device_id], known.get(its_ids[0])
        healthy = [each for each in its_ids if each in offered]
        replicas = len(healthy or its_ids)
        numa_node = device.row.numa_node
        if numa_node is None:
            numa_node = report.numa.get(its_ids[0], was.device.row.numa_node if was else None)
        device = device.with_row(resource=report.name, replicas=replicas if replicas > 1 else None, numa_node=numa_node)
        if not (counted and opaque):  # An ID that is only counted has no row, and may be no device at all.
            device = with_hardware_id(node, device)
        kept = tuple(each for each in its_ids if each in current or not healthy)
        now = PluginDevice(device if report.omitted else _judged(device, its_ids, report, was), kept, opaque)
        devices.append(was if was == now else now)
    return ObservedPlugin(devices, counted, report)


def observe_all(
    before: Mapping[str, ObservedPlugin],
    names: Collection[str],
    seen: Observations,
    holds: Mapping[KubeletKey, Hold],
    resolver: Resolver,
    clock: float,
    *,
    same_host: bool,
) -> dict[str, ObservedPlugin]:
    """Those of the resources that have any IDs. With `same_host`, one whose report is the same needs no work."""
    unhealthy = {key for pod in seen.pods.live() for key in list_unhealthy_ids_in_status(pod)} if names else ()
    plugins = {}
    for name in sorted(names):
        last, registered = before.get(name, ObservedPlugin()), seen.kubelet.registered.get(name)
        offered = seen.slices.get(name, registered.ids if registered else None)
        omitted = registered.omitted if registered else 0
        quiet_since = None if offered or omitted else clock if last.quiet_since is None else last.quiet_since
        report = Report(
            name=name,
            offered=offered,
            omitted=omitted,
            held={each: hold for (resource, each), hold in holds.items() if resource == name},
            unhealthy={each for resource, each in unhealthy if resource == name},
            capacity=None if seen.capacity is None else seen.capacity.get(name, 0),
            numa=seen.kubelet.numa.get(name, {}),
            slices=seen.slices.get(name, {}),
            silent=quiet_since is not None and clock - quiet_since > SILENCE_SECONDS,
        )
        if same_host and report == last.report:
            resolver.inquiry.as_before()
            plugins[name] = last
        elif (plugin := observe(seen.node, report, last, resolver)).devices or plugin.counted:
            plugins[name] = replace(plugin, quiet_since=quiet_since)
    return plugins
