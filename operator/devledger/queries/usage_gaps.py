"""Puts into words what a bill could not know of its devices."""

from collections.abc import Iterator

from devledger.api.model import format_time
from devledger.api.wording import format_short_list
from devledger.history.usage import RECORDED_FACTS, UsageReport
from devledger.queries.query import Gap, GapReason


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
