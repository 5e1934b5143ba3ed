from datetime import UTC, datetime

import pytest

from devledger.api.kinds import DeviceHistory
from devledger.queries.census import DeviceName, Scope, build_census
from devledger.queries.device_users import find_bystanders
from devledger.queries.devices import Devices
from devledger.queries.matching import Match, match_devices
from devledger.queries.pod_access import SecuredPod
from devledger.queries.who import Who
from tests.unit.placement.builders import GPU, cards, hold, inventory
from tests.unit.queries.builders import ask

DETAILS = {1: {"serial": "1654", "paths": ["/dev/sim1"]}}
MIG = cards(2, "nvidia.com/mig", "MIG-", parent="SIM-1")


def day(number):
    return datetime(2026, 1, number, tzinfo=UTC)


def recorded(holds, **fields):
    return DeviceHistory.model_validate({"metadata": {"name": "node-1"}, "holds": holds, **fields})


def who(query, *inventories, since=None, histories=None):
    """Without `histories`, the node has one that is empty and reaches back far enough."""
    answer = ask(
        Who(query, since), inventories, [recorded([], completeSince=day(1))] if histories is None else histories
    )
    return [(one.pod, one.state) for one in answer.rows], [gap.reason for gap in answer.gaps]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SIM-2", ["a/SIM-2", "b/SIM-2"]),
        ("b/SIM-1", ["b/SIM-1"]),
        ("a/SIM-1", ["a/MIG-0", "a/MIG-1", "a/SIM-1"]),
        ("1654", ["a/MIG-0", "a/MIG-1", "a/SIM-1"]),
        ("/dev/sim1", ["a/MIG-0", "a/MIG-1", "a/SIM-1"]),
        ("a/dev/sim1", ["a/MIG-0", "a/MIG-1", "a/SIM-1"]),
        ("mig", ["a/MIG-0", "a/MIG-1"]),
        ("b/sim-1", ["b/SIM-1", "b/SIM-10"]),
        ("b", []),
    ],
)
def test_a_device_is_found_by_any_of_its_names(query, expected):
    census = build_census([inventory("a", cards(changed=DETAILS) + MIG), inventory("b", cards(11))])
    assert sorted(f"{node}/{device}" for node, _, device in match_devices(query, census)) == expected


def test_history_and_inventory_give_each_past_holder_once():
    recent = hold("SIM-1", pod="recent", endedAt="2026-01-05T00:00:00Z", outcome="Succeeded")
    node = inventory(held=[recent, hold("SIM-1", pod="now"), hold("SIM-2")])
    history = [
        hold("SIM-1", pod="ancient", endedAt="2026-01-02T00:00:00Z"),
        hold("SIM-1", pod="deleted", endedAt="2026-01-04T00:00:00Z", outcome="Deleted"),
        recent,
    ]
    found = ask(Who("SIM-1", day(3)), [node], [recorded(history)]).rows
    assert [(one.pod, one.state) for one in found] == [
        ("now", "Holds"),
        ("recent", "Succeeded"),
        ("deleted", "Deleted"),
    ]
    assert [one.pod for one in ask(Who("SIM-1"), [node]).rows] == ["now"]


def mounting(path, **mount):
    mounts = [{"name": "host", **mount}]
    return {
        "containers": [{"name": "c", "volumeMounts": mounts}],
        "volumes": [{"name": "host", "hostPath": {"path": path}}],
    }


PRIVILEGED = {"containers": [{"name": "c", "securityContext": {"privileged": True}}]}


@pytest.mark.parametrize(
    ("spec", "phase", "expected"),
    [
        (PRIVILEGED, "Running", ["Privileged"]),
        (PRIVILEGED, "Succeeded", []),
        (PRIVILEGED | {"nodeName": "elsewhere"}, "Running", []),
        (mounting("/dev/"), "Running", ["HostPath"]),
        (mounting("/dev/sim1"), "Running", ["HostPath"]),
        (mounting("/dev/sim"), "Running", []),
        (mounting("/", subPath="etc"), "Running", []),
    ],
)
def test_a_pod_may_reach_a_device_without_asking(spec, phase, expected):
    pod = SecuredPod.model_validate({"spec": {"nodeName": "a", **spec}, "status": {"phase": phase}})
    assert [
        one.state for one in find_bystanders([pod], {DeviceName("a", GPU, "SIM-1"): Match({"/dev/sim1"})}, [])
    ] == expected


def test_each_device_lists_its_living_holders_once():
    held = [
        hold("SIM-0", pod="a"),
        hold("SIM-0", pod="a", container="init"),
        hold("SIM-0", pod="b", replica=1, namespace="team"),
        hold("SIM-1", pod="done", endedAt="2026-01-02T00:00:00Z"),
        hold("opaque", pod="c", resource="example.com/vf"),
    ]
    census = build_census([inventory(devices=cards(2), held=held)])
    found = {row.device.id: [one.pod for one in row.holders] for row in Devices().answer_from_census(census).rows}
    assert found == {"SIM-0": ["a", "b"], "SIM-1": [], "opaque": ["c"]}
    assert [row.device.id for row in Devices(scope=Scope("team")).answer_from_census(census).rows] == ["SIM-0"]


FIRST_128 = [f"SIM-{n}" for n in range(128)]
ENDED = {"endedAt": "2026-01-05T00:00:00Z"}


@pytest.mark.parametrize(
    ("fields", "allocated", "query", "expected"),
    [
        ({"omitted": 2, "omittedDevices": {"SIM-128": 1, "SIM-129": 1}}, 130, "SIM-129", ([("holder", "Holds")], [])),
        ({}, 130, "SIM-5", ([("holder", "Holds")], [])),
        ({}, 128, "SIM-129", ([], [])),
        (ENDED, 0, "SIM-129", ([], [])),
        (ENDED | {"omitted": 2}, 0, "SIM-129", ([("holder", "MayHaveHeld")], ["UnknownDevice"])),
        ({"omitted": 2}, 130, "opaque", ([], ["ListCut"])),
    ],
)
def test_a_container_with_more_devices_than_its_list_has_room_for(fields, allocated, query, expected):
    node = inventory(devices=cards(131), held=[hold(*FIRST_128, **fields)], allocated=allocated)
    assert who(query, node, since=day(2)) == expected


def test_a_placeholder_is_no_device_and_may_be_any():
    placeholder = hold(devices=[{"id": "unknown", "kubeletID": "SIM-0-3", "unknown": True}])
    node = inventory(devices=cards(2) + cards(1, "x.example/stick", "USB-"), held=[placeholder])
    assert who("SIM-1", node) == ([("holder", "MayHold")], ["UnknownDevice"])
    assert who("USB-0", node) == ([], [])
    census = build_census([node])
    assert match_devices("unknown", census) == match_devices("SIM-0-3", census) == {}
    assert [(row.device.id, len(row.holders), row.incomplete) for row in Devices().answer_from_census(census).rows] == [
        ("SIM-0", 0, ["UnknownDevice"]),
        ("SIM-1", 0, ["UnknownDevice"]),
        ("USB-0", 0, ["UnknownDevice"]),
        ("unknown", 1, ["UnknownDevice"]),
    ]


def test_a_device_in_two_resources_has_the_holders_of_both():
    rows = cards(1, sameAs=["x.example/b=B-0"]) + cards(1, "x.example/b", "B-", sameAs=[f"{GPU}=SIM-0"])
    rows += cards(1, "x.example/c", "B-")
    held = [hold("SIM-0", pod="a"), *(hold("B-0", pod=pod, resource=f"x.example/{pod}") for pod in "bc")]
    assert who("SIM-0", inventory(devices=rows, held=held)) == ([("b", "Holds"), ("a", "Holds")], [])


def test_a_failed_job_is_told_before_the_history_has_it():
    failed = hold("SIM-1", **ENDED, owner="Job/train", outcome="Failed: Error, exit code 3", endEstimated=True)
    (user,) = ask(Who("SIM-1", day(2)), [inventory(held=[failed])], [recorded([], completeSince=day(1))]).rows
    told = {"state": failed["outcome"], "owner": "Job/train", "endEstimated": True}
    assert user.to_json().items() >= told.items()
    assert not user.incomplete


@pytest.mark.parametrize(
    ("histories", "message"),
    [
        ([recorded([], completeSince=day(4))], "complete from 2026-01-04T00:00:00Z"),
        ([recorded([hold("SIM-2", **ENDED)])], "complete from 2026-01-05T00:00:00Z"),
        ([], "has no history"),
    ],
)
def test_a_history_that_is_too_short_says_from_when_it_is_complete(histories, message):
    (gap,) = ask(Who("SIM-1", day(2)), [inventory()], histories).gaps
    assert message in gap.message


@pytest.mark.parametrize(("not_ready", "state"), [("NodeNotFound", "NodeLost"), (None, "Holds")])
def test_a_lost_nodes_hold_has_ended_unless_the_node_is_back(not_ready, state):
    lost = recorded([hold("SIM-1", **ENDED, outcome="NodeLost", endEstimated=True)], completeSince=day(1))
    node = inventory(held=[hold("SIM-1")], not_ready=not_ready)
    assert who("SIM-1", node, since=day(2), histories=[lost])[0] == [("holder", state)]


def test_a_pod_holds_a_device_while_any_of_its_containers_does():
    node = inventory(held=[hold("SIM-1", **ENDED), hold("SIM-1", container="second")])
    assert who("SIM-1", node)[0] == [("holder", "Holds")]


def test_a_device_that_the_kubelet_gave_anew_has_two_times():
    lost = hold("SIM-1", "SIM-2", **ENDED, outcome="Reallocated")
    node = inventory(held=[lost, hold("SIM-1", "SIM-3", startedAt=ENDED["endedAt"])])
    history = [recorded([lost], completeSince=day(1))]
    assert who("SIM-1", node, since=day(2), histories=history) == ([("holder", "Holds"), ("holder", "Reallocated")], [])
    assert who("SIM-2", node) == ([], [])


def test_a_burst_that_the_history_has_yet_to_record_is_told():
    burst = [hold("SIM-1", pod=f"job-{n}", **ENDED) for n in range(200)]
    node = inventory(held=burst)
    assert who("SIM-1", node, since=day(2), histories=[recorded([], completeSince=day(1))])[1] == ["HistoryShort"]
    early = hold("SIM-1", pod="early", **ENDED)
    users, gaps = who("SIM-1", node, since=day(2), histories=[recorded([early, *burst], completeSince=day(1))])
    assert (len(users), gaps) == (201, [])
