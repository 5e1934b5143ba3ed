"""Keeps a workload's devices while its pod is replaced, by writing the keeps and the stand-in pods of each node.

A pod can end within moments of its deletion, and its stand-in must be nominated by then. So the webhook creates the
stand-in before the API server carries out the deletion. Any replica may do that, because creating it twice is harmless.

The leader's loop does everything else: the keeps, the stand-ins of pods that end in other ways, and removing both.
That loop never waits for the pin scheduler, whose rounds take longer in a large fleet. All that it must know is in the
pods and the inventories, so another replica can take over between any two writes.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.api.status import InventoryStatus, KeptDevices
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError, ForbiddenError, InvalidError
from devledger.cluster.kinds import PODS, WEBHOOKS
from devledger.cluster.queue import QueueMetrics, WorkQueue, run_all
from devledger.cluster.watch import Cache, Watch, key_of
from devledger.controller.inventories.packed import PackedInventories
from devledger.controller.pins.keeps import WorkloadPod, parse_workload_pod, plan_keeps
from devledger.controller.pins.pods import PinnedPods
from devledger.controller.pins.scheduling_gate import is_gated
from devledger.controller.pins.stand_ins import STAND_IN, build_stand_in, choose_stand_ins, name_stand_in
from devledger.controller.settings import OperatorSettings
from devledger.placement.workloads import identify_pod
from devledger.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_ON_A_NODE_SELECTOR = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
"""To a watch with this selector, a pod that ends looks deleted. The scheduler stops counting it at the same moment."""
_EXPIRY_CHECK_SECONDS = 1
_MAX_DELETION_DELAY = timedelta(seconds=10)
"""How long a stand-in stays although its pod is not being deleted. A later admission step may refuse the deletion."""


class _StandIn(NamedTuple):
    node: str
    pod: Pod


def _parse_stand_in(obj: Json) -> _StandIn:
    pod = Pod.model_validate(obj)
    return _StandIn(pod.node_terms[0].match_fields[0].values[0], pod)


class Keeper:
    """The owner of the object must run its `watches`."""

    def __init__(
        self,
        client: Client,
        options: OperatorSettings,
        inventories: PackedInventories,
        pinned_pods: PinnedPods,
        metrics: QueueMetrics,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._client = client
        self._namespace = options.namespace
        self._period = timedelta(seconds=options.keep_period)
        self._inventories = inventories
        self._pinned_pods = pinned_pods
        self._clock = clock
        self._queue = WorkQueue[str]("keeping devices on", metrics)

        self._pods_by_node: defaultdict[str, dict[str, WorkloadPod]] = defaultdict(dict)
        """By node, and then by UID."""
        self._next_expiry: dict[str, datetime] = {}
        """By node, when its next keep or stand-in expires. Only the nodes on which a pod is being replaced are here."""

        self._stand_ins = Cache(_parse_stand_in, self._on_stand_in_changed)
        workload_pods = Cache(parse_workload_pod, self._on_workload_pod_changed)
        timeout = options.watch_timeout
        self.watches = [
            Watch(
                client, PODS, workload_pods, idle_timeout=timeout, fields=_ON_A_NODE_SELECTOR, labels=names.PINNED_LABEL
            ),
            Watch(client, PODS, self._stand_ins, idle_timeout=timeout, namespace=self._namespace, labels=STAND_IN),
        ]

    def list_nominated_pods(self, node: str) -> list[Pod]:
        """Returns the gated pods for which the scheduler keeps room on the node: stand-ins, and pinned pods."""
        pinned = [pod for pod in self._pinned_pods.by_uid.values() if pod.nominated_node == node and is_gated(pod)]
        return [*self._list_stand_ins(node), *pinned]

    def _list_stand_ins(self, node: str) -> list[Pod]:
        return [stand_in.pod for stand_in in self._stand_ins.items.values() if stand_in.node == node]

    def notify_inventory_change(self, node: str) -> None:
        inventory = self._inventories.items.get(node)
        if node in self._pods_by_node or node in self._next_expiry or (inventory and inventory.has_keeps):
            self._queue.add(node, urgent=node in self._next_expiry)

    def notify_nominations(self) -> None:
        """Reports that a successor may have been nominated, or may have lost its nomination."""
        for node in self._next_expiry:
            self._queue.add(node)

    async def prepare_for_deletion(self, client: Client, obj: Json) -> None:
        """Nominates a stand-in for a pod that is about to be deleted. `client` must not be fenced.

        Anybody can call the webhook, so `obj` only says which of the cached pods is meant.
        """
        node = obj["spec"]["nodeName"]
        pod = self._pods_by_node.get(node, {}).get(obj["metadata"]["uid"])
        inventory = self._inventories.items.get(node)
        if pod is None or inventory is None:
            return
        status, _ = inventory.unpack()
        now = self._clock.now()
        keeps = plan_keeps(status, {pod.uid: pod._replace(deleted_at=now)}, now, self._period)
        own_keeps = [keep for keep in keeps if keep.pod_uid == pod.uid]
        for name, stand_in_keeps in choose_stand_ins(own_keeps, status, successor_keys=()).items():
            await self._create(client, node, build_stand_in(name, node, stand_in_keeps, pod))

    async def run(self, wait_for_leadership: Callable[[], Awaitable[None]]) -> None:
        """Runs until cancelled. `wait_for_leadership` returns once this replica may write."""
        for watch in (*self.watches, self._pinned_pods.watch):
            await watch.synced.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run(self._reconcile, wait_for_leadership))
            while True:
                await self._clock.sleep(_EXPIRY_CHECK_SECONDS)
                for node, expiry in self._next_expiry.items():
                    if expiry <= self._clock.now():
                        self._queue.add(node)

    def _on_workload_pod_changed(self, _key: str, old: WorkloadPod | None, new: WorkloadPod | None) -> None:
        if old:
            del self._pods_by_node[old.node][old.uid]
            if not self._pods_by_node[old.node]:
                del self._pods_by_node[old.node]
            self._queue.add(old.node)
        if new:
            self._pods_by_node[new.node][new.uid] = new
            self._queue.add(new.node, urgent=new.deleted_at is not None)

    def _on_stand_in_changed(self, _key: str, old: _StandIn | None, new: _StandIn | None) -> None:
        for stand_in in filter(None, (old, new)):
            self._queue.add(stand_in.node)
        if new is None:
            self._pinned_pods.notify_change()  # A gate may have been waiting for the room.

    async def _reconcile(self, node: str) -> None:
        inventory = await self._inventories.get_fresh(node)
        status, parse_error = inventory.unpack() if inventory else (InventoryStatus(), None)
        pods = dict(self._pods_by_node.get(node, {}))
        keeps = plan_keeps(status, pods, self._clock.now(), self._period)

        early_stand_ins = self._find_early_stand_ins(node, pods)
        expiries = [keep.until for keep in keeps if keep.until] + list(early_stand_ins.values())
        if expiries:
            self._next_expiry[node] = min(expiries)
        else:
            self._next_expiry.pop(node, None)

        wanted = {}
        if expiries:
            wanted = choose_stand_ins(keeps, status, self._list_successor_keys(node, status, keeps, pods))
        writes = [self._reconcile_stand_ins(node, wanted, early_stand_ins, pods)]
        if inventory and not parse_error and keeps != status.kept:
            entries = [keep.to_json() for keep in keeps]
            writes.append(self._inventories.patch_status(node, inventory.uid, {"kept": entries or None}))
        await run_all(*writes)

    def _find_early_stand_ins(self, node: str, pods: Mapping[str, WorkloadPod]) -> dict[str, datetime]:
        """Returns the new stand-ins whose pod's deletion has yet to be seen, each with the time at which it expires."""
        names_of_staying_pods = {name_stand_in(pod.uid) for pod in pods.values() if not pod.deleted_at}
        expiry_by_name = {}
        for stand_in in self._list_stand_ins(node):
            if stand_in.name in names_of_staying_pods and stand_in.created_at:
                expiry = stand_in.created_at + _MAX_DELETION_DELAY
                if self._clock.now() < expiry:
                    expiry_by_name[stand_in.name] = expiry
        return expiry_by_name

    async def _reconcile_stand_ins(
        self,
        node: str,
        wanted: Mapping[str, Sequence[KeptDevices]],
        early_names: Collection[str],
        pods: Mapping[str, WorkloadPod],
    ) -> None:
        existing = {pod.name: pod for pod in self._list_stand_ins(node)}

        writes = []
        for name, own_keeps in wanted.items():
            if name not in existing:
                stand_in = build_stand_in(name, node, own_keeps, pods.get(own_keeps[0].pod_uid))
                writes.append(self._create(self._client, node, stand_in))
            elif existing[name].nominated_node != node:
                writes.append(self._nominate(self._client, name, node))
        await run_all(*writes)
        # Deleting comes last, so that the room is never uncovered when one stand-in takes over from another.
        unwanted_names = existing.keys() - wanted.keys() - set(early_names)
        await run_all(*map(self._delete, unwanted_names))

    def _list_successor_keys(
        self, node: str, status: InventoryStatus, keeps: Sequence[KeptDevices], pods: Mapping[str, WorkloadPod]
    ) -> Iterator[str]:
        """Yields the key of each pod that has no devices yet, and for which the scheduler counts room on the node."""
        settled_uids = {keep.pod_uid for keep in keeps} | {assignment.pod_uid for assignment in status.assignments}
        for workload_pod in pods.values():
            if workload_pod.uid not in settled_uids and not workload_pod.deleted_at:
                yield workload_pod.successor_key

        reserving_uids = {reservation.pod_uid for reservation in status.reservations if reservation.container}
        for pod in self._pinned_pods.by_uid.values():
            # The scheduler may have cleared the nomination of a pod that it has tried. A stand-in would block that pod.
            is_with_scheduler = pod.uid in reserving_uids and not is_gated(pod)
            if pod.uid not in pods and (is_with_scheduler or node in (pod.node_name, pod.nominated_node)):
                yield identify_pod(pod) or ""

    async def _create(self, client: Client, node: str, stand_in: Json) -> None:
        name = stand_in["metadata"]["name"]
        # With this owner, the garbage collector deletes the stand-in if the pins part is removed meanwhile.
        if webhook := await client.get(WEBHOOKS, names.WEBHOOK_CONFIGURATION):
            owner = {"apiVersion": WEBHOOKS.api_version, "kind": WEBHOOKS.kind, "name": names.WEBHOOK_CONFIGURATION}
            stand_in["metadata"]["ownerReferences"] = [owner | {"uid": webhook["metadata"]["uid"]}]
        try:
            await client.create(PODS, stand_in, self._namespace)
        except ConflictError:
            pass  # The webhook or an earlier attempt has created it, and the watch has yet to tell.
        except (ForbiddenError, InvalidError) as error:
            # Retrying would hold up the node's keeps, which are of use without a stand-in too.
            log.warning("other pods may take a device that is kept on %s; its stand-in is refused: %s", node, error)
            return
        await self._nominate(client, name, node)

    async def _nominate(self, client: Client, name: str, node: str) -> None:
        patch = {"status": {"nominatedNodeName": node}}
        response = await client.patch(PODS, name, patch, self._namespace, subresource="status")
        self._stand_ins.put(key_of(response), response)

    async def _delete(self, name: str) -> None:
        await self._client.delete(PODS, name, self._namespace)
        self._stand_ins.drop(f"{self._namespace}/{name}", None)
