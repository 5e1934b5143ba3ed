"""The verdict of one reading on one holder, and the sum of many readings."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api.activity import DeviceActivity
from devledger.devices.use import Access, DeviceProcess, DeviceUse, Method
from devledger.ledger.activity.intervals import DeviceUsers, Interval, Verdict
from devledger.ledger.activity.tally import Tally
from devledger.ledger.attribution import Attributor
from devledger.ledger.holds import ResolvedId
from devledger.ledger.observations import NodePods
from tests.unit.ledger.builders import at, found, hold, resource

WORKED, QUIET, MAYBE, UNMEASURED = Verdict.WORKED, Verdict.QUIET, Verdict.MAY_HAVE_WORKED, Verdict.UNMEASURED
IDLE_AFTER = 1800
GPU = found(resource())[0]
ALONE, SHARED = ["own"], ["own", "neighbour"]


def process(pod, busy_seconds, access=Access.CONTEXT):
    return DeviceProcess(hash(pod), 1, "python", pod, None, access, 512, busy_seconds)


def use(*processes, busy_seconds=5, **fields):
    return replace(DeviceUse(Method.NVML, processes, 0, 20, busy_seconds, memory_mib=512, energy_joules=9), **fields)


def describe(holders, reading, previous=None, *, held_for=1000, pods_are_current=True):
    holds = [replace(hold(name), resolved=(ResolvedId("A", GPU),)) for name in holders]
    users = DeviceUsers(GPU, reading, previous, Attributor(holds, NodePods(listed=True, current=pods_are_current)))
    users.holder_uids.update(holders)
    return users.describe_interval("own", held_for)


VERDICTS = {
    "its process works": (SHARED, use(process("own", 1)), WORKED),
    "the device rests": (ALONE, use(process("own", None), busy_seconds=0), QUIET),
    "a neighbour works": (SHARED, use(process("own", 0), process("neighbour", 5)), QUIET),
    "a neighbour works, and it has no process": (SHARED, use(process("neighbour", 5)), QUIET),
    "a process of the host works": (ALONE, use(process("own", 0), process(None, 5)), QUIET),
    "a process came and went on its own device": (ALONE, use(unattributed_work=True), WORKED),
    "a process came and went on a shared device": (SHARED, use(unattributed_work=True), MAYBE),
    "only the device's work is known": (ALONE, use(process("own", None)), WORKED),
    "that, beside a monitor": (ALONE, use(process("own", None), process(None, None, Access.OPEN)), WORKED),
    "that, beside a stranger": (ALONE, use(process("own", None), process(None, None)), MAYBE),
    "that, beside a neighbour": (SHARED, use(process("own", None), process("neighbour", None)), MAYBE),
    "the processes are not known": (SHARED, use(processes=None), MAYBE),
    "the MPS server works for it": (ALONE, use(process("own", 0, Access.MPS_CLIENT), process(None, 5)), WORKED),
    "the MPS server works for somebody": (SHARED, use(process("own", 0, Access.MPS_CLIENT), process(None, 5)), MAYBE),
    "MIG has no utilization": (ALONE, use(process("own", None), busy_seconds=None), UNMEASURED),
    "it is the first reading": (ALONE, use(process("own", None), busy_seconds=None, seconds=None), UNMEASURED),
    "the reading has failed": (ALONE, DeviceUse(Method.NVML, failure="it hung"), UNMEASURED),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_a_holder_is_quiet_only_where_the_reading_shows_that_it_did_no_work(case):
    holders, reading, verdict = VERDICTS[case]
    assert describe(holders, reading).verdict is verdict


@pytest.mark.parametrize(("owner", "verdict"), [("neighbour", UNMEASURED), ("own", MAYBE)])
def test_the_last_work_of_a_neighbours_process_does_not_end_an_idle_period(owner, verdict):
    assert describe(SHARED, use(unattributed_work=True), previous=use(process(owner, 5))).verdict is verdict


def test_a_process_that_cannot_be_placed_during_an_outage_may_be_the_holders():
    unplaced = replace(process(None, 5), container_id="restarted")
    assert describe(ALONE, use(unplaced), pods_are_current=False)[:4] == (MAYBE, 20, None, None)


def test_a_new_hold_gets_neither_the_time_nor_the_energy_from_before_its_start():
    assert describe(ALONE, use(process("own", 1)), held_for=4) == Interval(WORKED, 4, 1, 512, None)


def test_a_working_stranger_has_a_part_in_the_energy_and_a_resting_one_has_none():
    assert [describe(ALONE, use(process(None, seconds))).is_shared for seconds in (5, 0)] == [True, False]


def add_up(intervals):
    """Yields the tally after each interval."""
    tally, seconds = Tally(), 0
    for interval in intervals:
        seconds += interval.seconds
        tally = tally.add(interval, at(seconds), seconds, IDLE_AFTER)
        yield tally


@settings(max_examples=20)
@given(phase=st.floats(0, 60), periods=st.lists(st.floats(15, 25), min_size=1, max_size=5), shared=st.booleans())
def test_a_pod_that_works_for_five_seconds_in_every_minute_is_never_idle(phase, periods, shared):
    """On a shared GPU its work is done by short-lived processes, which no reading finds."""

    def count_work_until(second):
        minutes, rest = divmod(second + phase, 60)
        return 5 * minutes + min(rest, 5)

    intervals, start = [], 0
    while start < IDLE_AFTER + 300:
        seconds = periods[len(intervals) % len(periods)]
        busy_seconds = count_work_until(start + seconds) - count_work_until(start)
        processes = () if shared else (process("own", busy_seconds),)
        reading = use(*processes, busy_seconds=busy_seconds, seconds=seconds, unattributed_work=shared)
        intervals.append(describe(SHARED if shared else ALONE, reading))
        start += seconds
    assert not any(tally.total_idle_seconds for tally in add_up(intervals))


@given(st.lists(st.tuples(st.sampled_from([WORKED, QUIET, UNMEASURED]), st.integers(1, 2000)), max_size=12))
def test_all_measured_time_is_either_active_or_idle_and_no_other_time_is(steps):
    steps = [(WORKED, 1), *steps]
    *_, tally = add_up(Interval(verdict, seconds) for verdict, seconds in steps)
    stretches = []
    for verdict, seconds in steps:
        if verdict is WORKED:
            stretches.append(0)
        elif verdict is QUIET:
            stretches[-1] += seconds

    summary = tally.summarise("A", sum(seconds for _, seconds in steps))
    assert summary.idle_seconds == sum(seconds for seconds in stretches if seconds >= IDLE_AFTER)
    measured_seconds = sum(seconds for verdict, seconds in steps if verdict is not UNMEASURED)
    assert summary.active_seconds + summary.idle_seconds == measured_seconds


SUMMARIES = {
    "a short hold without any work": ([Interval(QUIET, 580, 0, 0)], {"active": 0, "idle": 580, "peak": 0}),
    "a glimpse of a long hold": ([Interval(QUIET, 20, energy_joules=3600)], None),
    "work between two readings": ([Interval(WORKED, 600, 5, 0)], {"active": 600, "idle": 0}),
    "a MIG device": ([Interval(UNMEASURED, 600, memory_mib=900)], {"peak": 900}),
    "work that may be a neighbour's": ([Interval(QUIET, 300), Interval(MAYBE, 300)], None),
    "a meter that covers the hold": ([Interval(UNMEASURED, 560, energy_joules=9000)], {"energy": 2.5}),
}


@pytest.mark.parametrize("case", SUMMARIES)
def test_the_summary_of_a_ten_minute_hold_lacks_what_was_not_measured(case):
    intervals, figures = SUMMARIES[case]
    *_, tally = add_up(intervals)
    expected = figures and DeviceActivity(
        device="A",
        active_seconds=figures.get("active"),
        idle_seconds=figures.get("idle"),
        peak_memory_mib=figures.get("peak"),
        energy_wh=figures.get("energy"),
    )
    assert tally.summarise("A", 600) == expected
