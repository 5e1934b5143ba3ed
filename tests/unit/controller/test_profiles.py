"""A profile's status, from the inventories of its nodes."""

from datetime import UTC, datetime, timedelta

import pytest

from devledger.api.model import format_time
from devledger.controller.inventories.uptake import extract_uptake
from devledger.controller.profiles.plan import FleetNode, Profile, changes_health, compute_statuses

NOW = datetime(2026, 1, 1, tzinfo=UTC)
GPU = "example.com/gpu"
SERVING = {"resources": [{"name": GPU, "groups": [{"nvml": {}}]}]}
SILENT = [{"type": "Ready", "status": "False", "reason": "AgentSilent"}]
FAILED = [{"name": "nvml", "state": "Failed"}]


def profile(name="gpus", generation=2, **spec):
    metadata = {"name": name, "uid": "u", "resourceVersion": "1", "generation": generation}
    return Profile.parse({"metadata": metadata, "spec": SERVING | {"nodeSelector": {"gpus": "yes"}} | spec})


def node(name="a", read="u/2", labels=None, spec=None, **status):
    rows = [{}, {"health": "Unhealthy"}, {"ignored": True}, {"missingSince": format_time(NOW)}]
    reported = {
        "fingerprint": "f",
        "profiles": ["gpus"],
        "profileVersions": {"gpus": read} if read else {},
        "resources": [{"name": GPU, "servedBy": "Devledger"}],
        "devices": [{"resource": GPU, **row} for row in rows],
    }
    inventory = {"metadata": {}, "spec": spec, "status": reported | status}
    return FleetNode(name, {"gpus": "yes"} if labels is None else labels, extract_uptake(inventory))


def agentless(seconds):
    made = format_time(NOW - timedelta(seconds=seconds))
    return FleetNode("new", {"gpus": "yes"}, extract_uptake({"metadata": {"creationTimestamp": made}}))


def fault(field):
    return [{"reason": "InvalidSpec", "field": field, "message": "it is wrong"}]


def status_of(*fleet, of=None, now=NOW):
    return compute_statuses([of or profile()], fleet, now)["gpus"]


@pytest.mark.parametrize(
    ("other", "ready", "reason", "words"),
    [
        (node("b"), "True", "Ready", "2 of 2 nodes"),
        (node("b", "u/1"), "Unknown", "Progressing", "1 of 2 nodes have read it; waiting for b"),
        (node("b", "deleted/2"), "Unknown", "Progressing", "waiting for b"),
        (node("b", "u/1", labels={}), "Unknown", "Progressing", "1 of 1 nodes have read it; waiting for b"),
        (node("b", "u/1", problems=fault("DeviceProfile/gpus: ignore")), "Unknown", "Progressing", "waiting for b"),
        (node("b", None), "Unknown", "Progressing", "waiting for b"),
        (node("b", "u/1", conditions=SILENT), "False", "NodesUnreachable", "no agent answers on b"),
        (node("b", conditions=SILENT), "True", "Ready", "2 of 2 nodes"),
        (agentless(10), "Unknown", "Progressing", "waiting for new"),
        (agentless(200), "False", "NodesUnreachable", "no agent answers on new"),
        (node("b", problems=fault("DeviceProfile/gpus: ignore")), "False", "InvalidSpec", "on b: ignore: it is wrong"),
        (node("b", problems=fault("DeviceProfile/gpus-2: ignore")), "True", "Ready", "2 of 2 nodes"),
        (node("b", problems=fault("resources[0]")), "True", "Ready", "2 of 2 nodes"),
        (node("b", sources=FAILED), "False", "SourceFailed", "has failed on b"),
        (node("b", sources=[{"name": "usb", "state": "Failed"}]), "True", "Ready", "2 of 2 nodes"),
    ],
)
def test_one_node_decides_whether_a_new_generation_is_ready(other, ready, reason, words):
    (condition,) = status_of(node(), other).conditions
    assert (condition.status, condition.reason, condition.observed_generation) == (ready, reason, 2)
    assert words in condition.message


def test_it_counts_only_devices_of_resources_that_nothing_later_replaces():
    fleet = [node(), node("own", spec=SERVING), node("later", labels={"gpus": "yes", "z": "z"})]
    found = compute_statuses([profile("z", nodeSelector={"z": "z"}), profile()], fleet, NOW)
    assert [(each.nodes, each.devices) for each in (found["gpus"], found["z"])] == [(3, 2), (1, 2)]


def test_a_profile_for_no_node_is_ready_and_says_so():
    status = status_of(node(labels={}, profiles=[]))
    assert (status.nodes, status.conditions[0].status, status.conditions[0].reason) == (0, "True", "NoNodes")


def test_a_finished_rollout_outlasts_a_joining_node_and_failing_hardware_but_not_an_edit():
    finished = status_of(node())
    fleet = node(sources=FAILED), agentless(10)
    assert not changes_health(finished, status_of(*fleet, of=profile()._replace(status=finished)))
    edited = status_of(node(), of=profile(generation=3)._replace(status=finished))
    assert edited.conditions[0].status == "Unknown"


def test_the_same_fleet_gives_the_same_status_later_and_in_any_order():
    fleet = [node(name, problems=fault(f"DeviceProfile/gpus: {name}")) for name in "edcba"]
    first = status_of(*fleet)
    assert (first.invalid_nodes, first.conditions[0].message) == (5, "invalid on a, b, c and 2 more: a: it is wrong")
    assert status_of(*reversed(fleet), of=profile()._replace(status=first), now=NOW + timedelta(days=1)) == first
