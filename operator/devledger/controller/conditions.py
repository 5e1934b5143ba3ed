"""Builds the conditions of every kind whose status the operator writes."""

from datetime import datetime
from typing import Literal

from devledger.api.status import Condition


def make_condition(
    previous: Condition | None,
    *,
    type: str,
    status: Literal["True", "False", "Unknown"],
    reason: str,
    message: str,
    generation: int | None,
    now: datetime,
) -> Condition:
    """Builds a condition to replace `previous`, which is the stored condition of the same type.

    As Kubernetes' conventions ask, `lastTransitionTime` moves only when the status changes, and not when only the
    reason or the message does. If nothing has changed, the result equals `previous`, so the caller can skip its write.
    """
    last_transition_time: datetime | None = now
    if previous is not None and previous.status == status:
        last_transition_time = previous.last_transition_time
    return Condition(
        type=type,
        status=status,
        reason=reason,
        message=message,
        observed_generation=generation,
        last_transition_time=last_transition_time,
    )
