"""Scans one resource: matches its groups, names the devices, and makes sure that each is listed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from devledger.api import limits
from devledger.api.spec import ResourceSpec
from devledger.devices.device import HostDevice
from devledger.devices.globs import is_below
from devledger.sources.conflicts import TOO_MANY_DEVICES_MESSAGE, resolve_conflicts
from devledger.sources.control import resolve_group_control_files
from devledger.sources.host import describe_os_error
from devledger.sources.naming import NamedDevice, name_devices
from devledger.sources.source import Group, Match, ScanContext, Source, make_printable, makes_resource_unusable

# This is higher than the limit on devices, since several groups may match the same device.
_MAX_MATCHES = 4 * limits.DEVICES_PER_NODE


@dataclass(frozen=True)
class Resource:
    """A resource of the spec, with each group bound to its source."""

    spec: ResourceSpec
    field_path: str
    """Where the resource is in the spec. Problems point there."""
    groups: tuple[Group, ...]

    @classmethod
    def from_spec(cls, spec: ResourceSpec, field_path: str, sources: Sequence[Source]) -> Self:
        sources_by_name = {source.name: source for source in sources}
        groups = []
        for position, group_spec in enumerate(spec.groups):
            source = sources_by_name[group_spec.source]
            groups.append(Group(group_spec, f"{field_path}.groups[{position}]", spec, source))
        return cls(spec, field_path, tuple(groups))


class ScanResult(NamedTuple):
    named_devices: list[NamedDevice]
    source_errors: dict[str, str]
    """Why a source could not read the host, by its name. Its devices are then the previous ones, marked stale."""


def scan_resource(
    scan: ScanContext, resource: Resource, previous_devices: Sequence[HostDevice], max_devices: int
) -> ScanResult:
    """Returns the resource's devices that can be told apart. `scan.problems` says what is wrong with the others.

    `previous_devices` are the resource's devices in the last survey. They keep their place if a new device clashes with
    them or exceeds a limit.
    """
    matches_by_group: dict[Group, Sequence[Match]] = {}
    source_errors: dict[str, str] = {}
    failed_groups: dict[str, Group] = {}
    for group in resource.groups:
        try:
            # Devices come and go, but /dev does not. If it is missing, the agent has lost its view of the host, and
            # `find` raises an error so that the devices do not count as removed.
            if _has_files_in_dev(previous_devices):
                scan.host.find("/dev")
            matches_by_group[group] = scan.remember(_match_group, group)
        except OSError as error:
            source_errors[group.source.name] = make_printable(describe_os_error(error))
            failed_groups[group.source.name] = group
        if sum(len(matches) for matches in matches_by_group.values()) > _MAX_MATCHES:
            scan.report_too_many(resource.field_path, TOO_MANY_DEVICES_MESSAGE)
            break

    usable = [(group, matches) for group, matches in matches_by_group.items() if group.source.name not in source_errors]
    named_devices = name_devices(scan, usable, previous_devices)
    for group in failed_groups.values():
        named_devices += _keep_as_stale(group, previous_devices)
    named_devices = resolve_conflicts(
        scan, resource.spec, resource.field_path, named_devices, previous_devices, max_devices
    )
    return ScanResult(named_devices, source_errors)


def _has_files_in_dev(devices: Sequence[HostDevice]) -> bool:
    for device in devices:
        for attachment in device.attachments:
            if is_below(attachment.host_path, "/dev"):
                return True
    return False


def _match_group(scan: ScanContext, group: Group) -> Sequence[Match]:
    """Matches a group, and checks its control files even if it has no devices."""
    matches = group.source.match(scan, group)
    first_control_problem = len(scan.problems)
    source_control_files = matches[0].device.control if matches else ()
    scan.remember(resolve_group_control_files, group, source_control_files)
    if not matches:
        # A control path that is missing harms nobody yet, but one that is forbidden is a mistake already.
        control_problems = scan.problems[first_control_problem:]
        scan.problems[first_control_problem:] = [
            problem for problem in control_problems if makes_resource_unusable(problem)
        ]
    return matches


def _keep_as_stale(failed_group: Group, previous_devices: Sequence[HostDevice]) -> list[NamedDevice]:
    """Returns the previous devices of a source that has failed, marked stale."""
    named_devices = []
    for device in previous_devices:
        if device.row.source == failed_group.source.name:
            stale_device = device.replace_in_row(stale=True)
            match = Match(stale_device, label=device.row.id, name="")
            named_devices.append(NamedDevice(stale_device, match, failed_group, raw_id=device.row.id))
    return named_devices
