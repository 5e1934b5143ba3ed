"""Finds a preemption for each pinned pod that waits for particular devices, and carries it out.

A scheduler preempts for a pod that was handed off to it. It cannot for a pod that needs steering, because it does not
know which pod holds which device. `victims` then makes the choice, and this module reads what that needs.

The operator caches no running pod, so it reads the pods of a few nodes in each round, and remembers their lowest
priority. After a restart, a pod's awaited devices lead to the node on which its victims are ending.
"""

import asyncio
import logging
import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from devledger.api.core import NodeTerm, Pod
from devledger.api.model import Json
from devledger.api.status import Reservation
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, TooManyRequestsError
from devledger.cluster.kinds import DISRUPTION_BUDGETS, NODES, PODS, PRIORITY_CLASSES, VOLUME_CLAIMS, VOLUMES
from devledger.controller.caches import Caches
from devledger.controller.inventories.packed import PackedInventory
from devledger.controller.pins import victims
from devledger.controller.pins.evictions import evict_victims
from devledger.controller.pins.neighbour_check import read_peers
from devledger.controller.pins.victims import Hindrance, NodeScene, Preemption, Preemptor
from devledger.controller.pins.views import CachedView
from devledger.placement import hand_off
from devledger.placement.decision import AwaitedDevices, Decision, Wait
from devledger.placement.fleet import Fleet
from devledger.placement.node_constraints import find_obstacle
from devledger.placement.node_fit import PodToPlace
from devledger.placement.pins import Pin, read_pod_pin
from devledger.placement.survey import NodeSurvey
from devledger.placement.waiting import TEMPORARY_REASONS
from devledger.runtime.clock import Clock

log = logging.getLogger(__name__)

RETRY_SECONDS = 10
"""How long the result for one pod and one node is trusted. The operator watches no budget and no running pod."""
_MAX_NODES_PER_ROUND = 32
_DEFAULT_SCHEDULER = "default-scheduler"


def list_candidate_nodes(pod: Pod, decision: Decision | None, survey: NodeSurvey | None) -> Collection[str]:
    """Returns the nodes on which preempting for the pod is the operator's job, and not its scheduler's.

    Another scheduler has rules of its own for preemption, and may not even place the pod afterwards.
    """
    if survey is None or not isinstance(decision, Wait) or decision.reason not in TEMPORARY_REASONS:
        return ()
    if pod.preemption_policy == "Never" or pod.scheduler_name != _DEFAULT_SCHEDULER:
        return ()
    if hand_off.is_handed_off(pod):
        return survey.mixed if hand_off.can_be_invited(pod) and hand_off.is_beyond_its_scheduler(pod) else ()
    if pod.claimed and not survey.names_devices:
        return survey.mixed  # On the other nodes, the pod fares as it would without its pin.
    return survey.suitable


class _LowestPriority(NamedTuple):
    """The lowest priority among a node's holders. It is trusted until the node's inventory changes."""

    inventory: PackedInventory
    priority: float


@dataclass
class _Attempt:
    """What is known of the preemption for one pod."""

    outranks_nobody: bool
    preemption: Preemption | None = None
    hindrance: Hindrance | None = None
    refusal: Hindrance | None = None
    """Why the API server has refused the latest evictions."""
    retry_at_by_node: dict[str, float] = field(default_factory=dict)


@dataclass
class _Round:
    """What has been read and decided in one round."""

    views: Mapping[str, CachedView]
    pods: Sequence[Pod]
    """The pods that have a valid pin."""
    surveys: Mapping[str, NodeSurvey]
    scenes: dict[str, NodeScene] = field(default_factory=dict)
    promised: list[AwaitedDevices] = field(default_factory=list)
    fleet: Fleet | None = None


class Preemptions:
    def __init__(self, client: Client, caches: Caches, clock: Clock) -> None:
        self.has_work_left = False
        """The latest round has left some nodes or preemptions for the next."""
        self._client = client
        self._caches = caches
        self._clock = clock
        self._attempts: dict[str, _Attempt] = {}
        self._lowest_priorities: dict[str, _LowestPriority] = {}

    @property
    def has_retries(self) -> bool:
        """Whether a round is due after `RETRY_SECONDS`, even if nothing changes."""
        return any(attempt.retry_at_by_node for attempt in self._attempts.values())

    def list_promised_devices(self) -> dict[str, list[AwaitedDevices]]:
        """Returns, by UID, the devices that are being freed for each pod."""
        promised = {}
        for uid, attempt in self._attempts.items():
            if attempt.preemption and attempt.preemption.devices:
                promised[uid] = attempt.preemption.devices
        return promised

    async def plan(
        self,
        pods: Sequence[Pod],
        decisions: Mapping[str, Decision],
        surveys: Mapping[str, NodeSurvey],
        views: Mapping[str, CachedView],
        stored_reservations: Mapping[str, Sequence[Reservation]],
    ) -> dict[str, Decision]:
        """Returns the decisions, in which each preemptor awaits the devices of its victims. Nobody is evicted yet."""
        self.has_work_left = False
        this_round = _Round(views, [pod for pod in pods if pod.uid in surveys], surveys)
        attempts = {}
        revised = dict(decisions)
        for pod in pods:
            decision = decisions.get(pod.uid)
            if not isinstance(decision, Wait):
                continue
            if candidates := list_candidate_nodes(pod, decision, surveys.get(pod.uid)):
                awaited_nodes = _find_awaited_nodes(pod, stored_reservations)
                attempt = self._attempts.get(pod.uid)
                try:
                    attempt = attempt or _Attempt(await self._outranks_nobody(pod))
                    await self._update_attempt(attempt, pod, candidates, awaited_nodes, this_round)
                except ApiError as error:  # This pod must not hold up the others.
                    log.warning("cannot look for pods to preempt for %s/%s: %s", pod.namespace, pod.name, error)
                if attempt:
                    attempts[pod.uid] = attempt
                    decision = revised[pod.uid] = _revise_wait(decision, attempt)
            this_round.promised += decision.awaited
        self._attempts = attempts
        if not attempts:
            self._lowest_priorities.clear()
        return revised

    async def _outranks_nobody(self, pod: Pod) -> bool:
        """Spares the usual pod, which has no priority, a look at any node."""
        if pod.priority > 0:
            return False
        values = [priority_class["value"] async for priority_class in self._client.items(PRIORITY_CLASSES)]
        return all(value >= pod.priority for value in values)

    async def _update_attempt(
        self,
        attempt: _Attempt,
        pod: Pod,
        candidates: Collection[str],
        awaited_nodes: Container[str],
        this_round: _Round,
    ) -> None:
        if attempt.outranks_nobody:
            return
        now = self._clock.monotonic()
        attempt.retry_at_by_node = {node: at for node, at in attempt.retry_at_by_node.items() if now < at}
        if attempt.preemption:
            node = attempt.preemption.node
            if node in attempt.retry_at_by_node and self._is_known(node, this_round):
                return
            attempt.retry_at_by_node.pop(node, None)
            awaited_nodes = {node}

        scenes = await self._read_promising_nodes(attempt, pod, candidates, awaited_nodes, this_round)
        if scenes is None:
            return
        attempt.preemption = None
        if not attempt.retry_at_by_node:
            attempt.hindrance = None
            if not scenes:
                attempt.refusal = None
        if not scenes:
            return
        # The more nodes there are, the later each is read again, so a pod that cannot preempt causes a bounded load.
        batches = math.ceil(len(candidates) / _MAX_NODES_PER_ROUND)
        for scene in scenes:
            attempt.retry_at_by_node[scene.name] = now + batches * RETRY_SECONDS
        results = await self._choose_on_each_node(pod, scenes, this_round)
        preemptions = [result for result in results if isinstance(result, Preemption)]
        hindrances = [result for result in results if isinstance(result, Hindrance)]
        attempt.preemption = min(preemptions, key=Preemption.measure_cost, default=None)
        attempt.hindrance = hindrances[0] if hindrances else attempt.hindrance
        if attempt.preemption:
            attempt.retry_at_by_node[attempt.preemption.node] = now + RETRY_SECONDS
        else:
            attempt.refusal = None

    def _is_known(self, node: str, this_round: _Round) -> bool:
        lowest = self._lowest_priorities.get(node)
        cached = this_round.views.get(node)
        return lowest is not None and cached is not None and lowest.inventory is cached.inventory

    async def _read_promising_nodes(
        self,
        attempt: _Attempt,
        pod: Pod,
        candidates: Collection[str],
        awaited_nodes: Container[str],
        this_round: _Round,
    ) -> list[NodeScene] | None:
        """Returns some of the nodes that have holders of a lower priority, or None if the pod must wait its turn."""
        unnarrowed_pod = hand_off.without_label_requirements(pod)
        ranked = []
        for node in candidates:
            lowest_priority = self._lowest_priorities[node].priority if self._is_known(node, this_round) else None
            if lowest_priority is not None and lowest_priority >= pod.priority:
                continue
            view = this_round.views[node].view
            if node in attempt.retry_at_by_node or view.not_ready_reason:
                continue
            if not find_obstacle(unnarrowed_pod, node, view.node):
                ranked.append((node not in awaited_nodes, lowest_priority is None, lowest_priority or 0, node))

        nodes = [node for *_, node in sorted(ranked)[:_MAX_NODES_PER_ROUND]]
        unread_nodes = [node for node in nodes if node not in this_round.scenes]
        if len(ranked) > len(nodes):
            self.has_work_left = True
        if unread_nodes and len(this_round.scenes) >= _MAX_NODES_PER_ROUND:
            self.has_work_left = True
            return None
        for node in unread_nodes:
            this_round.scenes[node] = await self._read_scene(this_round.views[node])
        return [this_round.scenes[node] for node in nodes if self._lowest_priorities[node].priority < pod.priority]

    async def _read_scene(self, cached: CachedView) -> NodeScene:
        node = cached.view.name
        pods = [pod async for pod in self._client.items(PODS, fields=f"spec.nodeName={node}")]
        manifest = await self._client.get(NODES, node)
        status, _ = cached.inventory.unpack()
        scene = NodeScene(node, status, manifest or {}, pods)
        lowest_priority = victims.find_lowest_priority(scene) if manifest else float("inf")
        self._lowest_priorities[node] = _LowestPriority(cached.inventory, lowest_priority)
        return scene

    async def _choose_on_each_node(
        self, pod: Pod, scenes: Sequence[NodeScene], this_round: _Round
    ) -> list[Preemption | Hindrance | None]:
        manifest = await self._client.get(PODS, pod.name, pod.namespace)
        if manifest is None or manifest["metadata"]["uid"] != pod.uid or manifest["spec"].get("nodeName"):
            return []
        volume_terms = await self._read_volume_terms(manifest)
        if volume_terms is None:
            return [Hindrance("a PersistentVolumeClaim of the pod does not exist")]
        peers = await read_peers(self._client, manifest)
        namespaces: set[str] = set()
        for scene in scenes:
            namespaces.update(holder.pod.namespace for holder in victims.list_holders(scene))
        budgets = []
        for namespace in namespaces:
            budgets += [budget async for budget in self._client.items(DISRUPTION_BUDGETS, namespace)]
        nodes = dict(self._caches.nodes)

        def choose() -> list[Preemption | Hindrance | None]:
            this_round.fleet = this_round.fleet or _build_fleet(this_round)
            unnarrowed_pod = hand_off.without_label_requirements(pod)
            pod_to_place = PodToPlace(unnarrowed_pod, read_pod_pin(pod) or Pin(), this_round.fleet, excluded_nodes={})
            preemptor = Preemptor(pod_to_place, manifest, peers, volume_terms, this_round.surveys[pod.uid].suitable)
            return [victims.choose_victims(preemptor, scene, nodes, budgets, this_round.promised) for scene in scenes]

        return await asyncio.to_thread(choose)  # In a large fleet, this would block other tasks.

    async def _read_volume_terms(self, pod: Json) -> list[list[NodeTerm]] | None:
        """Returns the node affinity of each volume that has one, or None if a claim for a volume is missing."""
        all_terms = []
        for volume in pod["spec"].get("volumes", ()):
            if "persistentVolumeClaim" not in volume:
                continue
            claim_name = volume["persistentVolumeClaim"]["claimName"]
            claim = await self._client.get(VOLUME_CLAIMS, claim_name, pod["metadata"]["namespace"])
            if claim is None:
                return None
            volume_name = claim["spec"].get("volumeName")
            bound_volume = await self._client.get(VOLUMES, volume_name) if volume_name else None
            if bound_volume and "nodeAffinity" in bound_volume["spec"]:
                terms = bound_volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
                all_terms.append([NodeTerm.model_validate(term) for term in terms])
        return all_terms

    async def evict(self, pods: Mapping[str, Pod]) -> None:
        """Evicts the victims of each preemptor among `pods` for which their devices are kept by now."""
        for uid, attempt in self._attempts.items():
            preemption = attempt.preemption
            if not preemption or not preemption.victims or not self._are_devices_kept(uid, preemption):
                continue
            pod = pods[uid]
            try:
                await evict_victims(self._client, pod, preemption, self._clock)
            except TooManyRequestsError:
                attempt.preemption = None
                attempt.refusal = victims.FORBIDDEN_BY_BUDGET
            except ApiError as error:  # Its text may name another namespace's pod, so only the log has it.
                log.warning("cannot preempt for %s/%s: %s", pod.namespace, pod.name, error)
                attempt.preemption = None
                attempt.refusal = Hindrance("the API server has refused an eviction; the operator's log says why")
            else:
                attempt.preemption = preemption._replace(victims=())
                attempt.refusal = None
            self.has_work_left = True
            # The pods and budgets that other preemptions were chosen from have changed.
            for other in self._attempts.values():
                if other.preemption and other.preemption.victims:
                    other.retry_at_by_node.clear()
            return

    def _are_devices_kept(self, uid: str, preemption: Preemption) -> bool:
        inventory = self._caches.inventories.items.get(preemption.node)
        if inventory is None:
            return False
        status, _ = inventory.unpack()
        kept: set[tuple[str, str]] = set()
        for reservation in status.reservations:
            if reservation.pod_uid == uid:
                kept.update((reservation.resource, device_id) for device_id in reservation.ids)
        for _, resource, ids in preemption.devices:
            if any((resource, device_id) not in kept for device_id in ids):
                return False
        return True


def _find_awaited_nodes(pod: Pod, stored_reservations: Mapping[str, Sequence[Reservation]]) -> set[str]:
    nodes = set()
    for node, reservations in stored_reservations.items():
        if any(reservation.pod_uid == pod.uid for reservation in reservations):
            nodes.add(node)
    return nodes


def _build_fleet(this_round: _Round) -> Fleet:
    """Builds a fleet that resolves the IDs in the pins of the round's pods. No pod is placed in it."""
    pins = {read_pod_pin(pod) or Pin() for pod in this_round.pods}
    return Fleet([cached.view for cached in this_round.views.values()], pins, resources=(), replanned_uids=())


def _revise_wait(wait: Wait, attempt: _Attempt) -> Wait:
    """Makes the pod await its victims' devices, and adds to its message how the preemption stands."""
    preemption = attempt.preemption
    if preemption and preemption.devices:
        wait = replace(wait, awaited=preemption.devices)
    if preemption and not preemption.victims:
        news = f"the pods that are in its way on {preemption.node} are ending"
    elif attempt.refusal:
        news = f"no pod is preempted: {attempt.refusal.message}"
    elif attempt.hindrance and not preemption:
        news = f"no pod is preempted: {attempt.hindrance.message}"
    else:
        return wait
    return replace(wait, message=f"{wait.message}; {news}", busy=[])
