"""The reaction that keeps new pods off a node that lacks expected devices, where `onChange.taint` asks for that.

The node gets a NoSchedule taint once a shortfall has lasted for `onChange.after`, and loses it when no shortfall is
left. A shortfall that cannot be trusted changes nothing: it sets no taint, and it keeps one that is there.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from devledger.api import names
from devledger.api.core import Node
from devledger.api.reasons import ConditionType, InventoryReason
from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.kinds import NODES
from devledger.reactions.expectations import Tally, find_shortfall_start, tally_expectations
from devledger.reactions.facts import IMMEDIATELY, NodeFacts
from devledger.reactions.reaction import Action, Disruption, DisruptionKind

log = logging.getLogger(__name__)

_TAINT = {"key": names.TAINT_KEY, "value": InventoryReason.DEVICES_MISSING, "effect": "NoSchedule"}


def is_tainted(node: Node) -> bool:
    """Returns whether the node has devledger's taint."""
    return any(taint.key == names.TAINT_KEY for taint in node.taints)


@dataclass(frozen=True)
class SetTaint(Action):
    """Adds devledger's taint to a Node or removes it, and leaves the Node's other taints as they are."""

    node: str
    tainted: bool

    async def apply(self, client: Client) -> bool:
        node = await client.get(NODES, self.node)
        if not node:
            return True
        present_taints = node["spec"].get("taints", [])
        other_taints = [taint for taint in present_taints if taint["key"] != names.TAINT_KEY]
        has_taint = len(other_taints) < len(present_taints)
        if has_taint == self.tainted:
            return True

        wanted_taints = [*other_taints, _TAINT] if self.tainted else other_taints
        patch = {
            # A merge patch replaces the complete list, so it must fail if somebody else has just changed a taint.
            "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
            "spec": {"taints": wanted_taints},
        }
        await client.patch(NODES, self.node, patch)
        log.info("%s %s", "tainted" if self.tainted else "removed the taint from", self.node)
        return True


class _Shortfall(NamedTuple):
    """An expectation that is not met, with one resource whose `onChange` asks for a taint in that case."""

    tally: Tally
    resource: str | None


class TaintReaction:
    name = "taint"
    follows_changes = False

    def plan(self, node: NodeFacts, new_changes: Sequence[Change]) -> list[SetTaint]:
        if node.node is None:
            return []
        shortfalls = _find_shortfalls(node)

        if is_tainted(node.node):
            agent_has_reported = bool(node.status.fingerprint)
            if agent_has_reported and not shortfalls:
                return [SetTaint(node.name, tainted=False)]
            return []

        # The condition dates even a shortfall that no change records: one after a boot, a spec edit or an uncordon.
        condition = node.status.condition(ConditionType.AS_EXPECTED)
        if condition and condition.status != "False":
            # If there is a shortfall, the operator is about to write the condition. That write brings the node back.
            return []
        false_since = condition.last_transition_time if condition else None

        trusted_shortfalls = [shortfall for shortfall in shortfalls if not shortfall.tally.untrusted]
        if not trusted_shortfalls:
            return []
        return [_plan_taint(node, trusted_shortfalls, false_since)]


def _find_shortfalls(node: NodeFacts) -> list[_Shortfall]:
    shortfalls = []
    for tally in tally_expectations(node):
        if not tally.has_shortfall:
            continue
        for resource in sorted(_find_affected_resources(node, tally), key=lambda name: name or ""):
            if node.on_change_for(resource).taint:
                shortfalls.append(_Shortfall(tally, resource))
    return shortfalls


def _find_affected_resources(node: NodeFacts, tally: Tally) -> set[str | None]:
    """Returns the resources that the lacking devices may belong to. None stands for devices in no resource."""
    if tally.rows:
        return {row.resource for row in tally.rows}
    if tally.expectation.resource:
        return {tally.expectation.resource}
    # All the devices are gone, so they may have belonged to any resource that has no device left, or to none.
    all_resources = {resource.name for resource in node.status.resources}
    resources_with_devices = {row.resource for row in node.status.devices}
    empty_resources = all_resources - resources_with_devices
    return {None, *empty_resources}


def _compute_due_time(node: NodeFacts, shortfall: _Shortfall, false_since: datetime | None) -> datetime | None:
    """A shortfall dates from the fault that caused it, or from when AsExpected turned False if that is later."""
    start = find_shortfall_start(node, shortfall.tally)
    if start is None or (false_since and false_since > start):
        start = false_since
    return node.compute_due_time(shortfall.resource, start)


def _plan_taint(node: NodeFacts, shortfalls: Sequence[_Shortfall], false_since: datetime | None) -> SetTaint:
    """The shortfall that is due first decides when the taint is set, and which resource's budget it spends."""
    due_times = [_compute_due_time(node, shortfall, false_since) for shortfall in shortfalls]
    earliest_due = min(due_times, key=lambda due: due or IMMEDIATELY)
    resource = shortfalls[due_times.index(earliest_due)].resource

    failed_ids: set[str] = set()
    for shortfall in shortfalls:
        failed_ids.update(row.id for row in shortfall.tally.failed_rows)
    disruption = Disruption(DisruptionKind.TAINT, tuple(sorted(failed_ids)), resource)
    return SetTaint(node.name, tainted=True, disruption=disruption, due=earliest_due)
