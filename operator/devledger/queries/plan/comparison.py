"""Works out what becomes of each device of an edited resource.

A survey of the edited spec cannot be taken at face value, because the reconstructed host contains placeholders. It is
therefore compared with the baseline, which is a survey of the current spec on the same host. A field that is equal in
both surveys is not affected by the edit, and keeps the value that it has in the inventory.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.spec import GroupSpec
from devledger.api.status import Device
from devledger.devices.cordons import follows_renames
from devledger.devices.identity import is_gpu


class InventoryRowKey(NamedTuple):
    """Identifies a row of one inventory. An ID is unique only within its resource."""

    resource: str | None
    device_id: str


class DeviceTransition(NamedTuple):
    """One device before and after the edit."""

    before: Device | None
    """None if the edit adds the device."""
    after: Device | None
    """None if the edit removes the device."""
    certain: bool = True


def get_row_key(row: Device) -> InventoryRowKey:
    return InventoryRowKey(row.resource, row.id)


def is_present(row: Device) -> bool:
    return row.reason != "DeviceRemoved" and not row.missing_since


def get_stable_name(row: Device) -> str:
    """Returns a name for the device that does not depend on the spec, as its ID may."""
    if is_gpu(row):
        return row.id
    if row.paths:
        return row.paths[0]
    return row.pci_bus_id or row.id


# The values by which two rows are recognised as the same hardware, from the most reliable to the least.
_PAIRING_RULES: tuple[Callable[[Device], Hashable], ...] = (
    lambda row: (get_stable_name(row), row.id),
    get_stable_name,
    lambda row: frozenset(row.paths),
    lambda row: row.port,
)


def pair_with_survey(rows: Sequence[Device], surveyed: Sequence[Device]) -> dict[InventoryRowKey, Device]:
    """Finds, for each inventory row, the surveyed device of the same resource that is the same hardware."""
    pairs: dict[InventoryRowKey, Device] = {}
    for get_value in _PAIRING_RULES:
        paired_keys = {get_row_key(device) for device in pairs.values()}
        unpaired: dict[tuple[str | None, Hashable], Device] = {}
        for device in surveyed:
            if get_row_key(device) not in paired_keys and get_value(device):
                unpaired[device.resource, get_value(device)] = device

        for row in rows:
            row_key = get_row_key(row)
            if row_key in pairs:
                continue
            partner = unpaired.pop((row.resource, get_value(row)), None)
            if partner:
                pairs[row_key] = partner
    return pairs


def _get_selection(group: GroupSpec) -> object:
    """Returns the parts of a group that decide which devices it matches, in a form that can be compared."""
    if group.paths:
        return [(entry.path, entry.limit, entry.optional) for entry in group.paths]
    entries = [entry.replace(mount_path=None) for entry in (*group.usb, *group.udev)]
    nvml_selection = (group.nvml.models, group.nvml.mig_profiles) if group.nvml else None
    return entries, group.bundle, group.pci, group.drm, nvml_selection


def subtract_groups(groups: Sequence[GroupSpec], others: Sequence[GroupSpec]) -> list[GroupSpec]:
    """Returns the groups that select their devices differently from all of `others`."""
    other_selections = [_get_selection(group) for group in others]
    return [group for group in groups if _get_selection(group) not in other_selections]


@dataclass(frozen=True)
class SurveyComparison:
    """Compares a survey of the edited spec with one node's inventory and its baseline."""

    rows_by_stable_name: dict[str, Device]
    """Every device of the inventory, including those that are only detected."""
    baseline: dict[InventoryRowKey, Device]
    """For each row, the device that the current spec finds on the reconstructed host."""
    guessed_rows: Collection[InventoryRowKey]
    """The rows whose reconstruction involved a guess."""

    def compute_transitions(
        self,
        rows: Sequence[Device],
        surveyed: Sequence[Device],
        old_groups: Sequence[GroupSpec],
        new_groups: Sequence[GroupSpec],
    ) -> Iterator[DeviceTransition]:
        """Yields a transition for each of one resource's rows, and then for each device that the resource gains.

        `old_groups` is empty if the groups that the agent uses at present are not known.
        """
        successors = pair_with_survey(rows, surveyed)
        added_groups = subtract_groups(new_groups, old_groups)
        may_lose_devices = not old_groups or bool(subtract_groups(old_groups, new_groups))

        for row in rows:
            row_key = get_row_key(row)
            successor = successors.get(row_key)
            is_guessed = row_key in self.guessed_rows
            is_decidable = all(_can_evaluate_group(group, row, old_groups) for group in added_groups)
            if successor and not (is_guessed and may_lose_devices):
                edited_row = self._apply_edit(row, successor)
                yield DeviceTransition(row, edited_row, certain=edited_row.id == row.id or is_decidable)
            elif not may_lose_devices:
                # The group that matched the row is still there, so the survey missed it only for lack of information.
                yield DeviceTransition(row, row)
            else:
                is_reconstructed = row_key in self.baseline and not is_guessed
                yield DeviceTransition(row, None, certain=not new_groups or (is_reconstructed and is_decidable))

        successor_keys = {get_row_key(device) for device in successors.values()}
        for device in surveyed:
            if get_row_key(device) not in successor_keys:
                yield self._describe_gain(device)

    def _describe_gain(self, surveyed: Device) -> DeviceTransition:
        row = self.rows_by_stable_name.get(get_stable_name(surveyed))
        if row is None:
            return DeviceTransition(None, surveyed, certain=False)
        is_guessed = get_row_key(row) in self.guessed_rows
        return DeviceTransition(None, self._apply_edit(row, surveyed), certain=not is_guessed)

    def _apply_edit(self, row: Device, surveyed: Device) -> Device:
        """Returns the inventory row with the fields in which the survey of the edit differs from the baseline."""
        baseline = self.baseline.get(get_row_key(row))
        changes = {}
        for field_name in ("id", "model", "replicas"):
            value = getattr(surveyed, field_name)
            if baseline is None or getattr(baseline, field_name) != value:
                changes[field_name] = value
        if row.resource != surveyed.resource:
            changes |= {"resource": surveyed.resource, "replicas": surveyed.replicas, "same_as": surveyed.same_as}
        keeps_id = changes.get("id", row.id) == row.id
        return row.replace(**changes, cordoned=row.cordoned and (keeps_id or follows_renames(row.cordon)))


def _can_evaluate_group(group: GroupSpec, row: Device, old_groups: Sequence[GroupSpec]) -> bool:
    """Returns whether the row contains every property by which the group selects devices."""
    if group.source != row.source or group.udev or len(group.paths) > 1 or row.abridged:
        return False
    if group.nvml or group.drm:
        # These select by the hardware's model, which the row does not show if a group has overridden it.
        return not any(old_group.model == row.model for old_group in old_groups)
    return all(entry.interface is None for entry in group.usb)
