"""The observer that takes readings, and what the inventory and `doctor` say that a node can measure."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from devledger.api.kinds import DeviceInventory
from devledger.api.measuring import Measure, Measuring
from devledger.api.status import Device
from devledger.queries.measuring import describe_measuring
from tests.support.nvml import HANG, Nvml
from tests.support.proc import FakeProc
from tests.unit.agent.lab import CARD, cards


@asynccontextmanager
async def observing(lab, **settings):
    lab.settings = lab.settings.model_copy(update={"use_period": 0.01, **settings})
    await lab.restart()
    await lab.apply(cards())
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(lab.observers.device_use.run())
        yield task
        task.cancel()


def list_measuring(lab):
    lab.refresh()
    return lab.observers.device_use.list_measuring(lab.node)


async def test_a_pod_is_bound_while_a_reading_hangs(lab, built_nvml):
    FakeProc(lab.machine.at("/proc"))
    nvml = Nvml(lab.machine.root, gpus=1, built=built_nvml)
    nvml.change(0, processes=HANG)
    async with observing(lab):
        await lab._until(nvml.users)
        hung_child = nvml.users()
        lab.admit("train", CARD, lab.offered()[:1])
        assert lab.shown("train") == ("SIM-0", "Bound", None)
        assert (nvml.users(), list_measuring(lab)) == (hung_child, None)
    assert nvml.users() == []


async def test_the_report_of_what_is_measured_does_not_change_with_the_readings_or_a_new_file(lab):
    FakeProc(lab.machine.at("/proc"))
    async with observing(lab):
        await lab._until(lambda: list_measuring(lab))
        (entry,) = list_measuring(lab)
        assert (entry.method, entry.resources, entry.measured) == ("OpenFiles", [CARD], [Measure.PROCESSES])

        lab.machine.touch("/dev/sim3")
        await lab._until(lambda: list_measuring(lab) != [entry] or "path:/dev/sim3" in lab.node.seen.device_use.devices)
        assert list_measuring(lab) == [entry]


@pytest.mark.parametrize(("proc_dir", "cause"), [("", "turned off"), (None, "hostPID")])
async def test_an_agent_that_does_not_see_the_processes_takes_no_readings_and_says_why(lab, proc_dir, cause):
    async with observing(lab, proc_dir=proc_dir) as task:
        await task
    (entry,) = list_measuring(lab)
    assert (lab.node.seen.device_use, entry.measured, entry.resources) == (None, [], [CARD])
    assert cause in entry.message


def inventory(name, *entries):
    status = {"devices": [Device(id="a", source="nvml", health="Healthy")], "measuring": list(entries)}
    return DeviceInventory.model_validate({"metadata": {"name": name}, "status": status})


def test_doctor_gives_one_line_to_the_nodes_that_measure_the_same():
    gpus = Measuring(method="NVML", resources=["nvidia.com/gpu"], measured=[Measure.PROCESSES, Measure.ENERGY])
    hung = Measuring(method="NVML", resources=["nvidia.com/gpu"], message="NVML hangs", failed=True)
    fleet = [inventory(f"gpu-{number:03}", gpus) for number in range(500)]
    fleet += [inventory("edge", Measuring(message="it is turned off")), inventory("sick", hung)]
    assert [(finding.level, finding.subject, finding.message) for finding in describe_measuring(fleet)] == [
        ("warning", "node/sick", "nvidia.com/gpu: the last reading failed: NVML hangs"),
        ("ok", "500 nodes (gpu-000, gpu-001, gpu-002 and 497 more)", "nvidia.com/gpu: measures processes, energy"),
        ("ok", "node/edge", "devices in no resource: measures nothing; it is turned off"),
    ]
