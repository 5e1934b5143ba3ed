"""Finds the names that NVIDIA's container toolkit has given the node's GPUs in its CDI specs.

devledger writes no CDI spec for these GPUs. One would have to list every library of the installed driver, and would go
stale with each driver upgrade.

The toolkit's specs go stale too. A spec ties each UUID to the nodes that its GPU had when it was written, and a reboot
may give those to another GPU. The runtime applies a spec without checking it, so each is compared with the host here,
and none of the names in one that disagrees is used.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from devledger.api.status import Device, Health
from devledger.sources import numa
from devledger.sources.nvidia.cdi_specs import TOOLKIT_KIND, Spec, SpecDevice, SpecNode, read_specs
from devledger.sources.nvidia.nodes import find_driver_node, list_mig_capability_nodes
from devledger.sources.source import ScanContext, Source

_GPU_OPERATOR_KIND = "management.nvidia.com/gpu"
# A GPU's index, or `GPU:MIG` for a MIG device.
_INDEX_NAME = re.compile(r"[0-9]+(:[0-9]+)?")
# The nodes that belong to one GPU or MIG device, unlike the control nodes.
_DEVICE_SPECIFIC_NODE = re.compile(r"/dev/nvidia[0-9]+|/dev/nvidia-caps/.*")
_VERSIONED_LIBRARY = re.compile(r"lib(cuda|nvidia-ml)\.so\.(?P<version>[0-9]{3,}\.[0-9.]+)")


class CdiNames(NamedTuple):
    by_uuid: Mapping[str, str]
    """The `KIND=NAME` of each GPU or MIG device that has a usable one."""
    has_gpu_operator_spec: bool
    """Whether GPU Operator has written its spec, which shows that it has put NVIDIA's runtime into CDI mode."""
    has_outdated_spec: bool


class _SpecEntry(NamedTuple):
    spec: Spec
    device: SpecDevice

    @property
    def qualified_name(self) -> str:
        return f"{self.spec.kind}={self.device.name}"

    @property
    def specific_paths(self) -> set[str]:
        return {node.path for node in self.device.nodes or () if _DEVICE_SPECIFIC_NODE.fullmatch(node.path)}


class _ListedDevice(NamedTuple):
    """A GPU or MIG device as the host has it."""

    row: Device
    gpu_row: Device
    paths: set[str]
    """Its device-specific nodes, as far as they are known."""
    all_paths_known: bool


def find_names(scan: ScanContext, source: Source) -> CdiNames:
    """Returns the names of the source's devices, and reports each spec that is outdated."""
    specs = read_specs(scan)
    entries = _list_effective_entries(specs)
    entry_by_uuid: dict[str, _SpecEntry] = {}
    disagreement_by_spec: dict[Spec, str] = {}
    for listed in _list_devices(scan, source):
        entry = _find_entry(entries, listed)
        if entry is None:
            continue
        entry_by_uuid[listed.row.id] = entry
        # A lost GPU is remembered under a minor number that may be out of date itself.
        if listed.row.health != Health.HEALTHY or entry.spec in disagreement_by_spec:
            continue
        if disagreement := next(_find_disagreements(scan, entry, listed), None):
            disagreement_by_spec[entry.spec] = disagreement

    for spec, disagreement in disagreement_by_spec.items():
        advice = f"run `nvidia-ctk cdi generate --output={spec.path}`"
        scan.report("CdiSpecOutdated", None, f"{spec.path} is not used, because {disagreement}; {advice}")
    names = {}
    for uuid, entry in entry_by_uuid.items():
        if entry.spec not in disagreement_by_spec:
            names[uuid] = entry.qualified_name
    return CdiNames(
        by_uuid=names,
        has_gpu_operator_spec=any(spec.kind == _GPU_OPERATOR_KIND for spec in specs),
        has_outdated_spec=bool(disagreement_by_spec),
    )


def _list_effective_entries(specs: Sequence[Spec]) -> list[_SpecEntry]:
    """Returns the entry that a runtime would use for each name, with those of the toolkit's kind first."""
    entry_by_name: dict[str, _SpecEntry] = {}
    for spec in sorted(specs, key=lambda spec: spec.kind != TOOLKIT_KIND):
        if spec.kind == _GPU_OPERATOR_KIND:
            continue
        for device in spec.devices:
            entry = _SpecEntry(spec, device)
            entry_by_name.setdefault(entry.qualified_name, entry)
    return list(entry_by_name.values())


def _list_devices(scan: ScanContext, source: Source) -> Iterator[_ListedDevice]:
    devices = {device.row.id: device for device in scan.get_listed_devices(source)}
    for device in devices.values():
        gpu = devices[device.row.parent or device.row.id]
        capability_paths = list_mig_capability_nodes(scan, gpu, device)
        gpu_paths = [path for path in gpu.row.paths if _DEVICE_SPECIFIC_NODE.fullmatch(path)]
        all_paths_known = bool(gpu_paths) and (device is gpu or bool(capability_paths))
        yield _ListedDevice(device.row, gpu.row, {*gpu_paths, *capability_paths}, all_paths_known)


def _find_entry(entries: Sequence[_SpecEntry], listed: _ListedDevice) -> _SpecEntry | None:
    """Finds a device's entry by its UUID, or else by an index.

    An index may have passed to another GPU since the spec was written. So such a name counts only if it gives exactly
    this device's nodes.
    """
    for entry in entries:
        if entry.device.name == listed.row.id:
            return entry
    if not listed.all_paths_known:
        return None
    for entry in entries:
        is_index = entry.spec.kind == TOOLKIT_KIND and _INDEX_NAME.fullmatch(entry.device.name)
        if is_index and entry.specific_paths == listed.paths:
            return entry
    return None


def _find_disagreements(scan: ScanContext, entry: _SpecEntry, listed: _ListedDevice) -> Iterator[str]:
    """Yields each way in which the entry would give a container something else than this device and its driver."""
    spec_paths = entry.specific_paths
    paths_agree = listed.paths == spec_paths if listed.all_paths_known else listed.paths <= spec_paths
    if spec_paths and not paths_agree:
        yield f"it gives {_join(spec_paths)} for {listed.row.id}, which has {_join(listed.paths)}"

    nodes = entry.device.nodes or []
    if foreign_paths := _find_foreign_drm_nodes(scan, nodes, listed.gpu_row):
        yield f"it gives {_join(foreign_paths)} for {listed.row.id}, which has other nodes in /dev/dri"

    for node in (*nodes, *entry.spec.common_nodes):
        if not node.major:
            continue  # The runtime takes the numbers from the host.
        spec_number = f"{node.major}:{node.minor or 0}"
        host_node = find_driver_node(scan, node.path)
        if host_node and host_node.file.device_number not in (None, spec_number):
            yield f"it has the number {spec_number} for {node.path}, which is {host_node.file.device_number}"

    driver_version = listed.gpu_row.attributes.get("driverVersion")
    for path in entry.spec.mounted_paths:
        library = _VERSIONED_LIBRARY.fullmatch(posixpath.basename(path))
        if library and driver_version and library["version"] != driver_version:
            yield f"it is for the driver {library['version']}, and the host runs {driver_version}"


def _find_foreign_drm_nodes(scan: ScanContext, nodes: Sequence[SpecNode], gpu_row: Device) -> set[str]:
    """Returns the card and render nodes that are not this GPU's. Their numbers change independently of its minor."""
    drm_paths = {node.path for node in nodes if posixpath.dirname(node.path) == "/dev/dri"}
    if not drm_paths or not gpu_row.pci_bus_id:
        return set()
    own_names = scan.host.list_names(f"{numa.PCI_DEVICES}/{gpu_row.pci_bus_id}/drm")
    if not own_names:
        return set()  # sysfs does not tell.
    return {path for path in drm_paths if posixpath.basename(path) not in own_names}


def _join(paths: set[str]) -> str:
    return ", ".join(sorted(paths))
