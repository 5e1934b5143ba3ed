"""Writes each cordon, its tests and its lifting into the DeviceHistory of its node.

A node's log is compared with its cordons whenever one of them is made, edited or deleted, and once when the operator
starts. A history with an open cordon has a label, by which a new leader finds the cordons that were deleted unseen.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from datetime import datetime, timedelta

from devledger.api import names
from devledger.api.cordon import DeviceCordon
from devledger.api.kinds import CordonEvent, DeviceHistory
from devledger.api.model import Json, Metadata
from devledger.cluster.client import Client
from devledger.cluster.kinds import HISTORIES
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.queue import QueueMetrics, WorkQueue
from devledger.cluster.retry import retry_until_done
from devledger.controller.caches import Caches
from devledger.controller.cordons import log_plan
from devledger.controller.cordons.log_plan import Lifting, NodeRows
from devledger.history.cordon_log import find_open_cordons, with_cordon_events
from devledger.runtime.clock import Clock

_OPEN_CORDON_LABEL = f"{names.GROUP}/cordoned"
_LIFTINGS_KEPT_FOR = timedelta(days=1)
"""A standby replica remembers liftings too, in case the leader has not written them."""


def _get_logged_facts(cordon: DeviceCordon) -> tuple[object, ...]:
    return cordon.metadata.uid, cordon.spec.reason, cordon.spec.by, cordon.nodes


class CordonLogWriter:
    """It follows the watch on cordons as a store, since a cordon may be gone again before its node's turn comes."""

    def __init__(self, client: Client, caches: Caches, queue_metrics: QueueMetrics, clock: Clock) -> None:
        self._client = client
        self._caches = caches
        self._clock = clock
        self._queue = WorkQueue[str]("logging the cordons of", queue_metrics, workers=2)
        self._liftings: defaultdict[str, list[Lifting]] = defaultdict(list)
        """By node, the liftings that are not written yet."""
        self._nodes_without_history: set[str] = set()
        self._open_uids_by_node: dict[str, set[str]] = {}
        """The cordons that each node's log has not seen lifted. Their devices may have moved on since."""
        caches.cordons.followers.append(self)

    def put(self, key: str, obj: Json) -> None:
        cordon = DeviceCordon.model_validate(obj)
        previous = self._caches.cordons.get(key)  # The cache tells its followers before it changes.
        if previous and previous.metadata.uid != cordon.metadata.uid:
            self.drop(key, None)
        if previous is None or _get_logged_facts(previous) != _get_logged_facts(cordon):
            for node_name in cordon.nodes:
                self._queue.add(node_name)

    def drop(self, key: str, last: Json | None) -> None:
        cordon = self._caches.cordons.get(key)
        if cordon is None:
            return
        now = self._clock.now()
        logging_nodes = [name for name, uids in self._open_uids_by_node.items() if cordon.metadata.uid in uids]
        for node_name in {*cordon.nodes, *logging_nodes}:
            recent = [lifting for lifting in self._liftings[node_name] if now - lifting.time < _LIFTINGS_KEPT_FOR]
            self._liftings[node_name] = [*recent, Lifting(cordon, now, is_time_exact=last is not None)]
            self._queue.add(node_name)

    def keys(self) -> Collection[str]:
        return self._caches.cordons.keys()

    def notify_node_change(self, node_name: str) -> None:
        """A cordon may be made before its node has reported anything. It is logged once the node has."""
        if node_name in self._nodes_without_history:
            self._queue.add(node_name, urgent=False)

    async def read(self, node_name: str) -> list[CordonEvent]:
        history = await self._fetch(node_name)
        return history.cordon_log if history else []

    async def record_test(self, cordon: DeviceCordon, job: str, finished_at: datetime, result: str) -> None:
        """Returns once the history has the result of the test that ran as this Job. A repeated call adds nothing."""
        node = await self._read_rows(cordon.node)
        history = await self._fetch(node.name) or DeviceHistory(metadata=Metadata(name=node.name))
        if any((event.cordon_uid, event.job) == (cordon.metadata.uid, job) for event in history.cordon_log):
            return
        events = self._list_missing_events(history, node, self._liftings.get(node.name, ()))
        await self._write(history, [*events, log_plan.build_test_event(cordon, node, job, finished_at, result)])

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]]) -> None:
        """Works through the queue until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run(self._reconcile_node, wait_for_leadership))
            await wait_for_leadership()
            await retry_until_done("listing the histories with cordons")(self._queue_nodes_with_open_cordons)

    async def _queue_nodes_with_open_cordons(self) -> None:
        async for history in self._client.items(HISTORIES, labels=_OPEN_CORDON_LABEL, metadata_only=True):
            self._queue.add(history["metadata"]["name"], urgent=False)

    async def _reconcile_node(self, node_name: str) -> None:
        node = await self._read_rows(node_name)
        history = await self._fetch(node_name)
        liftings = list(self._liftings.get(node_name, ()))
        self._nodes_without_history.discard(node_name)
        if history or node.rows:
            history = history or DeviceHistory(metadata=Metadata(name=node_name))
            await self._write(history, self._list_missing_events(history, node, liftings))
        elif self._caches.cordons.on_node(node_name):
            self._nodes_without_history.add(node_name)

        unwritten = [lifting for lifting in self._liftings.pop(node_name, ()) if lifting not in liftings]
        if unwritten:
            self._liftings[node_name] = unwritten

    def _list_missing_events(
        self, history: DeviceHistory, node: NodeRows, liftings: Sequence[Lifting]
    ) -> list[CordonEvent]:
        cordons = self._caches.cordons
        standing_uids = {cordon.metadata.uid for cordon in cordons.list_all()}
        return log_plan.list_missing_events(
            history.cordon_log, node, cordons.on_node(node.name), liftings, standing_uids, self._clock.now()
        )

    async def _read_rows(self, node_name: str) -> NodeRows:
        node = await self._caches.facts(node_name)
        return NodeRows(node_name, node.status.devices + node.status.detected if node else ())

    async def _fetch(self, node_name: str) -> DeviceHistory | None:
        """Returns the history without its holds and changes, which are slow to parse and are not needed here."""
        history = await self._client.get(HISTORIES, node_name)
        return DeviceHistory.model_validate(history | {"holds": [], "changes": []}) if history else None

    async def _write(self, before: DeviceHistory, events: Sequence[CordonEvent]) -> None:
        after = with_cordon_events(before, events)
        labels = {key: value for key, value in before.metadata.labels.items() if key != _OPEN_CORDON_LABEL}
        self._open_uids_by_node.pop(before.metadata.name, None)
        if open_cordons := find_open_cordons(after.cordon_log):
            self._open_uids_by_node[before.metadata.name] = set(open_cordons)
            labels[_OPEN_CORDON_LABEL] = "true"
        after = after.replace(metadata=before.metadata.replace(labels=labels))
        if after == before:
            return
        if before.metadata.resource_version is None:
            await self._client.create(HISTORIES, after.to_json())
            return
        patch: Json = {
            "metadata": {
                "resourceVersion": before.metadata.resource_version,
                "labels": compute_merge_patch(before.metadata.labels, labels),
            },
            "cordonLog": [event.to_json() for event in after.cordon_log],
        }
        await self._client.patch(HISTORIES, before.metadata.name, patch)
