"""The hardware ID, which is the one rule for whether two rows, holds or changes are about the same device.

A device's `id` is only a name: a spec can change it, another node can use it too, and a replacement can inherit it.
The hardware ID comes from the best fact that the device has:

    GPU-8a2f0c1e-…                  a UUID, or a vendor's unique ID
    serial:FT232R USB UART:A10KZP4  its model and serial number
    node-1/pci:0000:3b:00.0         its node and slot

The agent assigns it, and everything else compares it as an opaque string. Records that were stored without one get it
from `infer_hardware_id`, which applies the same rule to the facts that they have.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from devledger.api.status import Device, Health
from devledger.devices.device import HostDevice

REPORTED = "kubelet"
"""The `source` of a device that only another plugin or a DRA driver reports."""

_MAX_LENGTH = 128  # Every row and every held device repeats the ID, and an inventory has room for 1.5 MiB.
_SERIAL_PREFIX = "serial:"

_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_VENDOR_ID = re.compile(f"(GPU|MIG)-{_UUID}|GPU-[0-9a-f]{{16}}(-p[0-9]+)?")  # NVIDIA's, and AMD's with its partitions.
_DRIVER_UUID = re.compile(f"([a-z]+-)?{_UUID}", re.IGNORECASE)
_USB_INTERFACE = re.compile(r"(-if[0-9a-f]{2})?(-index[0-9]+)?$")

# Cheap adapters and clones leave the factory with one of these, so on another node it names another device.
_PLACEHOLDER_SERIALS = {"a50285bi", "default string", "n/a", "none", "null", "sn", "to be filled by o.e.m.", "unknown"}
_COUNTING = ("0123456789abcdef", "1234567890")


def hardware_id(
    node: str,
    slot: str,
    *,
    unique_id: str | None = None,
    model: str | None = None,
    serial: str | None = None,
    part: str = "",
) -> str:
    """Returns the hardware ID of a device with these facts.

    `slot` tells the device from all others on its node. `part` tells apart the devices that share one serial number,
    such as the interfaces of a USB adapter. The vendor is not used, because stored holds do not have it.
    """
    if unique_id:
        text = unique_id
    elif serial and not _is_placeholder(serial):
        text = f"{_SERIAL_PREFIX}{model or ''}:{serial}{part}"
    else:
        text = f"{node}/{slot}"
    if len(text) <= _MAX_LENGTH:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{text[: _MAX_LENGTH - len(digest) - 1]}-{digest}"


def _is_placeholder(serial: str) -> bool:
    text = serial.strip().lower()
    if text in _PLACEHOLDER_SERIALS or text.lstrip("0") in ("", "1"):
        return True
    repeats_one_character = len(set(text)) == 1
    counts_up = any(text in sequence for sequence in _COUNTING)
    return len(text) >= 4 and (repeats_one_character or counts_up)


def is_unique(device_id: str) -> bool:
    """Returns whether a device's `id` is a vendor's unique ID, which names one card wherever it is."""
    return _VENDOR_ID.fullmatch(device_id) is not None


def is_serial(hardware_id: str) -> bool:
    """Returns whether a hardware ID comes from a serial number, which clones may share."""
    return hardware_id.startswith(_SERIAL_PREFIX)


def is_portable(hardware_id: str) -> bool:
    """Returns whether a hardware ID stays the same when its device moves to another node."""
    return is_serial(hardware_id) or is_unique(hardware_id) or _DRIVER_UUID.fullmatch(hardware_id) is not None


def read_serial(hardware_id: str) -> str | None:
    """Returns the serial number in a hardware ID, for a device of which nothing else is known."""
    if not is_serial(hardware_id):
        return None
    return _USB_INTERFACE.sub("", hardware_id.rpartition(":")[2], count=1)


def display_name(node: str, device_id: str) -> str:
    """Returns the name under which the commands show a device and take it."""
    return device_id if is_unique(device_id) else f"{node}/{device_id}"


def is_gpu(row: Device) -> bool:
    """Returns whether the row is of an NVIDIA GPU or a MIG device, whose `id` is always its UUID."""
    return row.source == "nvml"


def gpu_hardware(uuid: str) -> str:
    """Returns the `HostDevice.hardware` of an NVIDIA GPU or a MIG device."""
    return f"nvml:{uuid}"


def identify(node: str, device: HostDevice) -> str:
    """Returns the hardware ID of a device as its source found it, before a spec gave it another `id` or `model`."""
    row = device.row
    kind, _, source_key = device.hardware.partition(":")
    if kind == "nvml" or (kind == "drm" and is_unique(source_key)):
        return hardware_id(node, device.hardware, unique_id=source_key)
    if kind not in ("usb", "usb-bundle", "drm", "pci", "path"):
        # Nothing but another plugin's or driver's own ID is known of it.
        return infer_hardware_id(node, row.resource, row.id)

    # A bundle's members come and go, a partition repeats its card's serial number, and `@` marks a USB device that
    # the source had to tell from the others by its port.
    has_own_serial = kind != "usb-bundle" and row.parent is None and "@" not in source_key
    return hardware_id(
        node,
        device.hardware.removesuffix("#"),
        model=row.model,
        serial=row.serial if has_own_serial else None,
        part=source_key.partition("#")[2],
    )


def with_hardware_id(node: str, device: HostDevice) -> HostDevice:
    """Returns the device with a hardware ID in its row. One that it has already stays."""
    if device.row.hardware_id:
        return device
    return device.replace_in_row(hardware_id=identify(node, device))


def separate_equal_serials(node: str, devices: Sequence[HostDevice]) -> Sequence[HostDevice]:
    """Identifies devices by their slot where several on the node have the same model and serial number."""
    hardware_by_id: defaultdict[str, set[str]] = defaultdict(set)
    for device in devices:
        row = device.row
        if row.hardware_id and row.hardware_id.startswith(_SERIAL_PREFIX) and not row.same_as:
            hardware_by_id[row.hardware_id].add(device.hardware)
    ambiguous = {shared_id for shared_id, hardware in hardware_by_id.items() if len(hardware) > 1}
    if not ambiguous:
        return devices

    separated = []
    for device in devices:
        if device.row.hardware_id in ambiguous:
            device = device.replace_in_row(hardware_id=hardware_id(node, device.hardware.removesuffix("#")))
        separated.append(device)
    return separated


def infer_hardware_id(
    node: str, resource: str | None, device_id: str, model: str | None = None, serial: str | None = None
) -> str:
    """Returns the hardware ID of a device that is known only by these facts. Its name stands in for its slot."""
    from_dra_driver = resource is not None and "/" not in resource
    unique = is_unique(device_id) or (from_dra_driver and _DRIVER_UUID.fullmatch(device_id))
    interface = _USB_INTERFACE.search(device_id)
    return hardware_id(
        node,
        f"{resource or ''}/{device_id}",
        unique_id=device_id if unique else None,
        model=model,
        serial=serial,
        part=interface[0] if interface else "",
    )


def hardware_id_in_inventory(row: Device) -> str:
    """Returns what tells a row's device from the others in the same inventory.

    That is its hardware ID. In an inventory that was stored without those, it is the first of the device's names.
    """
    if row.hardware_id:
        return row.hardware_id
    if is_gpu(row):
        return row.id
    return min([f"{row.resource}={row.id}", *row.same_as])


def distinct(rows: Iterable[Device]) -> list[Device]:
    """Returns one row for each device of an inventory. Where a device's rows disagree, one that is not healthy."""
    row_by_device: dict[str, Device] = {}
    for row in rows:
        device = hardware_id_in_inventory(row)
        if device not in row_by_device or row.health != Health.HEALTHY:
            row_by_device[device] = row
    return list(row_by_device.values())
