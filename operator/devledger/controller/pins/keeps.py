"""Works out which of a node's devices are kept for workloads. This module does no I/O.

A *keep* is an entry of the inventory's `status.kept`. It goes through three stages:

1. While a workload's pod holds the devices, the keep has no `until`. It is written this early so that it is in force
   even if the pod ends without notice, or while the operator is down.
2. Once the pod is being deleted, `until` counts from the end of its grace period.
3. Once the pod has ended, `until` counts from that moment.

The keep is removed at `until`, or as soon as the workload's next pod holds devices on the node.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.model import Json
from devledger.api.status import Assignment, Health, InventoryStatus, KeptDevices, PinVerdict, ServedBy
from devledger.controller.pins.node_capacity import Amounts, compute_pod_requests
from devledger.placement.nodes import is_closed
from devledger.placement.workloads import find_workload, identify_keep, identify_successors, names_its_devices

_OWNER_KINDS = ("StatefulSet", "ReplicaSet")


class WorkloadPod(NamedTuple):
    """A pod that is on a node and has not ended, and whose workload keeps its devices."""

    uid: str
    namespace: str
    name: str
    workload: str
    node: str
    priority: int
    priority_class: str | None
    scheduler_name: str
    requests: Amounts
    """Its CPU and memory."""
    deleted_at: datetime | None
    """The end of its grace period, once it is being deleted."""

    @property
    def successor_key(self) -> str:
        return identify_successors(self.namespace, self.workload, self.name)


def parse_workload_pod(obj: Json) -> WorkloadPod | None:
    """Returns None for a pod whose devices are not kept."""
    if not any(owner["kind"] in _OWNER_KINDS for owner in obj["metadata"].get("ownerReferences", ())):
        return None  # This spares the many pods of Jobs from being parsed.
    pod = Pod.model_validate(obj)
    workload = find_workload(pod)
    if not workload or not pod.node_name or not names_its_devices(pod):
        return None
    return WorkloadPod(
        uid=pod.uid,
        namespace=pod.namespace,
        name=pod.name,
        workload=workload,
        node=pod.node_name,
        priority=pod.priority,
        priority_class=pod.priority_class,
        scheduler_name=pod.scheduler_name,
        requests=compute_pod_requests(obj),
        deleted_at=pod.deleted_at,
    )


def plan_keeps(
    status: InventoryStatus, pods: Mapping[str, WorkloadPod], now: datetime, period: timedelta
) -> list[KeptDevices]:
    """Returns what the node's `status.kept` is to be. `pods` has the node's workload pods by UID."""
    keeps = {(keep.pod_uid, keep.resource): keep for keep in status.kept}
    known_uids = {keep.pod_uid for keep in status.kept}
    for keep in _build_keeps_of_holders(status.assignments, pods):
        if keep.pod_uid not in known_uids:
            known_uids.add(keep.pod_uid)
            predecessor_uid = _find_predecessor(keep, keeps.values(), pods)
            keeps = {key: other for key, other in keeps.items() if other.pod_uid != predecessor_uid}
        keeps[keep.pod_uid, keep.resource] = keep

    planned = []
    for keep in keeps.values():
        until = _compute_until(keep, pods.get(keep.pod_uid), now, period)
        ids = _select_ids_worth_keeping(keep, status)
        if ids and (until is None or now < until):
            planned.append(keep.replace(ids=ids, until=until))
    return planned


def _build_keeps_of_holders(
    assignments: Sequence[Assignment], pods: Mapping[str, WorkloadPod]
) -> Iterator[KeptDevices]:
    """Yields a keep for each workload pod and each resource of which it holds devices."""
    assignments_by_holder: defaultdict[tuple[str, str], list[Assignment]] = defaultdict(list)
    for assignment in assignments:
        if assignment.pod_uid in pods and not assignment.ended_at and assignment.pin is not PinVerdict.VIOLATED:
            assignments_by_holder[assignment.pod_uid, assignment.resource].append(assignment)

    for (uid, resource), own_assignments in assignments_by_holder.items():
        # A container that inherits a device from an init container has it under the same kubelet ID.
        devices_by_kubelet_id = {}
        for assignment in own_assignments:
            devices_by_kubelet_id.update({device.kubelet_id: device for device in assignment.devices})
        devices = devices_by_kubelet_id.values()
        pod = pods[uid]
        yield KeptDevices(
            namespace=pod.namespace,
            workload=pod.workload,
            pod=pod.name,
            pod_uid=uid,
            priority=pod.priority,
            priority_class=pod.priority_class,
            resource=resource,
            ids=sorted(device.id for device in devices),
            exclusive=any(assignment.exclusive for assignment in own_assignments),
            memory_mib=max((device.memory_mib or 0 for device in devices), default=0) or None,
        )


def _find_predecessor(new: KeptDevices, keeps: Iterable[KeptDevices], pods: Mapping[str, WorkloadPod]) -> str | None:
    """Returns the UID of the ended pod that a new holder replaces: if possible, one that had the same devices."""
    candidates = [keep for keep in keeps if keep.pod_uid not in pods and identify_keep(keep) == identify_keep(new)]
    for keep in candidates:
        if keep.resource == new.resource and not set(keep.ids).isdisjoint(new.ids):
            return keep.pod_uid
    return candidates[0].pod_uid if candidates else None


def _compute_until(keep: KeptDevices, pod: WorkloadPod | None, now: datetime, period: timedelta) -> datetime | None:
    if pod is not None:
        return pod.deleted_at + period if pod.deleted_at else None
    return min(keep.until, now + period) if keep.until else now + period


def _select_ids_worth_keeping(keep: KeptDevices, status: InventoryStatus) -> list[str]:
    """Leaves out the devices that the next pod could not get: they are unusable, or other pods have taken them."""
    if not any(entry.name == keep.resource and entry.served_by is ServedBy.DEVLEDGER for entry in status.resources):
        return []
    held_by_others: Counter[str] = Counter()
    for assignment in status.assignments:
        if assignment.resource == keep.resource and assignment.pod_uid != keep.pod_uid and not assignment.ended_at:
            held_by_others.update(assignment.replicas)

    usable_ids = set()
    for device in status.devices:
        if (
            device.resource != keep.resource
            or device.health is not Health.HEALTHY
            or device.ignored
            or is_closed(device)
        ):
            continue
        # The holders of a device that is shared by memory are not limited by their number.
        if keep.memory_mib or held_by_others[device.id] < (device.replicas or 1):
            usable_ids.add(device.id)
    return [device_id for device_id in keep.ids if device_id in usable_ids]
