"""Stores the device attributes that selectors read, as one column of values for each attribute.

A cluster of 5,000 nodes has only a few kinds of hardware. Equal columns are therefore interned: all nodes of a kind
point to the same objects, and only the IDs and serial numbers take memory for each node.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from devledger.api.status import Device
from devledger.devices.selector import Column, collect_columns

_NamedColumn = tuple[str, Column]


class DeviceTable(NamedTuple):
    """The attributes of the devices of one resource on one node."""

    ids: Column
    serials: Column
    other_columns: Mapping[str, Column]
    """All nodes with the same hardware share this object, so it must not be changed."""

    def get_column(self, key: str) -> Column | None:
        if key == "id":
            return self.ids
        if key == "serial":
            return self.serials
        return self.other_columns.get(key)

    def list_keys(self) -> set[str]:
        """Returns the keys for which at least one device has a value."""
        columns_by_key = {"id": self.ids, "serial": self.serials, **self.other_columns}
        return {key for key, column in columns_by_key.items() if column.count(None) < len(column)}


def build_device_table(devices: Sequence[Device], ids: Column) -> DeviceTable:
    """Builds the table. It reuses the caller's tuple of `ids`, so that a node keeps only one copy of them."""
    columns_by_key = collect_columns(devices)
    del columns_by_key["id"]
    serials = columns_by_key.pop("serial")
    return DeviceTable(ids, serials, _intern_columns(tuple(columns_by_key.items())))


@lru_cache(maxsize=64)
def _intern_columns(named_columns: tuple[_NamedColumn, ...]) -> Mapping[str, Column]:
    # An attribute that is unique to each device, such as a board number, makes each node's mapping unique too.
    # Interning the single columns lets those nodes still share all the others.
    return dict(map(_intern_column, named_columns))


@lru_cache(maxsize=1024)
def _intern_column(named_column: _NamedColumn) -> _NamedColumn:
    """Returns the first equal column that the cache has seen."""
    return named_column
