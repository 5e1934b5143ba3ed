"""Appends ended holds and hardware changes to the node's DeviceHistory, and recreates it if it is deleted.

Entries are batched, normally into one write for each `--history-period`. A write comes earlier when waiting could lose
something, because the inventory shows only the newest ended holds and changes. `run` ends when it is cancelled.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence

from devledger.agent.loop import NodeLoop
from devledger.agent.settings import AgentSettings
from devledger.api import limits
from devledger.api.kinds import DeviceHistory, PastHold
from devledger.api.model import Metadata
from devledger.api.status import Assignment, Change
from devledger.cluster.client import Client
from devledger.cluster.kinds import HISTORIES
from devledger.cluster.retry import retry_until_done
from devledger.cluster.watch import Cache, Watch
from devledger.history.buffer import count_for_one_write, identify_hold, with_changes, with_holds
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Recorded
from devledger.ledger.shown import select_newest_ended
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear

# The time between writes while more changes are queued than the inventory shows. A restart would lose those.
_OVERFLOW_PERIOD_SECONDS = 5
_IMMEDIATELY = 0


def _has_holds_at_risk(ledger: Ledger) -> bool:
    """Whether an ended hold is, or is about to be, in neither the inventory nor the history."""
    unrecorded = {hold.order for hold in ledger.unrecorded}
    not_in_inventory = unrecorded.difference(hold.order for hold in select_newest_ended(ledger.ended))
    return bool(not_in_inventory) or len(unrecorded) >= limits.ENDED_ASSIGNMENTS // 2


class HistoryWriter:
    def __init__(self, client: Client, loop: NodeLoop, options: AgentSettings) -> None:
        self._client = client
        self._loop = loop
        self._options = options
        self._node_name = options.node_name
        self._published_changes: Sequence[Change] = ()
        """The changes that the inventory shows."""
        self._queued_changes: list[Change] = []
        """The published changes that are not in the history yet."""
        self._sequence_by_hold: dict[object, int | None] = {}
        """The sequence numbers in the last written history, which a recreated history must repeat."""
        self._holds_added_at = -math.inf
        self._changes_added_at = -math.inf
        self._wakeup = asyncio.Event()
        # The watch only has to tell whether the history exists, so its cache keeps nothing but the UID.
        self._existing: Cache[str] = Cache(lambda obj: obj["metadata"]["uid"], lambda *_: self._wakeup.set())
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
        already_seen = {(change.time, change.sequence) for change in self._published_changes}
        for change in published:
            if (change.time, change.sequence) not in already_seen:
                self._queued_changes.append(change)
        del self._queued_changes[: -limits.UNHANDLED_CHANGES]
        self._published_changes = published
        self._wakeup.set()

    async def run(self) -> None:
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
        is_needed = snapshot.index.offers.resources or snapshot.index.plugins or snapshot.ledger.ended
        return bool(is_needed) and self._watch.synced.is_set() and not self._existing.items

    def _rebuild_history(self, ledger: Ledger) -> DeviceHistory:
        """Rebuilds as much of a deleted history as the agent remembers. Its sequence numbers continue."""
        remembered = [hold.assignment for hold in ledger.ended if hold.in_history and hold.has_devices]
        numbered_holds = []
        for assignment in remembered:
            sequence = self._sequence_by_hold.get(identify_hold(assignment))
            if sequence:
                numbered_holds.append(PastHold(**dict(assignment), sequence=sequence))

        used_sequences = [sequence for sequence in self._sequence_by_hold.values() if sequence]
        history = DeviceHistory(
            metadata=Metadata(name=self._node_name),
            holds=numbered_holds,
            sequence=max(used_sequences, default=None),
            complete_since=ledger.complete_since,
        )
        recorded_changes = self._published_changes
        if self._queued_changes:
            recorded_changes = recorded_changes[: -len(self._queued_changes)]
        return with_changes(with_holds(history, remembered), recorded_changes)

    async def _write(self) -> None:
        """Adds one batch of holds and changes to the history."""
        stored = await self._client.get(HISTORIES, self._node_name)
        ledger = self._loop.snapshot.ledger
        hold_count, change_count = count_for_one_write(
            [hold.assignment for hold in ledger.unrecorded], self._queued_changes
        )
        new_holds = ledger.unrecorded[:hold_count]
        new_changes = self._queued_changes[:change_count]

        before = DeviceHistory.model_validate(stored) if stored else self._rebuild_history(ledger)
        after = with_holds(before, (hold.assignment for hold in new_holds), ledger.lost_until)
        after = with_changes(after, new_changes)
        after = after.replace(copied_labels=self._options.copy_label)
        if stored is None:
            stored = await self._client.create(HISTORIES, after.to_json())
        elif (after.holds, after.changes) != (before.holds, before.changes):
            await self._client.replace(HISTORIES, stored | after.to_json() | {"metadata": stored["metadata"]})

        if after.holds != before.holds:
            self._holds_added_at = time.monotonic()
        if after.changes != before.changes:
            self._changes_added_at = time.monotonic()
        self._sequence_by_hold = {identify_hold(hold): hold.sequence for hold in after.holds}
        self._existing.put(self._node_name, stored)
        self._queued_changes = [change for change in self._queued_changes if change not in new_changes]
        await self._mark_recorded({hold.order: hold.assignment for hold in new_holds})

    async def _mark_recorded(self, written: dict[int, Assignment]) -> None:
        """Tells the ledger what was written, and waits until the snapshot shows it, so that it is not written again."""
        self._loop.tell(Recorded(written))

        def shows_write(snapshot: NodeSnapshot) -> bool:
            return not any(written.get(hold.order) is hold.assignment for hold in snapshot.ledger.unrecorded)

        await self._loop.until(shows_write, math.inf)
