"""Resolves the entries of `use` and `avoid` lists to devices.

An entry names a device in one of three ways: by its ID, by the ID of its parent (as a GPU is the parent of its MIG
devices), or as `NODE/ID` with either of those. An ID may contain a slash itself, so an entry is read as `NODE/ID` only
if no node has it as an ID.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

DeviceEntries = frozenset[str]
"""The entries of pins that name one particular device."""

_NO_ENTRIES: DeviceEntries = frozenset()


class NodeDevices(Protocol):
    """What the directory needs to know of a node."""

    @property
    def name(self) -> str: ...

    @property
    def ids(self) -> Mapping[str, Collection[str]]:
        """The IDs of the node's devices, by resource."""

    @property
    def parents(self) -> Mapping[str, str]:
        """By device ID, the ID of the parent, for the devices that have one."""


class QualifiedId(NamedTuple):
    node: str
    device_id: str


class Directory:
    """Knows which devices of the given nodes each of the given entries names."""

    def __init__(self, entries: frozenset[str], nodes: Sequence[NodeDevices]) -> None:
        self._entries = entries

        plain_ids: set[str] = set()
        for node in nodes:
            for ids in node.ids.values():
                plain_ids |= entries.intersection(ids)
            plain_ids |= entries.intersection(node.parents.values())

        self._qualified_entries: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """By node and device ID, the entries that are read as `NODE/ID`."""
        for entry in entries - plain_ids:
            node_name, _, device_id = entry.partition("/")
            self._qualified_entries[node_name][device_id] = entry

        self.resources_by_entry: defaultdict[str, set[str]] = defaultdict(set)
        """For each entry that names any device, the resources of those devices."""
        self._entries_by_node = {node.name: self._index_node(node) for node in nodes}

    def get_device_entries(self, node: NodeDevices, resource: str) -> tuple[DeviceEntries, ...]:
        """Returns the entries that name each of the node's devices of `resource`, in the order of the node's IDs."""
        if device_entries := self._entries_by_node[node.name].get(resource):
            return device_entries
        return (_NO_ENTRIES,) * len(node.ids.get(resource, ()))

    def split_qualified(self, entry: str) -> QualifiedId | None:
        """Splits an entry that is read as `NODE/ID`. Returns None for any other."""
        node_name, _, device_id = entry.partition("/")
        if device_id and device_id in self._qualified_entries.get(node_name, ()):
            return QualifiedId(node_name, device_id)
        return None

    def find_unknown(self, entries: Iterable[str]) -> list[str]:
        """Returns, sorted, the entries that name no device of any node."""
        return sorted(entry for entry in entries if entry not in self.resources_by_entry)

    def _index_node(self, node: NodeDevices) -> dict[str, tuple[DeviceEntries, ...]]:
        """Returns the entries of the node's devices by resource, and adds them to `resources_by_entry`."""
        qualified_entries = self._qualified_entries.get(node.name, {})
        entries_by_resource = {}
        for resource, ids in node.ids.items():
            # In a large fleet, no entry names a device of most nodes. Those are skipped without a look at each device.
            if not qualified_entries and not node.parents and self._entries.isdisjoint(ids):
                continue
            device_entries = []
            for device_id in ids:
                entries = self._find_entries(device_id, node.parents.get(device_id, device_id), qualified_entries)
                device_entries.append(entries)
                for entry in entries:
                    self.resources_by_entry[entry].add(resource)
            entries_by_resource[resource] = tuple(device_entries)
        return entries_by_resource

    def _find_entries(self, device_id: str, parent_id: str, qualified_entries: Mapping[str, str]) -> DeviceEntries:
        own_ids = (device_id, parent_id)
        entries = self._entries.intersection(own_ids)
        for own_id in own_ids:
            if own_id in qualified_entries:
                entries |= {qualified_entries[own_id]}
        return entries
