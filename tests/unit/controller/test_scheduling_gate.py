import pytest

from devledger.api.status import Reservation
from devledger.controller.pins import scheduling_gate
from devledger.placement.decision import Release, Send
from tests.unit.placement.builders import GPU, pod

OURS, KUEUE = {"name": "devledger.io/pin"}, {"name": "kueue.x-k8s.io/admission"}
ZONE = {"key": "zone", "operator": "Exists"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
RESERVATION = Reservation(pod_uid="pinned", container="main", resource=GPU, ids=["SIM-0"])
LABEL = "excluded.devledger.io/1234"
NOT_EXCLUDED = {"key": LABEL, "operator": "DoesNotExist"}
INVITED = {"key": "invited.devledger.io/pod", "operator": "Exists"}
ON_HOSTS = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["a", "b"]}
SEND = Send("node-1", [RESERVATION], ["SIM-0"])


def named(operator, name):
    return {"key": "metadata.name", "operator": operator, "values": [name]}


@pytest.mark.parametrize(
    ("terms", "decision", "narrowed"),
    [
        ([], SEND, [{"matchFields": [named("In", "node-1")]}]),
        ([], Release(LABEL), [{"matchExpressions": [NOT_EXCLUDED]}, {"matchExpressions": [INVITED]}]),
        (
            [{"matchExpressions": [ZONE]}] * 2,
            Release(LABEL),
            [{"matchExpressions": [ZONE, NOT_EXCLUDED]}, {"matchExpressions": [ZONE, INVITED]}],
        ),
        ([], Release(LABEL, ("a", "b")), [{"matchExpressions": [ON_HOSTS, NOT_EXCLUDED]}]),
        ([{"matchExpressions": [ZONE]}], Release(), None),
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
