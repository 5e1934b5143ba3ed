"""Merges the copies of one node's history and inventory that a user has saved at different times.

The later fact wins. kubectl does not write down when it saved a file, and the order of the files means nothing, so the
copies are ordered by the times in them and by their resource versions.

A pod that runs in one copy gets the end that some copy has recorded. If none has, it gets an estimated end at the time
when it was last seen running. For a pod in the latest copy that is the latest time in all the files, so an answer is
the same on whichever day it is asked for.

Many copies of a busy node are too large to unpack at once. So they are unpacked one after another, and a pod is handed
over as *settled* as soon as no copy that is left has it.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from devledger.api.kinds import DeviceHistory, DeviceInventory, PastHold
from devledger.api.packed import Packed
from devledger.api.reasons import ConditionType
from devledger.api.status import Assignment, Change, Device, InventoryStatus
from devledger.history import outcomes
from devledger.history.buffer import complete_since, identify_hold
from devledger.history.errors import coverage_of_unreported_end
from devledger.history.outcomes import Outcome
from devledger.history.stored import DeviceFacts

SavedT = TypeVar("SavedT", DeviceHistory, DeviceInventory)
SettledHoldsHandler = Callable[[Sequence[Assignment], Sequence[Device]], None]
"""Takes all versions of some pods' holds, oldest first, and the devices of the node's latest inventory."""

_NO_TIME = datetime.min.replace(tzinfo=UTC)


@dataclass
class Snapshot:
    """The objects that were saved together, by one run of kubectl."""

    history_nodes: set[str] = field(default_factory=set)
    inventory_nodes: set[str] = field(default_factory=set)
    time: datetime = _NO_TIME
    """The latest time in any of the objects. They were saved then or later."""

    @property
    def has_histories(self) -> bool:
        return bool(self.history_nodes)

    @property
    def has_inventories(self) -> bool:
        return bool(self.inventory_nodes)

    def contains(self, saved: DeviceHistory | DeviceInventory) -> bool:
        return saved.metadata.name in self._get_nodes_of_kind(saved)

    def add(self, saved: DeviceHistory | DeviceInventory) -> None:
        self._get_nodes_of_kind(saved).add(saved.metadata.name)
        for time in _iter_times(saved):
            self.note_time(time)

    def note_time(self, time: datetime | None) -> None:
        if time and time > self.time:
            self.time = time

    def supersedes(self, other: "Snapshot") -> bool:
        """Returns whether this is a later copy of the other's objects, and not one of other nodes or another kind."""
        if self.time <= other.time:
            return False
        shares_history = not self.history_nodes.isdisjoint(other.history_nodes)
        shares_inventory = not self.inventory_nodes.isdisjoint(other.inventory_nodes)
        return shares_history or shares_inventory

    def _get_nodes_of_kind(self, saved: DeviceHistory | DeviceInventory) -> set[str]:
        return self.history_nodes if isinstance(saved, DeviceHistory) else self.inventory_nodes


def _iter_times(saved: DeviceHistory | DeviceInventory) -> Iterator[datetime | None]:
    holds: Sequence[Assignment]
    yield saved.metadata.creation_timestamp
    if isinstance(saved, DeviceHistory):
        holds, changes = saved.holds, saved.changes
        yield saved.complete_since
        yield saved.node_gone_at
        for event in saved.cordon_log:
            yield event.time
    else:
        holds, changes = saved.status.assignments, saved.status.changes
        for condition in saved.status.conditions:
            yield condition.last_transition_time
    for hold in holds:
        yield hold.ended_at or hold.started_at
        for entry in hold.activity:
            yield entry.counted_until
    for change in changes:
        yield change.time


def find_saved_at(snapshots: Iterable[Snapshot]) -> datetime | None:
    """Returns the latest time in any of the snapshots, or None if they have no time at all."""
    return max((snapshot.time for snapshot in snapshots if snapshot.time != _NO_TIME), default=None)


class _Copy(Generic[SavedT]):
    """One saved object, packed to save memory."""

    def __init__(self, saved: SavedT, snapshot: Snapshot) -> None:
        self._packed: Packed[SavedT] = Packed(type(saved), [saved])
        self.snapshot = snapshot
        resource_version = saved.metadata.resource_version or ""
        # Resource versions are numbers of any length, so a longer one is a later one.
        self.version = (saved.metadata.creation_timestamp or _NO_TIME, len(resource_version), resource_version)

    def unpack(self) -> SavedT:
        (saved,) = self._packed
        return saved


def _sort_oldest_first(copies: Sequence[_Copy[SavedT]]) -> list[_Copy[SavedT]]:
    """Times are preferred, because resource versions go back when etcd is restored.

    But an inventory forgets a deleted pod with its times, so only a snapshot with histories has a reliable time.
    """
    if all(copy.snapshot.has_histories for copy in copies):
        return sorted(copies, key=lambda copy: (copy.snapshot.time, copy.version))
    return sorted(copies, key=lambda copy: (copy.version, copy.snapshot.time))


class MergedNode(NamedTuple):
    histories: list[DeviceHistory]
    """The copies of the history, oldest first, without the holds that were handed over as settled."""
    inventory: DeviceInventory | None = None
    """The latest inventory, with the assignments and changes of the earlier ones added."""
    present_inventory: DeviceInventory | None = None
    """The latest inventory without the pods that have ended since. None if a later snapshot does not have the node."""
    holds_cut_at: datetime | None = None
    """The end that was given to the holds which still ran in the latest copy, if there were any."""


@dataclass
class NodeCopies:
    """Every saved copy of one node's history and inventory."""

    _histories: list[_Copy[DeviceHistory]] = field(default_factory=list)
    _inventories: list[_Copy[DeviceInventory]] = field(default_factory=list)
    _unread_holds_by_pod: Counter[str] = field(default_factory=Counter)
    _unsettled_pods: set[str] = field(default_factory=set)
    """The UIDs of the pods that must stay until all copies have been unpacked."""

    def add(self, saved: DeviceHistory | DeviceInventory, snapshot: Snapshot) -> None:
        if isinstance(saved, DeviceHistory):
            self._histories.append(_Copy(saved, snapshot))
            self._unread_holds_by_pod.update(hold.pod_uid for hold in saved.holds)
        else:
            self._inventories.append(_Copy(saved, snapshot))
            self._unsettled_pods.update(assignment.pod_uid for assignment in saved.status.assignments)

    def merge(
        self, snapshots: Sequence[Snapshot], handle_settled: SettledHoldsHandler, until: datetime | None
    ) -> MergedNode:
        """Can be called once. `snapshots` are those of all files, including the ones that do not have this node.

        `until` is the end of the period that is asked about. A pod that was seen running after it needs no estimate.
        """
        if not self._inventories:
            return MergedNode(self._unpack_histories(handle_settled, rows=()))

        copies = _sort_oldest_first(self._inventories)
        latest = copies[-1].unpack()
        histories = self._unpack_histories(handle_settled, latest.status.devices)
        recorded = {}
        for history in histories:
            for hold in history.holds:
                recorded[identify_hold(hold)] = hold

        node = latest.metadata.name
        is_outdated = any(
            snapshot.supersedes(copies[-1].snapshot) and node not in snapshot.inventory_nodes for snapshot in snapshots
        )
        assignment_by_key: dict[tuple[object, ...], Assignment] = {}
        change_by_key: dict[tuple[datetime, int], Change] = {}
        lost_at_by_pod = _find_lost_pods(recorded.values())
        holds_cut_at = None
        for copy in copies:
            inventory = copy.unpack()
            is_present = copy is copies[-1] and not is_outdated
            saved_at = find_saved_at(snapshots) if is_present else None
            last_seen = _find_last_seen(inventory.status, saved_at or copy.snapshot.time)
            outlasts_period = is_present and until is not None and until <= last_seen
            uncontradicted = _drop_contradicted(inventory.status, recorded, lost_at_by_pod)
            for assignment in uncontradicted:
                if assignment.ended_at is None and not outlasts_period:
                    assignment = _end_when_last_seen(assignment, last_seen)
                    holds_cut_at = last_seen if is_present else None
                assignment_by_key[identify_hold(assignment)] = assignment
            for change in inventory.status.changes:
                change_by_key[change.time, change.sequence] = change

        # After the loop, `uncontradicted` has the assignments of the latest copy.
        status = latest.status
        merged = status.replace(assignments=list(assignment_by_key.values()), changes=list(change_by_key.values()))
        present = None if is_outdated else latest.replace(status=status.replace(assignments=uncontradicted))
        return MergedNode(histories, latest.replace(status=merged), present, holds_cut_at)

    def _unpack_histories(self, handle_settled: SettledHoldsHandler, rows: Sequence[Device]) -> list[DeviceHistory]:
        """Returns the copies, oldest first. The last one has all the holds that were not settled."""
        histories = []
        versions_by_pod: defaultdict[str, list[PastHold]] = defaultdict(list)
        seen_devices: set[tuple[DeviceFacts, str]] = set()
        for copy in _sort_oldest_first(self._histories):
            history = copy.unpack()
            histories.append(_reduce_to_period(history))
            self._unsettled_pods.update(hold.pod_uid for hold in histories[-1].holds)
            for hold in history.holds:
                self._unread_holds_by_pod[hold.pod_uid] -= 1
                if _matters_for_hardware_ids(hold, seen_devices):
                    self._unsettled_pods.add(hold.pod_uid)
                if hold not in versions_by_pod[hold.pod_uid]:
                    versions_by_pod[hold.pod_uid].append(hold)

            settled: list[PastHold] = []
            for pod_uid in list(versions_by_pod):
                if not self._unread_holds_by_pod[pod_uid] and pod_uid not in self._unsettled_pods:
                    settled += versions_by_pod.pop(pod_uid)
            handle_settled(settled, rows)

        if histories:
            unsettled = list(chain.from_iterable(versions_by_pod.values()))
            histories[-1] = histories[-1].replace(holds=unsettled)
        return histories


def _reduce_to_period(history: DeviceHistory) -> DeviceHistory:
    """Returns the history with only the hold that ended last, which tells up to when the copy is complete."""
    last_holds = heapq.nlargest(1, history.holds, key=lambda hold: hold.ended_at or _NO_TIME)
    return history.replace(holds=last_holds, complete_since=complete_since(history))


def _matters_for_hardware_ids(hold: PastHold, seen_devices: set[tuple[DeviceFacts, str]]) -> bool:
    """Returns whether the hold lacks a hardware ID, or is the first to show one. It adds its devices to those seen.

    A missing hardware ID is inferred from such holds, so they must all reach the tier together.
    """
    matters = False
    for device in hold.devices:
        facts = DeviceFacts.of(hold.resource, device)
        if not device.hardware_id:
            matters = True
        elif (facts, device.hardware_id) not in seen_devices:
            seen_devices.add((facts, device.hardware_id))
            matters = True
    return matters


def _find_lost_pods(holds: Iterable[PastHold]) -> dict[str, datetime]:
    """Returns the UIDs of the pods that were lost with the node, each with the node's last sign of life."""
    lost_at_by_pod = {}
    for hold in holds:
        if hold.outcome == Outcome.NODE_LOST and hold.ended_at:
            lost_at_by_pod[hold.pod_uid] = hold.ended_at
    return lost_at_by_pod


def _drop_contradicted(
    status: InventoryStatus, recorded: Mapping[tuple[object, ...], PastHold], lost_at_by_pod: Mapping[str, datetime]
) -> list[Assignment]:
    """Returns the inventory's assignments, without the running ones that a history knows to have ended since."""
    assignments = []
    for assignment in status.assignments:
        if assignment.ended_at:
            is_contradicted = False
        elif assignment.pod_uid in lost_at_by_pod:
            is_contradicted = not _has_returned_since(status, lost_at_by_pod[assignment.pod_uid])
        else:
            is_contradicted = identify_hold(assignment) in recorded
        if not is_contradicted:
            assignments.append(assignment)
    return assignments


def _has_returned_since(status: InventoryStatus, lost_at: datetime) -> bool:
    """A lost node's inventory stops being ready, so one that became ready after the loss is the later fact."""
    ready = status.condition(ConditionType.READY)
    if ready is None or ready.status != "True" or ready.last_transition_time is None:
        return False
    return ready.last_transition_time > lost_at


def _find_last_seen(status: InventoryStatus, saved_at: datetime) -> datetime:
    """Returns the last time at which the inventory's running holds are known to have run."""
    ready = status.condition(ConditionType.READY)
    if ready and status.unready_reason and ready.last_transition_time:
        return ready.last_transition_time  # The inventory may not have been written since.
    return saved_at


def _end_when_last_seen(assignment: Assignment, last_seen: datetime) -> Assignment:
    ended_at = max(last_seen, assignment.started_at)
    kernel_log = coverage_of_unreported_end(assignment)
    return assignment.replace(
        ended_at=ended_at, end_estimated=True, kernel_log=kernel_log, **outcomes.UNKNOWN._asdict()
    )
