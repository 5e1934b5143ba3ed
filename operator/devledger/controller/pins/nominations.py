"""Keeps room on a node for a gated pod, by nominating the pod to that node.

The scheduler only counts a device plugin's devices, so a reservation means nothing to it. But it counts a pod whose
`status.nominatedNodeName` names a node as if the pod ran there, whenever it places a pod of the same or a lower
priority. That is how it keeps the room that a preemption has made, and it does so for a gated pod too. So the
nomination keeps the right number of devices free, and the agent makes sure that they are the reserved ones.

A pod is nominated while it is on its way to a node. One that waits for busy devices is nominated too, because a holder
may end without notice. But a nominated pod counts beside that holder, and would keep a free device idle. So it is
nominated only while no device of the node is free. Whichever device comes free next is then looked at before any pod
gets it, and the nomination is withdrawn unless the pod can run. Once the gate is lifted, the nomination is the
scheduler's to change.
"""

from collections import Counter
from collections.abc import Awaitable, Container, Iterable, Mapping, Sequence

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
    pods: Sequence[Pod],
    reservations: Iterable[tuple[str, Reservation]],
    views: Mapping[str, CachedView],
    preemptor_uids: Container[str],
) -> dict[str, str]:
    """Returns, by UID, the node to which each gated pod is to be nominated. It does no I/O.

    `reservations` are those of the plan, each with its node.
    """
    pods_by_uid = {pod.uid: pod for pod in pods}
    nominations = {}
    for node, reservation in reservations:
        pod = pods_by_uid[reservation.pod_uid]
        if reservation.resource in pod.claimed or not is_gated(pod):
            continue
        view = views[node].view
        is_due_soon = bool(reservation.container) or pod.uid in preemptor_uids or is_successor(pod, view)
        may_wait_for_ever = not reservation.container and stays_with_workloads(reservation, view, pod)
        if not may_wait_for_ever and (is_due_soon or _is_full(view, count_plugin_replicas(pod))):
            nominations[pod.uid] = node
    return nominations


def _is_full(view: NodeView, resources: Iterable[str]) -> bool:
    return not any(view.pools[resource].free for resource in resources)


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
