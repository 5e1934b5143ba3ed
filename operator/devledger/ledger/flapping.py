"""A device that keeps coming and going is shown as unhealthy, and unchanging, until it has been steady."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from devledger.api.status import Health
from devledger.devices.device import FLAPPING, HostDevice
from devledger.devices.identity import hardware_id_in_inventory

FALLS = 3
WINDOW_SECONDS = 60
STEADY_SECONDS = 30
# The last absence that is allowed shows for at least so long. A loose cable then flaps without one more recovery.
_LAST_CHANCE_SECONDS = 1


@dataclass(frozen=True)
class Flap:
    """A device that has lately vanished or failed. Times are the clock's readings."""

    resources: frozenset[str | None]
    falls: tuple[float, ...] = ()
    shown: Sequence[HostDevice] | None = None
    """The rows that stand in for its true ones."""
    flapping: bool = False
    stirred: float = math.inf
    """When it last came or went. After a restart, that counts as now."""

    def fallen(self, sound: Sequence[HostDevice], faulty: Sequence[HostDevice], clock: float) -> "Flap":
        falls = (*(fall for fall in self.falls if clock - fall <= WINDOW_SECONDS), clock)
        if len(falls) < FALLS:
            return replace(self, falls=falls, shown=faulty if len(falls) == FALLS - 1 else None)
        message = f"it keeps coming and going, and is out of service until it has been steady for {STEADY_SECONDS}s"
        shown = [each.with_row(health=Health.UNHEALTHY, reason=FLAPPING, message=message) for each in sound]
        return replace(self, falls=falls, shown=shown, flapping=True)

    def aged(self, clock: float) -> "Flap | None":
        if self.flapping:
            return replace(self, stirred=min(self.stirred, clock)) if clock - self.stirred < STEADY_SECONDS else None
        if (age := clock - self.falls[-1]) > WINDOW_SECONDS:
            return None
        return replace(self, shown=None) if self.shown is not None and age >= _LAST_CHANCE_SECONDS else self


def _by_identity(devices: Iterable[HostDevice], only: Collection[str] | None) -> dict[str, list[HostDevice]]:
    rows = defaultdict(list)
    for device in devices:
        if only is None or hardware_id_in_inventory(device.row) in only:
            rows[hardware_id_in_inventory(device.row)].append(device)
    return rows


def _is_sound(rows: Sequence[HostDevice]) -> bool:
    return bool(rows) and all(each.row.health is not Health.UNHEALTHY for each in rows)


def _is_transient(device: HostDevice) -> bool:
    """Partitions come and go on purpose, and so do devices of a DRA driver, whose name has no slash."""
    return bool(device.row.parent) or "/" not in (device.row.resource or "/")


@dataclass(frozen=True)
class Flaps:
    recent: Mapping[str, Flap] = field(default_factory=dict)
    fell_at: float = -math.inf
    """When a device that was not flapping last vanished or failed."""

    @classmethod
    def of(cls, flapping: Iterable[HostDevice]) -> "Flaps":
        every = _by_identity(flapping, None).items()
        return cls({key: Flap(frozenset(it.row.resource for it in rows), (), rows, True) for key, rows in every})

    @property
    def flapping(self) -> list[HostDevice]:
        return [device for flap in self.recent.values() if flap.flapping for device in flap.shown or ()]

    @property
    def stand_ins(self) -> Mapping[str, Sequence[HostDevice]]:
        return {key: flap.shown for key, flap in self.recent.items() if flap.shown is not None}

    def after(
        self, old: Sequence[HostDevice], new: Sequence[HostDevice], edited: Collection[str], clock: float
    ) -> "Flaps":
        """What the spec does to the devices of an `edited` resource is no flap, and they start afresh."""
        if not self.recent and new[: len(old)] == old:
            return self
        recent, fell_at = dict(self.recent), self.fell_at
        staying = set(map(id, old)).intersection(map(id, new))
        touched = {hardware_id_in_inventory(each.row) for each in old if id(each) not in staying}
        if recent:
            touched |= recent.keys() & {hardware_id_in_inventory(each.row) for each in new if id(each) not in staying}
        were, are = (_by_identity(devices if touched else (), touched) for devices in (old, new))
        for key in (key for key in touched if _is_sound(were[key]) != _is_sound(are[key])):
            flap = recent.get(key)
            if flap and flap.flapping:
                recent[key] = replace(flap, stirred=clock)
            elif _is_sound(were[key]) and (are[key] or not _is_transient(were[key][0])):
                flap = flap or Flap(frozenset(each.row.resource for each in were[key]))
                recent[key], fell_at = flap.fallen(were[key], are[key], clock), clock
        aged = ((key, flap.aged(clock)) for key, flap in recent.items() if flap.resources.isdisjoint(edited))
        return Flaps({key: flap for key, flap in aged if flap}, fell_at)
