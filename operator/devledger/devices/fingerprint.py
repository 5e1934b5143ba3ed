"""Whether the node's hardware has changed, and how."""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from devledger.api.reasons import DegradedReason
from devledger.api.status import ChangeType, Device, Health
from devledger.devices.device import FLAPPING, HostDevice
from devledger.devices.identity import REPORTED, hardware_id_in_inventory

# These say how a device is offered or was last read, and not what it is.
_NOT_HARDWARE = {"resource", "replicas", "withheld", "ignored", "same_as", "given_by", "pod_needs"}
_NOT_HARDWARE |= {"source", "stale", "message", "missing_since", "abridged", "cordoned", "cordon", "hardware_id"}
_CHANGES_SPELT_OUT = 6


@dataclass(frozen=True)
class Difference:
    type: ChangeType
    row: Device
    message: str
    replaces: Device | None = None

    @property
    def device(self) -> str:
        return self.row.id


def _facts(row: Device) -> dict[str, object]:
    facts = row.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_HARDWARE)
    attributes = facts.pop("attributes", {})
    return facts | {f"attributes.{name}": value for name, value in attributes.items()}


def facts_of(row: Device) -> str:
    """What the fingerprint takes of a row. Of an ignored one, nothing."""
    return "" if row.ignored else json.dumps(_facts(row), sort_keys=True)


def digest(facts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(set(facts) - {""})).encode()).hexdigest()[:12]


def fingerprint(rows: Iterable[Device]) -> str:
    return digest(map(facts_of, rows))


def _is_gone(row: Device) -> bool:
    """The agent keeps the row of a vanished device for as long as a pod holds it."""
    return row.health == Health.UNHEALTHY and row.reason == DegradedReason.DEVICE_REMOVED


def _difference(kind: ChangeType, row: Device, words: str, replaces: Device | None = None) -> Difference:
    return Difference(kind, row, f"{row.id} {words}", replaces)


def _unhealthy(row: Device) -> Difference:
    return _difference(ChangeType.UNHEALTHY, row, f"is unhealthy: {row.message or row.reason or 'cause unknown'}")


def _pair(
    old: Sequence[HostDevice], new: Sequence[HostDevice]
) -> tuple[list[tuple[HostDevice, HostDevice]], list[HostDevice], list[HostDevice]]:
    """The pairs, then what is left of `old` and of `new`."""
    keys: tuple[Callable[[HostDevice], Hashable], ...] = (
        lambda found: found.key,
        lambda found: (found.row.resource, found.hardware),
        lambda found: found.hardware,
    )
    pairs, gone, come = [], list(old), list(new)
    for key in keys:
        waiting: dict[Hashable, list[HostDevice]] = {}
        for found in gone:
            waiting.setdefault(key(found), []).append(found)
        unpaired = []
        for found in come:
            if earlier := waiting.get(key(found)):
                pairs.append((earlier.pop(0), found))
            else:
                unpaired.append(found)
        gone, come = [found for rest in waiting.values() for found in rest], unpaired
    return pairs, gone, come


def _show(value: object) -> str:
    return "unknown" if value is None else ",".join(value) if isinstance(value, list) else str(value)


def _between(old: Device, new: Device) -> Difference | None:
    if old == new or (old.ignored and new.ignored) or (_is_gone(old) and _is_gone(new)):
        return None
    if old.ignored or new.ignored:
        return _difference(ChangeType.CHANGED, new, "is now ignored" if new.ignored else "is no longer ignored")
    if _is_gone(new):
        return _difference(ChangeType.REMOVED, new, "is gone")
    if old.serial and new.serial and old.serial != new.serial and old.hardware_id != new.hardware_id:
        words = f"is another device: its serial number is {new.serial}, and was {old.serial}"
        return _difference(ChangeType.REPLACED, new, words, old)
    if new.health == Health.UNHEALTHY and (old.health, old.reason) != (new.health, new.reason):
        return _unhealthy(new)
    if (old.health, new.health) == (Health.UNHEALTHY, Health.HEALTHY):
        return _difference(ChangeType.RECOVERED, new, "is back" if _is_gone(old) else "is healthy again")
    before, after = _facts(old), _facts(new)
    # What an abridged row leaves out is not known to differ.
    unknown = {
        f"attributes.{name}"
        for short, other in ((old, new), (new, old))
        if short.abridged
        for name in other.attributes.keys() - short.attributes.keys()
    }
    if old.source == REPORTED and old.type is None:
        unknown.add("type")  # The row of another plugin's device has no type until the host tells one.
    changes = [
        f"{name.removeprefix('attributes.')} from {_show(before.get(name))} to {_show(after.get(name))}"
        for name in before | after
        if before.get(name) != after.get(name) and name not in unknown
    ]
    if len(changes) > _CHANGES_SPELT_OUT:
        changes[_CHANGES_SPELT_OUT:] = [f"and {len(changes) - _CHANGES_SPELT_OUT} more"]
    return _difference(ChangeType.CHANGED, new, f"changed: {', '.join(changes)}") if changes else None


def differences(old: Sequence[HostDevice], new: Sequence[HostDevice]) -> list[Difference]:
    """One entry for each device that differs."""
    pairs, gone, come = _pair(old, new)
    # Hardware that only joins or leaves a second resource has not come or gone.
    before, after = {found.hardware for found in old}, {found.hardware for found in new}
    left = [found.row for found in gone if found.hardware not in after and not found.row.ignored]
    arrived = [found.row for found in come if found.hardware not in before and not found.row.ignored]
    vacated = {
        row.pci_bus_id: row
        for row in left + [now.row for _, now in pairs if _is_gone(now.row)]
        if row.pci_bus_id and row.type == "gpu"
    }
    result, replaced = [], set()
    for row in arrived:
        if row.reason == FLAPPING:
            result.append(_unhealthy(row))
        elif row.type == "gpu" and (earlier := vacated.get(row.pci_bus_id or "")):
            replaced.add(earlier.id)
            words = f"has replaced {earlier.id} at {row.pci_bus_id}"
            result.append(_difference(ChangeType.REPLACED, row, words, earlier))
        elif not _is_gone(row):
            result.append(_difference(ChangeType.ADDED, row, f"has appeared{f' ({row.model})' if row.model else ''}"))
    result += (_difference(ChangeType.REMOVED, row, "is gone") for row in left if not _is_gone(row))
    result += filter(None, (_between(was.row, now.row) for was, now in pairs))
    once = {(each.message, hardware_id_in_inventory(each.row)): each for each in result}
    return [each for each in once.values() if each.device not in replaced]
