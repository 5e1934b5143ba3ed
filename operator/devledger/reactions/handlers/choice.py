"""Which changes a handler gets, and when. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple, Self

from devledger.api import durations
from devledger.api.handler import HandlerSpec
from devledger.api.selectors import has_labels
from devledger.api.status import Change, ChangeType, Device, Health
from devledger.devices.identity import REPORTED, is_gpu
from devledger.devices.selector import Selector
from devledger.reactions.facts import FRESH_STARTS, LEEWAY, NodeFacts

FAULTS = (ChangeType.UNHEALTHY, ChangeType.REMOVED)


class Place(NamedTuple):
    """A point in a node's changes."""

    uid: str
    sequence: int

    @classmethod
    def at_end(cls, node: NodeFacts) -> Self:
        return cls(node.uid, max((change.sequence for change in node.status.changes), default=0))

    def covers(self, node: NodeFacts, change: Change) -> bool:
        return node.uid == self.uid and change.sequence <= self.sequence


class Start(NamedTuple):
    """When a handler was made, or was given an action."""

    time: datetime
    backlog: Mapping[str, Place] | None = None
    """The nodes that had unhandled changes then. Only a leader that saw it happen knows, and needs no node's clock."""

    def is_after(self, node: NodeFacts, change: Change) -> bool:
        if self.backlog is None:
            return change.time < self.time
        place = self.backlog.get(node.name)
        return place is not None and place.covers(node, change) and change.time <= self.time


def rows_of(node: NodeFacts, change: Change) -> list[Device]:
    """A GPU in several resources has one change for all of them."""
    rows = (row for row in node.status.devices if row.id == change.device)
    return [row for row in rows if row.resource == change.resource or is_gpu(row)]


@dataclass(frozen=True)
class Choice:
    spec: HandlerSpec
    selector: Selector
    start: Start

    @cached_property
    def _lasting(self) -> timedelta:
        return timedelta(seconds=durations.seconds(self.spec.lasting or "0s"))

    def due(self, change: Change) -> datetime | None:
        return change.time + self._lasting + LEEWAY if self._lasting else None

    def expiry(self, change_time: datetime) -> datetime:
        return change_time + self._lasting + timedelta(seconds=durations.seconds(self.spec.give_up_after))

    def takes(self, node: NodeFacts, change: Change) -> bool:
        spec, labels = self.spec, node.node.labels if node.node else {}
        if self.start.is_after(node, change) or not has_labels(labels, spec.node_selector):
            return False
        if change.lost:  # Nobody knows what it stands for.
            return True
        wanted = not spec.changes or change.type in spec.changes
        return wanted and self._selects(node, change) and not (self._lasting and self._is_undone(node, change))

    def _selects(self, node: NodeFacts, change: Change) -> bool:
        if not self.selector.terms:
            return True
        rows = rows_of(node, change) or [
            Device(
                id=change.device, resource=change.resource, model=change.model, source=REPORTED, health=Health.UNKNOWN
            )
        ]
        return any(map(self.selector.matches, rows))

    def _is_undone(self, node: NodeFacts, change: Change) -> bool:
        opposite = FRESH_STARTS if change.type in FAULTS else FAULTS if change.type in FRESH_STARTS else ()
        return any(
            later.sequence > change.sequence and later.type in opposite and later.time <= change.time + self._lasting
            for later in node.status.changes
            if (later.device, later.resource) == (change.device, change.resource)
        )
