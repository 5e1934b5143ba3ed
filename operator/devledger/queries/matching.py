"""The devices that a user means by an ID, its start, NODE/ID, a serial number, a PCI address or a path."""

from collections.abc import Iterator

from devledger.api.status import Device, HeldDevice
from devledger.queries.census import Census

Matches = dict[tuple[str, str | None, str], set[str]]
"""Devices by node, resource and ID, with their paths."""


def matching(query: str, census: Census) -> Matches:
    """The devices that `query` names, in every resource, and their MIG devices.

    It is read as a prefix only if it names none whole.
    """
    known: list[tuple[str, str | None, Device | HeldDevice]] = [
        *((node, row.resource, row) for node, row in census.devices),
        *((one.node, one.resource, one.device) for one in census.tenures if not one.device.unknown),
    ]
    named = {
        (node, device.id)
        for node, _, device in known
        for spelling in _spellings(device)
        if query in (spelling, f"{node}/{spelling}") or (spelling.startswith("/") and query == node + spelling)
    }
    if not named:
        start = query.lower()
        named = {
            (node, device.id)
            for node, _, device in known
            for one in filter(None, (device.id, device.parent))
            if one.lower().startswith(start) or ("/" in start and f"{node}/{one}".lower().startswith(start))
        }
    same = {(node, other) for node, row in census.devices if (node, row.id) in named for other in row.same_as}
    matches: Matches = {}
    for node, resource, device in known:
        if (node, device.id) in named or (node, device.parent) in named or (node, f"{resource}={device.id}") in same:
            matches.setdefault((node, resource, device.id), set()).update(device.paths)
    return matches


def _spellings(device: Device | HeldDevice) -> Iterator[str]:
    if isinstance(device, HeldDevice):
        others = [device.kubelet_id]
    else:  # An address as sysfs, lspci and nvidia-smi spell it.
        address = device.pci_bus_id or ""
        others = [address, address.removeprefix("0000:"), address and address.upper().zfill(16)]
    return filter(None, (device.id, device.parent, device.serial, *others, *device.paths))
