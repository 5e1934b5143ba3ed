"""Notes on a live hold when a stranger is on one of its devices. A tenant reads this, so it names no stranger."""

from collections.abc import Sequence
from datetime import datetime

from devledger.api import limits
from devledger.api.status import Device
from devledger.api.unheld import Disturbance, UnheldUse
from devledger.ledger.holds import Hold


def is_disturbed_by(row: Device, use: UnheldUse) -> bool:
    """A stranger on a GPU disturbs the holders of its partitions too."""
    if use.hardware_id == row.hardware_id or use.device == row.parent:
        return True
    return f"{use.resource}={use.device}" in row.same_as


def with_disturbances(hold: Hold, uses: Sequence[UnheldUse], now: datetime) -> Hold:
    """Opens a disturbance for each device that has a stranger on it, and closes those of the other devices."""
    assignment = hold.assignment
    if not uses and not assignment.disturbances:
        return hold
    current: dict[str, Disturbance] = {}
    for row in {held.device.row.id: held.device.row for held in hold.resolved}.values():
        starts = [use.since for use in uses if is_disturbed_by(row, use) and use.pod_uid != assignment.pod_uid]
        if starts:
            since = max(min(starts), assignment.started_at)
            current[row.id] = Disturbance(device=row.id, hardware_id=row.hardware_id, since=since)

    disturbances = []
    for disturbance in assignment.disturbances:
        if disturbance.until is None and current.pop(disturbance.device, None) is None:
            disturbance = disturbance.replace(until=max(now, disturbance.since))
        disturbances.append(disturbance)
    for disturbance in current.values():
        _add(disturbances, disturbance)
    return hold if disturbances == assignment.disturbances else hold.with_assignment(disturbances=disturbances)


def _add(disturbances: list[Disturbance], new: Disturbance) -> None:
    """Where there is no room for another period, the device's latest one is extended instead."""
    earlier = [disturbance for disturbance in disturbances if disturbance.device == new.device]
    has_room = len(disturbances) < limits.DISTURBANCES_PER_HOLD
    if earlier:
        latest = earlier[-1]
        if not has_room or (latest.until and new.since <= latest.until):
            disturbances[disturbances.index(latest)] = latest.replace(until=None)
            return
    if not has_room:
        ended = [disturbance for disturbance in disturbances if disturbance.until]
        if not ended:
            return
        disturbances.remove(ended[0])
    disturbances.append(new)
