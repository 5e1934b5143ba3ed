"""The one owner of the node's snapshot. Everything else reads it, and tells the loop what it has seen or done.

A step never awaits, so each snapshot is of one instant. `run` ends when it is cancelled.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from devledger.agent.observers.node import Observers
from devledger.api.model import now
from devledger.cluster.kinds import PODS
from devledger.ledger.advance import HoldEvent, advance
from devledger.ledger.observations import Moment, News
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear

log = logging.getLogger("devledger.agent.ledger")  # Log pipelines select binds and releases by this name.

_LINGER_SECONDS_A_DEVICE = 0.002


class NodeLoop:
    def __init__(self, observers: Observers, saved: NodeSnapshot) -> None:
        self.snapshot = saved
        self.started = asyncio.Event()
        """Set once the snapshot shows the present, and not just what was saved."""
        self._observers = observers
        self._readers: list[asyncio.Event] = []

    async def run(self) -> None:
        self._observers.allocations.read_checkpoint()
        while True:
            self.step()
            await wait_and_clear(self._observers.inbox.stirred, 1 if self.snapshot.settling else None)

    def step(self) -> NodeSnapshot:
        before, observers = self.snapshot, self._observers
        if (seen := observers.look(before)) is None:
            return before
        moment = Moment(now(), time.monotonic())
        if before.is_due(seen) or not self.started.is_set():
            after, events = advance(before, seen, moment)
            while not seen.answers.cover(after.questions):
                seen = observers.answered(seen, after.questions | seen.answers.asked, before)
                after, events = advance(before, seen, moment)
            self.snapshot = replace(after, seen=replace(seen, news=()))
            self.started.set()
            observers.follow_up(before, after)
            for event in events:
                _announce(event)
        for reader in self._readers:
            reader.set()
        return self.snapshot

    def lingering(self, seconds: float) -> float:
        """How long a writer gathers news. A write costs by the device, so a large node gathers more for each."""
        return seconds + _LINGER_SECONDS_A_DEVICE * len(self.snapshot.index.rows.merged)

    def tell(self, news: News) -> None:
        self._observers.inbox.tell(news)

    def catch_up(self) -> NodeSnapshot:
        self._observers.allocations.read_checkpoint()
        return self.step()

    async def reconnect(self, seconds: float) -> None:
        await self._observers.watches[PODS].reconnect(seconds)

    @contextmanager
    def reading(self, event: asyncio.Event | None = None) -> Iterator[asyncio.Event]:
        """An event that is set after each step: a new one, or one that wakes the reader for other reasons too."""
        self._readers.append(stepped := event or asyncio.Event())
        try:
            yield stepped
        finally:
            self._readers.remove(stepped)

    async def snapshots(self) -> AsyncIterator[NodeSnapshot]:
        """The present one, and then each new one. A slow reader skips to the latest."""
        await self.started.wait()
        with self.reading() as stepped:
            while True:
                yield (last := self.snapshot)
                while self.snapshot is last:
                    await wait_and_clear(stepped, None)

    async def until(self, condition: Callable[[NodeSnapshot], object], seconds: float) -> NodeSnapshot:
        deadline = time.monotonic() + seconds
        with self.reading() as stepped:
            while not condition(self.snapshot) and time.monotonic() < deadline:
                await wait_and_clear(stepped, deadline - time.monotonic())
        return self.snapshot


def _announce(event: HoldEvent) -> None:
    assignment = event.hold.assignment
    ids = [*(device.id for device in assignment.devices), *assignment.omitted_devices]
    fields = {
        "event": event.what,
        "namespace": assignment.namespace,
        "pod": assignment.pod,
        "podUID": assignment.pod_uid,
        "container": assignment.container,
        "resource": assignment.resource,
        "devices": ids,
        "owner": assignment.owner,
        "outcome": assignment.outcome if event.what == "release" else None,
        "endedBy": assignment.ended_by if event.what == "release" else None,
    }
    log.info("%s %s/%s: %s", event.what, assignment.namespace, assignment.pod, ",".join(ids), extra={"fields": fields})
