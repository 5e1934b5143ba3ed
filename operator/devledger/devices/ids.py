"""Makes the two kinds of ID that a device has.

The device ID is the one that people see. A kubelet ID is the string under which the kubelet knows one replica of the
device. The kubelet stores its IDs for running pods, so the way in which they are made must never change.
"""

import hashlib
import re
from collections.abc import Mapping

from devledger.api import limits
from devledger.api.names import MAX_NAME_LENGTH, build_hashed_name, sanitize_id
from devledger.api.spec import ResourceSpec
from devledger.devices.device import HostDevice

_MAX_INDEX_DIGITS = 9


class NoValueError(ValueError):
    """A template uses a placeholder that the device has no value for. The error's argument is that placeholder."""


def make_id(text: str) -> str:
    """Turns any text into a valid device ID. A text that is too long is cut, and gets a hash."""
    cleaned = sanitize_id(text)
    if len(cleaned) <= limits.ID_LENGTH:
        return cleaned
    return build_hashed_name(cleaned, text, limits.ID_LENGTH)


def make_hashed_id(text: str) -> str:
    """Returns a device ID that always has a hash, for two texts that would otherwise get the same ID."""
    return build_hashed_name(sanitize_id(text), text, limits.ID_LENGTH)


def path_text(path: str) -> str:
    """Returns the text from which the ID of a file is made: `/dev/dri/card0` gives `dri-card0`."""
    return path.removeprefix("/dev/").strip("/").replace("/", "-")


def make_path_id(path: str) -> str:
    return make_id(path_text(path))


def find_trailing_number(name: str) -> str | None:
    """Returns the number that ends the name, without leading zeros, or None if there is none."""
    stem = name.rstrip("0123456789")
    digits = name.removeprefix(stem)
    if not digits:
        return None
    return digits.lstrip("0") or "0"


def find_index(name: str) -> int | None:
    """Returns the number that ends the name as the device's index, unless that number is very long.

    A link may end in a serial number, which is not an index and would not fit the API's integers.
    """
    number = find_trailing_number(name)
    return int(number) if number and len(number) <= _MAX_INDEX_DIGITS else None


def fill_template(template: str, values: Mapping[str, str | None]) -> str:
    """Replaces each `{placeholder}` with its value. A value cannot add a directory, since its slashes are replaced."""

    def look_up(placeholder: re.Match[str]) -> str:
        value = values.get(placeholder[1])
        if not value:
            raise NoValueError(placeholder[0])
        return value.replace("/", "_").replace("\0", "_")

    return re.sub(r"\{([\w.]+)\}", look_up, template)


def plugin_hash(replica: int, hashed: str) -> str:
    """Returns the ID that generic-device-plugin gives one replica of a device. See `HostDevice.hashed`."""
    return hashlib.sha1(f"{replica}{hashed}".encode(errors="replace"), usedforsecurity=False).hexdigest()


def _make_readable_kubelet_id(device_id: str, suffix: str = "") -> str:
    room = MAX_NAME_LENGTH - len(suffix)
    if len(device_id) <= room:
        return device_id + suffix
    return build_hashed_name(device_id, device_id, room) + suffix


def make_kubelet_ids(device: HostDevice, resource: ResourceSpec) -> list[str]:
    """Returns the IDs under which devledger's device plugin offers the device, one for each replica."""
    row = device.row
    replicas = row.replicas or 1
    if resource.kubelet_ids == "GenericDevicePlugin":
        return [plugin_hash(replica, device.hashed or row.id) for replica in range(replicas)]
    if replicas != 1:
        return [_make_readable_kubelet_id(row.id, f"::{replica}") for replica in range(replicas)]
    if row.source == "pci" and row.parent and row.pci_bus_id:
        # Multus passes the kubelet ID of an SR-IOV virtual function to the CNI plugin as the function's address.
        return [row.pci_bus_id]
    return [_make_readable_kubelet_id(row.id)]
