"""Matches a `usb` group. Each selected USB device becomes a device with its nodes, or all together become a bundle."""

import posixpath
from collections.abc import Iterator, Sequence

from devledger.api.model import Json
from devledger.api.spec import UsbSpec
from devledger.devices.device import Attachment, HostDevice
from devledger.sources.host import Host
from devledger.sources.rows import add_group_and_mode, make_attachment, resolve_allowed_nodes
from devledger.sources.source import Group, Match, ScanContext, Source
from devledger.sources.usb import bus
from devledger.sources.usb.bus import UsbDevice
from devledger.sources.usb.identity import identify_usb_device


class Usb(Source):
    name = "usb"

    def is_present(self, host: Host) -> bool:
        return host.exists(bus.USB_DEVICES)

    def suggest(self, scan: ScanContext) -> Iterator[tuple[str, list[Json]]]:
        """Suggests serial ports and cameras. The other devices are mostly hubs, keyboards and disks."""
        for device in bus.list_devices(scan):
            if any("hidraw" not in node.path for node in bus.list_nodes(scan, device)):
                resource_name = f"example.com/usb-{device.vendor_id}-{device.product_id}"
                yield resource_name, [{"vendor": device.vendor_id, "product": device.product_id}]

    def match(self, scan: ScanContext, group: Group) -> list[Match]:
        # Devices come and go, but the bus does not. If it is missing, the agent has lost its view of the host, and
        # `find` raises an error so that the devices do not count as removed.
        if scan.had_devices_like(group):
            scan.host.find(bus.USB_DEVICES)
        # A driver creates its nodes some time after the device is plugged in. Listing /dev makes this step run again
        # then, since sysfs sends no inotify events.
        scan.host.list_names("/dev")

        selectors = group.spec.usb
        selected = []
        for position, selector in enumerate(selectors):
            for device in bus.list_devices(scan):
                if _is_selected(scan, selector, device):
                    selected.append((position, device))
        if not selected:
            products = " or ".join(dict.fromkeys(f"{selector.vendor}:{selector.product}" for selector in selectors))
            message = f"no USB device matches this group's {products}; compare it with lsusb"
            scan.report_no_match(f"{group.field_path}.usb", message)

        matches = []
        for position, device in selected:
            if match := _describe_device(scan, group, position, device):
                matches.append(match)
        if group.spec.bundle and matches:
            return [_merge_into_bundle(selectors, matches)]
        return matches


def _is_selected(scan: ScanContext, selector: UsbSpec, device: UsbDevice) -> bool:
    if selector.vendor.lower() != device.vendor_id or selector.product.lower() != device.product_id:
        return False
    if selector.serial is not None and selector.serial.strip() != device.serial:
        return False
    if selector.port is not None and selector.port != device.port:
        return False
    return selector.interface is None or selector.interface in bus.find_interfaces(scan, device)


def _list_node_paths(scan: ScanContext, group: Group, selector: UsbSpec, device: UsbDevice) -> list[str]:
    """Returns the nodes that a container gets, the main one first. The member of a bundle has only its bus node."""
    paths = []
    if not group.spec.bundle:
        for node in bus.list_nodes(scan, device):
            if selector.interface is None or selector.interface == node.interface:
                paths.append(node.path)
    # The bus node reaches every interface, so the holder of one interface gets it only if there is no other node.
    if device.bus_node and (selector.interface is None or not paths):
        paths.append(device.bus_node)
    return paths


def _describe_device(scan: ScanContext, group: Group, position: int, usb_device: UsbDevice) -> Match | None:
    selector = group.spec.usb[position]
    field_path = f"{group.field_path}.usb[{position}]"
    nodes = resolve_allowed_nodes(scan, group, _list_node_paths(scan, group, selector, usb_device), field_path)
    if not nodes:
        scan.report("DeviceNodeMissing", field_path, f"{usb_device.label} has no node in /dev, so it is skipped")
        return None
    paths = list(nodes)
    main_path = paths[0]

    attachments = []
    for path, node in nodes.items():
        mount_path = selector.mount_path if path == main_path else None
        attachments.append(make_attachment(path, node, mount_path, permissions="rw"))
    row, hardware = identify_usb_device(scan, usb_device, bus.format_interface_suffix(selector.interface))
    device = HostDevice(
        row=add_group_and_mode(row.replace(paths=paths), nodes[main_path]),
        hardware=hardware,
        attachments=tuple(attachments),
        hashed=usb_device.bus_node,
    )

    exclusive_parts = [node.identity for node in nodes.values()]
    if selector.interface is not None and main_path == usb_device.bus_node:
        # Interfaces that have only the bus node are still different devices, so each needs a part of its own.
        exclusive_parts.append(hardware)
    return Match(device, usb_device.label, posixpath.basename(main_path), tuple(exclusive_parts))


def _merge_into_bundle(selectors: Sequence[UsbSpec], members: Sequence[Match]) -> Match:
    """Returns one device with the nodes of all members, and the row of the first."""
    paths: list[str] = []
    exclusive_parts: list[str] = []
    attachments_by_host_path: dict[str, Attachment] = {}
    for member in members:
        paths += member.device.row.paths
        exclusive_parts += member.exclusive_parts
        for attachment in member.device.attachments:
            attachments_by_host_path[attachment.host_path] = attachment

    # `hardware` is made from the selectors, so that a bundle stays the same device while its members come and go.
    selector_texts = [
        f"{selector.vendor}:{selector.product}:{selector.serial or ''}:{selector.port or ''}".lower()
        for selector in selectors
    ]
    first = members[0]
    device = first.device.replace_in_row(paths=list(dict.fromkeys(paths))).replace(
        hardware=f"usb-bundle:{','.join(sorted(selector_texts))}",
        attachments=tuple(attachments_by_host_path.values()),
        hashed="".join(paths),
    )
    return Match(device, first.label, first.name, tuple(dict.fromkeys(exclusive_parts)))
