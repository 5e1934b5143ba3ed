"""The agent's Prometheus metrics. They are computed from the snapshot at each scrape."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from devledger.api.model import now
from devledger.api.status import Assignment, Device, Health, SourceState
from devledger.devices.absence import find_time_gone
from devledger.devices.device import HostDevice
from devledger.ledger import report
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.probes import counter, gauge

_Labels = tuple[str, ...]


def _get_dcgm_labels(device: HostDevice) -> tuple[str, str]:
    """Returns `UUID` and `GPU_I_ID` as dcgm-exporter sets them. A MIG device has its GPU's UUID and its instance."""
    gpu_id = device.row.parent or device.row.id
    uuid = gpu_id if gpu_id.startswith("GPU-") else ""
    if device.instance is None:
        return uuid, ""
    gpu_instance, _compute_instance = device.instance
    return uuid, str(gpu_instance)


def _is_at_fault(assignment: Assignment, device: HostDevice) -> bool:
    """Whether a degraded assignment is blamed on this device: only on its unhealthy ones, or on all if it has none."""
    if device.row.health is Health.UNHEALTHY:
        return True
    return not any(held.health is Health.UNHEALTHY for held in assignment.devices)


def _collect_binding_metrics(snapshot: NodeSnapshot) -> Iterator[Metric]:
    node = snapshot.seen.node
    info: dict[_Labels, int] = {}
    memory_bytes: Counter[_Labels] = Counter()
    degraded: dict[_Labels, int] = {}
    for hold in snapshot.ledger.in_use:
        assignment = hold.assignment
        for held in hold.resolved:
            device_id = held.device.row.id
            labels = (node, assignment.namespace, assignment.pod, assignment.container, assignment.resource, device_id)
            info[labels + _get_dcgm_labels(held.device)] = 1
            if held.memory_mib:
                memory_bytes[labels] += held.memory_mib * 2**20
            if assignment.reason and _is_at_fault(assignment, held.device):
                degraded[node, assignment.namespace, assignment.pod, device_id, assignment.reason] = 1

    yield gauge(
        "devledger_binding_info",
        "One series for each device that a container holds.",
        "node namespace pod container resource device UUID GPU_I_ID",
        info,
    )
    yield gauge(
        "devledger_binding_memory_bytes",
        "A container's share of a device's memory, where it has only a share.",
        "node namespace pod container resource device",
        memory_bytes,
    )
    yield gauge(
        "devledger_binding_degraded",
        "One series for each device of a container that something is wrong with.",
        "node namespace pod device reason",
        degraded,
    )


def _is_cordoned_and_gone(row: Device) -> bool:
    gone_at = find_time_gone(row, row.cordon) if row.cordon else None
    return gone_at is not None and gone_at <= now()


def _collect_device_metrics(snapshot: NodeSnapshot) -> Iterator[Metric]:
    node = snapshot.seen.node
    holder_uids: defaultdict[_Labels, set[str]] = defaultdict(set)
    for hold in snapshot.ledger.in_use:
        for held in hold.resolved:
            holder_uids[node, hold.assignment.resource, held.device.row.id].add(hold.assignment.pod_uid)

    devices = {(node, device.row.resource or "", device.row.id): device for device in snapshot.index.rows.devices}
    info: dict[_Labels, int] = {}
    healthy: dict[_Labels, bool] = {}
    for labels, device in devices.items():
        row = device.row
        info[*labels, row.model or "", *_get_dcgm_labels(device)] = 1
        if row.health is not Health.UNKNOWN and not row.ignored and not _is_cordoned_and_gone(row):
            healthy[labels] = row.health is Health.HEALTHY

    yield gauge(
        "devledger_device_info", "One series for each device.", "node resource device model UUID GPU_I_ID", info
    )
    yield gauge(
        "devledger_device_healthy",
        "1 for a healthy device and 0 for an unhealthy one. Absent if it is ignored, of unknown health, or pulled.",
        "node resource device",
        healthy,
    )
    yield gauge(
        "devledger_device_holders",
        "How many pods hold the device.",
        "node resource device",
        {labels: len(holder_uids[labels]) for labels in devices},
    )


def _collect_stranger_metrics(snapshot: NodeSnapshot) -> Iterator[Metric]:
    """The count names nobody, so that an alert works without a token. It is absent for a device that is not read."""
    node = snapshot.seen.node
    reading = snapshot.seen.device_use
    counts: Counter[_Labels] = Counter()
    for device in snapshot.index.rows.present:
        use = reading.devices.get(device.hardware) if reading else None
        if use and use.processes is not None:
            counts[node, device.row.resource or "", device.row.id] = 0
    for unheld in snapshot.strangers.listed:
        counts[node, unheld.resource or "", unheld.device] += 1
    yield gauge(
        "devledger_device_unheld_uses",
        "How many pods and host programs use the device without holding it. Absent where that cannot be read.",
        "node resource device",
        counts,
    )

    info: dict[_Labels, int] = {}
    for unheld in snapshot.strangers.shown:
        user = unheld.namespace or "", unheld.pod or "", unheld.process
        info[node, *user, unheld.resource or "", unheld.device, unheld.kind] = 1
    yield gauge(
        "devledger_unheld_use_info",
        "One series for each pod or host program that uses a device without holding it.",
        "node namespace pod process resource device kind",
        info,
    )


def _collect_resource_metrics(snapshot: NodeSnapshot) -> Iterator[Metric]:
    node = snapshot.seen.node
    resources = list(report.list_resource_statuses(snapshot))
    yield gauge(
        "devledger_resource_capacity",
        "How many healthy replicas the kubelet is offered.",
        "node resource",
        {(node, resource.name): resource.capacity for resource in resources if resource.capacity is not None},
    )
    yield gauge(
        "devledger_resource_allocated",
        "How many replicas pods hold.",
        "node resource",
        {(node, resource.name): resource.allocated or 0 for resource in resources},
    )


def collect(snapshot: NodeSnapshot, refusals: Mapping[str, int]) -> Iterator[Metric]:
    """Yields all metrics of the node. `refusals` counts the refused container starts by reason."""
    node = snapshot.seen.node
    yield from _collect_binding_metrics(snapshot)
    yield from _collect_device_metrics(snapshot)
    yield from _collect_stranger_metrics(snapshot)
    yield from _collect_resource_metrics(snapshot)
    yield gauge(
        "devledger_source_up",
        "0 while a source has failed. One that the node does not have counts as up.",
        "node source",
        {
            (node, source.name): source.state is not SourceState.FAILED
            for source in report.list_source_statuses(snapshot)
        },
    )
    yield counter(
        "devledger_refusals_total",
        "Starts of containers that the agent has refused.",
        "node reason",
        {(node, reason): count for reason, count in refusals.items()},
    )
