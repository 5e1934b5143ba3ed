"""Finds out which pods have run on the node while no agent watched: before a start, or while the API server was away.

A list of pods lacks those that have been deleted. But the API server keeps recent events, so the agent also watches the
pods from the resourceVersion at which the last watch stopped. The pods that this replay shows to have come and gone are
handed to the ledger, like any other deleted pod. ledger/outages.py then decides what is still missing. After a routine
restart that is nothing.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from devledger.agent import history_copy
from devledger.agent.loop import NodeLoop
from devledger.agent.observers.inbox import Inbox
from devledger.agent.observers.jobs import JobObserver
from devledger.agent.observers.node import Observers
from devledger.agent.observers.pods import PodObserver
from devledger.agent.settings import AgentSettings
from devledger.agent.state import file, last_run
from devledger.agent.state.last_run import LastRun
from devledger.api.core import Pod
from devledger.api.kinds import Outage
from devledger.api.model import now
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import PODS
from devledger.cluster.watch import PARSE_ERRORS, Position, key_of, version_of
from devledger.kubelet import checkpoint
from devledger.ledger import outages
from devledger.ledger.observations import PodDeleted, TimesInDoubt
from devledger.runtime.process import wait_and_clear

log = logging.getLogger(__name__)

_REPLAY_SECONDS = 2  # The server sends past events at once, and ends the stream after this time.
_REPLAY_TIMEOUT_SECONDS = 15
_NOTE_PERIOD_SECONDS = 60  # The API server sends a watch a new resourceVersion about this often.


class _Baseline(NamedTuple):
    """What the node looked like before the agent began to catch up."""

    last_order: int
    complete_since: datetime | None
    exposure: outages.Exposure
    checkpoint_written_at: datetime | None


class Recovery:
    """It must be built before the agent writes its files, or makes the kubelet write its checkpoint."""

    def __init__(self, client: Client, loop: NodeLoop, observers: Observers, options: AgentSettings) -> None:
        self._client = client
        self._loop = loop
        self._observers = observers
        self._options = options
        self._pod_watch = observers.watches[PODS]
        self._last_run = last_run.load(options.state_dir, options.node_name, (file.FILE_NAME, history_copy.FILE_NAME))
        self._at_start = self._take_baseline()

    async def recover_from_restart(self) -> list[Outage]:
        """Gives the ledger the pods that it has missed, and returns the periods in which holds may still be missing."""
        for watch in self._observers.watches.values():
            await watch.synced.wait()
        await self._loop.started.wait()
        if self._last_run is None:
            return []
        clock_step = timedelta(seconds=self._observers.clock.seconds_set_during_outage)
        return await self._recover(self._last_run, self._at_start, clock_step)

    async def run(self, record: Callable[[Sequence[Outage]], Awaitable[None]]) -> None:
        """Recovers from each break in the watch on pods, and notes how far they have been watched.

        `record` returns once the history has the outages. The note is written every minute, and when this is cancelled.
        """
        watch = self._pod_watch
        directory = self._options.state_dir
        try:
            while True:
                if watch.connected and watch.broken_at:
                    await self._recover_from_break(watch.broken_at, record)
                    continue
                if watch.connected:
                    await asyncio.to_thread(last_run.save, directory, self._describe_this_run())
                await wait_and_clear(watch.listed, _NOTE_PERIOD_SECONDS)
        except asyncio.CancelledError:
            if watch.connected and not watch.broken_at:
                last_run.save(directory, self._describe_this_run())
            raise

    async def _recover_from_break(
        self, position: Position, record: Callable[[Sequence[Outage]], Awaitable[None]]
    ) -> None:
        watch = self._pod_watch
        watched = LastRun(node=self._options.node_name, watched_until=position.time, pods_version=position.version)
        baseline = self._take_baseline()
        list_count = watch.list_count
        await record(await self._recover(watched, baseline, clock_step=timedelta()))
        # After a further break the earlier position stays, so that the next round covers both.
        if watch.list_count == list_count and watch.version:
            watch.broken_at = None

    def _take_baseline(self) -> _Baseline:
        snapshot = self._loop.snapshot
        written_at = last_run.read_write_time(self._options.device_plugin_dir / checkpoint.FILE_NAME)
        ledger = snapshot.ledger
        return _Baseline(ledger.last_order, ledger.complete_since, outages.find_exposure(snapshot), written_at)

    async def _recover(self, watched: LastRun, baseline: _Baseline, clock_step: timedelta) -> list[Outage]:
        until = now()
        watched_until = watched.watched_until
        since = min(watched_until, watched_until + clock_step, until).replace(microsecond=0)

        deleted_pods = await self._replay_deletions(watched.pods_version)
        pods = [*(deleted_pods or ()), *self._observers.pods.by_uid.values()]
        unseen_pods = outages.select_pods_that_ran_unseen(pods, since, baseline.complete_since)
        for pod in unseen_pods:
            if pod.uid not in self._observers.pods.by_uid and pod.finished_at:
                self._loop.tell(PodDeleted(pod))
        snapshot = self._loop.step()
        if clock_step:
            self._loop.tell(TimesInDoubt(baseline.last_order))
            snapshot = self._loop.step()

        # After a clock step, no time tells whether a pod ran, or the checkpoint was written, during the outage.
        if deleted_pods is None or clock_step:
            written_at = baseline.checkpoint_written_at
            may_have_allocated = bool(clock_step) or written_at is None or written_at > watched_until
            exposure = baseline.exposure | outages.find_exposure(snapshot)
            if outages.may_have_missed_pods(exposure, kubelet_may_have_allocated=may_have_allocated):
                return [Outage(since=since, until=until)]
        return outages.list_unrecorded_runs(unseen_pods, snapshot, until)

    async def _replay_deletions(self, since_version: int | None) -> Sequence[Pod] | None:
        """Returns the last states of the pods that were deleted after that version, or None if they cannot be known."""
        listed_version = self._pod_watch.version
        if since_version is None or listed_version is None or since_version > listed_version:
            return None  # A version from the future means that etcd was restored.
        if since_version == listed_version:
            return []

        inbox = Inbox()
        options = self._options
        pods = PodObserver(inbox, JobObserver(inbox), options.copy_label, options.kai_namespace, options.namespace)
        on_node = f"spec.nodeName={self._options.node_name}"
        client = self._client.with_watch_lifetime(_REPLAY_SECONDS)
        stream = client.watch(PODS, str(since_version), on_node, idle_timeout=2 * _REPLAY_TIMEOUT_SECONDS)
        try:
            async with asyncio.timeout(_REPLAY_TIMEOUT_SECONDS), aclosing(stream) as events:
                async for event_type, obj in events:
                    if event_type != "BOOKMARK":
                        pods.put(key_of(obj), obj)
                    if event_type == "DELETED":
                        pods.drop(key_of(obj), obj)
                    if version_of(obj) >= listed_version:
                        break
        except (ApiError, TimeoutError, *PARSE_ERRORS) as error:
            log.info("the API server cannot replay the pods' changes since the last watch: %r", error)
            return None
        return [news.last for news in inbox.take_news() if isinstance(news, PodDeleted)]

    def _describe_this_run(self) -> LastRun:
        version = self._pod_watch.version
        return LastRun(node=self._options.node_name, watched_until=datetime.now(UTC), pods_version=version)
