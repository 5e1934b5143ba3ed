"""The channel that cordons the device of a change, and the record of cordons that it relies on."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from devledger.api import names
from devledger.api.cordon import CordonSpec, DeviceCordon, build_cordon_name
from devledger.api.model import Json
from devledger.api.retest import RetestRequest, RetestSpec
from devledger.api.status import Change, Health
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError
from devledger.cluster.kinds import CORDONS, CRON_JOBS, NODES
from devledger.devices.absence import LISTED_FOR
from devledger.devices.cordons import select_covered_rows
from devledger.devices.identity import is_portable
from devledger.reactions.charges import HandlerCordon
from devledger.reactions.facts import FAULT_CHANGES, NodeFacts
from devledger.reactions.handlers.channel import Channel, DeliveryError, read_referenced_object
from devledger.reactions.handlers.message import Message
from devledger.reactions.handlers.selection import ChangePosition, find_changed_rows
from devledger.reactions.reaction import Disruption, DisruptionKind
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

_BUDGET_ANNOTATION = f"{names.GROUP}/budget"
"""Names the resource whose disruption budget a handler's cordon spends, so that a new leader can count it."""
_MAX_REASON_LENGTH = 1024


class CordonTracker:
    """A store for the watch on cordons. It knows what the handlers' cordons spend, and when a device was uncordoned."""

    def __init__(self, find_position: Callable[[str], ChangePosition | None]) -> None:
        """`find_position` returns the position of a node's last change, or None if the node has no inventory."""
        self._find_position = find_position
        self._cordons: dict[str, DeviceCordon] = {}
        self._handler_cordons: dict[str, HandlerCordon] = {}
        self._uncordoned_at: dict[tuple[str, str], ChangePosition | None] = {}
        """By node and device, how far the node's changes had come when the device was last uncordoned."""

    def put(self, key: str, obj: Json) -> None:
        cordon = DeviceCordon.model_validate(obj)
        self._cordons[key] = cordon
        self._handler_cordons.pop(key, None)
        if names.HANDLER_LABEL in cordon.metadata.labels:
            resource = obj["metadata"].get("annotations", {}).get(_BUDGET_ANNOTATION, "")
            self._handler_cordons[key] = HandlerCordon(cordon, resource)

    def drop(self, key: str, last: Json | None) -> None:
        self._handler_cordons.pop(key, None)
        if cordon := self._cordons.pop(key, None):
            self._uncordoned_at[cordon.node, cordon.spec.device] = self._find_position(cordon.node)

    def keys(self) -> Collection[str]:
        return self._cordons.keys()

    def list_handler_cordons(self) -> Collection[HandlerCordon]:
        """Lists the cordons that spend the disruption budget. Those that a person made do not."""
        return self._handler_cordons.values()

    def was_uncordoned_after(self, node: NodeFacts, change: Change) -> bool:
        """Returns whether somebody has uncordoned the change's device since the change."""
        position = self._uncordoned_at.get((node.name, change.device))
        return position is not None and position.covers(node, change)


async def _refer_to_node(client: Client, node_name: str) -> list[Json]:
    """Returns the owner references that make Kubernetes delete a cordon with its Node.

    A device without a UUID or a serial number is known only by its place on the node. Its cordon would otherwise cover
    whatever is in that place on the next machine of the same name.
    """
    node = await client.get(NODES, node_name)
    if node is None:
        raise DeliveryError(f"the Node {node_name} has been deleted")
    return [{"apiVersion": NODES.api_version, "kind": NODES.kind, "name": node_name, "uid": node["metadata"]["uid"]}]


@dataclass(frozen=True)
class CordonChannel(Channel):
    handler_name: str
    faults_only: bool
    """Set where the handler names no `changes`. It would otherwise cordon every device that is added or recovers."""
    tracker: CordonTracker
    clock: Clock = SYSTEM_CLOCK
    retest: RetestSpec | None = None
    namespace: str | None = None
    """The handler's namespace, which has the CronJob of `retest`."""

    def wants(self, node: NodeFacts, change: Change) -> bool:
        rows = find_changed_rows(node, change)
        for cordon in node.cordons:
            if any(row in rows for row in select_covered_rows(cordon, node.name, node.status.devices)):
                return False
        if self.tracker.was_uncordoned_after(node, change):  # An old change must not overrule a person's decision.
            return False
        # The cordon of a device that is gone spends no budget, so nothing would limit how many of them are made.
        if any(row.missing_since and self.clock.now() >= row.missing_since + LISTED_FOR for row in rows):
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

    def compute_default_due_time(self, node: NodeFacts, change: Change) -> datetime | None:
        """A vanished device gets as long to come back as it does before an eviction, so a replug cordons nothing."""
        for row in find_changed_rows(node, change):
            if row.missing_since:
                return node.compute_due_time(row.resource, row.missing_since)
        return None

    def describe_disruption(self, change: Change) -> Disruption:
        return Disruption(DisruptionKind.CORDON, (change.device,), change.resource)

    async def check_references(self, client: Client) -> None:
        if self.retest:
            await read_referenced_object(client, CRON_JOBS, self.retest.from_cron_job, self.namespace)

    async def deliver(self, client: Client, message: Message) -> str:
        if message.test:
            return "not tried, since a sample has no device"
        # Tenants read a cordon's reason on their bindings, so it must not name another tenant's pod.
        about_pod = message.unheld_use or message.hold
        description = about_pod.anonymous_description if about_pod else message.message
        reason = f"{message.change}: {description}"[:_MAX_REASON_LENGTH]
        spec = CordonSpec(
            node=message.node,
            device=message.device,
            hardware_id=message.hardware_id,
            reason=reason,
            by=f"handler/{self.handler_name}",
        )
        if self.retest:  # The operator tells a handler's own request by this ID.
            request = RetestRequest(id=spec.by, from_cron_job=self.retest.from_cron_job, passes=self.retest.passes)
            spec = spec.replace(test=request)
        name = build_cordon_name(spec.node, spec.device, spec.by, spec.hardware_id)
        metadata: Json = {
            "name": name,
            "labels": {names.HANDLER_LABEL: self.handler_name},
            "annotations": {_BUDGET_ANNOTATION: message.resource or ""},
        }
        if not (message.hardware_id and is_portable(message.hardware_id)):
            metadata["ownerReferences"] = await _refer_to_node(client, message.node)
        with suppress(ConflictError):  # An earlier attempt has created the cordon.
            created = await client.create(CORDONS, {"metadata": metadata, "spec": spec.to_json()})
            self.tracker.put(name, created)  # The budget must count the cordon before the watch reports it.
        return name
