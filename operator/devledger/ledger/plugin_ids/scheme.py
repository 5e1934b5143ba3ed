"""The interface for how one device plugin spells its kubelet IDs."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from devledger.devices.device import HostDevice
from devledger.ledger.holds import Hold
from devledger.ledger.plugin_ids.node_devices import NodeDevices


class IdQuery(NamedTuple):
    """A kubelet ID to resolve, and what else is known about it."""

    resource: str
    kubelet_id: str
    base_id: str
    """The kubelet ID without the `::N` that numbers a time slice."""
    hold: Hold | None
    """The hold that has the ID, if there is one."""

    @property
    def container_paths(self) -> tuple[str, ...]:
        """The host paths that the holder's container got for all of its IDs together."""
        if self.hold is None:
            return ()
        return self.hold.device_paths + self.hold.mount_paths


class GpuName(NamedTuple):
    """Names one of NVIDIA's GPUs by its UUID, its minor number or its index, and perhaps a MIG device on it."""

    fallback_id: str | None
    """The device's ID on a node whose GPUs cannot be listed. It is None if the kubelet ID tells too little for that."""
    fallback_parent_id: str | None = None
    """The ID of a MIG device's GPU on such a node."""
    uuid: str | None = None
    minor: int | None = None
    gpu_index: int | None = None
    instance: tuple[int, ...] = ()
    """A MIG device's GPU instance, followed by its compute instance if the kubelet ID has one."""


class IdScheme(ABC):
    """How one plugin spells its kubelet IDs.

    The kubelet does not say which plugin serves a resource, so a scheme is also shown the IDs of other plugins, and
    must recognise its own. An instance lasts for one step of the ledger, and may cache what it learns of `devices`.
    """

    def __init__(self, devices: NodeDevices) -> None:
        self.devices = devices

    @abstractmethod
    def identify(self, query: IdQuery) -> HostDevice | GpuName | None:
        """Returns the device that the ID stands for, or None to let the next scheme try.

        A plugin for NVIDIA's GPUs returns only the GPU's name. The resolver looks that up, and tries no later scheme.
        """

    def find_unlisted(self, kubelet_id: str) -> HostDevice | None:
        """Looks among all devices of the node, including those that no resource of the spec lists.

        Only a scheme whose IDs cannot be mistaken for another plugin's may override this.
        """
        return None
