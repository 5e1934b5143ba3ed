"""What the ResourceSlices of another DRA driver say about its devices."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple


class EntryKind(Enum):
    DEVICE = auto()
    PARTITION = auto()
    """A MIG device or a partition of an AMD GPU. Its PCI address is that of the entire GPU."""
    PASSTHROUGH = auto()
    """A device as it is given to a virtual machine. The same device may also have an entry for containers."""


class CounterUse(NamedTuple):
    """What an entry takes of a counter that it shares with others, as a GPU and its possible MIG devices do."""

    counter: str
    """POOL/COUNTER_SET/COUNTER"""
    amount: int
    total: int | None = None
    """The counter's size. Another slice may have it, so `group_devices_by_driver` fills it in."""


class SliceDevice(NamedTuple):
    """One entry of a ResourceSlice."""

    name: str
    uuid: str | None = None
    parent: str | None = None
    """The UUID of a partition's GPU."""
    model: str | None = None
    memory_mib: int | None = None
    kind: EntryKind = EntryKind.DEVICE
    pci_address: str | None = None
    serial: str | None = None
    faults: tuple[str, ...] = ()
    """The taints by which the driver keeps new claims off the device, or else its attribute that calls it unhealthy."""
    notes: tuple[str, ...] = ()
    """The taints that have no effect."""
    counters: tuple[CounterUse, ...] = ()
    written_at: datetime | None = None
    """When its slice was last written, by the API server's clock."""


class Slice(NamedTuple):
    driver: str
    pool: str
    generation: int
    devices: Mapping[str, SliceDevice]
    """The keys have the form POOL/DEVICE."""
    counter_totals: Mapping[str, int]
    """The size of each shared counter, by `CounterUse.counter`."""


def group_devices_by_driver(slices: Iterable[Slice]) -> dict[str, dict[str, SliceDevice]]:
    """Returns each driver's current devices.

    While a driver replaces a pool's slices, those of older generations still exist, and must be ignored.
    """
    newest_generation: dict[tuple[str, str], int] = {}
    devices: dict[str, dict[str, SliceDevice]] = {}
    totals: dict[str, dict[str, int]] = {}
    for resource_slice in sorted(slices, key=lambda resource_slice: -resource_slice.generation):
        pool = (resource_slice.driver, resource_slice.pool)
        newest_generation.setdefault(pool, resource_slice.generation)
        if resource_slice.generation == newest_generation[pool]:
            devices.setdefault(resource_slice.driver, {}).update(resource_slice.devices)
            totals.setdefault(resource_slice.driver, {}).update(resource_slice.counter_totals)

    for driver, entries in devices.items():
        for kubelet_id, entry in entries.items():
            if entry.counters:
                counters = tuple(use._replace(total=totals[driver].get(use.counter)) for use in entry.counters)
                entries[kubelet_id] = entry._replace(counters=counters)
    return devices


def find_unallocatable_ids(entries: Mapping[str, SliceDevice], allocated_ids: Collection[str]) -> set[str]:
    """Returns the allocated entries, and those for which they leave too little of a shared counter."""
    used: Counter[str] = Counter()
    for kubelet_id in entries.keys() & allocated_ids:
        used.update({use.counter: use.amount for use in entries[kubelet_id].counters})
    unallocatable = set(allocated_ids)
    for kubelet_id, entry in entries.items():
        if any(use.total is not None and used[use.counter] + use.amount > use.total for use in entry.counters):
            unallocatable.add(kubelet_id)
    return unallocatable
