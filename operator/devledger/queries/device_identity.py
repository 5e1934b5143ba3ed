"""Finds the physical devices that a name stands for, at present or in the past.

`matching.py` returns every name and partition of the matching devices. This module groups those by hardware ID.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.status import Device, Health, HeldDevice
from devledger.devices.identity import REPORTED, infer_hardware_id, is_portable, read_serial
from devledger.history.records import DeviceUse, NodeChange
from devledger.queries.census import Census, DeviceName
from devledger.queries.matching import Match, match_devices


@dataclass(frozen=True)
class Identity:
    """One physical device."""

    hardware_id: str
    node: str
    """A node that has or had it."""
    device_id: str
    """Its ID on that node."""
    rows: Sequence[tuple[str, Device]]
    """Its rows in the inventories, each with its node."""
    partition_ids: frozenset[str]
    """The hardware IDs of its partitions."""

    @property
    def name(self) -> str:
        return f"{self.node}/{self.device_id}"

    @property
    def only_node(self) -> str | None:
        """The node of a device that is identified by its slot, and so cannot have been in another."""
        return None if is_portable(self.hardware_id) else self.node

    def list_filter_names(self) -> tuple[str, ...]:
        """Returns the names that select the holds and changes of the device and of its partitions."""
        return (self.hardware_id, self.device_id) if self.partition_ids else (self.hardware_id,)


class _Mention(NamedTuple):
    name: DeviceName
    device: Device | HeldDevice | DeviceUse
    is_present: bool = False

    @property
    def hardware_id(self) -> str:
        device = self.device
        return device.hardware_id or infer_hardware_id(*self.name, device.model, device.serial)


def find_identities(query: str, census: Census, changes: Sequence[NodeChange]) -> list[Identity]:
    """Returns the matching devices. Of a card and the replacement that has taken its name, the present one is meant."""
    past_rows = list(_build_rows_from_changes(changes))
    matches = match_devices(query, Census(census.devices + past_rows, census.records, census.held_devices))
    mentions = []
    for mention in _iter_mentions(census, past_rows):
        match = matches.get(mention.name)
        if match and match.includes(mention.device) and _could_be_meant(mention, query, match):
            mentions.append(mention)

    matched_ids = {(mention.name.node, mention.name.id) for mention in mentions}
    mention_by_hardware: dict[str, _Mention] = {}
    for mention in sorted(mentions, key=lambda mention: not mention.is_present):
        node, parent = mention.name.node, mention.device.parent
        if parent is None or query in (mention.name.id, f"{node}/{mention.name.id}"):
            mention_by_hardware.setdefault(mention.hardware_id, mention)
        elif (node, parent) not in matched_ids:
            meant = _find_card_or_partition(mention, query)
            mention_by_hardware.setdefault(meant.hardware_id, meant)

    identities = []
    present_names = {(mention.name.node, mention.name.id) for mention in mentions if mention.is_present}
    for hardware_id, mention in mention_by_hardware.items():
        was_replaced = not mention.is_present and (mention.name.node, mention.name.id) in present_names
        if not was_replaced:
            identities.append(_build_identity(hardware_id, mention, census, mentions))
    return sorted(identities, key=lambda identity: identity.name)


def _build_rows_from_changes(changes: Sequence[NodeChange]) -> Iterator[tuple[str, Device]]:
    """Makes up a row for each device of the changes, which may be all that is left of it."""
    names = set()
    for change in changes:
        names.add((change.node, change.resource, change.device, change.hardware_id))
        names.add((change.node, change.resource, change.replaced or "", change.replaced_hardware_id))
    for node, resource, device_id, hardware_id in sorted(names, key=str):
        if device_id and hardware_id:
            row = Device(id=device_id, hardware_id=hardware_id, source=REPORTED, health=Health.UNKNOWN)
            yield node, row.replace(resource=resource, serial=read_serial(hardware_id))


def _iter_mentions(census: Census, past_rows: Sequence[tuple[str, Device]]) -> Iterator[_Mention]:
    for node, row in census.devices:
        yield _Mention(DeviceName(node, row.resource, row.id), row, is_present=row.missing_since is None)
    for holding in census.iter_holdings():
        yield _Mention(DeviceName.from_holding(holding), holding.use)
    for name, device in census.held_devices:
        yield _Mention(name, device)
    for node, row in past_rows:
        yield _Mention(DeviceName(node, row.resource, row.id), row)


def _could_be_meant(mention: _Mention, query: str, match: Match) -> bool:
    """A match is of a name, which other hardware may have had too. A hardware ID or a serial number rules that out."""
    if mention.device.parent:
        return True
    if query in match.hardware_ids:
        return mention.hardware_id == query
    name_on_node = query.removeprefix(f"{mention.name.node}/")
    return name_on_node not in match.serials or mention.device.serial == name_on_node


def _find_card_or_partition(partition: _Mention, query: str) -> _Mention:
    """Returns what the query means by a partition whose card has no row: the partition if it starts its ID."""
    node, resource, partition_id = partition.name
    if partition_id.lower().startswith(query.removeprefix(f"{node}/").lower()):
        return partition
    card = Device(id=partition.device.parent or "", source=REPORTED, health=Health.UNKNOWN)
    return _Mention(DeviceName(node, resource, card.id), card, partition.is_present)


def _build_identity(hardware_id: str, mention: _Mention, census: Census, mentions: Sequence[_Mention]) -> Identity:
    rows = []
    for node, row in census.devices:
        if _Mention(DeviceName(node, row.resource, row.id), row).hardware_id == hardware_id:
            rows.append((node, row))
    partition_ids = {other.hardware_id for other in mentions if other.device.parent == mention.name.id}
    return Identity(hardware_id, mention.name.node, mention.name.id, rows, frozenset(partition_ids))
