"""The log of changes to the hardware. Each is kept until the operator has handled it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from devledger.api import limits
from devledger.api.status import Change, ChangeType, InventoryStatus
from devledger.devices.device import HostDevice
from devledger.devices.fingerprint import Difference, differences, digest, facts_of
from devledger.devices.identity import hardware_id_in_inventory
from devledger.ledger.holds import Hold


def at_most(changes: Sequence[Change], most: int) -> list[Change]:
    """The newest, led by an entry that stands for the rest."""
    if len(changes) <= most:
        return list(changes)
    dropped = changes[: len(changes) - most + 1]
    lost = sum(change.lost or 1 for change in dropped)
    message = f"{lost} changes came faster than they were handled, and are not listed"
    last = dropped[-1]
    summary = Change(
        sequence=last.sequence, time=last.time, type=ChangeType.CHANGED, device="", message=message, lost=lost
    )
    return [summary, *changes[len(dropped) :]]


def _touched(old: Sequence[HostDevice], new: Sequence[HostDevice]) -> tuple[list[HostDevice], list[HostDevice]]:
    """Without the hardware whose rows are all as they were, which is nearly all of it."""
    same = set(map(id, old)).intersection(map(id, new))
    hardware = {device.hardware for device in (*old, *new) if id(device) not in same}
    return [each for each in old if each.hardware in hardware], [each for each in new if each.hardware in hardware]


def _entries(found: Iterable[Difference], live: Iterable[Hold], after: int, now: datetime) -> Iterator[Change]:
    """The holders of a device are also those of its partitions, and those of the one that it replaces."""
    holders_by_hardware: defaultdict[str, set[str]] = defaultdict(set)
    holders_by_parent: defaultdict[str | None, set[str]] = defaultdict(set)
    for hold in live:
        pod = f"{hold.assignment.namespace}/{hold.assignment.pod}"
        for held in hold.resolved:
            holders_by_hardware[hardware_id_in_inventory(held.device.row)].add(pod)
            holders_by_parent[held.device.row.parent].add(pod)
    for sequence, difference in enumerate(found, after + 1):
        row, replaced = difference.row, difference.replaces
        holders = holders_by_hardware[hardware_id_in_inventory(row)] | holders_by_parent[(replaced or row).id]
        if replaced:
            holders |= holders_by_hardware[hardware_id_in_inventory(replaced)]
        yield Change(
            sequence=sequence,
            time=now,
            type=difference.type,
            device=row.id,
            hardware_id=row.hardware_id,
            replaced=replaced.id if replaced else None,
            replaced_hardware_id=replaced.hardware_id if replaced else None,
            resource=row.resource,
            model=row.model,
            holders=sorted(holders),
            message=difference.message,
        )


@dataclass(frozen=True)
class ChangeLog:
    changes: Sequence[Change] = ()
    sequence: int = 0
    devices: Sequence[HostDevice] | None = None
    """As last seen. None before the node's first report, which is no change."""
    facts: Sequence[str] = ()
    """What the fingerprint takes of each of them."""

    @property
    def fingerprint(self) -> str:
        return digest(self.facts)

    def resumed(self, status: InventoryStatus, known: Sequence[HostDevice]) -> "ChangeLog":
        """From the inventory, not from disk: a change is then neither lost nor doubled, whenever the agent died."""
        by_key, devices = {device.key: device for device in known}, []
        for row in (row for row in status.devices if not row.missing_since):
            device = by_key.get((row.resource, row.id), HostDevice(row, f"{row.source}:{row.id}"))
            if row.abridged:
                row = row.replace(attributes=device.row.attributes)
            if row.hardware_id is None and row.serial == device.row.serial:  # The inventory is from before 0.2.0.
                row = row.replace(hardware_id=device.row.hardware_id)
            devices.append(device.replace(row=row))
        sequence = max(self.sequence, status.handled_sequence or 0, *(change.sequence for change in status.changes))
        facts = [facts_of(device.row) for device in devices]
        return ChangeLog(status.changes, sequence, devices if status.fingerprint else None, facts)

    def after(self, devices: Sequence[HostDevice], live: Iterable[Hold], handled: int, now: datetime) -> "ChangeLog":
        """`handled` is the last sequence that the operator has acted on."""
        listed, new = devices[: limits.DEVICES_PER_NODE], list[Change]()
        known = dict(zip(map(id, self.devices or ()), self.facts, strict=True))
        facts = [known.get(id(device)) or facts_of(device.row) for device in listed]
        if self.devices is not None and set(facts) != set(self.facts):
            new += _entries(differences(*_touched(self.devices, listed)), live, self.sequence, now)
        changes = [*self.changes, *new]
        unhandled = sum(change.sequence > handled for change in changes)
        kept = at_most(changes[-max(unhandled, limits.CHANGES) :], limits.UNHANDLED_CHANGES)
        return ChangeLog(kept, self.sequence + len(new), listed, facts)
