"""The channel that cordons the device of a change, and the record of cordons that it relies on."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api import names
from devledger.api.cordon import CordonSpec, build_cordon_name
from devledger.api.model import Json
from devledger.api.status import Change, Health
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError
from devledger.cluster.kinds import CORDONS
from devledger.devices.cordons import select_covered_rows
from devledger.reactions.budget import Charge
from devledger.reactions.facts import FAULT_CHANGES, NodeFacts
from devledger.reactions.handlers.channel import Channel
from devledger.reactions.handlers.message import Message
from devledger.reactions.handlers.selection import ChangePosition, find_changed_rows
from devledger.reactions.reaction import Disruption

_BUDGET_ANNOTATION = f"{names.GROUP}/budget"
"""Names the resource whose disruption budget a handler's cordon spends, so that a new leader can count it."""
_MAX_REASON_LENGTH = 1024


class _TrackedCordon(NamedTuple):
    node: str
    device: str
    charged_resource: str | None
    """None for a cordon that a person made, which spends no budget."""


class CordonTracker:
    """A store for the watch on cordons. It knows what the handlers' cordons spend, and when a device was uncordoned."""

    def __init__(self, find_position: Callable[[str], ChangePosition | None]) -> None:
        """`find_position` returns the position of a node's last change, or None if the node has no inventory."""
        self._find_position = find_position
        self._cordons: dict[str, _TrackedCordon] = {}
        self._uncordoned_at: dict[tuple[str, str], ChangePosition | None] = {}
        """By node and device, how far the node's changes had come when the device was last uncordoned."""

    def put(self, key: str, obj: Json) -> None:
        metadata = obj["metadata"]
        charged_resource = None
        if names.HANDLER_LABEL in metadata.get("labels", {}):
            charged_resource = metadata.get("annotations", {}).get(_BUDGET_ANNOTATION, "")
        self._cordons[key] = _TrackedCordon(obj["spec"]["node"], obj["spec"]["device"], charged_resource)

    def drop(self, key: str, last: Json | None) -> None:
        if cordon := self._cordons.pop(key, None):
            self._uncordoned_at[cordon.node, cordon.device] = self._find_position(cordon.node)

    def keys(self) -> Collection[str]:
        return self._cordons.keys()

    def list_charges(self) -> Iterator[Charge]:
        """Lists what the handlers' cordons spend of the disruption budget."""
        for cordon in self._cordons.values():
            if cordon.charged_resource is not None:
                yield Charge(cordon.node, cordon.charged_resource)

    def was_uncordoned_after(self, node: NodeFacts, change: Change) -> bool:
        """Returns whether somebody has uncordoned the change's device since the change."""
        position = self._uncordoned_at.get((node.name, change.device))
        return position is not None and position.covers(node, change)


@dataclass(frozen=True)
class CordonChannel(Channel):
    handler_name: str
    faults_only: bool
    """Set where the handler names no `changes`. It would otherwise cordon every device that is added or recovers."""
    tracker: CordonTracker

    def wants(self, node: NodeFacts, change: Change) -> bool:
        rows = find_changed_rows(node, change)
        for cordon in node.cordons:
            if any(row in rows for row in select_covered_rows(cordon, node.name, node.status.devices)):
                return False
        if self.tracker.was_uncordoned_after(node, change):  # An old change must not overrule a person's decision.
            return False
        if change.type in FAULT_CHANGES:
            # The device may have recovered while the change waited for the budget. And a device that was removed by
            # an edit of the spec has no row, and has not failed.
            return any(row.health is Health.UNHEALTHY for row in rows)
        return bool(rows) and not self.faults_only

    def find_obstacle(self, node: NodeFacts, change: Change) -> str | None:
        distrust = node.why_rows_are_untrusted(find_changed_rows(node, change))
        if distrust:
            return f"the node's report is not trusted ({distrust.reason})"
        return None

    def describe_disruption(self, change: Change) -> Disruption:
        return Disruption((change.device,), resource=change.resource)

    async def deliver(self, client: Client, message: Message) -> str:
        if message.test:
            return "not tried, since a sample has no device"
        reason = f"{message.change}: {message.message}"[:_MAX_REASON_LENGTH]
        spec = CordonSpec(
            node=message.node,
            device=message.device,
            hardware_id=message.hardware_id,
            reason=reason,
            by=f"handler/{self.handler_name}",
        )
        name = build_cordon_name(spec.node, spec.device, spec.by, spec.hardware_id)
        metadata = {
            "name": name,
            "labels": {names.HANDLER_LABEL: self.handler_name},
            "annotations": {_BUDGET_ANNOTATION: message.resource or ""},
        }
        with suppress(ConflictError):  # An earlier attempt has created the cordon.
            created = await client.create(CORDONS, {"metadata": metadata, "spec": spec.to_json()})
            self.tracker.put(name, created)  # The budget must count the cordon before the watch reports it.
        return name
