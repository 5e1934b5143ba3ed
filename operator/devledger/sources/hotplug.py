"""The fast path for new files that are clearly new devices.

Even a memoised scan loops over all devices. This path looks only at the new files, so the hot-plug latency stays low
among 1,000 devices. It gives up at the slightest doubt. A complete scan follows once the host is quiet, and its result
is final.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence

from devledger.api import limits
from devledger.sources.naming import NamedDevice, name_devices
from devledger.sources.resources import Resource
from devledger.sources.source import ScanContext

# The fast path blocks the event loop, and for more files than this a scan is no slower.
_MAX_NEW_FILES = 16


def list_unique_keys(named_devices: Iterable[NamedDevice]) -> list[Hashable]:
    """Returns every value of these devices that no other device may have too."""
    keys: list[Hashable] = []
    for named in named_devices:
        device = named.device
        keys += (device.key, device.hardware, ("hashed", device.hashed))
        keys += named.match.exclusive_parts
    return keys


def find_new_devices(
    scan: ScanContext,
    resources: Iterable[Resource],
    new_paths: Collection[str],
    used_keys: set[Hashable],
    device_count: int,
) -> Sequence[NamedDevice]:
    """Returns one device for each new host path, or no devices at all if any of the paths needs a complete scan.

    `used_keys` are the unique keys of the devices that the node has already, and `device_count` is their number.
    """
    new_device_count = device_count + len(new_paths)
    if len(new_paths) > _MAX_NEW_FILES or new_device_count > limits.DEVICES_PER_NODE:
        return ()

    scan.problems = []
    new_devices: list[NamedDevice] = []
    for resource in resources:
        matches_by_group = []
        every_group_can_tell = True
        for group in resource.groups:
            matches = group.source.match_new_files(scan, group, new_paths)
            if matches is None:
                every_group_can_tell = False
            elif matches:
                matches_by_group.append((group, matches))
        if not matches_by_group:
            continue
        most_replicas = new_device_count * max(group.spec.count for group in resource.groups)
        if not every_group_can_tell or most_replicas > limits.KUBELET_IDS_PER_RESOURCE:
            return ()
        new_devices += name_devices(scan, matches_by_group, ())

    if scan.problems or len(new_devices) != len(new_paths):
        return ()
    for named in new_devices:
        # The final ID of such a device depends on the other devices.
        if named.raw_id != named.device.row.id or named.match.may_share_hardware:
            return ()
    new_keys = list_unique_keys(new_devices)
    if len(set(new_keys)) < len(new_keys) or not used_keys.isdisjoint(new_keys):
        return ()
    return new_devices
