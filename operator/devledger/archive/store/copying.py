"""Copies what a node's DeviceHistory and DeviceInventory say. Each function needs a writer's transaction."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b

from sqlalchemy import Connection, bindparam, select

from devledger.api.kinds import DeviceHistory
from devledger.api.reasons import InventoryReason
from devledger.api.status import Assignment, Change, ChangeType, Device, InventoryStatus
from devledger.archive.store import retention, rows
from devledger.archive.store.cursor import Cursor
from devledger.archive.store.devices import NodeDeviceRows
from devledger.archive.store.rows import DeviceKey, Entry
from devledger.archive.store.schema import RUNNING, changes, cursors, head, head_of, holds, lapses, moment, seconds
from devledger.history.merge import build_records, close_record, merge_records
from devledger.history.outcomes import Outcome
from devledger.history.stored import DeviceFacts, with_hardware_ids
from devledger.history.tier import Lapse

_NODE = bindparam("node", type_=holds.c.node.type)
_STORED = select(holds.c.id, holds.c.pod_uid, holds.c.digest, holds.c.vanished).where(
    head(holds.c.pod_uid).in_(bindparam("heads", expanding=True)), holds.c.node == _NODE
)
_RUNNING = select(holds.c.id, holds.c.pod_uid).where(holds.c.ended_at == RUNNING, holds.c.node == _NODE)
_CURSOR = select(cursors).where(cursors.c.node == _NODE)
_MOVE_CURSOR = cursors.update().where(cursors.c.node == bindparam("of"))


@dataclass(frozen=True)
class Copied:
    holds: int = 0
    """How many records were added or changed."""
    changes: int = 0
    lapse: Lapse | None = None
    """The one that this copy found."""


def _cursor(connection: Connection, node: str) -> Cursor:
    if not (row := connection.execute(_CURSOR, {"node": node}).first()):
        return Cursor()
    return Cursor(row.history_uid, row.sequence, moment(row.complete_since), moment(row.last_end), row.last_pod_uid)


def copy_history(connection: Connection, history: DeviceHistory) -> Copied:
    node = history.metadata.name
    before, after = _cursor(connection, node), Cursor.after(history)
    if lapse := before.lapse(history, after):
        rows.insert(connection, lapses, [_in_seconds(dict(lapse))])
    moved = _in_seconds(vars(after))
    if not connection.execute(_MOVE_CURSOR, moved | {"of": node}).rowcount:
        rows.insert(connection, cursors, [moved | {"node": node}])
    held = before.uncopied(history)
    rows.note_label_keys(connection, set(history.copied_labels).union(*(each.labels for each in held)))
    written = _copy_holds(connection, node, held)
    return Copied(written, _copy_changes(connection, node, _led_by_loss(connection, node, history.changes)), lapse)


def copy_inventory(connection: Connection, node: str, status: InventoryStatus, now: datetime) -> Copied:
    if status.fingerprint is None:  # No agent has reported, which is not to say that nothing runs.
        return Copied()
    reason = status.why_unready
    held = [each for each in status.assignments if each.ended_at or reason != InventoryReason.NODE_NOT_FOUND]
    rows.note_label_keys(connection, {key for each in held for key in each.labels})
    written = _copy_holds(connection, node, held, status.devices, heard=reason != InventoryReason.AGENT_SILENT)
    written += close_running(connection, node, now, but={each.pod_uid for each in held if not each.ended_at})
    return Copied(written, _copy_changes(connection, node, status.changes))


def close_running(connection: Connection, node: str, now: datetime, but: Iterable[str] = ()) -> int:
    running = {uid: hold_id for hold_id, uid in connection.execute(_RUNNING, {"node": node})}
    gone = [running[uid] for uid in running.keys() - but]
    if not gone:
        return 0
    entries = [Entry(close_record(record, now), vanished=True) for record in rows.read(connection, gone).values()]
    rows.delete(connection, gone)
    rows.write(connection, entries, NodeDeviceRows(connection, node).row_ids)
    return len(entries)


def _in_seconds(row: rows.Values) -> rows.Values:
    return {name: seconds(value) if isinstance(value, datetime) else value for name, value in row.items()}


def _digest(of_pod: Sequence[Assignment]) -> int | None:
    """The same from a history as from an inventory. None while a hold runs, since anything about it may change."""
    if not all(each.ended_at for each in of_pod):
        return None
    facts = sorted(
        f"{each.container} {each.resource} {each.claim} {len(each.devices)} {each.outcome} {each.end_estimated} "
        f"{seconds(each.started_at)} {seconds(each.ended_at)} {each.ended_by} {each.failed}"
        for each in of_pod
    )
    return int.from_bytes(blake2b(ascii(facts).encode(), digest_size=8).digest(), signed=True)


def _copy_holds(
    connection: Connection, node: str, held: Iterable[Assignment], listed: Sequence[Device] = (), *, heard: bool = True
) -> int:
    """Unless the node's agent is `heard`, its last word does not bring back what has ended since."""
    by_pod: defaultdict[str, list[Assignment]] = defaultdict(list)
    for each in held:
        by_pod[each.pod_uid].append(each)
    if not by_pod:
        return 0
    heads = list(map(head_of, by_pod))
    stored = {row.pod_uid: row for row in connection.execute(_STORED, {"node": node, "heads": heads})}
    digests = {uid: _digest(of_pod) for uid, of_pod in by_pod.items()}
    due = [
        uid for uid, digest in digests.items() if digest is None or uid not in stored or stored[uid].digest != digest
    ]
    if not due:
        return 0
    assignments = [assignment for uid in due for assignment in by_pod[uid]]
    device_rows = NodeDeviceRows(connection, node)
    device_rows.adopt(_identified_devices(assignments, listed))
    known = rows.read(connection, [stored[uid].id for uid in due if uid in stored])
    entries, replaced, horizon = [], [], retention.horizon(connection)
    for record in build_records(node, assignments, listed, device_rows.row_ids):
        entry = Entry(record, digests[record.pod_uid])
        if row := stored.get(record.pod_uid):
            old = known[row.id]
            returns = old.ended_at and not record.ended_at
            # The archive's own guess is taken back, as the end of a lost node's hold is.
            new = merge_records(old.replace(outcome=Outcome.NODE_LOST) if returns and row.vanished else old, record)
            entry = Entry(new, entry.digest or row.digest)
            if entry == (old, row.digest, row.vanished) or (returns and not heard):
                continue
            replaced.append(row.id)
        elif seconds(record.ended_at) < horizon:  # A quiet node's history reaches further back than the archive may.
            continue
        entries.append(entry)
    rows.delete(connection, replaced)
    device_rows.add_missing(entry.record for entry in entries)
    rows.write(connection, entries, device_rows.row_ids)
    return len(entries)


def _identified_devices(assignments: Iterable[Assignment], listed: Iterable[Device]) -> Iterator[DeviceKey]:
    """Yields the devices to which the agent has given a hardware ID."""
    for assignment in assignments:
        for device in assignment.devices:
            if device.hardware_id:
                yield DeviceKey(DeviceFacts.of(assignment.resource, device), device.hardware_id)
    for row in listed:
        if row.hardware_id:
            yield DeviceKey(DeviceFacts.of(row.resource, row), row.hardware_id)


def _led_by_loss(connection: Connection, node: str, listed: Sequence[Change]) -> Sequence[Change]:
    """With an entry for the changes that left the history unseen, like the one that an agent writes."""
    if not listed:
        return listed
    first = listed[0]
    earlier = changes.c.node == node, changes.c.time <= seconds(first.time), changes.c.sequence < first.sequence
    latest = select(changes.c.sequence).where(*earlier).order_by(changes.c.time.desc(), changes.c.sequence.desc())
    last, dropped = connection.scalar(latest.limit(1)), first.sequence - (first.lost or 1)
    if last is None or dropped <= last:
        return listed
    lost = dropped - last
    message = f"{lost} changes left the node's history before they were archived, and are not listed"
    loss = Change(sequence=dropped, time=first.time, type=ChangeType.CHANGED, device="", message=message, lost=lost)
    return [loss, *listed]


def _copy_changes(connection: Connection, node: str, listed: Sequence[Change]) -> int:
    horizon = retention.horizon(connection) if listed else RUNNING
    new = {(time, change.sequence): change for change in listed if (time := seconds(change.time)) >= horizon}
    if not new:
        return 0
    recent = select(changes.c.time, changes.c.sequence).where(changes.c.node == node, changes.c.time >= min(new)[0])
    for time, sequence in connection.execute(recent):
        new.pop((time, sequence), None)
    stored = []
    for change in new.values():
        stored.append(dict(with_hardware_ids(node, change)) | {"node": node, "holders": json.dumps(change.holders)})
    rows.insert(connection, changes, list(map(_in_seconds, stored)))
    return len(new)
