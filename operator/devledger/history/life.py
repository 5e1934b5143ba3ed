"""Tells the life of one device from its rows, its holds and its changes. Nothing here does I/O.

The changes are the main source of events. The holds add what the changes lack: the errors of applications, and
the periods in which a stranger disturbed a holder. For a tenant, who may read no changes, they also add the hardware's
errors and the device's health while the tenant held it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from pydantic import Field

from devledger.api.device_errors import DeviceError, ErrorCause, HoldHealth, LogCoverage
from devledger.api.model import Model, Time, format_time
from devledger.api.status import CORDON_CHANGES, ChangeType, CordonNote, Device, EndedBy, Health
from devledger.api.unheld import DEVICE_DISTURBED, Disturbance
from devledger.devices.identity import read_serial
from devledger.history.records import DeviceUse, Holding, HoldRecord, NodeChange

_SAME_EVENT_WITHIN = timedelta(seconds=5)
"""A hold and a change may date one event slightly differently."""

_CHANGE_BY_HEALTH = {
    HoldHealth.UNHEALTHY: (ChangeType.UNHEALTHY, "is unhealthy"),
    HoldHealth.REMOVED: (ChangeType.REMOVED, "is gone"),
    HoldHealth.HEALTHY: (ChangeType.RECOVERED, "is healthy again"),
}
_STATE_CHANGES = (ChangeType.ADDED, ChangeType.REMOVED, ChangeType.UNHEALTHY, ChangeType.RECOVERED)


class OtherError(StrEnum):
    """The types of the errors that are not known to be the hardware's, and so are no changes."""

    APPLICATION = "ApplicationError"
    UNKNOWN = "UnknownError"


class LifeEvent(Model):
    time: Time
    type: str
    """A `ChangeType`, an `OtherError` or `DeviceDisturbed`."""
    node: str
    message: str


class Place(Model):
    """A node that has or had the device, and the device's ID there."""

    node: str
    id: str
    slot: str | None = None
    """The PCI address, USB port or device file, if an inventory still lists it."""
    first_seen: Time | None = None
    last_seen: Time | None = None
    """Absent while the device is there."""
    present: bool = False


class HoldTotals(Model):
    count: int
    running: int
    failed: int
    interrupted: int
    """The holds that the cluster ended, or that were lost with their node."""
    hours: float
    """For how long at least one pod held the device, or a part of it."""
    namespaces: list[str]
    without_kernel_log: int
    """The holds for which the kernel log was not read, or only in part."""


class DeviceLife(Model):
    hardware_id: str
    vendor: str | None = None
    model: str | None = None
    serial: str | None = None
    parent: str | None = None
    """For a MIG device or another partition, the ID of its card."""
    partitions: list[str] = Field(default_factory=list)
    """The hardware IDs of the partitions that the card has or had."""
    health: Health | None = None
    """The present health. It is absent if no node that the user may see has the device."""
    message: str | None = None
    """What is wrong with the device at present."""
    cordon: CordonNote | None = None
    """The cordons that are in force."""
    places: list[Place]
    """Oldest first, and then the present ones."""
    holds: HoldTotals
    events: list[LifeEvent]
    """Oldest first."""


@dataclass(frozen=True)
class Evidence:
    hardware_id: str
    rows: Sequence[tuple[str, Device]]
    """The device's rows in the inventories, each with its node."""
    holds: Sequence[HoldRecord]
    changes: Sequence[NodeChange]
    """The holds and changes may include those of other devices."""
    partition_ids: Collection[str] = ()
    """The hardware IDs of the device's partitions."""

    def is_own(self, use: DeviceUse) -> bool:
        return use.hardware_id in (self.hardware_id, *self.partition_ids) or use.parent == self.hardware_id


def tell_life(evidence: Evidence, now: datetime) -> DeviceLife:
    """A running hold counts until `now`."""
    holdings = []
    for record in evidence.holds:
        holdings += [Holding(record, use) for use in record.uses if evidence.is_own(use)]
    changes = [change for change in evidence.changes if _is_about(change, evidence.hardware_id)]
    changes.sort(key=_get_order)

    rows = [row for _, row in evidence.rows]
    present_rows = [row for row in rows if not row.missing_since]
    worst_row = min(present_rows, key=lambda row: row.health is Health.HEALTHY, default=None)
    own_uses = [use for _, use in holdings if use.hardware_id == evidence.hardware_id]
    own_changes = [change for change in reversed(changes) if change.hardware_id == evidence.hardware_id]
    described: list[Device | DeviceUse] = [*present_rows, *rows, *own_uses]

    events = _list_change_events(changes)
    events += _list_hold_events(holdings, changes)
    return DeviceLife(
        hardware_id=evidence.hardware_id,
        vendor=_find_first(row.vendor for row in rows),
        model=_find_first(device.model for device in described) or _find_first(change.model for change in own_changes),
        serial=_find_first(device.serial for device in described) or read_serial(evidence.hardware_id),
        parent=_find_first(device.parent for device in described),
        partitions=sorted(evidence.partition_ids),
        health=worst_row.health if worst_row else None,
        message=worst_row.message if worst_row else None,
        cordon=next((row.cordon for row in present_rows or rows if row.cordon), None),
        places=_list_places(evidence, holdings, changes),
        holds=_total_holds(holdings, now),
        events=sorted(events, key=lambda event: event.time),
    )


def _find_first(texts: Iterable[str | None]) -> str | None:
    return next((text for text in texts if text), None)


def _is_about(change: NodeChange, hardware_id: str) -> bool:
    return hardware_id in (change.hardware_id, change.replaced_hardware_id)


def _get_order(change: NodeChange) -> tuple[datetime, bool, bool, int]:
    """Within one second, a departure comes before an arrival elsewhere, and a fault before the cordon for it."""
    return change.time, change.type in CORDON_CHANGES, change.type is ChangeType.ADDED, change.sequence


def _list_change_events(changes: Sequence[NodeChange]) -> list[LifeEvent]:
    """A cordon that has followed its device is lifted on each of its nodes at once. Only the latest node is shown."""
    events = []
    latest_node = None
    for change in changes:
        if change.type is ChangeType.CORDONED:
            latest_node = change.node
        is_lifting_elsewhere = change.type is ChangeType.UNCORDONED and change.node != latest_node
        if is_lifting_elsewhere and _has_twin(changes, change.type, latest_node, change.time):
            continue
        events.append(LifeEvent(time=change.time, type=change.type, node=change.node, message=change.message))
    return events


def _has_twin(changes: Sequence[NodeChange], change_type: ChangeType, node: str | None, time: datetime) -> bool:
    """Returns whether a change tells of the same event."""
    for change in changes:
        if change.type is change_type and change.node == node and abs(change.time - time) <= _SAME_EVENT_WITHIN:
            return True
    return False


def _list_hold_events(holdings: Sequence[Holding], changes: Sequence[NodeChange]) -> list[LifeEvent]:
    """Returns what the holds have recorded and the changes have not. What several holders saw is listed once."""
    events = []
    for record, use in holdings:
        for error in record.errors:
            is_in_changes = error.cause is ErrorCause.HARDWARE and _has_error_change(changes, record.node, error)
            if error.device == use.id and not is_in_changes:
                events.append(_build_error_event(record.node, error))
        for disturbance in record.disturbances:
            if disturbance.device == use.id:
                events.append(_build_disturbance_event(record.node, disturbance))
        for health_change in record.health_changes:
            if health_change.device != use.id or health_change.health not in _CHANGE_BY_HEALTH:
                continue
            change_type, state = _CHANGE_BY_HEALTH[health_change.health]
            if _is_state_known(changes, change_type, record.node, health_change.time):
                continue
            cause = (
                f": {health_change.message}" if change_type is ChangeType.UNHEALTHY and health_change.message else ""
            )
            message = f"{use.id} {state}{cause}"
            events.append(LifeEvent(time=health_change.time, type=change_type, node=record.node, message=message))
    return list(dict.fromkeys(events))


def _has_error_change(changes: Sequence[NodeChange], node: str, error: DeviceError) -> bool:
    return _has_twin([change for change in changes if change.code == error.code], ChangeType.ERROR, node, error.time)


def _is_state_known(changes: Sequence[NodeChange], change_type: ChangeType, node: str, time: datetime) -> bool:
    """A hold also records a fault that the device had before the hold began. The change for that is older."""
    if _has_twin(changes, change_type, node, time):
        return True
    for change in reversed(changes):
        if change.node == node and change.time <= time and change.type in _STATE_CHANGES:
            return change.type is change_type
    return False


def _build_error_event(node: str, error: DeviceError) -> LifeEvent:
    event_type: str = OtherError.UNKNOWN
    if error.cause is ErrorCause.HARDWARE:
        event_type = ChangeType.ERROR
    elif error.cause is ErrorCause.APPLICATION:
        event_type = OtherError.APPLICATION
    message = f"{error.device} logged {error.code}"
    if error.count > 1:
        message += f" {error.count:,} times"
    if error.message:
        message += f": {error.message}"
    return LifeEvent(time=error.time, type=event_type, node=node, message=message)


def _build_disturbance_event(node: str, disturbance: Disturbance) -> LifeEvent:
    message = f"{disturbance.device} was used by a process that did not hold it"
    if disturbance.until:
        message += f", until {format_time(disturbance.until)}"
    return LifeEvent(time=disturbance.since, type=DEVICE_DISTURBED, node=node, message=message)


def _iter_sightings(
    hardware_id: str, holdings: Sequence[Holding], changes: Sequence[NodeChange]
) -> Iterator[tuple[datetime, str, str]]:
    """Yields each time at which a node had the device, with that node and the device's ID."""
    for record, use in holdings:
        device_id = _get_device_id(hardware_id, use)
        yield use.started_at, record.node, device_id
        if use.ended_at and not _was_pulled(record, use):
            yield use.ended_at, record.node, device_id
    for change in changes:
        if change.type not in CORDON_CHANGES:  # A device may be cordoned long after it has left.
            was_replaced = change.hardware_id != hardware_id
            yield change.time, change.node, (change.replaced or "") if was_replaced else change.device


def _get_device_id(hardware_id: str, use: DeviceUse) -> str:
    """Returns the ID of the device itself, where the use is of a partition."""
    return use.id if use.hardware_id == hardware_id else use.parent or use.id


def _was_pulled(record: HoldRecord, use: DeviceUse) -> bool:
    """A hold may go on after its device has left, even into another node."""
    return any(change.device == use.id and change.health is HoldHealth.REMOVED for change in record.health_changes)


def _list_places(evidence: Evidence, holdings: Sequence[Holding], changes: Sequence[NodeChange]) -> list[Place]:
    places: dict[tuple[str, str], Place] = {}
    for time, node, device_id in sorted(_iter_sightings(evidence.hardware_id, holdings, changes)):
        place = places.get((node, device_id)) or Place(node=node, id=device_id, first_seen=time)
        places[node, device_id] = place.replace(last_seen=time)

    for node, row in evidence.rows:
        place = places.get((node, row.id)) or Place(node=node, id=row.id)
        slot = row.pci_bus_id or row.port or _find_first(row.paths)
        places[node, row.id] = place.replace(slot=slot, last_seen=row.missing_since, present=not row.missing_since)

    if not evidence.rows:  # A tenant sees no rows, but knows that the device is where its running pod has it.
        for record, use in holdings:
            key = record.node, _get_device_id(evidence.hardware_id, use)
            if use.ended_at is None and not _was_pulled(record, use):
                places[key] = places[key].replace(last_seen=None, present=True)
    if changes and not places:  # Nothing but a cordon is left of the device.
        return [Place(node=changes[0].node, id=changes[0].device)]
    return sorted(places.values(), key=lambda place: place.present)


def _total_holds(holdings: Sequence[Holding], now: datetime) -> HoldTotals:
    records = list({(record.node, record.pod_uid): record for record, _ in holdings}.values())
    held_time = timedelta()
    counted_until = None
    for use in sorted((use for _, use in holdings), key=lambda use: use.started_at):
        start = max(use.started_at, counted_until or use.started_at)
        counted_until = max(use.ended_at or now, start)
        held_time += counted_until - start
    return HoldTotals(
        count=len(records),
        running=sum(record.ended_at is None for record in records),
        failed=sum(record.failed for record in records),
        interrupted=sum(record.ended_by in (EndedBy.CLUSTER, EndedBy.NODE) for record in records),
        hours=round(held_time / timedelta(hours=1), 3),
        namespaces=sorted({record.namespace for record in records}),
        without_kernel_log=sum(record.kernel_log is not LogCoverage.COMPLETE for record in records),
    )
