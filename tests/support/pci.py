"""A machine's PCI bus, with its GPUs and udev's records, laid out as the kernel and udev lay them out."""

import os
import shutil
from pathlib import Path

from tests.support.machine import Machine

MI210 = {"vendor": "1002", "device": "740f", "kind": "038000", "driver": "amdgpu"}
MI300X = {"vendor": "1002", "device": "74a1", "kind": "120000", "driver": "amdgpu"}
VEGA = {"vendor": "1002", "device": "687f", "kind": "030000", "driver": "amdgpu"}
IRIS = {"vendor": "8086", "device": "46a6", "kind": "030000", "driver": "i915"}
ARC = {"vendor": "8086", "device": "e20b", "kind": "030000", "driver": "xe"}
NPU = {"vendor": "8086", "device": "7d1d", "kind": "120000", "driver": "intel_vpu"}
GAUDI2 = {"vendor": "1da3", "device": "1020", "kind": "120000", "driver": "habanalabs"}
CONSOLE = {"vendor": "1a03", "device": "2000", "kind": "030000", "driver": "ast"}
T4 = {"vendor": "10de", "device": "1eb8", "kind": "030200", "driver": "nvidia"}
AUDIO = {"vendor": "10de", "device": "10f8", "kind": "040300", "driver": "snd_hda_intel"}
NVSWITCH = {"vendor": "10de", "device": "22a3", "kind": "068000", "driver": "nvidia-nvswitch"}
BRIDGE = {"vendor": "8086", "device": "2030", "kind": "060400", "driver": "pcieport"}
I350 = {"vendor": "8086", "device": "1521", "kind": "020000", "driver": "igb"}
I350_VF = {"vendor": "8086", "device": "1520", "kind": "020000", "driver": "igbvf"}
VFIO = {"driver": "vfio-pci"}

KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"


class Bus:
    def __init__(self, root, make_node=Path.touch):
        self.machine = Machine(Path(root))
        self._make_node = make_node
        self._directories = {}
        self._kfd_nodes = 0

    def write(self, path, text):
        self.machine.at(path).write_text(f"{text}\n")

    def link(self, path, target):
        """Relative, as in sysfs."""
        self.machine.at(target).mkdir(exist_ok=True)
        self.machine.at(path).unlink(missing_ok=True)
        self.machine.link(path, os.path.relpath(target, os.path.dirname(path)))

    def node(self, path):
        if not self.machine.at(path).exists():
            self._make_node(self.machine.at(path))

    def add(self, address, model, *, root="0000:00", port="0000:00:01.0", group=None, parent=None, nodes=(), **files):
        """`nodes` are its nodes in /dev/dri and /dev/accel, and `files` its further attributes."""
        directory = self._directories[address] = f"/sys/devices/pci{root}/{port}/{address}"
        numbers = {"vendor": model["vendor"], "device": model["device"], "class": model["kind"]}
        for name, text in (
            {name: f"0x{number}" for name, number in numbers.items()} | {"numa_node": -1} | files
        ).items():
            self.write(f"{directory}/{name}", text)
        if parent:
            self.link(f"{directory}/physfn", self._directories[parent])
        if group is not None:
            self.link(f"{directory}/iommu_group", f"/sys/kernel/iommu_groups/{group}")
            self.link(f"/sys/kernel/iommu_groups/{group}/devices/{address}", directory)
        self.link(f"/sys/bus/pci/devices/{address}", directory)
        self.bind(address, model["driver"])
        self._add_nodes(directory, nodes)

    def bind(self, address, driver):
        directory = self._directories[address]
        self.machine.at(f"{directory}/driver").unlink(missing_ok=True)
        if driver:
            self.link(f"{directory}/driver", f"/sys/bus/pci/drivers/{driver}")
        group = self.machine.at(f"{directory}/iommu_group")
        if "vfio" in (driver or "") and group.is_symlink():
            self.node("/dev/vfio/vfio")
            self.node(f"/dev/vfio/{group.readlink().name}")

    def _add_nodes(self, directory, names):
        for name in names:
            kind, below = ("accel", "accel") if name.startswith("accel") else ("drm", "dri")
            self.link(f"{directory}/{kind}/{name}/device", directory)
            self.link(f"/sys/class/{kind}/{name}", f"{directory}/{kind}/{name}")
            if "-" not in name and not name.startswith("control"):
                self.node(f"/dev/{below}/{name}")

    def remove(self, address):
        directory = self.machine.at(self._directories.pop(address))
        names = [each.name for each in directory.glob("drm/*")]
        self.machine.at(f"/sys/bus/pci/devices/{address}").unlink()
        shutil.rmtree(directory)
        for name in names:
            self.machine.at(f"/sys/class/drm/{name}").unlink()
            self.machine.at(f"/dev/dri/{name}").unlink()

    def kfd_node(self, minor, location=0, memory=0):
        """With the minor 0, a processor."""
        directory, self._kfd_nodes = f"{KFD_NODES}/{self._kfd_nodes}", self._kfd_nodes + 1
        facts = f"location_id {location}\ndomain 0\ndrm_render_minor {minor}\nunique_id 14073402507705256556"
        self.write(f"{directory}/properties", facts)
        self.write(f"{directory}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {memory}")
        self.node("/dev/kfd")

    def add_mi300(self, address, unique_id, place, partitions=8, **fields):
        """The `place`th GPU that the driver has started. It has seven spare pairs of nodes, used or not."""
        first = 8 * place
        self.add(
            address,
            MI300X,
            nodes=(f"card{first + 1}", f"renderD{128 + first}"),
            unique_id=unique_id,
            product_name="AMD Instinct MI300X OAM",
            mem_info_vram_total=192 * 2**30,
            current_compute_partition={1: "SPX", 2: "DPX", 8: "CPX"}[partitions],
            **fields,
        )
        for spare in range(1, 8):
            names = f"card{first + spare + 1}", f"renderD{128 + first + spare}"
            self._add_nodes(f"/sys/devices/platform/amdgpu_xcp_{7 * place + spare - 1}", names)
        for number in reversed(range(partitions)):
            location = int(address[5:7], 16) * 256 + int(address[8:10], 16) * 8 + number
            self.kfd_node(128 + first + number, location, 192 * 2**30 // partitions)

    def record(self, name, links=(), **properties):
        """As udev does: by renaming."""
        lines = [*(f"S:{link}" for link in links), "I:8147202", *(f"E:{key}={it}" for key, it in properties.items())]
        self.write("/run/udev/data/.#draft", "\n".join([*lines, "G:systemd", "V:1"]))
        self.machine.at("/run/udev/data/.#draft").replace(self.machine.at(f"/run/udev/data/{name}"))

    def add_class_device(self, subsystem, name, major, minor):
        directory = f"/sys/devices/platform/soc/{subsystem}/{name}"
        self.write(f"{directory}/uevent", f"MAJOR={major}\nMINOR={minor}\nDEVNAME={name}")
        self.link(f"/sys/class/{subsystem}/{name}", directory)
        self.node(f"/dev/{name}")


def large_host(root):
    """300 functions: 8 GPUs of 8 partitions, 16 network ports of 8 SR-IOV functions, and bridges."""
    bus = Bus(root)
    bus.kfd_node(0)
    for place in range(8):
        bus.add_mi300(f"0000:{0xE5 - 16 * place:02x}:00.0", f"{place + 1:016x}", place, numa_node=place // 4)
    for port in range(16):
        bus.add(physical := f"0000:{0x20 + port:02x}:00.0", I350, group=port)
        for number in range(8):
            bus.add(address := f"{physical[:8]}10.{number}", I350_VF, parent=physical, group=100 + 8 * port + number)
            bus.record(f"+pci:{address}", ID_MODEL_FROM_DATABASE="I350 Ethernet Controller Virtual Function")
    for number in range(148):
        bus.add(f"0000:01:{number // 8:02x}.{number % 8}", BRIDGE)
