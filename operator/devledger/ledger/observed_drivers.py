"""The devices that other DRA drivers serve.

A claim records only the names of its devices, and a driver may give a name to another device while a pod runs. So the
name is looked up only once. From then on the hold's own assignment says which device it has, and since that is stored
in the state file and in the inventory, it outlasts the agent. Only a container that starts again, as after a
reboot, gets what its names mean by then, and with that a new hold.

For each driver, a step

1. joins its entries to the hardware (plugin_ids/slice_joiner.py). Several entries may stand for one device;
2. applies the driver's verdict on each device's health;
3. adds the held devices that no entry stands for any more.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from devledger.api.status import Health, HeldDevice
from devledger.devices.device import BOUND_TO_VFIO, GPU_LOST, HostDevice
from devledger.devices.identity import REPORTED, with_hardware_id
from devledger.kubelet.allocation import Allocation
from devledger.ledger.holds import Hold, ResolvedId
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Observations
from devledger.ledger.observed_plugins import (
    PLUGIN_SILENT,
    PLUGIN_UNHEALTHY,
    SILENCE_SECONDS,
    PluginDevice,
    index_by_kubelet_id,
)
from devledger.ledger.plugin_ids.dra import EntryKind, SliceDevice, find_unallocatable_ids
from devledger.ledger.plugin_ids.node_devices import make_reported_device, make_unknown_device
from devledger.ledger.plugin_ids.resolve import make_opaque_device
from devledger.ledger.plugin_ids.slice_joiner import SliceJoiner, format_address_id, is_entire_device

DRIVER_TAINTED = "DriverTainted"


class DriverReport(NamedTuple):
    """What the slices and the holds say of one driver."""

    name: str
    entries: Mapping[str, SliceDevice]
    """By kubelet ID, which is POOL/DEVICE. There are none while the driver is away."""
    held: Sequence[HeldDevice]
    """The devices of the live holds, as the last step has left them."""
    silent: bool
    """The driver has had no slice for longer than a restart takes."""


@dataclass(frozen=True)
class ObservedDriver:
    """The devices of one DRA driver other than devledger."""

    devices: Sequence[PluginDevice] = ()
    """Each device with the kubelet IDs that stand for it now. A device that is only held has none."""
    report: DriverReport | None = None
    """The report that `devices` were made from. None after they were restored from the state file."""
    quiet_since: float | None = None
    """The clock's reading since which the driver has had no slice."""
    held_device_ids: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """The present ID of each held device, by the kubelet ID and the device ID that its assignment shows."""

    @property
    def rows(self) -> Sequence[HostDevice]:
        return [entry.device for entry in self.devices]

    @property
    def capacity(self) -> int:
        """The number of healthy devices that a claim can name."""
        rows = [entry.device.row for entry in self.devices if entry.ids]
        return sum(row.health is not Health.UNHEALTHY and not row.withheld for row in rows)

    @property
    def may_fall_silent(self) -> bool:
        """Whether it has no slice, but not yet for long enough to count as silent."""
        return self.quiet_since is not None and self.report is not None and not self.report.silent

    @cached_property
    def by_id(self) -> Mapping[str, PluginDevice]:
        """The device that each kubelet ID stands for now."""
        return index_by_kubelet_id(self.devices)

    @cached_property
    def _by_device_id(self) -> Mapping[str, PluginDevice]:
        return {entry.device.row.id: entry for entry in self.devices}

    def has_renamed_device_of(self, hold: Hold) -> bool:
        """Tells whether one of the hold's kubelet IDs stands for another device than the one that it got."""
        for shown in hold.assignment.devices:
            named = self.by_id.get(shown.kubelet_id)
            if named and named.device.row.id != shown.id:
                return True
        return False

    def resolve(self, hold: Hold) -> tuple[ResolvedId, ...]:
        """Returns the devices that the hold got, whatever their names mean now."""
        entries = self.report.entries if self.report else {}
        resolved = []
        for shown in hold.assignment.devices:
            if shown.unknown:
                device = make_unknown_device(hold.assignment.resource)
                resolved.append(
                    ResolvedId(shown.kubelet_id, device, opaque=True, unknown=True, memory_mib=shown.memory_mib)
                )
                continue
            observed = self._by_device_id[self.held_device_ids[shown.kubelet_id, shown.id]]
            device = observed.device
            if _is_passed_through(shown, entries.get(shown.kubelet_id)):
                device = device.replace_in_row(paths=[]).replace(attachments=())  # A VM gets none of these files.
            resolved.append(ResolvedId(shown.kubelet_id, device, observed.opaque, memory_mib=shown.memory_mib))
        return tuple(resolved)


def _is_passed_through(shown: HeldDevice, entry: SliceDevice | None) -> bool:
    """Without the entry, all that tells is that the hold had none of the device's files before."""
    return entry.kind is EntryKind.PASSTHROUGH if entry else not shown.paths


def is_driver(resource: str) -> bool:
    """Tells a DRA driver's name from that of a device plugin's resource, which has a slash."""
    return "/" not in resource


def follow_restarts(ledger: Ledger, drivers: Mapping[str, ObservedDriver], seen: Observations, now: datetime) -> Ledger:
    """Begins a new hold for each container that has started again while one of its names meant another device."""
    for hold in list(ledger.live.values()):
        driver = drivers.get(hold.assignment.resource)
        restarts = hold.assignment.restarts
        if driver is None or not driver.by_id or restarts == hold.restarts_at_lookup:
            continue
        pod = seen.pods.by_uid.get(hold.assignment.pod_uid)
        if hold.restarts_at_lookup is None or not driver.has_renamed_device_of(hold):
            ledger = ledger.update([replace(hold, restarts_at_lookup=restarts)])
        elif pod:
            ledger = ledger.reallocate(_rebuild_allocation(hold), pod, now, estimated=True)
    return ledger


def _rebuild_allocation(hold: Hold) -> Allocation:
    pod_uid, container, resource, claim = hold.key
    memory_mib = {shown.kubelet_id: shown.memory_mib for shown in hold.assignment.devices if shown.memory_mib}
    return Allocation(pod_uid, container, resource, hold.kubelet_ids, claim, memory_mib=memory_mib)


def observe_drivers(
    before: Mapping[str, ObservedDriver],
    seen: Observations,
    live_holds: Iterable[Hold],
    clock: float,
    *,
    host_unchanged: bool,
) -> dict[str, ObservedDriver]:
    """Returns the devices of each driver that has a slice or a hold."""
    held_by_driver: defaultdict[str, list[HeldDevice]] = defaultdict(list)
    for hold in live_holds:
        if is_driver(hold.assignment.resource):
            held_by_driver[hold.assignment.resource] += hold.assignment.devices

    drivers = {}
    for name in sorted({*seen.slices, *held_by_driver}):
        previous = before.get(name, ObservedDriver())
        entries = seen.slices.get(name, {})
        quiet_since = None
        if not entries:
            quiet_since = clock if previous.quiet_since is None else previous.quiet_since
        silent = quiet_since is not None and clock - quiet_since > SILENCE_SECONDS
        report = DriverReport(name, entries, held_by_driver[name], silent)
        if host_unchanged and report == previous.report:
            drivers[name] = previous
        elif entries or report.held:
            drivers[name] = replace(_observe_driver(seen, report, previous), quiet_since=quiet_since)
    return drivers


def _observe_driver(seen: Observations, report: DriverReport, before: ObservedDriver) -> ObservedDriver:
    on_host = (*seen.survey.devices, *seen.survey.detected)
    joiner = SliceJoiner(report.name, report.entries, on_host, before.rows)
    previous_by_id = {entry.device.row.id: entry for entry in before.devices}

    offered: dict[str, PluginDevice] = {}
    id_by_name = {}
    for kubelet_id, entry in sorted(report.entries.items()):
        device = joiner.identify(kubelet_id, entry)
        id_by_name[kubelet_id] = device.row.id
        grouped = offered.get(device.row.id, PluginDevice(device, ()))
        offered[device.row.id] = grouped._replace(ids=(*grouped.ids, kubelet_id))

    held_device_ids = {}
    holders_by_name: defaultdict[str, set[str]] = defaultdict(set)
    devices = {}
    for shown in report.held:
        device_id = _find_present_id(shown, report, offered, id_by_name)
        held_device_ids[shown.kubelet_id, shown.id] = device_id
        holders_by_name[shown.kubelet_id].add(device_id)
        if device_id not in offered and not shown.unknown:
            devices[device_id] = _recall_held_device(shown, report, previous_by_id.get(device_id), joiner)

    # The scheduler goes by names. A device may be idle while its name is in a claim that got another device.
    unallocatable_ids = find_unallocatable_ids(report.entries, holders_by_name.keys())
    busy_device_ids = set(held_device_ids.values())
    for device_id, observed in offered.items():
        device = _with_verdict(observed, report, holders_by_name)
        if device_id not in busy_device_ids and unallocatable_ids.issuperset(observed.ids):
            device = device.replace_in_row(withheld=True)
        devices[device_id] = observed._replace(device=device)

    finished = []
    for device_id, observed in sorted(devices.items()):
        current = observed._replace(device=with_hardware_id(seen.node, observed.device))
        finished.append(previous_by_id[device_id] if previous_by_id.get(device_id) == current else current)
    return ObservedDriver(finished, report, held_device_ids=held_device_ids)


def _find_present_id(
    shown: HeldDevice, report: DriverReport, offered: Mapping[str, PluginDevice], id_by_name: Mapping[str, str]
) -> str:
    """Returns the ID of a held device. It changes only where more has become known of the same device."""
    entry = report.entries.get(shown.kubelet_id)
    # A new hold shows its kubelet ID in place of a device's.
    if entry and shown.id in (shown.kubelet_id, entry.name, entry.uuid):
        return id_by_name[shown.kubelet_id]
    if shown.id not in offered:
        for device_id, observed in offered.items():
            address = observed.device.row.pci_bus_id
            if address and is_entire_device(observed.device) and shown.id == format_address_id(address):
                return device_id
    return shown.id


def _with_verdict(
    observed: PluginDevice, report: DriverReport, holders_by_name: Mapping[str, Collection[str]]
) -> HostDevice:
    """Applies what the driver says of a device that it offers. `holders_by_name` has the IDs of the held devices."""
    device = observed.device
    faults: list[str] = []
    notes: list[str] = []
    can_go_to_vm = is_in_vm = False
    for kubelet_id in observed.ids:
        entry = report.entries[kubelet_id]
        faults += entry.faults
        notes += entry.notes
        if entry.kind is EntryKind.PASSTHROUGH:
            can_go_to_vm = True
            is_in_vm |= device.row.id in holders_by_name.get(kubelet_id, ())

    # NVML loses a GPU a moment before it is bound to vfio-pci, and a reading from that moment lasts until the next.
    if (can_go_to_vm and device.row.reason == BOUND_TO_VFIO) or (is_in_vm and device.row.reason == GPU_LOST):
        device = _mark_healthy(device)
    if device.row.health is not Health.UNHEALTHY:
        if faults:
            message = f"its driver reports {', '.join(dict.fromkeys(faults))}"
            device = device.replace_in_row(health=Health.UNHEALTHY, reason=DRIVER_TAINTED, message=message)
        elif notes:
            device = device.replace_in_row(message=f"its driver notes {', '.join(dict.fromkeys(notes))}")
    return device


def _mark_healthy(device: HostDevice) -> HostDevice:
    return device.replace_in_row(health=Health.HEALTHY, reason=None, message=None)


def _recall_held_device(
    shown: HeldDevice, report: DriverReport, previous: PluginDevice | None, joiner: SliceJoiner
) -> PluginDevice:
    """Describes a held device that no entry stands for."""
    opaque = shown.id == shown.kubelet_id
    if previous:
        device = joiner.recall(previous.device, may_be_in_vm=not report.entries)
    elif opaque:
        device = make_opaque_device(report.name, shown.kubelet_id)
    else:  # The state file was lost, and only the inventory's assignment is left.
        device = joiner.find_gpu(shown.id) or _describe_from_assignment(report.name, shown)
    return PluginDevice(_with_health_of_unlisted_device(device, report, previous), (), opaque)


def _describe_from_assignment(driver: str, shown: HeldDevice) -> HostDevice:
    device = make_reported_device(driver, shown.id, f"{driver}/{shown.id}", shown.parent)
    return device.replace_in_row(hardware_id=shown.hardware_id, model=shown.model, serial=shown.serial)


def _with_health_of_unlisted_device(
    device: HostDevice, report: DriverReport, previous: PluginDevice | None
) -> HostDevice:
    previous_row = previous.device.row if previous else device.row
    if device.row.reason == BOUND_TO_VFIO:
        device = _mark_healthy(device)
    if device.row.health is Health.UNHEALTHY:
        return device
    if report.entries:
        message = "its driver has withdrawn it"
        return device.replace_in_row(health=Health.UNHEALTHY, reason=PLUGIN_UNHEALTHY, message=message)

    # The driver has no slice at all. At first that may be a restart, and its last verdict stands.
    if previous_row.reason in (PLUGIN_UNHEALTHY, DRIVER_TAINTED):
        return device.replace_in_row(health=Health.UNHEALTHY, reason=previous_row.reason, message=previous_row.message)
    if device.row.source == REPORTED and (report.silent or previous_row.reason == PLUGIN_SILENT):
        return device.replace_in_row(health=Health.UNKNOWN, reason=PLUGIN_SILENT, message="its driver offers nothing")
    return device
