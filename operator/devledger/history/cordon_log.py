"""The log of cordons in a node's DeviceHistory: when each was made, tested and lifted.

The operator writes it, because a cordon is often made while its node is down. It is kept apart from the agent's
changes, so no reaction or handler sees it, and a flapping device cannot push it out. The tiers return its entries among
the changes, so a reader needs no second question.
"""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

from devledger.api import limits
from devledger.api.kinds import CordonEvent, DeviceHistory
from devledger.api.model import format_time
from devledger.api.status import CORDON_CHANGES, Change, ChangeType

_DIGEST_BITS = 40  # With the type's rank above these bits, a sequence is still an exact number in JavaScript.


def find_open_cordons(log: Iterable[CordonEvent]) -> dict[str, CordonEvent]:
    """Returns the latest `DeviceCordoned` entry of each cordon that the log has not seen lifted, by its UID."""
    open_cordons = {}
    for event in log:
        if event.type is ChangeType.CORDONED:
            open_cordons[event.cordon_uid] = event
        elif event.type is ChangeType.UNCORDONED:
            open_cordons.pop(event.cordon_uid, None)
    return open_cordons


def with_cordon_events(history: DeviceHistory, events: Iterable[CordonEvent]) -> DeviceHistory:
    """Returns the history with the events added. A full log drops its oldest, and those of open cordons last."""
    log = sorted(dict.fromkeys((*history.cordon_log, *events)), key=lambda event: event.time)
    open_events = set(find_open_cordons(log).values())
    expendable_first = sorted(log, key=lambda event: event in open_events)
    dropped = set(expendable_first[: -limits.HISTORY_CORDON_EVENTS])
    return history.replace(cordon_log=[event for event in log if event not in dropped])


def list_cordon_changes(history: DeviceHistory) -> Sequence[Change]:
    """Returns the log's entries as changes."""
    changes = []
    for event in history.cordon_log:
        if event.type not in CORDON_CHANGES:  # A later release has written it.
            continue
        change = Change(
            sequence=_compute_sequence(event),
            time=event.time,
            type=event.type,
            device=event.device,
            hardware_id=event.hardware_id,
            resource=event.resource,
            model=event.model,
            message=_describe_event(event),
        )
        changes.append(change)
    return changes


def _compute_sequence(event: CordonEvent) -> int:
    """Returns a negative number, which is none of the agent's, and is the same in every copy of the history.

    Within one second, the numbers put a cordon before its test, and a test before the lifting.
    """
    identity = ascii((event.cordon_uid, format_time(event.time), event.reason, event.job))
    digest = int.from_bytes(blake2b(identity.encode(), digest_size=_DIGEST_BITS // 8).digest())
    steps_from_last = len(CORDON_CHANGES) - CORDON_CHANGES.index(event.type)
    return -((steps_from_last << _DIGEST_BITS) + digest)


def _describe_event(event: CordonEvent) -> str:
    if event.type is ChangeType.TESTED:
        return f"{event.device}: {event.message}"
    state = "is cordoned" if event.type is ChangeType.CORDONED else "is no longer cordoned"
    text = f"{event.device} {state}"
    if event.by:
        text += f" by {event.by}"
    if event.reason:
        text += f" ({event.reason})"
    return f"{text}; {event.message}" if event.message else text
