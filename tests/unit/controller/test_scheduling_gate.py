import pytest

from devledger.api.status import Reservation
from devledger.controller.pins import scheduling_gate
from devledger.placement.decision import Release, Send
from devledger.placement.nodes import build_node_view
from tests.unit.placement.builders import GPU, cards, inventory, node, pod

OURS, KUEUE = {"name": "devledger.io/pin"}, {"name": "kueue.x-k8s.io/admission"}
ZONE = {"key": "zone", "operator": "Exists"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
RESERVATION = Reservation(pod_uid="pinned", container="main", resource=GPU, ids=["SIM-0"])
SEND = Send("node-1", [RESERVATION], ["SIM-0"])


def named(operator, name):
    return {"key": "metadata.name", "operator": operator, "values": [name]}


@pytest.mark.parametrize(
    ("terms", "decision", "narrowed"),
    [
        ([], SEND, [{"matchFields": [named("In", "node-1")]}]),
        ([], Release(["a", "b"]), [{"matchFields": [named("NotIn", "a"), named("NotIn", "b")]}]),
        ([{"matchExpressions": [ZONE]}], Release([]), None),
        (
            [{"matchExpressions": [ZONE]}, {"matchFields": [named("NotIn", "a")]}, {}],
            SEND,
            [
                {"matchExpressions": [ZONE], "matchFields": [named("In", "node-1")]},
                {"matchFields": [named("NotIn", "a"), named("In", "node-1")]},
                {},
            ],
        ),
    ],
)
def test_lifting_the_gate_only_narrows_the_pods_own_terms(terms, decision, narrowed):
    gated = pod(schedulingGates=[OURS, KUEUE], affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}})
    patch = scheduling_gate.build_lifting_patch(gated.replace(resource_version="7"), decision)
    assert (patch["metadata"], patch["spec"]["schedulingGates"]) == ({"resourceVersion": "7"}, [KUEUE])
    assert patch["spec"].get("affinity") == (narrowed and {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": narrowed}}})


@pytest.mark.parametrize(
    ("rivals", "contested"),
    [
        ([], False),
        ([pod(1)], False),
        ([pod(1), pod(1, "second")], True),
        ([pod(2)], True),
        ([pod(3)], False),
        ([pod(2, nodeSelector={"pool": "other"})], False),
        ([pod(2, nodeName="node-2")], False),
        ([pod(1, nodeName="node-1")], True),
        ([pod(1, "assigned", nodeName="node-1")], False),
        ([pod({"other.example/a": 2}, nodeName="node-1")], False),
    ],
)
def test_a_reservation_is_contested_while_unpinned_pods_could_use_up_its_node(rivals, contested):
    view = build_node_view(inventory(devices=cards(2), reserved=[RESERVATION]), node())
    assert scheduling_gate.is_contested(SEND, view, rivals, {"assigned"}) == contested
