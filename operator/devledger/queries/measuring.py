"""The check of `devledger doctor` that says what each node can measure of the use of its devices.

Nodes that report the same share one finding, so a large fleet of a few kinds of node takes a few lines.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from devledger.api.kinds import DeviceInventory
from devledger.api.measuring import Measure
from devledger.api.wording import format_short_list
from devledger.queries.checks import Finding, Level

_WORDS = {
    Measure.PROCESSES: "processes",
    Measure.ACTIVITY: "activity",
    Measure.PROCESS_ACTIVITY: "activity for each process",
    Measure.MEMORY: "memory",
    Measure.ENERGY: "energy",
}
_NAMES_SHOWN = 3
_FAILURE_REMEDY = "Until a reading succeeds, these devices show no strangers and no idle time. Check their driver."


class _Kind(NamedTuple):
    method: str | None
    measured: tuple[Measure, ...]
    message: str
    failed: bool


def describe_measuring(inventories: Iterable[DeviceInventory]) -> Iterator[Finding]:
    """Only a failed reading is a warning. It is normal that some hardware and some installations measure less."""
    nodes_by_kind: defaultdict[_Kind, set[str]] = defaultdict(set)
    resources_by_kind: defaultdict[_Kind, set[str]] = defaultdict(set)
    for inventory in inventories:
        if not inventory.status.devices:
            continue
        for entry in inventory.status.measuring:
            kind = _Kind(entry.method, tuple(entry.measured), entry.message, entry.failed)
            nodes_by_kind[kind].add(inventory.metadata.name)
            resources_by_kind[kind].update(entry.resources)

    for kind in sorted(nodes_by_kind, key=lambda kind: (not kind.failed, -len(nodes_by_kind[kind]))):
        devices = format_short_list(sorted(resources_by_kind[kind]), _NAMES_SHOWN) or "devices in no resource"
        yield Finding(
            level=Level.WARNING if kind.failed else Level.OK,
            subject=_format_nodes(nodes_by_kind[kind]),
            message=f"{devices}: {_describe(kind)}",
            remedy=_FAILURE_REMEDY if kind.failed else None,
        )


def _format_nodes(nodes: set[str]) -> str:
    if len(nodes) == 1:
        return f"node/{min(nodes)}"
    return f"{len(nodes)} nodes ({format_short_list(sorted(nodes), _NAMES_SHOWN)})"


def _describe(kind: _Kind) -> str:
    if kind.failed:
        return f"the last reading failed: {kind.message}"
    words = [_WORDS.get(measure, measure.value) for measure in kind.measured]
    measured = f"measures {', '.join(words) or 'nothing'}"
    return f"{measured}; {kind.message}" if kind.message else measured
