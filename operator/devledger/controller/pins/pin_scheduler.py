"""Brings pinned pods to their devices: by a claim, or by a reservation and then the gate. `run` ends when cancelled.

One round looks at every waiting pod in turn. All that it needs is in the pods and the inventories, so another replica
can take over between any two writes.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from devledger.api.core import Pod
from devledger.api.reasons import Waiting
from devledger.api.status import Reservation
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError
from devledger.cluster.kinds import NODES, PODS
from devledger.cluster.queue import all_of
from devledger.cluster.retry import until_done
from devledger.cluster.watch import UNREADABLE
from devledger.controller.bindings.apply import BindingWriter
from devledger.controller.bindings.plan import Step, pending, step
from devledger.controller.caches import Caches
from devledger.controller.collector import Collector
from devledger.controller.pins import plan, scheduling_gate
from devledger.controller.pins.bars import Bars
from devledger.controller.pins.claims import ClaimWriter
from devledger.controller.pins.pods import PinnedPods, Rivals
from devledger.controller.pins.room import Amounts, Room, room_of
from devledger.controller.pins.views import Viewed, Views
from devledger.placement.decide import Decision, Release, Send, Wait
from devledger.runtime.process import wait

log = logging.getLogger(__name__)

_PLANS_A_ROUND = 4


class PinScheduler:
    def __init__(
        self,
        client: Client,
        caches: Caches,
        views: Views,
        pods: PinnedPods,
        rivals: Rivals,
        bindings: BindingWriter,
        claims: ClaimWriter,
        collector: Collector,
    ) -> None:
        self._client = client
        self._caches = caches
        self._views = views
        self._pods = pods
        self._bindings = bindings
        self._claims = claims
        self._collector = collector
        self._rivals = rivals
        self._viewed: Viewed = {}
        self._bars = Bars()
        self._sent: dict[str, plan.Sent] = {}
        self._released: dict[str, float] = {}
        self._failures: set[str] = set()
        """What the API server has refused in this round."""
        self._planning_seconds = 0.0
        self._counting = False
        """Whether some pod's time is running, so that a round is due even if nothing changes."""

    async def run(self, permitted: Callable[[], Awaitable[None]], period: float) -> None:
        async def one_round() -> None:
            await permitted()
            logged, self._failures = self._failures, set()
            try:
                await self._round()
            except UNREADABLE:  # A fault here must not end the operator, and with it all bindings.
                log.exception("cannot place pinned pods")
            for failure in self._failures - logged:
                log.warning("placing pinned pods: %s", failure)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._rivals.run())
            await self._pods.watch.synced.wait()
            while True:
                await until_done("placing pinned pods")(one_round)
                await asyncio.sleep(2 * self._planning_seconds)  # In a large fleet, bindings get their share of time.
                await wait(self._pods.due, 1 if self._counting else 2 if self._failures else period)

    async def _round(self) -> None:
        self._pods.due.clear()
        await self._pods.settle_doubts()
        for name in list(self._caches.inventories.doubted):
            await self._caches.inventories.current(name)
        clock = time.monotonic()
        unbound = {pod.uid: pod for pod in self._pods.in_turn() if not pod.node_name}
        self._claims.keep_only(unbound)
        self._bars.expire(unbound, clock)
        for pod, node in plan.passed_over(unbound, self._sent, clock):
            self._bars.refuse(pod, node, clock)
        self._released = plan.released_since(self._released, unbound.values(), clock)
        contenders = plan.contenders(unbound.values(), self._released, self._claims.refusals, clock)
        inventories = self._caches.inventories.items
        listed = {name: each.unpack()[0].reservations for name, each in inventories.items() if each.has_reservations}
        holders = {each.pod_uid for own in listed.values() for each in own}

        decisions, claims, keepers = await self._plan(contenders, holders)
        await all_of(*(self._alone(self._claims.ensure(unbound[uid], claim)) for uid, claim in claims.items()))
        keepers -= self._claims.refusals.keys()
        await self._reserve(plan.reservations(decisions, keepers, listed, self._pods.by_uid))
        self._sent = plan.sent_since(self._sent, contenders, decisions, clock)
        self._counting = bool(self._sent or self._bars) or any(pod.uid in self._released for pod in contenders)
        await all_of(*(self._alone(self._act(pod, decisions.get(pod.uid))) for pod in unbound.values()))

    async def _alone(self, work: Awaitable[None]) -> None:
        """A write that is refused costs only its own pod or node, and a later round tries it again."""
        try:
            await work
        except ApiError as error:
            self._failures.add(str(error))

    async def _plan(self, pods: Sequence[Pod], holders: set[str]) -> plan.Plan:
        """Only a node that a pod is about to be tied to is asked for its room. If it has none, all are planned anew."""
        self._planning_seconds = 0
        if not pods:
            return plan.Plan({}, {}, set())
        self._viewed = await self._views.current()
        views, rooms = [view for _, view in self._viewed.values()], dict[str, Room]()
        seen_to = self._claims.seen_to()
        for _ in range(_PLANS_A_ROUND):
            started = time.monotonic()
            with self._collector.paused():
                planned = await asyncio.to_thread(plan.plan, pods, views, self._bars.by_pod(), seen_to, holders)
            self._planning_seconds += time.monotonic() - started
            if not (moved := await self._moved(pods, planned, rooms)):
                return planned
        self._pods.due.set()
        return planned.without(moved)

    async def _moved(self, pods: Sequence[Pod], planned: plan.Plan, rooms: dict[str, Room]) -> set[str]:
        """The pods whose bars have changed, so that their decision no longer holds."""
        moved, coming = set(), dict[str, list[tuple[int, Amounts]]]()
        for pod in pods:
            decision, needs = planned.decisions[pod.uid], self._pods.needs.get(pod.uid)
            if self._bars.relent(pod, decision):
                moved.add(pod.uid)
            elif needs and isinstance(decision, Send) and pod.uid in planned.keepers and plan.is_movable(pod):
                node = decision.node
                sent = coming.setdefault(node, [])
                if not self._bars.has_passed(pod, node):
                    rooms[node] = room = rooms.get(node) or await self._room(node)
                    if self._bars.weigh(pod, needs, node, room._replace(taken=room.taken + sent), time.monotonic()):
                        moved.add(pod.uid)
                        continue
                sent.append((pod.priority, needs))
        return moved

    async def _room(self, node: str) -> Room:
        pods = [pod async for pod in self._client.items(PODS, fields=f"spec.nodeName={node}")]
        return room_of(await self._client.get(NODES, node) or {}, pods)

    async def _reserve(self, changed: Mapping[str, Sequence[Reservation]]) -> None:
        """Each write is news of an inventory, so the next round sees what the nodes look like with them."""
        inventories = self._caches.inventories
        writes = (
            inventories.patch_status(name, packed.uid, {"reservations": [each.to_json() for each in wanted] or None})
            for name, wanted in changed.items()
            if (packed := inventories.items.get(name))
        )
        await all_of(*map(self._alone, writes))

    async def _act(self, pod: Pod, decision: Decision | None) -> None:
        sent = self._sent.get(pod.uid)
        if refused := self._claims.refusals.get(pod.uid):
            decision = Wait(Waiting.CLAIM_REFUSED, refused)
        elif isinstance(decision, Wait) and self._bars.exhaust(pod, decision):
            decision = Wait(Waiting.UNSCHEDULABLE, plan.unschedulable(pod) or decision.message)
        elif (
            scheduling_gate.is_gated(pod)
            and isinstance(decision, Send | Release)
            and (sent is None or self._may_go(sent))
        ):
            try:
                patch = scheduling_gate.opening(pod, decision)
                self._pods.take(await self._client.patch(PODS, pod.name, patch, pod.namespace))
                return
            except ApiError as error:
                if error.status in (404, 409):
                    await self._pods.read_again(pod)
                    return
                if error.status not in (403, 422):  # Otherwise somebody's policy forbids it.
                    raise
                decision = Wait(Waiting.UNSCHEDULABLE, f"its gate cannot be lifted: {error}")
        since = sent.since if sent else self._released.get(pod.uid)
        if why := plan.explanation(pod, decision, 0 if since is None else time.monotonic() - since):
            wanted = pending(pod, why.reason, why.message)
            settled = step(self._caches.bindings.items.get(wanted.key), wanted) is Step.NONE
            if not settled and not await self._bindings.ensure(wanted):
                await self._pods.read_again(pod)

    def _may_go(self, sent: plan.Sent) -> bool:
        if not sent.send.reservations:
            return True
        rivals = self._rivals.pods()
        packed, view = self._viewed[sent.send.node]
        if self._caches.inventories.items.get(view.name) is not packed:
            return False  # Only a reservation that stands in the inventory as it is now.
        reserved = {each.pod_uid for _, other in self._viewed.values() for each in other.reservations}
        assigned = {each.pod_uid for each in packed.unpack()[0].assignments}
        return plan.may_go(sent, view, rivals, reserved | assigned, time.monotonic())
