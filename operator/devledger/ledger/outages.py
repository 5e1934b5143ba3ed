"""Decides in which periods of an agent's outage pods may have had devices without getting a hold.

If the API server can still tell which pods ran, those periods are the runs of the pods that have no hold. Otherwise the
entire outage is one, unless no pod can have got a device in it.
"""

from collections.abc import Iterable
from datetime import datetime
from enum import Flag, auto

from devledger.api.core import Pod
from devledger.api.kinds import Outage
from devledger.ledger.holds import BLOCKER_OWNER
from devledger.ledger.snapshot import NodeSnapshot


class Exposure(Flag):
    """The ways in which a pod can get a device on the node while no agent runs."""

    NONE = 0
    THROUGH_CHECKPOINT = auto()
    """Another device plugin serves it, and the kubelet writes its checkpoint."""
    WITHOUT_TRACE = auto()
    """Another DRA driver serves it, KAI Scheduler shares it, or the pod joins a claim that is prepared already."""


def find_exposure(snapshot: NodeSnapshot) -> Exposure:
    exposure = Exposure.NONE
    if snapshot.index.plugins:
        exposure |= Exposure.THROUGH_CHECKPOINT
    if snapshot.index.drivers or any(hold.assignment.is_for_others for hold in snapshot.ledger.live.values()):
        exposure |= Exposure.WITHOUT_TRACE
    for pod in snapshot.seen.pods.live():
        if any(claim.resource_claim_name for claim in pod.written_claims):  # One from a template has only one pod.
            exposure |= Exposure.WITHOUT_TRACE
    return exposure


def may_have_missed_pods(exposure: Exposure, *, kubelet_may_have_allocated: bool) -> bool:
    if Exposure.WITHOUT_TRACE in exposure:
        return True
    return Exposure.THROUGH_CHECKPOINT in exposure and kubelet_may_have_allocated


def select_pods_that_ran_unseen(pods: Iterable[Pod], since: datetime, complete_since: datetime | None) -> list[Pod]:
    """Returns the pods that have started a container since the outage began.

    An agent that was killed may have run for a while after `since`. Its ledger's `complete_since` leaves out the pods
    whose holds it has recorded and forgotten in that time.
    """
    earliest_start = max(since, complete_since or since)
    unseen_pods = []
    for pod in pods:
        has_run = any(status.container_id for status in pod.all_statuses)
        is_blocker = str(pod.controller) == BLOCKER_OWNER
        if has_run and not is_blocker and pod.started_at and pod.started_at >= earliest_start:
            unseen_pods.append(pod)
    return unseen_pods


def list_unrecorded_runs(unseen_pods: Iterable[Pod], snapshot: NodeSnapshot, until: datetime) -> list[Outage]:
    """Returns the run of each pod that is over, and lacks a hold for something that it asked for."""
    runs = []
    for pod in unseen_pods:
        is_over = pod.ended or pod.uid not in snapshot.seen.pods.by_uid
        if is_over and pod.started_at and _lacks_hold(pod, snapshot):
            runs.append(Outage(since=pod.started_at, until=max(pod.finished_at or until, pod.started_at)))
    return runs


def _lacks_hold(pod: Pod, snapshot: NodeSnapshot) -> bool:
    if pod.uid in snapshot.ledger.retired:
        return False
    keys = [key for key in snapshot.ledger.keys if key.pod_uid == pod.uid]
    if (pod.claims or pod.extended_claim) and not any(key.claim for key in keys):
        return True
    if pod.kai_role and pod.kai_role.is_user:
        return not keys
    return not keys and next(snapshot.list_unallocated_requests(pod), None) is not None
