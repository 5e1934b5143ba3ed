"""Keeps new pods off a node that lacks expected devices, where `onChange.taint` asks for that."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from devledger.api import names
from devledger.api.core import Node
from devledger.api.reasons import ConditionType, InventoryReason
from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.kinds import NODES
from devledger.reactions.expectations import Tally, short_since, tallies
from devledger.reactions.facts import AT_ONCE, NodeFacts
from devledger.reactions.reaction import Action, Disruption

log = logging.getLogger(__name__)

_TAINT = {"key": names.TAINT_KEY, "value": InventoryReason.DEVICES_MISSING, "effect": "NoSchedule"}


def is_tainted(node: Node) -> bool:
    return any(taint.key == names.TAINT_KEY for taint in node.taints)


@dataclass(frozen=True)
class SetTaint(Action):
    node: str
    tainted: bool

    async def apply(self, client: Client) -> bool:
        if node := await client.get(NODES, self.node):
            before = node["spec"].get("taints", [])
            others = [taint for taint in before if taint["key"] != names.TAINT_KEY]
            if self.tainted == (others == before):
                spec = {"taints": [*others, _TAINT] if self.tainted else others}
                version = {"resourceVersion": node["metadata"]["resourceVersion"]}
                await client.patch(NODES, self.node, {"metadata": version, "spec": spec})
                log.info("%s %s", "tainted" if self.tainted else "removed the taint from", self.node)
        return True


def _asking_for_taint(node: NodeFacts, tally: Tally) -> list[str | None]:
    """The resources of a shortfall whose `onChange` has `taint`."""
    resources = {row.resource for row in tally.rows}
    if not resources:  # All are gone, so they may have belonged to any resource that has no device left.
        empty = {each.name for each in node.status.resources} - {row.resource for row in node.status.devices}
        resources = {tally.expectation.resource} if tally.expectation.resource else {None, *empty}
    return sorted((resource for resource in resources if node.policy(resource).taint), key=lambda name: name or "")


def _taint(node: NodeFacts, short: Sequence[tuple[Tally, str | None]], noticed: datetime | None) -> SetTaint:
    """For the shortfall that is due first."""
    dues = [
        (node.due(resource, max(filter(None, (noticed, short_since(node, tally))), default=None)), resource)
        for tally, resource in short
    ]
    due, resource = min(dues, key=lambda each: each[0] or AT_ONCE)
    failed = {row.id for tally, _ in short for row in tally.failed}
    return SetTaint(node.name, True, disruption=Disruption(tuple(sorted(failed)), resource=resource), due=due)


class TaintReaction:
    name = "taint"
    follows_changes = False

    def plan(self, node: NodeFacts, new: Sequence[Change]) -> list[SetTaint]:
        if node.node is None:
            return []
        short = [(tally, name) for tally in tallies(node) if tally.short for name in _asking_for_taint(node, tally)]
        if is_tainted(node.node):  # A shortfall that cannot be trusted sets no taint, but keeps one.
            return [] if short or not node.status.fingerprint else [SetTaint(node.name, False)]
        # The condition dates even a shortfall that no change tells of: after a boot, a spec edit or an uncordon.
        condition = node.status.condition(ConditionType.AS_EXPECTED)
        if condition and condition.status != "False":
            return []  # Its write is on the way, and is news of the node.
        noticed = condition.last_transition_time if condition else None
        certain = [(tally, resource) for tally, resource in short if not tally.untrusted]
        return [_taint(node, certain, noticed)] if certain else []
