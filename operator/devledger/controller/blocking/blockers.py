"""Writes the pods that `blocker_plan.py` chooses, and gives up an attempt that keeps good devices idle for long."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from devledger.api import names
from devledger.api.model import Json
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ConflictError, NotLeaderError, ServerUnavailableError
from devledger.cluster.kinds import PODS
from devledger.cluster.queue import run_all
from devledger.cluster.watch import Cache, Watch, key_of
from devledger.controller.blocking.blocker_plan import Plan, Scene, Standing, plan_pods
from devledger.controller.blocking.image import NoBlockerImageError, find_blocker_image
from devledger.controller.blocking.owner import fetch_owner_reference
from devledger.controller.blocking.pods import BlockingPod, Role, build_barrier, build_blocker, parse_blocking_pod
from devledger.controller.settings import OperatorSettings
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)

_ATTEMPT_SECONDS = 60
_PAUSE_AFTER_TIMEOUT_SECONDS = 180
_PAUSE_AFTER_REFUSAL_SECONDS = 15


class _ResourceOnNode(NamedTuple):
    node: str
    resource: str


class _Pause(NamedTuple):
    until: float
    obstacle: str


class BlockerWriter:
    """The owner of the object must run its `watch`."""

    def __init__(
        self, client: Client, options: OperatorSettings, on_change: Callable[[str], None], clock: Clock
    ) -> None:
        """`on_change` is called with the name of each node whose pods have changed."""
        self._client = client
        self._options = options
        self._namespace = options.namespace
        self._on_change = on_change
        self._clock = clock
        self._pods_by_node: defaultdict[str, dict[str, BlockingPod]] = defaultdict(dict)
        self._deleted_tests: defaultdict[str, list[BlockingPod]] = defaultdict(list)
        """By node, the test pods that are gone while the agent may still report them as holders."""
        self._attempt_deadlines: dict[_ResourceOnNode, float] = {}
        self._pauses: dict[_ResourceOnNode, _Pause] = {}
        self._cache = Cache(parse_blocking_pod, self._on_pod_changed)
        timeout = options.watch_timeout
        self.watch = Watch(
            client, PODS, self._cache, idle_timeout=timeout, namespace=self._namespace, labels=names.BLOCKER_LABEL
        )

    def list_pods(self, node: str) -> list[BlockingPod]:
        return [*self._pods_by_node.get(node, {}).values(), *self._deleted_tests.get(node, ())]

    def forget_deleted_tests(self, node: str, holder_uids: Collection[str]) -> None:
        """Forgets those that the agent no longer reports as holders."""
        for pod in self._deleted_tests.pop(node, ()):
            if pod.uid in holder_uids:
                self._deleted_tests[node].append(pod)

    def list_nodes_with_expired_timers(self) -> set[str]:
        now = self._clock.monotonic()
        nodes = {key.node for key, deadline in self._attempt_deadlines.items() if deadline <= now}
        return nodes | {key.node for key, pause in self._pauses.items() if pause.until <= now}

    def list_resources_with_timers(self, node: str) -> set[str]:
        return {key.resource for key in (*self._attempt_deadlines, *self._pauses) if key.node == node}

    def _on_pod_changed(self, key: str, old: BlockingPod | None, new: BlockingPod | None) -> None:
        if old:
            del self._pods_by_node[old.node][key]
            if not self._pods_by_node[old.node]:
                del self._pods_by_node[old.node]
        if new:
            self._pods_by_node[new.node][key] = new
        elif old and old.role is Role.TEST:
            self._deleted_tests[old.node].append(old._replace(ended=True))
        for pod in filter(None, (old, new)):
            self._on_change(pod.node)

    async def reconcile(self, scene: Scene) -> Standing:
        """Brings the pods of one resource on one node in line, and returns how its cordoned devices stand."""
        key = _ResourceOnNode(scene.node, scene.report.resource)
        now = self._clock.monotonic()
        pause = self._pauses.pop(key, None)
        if pause and now < pause.until and scene.rows:
            self._pauses[key] = pause
            scene = replace(scene, obstacle=scene.obstacle or pause.obstacle)
        standing = Standing(scene)
        plan = plan_pods(standing)

        deadline = self._attempt_deadlines.pop(key, now + _ATTEMPT_SECONDS)
        if plan.holds_up_node and now >= deadline:
            if plan.test_pod is None:
                return await self._pause(scene, _describe_timeout(standing), _PAUSE_AFTER_TIMEOUT_SECONDS)
            # The next reconcile takes the device back, behind the same barrier.
            log.warning("the test pod %s has not got its device in time, and is deleted", plan.test_pod.name)
            await self._delete(plan.test_pod)
            return standing
        if plan.holds_up_node:
            self._attempt_deadlines[key] = deadline

        try:
            await self._apply(scene, plan)
        except (ServerUnavailableError, NotLeaderError):
            raise  # These say nothing about the pods. The queue retries the node.
        except (ApiError, NoBlockerImageError) as error:  # A broken webhook must not leave the phase as it was.
            if scene.obstacle:
                raise  # Even deleting is refused.
            self._attempt_deadlines.pop(key, None)
            return await self._pause(scene, f"a blocker pod is refused: {error}", _PAUSE_AFTER_REFUSAL_SECONDS)
        return standing

    async def _pause(self, scene: Scene, obstacle: str, seconds: float) -> Standing:
        """Gives the node's good devices back, until the next attempt."""
        log.warning("cannot block a cordoned device of %s on %s: %s", scene.report.resource, scene.node, obstacle)
        key = _ResourceOnNode(scene.node, scene.report.resource)
        self._pauses[key] = _Pause(self._clock.monotonic() + seconds, obstacle)
        standing = Standing(replace(scene, obstacle=obstacle))
        await self._apply(standing.scene, plan_pods(standing))
        return standing

    async def _apply(self, scene: Scene, plan: Plan) -> None:
        """The barrier goes up first and comes down last, so that no cordoned device is ever free without it."""
        barriers = {pod.name: pod for pod in scene.pods if pod.role is Role.BARRIER}
        standing_barrier = barriers.pop(plan.barrier or "", None)
        needs_barrier = plan.barrier is not None and standing_barrier is None
        if standing_barrier and not standing_barrier.nominated:
            await self._nominate(standing_barrier.name, scene.node)

        if needs_barrier or plan.blockers_to_create:
            resource = scene.report.resource
            image = await find_blocker_image(self._client, self._options)
            owner = await fetch_owner_reference(self._client)
            if plan.barrier and needs_barrier:
                with suppress(ConflictError):  # An earlier attempt has created it, and the watch has yet to tell.
                    await self._create(build_barrier(plan.barrier, scene.node, resource, scene.replicas, image, owner))
                await self._nominate(plan.barrier, scene.node)
            blocker = build_blocker(scene.node, resource, image, owner)
            await run_all(*(self._create(blocker) for _ in range(plan.blockers_to_create)))

        if plan.test_pod and plan.lifts_gate:
            await self._patch(plan.test_pod.name, {"spec": {"schedulingGates": None}})
        await run_all(*map(self._delete, plan.to_delete))
        await run_all(*map(self._delete, barriers.values()))

    async def _create(self, pod: Json) -> None:
        created = await self._client.create(PODS, pod, self._namespace)
        if key_of(created) not in self._cache.items:  # Otherwise the watch has a later version.
            self._cache.put(key_of(created), created)

    async def _nominate(self, name: str, node: str) -> None:
        await self._patch(name, {"status": {"nominatedNodeName": node}}, subresource="status")

    async def _patch(self, name: str, patch: Json, subresource: str | None = None) -> None:
        patched = await self._client.patch(PODS, name, patch, self._namespace, subresource=subresource)
        self._cache.put(key_of(patched), patched)

    async def _delete(self, pod: BlockingPod) -> None:
        """A blocker has nothing to shut down, and the kubelet frees the device of a deleted pod at once."""
        await self._client.delete(PODS, pod.name, self._namespace, grace_seconds=0)
        self._cache.drop(f"{self._namespace}/{pod.name}", None)


def _describe_timeout(standing: Standing) -> str:
    description = f"no blocker pod has got it within {_ATTEMPT_SECONDS}s"
    for pod in (*standing.failed, *standing.arriving):
        if pod.problem:
            return f"{description}: {pod.problem}"
    return description
