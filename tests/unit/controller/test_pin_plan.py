import pytest

from devledger.api.reasons import Waiting
from devledger.api.status import Reservation
from devledger.controller.pins import plan
from devledger.controller.pins.pods import PinnedPods
from devledger.placement.decision import Release, Send, Wait
from devledger.placement.nodes import build_node_view
from tests.unit.placement.builders import GPU, hold, inventory, pod, sims

KEPT = Reservation(pod_uid="pod", container="main", resource=GPU, ids=["SIM-0"])
SEND, BUSY = Send("a", [KEPT], ["SIM-0"]), Wait(Waiting.DEVICE_BUSY, "1/1 DeviceBusy")
GATED = pod(schedulingGates=[{"name": "devledger.io/pin"}])


def claiming(*arguments, **spec):
    return pod(*arguments, **spec).replace(claimed=frozenset([GPU]))


CLAIMING = claiming()
SILENT = 'the scheduler "default-scheduler" has not answered; check that it exists and runs'


def refused(of):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no CPU"}
    return of.replace(conditions=of.model_validate({"status": {"conditions": [condition]}}).conditions)


@pytest.mark.parametrize(
    ("decision", "listed", "pods", "written"),
    [
        (SEND, {}, [GATED], {"a": [KEPT]}),
        (SEND, {"a": [KEPT]}, [GATED], {}),
        (SEND, {"b": [KEPT]}, [GATED], {"a": [KEPT], "b": []}),
        (Send("a", [], ["GPU-0"]), {}, [GATED], {}),
        (BUSY, {"a": [KEPT]}, [GATED], {"a": []}),
        (None, {"a": [KEPT]}, [pod(nodeName="a")], {}),
        (None, {"a": [KEPT]}, [pod(nodeName="b")], {"a": []}),
        (None, {"a": [KEPT]}, [], {"a": []}),
        (None, {"a": [KEPT]}, [claiming(nodeName="a")], {"a": []}),
    ],
    ids=[
        "new",
        "standing",
        "moved",
        "another plugin's",
        "waits",
        "bound",
        "bound elsewhere",
        "started or gone",
        "claim filled",
    ],
)
def test_which_reservations_are_written(decision, listed, pods, written):
    decisions = {"pod": decision} if decision else {}
    assert (
        plan.compute_reservation_changes(decisions, {"pod"}, listed, {pinned.uid: pinned for pinned in pods}) == written
    )


def written(pods, *inventories, holders=()):
    planned = plan.make_plan(pods, [build_node_view(state, None) for state in inventories], {}, {}, holders)
    by_node = plan.compute_reservation_changes(planned.decisions, planned.reserving_uids, {}, {})
    return [
        (reserved.pod_uid, reserved.container, reserved.ids) for on_node in by_node.values() for reserved in on_node
    ]


def test_under_dra_devices_are_kept_only_for_a_pod_that_has_waited_or_whose_claim_names_them():
    idle, waiting = inventory(via="DRA"), claiming(use="SIM-0,SIM-1")
    assert written([waiting], idle) == []
    assert written([waiting], inventory(via="DRA", held=[hold("SIM-0", "SIM-1")])) == [("pod", "", sims(0, 1))]
    assert written([waiting], inventory(via="DRA", held=[hold("SIM-0")]), holders={"pod"}) == [("pod", "main", sims(1))]
    kunlun = inventory(via="DRA", topology="kunlun-p800")
    assert written([claiming(2, avoid="SIM-7,SIM-6,SIM-5,SIM-4")], kunlun) == [("pod", "main", sims(0, 1))]


def test_no_device_is_kept_from_a_pod_whose_turn_comes_first():
    pods = [claiming(1, "runs", "SIM-0"), claiming(2, "waits", "SIM-0,SIM-1"), claiming(1, "last", "SIM-1,SIM-2")]
    assert written(pods, inventory(via="DRA", held=[hold("SIM-1", "SIM-2")])) == [
        ("waits", "", sims(1)),
        ("last", "", sims(2)),
    ]


@pytest.mark.parametrize(
    ("claim_depends_on_decision", "held", "worked_out"),
    [
        ({}, [hold("SIM-0")], True),
        ({"pod": False}, [], False),
        ({"pod": True}, [], True),
        ({"pod": True}, [hold("SIM-0")], False),
    ],
)
def test_a_claim_is_worked_out_again_only_if_it_follows_a_pod_that_has_a_place(
    claim_depends_on_decision, held, worked_out
):
    views = [build_node_view(inventory(via="DRA", held=held), None)]
    assert (
        "pod" in plan.make_plan([claiming(use="SIM-0")], views, {}, claim_depends_on_decision, ()).claims
    ) == worked_out


@pytest.mark.parametrize(("waiting", "clock", "passed"), [(CLAIMING, 20, 0), (CLAIMING, 21, 1), (GATED, 21, 0)])
def test_free_devices_are_not_kept_for_ever_for_a_claim_that_is_not_filled(waiting, clock, passed):
    assert (
        list(plan.find_passed_over({"pod": waiting}, {"pod": plan.Destination(SEND, 0)}, clock))
        == [(waiting, "a")] * passed
    )


@pytest.mark.parametrize(
    ("waiting", "decision", "since"),
    [(GATED, SEND, 1), (GATED, Send("b", [KEPT], ["SIM-0"]), 9), (GATED, BUSY, None), (pod(), SEND, None)],
)
def test_the_time_of_a_gated_pod_runs_while_its_place_stays(waiting, decision, since):
    sent = plan.track_destinations({"pod": plan.Destination(SEND, 1)}, [waiting], {"pod": decision}, 9)
    assert sent == ({"pod": plan.Destination(decision, since)} if since else {})


@pytest.mark.parametrize(
    ("waiting", "clock", "contends"),
    [
        (refused(pod()), 20, True),
        (refused(pod()), 21, False),
        (pod(), 60, True),
        (pod(), 61, False),
        (GATED, 999, True),
        (refused(CLAIMING), 999, True),
    ],
)
def test_a_pod_that_the_scheduler_keeps_refusing_or_overlooks_gives_way(waiting, clock, contends):
    released = plan.track_ungated({"pod": 0}, [waiting], clock)
    assert plan.select_pods_to_plan([waiting], released, (), clock) == [waiting] * contends


@pytest.mark.parametrize(
    ("waiting", "decision", "explanation"),
    [
        (GATED, BUSY, BUSY),
        (GATED, SEND, None),
        (pod(), Release(), None),
        (refused(pod()), SEND, Wait(Waiting.UNSCHEDULABLE, "no CPU")),
        (refused(pod()), None, Wait(Waiting.UNSCHEDULABLE, "no CPU")),
        (refused(pod({})), None, None),
    ],
)
def test_what_a_waiting_pod_is_told(waiting, decision, explanation):
    assert plan.explain_pending(waiting, decision, 0) == explanation


@pytest.mark.parametrize(
    ("waiting", "decision", "seconds", "explanation"),
    [
        (pod(), SEND, 5, f"{SILENT}; a keeps SIM-0 for the pod, for 60 s"),
        (pod(), None, 61, f"{SILENT}; no device is kept for the pod"),
        (GATED, SEND, 4, None),
        (GATED, SEND, 5, "a keeps SIM-0 for the pod, which waits for other pods there to start or to end"),
        (CLAIMING, SEND, 5, SILENT),
        (refused(CLAIMING), SEND, 4, None),
        (refused(CLAIMING), SEND, 5, "no CPU"),
    ],
)
def test_what_a_pod_is_told_that_has_a_place_and_does_not_get_there(waiting, decision, seconds, explanation):
    assert plan.explain_pending(waiting, decision, seconds) == (
        explanation and Wait(Waiting.UNSCHEDULABLE, explanation)
    )


def test_pods_of_one_second_keep_the_order_in_which_they_came():
    pods = PinnedPods(None, 90)
    for version, (name, uid) in enumerate([("a", "old"), ("b", "b"), ("c", "c"), ("b", "b"), ("a", "new")], 1):
        pods.put(f"default/{name}", {"metadata": {"name": name, "uid": uid, "resourceVersion": str(version)}})
    assert [queued.uid for queued in pods.list_in_queue_order()] == ["b", "c", "new"]
    pods.put("default/d", {"metadata": {"name": "d", "uid": "d", "resourceVersion": "9"}, "spec": {"priority": 1}})
    assert pods.list_in_queue_order()[0].uid == "d"
