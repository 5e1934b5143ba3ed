"""Finds the devices that the kernel means by an address, a device number or a name."""

from collections.abc import Sequence

from devledger.devices.device import HostDevice
from devledger.devices.identity import hardware_id_in_inventory, is_unique
from devledger.devices.logged_errors import Place


def find_devices(place: Place, devices: Sequence[HostDevice]) -> list[HostDevice]:
    """Returns one row for each device at the place. The partitions of such a device are left out, since it has them."""
    matches = []
    if place.gpu_uuid:  # Unlike an address, this cannot be a card that has taken the slot since.
        matches = [device for device in devices if place.gpu_uuid in (device.row.id, device.row.parent)]
    if not matches:
        matches = [device for device in devices if _is_at(place, device)]

    if place.gpu_instance is not None and any(device.instance for device in matches):
        matches = [device for device in matches if _get_gpu_instance(device) == place.gpu_instance]
    elif place.pci_address:
        # A spec may name a GPU by its file, of which sysfs knows nothing. That row has no address.
        paths = {device.row.paths[0] for device in matches if device.row.paths}
        matches += [device for device in devices if not device.row.pci_bus_id and paths.intersection(device.row.paths)]

    matched_ids = {device.row.id for device in matches}
    device_by_hardware: dict[str, HostDevice] = {}
    for device in matches:
        if device.row.parent not in matched_ids:
            device_by_hardware.setdefault(hardware_id_in_inventory(device.row), device)
    return list(device_by_hardware.values())


def can_be_named(device: HostDevice) -> bool:
    """Tells whether an error of the device could be traced to it. That takes more than a plugin's own ID."""
    row = device.row
    return bool(row.pci_bus_id or row.port or row.paths or is_unique(row.parent or row.id))


def _get_gpu_instance(device: HostDevice) -> int | None:
    if device.instance is None:
        return None
    gpu_instance, _compute_instance = device.instance
    return gpu_instance


def _is_at(place: Place, device: HostDevice) -> bool:
    if place.pci_address:
        return device.row.pci_bus_id == place.pci_address
    if place.usb_port:
        return device.row.port == place.usb_port
    for attachment in device.attachments:
        if place.number and (attachment.number, attachment.is_block) == (place.number, place.is_block):
            return True
    if place.name:
        return f"/dev/{place.name}" in (*device.row.paths, *(file.host_path for file in device.attachments))
    return False
