"""Warns when a `paths` group pairs files that belong to different physical devices.

The matches of a group's globs are paired in the order of their names. The kernel numbers each kind of node separately,
so /dev/dri/card0 and /dev/dri/renderD128 need not be the same GPU.
"""

import posixpath
from collections.abc import Sequence

from devledger.sources import numa
from devledger.sources.paths.describe import MatchedFile, find_sysfs_directory
from devledger.sources.source import Group, ScanContext
from devledger.sources.usb import bus as usb_bus


def report_mixed_devices(
    scan: ScanContext, group: Group, main_files: Sequence[MatchedFile], other_files: Sequence[MatchedFile]
) -> None:
    """Reports the pairs that are probably a mistake.

    Pairing two devices may be intended, as with a GPU and a network card. It is a mistake if one of them has a file of
    its own in the other list, or if the pair is a card node and a render node.
    """
    main_owners = [scan.remember(_describe_owner, file) for file in main_files]
    other_owners = [scan.remember(_describe_owner, file) for file in other_files]
    owners_in_both_lists = set(main_owners) & set(other_owners)
    pairs = zip(main_files, other_files, main_owners, other_owners, strict=False)
    for main_file, other_file, main_owner, other_owner in pairs:
        if not main_owner or not other_owner or main_owner == other_owner:
            continue
        if {_get_drm_node_kind(main_file), _get_drm_node_kind(other_file)} == {"card", "renderD"}:
            stable_links = f"/dev/dri/by-path/pci-{main_owner}-card and -render"
        elif main_owner in owners_in_both_lists or other_owner in owners_in_both_lists:
            stable_links = "its by-path links"
        else:
            continue
        message = (
            f"{main_file.path} belongs to {main_owner}, but is paired with {other_file.path} of {other_owner};"
            f" give each device a group of its own, with {stable_links}"
        )
        scan.report("MixedDevices", group.field_path, message)


def _get_drm_node_kind(file: MatchedFile) -> str | None:
    """Returns a node's name without its number, such as `card` or `renderD`, if it is in /dev/dri."""
    directory, name = posixpath.split(file.resolved.path)
    return name.rstrip("0123456789") if directory == "/dev/dri" else None


def _describe_owner(scan: ScanContext, file: MatchedFile) -> str | None:
    """Returns the USB or PCI device that a node belongs to, as a message names it."""
    directory = find_sysfs_directory(scan.host, file.resolved)
    if directory is None and _get_drm_node_kind(file):
        directory = f"/sys/class/drm/{posixpath.basename(file.resolved.path)}"
    if directory is None:
        return None
    device_directory = scan.host.find_or_none(f"{directory}/device") or scan.host.find_or_none(directory)
    if device_directory is None:
        return None
    if usb_owner := usb_bus.find_owner(scan.host, device_directory.path):
        return usb_owner.device.label
    return numa.find_owning_pci_address(device_directory.path)
