"""What the ResourceSlices of another DRA driver say about its devices."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class SliceDevice(NamedTuple):
    name: str
    uuid: str | None = None
    parent: str | None = None
    model: str | None = None
    memory_mib: int | None = None


class Slice(NamedTuple):
    driver: str
    pool: str
    generation: int
    devices: Mapping[str, SliceDevice]
    """The keys have the form POOL/DEVICE."""


def group_devices_by_driver(slices: Iterable[Slice]) -> dict[str, dict[str, SliceDevice]]:
    """Returns each driver's current devices.

    While a driver replaces a pool's slices, those of older generations still exist, and must be ignored.
    """
    newest_generation: dict[tuple[str, str], int] = {}
    devices: dict[str, dict[str, SliceDevice]] = {}
    for resource_slice in sorted(slices, key=lambda resource_slice: -resource_slice.generation):
        pool = (resource_slice.driver, resource_slice.pool)
        newest_generation.setdefault(pool, resource_slice.generation)
        if resource_slice.generation == newest_generation[pool]:
            devices.setdefault(resource_slice.driver, {}).update(resource_slice.devices)
    return devices
