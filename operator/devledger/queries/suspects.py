"""The query behind `devledger suspects`: the devices and nodes on which pods fail unusually often.

The tier computes the ranking. This module picks the rows that the user asked for, and brings their names up to date.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from devledger.api.model import format_time
from devledger.api.status import Device, InventoryStatus
from devledger.history.filters import Filter
from devledger.history.trials import MAX_TRIALS, Scope, Suspect
from devledger.queries.past import HistoryQuery, HistorySource
from devledger.queries.query import Answer, Gap, GapReason


@dataclass(frozen=True)
class Suspects(HistoryQuery[Suspect]):
    @property
    def read_filter(self) -> Filter:
        """The holds of all devices are read, because a device is evaluated by comparing it with the others."""
        return self.wanted.replace(devices=())

    async def _query_tier(self, past: HistorySource, wanted: Filter) -> Answer[Suspect]:
        ranking = await past.tier.suspects(self.read_filter.replace(namespace=wanted.namespace))
        gaps = await past.find_gaps(wanted)
        if ranking.cut_at:
            message = f"Only the {MAX_TRIALS:,} holds since {format_time(ranking.cut_at)} were evaluated."
            gaps.append(
                Gap(
                    GapReason.LIST_CUT,
                    f"{message} Use --node or --until to see earlier ones.",
                    complete_since=ranking.cut_at,
                )
            )

        rows = []
        for row in _select_asked_for(ranking.devices, wanted):
            # Somebody will act on an accused device's name, so it must be the present one.
            if row.scope is Scope.DEVICE and (row.suspect or row.undecided):
                census = await past.read_census(row.node)
                row = _update_from_inventory(row, census.statuses.get(row.node))
            rows.append(row)
        return Answer(rows, gaps)


def _select_asked_for(rows: Sequence[Suspect], wanted: Filter) -> list[Suspect]:
    """Returns the rows of the wanted devices, and those of their nodes. A bad node's devices are not suspects."""
    device_rows = [row for row in rows if row.scope is Scope.DEVICE and _is_asked_for(row, wanted)]
    hardware_ids = {row.hardware_id for row in device_rows}
    nodes = {row.node for row in device_rows}

    selected = []
    for row in rows:
        if row.scope is Scope.DEVICE:
            is_selected = row.hardware_id in hardware_ids
        else:
            is_selected = row.node in nodes or not wanted.devices
        if is_selected:
            selected.append(row)
    return selected


def _is_asked_for(row: Suspect, wanted: Filter) -> bool:
    if wanted.resource not in (None, row.resource):
        return False
    if not wanted.devices or row.hardware_id in wanted.devices:
        return True
    return wanted.node in (None, row.node) and (row.device in wanted.devices or row.serial in wanted.devices)


def _update_from_inventory(suspect: Suspect, status: InventoryStatus | None) -> Suspect:
    """Returns the suspect under its present name, or marked as gone. It stays as it is if the node is not ready."""
    if status is None or status.fingerprint is None or status.unready_reason:
        return suspect
    present = [row for row in status.devices + status.detected if not row.missing_since]
    if any(row.parent == suspect.device for row in present):  # A card may be listed only as its partitions.
        return suspect
    for row in present:
        if _is_same_device(suspect, row):
            return suspect.replace(device=row.id, gone=False)

    # A resource with very many opaque IDs has no rows, so nothing tells whether the device is still among them.
    is_offered = any(resource.name == suspect.resource and resource.capacity for resource in status.resources)
    has_rows = any(row.resource == suspect.resource for row in status.devices)
    return suspect if is_offered and not has_rows else suspect.replace(gone=True)


def _is_same_device(suspect: Suspect, row: Device) -> bool:
    """The hardware ID of holds from before 0.2.0 is only inferred, so the name and serial number count too."""
    return row.hardware_id == suspect.hardware_id or (row.id, row.serial) == (suspect.device, suspect.serial)
