"""Which rows of an inventory a cordon concerns."""

from collections.abc import Iterable, Mapping

from devledger.api.status import CordonNote, Device
from devledger.devices.device import HostDevice

Cordons = Mapping[str, CordonNote]
"""By the ID that they name, the oldest cordon of each device. The oldest of all comes first."""


def _ids(row: Device) -> set[str | None]:
    return {row.id, row.parent, *(twin.partition("=")[2] for twin in row.same_as)}


def covers(device_id: str, row: Device) -> bool:
    """The device itself in any resource and under any name there, and its partitions."""
    return device_id in _ids(row)


class Cordoned:
    """Also knows a card that a pod holds under an earlier ID, and one that another plugin names otherwise."""

    def __init__(self, cordons: Cordons, known: Iterable[HostDevice] = ()) -> None:
        self._cordons = cordons
        self._named = {device.hardware: device.row.id for device in known if device.row.id in cordons}

    def note(self, device: HostDevice) -> CordonNote | None:
        ids = self._cordons.keys() & {*_ids(device.row), self._named.get(device.hardware)}
        return next(note for each, note in self._cordons.items() if each in ids) if ids else None

    def marked(self, device: HostDevice) -> HostDevice:
        return device.with_row(cordoned=True, cordon=note) if (note := self.note(device)) else device
