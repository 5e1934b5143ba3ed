"""Finds the nodes that have a device of some name, so that a query about one device need not parse a whole fleet.

The index only chooses the nodes. Which of their devices the name stands for is decided by `match_devices`, as it is for
the commands.
"""

from collections.abc import Iterable
from typing import NamedTuple

from devledger.api.errors import InputError
from devledger.api.kinds import DeviceInventory
from devledger.api.status import Device, HeldDevice
from devledger.cluster import kinds
from devledger.queries.census import Census, build_census
from devledger.queries.matching import list_spellings, match_devices
from devledger.queries.reader import Reader

MAX_NODES_OF_NAME = 100
_SEPARATOR = "\0"


class _NodeNames(NamedTuple):
    """Each field is one text with a separator around every name, which takes far less memory than a set."""

    spellings: str
    lowercase_ids: str


def _join(names: Iterable[str | None]) -> str:
    return _SEPARATOR + _SEPARATOR.join(filter(None, names)) + _SEPARATOR


class DeviceNameIndex:
    def __init__(self) -> None:
        self._names_by_node: dict[str, _NodeNames] = {}

    def update_node(self, node: str, census: Census) -> None:
        """Replaces the node's names with those in its census."""
        spellings: set[str | None] = set()
        ids: set[str | None] = set()
        devices: list[Device | HeldDevice] = [row for _, row in census.devices]
        devices += [device for _, device in census.held_devices]
        for device in devices:
            spellings.update(list_spellings(device))
            ids.update((device.id, device.parent))
        for assignment in census.statuses[node].assignments if census.statuses else ():
            spellings.update(assignment.omitted_devices)
            ids.update(assignment.omitted_devices)
        if ids:
            self._names_by_node[node] = _NodeNames(_join(spellings), _join(ids).lower())
        else:
            self._names_by_node.pop(node, None)

    async def read_census(self, cluster: Reader, name: str) -> Census:
        """Returns the census of the nodes that matter to the name. It raises an InputError if those are too many."""
        nodes = self._find_nodes_with_spelling(name) or self._find_nodes_with_id_prefix(name)
        named_node, slash, _ = name.lower().partition("/")
        if slash and named_node in self._names_by_node:
            nodes.add(named_node)
        census = await _read_nodes(cluster, nodes, name)

        # The same hardware may be listed on another node. And a name that means devices on several nodes can be used
        # only if no further device has one of their IDs.
        matches = match_devices(name, census)
        related_names: set[str] = set()
        for match in matches.values():
            related_names.update(match.hardware_ids)
        if len({device.node for device in matches}) > 1:
            related_names.update(device.id for device in matches)
        related_nodes = self._find_nodes_with_any_spelling(related_names)
        if related_nodes <= nodes:
            return census
        return await _read_nodes(cluster, nodes | related_nodes, name)

    def _find_nodes_with_spelling(self, name: str) -> set[str]:
        needle = _SEPARATOR + name + _SEPARATOR
        return {node for node, names in self._names_by_node.items() if needle in names.spellings}

    def _find_nodes_with_id_prefix(self, start: str) -> set[str]:
        needle = _SEPARATOR + start.lower()
        return {node for node, names in self._names_by_node.items() if needle in names.lowercase_ids}

    def _find_nodes_with_any_spelling(self, wanted: set[str]) -> set[str]:
        nodes = set()
        if wanted:
            for node, names in self._names_by_node.items():
                if not wanted.isdisjoint(names.spellings.split(_SEPARATOR)):
                    nodes.add(node)
        return nodes


async def _read_nodes(cluster: Reader, nodes: set[str], name: str) -> Census:
    if len(nodes) > MAX_NODES_OF_NAME:
        raise InputError(f'"{name}" matches devices on {len(nodes):,} nodes; name one as NODE/ID')
    inventories = []
    for node in sorted(nodes):
        if inventory := await cluster.get(DeviceInventory, kinds.INVENTORIES, node):
            inventories.append(inventory)
    return build_census(inventories)
