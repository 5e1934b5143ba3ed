from datetime import UTC, datetime, timedelta

import pytest

from devledger.api.status import InventoryStatus
from devledger.controller.conditions import blindness, conditions, wants_taint
from devledger.controller.disruptions import budget_of
from devledger.controller.silence import Renewal, Silence
from tests.unit.placement.builders import GPU, cards

NOW = datetime(2026, 1, 1, tzinfo=UTC)
FAILED = {"sources": [{"name": "nvml", "state": "Failed", "message": "version mismatch"}]}
INVALID = {"problems": [{"reason": "InvalidSpec", "field": "resources[0]", "message": "two get one ID"}]}
TWO = {"expect": [{"model": "*H100*", "count": 2}]}


def gpus(count=2, **fields):
    return cards(count, **{"source": "nvml", "model": "NVIDIA H100", **fields})


def status(**fields):
    return InventoryStatus.model_validate({"fingerprint": "3f9a", "observedGeneration": 3, "devices": gpus(), **fields})


def concluded(of, now=NOW, node_exists=True, silent=False):
    return conditions(of, blindness(of, node_exists=node_exists, silent=silent), 4, now)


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
    ],
)
def test_status_reason_and_generation_of_each_condition(fields, world, ready, as_expected):
    shown = [f"{each.status} {each.reason} {each.observed_generation}" for each in concluded(status(**fields), **world)]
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
    assert concluded(status(devices=devices, **TWO))[1].message == "1 of 2 expected *H100* devices are healthy"


def test_a_condition_keeps_its_time_until_its_status_changes():
    later = NOW + timedelta(hours=1)
    before = status(conditions=[each.to_json() for each in concluded(status())])
    assert concluded(before, later) == before.conditions
    broken = concluded(status(conditions=before.conditions, **INVALID), later)
    assert [each.last_transition_time for each in broken] == [later, NOW]
    assert broken[0].message == "resources[0]: two get one ID"


@pytest.mark.parametrize(
    ("healthy", "overall", "own", "tainted"),
    [
        (1, None, None, False),
        (1, True, None, True),
        (2, True, None, False),
        (1, True, False, False),
        (1, None, True, True),
        (0, True, None, True),
        (0, None, True, True),
    ],
)
def test_a_shortfall_taints_only_where_asked(healthy, overall, own, tainted):
    resources = [{"name": GPU, "servedBy": "Other", "onChange": {"taint": own}}]
    assert (
        wants_taint(status(devices=gpus(healthy), onChange={"taint": overall}, resources=resources, **TWO)) == tainted
    )


@pytest.mark.parametrize(
    ("setting", "nodes", "budget"),
    [("10%", 3, 1), ("10%", 29, 2), ("100%", 7, 7), ("0%", 50, 0), ("0", 50, 0), ("4", 2, 4)],
)
def test_the_disruption_budget(setting, nodes, budget):
    assert budget_of(setting, nodes) == budget


def verdicts(renewals, skew=0, outage_at=None):
    """One look a minute. Each renewal is the minute of the Lease's last, by a clock that is `skew` minutes off."""
    silence, seen = Silence(), ""
    for minute, renewed in enumerate(renewals):
        leases = {} if renewed is None else {"a": Renewal(NOW + timedelta(minutes=renewed + skew))}
        if minute == outage_at:
            silence.interrupted(minute * 60)
        silence.observe(["a"], leases, NOW + timedelta(minutes=minute), minute * 60)
        seen += {True: "S", False: ".", None: "?"}[silence.verdicts.get("a")]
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
    ],
    ids=["alive", "three missed", "no Lease", "an old Lease", "a slow clock", "a fast clock", "after an outage"],
)
def test_an_agent_is_silent_only_by_the_operators_own_observation(renewals, options, seen):
    assert verdicts(renewals, **options) == seen
