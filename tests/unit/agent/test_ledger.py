import logging
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.agent import history, holds
from devledger.agent.ledger import Ledger
from devledger.agent.verdicts import Neighbours, concluded
from devledger.api import limits
from devledger.api.core import Pod
from devledger.api.reasons import Trouble
from devledger.kubelet.allocation import Allocation

START = datetime(2026, 1, 1, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def pod(name="job", metadata=None, **status):
    return Pod.model_validate({"metadata": {"name": name, "uid": name, **(metadata or {})}, "status": status})


def allocation(name="job", ids=("A",), **fields):
    return Allocation(name, "main", "example.com/card", tuple(ids), **fields)


def hold(name="job", order=1, ids=("A",), **fields):
    return holds.begin(allocation(name, ids, **fields), pod(name), order, START)


def exits(**terminated):
    return [{"name": "main", "state": {"terminated": terminated}}]


@pytest.mark.parametrize(
    ("last", "outcome"),
    [
        (None, "Deleted"),
        (pod(phase="Running"), "Deleted"),
        (pod(phase="Succeeded"), "Succeeded"),
        (pod(phase="Failed"), "Failed"),
        (pod(phase="Failed", reason="Evicted"), "Failed: Evicted"),
        (
            pod(phase="Failed", containerStatuses=exits(exitCode=137, reason="OOMKilled")),
            "Failed: OOMKilled, exit code 137",
        ),
        (pod(metadata={"deletionTimestamp": at(1)}, phase="Failed", containerStatuses=exits(exitCode=137)), "Deleted"),
    ],
)
def test_a_hold_records_how_its_pod_ended(last, outcome):
    assert holds.end(hold(), last, at(60)).past().outcome == outcome


@pytest.mark.parametrize(("finished", "ended"), [(10, 10), (-10, 0), (999, 60)])
def test_a_hold_ends_when_its_container_did_but_within_its_own_life(finished, ended):
    last = pod(phase="Succeeded", containerStatuses=exits(finishedAt=at(finished)))
    assert holds.end(hold(), last, at(60)).assignment.ended_at == at(ended)


def test_the_owner_is_the_pods_controller():
    owners = [{"kind": "ConfigMap", "name": "other"}, {"kind": "Job", "name": "train", "controller": True}]
    assert holds.begin(allocation(), pod(metadata={"ownerReferences": owners}), 1, START).owner == "Job/train"


@pytest.mark.parametrize(("authoritative", "ids"), [(True, ("B",)), (False, ("A",))])
def test_only_the_checkpoint_overrules_a_hold(authoritative, ids):
    ledger = Ledger([hold()])
    ledger.begin(allocation(ids=["B"]), pod(), at(5), authoritative=authoritative)
    assert [each.kubelet_ids for each in ledger.live()] == [ids]


def test_a_stale_checkpoint_entry_does_not_revive_an_ended_hold():
    ledger = Ledger([holds.end(hold(), None, at(1))])
    assert not ledger.begin(allocation(), pod(), at(5), authoritative=True)
    assert ledger.live() == []


def test_each_bind_and_release_is_one_log_line(caplog):
    caplog.set_level(logging.INFO, "devledger.agent.ledger")
    ledger = Ledger()
    for _ in range(2):
        ledger.begin(allocation(), pod(), START, authoritative=True)
        ledger.update(*ledger.live())
    ledger.end(*ledger.live(), pod(phase="Succeeded"), at(1))
    assert [(each.fields["event"], each.fields["devices"]) for each in caplog.records] == [
        ("bind", ["A"]),
        ("release", ["A"]),
    ]


def test_what_an_earlier_run_published_makes_up_for_a_disk_that_lagged():
    ledger = Ledger([hold("ended")])
    ledger.adopt([holds.end(hold("ended"), None, at(9)).assignment, hold("unsaved").assignment])
    assert [each.assignment.pod for each in ledger.live()] == ["unsaved"]


def test_a_deleted_pods_hold_is_forgotten_only_once_the_history_has_it():
    ended = [holds.end(hold(name), None, at(1)) for name in ("recorded", "unrecorded", "exists")]
    ledger = Ledger([each.replace(in_history=each.key[0] != "unrecorded") for each in ended])
    ledger.tidy({"exists": pod("exists")})
    ledger.forget_deleted()
    assert [key[0] for key in ledger.holds] == ["unrecorded", "exists"]


def test_an_ended_pod_past_the_limit_is_not_found_anew_in_its_status():
    names = [f"job-{number}" for number in range(limits.ENDED_ASSIGNMENTS + 1)]
    ledger = Ledger(holds.end(hold(name, n), None, at(n)).replace(in_history=True) for n, name in enumerate(names))
    ledger.tidy({name: pod(name) for name in names})
    assert not ledger.begin(allocation("job-0"), pod("job-0"), at(999), authoritative=False)
    assert {key[0] for key in ledger.holds} == set(names[1:])
    ledger.tidy({})
    assert ledger.retired == set()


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
    both = {"a": hold("a", 1), "b": hold("b", 2)}
    now = None if seconds is None else at(seconds)
    pods = {"a": earlier, "b": pod("b")}
    neighbours = Neighbours(list(both.values()), {both[name].key for name in on_record}, pods, now)
    assert [bool(list(neighbours.double_allocations(each))) for each in both.values()] == [double, double]


def test_pods_that_share_a_claim_are_no_rivals():
    both = [hold("a", claim="shared"), hold("b", claim="shared")]
    assert list(Neighbours(both, {each.key for each in both}, {}, at(60)).double_allocations(both[0])) == []


def test_the_gravest_finding_is_the_reason_and_none_clears_it():
    troubled = concluded(hold(), [(Trouble.DEVICE_MOVED, "moved"), (Trouble.DOUBLE_ALLOCATED, "twice")])
    assert (troubled.assignment.reason, troubled.assignment.message) == ("DoubleAllocated", "twice")
    assert concluded(troubled, []) == hold()


def past(number, ids=("A",)):
    return holds.end(hold(f"job-{number}", ids=ids), None, at(number)).past()


@given(st.lists(st.integers(0, 30)), st.lists(st.integers(0, 30)))
def test_a_history_has_each_hold_once_oldest_first_however_often_it_is_recorded(first, second):
    once = history.merged(history.merged([], map(past, first)), map(past, second))
    assert once == [past(number) for number in sorted({*first, *second})]
    assert history.merged(once, map(past, first)) == once


def test_a_history_keeps_its_newest_holds():
    kept = history.merged([], map(past, range(limits.HISTORY_HOLDS + 3)))
    assert (len(kept), kept[0].pod) == (limits.HISTORY_HOLDS, "job-3")


def test_a_history_of_large_holds_fits_in_one_object():
    ids = [f"{number:063}" for number in range(100)]
    kept = history.merged([], (past(number, ids) for number in range(150)))
    assert kept[-1].pod == "job-149"
    assert sum(len(each.model_dump_json(exclude_defaults=True)) for each in kept) < 1.5 * 2**20
