"""Keeps room on a node for a gated pod, by nominating the pod to that node.

The scheduler only counts a device plugin's devices, so a reservation means nothing to it. But it counts a pod whose
`status.nominatedNodeName` names a node as if the pod ran there, whenever it places a pod of the same or a lower
priority. That is how it keeps the room that a preemption has made, and it does so for a gated pod too. So the
nomination keeps the right number of devices free, and the agent makes sure that they are the reserved ones.

A pod is nominated while it is on its way to a node, and while it waits for busy devices there. A pod that waits counts
beside the holders of its devices, because a holder may end without notice. It thus takes up the room that it would
have taken without its pin. Once the gate is lifted, the nomination is the scheduler's to change.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterable, Mapping, Sequence

from devledger.api.core import Pod
from devledger.api.model import Json, format_time
from devledger.api.status import Reservation
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError, NotFoundError
from devledger.cluster.kinds import PODS
from devledger.controller.pins.pods import PinnedPods
from devledger.controller.pins.scheduling_gate import is_gated
from devledger.controller.pins.views import CachedView
from devledger.placement.demand import compute_demands
from devledger.placement.kept_devices import is_successor, stays_with_workloads
from devledger.placement.nodes import NodeView
from devledger.runtime.clock import Clock

_RENEWAL_SECONDS = 60
"""A scheduler that starts ignores the nomination of a gated pod until the pod changes, so it is changed this often."""


def count_plugin_replicas(pod: Pod) -> Counter[str]:
    """Counts, by resource, the replicas that the pod gets from device plugins."""
    return Counter(
        {demand.resource: demand.total for demand in compute_demands(pod) if demand.resource not in pod.claimed}
    )


def choose_nominations(
    pods: Sequence[Pod], reservations: Iterable[tuple[str, Reservation]], views: Mapping[str, CachedView]
) -> dict[str, str]:
    """Returns, by UID, the node to which each gated pod is to be nominated. It does no I/O.

    `pods` are in the order of the queue, and `reservations` are those of the plan, each with its node.
    """
    pods_by_uid = {pod.uid: pod for pod in pods}
    node_by_sent_uid = {}
    node_by_waiting_uid = {}
    for node, reservation in reservations:
        pod = pods_by_uid[reservation.pod_uid]
        if reservation.resource in pod.claimed:
            continue
        if reservation.container:
            node_by_sent_uid[pod.uid] = node
        elif not stays_with_workloads(reservation, views[node].view, pod):  # That wait may have no end.
            node_by_waiting_uid[pod.uid] = node

    nominations = {}
    sent_pods: defaultdict[str, list[Pod]] = defaultdict(list)
    for uid, node in node_by_sent_uid.items():
        sent_pods[node].append(pods_by_uid[uid])
        if is_gated(pods_by_uid[uid]):
            nominations[uid] = node

    waiting_pods: defaultdict[str, list[Pod]] = defaultdict(list)
    for uid, node in node_by_waiting_uid.items():
        pod = pods_by_uid[uid]
        view = views[node].view
        if not is_gated(pod):
            continue
        # A workload's next pod never gives way, because its last one may end at any moment.
        if is_successor(pod, view) or not _would_block(pod, sent_pods[node], waiting_pods[node], view):
            waiting_pods[node].append(pod)
            nominations[uid] = node
    return nominations


def _would_block(waiting_pod: Pod, sent_pods: Sequence[Pod], earlier_pods: Sequence[Pod], view: NodeView) -> bool:
    """Whether nominating a waiting pod would leave no room for the pods whose own devices are free.

    The waiting pod then gives way until the scheduler has placed them. `earlier_pods` wait too, and are nominated.
    """
    needed: Counter[str] = Counter()
    for pod in (*sent_pods, *earlier_pods, waiting_pod):
        needed += count_plugin_replicas(pod)
    for pod in sent_pods:
        if pod.priority > waiting_pod.priority:
            continue  # The scheduler ignores the nomination when it places this pod.
        for resource in pod.resources & waiting_pod.resources:
            if needed[resource] > view.count_free_replicas(resource):
                return True
    return False


class Nominator:
    """Writes the nominations of gated pods."""

    def __init__(self, client: Client, pods: PinnedPods, clock: Clock) -> None:
        self._client = client
        self._pods = pods
        self._clock = clock
        self._written_at: dict[str, float] = {}
        """By UID, when each nomination was last written, or first seen."""

    def list_writes(self, pods: Iterable[Pod], nominations: Mapping[str, str]) -> list[Awaitable[None]]:
        """Returns the writes that give each gated pod its nomination, or withdraw it if `nominations` has none."""
        now = self._clock.monotonic()
        self._written_at = {uid: self._written_at.get(uid, now) for uid in nominations}
        writes: list[Awaitable[None]] = []
        for pod in filter(is_gated, pods):
            node = nominations.get(pod.uid)
            if pod.nominated_node != node:
                writes.append(self._patch_status(pod, {"nominatedNodeName": node, "message": None}))
            elif node and now - self._written_at[pod.uid] >= _RENEWAL_SECONDS:
                message = f"devledger renewed the pod's nomination at {format_time(self._clock.now())}"
                writes.append(self._patch_status(pod, {"message": message}))
        return writes

    async def _patch_status(self, pod: Pod, status: Json) -> None:
        patch = {"metadata": {"uid": pod.uid}, "status": status}
        try:
            response = await self._client.patch(PODS, pod.name, patch, pod.namespace, subresource="status")
        except (NotFoundError, ConflictError):
            await self._pods.reread(pod)
        else:
            self._pods.record_write(response)
            self._written_at[pod.uid] = self._clock.monotonic()
