"""Which device an edited resource makes of each that it has now.

The survey of the edit is not believed as it stands, since it may rest on stand-ins. It is held against the survey of
today's spec on the same recollection: what is equal in the two stays as the inventory has it.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.spec import GroupSpec
from devledger.api.status import Device
from devledger.devices.identity import is_gpu

Key = tuple[str | None, str]


class Fate(NamedTuple):
    before: Device | None
    after: Device | None
    certain: bool = True


def key(row: Device) -> Key:
    return row.resource, row.id


def is_present(row: Device) -> bool:
    return row.reason != "DeviceRemoved" and not row.missing_since


def anchor(row: Device) -> str:
    """The same under any spec."""
    return row.id if is_gpu(row) else row.paths[0] if row.paths else row.pci_bus_id or row.id


_LIKENESSES: tuple[Callable[[Device], Hashable], ...] = (
    lambda row: (anchor(row), row.id),
    anchor,
    lambda row: frozenset(row.paths),
    lambda row: row.port,
)


def paired(rows: Sequence[Device], surveyed: Sequence[Device]) -> dict[Key, Device]:
    """By row, the surveyed device of its resource that is the same hardware."""
    pairs: dict[Key, Device] = {}
    for likeness in _LIKENESSES:
        taken = set(map(key, pairs.values()))
        free = {(each.resource, likeness(each)): each for each in surveyed if key(each) not in taken and likeness(each)}
        for row in rows:
            if key(row) not in pairs and (partner := free.pop((row.resource, likeness(row)), None)):
                pairs[key(row)] = partner
    return pairs


def _selection(group: GroupSpec) -> object:
    """What decides which devices a group has."""
    if group.paths:
        return [(each.path, each.limit, each.optional) for each in group.paths]
    entries = [each.replace(mount_path=None) for each in (*group.usb, *group.udev)]
    return entries, group.bundle, group.pci, group.drm, group.nvml and (group.nvml.models, group.nvml.mig_profiles)


def beyond(groups: Sequence[GroupSpec], others: Sequence[GroupSpec]) -> list[GroupSpec]:
    """Those of the groups that choose their devices as none of the others does."""
    chosen = list(map(_selection, others))
    return [group for group in groups if _selection(group) not in chosen]


@dataclass(frozen=True)
class Comparison:
    known: dict[str, Device]
    """Every device of the inventory, by its anchor."""
    twins: dict[Key, Device]
    """By row, what today's spec makes of it in the recollection."""
    guessed: Collection[Key]

    def fates(
        self, rows: Sequence[Device], surveyed: Sequence[Device], old: Sequence[GroupSpec], new: Sequence[GroupSpec]
    ) -> Iterator[Fate]:
        """Of one resource's rows, and of what it gains. `old` is empty where the groups in force are not known."""
        heirs, added, narrowed = paired(rows, surveyed), beyond(new, old), not old or bool(beyond(old, new))
        for row in rows:
            heir, guessed = heirs.get(key(row)), key(row) in self.guessed
            if heir and not (guessed and narrowed):
                after = self._edited(row, heir)
                yield Fate(row, after, after.id == row.id or all(_can_tell(row, old, each) for each in added))
            elif not narrowed:
                yield Fate(row, row)
            else:
                recalled = key(row) in self.twins and not guessed
                yield Fate(row, None, not new or (recalled and all(_can_tell(row, old, each) for each in added)))
        inherited = set(map(key, heirs.values()))
        for each in surveyed:
            if key(each) not in inherited:
                base = self.known.get(anchor(each))
                certain = base is not None and key(base) not in self.guessed
                yield Fate(None, self._edited(base, each) if base else each, certain)

    def _edited(self, row: Device, surveyed: Device) -> Device:
        twin = self.twins.get(key(row))
        changes = {name: getattr(surveyed, name) for name in ("id", "model", "replicas")}
        changes = {name: value for name, value in changes.items() if not twin or getattr(twin, name) != value}
        if row.resource != surveyed.resource:
            changes |= {"resource": surveyed.resource, "replicas": surveyed.replicas, "same_as": surveyed.same_as}
        return row.replace(**changes, cordoned=row.cordoned and changes.get("id", row.id) == row.id)


def _can_tell(row: Device, old: Sequence[GroupSpec], group: GroupSpec) -> bool:
    """Whether the row has all that the group chooses by."""
    if group.source != row.source or group.udev or group.paths[1:] or row.abridged:
        return False
    if group.nvml or group.drm:
        return not any(each.model == row.model for each in old)
    return all(each.interface is None for each in group.usb)
