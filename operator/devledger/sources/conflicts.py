"""Settles the conflicts among the devices of one resource.

Two devices conflict if they have the same ID or the same kubelet ID, or if they are one physical device. There may also
be more devices than a limit allows. In each case the device that was there first wins, since a pod may hold it, and the
spec is reported as unusable.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from devledger.api import limits
from devledger.api.spec import ResourceSpec
from devledger.devices.device import HostDevice
from devledger.devices.identity import hardware_id
from devledger.sources.naming import NamedDevice
from devledger.sources.overlaps import find_duplicates, is_same_device
from devledger.sources.source import ScanContext

TOO_MANY_DEVICES_MESSAGE = f"with it the node has more than {limits.DEVICES_PER_NODE} devices; match fewer"


class _IdAndFile(NamedTuple):
    """A device's ID, and the main file that a container gets for that ID."""

    id: str
    host_path: str | None


def _get_id_and_file(device: HostDevice) -> _IdAndFile:
    host_path = device.attachments[0].host_path if device.attachments else None
    return _IdAndFile(device.row.id, host_path)


def resolve_conflicts(
    scan: ScanContext,
    resource: ResourceSpec,
    field_path: str,
    named_devices: list[NamedDevice],
    previous_devices: Sequence[HostDevice],
    max_devices: int,
) -> list[NamedDevice]:
    """Returns the devices that may stay, in the order in which they were given."""
    if _is_free_of_conflicts(resource, named_devices, max_devices):
        return named_devices
    positions = {named.match: position for position, named in enumerate(named_devices)}
    kept = _sort_by_seniority(named_devices, previous_devices)
    kept = _drop_clashing_ids(scan, resource, kept)
    kept = _drop_second_ids(scan, kept, previous_devices)
    kept = _apply_limits(scan, kept, max_devices, field_path)
    return sorted(kept, key=lambda named: positions[named.match])


def _uses_hashed_kubelet_ids(resource: ResourceSpec) -> bool:
    return resource.serve and resource.kubelet_ids == "GenericDevicePlugin"


def _is_free_of_conflicts(resource: ResourceSpec, named_devices: Sequence[NamedDevice], max_devices: int) -> bool:
    """Runs a quick test that spares nearly every scan the slower search for the devices that must give way."""
    devices = [named.device for named in named_devices]
    count = len(devices)
    if count > max_devices:
        return False
    if len({device.row.id for device in devices}) < count:
        return False
    if len({device.hardware for device in devices}) < count:
        return False
    if count * max(group.count for group in resource.groups) > limits.KUBELET_IDS_PER_RESOURCE:
        return False
    if _uses_hashed_kubelet_ids(resource) and len({device.hashed for device in devices}) < count:
        return False
    return not any(find_duplicates(named_devices))


def _sort_by_seniority(
    named_devices: Sequence[NamedDevice], previous_devices: Sequence[HostDevice]
) -> list[NamedDevice]:
    """Puts the unchanged devices first, then those whose ID or main file has changed, and the new ones last."""
    previous_by_hardware = {device.hardware: _get_id_and_file(device) for device in previous_devices}
    unchanged, changed, new = [], [], []
    for named in named_devices:
        previous = previous_by_hardware.get(named.device.hardware)
        if previous is None:
            new.append(named)
        elif previous == _get_id_and_file(named.device):
            unchanged.append(named)
        else:
            changed.append(named)
    return unchanged + changed + new


def _drop_clashing_ids(
    scan: ScanContext, resource: ResourceSpec, named_devices: Sequence[NamedDevice]
) -> list[NamedDevice]:
    """Keeps the first device with each ID and each hashed kubelet ID, and makes `hardware` unique among those."""
    by_id: dict[str, NamedDevice] = {}
    by_hashed_text: dict[str | None, NamedDevice] = {}
    used_hardware: set[str] = set()
    for named in named_devices:
        device = named.device
        if device.row.id in by_id:
            _report_id_clash(scan, by_id[device.row.id], named)
            continue
        if _uses_hashed_kubelet_ids(resource) and device.hashed and device.hashed in by_hashed_text:
            clash = f"{device.row.id} and {by_hashed_text[device.hashed].device.row.id} get the same hash"
            advice = "remove `kubeletIDs: GenericDevicePlugin`, or one of them"
            scan.report_invalid_spec(named.group.field_path, f"{clash}; {advice}")
            continue
        kept = named
        if device.hardware in used_hardware:
            kept = scan.remember(_make_hardware_unique, named)
        by_id[device.row.id] = kept
        by_hashed_text[device.hashed] = kept
        used_hardware.add(kept.device.hardware)
    return list(by_id.values())


def _report_id_clash(scan: ScanContext, first: NamedDevice, second: NamedDevice) -> None:
    if first.device.hardware == second.device.hardware and first.device.hashed == second.device.hashed:
        return  # Groups that overlap describe one device twice, which is harmless.
    if is_same_device(first.match, second.match):
        _report_duplicate(scan, first, second)
        return
    if first.device.row.port != second.device.row.port:
        advice = "use {port} in `id`"
    elif first.match.name != second.match.name:
        advice = "use {name} in `id`"
    else:
        advice = "give each its own group and `id`"
    clash = f'{second.match.label} and {first.match.label} both get the ID "{second.device.row.id}"'
    scan.report_invalid_spec(second.group.field_path, f"{clash}; {advice} to tell them apart")


def _report_duplicate(scan: ScanContext, first: NamedDevice, second: NamedDevice) -> None:
    message = (
        f'{second.match.label} as "{second.device.row.id}" is the same device as'
        f' {first.match.label} as "{first.device.row.id}"; match only one of them, and use `count` to share a device'
    )
    scan.report_invalid_spec(second.group.field_path, message)


def _make_hardware_unique(scan: ScanContext, named: NamedDevice) -> NamedDevice:
    device = named.device
    group_name = named.group.field_path.rpartition(".")[2]  # Such as `groups[1]`.
    hardware = f"{device.hardware}+{device.hashed}+{group_name}"
    device = device.replace(hardware=hardware).replace_in_row(hardware_id=hardware_id(scan.host.node_name, hardware))
    return replace(named, device=device)


def _drop_second_ids(
    scan: ScanContext, named_devices: list[NamedDevice], previous_devices: Sequence[HostDevice]
) -> list[NamedDevice]:
    """Leaves each physical device one ID.

    A second ID that was served already stays listed, so that the pod that holds it is not evicted. It is withheld, so
    that no new pod gets it.
    """
    duplicates: set[NamedDevice] = set()
    for first, second in find_duplicates(named_devices):
        if first not in duplicates and second not in duplicates:
            _report_duplicate(scan, first, second)
            duplicates.add(second)
    if not duplicates:
        return named_devices

    previously_served = {_get_id_and_file(device) for device in previous_devices}
    kept = []
    for named in named_devices:
        if named not in duplicates:
            kept.append(named)
        elif _get_id_and_file(named.device) in previously_served:
            kept.append(scan.remember(_withhold, named))
    return kept


def _withhold(_: ScanContext, named: NamedDevice) -> NamedDevice:
    return named.with_row(withheld=named.group.resource.serve)


def _apply_limits(
    scan: ScanContext, named_devices: list[NamedDevice], max_devices: int, field_path: str
) -> list[NamedDevice]:
    if len(named_devices) > max_devices:
        scan.report_too_many(field_path, TOO_MANY_DEVICES_MESSAGE)
    kept = []
    replica_count = 0
    for named in named_devices[:max_devices]:
        replica_count += named.device.row.replicas or 1
        if replica_count > limits.KUBELET_IDS_PER_RESOURCE:
            message = f"it has more than {limits.KUBELET_IDS_PER_RESOURCE} replicas in all; lower `count`"
            scan.report_too_many(field_path, message)
            break
        kept.append(named)
    return kept
