"""The node loop, which is the only owner of the node's snapshot.

Each step takes the observers' current inputs, lets the ledger compute the next snapshot from them, and wakes the
subscribers. Other tasks only read the snapshot, and report what they have done with `tell`. A step never awaits, so all
parts of a snapshot describe the same instant. `run` ends when it is cancelled.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from devledger.agent.observers.node import Observers
from devledger.api.model import now
from devledger.api.unheld import UnheldUse
from devledger.cluster.kinds import PODS
from devledger.ledger.advance import HoldEvent, advance
from devledger.ledger.observations import Moment, News, Observations
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.process import wait_and_clear

log = logging.getLogger("devledger.agent.ledger")  # Log pipelines select binds and releases by this name.

_BATCH_SECONDS_PER_DEVICE = 0.002
_SETTLING_STEP_SECONDS = 1  # How often to step while the snapshot can change merely because time passes.


class NodeLoop:
    def __init__(self, observers: Observers, saved: NodeSnapshot) -> None:
        self.snapshot = saved
        self.started = asyncio.Event()
        """Set once the snapshot comes from live observations, and no longer only from the state file."""
        self._observers = observers
        self._subscribers: list[asyncio.Event] = []

    async def run(self) -> None:
        self._observers.allocations.read_checkpoint()
        while True:
            self.step()
            timeout = _SETTLING_STEP_SECONDS if self.snapshot.settling else None
            await wait_and_clear(self._observers.inbox.wakeup, timeout)

    def step(self) -> NodeSnapshot:
        """Brings the snapshot up to date and returns it. It stays the same object if there is nothing new."""
        observations = self._observers.observe(self.snapshot)
        if observations is None:
            return self.snapshot
        moment = Moment(now(), time.monotonic())
        if self.snapshot.is_due(observations) or not self.started.is_set():
            self._advance(observations, moment)
        for subscriber in self._subscribers:
            subscriber.set()
        return self.snapshot

    def _advance(self, observations: Observations, moment: Moment) -> None:
        before = self.snapshot
        after, events = advance(before, observations, moment)
        # The ledger does no I/O. It lists what it needs to know about the host, and runs again with the answers.
        while not observations.answers.cover(after.questions):
            questions = after.questions | observations.answers.asked
            observations = self._observers.add_answers(observations, questions, before)
            after, events = advance(before, observations, moment)

        self.snapshot = replace(after, seen=replace(observations, news=()))
        self.started.set()
        self._observers.follow_up(before, after)
        for event in events:
            _log_hold_event(event)
        if after.strangers is not before.strangers:
            _log_new_unheld_uses(before.strangers.shown, after.strangers.shown)

    def compute_batch_delay(self, base_seconds: float) -> float:
        """Returns how long a writer should batch changes. Writes cost more on a large node, so it batches longer."""
        return base_seconds + _BATCH_SECONDS_PER_DEVICE * len(self.snapshot.index.rows.merged)

    def tell(self, news: News) -> None:
        """Queues an event for the next step."""
        self._observers.inbox.tell(news)

    def catch_up(self) -> NodeSnapshot:
        """Reads the kubelet's checkpoint and steps at once, for a caller that must know of the latest allocation."""
        self._observers.allocations.read_checkpoint()
        return self.step()

    async def reconnect(self, seconds: float) -> None:
        """If the watch on pods is disconnected, retries it at once and waits at most `seconds` for the outcome."""
        await self._observers.watches[PODS].reconnect(seconds)

    @contextmanager
    def subscribe(self, event: asyncio.Event | None = None) -> Iterator[asyncio.Event]:
        """Gives an event that is set after each step. A caller that has other reasons to wake up can pass its own."""
        stepped = event or asyncio.Event()
        self._subscribers.append(stepped)
        try:
            yield stepped
        finally:
            self._subscribers.remove(stepped)

    async def snapshots(self) -> AsyncIterator[NodeSnapshot]:
        """Yields the current snapshot, and then each new one. A slow reader skips to the latest."""
        await self.started.wait()
        with self.subscribe() as stepped:
            while True:
                last_yielded = self.snapshot
                yield last_yielded
                while self.snapshot is last_yielded:
                    await wait_and_clear(stepped, None)

    async def until(self, condition: Callable[[NodeSnapshot], object], seconds: float) -> NodeSnapshot:
        """Waits at most `seconds` for a snapshot that meets the condition, and returns the latest one either way."""
        deadline = time.monotonic() + seconds
        with self.subscribe() as stepped:
            while not condition(self.snapshot) and time.monotonic() < deadline:
                await wait_and_clear(stepped, deadline - time.monotonic())
        return self.snapshot


def _log_hold_event(event: HoldEvent) -> None:
    assignment = event.hold.assignment
    ids = [device.id for device in assignment.devices]
    ids.extend(assignment.omitted_devices)
    is_release = event.what == "release"
    fields = {
        "event": event.what,
        "namespace": assignment.namespace,
        "pod": assignment.pod,
        "podUID": assignment.pod_uid,
        "container": assignment.container,
        "resource": assignment.resource,
        "devices": ids,
        "owner": assignment.owner,
        "outcome": assignment.outcome if is_release else None,
        "endedBy": assignment.ended_by if is_release else None,
    }
    log.info("%s %s/%s: %s", event.what, assignment.namespace, assignment.pod, ",".join(ids), extra={"fields": fields})


def _log_new_unheld_uses(before: Sequence[UnheldUse], after: Sequence[UnheldUse]) -> None:
    """No history keeps who a stranger was, so the log does."""
    known_keys = {use.key for use in before}
    for use in after:
        if use.key not in known_keys:
            log.warning("%s", use.description, extra={"fields": {"event": "unheldUse", **use.to_json()}})
