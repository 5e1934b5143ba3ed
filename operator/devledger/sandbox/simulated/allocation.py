"""Gives containers their devices by the kubelet's rules, and keeps the kubelet's checkpoint.

gRPC threads read `Allocator.allocations` while the main thread allocates, so that list is replaced and never changed.
"""

import base64
import random
import threading
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import orjson
from pydantic import TypeAdapter

from devledger.api.core import DeviceCounts
from devledger.api.model import Json
from devledger.kubelet.proto import deviceplugin_pb2 as pb
from devledger.sandbox.simulated.plugins import Plugin, PluginError, Registry, numa_nodes_of

_DEVICE_COUNTS = TypeAdapter(DeviceCounts)


@dataclass(frozen=True)
class Allocation:
    """The devices of one resource that one container has. It is one of the checkpoint's PodDeviceEntries."""

    pod_uid: str
    container: str
    resource: str
    by_numa_node: dict[str, list[str]]
    response: pb.ContainerAllocateResponse

    @property
    def ids(self) -> list[str]:
        unique_ids: set[str] = set()  # A device is listed under each of its NUMA nodes.
        for ids in self.by_numa_node.values():
            unique_ids.update(ids)
        return sorted(unique_ids)

    def to_checkpoint(self) -> Json:
        return {
            "PodUID": self.pod_uid,
            "ContainerName": self.container,
            "ResourceName": self.resource,
            "DeviceIDs": self.by_numa_node,
            "AllocResp": base64.b64encode(self.response.SerializeToString()).decode(),
        }

    @classmethod
    def from_checkpoint(cls, entry: Json) -> "Allocation":
        response = pb.ContainerAllocateResponse.FromString(base64.b64decode(entry["AllocResp"]))
        return cls(entry["PodUID"], entry["ContainerName"], entry["ResourceName"], entry["DeviceIDs"], response)


def is_sidecar(container: Json) -> bool:
    return container.get("restartPolicy") == "Always"


def _count_requested_devices(container: Json) -> dict[str, int]:
    limits = _DEVICE_COUNTS.validate_python(container.get("resources", {}).get("limits", {}))
    return {resource: count for resource, count in limits.items() if count}


def _choose_devices(plugin: Plugin, free: set[str], reusable: set[str], count: int) -> list[str]:
    """Takes the `reusable` devices of init containers first, then the plugin's preference, then any at random."""
    chosen = sorted(reusable)[:count]
    if len(chosen) == count:
        return chosen
    if len(chosen) + len(free) < count:
        raise PluginError(f"requested number of devices unavailable. Requested: {count}, Available: {len(free)}")
    preferred = plugin.get_preferred_allocation(sorted(free | reusable), chosen, count)
    shuffled = random.sample(sorted(free), len(free))
    for device_id in (*preferred, *shuffled):
        if len(chosen) < count and device_id in free and device_id not in chosen:
            chosen.append(device_id)
    return chosen


class Allocator:
    def __init__(self, registry: Registry, checkpoint: Path) -> None:
        self.allocations: list[Allocation] = []
        self.resources: dict[str, list[str]] = {}
        """The healthy device IDs of each resource that has ever registered, as the checkpoint keeps them."""
        self._registry = registry
        self._checkpoint = checkpoint
        self._save_lock = threading.Lock()
        try:
            self._load()
        except (OSError, ValueError, KeyError, TypeError) as error:
            print(f"starting without a checkpoint: {error!r}")

    def _load(self) -> None:
        data = orjson.loads(self._checkpoint.read_bytes())["Data"]
        self.resources = data["RegisteredDevices"] or {}
        for entry in data["PodDeviceEntries"] or []:
            self.allocations.append(Allocation.from_checkpoint(entry))

    def save(self) -> None:
        with self._save_lock:
            healthy = {name: sorted(plugin.healthy_ids) for name, plugin in self._registry.plugins.items()}
            self.resources = self.resources | healthy
            entries = [allocation.to_checkpoint() for allocation in self.allocations]
            data = {"PodDeviceEntries": entries or None, "RegisteredDevices": self.resources}
            draft = self._checkpoint.with_name(".checkpoint-draft")
            # The real checksum is over Go's dump of the kubelet's structures. Only a kubelet checks it.
            draft.write_bytes(orjson.dumps({"Data": data, "Checksum": zlib.crc32(orjson.dumps(data))}))
            draft.replace(self._checkpoint)

    def allocations_of(self, pod_uid: str, container: str) -> list[Allocation]:
        return [
            allocation
            for allocation in self.allocations
            if allocation.pod_uid == pod_uid and allocation.container == container
        ]

    def get_connected_plugin(self, resource: str) -> Plugin:
        plugin = self._registry.plugins.get(resource)
        if plugin is None or not plugin.connected:
            raise PluginError(f"no healthy devices present; cannot allocate unhealthy devices {resource}")
        return plugin

    def _allocate(self, pod_uid: str, container: str, resource: str, count: int, reusable: set[str]) -> Allocation:
        plugin = self.get_connected_plugin(resource)
        free_ids = plugin.healthy_ids
        for existing in self.allocations:
            if existing.resource == resource:
                free_ids.difference_update(existing.ids)
        ids = _choose_devices(plugin, free_ids, reusable, count)
        by_numa_node: dict[str, list[str]] = {}
        for device_id in ids:
            for numa_node in numa_nodes_of(plugin.devices.get(device_id, pb.Device())):
                by_numa_node.setdefault(str(numa_node), []).append(device_id)
        allocation = Allocation(pod_uid, container, resource, by_numa_node, plugin.allocate(ids))
        self.allocations = [*self.allocations, allocation]
        self.save()
        return allocation

    def admit(self, pod: Json, active_pod_uids: Collection[str]) -> None:
        """Allocates for each container in turn. As in the kubelet, ended pods leave the checkpoint only here."""
        pod_uid = pod["metadata"]["uid"]
        spec = pod["spec"]
        self.allocations = [allocation for allocation in self.allocations if allocation.pod_uid in active_pod_uids]
        reusable_by_resource: dict[str, set[str]] = {}
        for container in (*spec.get("initContainers", []), *spec["containers"]):
            name = container["name"]
            existing = {allocation.resource: allocation for allocation in self.allocations_of(pod_uid, name)}
            for resource, count in _count_requested_devices(container).items():
                if resource not in self.resources:
                    continue
                reusable = reusable_by_resource.setdefault(resource, set())
                allocation = existing.get(resource) or self._allocate(pod_uid, name, resource, count, reusable)
                # An ordinary init container ends before the next one starts, so its devices can be given again.
                if container in spec["containers"] or is_sidecar(container):
                    reusable.difference_update(allocation.ids)
                else:
                    reusable.update(allocation.ids)
