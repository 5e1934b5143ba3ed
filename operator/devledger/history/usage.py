"""Device-hours. `totals` defines what a database must add up."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from devledger.api.model import Model
from devledger.history.filters import Filter
from devledger.history.records import DeviceUse, HoldRecord, device_key

GROUPINGS = ("namespace", "device", "model", "node", "resource")
BY_LABEL = "label:"
"""The start of the one further grouping, `label:KEY`."""


class Total(Model):
    key: str
    """Empty for what has no such label, or no known model."""
    device_hours: float
    estimated_hours: float = 0
    """How many of them come from uses that are estimated."""


def _key(by: str, record: HoldRecord, use: DeviceUse) -> str:
    match by:
        case "namespace":
            return record.namespace
        case "device":
            return device_key(record.node, use.id)
        case "model":
            return use.model or ""
        case "node":
            return record.node
        case "resource":
            return use.resource
    return record.labels.get(by.removeprefix(BY_LABEL), "")


def totals(records: Iterable[HoldRecord], wanted: Filter, by: str, now: datetime) -> list[Total]:
    """Each admitted use, clipped to the period, times its share. A running one ends `now`. The largest comes first."""
    seconds: defaultdict[str, float] = defaultdict(float)
    estimated: defaultdict[str, float] = defaultdict(float)
    for record in filter(wanted.admits, records):
        for use in filter(wanted.admits_use, record.uses):
            start, end = max(use.started_at, wanted.since or use.started_at), use.ended_at or now
            amount = max((min(end, wanted.until or end) - start).total_seconds(), 0) * use.share
            seconds[key := _key(by, record, use)] += amount
            estimated[key] += amount * use.estimated
    return [
        Total(key=key, device_hours=seconds[key] / 3600, estimated_hours=estimated[key] / 3600)
        for key in sorted(seconds, key=lambda key: (-seconds[key], key))
    ]
