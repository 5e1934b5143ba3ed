"""Selects devices by the globs of a group, such as its `models`."""

from collections.abc import Mapping, Sequence

from devledger.devices import globs
from devledger.sources.source import ScanContext


def select_by_globs(
    scan: ScanContext,
    field_path: str,
    patterns: Sequence[str],
    names_by_id: Mapping[str, str | None],
    subject: str = "GPU's model",
) -> set[str]:
    """Returns the IDs whose name matches one of the patterns, or all IDs if there are no patterns.

    If there are devices and none matches, the problem lists their names. `subject` says what kind of name those are.
    """
    matchers = [globs.make_matcher(pattern) for pattern in patterns]
    selected_ids = set()
    for device_id, name in names_by_id.items():
        if not matchers or any(matches(name or "") for matches in matchers):
            selected_ids.add(device_id)
    if names_by_id and not selected_ids:
        available = ", ".join(sorted({name or "unknown" for name in names_by_id.values()}))
        scan.report_no_match(field_path, f"{', '.join(patterns)} matches no {subject}; the node has {available}")
    return selected_ids
