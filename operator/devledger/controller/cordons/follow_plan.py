"""Decides whether a cordon follows its device to other nodes, and where the device is. Nothing here does I/O.

A cordon *roams* while its device may have left the cordon's own node: that node no longer lists it, is silent or is
gone. Every agent watches the roaming cordons, and so withholds the device from the moment that it arrives.

Two rules keep one node's report from deciding about another node's device:

- A node that had the hardware ID before the device could have come is exempt for good. Its device is a clone, or the
  ID in the cordon is false. A serial number that is shared in this way identifies nothing, so its cordon never roams.
- A cordon is never taken off a node that lists its device. It stays on its own node, and roams for as long as any node
  that it has reached still lists the device.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from devledger.api.cordon import DeviceCordon
from devledger.api.status import ChangeType, Device
from devledger.devices.cordons import is_same_hardware
from devledger.devices.identity import is_serial
from devledger.reactions.facts import NodeFacts

MAX_NODES = 16
"""How many nodes a cordon's status names in one list."""

_CLOCK_SKEW = timedelta(seconds=30)
_SILENCE_NOTICED_WITHIN = timedelta(minutes=5)
_ALWAYS = datetime.min.replace(tzinfo=UTC)


class Whereabouts(NamedTuple):
    """The fields of a cordon's status that are decided here."""

    roaming: bool
    found_on: list[str]
    shared_with: list[str]


def can_roam(hardware_id: str, shared_with: Sequence[str]) -> bool:
    """Returns whether the ID still identifies one device, although these nodes have it too."""
    return not shared_with if is_serial(hardware_id) else len(shared_with) < MAX_NODES


def locate_device(
    cordon: DeviceCordon, hardware_id: str, home: NodeFacts | None, others: Sequence[NodeFacts], now: datetime
) -> Whereabouts:
    """`home` is the cordon's own node, and `others` include every other node that lists the hardware ID."""
    status = cordon.status
    home_rows = _find_rows(home, hardware_id) if home else []
    is_at_home = home is not None and not home.untrusted and any(not row.missing_since for row in home_rows)
    claimants = []
    for node in others:
        if node.node and any(not row.missing_since for row in _find_rows(node, hardware_id)):
            claimants.append(node)

    shared_with = set(status.shared_with)
    if not status.roaming:
        earliest_move = cordon.metadata.creation_timestamp or now
        if is_serial(hardware_id):
            earliest_move = max(earliest_move, _find_earliest_departure(home_rows, now))
        shared_with.update(node.name for node in claimants if _find_arrival(node, hardware_id) < earliest_move)
    exempt_nodes = sorted(shared_with)[:MAX_NODES]

    reached = [node for node in claimants if node.name not in shared_with]
    # A UUID that turns up elsewhere has moved, although its old node may not have been missed yet.
    may_be_clone = is_serial(hardware_id) and not status.roaming
    is_away = not is_at_home or (bool(reached) and not may_be_clone)
    if not is_away or not can_roam(hardware_id, exempt_nodes):
        return Whereabouts(False, [], exempt_nodes)

    # The first node is the one that the cordon's status describes.
    reached.sort(key=lambda node: (node.untrusted is not None, node.name != cordon.node, node.name))
    found_on = [cordon.spec.node] if is_at_home else []
    found_on += [node.name for node in reached]
    return Whereabouts(True, found_on[:MAX_NODES], exempt_nodes)


def _find_rows(node: NodeFacts, hardware_id: str) -> list[Device]:
    return [row for row in node.status.devices + node.status.detected if is_same_hardware(hardware_id, row)]


def _find_earliest_departure(home_rows: Sequence[Device], now: datetime) -> datetime:
    """A node that still lists the device may have died a while ago, without the operator having noticed yet."""
    pulled_at = [row.missing_since for row in home_rows if row.missing_since]
    return min(pulled_at) - _CLOCK_SKEW if pulled_at else now - _SILENCE_NOTICED_WITHIN


def _find_arrival(node: NodeFacts, hardware_id: str) -> datetime:
    """Returns when the device was put into the node. A node's first report has no changes, so its creation counts."""
    hardware_ids = {row.hardware_id for row in _find_rows(node, hardware_id)}
    for change in reversed(node.status.changes):
        if change.hardware_id in hardware_ids and change.type in (ChangeType.ADDED, ChangeType.REPLACED):
            return change.time
    return (node.node and node.node.created_at) or _ALWAYS
