"""Reads udev's database, which has one record for each device.

A record holds only what udev's rules have added to the kernel's own properties. Its lines are `E:KEY=value` for a
property and `S:path` for a link below /dev. Other lines are skipped.
"""

from collections.abc import Iterable

from devledger.sources.host import Host

DIRECTORY = "/run/udev/data"


def parse_properties(lines: Iterable[str]) -> dict[str, str]:
    """Parses the lines of the form `KEY=value`, and skips the others."""
    properties = {}
    for line in lines:
        key, separator, value = line.partition("=")
        if separator:
            properties[key] = value
    return properties


def read_record(host: Host, name: str) -> dict[str, str] | None:
    """Returns the properties of a device such as `c188:0` or `+pci:0000:00:02.0`, or None until udev has handled it."""
    text = host.read_document(f"{DIRECTORY}/{name}")
    if text is None:
        return None
    lines = text.split("\n")
    properties = parse_properties(line.removeprefix("E:") for line in lines if line.startswith("E:"))
    links = [f"/dev/{line.removeprefix('S:')}" for line in lines if line.startswith("S:")]
    if links:
        properties["DEVLINKS"] = " ".join(links)
    return properties
