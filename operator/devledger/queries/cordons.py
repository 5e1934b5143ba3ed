"""Which one device a user means to cordon, and which cordons to lift."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.cordon import DeviceCordon
from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.status import Device, Health
from devledger.cluster import kinds
from devledger.devices.identity import REPORTED, hardware_id_in_inventory
from devledger.placement.pins import format_short_list
from devledger.queries.census import Census, DeviceName, from_inventories
from devledger.queries.matching import matching
from devledger.queries.query import Answer, Gap, Lack
from devledger.queries.reader import Reader

_CANDIDATES_TOLD = 20


class Target(NamedTuple):
    """One physical device."""

    node: str
    row: Device
    cordons: list[DeviceCordon]
    """Its own, and those of its partitions."""
    whole: str | None
    """The card that it is a part of, as NODE/ID, where that has a cordon."""

    def __str__(self) -> str:
        return f"{self.node}/{self.row.id}"


@dataclass(frozen=True)
class Cordonable:
    """Its answer has one row, or none where no device matches."""

    device: str
    """As `who` takes it."""
    cordoned: bool = False
    """Of several devices that match, only those with a cordon are meant."""

    async def answer(self, cluster: Reader) -> Answer[Target]:
        cordons = [one async for one in cluster.read(DeviceCordon, kinds.CORDONS)]
        census = from_inventories([one async for one in cluster.read(DeviceInventory, kinds.INVENTORIES)])
        return self.among(census, cordons, cluster.gaps)

    def among(self, census: Census, cordons: Sequence[DeviceCordon], gaps: Iterable[Gap] = ()) -> Answer[Target]:
        targets = _targets(self.device, census, cordons)
        if self.cordoned and targets[1:]:
            targets = [one for one in targets if one.cordons or one.whole]
            if not targets:
                return Answer([], list(gaps))
        if targets[1:]:
            candidates = format_short_list([str(one) for one in targets], _CANDIDATES_TOLD)
            raise InputError(f'"{self.device}" matches {len(targets)} devices; name one of {candidates}')
        unready = (gap for gap in census.gaps if gap.reason is Lack.NOT_READY and not targets)
        namesakes = (gap for one in targets if not self.cordoned for gap in _namesakes(one, census))
        return Answer(targets, [*gaps, *unready, *namesakes], found=bool(targets))


def _namesakes(target: Target, census: Census) -> Iterator[Gap]:
    """An ID is unique only in its resource, and a cordon names no resource."""
    for node, row in census.devices:
        same = hardware_id_in_inventory(row) == hardware_id_in_inventory(target.row)
        if (node, row.id) == (target.node, target.row.id) and not same:
            message = f"{target} is the ID of a device of {target.row.resource} and one of {row.resource}."
            yield Gap(Lack.UNKNOWN_DEVICE, f"{message} A cordon covers both.", node)


def _targets(query: str, census: Census, cordons: Sequence[DeviceCordon]) -> list[Target]:
    # A cordon may outlive its device and its node, and a partition may be listed without its card.
    unlisted = {(node, row.parent) for node, row in census.devices if row.parent}
    unlisted |= {(one.spec.node, one.spec.device) for one in cordons}
    unlisted -= {(node, row.id) for node, row in census.devices}
    hardware_ids = {(cordon.spec.node, cordon.spec.device): cordon.spec.hardware_id for cordon in cordons}
    known = [
        *census.devices,
        *(
            (
                node,
                Device(id=device, hardware_id=hardware_ids.get((node, device)), source=REPORTED, health=Health.UNKNOWN),
            )
            for node, device in sorted(unlisted)
        ),
    ]
    # A kubelet ID counts as a name only while a pod holds it, since its plugin may give it to another device later.
    running = {DeviceName.of(holding) for holding in census.holdings() if holding.use.ended_at is None}
    held = [(name, device) for name, device in census.held_devices if name in running]
    matches = matching(query, Census(known, held_devices=held))
    named = {(node, device) for node, _, device in matches}
    rows = [(node, row) for node, row in known if DeviceName(node, row.resource, row.id) in matches]
    targets: list[Target] = []
    seen: set[tuple[str, str]] = set()
    for node, row in rows:
        if (node, row.id) not in seen and (node, row.parent) not in named:
            twins = {row.id, *(other.partition("=")[2] for other in row.same_as)}
            if row.hardware_id:  # Also the names under which it is still held, or was cordoned.
                twins.update(other.id for at, other in rows if (at, other.hardware_id) == (node, row.hardware_id))
            seen.update((node, device) for device in twins)
            own = [one for one in cordons if one.spec.node == node]
            ids = twins.union(part.id for at, part in rows if at == node and part.parent in twins) if own else twins
            whole = f"{node}/{row.parent}" if any(one.spec.device == row.parent for one in own) else None
            targets.append(Target(node, row, [one for one in own if one.spec.device in ids], whole))
    return sorted(targets, key=str)
