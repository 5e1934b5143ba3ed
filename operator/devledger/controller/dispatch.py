"""Sends pinned pods to their devices: first a reservation, then the gate. `run` ends when it is cancelled.

One round looks at every waiting pod, oldest first. All that it needs is in the pods and the inventories, so another
replica can take over between any two writes.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Iterator, Mapping

from devledger.api.core import Node, Pod
from devledger.api.kinds import DeviceInventory
from devledger.api.model import Metadata
from devledger.api.reasons import Waiting
from devledger.api.status import Reservation
from devledger.cluster.client import ApiError, Client
from devledger.cluster.kinds import PODS
from devledger.cluster.retry import until_done
from devledger.controller import gates, wanted_bindings
from devledger.controller.bindings import Bindings
from devledger.controller.inventories import Inventories, Stored
from devledger.controller.leader import Leadership
from devledger.controller.pinned import PinnedPods, Rivals
from devledger.controller.queue import all_of
from devledger.placement.decide import Decision, Release, Send, Wait, plan
from devledger.placement.nodes import NodeView, node_view
from devledger.runtime.process import wait

log = logging.getLogger(__name__)

# The scheduler backs off for up to 10 s, and a node tells it of new capacity every 10 s.
_CONTEST_SECONDS = 15
_UNSCHEDULABLE_SECONDS = 20


def unschedulable(pod: Pod) -> str | None:
    """The scheduler's words, once it has found no place for the pod."""
    refusals = (each for each in pod.conditions if (each.type, each.reason) == ("PodScheduled", "Unschedulable"))
    return next((each.message or "the scheduler finds no node" for each in refusals), None)


class Dispatcher:
    def __init__(
        self, client: Client, nodes: Mapping[str, Node], inventories: Inventories, bindings: Bindings, silence: float
    ) -> None:
        self._due = asyncio.Event()
        self.pods = PinnedPods(client, self._due.set)
        self._rivals = Rivals(client, silence, self.touch)
        self._client = client
        self._nodes = nodes
        self._inventories = inventories
        self._bindings = bindings
        self._views: dict[str, tuple[Stored, NodeView]] = {}
        self._reserved_at: dict[str, tuple[Send, float]] = {}
        self._refused_at: dict[str, float] = {}
        self._planning_seconds = 0.0
        self._counting = False
        """Whether some pod's time is running, so that a round is due even if nothing changes."""

    def touch(self) -> None:
        """Something has changed that matters only while a pod waits."""
        if self.pods.by_uid:
            self._due.set()

    async def run(self, leadership: Leadership, period: float) -> None:
        async def one_round() -> None:
            await leadership.wait()
            try:
                await self._round()
            except (ValueError, LookupError):  # One odd pod must not end the operator, and with it all bindings.
                log.exception("cannot place pinned pods")

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._rivals.run())
            listed_at: float | None = None
            while True:
                # After a relist kopf tells of no deletion that it has missed. The server scans every pod for
                # this list, so it is made only while there is a pod that could have gone.
                if listed_at is None or (self.pods.by_uid and time.monotonic() - listed_at >= period):
                    await until_done("listing pinned pods")(self.pods.list_again)
                    listed_at = time.monotonic()
                await until_done("placing pinned pods")(one_round)
                await asyncio.sleep(2 * self._planning_seconds)  # In a large fleet, bindings get their share of time.
                await wait(self._due, 1 if self._counting else period)

    def _given_up(self, uid: str) -> bool:
        return uid in self._refused_at and time.monotonic() - self._refused_at[uid] > _UNSCHEDULABLE_SECONDS

    async def _round(self) -> None:
        self._due.clear()
        for name in list(self._inventories.doubted):
            await self._inventories.current(name)
        unbound = [pod for pod in self.pods.oldest_first() if not pod.node_name]
        self._refused_at = {
            pod.uid: self._refused_at.get(pod.uid, time.monotonic()) for pod in unbound if unschedulable(pod)
        }
        waiting = [pod for pod in unbound if not self._given_up(pod.uid)]
        views = await self._current_views() if waiting else {}
        started = time.monotonic()
        decisions = await asyncio.to_thread(plan, waiting, list(views.values())) if waiting else {}
        self._planning_seconds = time.monotonic() - started
        reserving = list(self._reserve(decisions))
        if reserving:
            await all_of(*reserving)
            self._due.set()  # The next round sees what the nodes look like with them.
        self._reserved_at = {
            uid: self._reserved_at[uid] if self._reserved_at.get(uid, (None,))[0] == decision else (decision, started)
            for uid, decision in decisions.items()
            if isinstance(decision, Send) and uid in self.pods.by_uid and gates.is_gated(self.pods.by_uid[uid])
        }
        self._counting = bool(self._reserved_at) or any(pod.uid in self._refused_at for pod in waiting)
        await all_of(*(self._act(pod, decisions.get(pod.uid), views) for pod in unbound))

    async def _current_views(self) -> dict[str, NodeView]:
        views = {}
        for position, (name, stored) in enumerate(sorted(self._inventories.items.items())):
            node, known = self._nodes.get(name), self._views.get(name)
            if not (known and known[0] is stored and known[1].node is node):
                known = stored, node_view(DeviceInventory(metadata=Metadata(name=name), status=stored.status()), node)
                if position % 100 == 99:
                    await asyncio.sleep(0)
            views[name] = known
        self._views = views
        return {name: view for name, (_, view) in views.items()}

    def _reserve(self, decisions: Mapping[str, Decision]) -> Iterator[Awaitable[None]]:
        wanted: dict[str, list[Reservation]] = {}
        for decision in decisions.values():
            if isinstance(decision, Send) and decision.reservations:
                wanted.setdefault(decision.node, []).extend(decision.reservations)
        items = self._inventories.items
        for name in wanted.keys() & items.keys() | {name for name, stored in items.items() if stored.has_reservations}:
            status = items[name].status()
            # A pod that the scheduler has bound keeps its reservation until it starts.
            bound = [
                each
                for each in status.reservations
                if each.pod_uid not in decisions
                and (pod := self.pods.by_uid.get(each.pod_uid))
                and pod.node_name == name
            ]
            reservations = bound + wanted.get(name, [])
            if sorted(map(repr, reservations)) != sorted(map(repr, status.reservations)):
                listed = [each.to_json() for each in reservations] or None
                yield self._inventories.patch_status(items[name], {"reservations": listed})

    async def _act(self, pod: Pod, decision: Decision | None, views: Mapping[str, NodeView]) -> None:
        if isinstance(decision, Wait):
            await self._explain(pod, decision.reason, decision.message)
        elif not gates.is_gated(pod):
            if message := unschedulable(pod):
                await self._explain(pod, Waiting.UNSCHEDULABLE, message)
        elif isinstance(decision, Release) or (decision and self._is_safe(pod, decision, views[decision.node])):
            try:
                self.pods.put(await self._client.patch(PODS, pod.name, gates.opening(pod, decision), pod.namespace))
            except ApiError as error:
                if error.status in (403, 422):  # Somebody's policy forbids it, and the other pods need not wait.
                    await self._explain(pod, Waiting.UNSCHEDULABLE, f"its gate cannot be lifted: {error}")
                elif error.status in (404, 409):
                    await self.pods.read_again(pod)
                else:
                    raise

    def _is_safe(self, pod: Pod, send: Send, view: NodeView) -> bool:
        if not send.reservations:
            return True
        rivals = self._rivals.pods()
        # Only a reservation that stands in the inventory as it is now, which the agent has been told of.
        stored = self._views[send.node][0]
        if self._inventories.items.get(send.node) is not stored or any(
            each not in view.reservations for each in send.reservations
        ):
            return False
        if time.monotonic() - self._reserved_at.get(pod.uid, (send, time.monotonic()))[1] > _CONTEST_SECONDS:
            return True
        reserved = {each.pod_uid for _, other in self._views.values() for each in other.reservations}
        assigned = {each.pod_uid for each in stored.status().assignments}
        return rivals is not None and not gates.is_contested(send, view, rivals, reserved | assigned)

    async def _explain(self, pod: Pod, reason: Waiting, message: str) -> None:
        wanted = wanted_bindings.pending(pod, reason, message)
        # A pod that asks for no device never gets a binding to replace this one.
        lasting = pod.resources or reason not in (Waiting.OTHER_GATES, Waiting.UNSCHEDULABLE)
        if lasting and not self._bindings.is_settled(wanted) and not await self._bindings.ensure(wanted):
            await self.pods.read_again(pod)
