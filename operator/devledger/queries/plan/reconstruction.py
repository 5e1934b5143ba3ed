"""Rebuilds as much of a host as its inventory and its current spec reveal, for the agent's own sources to survey.

For each device in the inventory, this module writes the files under /dev, /sys and udev's database that its source must
have read. The spec adds information: a device that a `usb` entry matched has that entry's vendor and product. A value
that neither reveals becomes a placeholder, which is the same in the surveys of the current and the edited spec.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from devledger.api.merge import EffectiveSpec
from devledger.api.names import sanitize_id
from devledger.api.spec import GroupSpec, ResourceSpec, UsbSpec
from devledger.api.status import AgentStatus, Device, Source, SourceState
from devledger.devices import globs
from devledger.devices.device import HostDevice
from devledger.devices.survey import Reading, Survey
from devledger.queries.plan.comparison import InventoryRowKey, get_row_key, is_present
from devledger.queries.plan.memory_host import MemoryHost, MemoryTree, make_placeholder
from devledger.sources.builtin import create_sources
from devledger.sources.drm.source import Drm
from devledger.sources.numa import PCI_DEVICES
from devledger.sources.source import Match, ScanContext
from devledger.sources.surveyor import Surveyor
from devledger.sources.udev import database
from devledger.sources.usb.bus import USB_DEVICES

T = TypeVar("T")

# A USB device's default ID and model begin with its vendor and product, as in `usb-10c4-ea60-A` and `10c4:ea60`.
_USB_VENDOR_AND_PRODUCT = re.compile(r"(?:usb-)?([0-9a-f]{4})[-:]([0-9a-f]{4})(?:-|$)")
_USB_INTERFACE_SUFFIX = re.compile(r"-if([0-9]{2})")
_USB_BUS_NODE = re.compile(r"/dev/bus/usb/(?P<bus>[0-9]+)/(?P<device>[0-9]+)")


class _InventoryDrm(Drm):
    """The DRM source, with its cards taken from the inventory. That lists all of them, so no sysfs is needed."""

    def __init__(self, cards: Sequence[HostDevice]) -> None:
        self._cards = cards

    def detect(self, scan: ScanContext) -> list[Match]:
        matches = []
        for card in self._cards:
            row = card.row
            file_identities = [scan.host.find(path).identity for path in row.paths]
            name = posixpath.basename(row.paths[0] if row.paths else row.id)
            matches.append(Match(card, row.id, name, (*file_identities, card.hardware)))
        return matches


def infer_allowed_paths(resources: Sequence[ResourceSpec]) -> Iterator[str]:
    """Yields the paths that the agent's `--allow-path` must cover, given that the agent serves these resources."""
    for resource in resources:
        if not resource.serve:
            continue
        for group in resource.groups:
            paths = [globs.get_fixed_prefix(entry.path) for entry in group.paths]
            paths += [globs.normalise_path(path) for path in group.control_paths]
            for path in paths:
                if not globs.is_below(path, "/dev"):
                    yield path
            if group.id_from and not globs.is_below(group.id_from, "/sys"):
                yield globs.get_fixed_prefix(group.id_from.replace("{", "*"))


class ReconstructedHost:
    """One node's host, as far as its inventory reveals it.

    In the methods below, `groups` are the groups of the current spec that may have produced the row.
    """

    def __init__(self, status: AgentStatus, current_spec: EffectiveSpec, edited_spec: EffectiveSpec) -> None:
        self.guessed_rows: set[InventoryRowKey] = set()
        """The rows for which one of several possible values had to be picked."""
        self._tree = MemoryTree()
        # GPUs are handed to their sources as lists, and are not rebuilt as files.
        self._gpus_by_source: dict[str, dict[str, HostDevice]] = {"nvml": {}, "drm": {}}
        self._udev_keys_in_ids = _find_udev_keys_in_ids([*current_spec.resources, *edited_spec.resources])
        absent_sources = {source.name for source in status.sources if source.state is SourceState.ABSENT}
        self._has_udev = "udev" not in absent_sources

        for directory in ("/dev", "/sys/class", USB_DEVICES, PCI_DEVICES):
            self._tree.add_directory(directory)
        if self._has_udev:
            self._tree.add_directory(database.DIRECTORY)

        groups_by_resource = {resource.name: resource.groups for resource in current_spec.resources}
        main_paths = {f"{row.resource}={row.id}": row.paths[0] for row in status.devices if row.paths}
        for row in (*status.devices, *status.detected):
            if is_present(row):
                resource_groups = groups_by_resource.get(row.resource or "", ())
                groups = [group for group in resource_groups if _may_have_produced(group, row)]
                self._add_device(row, groups, _find_alias_path(row, main_paths))

    def survey_specs(self, node: str, allowed_paths: Sequence[str], *specs: EffectiveSpec) -> list[Survey]:
        """Returns what one agent on this host would find if it were given each spec in turn."""
        host = MemoryHost(Path("/"), node, tuple(allowed_paths), look_up=self._tree.look_up)
        drm = _InventoryDrm(list(self._gpus_by_source["drm"].values()))
        sources = [drm if source.name == drm.name else source for source in create_sources()]
        surveyor = Surveyor(host, sources, Survey())
        nvidia_gpus = tuple(self._gpus_by_source["nvml"].values())
        nvml_reading = Reading(Source(name="nvml", state=SourceState.READY), nvidia_gpus)
        return [surveyor.survey(spec, {"nvml": nvml_reading}) for spec in specs]

    def _pick_first(self, row: Device, candidates: Sequence[T]) -> T | None:
        """Returns the first candidate, and marks the row as guessed if the candidates differ."""
        if not candidates:
            return None
        if any(candidate != candidates[0] for candidate in candidates):
            self.guessed_rows.add(get_row_key(row))
        return candidates[0]

    def _add_device(self, row: Device, groups: Sequence[GroupSpec], alias_path: str | None) -> None:
        main_number = None
        if row.paths:
            main_number = self._tree.add_device_node(row.paths[0], same_as=alias_path)
        for path in row.paths[1:]:
            self._tree.add_device_node(path)

        model = _infer_hardware_model(row, groups)
        is_listed_gpu = row.source in self._gpus_by_source
        if is_listed_gpu:
            self._add_gpu(row, groups, model)
        if row.pci_bus_id and "vendorID" in row.attributes:
            self._add_pci_function(row, model)
        if main_number and not is_listed_gpu:
            sysfs_path = self._add_usb_device(row, groups, model) if row.port else f"/sys/devices/virtual/{main_number}"
            self._tree.add_link(f"/sys/dev/char/{main_number}", sysfs_path)
            self._add_udev_record(row, groups, model, sysfs_path, main_number)

    def _add_gpu(self, row: Device, groups: Sequence[GroupSpec], model: str | None) -> None:
        """Lists the GPU as its source would report it, without anything that the spec has added to the row."""
        is_id_overridden = any(group.id or group.id_from for group in groups)
        default_id = make_placeholder(row.id) if is_id_overridden else row.id
        bare_row = row.replace(id=default_id, model=model, resource=None, replicas=None, withheld=False, same_as=[])
        self._gpus_by_source[row.source].setdefault(default_id, HostDevice(bare_row, f"{row.source}:{default_id}"))

    def _add_pci_function(self, row: Device, model: str | None) -> None:
        attributes = row.attributes
        sysfs_path = f"/sys/devices/pci/{row.pci_bus_id}"
        self._tree.add_link(f"{PCI_DEVICES}/{row.pci_bus_id}", sysfs_path)
        self._tree.add_files(
            sysfs_path,
            {"vendor": attributes["vendorID"], "device": attributes.get("deviceID"), "class": attributes.get("class")},
        )
        if "driver" in attributes:
            self._tree.add_link(f"{sysfs_path}/driver", f"/sys/bus/pci/drivers/{attributes['driver']}")
        if "iommuGroup" in attributes:
            self._tree.add_link(f"{sysfs_path}/iommu_group", f"/sys/kernel/iommu_groups/{attributes['iommuGroup']}")
        if "functions" in attributes:
            # The device has several PCI functions, and its row describes only one of them.
            self.guessed_rows.add(get_row_key(row))
        if self._has_udev:
            self._tree.add_files(database.DIRECTORY, {f"+pci:{row.pci_bus_id}": f"E:ID_MODEL_FROM_DATABASE={model}"})

    def _add_usb_device(self, row: Device, groups: Sequence[GroupSpec], model: str | None) -> str:
        """Adds the device to the USB bus, and returns the sysfs directory of its main device node."""
        sysfs_path = f"/sys/devices/usb/{row.port}"
        entries = _find_usb_entries(row, groups)
        named_ids = _USB_VENDOR_AND_PRODUCT.match(row.id) or _USB_VENDOR_AND_PRODUCT.match(row.model or "")
        if named_ids:
            vendor, product = named_ids.groups()
            entries = [entry for entry in entries if (entry.vendor.lower(), entry.product.lower()) == (vendor, product)]
        else:
            picked_ids = self._pick_first(row, [(entry.vendor, entry.product) for entry in entries])
            placeholder = make_placeholder(sysfs_path)
            vendor, product = picked_ids or (placeholder, placeholder)

        self._tree.add_link(f"{USB_DEVICES}/{row.port}", sysfs_path)
        self._tree.add_files(
            sysfs_path, {"idVendor": vendor, "idProduct": product, "serial": row.serial, "product": model}
        )
        interface_path = f"{sysfs_path}/{row.port}:1.{self._infer_usb_interface(row, entries)}"
        self._tree.add_directory(interface_path)
        if any(group.bundle for group in groups):
            # The row of a bundle describes only its first member.
            self.guessed_rows.add(get_row_key(row))

        usb_paths = row.paths if row.source == "usb" else row.paths[:1]
        for path in reversed(usb_paths):  # The first path is written last, so its bus numbers are the ones that stay.
            bus_node = _USB_BUS_NODE.fullmatch(path)
            if bus_node:
                self._tree.add_files(sysfs_path, {"busnum": bus_node["bus"], "devnum": bus_node["device"]})
            else:
                self._tree.add_directory(f"{interface_path}/{posixpath.basename(path)}")
        return f"{interface_path}/{posixpath.basename(row.paths[0])}"

    def _infer_usb_interface(self, row: Device, entries: Sequence[UsbSpec]) -> str:
        suffix = _USB_INTERFACE_SUFFIX.search(row.id)
        if suffix:
            return suffix[1]
        interface = self._pick_first(row, [entry.interface or 0 for entry in entries])
        return str(interface or 0)

    def _add_udev_record(
        self, row: Device, groups: Sequence[GroupSpec], model: str | None, sysfs_path: str, device_number: str
    ) -> None:
        """Gives the device the udev properties that it must have, since a `udev` entry has matched it."""
        entries = []
        for group in groups:
            entries.extend(group.udev)
        entry = self._pick_first(row, entries)
        if entry is None or not self._has_udev:
            return

        main_path = row.paths[0]
        major, minor = device_number.split(":")
        self._tree.add_link(f"/sys/class/{entry.subsystem}/{device_number}", sysfs_path)
        self._tree.add_files(sysfs_path, {"uevent": f"MAJOR={major}\nMINOR={minor}\nDEVNAME={main_path}"})

        properties = {"ID_MODEL": model, "ID_SERIAL_SHORT": row.serial}
        globs_by_key = dict.fromkeys(self._udev_keys_in_ids, "*") | entry.properties
        for key, glob in globs_by_key.items():
            properties[key] = _make_text_matching(glob, seed=key + main_path)
        record = "\n".join(f"E:{key}={value}" for key, value in properties.items() if value)
        device_type = "b" if entry.subsystem == "block" else "c"
        self._tree.add_files(database.DIRECTORY, {f"{device_type}{device_number}": record})


def _find_udev_keys_in_ids(resources: Sequence[ResourceSpec]) -> list[str]:
    """Returns the KEY of each `{udev.KEY}` in the groups' ID templates."""
    keys = []
    for resource in resources:
        for group in resource.groups:
            keys += re.findall(r"\{udev\.(\w+)\}", group.id or group.id_from or "")
    return keys


def _may_have_produced(group: GroupSpec, row: Device) -> bool:
    """Returns whether the row fits the group's source, model and ID template."""
    id_glob = "*"
    if group.id:
        fixed_parts = re.split(r"\{.*?\}", group.id)
        id_glob = "*".join(sanitize_id(part) for part in fixed_parts)
    return group.source == row.source and group.model in (None, row.model) and globs.make_matcher(id_glob)(row.id)


def _find_alias_path(row: Device, main_paths: Mapping[str, str]) -> str | None:
    """Returns the main path that the same device has in another resource, if it is in one."""
    for alias in row.same_as:
        if main_paths.get(alias):
            return main_paths[alias]
    return None


def _infer_hardware_model(row: Device, groups: Sequence[GroupSpec]) -> str | None:
    """Returns the model that the hardware reports. If a group overrides it, only that group's selector is a clue."""
    for group in groups:
        if group.model:
            selector = group.nvml or group.drm
            glob = selector.models[0] if selector and selector.models else "*"
            return _make_text_matching(glob, seed="model")
    return row.model


def _find_usb_entries(row: Device, groups: Sequence[GroupSpec]) -> list[UsbSpec]:
    """Returns the groups' `usb` entries that fit the row's serial number and port."""
    entries = []
    for group in groups:
        for entry in group.usb:
            if entry.serial in (None, row.serial) and entry.port in (None, row.port):
                entries.append(entry)
    return entries


def _make_text_matching(glob: str, seed: str) -> str:
    """Returns a substitute for text of which nothing is known except that the glob matches it."""
    text = glob.replace("*", make_placeholder(seed))
    return text if globs.make_matcher(glob)(text) else glob
