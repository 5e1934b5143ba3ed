"""GPUs for tests: a C stand-in for NVIDIA's library, which the real pynvml loads.

    nvml = Nvml(host_root, gpus=8)          # installed as GPU Operator would; a running agent finds it
    nvml.change(3, handle=LOST)             # in force at the next probe
    nvml.change(3, handle=WORKS)
    nvml.use(3, pid_in_node(node, pod), memory_mib=2048, working=False)

Any field may be a value, an error, HANG or CRASH.
"""

import itertools
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

WORKS = 1
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, LOST, VERSION_MISMATCH = "!3", "!4", "!9", "!15", "!18"
UNKNOWN_ERROR = "!999"
HANG, CRASH = "!hang", "!crash"

LIBRARY = "libnvidia-ml.so.1"
MODEL = "NVIDIA H100 80GB HBM3"
COMPUTE, GRAPHICS, MPS = 0, 1, 2
"""NVML's three lists of processes."""
IDLE_WATTS, WORK_WATTS = 70, 600
"""A GPU draws the first when it is idle, and the second on top of that at full utilisation."""
_VALUE_NOT_AVAILABLE = 2**64 - 1


def _now_microseconds():
    return time.time_ns() // 1000


@dataclass
class _Work:
    """A process works for `lasting` out of `every` microseconds, from `start` until `end`, or for ever if that is 0."""

    device: int
    pid: int
    percent: int
    start: int
    end: int
    every: int
    lasting: int


def pid_in_node(node, pod, container=None):
    """Returns the PID that the first process of a running container has on its real node. `pod` is the pod's JSON."""
    statuses = pod["status"]["containerStatuses"]
    (status,) = [status for status in statuses if container in (None, status["name"])]
    container_id = status["containerID"].partition("://")[2]
    for line in node.run("ctr", "--namespace=k8s.io", "tasks", "list").splitlines():
        if line.startswith(container_id):
            return int(line.split()[1])
    raise LookupError(f"{pod['metadata']['name']} has no running container on {node.name}")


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
        "processes": WORKS,
        "process_samples": WORKS,
        "samples": WORKS,
        "energy": _now_microseconds() - 3600 * 10**6,  # When the driver was loaded.
    }


class Nvml:
    def __init__(self, host_root, gpus=8, *, directory="/run/nvidia/driver/usr/lib64", built=None):
        self.root = Path(host_root)
        self.directory = self.root / directory.lstrip("/")
        self.directory.mkdir(parents=True, exist_ok=True)
        self.driver = {"init": WORKS, "version": "570.86.15"}
        self.gpus = [healthy_gpu(index) for index in range(gpus)]
        self._clients = {}
        self._work = []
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
        lines = [f"{device} {field} {value}\n" for device, fields in devices.items() for field, value in fields.items()]
        for (device, pid), (lists, size_bytes) in self._clients.items():
            lines += [f"{device} client {kind} {pid} {size_bytes}\n" for kind in lists]
        for work in self._work:
            times = f"{work.start} {work.end} {work.every} {work.lasting}"
            lines.append(f"{work.device} work {work.pid} {work.percent} {times}\n")
        draft = self.directory / "nvml.draft"
        draft.write_bytes("".join(lines).encode(errors="surrogateescape"))
        draft.replace(self.directory / "nvml.state")

    def change(self, index, **fields):
        self.gpus[index].update(fields)
        self.save()

    def change_driver(self, **fields):
        self.driver.update(fields)
        self.save()

    def use(self, gpu, pid, *, memory_mib=1024, working=True, percent=80, bursts=None, lists=(COMPUTE,)):
        """From now on, the process has a context on a GPU, which is an index or the UUID of a GPU or MIG device.

        `pid` is the PID in the agent's namespace. Like a real driver, the library lists it only while it exists there,
        unless `change_driver(lists_any_pid=1)` says otherwise. With `bursts=(5, 60)` it works for 5 s in every 60.
        Calling this again changes what the process does, and what it has done stays in the samples and the energy.
        """
        device = self._find_device(gpu)
        self._end_work(device, pid)
        self._clients[device, pid] = (lists, _VALUE_NOT_AVAILABLE if memory_mib is None else memory_mib * 2**20)
        if working:
            lasting, every = (round(seconds * 10**6) for seconds in bursts or (1, 1))
            self._work.append(_Work(device, pid, percent, _now_microseconds(), 0, every, lasting))
        self.save()

    def leave(self, gpu, pid):
        """The process closes its context."""
        device = self._find_device(gpu)
        self._end_work(device, pid)
        del self._clients[device, pid]
        self.save()

    def add_past_work(self, gpu, pid, *, seconds_ago, seconds, percent=80):
        """Records work that began some seconds ago and has ended."""
        start = _now_microseconds() - round(seconds_ago * 10**6)
        self._work.append(_Work(self._find_device(gpu), pid, percent, start, start + round(seconds * 10**6), 1, 1))
        self.save()

    def _end_work(self, device, pid):
        for work in self._work:
            if (work.device, work.pid, work.end) == (device, pid, 0):
                work.end = _now_microseconds()

    def _find_device(self, gpu):
        """Returns the library's number for a GPU or a MIG device."""
        for index, fields in enumerate(self.gpus):
            if gpu in (index, fields["uuid"]):
                return index
            for slot, mig in fields.get("mig", {}).items():
                if gpu == mig["uuid"]:
                    return 1000 * (index + 1) + slot
        raise LookupError(f"there is no GPU {gpu}")

    def partition(self, index, gpu_instances):
        """Turns MIG on, leaving holes between the MIG devices' indexes. Returns their UUIDs."""
        devices = {
            2 * position: {
                "uuid": f"MIG-{index:04x}{instance:04x}-aaaa-bbbb-cccc-ddddeeeeffff",
                "name": f"{MODEL} MIG 1g.10gb",
                "memory": 9984 * 2**20,
                "gpu_instance": instance,
                "compute_instance": 0,
                "processes": WORKS,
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
