"""The devices among which a kubelet ID is looked up."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from devledger.api.status import Device, Health, HeldDevice
from devledger.devices.device import HostDevice
from devledger.devices.identity import REPORTED, gpu_hardware, is_gpu
from devledger.ledger.inquiry import Inquiry
from devledger.ledger.missing import mark_removed

UNKNOWN = "unknown"
"""The device ID that is shown where the kubelet's IDs do not tell the device, and nothing else does."""


def make_reported_device(resource: str, device_id: str, hardware: str, parent: str | None = None) -> HostDevice:
    """Builds a device that no source has found, and that is known only because a plugin reports it."""
    row = Device(id=device_id, source=REPORTED, resource=resource, health=Health.HEALTHY, parent=parent)
    return HostDevice(row, hardware)


def make_unknown_device(resource: str) -> HostDevice:
    return HostDevice(Device(id=UNKNOWN, source=REPORTED, resource=resource, health=Health.UNKNOWN), UNKNOWN)


def make_removed_device(resource: str, held: HeldDevice) -> HostDevice:
    """Builds a GPU that the node no longer has from what its holder's assignment says of it."""
    device = make_reported_device(resource, held.id, gpu_hardware(held.id))
    return mark_removed(device.replace_in_row(hardware_id=held.hardware_id, model=held.model, serial=held.serial))


class NodeDevices:
    """The node's devices during one step of the ledger.

    Most steps resolve no ID, so each index is built only when it is first needed.
    """

    def __init__(self, listed: Sequence[HostDevice], detected: Sequence[HostDevice], inquiry: Inquiry) -> None:
        self.listed = listed
        """The devices that the spec lists under a resource."""
        self.detected = detected
        """The devices that the agent found although no resource lists them."""
        self.inquiry = inquiry

    @cached_property
    def _by_resource(self) -> Mapping[str | None, Mapping[str, HostDevice]]:
        by_resource: dict[str | None, dict[str, HostDevice]] = defaultdict(dict)
        for device in self.listed:
            by_resource[device.row.resource][device.row.id] = device
        return by_resource

    @cached_property
    def gpus(self) -> Mapping[str, HostDevice]:
        """NVIDIA's GPUs and MIG devices of every resource, by device ID."""
        return {device.row.id: device for device in self.listed if is_gpu(device.row)}

    @cached_property
    def gpu_resources(self) -> frozenset[str | None]:
        """The resources under which the spec lists at least one of NVIDIA's GPUs."""
        return frozenset(device.row.resource for device in self.listed if is_gpu(device.row))

    def get_listed(self, resource: str) -> Mapping[str, HostDevice]:
        """Returns the devices that the spec lists under the resource, by device ID."""
        return self._by_resource[resource]

    def find_by_paths(self, resource: str, paths: tuple[str, ...]) -> HostDevice | None:
        """Returns the resource's device whose main file is among `paths`, provided that there is exactly one."""
        matching = [device for device in self.get_listed(resource).values() if _has_main_file_in(device, paths)]
        return matching[0] if len(matching) == 1 else None


def _has_main_file_in(device: HostDevice, paths: tuple[str, ...]) -> bool:
    """A plugin may give the file as the row shows it, with links resolved, or as generic-device-plugin hashes it."""
    if device.row.paths and device.row.paths[0] in paths:
        return True
    if device.attachments and device.attachments[0].host_path in paths:
        return True
    return device.hashed in paths
