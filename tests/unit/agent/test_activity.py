"""What holders do with their devices, as an agent adds it up from readings that the tests make up."""

from dataclasses import replace
from datetime import timedelta

import pytest

from devledger.agent import activity_metrics, loop
from devledger.agent.observers import clock
from devledger.agent.observers.node import Observers
from devledger.agent.publisher import find_changed_fields
from devledger.agent.state import convert, file
from devledger.api import limits
from devledger.api.model import format_time, now
from devledger.api.status import ChangeType, drop_transient
from devledger.devices.use import Access, DeviceProcess, DeviceUse, Method, UseReading
from devledger.ledger.observations import Moment
from tests.unit.agent.lab import CARD, cards, pod_json
from tests.unit.kubelet import checkpoints

MINUTE, HOUR, WEEK = 60, 3600, 7 * 86400
WATTS = 100


class Readings:
    """Gives the lab's agent its readings, and moves its clocks."""

    def __init__(self, lab, monkeypatch):
        self.lab = lab
        self.start = now() + timedelta(seconds=1)
        self.seconds = 0
        self.clock_step = 0
        self.latest = None
        observe = Observers.observe
        real_boot_time = clock._read_boot_time

        def observe_with_reading(observers, previous):
            seen = observe(observers, previous)
            return seen and replace(seen, device_use=self.latest)

        monkeypatch.setattr(Observers, "observe", observe_with_reading)
        monkeypatch.setattr(loop, "Moment", lambda *_: Moment(self.now, self.seconds))
        monkeypatch.setattr(clock, "_read_boot_time", lambda: real_boot_time() + self.clock_step)

    @property
    def now(self):
        return self.at(self.seconds + self.clock_step)

    def at(self, seconds):
        return self.start + timedelta(seconds=seconds)

    def read(self, seconds, working=(), *, failing=False):
        """Each holder has a process with 1 GiB on its cards. Those of `working`, a pod and a card, have worked."""
        self.seconds += seconds
        processes_by_hardware = {}
        for hold in self.lab.node.ledger.live.values():
            for held in hold.resolved:
                busy_seconds = seconds / 2 if (hold.assignment.pod, held.device.row.id) in working else 0
                process = DeviceProcess(hold.order, 1, "python", hold.assignment.pod_uid, None, Access.CONTEXT, 1024)
                processes = processes_by_hardware.setdefault(held.device.hardware, [])
                processes.append(replace(process, busy_seconds=busy_seconds))

        uses = {}
        for hardware, processes in processes_by_hardware.items():
            busy_seconds = max(process.busy_seconds for process in processes)
            use = DeviceUse(Method.NVML, tuple(processes), 0, seconds, busy_seconds, False, 2048, WATTS * seconds)
            uses[hardware] = DeviceUse(Method.NVML, failure="it hung") if failing else use
        self.latest = UseReading(self.latest.sequence + 1 if self.latest else 1, self.now, self.seconds, uses)
        self.lab.refresh()
        self.lab.status()  # The change log sees every snapshot.

    def publish(self):
        self.lab.put_inventory(**self.lab.status().to_json())

    async def restart(self, down_for, *, keep_state=True):
        self.publish()
        await self.lab.stop()
        self.seconds += down_for
        self.latest = None
        if not keep_state:
            (self.lab.settings.state_dir / file.FILE_NAME).unlink()
        await self.lab.start()

    def idle_since(self, pod):
        return self.lab.bindings()[pod].idle_since

    def notices(self):
        return [change for change in self.lab.status().changes if change.type is ChangeType.IDLE]


@pytest.fixture
async def readings(lab, monkeypatch):
    made = Readings(lab, monkeypatch)
    await lab.apply(cards())
    made.publish()
    return made


@pytest.fixture
def notebook(lab, readings):
    """A pod that has worked on SIM-0 for an hour."""
    lab.admit("notebook", CARD, ["SIM-0"])
    readings.read(HOUR, [("notebook", "SIM-0")])


def totals(binding):
    return binding.active_seconds, binding.idle_seconds, binding.peak_memory_mib, binding.energy_wh


async def test_a_holder_is_idle_since_its_last_work_and_keeps_its_totals_when_it_ends(lab, readings, notebook):
    readings.read(29 * MINUTE)
    assert readings.idle_since("notebook") is None
    readings.read(MINUTE)
    assert readings.idle_since("notebook") == readings.at(HOUR)
    readings.read(90 * MINUTE)
    readings.read(HOUR, [("notebook", "SIM-0")])
    binding = lab.bindings()["notebook"]
    assert (binding.idle_since, binding.activity[0].idle_seconds) == (None, 2 * HOUR)

    readings.read(10 * MINUTE)
    lab.finish("notebook")
    assert totals(lab.bindings()["notebook"]) == (2 * HOUR + 10 * MINUTE, 2 * HOUR, 1024, 416.667)
    assert lab.node.ledger.unrecorded[0].assignment.activity == lab.bindings()["notebook"].activity
    assert lab.node.activity.by_order == {}


@pytest.mark.parametrize("working", [(), [("notebook", "SIM-0")]])
async def test_nothing_is_written_and_the_holds_stay_the_same_objects_without_a_transition(
    lab, readings, notebook, working
):
    readings.read(HOUR, working)
    published, ledger = lab.status(), lab.node.ledger
    saved_parts = [convert.get_stored_parts(lab.node)]
    for _ in range(60):
        readings.read(20, working)
        assert lab.node.ledger.live is ledger.live
        assert find_changed_fields(published, lab.status()) == set()
        if convert.get_stored_parts(lab.node) != saved_parts[-1]:
            saved_parts.append(convert.get_stored_parts(lab.node))
    assert len(saved_parts) == 1 + 4  # The totals are saved every five minutes.


async def test_one_unused_card_is_named_but_does_not_make_the_pod_idle(lab, readings):
    lab.admit("train", CARD, ["SIM-0", "SIM-1", "SIM-2"])
    readings.read(HOUR, [("train", "SIM-0")])
    binding = lab.bindings()["train"]
    assert (binding.idle_since, [entry.device for entry in binding.activity]) == (None, ["SIM-1", "SIM-2"])
    (notice,) = readings.notices()
    since = format_time(readings.at(0))
    assert notice.message == f"default/train has done no work on SIM-1, SIM-2 (2 of its 3 devices) since {since}"

    readings.read(HOUR)
    assert readings.idle_since("train") == readings.at(HOUR)
    assert [notice.hold.devices for notice in readings.notices()] == [["SIM-1", "SIM-2"], ["SIM-0"]]


async def test_pods_that_share_a_card_are_judged_apart_and_get_no_energy(lab, readings):
    await lab.apply(cards(count=2))
    first_id, second_id, *_ = lab.offered()
    lab.admit("busy", CARD, [first_id])
    lab.admit("lazy", CARD, [second_id])
    readings.read(HOUR, [("busy", "SIM-0")])
    assert (readings.idle_since("busy"), readings.idle_since("lazy")) == (None, readings.at(0))
    lab.finish("busy")
    lab.finish("lazy")
    assert totals(lab.bindings()["busy"]) == (HOUR, 0, 1024, None)
    assert totals(lab.bindings()["lazy"]) == (0, HOUR, 1024, None)


async def test_a_hold_that_was_never_measured_has_no_figures(lab, readings):
    lab.admit("job", CARD, ["SIM-0"])
    readings.read(HOUR, failing=True)
    lab.finish("job")
    binding = lab.bindings()["job"]
    assert (binding.activity, totals(binding)) == ([], (None, None, None, None))


@pytest.mark.parametrize("owner", ["blocker", "test"])
async def test_a_pod_that_blocks_or_tests_a_device_is_never_idle(lab, readings, monkeypatch, owner):
    monkeypatch.setattr(f"devledger.ledger.holds.Hold.is_{owner}", True)
    lab.admit("pod", CARD, ["SIM-0"])
    readings.read(HOUR)
    assert (lab.node.activity.by_order, readings.notices()) == ({}, [])


async def test_a_restart_keeps_a_week_of_idleness_and_writes_nothing(lab, readings, notebook):
    readings.read(HOUR)
    readings.read(WEEK)
    published = lab.status()
    await readings.restart(down_for=MINUTE)
    readings.read(MINUTE)
    assert find_changed_fields(published, lab.status()) == {"observed_generation"}  # The lab counts each restart.
    assert len(readings.notices()) == 1

    lab.finish("notebook")
    assert totals(lab.bindings()["notebook"])[:3] == (HOUR, WEEK + HOUR + MINUTE, 1024)


async def test_the_inventory_restores_the_idleness_of_an_agent_that_has_lost_its_state(lab, readings, notebook):
    readings.read(HOUR)
    readings.read(WEEK)
    silent = {"type": "Ready", "status": "False", "reason": "AgentSilent"}
    lab.put_inventory(conditions=[silent | {"lastTransitionTime": format_time(readings.now)}])
    await readings.restart(down_for=5 * HOUR, keep_state=False)
    readings.read(MINUTE)
    assert (readings.idle_since("notebook"), len(readings.notices())) == (readings.at(HOUR), 1)

    lab.finish("notebook")
    assert totals(lab.bindings()["notebook"]) == (HOUR, WEEK + HOUR + MINUTE, 1024, None)


async def test_the_inventory_overrules_a_state_file_that_missed_the_end_of_an_idle_period(lab, readings, notebook):
    readings.read(HOUR)
    outdated = convert.Encoder().encode(lab.node)
    readings.read(MINUTE)
    readings.read(MINUTE, [("notebook", "SIM-0")])
    readings.publish()
    await lab.stop()
    file.save(lab.settings.state_dir, outdated)
    readings.latest = None
    await lab.start()
    binding = lab.bindings()["notebook"]
    assert (binding.idle_since, binding.activity[0].idle_seconds) == (None, HOUR + MINUTE)


async def test_a_pod_that_ends_while_no_agent_runs_gets_its_summary(lab, readings, notebook):
    readings.read(HOUR)
    lab.pods["notebook"]["status"]["phase"] = "Succeeded"
    await readings.restart(down_for=MINUTE)
    (entry,) = lab.bindings()["notebook"].activity
    assert (entry.active_seconds, entry.idle_seconds, entry.counted_until) == (HOUR, HOUR, None)


async def test_a_long_outage_is_taken_off_the_idle_time_of_a_running_hold(lab, readings, notebook):
    readings.read(HOUR)
    await readings.restart(down_for=WEEK)
    readings.read(MINUTE)
    (entry,) = lab.bindings()["notebook"].activity
    assert entry.idle_since == readings.at(HOUR)
    assert entry.idle_seconds + (readings.now - entry.counted_until).total_seconds() == HOUR + MINUTE


async def test_idleness_is_not_claimed_while_readings_fail_and_comes_back_without_a_second_notice(
    lab, readings, notebook
):
    readings.read(HOUR)
    readings.read(9 * MINUTE, failing=True)
    assert readings.idle_since("notebook") == readings.at(HOUR)
    readings.read(2 * MINUTE, failing=True)
    assert readings.idle_since("notebook") is None

    await readings.restart(down_for=MINUTE)
    lab.status()
    readings.read(MINUTE)
    assert (readings.idle_since("notebook"), len(readings.notices())) == (readings.at(HOUR), 1)
    assert lab.bindings()["notebook"].activity[0].idle_seconds == HOUR + MINUTE


async def test_idleness_expires_under_an_agent_that_no_longer_reads_the_devices(lab, readings, notebook):
    readings.read(HOUR)
    await readings.restart(down_for=MINUTE)
    assert lab.node.settling
    readings.seconds += 11 * MINUTE
    lab.refresh()
    assert (readings.idle_since("notebook"), lab.node.settling) == (None, False)


@pytest.mark.parametrize("step", [-3 * HOUR, 3 * HOUR])
async def test_setting_the_clock_changes_no_duration_and_raises_no_notice(lab, readings, notebook, step):
    readings.read(20 * MINUTE)
    readings.clock_step += step
    readings.read(5 * MINUTE)
    assert readings.idle_since("notebook") is None
    readings.read(5 * MINUTE)
    assert readings.now - readings.idle_since("notebook") == timedelta(minutes=30)

    readings.clock_step += step
    readings.read(30 * MINUTE)
    assert readings.now - readings.idle_since("notebook") == timedelta(hours=1)
    assert len(readings.notices()) == 1
    lab.finish("notebook")
    (entry,) = lab.bindings()["notebook"].activity
    assert (entry.active_seconds, entry.idle_seconds, entry.idle_since) == (HOUR, HOUR, readings.at(HOUR))


async def test_a_notice_names_the_pod_with_its_owner_and_labels(lab, readings):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": "1", "controller": True}
    pod = pod_json("train-y8", {"main": {CARD: 1}})
    pod["metadata"] |= {"ownerReferences": [owner], "labels": {"app": "bert", "secret": "x"}}
    lab.put(pod)
    lab.entries.append(checkpoints.entry(pod["metadata"]["uid"], CARD, ["SIM-1"]))
    lab.refresh()
    readings.read(HOUR)
    (notice,) = readings.notices()
    assert notice.message.startswith("default/train-y8 (Job/train, app=bert) has done no work on SIM-1 since ")
    assert (notice.hold.owner, notice.hold.labels, notice.holders) == (
        "Job/train",
        {"app": "bert"},
        ["default/train-y8"],
    )


async def test_notices_take_no_room_from_hardware_changes(lab, readings, notebook):
    lab.machine.touch("/dev/sim3")
    await lab.rescan()
    period_count = 2 * limits.CHANGES
    for _ in range(period_count):
        readings.read(HOUR)
        readings.read(MINUTE, [("notebook", "SIM-0")])
    assert len(readings.notices()) == period_count  # The operator has handled none of them yet.

    lab.put_inventory(handledSequence=1 + period_count)
    lab.machine.touch("/dev/sim4")
    await lab.rescan()
    changes = lab.status().changes
    first, second = drop_transient(changes)
    assert (first.device, second.device, second.previous_sequence) == ("SIM-3", "SIM-4", first.sequence)
    assert len(readings.notices()) == limits.TRANSIENT_CHANGES
    lab.agent.history.queue_published_changes(changes)
    assert lab.agent.history._queued_changes == [first, second]


async def test_metrics_have_the_live_values_and_no_series_for_what_was_not_measured(lab, readings, notebook):
    def collect():
        values = {}
        for family in activity_metrics.collect(lab.node, readings.now):
            values |= {sample.name.removeprefix("devledger_"): sample.value for sample in family.samples}
        return values

    readings.read(2 * HOUR)
    totals_so_far = {
        "binding_busy_seconds_total": HOUR / 2,
        "binding_active_seconds_total": HOUR,
        "binding_idle_seconds_total": 2 * HOUR,
        "binding_energy_joules_total": 3 * HOUR * WATTS,
    }
    assert collect() == totals_so_far | {
        "binding_idle_duration_seconds": 2 * HOUR,
        "binding_memory_used_bytes": 2**30,
        "device_utilization_ratio": 0,
        "device_power_watts": WATTS,
        "device_memory_used_bytes": 2**31,
    }
    readings.read(HOUR, failing=True)
    assert collect() == totals_so_far
