"""Serves the kubelet's PodResources API, which tells which devices each container has."""

from collections.abc import Callable, Sequence
from pathlib import Path

import grpc

from devledger.api.model import Json
from devledger.kubelet.proto import podresources_pb2 as pb
from devledger.sandbox.simulated.allocation import Allocator, is_sidecar
from devledger.sandbox.simulated.plugins import PluginError, Registry, numa_nodes_of, start_grpc_server


def _describe_devices(resource: str, ids: Sequence[str], numa_node: int) -> pb.ContainerDevices:
    topology = pb.TopologyInfo(nodes=[pb.NUMANode(id=numa_node)]) if numa_node >= 0 else None
    return pb.ContainerDevices(resource_name=resource, ids=ids, topology=topology)


class PodResources:
    def __init__(self, registry: Registry, allocator: Allocator, active_pods: Callable[[], list[Json]]) -> None:
        self._registry = registry
        self._allocator = allocator
        self._active_pods = active_pods

    def start(self, socket: Path) -> grpc.Server:
        return start_grpc_server(
            socket,
            "v1.PodResourcesLister",
            {
                "List": (pb.Empty, self._list),
                "Get": (pb.GetRequest, self._get),
                "GetAllocatableResources": (pb.Empty, self._get_allocatable),
            },
        )

    def _describe_pod(self, pod: Json) -> pb.PodResources:
        metadata = pod["metadata"]
        spec = pod["spec"]
        described = pb.PodResources(name=metadata["name"], namespace=metadata["namespace"])
        # The kubelet leaves ordinary init containers out, and repeats a device for each of its NUMA nodes.
        sidecars = [container for container in spec.get("initContainers", []) if is_sidecar(container)]
        for container in (*sidecars, *spec["containers"]):
            devices = []
            for allocation in self._allocator.allocations_of(metadata["uid"], container["name"]):
                for numa_node, ids in allocation.by_numa_node.items():
                    devices.append(_describe_devices(allocation.resource, ids, int(numa_node)))
            described.containers.add(name=container["name"], devices=devices)
        return described

    def _list(self, _request: pb.Empty) -> pb.ListResponse:
        return pb.ListResponse(pods=[self._describe_pod(pod) for pod in self._active_pods()])

    def _get(self, request: pb.GetRequest) -> pb.GetResponse:
        for pod in self._active_pods():
            metadata = pod["metadata"]
            if metadata["namespace"] == request.pod_namespace and metadata["name"] == request.pod_name:
                return pb.GetResponse(pod=self._describe_pod(pod))
        raise PluginError(f"pod {request.pod_name} in namespace {request.pod_namespace} not found")

    def _get_allocatable(self, _request: pb.Empty) -> pb.AllocatableResponse:
        devices = []
        for resource, plugin in self._registry.plugins.items():
            healthy_ids = plugin.healthy_ids
            for device in plugin.devices.values():
                if device.id not in healthy_ids:
                    continue
                for numa_node in numa_nodes_of(device):
                    devices.append(_describe_devices(resource, [device.id], numa_node))
        return pb.AllocatableResponse(devices=devices)
