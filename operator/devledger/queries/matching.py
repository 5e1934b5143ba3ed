"""Finds the devices that a user means by a name on the command line.

The name may be an ID, the start of one, NODE/ID, a hardware ID, a serial number, a PCI address or a path. Matching has
two steps. The first finds the devices that have the name. The second adds their partitions, and the same hardware under
its other names: in another resource, on another node, or before it was renamed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from devledger.api.status import Device, HeldDevice
from devledger.history.records import UNKNOWN, DeviceUse
from devledger.queries.census import Census, DeviceName


@dataclass
class Match:
    """What is known of the matched devices that have one name. A card and its replacement may both have had it."""

    paths: set[str] = field(default_factory=set)
    serials: set[str] = field(default_factory=set)
    hardware_ids: set[str] = field(default_factory=set)

    def includes(self, device: Device | HeldDevice | DeviceUse) -> bool:
        """Returns whether a device of this name is one of the matched ones."""
        return not device.serial or not self.serials or device.serial in self.serials


Matches = dict[DeviceName, Match]


class _Candidate(NamedTuple):
    """One mention of a device: in an inventory's list, in an assignment or in a record."""

    name: DeviceName
    device: Device | HeldDevice | DeviceUse


def match_devices(query: str, census: Census) -> Matches:
    """Returns the devices that `query` names, under every name that they have or had, and their partitions.

    The query is read as the start of an ID only if it is no device's complete name.
    """
    candidates = list(_iter_candidates(census))
    hits = [candidate for candidate in candidates if _has_name(candidate, query)]
    if not hits:
        hits = [candidate for candidate in candidates if _has_id_prefix(candidate, query.lower())]

    direct_matches = _group_by_name(hits)
    hardware_ids = {hit.device.hardware_id for hit in hits} - {None}
    hit_ids = {(hit.name.node, hit.name.id) for hit in hits}
    aliases: set[tuple[str, str]] = set()  # The node, and RESOURCE=ID of the same device in another resource.
    for name, device in hits:
        if isinstance(device, Device):
            aliases.update((name.node, alias) for alias in device.same_as)
    # NODE/ID asks about that node, also where the device has been in another.
    named_node = None
    if any(query.startswith(f"{hit.name.node}/") for hit in hits):
        named_node = query.partition("/")[0]

    def is_meant(candidate: _Candidate) -> bool:
        name, device = candidate
        if name in direct_matches and direct_matches[name].includes(device):
            return True
        if device.hardware_id in hardware_ids and named_node in (None, name.node):
            return True
        is_partition_of_hit = (name.node, device.parent) in hit_ids
        return is_partition_of_hit or (name.node, f"{name.resource}={name.id}") in aliases

    return _group_by_name(candidate for candidate in candidates if is_meant(candidate))


def _iter_candidates(census: Census) -> Iterator[_Candidate]:
    for node, row in census.devices:
        yield _Candidate(DeviceName(node, row.resource, row.id), row)
    for name, device in census.held_devices:
        if not device.unknown:
            yield _Candidate(name, device)
    for holding in census.iter_holdings():
        if holding.use.id != UNKNOWN:
            yield _Candidate(DeviceName.from_holding(holding), holding.use)


def _group_by_name(candidates: Iterable[_Candidate]) -> Matches:
    matches: Matches = {}
    for name, device in candidates:
        match = matches.setdefault(name, Match())
        if not isinstance(device, DeviceUse):
            match.paths.update(device.paths)
        if device.serial:
            match.serials.add(device.serial)
        if device.hardware_id:
            match.hardware_ids.add(device.hardware_id)
    return matches


def _has_name(candidate: _Candidate, query: str) -> bool:
    node = candidate.name.node
    for spelling in list_spellings(candidate.device):
        if spelling and query in (spelling, f"{node}/{spelling}"):
            return True
        if spelling and spelling.startswith("/") and query == node + spelling:  # Such as node-1/dev/ttyUSB0.
            return True
    return False


def _has_id_prefix(candidate: _Candidate, start: str) -> bool:
    for device_id in (candidate.device.id, candidate.device.parent):
        if device_id is None:
            continue
        if device_id.lower().startswith(start):
            return True
        if "/" in start and f"{candidate.name.node}/{device_id}".lower().startswith(start):
            return True
    return False


def list_spellings(device: Device | HeldDevice | DeviceUse) -> list[str | None]:
    """Returns the complete names by which a user may mean the device."""
    spellings = [device.id, device.hardware_id, device.parent, device.serial]
    if isinstance(device, HeldDevice):
        spellings += [device.kubelet_id, *device.paths]
    elif isinstance(device, Device):
        spellings += device.paths
        if address := device.pci_bus_id:  # As sysfs, lspci and nvidia-smi spell it.
            spellings += [address, address.removeprefix("0000:"), address.upper().zfill(16)]
    return spellings
