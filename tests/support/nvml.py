"""GPUs for tests: a C stand-in for NVIDIA's library, which the real pynvml loads.

    nvml = Nvml(host_root, gpus=8)          # installed as GPU Operator would; a running agent finds it
    nvml.change(3, handle=LOST)             # in force at the next probe
    nvml.change(3, handle=WORKS)

Any field may be a value, an error, HANG or CRASH.
"""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

WORKS = 1
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, LOST, VERSION_MISMATCH = "!3", "!4", "!9", "!15", "!18"
UNKNOWN_ERROR = "!999"
HANG, CRASH = "!hang", "!crash"

LIBRARY = "libnvidia-ml.so.1"
MODEL = "NVIDIA H100 80GB HBM3"


def build(directory):
    """Compiles the stand-in. A suite that makes many hosts does this once, and passes the result on."""
    library = Path(directory) / LIBRARY
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


def uuid(number):
    return f"GPU-{number:08x}-1111-2222-3333-444455556666"


def healthy_gpu(index):
    """An H100, in NVML's units. Its minor number is not its index, as on real machines."""
    return {
        "handle": WORKS,
        "uuid": uuid(index),
        "name": MODEL,
        "serial": f"165412300748{index}",
        "minor": index ^ 2,
        "bus_id": f"00000000:{0x3B + index:02X}:00.0",
        "memory": 81559 * 2**20,
        "bar1": 131072 * 2**20,
        "power_limit": 700_000,
        "link_generation": 5,
        "link_width": 16,
        "cores_clock": 1980,
        "memory_clock": 2619,
        "display_mode": 0,
        "persistence_mode": 1,
        "mig_mode": 0,
        "remap_pending": 0,
        "remap_failed": 0,
        "recovery_action": 0,
        "uncorrected_errors": 0,
    }


class Nvml:
    def __init__(self, host_root, gpus=8, *, directory="/run/nvidia/driver/usr/lib64", built=None):
        self.root = Path(host_root)
        self.directory = self.root / directory.lstrip("/")
        self.directory.mkdir(parents=True, exist_ok=True)
        self.driver = {"init": WORKS, "version": "570.86.15"}
        self.gpus = [healthy_gpu(index) for index in range(gpus)]
        self.save()
        # Renamed into place, so that a running agent never loads half a library.
        staging = self.directory / "staging"
        staging.mkdir(exist_ok=True)
        Path(shutil.copy(built, staging) if built else build(staging)).replace(self.directory / LIBRARY)

    def save(self):
        """Puts `driver` and `gpus` in force."""
        devices = {-1: self.driver | {"count": len(self.gpus)}}
        for index, gpu in enumerate(self.gpus):
            devices[index] = {field: value for field, value in gpu.items() if field != "mig"}
            devices |= {1000 * (index + 1) + slot: mig for slot, mig in gpu.get("mig", {}).items()}
        lines = (f"{device} {field} {value}\n" for device, fields in devices.items() for field, value in fields.items())
        draft = self.directory / "nvml.draft"
        draft.write_bytes("".join(lines).encode(errors="surrogateescape"))
        draft.replace(self.directory / "nvml.state")

    def change(self, index, **fields):
        self.gpus[index].update(fields)
        self.save()

    def change_driver(self, **fields):
        self.driver.update(fields)
        self.save()

    def partition(self, index, gpu_instances):
        """Turns MIG on, leaving holes between the MIG devices' indexes. Returns their UUIDs."""
        devices = {
            2 * position: {
                "uuid": f"MIG-{index:04x}{instance:04x}-aaaa-bbbb-cccc-ddddeeeeffff",
                "name": f"{MODEL} MIG 1g.10gb",
                "memory": 9984 * 2**20,
                "gpu_instance": instance,
                "compute_instance": 0,
            }
            for position, instance in enumerate(gpu_instances)
        }
        self.change(index, mig_mode=1, mig=devices)
        return [device["uuid"] for device in devices.values()]

    def connect(self, *, nvlinks=(), on_switch=(), pcie=None):
        """`pcie` has, for each of NVML's levels, the sets of GPUs that are at least so near. The rest are at 50."""
        for one, other in nvlinks:
            self.gpus[one] |= {f"nvlink_{other}": 0, "remote_type": 0}
            self.gpus[other] |= {"remote_type": 0}
        for index in on_switch:
            self.gpus[index]["remote_type"] = 2
        for one, other in itertools.combinations(range(len(self.gpus)), 2):
            near = (level for level, sets in (pcie or {}).items() if any({one, other} <= set(each) for each in sets))
            self.gpus[one][f"ancestor_{other}"] = min(near, default=50)
        self.save()

    def add_nodes(self, make=Path.touch, below="dev"):
        """Makes each GPU's file in /dev and the control files, by calling `make` with each path."""
        (self.root / below).mkdir(exist_ok=True)
        for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{gpu['minor']}" for gpu in self.gpus)):
            make(self.root / below / name)

    def add_numa(self, per_node=4):
        """Puts the GPUs on the PCI bus in sysfs, `per_node` of them to a NUMA node."""
        for index, gpu in enumerate(self.gpus):
            directory = self.root / "sys/bus/pci/devices" / gpu["bus_id"][4:].lower()
            directory.mkdir(parents=True, exist_ok=True)
            (directory / "numa_node").write_text(f"{index // per_node}\n")

    def users(self):
        """The processes that have opened the library and still run."""
        record = self.directory / "nvml.users"
        return [
            pid for pid in (record.read_text().split() if record.exists() else ()) if os.path.exists(f"/proc/{pid}")
        ]
