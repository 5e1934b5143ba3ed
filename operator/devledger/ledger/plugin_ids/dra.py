"""What a DRA driver's ResourceSlices say of its devices."""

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
    """By POOL/DEVICE."""


def by_driver(slices: Iterable[Slice]) -> dict[str, dict[str, SliceDevice]]:
    """While a driver replaces a pool's slices, those of older generations are still there, and are void."""
    newest: dict[tuple[str, str], int] = {}
    devices: dict[str, dict[str, SliceDevice]] = {}
    for each in sorted(slices, key=lambda each: -each.generation):
        if newest.setdefault((each.driver, each.pool), each.generation) == each.generation:
            devices.setdefault(each.driver, {}).update(each.devices)
    return devices
