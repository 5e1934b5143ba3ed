"""Recognises a physical device that is reached twice, through different links, groups or resources."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from devledger.api.status import Problem
from devledger.sources.naming import NamedDevice
from devledger.sources.source import Match, ScanContext


class Duplicate(NamedTuple):
    """Two entries of a list that are one physical device."""

    first: NamedDevice
    second: NamedDevice


def is_same_device(first: Match, second: Match) -> bool:
    """Says whether two matches are one physical device.

    Two matches that merely have a file in common, such as a sound card's control node, are different devices.
    """
    if not first.exclusive_parts or not second.exclusive_parts:
        return False
    first_parts = set(first.exclusive_parts)
    second_parts = set(second.exclusive_parts)
    if first_parts <= second_parts or second_parts <= first_parts:
        return True
    # Two different paths that lead to one main file are two names for one device.
    same_main_part = first.exclusive_parts[0] == second.exclusive_parts[0]
    return same_main_part and first.device.row.paths[:1] != second.device.row.paths[:1]


def find_duplicates(named_devices: Sequence[NamedDevice]) -> Iterator[Duplicate]:
    all_parts: list[str] = []
    for named in named_devices:
        all_parts += named.match.exclusive_parts
    if len(set(all_parts)) == len(all_parts):
        return  # No part is shared, which is the usual case.

    owners_by_part: dict[str, list[NamedDevice]] = defaultdict(list)
    for named in named_devices:
        candidates: list[NamedDevice] = []
        for part in named.match.exclusive_parts:
            candidates += owners_by_part[part]
        for earlier in dict.fromkeys(candidates):
            if is_same_device(earlier.match, named.match):
                yield Duplicate(earlier, named)
        for part in named.match.exclusive_parts:
            owners_by_part[part].append(named)


def _find_devices_in_directories(named_devices: Sequence[NamedDevice]) -> list[Duplicate]:
    """Pairs each device that is a directory with every other device that has one of the files in it."""
    directories = [named for named in named_devices if named.match.contained_parts]
    pairs = []
    for directory in directories:
        contained_parts = set(directory.match.contained_parts)
        for named in named_devices:
            if named is directory or is_same_device(directory.match, named.match):
                continue
            if not contained_parts.isdisjoint(named.match.exclusive_parts):
                pairs.append(Duplicate(directory, named))
    return pairs


def mark_devices_in_two_resources(
    scan: ScanContext, named_devices: list[NamedDevice]
) -> tuple[list[NamedDevice], list[Problem]]:
    """Returns the devices with `sameAs` filled in, and a problem for each pair of resources that share devices.

    Both resources list such a device, and `ledger/twins.py` sees to it that only one at a time gives it out. The list
    must be grouped by resource.
    """
    duplicates = []
    has_several_resources = named_devices and named_devices[0].group.resource is not named_devices[-1].group.resource
    if has_several_resources:
        duplicates = list(find_duplicates(named_devices))
    duplicates_by_resources = _group_by_resources(duplicates)
    in_directories = _find_devices_in_directories(named_devices)

    aliases: dict[NamedDevice, list[str]] = defaultdict(list)
    for first, second in chain(in_directories, *duplicates_by_resources.values()):
        aliases[first].append(f"{second.group.resource.name}={second.device.row.id}")
        aliases[second].append(f"{first.group.resource.name}={first.device.row.id}")
    if not aliases:
        return named_devices, []

    # A directory keeps its own hardware ID, since the nodes in it come and go.
    hardware_ids = _share_hardware_ids(duplicates_by_resources.values())
    marked = []
    for named in named_devices:
        if named in aliases:
            marked.append(scan.remember(_set_same_as, named, tuple(aliases[named]), hardware_ids.get(named)))
        else:
            marked.append(named)
    problems = [_describe_shared_devices(pairs) for pairs in _group_by_resources(duplicates + in_directories).values()]
    return marked, problems


def _group_by_resources(duplicates: Iterable[Duplicate]) -> dict[tuple[str, str], list[Duplicate]]:
    """Groups the pairs by the names of their two resources, and leaves out those within one resource."""
    duplicates_by_resources = defaultdict(list)
    for duplicate in duplicates:
        first, second = duplicate
        if first.group.resource is not second.group.resource:
            duplicates_by_resources[first.group.resource.name, second.group.resource.name].append(duplicate)
    return duplicates_by_resources


def _share_hardware_ids(duplicates_by_resources: Iterable[Sequence[Duplicate]]) -> dict[NamedDevice, str | None]:
    """Gives a device the hardware ID that it has in the first resource which reaches it.

    A device of one resource may cover several of another, as a bundle does. Those keep IDs of their own.
    """
    hardware_ids: dict[NamedDevice, str | None] = {}
    for duplicates in duplicates_by_resources:
        partner_counts = Counter(chain.from_iterable(duplicates))
        for first, second in duplicates:
            if partner_counts[first] == 1 and partner_counts[second] == 1:
                hardware_ids.setdefault(second, hardware_ids.get(first, first.device.row.hardware_id))
    return hardware_ids


def _describe_shared_devices(duplicates: Sequence[Duplicate]) -> Problem:
    first, second = duplicates[0]
    message = (
        f"{first.device.row.id} of {first.group.resource.name} and"
        f" {second.device.row.id} of {second.group.resource.name} are one device"
    )
    if len(duplicates) > 1:
        message += f", as are {len(duplicates) - 1} more pairs"
    if all(_can_be_held_at_once(duplicate) for duplicate in duplicates):
        message += ", so two pods can get it at once"
    else:
        message += ", so a pod that holds it through one resource takes it away from the other"
    message += "; unless that is meant, take it out of one resource"
    return Problem(reason="DeviceInTwoResources", field="resources", message=message)


def _can_be_held_at_once(duplicate: Duplicate) -> bool:
    """That is so if another plugin serves one of the two resources, or if both share the device."""
    if not all(named.group.resource.serve for named in duplicate):
        return True
    return all(named.device.row.replicas or named.group.resource.share_memory for named in duplicate)


def _set_same_as(_: ScanContext, named: NamedDevice, aliases: tuple[str, ...], hardware_id: str | None) -> NamedDevice:
    return named.with_row(same_as=sorted(set(aliases)), hardware_id=hardware_id or named.device.row.hardware_id)
