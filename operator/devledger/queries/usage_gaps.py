"""Puts into words what a bill could not know of its devices, or could not count."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import datetime, timedelta

from devledger.api.model import format_time
from devledger.api.wording import format_short_list
from devledger.history.filters import Filter
from devledger.history.records import HoldRecord
from devledger.history.usage import RECORDED_FACTS, UsageReport
from devledger.queries.query import Gap, GapReason

_CLOCK_TOLERANCE = timedelta(minutes=5)


def find_usage_gaps(report: UsageReport) -> Iterator[Gap]:
    """Yields the gaps that a bill has beyond those of its holds."""
    if report.has_undescribed_devices:
        message = (
            "Some devices are left out, because no inventory lists them, so it is not known whether they match. "
            f"A selector on {', '.join(RECORDED_FACTS)} works for every device."
        )
        yield Gap(GapReason.NOT_RECORDED, message)
    if report.presence_unknown_until:
        known_since = max(report.presence_unknown_until.values())
        nodes = format_short_list(sorted(report.presence_unknown_until))
        message = (
            f"Unheld hours before {format_time(known_since)} may be missing, "
            f"because it is not known which devices were in {nodes}."
        )
        yield Gap(GapReason.PRESENCE_UNKNOWN, message, complete_since=known_since)


async def find_clock_gaps(
    read_holds: Callable[[Filter, int], Awaitable[Sequence[HoldRecord]]], wanted: Filter, now: datetime
) -> list[Gap]:
    """Returns a gap if a bill that reaches the present lacks a hold because a node has dated it in the future.

    `read_holds` returns the holds that started last, as `Tier.holds` does.
    """
    if wanted.until and wanted.until < now:
        return []
    # The first filter is one step in an index, and nearly always settles the question. The second may need a scan.
    for candidates in (Filter(namespace=wanted.namespace), wanted):
        latest = await read_holds(candidates, 1)
        if not latest or latest[0].started_at <= now + _CLOCK_TOLERANCE:
            return []
    record = latest[0]
    message = (
        f"Hours may be missing, because the clock of {record.node} is or was ahead: it has dated the start of "
        f"{record.namespace}/{record.pod} at {format_time(record.started_at)}. A hold is billed once its date has come."
    )
    return [Gap(GapReason.CLOCK_AHEAD, message, record.node)]
