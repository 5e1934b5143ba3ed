"""Pinned pods in the queues of Volcano, Kueue and KAI Scheduler, and under a quota."""

import pytest

from devledger.api import kai, names
from devledger.cluster.errors import ForbiddenError, NotFoundError
from devledger.cluster.kinds import DEVICE_CLASSES, QUOTAS
from devledger.controller.pins.node_capacity import compute_pod_requests, measure_node_capacity
from devledger.devices import dra
from tests.support.queues import KUEUE_GATE, KUEUE_PARENT, VOLCANO_GATE
from tests.unit.controller.pin_cluster import NAMESPACE, PinCluster, manifest
from tests.unit.placement.builders import GPU

KAI = {"schedulerName": "kai-scheduler"}


@pytest.fixture
async def operator():
    async with PinCluster().running() as running:
        yield running


def gated(*gates):
    return {"schedulingGates": [{"name": gate} for gate in gates]}


async def test_the_pins_gate_goes_after_kueues_and_before_volcanos(operator):
    await operator.add_node()
    await operator.create_pod(manifest(use="SIM-1", spec=gated(KUEUE_GATE, VOLCANO_GATE)))
    assert (operator.is_gated(), operator.reserved()) == (True, {})
    assert operator.why_pending().endswith(f"are gone: {KUEUE_GATE}")

    await operator.change_pod("pod", {"spec": gated(VOLCANO_GATE, names.SCHEDULING_GATE)})
    assert (operator.node_sent_to(), operator.reserved()) == ("node-1", {"pod": ["SIM-1"]})
    assert operator.pod()["spec"]["schedulingGates"] == [{"name": VOLCANO_GATE}]


async def test_a_pod_in_a_full_volcano_queue_gives_up_its_device_until_it_is_admitted(operator):
    await operator.add_node()
    await operator.create_pod(manifest(use="SIM-1", spec=gated(VOLCANO_GATE)))
    await operator.pass_time(59)
    assert operator.reserved() == {"pod": ["SIM-1"]}
    await operator.pass_time(2)
    assert operator.reserved() == {}
    assert operator.why_pending() == f"SchedulingGated: the pod waits for Volcano to lift its gate {VOLCANO_GATE}"

    await operator.pass_time(3600)
    await operator.change_pod("pod", {"spec": gated()})
    assert operator.reserved() == {"pod": ["SIM-1"]}


async def test_a_binding_loses_only_those_parts_of_a_pin_that_the_pod_has(operator):
    await operator.add_node()
    pod = manifest(use="SIM-1", avoid="SIM-0")
    pod["metadata"]["annotations"]["note"] = "the same"
    await operator.create_pod(pod)
    changes = {names.AVOID_ANNOTATION: "SIM-1", names.EXCLUSIVE_ANNOTATION: "true", "note": "the same"}
    metadata = pod["metadata"] | {"annotations": pod["metadata"]["annotations"] | changes}

    admitted = await operator.webhook.admit_node_binding({"metadata": metadata})
    assert admitted["metadata"]["annotations"] == changes
    with pytest.raises(NotFoundError, match='pods "gone" not found'):
        await operator.webhook.admit_node_binding({"metadata": metadata | {"name": "gone"}})


@pytest.mark.parametrize(
    ("parent", "is_refused"),
    [(None, True), ("deployment", True), ("statefulset", False), ("leaderworkerset.x-k8s.io/leaderworkerset", False)],
)
async def test_under_dra_a_pod_is_refused_if_kueue_would_see_its_claim(operator, parent, is_refused):
    await operator.add_node(via="DRA")
    pod = manifest(use="SIM-0", spec=gated(KUEUE_GATE))
    if parent:
        pod["metadata"]["annotations"][KUEUE_PARENT] = parent
    if is_refused:
        with pytest.raises(ForbiddenError, match="on a Job or a StatefulSet"):
            await operator.webhook.admit(pod)
    else:
        await operator.create_pod(pod)
        assert operator.claim()


async def test_where_nodes_differ_a_pod_of_kueue_takes_the_device_plugin(operator):
    await operator.add_node("node-1", via="DRA")
    await operator.add_node("node-2")
    first_pass, _ = await operator.webhook.admit(manifest(use="SIM-0"))
    assert first_pass["spec"]["resourceClaims"]

    second_pass, _ = await operator.webhook.admit(first_pass | {"spec": first_pass["spec"] | gated(KUEUE_GATE)})
    assert second_pass["spec"]["resourceClaims"] == []
    assert second_pass["spec"]["containers"][0]["resources"]["limits"] == {GPU: "1"}


async def test_the_claim_of_a_pod_of_kai_names_its_queue(operator):
    await operator.add_node(via="DRA")
    pod = manifest(use="SIM-0", spec=KAI)
    with pytest.raises(ForbiddenError, match=f"add the label {kai.QUEUE_LABEL} to the pod"):
        await operator.webhook.admit(pod)
    pod["metadata"]["labels"] = {"kai.scheduler/queue": "team-a"}
    await operator.create_pod(pod)
    assert operator.claim()["metadata"]["labels"]["kai.scheduler/queue"] == "team-a"


@pytest.mark.parametrize(
    ("version", "class_spec", "scopes_of_quotas", "is_refused"),
    [
        ((1, 34), {"extendedResourceName": GPU}, [[]], True),
        ((1, 35), {"extendedResourceName": GPU}, [[]], False),
        ((1, 36), {}, [[]], True),
        ((1, 36), {"extendedResourceName": GPU}, [["NotTerminating"]], True),
        ((1, 36), {"extendedResourceName": GPU}, [["NotTerminating"], []], False),
    ],
    ids=["too old", "counted", "feature gate off", "scoped", "scoped, beside one as strict"],
)
async def test_a_pod_is_refused_only_if_no_quota_would_count_its_claim(
    operator, version, class_spec, scopes_of_quotas, is_refused
):
    await operator.add_node(via="DRA")
    operator.client.server_version = version
    operator.client.put(DEVICE_CLASSES, {"metadata": {"name": dra.class_name(GPU)}, "spec": class_spec})
    for number, scopes in enumerate(scopes_of_quotas):
        spec = {"hard": {f"requests.{GPU}": "2"}, "scopes": scopes}
        operator.client.put(QUOTAS, {"metadata": {"name": f"quota-{number}", "namespace": NAMESPACE}, "spec": spec})

    if is_refused:
        with pytest.raises(ForbiddenError, match="does not count under"):
            await operator.webhook.admit(manifest(use="SIM-0"))
    else:
        await operator.create_pod(manifest(use="SIM-0"))
        assert operator.claim()


@pytest.mark.parametrize(
    ("memory", "fits"),
    [("1T", True), ("1Ti", True), ("2e12", True), ("0.002P", True), ("3T", False), ("1Pi", False), ("1E", False)],
)
def test_a_pods_memory_is_compared_with_the_nodes_as_kubernetes_reads_both(memory, fits):
    pod = {"spec": {"containers": [{"resources": {"requests": {"memory": memory}}}]}}
    capacity = measure_node_capacity({"status": {"allocatable": {"memory": "2113412344Ki"}}}, [])
    assert capacity.find_shortages(compute_pod_requests(pod)) == ([] if fits else ["memory"])


async def test_the_webhook_refuses_a_misspelled_key_and_warns_of_an_unknown_one(operator):
    await operator.add_node()
    with pytest.raises(ForbiddenError, match="did you mean index"):
        await operator.webhook.admit(manifest(select="idnex!=0"))
    _, (warning,) = await operator.webhook.admit(manifest(select="rack!=7"))
    assert "no device has rack" in warning
