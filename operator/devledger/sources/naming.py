"""Turns matches into devices of a resource, by giving each its ID and applying the rest of its group's settings.

An ID starts as a *raw ID*, which is the group's `id` template filled in, the content of its `idFrom` file, or the
source's default. A raw ID may hold any characters, so it is cleaned and shortened. If that makes two different raw IDs
equal, a hash of the raw ID tells them apart. How such a clash was settled is remembered, so that each device gets the
same ID again when it is replugged, whether or not the other one is there.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from devledger.api import limits
from devledger.devices import identity, ids
from devledger.devices.device import HostDevice
from devledger.devices.globs import normalise_path
from devledger.sources.control import resolve_group_control_files
from devledger.sources.host import describe_os_error
from devledger.sources.source import Group, Match, ScanContext, describe_forbidden_path


class _NoIdError(Exception):
    """A group's `id` or `idFrom` gives no ID for a device. The message tells the user why."""


@dataclass(frozen=True, eq=False, slots=True)
class NamedDevice:
    """A device of a resource, with the match and the group that it came from."""

    device: HostDevice
    match: Match
    group: Group
    raw_id: str | None
    """The text that the ID was made from, or None if the group cannot name the device."""

    def with_row(self, **changes: object) -> "NamedDevice":
        return replace(self, device=self.device.replace_in_row(**changes))


def name_devices(
    scan: ScanContext, matches_by_group: Sequence[tuple[Group, Sequence[Match]]], previous_devices: Sequence[HostDevice]
) -> list[NamedDevice]:
    """Names every match. A device that can no longer be named keeps its previous ID, or is dropped if it has none."""
    paths_by_hardware: dict[str, set[str]] = defaultdict(set)
    for _, matches in matches_by_group:
        for match in matches:
            if match.may_share_hardware:
                paths_by_hardware[match.device.hardware].add(match.device.attachments[0].host_path)

    calls = []
    for group, matches in matches_by_group:
        for match in matches:
            shares_hardware = match.may_share_hardware and len(paths_by_hardware[match.device.hardware]) > 1
            calls.append((group, match, shares_hardware))
    named_devices = scan.remember_each(_name_device, calls)

    if all(named.raw_id == named.device.row.id for named in named_devices):
        return named_devices
    return _settle_ids(scan, named_devices, previous_devices)


def _settle_ids(
    scan: ScanContext, named_devices: Sequence[NamedDevice], previous_devices: Sequence[HostDevice]
) -> list[NamedDevice]:
    """Deals with the devices that got no ID, and with those whose raw IDs became equal when they were cleaned."""
    previous_ids = {device.hardware: device.row.id for device in previous_devices}
    raw_ids_by_id: dict[str, set[str]] = defaultdict(set)
    for named in named_devices:
        raw_ids_by_id[named.device.row.id].add(named.raw_id or named.device.row.id)
    resource_name = named_devices[0].group.resource.name
    contested_ids = dict(scan.contested_ids.get(resource_name, {}))
    reserved_ids = set(contested_ids.values())

    settled = []
    for named in named_devices:
        cleaned_id = named.device.row.id
        previous_id = previous_ids.get(named.device.hardware)
        raw_ids = raw_ids_by_id[cleaned_id]
        is_contested = len(raw_ids) > 1 or cleaned_id in reserved_ids
        if named.raw_id is None:
            if previous_id:
                settled.append(named.with_row(id=previous_id, stale=True))
            continue
        if cleaned_id == named.raw_id or (cleaned_id == previous_id and not is_contested):
            settled.append(named)
            continue

        hashed_id = ids.make_hashed_id(named.raw_id)
        earlier_id = previous_id if previous_id in (cleaned_id, hashed_id) else contested_ids.get(hashed_id)
        if earlier_id == cleaned_id and (previous_id == cleaned_id or cleaned_id not in raw_ids):
            # It keeps the plain ID, unless a device whose ID needs no cleaning has taken that during its absence.
            contested_ids[hashed_id] = cleaned_id
            settled.append(named)
        elif is_contested or earlier_id == hashed_id:
            contested_ids[hashed_id] = hashed_id
            settled.append(scan.remember(_use_hashed_id, named))
        else:
            settled.append(named)

    if contested_ids:
        newest_entries = list(contested_ids.items())[-limits.DEVICES_PER_NODE :]
        scan.contested_ids[resource_name] = dict(newest_entries)
    return settled


def _use_hashed_id(_: ScanContext, named: NamedDevice) -> NamedDevice:
    return named.with_row(id=ids.make_hashed_id(named.raw_id or ""))


def _name_device(scan: ScanContext, group: Group, match: Match, shares_hardware: bool) -> NamedDevice:
    spec = group.spec
    device = match.device
    suffix = f"-{match.name}" if shares_hardware else ""
    try:
        raw_id = _compute_configured_id(scan, group, match) or device.row.id + suffix
    except _NoIdError as error:
        raw_id = None
        field_name = "id" if spec.id else "idFrom"
        scan.report_invalid_spec(f"{group.field_path}.{field_name}", str(error))
    if suffix:
        device = device.replace(hardware=device.hardware + suffix)
    row = device.row.replace(
        id=ids.make_id(raw_id or ""),
        hardware_id=_compute_hardware_id(scan.host.node_name, device, raw_id if spec.id_from else None),
        resource=group.resource.name,
        model=spec.model or device.row.model,
        attributes=device.row.attributes | spec.attributes,
        replicas=spec.count if spec.count > 1 else None,
    )
    control = scan.remember(resolve_group_control_files, group, device.control)
    device = device.replace(row=row, control=control)
    return NamedDevice(device, match, group, raw_id)


def _compute_hardware_id(node: str, device: HostDevice, id_from_sysfs: str | None) -> str:
    """Returns the hardware ID of a device whose row still has its source's own ID and model."""
    if id_from_sysfs and device.hardware.startswith("path:"):
        # What sysfs says of a plain file follows the device, while its path may change at a reboot.
        unique_id = id_from_sysfs if identity.is_unique(id_from_sysfs) else None
        return identity.hardware_id(node, f"id:{id_from_sysfs}", unique_id=unique_id)
    return device.row.hardware_id or identity.identify(node, device)


def _compute_configured_id(scan: ScanContext, group: Group, match: Match) -> str | None:
    """Returns the raw ID that the group's `id` or `idFrom` gives, or None if the group has neither."""
    template = group.spec.id or group.spec.id_from
    if not template:
        return None
    placeholders = {
        "name": match.name,
        "number": ids.find_trailing_number(match.name),
        "serial": match.device.row.serial,
        "port": match.device.row.port,
        "node": scan.host.node_name,
        **match.placeholders,
    }
    try:
        filled_template = ids.fill_template(template, placeholders)
    except ids.NoValueError as error:
        raise _NoIdError(f"{match.label} has no {error}; use another placeholder, or match less") from None
    if group.spec.id:
        return filled_template
    return _read_id_file(scan, filled_template)


def _read_id_file(scan: ScanContext, path: str) -> str:
    try:
        file = scan.host.find_or_none(path)
        resolved = file.path if file else normalise_path(path)
        if not scan.host.is_allowed(resolved, "/sys"):
            raise _NoIdError(describe_forbidden_path(path, resolved, "/sys"))
        text = scan.host.read(path)
    except OSError as error:
        raise _NoIdError(describe_os_error(error)) from None
    if not text or "\n" in text or len(text) > limits.ID_LENGTH:
        raise _NoIdError(f"{path} must hold one line of 1 to {limits.ID_LENGTH} characters")
    return text
