"""Which rows of an inventory a cordon covers. The agent and the operator apply the same rule.

A cordon covers the device with its hardware ID, under any name, and that device's partitions. It also covers the device
with its ID, unless that is known to be another one: the cordoned device is listed under a new name, or each of the two
has a UUID or a serial number of its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from devledger.api.cordon import DeviceCordon
from devledger.api.status import CordonFacts, CordonNote, Device
from devledger.devices.device import HostDevice
from devledger.devices.identity import is_portable, is_unique

Cordons = Mapping[str, Sequence[CordonNote]]
"""A node's cordons, by the ID that they name. Those that roam from other nodes are under their hardware ID."""


def get_hardware_id(cordon: DeviceCordon) -> str | None:
    """A cordon that was written by hand may lack the field, but a UUID is a hardware ID too."""
    spec = cordon.spec
    return spec.hardware_id or (spec.device if is_unique(spec.device) else None)


def follows_renames(note: CordonNote | None) -> bool:
    """Returns whether the row with this note is sure to stay cordoned under another ID."""
    return note is not None and note.hardware_id is not None


def is_same_hardware(hardware_id: str, row: Device) -> bool:
    """Returns whether the row is of this device, or of a partition of it."""
    return hardware_id in (row.hardware_id, row.parent)


def find_name_on_node(cordon: DeviceCordon, node_name: str) -> str | None:
    """Returns the name by which the cordon applies to a node, as a key of `Cordons`, or None if it does not apply."""
    if node_name == cordon.spec.node:
        return cordon.spec.device
    if cordon.status.roaming and node_name not in cordon.status.shared_with:
        return get_hardware_id(cordon)
    return None


def select_covered_rows(cordon: DeviceCordon, node_name: str, rows: Sequence[Device]) -> list[Device]:
    """Returns those of a node's rows that the cordon covers. `rows` must be all of them."""
    name = find_name_on_node(cordon, node_name)
    if name is None:
        return []
    cordoned = Cordoned({name: [cordon.note]}, rows)
    return [row for row in rows if cordoned.list_notes(row)]


def _list_own_names(row: Device) -> set[str]:
    """Returns the row's own ID, and its IDs in other resources."""
    return {row.id, *(twin.partition("=")[2] for twin in row.same_as)}


def _is_other_hardware(note: CordonNote, row: Device) -> bool:
    if not (note.hardware_id and row.hardware_id) or note.hardware_id == row.hardware_id:
        return False
    return is_portable(note.hardware_id) and is_portable(row.hardware_id)


class Cordoned:
    """Finds the cordons of a device on the node.

    A cordon that was written by hand may have only the device's ID. Its hardware is then looked up among the `known`
    rows, so that it also covers the card where a pod holds it under an earlier ID, or another plugin names it.
    """

    def __init__(self, cordons: Cordons, known: Iterable[Device] = ()) -> None:
        self._by_name: defaultdict[str, list[CordonNote]] = defaultdict(list)
        self._by_hardware: defaultdict[str, list[CordonNote]] = defaultdict(list)
        names_by_hardware: defaultdict[str, set[str]] = defaultdict(set)
        for row in known:
            if row.hardware_id:
                names_by_hardware[row.hardware_id].update(_list_own_names(row))
                self._by_hardware[row.hardware_id] += [note for note in cordons.get(row.id, ()) if not note.hardware_id]

        for name, notes in cordons.items():
            for note in notes:
                if note.hardware_id:
                    self._by_hardware[note.hardware_id].append(note)
                for present_name in names_by_hardware.get(note.hardware_id or "", {name}):
                    self._by_name[present_name].append(note)

    def list_notes(self, row: Device) -> list[CordonNote]:
        """Returns the cordons that cover the row, the oldest first."""
        notes = [*self._by_hardware.get(row.hardware_id or "", ()), *self._by_name.get(row.parent or "", ())]
        notes += [note for note in self._by_name.get(row.id, ()) if not _is_other_hardware(note, row)]
        for twin_name in _list_own_names(row) - {row.id}:
            notes += self._by_name.get(twin_name, ())
        note_by_name = {note.name: note for note in notes}
        return sorted(note_by_name.values(), key=lambda note: (note.since.timestamp() if note.since else 0, note.name))

    def note(self, device: HostDevice) -> CordonNote | None:
        """Returns the oldest cordon that covers the device, with the later ones as its `others`."""
        if not self._by_name:
            return None
        notes = self.list_notes(device.row)
        if len(notes) < 2:
            return notes[0] if notes else None
        oldest, *later = notes
        return oldest.replace(others=[CordonFacts.model_validate(dict(note)) for note in later])

    def marked(self, device: HostDevice) -> HostDevice:
        """Returns the device with its cordons in its row."""
        note = self.note(device)
        return device.replace_in_row(cordoned=True, cordon=note) if note else device
