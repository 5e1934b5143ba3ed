"""Brings pinned pods to their devices: by creating a claim, or by reserving devices and then lifting a gate.

The work is done in rounds. Each round looks at all pinned pods that have no node yet, and takes these steps:

1. Plan: decide for each pod, check that the nodes that were picked have the CPU and memory, and choose victims.
2. Create or replace the claims.
3. Label the nodes that pods are kept off, so that those pods can be handed off to their scheduler.
4. Write the reservations into the inventories, and nominate the gated pods to the nodes of their reservations.
5. Evict the pods that are preempted.
6. Lift the gates of the pods whose reservations or labels are stored, and write a `Pending` binding for the others.

Writing a reservation changes an inventory, which starts the next round. That round sees the reservation stored, and
lifts the gate. Everything that a round must know is in the pods and the inventories, so another replica can take over
between any two writes.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.api.reasons import Waiting
from devledger.api.status import Reservation
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ConflictError, ForbiddenError, InvalidError, NotFoundError
from devledger.cluster.kinds import NODES, PODS
from devledger.cluster.queue import run_all
from devledger.cluster.retry import retry_until_done
from devledger.cluster.watch import PARSE_ERRORS
from devledger.controller.bindings.apply import BindingWriter
from devledger.controller.bindings.plan import Step, build_pending_binding, choose_step
from devledger.controller.caches import Caches
from devledger.controller.garbage_collector import GarbageCollector
from devledger.controller.pins import neighbour_check, plan, preemptions, scheduling_gate
from devledger.controller.pins.claims import ClaimWriter
from devledger.controller.pins.keeper import Keeper
from devledger.controller.pins.node_capacity import NodeCapacity, PodLoad, measure_node_capacity
from devledger.controller.pins.node_exclusions import NodeExclusions
from devledger.controller.pins.node_labeller import NodeLabeller
from devledger.controller.pins.node_traffic import NodeTraffic
from devledger.controller.pins.nominations import Nominator, choose_nominations
from devledger.controller.pins.pods import PinnedPods
from devledger.controller.pins.views import CachedView, NodeViewCache
from devledger.placement import hand_off
from devledger.placement.decision import Decision, Release, Send, Wait
from devledger.placement.survey import NodeSurvey, survey_nodes
from devledger.placement.wait_messages import describe_holders
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)

_MAX_PLANS_PER_ROUND = 4
_TIMER_CHECK_SECONDS = 1
_RETRY_SECONDS = 2


class PinScheduler:
    def __init__(
        self,
        client: Client,
        caches: Caches,
        views: NodeViewCache,
        pods: PinnedPods,
        keeper: Keeper,
        bindings: BindingWriter,
        claims: ClaimWriter,
        collector: GarbageCollector,
        clock: Clock | None = None,
    ) -> None:
        self._client = client
        self._caches = caches
        self._views = views
        self._pods = pods
        self._keeper = keeper
        self._bindings = bindings
        self._claims = claims
        self._python_gc = collector
        self._clock = clock or Clock()

        self._nominator = Nominator(client, pods, self._clock)
        self._traffic = NodeTraffic(client, self._clock)
        self._labeller = NodeLabeller(client, caches, self._clock)
        self._preemptions = preemptions.Preemptions(client, caches, self._clock)
        self._exclusions = NodeExclusions()
        self._destinations: dict[str, plan.Destination] = {}
        self._ungated_since: dict[str, float] = {}
        """By UID, when each pod was first seen without its gate."""
        self._queued_since: dict[str, float] = {}
        """By UID, when each pod was first seen with only Volcano's gate left."""

        self._planned_views: dict[str, CachedView] = {}
        """By node, the views on which the latest plan was based."""
        self._surveys: dict[str, NodeSurvey] = {}
        """By UID, how the latest plan has sorted the nodes for each pod."""
        self._planning_seconds = 0.0
        """How long the latest round spent on planning."""
        self._write_errors: set[str] = set()
        """The messages of the writes that failed in the latest round."""
        self._has_running_timers = False
        """Whether some pod has a time limit running, so that a round is due even if nothing changes."""

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]], period: float) -> None:
        """Runs a round after each change, and at least every `period` seconds, until cancelled.

        `wait_for_leadership` returns once this replica may write.
        """
        async with asyncio.TaskGroup() as tasks:
            await self._pods.watch.synced.wait()
            while True:
                await retry_until_done("placing pinned pods")(self._run_round_and_log, wait_for_leadership)
                # In a large fleet, planning takes at most a third of the time. The rest is left for the bindings.
                await self._clock.sleep(2 * self._planning_seconds)
                timer = tasks.create_task(self._make_round_due_after(self._compute_seconds_to_next_round(period)))
                await self._pods.round_due.wait()
                timer.cancel()

    async def _make_round_due_after(self, seconds: float) -> None:
        await self._clock.sleep(seconds)
        self._pods.round_due.set()

    def _compute_seconds_to_next_round(self, period: float) -> float:
        if self._has_running_timers:
            return _TIMER_CHECK_SECONDS
        if self._write_errors:
            return _RETRY_SECONDS
        if self._preemptions.has_retries:
            return min(period, preemptions.RETRY_SECONDS)
        return period

    async def _run_round_and_log(self, wait_for_leadership: Callable[[], Awaitable[None]]) -> None:
        await wait_for_leadership()
        already_logged = self._write_errors
        self._write_errors = set()
        try:
            await self._run_round()
        except PARSE_ERRORS:  # A fault here must not end the operator, and with it the upkeep of all bindings.
            log.exception("cannot place pinned pods")
        for message in self._write_errors - already_logged:
            log.warning("placing pinned pods: %s", message)

    async def _run_round(self) -> None:
        self._pods.round_due.clear()
        await self._reread_stale_objects()
        now = self._clock.monotonic()
        unbound = {pod.uid: pod for pod in self._pods.list_in_queue_order() if not pod.node_name}
        self._apply_time_limits(unbound, now)
        handed_over_since = self._queued_since | self._ungated_since
        pods_to_plan = plan.select_pods_to_plan(unbound.values(), handed_over_since, self._claims.refusals, now)
        stored_reservations = self._collect_stored_reservations()

        planned = await self._plan(pods_to_plan, stored_reservations)
        decisions = await self._preemptions.plan(
            pods_to_plan, planned.decisions, self._surveys, self._planned_views, stored_reservations
        )
        planned = planned._replace(decisions=decisions)

        claim_writes = [self._claims.ensure(unbound[uid], claim) for uid, claim in planned.claims.items()]
        await self._write_independently(claim_writes)
        await self._write_independently(self._labeller.list_exclusion_writes(pods_to_plan, decisions, self._surveys))

        reserving_uids = planned.reserving_uids - self._claims.refusals.keys()
        changes = plan.compute_reservation_changes(
            planned.decisions, reserving_uids, stored_reservations, self._pods.by_uid
        )
        await self._write_reservations(changes)

        reservations = plan.list_planned_reservations(planned.decisions, reserving_uids)
        preemptor_uids = self._preemptions.list_promised_devices().keys()
        nominations = choose_nominations(pods_to_plan, reservations, self._planned_views, preemptor_uids)
        await self._write_independently(self._nominator.list_writes(unbound.values(), nominations))
        self._keeper.notify_nominations()
        await self._preemptions.evict(unbound)
        if self._preemptions.has_work_left:
            self._pods.round_due.set()

        self._destinations = plan.track_destinations(self._destinations, pods_to_plan, planned.decisions, now)
        has_ungated_pod = any(plan.has_time_limit(pod, handed_over_since, now) for pod in pods_to_plan)
        self._has_running_timers = bool(self._destinations or self._exclusions or has_ungated_pod)

        self._traffic.start_round(self._destinations)
        pod_writes = [self._reconcile_pod(pod, planned.decisions.get(pod.uid)) for pod in unbound.values()]
        await self._write_independently(pod_writes)
        await self._update_invitations(unbound)

    async def _update_invitations(self, unbound: Mapping[str, Pod]) -> None:
        """Opens its node to each pod that was handed off and has devices reserved. That is like lifting a gate."""
        node_by_invited_uid = {}
        for uid, destination in self._destinations.items():
            pod = unbound[uid]
            node = destination.send.node
            if hand_off.can_be_invited(pod) and (self._labeller.is_invited(pod, node) or await self._may_go(pod)):
                node_by_invited_uid[uid] = node
        await self._write_independently(self._labeller.list_invitation_writes(unbound.values(), node_by_invited_uid))

    async def _reread_stale_objects(self) -> None:
        await self._pods.reread_stale()
        for name in list(self._caches.inventories.stale_names):
            await self._caches.inventories.get_fresh(name)

    def _apply_time_limits(self, unbound: Mapping[str, Pod], now: float) -> None:
        """Forgets the pods that no longer wait, and acts on the time limits that have run out."""
        self._claims.expire(unbound)
        self._exclusions.expire(unbound, now)
        for pod, node in plan.find_passed_over(unbound, self._destinations, now):
            self._exclusions.exclude_passed_over(pod, node, now)
        self._ungated_since = plan.track_ungated(self._ungated_since, unbound.values(), now)
        self._queued_since = plan.track_queued(self._queued_since, unbound.values(), now)

    def _collect_stored_reservations(self) -> dict[str, list[Reservation]]:
        """Returns the reservations by node. Only the few inventories that have any are unpacked."""
        reservations_by_node = {}
        for node, inventory in self._caches.inventories.items.items():
            if inventory.has_reservations:
                status, _ = inventory.unpack()
                reservations_by_node[node] = status.reservations
        return reservations_by_node

    async def _plan(self, pods: Sequence[Pod], stored_reservations: Mapping[str, Sequence[Reservation]]) -> plan.Plan:
        """Makes a plan in which no pod is sent to a node that lacks the CPU or memory for it.

        The operator caches no node's pods, so it reads the capacity only of the nodes that a plan picks. If one of them
        is full, it is excluded, and all pods are planned again.
        """
        self._planning_seconds = 0
        self._surveys = {}
        if not pods:
            return plan.Plan(decisions={}, claims={}, reserving_uids=set())

        uids_with_reservations: set[str] = set()
        for reservations in stored_reservations.values():
            uids_with_reservations.update(reservation.pod_uid for reservation in reservations)
        self._planned_views = await self._views.refresh()
        views = [cached.view for cached in self._planned_views.values()]
        claim_depends_on_decision = self._claims.list_recently_checked()
        capacities: dict[str, NodeCapacity] = {}
        started_at = self._clock.monotonic()
        with self._python_gc.paused():
            self._surveys = await asyncio.to_thread(survey_nodes, pods, views)
        self._planning_seconds += self._clock.monotonic() - started_at
        make_plan = partial(
            plan.make_plan,
            surveys=self._labeller.select_surveys(pods, self._surveys),
            promised_devices=self._preemptions.list_promised_devices(),
        )

        for _ in range(_MAX_PLANS_PER_ROUND):
            started_at = self._clock.monotonic()
            with self._python_gc.paused():
                excluded_nodes = self._exclusions.copy_reasons()
                planned = await asyncio.to_thread(
                    make_plan, pods, views, excluded_nodes, claim_depends_on_decision, uids_with_reservations
                )
            self._planning_seconds += self._clock.monotonic() - started_at
            outdated_uids = await self._update_exclusions(pods, planned, capacities)
            if not outdated_uids:
                return planned

        # The pods that are still looking for a node must not hold up the others. They go on in the next round.
        self._pods.round_due.set()
        return planned.without_pods(outdated_uids)

    async def _update_exclusions(
        self, pods: Sequence[Pod], planned: plan.Plan, capacities: dict[str, NodeCapacity]
    ) -> set[str]:
        """Checks the plan against the nodes' capacity, and returns the pods whose decision no longer holds.

        `capacities` caches, by node, what has been read in this round.
        """
        outdated_uids = await self._exclude_nodes_for_neighbours(pods, planned)
        arriving_by_node: dict[str, list[PodLoad]] = {}
        for pod in pods:
            if pod.uid in outdated_uids:
                continue
            decision = planned.decisions[pod.uid]
            if self._exclusions.allow_fallback_node(pod, decision):
                outdated_uids.add(pod.uid)
                continue

            # Only a pod that is about to be tied to a node needs the check. The scheduler checks for any other.
            requests = self._pods.requests_by_uid.get(pod.uid)
            if not requests or not isinstance(decision, Send):
                continue
            if pod.uid not in planned.reserving_uids or not plan.is_movable(pod):
                continue

            node = decision.node
            arriving = arriving_by_node.setdefault(node, [])
            if not self._exclusions.is_settled(pod, node):
                if node not in capacities:
                    capacities[node] = await self._read_capacity(node)
                capacity = capacities[node].with_pods(arriving)
                if self._exclusions.exclude_if_full(pod, requests, node, capacity, self._clock.monotonic()):
                    outdated_uids.add(pod.uid)
                    continue
            arriving.append(PodLoad(pod.priority, requests))
        return outdated_uids

    async def _exclude_nodes_for_neighbours(self, pods: Sequence[Pod], planned: plan.Plan) -> set[str]:
        """Checks the gated pods that have rules about other pods, and returns those that must go elsewhere."""
        arriving: dict[str, list[Json]] = {}
        unchecked = []
        for pod in pods:
            decision = planned.decisions[pod.uid]
            manifest = self._pods.manifests_by_uid.get(pod.uid)
            if manifest is None or not isinstance(decision, Send):
                continue
            destination = self._destinations.get(pod.uid)
            is_settled = (destination and destination.send == decision) or self._exclusions.is_settled(
                pod, decision.node
            )
            if scheduling_gate.is_gated(pod) and pod.uid in self._surveys and not is_settled:
                unchecked.append((pod, manifest, decision.node))
            else:
                arriving.setdefault(decision.node, []).append(manifest)

        outdated_uids = set()
        for pod, manifest, node in unchecked:
            suitable_nodes = self._surveys[pod.uid].suitable
            conflict = await neighbour_check.find_conflict(
                self._client, manifest, node, self._caches.nodes, suitable_nodes, arriving
            )
            if conflict:
                self._exclusions.exclude_for_neighbours(pod, node, conflict, self._clock.monotonic())
                outdated_uids.add(pod.uid)
            else:
                arriving.setdefault(node, []).append(manifest)
        return outdated_uids

    async def _read_capacity(self, node: str) -> NodeCapacity:
        pods_on_node = [pod async for pod in self._client.items(PODS, fields=f"spec.nodeName={node}")]
        node_object = await self._client.get(NODES, node)
        return measure_node_capacity(node_object or {}, pods_on_node)

    async def _write_independently(self, writes: Sequence[Awaitable[None]]) -> None:
        """Runs the writes concurrently. A failure affects only its own pod or node, and a later round retries it."""

        async def record_error(write: Awaitable[None]) -> None:
            try:
                await write
            except ApiError as error:
                self._write_errors.add(str(error))

        await run_all(*map(record_error, writes))

    async def _write_reservations(self, changes: Mapping[str, Sequence[Reservation]]) -> None:
        inventories = self._caches.inventories
        writes = []
        for node, reservations in changes.items():
            inventory = inventories.items.get(node)
            if inventory is None:
                continue
            entries = [reservation.to_json() for reservation in reservations]
            status = {"reservations": entries or None}  # In a merge patch, null removes the field.
            writes.append(inventories.patch_status(node, inventory.uid, status))
        await self._write_independently(writes)

    async def _reconcile_pod(self, pod: Pod, decision: Decision | None) -> None:
        """Lifts the pod's gate if it is time, and otherwise reports why the pod waits.

        `decision` is None for a pod that was left out of the plan.
        """
        if claim_refusal := self._claims.refusals.get(pod.uid):
            decision = Wait(Waiting.CLAIM_REFUSED, claim_refusal)
        elif isinstance(decision, Wait) and self._exclusions.has_run_out_of_nodes(pod, decision):
            decision = Wait(Waiting.UNSCHEDULABLE, plan.find_scheduler_refusal(pod) or decision.message)
        elif isinstance(decision, Send | Release) and await self._may_lift_gate(pod, decision):
            patch_refusal = await self._lift_gate(pod, decision)
            if patch_refusal is None:
                return
            decision = patch_refusal
        elif isinstance(decision, Release) and pod.gates and self._labeller.is_failing(decision):
            decision = Wait(Waiting.UNSCHEDULABLE, "its gate stays until the nodes that do not suit it are labelled")
        await self._report_pending(pod, decision)

    async def _may_lift_gate(self, pod: Pod, decision: Send | Release) -> bool:
        if not scheduling_gate.is_gated(pod):
            return False
        if isinstance(decision, Release):
            return decision.exclusion_label not in self._labeller.incomplete_labels
        return await self._may_go(pod)

    async def _may_go(self, pod: Pod) -> bool:
        """Whether the pod's reservations are stored, and nothing on its node is in the way."""
        destination = self._destinations.get(pod.uid)
        if destination is None or not destination.send.reservations:
            return True  # No device is reserved for the pod, so there is nothing to wait for.

        planned_view = self._planned_views[destination.send.node]
        if not all(reservation in planned_view.view.reservations for reservation in destination.send.reservations):
            return False  # The agent cannot know of the reservation yet.
        nominated = self._keeper.list_nominated_pods(destination.send.node)
        if not await self._traffic.is_clear(pod, planned_view, nominated):
            return False
        # If the inventory has changed since the plan, the next round checks the reservation against it. The same goes
        # for a pod that has changed, for example by its nomination.
        is_same_inventory = self._caches.inventories.items.get(destination.send.node) is planned_view.inventory
        return is_same_inventory and self._pods.by_uid.get(pod.uid) is pod

    async def _lift_gate(self, pod: Pod, decision: Send | Release) -> Wait | None:
        """Patches the pod. Returns a reason to report if an admission policy forbids the patch."""
        patch = scheduling_gate.build_lifting_patch(pod, decision)
        try:
            response = await self._client.patch(PODS, pod.name, patch, pod.namespace)
        except (NotFoundError, ConflictError):
            await self._pods.reread(pod)
        except (ForbiddenError, InvalidError) as error:
            return Wait(Waiting.UNSCHEDULABLE, f"its gate cannot be lifted: {error}")
        else:
            self._pods.record_write(response)
        return None

    async def _report_pending(self, pod: Pod, decision: Decision | None) -> None:
        """Writes the pod's `Pending` binding, if there is something to say that the binding does not say yet."""
        explanation = plan.explain_pending(pod, decision, self._measure_seconds_with_scheduler(pod))
        if explanation is None:
            return
        wanted = build_pending_binding(
            pod, explanation.reason, explanation.message + self._name_holders(pod, explanation)
        )
        if choose_step(self._caches.bindings.items.get(wanted.key), wanted) is Step.NONE:
            return
        pod_exists = await self._bindings.ensure(wanted)
        if not pod_exists:
            await self._pods.reread(pod)

    def _name_holders(self, pod: Pod, wait: Wait) -> str:
        """Names the holders in the pod's own namespace, if its pin names devices. Any others change too often."""
        survey = self._surveys.get(pod.uid)
        if not wait.busy or survey is None or not survey.names_devices:
            return ""
        status, _ = self._planned_views[wait.busy[0].node].inventory.unpack()
        return describe_holders(status, wait.busy, pod.namespace)

    def _measure_seconds_with_scheduler(self, pod: Pod) -> float:
        """Returns for how long the pod has had its destination, or has been without its gate."""
        destination = self._destinations.get(pod.uid)
        since = destination.since if destination else self._ungated_since.get(pod.uid)
        if since is None:
            return 0
        return self._clock.monotonic() - since
