from datetime import UTC, datetime, timedelta

import pytest

from devledger.api.kinds import DeviceHistory
from devledger.api.status import Condition
from devledger.controller.inventories.liveness import AgentLiveness, Renewal
from devledger.controller.inventories.plan import build_status_patch, end_holds_of_lost_node, undo_node_loss
from devledger.history.buffer import with_holds
from tests.unit.placement.builders import hold
from tests.unit.reactions.builders import BROKEN, TWO, facts, failed, gpus

NOW = datetime(2026, 1, 1, tzinfo=UTC)
FAILED = failed("nvml")
INVALID = {"problems": [{"reason": "InvalidSpec", "field": "resources[0]", "message": "two get one ID"}]}
TOO_LARGE = {"problems": [{"reason": "StatusTooLarge", "message": "attributes are left out"}]}
WAS_SILENT = {"conditions": [{"type": "Ready", "status": "False", "reason": "AgentSilent"}]}


def concluded(node, now=NOW):
    return [Condition.model_validate(each) for each in build_status_patch(node, 4, now)["conditions"]]


@pytest.mark.parametrize(
    ("fields", "world", "ready", "as_expected"),
    [
        ({}, {}, "True Ready 3", "True AsExpected 3"),
        ({"sources": [{"name": "nvml", "state": "Absent"}]}, {}, "True Ready 3", "True AsExpected 3"),
        ({"problems": [{"reason": "DanglingLink", "message": ""}]}, {}, "True Ready 3", "True AsExpected 3"),
        ({"fingerprint": None}, {"silent": True}, "False WaitingForAgent 4", "Unknown WaitingForAgent 4"),
        (INVALID, {"silent": True}, "False AgentSilent 4", "Unknown AgentSilent 4"),
        ({}, {"node_exists": False, "silent": True}, "False NodeNotFound 4", "Unknown NodeNotFound 4"),
        (FAILED, {}, "False SourceFailed 3", "True AsExpected 3"),
        (FAILED | TWO | {"devices": []}, {}, "False SourceFailed 3", "Unknown SourceFailed 3"),
        (FAILED | INVALID, {}, "False InvalidSpec 3", "True AsExpected 3"),
        (TWO | {"devices": []}, {}, "True Ready 3", "False DevicesMissing 3"),
        (failed("state") | TWO | {"devices": gpus(1)}, {}, "False SourceFailed 3", "False DevicesMissing 3"),
        (TOO_LARGE | TWO, {}, "False StatusTooLarge 3", "True AsExpected 3"),
        ({}, {"write_error": "refused"}, "False StatusNotWritten 4", "Unknown StatusNotWritten 4"),
        ({"fingerprint": None}, {"write_error": ""}, "False StatusNotWritten 4", "Unknown StatusNotWritten 4"),
        ({}, {"write_error": "refused", "silent": True}, "False AgentSilent 4", "Unknown AgentSilent 4"),
        ({}, {"parse_error": "status.devices"}, "False StatusUnreadable 4", "Unknown StatusUnreadable 4"),
        (WAS_SILENT, {"silent": None}, "False AgentSilent 4", "Unknown AgentSilent 4"),
        (WAS_SILENT, {"silent": False}, "True Ready 3", "True AsExpected 3"),
    ],
)
def test_status_reason_and_generation_of_each_condition(fields, world, ready, as_expected):
    shown = [f"{each.status} {each.reason} {each.observed_generation}" for each in concluded(facts(world, **fields))]
    assert shown == [ready, as_expected]


@pytest.mark.parametrize(
    "devices",
    [
        gpus(changed={1: {"health": "Unhealthy"}}),
        gpus(changed={1: {"health": "Unknown"}}),
        gpus(changed={1: {"ignored": True}}),
        gpus(changed={1: {"model": "NVIDIA A100"}}),
        gpus(changed={1: {"parent": "SIM-0"}}),
        gpus(1) + gpus(1, resource="nvidia.com/gpu.shared"),
    ],
    ids=["unhealthy", "unknown", "ignored", "another model", "a MIG device", "one GPU in two resources"],
)
def test_what_does_not_count_as_an_expected_device(devices):
    assert concluded(facts(devices=devices, **TWO))[1].message == "1 of 2 expected *H100* devices are healthy"


def test_a_condition_keeps_its_time_until_its_status_changes():
    later, written = NOW + timedelta(hours=1), build_status_patch(facts(**TWO), 4, NOW)
    assert build_status_patch(facts(**TWO, **written), 4, later) == {}
    broken = concluded(facts(**TWO, **written, **INVALID), later)
    assert [each.last_transition_time for each in broken] == [later, NOW]
    assert broken[0].message == "resources[0]: two get one ID"


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"expected": "2/2"}, None),
        (TWO, "2/2"),
        (TWO | {"devices": gpus(changed={0: BROKEN | {"reason": "DeviceRemoved", "missingSince": NOW}})}, "1/2"),
        (TWO | {"devices": gpus() + gpus(resource="nvidia.com/gpu.shared", **BROKEN)}, "2/2"),
        ({"expect": [{"model": "*H100*", "count": 1}, {"model": "*A100*", "count": 1}]}, "1/2"),
        (TWO | FAILED, "?/2"),
    ],
    ids=["no expect", "whole", "vanished", "healthy in one resource", "a surplus hides no lack", "not known"],
)
def test_the_expected_column(fields, shown):
    assert build_status_patch(facts(**fields), 4, NOW)["expected"] == shown


HELD = [hold("SIM-0", pod="running"), hold("SIM-1", pod="done", endedAt="2026-01-01T01:00:00Z", outcome="Succeeded")]


@pytest.mark.parametrize(("renewed", "heard"), [(5, 5), (0, 1), (None, 1)])
def test_the_live_holds_of_a_lost_node_end_when_it_was_last_heard(renewed, heard):
    status = facts(assignments=HELD).status
    running, done = end_holds_of_lost_node(status, None if renewed is None else NOW + timedelta(hours=renewed))
    assert (running.outcome, running.end_estimated, running.ended_at) == (
        "NodeLost",
        True,
        NOW + timedelta(hours=heard),
    )
    assert done == status.assignments[1]


@pytest.mark.parametrize(("reported", "left"), [(HELD, {"done"}), ([], {"done", "running"})])
def test_a_node_that_returns_takes_back_only_the_holds_that_still_run(reported, left):
    lost = with_holds(
        DeviceHistory(metadata={}, node_gone_at=NOW), end_holds_of_lost_node(facts(assignments=HELD).status, NOW)
    )
    history = undo_node_loss(lost, facts(assignments=reported).status)
    assert ({each.pod for each in history.holds}, history.count, history.node_gone_at) == (left, len(left), None)


def verdicts(renewals, skew=0, outage_at=None):
    """One look a minute. Each renewal is the minute of the Lease's last, by a clock that is `skew` minutes off."""
    liveness, seen = AgentLiveness(), ""
    for minute, renewed in enumerate(renewals):
        leases = {} if renewed is None else {"a": Renewal(NOW + timedelta(minutes=renewed + skew))}
        if minute == outage_at:
            liveness.record_outage(minute * 60)
        liveness.observe_all(["a"], leases, NOW + timedelta(minutes=minute), minute * 60)
        seen += {True: "S", False: ".", None: "?"}[liveness.is_silent("a")]
    return seen


@pytest.mark.parametrize(
    ("renewals", "options", "seen"),
    [
        (range(6), {}, "......"),
        ([0, 0, 0, 0, 0, 5], {}, "....S."),
        ([None] * 5, {}, "????S"),
        ([-60] * 5, {}, "????S"),
        (range(6), {"skew": -60}, "?....."),
        ([0] * 5, {"skew": 60}, "....S"),
        ([0] * 8, {"outage_at": 3}, "....???S"),
        ([0, 1, None, None, None, None], {}, ".....S"),
    ],
    ids=[
        "alive",
        "three missed",
        "no Lease",
        "an old Lease",
        "a slow clock",
        "a fast clock",
        "after an outage",
        "a deleted Lease",
    ],
)
def test_an_agent_is_silent_only_by_the_operators_own_observation(renewals, options, seen):
    assert verdicts(renewals, **options) == seen
