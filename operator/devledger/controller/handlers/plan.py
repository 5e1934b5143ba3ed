"""What a handler's status should be. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from devledger.api.handler import DeviceHandler, HandlerReason, HandlerStatus
from devledger.api.reasons import ConditionType
from devledger.api.status import Condition

_WORDS = 1024


@dataclass(frozen=True)
class Findings:
    invalid: str | None = None
    broken: str | None = None
    """What is wrong with a Secret or CronJob that it refers to."""
    errors: Sequence[tuple[str, str]] = ()
    """Each node whose changes wait, and why."""
    outcomes: Mapping[str, str | None] = field(default_factory=dict)
    """By action, as `Delivery.outcome`."""
    last_dropped: str | None = None


def _fault(handler: DeviceHandler, found: Findings) -> tuple[str, str] | None:
    if found.invalid:
        return HandlerReason.INVALID_SPEC, found.invalid
    if found.broken:
        return HandlerReason.BROKEN_REFERENCE, found.broken
    if errors := [*(error for _, error in found.errors), *filter(None, found.outcomes.values())]:
        return HandlerReason.FAILING, errors[0]
    # A new leader takes its predecessor's word until the action that failed has been tried again.
    before = handler.status.ready
    if before and before.reason == HandlerReason.FAILING and before.observed_generation == handler.metadata.generation:
        untried = found.outcomes.get(before.message.partition(":")[0], "") is None
        return (before.reason, before.message) if untried else None
    return None


def wanted_status(handler: DeviceHandler, found: Findings, counts: Mapping[str, int], now: datetime) -> HandlerStatus:
    status, fault = handler.status, _fault(handler, found)
    reason, message = fault or (HandlerReason.READY, "")
    ready = Condition(
        type=ConditionType.READY,
        status="False" if fault else "True",
        reason=reason,
        message=message[:_WORDS],
        observed_generation=handler.metadata.generation,
        last_transition_time=now,
    )
    if status.ready and status.ready.status == ready.status:
        ready = ready.replace(last_transition_time=status.ready.last_transition_time)
    if counts.get("dropped") and found.last_dropped:
        status = status.replace(last_dropped=found.last_dropped[:_WORDS], last_dropped_time=now)
    totals = {outcome: getattr(status, outcome) + count for outcome, count in counts.items()}
    return status.replace(conditions=[ready], last_error=ready.message, waiting=len(dict(found.errors)), **totals)
