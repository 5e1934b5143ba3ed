"""Parses what a DRM driver says of a client in /proc/PID/fdinfo/FD, and computes its work from two such texts.

A *client* is one opening of a GPU's node. Several descriptors and processes may share it. The kernel documents the keys
as "DRM client usage stats".
"""

from collections.abc import Mapping
from typing import NamedTuple

_BYTES_BY_UNIT = {"": 1, "KiB": 2**10, "MiB": 2**20}
_DEVICE_MEMORY_REGIONS = ("vram", "local")
_MEMORY_PREFIXES = ("drm-resident-", "drm-memory-")  # Older kernels have only the second, and only for amdgpu.
_LEAST_BUSY_SECONDS = 0.001


class Engine(NamedTuple):
    """The counters of one kind of engine. A driver has either the nanoseconds or the two counts of cycles."""

    nanoseconds: int | None = None
    cycles: int | None = None
    total_cycles: int | None = None
    """The GPU's clock, in the unit of `cycles`."""
    capacity: int = 1
    """How many engines of this kind the counters add up."""


class Client(NamedTuple):
    id: int
    engines: Mapping[str, Engine]
    memory_bytes: int | None
    """What it has of the GPU's own memory. It is None if the driver does not tell, or the GPU has no such memory."""

    @property
    def has_worked(self) -> bool:
        return any(engine.nanoseconds or engine.cycles for engine in self.engines.values())


def parse_client(text: str) -> Client | None:
    """Returns None if the driver keeps no statistics."""
    numbers = {}
    for line in text.splitlines():
        key, _, value = line.partition(":")
        number, _, unit = value.strip().partition(" ")
        if key.startswith("drm-") and number.isascii() and number.isdigit():
            numbers[key] = int(number) * _BYTES_BY_UNIT.get(unit, 1)
    if "drm-client-id" not in numbers:
        return None

    engines = {}
    for key in numbers:
        if key.startswith(("drm-engine-", "drm-cycles-")) and not key.startswith("drm-engine-capacity-"):
            name = key.split("-", 2)[2]
            engines[name] = Engine(
                nanoseconds=numbers.get(f"drm-engine-{name}"),
                cycles=numbers.get(f"drm-cycles-{name}"),
                total_cycles=numbers.get(f"drm-total-cycles-{name}"),
                capacity=numbers.get(f"drm-engine-capacity-{name}") or 1,
            )
    return Client(numbers["drm-client-id"], engines, _sum_device_memory(numbers))


def _sum_device_memory(numbers: Mapping[str, int]) -> int | None:
    for prefix in _MEMORY_PREFIXES:
        region_keys = tuple(prefix + region for region in _DEVICE_MEMORY_REGIONS)
        sizes = [size for key, size in numbers.items() if key.startswith(region_keys)]
        if sizes:
            return sum(sizes)
    return None


def compute_busy_seconds(earlier: Client | None, client: Client, seconds: float) -> float:
    """Returns for how long the client kept its busiest engine busy. Without `earlier` it is new in this interval."""
    busy_seconds = 0.0
    for name, engine in client.engines.items():
        before = earlier.engines.get(name, Engine()) if earlier else Engine()
        busy_seconds = max(busy_seconds, _compute_engine_seconds(before, engine, seconds) / engine.capacity)
    return min(busy_seconds, seconds)


def _compute_engine_seconds(before: Engine, engine: Engine, seconds: float) -> float:
    """A counter may step back for a moment, which the kernel allows. That is no work."""
    if engine.nanoseconds is not None:
        return max(engine.nanoseconds - (before.nanoseconds or 0), 0) / 1e9
    cycles = (engine.cycles or 0) - (before.cycles or 0)
    if cycles <= 0:
        return 0.0
    if before.total_cycles is None or engine.total_cycles is None or engine.total_cycles <= before.total_cycles:
        return _LEAST_BUSY_SECONDS  # It has worked, but the rate of its clock is not known yet.
    return seconds * cycles / (engine.total_cycles - before.total_cycles)
