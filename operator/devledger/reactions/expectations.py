"""Compares a node's devices with the entries of its `expect`. This module is pure.

The AsExpected condition, the taint and `devledger plan` all count devices through it, so they always agree.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from devledger.api.spec import Expectation
from devledger.api.status import Change, ChangeType, Device, Health
from devledger.devices import globs
from devledger.devices.identity import distinct, hardware_id_in_inventory
from devledger.reactions.facts import Distrust, NodeFacts


class Tally(NamedTuple):
    """How many devices a node has of those that one entry of `expect` asks for."""

    expectation: Expectation
    rows: list[Device]
    """The rows that match the expectation, whatever their health."""
    healthy_count: int
    """How many of the devices are healthy and not cordoned."""
    cordoned_count: int
    """How many are cordoned, healthy or not. Somebody knows that these are out of service, so they are not missed."""
    untrusted: Distrust | None
    """Why these counts may be wrong."""

    @property
    def failed_rows(self) -> list[Device]:
        """One row for each device that is neither healthy nor cordoned."""
        return distinct(row for row in self.rows if row.health is not Health.HEALTHY and not row.cordoned)

    @property
    def lacking_count(self) -> int:
        """How many of the expected devices are neither healthy nor cordoned."""
        return max(0, self.expectation.count - self.healthy_count - self.cordoned_count)

    @property
    def has_shortfall(self) -> bool:
        return self.lacking_count > 0


def tally_expectations(node: NodeFacts) -> list[Tally]:
    """Counts the node's devices for each entry of its `expect`."""
    return [_count_devices(node, expectation) for expectation in node.status.expect]


def find_shortfall_start(node: NodeFacts, tally: Tally) -> datetime | None:
    """Returns when the fault began that took the count below what is expected.

    Returns None where the node would be short of devices even without the faults that can be dated.
    """
    fault_starts = _find_removal_times_of_unlisted_devices(node, tally.expectation)
    for row in tally.failed_rows:
        if fault_start := node.find_fault_start(row):
            fault_starts.append(fault_start)
    if len(fault_starts) < tally.lacking_count:
        return None
    # If N devices are lacking, the node had enough until the Nth most recent fault.
    latest_first = sorted(fault_starts, reverse=True)
    return latest_first[tally.lacking_count - 1]


def find_replacement(row: Device, rows: Iterable[Device]) -> Device | None:
    """Returns the device that has taken over the PCI address of a vanished device, as after a card swap."""
    if not (row.missing_since and row.pci_bus_id):
        return None
    for other in rows:
        if not other.missing_since and other.type == row.type and other.pci_bus_id == row.pci_bus_id:
            return other
    return None


def _build_matcher(expectation: Expectation) -> Callable[[Device | Change], bool]:
    """Returns a test of whether a row or a change has the resource and the model that the expectation names."""
    matches_model = globs.make_matcher(expectation.model or "*")

    def matches(subject: Device | Change) -> bool:
        if expectation.resource is not None and expectation.resource != subject.resource:
            return False
        return expectation.model is None or matches_model(subject.model or "")

    return matches


def _select_rows(node: NodeFacts, expectation: Expectation) -> list[Device]:
    matches = _build_matcher(expectation)
    rows = []
    for row in node.status.devices:
        if row.ignored or not matches(row):
            continue
        # A MIG device has its GPU's model in its name, but is not another GPU. It counts only under its resource.
        if row.parent is None or expectation.resource:
            rows.append(row)
    return rows


def _count_devices(node: NodeFacts, expectation: Expectation) -> Tally:
    rows = _select_rows(node, expectation)
    healthy_devices = set()
    cordoned_devices = set()
    for row in rows:
        if row.cordoned:
            # The cordon of a card that has been swapped must not excuse the loss of another card.
            if not find_replacement(row, node.status.devices):
                cordoned_devices.add(hardware_id_in_inventory(row))
        elif row.health is Health.HEALTHY:
            healthy_devices.add(hardware_id_in_inventory(row))
    untrusted = _why_count_is_untrusted(node, expectation, rows)
    return Tally(expectation, rows, len(healthy_devices), len(cordoned_devices), untrusted)


def _why_count_is_untrusted(node: NodeFacts, expectation: Expectation, rows: Sequence[Device]) -> Distrust | None:
    """Decides which failed sources cast doubt on a count.

    An expected device that is not listed would come from the same source as the listed ones of its model or resource.
    Where there are no such devices to go by, any source may be hiding it.
    """
    if rows and (expectation.model or expectation.resource):
        return node.why_rows_are_untrusted(rows)
    listed_devices = {hardware_id_in_inventory(row) for row in rows}
    if len(listed_devices) >= expectation.count:
        return node.why_rows_are_untrusted(rows)
    return node.why_absence_is_untrusted()


def _find_removal_times_of_unlisted_devices(node: NodeFacts, expectation: Expectation) -> list[datetime]:
    """Dates the loss of devices that leave no row when they vanish: partitions, and the devices of other plugins."""
    listed_ids = {row.id for row in node.status.devices}
    matches = _build_matcher(expectation)
    last_removal_by_id = {}
    for change in node.status.changes:
        if change.type is ChangeType.REMOVED and change.device not in listed_ids and matches(change):
            last_removal_by_id[change.device] = change.time
    return list(last_removal_by_id.values())
