"""Turns the sightings of each reading into a list that changes rarely, since each change of it is a write.

- A stranger is a pod or a host program, and not a process. It is listed once two readings have seen it on a device.
- It is cleared by the first reading that finds it gone. One that keeps coming back stays until it has been away for
  ten minutes.
- Each listed use is announced once, as a change. Announcements are rationed, and the oldest use goes first.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from devledger.api import limits
from devledger.api.unheld import UnheldUse, UseKey, UseKind
from devledger.devices.processes import ProcessId

_MEMORY_SECONDS = 600
"""For how long a stranger that has gone is remembered."""
_RETURNS_UNTIL_KEPT = 2
_MAX_TRACKED = 1024
_ANNOUNCEMENT_BURST = 32
_SECONDS_PER_ANNOUNCEMENT = 120


class Sighting(NamedTuple):
    """A process that one reading has found on a device to which it has no right."""

    use: UnheldUse
    process: ProcessId
    doubtful_until: float = 0
    """Until this reading of the clock, the process may belong to a pod that is just starting or ending."""


class Sightings(NamedTuple):
    found: Sequence[Sighting] = ()
    unread_hardware: Collection[str] = ()
    """The hardware IDs of the devices whose processes the reading does not know."""


@dataclass(frozen=True, slots=True)
class _Stranger:
    use: UnheldUse
    last_seen: float
    doubtful_until: float = 0
    is_listed: bool = False
    times_cleared: int = 0
    processes: frozenset[ProcessId] = frozenset()
    """Its processes at the last sighting. An earlier run of the agent does not pass them on."""
    pid_fixed_until: float = 0
    """Until then no other PID is shown, so that a stranger whose processes are short-lived causes few writes."""


@dataclass(frozen=True)
class Strangers:
    tracked: Mapping[UseKey, _Stranger] = field(default_factory=dict)
    sequence: int = 0
    """The number of the last reading that was applied."""
    announcements_owed_until: float = 0
    """Each announcement moves this reading of the clock forward. Once it is far enough ahead, the next must wait."""
    adopted_at: float | None = None
    """When an earlier run's uses were taken over. It is None again once this run has a reading."""

    @cached_property
    def listed(self) -> Sequence[UnheldUse]:
        """All confirmed uses. Those that the inventory already has keep their places, and the rest go by age."""
        uses = [stranger.use for stranger in self.tracked.values() if stranger.is_listed]
        return sorted(uses, key=lambda use: (not use.announced, use.since, use.key))

    @cached_property
    def shown(self) -> Sequence[UnheldUse]:
        """The uses that the inventory has room for, oldest first."""
        return sorted(self.listed[: limits.UNHELD_USES], key=lambda use: (use.since, use.key))

    def adopt(self, published: Iterable[UnheldUse], clock: float) -> "Strangers":
        """Takes over what an earlier run of the agent has listed, so that a restart neither clears nor repeats it."""
        adopted = {use.key: _Stranger(use, clock, is_listed=True) for use in published}
        if not adopted:
            return self
        return replace(self, tracked={**self.tracked, **adopted}, adopted_at=None if self.sequence else clock)

    def apply(self, sightings: Sightings, sequence: int, clock: float) -> "Strangers":
        """Returns the strangers after one more reading."""
        sightings_by_key = self._group(sightings.found)
        tracked = {}
        for key, stranger in self.tracked.items():
            if key in sightings_by_key:
                tracked[key] = _see_again(stranger, sightings_by_key[key], clock)
            elif key.hardware_id in sightings.unread_hardware and stranger.is_listed:
                tracked[key] = stranger
            elif clock - stranger.last_seen < _MEMORY_SECONDS:
                tracked[key] = _miss(stranger)
        for key, of_stranger in sightings_by_key.items():
            if key not in tracked:
                tracked[key] = _see_first(of_stranger, clock)
        updated = Strangers(_forget_excess(tracked), sequence, self.announcements_owed_until)
        return updated._announce(clock)

    def _group(self, found: Iterable[Sighting]) -> dict[UseKey, list[Sighting]]:
        # A new agent cannot tie a container's ID to a deleted pod, but it can recognise the process.
        leftover_keys = {}
        for key, stranger in self.tracked.items():
            if key.kind is UseKind.LEFTOVER and stranger.is_listed:
                leftover_keys[key.hardware_id, stranger.use.pid, stranger.use.process] = key

        sightings_by_key: dict[UseKey, list[Sighting]] = {}
        for sighting in found:
            use = sighting.use
            key = use.key
            if use.kind is UseKind.HOST_PROCESS and use.container:
                key = leftover_keys.get((use.hardware_id, use.pid, use.process), key)
            sightings_by_key.setdefault(key, []).append(sighting)
        return sightings_by_key

    def _announce(self, clock: float) -> "Strangers":
        tracked = dict(self.tracked)
        owed_until = max(self.announcements_owed_until, clock)
        for use in self.shown:
            if use.announced:
                continue
            if owed_until - clock > (_ANNOUNCEMENT_BURST - 1) * _SECONDS_PER_ANNOUNCEMENT:
                break
            owed_until += _SECONDS_PER_ANNOUNCEMENT
            key = use.key
            tracked[key] = replace(tracked[key], use=use.replace(announced=True))
        return replace(self, tracked=tracked, announcements_owed_until=owed_until)


def _find_oldest(sightings: Iterable[Sighting]) -> Sighting:
    return min(sightings, key=lambda sighting: (sighting.process.start_ticks, sighting.process.pid))


def _see_first(sightings: Sequence[Sighting], clock: float) -> _Stranger:
    oldest = _find_oldest(sightings)
    processes = frozenset(sighting.process for sighting in sightings)
    return _Stranger(oldest.use, clock, oldest.doubtful_until, processes=processes)


def _see_again(stranger: _Stranger, sightings: Sequence[Sighting], clock: float) -> _Stranger:
    oldest = _find_oldest(sightings)
    if stranger.is_listed:
        stranger = _update_process(stranger, sightings, clock)
    else:
        # A use that was cleared begins anew. One that was only seen once dates from then.
        since = oldest.use.since if stranger.times_cleared else stranger.use.since
        use = oldest.use.replace(
            since=since,
            namespace=oldest.use.namespace or stranger.use.namespace,
            pod=oldest.use.pod or stranger.use.pod,
        )
        stranger = replace(stranger, use=use, is_listed=clock >= stranger.doubtful_until)
    return replace(stranger, last_seen=clock, processes=frozenset(sighting.process for sighting in sightings))


def _update_process(stranger: _Stranger, sightings: Sequence[Sighting], clock: float) -> _Stranger:
    """Makes sure that a listed use names a process that is still the stranger's, or none."""
    oldest = _find_oldest(sightings)
    use = stranger.use
    if (use.device, use.resource) != (oldest.use.device, oldest.use.resource):  # The spec has renamed the device.
        use = use.replace(device=oldest.use.device, resource=oldest.use.resource)
    if any(sighting.process.pid == use.pid for sighting in sightings):
        return replace(stranger, use=use)
    if oldest.process not in stranger.processes or clock < stranger.pid_fixed_until:
        return replace(stranger, use=use.replace(pid=None))
    use = use.replace(pid=oldest.use.pid, process=oldest.use.process)
    if use.pod_uid == oldest.use.pod_uid:
        use = use.replace(container=oldest.use.container)
    return replace(stranger, use=use, pid_fixed_until=clock + _MEMORY_SECONDS)


def _miss(stranger: _Stranger) -> _Stranger:
    if not stranger.is_listed or stranger.times_cleared >= _RETURNS_UNTIL_KEPT:
        return stranger
    return replace(stranger, is_listed=False, times_cleared=stranger.times_cleared + 1)


def _forget_excess(tracked: dict[UseKey, _Stranger]) -> dict[UseKey, _Stranger]:
    """Keeps the listed strangers first, and then those that were seen last."""
    if len(tracked) <= _MAX_TRACKED:
        return tracked
    ranked = sorted(tracked, key=lambda key: (not tracked[key].is_listed, -tracked[key].last_seen))
    return {key: tracked[key] for key in ranked[:_MAX_TRACKED]}
