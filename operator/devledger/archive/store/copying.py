"""Writes what a node's DeviceHistory and DeviceInventory say into the database, within a write transaction.

The inventory has the running holds and those that have just ended, and the history has the ended ones. So one hold
arrives many times, and the two objects may arrive in either order. The assignments of a pod are therefore merged into
its stored record, and copying the same object twice changes nothing. A digest of a pod's ended assignments is stored
with the record, so that a repeat is recognised without reading the record.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from hashlib import blake2b

from sqlalchemy import Connection, bindparam, select

from devledger.api.kinds import DeviceHistory
from devledger.api.reasons import InventoryReason
from devledger.api.status import Assignment, Change, ChangeType, Device, InventoryStatus, drop_transient
from devledger.archive.store import adjusting, change_ids, listing, retention, rows
from devledger.archive.store.cursor import Cursor
from devledger.archive.store.devices import NodeDeviceRows
from devledger.archive.store.rows import ArchivedRecord, DeviceKey
from devledger.archive.store.schema import (
    RUNNING,
    changes,
    cursors,
    holds,
    indexed_prefix,
    indexed_prefix_of,
    lapses,
    to_datetime,
    to_seconds,
)
from devledger.history.cordon_log import list_cordon_changes
from devledger.history.errors import count_errors
from devledger.history.label_keys import LabelKeys
from devledger.history.merge import build_records, close_record, merge_records
from devledger.history.outcomes import Outcome
from devledger.history.stored import DeviceFacts, with_hardware_ids
from devledger.history.tier import MissingPeriod
from devledger.history.use_activity import stop_idle_counts

# These run for every copy, so they are built once.
_NODE = bindparam("node", type_=holds.c.node.type)
_SELECT_STORED_PODS = select(holds.c.id, holds.c.pod_uid, holds.c.digest, holds.c.vanished).where(
    indexed_prefix(holds.c.pod_uid).in_(bindparam("heads", expanding=True)), holds.c.node == _NODE
)
_SELECT_RUNNING = select(holds.c.id, holds.c.pod_uid).where(holds.c.ended_at == RUNNING, holds.c.node == _NODE)
_SELECT_CURSOR = select(cursors).where(cursors.c.node == _NODE)
_UPDATE_CURSOR = cursors.update().where(cursors.c.node == bindparam("of"))


@dataclass(frozen=True)
class CopyResult:
    holds: int = 0
    """How many records were added or changed."""
    changes: int = 0
    """How many hardware changes were added."""
    lapse: MissingPeriod | None = None
    """The period whose holds this copy found to be missing, if any."""


def copy_history(connection: Connection, history: DeviceHistory) -> CopyResult:
    node = history.metadata.name
    cursor = _read_cursor(connection, node)
    next_cursor = Cursor.after(history)
    lapse = None
    if not cursor.is_ahead_of(next_cursor):
        lapse = cursor.find_lapse(history, next_cursor)
        # A history that was recreated has forgotten which labels the earlier holds lack.
        label_keys = cursor.label_keys.merge_later(next_cursor.label_keys)
        _write_cursor(connection, node, replace(next_cursor, label_keys=label_keys))
    if lapse:
        lapse = _narrow_lapse(connection, lapse, cursor, history)
    if lapse:
        rows.insert(connection, lapses, [_with_times_in_seconds(dict(lapse))])
    if history.outages:
        _copy_outages(connection, history)

    new_holds = cursor.select_uncopied(history)
    rows.add_label_keys(connection, _label_keys_of(new_holds).union(history.copied_labels))
    hold_count = _copy_holds(connection, node, new_holds)
    node_changes = _with_missed_changes_counted(connection, node, history.changes)
    change_count = _copy_changes(connection, node, [*node_changes, *list_cordon_changes(history)])
    change_ids.adopt_assigned_ids(connection, node, _identified_devices(new_holds, ()))
    if history.node_gone_at:
        listing.close_listings(connection, node, history.node_gone_at)
    return CopyResult(hold_count, change_count, lapse)


def copy_inventory(connection: Connection, node: str, status: InventoryStatus, now: datetime) -> CopyResult:
    if status.fingerprint is None:  # No agent has reported yet, so an empty list does not mean that nothing runs.
        return CopyResult()
    assignments = stop_idle_counts(status.assignments, status)
    unready_reason = status.unready_reason
    if unready_reason == InventoryReason.NODE_NOT_FOUND:  # Nothing runs on a node that is gone.
        assignments = [assignment for assignment in assignments if assignment.ended_at]

    rows.add_label_keys(connection, _label_keys_of(assignments))
    agent_is_silent = unready_reason == InventoryReason.AGENT_SILENT
    hold_count = _copy_holds(connection, node, assignments, status.devices, agent_is_silent=agent_is_silent)
    running_pod_uids = set()
    for assignment in assignments:
        # An earlier release billed KAI's reservation pods. Such a record ends here, where its users' records begin.
        if not assignment.ended_at and not assignment.is_for_others:
            running_pod_uids.add(assignment.pod_uid)
    listing.copy_rows(connection, node, () if unready_reason == InventoryReason.NODE_NOT_FOUND else status.devices, now)
    hold_count += close_running(connection, node, now, except_pod_uids=running_pod_uids)
    change_count = _copy_changes(connection, node, drop_transient(status.changes))
    change_ids.adopt_assigned_ids(connection, node, _identified_devices(assignments, status.devices))
    return CopyResult(hold_count, change_count)


def close_running(connection: Connection, node: str, now: datetime, except_pod_uids: Iterable[str] = ()) -> int:
    """Gives the node's running holds the estimated end `now`, and returns how many there were."""
    hold_id_by_pod = {pod_uid: hold_id for hold_id, pod_uid in connection.execute(_SELECT_RUNNING, {"node": node})}
    vanished_ids = [hold_id_by_pod[pod_uid] for pod_uid in hold_id_by_pod.keys() - except_pod_uids]
    if not vanished_ids:
        return 0
    records = rows.read_records(connection, vanished_ids).values()
    closed = [ArchivedRecord(close_record(record, now), vanished=True) for record in records]
    rows.delete_records(connection, vanished_ids)
    device_ids = NodeDeviceRows(connection, node).row_ids
    rows.insert_records(connection, closed, device_ids)
    adjusting.adjust_for_records(connection, records, device_ids)  # The closed versions lie within these.
    return len(closed)


def _copy_outages(connection: Connection, history: DeviceHistory) -> None:
    """Stores the history's new outages. A full history joins its oldest ones, which makes no new one."""
    node = history.metadata.name
    query = select(lapses.c.since, lapses.c.until).where(lapses.c.node == node, lapses.c.is_outage)
    stored = connection.execute(query).all()
    stored_starts = {row.since for row in stored}
    stored_ends = {row.until for row in stored}
    horizon = retention.read_horizon(connection)
    new_rows: list[rows.Values] = []
    for outage in history.outages:
        since, until = to_seconds(outage.since), to_seconds(outage.until)
        is_stored = until in stored_ends and (since in stored_starts or since <= horizon)
        if until > horizon and not is_stored:
            new_rows.append({"node": node, "since": since, "until": until, "is_outage": True})
    rows.insert(connection, lapses, new_rows)


def _narrow_lapse(
    connection: Connection, lapse: MissingPeriod, cursor: Cursor, history: DeviceHistory
) -> MissingPeriod | None:
    """Returns the lapse with the time at which its node joined, or None if the archive has the holds of the lapse."""
    if history.last_expired_node:
        copied = _read_cursor(connection, history.last_expired_node)
        was_copied = lapse.until in (copied.last_end, copied.complete_since)
        return None if was_copied else lapse
    # A history that replaces another may know nothing of an earlier node of this name.
    if cursor.history_uid not in (None, history.metadata.uid):
        return lapse
    return lapse.replace(node_joined_at=history.node_joined_at)


def _read_cursor(connection: Connection, node: str) -> Cursor:
    row = connection.execute(_SELECT_CURSOR, {"node": node}).first()
    if row is None:
        return Cursor()
    return Cursor(
        history_uid=row.history_uid,
        sequence=row.sequence,
        complete_since=to_datetime(row.complete_since),
        last_end=to_datetime(row.last_end),
        last_pod_uid=row.last_pod_uid,
        label_keys=LabelKeys.model_validate_json(row.label_keys or "{}"),
    )


def _write_cursor(connection: Connection, node: str, cursor: Cursor) -> None:
    values = _with_times_in_seconds(vars(cursor)) | {"label_keys": cursor.label_keys.model_dump_json()}
    updated = connection.execute(_UPDATE_CURSOR, values | {"of": node})
    if not updated.rowcount:
        rows.insert(connection, cursors, [values | {"node": node}])


def _with_times_in_seconds(row: rows.Values) -> rows.Values:
    converted = dict(row)
    for name, value in row.items():
        if isinstance(value, datetime):
            converted[name] = to_seconds(value)
    return converted


def _label_keys_of(assignments: Iterable[Assignment]) -> set[str]:
    keys: set[str] = set()
    for assignment in assignments:
        keys.update(assignment.labels)
    return keys


def _compute_digest(assignments: Sequence[Assignment]) -> int | None:
    """Returns a hash of one pod's assignments, or None while one of them runs, since anything about it may change.

    It covers only what a history and an inventory both say of an assignment, so the two give the same digest.
    """
    if not all(assignment.ended_at for assignment in assignments):
        return None
    descriptions = []
    for assignment in assignments:
        descriptions.append(
            f"{assignment.container} {assignment.resource} {assignment.claim} {len(assignment.devices)} "
            f"{assignment.outcome} {assignment.end_estimated} "
            f"{to_seconds(assignment.started_at)} {to_seconds(assignment.ended_at)} "
            f"{assignment.ended_by} {assignment.failed} {count_errors(assignment)}"
        )
    text = ascii(sorted(descriptions))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _group_by_pod(assignments: Iterable[Assignment]) -> dict[str, list[Assignment]]:
    by_pod: defaultdict[str, list[Assignment]] = defaultdict(list)
    for assignment in assignments:
        by_pod[assignment.pod_uid].append(assignment)
    return by_pod


def _copy_holds(
    connection: Connection,
    node: str,
    assignments: Iterable[Assignment],
    inventory_devices: Sequence[Device] = (),
    *,
    agent_is_silent: bool = False,
) -> int:
    """Merges the assignments into the stored records, and returns how many records were added or changed."""
    assignments_by_pod = _group_by_pod(assignments)
    if not assignments_by_pod:
        return 0
    uid_prefixes = [indexed_prefix_of(pod_uid) for pod_uid in assignments_by_pod]
    stored_rows = connection.execute(_SELECT_STORED_PODS, {"node": node, "heads": uid_prefixes})
    row_by_pod = {row.pod_uid: row for row in stored_rows}

    # Only the pods that may have changed go on from here. Building and reading records is the costly part.
    digest_by_pod = {}
    assignments_to_merge = []
    for pod_uid, pod_assignments in assignments_by_pod.items():
        digest = _compute_digest(pod_assignments)
        row = row_by_pod.get(pod_uid)
        if digest is None or row is None or row.digest != digest:
            digest_by_pod[pod_uid] = digest
            assignments_to_merge += pod_assignments
    if not assignments_to_merge:
        return 0

    device_rows = NodeDeviceRows(connection, node)
    device_rows.adopt_assigned_ids(_identified_devices(assignments_to_merge, inventory_devices))
    stored_ids = [row_by_pod[pod_uid].id for pod_uid in digest_by_pod if pod_uid in row_by_pod]
    stored_records = rows.read_records(connection, stored_ids)
    horizon = retention.read_horizon(connection)

    to_insert = []
    replaced_ids = []
    for record in build_records(node, assignments_to_merge, inventory_devices, device_rows.row_ids):
        incoming = ArchivedRecord(record, digest_by_pod[record.pod_uid])
        row = row_by_pod.get(record.pod_uid)
        if row is None:
            # A quiet node's history may reach further back than the retention. What was pruned must not return.
            if to_seconds(record.ended_at) >= horizon:
                to_insert.append(incoming)
            continue
        stored = ArchivedRecord(stored_records[row.id], row.digest, row.vanished)
        merged = _merge_into_stored(stored, incoming, agent_is_silent)
        if merged != stored:
            replaced_ids.append(row.id)
            to_insert.append(merged)

    rows.delete_records(connection, replaced_ids)
    device_rows.add_missing(inserted.record for inserted in to_insert)
    rows.insert_records(connection, to_insert, device_rows.row_ids)
    changed_records = [inserted.record for inserted in to_insert] + [stored_records[old_id] for old_id in replaced_ids]
    adjusting.adjust_for_records(connection, changed_records, device_rows.row_ids)
    return len(to_insert)


def _merge_into_stored(stored: ArchivedRecord, incoming: ArchivedRecord, agent_is_silent: bool) -> ArchivedRecord:
    """Returns what is to be stored for a pod that has a record already."""
    stored_record = stored.record
    runs_again = stored_record.ended_at is not None and incoming.record.ended_at is None
    if runs_again and agent_is_silent:
        return stored  # A silent agent's last report is stale, and must not reopen a hold that has ended since.
    if runs_again and stored.vanished:
        # The end was only the archive's guess. `merge_records` takes an end back only if it is that of a lost node.
        stored_record = stored_record.replace(outcome=Outcome.NODE_LOST)
    return ArchivedRecord(merge_records(stored_record, incoming.record), incoming.digest or stored.digest)


def _identified_devices(assignments: Iterable[Assignment], inventory_devices: Iterable[Device]) -> Iterator[DeviceKey]:
    """Yields the devices to which the agent has given a hardware ID."""
    for assignment in assignments:
        for held_device in assignment.devices:
            if held_device.hardware_id:
                yield DeviceKey(DeviceFacts.of(assignment.resource, held_device), held_device.hardware_id)
    for device in inventory_devices:
        if device.hardware_id:
            yield DeviceKey(DeviceFacts.of(device.resource, device), device.hardware_id)


def _with_missed_changes_counted(connection: Connection, node: str, listed: Sequence[Change]) -> Sequence[Change]:
    """Puts a change in front that counts those which left the history uncopied, as an agent does for its own losses."""
    if not listed:
        return listed
    first = listed[0]
    last_stored_sequence = connection.scalar(
        select(changes.c.sequence)
        .where(changes.c.node == node, changes.c.time <= to_seconds(first.time), changes.c.sequence < first.sequence)
        .where(changes.c.sequence >= 0)  # The others are from the log of cordons.
        .order_by(changes.c.time.desc(), changes.c.sequence.desc())
        .limit(1)
    )
    last_dropped_sequence = first.previous_sequence
    if last_stored_sequence is None or last_dropped_sequence <= last_stored_sequence:
        return listed

    missed = last_dropped_sequence - last_stored_sequence
    placeholder = Change(
        sequence=last_dropped_sequence,
        time=first.time,
        type=ChangeType.CHANGED,
        device="",
        message=f"{missed} changes left the node's history before they were archived, and are not listed",
        lost=missed,
    )
    return [placeholder, *listed]


def _copy_changes(connection: Connection, node: str, listed: Sequence[Change]) -> int:
    """Inserts the changes that are neither stored yet nor past the retention, and returns how many."""
    if not listed:
        return 0
    horizon = retention.read_horizon(connection)
    new_changes: dict[tuple[int, int], Change] = {}
    for change in listed:
        time = to_seconds(change.time)
        if time >= horizon:
            new_changes[time, change.sequence] = change
    if not new_changes:
        return 0

    earliest_time = min(time for time, _ in new_changes)
    stored = select(changes.c.time, changes.c.sequence).where(changes.c.node == node, changes.c.time >= earliest_time)
    for time, sequence in connection.execute(stored):
        new_changes.pop((time, sequence), None)

    new_rows = []
    for change in new_changes.values():
        is_inferred = bool(change.device) and not change.hardware_id
        own_columns = {"node": node, "holders": json.dumps(change.holders), "inferred": is_inferred}
        row = dict(with_hardware_ids(node, change)) | own_columns
        new_rows.append(_with_times_in_seconds(row))
    rows.insert(connection, changes, new_rows)
    return len(new_rows)
