"""Finds out why the Job controller deleted a running pod.

When a Job passes its `activeDeadlineSeconds` or its `backoffLimit`, its controller deletes the pods that still run, and
leaves no mark on them. Only the Job's own conditions tell such a deletion from a user's. The controller writes those
conditions before it takes its finalizer off the pods, so one request at that moment is enough.
"""

import asyncio
import logging
from collections.abc import Mapping

from devledger.agent.observers.inbox import Inbox
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import JOBS

log = logging.getLogger(__name__)

_JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
_FAILURE_CONDITIONS = ("FailureTarget", "Failed")
_PODS_REMEMBERED = 256  # More than a node runs at once. The ledger needs an answer only until the pod has ended.


def _find_failure_reason(job: Json) -> str | None:
    for condition in job.get("status", {}).get("conditions", ()):
        if condition["type"] in _FAILURE_CONDITIONS and condition["status"] == "True":
            return str(condition.get("reason", ""))
    return None


class JobObserver:
    """`run` makes the requests, and ends when it is cancelled."""

    def __init__(self, inbox: Inbox) -> None:
        self.failure_reasons: Mapping[str, str] = {}
        """By a deleted pod's UID, the reason for which its Job had failed."""
        self._inbox = inbox
        self._asked_about: dict[str, None] = {}
        """The UIDs of the pods that have been queued, oldest first."""
        self._queue = asyncio.Queue[Pod](_PODS_REMEMBERED)

    def see_pod(self, pod: Pod, *, gone: bool) -> None:
        """Queues a request for the Job of a pod that was deleted while it ran, once the controller is done with it."""
        if pod.deleted_at is None or pod.uid in self._asked_about:
            return
        if pod.controller is None or pod.controller.kind != "Job":
            return
        if (_JOB_FINALIZER in pod.finalizers and not gone) or self._queue.full():
            return
        self._asked_about[pod.uid] = None
        if len(self._asked_about) > _PODS_REMEMBERED:
            del self._asked_about[next(iter(self._asked_about))]
        self._queue.put_nowait(pod)

    async def run(self, client: Client) -> None:
        while True:
            pod = await self._queue.get()
            try:
                await self._read_job(client, pod)
            except ApiError as error:
                log.warning("cannot read the Job of %s/%s, so it counts as deleted: %s", pod.namespace, pod.name, error)

    async def _read_job(self, client: Client, pod: Pod) -> None:
        assert pod.controller is not None
        job = await client.get(JOBS, pod.controller.name, pod.namespace)
        if job is None or job["metadata"]["uid"] != pod.controller.uid:
            return
        reason = _find_failure_reason(job)
        if reason:
            reasons = {uid: earlier for uid, earlier in self.failure_reasons.items() if uid in self._asked_about}
            self.failure_reasons = reasons | {pod.uid: reason}
            self._inbox.wake_loop()
