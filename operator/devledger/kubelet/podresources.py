"""A client of the kubelet's PodResources API, which tells the kubelet IDs of each container.

The API names pods without their UIDs, and leaves out ordinary init containers.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from devledger.kubelet import channel
from devledger.kubelet.allocation import Allocation, Offered
from devledger.kubelet.proto import podresources_pb2 as proto

_SERVICE = "/v1.PodResourcesLister"


@dataclass(frozen=True, slots=True)
class ListedPod:
    """A pod as the PodResources API describes it."""

    namespace: str
    name: str
    ids: dict[tuple[str, str], set[str]]
    """The kubelet IDs, by container and resource."""

    def allocations(self, pod_uid: str) -> list[Allocation]:
        allocations = []
        for (container, resource), ids in self.ids.items():
            if ids:
                allocations.append(Allocation(pod_uid, container, resource, tuple(sorted(ids))))
        return allocations


def _parse_pod(pod: proto.PodResources) -> ListedPod:
    ids: dict[tuple[str, str], set[str]] = defaultdict(set)
    for container in pod.containers:
        for devices in container.devices:  # A device is repeated for each of its NUMA nodes.
            ids[container.name, devices.resource_name].update(devices.ids)
    return ListedPod(pod.namespace, pod.name, dict(ids))


class PodResources:
    def __init__(self, kubelet_root: Path) -> None:
        self.socket = kubelet_root / "pod-resources" / "kubelet.sock"

    async def get_allocatable(self, most_bytes: int = channel.MAX_REPLY_BYTES) -> Offered:
        """Asks the kubelet which healthy devices the plugins have registered."""
        method = f"{_SERVICE}/GetAllocatableResources"
        answer = await channel.call(
            self.socket, method, proto.Empty(), proto.AllocatableResponse, most_bytes=most_bytes
        )
        offered: Offered = {}
        for devices in answer.devices:
            numa_nodes = [node.id for node in devices.topology.nodes if node.id >= 0]
            numa_node = numa_nodes[0] if numa_nodes else None
            offered.setdefault(devices.resource_name, {}).update(dict.fromkeys(devices.ids, numa_node))
        return offered

    async def check_reachable(self) -> None:
        """Raises UnreachableError if the kubelet does not answer. It asks for a pod that cannot exist."""
        try:
            await self.get("", "")
        except channel.UnreachableError:
            raise
        except channel.KubeletError:
            return  # An error from the kubelet is an answer too.

    async def get(self, namespace: str, name: str) -> ListedPod:
        """Asks for one pod. Unlike List this has no side effect, but it is off by default before Kubernetes 1.34."""
        request = proto.GetRequest(pod_namespace=namespace, pod_name=name)
        answer = await channel.call(self.socket, f"{_SERVICE}/Get", request, proto.GetResponse)
        return _parse_pod(answer.pod)

    async def list_pods(self) -> list[ListedPod]:
        """Asks for all pods. This call is not read-only, and can make the kubelet give one device to two pods.

        The kubelet works out its free devices again, and forgets those of an Allocate that is under way.
        So call it only while no pod awaits admission, or from within GetPreferredAllocation.
        """
        answer = await channel.call(self.socket, f"{_SERVICE}/List", proto.Empty(), proto.ListResponse)
        return [_parse_pod(pod) for pod in answer.pods]
