"""Defines how a device looks in a ResourceSlice: what the agent publishes, and what classes and claims rely on.

A node has one pool, which has the node's name. A physical device is one entry of the pool, however many pods may share
it. The API restricts names and values more than devledger does, so one that does not fit is cut and gets a hash.
"""

import re
from collections.abc import Mapping

from devledger.api import limits, names
from devledger.api.status import Device

DRIVER = names.GROUP
"""The driver's name, and the default domain of attributes and capacities: `device.attributes["devledger.io"]["id"]`."""

KEPT_TAINT = f"{DRIVER}/kept-for"
"""The taint that keeps a device for the pod of its first entry in `status.reservations`.

Its effect is `NoSchedule`, and its value is the pod's UID.
"""
KEPT_FOR_TEST = "test"
"""The taint's value on a cordoned device that is kept for its test pod."""

SHARE = "share"
"""A capacity of every device, of the size `FULL_SHARE`. A claim that asks for all of it has the device to itself.

Any other claim does not mention it, and gets one replica's part by default. So one request suits any `count`.
"""
FULL_SHARE = limits.REPLICAS_PER_DEVICE**2

MEMORY = "memory"
"""A capacity that exists only under `shareMemory` and if its row has `memoryMiB`. By default a claim takes all."""
MEMORY_ATTRIBUTE = "memoryMiB"

_MAX_NAME_LENGTH = 32
_MAX_VALUE_BYTES = 64
_MAX_ATTRIBUTES = 30  # The API allows 32, capacities included.
# These are also published in the domain resource.kubernetes.io, so that a claim can match them across drivers.
_STANDARD_ATTRIBUTES = ("numaNode", "pciBusID", "pcieRoot")
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def _make_dns_label(readable_text: str, unique_text: str) -> str:
    """Returns a label that starts like `readable_text`, and ends in a hash of `unique_text`."""
    return names.build_hashed_name(re.sub(r"[^a-z0-9]+", "-", readable_text.lower()), unique_text)


def class_name(resource: str) -> str:
    """Returns the short name for the resource's DeviceClass: `example.com/sim-gpu` gives `sim-gpu.example.com`.

    A name that is too long, or is not a DNS label, gets a hash. `dra_classes.py` decides whether the class has this
    name.
    """
    domain, _, name = resource.partition("/")
    plain = f"{name}.{domain}"
    if _DNS_LABEL.fullmatch(name) and len(plain) <= limits.ID_LENGTH:
        return plain
    return f"{_make_dns_label(name, resource)}.{DRIVER}"


def class_selector(resource: str) -> str:
    """Returns the CEL by which a DeviceClass selects its resource. A resource's name never needs escaping."""
    return f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].resource == "{attribute_text(resource)}"'


def device_name(resource: str, device_id: str) -> str:
    """Returns the device's name in its pool, by which a claim's allocation refers to it."""
    return _make_dns_label(device_id, f"{resource}={device_id}")


def attribute_name(key: str) -> str:
    """Returns `key` if it is a C identifier of at most 32 characters, and otherwise its start with a hash."""
    if _IDENTIFIER.fullmatch(key) and len(key) <= _MAX_NAME_LENGTH:
        return key
    return "_" + re.sub(r"[^A-Za-z0-9]", "_", names.build_hashed_name(key, key, _MAX_NAME_LENGTH - 1))


def attribute_text(text: str) -> str:
    """Returns `text` if it has at most 64 bytes, and otherwise its start with a hash. Equal texts stay equal."""
    encoded = text.encode(errors="replace")
    if len(encoded) <= _MAX_VALUE_BYTES:
        return text
    digest = "-" + names.build_hashed_name("", text)
    return encoded[: _MAX_VALUE_BYTES - len(digest)].decode(errors="ignore") + digest


def _collect_attributes(row: Device, node: str, island: int | None) -> Mapping[str, int | str]:
    """Returns all that could be published about a device, the most important first.

    An attribute of the row that has the name of one of the fields below is left out, so it cannot pose as that field.
    """
    fields = {
        "id": row.id,
        "resource": row.resource,
        "node": node,
        "vendor": row.vendor,
        "type": row.type,
        "model": row.model,
        "serial": row.serial,
        "index": row.index,
        "parent": row.parent,
        "island": island,
        "numaNode": row.numa_node,
        "pciBusID": row.pci_bus_id,
    }
    collected = {key: value for key, value in fields.items() if value is not None}
    other_keys = row.attributes.keys() - fields.keys()
    for key in sorted(other_keys, key=lambda key: (key != MEMORY_ATTRIBUTE, key)):  # The memory comes first.
        collected[key] = row.attributes[key]
    return collected


def is_int64(number: int) -> bool:
    """Tells whether a slice can have the number as an `int`. A larger one is published as text."""
    return -(2**63) <= number < 2**63


def build_attributes(row: Device, node: str, island: int | None = None) -> dict[str, int | str]:
    """Returns the device's attributes exactly as they are published. There is room for only the first 30.

    What the row lacks is absent, so CEL must test for an attribute before it reads it. `island` is the position of the
    device's island in the resource's topology.
    """
    collected = _collect_attributes(row, node, island)
    by_name = {f"resource.kubernetes.io/{key}": collected[key] for key in _STANDARD_ATTRIBUTES if key in collected}
    for key, value in collected.items():
        by_name[attribute_name(key)] = value

    published: dict[str, int | str] = {}
    for name, value in list(by_name.items())[:_MAX_ATTRIBUTES]:
        if isinstance(value, int) and is_int64(value):
            published[name] = value
        else:
            published[name] = attribute_text(str(value))
    return published


def list_unpublished_attributes(row: Device, island: int | None = None) -> list[str]:
    """Returns the keys of the row's attributes for which its entry in the slice has no room."""
    published = build_attributes(row, "", island)
    return [key for key in _collect_attributes(row, "", island) if attribute_name(key) not in published]


def memory_mib(row: Device) -> int | None:
    memory = row.attributes.get(MEMORY_ATTRIBUTE)
    return memory if isinstance(memory, int) and memory > 0 else None


def replica_share(replicas: int) -> int:
    """Returns so much of `FULL_SHARE` that `replicas` holders fit, and no more."""
    return FULL_SHARE // replicas


def capacity_requests(*, exclusive: bool = False, memory_mib: int | None = None) -> dict[str, str]:
    """Returns a request's `capacity.requests`. Unless that is empty, it needs the gate DRAConsumableCapacity."""
    requests = {}
    if exclusive:
        requests[SHARE] = str(FULL_SHARE)
    if memory_mib is not None:
        requests[MEMORY] = f"{memory_mib}Mi"
    return requests
