"""Gives a USB device its default ID and its `hardware`.

A device with a unique serial number is known by that, so it stays the same device in another port. One without a serial
number, or with one that another device has too, is known by its port. A serial number that was once shared is
remembered, so that neither device changes its ID while the other is unplugged. These strings are stored on disk, so
their format must not change.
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
    if _is_serial_shared(scan, serial_id) and serial_id not in scan.shared_usb_serials:
        scan.shared_usb_serials[serial_id] = _find_port_of_first_device(scan, serial_id)
    if serial_id not in scan.shared_usb_serials:
        return serial_id, f"usb:{serial_id}"

    # The device that was there first keeps its `hardware`. The other never inherits it, even while it is alone.
    if device.port == scan.shared_usb_serials[serial_id]:
        return port_id, f"usb:{serial_id}"
    return port_id, f"usb:{serial_id}@{device.port}"


def _is_serial_shared(scan: ScanContext, serial_id: str) -> bool:
    """Tells whether two devices have the serial number now, or the last survey had to tell one by its port."""
    same_serial = [other for other in list_devices(scan) if other.serial and _format_serial_id(other) == serial_id]
    if len(same_serial) > 1:
        return True
    return any(previous.hardware.startswith(f"usb:{serial_id}@") for previous in scan.previous_devices)


def _find_port_of_first_device(scan: ScanContext, serial_id: str) -> str:
    """Returns the port of the device that the last survey knew by the serial number alone, or an empty string."""
    for previous in scan.previous_devices:
        if previous.hardware.partition("#")[0] == f"usb:{serial_id}":
            return previous.row.port or ""
    return ""


def _format_serial_id(device: UsbDevice) -> str:
    return sanitize_id(f"usb-{device.vendor_id}-{device.product_id}-{device.serial}")
