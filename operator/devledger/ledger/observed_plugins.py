"""The devices that other device plugins serve. observed_drivers.py has those of other DRA drivers.

Of such a resource the kubelet knows only IDs, and lists only the healthy ones. For each resource, a step

1. collects what the kubelet, the pods and the Node say of it in a `PluginReport`;
2. identifies the physical device behind each ID, where plugin_ids/ can. Any other ID is "opaque";
3. groups the IDs that are replicas of one device;
4. infers each device's health from whether its IDs are still listed.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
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
from devledger.ledger.missing import mark_removed
from devledger.ledger.observations import Observations
from devledger.ledger.plugin_ids.amounts import are_opaque_ids_amounts
from devledger.ledger.plugin_ids.resolve import Resolver, make_opaque_device

PLUGIN_UNHEALTHY = "PluginUnhealthy"
PLUGIN_SILENT = "PluginSilent"
SILENCE_SECONDS = 60


class PluginDevice(NamedTuple):
    """One physical device of a resource that devledger does not serve. The state file stores these fields by name."""

    device: HostDevice
    ids: tuple[str, ...]
    """The kubelet IDs that stand for it."""
    opaque: bool = False
    """Nothing is known of it but its ID."""


def index_by_kubelet_id(devices: Iterable[PluginDevice]) -> dict[str, PluginDevice]:
    devices_by_id = {}
    for device in devices:
        for kubelet_id in device.ids:
            devices_by_id[kubelet_id] = device
    return devices_by_id


@dataclass(frozen=True)
class PluginReport:
    """What the kubelet, the pods and the Node say of one resource that devledger does not serve."""

    name: str
    offered: Collection[str] | None
    """The healthy IDs. Empty while the plugin is away, and None once the kubelet has dropped the resource."""
    omitted: int = 0
    """The number of healthy IDs, if there are too many to keep in `offered`."""
    held: Mapping[str, Hold] = field(default_factory=dict)
    """The live holds, by kubelet ID."""
    unhealthy: Collection[str] = ()
    """The IDs that the status of a pod calls unhealthy."""
    capacity: int | None = 0
    """The Node's count, which includes unhealthy IDs. None while the Node is not known."""
    numa: Mapping[str, int | None] = field(default_factory=dict)
    """The NUMA node of each ID, where the plugin reports it."""
    silent: bool = False
    """The plugin has offered nothing for longer than a restart takes."""


@dataclass(frozen=True)
class ObservedPlugin:
    """The devices of one resource that devledger does not serve."""

    devices: Sequence[PluginDevice] = ()
    only_counted: bool = False
    """Its opaque IDs get no rows: they are too many, or measure an amount. `devices` has those of assignments."""
    report: PluginReport | None = None
    """The report that `devices` were made from. None after they were restored from the state file."""
    quiet_since: float | None = None
    """The clock's reading since which the plugin has offered nothing."""

    @property
    def capacity(self) -> int:
        """The number of healthy IDs."""
        if self.report is None:
            return 0
        return len(self.report.offered or ()) + self.report.omitted

    @property
    def may_fall_silent(self) -> bool:
        """Whether it offers nothing, but has not done so for long enough to count as silent."""
        return self.quiet_since is not None and self.report is not None and not self.report.silent

    @cached_property
    def by_id(self) -> Mapping[str, PluginDevice]:
        return index_by_kubelet_id(self.devices)

    @cached_property
    def rows(self) -> Sequence[HostDevice]:
        """The devices that the inventory lists."""
        return [entry.device for entry in self.devices if not (self.only_counted and entry.opaque)]


def observe_plugins(
    before: Mapping[str, ObservedPlugin],
    names: Collection[str],
    seen: Observations,
    holds: Mapping[KubeletKey, Hold],
    resolver: Resolver,
    clock: float,
    *,
    host_unchanged: bool,
) -> dict[str, ObservedPlugin]:
    """Returns the devices of each of the named resources that has any IDs.

    While the host is unchanged, a resource whose report is the same as before needs no work.
    """
    if not names:
        return {}
    unhealthy: set[KubeletKey] = set()
    for pod in seen.pods.live():
        unhealthy.update(list_unhealthy_ids_in_status(pod))

    plugins = {}
    for name in sorted(names):
        previous = before.get(name, ObservedPlugin())
        registered = seen.kubelet.registered.get(name)
        offered = registered.ids if registered else None
        omitted = registered.omitted if registered else 0
        quiet_since = None
        if not offered and not omitted:
            quiet_since = clock if previous.quiet_since is None else previous.quiet_since
        report = PluginReport(
            name=name,
            offered=offered,
            omitted=omitted,
            held={kubelet_id: hold for (resource, kubelet_id), hold in holds.items() if resource == name},
            unhealthy={kubelet_id for resource, kubelet_id in unhealthy if resource == name},
            capacity=None if seen.capacity is None else seen.capacity.get(name, 0),
            numa=seen.kubelet.numa.get(name, {}),
            silent=quiet_since is not None and clock - quiet_since > SILENCE_SECONDS,
        )
        if host_unchanged and report == previous.report:
            resolver.inquiry.repeat_previous_questions()
            plugins[name] = previous
            continue
        if host_unchanged and _have_only_gpus_changed_hands(previous, report, resolver):
            resolver.inquiry.repeat_previous_questions()
            plugins[name] = replace(previous, report=report)
            continue
        plugin = observe_plugin(seen.node, report, previous, resolver)
        if plugin.devices or plugin.only_counted:
            plugins[name] = replace(plugin, quiet_since=quiet_since)
    return plugins


def _have_only_gpus_changed_hands(previous: ObservedPlugin, report: PluginReport, resolver: Resolver) -> bool:
    """Tells whether the report differs from the previous one only in who holds GPUs that are named by their UUIDs.

    A hold adds nothing to what is known of such a GPU, so the devices stay as they are. This is the usual case when a
    pod starts, and the pod's binding waits for this step.
    """
    if previous.report is None or replace(report, held=previous.report.held) != previous.report:
        return False
    for kubelet_id in {*report.held, *previous.report.held}:
        old_hold = previous.report.held.get(kubelet_id)
        new_hold = report.held.get(kubelet_id)
        if old_hold is new_hold:
            continue
        entry = previous.by_id.get(kubelet_id)
        if entry is None or kubelet_id not in (report.offered or ()):
            return False
        row = entry.device.row
        is_on_host = row.source != REPORTED and entry.device.hardware in resolver.hardware
        if not is_on_host or not is_gpu(row) or row.id != kubelet_id:
            return False
        if any(hold and hold.assignment.claim for hold in (old_hold, new_hold)):
            return False
    return True


def observe_plugin(node: str, report: PluginReport, before: ObservedPlugin, resolver: Resolver) -> ObservedPlugin:
    """Works out the devices of one resource from its report."""
    offered = report.offered or ()
    current_ids = {*offered, *report.held}
    all_ids = current_ids | before.by_id.keys() if _may_have_unlisted_ids(report) else current_ids
    has_few_ids = len(all_ids) <= limits.OPAQUE_IDS_LISTED
    identified = {}
    for kubelet_id in sorted(all_ids):
        previous = before.by_id.get(kubelet_id)
        identified[kubelet_id] = _identify(kubelet_id, report, previous, resolver, has_few_ids=has_few_ids)
    identified = _disambiguate_device_ids(identified)
    opaque_count = sum(device is None for device in identified.values()) + report.omitted
    only_counted = opaque_count > limits.OPAQUE_IDS_LISTED or are_opaque_ids_amounts(report.name, identified)

    devices = []
    for device, ids, opaque in _group_replicas(identified, report, only_counted=only_counted):
        previous = before.by_id.get(ids[0])
        healthy_ids = [kubelet_id for kubelet_id in ids if kubelet_id in offered]
        replicas = len(healthy_ids or ids)
        numa_node = device.row.numa_node
        if numa_node is None:
            numa_node = report.numa.get(ids[0], previous.device.row.numa_node if previous else None)
        device = device.replace_in_row(
            resource=report.name, replicas=replicas if replicas > 1 else None, numa_node=numa_node
        )
        if not (only_counted and opaque):  # An ID that is only counted has no row, and may be no device at all.
            device = with_hardware_id(node, device)
        if not report.omitted:
            device = _with_inferred_health(device, ids, report, previous)
        if healthy_ids:  # The device is on offer, so the plugin has dropped its other replicas for good.
            ids = tuple(kubelet_id for kubelet_id in ids if kubelet_id in current_ids)
        current = PluginDevice(device, ids, opaque)
        devices.append(previous if previous == current else current)
    return ObservedPlugin(devices, only_counted, report)


def _may_have_unlisted_ids(report: PluginReport) -> bool:
    """Tells whether an ID that is neither offered nor held may still exist: unhealthy, or its plugin is restarting."""
    if report.offered is None:
        return False
    return not report.offered or report.capacity is None or report.capacity > len(report.offered)


def _identify(
    kubelet_id: str, report: PluginReport, previous: PluginDevice | None, resolver: Resolver, *, has_few_ids: bool
) -> HostDevice | None:
    """Returns the device behind the ID, or None if the ID is opaque.

    `has_few_ids` says that the resource would get rows even if all of its IDs were opaque.
    """
    hold = report.held.get(kubelet_id)
    was_opaque = previous is not None and previous.opaque
    previous_device = previous.device if previous and not was_opaque else None
    if previous_device and hold and _has_vanished(previous_device, resolver):
        return mark_removed(previous_device)

    held_through_claim = hold is not None and hold.assignment.claim
    device = None if held_through_claim else resolver.resolve(report.name, kubelet_id, hold)
    if device:
        if previous_device and hold and _was_swapped(previous_device, device, hold):
            return mark_removed(previous_device)
        return device

    # An ID that was opaque, or is only counted, stays so until a spec names its device. An upgrade of devledger that
    # knows more plugins then renames nothing.
    if has_few_ids and not was_opaque:
        device = resolver.find_unlisted(report.name, kubelet_id)
        if device:
            return device

    # Some IDs resolve only through the paths of a pod that holds them. They stay identified after that pod.
    if previous_device is None or previous_device.row.source != REPORTED:
        return None
    if _has_vanished(previous_device, resolver):
        return mark_removed(previous_device)
    return previous_device.replace_in_row(health=Health.HEALTHY, reason=None, message=None)


def _has_vanished(device: HostDevice, resolver: Resolver) -> bool:
    if device.row.source != REPORTED and device.hardware in resolver.hardware:
        return False
    if is_gpu(device.row):
        return True  # NVML's source lists every GPU that is on the bus, and a GPU's file may outlast it.
    return bool(device.row.paths) and resolver.inquiry.has_vanished(device.row.paths[0])


def _was_swapped(previous: HostDevice, current: HostDevice, hold: Hold) -> bool:
    """Tells whether another USB device has taken the path of the one that the pod got."""
    return (
        bool(previous.row.port)
        and previous.hardware != current.hardware
        and previous.row.id in hold.judged
        and previous.row.source == current.row.source
    )


def _disambiguate_device_ids(identified: dict[str, HostDevice | None]) -> dict[str, HostDevice | None]:
    """Gives hashed IDs to files whose names differ only in characters that a device ID cannot have."""
    files = set()
    for device in identified.values():
        if device and device.row.paths and device.hardware.startswith("path:"):
            files.add((device.row.id, device.row.paths[0]))
    file_count_by_id = Counter(device_id for device_id, _path in files)
    if len(file_count_by_id) == len(files):
        return identified

    disambiguated = dict(identified)
    for kubelet_id, device in identified.items():
        if device and file_count_by_id[device.row.id] > 1:
            disambiguated[kubelet_id] = device.replace_in_row(id=make_hashed_id(path_text(device.row.paths[0])))
    return disambiguated


def _group_replicas(
    identified: Mapping[str, HostDevice | None], report: PluginReport, *, only_counted: bool
) -> list[PluginDevice]:
    """Returns one entry for each device, with all of its kubelet IDs."""
    distinct_holds = {hold.order: hold for hold in report.held.values()}
    shown_ids: set[str] = set()
    for hold in distinct_holds.values():
        shown_ids.update(device.kubelet_id for device in hold.assignment.devices)

    kubelet_ids: dict[str, list[str]] = defaultdict(list)
    devices: dict[str, tuple[HostDevice, bool]] = {}
    for kubelet_id, identified_device in identified.items():
        opaque = identified_device is None
        if opaque and only_counted and kubelet_id not in shown_ids:
            continue
        device = identified_device or make_opaque_device(report.name, kubelet_id)
        kubelet_ids[device.row.id].append(kubelet_id)
        # The first replica describes the device, unless another one shows that it has been removed.
        if device.row.id not in devices or device.row.reason == DegradedReason.DEVICE_REMOVED:
            devices[device.row.id] = device, opaque
    return [PluginDevice(device, tuple(kubelet_ids[device.row.id]), opaque) for device, opaque in devices.values()]


def _with_inferred_health(
    device: HostDevice, ids: Sequence[str], report: PluginReport, previous: PluginDevice | None
) -> HostDevice:
    """Applies the plugin's verdict. The kubelet lists healthy IDs only, so the verdict shows in what is missing."""
    if device.row.health is Health.UNHEALTHY:
        return device
    offered = report.offered or ()
    only_reported = device.row.source == REPORTED
    if any(kubelet_id in offered for kubelet_id in ids):
        return device.replace_in_row(health=Health.HEALTHY, reason=None) if only_reported else device

    previous_reason = previous.device.row.reason if previous else None
    if offered or previous_reason == PLUGIN_UNHEALTHY or any(kubelet_id in report.unhealthy for kubelet_id in ids):
        return device.replace_in_row(
            health=Health.UNHEALTHY, reason=PLUGIN_UNHEALTHY, message="its plugin has withdrawn it"
        )

    # The plugin offers nothing at all. At first that may be a restart, and the device keeps the health that it had.
    if only_reported and (report.silent or previous_reason == PLUGIN_SILENT):
        return device.replace_in_row(health=Health.UNKNOWN, reason=PLUGIN_SILENT, message="its plugin offers nothing")
    if previous and device.row.health is Health.UNKNOWN:
        return device.replace_in_row(health=previous.device.row.health)
    return device
