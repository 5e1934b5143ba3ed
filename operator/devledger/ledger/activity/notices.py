"""Builds the change `HoldIdle`, which the log gets once for each idle period of a pod on a device."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from devledger.api.activity import IdleHold
from devledger.api.model import format_time
from devledger.api.status import Assignment, Change, ChangeType, Device
from devledger.api.wording import format_short_list
from devledger.ledger.activity.accounts import Accounts
from devledger.ledger.holds import Hold

IdleKey = tuple[str, str]
"""A pod's UID and the ID of a device that it leaves idle."""


class _IdleDevice(NamedTuple):
    row: Device
    since: datetime


def list_published_periods(assignments: Iterable[Assignment]) -> frozenset[IdleKey]:
    """Returns the idle periods that an inventory shows. Each was written together with its change."""
    keys: set[IdleKey] = set()
    for assignment in assignments:
        if assignment.ended_at is None:
            keys.update((assignment.pod_uid, entry.device) for entry in assignment.activity if entry.idle_since)
    return frozenset(keys)


def build_notices(
    accounts: Accounts, live_holds: Sequence[Hold], announced: frozenset[IdleKey] | None, now: datetime
) -> tuple[list[Change], frozenset[IdleKey]]:
    """Returns the changes for the idle periods that are not among `announced`, and all periods that are going on.

    A pod's devices of one resource and model that become idle together get one change. If `announced` is None, nothing
    is known of earlier changes, and every period is taken to have had its own.
    """
    ongoing: set[IdleKey] = set()
    groups: defaultdict[tuple[str, str, str | None], list[_IdleDevice]] = defaultdict(list)
    for hold in live_holds:
        pod_uid = hold.assignment.pod_uid
        for device_id, tally in accounts.get_tallies(hold).items():
            key = (pod_uid, device_id)
            if not tally.is_idle or key in ongoing:
                continue
            ongoing.add(key)
            if announced is None or key in announced or tally.idle_since is None:
                continue
            row = next((held.device.row for held in hold.resolved if held.device.row.id == device_id), None)
            if row:
                groups[pod_uid, hold.assignment.resource, row.model].append(_IdleDevice(row, tally.idle_since))

    changes = []
    for (pod_uid, resource, _model), idle_devices in groups.items():
        of_pod = [hold.assignment for hold in live_holds if hold.assignment.pod_uid == pod_uid]
        changes.append(_build_change(of_pod, resource, sorted(idle_devices, key=lambda idle: idle.row.id), now))
    return changes, frozenset(ongoing)


def _build_change(
    assignments: Sequence[Assignment], resource: str, idle_devices: Sequence[_IdleDevice], now: datetime
) -> Change:
    held_ids: set[str] = set()
    for assignment in assignments:
        if assignment.resource == resource:
            held_ids.update(assignment.replicas)
    first = assignments[0]
    hold = IdleHold(
        namespace=first.namespace,
        pod=first.pod,
        pod_uid=first.pod_uid,
        owner=first.owner,
        labels=first.labels,
        devices=[idle.row.id for idle in idle_devices],
        held_devices=len(held_ids),
        idle_since=max(idle.since for idle in idle_devices),
    )
    row = idle_devices[0].row
    return Change(
        sequence=0,
        time=now,
        type=ChangeType.IDLE,
        device=row.id,
        hardware_id=row.hardware_id,
        resource=resource,
        model=row.model,
        holders=[f"{hold.namespace}/{hold.pod}"],
        message=_describe(hold),
        hold=hold,
    )


def _describe(hold: IdleHold) -> str:
    pod = f"{hold.namespace}/{hold.pod}"
    details = [hold.owner] if hold.owner else []
    details.extend(f"{key}={value}" for key, value in sorted(hold.labels.items()))
    if details:
        pod += f" ({', '.join(details)})"
    devices = format_short_list(hold.devices)
    if hold.held_devices > len(hold.devices):
        devices += f" ({len(hold.devices)} of its {hold.held_devices} devices)"
    return f"{pod} has done no work on {devices} since {format_time(hold.idle_since)}"
