"""Adds ended holds and changes to the node's DeviceHistory, and makes it anew if it is deleted.

`run` ends when it is cancelled.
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
from devledger.api.status import Change
from devledger.cluster.client import Client
from devledger.cluster.kinds import HISTORIES
from devledger.cluster.retry import retry_until_done
from devledger.cluster.watch import Cache, Watch
from devledger.history.buffer import extended, key_of, one_step, with_changes
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Recorded
from devledger.ledger.shown import newest_ended
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear

_CHANGES_SECONDS = 5  # For changes that a restart would no longer find in the inventory.


def _is_pressing(ledger: Ledger) -> bool:
    """Whether an ended hold is, or is about to be, in neither the inventory nor the history."""
    unrecorded = {hold.order for hold in ledger.unrecorded}
    unshown = unrecorded.difference(hold.order for hold in newest_ended(ledger.ended))
    return bool(unshown) or len(unrecorded) >= limits.ENDED_ASSIGNMENTS // 2


class HistoryWriter:
    def __init__(self, client: Client, loop: NodeLoop, options: AgentSettings) -> None:
        self._client = client
        self._loop = loop
        self._options = options
        self._name = options.node_name
        self._published: Sequence[Change] = ()
        self._changes: list[Change] = []
        """Those that the history has yet to get."""
        self._sequences: dict[object, int | None] = {}
        self._holds_added_at = self._changes_added_at = -math.inf
        self._stirred = stirred = asyncio.Event()
        self._stored: Cache[str] = Cache(lambda obj: obj["metadata"]["uid"], lambda *_: stirred.set())
        silence, own = options.watch_timeout, f"metadata.name={self._name}"
        self._watch = Watch(client, HISTORIES, self._stored, silence=silence, fields=own, on_listed=stirred.set)

    def note(self, published: Sequence[Change]) -> None:
        """Only what the inventory has is final. After a restart, the agent would find any other change again."""
        known = {(change.time, change.sequence) for change in self._published}
        self._changes += (change for change in published if (change.time, change.sequence) not in known)
        del self._changes[: -limits.UNHANDLED_CHANGES]
        self._published = published
        self._stirred.set()

    def _is_lacking(self) -> bool:
        """Even an empty history tells something: since when nothing has run. A node without resources needs none."""
        node = self._loop.snapshot
        needed = node.index.offers.resources or node.index.plugins or node.ledger.ended
        return bool(needed) and self._watch.synced.is_set() and not self._stored.items

    def _due_times(self) -> Iterator[float]:
        """For each reason to write, the clock's reading from which it holds."""
        ledger, period = self._loop.snapshot.ledger, self._options.history_period
        if self._is_lacking() or len(self._changes) >= limits.HISTORY_CHANGES // 2:
            yield 0
        if ledger.unrecorded:
            yield 0 if _is_pressing(ledger) else self._holds_added_at + period
        if self._changes:
            yield self._changes_added_at + period
        if len(self._changes) > limits.CHANGES:
            yield self._changes_added_at + _CHANGES_SECONDS

    async def run(self) -> None:
        await self._loop.started.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            with self._loop.reading(self._stirred):
                while True:
                    while (left := min(self._due_times(), default=math.inf) - time.monotonic()) > 0:
                        await wait_and_clear(self._stirred, left)
                    await retry_until_done("writing the node's history")(self._record)

    def _rebuilt(self, ledger: Ledger) -> DeviceHistory:
        """What a deleted history had, as far as the agent remembers it. The sequence goes on."""
        remembered = [hold.assignment for hold in ledger.ended if hold.in_history and hold.has_devices]
        numbered = (PastHold(**dict(each), sequence=self._sequences.get(key_of(each))) for each in remembered)
        history = DeviceHistory(
            metadata=Metadata(name=self._name),
            holds=[each for each in numbered if each.sequence],
            sequence=max(filter(None, self._sequences.values()), default=None),
            complete_since=ledger.complete_since,
        )
        return with_changes(extended(history, remembered), self._published[: -len(self._changes) or None])

    async def _record(self) -> None:
        stored = await self._client.get(HISTORIES, self._name)
        ledger = self._loop.snapshot.ledger
        holds, changes = one_step([hold.assignment for hold in ledger.unrecorded], self._changes)
        ended, changed = ledger.unrecorded[:holds], self._changes[:changes]
        before = DeviceHistory.model_validate(stored) if stored else self._rebuilt(ledger)
        after = with_changes(extended(before, (hold.assignment for hold in ended), ledger.lost_until), changed)
        after = after.replace(copied_labels=self._options.copy_label)
        if stored is None:
            stored = await self._client.create(HISTORIES, after.to_json())
        elif (after.holds, after.changes) != (before.holds, before.changes):
            await self._client.replace(HISTORIES, stored | after.to_json() | {"metadata": stored["metadata"]})
        if after.holds != before.holds:
            self._holds_added_at = time.monotonic()
        if after.changes != before.changes:
            self._changes_added_at = time.monotonic()
        self._sequences = {key_of(hold): hold.sequence for hold in after.holds}
        self._stored.put(self._name, stored)
        self._changes = [change for change in self._changes if change not in changed]
        written = {hold.order: hold.assignment for hold in ended}
        self._loop.tell(Recorded(written))

        def is_noted(node: NodeSnapshot) -> bool:
            return not any(written.get(hold.order) is hold.assignment for hold in node.ledger.unrecorded)

        await self._loop.until(is_noted, math.inf)
