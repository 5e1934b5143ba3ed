import pytest

from devledger.api import names
from devledger.queries.free import SchedulableNode, compute_capacities
from tests.unit.placement.builders import GPU, cards, hold, inventory

FIRST_128 = [f"SIM-{n}" for n in range(128)]
PLACEHOLDER = hold(devices=[{"id": "unknown", "kubeletID": "SIM-0-3", "unknown": True}])
FINISHED = hold("SIM-0", endedAt="2026-01-02T00:00:00Z")


def node(status=None, **spec):
    return SchedulableNode.model_validate({"metadata": {"name": "node-1"}, "spec": spec, "status": status})


def counts(one, at=None):
    rows = compute_capacities([one], {"node-1": at} if at else {}).rows
    return [(row.used, row.unavailable, row.free, *row.incomplete) for row in rows]


def test_free_counts_only_what_a_new_pod_could_get():
    rows = cards(4, model="A100", replicas=2, changed={2: {"health": "Unhealthy"}, 3: {"ignored": True}})
    inventories = [
        inventory("a", rows, held=[hold("SIM-0")]),
        inventory("cordoned", rows),
        inventory("silent", rows, not_ready="AgentSilent"),
        inventory("opaque", [], foreign=["example.com/vf"], capacity=100, allocated=30),
    ]
    gpus, functions = compute_capacities(inventories, {"cordoned": node(unschedulable=True)}).rows
    assert (gpus.resource, gpus.model, gpus.capacity, gpus.used, gpus.free) == (GPU, "A100", 18, 1, 3)
    assert (gpus.unavailable, gpus.idle_devices, functions.free) == (14, 1, 70)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"foreign": [GPU], "capacity": 0}, (0, 8, 0)),
        ({"foreign": [GPU], "capacity": 0, "held": [hold("SIM-0")], "allocated": 1}, (1, 7, 0)),
        ({"foreign": [GPU], "capacity": 6, "held": [hold("SIM-0")], "allocated": 1}, (1, 2, 5)),
        ({"foreign": [GPU], "capacity": 8, "held": [PLACEHOLDER], "allocated": 1}, (1, 0, 7, "UnknownDevice")),
        ({"foreign": [GPU]}, (0, 8, 0)),
        ({"capacity": 8, "held": [FINISHED], "allocated": 0}, (0, 0, 8)),
        ({"held": [hold("SIM-0"), hold("SIM-0", container="init")], "allocated": 1}, (1, 0, 7)),
        ({"reserved": [{"podUID": "p", "container": "c", "resource": GPU, "ids": ["SIM-1"]}]}, (1, 0, 7)),
        ({"devices": cards(1, replicas=4), "held": [hold("SIM-0", exclusive=True)]}, (4, 0, 0)),
        ({"devices": cards(2, changed={0: {"health": "OfALaterRelease"}})}, (0, 1, 1)),
    ],
)
def test_used_unavailable_and_free(settings, expected):
    assert counts(inventory(**settings)) == [expected]


@pytest.mark.parametrize(
    ("fields", "marks"),
    [({"omitted": 2, "omittedDevices": {"SIM-128": 1, "SIM-129": 1}}, ()), ({}, ("ListCut",))],
)
def test_every_device_of_a_container_with_130_is_used(fields, marks):
    big = inventory(devices=cards(131), held=[hold(*FIRST_128, **fields)], capacity=131, allocated=130)
    assert counts(big) == [(130, 0, 1, *marks)]


def test_rows_that_outlive_their_resource_are_unavailable():
    renamed = inventory(devices=cards(1, source="kubelet", health="Unknown"), held=[FINISHED])
    assert counts(renamed.replace(status=renamed.status.replace(resources=[]))) == [(0, 1, 0)]


def test_a_device_that_is_held_through_another_resource_is_not_free():
    rows = cards(1, sameAs=["x.example/b=B-0"]) + cards(1, "x.example/b", "B-", sameAs=[f"{GPU}=SIM-0"])
    assert counts(inventory(devices=rows, held=[hold("SIM-0")])) == [(1, 0, 0), (0, 1, 0)]


@pytest.mark.parametrize(
    ("key", "effect", "free"),
    [
        (names.TAINT_KEY, "NoSchedule", 0),
        ("node.kubernetes.io/unreachable", "NoExecute", 0),
        ("ToBeDeletedByClusterAutoscaler", "NoSchedule", 0),
        ("nvidia.com/gpu", "NoSchedule", 8),
    ],
)
def test_a_node_that_is_out_of_order_has_nothing_free(key, effect, free):
    assert counts(inventory(), node(taints=[{"key": key, "effect": effect}])) == [(0, 8 - free, free)]


@pytest.mark.parametrize(
    ("status", "free"),
    [
        ({"allocatable": {GPU: "8"}, "conditions": [{"type": "Ready", "status": "True"}]}, 7),
        ({"allocatable": {GPU: "8"}, "conditions": [{"type": "Ready", "status": "False"}]}, 0),
        ({"allocatable": {GPU: "0"}}, 0),
    ],
)
def test_nothing_is_free_that_the_kubelet_does_not_offer(status, free):
    assert counts(inventory(held=[hold("SIM-0")], capacity=8), node(status)) == [(1, 7 - free, free)]
