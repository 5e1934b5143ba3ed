"""Resolves a kubelet ID to one of the node's devices, by trying each scheme of `ID_SCHEMES` in turn."""

from collections.abc import Sequence
from functools import cached_property

from devledger.devices.device import HostDevice
from devledger.devices.identity import REPORTED, gpu_hardware
from devledger.ledger.holds import Hold
from devledger.ledger.inquiry import Inquiry
from devledger.ledger.plugin_ids.gpus import find_gpu, strip_time_slice
from devledger.ledger.plugin_ids.node_devices import NodeDevices, make_reported_device
from devledger.ledger.plugin_ids.scheme import GpuName, IdQuery, IdScheme
from devledger.ledger.plugin_ids.table import ID_SCHEMES


def make_opaque_device(resource: str, kubelet_id: str) -> HostDevice:
    """Builds the stand-in for a device of which nothing is known but its kubelet ID."""
    return make_reported_device(resource, kubelet_id, f"{resource}/{kubelet_id}")


class Resolver:
    """Resolves IDs during one step of the ledger. It indexes the devices only once an ID needs that."""

    def __init__(self, devices: Sequence[HostDevice], inquiry: Inquiry, detected: Sequence[HostDevice] = ()) -> None:
        self.inquiry = inquiry
        self._devices = NodeDevices(devices, detected, inquiry)

    @cached_property
    def hardware(self) -> frozenset[str]:
        """The hardware identities of all devices that the spec lists."""
        return frozenset(device.hardware for device in self._devices.listed)

    @cached_property
    def _schemes(self) -> list[IdScheme]:
        return [scheme_type(self._devices) for scheme_type in ID_SCHEMES]

    def list_devices(self, resource: str) -> list[HostDevice]:
        """Returns the devices that the spec lists under a resource."""
        return list(self._devices.get_listed(resource).values())

    def resolve(self, resource: str, kubelet_id: str, hold: Hold | None = None) -> HostDevice | None:
        """Returns the device as a row of `resource`, or None if the ID is opaque.

        Pass the hold that has the ID, if there is one: the paths that its container got can identify the device.
        """
        # Whatever the plugin, an ID that equals the ID of a listed device means that device.
        listed = self._devices.get_listed(resource)
        base_id = strip_time_slice(kubelet_id)
        device = listed.get(kubelet_id) or listed.get(base_id)
        if device:
            return device

        query = IdQuery(resource, kubelet_id, base_id, hold)
        for scheme in self._schemes:
            answer = scheme.identify(query)
            if answer is None:
                continue
            if isinstance(answer, GpuName):
                return self._resolve_gpu(query, answer)
            return answer
        return self._find_by_container_paths(query)

    def _resolve_gpu(self, query: IdQuery, name: GpuName) -> HostDevice | None:
        gpu = find_gpu(name, self._devices.gpus)
        if gpu:
            # The spec may list the GPU under another resource only.
            listed_gpu = self._devices.get_listed(query.resource).get(gpu.row.id)
            return listed_gpu or gpu.replace_in_row(resource=query.resource, replicas=None, withheld=False)
        return self._find_by_container_paths(query) or _infer_gpu(query, name)

    def _find_by_container_paths(self, query: IdQuery) -> HostDevice | None:
        """A container's paths tell which device an ID stands for only if the container has no other ID."""
        if query.hold is None or query.hold.size != 1 or query.hold.assignment.amount:
            return None
        return self._devices.find_by_paths(query.resource, query.container_paths)

    def find_unlisted(self, resource: str, kubelet_id: str) -> HostDevice | None:
        """Finds a PCI function or a GPU that the spec does not list under `resource`.

        Its `source` is the kubelet, since the row comes and goes, and is healthy, as the plugin says.
        """
        for scheme in self._schemes:
            if device := scheme.find_unlisted(kubelet_id):
                return device.replace_in_row(source=REPORTED, resource=resource, withheld=False, same_as=[])
        return None


def _infer_gpu(query: IdQuery, name: GpuName) -> HostDevice | None:
    """Describes a GPU that the agent cannot see, if the ID alone tells whose replica or whose MIG device it is."""
    if not name.fallback_id:
        return None
    is_replica = name.fallback_id != query.kubelet_id
    if not is_replica and not name.fallback_parent_id:
        return None
    hardware = gpu_hardware(name.fallback_id)
    return make_reported_device(query.resource, name.fallback_id, hardware, name.fallback_parent_id)
