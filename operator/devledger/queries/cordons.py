"""The query behind `devledger cordon` and `uncordon`: which physical device a name stands for, and its cordons.

Unlike `who`, these commands act on their answer, so a name that matches several devices is an error.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.cordon import DeviceCordon
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.status import Device, Health
from devledger.api.wording import format_short_list
from devledger.cluster import kinds
from devledger.devices.identity import REPORTED, hardware_id_in_inventory
from devledger.queries.census import Census, DeviceName, build_census
from devledger.queries.matching import match_devices
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.reader import Reader

_MAX_CANDIDATES_IN_ERROR = 20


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
        if len(targets) > 1:
            candidates = format_short_list([str(target) for target in targets], _MAX_CANDIDATES_IN_ERROR)
            raise InputError(f'"{self.device}" matches {len(targets)} devices; name one of {candidates}')
        if not self.cordoned:
            gaps += _find_shared_id_gaps(targets[0], census)
        return Answer(targets, gaps)


def _find_shared_id_gaps(target: CordonTarget, census: Census) -> Iterator[Gap]:
    """Warns of other devices that the cordon would cover. An ID is unique only in a resource, and a cordon has none."""
    for node, row in census.devices:
        if (node, row.id) != (target.node, target.row.id):
            continue
        if hardware_id_in_inventory(row) != hardware_id_in_inventory(target.row):
            message = f"{target} is the ID of a device of {target.row.resource} and one of {row.resource}."
            yield Gap(GapReason.UNKNOWN_DEVICE, f"{message} A cordon covers both.", node)


def _find_targets(query: str, census: Census, cordons: Sequence[DeviceCordon]) -> list[CordonTarget]:
    """Returns one target for each physical device that matches, however many names and partitions it has."""
    matched_rows = _match_rows(query, census, cordons)
    matched_ids = {(node, row.id) for node, row in matched_rows}
    targets = []
    covered_ids: set[tuple[str, str]] = set()
    for node, row in matched_rows:
        if (node, row.id) in covered_ids or (node, row.parent) in matched_ids:
            continue
        aliases = _collect_aliases(node, row, matched_rows)
        covered_ids.update((node, alias) for alias in aliases)
        targets.append(_build_target(node, row, aliases, matched_rows, cordons))
    return sorted(targets, key=str)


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
    hardware_ids = {(cordon.spec.node, cordon.spec.device): cordon.spec.hardware_id for cordon in cordons}
    parents = {(node, row.parent) for node, row in census.devices if row.parent}
    listed = {(node, row.id) for node, row in census.devices}
    rows = []
    for node, device_id in sorted(parents.union(hardware_ids) - listed):
        hardware_id = hardware_ids.get((node, device_id))
        rows.append((node, Device(id=device_id, hardware_id=hardware_id, source=REPORTED, health=Health.UNKNOWN)))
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


def _build_target(
    node: str,
    row: Device,
    aliases: set[str],
    matched_rows: Sequence[tuple[str, Device]],
    cordons: Sequence[DeviceCordon],
) -> CordonTarget:
    node_cordons = [cordon for cordon in cordons if cordon.spec.node == node]
    if not node_cordons:
        return CordonTarget(node, row, [], None)
    partition_ids = {other.id for other_node, other in matched_rows if other_node == node and other.parent in aliases}
    device_ids = aliases | partition_ids
    device_cordons = [cordon for cordon in node_cordons if cordon.spec.device in device_ids]
    cordoned_parent = None
    if any(cordon.spec.device == row.parent for cordon in node_cordons):
        cordoned_parent = f"{node}/{row.parent}"
    return CordonTarget(node, row, device_cordons, cordoned_parent)
