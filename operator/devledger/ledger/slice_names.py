"""Remembers which device each name in another DRA driver's slices has stood for, and notices when that changes.

A claim records only names. If the agent first sees a claim after one of its names has passed to another device, as
after an outage, it must know whether the pod started before that or after. The slice tells when it was last written:

- A pod that started later got the device that the name means now.
- An earlier one may have got either, because that write need not be the one that renamed. Its device is `unknown`.

Nothing else on the node settles it. The kubelet's DRA checkpoint has only names too, and CDI specs differ by vendor.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from devledger.api import limits
from devledger.history.records import UNKNOWN
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.plugin_ids.dra import SliceDevice


class Meaning(NamedTuple):
    """What one name stands for."""

    device: str
    """The UUID, serial number or PCI address that the slice gives."""
    renamed_by: datetime | None = None
    """The latest time at which the name can have passed to this device. None if it was never seen on another."""


SliceNames = Mapping[str, Mapping[str, Meaning]]
"""By driver, and then by kubelet ID. A name stays while it is in no slice, since it may return for another device."""


def update_names(before: SliceNames, slices: Mapping[str, Mapping[str, SliceDevice]]) -> SliceNames:
    """Returns the names as the slices have them now. They stay the same object if none has changed."""
    names = dict(before)
    for driver, entries in slices.items():
        meanings = dict(before.get(driver, {}))
        for kubelet_id, entry in entries.items():
            device = entry.uuid or entry.serial or entry.pci_address
            if not device:
                continue
            previous = meanings.get(kubelet_id)
            if previous is None:
                meanings[kubelet_id] = Meaning(device)
            elif previous.device not in (entry.uuid, entry.serial, entry.pci_address):
                meanings[kubelet_id] = Meaning(device, entry.written_at)

        unlisted_ids = [kubelet_id for kubelet_id in meanings if kubelet_id not in entries]
        for kubelet_id in unlisted_ids[: -limits.DEVICES_PER_NODE]:
            del meanings[kubelet_id]
        if meanings:
            names[driver] = meanings
    return before if names == before else names


def mark_ambiguous_devices(ledger: Ledger, names: SliceNames) -> Ledger:
    """Makes a held device `unknown` if its name has yet to be looked up, and may have changed since the hold began."""
    marked_holds = []
    for hold in ledger.live.values():
        assignment = hold.assignment
        meanings = names.get(assignment.resource)
        if not meanings:
            continue
        devices = []
        for shown in assignment.devices:
            meaning = meanings.get(shown.kubelet_id)
            awaits_lookup = shown.id == shown.kubelet_id
            if awaits_lookup and meaning and meaning.renamed_by and assignment.started_at < meaning.renamed_by:
                devices.append(shown.replace(id=UNKNOWN, unknown=True))
            else:
                devices.append(shown)
        if devices != assignment.devices:
            marked_holds.append(hold.with_assignment(devices=devices))
    return ledger.update(marked_holds)
