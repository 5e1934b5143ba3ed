"""Reads from the operator's caches what counts against the disruption budget.

Everything is derived from stored objects, so a new leader knows what has been spent. A node that has no Node object
counts for nothing, and neither do its devices.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from devledger.api.cordon import DeviceCordon
from devledger.api.status import InventoryStatus
from devledger.devices.absence import find_time_gone
from devledger.devices.cordons import select_covered_rows
from devledger.reactions.state import ClusterState, InventoryDigest
from devledger.reactions.taint import is_tainted

EVICTION_WINDOW = timedelta(hours=1)
"""For how long a device counts against the budget after an eviction."""
NO_RESOURCE = ""
"""The name of the budget that devices in no resource share."""


class Charge(NamedTuple):
    """Says that a device, or a tainted node, counts against the budget of a resource."""

    node: str
    resource: str
    device: str | None = None
    """None for a taint."""

    @property
    def eviction_key(self) -> str:
        """The device's key in its inventory's `evictedFor`."""
        return f"{self.resource}={self.device}"


class HandlerCordon(NamedTuple):
    cordon: DeviceCordon
    resource: str
    """The resource whose budget the cordon spends."""


class _CordonedDevice(NamedTuple):
    id: str
    gone_at: datetime | None


class _CordonLookup(NamedTuple):
    """The device of a cordon, and the versions of the two objects that it was found in."""

    cordon: DeviceCordon
    inventory: InventoryDigest
    device: _CordonedDevice | None


def _find_cordoned_device(cordon: DeviceCordon, status: InventoryStatus) -> _CordonedDevice | None:
    """Returns the device under its present ID, or None if the node does not list it."""
    rows = select_covered_rows(cordon, cordon.node, status.devices)
    if not rows:
        return None
    # A GPU comes before its partitions, which the cordon covers too.
    row = min(rows, key=lambda row: (row.id != cordon.spec.device, row.parent is not None))
    return _CordonedDevice(row.id, find_time_gone(row, cordon.note))


class StoredCharges:
    def __init__(self, state: ClusterState) -> None:
        self.list_handler_cordons: Callable[[], Iterable[HandlerCordon]] = lambda: ()
        """The handlers' controller sets this, since it follows the cordons."""
        self._state = state
        self._lookup_by_cordon: dict[str, _CordonLookup] = {}
        """Unpacking an inventory is slow, so it is done again only when it or the cordon has changed."""

    def list_charges(self, present: datetime) -> Iterator[Charge]:
        yield from self._list_taint_charges()
        yield from self._list_eviction_charges(present)
        yield from self._list_cordon_charges(present)

    def list_resources(self) -> set[str]:
        """Returns the resources of which some inventory has devices."""
        resources: set[str] = set()
        for inventory in self._state.inventories.items.values():
            resources.update(inventory.device_counts)
        return resources

    def count_devices(self, resource: str) -> int:
        """Counts the devices of the resource that the cluster has."""
        nodes = self._state.nodes
        count = 0
        for node_name, inventory in self._state.inventories.items.items():
            if node_name in nodes:
                count += inventory.device_counts.get(resource, 0)
        return count

    def _list_taint_charges(self) -> Iterator[Charge]:
        """A taint takes all of a node's resources out of service, so it counts against each."""
        for node_name, node in self._state.nodes.items():
            if not node.taints or not is_tainted(node):  # Most nodes have no taints, and that test is much cheaper.
                continue
            yield Charge(node_name, NO_RESOURCE)
            if inventory := self._state.inventories.items.get(node_name):
                for resource in inventory.resources:
                    yield Charge(node_name, resource)

    def _list_eviction_charges(self, present: datetime) -> Iterator[Charge]:
        window_start = present - EVICTION_WINDOW
        for node_name, inventory in self._state.inventories.items.items():
            for key, eviction_time in inventory.evicted_for:
                if eviction_time and eviction_time > window_start and node_name in self._state.nodes:
                    resource, _, device = key.partition("=")
                    yield Charge(node_name, resource, device)

    def _list_cordon_charges(self, present: datetime) -> list[Charge]:
        charges = []
        lookup_by_cordon = {}
        for cordon, resource in self.list_handler_cordons():
            inventory = self._state.inventories.items.get(cordon.node)
            if inventory is None or cordon.node not in self._state.nodes:
                continue
            lookup = self._lookup_by_cordon.get(cordon.metadata.name)
            if lookup is None or lookup.cordon is not cordon or lookup.inventory is not inventory:
                status, _parse_error = inventory.unpack()
                lookup = _CordonLookup(cordon, inventory, _find_cordoned_device(cordon, status))
            lookup_by_cordon[cordon.metadata.name] = lookup

            device = lookup.device
            if device and (device.gone_at is None or present < device.gone_at):
                charges.append(Charge(cordon.node, resource, device.id))
        self._lookup_by_cordon = lookup_by_cordon
        return charges
