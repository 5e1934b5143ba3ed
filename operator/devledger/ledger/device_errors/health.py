"""Notes on a live hold how the health of its devices changes, and whether the kernel log is read meanwhile.

A tenant sees only its own holds, and not the node's changes or sources. These two notes let it tell afterwards whether
a device failed under its pod, and whether the absence of errors means anything.
"""

from datetime import datetime

from devledger.api import limits
from devledger.api.device_errors import HealthChange, HoldHealth, LogCoverage
from devledger.api.reasons import DegradedReason
from devledger.api.status import Device, Health
from devledger.devices.logged_errors import LogStatus
from devledger.ledger.device_errors.places import can_be_named
from devledger.ledger.holds import Hold


def with_health_changes(hold: Hold, now: datetime) -> Hold:
    """Adds a change for each device whose health differs from its last one. A device without any was healthy."""
    changes = list(hold.assignment.health_changes)
    if not changes and not hold.faults:
        return hold
    for held in hold.resolved:
        row = held.device.row
        health = _get_health(row)
        earlier = [change for change in changes if change.device == row.id]
        if health is None or health == (earlier[-1].health if earlier else HoldHealth.HEALTHY):
            continue
        if len(changes) >= limits.HEALTH_CHANGES_PER_HOLD:
            # A device that is listed keeps its first change and its latest.
            if not earlier:
                continue
            if len(earlier) > 1:
                changes.remove(earlier[-1])
        message = (row.message or row.reason or "") if health is HoldHealth.UNHEALTHY else ""
        change = HealthChange(device=row.id, hardware_id=row.hardware_id, time=now, health=health, message=message)
        changes.append(change)
    return hold if changes == hold.assignment.health_changes else hold.with_assignment(health_changes=changes)


def _get_health(row: Device) -> HoldHealth | None:
    if row.reason == DegradedReason.DEVICE_REMOVED:
        return HoldHealth.REMOVED
    if row.health is Health.UNHEALTHY:
        return HoldHealth.UNHEALTHY
    return HoldHealth.HEALTHY if row.health is Health.HEALTHY else None


def with_log_coverage(hold: Hold, log: LogStatus) -> Hold:
    """Updates how much of the hold the log covers. Once something is missing, the hold stays `Partial`."""
    assignment = hold.assignment
    if assignment.kernel_log is LogCoverage.PARTIAL:
        return hold
    are_traceable = [can_be_named(held.device) for held in hold.resolved]
    if assignment.kernel_log is None and not (log.is_read and any(are_traceable)):
        return hold
    has_all_records = log.is_read and log.cursor is not None and log.cursor.complete_since <= assignment.started_at
    coverage = LogCoverage.COMPLETE if has_all_records and all(are_traceable) else LogCoverage.PARTIAL
    return hold if coverage is assignment.kernel_log else hold.with_assignment(kernel_log=coverage)
