"""What the commands tell of selectors, shares of memory and reservations."""

from datetime import UTC, datetime, timedelta

import pytest

from devledger.api.kinds import DeviceBinding, DeviceHistory, DeviceInventory
from devledger.devices.selector import parse
from devledger.placement.nodes import ReplaceableHold
from devledger.placement.rollouts import describe_deadlock
from devledger.queries import checks
from devledger.queries.census import Scope, build_census
from devledger.queries.devices import Devices
from devledger.queries.free import SchedulableNode, compute_capacities
from devledger.queries.who import Who
from tests.support import commands
from tests.unit.placement.builders import GPU, cards, hold, inventory, mixed_cards, pod, share, sharing
from tests.unit.queries.builders import ask

NOW = datetime(2026, 1, 2, tzinfo=UTC)
HELD = [
    share("SIM-2", 10240, "two", "first"),
    share("SIM-2", 10240, "two", "first", container="init"),
    share("SIM-2", 10240, "two", "second", container="side"),
    *(share("SIM-2", 40960, name, "common") for name in "ab"),
]


def kept(container="main", device="SIM-2"):
    return [{"podUID": "next", "container": container, "resource": GPU, "ids": [device]}]


def test_devices_lists_what_a_selector_matches_or_the_nearest_value():
    def listed(text):
        return Devices("node-1", selector=parse(text)).answer_from_census(build_census([sharing(held=HELD)]))

    rows = listed("memory>=80G").rows
    assert [(row.device.id, row.memory_mib) for row in rows] == [("SIM-2", 81559), ("SIM-3", 81559)]
    assert {one.pod: one.memory_mib for one in rows[0].holders} == {"two": 20480, "a": 40960, "b": 40960}
    none = listed("memory>=80Gi")
    assert (none.rows, none.found, "memory=81559Mi" in none.why_empty) == ([], True, True)


@pytest.mark.parametrize("command", ["devices", "free"])
def test_a_bad_selector_is_one_line(command):
    done = commands.run(command, "--select", "memory>=80GB")
    assert (done.returncode, done.stderr.count("\n"), "--select: '80GB'" in done.stderr) == (2, 1, True)


def test_free_counts_only_the_selected_devices():
    one = inventory(devices=mixed_cards(), held=[hold("SIM-0"), hold("SIM-3")], capacity=4, allocated=2)
    rows = compute_capacities([one], {}, selector=parse("numaNode=1")).rows
    assert [(row.capacity, row.used, row.free, row.memory_mib) for row in rows] == [(1, 0, 1, None), (1, 1, 0, None)]
    assert "memory=81559Mi" in compute_capacities([one], {}, selector=parse("memory>=80Gi")).why_empty


@pytest.mark.parametrize(
    "one",
    [inventory(devices=[], foreign=[GPU], capacity=100), inventory(devices=cards(abridged=True))],
    ids=["no rows", "attributes left out"],
)
def test_a_selector_that_cannot_be_judged_is_said_to_be(one):
    assert [gap.reason for gap in compute_capacities([one], {}, selector=parse("memory>1G")).gaps] == ["ListCut"]
    assert compute_capacities([one], {}, selector=parse(f"resource={GPU}")).gaps == []


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({"held": HELD}, (1, 1, 61440, 101678, 81559)),
        ({"held": [*HELD, share("SIM-3", 80000)]}, (2, 0, 141440, 21678, 20119)),
        ({"held": [*HELD, share("SIM-3", 1, exclusive=True)]}, (2, 0, 142999, 20119, 20119)),
        ({"held": HELD, "devices": mixed_cards(replicas=3)}, (1, 1, 61440, 81559, 81559)),
        ({"held": HELD, "reserved": kept("", "SIM-3")}, (1, 0, 61440, 20119, 20119)),
        ({"held": HELD, "not_ready": "AgentSilent"}, (1, 0, 61440, 0, 0)),
        ({"capacity": 0}, (0, 0, 0, 0, 0)),
    ],
)
def test_free_shows_what_is_left_of_shared_memory(state, expected):
    stale = SchedulableNode.model_validate({"metadata": {"name": "node-1"}, "status": {"allocatable": {GPU: "0"}}})
    _, row = compute_capacities([sharing(**{"capacity": 4, **state})], {"node-1": stale}).rows
    assert (row.capacity, row.memory_mib) == (2, 2 * 81559)
    assert (row.used, row.free, row.memory_used_mib, row.memory_free_mib, row.largest_share_mib) == expected


def test_who_shows_each_pods_share_once_and_what_is_left():
    ended = [one | {"podUID": "old", "pod": "old", "endedAt": "2026-01-03T00:00:00Z"} for one in HELD[:3]]
    history = DeviceHistory.model_validate({"metadata": {"name": "node-1"}, "holds": ended})
    rows = ask(Who("SIM-2", NOW), [sharing(held=HELD + ended)], [history]).rows
    assert {one.pod: (one.memory_mib, one.memory_left_mib) for one in rows} == {
        "a": (40960, 20119),
        "b": (40960, 20119),
        "two": (20480, 20119),
        "old": (20480, None),
    }


@pytest.mark.parametrize(
    ("state", "scope", "expected"),
    [
        ({"reserved": kept()}, Scope(), [("next", "Reserved")]),
        ({"reserved": kept(""), "held": [hold("SIM-2")]}, Scope(), [("holder", "Holds"), ("next", "Awaits")]),
        ({"reserved": kept(), "held": [hold("SIM-2", pod="next")]}, Scope(), [("next", "Holds")]),
        ({"reserved": kept(device="SIM-3")}, Scope(), []),
        ({"reserved": kept()}, Scope("other"), []),
    ],
)
def test_who_shows_for_whom_a_device_is_kept(state, scope, expected):
    rows = (
        Who("SIM-2", scope=scope).answer_from_census(build_census([inventory(**state)]), pods=[pod(name="next")]).rows
    )
    assert [(one.pod, one.state) for one in rows] == expected


@pytest.mark.parametrize(
    ("pods", "level", "told"),
    [
        ([pod(name="next")], "ok", "node-1/SIM-2 is reserved for it"),
        ([pod(name="next", schedulerName="typo")], "warning", "the scheduler typo has not tried to schedule it"),
        ([pod(name="next").replace(created_at=NOW - timedelta(hours=1))], "warning", "has not tried to schedule it"),
        ([pod(name="next", schedulerName="volcano", nodeName="node-1")], "ok", "is reserved for it"),
        ([], "warning", "is gone"),
    ],
)
def test_doctor_shows_reservations(pods, level, told):
    (finding,) = checks.check_reservations([inventory(reserved=kept())], pods, NOW)
    assert (finding.level, told in finding.message) == (level, True)


def test_doctor_gives_the_way_out_of_a_rolling_update_that_waits_for_itself():
    message = describe_deadlock(ReplaceableHold("default", "ReplicaSet/web-5c4b", GPU, "SIM-3"), "node-1")
    status = {"phase": "Pending", "reason": "DeviceBusy", "message": message}
    binding = DeviceBinding.model_validate({"metadata": {}, "spec": {"podName": "p", "podUID": "p"}, "status": status})
    (finding,) = checks.check_bindings([binding], [], NOW)
    assert "maxSurge: 0" in finding.remedy


@pytest.mark.parametrize(
    ("reason", "level", "remedy"),
    [
        ("DRAUnavailable", "problem", "1.34"),
        ("FeatureGateOff", "problem", "--feature-gates"),
        ("ClaimOutlivesPod", "warning", "Delete the finished pod"),
    ],
)
def test_doctor_passes_on_what_a_cluster_lacks_for_dra(reason, level, remedy):
    status = {"conditions": [{"type": "Ready", "status": "True"}], "problems": [{"reason": reason, "message": "{why}"}]}
    (finding,) = checks.check_agents(
        [DeviceInventory.model_validate({"metadata": {"name": "a"}, "status": status})], [], "ns"
    )
    assert (finding.level, finding.message, remedy in finding.remedy) == (level, f"{reason}: {{why}}", True)
