"""Readings of NVIDIA's GPUs, through the real child, from the stand-in library and a /proc of plain files."""

import asyncio

import pytest

from devledger.api.measuring import Measure
from devledger.api.merge import EffectiveSpec
from devledger.api.status import Device, Health
from devledger.devices.processes import Cgroup, Process, ProcessId
from devledger.devices.survey import Survey
from devledger.devices.use import Access
from devledger.runtime.process import wait_and_clear
from devledger.sources.nvidia.source import Nvidia
from devledger.sources.use.identify import read_ticks
from devledger.sources.use.nvml_answers import UseAnswers, compute_use
from devledger.sources.use.sampler import Sampler
from devledger.sources.watcher import HostWatcher
from tests.support.nvml import COMPUTE, CRASH, GRAPHICS, HANG, IDLE_WATTS, LOST, MPS, NOT_SUPPORTED, Nvml, uuid
from tests.support.proc import FakeProc

CONTAINER = "c" * 64


@pytest.fixture
def nvml(machine, built_nvml):
    library = Nvml(machine.root, gpus=3, built=built_nvml)
    library.change_driver(lists_any_pid=1)
    return library


@pytest.fixture
def proc(machine):
    return FakeProc(machine.at("/proc"))


class Gpus:
    def __init__(self, machine, tasks):
        self.sampler = Sampler(machine.host, machine.at("/proc"), tasks)
        self._host = machine.host
        self._devices = None

    async def read(self):
        """Returns the use of each device by its UUID."""
        self._devices = self._devices or (await Nvidia().read(self._host, None)).devices
        uses = await self.sampler.read(self._devices)
        return {hardware.removeprefix("nvml:"): use for hardware, use in uses.items()}

    def move_last_reading_back(self, seconds):
        """Makes the last reading older, as if the GPUs had been idle since then."""
        answers = self.sampler.nvml._answers
        for hardware, last in answers.items():
            energy = last.energy and last.energy - seconds * IDLE_WATTS * 1000
            answers[hardware] = last._replace(clock=last.clock - seconds, energy=energy)


def list_work(use):
    return {process.pid: process.worked for process in use.processes}


async def test_processes_that_share_a_gpu_are_told_apart(machine, nvml, proc):
    proc.start(10, "train", f"/k8s.io/{CONTAINER}", start_ticks=7)
    proc.start(11, "jupyter")
    proc.start(12, "client")
    nvml.use(0, 10, memory_mib=3000, working=False, lists=(COMPUTE, GRAPHICS))
    nvml.use(0, 11, memory_mib=500, working=False)
    nvml.use(1, 12, memory_mib=None, working=False, lists=(MPS,))
    async with asyncio.TaskGroup() as tasks:
        gpus = Gpus(machine, tasks)
        first = (await gpus.read())[uuid(0)]
        gpus.move_last_reading_back(10)
        nvml.add_past_work(0, 10, seconds_ago=7, seconds=5, percent=100)
        uses = await gpus.read()

    assert (first.seconds, first.worked, first.energy_joules, list_work(first)) == (
        None,
        None,
        None,
        {10: None, 11: None},
    )
    assert first.abilities.measured == set(Measure)
    shared = uses[uuid(0)]
    trainer, notebook = shared.processes
    assert (trainer.name, trainer.container_id, trainer.start_ticks, trainer.memory_mib) == (
        "train",
        CONTAINER,
        7,
        3000,
    )
    assert (trainer.busy_seconds, notebook.busy_seconds) == (pytest.approx(5, abs=0.7), 0)
    assert (shared.memory_mib, shared.unattributed_work) == (3500, False)
    assert shared.energy_joules == pytest.approx(IDLE_WATTS * shared.seconds + 5 * 600, rel=0.02)
    (client,) = uses[uuid(1)].processes
    assert (client.access, client.memory_mib, client.worked) == (Access.MPS_CLIENT, None, False)
    assert (uses[uuid(2)].processes, uses[uuid(2)].worked) == ((), False)
    assert nvml.users() == []


async def test_work_before_the_oldest_sample_shows_in_the_energy_counter(machine, nvml, proc):
    proc.start(10)
    nvml.use(0, 10, working=False)
    async with asyncio.TaskGroup() as tasks:
        gpus = Gpus(machine, tasks)
        await gpus.read()
        gpus.move_last_reading_back(25)
        nvml.add_past_work(0, 10, seconds_ago=24, seconds=5, percent=30)
        nvml.add_past_work(1, 99, seconds_ago=4, seconds=2)
        uses = await gpus.read()

    unsampled, came_and_went, idle = uses.values()
    assert (unsampled.worked, unsampled.unattributed_work, list_work(unsampled)) == (True, True, {10: None})
    assert (came_and_went.worked, came_and_went.unattributed_work, came_and_went.processes) == (True, True, ())
    assert (idle.worked, idle.unattributed_work) == (False, False)


async def test_a_mig_device_has_processes_and_memory_and_its_gpu_has_the_energy(machine, nvml, proc):
    used, unused = nvml.partition(0, [1, 2])
    nvml.change(1, processes=NOT_SUPPORTED, samples=NOT_SUPPORTED, process_samples=NOT_SUPPORTED, energy=NOT_SUPPORTED)
    proc.start(10)
    nvml.use(used, 10, memory_mib=700)
    async with asyncio.TaskGroup() as tasks:
        gpus = Gpus(machine, tasks)
        await gpus.read()
        uses = await gpus.read()

    assert (list_work(uses[used]), uses[used].memory_mib, uses[used].worked) == ({10: None}, 700, None)
    assert uses[used].abilities.measured == {Measure.PROCESSES, Measure.MEMORY}
    assert (uses[unused].processes, uses[unused].energy_joules) == ((), None)
    assert (uses[uuid(0)].processes, uses[uuid(0)].energy_joules > 0) == (None, True)
    old_gpu = uses[uuid(1)]
    assert (old_gpu.processes, old_gpu.worked, old_gpu.energy_joules, old_gpu.failure) == (None, None, None, None)
    assert old_gpu.abilities.measured == {Measure.MEMORY}


async def test_a_process_that_gets_the_pid_of_a_gpus_user_is_not_blamed(machine, nvml, proc):
    for pid in (10, 11, 12):
        nvml.use(0, pid)
    proc.start(10, "leaks")
    proc.start(11, "after-the-answer", start_ticks=read_ticks() + 6000)
    async with asyncio.TaskGroup() as tasks:
        gpus = Gpus(machine, tasks)
        first = (await gpus.read())[uuid(0)]
        proc.start(10, "innocent", start_ticks=2)  # The driver goes on listing the dead processes 10 and 12.
        proc.start(12, "innocent", start_ticks=2)
        second = (await gpus.read())[uuid(0)]

    assert ([process.name for process in first.processes], first.unnamed_processes) == (["leaks"], 2)
    assert (second.processes, second.unnamed_processes) == ((), 3)


@pytest.mark.parametrize(("fault", "message"), [(HANG, "did not answer"), (CRASH, "crashed"), (LOST, "error 15")])
async def test_a_gpu_that_fails_is_unknown_and_the_others_are_still_read(machine, nvml, proc, fault, message):
    nvml.change(0, processes=fault)
    async with asyncio.TaskGroup() as tasks:
        gpus = Gpus(machine, tasks)
        if fault == HANG:
            gpus.sampler.nvml.answer_seconds = 0.5
        failed, *others = (await gpus.read()).values()

    assert message in failed.failure
    assert (failed.processes, failed.worked, failed.memory_mib) == (None, None, None)
    assert [use.processes for use in others] == [(), ()]
    assert nvml.users() == []


async def test_one_child_serves_both_readings_when_the_periodic_one_is_due_soon(machine, nvml, proc):
    proc.start(10)
    nvml.use(0, 10)
    scanned = asyncio.Event()
    watcher = HostWatcher(machine.host, EffectiveSpec(), Survey(), scanned.set)

    async def share_child(question):
        await watcher.read_gpus_early(question, within_seconds=30)

    async with asyncio.TaskGroup() as tasks, asyncio.timeout(20):
        watching = tasks.create_task(watcher.run())
        await watcher.first_scan_done.wait()
        nvml.change(1, name="Renamed")
        uses = await Sampler(machine.host, proc.path, tasks, share_child).read(watcher.survey.devices)
        while "Renamed" not in [device.row.model for device in watcher.survey.devices]:
            await wait_and_clear(scanned, None)
        watching.cancel()

    assert list(list_work(uses[f"nvml:{uuid(0)}"])) == [10]
    assert len((nvml.directory / "nvml.users").read_text().split()) == 2


_ROW = Device(id=uuid(0), source="nvml", health=Health.HEALTHY)
_NAMES = {1: "python", 2: "python", 3: "nvidia-cuda-mps"}
_PROCESSES = {pid: Process(ProcessId(pid, 1), name, Cgroup()) for pid, name in _NAMES.items()}


@pytest.mark.parametrize(
    ("answers", "worked", "by_pid", "unattributed"),
    [
        pytest.param({"samples": [], "process_samples": []}, False, [False, False], False, id="no samples"),
        pytest.param({"samples": [0], "process_samples": [(1, 0)]}, False, [False, False], False, id="zeros"),
        pytest.param({"samples": [0], "process_samples": [(2, 9)]}, True, [False, True], False, id="an encoder"),
        pytest.param({"samples": [40], "process_samples": None}, True, [None, None], True, id="only the GPU's"),
        pytest.param({"samples": [0], "process_samples": None}, False, [False, False], False, id="only zeros"),
        pytest.param({"samples": None, "process_samples": [(1, 5)]}, True, [True, False], False, id="only processes'"),
        pytest.param({"samples": [9], "process_samples": [(1, 9), (2, 7**9)]}, True, [True, None], True, id="garbage"),
        pytest.param({"samples": [7**9], "process_samples": []}, None, [None, None], False, id="only garbage"),
        pytest.param(
            {"samples": [50], "process_samples": [(3, 50)], "compute": [(1, 0), (3, 0)], "mps": [(2, 0)]},
            True,
            [False, None, True],
            True,
            id="the MPS server works for its clients",
        ),
        pytest.param({"samples": [], "energy": 2_500_000, "power": 70_000}, False, [False, False], False, id="noise"),
        pytest.param({"samples": [], "energy": 5, "power": 70_000}, False, [False, False], False, id="a new driver"),
    ],
)
def test_work_is_given_to_a_process_only_where_the_samples_show_it(answers, worked, by_pid, unattributed):
    earlier = UseAnswers(clock=100, energy=1_000_000)
    use = compute_use(_ROW, earlier, UseAnswers(**{"clock": 120, "compute": [(1, 0), (2, 0)], **answers}), _PROCESSES)
    assert (use.worked, list(list_work(use).values()), use.unattributed_work) == (worked, by_pid, unattributed)
    assert use.energy_joules is None or use.energy_joules > 0
