import pytest

from devledger.api.reasons import Waiting
from devledger.controller.pins.node_capacity import compute_pod_requests, measure_node_capacity
from devledger.controller.pins.node_exclusions import NodeExclusions
from devledger.placement.decision import Wait
from tests.unit.placement.builders import GPU, pod

NOWHERE, BUSY = Wait(Waiting.NO_ELIGIBLE_NODE, ""), Wait(Waiting.DEVICE_BUSY, "")


def asking(cpu, **fields):
    return {"resources": {"requests": {"cpu": cpu, GPU: "1"}}, **fields}


def room(*taken, phase="Running", priority=0):
    pods = ({"spec": {"containers": [asking(cpu)], "priority": priority}, "status": {"phase": phase}} for cpu in taken)
    return measure_node_capacity({"status": {"allocatable": {"cpu": "2", "memory": "2Ti"}}}, pods)


ONE_CPU = compute_pod_requests({"spec": {"containers": [asking("1")]}})


@pytest.mark.parametrize(
    ("spec", "thousandths"),
    [
        ({"containers": [asking("1"), asking("500m")]}, 1500),
        ({"initContainers": [asking("3")], "containers": [asking("1")]}, 3000),
        ({"initContainers": [asking("1", restartPolicy="Always"), asking("3")], "containers": [asking("1")]}, 4000),
        ({"containers": [asking("1")], "overhead": {"cpu": "250m"}}, 1250),
        ({"containers": [asking("1")], "resources": {"requests": {"cpu": "2"}}}, 2000),
    ],
)
def test_a_pods_needs_are_counted_as_the_scheduler_counts_them(spec, thousandths):
    assert compute_pod_requests({"spec": spec}) == {"cpu": thousandths}


def test_only_what_a_pod_asks_for_and_live_pods_have_taken_can_be_lacking():
    assert room("1").find_shortages(ONE_CPU) == room("2", phase="Succeeded").find_shortages(ONE_CPU) == []
    assert room("1", "1m").find_shortages(ONE_CPU) == ["cpu"]
    assert room("3").find_shortages(compute_pod_requests({"spec": {"overhead": {"memory": "3Ti"}}})) == ["memory"]


def exclude_full_nodes(of, **rooms):
    exclusions = NodeExclusions()
    for node, own in rooms.items():
        exclusions.exclude_if_full(of, ONE_CPU, node, own, 0)
    return exclusions


def test_a_full_node_is_excluded_for_a_while():
    exclusions = exclude_full_nodes(pod(), full=room("2"), roomy=room("1"))
    exclusions.expire({"pod"}, 9)
    assert (exclusions.copy_reasons(), exclusions.is_settled(pod(), "roomy")) == (
        {"pod": {"full": "has too little cpu left"}},
        True,
    )
    exclusions.expire({"pod"}, 10)
    assert not exclusions


@pytest.mark.parametrize(
    ("rooms", "decision", "left"),
    [
        ({"a": room("2", priority=5)}, NOWHERE, []),
        ({"a": room("2", priority=5)}, BUSY, ["a"]),
        ({"a": room("2", priority=5), "b": room("2", priority=5)}, NOWHERE, ["a", "b"]),
        ({"a": room("2", priority=5), "b": room("2", priority=4)}, NOWHERE, ["a"]),
    ],
)
def test_with_nowhere_else_to_go_a_pod_goes_where_it_may_preempt_or_to_its_only_node(rooms, decision, left):
    exclusions = exclude_full_nodes(waiting := pod(priority=5), **rooms)
    assert exclusions.allow_fallback_node(waiting, decision) == (len(left) < len(rooms))
    assert list(exclusions.copy_reasons().get("pod", ())) == left


def test_a_node_that_the_scheduler_has_passed_over_stays_excluded_even_if_it_is_the_only_one():
    exclusions = NodeExclusions()
    exclusions.exclude_passed_over(pod(), "a", 0)
    assert not exclusions.allow_fallback_node(pod(), NOWHERE)
    assert exclusions.has_run_out_of_nodes(pod(), NOWHERE)
