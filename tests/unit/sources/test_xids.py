import asyncio
import json
from dataclasses import replace
from datetime import timedelta

import pytest

from devledger.api.model import now
from devledger.sources.nvidia.faults import record_xid
from devledger.sources.nvidia.xids import Xid
from tests.support.nvml import LOST, NOT_SUPPORTED, VERSION_MISMATCH, WORKS, uuid


def struck(devices):
    return [found.row.id for found in devices if found.row.reason == "XidError"]


@pytest.fixture
def after(machine, nvml, probe):
    """The GPUs with a fault, as a new agent reads them that many minutes on, from what the last one saved."""

    def read(minutes):
        machine.gpus = replace(machine.gpus, memory=json.loads(json.dumps(machine.gpus.memory)))
        probe(clock=lambda: now() + timedelta(minutes=minutes))
        return struck(machine.gpus.devices)

    probe()
    return read


def strike(machine, *numbers):
    for number in numbers:
        machine.gpus = record_xid(machine.gpus, Xid(uuid(1), number), now())


@pytest.mark.parametrize("failing", ["driver", "gpu"])
def test_fault_outlasts_a_restart_and_clears_only_on_a_good_reading(machine, nvml, after, failing):
    strike(machine, 79)
    assert after(9) == [uuid(1)]
    nvml.change_driver(init=VERSION_MISMATCH) if failing == "driver" else nvml.change(1, handle=LOST)
    assert after(11) == [uuid(1)]
    nvml.change_driver(init=WORKS)
    nvml.change(1, handle=WORKS)
    assert after(12) == []
    assert "xids" not in machine.gpus.memory


@pytest.mark.parametrize("sign", ["remap_pending", "recovery_action", "uncorrected_errors"])
def test_memory_fault_lasts_until_the_gpu_is_reset(machine, nvml, after, sign):
    strike(machine, 48, 79)
    assert after(60) == [uuid(1)]
    nvml.change(1, **{sign: 1})
    assert after(120) == [uuid(1)]
    nvml.change(1, **{sign: 0})
    assert after(121) == []


def test_memory_fault_that_the_driver_does_not_show_lasts_until_a_reboot(machine, nvml, after):
    strike(machine, 48)
    assert after(60) == [uuid(1)]
    machine.gpus.memory["xids"][0]["boot"] = "an earlier one"
    assert after(61) == []


async def watched(nvml):
    async with asyncio.timeout(60):
        while not nvml.xids_watched:  # noqa: ASYNC110 - a file of another process has no event
            await asyncio.sleep(0.02)


async def test_only_hardware_xids_are_faults_and_only_where_they_strike(nvml, watching):
    first, _ = nvml.partition(2, [7, 9])
    slices = nvml.partition(3, [7, 9])
    async with watching({}, xids=True) as watcher:
        await watched(nvml)
        for harmless in (8, 13, 63, 94):
            nvml.raise_xid(1, harmless)
        nvml.raise_xid(2, 48, gpu_instance=7)
        nvml.raise_xid(3, 95)
        nvml.raise_xid(5, 79, gpu_instance=0)
        seen = await watcher.until(lambda seen: uuid(5) in struck(seen.devices))
    assert struck(seen.devices) == [first, uuid(3), *slices, uuid(5)]
    assert nvml.users() == []
    async with watching({}, seen) as restarted:
        assert restarted.survey is seen


async def test_gpu_whose_xids_cannot_be_watched_is_reported(nvml, watching):
    nvml.change(4, events=NOT_SUPPORTED)
    async with watching({}, xids=True) as watcher:
        (problem,) = (await watcher.until(lambda seen: seen.problems)).problems
    assert (problem.reason, "GPU 4: Not Supported" in problem.message) == ("XidsNotWatched", True)
