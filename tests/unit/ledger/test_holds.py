from dataclasses import replace

import pytest

from devledger.api import limits
from devledger.api.core import Pod
from devledger.ledger import holds
from devledger.ledger.conflicts import Conflicts
from devledger.ledger.holds import ResolvedId
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.plugin_ids.resolve import make_opaque_device
from tests.unit.ledger.builders import START, allocation, at, ended, hold, pod

GRACE = {"deletionTimestamp": at(31), "deletionGracePeriodSeconds": 30}


def exits(name="main", **terminated):
    return [{"name": name, "state": {"terminated": terminated}}]


def disrupted(reason):
    return [{"type": "DisruptionTarget", "status": "True", "reason": reason}]


@pytest.mark.parametrize(
    ("last", "outcome"),
    [
        (None, "Unknown"),
        (pod(phase="Running"), "Deleted"),
        (pod(phase="Succeeded"), "Succeeded"),
        (pod(phase="Failed"), "Failed"),
        (pod(phase="Failed", reason="DeadlineExceeded"), "Failed: DeadlineExceeded"),
        (pod(phase="Failed", reason="Evicted"), "Evicted"),
        (pod(phase="Failed", reason="Preempting"), "Preempted"),
        (pod(metadata=GRACE, phase="Succeeded"), "Deleted"),
        (pod(metadata={"deletionTimestamp": at(1)}, phase="Succeeded"), "Succeeded"),
        (pod(metadata=GRACE, phase="Failed", conditions=disrupted("EvictionByEvictionAPI")), "Evicted"),
        (pod(metadata=GRACE, phase="Succeeded", conditions=disrupted("PreemptionByScheduler")), "Preempted"),
        (pod(metadata=GRACE, phase="Failed", conditions=disrupted("DeletionByPodGC")), "Deleted"),
        (pod(phase="Failed", conditions=disrupted("PreemptionByScheduler")), "Failed"),
        (
            pod(phase="Failed", containerStatuses=exits(exitCode=137, reason="OOMKilled")),
            "Failed: OOMKilled, exit code 137",
        ),
        (pod(metadata={"deletionTimestamp": at(1)}, phase="Failed", containerStatuses=exits(exitCode=137)), "Deleted"),
    ],
)
def test_a_hold_records_how_its_pod_ended(last, outcome):
    assert holds.end(hold(), last, at(60), watch_caught_up=True).assignment.outcome == outcome


@pytest.mark.parametrize(
    ("last", "watch_caught_up", "expected"),
    [
        (pod(phase="Running"), True, (at(60), False, "Deleted")),
        (pod(phase="Running"), False, (at(60), True, "Unknown")),
        (None, False, (at(60), True, "Unknown")),
        (pod(phase="Failed", reason="Evicted"), False, (at(60), True, "Evicted")),
        (pod(phase="Succeeded", containerStatuses=exits(finishedAt=at(9))), False, (at(9), False, "Succeeded")),
    ],
    ids=["seen to go", "gone after an outage", "gone after a restart", "no container tells", "its container tells"],
)
def test_an_end_that_nobody_saw_is_marked_as_a_bound(last, watch_caught_up, expected):
    shown = holds.end(hold(), last, at(60), watch_caught_up=watch_caught_up).assignment
    assert (shown.ended_at, shown.end_estimated, shown.outcome) == expected


@pytest.mark.parametrize(("finished", "end"), [(10, 10), (-10, 0), (999, 60)])
def test_a_hold_ends_when_its_container_did_but_within_its_own_life(finished, end):
    last = pod(phase="Succeeded", containerStatuses=exits(finishedAt=at(finished)))
    assert holds.end(hold(), last, at(60), watch_caught_up=True).assignment.ended_at == at(end)


@pytest.mark.parametrize(
    ("status", "other", "main", "expected"),
    [
        ({"phase": "Succeeded"}, 0, 0, (0, "Succeeded")),
        ({"phase": "Failed"}, 0, 3, (3, "Failed: Error, exit code 3")),
        ({"phase": "Failed"}, 2, 3, (3, "Failed: Error, exit code 3")),
        ({"phase": "Failed"}, 2, 0, (0, "Failed: Error, exit code 2")),
        ({"phase": "Failed", "reason": "Evicted"}, 137, 137, (None, "Evicted")),
    ],
)
def test_the_exit_code_is_of_the_container_that_held_the_device_and_never_of_a_sidecar(status, other, main, expected):
    statuses = {
        "initContainerStatuses": exits("sidecar", exitCode=143),
        "containerStatuses": exits("other", exitCode=other) + exits(exitCode=main),
    }
    spec = {"initContainers": [{"name": "sidecar", "restartPolicy": "Always"}]}
    last = Pod.model_validate({"spec": spec, "status": status | statuses})
    shown = holds.end(hold(), last, at(60), watch_caught_up=True).assignment
    assert (shown.exit_code, shown.outcome) == expected


def test_the_owner_is_the_pods_controller():
    owners = [{"kind": "ConfigMap", "name": "other"}, {"kind": "Job", "name": "train", "controller": True}]
    begun = holds.begin(allocation(), pod(metadata={"ownerReferences": owners}), 1, START, estimated=False)
    assert begun.assignment.owner == "Job/train"


@pytest.mark.parametrize("watch_caught_up", [True, False])
def test_a_container_that_is_given_another_device_ends_one_hold_and_begins_the_next(watch_caught_up):
    ledger = Ledger.from_holds([hold()]).follow_checkpoint(
        allocation(ids=["B"]), pod(startTime=START), at(5), watch_caught_up=watch_caught_up
    )
    [earlier], [later] = (each.assignment for each in ledger.ended), (each.assignment for each in ledger.live.values())
    assert (earlier.devices[0].id, earlier.started_at, earlier.ended_at, earlier.outcome) == (
        "A",
        START,
        at(5),
        "Reallocated",
    )
    assert (later.devices[0].id, later.started_at) == ("B", at(5))
    assert earlier.end_estimated == later.start_estimated == (not watch_caught_up)
    assert (
        Ledger.from_holds([hold()]).adopt([later, earlier]).live.keys() == ledger.adopt([hold().assignment]).live.keys()
    )
    assert [each.kubelet_ids for each in Ledger.from_holds([hold()]).adopt([later, earlier]).live.values()] == [("B",)]


def test_only_the_checkpoint_overrules_a_hold():
    ledger = Ledger.from_holds([hold()])
    assert ledger.begin(allocation(ids=["B"]), pod(), at(5), watch_caught_up=True) is ledger


def test_a_stale_checkpoint_entry_does_not_revive_an_ended_hold():
    assert (
        Ledger.from_holds([ended(hold(), 1)])
        .follow_checkpoint(allocation(), pod(phase="Succeeded"), at(5), watch_caught_up=True)
        .live
        == {}
    )


def test_what_an_earlier_run_published_makes_up_for_a_disk_that_lagged():
    ledger = Ledger.from_holds([hold("ended")]).adopt([ended(hold("ended"), 9).assignment, hold("unsaved").assignment])
    assert [each.assignment.pod for each in ledger.live.values()] == ["unsaved"]


def test_a_deleted_pods_hold_is_forgotten_only_once_the_history_has_it():
    over = [ended(hold(name, order), order) for order, name in enumerate(("recorded", "unrecorded", "exists"), 1)]
    ledger = (
        Ledger.from_holds(over)
        .mark_recorded({each.order: each.assignment for each in over if each.order in (1, 3)})
        .prune({"exists": pod("exists")})
        .forget_deleted()
    )
    assert [each.assignment.pod for each in ledger.ended] == ["unrecorded", "exists"]
    assert (ledger.complete_since, ledger.lost_until) == (at(1), None)


def test_a_hold_that_never_reached_the_history_leaves_a_known_gap():
    ledger = Ledger.from_holds([ended(hold(f"job-{n}", n), n) for n in range(limits.UNRECORDED_HOLDS + 2)]).prune({})
    assert (len(ledger.ended), ledger.lost_until) == (limits.UNRECORDED_HOLDS, at(1))


def test_an_ended_pod_past_the_limit_is_not_found_anew_in_its_status():
    names = [f"job-{number}" for number in range(limits.ENDED_ASSIGNMENTS + 1)]
    ledger = Ledger.from_holds([replace(ended(hold(name, n), n), in_history=True) for n, name in enumerate(names)])
    ledger = ledger.prune({name: pod(name) for name in names})
    ledger = ledger.begin(allocation("job-0"), pod("job-0", phase="Succeeded"), at(999), watch_caught_up=True)
    assert {key.pod_uid for key in ledger.keys} == set(names[1:])
    assert ledger.prune({}).retired == set()


def described(*arguments, **fields):
    return replace(hold(*arguments, **fields), resolved=(ResolvedId("A", make_opaque_device("example.com/card", "A")),))


@pytest.mark.parametrize(
    ("on_record", "earlier", "seconds", "double"),
    [
        (["a", "b"], pod("a"), 0, True),
        (["b"], pod("a"), 1, False),
        (["b"], pod("a"), 60, True),
        (["b"], pod("a"), None, False),
        (["b"], pod("a", {"deletionTimestamp": START}), 60, False),
        (["a", "b"], pod("a", phase="Succeeded"), 60, False),
    ],
    ids=["both on record", "hand-over", "long overlap", "pods may be stale", "terminating", "ended"],
)
def test_a_hand_over_is_no_double_allocation(on_record, earlier, seconds, double):
    both = {"a": described("a", 1), "b": described("b", 2)}
    now = None if seconds is None else at(seconds)
    conflicts = Conflicts(
        list(both.values()), {both[name].key for name in on_record}, {"a": earlier, "b": pod("b")}, now
    )
    reasons = [conflicts.apply_findings(each, served=()).assignment.reason for each in both.values()]
    assert reasons == ["DoubleAllocated" if double else None] * 2


def test_pods_that_share_a_claim_are_no_rivals():
    both = [described("a", claim="shared"), described("b", claim="shared")]
    assert Conflicts(both, {each.key for each in both}, {}, at(60)).apply_findings(both[0], served=()) is both[0]
