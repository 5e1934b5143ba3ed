"""Chooses which holds the inventory has room for, and how many of their IDs. The IDs that are left out are counted."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

from devledger.api import limits
from devledger.api.device_errors import LogCoverage
from devledger.api.status import Assignment
from devledger.ledger.device_errors.on_holds import keep_most_telling
from devledger.ledger.holds import Hold
from devledger.ledger.offers import DeviceKey

_MAX_OMITTED_DEVICES = 8 * limits.DEVICES_PER_NODE


def list_assignments(
    live: Iterable[Hold], ended: Iterable[Assignment], listed_devices: Collection[DeviceKey]
) -> list[Assignment]:
    """Returns the assignments for the status. `listed_devices` are the devices that have a row in it.

    The order depends only on the assignments themselves, so a restart of the agent does not change it.
    """
    assignments = [hold.assignment for hold in live if hold.has_devices]
    id_limit = _choose_id_limit(assignments)
    assignments = [_abridge(assignment, id_limit, listed_devices) for assignment in assignments]
    if sum(len(assignment.omitted_devices) for assignment in assignments) > _MAX_OMITTED_DEVICES:
        assignments = [assignment.replace(omitted_devices={}) for assignment in assignments]
    if sum(len(assignment.errors) for assignment in assignments) > limits.ERRORS_SHOWN_PER_NODE:
        error_limit = max(limits.ERRORS_SHOWN_PER_NODE // len(assignments), 1)
        assignments = [_abridge_errors(assignment, error_limit) for assignment in assignments]
    assignments.extend(ended)
    return sorted(assignments, key=_make_sort_key)


def is_past(hold: Hold) -> bool:
    """Tells whether the inventory no longer shows the hold.

    It shows a deleted pod's hold until the history has it, so that no reader finds a gap between the two.
    """
    return hold.pod_gone and hold.in_history


def select_newest_ended(ended: Sequence[Hold]) -> list[Hold]:
    """Returns the newest of the ended holds, as many as the inventory has room for.

    It takes all of a pod's holds or none, since a binding shows whatever the inventory has of its pod.
    """
    holds_by_pod: dict[str, list[Hold]] = {}
    for hold in reversed(ended):
        holds_by_pod.setdefault(hold.assignment.pod_uid, []).append(hold)

    newest: list[Hold] = []
    id_count = 0
    for pod_holds in holds_by_pod.values():
        for hold in pod_holds:
            id_count += len(hold.assignment.devices) + len(hold.assignment.omitted_devices)
            # Each of these takes about as much room as an ID does.
            id_count += len(hold.assignment.errors) + len(hold.assignment.health_changes)
            id_count += len(hold.assignment.activity) + len(hold.assignment.disturbances)
        if len(newest) + len(pod_holds) > limits.ENDED_ASSIGNMENTS or id_count > limits.IDS_SHOWN_PER_NODE:
            break
        newest += pod_holds
    return newest


def choose_positions_to_show(device_ids: Sequence[str], limit: int) -> list[int]:
    """Returns at most `limit` positions in `device_ids`, in order.

    Each device gets a place before any device gets a second one for another replica.
    """
    first_positions, repeat_positions = [], []
    seen_ids = set()
    for position, device_id in enumerate(device_ids):
        if device_id in seen_ids:
            repeat_positions.append(position)
        else:
            first_positions.append(position)
            seen_ids.add(device_id)
    return sorted((first_positions + repeat_positions)[:limit])


def _choose_id_limit(assignments: Sequence[Assignment]) -> int:
    """Halves the number of IDs that one assignment may show until all of them together fit the node's limit."""
    id_limit = limits.IDS_SHOWN_PER_ASSIGNMENT
    while id_limit > 1:
        total = sum(min(len(assignment.devices), id_limit) for assignment in assignments)
        if total <= limits.IDS_SHOWN_PER_NODE:
            break
        id_limit //= 2
    return id_limit


def _abridge(assignment: Assignment, id_limit: int, listed_devices: Collection[DeviceKey]) -> Assignment:
    devices = assignment.devices
    if len(devices) <= id_limit:
        return assignment
    device_ids = [device.id for device in devices]
    kept = [devices[position] for position in choose_positions_to_show(device_ids, id_limit)]
    dropped_counts = Counter(device_ids) - Counter(device.id for device in kept)

    omitted_devices: Counter[str] = Counter()
    for device_id, count in dropped_counts.items():
        if (assignment.resource, device_id) in listed_devices:
            omitted_devices[device_id] = count
    return assignment.replace(
        devices=kept,
        omitted=assignment.omitted + dropped_counts.total(),
        omitted_devices=dict(omitted_devices + Counter(assignment.omitted_devices)),
    )


def _abridge_errors(assignment: Assignment, error_limit: int) -> Assignment:
    if len(assignment.errors) <= error_limit:
        return assignment
    return assignment.replace(errors=keep_most_telling(assignment.errors, error_limit), kernel_log=LogCoverage.PARTIAL)


def _make_sort_key(assignment: Assignment) -> tuple[datetime, str, str, str, str]:
    return assignment.started_at, assignment.pod_uid, assignment.container, assignment.resource, assignment.claim or ""
