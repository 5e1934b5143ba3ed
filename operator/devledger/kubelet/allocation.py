"""The kubelet's fact that a container has certain devices, whichever record it was read from."""

from collections.abc import Iterator
from dataclasses import dataclass

from devledger.api.core import Pod

Key = tuple[str, str, str, str | None]
"""A pod's UID, a container, a resource and, under DRA, a claim."""

Offered = dict[str, dict[str, int | None]]
"""The healthy IDs of each resource that a plugin has registered, with their NUMA node where it is known."""


@dataclass(frozen=True, slots=True)
class Allocation:
    pod_uid: str
    container: str
    resource: str
    ids: tuple[str, ...]
    """Sorted, since the kubelet's order means nothing."""
    claim: str | None = None
    device_paths: tuple[str, ...] = ()
    """Host paths that came with all of `ids` together, control nodes included."""
    mount_paths: tuple[str, ...] = ()

    @property
    def key(self) -> Key:
        return self.pod_uid, self.container, self.resource, self.claim


def in_pod_status(pod: Pod) -> Iterator[Allocation]:
    """What a kubelet with the ResourceHealthStatus gate reports. An ended pod may lose it at the next allocation."""
    for status in pod.all_statuses:
        for reported in status.allocated_resources_status:
            if reported.resources and not reported.name.startswith("claim:"):
                ids = tuple(sorted({device.resource_id for device in reported.resources}))
                yield Allocation(pod.uid, status.name, reported.name, ids)


def unhealthy_in_pod_status(pod: Pod) -> Iterator[tuple[str, str]]:
    """The resource and ID of each of the pod's devices that its plugin calls unhealthy."""
    for status in pod.all_statuses:
        for reported in status.allocated_resources_status:
            yield from ((reported.name, each.resource_id) for each in reported.resources if each.health == "Unhealthy")
