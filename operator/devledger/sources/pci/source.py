"""Matches a `pci` group. Each selected function becomes a device, except that on VFIO each IOMMU group does."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from devledger.api.model import Json
from devledger.api.spec import PciSpec
from devledger.devices import globs
from devledger.sources.host import Host
from devledger.sources.numa import PCI_DEVICES
from devledger.sources.pci import bus, vfio
from devledger.sources.pci.bus import PciFunction
from devledger.sources.source import Group, Match, ScanContext, Source

_NETWORK_CLASS = "02"


class Pci(Source):
    name = "pci"

    def is_present(self, host: Host) -> bool:
        return host.exists(PCI_DEVICES)

    def suggest(self, scan: ScanContext) -> Iterator[tuple[str, list[Json]]]:
        """Suggests what somebody has set up for pods or VMs: VFIO groups, and SR-IOV functions of network cards."""
        seen_iommu_groups = set()
        for function in bus.read_all_functions(scan):
            if function.is_on_vfio:
                iommu_group = vfio.find_iommu_group(scan, function)
                if iommu_group in seen_iommu_groups:
                    continue
                seen_iommu_groups.add(iommu_group)
                kind = "vfio"
            elif function.class_code.startswith(_NETWORK_CLASS) and bus.find_physical_function(scan, function):
                kind = "sriov"
            else:
                continue
            if function.driver:
                selector = {"vendor": function.vendor_id, "device": function.device_id, "driver": function.driver}
                yield f"example.com/{kind}-{function.vendor_id}-{function.device_id}", [selector]

    def match(self, scan: ScanContext, group: Group) -> list[Match]:
        # Functions come and go, but the bus does not. If it is missing, the agent has lost its view of the host, and
        # `find` raises an error so that the devices do not count as removed.
        if scan.had_devices_like(group):
            scan.host.find(PCI_DEVICES)
        # sysfs sends no inotify events. Listing VFIO's nodes makes this step run again when a function is bound to it.
        scan.host.list_names(vfio.DIRECTORY)

        predicates = [_compile_selector(selector) for selector in group.spec.pci]
        selected = []
        for function in bus.read_all_functions(scan):
            if any(is_selected(function) for is_selected in predicates):
                selected.append(function)
        if not selected:
            message = "no PCI function matches this group; compare it with `lspci -nnk`"
            scan.report_no_match(f"{group.field_path}.pci", message)
        calls = [(group, functions) for functions in _divide_into_devices(scan, selected)]
        return scan.remember_each(_describe_device, calls)


def _compile_selector(selector: PciSpec) -> Callable[[PciFunction], bool]:
    vendor_prefix = bus.normalise_hex(selector.vendor)
    device_prefix = bus.normalise_hex(selector.device)
    class_prefix = bus.normalise_hex(selector.class_)
    matches_address = globs.make_matcher((selector.address or "*").lower())
    matches_driver = globs.make_matcher(selector.driver or "*")

    def is_selected(function: PciFunction) -> bool:
        return (
            function.vendor_id.startswith(vendor_prefix)
            and function.device_id.startswith(device_prefix)
            and function.class_code.startswith(class_prefix)
            and matches_driver(function.driver or "")
            # An address may leave out the default domain, as lspci does.
            and (matches_address(function.address) or matches_address(function.address.removeprefix("0000:")))
        )

    return is_selected


def _divide_into_devices(scan: ScanContext, functions: Sequence[PciFunction]) -> list[tuple[PciFunction, ...]]:
    """Returns the functions of each device. Those of one IOMMU group stay together if any of them is on VFIO."""
    vfio_groups = {vfio.find_iommu_group(scan, function) for function in functions if function.is_on_vfio}
    vfio_groups.discard(None)
    functions_by_device: dict[str | None, list[PciFunction]] = defaultdict(list)
    for function in functions:
        iommu_group = vfio.find_iommu_group(scan, function) if vfio_groups else None
        if iommu_group in vfio_groups:
            functions_by_device[iommu_group].append(function)
        else:
            functions_by_device[function.address].append(function)
    return [tuple(device_functions) for device_functions in functions_by_device.values()]


def _describe_device(scan: ScanContext, group: Group, functions: tuple[PciFunction, ...]) -> Match:
    first = functions[0]
    is_on_vfio = any(function.is_on_vfio for function in functions)
    # A container finds the addresses in the variables that the SR-IOV device plugin and KubeVirt use.
    variable_suffix = group.resource.name.upper().replace(".", "_").replace("/", "_")
    variables = [(f"PCIDEVICE_{variable_suffix}", ",".join(function.address for function in functions))]
    if is_on_vfio:
        # KubeVirt takes one address from the list for each device that a VM asks for.
        variables.append((f"PCI_RESOURCE_{variable_suffix}", first.address))
    device = bus.describe_function(scan, first, Pci.name).replace(values=tuple(variables))
    match = Match(device, label=first.address, name=first.address, exclusive_parts=(device.hardware,))
    if is_on_vfio:
        return vfio.describe_iommu_group(scan, group, match, functions)
    return match
