"""Matches a `drm` group, which selects GPUs, partitions and accelerators by vendor and model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from devledger.api.model import Json
from devledger.api.status import Device
from devledger.sources.drm import gaudi
from devledger.sources.drm.cards import DEV_DIRECTORY_BY_CLASS, find_cards
from devledger.sources.host import Host
from devledger.sources.pci import bus
from devledger.sources.rows import attach_device_nodes, mark_node_missing
from devledger.sources.selection import select_by_globs
from devledger.sources.source import Group, Match, ScanContext, Source


class Drm(Source):
    name = "drm"

    def is_present(self, host: Host) -> bool:
        return any(host.exists(f"/sys/class/{sysfs_class}") for sysfs_class in DEV_DIRECTORY_BY_CLASS)

    def detect(self, scan: ScanContext) -> Sequence[Match]:
        return scan.remember(find_cards)

    def suggest(self, scan: ScanContext) -> Iterator[tuple[str, Json]]:
        for match in self.detect(scan):
            row = match.device.row
            if row.paths:
                yield _suggest_resource_name(row), {"vendor": row.vendor, "models": [row.model]}

    def match(self, scan: ScanContext, group: Group) -> list[Match]:
        assert group.spec.drm
        # A class disappears with its last driver, but /sys/class does not. If it is missing, the agent has lost its
        # view of the host, and `find` raises an error so that the devices do not count as removed.
        if scan.had_devices_like(group):
            scan.host.find("/sys/class")
        selector = group.spec.drm
        field_path = f"{group.field_path}.drm"
        vendor = bus.get_vendor_name(bus.normalise_hex(selector.vendor))

        candidates = {}
        for match in self.detect(scan):
            row = match.device.row
            if not row.paths:
                continue  # A GPU that is divided has no nodes of its own.
            if not vendor or row.vendor == vendor:
                candidates[match.label] = match
        if not candidates:
            of_vendor = f" of the vendor {selector.vendor}" if vendor else ""
            message = f"no GPU or accelerator{of_vendor} has a render or accel node; check its driver"
            scan.report_no_match(field_path, message)

        models = {label: match.device.row.model for label, match in candidates.items()}
        selected = select_by_globs(scan, f"{field_path}.models", selector.models, models)
        calls = [(group, match) for label, match in candidates.items() if label in selected]
        _report_cards_without_driver(scan, [match.device.row for _, match in calls])
        return scan.remember_each(_attach_nodes, calls)


def _attach_nodes(scan: ScanContext, group: Group, match: Match) -> Match:
    match = attach_device_nodes(scan, group, match)
    row = match.device.row
    if group.resource.serve and row.attributes.get("driver") == gaudi.DRIVER:
        control_path = gaudi.format_control_path(row)
        if control_path in row.paths and not scan.host.find_or_none(control_path):
            row = mark_node_missing(row, f"{control_path} is missing")
            return replace(match, device=match.device.replace(row=row))
    return match


def _report_cards_without_driver(scan: ScanContext, rows: Sequence[Device]) -> None:
    """Names each card of the same kind as these that no driver is bound to, as after its driver failed to start it."""
    kinds = {(row.attributes.get("vendorID"), row.attributes.get("deviceID")) for row in rows}
    if not kinds:
        return
    for function in bus.read_all_functions(scan):
        if function.driver or (function.vendor_id, function.device_id) not in kinds:
            continue
        if not bus.find_physical_function(scan, function):  # SR-IOV virtual functions are often left unbound.
            message = (
                f"the card at {function.address} ({function.vendor_id}:{function.device_id}) is on the PCI bus, but no"
                " driver is bound to it; read the kernel's log, or bind the card to pci-stub if it is not meant to be"
                " used"
            )
            scan.report("GpuNotListed", None, message)


def _suggest_resource_name(row: Device) -> str:
    """Returns the name that the vendor's own plugin uses, if it is known, so that pods need no change."""
    if row.attributes.get("driver") == gaudi.DRIVER:
        return "habana.ai/gaudi"
    kind = "accel" if row.type == "accelerator" else "gpu"
    vendor_plugin_names = {
        ("amd", "gpu"): "amd.com/gpu",
        ("intel", "gpu"): f"gpu.intel.com/{row.attributes.get('driver', 'i915')}",
        ("intel", "accel"): "npu.intel.com/accel",
    }
    return vendor_plugin_names.get((row.vendor or "", kind), f"example.com/{kind}-{row.vendor}")
