"""The metrics of what pods do with their devices. They come from the tallies and from the latest reading."""

from collections.abc import Callable, Iterator
from datetime import datetime

from prometheus_client.core import Metric

from devledger.devices.use import DeviceUse
from devledger.ledger.activity.tally import Tally
from devledger.ledger.snapshot import NodeSnapshot
from devledger.runtime.probes import counter, gauge

_Labels = tuple[str, ...]
_POD_LABELS = "node namespace pod resource device"
_DEVICE_LABELS = "node resource device"
_BYTES_PER_MIB = 2**20


def collect(snapshot: NodeSnapshot, now: datetime) -> Iterator[Metric]:
    """Yields the metrics. A figure that was not measured has no series."""
    yield from _collect_for_pods(snapshot, now)
    yield from _collect_for_devices(snapshot)


def _collect_for_pods(snapshot: NodeSnapshot, now: datetime) -> Iterator[Metric]:
    tallies: dict[_Labels, Tally] = {}
    for hold in snapshot.ledger.in_use:
        assignment = hold.assignment
        for device_id, tally in snapshot.activity.get_tallies(hold).items():
            labels = (snapshot.seen.node, assignment.namespace, assignment.pod, assignment.resource, device_id)
            tallies.setdefault(labels, tally)  # Containers that have the same device have the same figures.

    def select(read: Callable[[Tally], float | None]) -> dict[_Labels, float]:
        values = {labels: read(tally) for labels, tally in tallies.items()}
        return {labels: value for labels, value in values.items() if value is not None}

    yield counter(
        "devledger_binding_busy_seconds_total",
        "For about how long the pod has kept the device busy. Its rate is the pod's utilization of the device.",
        _POD_LABELS,
        select(lambda tally: tally.busy_seconds if tally.is_measured else None),
    )
    yield counter(
        "devledger_binding_active_seconds_total",
        "The time in which the pod has worked on the device, with its short pauses.",
        _POD_LABELS,
        select(lambda tally: tally.active_seconds if tally.is_measured else None),
    )
    yield counter(
        "devledger_binding_idle_seconds_total",
        "The time in all of the pod's idle periods on the device.",
        _POD_LABELS,
        select(lambda tally: tally.total_idle_seconds if tally.is_measured else None),
    )
    yield gauge(
        "devledger_binding_idle_duration_seconds",
        "How long ago the pod last worked on the device. Absent unless the device is idle.",
        _POD_LABELS,
        select(lambda tally: (now - tally.idle_since).total_seconds() if tally.idle_since else None),
    )
    yield gauge(
        "devledger_binding_memory_used_bytes",
        "How much of the device's memory the pod's processes have.",
        _POD_LABELS,
        select(lambda tally: None if tally.memory_mib is None else tally.memory_mib * _BYTES_PER_MIB),
    )
    yield counter(
        "devledger_binding_energy_joules_total",
        "The energy that the device has consumed during the hold. Absent once anybody else has had a part in it.",
        _POD_LABELS,
        select(lambda tally: tally.energy_joules if tally.metered_seconds and not tally.was_shared else None),
    )


def _collect_for_devices(snapshot: NodeSnapshot) -> Iterator[Metric]:
    reading = snapshot.seen.device_use
    uses: dict[_Labels, DeviceUse] = {}
    for device in snapshot.index.rows.present:
        if reading and device.hardware in reading.devices:
            uses[snapshot.seen.node, device.row.resource or "", device.row.id] = reading.devices[device.hardware]

    utilization: dict[_Labels, float] = {}
    power_watts: dict[_Labels, float] = {}
    memory_bytes: dict[_Labels, float] = {}
    for labels, use in uses.items():
        if use.seconds and use.busy_seconds is not None:
            utilization[labels] = min(use.busy_seconds / use.seconds, 1)
        if use.seconds and use.energy_joules is not None:
            power_watts[labels] = use.energy_joules / use.seconds
        if use.memory_mib is not None:
            memory_bytes[labels] = use.memory_mib * _BYTES_PER_MIB

    yield gauge(
        "devledger_device_utilization_ratio",
        "The fraction of the time between the last two readings in which the device was busy.",
        _DEVICE_LABELS,
        utilization,
    )
    yield gauge(
        "devledger_device_power_watts",
        "The device's mean power between the last two readings.",
        _DEVICE_LABELS,
        power_watts,
    )
    yield gauge(
        "devledger_device_memory_used_bytes", "How much of the device's memory is in use.", _DEVICE_LABELS, memory_bytes
    )
