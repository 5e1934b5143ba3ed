"""Builds the status's report of what the node can measure, with one entry for the devices that are alike in that.

It has no counts and no samples, so it changes only when an ability or a resource does.
"""

from collections.abc import Iterable
from typing import NamedTuple

from devledger.api.measuring import Measure, Measuring
from devledger.devices.device import HostDevice
from devledger.devices.use import OPEN_FILES_ABILITIES, Abilities, Method, UseReading

_NO_FILE = Abilities(limit="no file and no driver of these devices is known")
_MAX_MESSAGE_LENGTH = 256


class _Kind(NamedTuple):
    method: Method | None
    abilities: Abilities
    failure: str | None = None


def list_measuring(devices: Iterable[HostDevice], reading: UseReading) -> list[Measuring]:
    resources_by_kind: dict[_Kind, set[str]] = {}
    for device in devices:
        resources = resources_by_kind.setdefault(_classify(device, reading), set())
        if device.row.resource:
            resources.add(device.row.resource)

    entries = []
    for kind, resources in resources_by_kind.items():
        entry = Measuring(
            method=kind.method.value if kind.method else None,
            resources=sorted(resources),
            measured=[measure for measure in Measure if measure in kind.abilities.measured],
            message=(kind.failure or kind.abilities.limit)[:_MAX_MESSAGE_LENGTH],
            failed=kind.failure is not None,
        )
        entries.append(entry)
    return sorted(entries, key=lambda entry: (entry.method or "", entry.resources, entry.message))


def list_unmeasured(devices: Iterable[HostDevice], why: str) -> list[Measuring]:
    """Returns the report of a node whose processes the agent does not see."""
    resources = {device.row.resource for device in devices if device.row.resource}
    return [Measuring(resources=sorted(resources), message=why)]


def _classify(device: HostDevice, reading: UseReading) -> _Kind:
    if use := reading.devices.get(device.hardware):
        return _Kind(use.method, use.abilities, use.failure)
    if device.row.paths or device.attachments:
        # Most likely it has appeared since the reading. Saying so now saves a write after the next one.
        return _Kind(Method.OPEN_FILES, OPEN_FILES_ABILITIES)
    return _Kind(None, _NO_FILE)
