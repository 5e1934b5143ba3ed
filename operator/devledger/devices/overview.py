"""Applies `ignore` to an inventory's rows, and computes the counts in its `groups` and `summary`."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from devledger.api import limits
from devledger.api.status import Device, DeviceGroup, Health, Problem, Summary
from devledger.devices import globs
from devledger.devices.identity import distinct

_MIN_SIMILARITY = 0.8


def apply_ignore(rows: list[Device], ignore: Sequence[str]) -> tuple[list[Device], list[Problem]]:
    """Returns the rows with `ignored` set, and a problem for each entry that matches nothing.

    Ignoring a device also ignores the devices that have it as their parent.
    """
    known_ids = {row.id for row in rows}
    # The GPU of a partition and the card of an SR-IOV function may be in no resource, and so have no row.
    known_ids |= {row.parent for row in rows if row.parent and row.source in ("drm", "pci")}

    ignored_ids: set[str] = set()
    problems: list[Problem] = []
    for entry in ignore:
        matching_ids = _find_matching_ids(entry, known_ids)
        ignored_ids |= matching_ids
        if not matching_ids and len(problems) < limits.PROBLEMS:
            message = f'"{entry}" matches no device'
            suggestion = _suggest_id(entry, known_ids)
            if suggestion:
                message += f'; did you mean "{suggestion}"?'
            problems.append(Problem(reason="IgnoreMatchesNothing", field="ignore", message=message))

    marked_rows = []
    for row in rows:
        is_ignored = row.id in ignored_ids or row.parent in ignored_ids
        # An unchanged row stays the same object, which keeps later comparisons cheap.
        marked_rows.append(row if row.ignored == is_ignored else row.replace(ignored=is_ignored))
    return marked_rows, problems


def _find_matching_ids(entry: str, known_ids: set[str]) -> set[str]:
    if not globs.is_glob(entry):
        return known_ids & {entry}
    matches = globs.make_matcher(entry)
    return {device_id for device_id in known_ids if matches(device_id)}


def _suggest_id(entry: str, known_ids: Collection[str]) -> str | None:
    """Finds the ID that the user probably meant: one that starts with the entry, contains it, or is spelt like it."""
    fragment = entry.lower().rstrip("*.…")
    if fragment:
        containing = [device_id for device_id in known_ids if fragment in device_id.lower()]
        starting = [device_id for device_id in containing if device_id.lower().startswith(fragment)]
        if containing:
            return min(starting or containing)
    similar = difflib.get_close_matches(entry, sorted(known_ids), n=1, cutoff=_MIN_SIMILARITY)
    return similar[0] if similar else None


class _GroupKey(NamedTuple):
    vendor: str | None
    type: str | None
    model: str | None


def count_groups(rows: Iterable[Device]) -> list[DeviceGroup]:
    """Counts the physical devices that are not ignored, by vendor, type and model."""
    total: Counter[_GroupKey] = Counter()
    healthy: Counter[_GroupKey] = Counter()
    for row in distinct(rows):
        if row.ignored:
            continue
        key = _GroupKey(row.vendor, row.type, row.model)
        total[key] += 1
        if row.health == Health.HEALTHY:
            healthy[key] += 1

    sorted_keys = sorted(total, key=lambda key: (key.vendor or "", key.type or "", key.model or ""))
    return [
        DeviceGroup(vendor=key.vendor, type=key.type, model=key.model, count=total[key], healthy=healthy[key])
        for key in sorted_keys
    ]


def summarize_devices(rows: Iterable[Device], in_use: int) -> Summary:
    """Counts the physical devices. One that has rows in several resources counts once."""
    devices = distinct(rows)
    counted = [row for row in devices if not row.ignored]
    healthy = sum(row.health == Health.HEALTHY for row in counted)
    return Summary(devices=len(counted), healthy=healthy, in_use=in_use, ignored=len(devices) - len(counted))
