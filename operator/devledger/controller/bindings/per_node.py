"""Keeps the bindings of one node. `run` retries those that were refused, and ends when it is cancelled."""

import logging
import time
from collections.abc import Awaitable, Callable, Container, Iterator
from functools import partial

from devledger.api.kinds import Phase
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import PODS
from devledger.cluster.queue import Meter, WorkQueue, all_of
from devledger.controller.bindings import plan
from devledger.controller.bindings.apply import BindingWriter
from devledger.controller.bindings.plan import Step, Wanted
from devledger.controller.caches import Caches
from devledger.controller.settings import OperatorSettings
from devledger.reactions.facts import NodeFacts

log = logging.getLogger(__name__)

_Work = Callable[[], Awaitable[None]]


class NodeBindings:
    def __init__(
        self,
        client: Client,
        settings: OperatorSettings,
        caches: Caches,
        writer: BindingWriter,
        waiting: Container[str],
        meter: Meter,
    ) -> None:
        """`waiting` has the UIDs of the pinned pods that have not started."""
        self.refused = WorkQueue[tuple[str, str]]("writing the binding for", meter, workers=8)
        """Node and pod UID of each binding whose write has failed. It backs off alone, so no other waits for it."""
        self._client = client
        self._settings = settings
        self._caches = caches
        self._writer = writer
        self._waiting = waiting
        self._absent: dict[str, set[str]] = {}
        """By node, the pods that its assignments name but that are not there."""
        self._failed: dict[str, set[str]] = {}
        """By node, the pods that were ended for having a wrong device."""

    async def reconcile(self, name: str, node: NodeFacts | None) -> bool:
        """Says whether all is settled. A binding that no assignment speaks for is not, until its pod has ended."""
        pods = plan.by_pod(node.status.assignments if node else ())
        for memory in (self._absent, self._failed):
            if kept := memory.pop(name, set()) & pods.keys():
                memory[name] = kept
        await all_of(*(self._attempt(name, uid, work) for uid, work in self._work(name, node, pods)))
        digests = self._caches.bindings.on_node(name)
        return all(each.phase == Phase.RELEASED or each.pod_uid in pods for _, each in digests)

    async def run(self, permitted: Callable[[], Awaitable[None]]) -> None:
        await self.refused.run(self._retry, permitted)

    async def _attempt(self, name: str, uid: str, work: _Work) -> None:
        try:
            if (name, uid) not in self.refused:
                await work()
                return
        except ApiError as error:
            log.debug("the binding of pod %s is put off: %s", uid, error)
        self.refused.add((name, uid))

    async def _retry(self, refused: tuple[str, str]) -> None:
        name, uid = refused
        node = await self._caches.facts(name)
        own = [each for each in node.status.assignments if each.pod_uid == uid] if node else []
        await all_of(*(work() for of, work in self._work(name, node, plan.by_pod(own)) if of == uid))

    def _work(
        self, name: str, node: NodeFacts | None, pods: dict[str, list[Assignment]]
    ) -> Iterator[tuple[str, _Work]]:
        for uid, assignments in pods.items():
            if work := self._unmet(name, assignments):
                yield uid, work
        # A pod that fails before it gets any device leaves no assignment to end its `Pending` binding.
        due = time.monotonic() - self._settings.sweep_period / 2
        unheard = node is not None and node.untrusted is not None
        for key, has in self._caches.bindings.on_node(name):
            spoken_for = has.pod_uid in (pods if name else self._waiting)
            may_have_ended = has.phase != Phase.RELEASED and (unheard or not spoken_for) and has.checked_at < due
            if may_have_ended or (not spoken_for and (has.doubted or not has.owned)):
                yield has.pod_uid, partial(self._writer.check_pod, key)

    def _unmet(self, name: str, assignments: list[Assignment]) -> _Work | None:
        """One pod's news comes with all its node's assignments, so those that have not changed cost only a hash."""
        first = assignments[0]
        has = self._caches.bindings.of_pod(f"{first.namespace}/{first.pod}", first.pod_uid)
        if first.pod_uid in self._absent.get(name, ()) and not (has and has.node == name):
            return None
        shows = hash((name, *(each.model_dump_json() for each in assignments))) if has else None
        if has and has.shows == shows:
            return None
        wanted = plan.bound(name, assignments)
        if has and plan.step(has, wanted) is Step.NONE and not self._must_fail(name, wanted):
            has.shows = shows
            return None

        async def bind() -> None:
            if not await self._writer.ensure(wanted):
                self._absent.setdefault(name, set()).add(first.pod_uid)
            elif self._must_fail(name, wanted):
                await self._fail(name, wanted)
            if has:  # After a write this is the digest of a past version.
                has.shows = shows

        return bind

    def _must_fail(self, name: str, wanted: Wanted) -> bool:
        wrong = (wanted.status.phase, wanted.status.reason) == (Phase.DEGRADED, DegradedReason.WRONG_DEVICE)
        return wrong and self._settings.pins and wanted.spec.pod_uid not in self._failed.get(name, ())

    async def _fail(self, name: str, wanted: Wanted) -> None:
        """The kubelet would retry with the same devices for ever. A failed pod frees them, and gets replaced."""
        patch = {"metadata": {"uid": wanted.spec.pod_uid}, "spec": {"activeDeadlineSeconds": 1}}
        try:
            await self._client.patch(PODS, wanted.spec.pod_name, patch, wanted.namespace)
            log.info("ended %s: %s", wanted.key, wanted.status.message)
        except ApiError as error:
            if error.status not in (404, 409, 422):  # The pod is gone, or another has its name.
                raise
        self._failed.setdefault(name, set()).add(wanted.spec.pod_uid)
