"""As much of a host as its inventory and the spec behind it give away, laid out for the agent's own sources."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from devledger.api.merge import EffectiveSpec
from devledger.api.names import clean
from devledger.api.spec import GroupSpec, ResourceSpec
from devledger.api.status import AgentStatus, Device, Source, SourceState
from devledger.devices import globs
from devledger.devices.device import HostDevice
from devledger.devices.survey import Reading, Survey
from devledger.queries.plan.tree import Tree, TreeHost, stand_in
from devledger.sources.builtin import create_sources
from devledger.sources.drm.source import Drm
from devledger.sources.numa import PCI_DEVICES
from devledger.sources.source import Match, ScanContext
from devledger.sources.surveyor import Surveyor
from devledger.sources.udev import database
from devledger.sources.usb.bus import USB_DEVICES

T = TypeVar("T")
_USB_NUMBERS = re.compile(r"(?:usb-)?([0-9a-f]{4})[-:]([0-9a-f]{4})(?:-|$)")
_BUS_NODE = re.compile(r"/dev/bus/usb/([0-9]+)/([0-9]+)")


class _ListedDrm(Drm):
    """An inventory lists all of these, so their sysfs is not needed."""

    def __init__(self, cards: Sequence[HostDevice]) -> None:
        self._cards = cards

    def detect(self, scan: ScanContext) -> list[Match]:
        def matched(found: HostDevice) -> Match:
            parts = (*(scan.host.find(path).identity for path in found.row.paths), found.hardware)
            return Match(found, found.row.id, posixpath.basename(next(iter(found.row.paths), found.row.id)), parts)

        return list(map(matched, self._cards))


def _instance(glob: str, seed: str) -> str:
    """Text of which no more is known than that the glob matches it."""
    text = glob.replace("*", stand_in(seed))
    return text if globs.make_matcher(glob)(text) else glob


def _may_have_made(group: GroupSpec, row: Device) -> bool:
    shape = "*".join(map(clean, re.split(r"\{.*?\}", group.id))) if group.id else "*"
    return group.source == row.source and group.model in (None, row.model) and globs.make_matcher(shape)(row.id)


def allowed_by(resources: Sequence[ResourceSpec]) -> Iterator[str]:
    """What the agent's `--allow-path` must cover, since it serves these."""
    for group in (group for resource in resources if resource.serve for group in resource.groups):
        paths = (
            *(globs.get_fixed_prefix(each.path) for each in group.paths),
            *map(globs.normalise_path, group.control_paths),
        )
        yield from (path for path in paths if not globs.is_below(path, "/dev"))
        if group.id_from and not globs.is_below(group.id_from, "/sys"):
            yield globs.get_fixed_prefix(group.id_from.replace("{", "*"))


class Recollection:
    """Where a fact is missing a stand-in takes its place, which is the same under the spec of today and the edit."""

    def __init__(self, status: AgentStatus, today: EffectiveSpec, edited: EffectiveSpec) -> None:
        self.guessed: set[tuple[str | None, str]] = set()
        """The rows, by resource and ID, for which one of several possible facts had to be picked."""
        self._tree = Tree()
        self._listed: dict[str, dict[str, HostDevice]] = {"nvml": {}, "drm": {}}
        self._has_udev = not any(each.name == "udev" and each.state is SourceState.ABSENT for each in status.sources)
        every = [group for resource in (*today.resources, *edited.resources) for group in resource.groups]
        templates = " ".join(group.id or group.id_from or "" for group in every)
        self._udev_keys = re.findall(r"\{udev\.(\w+)\}", templates)
        for path in ("/dev", "/sys/class", USB_DEVICES, PCI_DEVICES, *[database.DIRECTORY] * self._has_udev):
            self._tree.directory(path)
        groups = {resource.name: resource.groups for resource in today.resources}
        mains = {f"{row.resource}={row.id}": row.paths[0] for row in status.devices if row.paths}
        for row in (*status.devices, *status.detected):
            if row.reason != "DeviceRemoved" and not row.missing_since:
                makers = [group for group in groups.get(row.resource or "", ()) if _may_have_made(group, row)]
                self._add(row, makers, next(filter(None, map(mains.get, row.same_as)), None))

    def surveys(self, node: str, allowed: Sequence[str], *specs: EffectiveSpec) -> list[Survey]:
        """What an agent on that host would find under each spec in turn."""
        host = TreeHost(Path("/"), node, tuple(allowed), look_up=self._tree.answer)
        drm = _ListedDrm(list(self._listed["drm"].values()))
        surveyor = Surveyor(host, [drm if each.name == drm.name else each for each in create_sources()], Survey())
        gpus = Reading(Source(name="nvml", state=SourceState.READY), tuple(self._listed["nvml"].values()))
        return [surveyor.survey(spec, {"nvml": gpus}) for spec in specs]

    def _pick(self, row: Device, possible: Sequence[T]) -> T | None:
        if any(each != possible[0] for each in possible):
            self.guessed.add((row.resource, row.id))
        return possible[0] if possible else None

    def _add(self, row: Device, makers: Sequence[GroupSpec], same_file: str | None) -> None:
        numbers = [self._tree.node(path, None if position else same_file) for position, path in enumerate(row.paths)]
        model = row.model
        if renamer := next((group for group in makers if group.model), None):
            chooser = renamer.nvml or renamer.drm
            model = _instance(chooser.models[0] if chooser and chooser.models else "*", "model")
        if row.source in self._listed:
            own_id = stand_in(row.id) if any(group.id or group.id_from for group in makers) else row.id
            bare = row.replace(id=own_id, model=model, resource=None, replicas=None, withheld=False, same_as=[])
            self._listed[row.source].setdefault(own_id, HostDevice(bare, f"{row.source}:{own_id}"))
        if row.pci_bus_id and "vendorID" in row.attributes:
            self._add_function(row, model)
        if numbers and row.source not in self._listed:
            place = self._add_usb(row, makers, model) if row.port else f"/sys/devices/virtual/{numbers[0]}"
            self._tree.link(f"/sys/dev/char/{numbers[0]}", place)
            self._add_udev(row, makers, model, place, numbers[0])

    def _add_function(self, row: Device, model: str | None) -> None:
        tree, facts, place = self._tree, row.attributes, f"/sys/devices/pci/{row.pci_bus_id}"
        tree.link(f"{PCI_DEVICES}/{row.pci_bus_id}", place)
        tree.write(place, vendor=facts["vendorID"], device=facts.get("deviceID"), **{"class": facts.get("class")})
        if "driver" in facts:
            tree.link(f"{place}/driver", f"/sys/bus/pci/drivers/{facts['driver']}")
        if "iommuGroup" in facts:
            tree.link(f"{place}/iommu_group", f"/sys/kernel/iommu_groups/{facts['iommuGroup']}")
        if "functions" in facts:  # Nothing tells what the others are.
            self.guessed.add((row.resource, row.id))
        if self._has_udev:
            tree.write(database.DIRECTORY, **{f"+pci:{row.pci_bus_id}": f"E:ID_MODEL_FROM_DATABASE={model}"})

    def _add_usb(self, row: Device, makers: Sequence[GroupSpec], model: str | None) -> str:
        """Gives the directory of its main node."""
        tree, place = self._tree, f"/sys/devices/usb/{row.port}"
        entries = [
            each
            for group in makers
            for each in group.usb
            if each.serial in (None, row.serial) and each.port in (None, row.port)
        ]
        if told := _USB_NUMBERS.match(row.id) or _USB_NUMBERS.match(row.model or ""):
            entries = [each for each in entries if (each.vendor.lower(), each.product.lower()) == told.groups()]
        numbers = told.groups() if told else self._pick(row, [(each.vendor, each.product) for each in entries])
        vendor, product = numbers or [stand_in(place)] * 2
        suffix = re.search(r"-if([0-9]{2})", row.id)
        interface = suffix[1] if suffix else self._pick(row, [each.interface or 0 for each in entries])
        tree.link(f"{USB_DEVICES}/{row.port}", place)
        tree.write(place, idVendor=vendor, idProduct=product, serial=row.serial, product=model)
        tree.directory(below := f"{place}/{row.port}:1.{interface or 0}")
        if any(group.bundle for group in makers):  # Its row tells only of the first member.
            self.guessed.add((row.resource, row.id))
        for path in reversed(row.paths if row.source == "usb" else row.paths[:1]):
            if bus_node := _BUS_NODE.fullmatch(path):
                tree.write(place, busnum=bus_node[1], devnum=bus_node[2])
            else:
                tree.directory(f"{below}/{posixpath.basename(path)}")
        return f"{below}/{posixpath.basename(row.paths[0])}"

    def _add_udev(self, row: Device, makers: Sequence[GroupSpec], model: str | None, place: str, number: str) -> None:
        entry = self._pick(row, [each for group in makers for each in group.udev])
        if entry is None or not self._has_udev:
            return
        path, (major, minor) = row.paths[0], number.split(":")
        wanted = dict.fromkeys(self._udev_keys, "*") | entry.properties
        known = {"ID_MODEL": model, "ID_SERIAL_SHORT": row.serial}
        known |= {key: _instance(glob, key + path) for key, glob in wanted.items()}
        self._tree.link(f"/sys/class/{entry.subsystem}/{number}", place)
        self._tree.write(place, uevent=f"MAJOR={major}\nMINOR={minor}\nDEVNAME={path}")
        record = "\n".join(f"E:{key}={value}" for key, value in known.items() if value)
        self._tree.write(database.DIRECTORY, **{f"{'b' if entry.subsystem == 'block' else 'c'}{number}": record})
