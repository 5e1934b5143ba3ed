"""Decides which changes a handler gets, and when. This module is pure."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple, Self

from devledger.api import durations
from devledger.api.activity import IdleHold
from devledger.api.handler import HandlerSpec
from devledger.api.selectors import has_labels
from devledger.api.status import TRANSIENT_CHANGES, Change, ChangeType, Device, Health
from devledger.devices.identity import REPORTED
from devledger.devices.selector import Selector
from devledger.reactions.facts import FAULT_CHANGES, RECOVERY_CHANGES, RECOVERY_LEEWAY, NodeFacts, is_change_of

_ONLY_BY_NAME = (ChangeType.SUSPECT, *TRANSIENT_CHANGES)
"""The changes that a handler gets only if it names them."""


class ChangePosition(NamedTuple):
    """A point in a node's changes. Sequence numbers start again in a new inventory, so it has the inventory's UID."""

    inventory_uid: str
    sequence: int

    @classmethod
    def at_last_change(cls, node: NodeFacts) -> Self:
        last_sequence = max((change.sequence for change in node.status.changes), default=0)
        return cls(node.uid, last_sequence)

    def covers(self, node: NodeFacts, change: Change) -> bool:
        """Returns whether the change is at or before this position."""
        return node.uid == self.inventory_uid and change.sequence <= self.sequence


class ActionStart(NamedTuple):
    """The moment when a handler was created or was given an action. The action gets no change from before that."""

    time: datetime
    backlog: Mapping[str, ChangePosition] | None = None
    """For each node that had unhandled changes at that moment, the position of its last change.

    Only a replica that was the leader at that moment knows this. It can then tell old changes from new ones without
    relying on the nodes' clocks. Any other replica has None here, and compares times.
    """

    def is_after(self, node: NodeFacts, change: Change) -> bool:
        """Returns whether the action started after the change, and so must skip it."""
        if self.backlog is None:
            return change.time < self.time
        position = self.backlog.get(node.name)
        if position is None:  # The node had no unhandled change then, so this one is new.
            return False
        # The backlog dates from when the watch delivered the handler, so it may cover changes made since its creation.
        return position.covers(node, change) and change.time <= self.time


def find_changed_rows(node: NodeFacts, change: Change) -> list[Device]:
    """Returns the rows of the device that the change is about. A GPU has a row in each resource that offers it."""
    return [row for row in node.status.devices if is_change_of(change, row)]


def _list_opposite_types(change_type: ChangeType) -> tuple[ChangeType, ...]:
    """Returns the types of change that undo a change of this type."""
    if change_type in FAULT_CHANGES:
        return RECOVERY_CHANGES
    if change_type in RECOVERY_CHANGES:
        return FAULT_CHANGES
    return ()


def _is_still_idle(node: NodeFacts, hold: IdleHold, reported_at: datetime) -> bool:
    """Returns whether the pod still runs, and has not worked on any of the devices since they were reported."""
    idle_ids = set()
    for assignment in node.status.assignments:
        if assignment.pod_uid != hold.pod_uid or assignment.ended_at:
            continue
        for entry in assignment.activity:
            if entry.idle_since and entry.idle_since < reported_at:
                idle_ids.add(entry.device)
    return idle_ids.issuperset(hold.devices)


@dataclass(frozen=True)
class ChangeFilter:
    """Applies a handler's `changes`, `select`, `nodeSelector`, `for` and `giveUpAfter` to a node's changes."""

    spec: HandlerSpec
    selector: Selector
    """The parsed form of `spec.select`."""
    start: ActionStart

    @cached_property
    def _must_last(self) -> timedelta:
        """The spec's `for`: how long a change must stay in effect before the handler gets it."""
        return timedelta(seconds=durations.parse_duration(self.spec.lasting or "0s"))

    def compute_due_time(self, change: Change) -> datetime | None:
        """Returns when the change may be delivered. None means immediately."""
        if not self._must_last:
            return None
        return change.time + self._must_last + RECOVERY_LEEWAY

    def compute_expiry(self, change_time: datetime) -> datetime:
        """Returns the time after which a change that cannot be delivered is given up."""
        give_up_after = timedelta(seconds=durations.parse_duration(self.spec.give_up_after))
        return change_time + self._must_last + give_up_after

    def accepts(self, node: NodeFacts, change: Change) -> bool:
        if self.start.is_after(node, change):
            return False
        node_labels = node.node.labels if node.node else {}
        if not has_labels(node_labels, self.spec.node_selector):
            return False
        if change.lost:  # The entry stands for changes that the agent dropped, and any of them may have matched.
            return True
        if self.spec.changes and change.type not in self.spec.changes:
            return False
        if change.type in _ONLY_BY_NAME and not self.spec.changes:
            return False
        return self._selects_device(node, change) and not self._is_undone_in_time(node, change)

    def _selects_device(self, node: NodeFacts, change: Change) -> bool:
        if not self.selector.terms:
            return True
        rows = find_changed_rows(node, change)
        if rows:
            return any(self.selector.matches(row) for row in rows)
        # The device is no longer listed, so the selector sees only what the change says about it.
        placeholder = Device(
            id=change.device, resource=change.resource, model=change.model, source=REPORTED, health=Health.UNKNOWN
        )
        return self.selector.matches(placeholder)

    def _is_undone_in_time(self, node: NodeFacts, change: Change) -> bool:
        """Returns whether an opposite change of the same device followed within the spec's `for`."""
        if not self._must_last:
            return False
        if change.hold:
            return not _is_still_idle(node, change.hold, change.time)
        if change.unheld_use:
            return not any(use.is_same_episode(change.unheld_use) for use in node.status.unheld_uses)
        opposite_types = _list_opposite_types(change.type)
        deadline = change.time + self._must_last
        for other in node.status.changes:
            if other.device != change.device or other.resource != change.resource:
                continue
            if other.sequence > change.sequence and other.type in opposite_types and other.time <= deadline:
                return True
        return False
