"""A host made of plain files, laid out as the kernel lays out /dev and sysfs."""

import shutil

import yaml

from devledger.api.merge import merge
from devledger.api.spec import InventorySpec
from devledger.devices.survey import Survey
from devledger.sources.builtin import create_sources
from devledger.sources.host import Host
from devledger.sources.surveyor import Surveyor

RESOURCE = "example.com/card"
_CONTROLLER = "/sys/devices/pci0000:00/0000:00:14.0/usb1"


class Machine:
    def __init__(self, root):
        self.root = root
        self.allowed = ()
        self.gpus = None
        self.last = Survey()
        self._plugged = {}
        self._address = 9
        (root / "dev").mkdir(parents=True, exist_ok=True)

    @property
    def host(self):
        return Host(self.root, "lab-1", self.allowed)

    def at(self, path):
        place = self.root / path.lstrip("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def touch(self, *paths):
        for path in paths:
            self.at(path).touch()

    def link(self, path, target):
        self.at(path).symlink_to(target)

    def plug(self, port, vendor="10c4", product="ea60", serial=None, interfaces=(("ttyUSB0",),)):
        """Returns the device's node below /dev/bus/usb."""
        self._address += 1
        directory, bus_node = f"{_CONTROLLER}/{port}", f"/dev/bus/usb/001/{self._address:03d}"
        facts = {"idVendor": vendor, "idProduct": product, "busnum": 1, "devnum": self._address, "serial": serial}
        for name, value in facts.items():
            if value:
                self.at(f"{directory}/{name}").write_text(f"{value}\n")
        links = {f"/sys/bus/usb/devices/{port}": directory}
        for number, nodes in enumerate(interfaces):
            interface = links[f"/sys/bus/usb/devices/{port}:1.{number}"] = f"{directory}/{port}:1.{number}"
            self.touch(f"{interface}/bInterfaceNumber")
            for position, node in enumerate(nodes):
                kind = "tty" if node.startswith("tty") else "video4linux" if node.startswith("video") else "hidraw"
                between = {"tty": f"{node}/", "video4linux": "", "hidraw": "0003:10C4:EA60.0001/"}[kind]
                place = links[f"/sys/class/{kind}/{node}"] = f"{interface}/{between}{kind}/{node}"
                self.at(f"{place}/{'index' if kind == 'video4linux' else 'uevent'}").write_text(f"{position}\n")
        files = [bus_node, *(f"/dev/{node}" for nodes in interfaces for node in nodes)]
        self.touch(*files)
        for path, target in links.items():
            self.link(path, target)
        self._plugged[port] = [*files, *links]
        return bus_node

    def unplug(self, port):
        for path in self._plugged.pop(port):
            self.at(path).unlink()
        shutil.rmtree(self.at(f"{_CONTROLLER}/{port}"))

    def apply(self, spec):
        """Surveys as an agent does: with the survey before this one in mind."""
        self.surveyor = Surveyor(self.host, create_sources(), self.last)
        readings = {self.gpus.source.name: self.gpus} if self.gpus else {}
        self.last = self.surveyor.survey(merge(InventorySpec.model_validate(spec)), readings)
        return self.last

    def serve(self, *groups, **fields):
        """Surveys one resource, whose groups are given as YAML."""
        return self.apply({"resources": [{"name": RESOURCE, "groups": [*map(yaml.safe_load, groups)], **fields}]})


def ids(seen):
    return [found.row.id for found in seen.devices]


def given(found):
    """What a container gets: its own path, and the host's."""
    return {each.container_path: each.host_path for each in found.attachments}
