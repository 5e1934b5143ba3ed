"""What the operator knows of one node, and how far that can be trusted. This module is pure.

A taint, an eviction or a cordon needs two things beyond a device that looks broken. The report must be trustworthy,
since "could not look" is not "nothing there". And the fault must have lasted for a while, so that a blip disrupts
nothing. `NodeFacts` answers both questions.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from devledger.api import durations, names
from devledger.api.cordon import DeviceCordon
from devledger.api.core import Node
from devledger.api.merge import merge_on_change
from devledger.api.reasons import InventoryReason
from devledger.api.spec import OnChange
from devledger.api.status import Change, ChangeType, Device, InventoryStatus, SourceState, drop_transient
from devledger.devices.identity import REPORTED, is_gpu

# Most entries of `status.sources` are a way of finding devices on a host, like `nvml`, and their rows name them. No row
# names the entries below: the agent's readers of the kubelet and of DRA, its state file, its own device plugin,
# its own DRA driver and its reader of the kernel log.
_SOURCES_OF_OTHER_PLUGINS_DEVICES = ("checkpoint", "podResources")
_SOURCES_OF_DRA_DRIVERS_DEVICES = ("dra",)
_SOURCES_THAT_LIST_NO_DEVICES = ("state", "devicePlugin", "draDriver", "kernelLog")

_DEFAULT_ON_CHANGE_AFTER = "5s"

IMMEDIATELY = datetime.min.replace(tzinfo=UTC)
"""Stands in for a due time of None in comparisons, so that an action without a delay sorts before all others."""

RECOVERY_LEEWAY = timedelta(seconds=1.5)
"""Added to each wait for a fault to last. Times are cut to whole seconds, and a recovery takes a moment to arrive."""

FAULT_CHANGES = (ChangeType.UNHEALTHY, ChangeType.REMOVED)
"""The changes that report a device's fault."""

RECOVERY_CHANGES = (ChangeType.ADDED, ChangeType.RECOVERED, ChangeType.REPLACED)
"""The changes after which a device's earlier faults no longer count."""


class Distrust(NamedTuple):
    """Why a node's report, or a part of it, cannot be trusted, as the reason and message of a condition."""

    reason: InventoryReason
    message: str


def is_change_of(change: Change, row: Device) -> bool:
    """Returns whether the change is about this row. A GPU in several resources has one change for all of its rows."""
    if change.hardware_id and row.hardware_id:
        return change.hardware_id == row.hardware_id
    # One of the two was stored before 0.2.0, so only the name tells.
    return change.device == row.id and (change.resource == row.resource or is_gpu(row))


def _sources_behind(row: Device) -> tuple[str, ...]:
    """Returns the names of the entries of `status.sources` that the row's contents come from."""
    if row.source != REPORTED:
        return (row.source,)
    if names.is_extended_resource(row.resource or ""):
        return _SOURCES_OF_OTHER_PLUGINS_DEVICES
    return _SOURCES_OF_DRA_DRIVERS_DEVICES


@dataclass(frozen=True, slots=True)
class NodeFacts:
    """Everything that the operator has cached about one node, at one moment."""

    name: str
    uid: str
    """The UID of the node's inventory, not that of the Node."""
    status: InventoryStatus
    node: Node | None
    """None where the inventory has no Node."""
    bound_pod_uids: Collection[str] = ()
    """The UIDs of the pods that have a binding on this node. Only a binding proves that a pod is here."""
    untrusted: Distrust | None = None
    """Why the status as a whole may not show the node as it is, such as a silent agent."""
    cordons: Sequence[DeviceCordon] = ()
    """The cordons that name this node, whether or not its agent enforces them yet."""

    def why_rows_are_untrusted(self, rows: Sequence[Device]) -> Distrust | None:
        """Returns why these rows are no grounds for a disruption, or None if they can be trusted.

        A source that has failed casts doubt only on the rows that come from it.
        """
        if self.untrusted:
            return self.untrusted
        for source in self.status.sources:
            if source.state is not SourceState.FAILED:
                continue
            if any(source.name in _sources_behind(row) for row in rows):
                return Distrust(InventoryReason.SOURCE_FAILED, f"{source.name}: {source.message}")
        return None

    def why_absence_is_untrusted(self) -> Distrust | None:
        """Returns why the absence of a device from the inventory is no grounds for a disruption, or None if it is.

        Any source that lists devices may be the one that would have listed it.
        """
        if self.untrusted:
            return self.untrusted
        for source in self.status.sources:
            if source.state is SourceState.FAILED and source.name not in _SOURCES_THAT_LIST_NO_DEVICES:
                return Distrust(InventoryReason.SOURCE_FAILED, f"{source.name}: {source.message}")
        return None

    def on_change_for(self, resource: str | None) -> OnChange:
        """Returns the node's `onChange`, overridden by the fields that the resource's own `onChange` sets."""
        overrides = None
        for listed_resource in self.status.resources:
            if listed_resource.name == resource:
                overrides = listed_resource.on_change
                break
        return merge_on_change(self.status.on_change, overrides) or OnChange()

    def find_fault_start(self, row: Device) -> datetime | None:
        """Returns the latest time at which the device's present fault can have begun, or None if nothing dates it.

        Where the start is uncertain, a late estimate is the safe one: it delays a disruption and never hastens one.
        """
        changes = drop_transient(self.status.changes)
        earliest_fault_time = None
        for change in reversed(changes):
            if not is_change_of(change, row):
                continue
            if change.type in RECOVERY_CHANGES:
                # If nothing later dates the fault, the device already had it when it arrived or came back.
                return earliest_fault_time or row.missing_since or change.time
            if change.type not in (ChangeType.CHANGED, ChangeType.ERROR, ChangeType.SUSPECT):
                earliest_fault_time = change.time

        if earliest_fault_time:
            return earliest_fault_time
        if row.missing_since:
            return row.missing_since
        if changes and (changes[0].previous_sequence > 0 or changes[0].lost):
            # The agent has dropped older changes. The fault may be among them, so it is no newer than the first kept.
            return changes[0].time
        return None

    def compute_due_time(self, resource: str | None, fault_start: datetime | None) -> datetime | None:
        """Returns when a fault will have lasted for the resource's `onChange.after`. None means immediately."""
        setting = self.on_change_for(resource).after or _DEFAULT_ON_CHANGE_AFTER
        delay = timedelta(seconds=durations.parse_duration(setting))
        if fault_start is None or not delay:
            return None
        return fault_start + delay + RECOVERY_LEEWAY
