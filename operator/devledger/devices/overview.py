"""What an inventory says about its rows as a whole."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from devledger.api import limits
from devledger.api.status import Device, DeviceGroup, Health, Problem, Summary
from devledger.devices import globs
from devledger.devices.identity import distinct


def apply_ignore(rows: list[Device], ignore: Sequence[str]) -> tuple[list[Device], list[Problem]]:
    """The rows with `ignored` set, and the entries that match nothing. A device is ignored with its parent."""
    # The GPU of a partition and the card of an SR-IOV function may be in no resource, and so have no row.
    known = {row.id for row in rows} | {row.parent for row in rows if row.parent and row.source in ("drm", "pci")}
    ignored: set[str] = set()
    problems: list[Problem] = []
    for entry in ignore:
        matches = set(filter(globs.make_matcher(entry), known)) if globs.is_glob(entry) else known & {entry}
        ignored |= matches
        if not matches and len(problems) < limits.PROBLEMS:
            message = f'"{entry}" matches no device'
            if near := _near_match(entry, known):
                message += f'; did you mean "{near}"?'
            problems.append(Problem(reason="IgnoreMatchesNothing", field="ignore", message=message))
    flags = (row.id in ignored or row.parent in ignored for row in rows)
    return [
        row if row.ignored == flag else row.replace(ignored=flag) for row, flag in zip(rows, flags, strict=True)
    ], problems


def _near_match(entry: str, known: Collection[str]) -> str | None:
    part = entry.lower().rstrip("*.…")
    containing = sorted((not each.lower().startswith(part), each) for each in known if part and part in each.lower())
    if containing:
        return containing[0][1]
    return next(iter(difflib.get_close_matches(entry, sorted(known), n=1, cutoff=0.8)), None)


def groups(rows: Iterable[Device]) -> list[DeviceGroup]:
    listed = [row for row in distinct(rows) if not row.ignored]
    counts = Counter((row.vendor, row.type, row.model) for row in listed)
    healthy = Counter((row.vendor, row.type, row.model) for row in listed if row.health == Health.HEALTHY)
    return [
        DeviceGroup(vendor=key[0], type=key[1], model=key[2], count=counts[key], healthy=healthy[key])
        for key in sorted(counts, key=lambda key: [part or "" for part in key])
    ]


def summary(rows: Iterable[Device], in_use: int) -> Summary:
    every = distinct(rows)
    listed = [row for row in every if not row.ignored]
    healthy = sum(row.health == Health.HEALTHY for row in listed)
    return Summary(devices=len(listed), healthy=healthy, in_use=in_use, ignored=len(every) - len(listed))
