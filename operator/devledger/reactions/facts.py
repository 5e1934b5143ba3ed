"""What is known of one node, and how far it can be trusted. Pure."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from devledger.api import durations, names
from devledger.api.cordon import DeviceCordon
from devledger.api.core import Node
from devledger.api.merge import overlay
from devledger.api.reasons import InventoryReason
from devledger.api.spec import OnChange
from devledger.api.status import ChangeType, Device, InventoryStatus, SourceState
from devledger.devices.identity import REPORTED, is_gpu

# The entries of `status.sources` that stand for the agent's own work, and not for a way of finding devices on a host.
_KUBELET_RECORDS = ("checkpoint", "podResources")
_DRA_RECORDS = ("dra",)
_LISTING_NOTHING = ("state", "devicePlugin")

AT_ONCE = datetime.min.replace(tzinfo=UTC)
"""Sorts an action that is not put off before all that are."""
_DEFAULT_AFTER = "5s"
# Times are cut to whole seconds, and the news of a recovery takes a moment to arrive.
LEEWAY = timedelta(seconds=1.5)
FRESH_STARTS = (ChangeType.ADDED, ChangeType.RECOVERED, ChangeType.REPLACED)


class Verdict(NamedTuple):
    reason: InventoryReason
    message: str


def _sources_of(row: Device) -> tuple[str, ...]:
    if row.source != REPORTED:
        return (row.source,)
    return _KUBELET_RECORDS if names.is_extended_resource(row.resource or "") else _DRA_RECORDS


@dataclass(frozen=True, slots=True)
class NodeFacts:
    name: str
    uid: str
    """That of its inventory."""
    status: InventoryStatus
    node: Node | None
    bound: Collection[str] = ()
    """The UIDs of the pods that have a binding here. Only that proves a pod to be on this node."""
    untrusted: Verdict | None = None
    """Why the whole status may not show the node as it is."""
    cordons: Sequence[DeviceCordon] = ()
    """Those that name this node, whether its agent enforces them yet or not."""

    def why_untrusted(self, rows: Iterable[Device] | None) -> Verdict | None:
        """Why these rows, or with None the lack of any, are no grounds for a disruption."""
        failed = [each for each in self.status.sources if each.state is SourceState.FAILED]
        if self.untrusted or not failed:
            return self.untrusted
        own = {name for row in rows or () for name in _sources_of(row)}
        for source in failed:
            if source.name not in _LISTING_NOTHING if rows is None else source.name in own:
                return Verdict(InventoryReason.SOURCE_FAILED, f"{source.name}: {source.message}")
        return None

    def policy(self, resource: str | None) -> OnChange:
        own = next((each.on_change for each in self.status.resources if each.name == resource), None)
        return overlay(self.status.on_change, own) or OnChange()

    def failing_since(self, row: Device) -> datetime | None:
        """The latest time at which the device's present fault can have begun. None where nothing dates it."""
        changes, since = self.status.changes, None
        for change in reversed(changes):
            # A GPU in several resources has one change for all of them.
            if change.device == row.id and (change.resource == row.resource or is_gpu(row)):
                if change.type in FRESH_STARTS:
                    return since or row.missing_since or change.time
                if change.type is not ChangeType.CHANGED:
                    since = change.time
        dropped = changes and (changes[0].sequence > 1 or changes[0].lost)
        return since or row.missing_since or (changes[0].time if dropped else None)

    def due(self, resource: str | None, since: datetime | None) -> datetime | None:
        """When a fault that began `since` has lasted for `onChange.after`. None is at once."""
        after = timedelta(seconds=durations.seconds(self.policy(resource).after or _DEFAULT_AFTER))
        return since + after + LEEWAY if since and after else None
