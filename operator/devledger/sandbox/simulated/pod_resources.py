"""The PodResources API."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import grpc

from devledger.api.model import Json
from devledger.kubelet.proto import podresources_pb2 as pb
from devledger.sandbox.simulated.allocation import Allocator, is_sidecar
from devledger.sandbox.simulated.plugins import PluginError, Registry, serve


def _devices(resource: str, ids: Sequence[str], numa_node: int) -> pb.ContainerDevices:
    topology = pb.TopologyInfo(nodes=[pb.NUMANode(id=numa_node)]) if numa_node >= 0 else None
    return pb.ContainerDevices(resource_name=resource, ids=ids, topology=topology)


class PodResources:
    def __init__(self, registry: Registry, allocator: Allocator, active_pods: Callable[[], list[Json]]) -> None:
        self._registry = registry
        self._allocator = allocator
        self._active_pods = active_pods

    def start(self, socket: Path) -> grpc.Server:
        return serve(
            socket,
            "v1.PodResourcesLister",
            {
                "List": (pb.Empty, lambda _: pb.ListResponse(pods=[*map(self._describe, self._active_pods())])),
                "Get": (pb.GetRequest, self._get),
                "GetAllocatableResources": (pb.Empty, lambda _: pb.AllocatableResponse(devices=[*self._allocatable()])),
            },
        )

    def _describe(self, pod: Json) -> pb.PodResources:
        metadata, spec = pod["metadata"], pod["spec"]
        described = pb.PodResources(name=metadata["name"], namespace=metadata["namespace"])
        # The kubelet leaves ordinary init containers out, and repeats a device for each of its NUMA nodes.
        for container in (*filter(is_sidecar, spec.get("initContainers", [])), *spec["containers"]):
            devices = [
                _devices(entry.resource, ids, int(numa_node))
                for entry in self._allocator.of(metadata["uid"], container["name"])
                for numa_node, ids in entry.by_numa_node.items()
            ]
            described.containers.add(name=container["name"], devices=devices)
        return described

    def _get(self, request: pb.GetRequest) -> pb.GetResponse:
        for pod in self._active_pods():
            if (pod["metadata"]["namespace"], pod["metadata"]["name"]) == (request.pod_namespace, request.pod_name):
                return pb.GetResponse(pod=self._describe(pod))
        raise PluginError(f"pod {request.pod_name} in namespace {request.pod_namespace} not found")

    def _allocatable(self) -> Iterator[pb.ContainerDevices]:
        for resource, plugin in self._registry.plugins.items():
            healthy = plugin.healthy
            for device in (device for name, device in plugin.devices.items() if name in healthy):
                for numa_node in [node.id for node in device.topology.nodes] or [-1]:
                    yield _devices(resource, [device.id], numa_node)
