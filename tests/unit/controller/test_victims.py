"""Which pods a pinned pod preempts on one node."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api.core import Node, NodeTerm, Pod
from devledger.controller.pins.victims import Hindrance, NodeScene, Preemptor, choose_victims
from devledger.placement.decision import AwaitedDevices
from devledger.placement.fleet import Fleet
from devledger.placement.node_fit import PodToPlace
from devledger.placement.nodes import build_node_view
from devledger.placement.pins import read_pod_pin
from tests.support.memory_client import merge_patch
from tests.unit.placement.builders import GPU, cards, hold, inventory, sims

HOST = "kubernetes.io/hostname"
NODES = {
    name: {"metadata": {"name": name, "labels": {HOST: name, "zone": "a"}}, "status": {"allocatable": {"cpu": "4"}}}
    for name in ("node-1", "node-2")
}
ENDING = {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}
READY = {"type": "Ready", "status": "True"}
MARKED = {"status": {"conditions": [{"type": "devledger.io/PreemptionTarget", "status": "True", "message": "pod"}]}}
DB = {"metadata": {"labels": {"app": "db"}}}
BUDGET_FORBIDS = "a PodDisruptionBudget forbids it"


def manifest(name, count, priority, *patches):
    stored = {
        "metadata": {"name": name, "uid": name, "namespace": "default"},
        "spec": {"priority": priority, "containers": [{"name": "main", "resources": {"limits": {GPU: count}}}]},
        "status": {"phase": "Running", "conditions": [READY]},
    }
    for patch in patches:
        stored = merge_patch(stored, patch)
    return stored


def holder(name, numbers, priority=0, *patches):
    return manifest(name, len(numbers), priority, {"spec": {"nodeName": "node-1"}}, *patches), numbers


def with_container(**fields):
    container = {"name": "main", "resources": {"limits": {GPU: 1}, "requests": {"cpu": fields.pop("cpu", "0")}}}
    return {"spec": {"containers": [container | fields]}}


def budget(allowed, name="db", **spec):
    metadata = {"name": name, "uid": name, "namespace": "default"}
    status = {"disruptionsAllowed": allowed, "desiredHealthy": 2, "currentHealthy": 1}
    return {"metadata": metadata, "spec": {"selector": {"matchLabels": {"app": "db"}}, **spec}, "status": status}


def choose(holders, use, count=1, patch=None, budgets=(), promised=(), forged=(), replicas=1, **preemptor_fields):
    """Returns the victims' names, the hindrance's message, or None. The preemptor has the priority 10."""
    holds = [hold(*sims(*numbers), pod=pod["metadata"]["name"]) for pod, numbers in holders if numbers]
    state = inventory(devices=cards(4, replicas=replicas), held=[*holds, *forged])
    pin = {"metadata": {"annotations": {"devledger.io/use": ",".join(sims(*use))}}}
    stored = manifest("pod", count, 10, pin, patch or {})
    pod = Pod.model_validate(stored)
    fleet = Fleet([build_node_view(state, None)], [read_pod_pin(pod)], [GPU], ())
    preemptor = Preemptor(PodToPlace(pod, read_pod_pin(pod), fleet, {}), stored, **preemptor_fields)
    scene = NodeScene("node-1", state.status, NODES["node-1"], [pod for pod, _ in holders])
    nodes = {name: Node.model_validate(node) for name, node in NODES.items()}
    result = choose_victims(preemptor, scene, nodes, budgets, promised)
    if isinstance(result, Hindrance):
        return result.message
    return result and sorted(victim.pod.name for victim in result.victims)


@pytest.mark.parametrize(
    ("holders", "use", "count", "victims"),
    [
        ([holder("a", [0]), holder("b", [1], -5)], [0], 1, ["a"]),
        ([holder("a", [0], 10)], [0], 1, None),
        ([holder("a", [0]), holder("b", [1], 10)], [0, 1], 2, None),
        ([holder("a", [0], 5), holder("b", [1], 1)], [0, 1], 1, ["b"]),
        ([holder("a", [0]), holder("b", [1]), holder("c", [2, 3])], [0, 1, 2, 3], 2, ["c"]),
        ([holder("a", [0]), holder("c", [1, 2, 3])], [0, 1, 2, 3], 1, ["a"]),
        ([holder("a", [0]), holder("b", [1]), holder("c", [2, 3], 5)], [0, 1, 2, 3], 2, ["a", "b"]),
        ([holder("a", [0], 0, ENDING), holder("b", [1])], [0, 1], 1, []),
        ([holder("a", [0], 0, {"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}})], [0], 1, None),
    ],
)
def test_the_victims_are_the_lowest_and_fewest_holders_of_the_pods_devices(holders, use, count, victims):
    assert choose(holders, use, count) == victims


def test_the_pod_that_started_last_loses_the_least_work():
    holders = [
        holder(name, [number], 0, {"status": {"startTime": f"2026-01-0{day}T00:00:00Z"}})
        for number, (name, day) in enumerate([("old", 1), ("young", 3), ("middle", 2)])
    ]
    assert choose(holders, [0, 1, 2]) == ["young"]


def test_a_full_shared_device_costs_only_one_of_its_holders():
    holders = [holder("a", [0], 1), holder("b", [0], 2)]
    assert choose(holders, [0], replicas=2) == ["a"]


@given(st.lists(st.integers(0, 12), min_size=4, max_size=4), st.sets(st.integers(0, 3), min_size=1), st.integers(1, 3))
def test_with_one_device_each_exactly_the_lowest_holders_of_allowed_devices_go(priorities, use, count):
    holders = [holder(str(number), [number], priority) for number, priority in enumerate(priorities)]
    lower = sorted(priorities[number] for number in use if priorities[number] < 10)
    victims = choose(holders, use, count)
    if len(lower) < count:
        assert victims is None
    else:
        assert {int(name) for name in victims} <= use
        assert sorted(priorities[int(name)] for name in victims) == lower[:count]


NOT_READY = {"status": {"conditions": []}}


@pytest.mark.parametrize(
    ("holders", "count", "budgets", "result"),
    [
        ([holder("a", [0], 0, DB), holder("b", [1], 5)], 1, [budget(0)], ["b"]),
        ([holder("a", [0], 0, DB), holder("b", [1], 5, DB)], 1, [budget(1)], ["a"]),
        ([holder("a", [0], 0, DB), holder("b", [1], 0, DB)], 2, [budget(1)], BUDGET_FORBIDS),
        ([holder("a", [0], 0, DB), holder("b", [1], 0, DB)], 2, [budget(2)], ["a", "b"]),
        ([holder("a", [0], 0, DB)], 2, [budget(5), budget(5, "second")], BUDGET_FORBIDS),
        ([holder("a", [0], 0, DB, NOT_READY)], 2, [budget(0)], BUDGET_FORBIDS),
        ([holder("a", [0], 0, DB, NOT_READY)], 2, [budget(0, unhealthyPodEvictionPolicy="AlwaysAllow")], ["a"]),
        ([holder("a", [0], 0, DB, {"metadata": {"namespace": "other"}})], 2, [budget(0)], ["a"]),
    ],
)
def test_a_budget_spares_its_pods_and_never_leaves_a_partial_set(holders, count, budgets, result):
    assert choose(holders, [0, 1], count, budgets=budgets) == result


def affinity(kind, key=HOST, app="db"):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}
    return {"spec": {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}}


PORT = with_container(ports=[{"hostPort": 80}])
DB_ELSEWHERE = [manifest("peer", 0, 0, DB, {"spec": {"nodeName": "node-2"}})]


@pytest.mark.parametrize(
    ("victim", "bystander", "patch", "fields", "hindrance"),
    [
        (with_container(cpu="4"), {}, with_container(cpu="4"), {}, None),
        ({}, with_container(cpu="3"), with_container(cpu="2"), {}, "has too little cpu left"),
        ({}, {}, {"spec": {"nodeSelector": {"zone": "b"}}}, {}, "does not match the pod's nodeSelector"),
        (PORT, {}, PORT, {}, None),
        ({}, PORT, PORT, {}, "has one of the pod's host ports in use"),
        (DB, {}, affinity("podAntiAffinity"), {}, None),
        ({}, DB, affinity("podAntiAffinity"), {}, "does not match the pod's anti-affinity"),
        ({}, {}, affinity("podAntiAffinity"), {"peers": DB_ELSEWHERE}, None),
        (
            {},
            {},
            affinity("podAntiAffinity", "zone"),
            {"peers": DB_ELSEWHERE},
            "does not match the pod's anti-affinity",
        ),
        ({}, affinity("podAntiAffinity"), DB, {}, "is ruled out by another pod's anti-affinity"),
        ({}, DB, affinity("podAffinity"), {}, None),
        (DB, {}, affinity("podAffinity"), {}, "does not match the pod's pod affinity"),
        ({}, {}, affinity("podAffinity") | DB, {}, None),
        ({}, {}, {}, {"volume_terms": [[NodeTerm()]]}, "cannot reach one of the pod's volumes"),
    ],
)
def test_nobody_is_evicted_for_a_pod_that_could_not_then_run(victim, bystander, patch, fields, hindrance):
    holders = [holder("victim", [0], 0, victim), holder("bystander", [1], 20, bystander)]
    assert choose(holders, [0], patch=patch, **fields) == (f"node-1 {hindrance}" if hindrance else ["victim"])


def test_no_further_victim_is_chosen_while_the_first_is_ending():
    ending = holder("first", [0], 0, ENDING, MARKED)
    assert choose([ending, holder("other", [1])], [0, 1], 2) == []
    assert choose([ending, holder("chosen-with-it", [1], 0, MARKED)], [0, 1], 2) == ["chosen-with-it"]


def test_nobody_is_evicted_from_a_device_that_goes_to_an_earlier_pod():
    promised = [AwaitedDevices("node-1", GPU, ["SIM-0"])]
    assert choose([holder("a", [0], 0), holder("b", [1], 5)], [0, 1], promised=promised) == ["b"]


def test_an_inventory_cannot_make_a_victim_of_a_pod_that_is_elsewhere_or_asks_for_no_device():
    assert choose([], [0], forged=[hold("SIM-0", pod="on-another-node")]) == []
    assert choose([holder("dns", [])], [0], forged=[hold("SIM-0", pod="dns")]) is None
