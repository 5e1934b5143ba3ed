"""Holds for the pods that started and ended while no agent ran, and whose devices the kubelet has forgotten since.

The kubelet drops a finished pod's allocation when it next allocates a device. The pod still tells what it asked for and
when it ran. So it gets a hold on `unknown` devices, and its hours reach the bill as an estimate.
"""

from collections.abc import Iterable
from datetime import datetime

from devledger.api.core import Pod
from devledger.api.status import HeldDevice
from devledger.history.records import UNKNOWN
from devledger.kubelet.allocation import Allocation
from devledger.ledger import holds
from devledger.ledger.holds import Hold
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Observations
from devledger.ledger.plugin_ids import amounts, volcano


def add_holds(ledger: Ledger, pods: Iterable[Pod], seen: Observations, now: datetime) -> Ledger:
    """Adds an ended hold for each request of those pods that ran unseen. Call this after their allocations are in."""
    for pod in pods:
        if not _has_run_unseen(pod, ledger):
            continue
        for container, resource, count in pod.requests():
            device_count = _count_devices(resource, count, seen)
            if device_count:
                allocation = Allocation(pod.uid, container, resource, (UNKNOWN,), omitted=device_count - 1)
                hold = _build_hold(allocation, pod, ledger.last_order + 1, seen, now)
                ledger = ledger.with_ended_hold(hold)
    return ledger


def _has_run_unseen(pod: Pod, ledger: Ledger) -> bool:
    if not pod.ended or pod.started_at is None or pod.finished_at is None:
        return False
    # A pod that began earlier may have had a hold, which the history has and the ledger has forgotten.
    if ledger.complete_since is None or pod.started_at < ledger.complete_since or pod.uid in ledger.retired:
        return False
    if not any(status.container_id for status in pod.all_statuses):  # The kubelet has refused it.
        return False
    return not any(key.pod_uid == pod.uid for key in ledger.keys)


def _count_devices(resource: str, requested: int, seen: Observations) -> int:
    """Returns how many devices a request stands for. That is 0 if no device plugin serves the resource."""
    registered = seen.kubelet.registered.get(resource)
    if registered is None or resource in volcano.QUANTITY_RESOURCES:
        return 0
    if registered.omitted or amounts.is_amount_id(resource, min(registered.ids, default="")):
        return 1  # The request is an amount, such as of memory.
    return requested


def _build_hold(allocation: Allocation, pod: Pod, order: int, seen: Observations, now: datetime) -> Hold:
    hold = holds.begin(allocation, pod, order, min(pod.started_at or now, now), estimated=False)
    hold = hold.with_assignment(devices=[HeldDevice(id=UNKNOWN, kubelet_id=UNKNOWN, unknown=True)])
    return holds.end(hold.with_facts_of(pod, seen.copied_labels), pod, now, watch_caught_up=False)
