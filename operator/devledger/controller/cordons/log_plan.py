"""Computes which entries a node's log of cordons lacks. Nothing here does I/O."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from devledger.api.cordon import DeviceCordon
from devledger.api.kinds import CordonEvent
from devledger.api.status import ChangeType, Device
from devledger.devices.cordons import get_hardware_id, select_covered_rows
from devledger.history.cordon_log import find_open_cordons

_MAX_MESSAGE_LENGTH = 256
_LIFTED_UNSEEN = "it was lifted some time before, while no operator was watching"


class Lifting(NamedTuple):
    """A cordon that the operator has seen go."""

    cordon: DeviceCordon
    time: datetime
    is_time_exact: bool


class NodeRows(NamedTuple):
    name: str
    rows: Sequence[Device]


def list_missing_events(
    log: Sequence[CordonEvent],
    node: NodeRows,
    cordons: Sequence[DeviceCordon],
    liftings: Sequence[Lifting],
    standing_uids: Collection[str | None],
    now: datetime,
) -> list[CordonEvent]:
    """`cordons` apply to this node, and `standing_uids` are those of every cordon in the cluster."""
    open_events = find_open_cordons(log)
    logged_uids = {event.cordon_uid for event in log}
    events = []
    for cordon, lifted_at, is_time_exact in liftings:
        uid = cordon.metadata.uid or ""
        opening = open_events.pop(uid, None)
        if uid not in logged_uids:  # The cordon has come and gone since the last write.
            opening = _build_first_event(cordon, node, lifted_at)
            events.append(opening)
        if opening:
            message = None if is_time_exact else _LIFTED_UNSEEN
            events.append(_build_lifting(opening, max(lifted_at, opening.time), message))

    for uid, opening in open_events.items():
        if uid not in standing_uids:
            events.append(_build_lifting(opening, max(now, opening.time), _LIFTED_UNSEEN))

    for cordon in cordons:
        opening = open_events.get(cordon.metadata.uid or "")
        if cordon.metadata.uid not in logged_uids:
            events.append(_build_first_event(cordon, node, now))
        elif opening is None:  # A restore from a backup has brought the cordon back.
            events.append(_build_event(cordon, node, ChangeType.CORDONED, max(now, log[-1].time)))
        elif (opening.reason, opening.by) != (cordon.spec.reason, cordon.spec.by):
            edited = _build_event(cordon, node, ChangeType.CORDONED, max(now, opening.time))
            events.append(edited.replace(message="the cordon was edited"))
    return events


def build_test_event(cordon: DeviceCordon, node: NodeRows, job: str, time: datetime, result: str) -> CordonEvent:
    event = _build_event(cordon, node, ChangeType.TESTED, time)
    return event.replace(job=job, message=result[:_MAX_MESSAGE_LENGTH])


def _build_first_event(cordon: DeviceCordon, node: NodeRows, now: datetime) -> CordonEvent:
    if node.name == cordon.spec.node:
        return _build_event(cordon, node, ChangeType.CORDONED, cordon.metadata.creation_timestamp or now)
    event = _build_event(cordon, node, ChangeType.CORDONED, now)
    return event.replace(message=f"the cordon has followed it from {cordon.spec.node}")


def _build_lifting(opening: CordonEvent, time: datetime, message: str | None) -> CordonEvent:
    return opening.replace(type=ChangeType.UNCORDONED, time=time, message=message)


def _build_event(cordon: DeviceCordon, node: NodeRows, change_type: ChangeType, time: datetime) -> CordonEvent:
    spec = cordon.spec
    event = CordonEvent(
        time=time,
        type=change_type,
        device=spec.device,
        hardware_id=get_hardware_id(cordon),
        cordon_uid=cordon.metadata.uid or "",
        reason=spec.reason,
        by=spec.by,
    )
    for row in select_covered_rows(cordon, node.name, node.rows):
        if row.id == spec.device or (row.hardware_id and row.hardware_id == event.hardware_id):  # It is no partition.
            return event.replace(device=row.id, hardware_id=row.hardware_id, resource=row.resource, model=row.model)
    return event
