"""What an agent records of the time in which none ran, against an API server in memory."""

import asyncio
import os
import shutil
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace
from uuid import uuid4

import pytest

from devledger.agent.observers import clock
from devledger.agent.state import last_run
from devledger.api.kinds import DeviceHistory
from devledger.cluster.errors import ExpiredError
from devledger.cluster.kinds import HISTORIES, NODES, PODS
from devledger.kubelet import checkpoint
from tests.support.memory_client import MemoryClient
from tests.support.vendor_slices import NVIDIA, nvidia_gpu, resource_slice
from tests.unit.agent.lab import NAME, ago, cards, pod_json, uid
from tests.unit.agent.test_history_writer import until
from tests.unit.kubelet import checkpoints

FPGA = "example.com/fpga"
CLAIMS = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]}


class Api(MemoryClient):
    """Ends a watch with a lifetime after its past events, or refuses it once those have expired."""

    has_expired = False

    def with_watch_lifetime(self, seconds):
        if self.has_expired:
            self.fail("watch", PODS, ExpiredError("too old resource version"))
        self.put(PODS, pod_json(f"later-{uuid4()}", {}))  # Any later event shows that the past ones are over.
        return self


@pytest.fixture
async def api(lab):
    lab.client = Api()
    lab.client.put(NODES, {"metadata": {"name": NAME}})
    lab.settings = lab.settings.model_copy(update={"history_period": 0})
    await lab.stop()
    shutil.rmtree(lab.settings.state_dir)
    await lab.start()
    await lab.apply(cards())
    return lab.client


@asynccontextmanager
async def recording(lab):
    """Runs the agent's watch on pods and its history, until it has recorded all that it knows."""
    note = lab.settings.state_dir / last_run.FILE_NAME
    note.unlink(missing_ok=True)
    watch = lab.observers.watches[PODS]
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(watch.run()), tasks.create_task(lab.agent.loop.run())]
        await until(lambda: watch.version)
        running.append(tasks.create_task(lab.agent.record_history()))
        await until(lambda: note.exists() and lab.client.stored(HISTORIES, NAME) and not lab.node.ledger.unrecorded)
        yield DeviceHistory.model_validate(lab.client.stored(HISTORIES, NAME))
        for task in running:
            task.cancel()


async def stop_agent(lab):
    async with recording(lab):
        pass
    await lab.stop()


def come_and_go(api, limits, *, deleted=True, forced=False, **fields):
    """A pod starts now. Its status says that it ran for a minute, unless it is deleted by force."""
    state = {"running": {}} if forced else {"terminated": {"exitCode": 0, "finishedAt": ago(-60)}}
    statuses = [{"name": "main", "containerID": "containerd://1", "state": state}]
    phase = "Running" if forced else "Succeeded"
    pod = pod_json("unseen", {"main": limits}, phase=phase, containerStatuses=statuses, **fields)
    api.put(PODS, pod)
    if deleted:
        api.remove(PODS, "unseen", "default")
    return pod["status"]["startTime"], state.get("terminated", {}).get("finishedAt")


def write_checkpoint(lab):
    later = time.time() + 1
    os.utime(lab.settings.device_plugin_dir / checkpoint.FILE_NAME, (later, later))


def add_driver(lab):
    lab.observers.claims.slices.put(NVIDIA, resource_slice(NVIDIA, NAME, [nvidia_gpu("gpu-0", 0)]))
    lab.refresh()


@pytest.mark.parametrize(("kubelet_remembers", "device"), [(True, "b"), (False, "unknown")])
async def test_a_pod_that_came_and_went_gets_its_hold(lab, api, kubelet_remembers, device):
    lab.register(FPGA, ["a", "b"])
    await stop_agent(lab)
    come_and_go(api, {FPGA: 1})
    if kubelet_remembers:
        lab.entries.append(checkpoints.entry(uid("unseen"), FPGA, ["b"]))
    for _ in range(2):
        await lab.start()
        async with recording(lab) as history:
            assert [(hold.pod, hold.devices[0].id, hold.outcome) for hold in history.holds] == [
                ("unseen", device, "Succeeded")
            ]
            assert history.outages == []
        await lab.stop()


@pytest.mark.parametrize("deleted", [True, False])
@pytest.mark.parametrize(
    "fields", [{"spec": CLAIMS}, {"annotations": {"gpu-fraction": "0.5"}}], ids=["a claim", "a share of KAI's"]
)
async def test_the_run_of_a_pod_whose_devices_nobody_remembers_is_an_outage(lab, api, fields, deleted, monkeypatch):
    put = api.put

    def put_in_gpu_group(kind, obj):
        return put(kind, obj | {"metadata": obj["metadata"] | {"labels": {"runai-gpu-group": "one"}}})

    await stop_agent(lab)
    monkeypatch.setattr(api, "put", put_in_gpu_group)
    started_at, finished_at = come_and_go(api, {}, deleted=deleted, **fields)
    await lab.start()
    async with recording(lab) as history:
        assert [outage.to_json() for outage in history.outages] == [{"since": started_at, "until": finished_at}]


async def test_a_pod_that_was_deleted_by_force_is_an_outage_from_its_start(lab, api):
    lab.register(FPGA, ["a", "b"])
    await stop_agent(lab)
    started_at, _ = come_and_go(api, {FPGA: 1}, forced=True)
    await lab.start()
    async with recording(lab) as history:
        assert ([outage.to_json()["since"] for outage in history.outages], history.holds) == ([started_at], [])


@pytest.mark.parametrize(
    ("neighbour", "events_have_expired", "checkpoint_was_written", "is_outage"),
    [
        ("plugin", False, True, False),
        ("driver", False, True, False),
        (None, True, True, False),
        ("plugin", True, False, False),
        ("plugin", True, True, True),
        ("driver", True, False, True),
    ],
)
async def test_the_downtime_is_an_outage_only_if_a_pod_can_have_been_missed(
    lab, api, neighbour, events_have_expired, checkpoint_was_written, is_outage
):
    if neighbour == "plugin":
        lab.register(FPGA, ["a", "b"])
    if neighbour == "driver":
        add_driver(lab)
    await stop_agent(lab)
    before = api.stored(HISTORIES, NAME)
    api.has_expired = events_have_expired
    if checkpoint_was_written:
        write_checkpoint(lab)
    await lab.start()
    async with recording(lab) as history:
        assert len(history.outages) == is_outage
        assert (api.stored(HISTORIES, NAME) == before) is not is_outage


@pytest.mark.parametrize("events_have_expired", [False, True])
async def test_a_pod_that_came_and_went_while_the_watch_was_broken_is_recorded_or_marked(
    lab, api, events_have_expired, monkeypatch
):
    lab.register(FPGA, ["a", "b"])
    watch = api.watch
    is_cut_off = asyncio.Event()

    async def watch_until_cut_off(kind, *arguments, **options):
        if kind is PODS and not is_cut_off.is_set():
            await is_cut_off.wait()
            raise ExpiredError("too old resource version")
        async for event in watch(kind, *arguments, **options):
            yield event

    async def refuse(*_arguments, **_options):
        raise ExpiredError("too old resource version")
        yield

    monkeypatch.setattr(api, "watch", watch_until_cut_off)
    if events_have_expired:
        monkeypatch.setattr(api, "with_watch_lifetime", lambda _: SimpleNamespace(watch=refuse))
    async with recording(lab):
        come_and_go(api, {FPGA: 1})
        write_checkpoint(lab)
        is_cut_off.set()
        await until(lambda: api.stored(HISTORIES, NAME).keys() & {"holds", "outages"})
        await until(lambda: not lab.observers.watches[PODS].broken_at)
    history = DeviceHistory.model_validate(api.stored(HISTORIES, NAME))
    recorded = [hold.pod for hold in history.holds], len(history.outages)
    assert recorded == (([], 1) if events_have_expired else (["unseen"], 0))


async def test_after_an_agent_that_left_no_note_the_outage_begins_at_its_last_write(lab, api):
    add_driver(lab)
    await stop_agent(lab)
    (lab.settings.state_dir / last_run.FILE_NAME).unlink()
    stopped_at = int(time.time()) - 600
    for path in lab.settings.state_dir.iterdir():
        os.utime(path, (stopped_at, stopped_at))
    await lab.start()
    async with recording(lab) as history:
        assert [outage.since.timestamp() for outage in history.outages] == [stopped_at]


async def test_a_node_that_has_lost_all_its_files_marks_the_time_since_its_history_ends(lab, api):
    await stop_agent(lab)
    backup = api.stored(HISTORIES, NAME) | {"completeSince": ago(3600)}
    api.put(HISTORIES, backup)
    shutil.rmtree(lab.settings.state_dir)
    await lab.start()
    async with recording(lab):
        await until(lambda: "outages" in api.stored(HISTORIES, NAME))
    [outage] = DeviceHistory.model_validate(api.stored(HISTORIES, NAME)).outages
    assert (outage.to_json()["since"], outage.until) == (backup["completeSince"], lab.node.ledger.complete_since)


async def test_a_hold_that_began_in_an_outage_with_a_clock_step_has_an_estimated_start(lab, api, monkeypatch):
    lab.register(FPGA, ["a", "b"])
    await stop_agent(lab)
    api.put(PODS, pod_json("running", {"main": {FPGA: 1}}, phase="Running"))
    lab.entries.append(checkpoints.entry(uid("running"), FPGA, ["b"]))
    read_boot_time = clock._read_boot_time
    monkeypatch.setattr(clock, "_read_boot_time", lambda: read_boot_time() + 1800)
    await lab.start()
    async with recording(lab):
        assert [(hold.pod, hold.start_estimated) for hold in lab.status().assignments] == [("running", True)]
