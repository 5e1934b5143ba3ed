"""Notifies and evicts the pods that hold cordoned devices, and writes the status of each cordon.

Somebody has explicitly asked for a drain, so its evictions do not count against the disruption budget.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from devledger.api.cordon import CordonHolder, CordonStatus, DeviceCordon, HolderState
from devledger.api.retest import find_running
from devledger.cluster import events
from devledger.cluster.client import Client
from devledger.cluster.errors import (
    ApiError,
    ConflictError,
    ForbiddenError,
    InvalidError,
    NotFoundError,
    NotLeaderError,
    ServerUnavailableError,
)
from devledger.cluster.kinds import CORDONS, PODS
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.queue import QueueMetrics, WorkQueue, run_all
from devledger.controller.blocking.enforcer import Enforcer
from devledger.controller.blocking.verdict import LEFT_TO_AGENT, Verdict
from devledger.controller.caches import Caches
from devledger.controller.cordons import plan
from devledger.controller.cordons.follow import CordonFollower
from devledger.controller.cordons.log import CordonLogWriter
from devledger.controller.retests.tester import Tester
from devledger.controller.settings import OperatorSettings
from devledger.reactions.evict import evict_pod
from devledger.reactions.facts import NodeFacts
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3
_MAX_MESSAGE_LENGTH = 1024
_WAITING_STATES = (HolderState.BLOCKED, HolderState.UNCONFIRMED)


class CordonWriter:
    def __init__(
        self,
        client: Client,
        options: OperatorSettings,
        caches: Caches,
        queue_metrics: QueueMetrics,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._client = client
        self._clock = clock
        self._caches = caches
        self._queue = WorkQueue[str]("reconciling the cordons of", queue_metrics, workers=8)
        self._enforcer = Enforcer(client, options, self._queue.add, clock)
        self._follower = CordonFollower(client, caches, queue_metrics, clock)
        self._log = CordonLogWriter(client, caches, queue_metrics, clock)
        self._tester = Tester(client, options, self._log, clock)
        self._nodes_to_retry: set[str] = set()
        """The nodes where a test runs, or a holder waits for a PodDisruptionBudget or a binding. No watch tells."""

    def queue_node(self, node_name: str) -> None:
        """Has the node's cordons reconciled, if it has any, or still has the blockers or rules of one."""
        self._follower.notify_node_change(node_name)
        self._log.notify_node_change(node_name)
        if self._caches.cordons.on_node(node_name) or self._enforcer.has_objects_on(node_name):
            self._queue.add(node_name)

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]]) -> None:
        """Works through the queue until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follower.run(wait_for_leadership))
            tasks.create_task(self._log.run(wait_for_leadership))
            tasks.create_task(self._enforcer.run_watches())
            await self._enforcer.wait_until_synced()
            tasks.create_task(self._queue.run(self._reconcile_node, wait_for_leadership))
            while True:
                await self._clock.sleep(_RETRY_SECONDS)
                self._nodes_to_retry |= self._enforcer.list_nodes_to_recheck()
                while self._nodes_to_retry:
                    self._queue.add(self._nodes_to_retry.pop(), urgent=False)

    async def _reconcile_node(self, node_name: str) -> None:
        node = await self._caches.facts(node_name)
        cordons = self._caches.cordons.on_node(node_name)
        coverage = [(cordon, plan.find_covered_devices(cordon, node)) for cordon in cordons] if node else []
        verdicts = await self._enforcer.enforce(node_name, node, coverage)
        reconciles = []
        for cordon in cordons:
            if cordon.node == node_name:  # A cordon is enforced on each of its nodes, but its status describes one.
                verdict = verdicts.get(cordon.metadata.name, LEFT_TO_AGENT)
                reconciles.append(self._reconcile_cordon(cordon, node, verdict))
        await run_all(*reconciles)

    async def _reconcile_cordon(self, cordon: DeviceCordon, node: NodeFacts | None, verdict: Verdict) -> None:
        holders = []
        for holder in plan.find_holders(cordon, node, verdict):
            # The Event comes first. Once the status lists the holder, nothing would show that an Event is still due.
            await self._notify(cordon, holder)
            if holder.state is HolderState.BLOCKED:  # The plan gives this state to every pod that is due for eviction.
                holders.append(await self._try_to_evict(cordon, holder))
            else:
                holders.append(holder)
        status = await self._tester.advance(cordon, node, plan.compute_status(cordon, node, holders, verdict))
        if find_running(status.tests) or any(holder.state in _WAITING_STATES for holder in holders):
            self._nodes_to_retry.add(cordon.node)
        await self._write_status(cordon, status)

    async def _notify(self, cordon: DeviceCordon, holder: CordonHolder) -> None:
        event = plan.build_due_event(cordon, holder)
        if event is None:
            return
        pod = events.Subject(PODS, holder.pod, holder.pod_uid, holder.namespace)
        try:
            await events.post(self._client, pod, event)
        except (ForbiddenError, InvalidError) as error:  # A tenant's quota or policy must not hold up a drain.
            log.warning("cannot post an Event for the pod %s/%s: %s", holder.namespace, holder.pod, error)

    async def _try_to_evict(self, cordon: DeviceCordon, holder: CordonHolder) -> CordonHolder:
        """Returns the holder as `Evicted`, or still as `Blocked` with the API server's reason for refusing."""
        try:
            await evict_pod(
                self._client, holder.namespace, holder.pod, holder.pod_uid, f"{cordon.spec.device} is drained"
            )
        except (ServerUnavailableError, NotLeaderError):
            raise  # These say nothing about the pod. The queue retries the node.
        except ApiError as error:
            return holder.replace(message=str(error)[:_MAX_MESSAGE_LENGTH])
        return holder.replace(state=HolderState.EVICTED)

    async def _write_status(self, cordon: DeviceCordon, status: CordonStatus) -> None:
        changes = compute_merge_patch(cordon.status.to_json(), status.to_json())
        if not changes:
            return
        patch = {"metadata": {"resourceVersion": cordon.metadata.resource_version}, "status": changes}
        # If the cordon has been deleted or edited, the watch is about to report that, which queues the node again.
        with suppress(NotFoundError, ConflictError):
            await self._client.patch(CORDONS, cordon.metadata.name, patch, subresource="status")
