import re

import pytest

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.controller.pins import quota, rewrite
from devledger.placement.nodes import build_node_view
from devledger.placement.pins import read_pod_pin
from tests.unit.placement.builders import GPU, ZIGBEE, cards, container, hold, inventory, pod

OURS, KUEUE = {"name": "devledger.io/pin"}, {"name": "kueue.x-k8s.io/admission"}
LINE = "sim-gpu.example.com.deviceclass.resource.k8s.io/devices"


def manifest(wants=1, metadata=None, **spec):
    metadata = {"annotations": {names.USE_ANNOTATION: "SIM-0"}} | (metadata or {"name": "pod"})
    return {"metadata": metadata, "spec": {"containers": [container("main", wants)], **spec}}


def admitted(obj, claimed=(GPU,), suffix="1"):
    obj = rewrite.restore_original(obj)
    return rewrite.rewrite_pinned_pod(obj, Pod.model_validate(obj), claimed, suffix)


@pytest.mark.parametrize(
    ("obj", "claimed", "gates"),
    [
        (manifest(), [], [OURS]),
        (manifest(schedulingGates=[KUEUE]), [], [KUEUE, OURS]),
        (manifest(schedulingGates=[OURS]), [], [OURS]),
        (manifest(nodeName="node-1"), [], []),
        (manifest(schedulingGates=[OURS, KUEUE]), [GPU], [KUEUE]),
        (manifest({GPU: 1, ZIGBEE: 1}), [GPU], [OURS]),
    ],
)
def test_a_new_pod_is_labelled_and_gated_once_unless_it_names_its_node_or_has_only_a_claim(obj, claimed, gates):
    after = admitted(obj, claimed)
    assert (after["metadata"]["labels"], after["spec"]["schedulingGates"]) == ({"devledger.io/pinned": "true"}, gates)


def test_a_limit_becomes_a_claim_and_is_still_read_as_written():
    obj = manifest({GPU: "2", "cpu": "1"})
    obj["spec"]["containers"][0]["resources"]["requests"] = {GPU: "2"}
    after = admitted(obj)

    resources = {"limits": {"cpu": "1"}, "requests": {}, "claims": [{"name": "devledger-pin"}]}
    assert after["spec"]["containers"] == [{"name": "main", "resources": resources}]
    read = Pod.model_validate(after)
    assert list(read.requests()) == [("main", GPU, 2)]
    assert (read.claimed, read.pin_claim, read.written_claims) == ({GPU}, "pod-pin-1", [])


def test_a_pod_that_is_admitted_again_comes_out_as_if_it_were_new():
    obj = manifest(2, initContainers=[container("init", 1)], schedulingGates=[KUEUE])
    assert admitted(admitted(obj), suffix="2") == admitted(obj, suffix="2")
    back = Pod.model_validate(admitted(admitted(obj), claimed=()))
    assert (list(back.requests()), back.claims, back.claimed) == ([("init", GPU, 1), ("main", GPU, 2)], [], set())


@pytest.mark.parametrize("forged", ["[", "[]", '{"main": 1}', '{"main": {"cpu": 1}}', '{"main": {"a.b/c": "x"}}'])
def test_an_annotation_that_the_webhook_could_not_have_written_leaves_the_claim_the_users_own(forged):
    claims = [{"name": "devledger-pin", "resourceClaimName": "mine"}]
    obj = manifest({}, {"annotations": {names.CLAIMED_ANNOTATION: forged}}, resourceClaims=claims)
    assert len(Pod.model_validate(obj).written_claims) == 1
    assert not Pod.model_validate(rewrite.restore_original(obj)).annotations


@pytest.mark.parametrize("metadata", [{"generateName": "web-"}, {"name": "a" * 47 + "." + "b" * 200}])
def test_a_claims_name_is_valid_whatever_the_pods(metadata):
    assert re.fullmatch("[a-z]{1,48}-pin-1", Pod.model_validate(admitted(manifest(metadata=metadata))).pin_claim)


def test_a_container_names_last_the_request_that_fewest_others_have():
    obj = manifest(initContainers=[container("init", 1)], containers=[container("a", 2), container("b", 1)])
    read = Pod.model_validate(admitted(obj))
    assert {spec.name: [use.request for use in spec.claims] for spec in read.all_containers} == {
        "init": ["device-0"],
        "a": ["device-0", "device-1"],
        "b": ["device-2"],
    }


def way(of, *inventories):
    return rewrite.choose_claimed_resources(
        of, read_pod_pin(of), [build_node_view(state, None) for state in inventories]
    )


@pytest.mark.parametrize(
    ("asking", "held", "claimed"),
    [
        (pod(use="SIM-0"), [], {GPU}),
        (pod(use="SIM-0"), [hold("SIM-0")], set()),
        (pod(use="dra/SIM-0"), [hold("SIM-0")], {GPU}),
        (pod(use="plugin/SIM-0"), [], set()),
        (pod(use="SIM-0", nodeSelector={"kubernetes.io/hostname": "plugin"}), [], set()),
    ],
)
def test_where_nodes_differ_a_pod_takes_the_way_of_the_closest_and_is_told(asking, held, claimed):
    choice = way(asking, inventory("dra", via="DRA", held=held), inventory("plugin"))
    assert choice.claimed == claimed
    assert choice.warning.endswith("only on those" if claimed else "only on the others")


def test_where_nodes_agree_there_is_nothing_to_tell():
    assert way(pod(use="SIM-0"), inventory(via="DRA")) == ({GPU}, None)
    assert way(pod(use="SIM-0", nodeName="b"), inventory("a", via="DRA"), inventory("b")) == (set(), None)


@pytest.mark.parametrize(
    ("asking", "why"),
    [
        (pod(use="SIM-0", nodeName="node-1"), "use a nodeSelector"),
        (pod(annotations={names.MEMORY_ANNOTATION: "1Gi"}), "shareMemory: true"),
        (pod(33, avoid="SIM-0"), "a claim holds 32"),
    ],
)
def test_what_no_claim_can_do_is_refused(asking, why):
    with pytest.raises(InputError, match=why):
        way(asking, inventory(devices=cards(40), via="DRA"))


def limited(by_name=None, by_class=None, **spec):
    hard = {key: value for key, value in ((f"requests.{GPU}", by_name), (LINE, by_class)) if value}
    return {"metadata": {"name": "team"}, "spec": {"hard": hard, **spec}}


def of_class(name):
    return {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [name]}]}


@pytest.mark.parametrize(
    ("quotas", "refused"),
    [
        ([], False),
        ([limited(by_class="2")], False),
        ([limited("2")], True),
        ([limited("2", "2")], False),
        ([limited("2", "3")], True),
        ([limited("2"), limited(by_class="1")], False),
        ([limited("2", "2", scopes=["NotTerminating"])], True),
        ([limited("2", scopes=["Terminating"])], False),
        ([limited("2", scopeSelector=of_class("high"))], True),
        ([limited("2", scopeSelector=of_class("low"))], False),
    ],
)
def test_a_quota_on_the_resources_name_needs_one_as_strict_on_its_class(quotas, refused):
    why = quota.find_refusal(pod(priorityClassName="high"), [GPU], quotas, classes={}, server_version=(1, 34))
    assert why.endswith(f'{LINE}: "2"') if refused else why is None
