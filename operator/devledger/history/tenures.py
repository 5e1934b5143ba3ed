"""Tells which card a change is about, if the change was recorded without a hardware ID.

Such a change names its device, but has no serial number, and two cards may have had that name in turn. So it belongs to
the card that had the name both before and after it. A change between two cards keeps an ID made from the name alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from devledger.api.status import Device
from devledger.history.records import HoldRecord


class Tenure(NamedTuple):
    """A time in which a card is known to have had a name, in seconds since the epoch."""

    since: float
    until: float
    hardware_id: str


def find_hardware_id_at(time: float, tenures: Sequence[Tenure]) -> str | None:
    """Returns the card that had the name at that time, or None if the tenures do not tell."""
    candidates = set()
    earlier = [tenure for tenure in tenures if tenure.since <= time]
    if earlier:
        candidates.add(max(earlier, key=lambda tenure: tenure.since).hardware_id)
    later = [tenure for tenure in tenures if tenure.until >= time]
    if later:
        candidates.add(min(later, key=lambda tenure: tenure.until).hardware_id)
    return candidates.pop() if len(candidates) == 1 else None


def collect_tenures(
    records: Iterable[HoldRecord], rows: Iterable[Device]
) -> dict[tuple[str | None, str], list[Tenure]]:
    """Returns the tenures that a node's holds and its present rows show, by resource and device ID."""
    tenures: dict[tuple[str | None, str], list[Tenure]] = defaultdict(list)
    for record in records:
        for use in record.uses:
            until = use.ended_at.timestamp() if use.ended_at else math.inf
            tenures[use.resource, use.id].append(Tenure(use.started_at.timestamp(), until, use.hardware_id))
    for row in rows:
        if row.hardware_id:
            tenures[row.resource, row.id].append(Tenure(math.inf, math.inf, row.hardware_id))
    return tenures
