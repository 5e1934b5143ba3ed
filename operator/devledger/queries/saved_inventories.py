"""Keeps the inventories of saved files. Each is packed, since those of a large file would not fit into memory."""

from collections.abc import Iterator

from devledger.api.kinds import DeviceInventory
from devledger.api.packed import Packed
from devledger.queries.census import Census, build_census


class SavedInventories:
    """The nodes' latest inventories, which tell who held a device when the files were saved."""

    def __init__(self) -> None:
        self._packed_by_node: dict[str, Packed[DeviceInventory]] = {}

    def add(self, inventory: DeviceInventory) -> None:
        self._packed_by_node[inventory.metadata.name] = Packed(DeviceInventory, [inventory])

    def read(self, node: str | None) -> Iterator[DeviceInventory]:
        """Yields the inventory of that node, or else those of all nodes. It unpacks one at a time."""
        nodes = self._packed_by_node.keys() if node is None else [node]
        for name in nodes:
            yield from self._packed_by_node.get(name, ())

    def read_census(self, node: str) -> Census:
        return build_census(self.read(node))
