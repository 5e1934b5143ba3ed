"""The log of changes to a node's hardware, which the inventory's status carries to the operator.

Each change has a sequence number. The operator writes back the last one that it has handled, and the agent keeps every
later change, up to a limit. The transient changes, which tell of pods, share the numbers but have limits of their own.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from devledger.api import limits
from devledger.api.status import TRANSIENT_CHANGES, Change, ChangeType, InventoryStatus, NamedSuspect, drop_transient
from devledger.api.unheld import UnheldUse
from devledger.devices.cordons import is_same_hardware
from devledger.devices.device import HostDevice
from devledger.devices.fingerprint import Difference, find_differences, hash_facts, serialize_facts
from devledger.devices.identity import hardware_id_in_inventory
from devledger.ledger.activity.accounts import Accounts
from devledger.ledger.activity.notices import IdleKey, build_notices, list_published_periods
from devledger.ledger.holds import Hold
from devledger.ledger.strangers.notices import UseEpisode, build_change, identify_announced

# An agent that reads an error again after a restart may date it slightly differently.
_SAME_ERROR_WITHIN = timedelta(seconds=5)


@dataclass(frozen=True)
class ChangeLog:
    changes: Sequence[Change] = ()
    sequence: int = 0
    """The number of the latest change."""
    devices: Sequence[HostDevice] | None = None
    """The devices as last seen. It is None before the node's first report, which does not count as a change."""
    facts: Sequence[str] = ()
    """For each of `devices`, the text that goes into the fingerprint."""
    errors: Sequence[Change] = ()
    """The hardware errors as last seen, without sequence numbers."""
    resumed: Sequence[Change] = ()
    """The changes that the inventory had when the log was resumed."""
    idle_periods: frozenset[IdleKey] | None = None
    """The ongoing idle periods that have had their change. It is None before the node's first report."""
    unheld_uses: frozenset[UseEpisode] = frozenset()
    """The ongoing unheld uses that have had their change."""

    @property
    def fingerprint(self) -> str:
        return hash_facts(self.facts)

    def resume_from(self, status: InventoryStatus, known_devices: Sequence[HostDevice]) -> "ChangeLog":
        """Returns the log as the inventory has it. `known_devices` supply what the inventory's rows lack.

        The log is resumed from the inventory and not from disk, so no change is lost or repeated, whenever the agent
        died.
        """
        known_by_key = {device.key: device for device in known_devices}
        devices = []
        for row in status.devices:
            if row.missing_since:
                continue
            device = known_by_key.get((row.resource, row.id), HostDevice(row, f"{row.source}:{row.id}"))
            if row.abridged:
                row = row.replace(attributes=device.row.attributes)
            if row.hardware_id is None and row.serial == device.row.serial:  # The inventory is from before 0.2.0.
                row = row.replace(hardware_id=device.row.hardware_id)
            devices.append(device.replace(row=row))

        sequence = max(self.sequence, status.handled_sequence or 0)
        for change in status.changes:
            sequence = max(sequence, change.sequence)
        facts = [serialize_facts(device.row) for device in devices]
        idle_periods = self.idle_periods
        if status.fingerprint:
            idle_periods = list_published_periods(status.assignments) | (idle_periods or frozenset())
        return replace(
            self,
            changes=status.changes,
            sequence=sequence,
            devices=devices if status.fingerprint else None,
            facts=facts,
            resumed=drop_transient(status.changes),
            idle_periods=idle_periods,
            unheld_uses=self.unheld_uses.union(identify_announced(status.unheld_uses)),
        )

    def append(self, new_changes: Iterable[Change]) -> "ChangeLog":
        """Returns the log with these changes, which it numbers."""
        changes = list(self.changes)
        sequence = self.sequence
        for change in new_changes:
            sequence += 1
            skipped = 0 if change.type in TRANSIENT_CHANGES else _count_trailing_transient(changes)
            changes.append(change.replace(sequence=sequence, skipped=skipped))
        return self if sequence == self.sequence else replace(self, changes=changes, sequence=sequence)

    def record_idle_holds(self, accounts: Accounts, live: Sequence[Hold], now: datetime) -> "ChangeLog":
        """Returns the log with a `HoldIdle` for each idle period that has had none."""
        notices, idle_periods = build_notices(accounts, live, self.idle_periods, now)
        return replace(self.append(notices), idle_periods=idle_periods)

    def record_unheld_uses(self, uses: Sequence[UnheldUse], live: Sequence[Hold], now: datetime) -> "ChangeLog":
        """Returns the log with an `UnheldUse` for each announced use that has had none."""
        announced = identify_announced(uses)
        changes = [
            build_change(use, live, now) for episode, use in announced.items() if episode not in self.unheld_uses
        ]
        return replace(self.append(changes), unheld_uses=frozenset(announced))

    def record_errors(self, errors: Sequence[Change]) -> "ChangeLog":
        """Returns the log with those of the node's latest hardware errors that it has not had yet."""
        if errors is self.errors:
            return self
        new_errors = []
        already_seen = set(map(id, self.errors))
        for error in errors:
            if id(error) not in already_seen and not _was_published(error, self.resumed):
                new_errors.append(error)
        return replace(self.append(new_errors), errors=errors)

    def record_suspects(self, suspects: Sequence[NamedSuspect], live: Iterable[Hold], now: datetime) -> "ChangeLog":
        """Returns the log with a `DeviceSuspect` for each device that the operator has named, and that has had none."""
        new_suspects = [suspect for suspect in suspects if not self._has_logged(suspect)]
        if not new_suspects:
            return self
        holds = list(live)
        changes = []
        for suspect in new_suspects:
            change = Change(
                sequence=0,
                time=now,
                type=ChangeType.SUSPECT,
                device=suspect.device,
                hardware_id=suspect.hardware_id,
                resource=suspect.resource,
                model=suspect.model,
                holders=_list_holders(suspect.hardware_id, holds),
                message=suspect.message,
            )
            changes.append(change)
        sequence = max(self.sequence, *(suspect.after_sequence for suspect in new_suspects))
        return replace(self, sequence=sequence).append(changes)

    def _has_logged(self, suspect: NamedSuspect) -> bool:
        """The log alone tells, so that a restart repeats nothing.

        A suspect is logged as soon as it is seen. So if changes since its naming have been dropped, it was among them.
        """
        later_changes = [change for change in drop_transient(self.changes) if change.sequence > suspect.after_sequence]
        if later_changes and (later_changes[0].previous_sequence > suspect.after_sequence or later_changes[0].lost):
            return True
        for change in later_changes:
            if change.type is ChangeType.SUSPECT and change.hardware_id == suspect.hardware_id:
                return True
        return False

    def record_changes(
        self, devices: Sequence[HostDevice], live: Iterable[Hold], handled: int, now: datetime
    ) -> "ChangeLog":
        """Returns the log with the changes that lead to `devices`.

        `handled` is the sequence number of the last change that the operator has acted on.
        """
        listed = devices[: limits.DEVICES_PER_NODE]
        # A device that has not changed is the same object, so its facts need not be computed again.
        cached_facts = dict(zip(map(id, self.devices or ()), self.facts, strict=True))
        facts = [cached_facts.get(id(device)) or serialize_facts(device.row) for device in listed]

        new_changes: list[Change] = []
        if self.devices is not None and set(facts) != set(self.facts):
            old_devices, new_devices = _drop_unchanged_hardware(self.devices, listed)
            new_changes = list(_build_changes(find_differences(old_devices, new_devices), live, now))

        log = self.append(new_changes)
        return replace(log, changes=_drop_old_changes(log.changes, handled), devices=listed, facts=facts)


def _count_trailing_transient(changes: Sequence[Change]) -> int:
    """Counts the sequence numbers after the last change that is not transient. Not all of them need still be listed."""
    if not changes or changes[-1].type not in TRANSIENT_CHANGES:
        return 0
    lasting = drop_transient(changes)
    return changes[-1].sequence - (lasting[-1].sequence if lasting else 0)


def _drop_old_changes(changes: Sequence[Change], handled: int) -> list[Change]:
    """Keeps the newest changes and those that are not handled yet. The transient ones are counted apart."""
    lasting = _select_newest(drop_transient(changes), handled, limits.CHANGES)
    transient = [change for change in changes if change.type in TRANSIENT_CHANGES]
    transient = _select_newest(transient, handled, limits.TRANSIENT_CHANGES)
    kept = truncate_changes(lasting, limits.UNHANDLED_CHANGES) + transient[-limits.UNHANDLED_TRANSIENT_CHANGES :]
    return sorted(kept, key=lambda change: change.sequence)


def _select_newest(changes: list[Change], handled: int, at_least: int) -> list[Change]:
    unhandled_count = sum(change.sequence > handled for change in changes)
    return changes[-max(unhandled_count, at_least) :]


def _list_holders(hardware_id: str, live: Iterable[Hold]) -> list[str]:
    """Returns the pods that hold the device or one of its partitions."""
    holders = set()
    for hold in live:
        if any(is_same_hardware(hardware_id, held.device.row) for held in hold.resolved):
            holders.add(f"{hold.assignment.namespace}/{hold.assignment.pod}")
    return sorted(holders)


def _was_published(error: Change, published: Sequence[Change]) -> bool:
    """Tells whether an earlier run of the agent has published the error, even if the inventory has dropped it since."""
    if published and (published[0].previous_sequence > 0 or published[0].lost) and error.time <= published[0].time:
        return True
    for change in published:
        is_same_kind = (change.type, change.device, change.code) == (error.type, error.device, error.code)
        if is_same_kind and abs(change.time - error.time) <= _SAME_ERROR_WITHIN:
            return True
    return False


def truncate_changes(changes: Sequence[Change], limit: int) -> list[Change]:
    """Returns at most `limit` entries: the newest changes, led by one entry that counts the dropped ones."""
    if len(changes) <= limit:
        return list(changes)
    changes = drop_transient(changes)
    if len(changes) <= limit:
        return changes
    dropped = changes[: len(changes) - limit + 1]
    lost_count = sum(change.lost or 1 for change in dropped)
    summary = Change(
        sequence=dropped[-1].sequence,
        time=dropped[-1].time,
        type=ChangeType.CHANGED,
        device="",
        message=f"{lost_count} changes came faster than they were handled, and are not listed",
        lost=lost_count,
        skipped=sum(change.skipped for change in dropped),
    )
    return [summary, *changes[len(dropped) :]]


def _drop_unchanged_hardware(
    old: Sequence[HostDevice], new: Sequence[HostDevice]
) -> tuple[list[HostDevice], list[HostDevice]]:
    """Returns both lists without the hardware whose rows are all the same objects, which is nearly all of it."""
    unchanged_objects = set(map(id, old)).intersection(map(id, new))
    changed_hardware = {device.hardware for device in (*old, *new) if id(device) not in unchanged_objects}
    changed_old = [device for device in old if device.hardware in changed_hardware]
    changed_new = [device for device in new if device.hardware in changed_hardware]
    return changed_old, changed_new


def _build_changes(device_differences: Iterable[Difference], live: Iterable[Hold], now: datetime) -> Iterator[Change]:
    """Yields a change for each difference.

    A change names the holders of the device, those of its partitions, and those of the device that it replaces.
    """
    holders_by_hardware: defaultdict[str, set[str]] = defaultdict(set)
    holders_by_parent: defaultdict[str | None, set[str]] = defaultdict(set)
    for hold in live:
        pod_name = f"{hold.assignment.namespace}/{hold.assignment.pod}"
        for held in hold.resolved:
            holders_by_hardware[hardware_id_in_inventory(held.device.row)].add(pod_name)
            holders_by_parent[held.device.row.parent].add(pod_name)

    for difference in device_differences:
        row, replaced = difference.row, difference.replaces
        holders = holders_by_hardware[hardware_id_in_inventory(row)] | holders_by_parent[(replaced or row).id]
        if replaced:
            holders |= holders_by_hardware[hardware_id_in_inventory(replaced)]
        yield Change(
            sequence=0,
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
