"""The agent with a kernel log of its own: which holds get an error, and what it does to a device."""

import asyncio
import json
import os
import select
import time
from datetime import timedelta

import pytest

from devledger.agent import loop
from devledger.agent.observers import kernel_log as observer
from devledger.agent.state import convert, file
from devledger.api import limits
from devledger.api.kinds import DeviceHistory
from devledger.api.model import Metadata, format_time, now
from devledger.controller.bindings import plan
from devledger.controller.bindings.digests import BindingDigest, identify_error
from devledger.history.buffer import with_holds
from devledger.ledger.observations import Recorded
from devledger.sandbox.kernel_log import KernelLog
from tests.support.nvml import LOST, WORKS, Nvml, uuid
from tests.support.proc import FakeProc
from tests.support.vendor_slices import NVIDIA, address, nvidia_gpu
from tests.unit.agent.lab import CARD, NAME, ago, cards
from tests.unit.agent.test_other_drivers import Driver
from tests.unit.agent.test_state import VERSION_1

GPU = "nvidia.com/gpu"
POD_UID = "0a1b2c3d-1111-2222-3333-444455556666"


class Log(KernelLog):
    """The lab's kernel log. Each method returns once the agent has made a step with what was logged."""

    def __init__(self, lab):
        super().__init__(lab.machine.at("/dev/kmsg"))
        self.lab = lab
        self.path.touch()

    def catch_up(self):
        self.lab.observers.kernel_log.observe(drain=True)
        self.lab.refresh()

    def xid(self, device_id, number, **options):
        self.log_xid(self.lab.rows()[device_id], number, **options)
        self.catch_up()

    def say(self, text, **options):
        self.write(text, **options)
        self.catch_up()


@pytest.fixture
async def log(lab):
    """The lab serves its cards, and the pod `train` has just got SIM-0."""
    kernel_log = Log(lab)
    await lab.restart()
    await lab.apply(cards())
    lab.admit("train", CARD, ["SIM-0"])
    return kernel_log


@pytest.fixture
async def gpus(lab, built_nvml):
    """Two GPUs, beside NVIDIA's own plugin. The pod `train` has the first."""
    nvml = Nvml(lab.machine.root, 2, built=built_nvml)
    nvml.log = Log(lab)
    await lab.restart()
    lab.register(GPU, [uuid(0), uuid(1)])
    lab.admit("train", GPU, [uuid(0)])
    return nvml


@pytest.fixture
def wait_minutes(lab, monkeypatch):
    def wait(minutes):
        monkeypatch.setattr(loop, "now", lambda: now() + timedelta(minutes=minutes))
        lab.refresh()

    return wait


def errors_of(lab, pod="train"):
    return [(error.code, error.cause, error.count) for error in lab.bindings()[pod].errors]


def unhealthy(lab):
    return {row.id: row.reason for row in lab.rows().values() if row.health == "Unhealthy"}


def error_changes(lab):
    return [(change.device, change.code) for change in lab.status().changes if change.type == "DeviceError"]


def source_of(lab):
    return {source.name: source for source in lab.status().sources}.get("kernelLog")


def end_pod(lab, name, seconds_ago):
    ended = {"name": "main", "state": {"terminated": {"exitCode": 1, "finishedAt": ago(seconds_ago)}}}
    lab.set_status(name, phase="Failed", containerStatuses=[ended])


async def restart_with_inventory(lab, **options):
    lab.inventory["status"] = lab.status().to_json()
    await lab.restart(**options)


async def test_a_hardware_error_is_on_the_hold_is_a_change_and_takes_the_device_out_of_service(lab, log):
    lab.admit("neighbour", CARD, ["SIM-1"])
    log.xid("SIM-0", 48)

    binding = lab.bindings()["train"]
    (error,) = binding.errors
    assert (error.device, error.code, error.cause, error.count) == ("SIM-0", "Xid 48", "Hardware", 1)
    assert binding.bound_at <= error.time <= now()
    assert (binding.reason, binding.kernel_log) == ("DeviceUnhealthy", "Complete")
    assert [(change.device, change.health) for change in binding.health_changes] == [("SIM-0", "Unhealthy")]
    assert errors_of(lab, "neighbour") == []
    assert (unhealthy(lab), lab.offered()) == ({"SIM-0": "XidError"}, ["SIM-1", "SIM-2"])
    last_changes = [(change.type, change.holders) for change in lab.status().changes[-2:]]
    assert last_changes == [("DeviceError", ["default/train"]), ("DeviceUnhealthy", ["default/train"])]


async def test_a_device_with_a_hardware_error_leaves_the_resource_slice(lab, log):
    await lab.apply(cards() | {"via": "DRA"})
    log.xid("SIM-2", 79)
    assert lab.published() == ["SIM-1"]  # SIM-0 stays with the device plugin while `train` holds it.


async def test_other_errors_are_recorded_and_leave_the_device_healthy(lab, log):
    log.xid("SIM-0", 31, repeats=3)
    log.xid("SIM-0", 31)
    log.xid("SIM-0", 94)
    log.xid("SIM-0", 163)
    log.say("sim sim0: transfer failed in process secret", device="+sim:sim0")
    log.say("sd 0:0:0:0: I/O error", device="b8:0")
    assert errors_of(lab) == [("Xid 31", "Application", 4), ("Xid 94", "Hardware", 1), ("DriverError", "Unknown", 1)]
    assert (unhealthy(lab), error_changes(lab)) == ({}, [("SIM-0", "Xid 94")])
    assert "secret" not in lab.status().model_dump_json()


async def test_an_error_that_is_logged_just_before_a_pod_is_deleted_reaches_the_history(lab, log):
    log.log_xid(lab.rows()["SIM-0"], 79)
    lab.delete("train")
    (hold,) = lab.node.ledger.unrecorded
    assert [error.code for error in hold.assignment.errors] == ["Xid 79"]


async def test_an_error_that_is_read_after_the_history_has_the_hold_corrects_it(lab, log):
    end_pod(lab, "train", 0)
    (hold,) = lab.node.ledger.unrecorded
    history = with_holds(DeviceHistory(metadata=Metadata()), [hold.assignment])
    lab.agent.loop.tell(Recorded({hold.order: hold.assignment}))
    lab.refresh()

    log.xid("SIM-0", 43)
    (hold,) = lab.node.ledger.unrecorded
    (recorded,) = with_holds(history, [hold.assignment]).holds
    assert [error.code for error in recorded.errors] == ["Xid 43"]


async def test_errors_from_before_the_first_start_go_to_whoever_held_the_device_at_their_time(lab):
    await lab.apply(cards())
    lab.admit("first", CARD, ["SIM-0"], age=30)
    end_pod(lab, "first", 20)
    lab.admit("second", CARD, ["SIM-0"], age=10)
    records = []
    for sequence, (seconds_ago, xid) in enumerate([(35, 8), (25, 13), (19, 45), (15, 63), (5, 31)]):
        microseconds = int((time.monotonic() - seconds_ago) * 1e6)
        records.append(f"4,{sequence},{microseconds},-;NVRM: Xid (PCI:0000:00:00): {xid}, x\n DEVICE=+sim:sim0\n")
    lab.machine.at("/dev/kmsg").write_text("".join(records))
    await lab.restart()
    assert [code for code, _, _ in errors_of(lab, "first")] == ["Xid 13", "Xid 45"]
    assert [code for code, _, _ in errors_of(lab, "second")] == ["Xid 31"]


async def test_a_hold_that_becomes_known_after_its_error_still_gets_it(lab, log):
    log.xid("SIM-1", 31)
    lab.admit("late", CARD, ["SIM-1"], age=5)
    assert errors_of(lab, "late") == [("Xid 31", "Application", 1)]


@pytest.mark.parametrize("state", ["current", "behind the inventory", "lost"])
async def test_a_restart_neither_loses_nor_repeats_an_error(lab, log, state):
    row = lab.rows()["SIM-0"]
    log.xid("SIM-0", 31)
    earlier_state = convert.Encoder().encode(lab.node)
    log.xid("SIM-0", 31)
    log.xid("SIM-0", 48)
    lab.inventory["status"] = lab.status().to_json()
    await lab.stop()

    log.log_xid(row, 31)
    if state == "behind the inventory":
        file.save(lab.settings.state_dir, earlier_state)
    elif state == "lost":
        (lab.settings.state_dir / file.FILE_NAME).unlink()
    await lab.start()
    log.xid("SIM-0", 31)

    assert sorted(errors_of(lab)) == [("Xid 31", "Application", 4), ("Xid 48", "Hardware", 1)]
    assert (unhealthy(lab), error_changes(lab)) == ({"SIM-0": "XidError"}, [("SIM-0", "Xid 48")])
    binding = lab.bindings()["train"]
    assert (binding.kernel_log, len(binding.health_changes)) == ("Complete", 1)


async def test_a_pod_that_is_deleted_while_no_agent_runs_has_the_errors_of_that_time(lab, log):
    row = lab.rows()["SIM-0"]
    await lab.stop()
    log.log_xid(row, 79)
    del lab.pods["train"]
    await lab.start(api=False)
    assert lab.offered() == ["SIM-1", "SIM-2"]
    await lab.connect()
    (hold,) = lab.node.ledger.unrecorded
    assert ([error.code for error in hold.assignment.errors], hold.assignment.kernel_log) == (["Xid 79"], "Complete")


async def test_records_that_the_kernel_has_overwritten_make_the_hold_partial(lab, log):
    log.say("an ordinary line")
    await lab.stop()
    log.path.write_text(f"6,500,{time.monotonic_ns() // 1000},-;the oldest record that is left\n")
    await lab.start()
    assert lab.bindings()["train"].kernel_log == "Partial"


async def test_an_unreadable_log_is_a_failed_source_and_no_clean_bill_of_health(lab, log):
    log.path.unlink()
    log.path.mkdir()
    await lab.restart()
    lab.admit("later", CARD, ["SIM-1"])
    assert (source_of(lab).state, "Is a directory" in source_of(lab).message) == ("Failed", True)
    assert {pod: binding.kernel_log for pod, binding in lab.bindings().items()} == {"train": "Partial", "later": None}


@pytest.mark.parametrize(("flag", "state"), [(None, "Absent"), ("no-such-log", "Failed"), ("", None)])
async def test_only_a_log_that_was_asked_for_by_name_must_exist(lab, tmp_path, flag, state):
    lab.settings.kernel_log = flag and str(tmp_path / flag)
    await lab.restart()
    assert getattr(source_of(lab), "state", None) == state


async def test_the_log_says_nothing_of_a_device_that_is_only_a_plugin_s_id(lab, log):
    lab.register("example.com/opaque", ["slot-a"])
    lab.admit("blind", "example.com/opaque", ["slot-a"])
    assert lab.bindings()["blind"].kernel_log is None


async def test_a_hold_tells_when_its_device_vanished_and_came_back_without_any_log(lab):
    await lab.apply(cards())
    lab.admit("train", CARD, ["SIM-0"])
    lab.machine.at("/dev/sim0").unlink()
    await lab.rescan()
    lab.machine.touch("/dev/sim0")
    await lab.rescan()
    lab.finish("train")
    assert [change.health for change in lab.bindings()["train"].health_changes] == ["Removed", "Healthy"]


async def test_on_a_shared_device_each_tenant_learns_only_whether_the_process_was_its_own(lab, log):
    await lab.apply(cards(count=2))
    lab.admit("mine", CARD, ["SIM-1::0"])
    lab.admit("theirs", CARD, ["SIM-1::1"])
    container_id = "ab" * 32
    running = {"name": "main", "containerID": f"containerd://{container_id}", "state": {"running": {}}}
    lab.set_status("mine", phase="Running", containerStatuses=[running])
    proc = FakeProc(lab.machine.at("/proc"))
    proc.start(4242, cgroup=f"/k8s.io/{container_id}")
    proc.start(4243, cgroup=f"/kubepods/pod{POD_UID}/{'cd' * 32}")

    for xid, pid in ((31, 4242), (13, 4243), (43, 4244)):
        log.xid("SIM-1", xid, pid=pid)
    log.xid("SIM-0", 43, pid=4244)
    processes = {pod: [error.process for error in binding.errors] for pod, binding in lab.bindings().items()}
    assert processes == {
        "mine": ["Own", "Other", "Unknown"],
        "theirs": ["Other", "Other", "Unknown"],
        "train": ["PresumedOwn"],
    }
    events = [event.message for event in plan.build_events(BindingDigest(), lab.bindings()["theirs"])]
    assert "a process outside this pod" in events[0]
    assert "python" not in lab.status().model_dump_json() + "".join(events)


async def test_a_repeat_of_an_error_posts_no_second_event(lab, log):
    log.xid("SIM-0", 31)
    known = BindingDigest(error_keys=tuple(identify_error(error.to_json()) for error in lab.bindings()["train"].errors))
    log.xid("SIM-0", 31)
    log.xid("SIM-0", 13)
    (event,) = plan.build_events(known, lab.bindings()["train"])
    assert (event.reason, "Xid 13" in event.message, event.warning) == ("DeviceError", True, True)


async def test_a_hold_with_too_many_kinds_of_error_keeps_the_hardware_s_and_says_that_it_lacks_some(lab, log):
    for number in range(200, 200 + limits.ERRORS_PER_HOLD):
        log.log_xid(lab.rows()["SIM-0"], number)
    log.catch_up()
    log.xid("SIM-0", 79)
    assert (len(errors_of(lab)), errors_of(lab)[-1]) == (limits.ERRORS_PER_HOLD, ("Xid 79", "Hardware", 1))
    assert lab.bindings()["train"].kernel_log == "Partial"


async def test_an_error_that_needs_no_reset_clears_after_ten_quiet_minutes(lab, log, wait_minutes):
    log.xid("SIM-0", 79)
    log.xid("SIM-1", 119)
    await restart_with_inventory(lab)
    wait_minutes(9)
    assert list(unhealthy(lab)) == ["SIM-0", "SIM-1"]
    wait_minutes(11)
    assert list(unhealthy(lab)) == ["SIM-1"]
    assert [change.health for change in lab.bindings()["train"].health_changes] == ["Unhealthy", "Healthy"]


@pytest.mark.parametrize("remedy", ["reload the driver", "replug", "reboot"])
async def test_an_error_that_needs_a_reset_clears_with_a_remedy_and_is_a_new_change_if_it_returns(lab, log, remedy):
    log.xid("SIM-1", 119)
    if remedy == "reload the driver":
        log.reload_driver()
        log.catch_up()
    elif remedy == "replug":
        lab.machine.at("/dev/sim1").unlink()
        await lab.rescan()
        lab.machine.touch("/dev/sim1")
        await lab.rescan()
    else:
        status = lab.status()
        before_reboot = [change.replace(time=change.time - timedelta(minutes=1)) for change in status.changes]
        lab.inventory["status"] = status.replace(changes=before_reboot).to_json()
        await lab.stop()
        state_file = lab.settings.state_dir / file.FILE_NAME
        state = json.loads(state_file.read_text().replace(lab.node.seen.boot.id, "an earlier boot"))
        state["errors"]["changes"][0]["time"] = ago(60)
        state_file.write_text(json.dumps(state))
        log.path.write_text("")
        await lab.start()
    assert unhealthy(lab) == {}
    log.xid("SIM-1", 119)
    assert unhealthy(lab) == {"SIM-1": "XidError"}
    assert len(error_changes(lab)) == 2


async def test_a_gpu_is_healthy_again_once_the_damage_that_it_showed_is_gone(lab, gpus, wait_minutes):
    gpus.log.say("NVRM: Xid (PCI:0000:3b:00): 48, pid='<unknown>', name=<unknown>, An uncorrectable double bit error")
    wait_minutes(60)
    assert (unhealthy(lab), errors_of(lab)) == ({uuid(0): "XidError"}, [("Xid 48", "Hardware", 1)])
    gpus.change(0, remap_pending=1)
    await lab.restart()
    gpus.change(0, remap_pending=0, handle=LOST)
    await lab.restart()
    assert unhealthy(lab) == {uuid(0): "XidError"}
    gpus.change(0, handle=WORKS)
    await lab.restart()
    assert unhealthy(lab) == {}


async def test_an_old_xid_makes_a_gpu_unhealthy_only_if_it_still_shows_damage(lab, gpus, wait_minutes):
    rows = lab.rows()
    wait_minutes(60)
    await lab.stop()
    gpus.change(1, remap_pending=1)
    for number in (0, 1):
        gpus.log.log_xid(rows[uuid(number)], 48)
    await lab.start()
    assert (unhealthy(lab), len(error_changes(lab))) == ({uuid(1): "XidError"}, 2)


async def test_an_xid_reaches_the_mig_devices_that_it_concerns(lab, gpus):
    first, second = gpus.partition(1, [7, 9])
    await lab.restart()
    lab.register("nvidia.com/mig-1g.10gb", [first, second])
    lab.admit("first", "nvidia.com/mig-1g.10gb", [first])
    lab.admit("second", "nvidia.com/mig-1g.10gb", [second])
    gpus.log.say("NVRM: Xid (PCI:0000:3c:00 GPU-I:07 GPU-CI:00): 48, pid=7194, name=python, x")
    assert (list(unhealthy(lab)), errors_of(lab, "second")) == ([first], [])
    gpus.log.say("NVRM: GPU 0000:3c:00.0: GPU has fallen off the bus.")
    assert set(unhealthy(lab)) == {uuid(1), first, second}
    assert [(error.device, error.code) for error in lab.bindings()["second"].errors] == [(second, "Xid 79")]
    assert error_changes(lab) == [(first, "Xid 48"), (uuid(1), "Xid 79")]


async def test_without_nvml_an_xid_is_traced_through_a_driver_s_slice_or_the_logged_uuid(lab, log):
    driver = Driver(lab, NVIDIA)
    driver.publish(nvidia_gpu("gpu-0", 0))
    driver.start_pod("claimed", "gpu-0")
    lab.register(GPU, [uuid(5)])
    lab.admit("plugged", GPU, [uuid(5)])
    log.say(f"NVRM: GPU at PCI:0000:b3:00: {uuid(5)}")
    log.say(f"NVRM: Xid (PCI:{address(0).removesuffix('.0')}): 79, GPU has fallen off the bus.")
    log.say("NVRM: Xid (PCI:0000:b3:00): 74, NVLink: fatal error detected on link 0")
    assert errors_of(lab, "claimed") == [("Xid 79", "Hardware", 1)]
    assert errors_of(lab, "plugged") == [("Xid 74", "Hardware", 1)]
    assert lab.shown("claimed")[2] == lab.shown("plugged")[2] == "DeviceUnhealthy"


def test_the_xids_of_a_version_1_state_file_stay_in_effect(tmp_path):
    saved = json.loads(VERSION_1.read_text())
    gpu = saved["gpus"]["devices"][0]["row"]["id"]
    saved["gpus"]["xids"] = [{"gpu": gpu, "xid": 48, "at": format_time(now()), "boot": "this one", "showed": True}]
    (tmp_path / file.FILE_NAME).write_text(json.dumps(saved))
    (mark,) = file.load(tmp_path, NAME).errors.marks
    assert (mark.hardware_id, mark.message) == (gpu, "the driver reported Xid 48; reset the GPU")


async def test_a_storm_through_a_fifo_is_counted_in_few_steps_and_holds_up_nothing(lab, tmp_path, monkeypatch):
    fifo = tmp_path / "kmsg"
    os.mkfifo(fifo)
    descriptor = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
    lab.settings.kernel_log = str(fifo)
    await lab.restart()
    await lab.apply(cards())
    lab.admit("train", CARD, ["SIM-0"])
    monkeypatch.setattr(observer, "_GATHER_SECONDS", 0)
    monkeypatch.setattr(observer, "_SHORTEST_PAUSE_SECONDS", 5)
    following = asyncio.create_task(lab.observers.kernel_log.run())

    counts = set()
    for first_sequence in range(0, 10_000, 100):
        header = f"{time.monotonic_ns() // 1000},-;NVRM: Xid (PCI:0000:00:00)"
        sequences = range(first_sequence, first_sequence + 100)
        batch = "".join(f"4,{sequence},{header}: 13, x\n DEVICE=+sim:sim0\n" for sequence in sequences)
        assert os.write(descriptor, batch.encode()) == len(batch)
        async with asyncio.timeout(20):
            while select.select([descriptor], [], [], 0)[0]:  # noqa: ASYNC110 - a FIFO has no event for being empty
                await asyncio.sleep(0)
        if first_sequence == 5000:
            lab.admit("during", CARD, ["SIM-1"])
            assert lab.shown("during") == ("SIM-1", "Bound", None)
        lab.agent.loop.step()
        counts.update(error.count for error in lab.node.ledger.held[CARD, "SIM-0"].assignment.errors)
    lab.finish("train")
    following.cancel()
    await asyncio.gather(following, return_exceptions=True)
    os.close(descriptor)

    assert len(counts) <= 3
    assert errors_of(lab) == [("Xid 13", "Application", 10_000)]
    assert lab.bindings()["train"].kernel_log == "Complete"
