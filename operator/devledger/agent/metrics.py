"""The agent's metrics, read off the picture at each scrape."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import Metric

from devledger.agent import report
from devledger.agent.picture import Picture
from devledger.api.status import Device, Health, HeldDevice, Source, SourceState
from devledger.runtime.probes import counter, gauge


def _uuid(device: Device | HeldDevice) -> str:
    """As dcgm-exporter labels it: a MIG device's series carry its GPU's UUID."""
    gpu = device.parent or device.id
    return gpu if gpu.startswith("GPU-") else ""


def collect(picture: Picture, failures: Sequence[Source | None], refusals: Mapping[str, int]) -> Iterator[Metric]:
    node = picture.name
    held = [(hold.assignment, device) for hold in picture.ledger.live() for device in hold.assignment.devices]
    holders = defaultdict(set)
    for assignment, device in held:
        holders[assignment.resource, device.id].add(assignment.pod_uid)
    rows = {(node, each.row.resource or "", each.row.id): each.row for each in picture.catalog.devices}
    resources = list(report.resources(picture))

    yield gauge(
        "devledger_binding_info",
        "One series for each device that a container holds.",
        "node namespace pod container resource device UUID",
        {(node, one.namespace, one.pod, one.container, one.resource, each.id, _uuid(each)): 1 for one, each in held},
    )
    yield gauge(
        "devledger_device_info",
        "One series for each device.",
        "node resource device model UUID",
        {(*key, row.model or "", _uuid(row)): 1 for key, row in rows.items()},
    )
    yield gauge(
        "devledger_device_healthy",
        "1 for a healthy device and 0 for an unhealthy one. Absent where it is ignored or its health is unknown.",
        "node resource device",
        {
            key: row.health is Health.HEALTHY
            for key, row in rows.items()
            if row.health is not Health.UNKNOWN and not row.ignored
        },
    )
    yield gauge(
        "devledger_device_holders",
        "How many pods hold the device.",
        "node resource device",
        {key: len(holders[key[1:]]) for key in rows},
    )
    yield gauge(
        "devledger_resource_capacity",
        "How many healthy replicas the kubelet is offered.",
        "node resource",
        {(node, each.name): each.capacity for each in resources if each.capacity is not None},
    )
    yield gauge(
        "devledger_resource_allocated",
        "How many replicas pods hold.",
        "node resource",
        {(node, each.name): each.allocated or 0 for each in resources},
    )
    yield gauge(
        "devledger_source_up",
        "0 while a source has failed. One that the node does not have counts as up.",
        "node source",
        {(node, each.name): each.state is not SourceState.FAILED for each in report.sources(picture, failures)},
    )
    yield counter(
        "devledger_refusals_total",
        "Starts of containers that the agent has refused.",
        "node reason",
        {(node, reason): count for reason, count in refusals.items()},
    )
