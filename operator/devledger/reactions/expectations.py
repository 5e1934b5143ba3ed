"""How a node's devices measure up to its `expect`. Pure."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import NamedTuple

from devledger.api.spec import Expectation
from devledger.api.status import Change, ChangeType, Device, Health
from devledger.devices import globs
from devledger.devices.identity import distinct, identity
from devledger.reactions.facts import NodeFacts, Verdict


class Tally(NamedTuple):
    expectation: Expectation
    rows: list[Device]
    """Those that it speaks of, whatever their health."""
    healthy: int
    """Cordoned ones aside."""
    cordoned: int
    """Healthy or not, these are known to be absent."""
    untrusted: Verdict | None

    @property
    def failed(self) -> list[Device]:
        return distinct(row for row in self.rows if row.health is not Health.HEALTHY and not row.cordoned)

    @property
    def lacking(self) -> int:
        return max(0, self.expectation.count - self.healthy - self.cordoned)

    @property
    def short(self) -> bool:
        return self.lacking > 0


def tallies(node: NodeFacts) -> list[Tally]:
    return [_tally(node, expectation) for expectation in node.status.expect]


def _matcher(expectation: Expectation) -> Callable[[Device | Change], bool]:
    matches = globs.matcher(expectation.model or "*")
    return lambda one: (
        expectation.resource in (None, one.resource) and (expectation.model is None or matches(one.model or ""))
    )


def _tally(node: NodeFacts, expectation: Expectation) -> Tally:
    rows = [
        row
        for row in filter(_matcher(expectation), node.status.devices)
        # A MIG device has its GPU's model in its name, and is no further GPU.
        if (expectation.resource or row.parent is None) and not row.ignored
    ]
    healthy = {identity(row) for row in rows if row.health is Health.HEALTHY and not row.cordoned}
    # The cordon of a card that has been swapped must not excuse the loss of another.
    cordoned = {identity(row) for row in rows if row.cordoned and not successor(row, node.status.devices)}
    # Devices that are not listed are of the same source as their like. Where nothing is like them, any may have them.
    alike = rows and (expectation.model or expectation.resource)
    of_known_sources = alike or len(set(map(identity, rows))) >= expectation.count
    untrusted = node.why_untrusted(rows if of_known_sources else None)
    return Tally(expectation, rows, len(healthy), len(cordoned), untrusted)


def short_since(node: NodeFacts, tally: Tally) -> datetime | None:
    """When the fault began that took the count below what is expected. None where it is short even without any."""
    # A partition, or another plugin's device, leaves no row when it vanishes.
    listed, speaks_of = {row.id for row in node.status.devices}, _matcher(tally.expectation)
    unlisted = {
        change.device: change.time
        for change in node.status.changes
        if change.type is ChangeType.REMOVED and change.device not in listed and speaks_of(change)
    }
    latest_first = sorted(filter(None, (*map(node.failing_since, tally.failed), *unlisted.values())), reverse=True)
    return latest_first[tally.lacking - 1] if len(latest_first) >= tally.lacking else None


def successor(row: Device, rows: Iterable[Device]) -> Device | None:
    """The device that now has a vanished one's PCI address."""
    if not (row.missing_since and row.pci_bus_id):
        return None
    present = (other for other in rows if not other.missing_since)
    return next((other for other in present if (other.type, other.pci_bus_id) == (row.type, row.pci_bus_id)), None)
