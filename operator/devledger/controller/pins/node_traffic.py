"""Tells whether the pods that arrive on a node, or leave it, are in the way of a pod whose gate is to be lifted.

The inventory and the scheduler disagree about such pods for a moment, and a gate cannot be put back:

- A pod that was bound before the reservation was written may be getting a reserved device right now. The pinned pod
  would then be scheduled as soon as any other device became free, would get that one, and would have to be replaced.
- A pod that is leaving still counts for the scheduler, which would refuse the pinned pod, or preempt others for it.
- The same goes for a nominated pod that waits for such a pod's devices.

A pod that is bound later needs no check. The nomination leaves it only the room that is to spare, and the agent steers
it to other devices.
"""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from devledger.api.core import Pod
from devledger.cluster.client import Client
from devledger.cluster.kinds import PODS
from devledger.controller.pins.nominations import count_plugin_replicas
from devledger.controller.pins.views import CachedView
from devledger.placement.nodes import NodeView
from devledger.runtime.clock import Clock

_MAX_ARRIVAL_SECONDS = 10
"""How long a gate waits for the inventory to tell which devices an arriving pod has got."""


def is_room_taken(pod: Pod, view: NodeView, others: Iterable[Pod]) -> bool:
    """Whether `others` leave too little room for `pod` and the node's other pods with reservations.

    `others` are pods that the scheduler counts and the inventory does not.
    """
    taken: Counter[str] = Counter()
    for other in others:
        taken += count_plugin_replicas(other)
    # A device that is reserved for several containers of one pod counts once.
    reserved: set[tuple[str, str, str]] = set()
    for reservation in view.reservations:
        reserved.update((reservation.resource, reservation.pod_uid, device_id) for device_id in reservation.ids)
    needed = Counter(resource for resource, _pod_uid, _device_id in reserved)
    for resource in count_plugin_replicas(pod):
        if taken[resource] and taken[resource] + needed[resource] > view.count_free_replicas(resource):
            return True
    return False


class NodeTraffic:
    def __init__(self, client: Client, clock: Clock) -> None:
        self._client = client
        self._clock = clock
        self._unsettled_by_node: dict[str, list[Pod]] = {}
        """What has been read in this round."""
        self._deadlines: dict[str, dict[str, float]] = {}
        """By the UID of a gated pod, until when it waits for each pod that was arriving at its first check."""

    def start_round(self, sent_uids: Container[str]) -> None:
        """Forgets what was read, and the pods that are no longer on their way to a node."""
        self._unsettled_by_node = {}
        self._deadlines = {uid: deadlines for uid, deadlines in self._deadlines.items() if uid in sent_uids}

    async def is_clear(self, pod: Pod, destination: CachedView, nominated: Sequence[Pod]) -> bool:
        """Whether the scheduler has room for the pod on the node, and no pod may be taking its devices.

        `nominated` are the gated pods that are nominated to the node, including stand-ins.
        """
        view = destination.view
        if view.name not in self._unsettled_by_node:
            self._unsettled_by_node[view.name] = await self._list_unsettled_pods(destination)
        unsettled = [other for other in self._unsettled_by_node[view.name] if other.resources & pod.resources]

        now = self._clock.monotonic()
        arriving_uids = [other.uid for other in unsettled if not other.deleted_at]
        deadlines = self._deadlines.setdefault(pod.uid, dict.fromkeys(arriving_uids, now + _MAX_ARRIVAL_SECONDS))
        if any(now < deadlines.get(uid, now) for uid in arriving_uids):
            return False
        reserving_uids = {reservation.pod_uid for reservation in view.reservations}
        waiting = [other for other in nominated if other.uid not in reserving_uids and other.priority >= pod.priority]
        return not is_room_taken(pod, view, [*unsettled, *waiting])

    async def _list_unsettled_pods(self, destination: CachedView) -> list[Pod]:
        """Lists the pods that are starting or ending on the node, and have neither devices nor a reservation."""
        status, _ = destination.inventory.unpack()
        settled_uids = {assignment.pod_uid for assignment in status.assignments if not assignment.ended_at}
        settled_uids.update(reservation.pod_uid for reservation in destination.view.reservations)
        fields = f"spec.nodeName={destination.view.name},status.phase!=Succeeded,status.phase!=Failed"
        pods = []
        async for obj in self._client.items(PODS, fields=fields):
            metadata = obj["metadata"]
            is_starting_or_ending = obj["status"].get("phase") == "Pending" or metadata.get("deletionTimestamp")
            if is_starting_or_ending and metadata["uid"] not in settled_uids:
                pods.append(Pod.model_validate(obj))
        return pods
