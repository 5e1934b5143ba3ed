"""Tells which of a node's holders could be idle without showing, so that an empty list is no false all-clear."""

from collections.abc import Iterator, Sequence

from devledger.api.kinds import DeviceInventory
from devledger.api.measuring import Measure, Measuring
from devledger.api.status import Assignment, HeldDevice
from devledger.history.filters import Filter
from devledger.history.shares import is_billed
from devledger.queries.query import Gap, GapReason


def find_not_measured_gaps(inventory: DeviceInventory, wanted: Filter) -> Iterator[Gap]:
    """Yields a gap for each resource of which a wanted pod holds a device that may not be measured."""
    node, status = inventory.metadata.name, inventory.status
    devices_by_resource: dict[str, list[HeldDevice]] = {}
    for assignment in status.assignments:
        if _is_wanted(assignment, wanted):
            devices = [device for device in assignment.devices if wanted.admits_model(device.model)]
            devices_by_resource.setdefault(assignment.resource, []).extend(devices)

    for resource, devices in sorted(devices_by_resource.items()):
        entries = [entry for entry in status.measuring if resource in entry.resources]
        if devices and (cause := _explain_blindness(devices, entries)):
            yield Gap(GapReason.NOT_MEASURED, f"Idle holders of {resource} on {node} may be missing: {cause}", node)


def _is_wanted(assignment: Assignment, wanted: Filter) -> bool:
    """This leaves the filter's owners and labels aside, so it may admit more pods than the filter does."""
    return (
        assignment.ended_at is None
        and is_billed(assignment)
        and wanted.namespace in (None, assignment.namespace)
        and wanted.pod in (None, assignment.pod, assignment.pod_uid)
        and wanted.resource in (None, assignment.resource)
    )


def _explain_blindness(devices: Sequence[HeldDevice], entries: Sequence[Measuring]) -> str | None:
    """Returns why idleness might not show on these devices of one resource, or None if it would."""
    if not entries:
        return "its agent does not report that it measures them."
    for entry in entries:
        if entry.failed:
            return f"the last reading failed ({entry.message})."
        if not entry.has(Measure.ACTIVITY):
            return f"activity is not measured ({entry.message})." if entry.message else "activity is not measured."
    if any(device.unknown for device in devices):
        return "it is not known which devices some pods have."
    is_shared = any(device.device_replicas or device.memory_mib or device.share for device in devices)
    if is_shared and not all(entry.has(Measure.PROCESS_ACTIVITY) for entry in entries):
        return "the driver does not tell which of the pods that share a device work."
    return None
