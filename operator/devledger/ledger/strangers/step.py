"""The part of a step that concerns strangers. It does its work once for each reading."""

from dataclasses import replace

from devledger.ledger.observations import Adopted, Moment
from devledger.ledger.snapshot import NodeSnapshot
from devledger.ledger.strangers.disturbances import with_disturbances
from devledger.ledger.strangers.sightings import find_sightings
from devledger.ledger.strangers.tracker import Strangers

_FIRST_READING_TIMEOUT_SECONDS = 120


def track_strangers(node: NodeSnapshot, now: Moment) -> NodeSnapshot:
    """Returns the snapshot with its strangers and its holds' disturbances up to date. Its holds must be evaluated."""
    seen = node.seen
    strangers = node.strangers
    for event in seen.news:
        if isinstance(event, Adopted):
            strangers = strangers.adopt(event.unheld_uses, now.clock)

    reading = seen.device_use
    if reading is None:
        # An agent that no longer reads processes must not go on showing what an earlier one found.
        if strangers.adopted_at is not None and now.clock - strangers.adopted_at > _FIRST_READING_TIMEOUT_SECONDS:
            return _with_strangers(node, Strangers(), now)
    elif reading.sequence != strangers.sequence and seen.pods.listed and seen.pods.current:
        strangers = strangers.apply(find_sightings(node, reading), reading.sequence, reading.clock)
        return _with_strangers(node, strangers, now)
    return node if strangers is node.strangers else replace(node, strangers=strangers)


def _with_strangers(node: NodeSnapshot, strangers: Strangers, now: Moment) -> NodeSnapshot:
    noted = [with_disturbances(hold, strangers.listed, now.time) for hold in node.ledger.in_use]
    return replace(node, strangers=strangers, ledger=node.ledger.update(noted))
