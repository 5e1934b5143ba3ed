"""Appends ended holds and hardware changes to the node's DeviceHistory, and recreates it if it is deleted.

Entries are batched, normally into one write for each `--history-period`. A write comes earlier when waiting could lose
something, because the inventory shows only the newest ended holds and changes.

Each version of the history that somebody else wrote is compared with the agent's own copy. If it has been set back, as
by a restore from a backup, what it lacks is written again. `run` ends when it is cancelled.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Sequence
from datetime import datetime

from devledger.agent.history_copy import HistoryCopy
from devledger.agent.loop import NodeLoop
from devledger.agent.observers.node import Observers
from devledger.agent.settings import AgentSettings
from devledger.api import limits
from devledger.api.kinds import DeviceHistory, Outage, PastHold
from devledger.api.model import Json, Metadata, now
from devledger.api.status import Assignment, Change, drop_transient
from devledger.cluster.client import Client
from devledger.cluster.kinds import HISTORIES
from devledger.cluster.retry import retry_until_done
from devledger.cluster.watch import Cache, Watch
from devledger.history.buffer import count_for_one_write, identify_hold, with_changes, with_holds, with_outages
from devledger.history.label_keys import with_copied_labels
from devledger.history.rollback import repair_without_copy, undo_rollback, was_rolled_back
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Recorded
from devledger.ledger.shown import select_newest_ended
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear

log = logging.getLogger(__name__)

# The time between writes while more changes are queued than the inventory shows. A restart would lose those.
_OVERFLOW_PERIOD_SECONDS = 5
_IMMEDIATELY = 0


def _has_holds_at_risk(ledger: Ledger) -> bool:
    """Whether an ended hold is, or is about to be, in neither the inventory nor the history."""
    unrecorded = {hold.order for hold in ledger.unrecorded}
    not_in_inventory = unrecorded.difference(hold.order for hold in select_newest_ended(ledger.ended))
    return bool(not_in_inventory) or len(unrecorded) >= limits.ENDED_ASSIGNMENTS // 2


def _list_recorded(ledger: Ledger) -> list[Assignment]:
    return [hold.assignment for hold in ledger.ended if hold.in_history and hold.has_devices]


def _get_entries(history: DeviceHistory) -> tuple[object, ...]:
    """Returns the parts of a history whose change is worth a write."""
    return history.holds, history.changes, history.cordon_log, history.outages, history.sequence


def _identify_version(history: Json) -> str:
    return f"{history['metadata']['uid']}/{history['metadata']['resourceVersion']}"


class HistoryWriter:
    def __init__(self, client: Client, loop: NodeLoop, observers: Observers, options: AgentSettings) -> None:
        self._client = client
        self._loop = loop
        self._observers = observers
        self._options = options
        self._node_name = options.node_name
        self._started_at = now()
        self._published_changes: Sequence[Change] = ()
        """The changes that the inventory shows."""
        self._queued_changes: list[Change] = []
        """The published changes that are not in the history yet."""
        self._queued_outages: Sequence[Outage] = ()
        self._outages_recorded = asyncio.Event()
        self._started_without_state = loop.snapshot.ledger.complete_since is None
        self._copy = HistoryCopy(options.state_dir, self._node_name)
        self._copied_version: str | None = None
        """The version of the history that `_copy` has. It is None until this process has read or written one."""
        self._holds_added_at = -math.inf
        self._changes_added_at = -math.inf
        self._wakeup = asyncio.Event()
        # The watch only has to tell whether the history exists and has changed, so its cache keeps only the version.
        self._existing: Cache[str] = Cache(_identify_version, lambda *_: self._wakeup.set())
        self._watch = Watch(
            client,
            HISTORIES,
            self._existing,
            idle_timeout=options.watch_timeout,
            fields=f"metadata.name={self._node_name}",
            on_listed=self._wakeup.set,
        )

    def queue_published_changes(self, published: Sequence[Change]) -> None:
        """Queues the changes that are new in the inventory.

        Only a published change is final. A restarted agent would detect any other again, and record it twice.
        """
        published = drop_transient(published)
        already_seen = {(change.time, change.sequence) for change in self._published_changes}
        for change in published:
            if (change.time, change.sequence) not in already_seen:
                self._queued_changes.append(change)
        del self._queued_changes[: -limits.UNHANDLED_CHANGES]
        self._published_changes = published
        self._wakeup.set()

    async def record_outages(self, outages: Sequence[Outage]) -> None:
        """Returns once the history has these outages. Only one task may call this."""
        if outages:
            self._queued_outages = outages
            self._outages_recorded.clear()
            self._wakeup.set()
            await self._outages_recorded.wait()

    async def run(self) -> None:
        self._copy.load()
        await self._loop.started.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            with self._loop.subscribe(self._wakeup):
                while True:
                    await self._wait_until_due()
                    await retry_until_done("writing the node's history")(self._write)

    async def _wait_until_due(self) -> None:
        while True:
            seconds_left = min(self._compute_due_times(), default=math.inf) - time.monotonic()
            if seconds_left <= 0:
                return
            await wait_and_clear(self._wakeup, seconds_left)

    def _compute_due_times(self) -> Iterator[float]:
        """Yields, for each reason to write, the monotonic time at which the write is due."""
        ledger = self._loop.snapshot.ledger
        period = self._options.history_period
        if self._is_history_missing() or len(self._queued_changes) >= limits.HISTORY_CHANGES // 2:
            yield _IMMEDIATELY
        if self._has_unseen_version() or self._queued_outages:
            yield _IMMEDIATELY
        if ledger.unrecorded:
            yield _IMMEDIATELY if _has_holds_at_risk(ledger) else self._holds_added_at + period
        if self._queued_changes:
            yield self._changes_added_at + period
        if len(self._queued_changes) > limits.CHANGES:
            yield self._changes_added_at + _OVERFLOW_PERIOD_SECONDS

    def _is_history_missing(self) -> bool:
        """Whether the node needs a history and has none.

        Even an empty history is useful, since it tells since when nothing has run. A node without resources needs none.
        """
        snapshot = self._loop.snapshot
        index = snapshot.index
        is_needed = index.offers.resources or index.plugins or index.drivers or snapshot.ledger.ended
        return bool(is_needed) and self._watch.synced.is_set() and not self._existing.items

    def _has_unseen_version(self) -> bool:
        version = self._existing.items.get(self._node_name)
        return version is not None and version != self._copied_version

    def _find_join_time(self, ledger: Ledger) -> datetime | None:
        """Returns when the Node was created, unless the ledger goes further back, to an earlier Node of this name."""
        node = self._observers.node
        if node is None or node.created_at is None:
            return None
        times = [hold.assignment.started_at for hold in (*ledger.ended, *ledger.live.values())]
        if ledger.complete_since:
            times.append(ledger.complete_since)
        return node.created_at if min(times, default=node.created_at) >= node.created_at else None

    def _iter_holds_ended_before_start(self, ledger: Ledger) -> Iterator[Assignment]:
        """Yields the unrecorded holds that may have ended before this process started, and so have older labels."""
        for hold in ledger.unrecorded:
            assignment = hold.assignment
            if assignment.end_estimated or (assignment.ended_at and assignment.ended_at <= self._started_at):
                yield assignment

    def _repair_if_rolled_back(self, stored: DeviceHistory, ledger: Ledger) -> DeviceHistory:
        last_seen = self._copy.parse()
        if last_seen is None:
            # An agent that has lost its state too knows nothing of the time before its own start.
            unknown_until = ledger.complete_since if self._started_without_state else ledger.forgotten_until
            return repair_without_copy(stored, _list_recorded(ledger), unknown_until)
        if not was_rolled_back(stored, last_seen):
            return stored
        log.warning("the node's history was set back, as by a restore from a backup; writing the later entries again")
        return undo_rollback(stored, last_seen, (hold.assignment for hold in ledger.live.values()))

    def _rebuild_history(self, ledger: Ledger) -> DeviceHistory:
        """Builds the node's first history, or replaces a deleted one with the holds that the ledger still has.

        The sequence numbers of a deleted history continue.
        """
        last_seen = self._copy.parse()
        if last_seen is None:
            last_seen = DeviceHistory(metadata=Metadata(), node_joined_at=self._find_join_time(ledger))
        sequence_by_hold = {identify_hold(hold): hold.sequence for hold in last_seen.holds}

        remembered = _list_recorded(ledger)
        numbered_holds = []
        for assignment in remembered:
            sequence = sequence_by_hold.get(identify_hold(assignment))
            if sequence:
                numbered_holds.append(PastHold(**dict(assignment), sequence=sequence))

        history = DeviceHistory(
            metadata=Metadata(name=self._node_name),
            holds=numbered_holds,
            sequence=last_seen.sequence,
            complete_since=ledger.complete_since,
            cordon_log=last_seen.cordon_log,
            outages=last_seen.outages,
            node_joined_at=last_seen.node_joined_at,
            copied_labels=last_seen.copied_labels,
            labels_added_after=last_seen.labels_added_after,
        )
        recorded_changes = self._published_changes
        if self._queued_changes:
            recorded_changes = recorded_changes[: -len(self._queued_changes)]
        return with_changes(with_holds(history, remembered), recorded_changes)

    async def _write(self) -> None:
        """Adds one batch of holds and changes to the history."""
        watched_version = self._existing.items.get(self._node_name)
        stored = await self._client.get(HISTORIES, self._node_name)
        ledger = self._loop.snapshot.ledger
        hold_count, change_count = count_for_one_write(
            [hold.assignment for hold in ledger.unrecorded], self._queued_changes
        )
        new_holds = ledger.unrecorded[:hold_count]
        new_changes = self._queued_changes[:change_count]
        new_outages = self._queued_outages

        before = DeviceHistory.model_validate(stored) if stored else self._rebuild_history(ledger)
        after = before
        if stored and _identify_version(stored) != self._copied_version:
            after = self._repair_if_rolled_back(before, ledger)
        after = with_copied_labels(after, self._options.copy_label, self._iter_holds_ended_before_start(ledger))
        after = with_holds(after, (hold.assignment for hold in new_holds), ledger.lost_until)
        after = with_changes(after, new_changes)
        after = with_outages(after, new_outages)
        if stored is None:
            stored = await self._client.create(HISTORIES, after.to_json())
        elif _get_entries(after) != _get_entries(before):
            stored = await self._client.replace(HISTORIES, stored | after.to_json() | {"metadata": stored["metadata"]})

        if after.holds != before.holds:
            self._holds_added_at = time.monotonic()
        if after.changes != before.changes:
            self._changes_added_at = time.monotonic()
        self._copied_version = _identify_version(stored)
        if self._existing.items.get(self._node_name) == watched_version:  # Otherwise the watch may be ahead.
            self._existing.put(self._node_name, stored)
        self._queued_changes = [change for change in self._queued_changes if change not in new_changes]
        if new_outages:
            self._queued_outages = ()
            self._outages_recorded.set()
        await self._copy.save(after.replace(metadata=Metadata(name=self._node_name)))
        await self._mark_recorded({hold.order: hold.assignment for hold in new_holds})

    async def _mark_recorded(self, written: dict[int, Assignment]) -> None:
        """Tells the ledger what was written, and waits until the snapshot shows it, so that it is not written again."""
        self._loop.tell(Recorded(written))

        def shows_write(snapshot: NodeSnapshot) -> bool:
            return not any(written.get(hold.order) is hold.assignment for hold in snapshot.ledger.unrecorded)

        await self._loop.until(shows_write, math.inf)
