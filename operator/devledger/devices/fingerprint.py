"""Tells whether a node's hardware has changed, and how.

The fingerprint is a hash of the facts in each device's row that describe the hardware itself. When it changes,
`differences` pairs the old devices with the new ones, and describes what happened to each.
"""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from devledger.api.reasons import DegradedReason
from devledger.api.status import ChangeType, Device, Health
from devledger.devices.device import FLAPPING, HostDevice
from devledger.devices.identity import REPORTED, hardware_id_in_inventory

# These fields say how a device is offered or how it was last read, and not what it is.
_NON_HARDWARE_FIELDS = {
    "abridged",
    "cordon",
    "cordoned",
    "given_by",
    "hardware_id",
    "ignored",
    "message",
    "missing_since",
    "offered_replicas",
    "pod_needs",
    "replicas",
    "resource",
    "same_as",
    "source",
    "stale",
    "taints",
    "withheld",
}
_MAX_FACTS_IN_MESSAGE = 6


@dataclass(frozen=True)
class Difference:
    """What has happened to one device."""

    type: ChangeType
    row: Device
    message: str
    replaces: Device | None = None
    """For a replacement, the row of the device that was removed."""

    @property
    def device(self) -> str:
        return self.row.id


def _extract_facts(row: Device) -> dict[str, object]:
    facts = row.model_dump(mode="json", exclude_defaults=True, exclude=_NON_HARDWARE_FIELDS)
    attributes = facts.pop("attributes", {})
    return facts | {f"attributes.{name}": value for name, value in attributes.items()}


def serialize_facts(row: Device) -> str:
    """Returns the text that a row contributes to the fingerprint. It is empty for an ignored row."""
    if row.ignored:
        return ""
    return json.dumps(_extract_facts(row), sort_keys=True)


def hash_facts(facts: Iterable[str]) -> str:
    """Hashes the results of `serialize_facts`. Their order, duplicates and empty texts make no difference."""
    lines = sorted(set(facts) - {""})
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def fingerprint(rows: Iterable[Device]) -> str:
    return hash_facts(serialize_facts(row) for row in rows)


def _is_gone(row: Device) -> bool:
    """Whether the row stands for a vanished device. The agent keeps such a row while a pod holds the device."""
    return row.health == Health.UNHEALTHY and row.reason == DegradedReason.DEVICE_REMOVED


def _build_difference(change_type: ChangeType, row: Device, event: str, replaces: Device | None = None) -> Difference:
    return Difference(change_type, row, f"{row.id} {event}", replaces)


def _build_unhealthy_difference(row: Device) -> Difference:
    cause = row.message or row.reason or "cause unknown"
    return _build_difference(ChangeType.UNHEALTHY, row, f"is unhealthy: {cause}")


class _Pairing(NamedTuple):
    pairs: list[tuple[HostDevice, HostDevice]]
    """Each old device with the new one that continues it."""
    only_old: list[HostDevice]
    only_new: list[HostDevice]


# From the closest match to the loosest: the same ID in the same resource, a renamed device, and a moved one.
_PAIRING_KEYS: tuple[Callable[[HostDevice], Hashable], ...] = (
    lambda device: device.key,
    lambda device: (device.row.resource, device.hardware),
    lambda device: device.hardware,
)


def _pair_devices(old: Sequence[HostDevice], new: Sequence[HostDevice]) -> _Pairing:
    pairs = []
    unpaired_old = list(old)
    unpaired_new = list(new)
    for get_key in _PAIRING_KEYS:
        old_by_key: dict[Hashable, list[HostDevice]] = {}
        for device in unpaired_old:
            old_by_key.setdefault(get_key(device), []).append(device)

        still_unpaired = []
        for device in unpaired_new:
            candidates = old_by_key.get(get_key(device))
            if candidates:
                pairs.append((candidates.pop(0), device))
            else:
                still_unpaired.append(device)

        unpaired_new = still_unpaired
        unpaired_old = list(chain.from_iterable(old_by_key.values()))
    return _Pairing(pairs, unpaired_old, unpaired_new)


def _format_fact(value: object) -> str:
    if value is None:
        return "unknown"
    if isinstance(value, list):
        return ",".join(value)
    return str(value)


def _find_incomparable_facts(old: Device, new: Device) -> set[str]:
    """Finds the facts that one of the rows does not know, whose absence is therefore no change."""
    attribute_names: set[str] = set()
    if old.abridged:
        attribute_names |= new.attributes.keys() - old.attributes.keys()
    if new.abridged:
        attribute_names |= old.attributes.keys() - new.attributes.keys()
    facts = {f"attributes.{name}" for name in attribute_names}
    if old.source == REPORTED and old.type is None:
        facts.add("type")  # The row of another plugin's device has no type until the host reveals one.
    return facts


def _describe_changed_facts(old: Device, new: Device) -> list[str]:
    old_facts = _extract_facts(old)
    new_facts = _extract_facts(new)
    incomparable = _find_incomparable_facts(old, new)
    descriptions = []
    for name in old_facts | new_facts:
        old_value = old_facts.get(name)
        new_value = new_facts.get(name)
        if old_value != new_value and name not in incomparable:
            short_name = name.removeprefix("attributes.")
            descriptions.append(f"{short_name} from {_format_fact(old_value)} to {_format_fact(new_value)}")

    excess = len(descriptions) - _MAX_FACTS_IN_MESSAGE
    if excess > 0:
        descriptions[_MAX_FACTS_IN_MESSAGE:] = [f"and {excess} more"]
    return descriptions


def _compare_rows(old: Device, new: Device) -> Difference | None:
    """Returns the most significant difference between two rows of one device."""
    if old == new or (old.ignored and new.ignored) or (_is_gone(old) and _is_gone(new)):
        return None
    if old.ignored or new.ignored:
        return _build_difference(ChangeType.CHANGED, new, "is now ignored" if new.ignored else "is no longer ignored")
    if _is_gone(new):
        return _build_difference(ChangeType.REMOVED, new, "is gone")
    if old.serial and new.serial and old.serial != new.serial and old.hardware_id != new.hardware_id:
        event = f"is another device: its serial number is {new.serial}, and was {old.serial}"
        return _build_difference(ChangeType.REPLACED, new, event, old)
    if new.health == Health.UNHEALTHY and (old.health, old.reason) != (new.health, new.reason):
        return _build_unhealthy_difference(new)
    if old.health == Health.UNHEALTHY and new.health == Health.HEALTHY:
        return _build_difference(ChangeType.RECOVERED, new, "is back" if _is_gone(old) else "is healthy again")

    changed_facts = _describe_changed_facts(old, new)
    if not changed_facts:
        return None
    return _build_difference(ChangeType.CHANGED, new, f"changed: {', '.join(changed_facts)}")


def _select_rows_of_other_hardware(devices: Sequence[HostDevice], others: Sequence[HostDevice]) -> list[Device]:
    """Returns the rows of the devices that are not ignored, and whose hardware is not among `others`."""
    other_hardware = {device.hardware for device in others}
    return [device.row for device in devices if device.hardware not in other_hardware and not device.row.ignored]


def find_differences(old: Sequence[HostDevice], new: Sequence[HostDevice]) -> list[Difference]:
    """Returns one entry for each device that differs between two scans."""
    pairing = _pair_devices(old, new)
    # Hardware that only joins or leaves a second resource has not been added or removed.
    removed_rows = _select_rows_of_other_hardware(pairing.only_old, new)
    added_rows = _select_rows_of_other_hardware(pairing.only_new, old)

    # A new GPU at the PCI address of a vanished one is a replacement.
    rows_marked_gone = [device.row for _, device in pairing.pairs if _is_gone(device.row)]
    vanished_gpu_by_address = {}
    for row in removed_rows + rows_marked_gone:
        if row.pci_bus_id and row.type == "gpu":
            vanished_gpu_by_address[row.pci_bus_id] = row

    changes = []
    replaced_ids = set()
    for row in added_rows:
        predecessor = vanished_gpu_by_address.get(row.pci_bus_id or "")
        if row.reason == FLAPPING:
            changes.append(_build_unhealthy_difference(row))
        elif row.type == "gpu" and predecessor:
            replaced_ids.add(predecessor.id)
            event = f"has replaced {predecessor.id} at {row.pci_bus_id}"
            changes.append(_build_difference(ChangeType.REPLACED, row, event, predecessor))
        elif not _is_gone(row):
            event = f"has appeared ({row.model})" if row.model else "has appeared"
            changes.append(_build_difference(ChangeType.ADDED, row, event))

    for row in removed_rows:
        if not _is_gone(row):
            changes.append(_build_difference(ChangeType.REMOVED, row, "is gone"))

    for old_device, new_device in pairing.pairs:
        change = _compare_rows(old_device.row, new_device.row)
        if change:
            changes.append(change)

    # A device that has rows in several resources is reported once, and a replaced one only by its replacement.
    unique_changes = {(change.message, hardware_id_in_inventory(change.row)): change for change in changes}
    return [change for change in unique_changes.values() if change.device not in replaced_ids]
