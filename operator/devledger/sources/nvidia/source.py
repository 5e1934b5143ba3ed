"""Matches an `nvml` group, which selects GPUs or MIG devices from the latest reading. A scan never calls NVML."""

import dataclasses
from collections.abc import Iterator

from devledger.api.model import Json
from devledger.api.status import Health, Problem
from devledger.devices.device import HostDevice
from devledger.devices.survey import ConditionalProblem, Reading
from devledger.sources.host import Host
from devledger.sources.nvidia import injection
from devledger.sources.nvidia.nodes import find_driver_node
from devledger.sources.nvidia.probe import UseQuestion
from devledger.sources.nvidia.reading import ANSWER_SECONDS, read_gpus
from devledger.sources.nvidia.rows import get_mig_profile, is_mig_enabled, is_on_wsl
from devledger.sources.pci import bus as pci_bus
from devledger.sources.selection import select_by_globs
from devledger.sources.source import Group, Match, ScanContext, Source

_NOT_FOUND_MESSAGE = "the node has {resource}, but NVML was not found; name the driver's directory with --driver-root"


@dataclasses.dataclass(eq=False)
class Nvidia(Source):
    name = "nvml"
    needed = ConditionalProblem("nvidia.com/", Problem(reason="NvmlNotFound", message=_NOT_FOUND_MESSAGE))

    timeout: float = ANSWER_SECONDS
    """How many seconds NVML may stay silent about one GPU."""
    use_question: UseQuestion | None = None
    """A question for the child of the next reading, and of that one only."""
    _refresh_links: bool = False
    """Asking about every pair of GPUs takes time, so each reading repeats it only once a spec has used the answers."""

    async def read(self, host: Host, last: Reading | None) -> Reading:
        question, self.use_question = self.use_question, None
        return await read_gpus(host, last, self.timeout, with_links=self._refresh_links, use_question=question)

    def is_affected_by_file(self, name: str) -> bool:
        return name.startswith("nvidia") or name == "dxg"

    def suggest(self, scan: ScanContext) -> Iterator[tuple[str, Json]]:
        """Suggests the resource names that NVIDIA's own plugin uses, so that pods need no change."""
        for device in scan.get_listed_devices(self):
            if profile := get_mig_profile(device.row):
                yield f"nvidia.com/mig-{profile.replace('+', '.')}", {"migProfiles": [profile]}
            elif not device.row.parent and not is_mig_enabled(device.row):
                yield "nvidia.com/gpu", {}

    def match(self, scan: ScanContext, group: Group) -> list[Match]:
        assert group.spec.nvml
        selector = group.spec.nvml
        if group.resource.topology == "discovered":
            self._refresh_links = True

        devices = scan.get_listed_devices(self)
        gpus = {device.row.id: device for device in devices if device.row.type == "gpu"}
        models = {uuid: gpu.row.model for uuid, gpu in gpus.items()}
        selected_ids = select_by_globs(scan, f"{group.field_path}.nvml.models", selector.models, models)
        if selector.mig_profiles:
            # The group has the matching MIG devices of the selected GPUs, in place of the GPUs themselves.
            field_path = f"{group.field_path}.nvml.migProfiles"
            mig_rows = [device.row for device in devices if device.row.parent in selected_ids]
            if selected_ids and not mig_rows:
                scan.report_no_match(field_path, "no GPU of this group has MIG devices; devledger makes none")
            profiles = {row.id: get_mig_profile(row) for row in mig_rows}
            selected_ids = select_by_globs(scan, field_path, selector.mig_profiles, profiles, "MIG device's profile")

        matches = []
        for device in devices:
            if device.row.id in selected_ids:
                gpu = gpus[device.row.parent or device.row.id]
                matches.append(_build_match(scan, group, device, gpu))
        return matches


def _build_match(scan: ScanContext, group: Group, device: HostDevice, gpu: HostDevice) -> Match:
    """Returns the match for `device`, which is `gpu` itself or one of its MIG devices."""
    exclusive_parts = [device.hardware]
    # An unhealthy GPU claims no node: a lost one is remembered under a minor number that another may have taken since.
    # Neither does a GPU under WSL2, where all have the same node.
    if device is gpu and gpu.row.health == Health.HEALTHY and not is_on_wsl(gpu.row):
        for path in gpu.row.paths:
            if node := find_driver_node(scan, path):
                exclusive_parts.append(node.file.identity)
        if gpu.row.pci_bus_id:
            exclusive_parts.append(pci_bus.format_hardware(gpu.row.pci_bus_id))
    uuid = device.row.id
    if group.resource.serve:
        device = injection.prepare_for_serving(scan, group, device, gpu)
    return Match(device, label=uuid, name=uuid, exclusive_parts=tuple(exclusive_parts))
