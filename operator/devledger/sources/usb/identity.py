"""Gives a USB device its default ID and its `hardware`.

A device with a unique serial number is known by that, so it stays the same device in another port. One without a serial
number, or with one that another device has too, is known by its port. These strings are stored on disk, so their format
must not change.
"""

from devledger.api.names import sanitize_id
from devledger.api.status import Device, Health
from devledger.sources.source import ScanContext
from devledger.sources.usb.bus import UsbDevice, list_devices


def identify_usb_device(scan: ScanContext, device: UsbDevice, suffix: str) -> tuple[Device, str]:
    """Returns the device's row, without paths, and its `hardware`. `suffix` names one of its interfaces or nodes."""
    device_id, hardware = _choose_id_and_hardware(scan, device)
    row = Device(
        id=device_id + suffix,
        source="usb",
        vendor=device.manufacturer or device.vendor_id,
        type="usb",
        model=device.product_name or f"{device.vendor_id}:{device.product_id}",
        serial=device.serial,
        health=Health.HEALTHY,
        port=device.port,
    )
    return row, f"{hardware}#{suffix}"


def _choose_id_and_hardware(scan: ScanContext, device: UsbDevice) -> tuple[str, str]:
    port_id = sanitize_id(f"usb-{device.vendor_id}-{device.product_id}-port-{device.port}")
    if not device.serial:
        # `hardware` leaves out the vendor and product, since some devices change both once their firmware is loaded.
        return port_id, f"usb:@{device.port}"

    serial_id = _format_serial_id(device)
    hardware_by_serial = f"usb:{serial_id}"
    hardware_by_serial_and_port = f"usb:{serial_id}@{device.port}"
    previous_hardware_in_port = set()
    for previous in scan.previous_devices:
        if previous.row.port == device.port:
            previous_hardware_in_port.add(previous.hardware.partition("#")[0])
    same_serial = [other for other in list_devices(scan) if other.serial and _format_serial_id(other) == serial_id]

    # Of two devices with one serial number, the one that was there first keeps its `hardware`. The other never inherits
    # it, even after the first has been unplugged.
    if hardware_by_serial_and_port in previous_hardware_in_port:
        return port_id, hardware_by_serial_and_port
    if len(same_serial) <= 1:
        return serial_id, hardware_by_serial
    if hardware_by_serial in previous_hardware_in_port:
        return port_id, hardware_by_serial
    return port_id, hardware_by_serial_and_port


def _format_serial_id(device: UsbDevice) -> str:
    return sanitize_id(f"usb-{device.vendor_id}-{device.product_id}-{device.serial}")
