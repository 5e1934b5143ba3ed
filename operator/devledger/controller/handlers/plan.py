"""Decides what the status of a DeviceHandler should be. This module is pure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from devledger.api.handler import DeviceHandler, HandlerReason, HandlerStatus
from devledger.api.reasons import ConditionType
from devledger.api.status import Condition
from devledger.api.wording import format_short_list
from devledger.controller.conditions import make_condition
from devledger.reactions.budget import BlockedDisruption
from devledger.reactions.handlers.delivery import Outcome

_MAX_MESSAGE_LENGTH = 1024


class WaitingNode(NamedTuple):
    """A node whose changes wait because one action of the handler keeps failing there."""

    name: str
    error: str


@dataclass(frozen=True)
class HandlerHealth:
    """What this replica has observed of one handler. An error of an action has the form `ACTION: TEXT`."""

    spec_error: str | None = None
    reference_error: str | None = None
    """What is wrong with a Secret or a CronJob that the handler refers to."""
    waiting_nodes: Sequence[WaitingNode] = ()
    """A node appears once for each action that fails there."""
    give_up_errors: Sequence[str] = ()
    """The error of each action that has given up its last message."""
    untried_actions: Collection[str] = ()
    """The names of the actions that have not yet delivered or given up any message on this replica."""
    last_dropped: str | None = None
    held_back: Sequence[BlockedDisruption] = ()
    """The cordons that wait for the disruption budget."""
    ranking_error: str | None = None
    """Why the suspects could not be found, if the handler asks for them."""


class _Fault(NamedTuple):
    reason: str
    message: str


def plan_status(
    handler: DeviceHandler, health: HandlerHealth, new_counts: Mapping[str, int], now: datetime
) -> HandlerStatus:
    """Returns the status to write. `new_counts` has the outcomes since the last write, to add to the totals."""
    status = handler.status
    ready = _build_ready_condition(handler, _find_fault(handler, health), now)
    if new_counts.get(Outcome.DROPPED) and health.last_dropped:
        status = status.replace(last_dropped=health.last_dropped[:_MAX_MESSAGE_LENGTH], last_dropped_time=now)
    waiting_node_names = {node.name for node in health.waiting_nodes}
    waiting_node_names.update(blocked.node for blocked in health.held_back)
    return status.replace(
        conditions=[ready],
        last_error=ready.message,
        waiting=len(waiting_node_names),
        held_back=len(health.held_back),
        delivered=status.delivered + new_counts.get(Outcome.DELIVERED, 0),
        failed=status.failed + new_counts.get(Outcome.FAILED, 0),
        dropped=status.dropped + new_counts.get(Outcome.DROPPED, 0),
    )


def _build_ready_condition(handler: DeviceHandler, fault: _Fault | None, now: datetime) -> Condition:
    return make_condition(
        handler.status.ready,
        type=ConditionType.READY,
        status="False" if fault else "True",
        reason=fault.reason if fault else HandlerReason.READY,
        message=fault.message[:_MAX_MESSAGE_LENGTH] if fault else "",
        generation=handler.metadata.generation,
        now=now,
    )


def _find_fault(handler: DeviceHandler, health: HandlerHealth) -> _Fault | None:
    """Returns why the handler is not ready. Of several faults it picks the one that must be corrected first."""
    if health.spec_error:
        return _Fault(HandlerReason.INVALID_SPEC, health.spec_error)
    if health.reference_error:
        return _Fault(HandlerReason.BROKEN_REFERENCE, health.reference_error)
    if health.waiting_nodes:
        return _Fault(HandlerReason.FAILING, health.waiting_nodes[0].error)
    if health.give_up_errors:
        return _Fault(HandlerReason.FAILING, health.give_up_errors[0])
    if health.held_back:
        devices = format_short_list(sorted(f"{blocked.node}/{blocked.device}" for blocked in health.held_back))
        return _Fault(HandlerReason.BUDGET_EXCEEDED, f"cordon: the disruption budget holds back {devices}")
    if health.ranking_error:
        return _Fault(HandlerReason.RANKING_FAILED, health.ranking_error)
    return _find_inherited_fault(handler, health)


def _find_inherited_fault(handler: DeviceHandler, health: HandlerHealth) -> _Fault | None:
    """Keeps a failure that the previous leader reported, until this leader has tried the same action.

    A change of leader would otherwise turn a failing handler Ready. An edit of the spec does clear the failure.
    """
    previous = handler.status.ready
    if previous is None or previous.reason != HandlerReason.FAILING:
        return None
    if previous.observed_generation != handler.metadata.generation:
        return None
    # The stored status names the failing action only as the prefix of this message.
    action_name, _, _ = previous.message.partition(":")
    if action_name in health.untried_actions:
        return _Fault(previous.reason, previous.message)
    return None
