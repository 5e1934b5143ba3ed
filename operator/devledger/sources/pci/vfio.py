"""Describes PCI functions on a VFIO driver.

VFIO hands out a complete IOMMU group through one node, /dev/vfio/NUMBER. The group can be opened only once at a time,
and only while none of its members is bound to a driver of the host.
"""

from collections.abc import Sequence
from dataclasses import replace

from devledger.devices.device import Attachment
from devledger.sources.host import Host
from devledger.sources.pci import bus
from devledger.sources.pci.bus import PciFunction
from devledger.sources.rows import attach_device_nodes, mark_unhealthy
from devledger.sources.source import Group, Match, ScanContext

DIRECTORY = "/dev/vfio"

# A member with no driver, or with one of these, does not keep VFIO from using the group.
_HARMLESS_DRIVERS = (None, "pci-stub", "pcieport")
_VFIO_CONTROL_NODE = Attachment(f"{DIRECTORY}/vfio", f"{DIRECTORY}/vfio", permissions="rw")
_IOMMUFD_CONTROL_NODE = Attachment("/dev/iommu", "/dev/iommu", permissions="rw", optional=True)


def find_iommu_group(scan: ScanContext, function: PciFunction) -> str | None:
    """Returns the number of the function's IOMMU group, or None if the IOMMU is off."""
    return scan.host.read_link_name(function.directory, "iommu_group")


def describe_iommu_group(scan: ScanContext, group: Group, match: Match, functions: Sequence[PciFunction]) -> Match:
    """Turns the match of `functions[0]` into that of its IOMMU group.

    `functions` are the members of that IOMMU group which the spec's `group` has selected.
    """
    host = scan.host
    first = functions[0]
    row = match.device.row.replace(type="vfio")
    if group.resource.serve and group.spec.count > 1:
        message = f"{match.label} is on a VFIO driver and opens once at a time; remove `count`"
        scan.report_invalid_spec(f"{group.field_path}.count", message)

    group_number = find_iommu_group(scan, first)
    if group_number is None:
        message = "it is in no IOMMU group; turn the IOMMU on, in the firmware and on the kernel's command line"
        row = mark_unhealthy(row, "IOMMUGroupNotViable", message)
        return replace(match, device=match.device.replace(row=row))

    member_addresses = host.list_names(f"{first.directory}/iommu_group/devices") | {first.address}
    members = bus.read_functions(scan, member_addresses)
    blockers = [member for member in members if not member.is_on_vfio and member.driver not in _HARMLESS_DRIVERS]
    if blockers:
        bindings = ", ".join(f"{member.address} on {member.driver}" for member in blockers)
        message = f"its IOMMU group {group_number} has {bindings}; bind every member to vfio-pci, or to no driver"
        row = mark_unhealthy(row, "IOMMUGroupNotViable", message)

    group_path = f"{DIRECTORY}/noiommu-{group_number}"
    if host.find_or_none(group_path) is None:
        group_path = f"{DIRECTORY}/{group_number}"
    iommufd_paths = _list_iommufd_nodes(host, functions)
    control = (_VFIO_CONTROL_NODE, _IOMMUFD_CONTROL_NODE) if iommufd_paths else (_VFIO_CONTROL_NODE,)
    attributes = row.attributes | {"iommuGroup": group_number}
    if len(functions) > 1:
        attributes["functions"] = ",".join(function.address for function in functions)
    row = row.replace(paths=[group_path, *iommufd_paths], attributes=attributes)
    device = match.device.replace(row=row, control=control)

    # The IOMMU group is the same device whichever of its members a spec names.
    exclusive_parts = []
    if group_node := host.find_or_none(group_path):
        exclusive_parts.append(group_node.identity)
    exclusive_parts += [bus.format_hardware(member.address) for member in members if member.is_on_vfio]
    return attach_device_nodes(scan, group, replace(match, device=device, exclusive_parts=tuple(exclusive_parts)))


def _list_iommufd_nodes(host: Host, functions: Sequence[PciFunction]) -> list[str]:
    """Returns the nodes of VFIO's newer interface, which has one for each function and works with /dev/iommu."""
    paths = []
    for function in functions:
        for name in host.list_names(f"{function.directory}/vfio-dev"):
            paths.append(f"{DIRECTORY}/devices/{name}")
    return [path for path in paths if host.find_or_none(path)]
