"""The schemes of plugins that name a PCI function, which is a device of the source `pci` or `drm`."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from devledger.api.status import Device
from devledger.devices.device import HostDevice
from devledger.ledger.plugin_ids.node_devices import NodeDevices
from devledger.ledger.plugin_ids.scheme import IdQuery, IdScheme

_INTEL_ID = re.compile(r"(?P<node>(?:card|accel)[0-9]+)-[0-9]+")
_INTEL_PATH = re.compile(r"/dev/(?:dri|accel)/(?P<node>(?:card|accel)[0-9]+)")


class FunctionScheme(IdScheme):
    """A scheme whose IDs follow from a device's row. It works out the names of all devices, and looks IDs up there."""

    def __init__(self, devices: NodeDevices) -> None:
        super().__init__(devices)
        self._index_by_resource: dict[str, Mapping[str, HostDevice]] = {}

    @abstractmethod
    def list_names(self, row: Device) -> Iterator[str]:
        """Yields the names that the plugin may give the device. A device that it does not serve has none."""

    def strip_replica(self, kubelet_id: str) -> str:
        """Returns the device's name within a kubelet ID. A plugin that numbers replicas overrides this."""
        return kubelet_id

    def identify(self, query: IdQuery) -> HostDevice | None:
        if query.resource not in self._index_by_resource:
            listed = self.devices.get_listed(query.resource).values()
            self._index_by_resource[query.resource] = self._index_by_name(listed)
        return self._index_by_resource[query.resource].get(self.strip_replica(query.kubelet_id))

    def find_unlisted(self, kubelet_id: str) -> HostDevice | None:
        return self._index_of_node.get(self.strip_replica(kubelet_id))

    @cached_property
    def _index_of_node(self) -> Mapping[str, HostDevice]:
        # The listed devices come last, so that they replace detected ones of the same name.
        return self._index_by_name((*self.devices.detected, *self.devices.listed))

    def _index_by_name(self, devices: Iterable[HostDevice]) -> Mapping[str, HostDevice]:
        by_name = {}
        for device in devices:
            if device.row.source in ("pci", "drm"):
                for name in self.list_names(device.row):
                    by_name[name] = device
        return by_name


class PciAddressScheme(FunctionScheme):
    """The SR-IOV network device plugin, AMD's device plugin, and any other that names a function by its PCI address.

    AMD's plugin also gives a GPU's address to its first partition, and calls the other partitions `amdgpu_xcp_N`.
    """

    def list_names(self, row: Device) -> Iterator[str]:
        if row.source == "drm" and row.vendor == "amd" and row.paths:
            yield str(row.attributes.get("platformDevice") or row.pci_bus_id)
        is_entire_function = row.source == "pci" or (row.paths and row.type != "partition")
        if is_entire_function and row.pci_bus_id:
            yield row.pci_bus_id


class IntelScheme(FunctionScheme):
    """Intel's plugins give the device node's name and then the replica: `card1-0` for a GPU, `accel0-0` for an NPU."""

    def list_names(self, row: Device) -> Iterator[str]:
        if row.source != "drm" or row.vendor != "intel":
            return
        for path in row.paths:
            if match := _INTEL_PATH.fullmatch(path):
                yield match["node"]
                return

    def strip_replica(self, kubelet_id: str) -> str:
        match = _INTEL_ID.fullmatch(kubelet_id)
        return match["node"] if match else kubelet_id


class KubeVirtScheme(FunctionScheme):
    """KubeVirt's device plugin, and NVIDIA's plugin for KubeVirt, give the number of an IOMMU group."""

    def list_names(self, row: Device) -> Iterator[str]:
        if "iommuGroup" in row.attributes:
            yield str(row.attributes["iommuGroup"])

    def find_unlisted(self, kubelet_id: str) -> None:
        """Any plugin may number its devices, so a number counts only among the devices that the spec lists for it."""
        return
