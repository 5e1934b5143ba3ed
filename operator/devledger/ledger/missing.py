"""Remembers the devices that have vanished.

Such a device stays in the inventory for `LISTED_FOR`, or its node would look healthy with one card fewer. A cordoned
device stays for as long as its cordon, which explains its absence.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from devledger.api.reasons import DegradedReason
from devledger.api.spec import ResourceSpec
from devledger.api.status import Health
from devledger.devices.absence import LISTED_FOR
from devledger.devices.cordons import Cordoned
from devledger.devices.device import HostDevice
from devledger.devices.identity import REPORTED
from devledger.devices.survey import Survey
from devledger.ledger.observations import Observations

_MAX_UNCORDONED = 128  # Something that makes and removes device files all day must not fill the inventory.


class Missing(NamedTuple):
    """A device that has vanished. The state file stores these fields by name."""

    device: HostDevice
    resource: ResourceSpec | None
    """The spec that found it. Once that spec changes, nobody can tell whether the device would still be wanted."""


def mark_removed(device: HostDevice) -> HostDevice:
    return device.replace_in_row(
        health=Health.UNHEALTHY, reason=DegradedReason.DEVICE_REMOVED, message="it is no longer present"
    )


def update_missing(
    before: Sequence[Missing],
    seen_before: Observations,
    seen: Observations,
    observed_before: Iterable[HostDevice],
    observed: Iterable[HostDevice],
    now: datetime,
) -> Sequence[Missing]:
    """Returns the devices that are missing now. The result is `before` itself if nothing has changed.

    `observed` are the devices of other plugins. One that is known only from its plugin's report counts as missing only
    if it is cordoned.
    """
    cordoned = Cordoned(seen.cordons)
    missing = []
    for entry in before:
        missing_for = now - (entry.device.row.missing_since or now)
        if missing_for < LISTED_FOR or cordoned.note(entry.device):
            missing.append(entry)

    # A device that has only changed is a new object too. `_keep_absent_devices` drops it again.
    maybe_gone: list[HostDevice] = []
    survey_changed = seen.survey is not seen_before.survey
    if survey_changed:
        unchanged = set(map(id, seen.survey.devices))
        maybe_gone.extend(device for device in seen_before.survey.devices if id(device) not in unchanged)
    if seen.cordons:
        observed_keys = {device.key for device in observed}
        for device in observed_before:
            if _is_only_reported(device) and device.key not in observed_keys and cordoned.note(device):
                maybe_gone.append(device)
        missing = [
            entry for entry in missing if not (_is_only_reported(entry.device) and entry.device.key in observed_keys)
        ]

    if maybe_gone or (missing and (survey_changed or seen.cordons != seen_before.cordons)):
        missing = _keep_absent_devices(missing, _mark_missing(maybe_gone, seen_before.survey, now), seen)
    return before if missing == before else missing


def _is_only_reported(device: HostDevice) -> bool:
    """Tells whether the device has a row only because another plugin or driver offers it, and no source lists it."""
    return device.row.source == REPORTED


def _mark_missing(devices: Iterable[HostDevice], found_in: Survey, now: datetime) -> list[Missing]:
    specs = {resource.name: resource for resource in found_in.resources}
    entries = []
    for device in devices:
        marked = mark_removed(device).replace_in_row(missing_since=now, stale=False)
        entries.append(Missing(marked, specs.get(device.row.resource or "")))
    return entries


def _keep_absent_devices(earlier: Sequence[Missing], new: Sequence[Missing], seen: Observations) -> list[Missing]:
    """Returns the entries whose devices the survey lacks, and that are cordoned or still expected."""
    survey = seen.survey
    cordoned = Cordoned(seen.cordons)
    # `detected` counts too: a GPU that has been partitioned leaves its resource to its partitions, but is still there.
    present_hardware = {device.hardware for device in (*survey.devices, *survey.detected)}
    present_keys = {device.key for device in survey.devices}
    occupied_slots = set()
    for device in survey.devices:
        if device.row.type and device.row.pci_bus_id:
            occupied_slots.add((device.row.type, device.row.pci_bus_id))
    specs_in_force = _find_specs_in_force([*earlier, *new], survey)
    candidates = list(earlier) + [entry for entry in new if id(entry.resource) in specs_in_force]

    under_cordon, expected = [], []
    for entry in candidates:
        device, row = entry.device, entry.device.row
        if device.hardware in present_hardware or device.key in present_keys:
            continue
        if cordoned.note(device):
            under_cordon.append(entry)
            continue
        may_come_and_go = row.parent or _is_only_reported(device)  # Partitions do so on purpose.
        was_replaced = (row.type, row.pci_bus_id) in occupied_slots
        if id(entry.resource) in specs_in_force and not may_come_and_go and not was_replaced:
            expected.append(entry)
    return under_cordon + expected[-_MAX_UNCORDONED:]


def _find_specs_in_force(entries: Iterable[Missing], survey: Survey) -> set[int]:
    """Returns the `id()` of each entry's spec that still applies. Many entries share one, and comparing it is slow."""
    # The topology is left out, because a discovered one changes with the very device that has vanished.
    current_specs = [resource.replace(topology=None) for resource in survey.resources]
    distinct_specs = {id(entry.resource): entry.resource for entry in entries}
    in_force = set()
    for spec_id, spec in distinct_specs.items():
        if spec is None or spec.replace(topology=None) in current_specs:
            in_force.add(spec_id)
    return in_force
