"""Holds for the pods that use a GPU through a reservation pod of KAI Scheduler. api/kai.py explains KAI's part.

The kubelet has no record of such a user, so its hold is *borrowed*: it repeats the kubelet IDs of the reservation pods
of its groups. Its devices and its share are fixed when it begins, so a later edit of the pod changes neither. The
reservation pod keeps its own hold, which takes the GPU from the node's capacity, with a share of 0.

A pod's owner can write any label. So only a pod in KAI's own namespace lends a GPU or goes unbilled, and a borrowed
hold takes no capacity, and conflicts with no other hold.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from devledger.api.core import Pod
from devledger.api.kai import KaiRole
from devledger.devices import dra
from devledger.kubelet.allocation import Allocation
from devledger.ledger.holds import Hold, ResolvedId
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import NodePods


def admit(
    ledger: Ledger, pod_uids: Iterable[str], pods: Mapping[str, Pod], watched: NodePods, now: datetime
) -> tuple[Ledger, frozenset[str]]:
    """Begins the holds of the users among `pod_uids`. Also returns the UIDs of the users that must be tried again."""
    reservations = _find_reservations(ledger, pods)
    uids_with_borrowed_hold = set()
    for hold in (*ledger.ended, *ledger.live.values()):
        if hold.assignment.borrowed:
            uids_with_borrowed_hold.add(hold.assignment.pod_uid)

    waiting_uids = set()
    for uid in sorted(pod_uids):
        pod = pods.get(uid)
        if pod is None or pod.kai_role is None or not pod.kai_role.is_user:
            continue
        if uid in uids_with_borrowed_hold or not pod.started_at:
            continue
        lenders = _list_lenders(pod.kai_role, reservations)
        if lenders and watched.listed:
            ledger = _begin_holds(ledger, pod, pod.kai_role, lenders, now)
        elif not pod.ended or not watched.listed:
            waiting_uids.add(uid)
    return ledger, frozenset(waiting_uids)


def _find_reservations(ledger: Ledger, pods: Mapping[str, Pod]) -> dict[str, Hold | None]:
    """Returns the live hold of each group's reservation pod, or None while that pod has none."""
    hold_by_pod_uid = {key.pod_uid: hold for key, hold in ledger.live.items()}
    reservations: dict[str, Hold | None] = {}
    for pod in pods.values():
        if pod.kai_role and pod.kai_role.reserves:
            [group] = pod.kai_role.groups
            reservations[group] = reservations.get(group) or hold_by_pod_uid.get(pod.uid)
    return reservations


def _list_lenders(role: KaiRole, reservations: Mapping[str, Hold | None]) -> list[Hold]:
    """Returns the holds of the user's reservation pods, or none until all of those pods have one.

    A group without a reservation pod is ignored. Otherwise a made-up label would keep a real user off the bill.
    """
    lenders = []
    for group in role.groups:
        if group not in reservations:
            continue
        hold = reservations[group]
        if hold is None:
            return []
        lenders.append(hold)
    return lenders


def _begin_holds(ledger: Ledger, pod: Pod, role: KaiRole, lenders: Sequence[Hold], now: datetime) -> Ledger:
    lenders_by_source: defaultdict[tuple[str, str | None], list[Hold]] = defaultdict(list)
    for lender in lenders:
        lenders_by_source[lender.assignment.resource, lender.assignment.claim].append(lender)

    for (resource, claim), source_lenders in lenders_by_source.items():
        if resource in pod.resources:
            continue  # KAI refuses a pod that asks for entire GPUs too. What the kubelet gives it is its hold.
        kubelet_ids: set[str] = set()
        for lender in source_lenders:
            kubelet_ids.update(lender.kubelet_ids)
        allocation = Allocation(pod.uid, pod.kai_container or "", resource, tuple(sorted(kubelet_ids)), claim)
        if len(source_lenders) == 1:
            [lender] = source_lenders
            allocation = replace(allocation, device_paths=lender.device_paths, mount_paths=lender.mount_paths)

        begun = ledger.begin(allocation, pod, now, watch_caught_up=True)
        if begun is ledger:
            continue
        hold = begun.live[allocation.key]
        # A pod that was labelled long after its start cannot have had the GPU before it was reserved.
        started_at = max(source.assignment.started_at for source in (hold, *source_lenders))
        devices = [
            device.replace(share=role.fraction, memory_mib=role.memory_mib) for device in hold.assignment.devices
        ]
        ledger = begun.update([hold.with_assignment(borrowed=True, devices=devices, started_at=started_at)])
    return ledger


def apply_shares(hold: Hold, pod: Pod | None, resolved: tuple[ResolvedId, ...]) -> tuple[ResolvedId, ...]:
    """Returns the devices of a user or of a reservation pod with their shares, and any other hold's as they are."""
    assignment = hold.assignment
    if assignment.borrowed:
        first = assignment.devices[0]
        return tuple(_with_share(held, first.share, first.memory_mib) for held in resolved)
    if assignment.is_for_others or (pod and pod.kai_role and pod.kai_role.reserves):
        return tuple(held._replace(share=0) for held in resolved)
    return resolved


def _with_share(held: ResolvedId, fraction: float | None, memory_mib: int | None) -> ResolvedId:
    """A fraction of a GPU is that fraction of its memory too."""
    if fraction:
        memory_mib = round(fraction * (dra.memory_mib(held.device.row) or 0)) or None
    return held._replace(share=fraction, memory_mib=memory_mib)
