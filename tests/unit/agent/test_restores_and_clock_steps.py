"""The holds of a pod that comes back from a backup of etcd, that outlives a clock step, or that no agent has seen."""

from datetime import timedelta

import pytest

from devledger.agent import loop
from devledger.agent.observers import clock
from devledger.api.model import now
from devledger.history.merge import build_records
from devledger.ledger.observations import Published, Recorded
from tests.unit.agent.lab import CARD, NAME, ago, cards, pod_json, sticks

HOUR = 3600


@pytest.fixture
def time_passes(monkeypatch):
    """Moves the agent's wall clock. With `is_step`, the time since the boot stays as it is."""
    shifts = {"wall": 0, "boot": 0}
    real_boot_time = clock._read_boot_time
    monkeypatch.setattr(loop, "now", lambda: now() + timedelta(seconds=shifts["wall"]))
    monkeypatch.setattr(clock, "_read_boot_time", lambda: real_boot_time() + shifts["boot"])

    def move(seconds, *, is_step=False):
        shifts["wall"] += seconds
        if is_step:
            shifts["boot"] += seconds

    return move


async def test_a_usb_serial_that_was_shared_stays_so_after_a_restart(lab):
    lab.machine.plug("1-1", serial="A10KZP45")
    lab.machine.plug("1-2", serial="A10KZP45", interfaces=[["ttyUSB1"]])
    await lab.apply(sticks())
    lab.machine.unplug("1-1")
    lab.machine.unplug("1-2")
    await lab.restart()
    await lab.stop()
    lab.machine.plug("1-2", serial="A10KZP45")
    await lab.start()
    assert [device.row.id for device in lab.node.seen.survey.devices] == ["usb-10c4-ea60-port-1-2"]


def record_and_publish(lab):
    lab.agent.loop.tell(Recorded({hold.order: hold.assignment for hold in lab.node.ledger.unrecorded}))
    lab.agent.loop.tell(Published())
    lab.refresh()


@pytest.mark.parametrize("device", ["SIM-1", "SIM-2"])
@pytest.mark.parametrize("first_run_is_recorded", ["before", "after", "never"])
async def test_a_deleted_pod_that_comes_back_starts_with_a_hold_of_its_own(
    lab, time_passes, device, first_run_is_recorded
):
    await lab.apply(cards())
    lab.admit("pod", CARD, ["SIM-1"], age=60)
    backup = lab.pods["pod"]
    lab.delete("pod")
    [first_run] = lab.status().assignments
    if first_run_is_recorded == "before":
        record_and_publish(lab)

    time_passes(HOUR)
    lab.admit("pod", CARD, [device], startTime=backup["status"]["startTime"])
    if first_run_is_recorded == "after":
        record_and_publish(lab)

    await lab.allocator.check(CARD, [device])
    assert lab.bindings()["pod"].phase == "Bound"
    [record] = build_records(NAME, [first_run, *lab.status().assignments])
    first_use, second_use = record.uses
    assert (first_use.id, second_use.id, second_use.ended_at) == ("SIM-1", device, None)
    assert second_use.started_at - first_use.ended_at >= timedelta(seconds=HOUR)


@pytest.mark.parametrize("keep_state", [True, False])
async def test_both_runs_of_a_pod_survive_a_restart_of_the_agent(lab, time_passes, keep_state):
    await lab.apply(cards())
    lab.admit("pod", CARD, ["SIM-1"], age=60)
    backup = lab.pods["pod"]
    lab.delete("pod")
    time_passes(HOUR)
    lab.put(backup)
    lab.refresh()
    shown = lab.status()
    assert [bool(assignment.ended_at) for assignment in shown.assignments] == [True, False]

    lab.inventory["status"] = shown.to_json()
    time_passes(HOUR)
    await lab.restart(keep_state=keep_state)
    times = [(assignment.started_at, assignment.ended_at) for assignment in lab.status().assignments]
    assert times == [(assignment.started_at, assignment.ended_at) for assignment in shown.assignments]


@pytest.mark.parametrize("step_seconds", [1800, -1800])
@pytest.mark.parametrize("agent_restarts", [False, True])
async def test_a_hold_keeps_its_true_duration_when_the_clock_is_set(lab, time_passes, step_seconds, agent_restarts):
    await lab.apply(cards())
    lab.admit("pod", CARD, ["SIM-1"], age=9)
    time_passes(step_seconds, is_step=True)
    lab.refresh()
    assert lab.status().assignments[0].start_estimated
    if agent_restarts:
        await lab.restart()

    lab.finish("pod")
    [assignment] = lab.status().assignments
    assert 9 <= (assignment.ended_at - assignment.started_at).total_seconds() < 60
    assert assignment.end_estimated


async def test_a_hold_that_began_before_the_clock_had_a_date_ends_in_the_present_and_is_marked(lab, time_passes):
    await lab.apply(cards())
    lab.admit("pod", CARD, ["SIM-1"])
    time_passes(1000 * 24 * HOUR, is_step=True)
    lab.finish("pod")
    [assignment] = lab.status().assignments
    assert assignment.ended_at > now() + timedelta(days=999)
    assert (assignment.start_estimated, assignment.end_estimated) == (True, True)


async def test_a_hold_that_begins_after_the_step_is_exact(lab, time_passes):
    await lab.apply(cards())
    time_passes(1800, is_step=True)
    lab.admit("pod", CARD, ["SIM-1"], age=-1800)
    lab.finish("pod")
    [assignment] = lab.status().assignments
    assert (assignment.start_estimated, assignment.end_estimated) == (False, False)


@pytest.mark.parametrize("step_seconds", [1800, -1800])
async def test_a_hold_keeps_its_true_duration_when_the_clock_is_set_between_two_agents(lab, time_passes, step_seconds):
    await lab.apply(cards())
    lab.admit("pod", CARD, ["SIM-1"], age=9)
    await lab.stop()
    time_passes(step_seconds, is_step=True)
    await lab.start()
    await lab.restart()
    lab.finish("pod")
    [assignment] = lab.status().assignments
    assert 9 <= (assignment.ended_at - assignment.started_at).total_seconds() < 60
    assert (assignment.start_estimated, assignment.end_estimated) == (True, True)


async def test_a_reboot_is_no_clock_step(lab, time_passes, monkeypatch):
    await lab.apply(cards())
    lab.admit("pod", CARD, ["SIM-1"])
    await lab.stop()
    monkeypatch.setattr(clock, "_read_boot_id", lambda: "the next boot")
    time_passes(1800, is_step=True)
    await lab.start()
    lab.finish("pod")
    [assignment] = lab.status().assignments
    assert (assignment.ended_at - assignment.started_at).total_seconds() >= 1800
    assert (assignment.start_estimated, assignment.end_estimated) == (False, False)


async def test_an_end_before_the_start_is_marked(lab, time_passes, monkeypatch):
    await lab.apply(cards())
    lab.admit("pod", CARD, ["SIM-1"])
    await lab.stop()
    monkeypatch.setattr(clock, "_read_boot_id", lambda: "the next boot")
    time_passes(-1800, is_step=True)
    await lab.start()
    lab.finish("pod")
    [assignment] = lab.status().assignments
    assert (assignment.ended_at, assignment.end_estimated) == (assignment.started_at, True)


def run_unseen(lab, name, resource, count, *, age=0, has_run=True):
    """A pod starts and ends while the agent is down, and the kubelet's checkpoint has dropped it by now."""
    status = {"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": ago(-HOUR)}}}
    if has_run:
        status["containerID"] = "containerd://1"
    lab.pods[name] = pod_json(name, {"main": {resource: count}}, phase="Succeeded", age=age, containerStatuses=[status])


@pytest.mark.parametrize(
    ("resource", "ids", "share"),
    [("example.com/fpga", ["a", "b", "c"], 2), ("example.com/gpu-memory", [f"unit-{n}" for n in range(8)], 1)],
)
async def test_a_pod_whose_devices_the_kubelet_has_forgotten_is_billed_as_unknown_once(
    lab, time_passes, resource, ids, share
):
    await lab.rescan()
    lab.register(resource, ids)
    await lab.stop()
    run_unseen(lab, "unseen", resource, 2)
    run_unseen(lab, "refused", resource, 2, has_run=False)
    run_unseen(lab, "before-the-install", resource, 2, age=HOUR)
    run_unseen(lab, "no-device", "example.com/licence", 2)
    time_passes(2 * HOUR)

    for _ in range(2):
        await lab.start()
        [record] = build_records(NAME, lab.status().assignments)
        [use] = record.uses
        assert (record.pod, record.outcome) == ("unseen", "Succeeded")
        assert (use.id, use.share, use.estimated) == ("unknown", share, True)
        assert abs((use.ended_at - use.started_at).total_seconds() - HOUR) <= 1
        assert "unknown" not in lab.rows()
        await lab.stop()
