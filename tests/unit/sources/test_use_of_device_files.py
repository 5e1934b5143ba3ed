"""Readings of AMD's and Intel's GPUs and of other devices, from a sysfs and a /proc of plain files."""

import asyncio
import os
import subprocess
import sys
import threading
import time

import pytest

from devledger.api.measuring import Measure
from devledger.devices.use import Access, Method
from devledger.sources.use import files, open_files
from devledger.sources.use.identify import read_ticks
from devledger.sources.use.sampler import Sampler
from devledger.sources.use.targets import find_targets
from tests.support.pci import ARC, GAUDI2, IRIS, KFD_NODES, MI210, Bus
from tests.support.proc import FakeProc

ADDRESS = "0000:03:00.0"
CARD = f"/sys/bus/pci/devices/{ADDRESS}"
RENDER = "/dev/dri/renderD128"
SECONDS = 20


class Node:
    """Its readings are 20 s apart."""

    def __init__(self, machine, monkeypatch):
        self.machine = machine
        self.bus = Bus(machine.root)
        self.proc = FakeProc(machine.at("/proc"))
        self.reader = files.FileReader(machine.host, self.proc.path)
        self._clock = 0
        monkeypatch.setattr(files, "time", self)

    def monotonic(self):
        return self._clock

    def open(self, pid, path, fdinfo="", descriptor=3):
        if not (self.proc.path / str(pid)).exists():
            self.proc.start(pid, f"user-{pid}", start_ticks=pid)
        link = self.machine.at(f"/proc/{pid}/fd/{descriptor}")
        link.unlink(missing_ok=True)
        link.symlink_to(self.machine.at(path).resolve())
        self.machine.at(f"/proc/{pid}/fdinfo/{descriptor}").write_text(f"pos:\t0\nflags:\t0100002\n{fdinfo}")

    def read(self):
        """Returns the use of each device by its ID."""
        self._clock += SECONDS
        devices = [*self.machine.last.devices, *self.machine.last.detected]
        uses = self.reader.read(find_targets(self.machine.host, devices))
        return {device.row.id: uses[device.hardware] for device in devices if device.hardware in uses}

    def read_card(self):
        (use,) = self.read().values()
        return use

    def add_card(self, model, **attributes):
        self.bus.add(ADDRESS, model, nodes=("card1", "renderD128"), **attributes)
        self.machine.apply({})


@pytest.fixture
def node(machine, monkeypatch):
    return Node(machine, monkeypatch)


def list_busy(use):
    return {process.pid: process.busy_seconds for process in use.processes}


def i915(client, render_seconds=0, video_seconds=0):
    return (
        f"drm-driver:\ti915\ndrm-client-id:\t{client}\ndrm-pdev:\t{ADDRESS}\n"
        f"drm-engine-render:\t{render_seconds * 10**9} ns\ndrm-engine-video:\t{video_seconds * 10**9} ns\n"
        "drm-engine-capacity-video:\t2\ndrm-resident-system0:\t64 MiB\n"
    )


def xe(client, cycles, total_cycles):
    return (
        f"drm-driver:\txe\ndrm-client-id:\t{client}\ndrm-total-vram0:\t900 MiB\ndrm-resident-vram0:\t307200 KiB\n"
        f"drm-resident-gtt:\t192 KiB\ndrm-cycles-ccs:\t{cycles}\ndrm-total-cycles-ccs:\t{total_cycles}\n"
    )


def amdgpu(client, gfx_seconds=0, vram_kib=12):
    engine = f"drm-engine-gfx:\t{gfx_seconds * 10**9} ns\n" if gfx_seconds else ""
    return f"drm-driver:\tamdgpu\ndrm-client-id:\t{client}\ndrm-memory-vram:\t{vram_kib} KiB\n{engine}"


def test_a_host_daemon_that_grabs_a_usb_stick_is_seen_on_any_of_its_nodes(node):
    bus_node = node.machine.plug("1-1", serial="A1")
    node.machine.plug("1-2", serial="B2", interfaces=(("ttyUSB1",),))
    node.machine.serve("usb: [{vendor: 10c4, product: ea60}]")
    node.machine.touch("/home/ttyUSB1")
    node.open(20, "/dev/ttyUSB0")
    node.open(21, bus_node)
    node.open(22, "/home/ttyUSB1")
    node.proc.start(23, start_ticks=read_ticks() + 6000)  # It has got the PID since the scan.
    node.open(23, "/dev/ttyUSB0")

    grabbed, free = node.read().values()
    assert [(process.name, process.access) for process in grabbed.processes] == [
        ("user-20", "Open"),
        ("user-21", "Open"),
    ]
    assert (grabbed.method, grabbed.unnamed_processes, grabbed.worked, grabbed.memory_mib) == (
        "OpenFiles",
        1,
        None,
        None,
    )
    assert free.processes == ()


def test_a_file_that_several_devices_share_does_not_put_its_user_on_all_of_them(node):
    node.machine.touch("/dev/sim0", "/dev/sim1", "/dev/simctl")
    node.machine.serve("paths: [{path: '/dev/sim[0-9]'}, {path: /dev/simctl, limit: 2}]")
    node.open(20, "/dev/simctl")
    node.open(20, "/dev/sim1", descriptor=4)
    assert [list(list_busy(use)) for use in node.read().values()] == [[], [20]]


def test_intels_counters_tell_the_clients_apart_and_count_a_shared_one_once(node):
    sleep = f"{CARD}/drm/card1/power/rc6_residency_ms"
    node.add_card(IRIS, **{"drm/card1/power/rc6_residency_ms": 1000, "hwmon/hwmon3/energy1_input": 10**6})
    node.open(20, RENDER, i915(1, render_seconds=100))
    node.open(21, RENDER, i915(2, video_seconds=7))
    node.open(22, "/dev/dri/card1", i915(3))
    assert node.read_card().worked is None

    node.open(21, RENDER, i915(2, video_seconds=17))
    node.open(23, RENDER, i915(2, video_seconds=17))  # This is a child of 21.
    node.bus.write(sleep, 16_000)
    node.bus.write(f"{CARD}/hwmon/hwmon3/energy1_input", 301 * 10**6)
    use = node.read_card()
    assert list_busy(use) == {20: 0, 21: 0, 22: 0, 23: 5}
    assert [process.pid for process in use.processes if process.access == Access.CONTEXT] == [20, 23]
    assert (use.busy_seconds, use.unattributed_work, use.energy_joules, use.memory_mib) == (5, False, 300, None)

    node.bus.write(sleep, 35_900)
    assert node.read_card().worked is False

    node.bus.write(sleep, 50_900)  # A process has come, worked for 5 s, and gone.
    use = node.read_card()
    assert (use.busy_seconds, use.unattributed_work) == (5, True)


def test_xes_cycles_are_turned_into_seconds(node):
    node.add_card(ARC, **{"tile0/gt0/gtidle/idle_residency_ms": 1000, "hwmon/hwmon0/energy2_input": 5})
    node.open(20, RENDER, xe(1, cycles=500, total_cycles=10_000))
    node.read_card()
    node.open(20, RENDER, xe(1, cycles=750, total_cycles=11_000))
    node.open(21, RENDER, xe(2, cycles=1, total_cycles=11_000))
    use = node.read_card()
    assert [(process.worked, process.memory_mib) for process in use.processes] == [(True, 300), (True, 300)]
    assert (list_busy(use)[20], use.memory_mib, use.abilities.measured) == (5, 600, set(Measure))


def test_a_kernel_without_statistics_still_names_the_processes(node):
    node.add_card(IRIS)
    node.open(20, RENDER)
    node.read_card()
    use = node.read_card()
    assert (list_busy(use), use.worked, use.abilities.measured) == ({20: None}, None, {Measure.PROCESSES})
    node.proc.end(20)
    assert node.read_card().abilities == use.abilities


def test_rocms_work_between_two_readings_is_seen_in_the_cards_utilisation(node):
    node.bus.kfd_node(128)
    node.bus.write(f"{KFD_NODES}/0/gpu_id", 51545)
    node.add_card(MI210, gpu_busy_percent=0, mem_info_vram_used=5 * 2**30)
    node.open(20, RENDER, amdgpu(1))
    node.bus.write("/sys/class/kfd/kfd/proc/20/vram_51545", 4 * 2**30)
    node.open(21, RENDER, amdgpu(2))  # It uses another GPU, but ROCm opens all that it sees.
    node.bus.write("/sys/class/kfd/kfd/proc/21/vram_51545", 0)
    node.read_card()

    def work_briefly():
        node.bus.write(f"{CARD}/gpu_busy_percent", 100)
        node.reader.poll()
        node.bus.write(f"{CARD}/gpu_busy_percent", 0)
        return node.read_card()

    use = work_briefly()
    assert [(process.access, process.memory_mib) for process in use.processes] == [("Context", 4096), ("Open", 0)]
    assert (list_busy(use), use.unattributed_work, use.memory_mib) == ({20: 10, 21: 0}, False, 5120)
    assert list_busy(node.read_card()) == {20: 0, 21: 0}

    node.bus.write("/sys/class/kfd/kfd/proc/21/vram_51545", 2**30)
    use = work_briefly()
    assert (use.worked, list_busy(use), use.unattributed_work) == (True, {20: None, 21: None}, True)

    node.bus.write(f"{CARD}/gpu_busy_percent", "the read would fail")
    assert node.read_card().worked is None


def test_a_suspended_card_is_idle_and_is_not_woken(node):
    node.add_card(MI210, gpu_busy_percent=99, mem_info_vram_used=2**30, **{"power/runtime_status": "suspended"})
    node.read_card()
    use = node.read_card()
    assert (use.worked, use.memory_mib) == (False, None)


def test_the_work_of_a_divided_gpu_is_not_given_to_all_of_its_partitions(node):
    node.bus.add_mi300(ADDRESS, "00000000000000a1", 0, partitions=2, gpu_busy_percent=50)
    node.machine.apply({})
    node.open(20, "/dev/dri/renderD129", amdgpu(1, gfx_seconds=1))
    node.read()
    node.open(20, "/dev/dri/renderD129", amdgpu(1, gfx_seconds=4))
    gpu, first, second = node.read().values()
    assert (gpu.processes, gpu.busy_seconds) == (None, 10)
    assert (first.processes, first.worked) == ((), None)
    assert list_busy(second) == {20: 3}


def test_an_accelerator_of_another_driver_tells_who_has_it_open(node):
    node.bus.add(ADDRESS, GAUDI2, nodes=("accel0",))
    node.machine.apply({})
    node.open(20, "/dev/accel/accel0")
    use = node.read_card()
    assert (use.method, list_busy(use)) == (Method.OPEN_FILES, {20: None})


async def test_a_path_to_a_gpus_node_gets_that_gpus_reading(node):
    node.add_card(IRIS)
    (card,) = node.machine.last.detected
    (served,) = node.machine.serve(f"paths: [{{path: {RENDER}}}]").devices
    node.open(20, RENDER, i915(1))
    async with asyncio.TaskGroup() as tasks:
        uses = await Sampler(node.machine.host, node.proc.path, tasks).read([served, card])
    assert (uses[served.hardware].method, list_busy(uses[served.hardware])) == (Method.DRM, {20: None})


def test_an_agent_that_may_not_read_descriptors_does_not_call_a_device_unused(node, monkeypatch):
    def refuse(self, pid):
        raise PermissionError

    node.machine.touch("/dev/sim0")
    node.machine.serve("paths: [{path: /dev/sim0}]")
    monkeypatch.setattr(open_files.OpenFileScanner, "_read_links", refuse)
    use = node.read_card()
    assert (use.processes, "must be privileged" in use.failure) == (None, True)


async def test_a_scan_that_hangs_gives_failed_readings_and_takes_only_one_thread(node, monkeypatch):
    may_end = threading.Event()
    scans = []

    def hang(self, *_):
        scans.append(self)
        may_end.wait()
        return []

    node.machine.touch("/dev/sim0")
    devices = node.machine.serve("paths: [{path: /dev/sim0}]").devices
    monkeypatch.setattr(open_files.OpenFileScanner, "scan", hang)
    async with asyncio.TaskGroup() as tasks:
        sampler = Sampler(node.machine.host, node.proc.path, tasks)
        sampler.reading_seconds = 0.02
        uses = [*(await sampler.read(devices)).values(), *(await sampler.read(devices)).values()]
        may_end.set()
    assert [(use.processes, use.failure) for use in uses] == [(None, "the reading did not end within 0.02s")] * 2
    assert len(scans) == 1


def test_only_a_process_that_has_run_is_scanned_again(machine, monkeypatch):
    """This /proc has links to two real processes: the test's own, and a child that opens the device when told to."""
    machine.touch("/dev/sim0")
    targets = find_targets(machine.host, machine.serve("paths: [{path: /dev/sim0}]").devices)
    (wanted,) = targets.files.values()
    program = "import sys; print(flush=True); input(); file = open(sys.argv[1]); print(flush=True); input()"
    command = [sys.executable, "-S", "-c", program, machine.at("/dev/sim0")]
    scanned_pids = []
    read_links = open_files.OpenFileScanner._read_links

    def count_reads(self, pid):
        scanned_pids.append(pid)
        return read_links(self, pid)

    monkeypatch.setattr(open_files.OpenFileScanner, "_read_links", count_reads)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        machine.link("/proc/self", str(os.getpid()))
        machine.link(f"/proc/{child.pid}", f"/proc/{child.pid}")
        scanner = open_files.OpenFileScanner(machine.at("/proc"))

        def scan_until_skipped():
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline:
                scanned_pids.clear()
                found = scanner.scan(set(wanted), targets.file_names)
                if not scanned_pids:
                    return [file.pid for file in found]
            pytest.fail("the sleeping process is scanned every time")

        child.stdout.readline()
        assert scan_until_skipped() == []
        child.stdin.write(b"\n")
        child.stdout.readline()
        assert scan_until_skipped() == [child.pid]
        child.stdin.write(b"\n")


def test_on_a_busy_node_a_new_descriptor_is_found_at_once_and_a_swapped_one_in_its_turn(node, monkeypatch):
    node.machine.touch("/dev/sim0", "/log")
    targets = find_targets(node.machine.host, node.machine.serve("paths: [{path: /dev/sim0}]").devices)
    (wanted,) = targets.files.values()
    scanner = open_files.OpenFileScanner(node.proc.path)
    scanner.descriptors_in_turn = 1
    monkeypatch.setattr(scanner, "_count_descriptors", lambda pid: len(os.listdir(node.proc.path / f"{pid}/fd")))

    def scan():
        return {file.pid for file in scanner.scan(set(wanted), targets.file_names)}

    for pid in range(20, 24):
        node.open(pid, "/log")
    assert scan() == set()
    node.open(20, "/dev/sim0", descriptor=4)
    for pid in range(21, 24):
        node.open(pid, "/dev/sim0")
    first = scan()
    assert 20 in first
    assert len(first) <= 2
    assert [scan() for _ in range(3)][-1] == {20, 21, 22, 23}
