"""The devices that the kubelet knows, and those that it has allocated to containers.

The kubelet records an allocation in up to three places: its checkpoint, the PodResources API and the pod's status.
All three are read into the same type, `Allocation`.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from devledger.api import limits
from devledger.api.core import Pod

Offered = dict[str, dict[str, int | None]]
"""The healthy IDs of each resource that a plugin has registered, with their NUMA node where it is known."""


class AllocationKey(NamedTuple):
    """Identifies an allocation, and the live hold that is made from it."""

    pod_uid: str
    container: str
    resource: str
    claim: str | None
    """The name of the ResourceClaim, or None if a device plugin serves the resource."""


class Registered(NamedTuple):
    """The healthy IDs that a plugin has registered for one resource.

    Some plugins register an ID for each mebibyte of memory. So many IDs are only counted, in `omitted`.
    """

    ids: frozenset[str] = frozenset()
    omitted: int = 0

    @classmethod
    def from_ids(cls, ids: Collection[str]) -> "Registered":
        if len(ids) > limits.KUBELET_IDS_PER_RESOURCE:
            return cls(omitted=len(ids))
        return cls(frozenset(ids))


class Listing(NamedTuple):
    """Replicas of one device, as the device plugin lists them to the kubelet."""

    ids: tuple[str, ...]
    healthy: bool
    numa_node: int | None


@dataclass(frozen=True, slots=True)
class Allocation:
    """The kubelet's record that one container has certain IDs of one resource."""

    pod_uid: str
    container: str
    resource: str
    ids: tuple[str, ...]
    """Sorted, since the kubelet's order means nothing."""
    claim: str | None = None
    device_paths: tuple[str, ...] = ()
    """The host paths that came with all of `ids` together, including control nodes."""
    mount_paths: tuple[str, ...] = ()
    container_paths: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Where in the container those of `device_paths` and `mount_paths` are that have another path there."""
    omitted: int = 0
    """How many IDs are left out of `ids`, for a resource whose IDs are only counted."""
    memory_mib: Mapping[str, int] = field(default_factory=dict, hash=False)
    """For each ID, the container's share of a device whose memory a DRA driver divides."""
    shares: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For each ID whose claim takes more of a shared device than one replica, the fraction that it takes."""

    @property
    def key(self) -> AllocationKey:
        return AllocationKey(self.pod_uid, self.container, self.resource, self.claim)


def is_static(pod_uid: str) -> bool:
    """Tells whether this is a static pod's UID. The kubelet uses a hash of the pod's file for that, not a UUID."""
    return "-" not in pod_uid


def list_allocations_in_status(pod: Pod) -> Iterator[Allocation]:
    """Yields the allocations in the pod's status, where a kubelet with the gate ResourceHealthStatus reports them.

    A pod that has ended may lose this part of its status at the node's next allocation.
    """
    for container_status in pod.all_statuses:
        for resource_status in container_status.allocated_resources_status:
            if resource_status.resources and not resource_status.name.startswith("claim:"):
                ids = {device.resource_id for device in resource_status.resources}
                yield Allocation(pod.uid, container_status.name, resource_status.name, tuple(sorted(ids)))


def list_unhealthy_ids_in_status(pod: Pod) -> Iterator[tuple[str, str]]:
    """Yields the resource and the kubelet ID of each of the pod's devices that its plugin reports as unhealthy."""
    for container_status in pod.all_statuses:
        for resource_status in container_status.allocated_resources_status:
            for device in resource_status.resources:
                if device.health == "Unhealthy":
                    yield resource_status.name, device.resource_id
