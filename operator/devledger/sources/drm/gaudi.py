"""Adds what Intel's Gaudi cards need beside their accel node: the files and variables of the vendor's own plugin."""

from devledger.api.status import Device
from devledger.devices.device import HostDevice
from devledger.sources.pci.bus import PciFunction
from devledger.sources.source import ScanContext

DRIVER = "habanalabs"


def format_control_path(row: Device) -> str:
    """Returns the card's control node. sysfs does not link it to the card, but it has the number of the accel node."""
    return f"/dev/accel/accel_controlD{row.index}"


def complete_card(scan: ScanContext, card: HostDevice, function: PciFunction) -> HostDevice:
    """Returns the card with its further nodes and its variables. Its index must be the number of its accel node."""
    number = card.row.index
    paths = [*card.row.paths, format_control_path(card.row)]
    # Older releases of the vendor's driver and libraries use these names.
    for path in (f"/dev/hl{number}", f"/dev/hl_controlD{number}"):
        if scan.host.find_or_none(path):
            paths.append(path)
    # The cards talk to each other through their own network ports, which have an RDMA node.
    for name in sorted(scan.host.list_names(f"{function.directory}/infiniband_verbs")):
        paths.append(f"/dev/infiniband/{name}")

    # Without the first variable, the vendor's container runtime would add every card of the node.
    values = [("HABANA_VISIBLE_DEVICES", str(number)), ("HL_VISIBLE_DEVICES", paths[0])]
    if module_id := scan.host.read_attribute(f"/sys/class/accel/accel{number}/device/module_id"):
        values.append(("HABANA_VISIBLE_MODULES", module_id))
    return card.replace(values=tuple(values)).replace_in_row(paths=paths)
