"""Cordons the device of a change."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from http import HTTPStatus

from devledger.api import names
from devledger.api.cordon import CordonSpec, cordon_name
from devledger.api.model import Json
from devledger.api.status import Change, Health
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import CORDONS
from devledger.reactions.facts import NodeFacts
from devledger.reactions.handlers.channel import Channel
from devledger.reactions.handlers.choice import FAULTS, Place, rows_of
from devledger.reactions.handlers.message import Message
from devledger.reactions.reaction import Disruption

_RESOURCE_ANNOTATION = f"{names.GROUP}/budget"
_REASON_LENGTH = 1024


class CordonLog:
    """Follows the watch on cordons: whose budget the handlers' spend, and which devices have been uncordoned."""

    def __init__(self, place_of: Callable[[str], Place | None]) -> None:
        self.lifted: dict[tuple[str, str], Place | None] = {}
        """By node and device, how far the node's changes had come when it was uncordoned."""
        self._place_of = place_of
        self._cordons: dict[str, tuple[str, str, str | None]] = {}

    def put(self, key: str, obj: Json) -> None:
        metadata, spec = obj["metadata"], obj["spec"]
        automatic = names.HANDLER_LABEL in metadata.get("labels", {})
        resource = metadata.get("annotations", {}).get(_RESOURCE_ANNOTATION, "") if automatic else None
        self._cordons[key] = spec["node"], spec["device"], resource

    def drop(self, key: str, last: Json | None) -> None:
        if key in self._cordons:
            node, device, _ = self._cordons.pop(key)
            self.lifted[node, device] = self._place_of(node)

    def keys(self) -> Collection[str]:
        return self._cordons.keys()

    def marks(self) -> Iterator[tuple[str, str]]:
        return ((node, resource) for node, _, resource in self._cordons.values() if resource is not None)


@dataclass(frozen=True)
class Cordon(Channel):
    handler: str
    faults_only: bool
    log: CordonLog

    def wants(self, node: NodeFacts, change: Change) -> bool:
        if any(cordon.spec.device == change.device for cordon in node.cordons):
            return False
        if (lifted := self.log.lifted.get((node.name, change.device))) and lifted.covers(node, change):
            return False
        rows = rows_of(node, change)
        if change.type in FAULTS:  # It may have waited for the budget, and a spec edit leaves no row.
            return any(row.health is Health.UNHEALTHY for row in rows)
        return bool(rows) and not self.faults_only

    def obstacle(self, node: NodeFacts, change: Change) -> str | None:
        verdict = node.why_untrusted(rows_of(node, change))
        return f"the node's report is not trusted ({verdict.reason})" if verdict else None

    def disruption(self, change: Change) -> Disruption:
        return Disruption((change.device,), resource=change.resource)

    async def deliver(self, client: Client, message: Message) -> str:
        if message.test:
            return "not tried, since a sample has no device"
        reason = f"{message.change}: {message.message}"[:_REASON_LENGTH]
        spec = CordonSpec(node=message.node, device=message.device, reason=reason, by=f"handler/{self.handler}")
        name = cordon_name(spec.node, spec.device, spec.by)
        metadata = {
            "name": name,
            "labels": {names.HANDLER_LABEL: self.handler},
            "annotations": {_RESOURCE_ANNOTATION: message.resource or ""},
        }
        try:
            self.log.put(name, await client.create(CORDONS, {"metadata": metadata, "spec": spec.to_json()}))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        return name
