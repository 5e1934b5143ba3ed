"""Applies to one pod the devices that are kept for workloads whose pods are being replaced.

A node's view counts every kept replica as taken. Two kinds of pod may take one all the same: the workload's own next
pod, and any pod of a higher priority, which could have preempted the last one.
"""

from collections.abc import Mapping

from devledger.api.core import Pod
from devledger.api.status import Reservation
from devledger.placement.decision import Send
from devledger.placement.nodes import NodeView, Pool
from devledger.placement.workloads import identify_keep, identify_pod


def open_kept_replicas(pool: Pool, view: NodeView, resource: str, pod: Pod) -> Pool:
    """Returns the pool with only those replicas kept that `pod` may not take.

    They are read from the view, because `pool` may be what an earlier pod of the plan has made of it.
    """
    if not view.kept or resource not in view.pools:
        return pool
    own_key = identify_pod(pod)
    states = []
    for state, original in zip(pool.device_states, view.pools[resource].device_states, strict=True):
        of_others = [replica for replica in original.kept if replica.successor_key != own_key]
        closed = tuple(replica for replica in of_others if replica.priority >= pod.priority)
        states.append(state._replace(kept=closed, inherited=len(of_others) < len(original.kept)))
    return pool._replace(device_states=tuple(states))


def is_successor(pod: Pod, view: NodeView) -> bool:
    """Whether the pod replaces one that is ending on the node, or has ended there."""
    return any(keep.until and identify_keep(keep) == identify_pod(pod) for keep in view.kept)


def takes_kept_device(send: Send, views_by_node: Mapping[str, NodeView]) -> bool:
    """Whether the pod gets a device that a workload keeps. `views_by_node` may lack the nodes that keep nothing."""
    if send.node not in views_by_node:
        return False
    for reservation in send.reservations:
        for keep in views_by_node[send.node].kept:
            if keep.resource == reservation.resource and not set(keep.ids).isdisjoint(reservation.ids):
                return True
    return False


def stays_with_workloads(awaited: Reservation, view: NodeView, pod: Pod) -> bool:
    """Whether all the devices that `pod` waits for are kept from it by workloads whose pods are not being replaced."""
    kept_ids: set[str] = set()
    for keep in view.kept:
        if keep.resource == awaited.resource and keep.until is None and keep.priority >= pod.priority:
            kept_ids.update(keep.ids)
    return kept_ids.issuperset(awaited.ids)
