"""Which rows of an inventory a cordon covers."""

from collections.abc import Iterable, Mapping

from devledger.api.status import CordonNote, Device
from devledger.devices.device import HostDevice

Cordons = Mapping[str, CordonNote]
"""The oldest cordon of each device, by the ID that it names. The oldest of all comes first."""


def _names_of(row: Device) -> set[str | None]:
    """Returns the row's own ID, that of the card which it is a part of, and its IDs in other resources."""
    other_ids = [twin.partition("=")[2] for twin in row.same_as]
    return {row.id, row.parent, *other_ids}


def covers(device_id: str, hardware_id: str | None, row: Device) -> bool:
    """Returns whether a cordon covers the row: the device itself under any of its names, or a partition of it."""
    return device_id in _names_of(row) or (hardware_id is not None and hardware_id == row.hardware_id)


class Cordoned:
    """Finds the cordon of a device on the node.

    A cordon that was written by hand may have only the device's ID. Its hardware is then looked up among the `known`
    devices, so that it also covers the card where a pod holds it under an earlier ID, or another plugin names it.
    """

    def __init__(self, cordons: Cordons, known: Iterable[HostDevice] = ()) -> None:
        self._cordons = cordons
        self._cordoned_id_by_hardware = {note.hardware_id: name for name, note in cordons.items() if note.hardware_id}
        for device in known:
            if device.row.id in cordons and device.row.hardware_id:
                self._cordoned_id_by_hardware[device.row.hardware_id] = device.row.id

    def note(self, device: HostDevice) -> CordonNote | None:
        """Returns the oldest cordon that covers the device."""
        names = _names_of(device.row)
        names.add(self._cordoned_id_by_hardware.get(device.row.hardware_id or ""))
        if self._cordons.keys().isdisjoint(names):
            return None
        return next(note for name, note in self._cordons.items() if name in names)

    def marked(self, device: HostDevice) -> HostDevice:
        """Returns the device with its cordon in its row."""
        note = self.note(device)
        return device.replace_in_row(cordoned=True, cordon=note) if note else device
