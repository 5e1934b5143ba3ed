"""Adds up device time from records in memory. This defines a bill, and the archive's SQL must give the same."""

from collections.abc import Iterable
from datetime import datetime

from devledger.history.filters import Filter
from devledger.history.records import HoldRecord
from devledger.history.ticks import to_rate
from devledger.history.usage import BY_LABEL, RECORDED_FACTS, BilledDevice, Period, Tally, UsageOptions, UsageReport


def sum_device_hours(
    records: Iterable[HoldRecord], wanted: Filter, options: UsageOptions, now: datetime
) -> UsageReport:
    """Adds up each matching use, clipped to the period and multiplied by its share."""
    options.check_filter(wanted)
    period = Period.of_bill(wanted, now)
    tally = Tally(options)
    for record in filter(wanted.admits, records):
        pod_values = {BY_LABEL + key: value for key, value in record.labels.items()} | {"namespace": record.namespace}
        for use in filter(wanted.admits_use, record.uses):
            facts = {key: getattr(use, key) for key in RECORDED_FACTS if getattr(use, key) is not None}
            device = BilledDevice(record.node, use.hardware_id, facts, described=False)
            start = int(use.started_at.timestamp())
            ticks = period.count_common_seconds(start, int((use.ended_at or now).timestamp())) * to_rate(use.share)
            tally.add(pod_values, device, ticks, ticks if use.estimated else 0)
            tally.note_name(device, start)
    return tally.build_report()
