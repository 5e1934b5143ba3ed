"""The query behind `devledger cordon` and `uncordon`: which physical device a name stands for, and its cordons.

Unlike `who`, these commands act on their answer, so a name that matches several devices is an error.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.cordon import DeviceCordon
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.reasons import InventoryReason
from devledger.api.status import Device, Health
from devledger.api.wording import format_short_list
from devledger.cluster import kinds
from devledger.devices.cordons import find_name_on_node, select_covered_rows
from devledger.devices.identity import REPORTED, hardware_id_in_inventory, is_portable, read_serial
from devledger.queries.census import Census, DeviceName, build_census
from devledger.queries.matching import match_devices
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.reader import Reader

_MAX_CANDIDATES_IN_ERROR = 20
_STALE_REASONS = (InventoryReason.AGENT_SILENT, InventoryReason.NODE_NOT_FOUND)


class CordonTarget(NamedTuple):
    """One physical device that can be cordoned or uncordoned."""

    node: str
    row: Device
    cordons: list[DeviceCordon]
    """The device's own cordons, and those of its partitions."""
    cordoned_parent: str | None
    """If the device is a partition of a cordoned card, that card as NODE/ID."""

    def __str__(self) -> str:
        return f"{self.node}/{self.row.id}"


@dataclass(frozen=True)
class FindCordonTarget:
    """Finds the one device that a name stands for. The answer has one row, or none if no device matches."""

    device: str
    """Any name that `who` accepts."""
    cordoned: bool = False
    """If several devices match, consider only those that have a cordon. `uncordon` sets this."""

    async def answer(self, cluster: Reader) -> Answer[CordonTarget]:
        cordons = [cordon async for cordon in cluster.read(DeviceCordon, kinds.CORDONS)]
        inventories = [inventory async for inventory in cluster.read(DeviceInventory, kinds.INVENTORIES)]
        return self.answer_from_census(build_census(inventories), cordons, cluster.gaps)

    def answer_from_census(
        self, census: Census, cordons: Sequence[DeviceCordon], gaps: Iterable[Gap] = ()
    ) -> Answer[CordonTarget]:
        gaps = list(gaps)
        targets = _find_targets(self.device, census, cordons)
        if not targets:
            # The device may be on a node whose inventory is out of date.
            gaps += [gap for gap in census.gaps if gap.reason is GapReason.NOT_READY]
            return Answer([], gaps, found=False)

        if self.cordoned and len(targets) > 1:
            targets = [target for target in targets if target.cordons or target.cordoned_parent]
        elif len(targets) > 1:
            rows = [(target.node, target.row) for target in targets]
            targets = [target for target in targets if not _has_lost_its_name(target.node, target.row, rows, census)]
        targets = [target for target in targets if not _has_moved(target, targets, census)]
        if len(targets) > 1:
            candidates = format_short_list([str(target) for target in targets], _MAX_CANDIDATES_IN_ERROR)
            raise InputError(f'"{self.device}" matches {len(targets)} devices; name one of {candidates}')
        if not self.cordoned:
            gaps += _find_shared_id_gaps(targets[0], census)
        return Answer(targets, gaps)


def _rank_by_presence(target: CordonTarget, census: Census) -> tuple[bool, bool, float]:
    """Orders the places of one device, with the one where it most likely is last."""
    status = census.statuses.get(target.node)
    is_listed = status is not None and target.row in (*status.devices, *status.detected)
    missing_since = target.row.missing_since
    is_present = is_listed and not missing_since
    is_confirmed = is_present and status is not None and status.unready_reason not in _STALE_REASONS
    return is_confirmed, is_present, missing_since.timestamp() if missing_since else 0


def _has_moved(target: CordonTarget, targets: Sequence[CordonTarget], census: Census) -> bool:
    """Returns whether the target is only an earlier place of another one, which has all of its cordons too."""
    hardware_id = target.row.hardware_id
    if not hardware_id or not is_portable(hardware_id):
        return False
    for other in targets:
        is_same_device = other.row.hardware_id == hardware_id and all(
            cordon in other.cordons for cordon in target.cordons
        )
        if is_same_device and _rank_by_presence(other, census) > _rank_by_presence(target, census):
            return True
    return False


def _find_shared_id_gaps(target: CordonTarget, census: Census) -> Iterator[Gap]:
    """Warns of other devices that the cordon would cover. An ID is unique only in a resource, and a cordon has none."""
    for node, row in census.devices:
        if (node, row.id) != (target.node, target.row.id):
            continue
        hardware_ids = {hardware_id_in_inventory(row), hardware_id_in_inventory(target.row)}
        if len(hardware_ids) > 1 and not all(map(is_portable, hardware_ids)):
            message = f"{target} is the ID of a device of {target.row.resource} and one of {row.resource}."
            yield Gap(GapReason.UNKNOWN_DEVICE, f"{message} A cordon covers both.", node)


def _find_targets(query: str, census: Census, cordons: Sequence[DeviceCordon]) -> list[CordonTarget]:
    """Returns one target for each physical device that matches, however many names and partitions it has."""
    matched_rows = _match_rows(query, census, cordons)
    matched_ids = {(node, row.id) for node, row in matched_rows}
    targets = []
    covered_ids: set[tuple[str, str]] = set()
    for node, row in matched_rows:
        is_covered = (node, row.id) in covered_ids and not _has_lost_its_name(node, row, matched_rows, census)
        if is_covered or (node, row.parent) in matched_ids:
            continue
        aliases = _collect_aliases(node, row, matched_rows)
        covered_ids.update((node, alias) for alias in aliases)
        targets.append(_build_target(node, row, aliases, matched_rows, cordons, census))
    return sorted(targets, key=str)


def _has_lost_its_name(node: str, row: Device, matched_rows: Sequence[tuple[str, Device]], census: Census) -> bool:
    """Returns whether the row is of a cordoned device that is gone, and whose ID a replacement has taken."""
    if (node, row) in census.devices:
        return False
    return any(other_node == node and _is_namesake(other, row) for other_node, other in matched_rows)


def _match_rows(query: str, census: Census, cordons: Sequence[DeviceCordon]) -> list[tuple[str, Device]]:
    rows = census.devices + _build_unlisted_rows(census, cordons)
    # A kubelet ID counts as a name only while a pod holds it, since its plugin may give it to another device later.
    held_now = {DeviceName.from_holding(holding) for holding in census.iter_holdings() if holding.use.ended_at is None}
    held_devices = [(name, device) for name, device in census.held_devices if name in held_now]
    matches = match_devices(query, Census(rows, held_devices=held_devices))
    return [(node, row) for node, row in rows if DeviceName(node, row.resource, row.id) in matches]


def _build_unlisted_rows(census: Census, cordons: Sequence[DeviceCordon]) -> list[tuple[str, Device]]:
    """Makes up rows for devices that a user may name although no inventory lists them.

    A cordon may outlive its device and its node, and a partition may be listed without its card.
    """
    parents = {(node, row.parent) for node, row in census.devices if row.parent}
    listed = {(node, row.id) for node, row in census.devices}
    unlisted: set[tuple[str, str, str | None]] = set()
    for cordon in cordons:
        spec = cordon.spec
        status = census.statuses.get(spec.node)
        is_name_listed = (spec.node, spec.device) in listed
        # The name may have gone to a replacement, which the cordon does not cover.
        if not (is_name_listed and status and select_covered_rows(cordon, spec.node, status.devices + status.detected)):
            unlisted.add((spec.node, spec.device, spec.hardware_id))
            parents.discard((spec.node, spec.device))
    unlisted.update((node, parent, None) for node, parent in parents - listed)

    rows = []
    for node, device_id, hardware_id in sorted(unlisted, key=str):
        row = Device(id=device_id, hardware_id=hardware_id, source=REPORTED, health=Health.UNKNOWN)
        rows.append((node, row.replace(serial=read_serial(hardware_id or ""))))
    return rows


def _collect_aliases(node: str, row: Device, matched_rows: Sequence[tuple[str, Device]]) -> set[str]:
    """Returns the device's IDs on its node: in each resource, and those under which it is still held or cordoned."""
    aliases = {row.id}
    for resource_and_id in row.same_as:
        _, _, device_id = resource_and_id.partition("=")
        aliases.add(device_id)
    if row.hardware_id:
        for other_node, other in matched_rows:
            if other_node == node and other.hardware_id == row.hardware_id:
                aliases.add(other.id)
    return aliases


def _is_namesake(other: Device, row: Device) -> bool:
    return other.id == row.id and other.hardware_id != row.hardware_id


def _build_target(
    node: str,
    row: Device,
    aliases: set[str],
    matched_rows: Sequence[tuple[str, Device]],
    cordons: Sequence[DeviceCordon],
    census: Census,
) -> CordonTarget:
    node_cordons = [cordon for cordon in cordons if find_name_on_node(cordon, node)]
    if not node_cordons:
        return CordonTarget(node, row, [], None)
    partition_ids = {other.id for other_node, other in matched_rows if other_node == node and other.parent in aliases}
    device_ids = aliases | partition_ids
    status = census.statuses.get(node)
    node_rows = status.devices + status.detected if status else []
    node_rows += [other for other_node, other in matched_rows if other_node == node and other not in node_rows]
    own_rows = [other for other in node_rows if other.id in device_ids and not _is_namesake(other, row)]

    device_cordons = []
    cordoned_parent = None
    for cordon in node_cordons:
        if row.parent and row.parent in (find_name_on_node(cordon, node), cordon.spec.hardware_id):
            cordoned_parent = f"{node}/{row.parent}"
        elif any(covered in own_rows for covered in select_covered_rows(cordon, node, node_rows)):
            device_cordons.append(cordon)
    return CordonTarget(node, row, device_cordons, cordoned_parent)
