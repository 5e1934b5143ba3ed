"""Puts what the agent measured of each device on a record's uses, and keeps it within their times."""

from datetime import datetime

from devledger.api.activity import DeviceActivity
from devledger.api.reasons import ConditionType, InventoryReason
from devledger.api.status import Assignment, InventoryStatus
from devledger.history.activity import add_up_devices
from devledger.history.records import DeviceUse, HoldRecord

_MAX_FIGURE = 2**31
"""No real figure is larger. The limit keeps the archive's products of two times within 64 bits."""
_NOT_REPORTING = (InventoryReason.AGENT_SILENT, InventoryReason.STATUS_NOT_WRITTEN, InventoryReason.NODE_NOT_FOUND)


def with_activity(use: DeviceUse, measured: DeviceActivity | DeviceUse) -> DeviceUse:
    """Returns the use with the measured figures, cut so that its active and its idle time fit into it.

    If the use has ended although the figures are those of a running hold, its idle time is counted up to that end.
    """
    idle_seconds = measured.idle_seconds
    idle_since = counted_until = None
    if measured.idle_since:
        idle_since = max(measured.idle_since, use.started_at)
        if measured.counted_until or use.ended_at is None:
            counted_until = max(measured.counted_until or idle_since, idle_since)

    if use.ended_at and idle_since:
        if counted_until:
            idle_seconds = (idle_seconds or 0) + _count_seconds(counted_until, max(use.ended_at, idle_since))
            counted_until = None
        if idle_since >= use.ended_at:
            idle_since = None

    figures_until = use.ended_at or counted_until
    available = min(_count_seconds(use.started_at, figures_until), _MAX_FIGURE) if figures_until else _MAX_FIGURE
    idle_seconds = _limit(idle_seconds, available)
    energy_wh = measured.energy_wh
    return use.replace(
        idle_since=idle_since,
        counted_until=counted_until,
        idle_seconds=idle_seconds,
        active_seconds=_limit(measured.active_seconds, available - (idle_seconds or 0)),
        peak_memory_mib=_limit(measured.peak_memory_mib, _MAX_FIGURE),
        energy_wh=energy_wh if energy_wh is not None and 0 <= energy_wh <= _MAX_FIGURE else None,
    )


def _count_seconds(start: datetime, end: datetime) -> int:
    return int(end.timestamp()) - int(start.timestamp())


def _limit(figure: int | None, most: int) -> int | None:
    return None if figure is None else max(min(figure, most), 0)


def with_activity_totals(record: HoldRecord) -> HoldRecord:
    """Returns the record with the figures of the whole pod, which follow from those of its uses."""
    uses = record.uses
    if record.ended_at is None:
        uses = [use for use in uses if use.ended_at is None]
    measured_uses = [use for use in uses if use.has_activity]
    if not measured_uses and not record.has_activity:
        return record
    totals = add_up_devices(
        measured_uses, has_ended=record.ended_at is not None, covers_all_devices=len(measured_uses) == len(uses)
    )
    return record.replace(**totals._asdict())


def find_silent_since(status: InventoryStatus) -> datetime | None:
    """Returns since when the node's agent is known not to report, or None if it does report."""
    ready = status.condition(ConditionType.READY)
    if ready and status.unready_reason in _NOT_REPORTING:
        return ready.last_transition_time
    return None


def stop_idle_counts(assignments: list[Assignment], status: InventoryStatus) -> list[Assignment]:
    """If the node's agent is silent, this ends the idle time of the running holds. They may have worked since."""
    silent_since = find_silent_since(status)
    if silent_since is None:
        return assignments
    stopped = []
    for assignment in assignments:
        if assignment.ended_at is None:
            entries = [_stop_idle_count(entry, silent_since) for entry in assignment.activity]
            assignment = assignment.replace(activity=entries)
        stopped.append(assignment)
    return stopped


def _stop_idle_count(entry: DeviceActivity, time: datetime) -> DeviceActivity:
    if entry.idle_since is None:
        return entry
    uncounted_seconds = max(_count_seconds(entry.counted_until or entry.idle_since, time), 0)
    return entry.replace(
        idle_seconds=(entry.idle_seconds or 0) + uncounted_seconds, idle_since=None, counted_until=None
    )
