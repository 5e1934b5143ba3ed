import pytest

from devledger.api import limits
from devledger.api.status import Device
from devledger.history.merge import build_records, close_record, merge_records
from devledger.history.owners import expand_owner, family_of, workload_of
from tests.unit.history.builders import GPU, UUID, held, hour

HALF = {"id": "A", "memoryMiB": 20, "deviceMemoryMiB": 40}
PLACEHOLDER = {"id": "unknown", "unknown": True}


def record(*holds, rows=()):
    (only,) = build_records("node-1", holds, rows)
    return only


def spans(one):
    return [(use.id, use.started_at.hour, use.ended_at and use.ended_at.hour) for use in one.uses]


@pytest.mark.parametrize(
    ("holds", "expected"),
    [
        ([held("A", "B"), held("A", container="init")], [("A", 1, False), ("B", 1, False)]),
        ([held({"id": "A", "kubeletID": "A::0"}, {"id": "A", "kubeletID": "A::1"})], [("A", 1, True)]),
        ([held("0"), held("0", resource="example.com/nic")], [("0", 1, False), ("0", 1, False)]),
        ([held(UUID), held(UUID, resource="example.com/shared")], [(UUID, 1, False)]),
        ([held(HALF), held(HALF, container="same-claim")], [("A", 0.5, False)]),
        ([held(HALF), held(HALF | {"kubeletID": "A/2", "memoryMiB": 10}, container="b")], [("A", 0.75, False)]),
        ([held(HALF), held({"id": "A", "kubeletID": "whole"}, container="b")], [("A", 1, False)]),
        ([held(HALF, claim="first"), held(HALF, claim="second")], [("A", 1, False)]),
        ([held({"id": "A", "memoryMiB": 20})], [("A", 1, True)]),
        ([held("A", omitted=5, omittedDevices={"A": 3, "B": 2})], [("A", 1, False), ("B", 1, False)]),
        ([held("A", omitted=2)], [("A", 1, False), ("unknown", 2, True)]),
        (
            [held("A", omitted=5), held("B", omitted=3, container="second")],
            [("A", 1, False), ("B", 1, False), ("unknown", 8, True)],
        ),
        (
            [held("A", omitted=3, container="init"), held("A", omitted=5)],
            [("A", 1, False), ("unknown", 5, True)],
        ),
        (
            [held("A", "B", omitted=6, container="init"), held("A", omitted=5), held("B", omitted=3, container="b")],
            [("A", 1, False), ("B", 1, False), ("unknown", 8, True)],
        ),
        ([held(PLACEHOLDER | {"kubeletID": "x-0"}, PLACEHOLDER | {"kubeletID": "x-1"})], [("unknown", 2, True)]),
        ([held("A", endEstimated=True)], [("A", 1, True)]),
    ],
)
def test_a_device_counts_once_for_a_pod_and_a_share_as_its_fraction(holds, expected):
    assert [(use.id, use.share, use.estimated) for use in record(*holds).uses] == expected


def test_a_list_that_an_earlier_release_may_have_cut_is_an_estimate():
    ids = list(map(str, range(limits.IDS_SHOWN_PER_ASSIGNMENT)))
    assert record(held(*ids, podCreatedAt=None)).uses[0].estimated
    assert not record(held(*ids)).uses[0].estimated


def test_the_inventory_tells_what_an_older_hold_does_not():
    row = {"source": "paths", "resource": GPU, "health": "Healthy", "model": "L4", "attributes": {"memoryMiB": 80}}
    hold = held({"id": "A", "memoryMiB": 20}, omitted=1, omittedDevices={"B": 1})
    share, omitted = record(hold, rows=[Device(id=name, **row) for name in "AB"]).uses
    assert (share.share, share.estimated, omitted.model) == (0.25, False, "L4")


def test_a_known_fraction_outlasts_a_record_that_lacks_it():
    (use,) = merge_records(record(held(HALF, end=None)), record(held({"id": "A", "memoryMiB": 20}))).uses
    assert (use.share, use.estimated, use.ended_at) == (0.5, False, hour(1))


def test_a_pod_that_got_other_devices_keeps_its_time_on_each():
    before, after = held("A", outcome="Reallocated"), held("B", start=1, end=None)
    whole = record(before, after)
    assert (spans(whole), whole.outcome, whole.ended_at) == ([("A", 0, 1), ("B", 1, None)], None, None)
    assert merge_records(record(before), record(after)) == merge_records(record(after), record(before)) == whole


@pytest.mark.parametrize(
    ("older", "newer", "end"),
    [
        (held("A", end=None), held("A", end=2), 2),
        (held("A", end=2), held("A", end=None), 2),
        (held("A", end=2), held("A", end=3, endEstimated=True), 2),
        (held("A", end=3, endEstimated=True), held("A", end=2), 2),
        (held("A", end=2, outcome="NodeLost", endEstimated=True), held("A", end=None), None),
    ],
)
def test_a_hold_that_is_told_twice_counts_once_with_its_best_end(older, newer, end):
    assert spans(record(older, newer)) == spans(merge_records(record(older), record(newer))) == [("A", 0, end)]


def test_a_hold_that_vanished_ends_as_an_estimate_until_its_true_end_comes():
    guess, truth = close_record(record(held("A", end=None)), hour(5)), record(held("A", end=2))
    assert (spans(guess), guess.end_estimated, guess.uses[0].estimated) == ([("A", 0, 5)], True, True)
    assert merge_records(guess, truth) == truth


def test_the_exit_code_is_that_of_the_container_that_failed():
    outcome = "Failed: OOMKilled, exit code 137"
    assert record(held("A", outcome=outcome, exitCode=0)).exit_code == 137
    both = held("A", outcome="Failed", exitCode=2), held("B", outcome="Failed", exitCode=0, container="b")
    assert record(*both).exit_code == 2


@pytest.mark.parametrize("outcome", ["Failed", "Failed: Error, exit code 1", "Failed: DeadlineExceeded"])
def test_what_is_a_failure(outcome):
    assert record(held("A", outcome=outcome)).failed


@pytest.mark.parametrize(
    "outcome", [None, "Deleted", "Evicted", "NodeLost", "Failed: Evicted", "Failed: Terminated", "Failed: OutOfcpu"]
)
def test_what_is_none(outcome):
    assert not record(held("A", outcome=outcome)).failed


@pytest.mark.parametrize(
    ("owner", "workload"),
    [
        ("ReplicaSet/web-api-5d4f8c7b9", "Deployment/web-api"),
        ("ReplicaSet/web-canary", None),
        (f"Job/nightly-{int(hour(-1).timestamp()) // 60}", "CronJob/nightly"),
        ("Job/nightly-20260301", None),
        (None, None),
    ],
)
def test_a_controllers_name_tells_its_workload(owner, workload):
    assert workload_of(owner, hour(0)) == workload


def test_an_owner_is_spelt_as_for_kubectl():
    assert expand_owner("deploy/web") == expand_owner("deployment.apps/web") == ("Deployment/web",)
    assert expand_owner("PyTorchJob/llm") == ("PyTorchJob/llm",)
    assert {"Job/train", "CronJob/train"} < set(expand_owner("train"))


@pytest.mark.parametrize("template_hash", ["5d4f8b7c9", "5d4f8b7c9x"])
def test_a_deployment_is_found_although_its_replica_sets_have_only_a_part_of_its_name(template_hash):
    name = "w" * 253
    replica_set = f"{name[: 252 - len(template_hash)]}-{template_hash}"
    workload = workload_of(f"ReplicaSet/{replica_set}", hour(0))
    assert workload in expand_owner(f"deploy/{name}")
    assert workload in expand_owner(name)


def test_names_that_recur_are_one_family():
    assert {family_of(f"Job/train{end}") for end in ("", "17", "-17", "-2026-03-01", "-bxkpq", "-a1b2c")} == {
        "Job/train"
    }
    assert family_of("Job/train-large") != family_of("Job/train-small")


def test_a_record_that_lacks_a_container_does_not_lower_the_restarts_when_merged():
    first, second = held("A", container="first", restarts=2), held("B", container="second", restarts=3)
    (complete,) = build_records("node-1", [first, second])
    (partial,) = build_records("node-1", [second])
    assert merge_records(complete, partial).restarts == 5
