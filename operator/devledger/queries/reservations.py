"""Lists the devices that are reserved for pods which do not hold them yet."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.api.status import InventoryStatus


class ReservedDevice(NamedTuple):
    node: str
    resource: str
    device: str
    pod_uid: str
    pod: Pod | None
    """None if the pod is gone, or the user may not see it."""
    containers: list[str]
    """The containers that will get the device. This is empty if the pod only waits in line for it."""


def list_reserved_devices(node: str, status: InventoryStatus, pods: Mapping[str, Pod]) -> Iterator[ReservedDevice]:
    """Yields one item for each pod and device. `pods` is by UID."""
    assigned = {(assignment.pod_uid, assignment.resource) for assignment in status.assignments}
    containers_by_device_and_pod: dict[tuple[str, str, str], list[str]] = {}
    for reservation in status.reservations:
        if (reservation.pod_uid, reservation.resource) in assigned:
            continue  # The pod has got its devices, and the operator has yet to remove the reservation.
        for device_id in reservation.ids:
            key = reservation.resource, device_id, reservation.pod_uid
            containers = containers_by_device_and_pod.setdefault(key, [])
            if reservation.container:
                containers.append(reservation.container)
    for (resource, device_id, pod_uid), containers in containers_by_device_and_pod.items():
        yield ReservedDevice(node, resource, device_id, pod_uid, pods.get(pod_uid), containers)
