"""Telling who a process is, from a /proc of plain files."""

import time

import pytest

from devledger.devices.processes import Cgroup, Process, ProcessId
from devledger.sources.processes.cgroups import parse_cgroup
from devledger.sources.processes.table import TICKS_PER_SECOND, ProcessTable
from tests.support.proc import FakeProc

POD, CONTAINER, OTHER = "0a1b2c3d-1111-2222-3333-444455556666", "ab" * 32, "cd" * 32
STATIC_POD = POD.replace("-", "")
SYSTEMD_POD = f"pod{POD.replace('-', '_')}.slice"
SLICE = f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-{SYSTEMD_POD}"
BOTH = Cgroup(POD, CONTAINER)

LAYOUTS = {
    "cgroupfs, guaranteed": (f"0::/kubepods/pod{POD}/{CONTAINER}", BOTH),
    "cgroupfs, burstable": (f"0::/kubepods/burstable/pod{POD}/{CONTAINER}", BOTH),
    "cgroupfs, best effort": (f"0::/kubepods/besteffort/pod{POD}/{CONTAINER}", BOTH),
    "version 1": (f"5:rdma:/\n4:cpu,cpuacct:/kubepods/burstable/pod{POD}/{CONTAINER}\n0::/system.slice", BOTH),
    "systemd, guaranteed": (f"0::/kubepods.slice/kubepods-{SYSTEMD_POD}/cri-containerd-{CONTAINER}.scope", BOTH),
    "systemd, containerd": (f"0::{SLICE}/cri-containerd-{CONTAINER}.scope", BOTH),
    "systemd, CRI-O": (f"0::{SLICE}/crio-{CONTAINER}.scope/container", BOTH),
    "systemd, Docker": (f"1:name=systemd:{SLICE}/docker-{CONTAINER}.scope", BOTH),
    "mixed": (f"0::/system.slice/containerd.service/kubepods-burstable-{SYSTEMD_POD}:cri-containerd:{CONTAINER}", BOTH),
    "private namespace": (f"0::/../../../kubepods-burstable-{SYSTEMD_POD}/cri-containerd-{CONTAINER}.scope", BOTH),
    "private namespace, same class": (f"0::/../../pod{POD}/{CONTAINER}", BOTH),
    "no cgroups for pods": (f"0::/k8s.io/{CONTAINER}", Cgroup(None, CONTAINER)),
    "a static pod": (f"0::/kubepods/pod{STATIC_POD}/{CONTAINER}", Cgroup(STATIC_POD, CONTAINER)),
    "a node that is a container": (f"0::/docker/{OTHER}/kubelet/kubepods/pod{POD}/{CONTAINER}", BOTH),
    "a container's own cgroups": (f"0::/kubepods/pod{POD}/{CONTAINER}/pod{POD.replace('0', 'f')}/{OTHER}", BOTH),
    "CRI-O's monitor": (f"0::{SLICE}/crio-conmon-{CONTAINER}.scope", Cgroup(POD, None)),
    "a daemon": ("0::/system.slice/nvidia-persistenced.service", Cgroup()),
    "a kernel thread": ("0::/", Cgroup()),
}


@pytest.mark.parametrize(("text", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_cgroup_tells_the_pod_and_the_container(text, expected):
    assert parse_cgroup(text + "\n") == expected


@pytest.fixture
def proc(tmp_path):
    return FakeProc(tmp_path)


def test_a_process_is_read_whatever_it_calls_itself(proc):
    proc.start(7, "a) Z 1 (b\n", f"/kubepods/pod{POD}/{CONTAINER}", start_ticks=42, parent=5)
    assert ProcessTable(proc.path).read(7) == Process(ProcessId(7, 42), "a) Z 1 (b\n", BOTH, parent_pid=5)


def test_a_process_that_has_exited_or_cannot_be_read_is_absent(proc):
    proc.start(7, state="Z")
    (proc.start(8) / "stat").write_text("")
    (proc.start(9) / "cgroup").unlink()
    table = ProcessTable(proc.path)
    assert [table.read(pid) for pid in (7, 8, 9, 10)] == [None] * 4
    assert [process.id.pid for process in table.list_processes()] == [1]


def test_a_reused_pid_is_another_process(proc):
    table = ProcessTable(proc.path)
    proc.start(7, "train", f"/kubepods/pod{POD}/{CONTAINER}", start_ticks=10)
    first = table.read(7)
    assert first in table.list_processes()

    proc.start(7, "cron", "/system.slice/cron.service", start_ticks=20)
    second = Process(ProcessId(7, 20), "cron", Cgroup(), parent_pid=1)
    assert second in table.list_processes()
    assert (table.is_running(first.id), table.is_running(second.id)) == (False, True)


def test_a_listing_reads_a_young_process_again_but_not_an_old_one(proc):
    now = int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND)
    folders = [proc.start(7, start_ticks=1), proc.start(8, start_ticks=now)]
    table = ProcessTable(proc.path)
    table.list_processes()
    for folder in folders:
        (folder / "cgroup").write_text(f"0::/kubepods/pod{POD}/{CONTAINER}\n")
    cgroups = {process.id.pid: process.cgroup for process in table.list_processes()}
    assert cgroups == {1: Cgroup(), 7: Cgroup(), 8: BOTH}


def test_a_table_knows_when_it_cannot_see_the_host(proc):
    assert not ProcessTable(None).can_see_host()
    assert not ProcessTable(proc.path / "missing").can_see_host()
    assert ProcessTable(proc.path).can_see_host()

    proc.start(1, "pause")
    assert not ProcessTable(proc.path).can_see_host()

    proc.start(1, "devledger")
    (proc.path / "self").symlink_to("1")
    assert not ProcessTable(proc.path).can_see_host()
