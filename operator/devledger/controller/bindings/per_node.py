"""Reconciles the bindings of one node.

There are two kinds of work. A pod with assignments gets the binding that they describe. A binding on which no agent
reports is compared with its pod, which may have ended or been deleted.

Work that fails moves to a retry queue, where each pod backs off separately, so one namespace that refuses writes does
not delay the other pods on the node.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

from devledger.api.kinds import Phase
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ConflictError, InvalidError, NotFoundError
from devledger.cluster.kinds import PODS
from devledger.cluster.queue import QueueMetrics, WorkQueue, run_all
from devledger.controller.bindings import plan
from devledger.controller.bindings.apply import BindingWriter
from devledger.controller.bindings.digests import NO_NODE
from devledger.controller.bindings.plan import DesiredBinding, Step
from devledger.controller.caches import Caches
from devledger.controller.settings import OperatorSettings
from devledger.reactions.facts import NodeFacts
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_Work = Callable[[], Awaitable[None]]

_PodsByNode = dict[str, dict[str, datetime]]
"""By node and pod UID, the start of the pod's latest hold. A pod that a restore of etcd brings back has a later one."""


class _PodOnNode(NamedTuple):
    node_name: str
    pod_uid: str

    def __str__(self) -> str:
        return f"pod {self.pod_uid} on node {self.node_name}"


def _forget_unreported_pods(pods_by_node: _PodsByNode, node_name: str, reported_uids: Collection[str]) -> None:
    pods = pods_by_node.pop(node_name, {})
    still_reported = {uid: started_at for uid, started_at in pods.items() if uid in reported_uids}
    if still_reported:
        pods_by_node[node_name] = still_reported


def _find_latest_start(assignments: list[Assignment]) -> datetime:
    return max(assignment.started_at for assignment in assignments)


def _remember_pod(pods_by_node: _PodsByNode, node_name: str, assignments: list[Assignment]) -> None:
    pods_by_node.setdefault(node_name, {})[assignments[0].pod_uid] = _find_latest_start(assignments)


def _is_remembered(pods_by_node: _PodsByNode, node_name: str, assignments: list[Assignment]) -> bool:
    started_at = pods_by_node.get(node_name, {}).get(assignments[0].pod_uid)
    return started_at is not None and started_at == _find_latest_start(assignments)


class NodeBindings:
    def __init__(
        self,
        client: Client,
        settings: OperatorSettings,
        caches: Caches,
        writer: BindingWriter,
        waiting_pod_uids: Container[str],
        queue_metrics: QueueMetrics,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """`waiting_pod_uids` is a live view of the pinned pods that have not started."""
        self.retry_queue = WorkQueue[_PodOnNode]("writing the binding for", queue_metrics, workers=8)
        self._client = client
        self._clock = clock
        self._settings = settings
        self._caches = caches
        self._writer = writer
        self._waiting_pod_uids = waiting_pod_uids
        self._absent_pods: _PodsByNode = {}
        """The pods that the agent reports but that are not there. They are not fetched again."""
        self._terminated_pods: _PodsByNode = {}
        """The pods that the operator has terminated because they got a wrong device."""

    async def reconcile(self, node_name: str, node: NodeFacts | None) -> bool:
        """Reconciles the node's bindings, and returns whether they are settled. `node` is None without an inventory.

        A binding that has no assignment is unsettled until it is released, because no agent will report its pod's end.
        """
        assignments_by_pod = plan.group_by_pod(node.status.assignments if node else ())
        _forget_unreported_pods(self._absent_pods, node_name, assignments_by_pod)
        _forget_unreported_pods(self._terminated_pods, node_name, assignments_by_pod)

        # Somebody may be waiting for a new pod's binding, so it goes before the search for all other work.
        new_pod_work = dict(self._find_work_for_new_pods(node_name, assignments_by_pod))
        await self._attempt_all(node_name, new_pod_work.items())
        other_work = []
        for pod_uid, work in self._find_work(node_name, node, assignments_by_pod):
            if pod_uid not in new_pod_work:
                other_work.append((pod_uid, work))
        await self._attempt_all(node_name, other_work)

        for _, binding in self._caches.bindings.on_node(node_name):
            if binding.phase != Phase.RELEASED and binding.pod_uid not in assignments_by_pod:
                return False
        return True

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]]) -> None:
        """Retries failed work until it is cancelled."""
        await self.retry_queue.run(self._retry, wait_for_leadership)

    async def _attempt_all(self, node_name: str, due_work: Iterable[tuple[str, _Work]]) -> None:
        attempts = [self._attempt(_PodOnNode(node_name, pod_uid), work) for pod_uid, work in due_work]
        await run_all(*attempts)

    async def _attempt(self, pod: _PodOnNode, work: _Work) -> None:
        if pod in self.retry_queue:
            self.retry_queue.add(pod)  # The queue has this pod, and must see the latest state once more.
            return
        try:
            await work()
        except ApiError as error:
            log.debug("the binding of %s will be retried: %s", pod, error)
            self.retry_queue.add(pod)

    async def _retry(self, pod: _PodOnNode) -> None:
        """Works out afresh what the pod needs, since its assignments may have changed after the failure."""
        node = await self._caches.facts(pod.node_name)
        assignments = node.status.assignments if node else []
        own_assignments = [assignment for assignment in assignments if assignment.pod_uid == pod.pod_uid]
        due_work = list(self._find_work(pod.node_name, node, plan.group_by_pod(own_assignments)))
        attempts = [work() for pod_uid, work in due_work if pod_uid == pod.pod_uid]
        await run_all(*attempts)

    def _find_work_for_new_pods(
        self, node_name: str, assignments_by_pod: dict[str, list[Assignment]]
    ) -> Iterator[tuple[str, _Work]]:
        """Yields the work for each running pod that has no binding, with the pod's UID."""
        for pod_uid, assignments in assignments_by_pod.items():
            last = assignments[-1]
            if last.ended_at or self._caches.bindings.get_for_pod(f"{last.namespace}/{last.pod}", pod_uid):
                continue
            if work := self._plan_write(node_name, assignments):
                yield pod_uid, work

    def _find_work(
        self, node_name: str, node: NodeFacts | None, assignments_by_pod: dict[str, list[Assignment]]
    ) -> Iterator[tuple[str, _Work]]:
        """Yields each piece of work that is due, with the UID of its pod."""
        for pod_uid, assignments in assignments_by_pod.items():
            work = self._plan_write(node_name, assignments)
            if work:
                yield pod_uid, work

        # Only the pod shows that it has ended if its agent is silent, or if it has no assignment. For example, a pod
        # that fails before it gets any device leaves no assignment that would end its `Pending` binding.
        recheck_before = self._clock.monotonic() - self._settings.sweep_period / 2
        report_is_untrusted = node is not None and node.untrusted is not None
        tracked_pod_uids = self._waiting_pod_uids if node_name == NO_NODE else assignments_by_pod
        for key, binding in self._caches.bindings.on_node(node_name):
            is_tracked = binding.pod_uid in tracked_pod_uids
            may_end_unnoticed = binding.phase != Phase.RELEASED and (report_is_untrusted or not is_tracked)
            check_is_due = may_end_unnoticed and binding.pod_checked_at < recheck_before
            needs_repair = not is_tracked and (binding.stale or not binding.owned_by_pod)
            if check_is_due or needs_repair:
                yield binding.pod_uid, partial(self._writer.check_pod, key)

    def _plan_write(self, node_name: str, assignments: list[Assignment]) -> _Work | None:
        """Returns the work that makes one pod's binding reflect its assignments, or None if it already does.

        A change to one pod arrives with the assignments of every pod on the node. The digest remembers a hash of the
        assignments that it reflects, so a pod that has not changed costs only that hash.
        """
        first = assignments[0]
        current = self._caches.bindings.get_for_pod(f"{first.namespace}/{first.pod}", first.pod_uid)
        is_bound_here = current is not None and current.node_name == node_name
        if not is_bound_here and _is_remembered(self._absent_pods, node_name, assignments):
            return None

        assignments_hash = None
        if current:
            serialized = [assignment.model_dump_json() for assignment in assignments]
            assignments_hash = hash((node_name, *serialized))
            if current.assignments_hash == assignments_hash:
                return None

        desired = plan.build_binding(node_name, assignments)
        must_terminate = self._must_terminate(node_name, assignments, desired)
        if current and plan.choose_step(current, desired) is Step.NONE and not must_terminate:
            current.assignments_hash = assignments_hash
            return None

        async def write_binding() -> None:
            pod_exists = await self._writer.ensure(desired)
            if not pod_exists:
                _remember_pod(self._absent_pods, node_name, assignments)
            elif must_terminate:
                await self._terminate_pod(desired)
                _remember_pod(self._terminated_pods, node_name, assignments)
            if current:
                # This matters only if nothing was written. A write replaces the digest with one that has no hash yet.
                current.assignments_hash = assignments_hash

        return write_binding

    def _must_terminate(self, node_name: str, assignments: list[Assignment], desired: DesiredBinding) -> bool:
        status = desired.status
        has_wrong_device = status.phase == Phase.DEGRADED and status.reason == DegradedReason.WRONG_DEVICE
        if not has_wrong_device or not self._settings.pins:
            return False
        return not _is_remembered(self._terminated_pods, node_name, assignments)

    async def _terminate_pod(self, desired: DesiredBinding) -> None:
        """Makes a pinned pod that got a wrong device fail, by giving it a deadline that has passed.

        The kubelet would otherwise retry with the same devices for ever. A failed pod frees them, and its controller
        replaces it.
        """
        patch = {"metadata": {"uid": desired.spec.pod_uid}, "spec": {"activeDeadlineSeconds": 1}}
        # These errors mean that the pod is gone, or that another pod has its name.
        with suppress(NotFoundError, ConflictError, InvalidError):
            await self._client.patch(PODS, desired.spec.pod_name, patch, desired.namespace)
            log.info("terminated the pod %s: %s", desired.key, desired.status.message)
