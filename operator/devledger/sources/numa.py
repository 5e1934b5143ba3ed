"""Finds a PCI device's address and NUMA node in sysfs."""

import re
from typing import NamedTuple

from devledger.sources.host import Host, describe_os_error

PCI_DEVICES = "/sys/bus/pci/devices"
_PCI_ADDRESS = re.compile(r"(?P<domain>[0-9a-f]{4,8}):(?P<rest>[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


class NumaNode(NamedTuple):
    """A device's NUMA node. On a machine without NUMA, both fields are None."""

    number: int | None = None
    error: str | None = None
    """Why the number could not be read, as a message for the device's row."""


def parse_pci_address(text: str) -> str | None:
    """Returns a PCI address as sysfs spells it, or None if the text is not one.

    For example, NVML's `00000000:3B:00.0` becomes `0000:3b:00.0`.
    """
    match = _PCI_ADDRESS.fullmatch(text.lower())
    if match is None:
        return None
    return f"{int(match['domain'], 16):04x}:{match['rest']}"


def find_owning_pci_address(directory: str) -> str | None:
    """Returns the PCI function that a sysfs directory belongs to. Earlier addresses in its path are bridges."""
    for name in reversed(directory.split("/")):
        if address := parse_pci_address(name):
            return address
    return None


def read_numa_node(host: Host, address: str | None) -> NumaNode:
    if not address:
        return NumaNode()
    path = f"{PCI_DEVICES}/{address}/numa_node"
    try:
        if host.find_or_none(path) is None:
            return NumaNode()
        text = host.read(path)
    except OSError as error:
        return NumaNode(error=f"its NUMA node is unknown: {describe_os_error(error)}")
    if not re.fullmatch(r"-?[0-9]{1,6}", text):
        return NumaNode(error=f"its NUMA node is unknown: {path} holds {text[:20]!r}, not a number")
    number = int(text)
    if number < 0:  # The kernel writes -1 for a device that has no NUMA node.
        return NumaNode()
    return NumaNode(number)
