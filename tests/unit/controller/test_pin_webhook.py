"""What the author of a pod gets back from admission."""

import asyncio

import pytest

from devledger.api import names
from devledger.cluster.errors import ForbiddenError, InvalidError, ServerUnavailableError
from devledger.cluster.kinds import INVENTORIES, QUOTAS
from devledger.devices import dra
from tests.unit.controller.pin_cluster import NAMESPACE, PinCluster, manifest
from tests.unit.placement.builders import GPU

GATE = {"name": names.SCHEDULING_GATE}
CLASS_QUOTA_KEY = f"{dra.class_name(GPU)}.deviceclass.resource.k8s.io/devices"


@pytest.fixture
async def operator():
    async with PinCluster().running() as running:
        yield running


def put_quota(operator, hard, namespace=NAMESPACE):
    operator.client.put(QUOTAS, {"metadata": {"name": "gpus", "namespace": namespace}, "spec": {"hard": hard}})


async def test_a_pod_without_a_pin_is_unchanged_even_while_the_operator_starts(operator):
    operator.listed.clear()
    assert await operator.webhook.admit(manifest()) == (manifest(), [])


async def test_under_a_device_plugin_a_pod_is_gated_and_keeps_its_limit(operator):
    await operator.add_node()
    pod, warnings = await operator.webhook.admit(manifest(use="SIM-0"))
    assert (pod["spec"]["schedulingGates"], warnings) == ([GATE], [])
    assert pod["spec"]["containers"] == manifest()["spec"]["containers"]


async def test_under_dra_the_limit_becomes_a_claim_and_admission_writes_nothing(operator):
    await operator.add_node(via="DRA")
    pod, _ = await operator.webhook.admit(manifest(use="SIM-0"))
    assert pod["spec"]["schedulingGates"] == []
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {}
    assert pod["spec"]["resourceClaims"][0]["resourceClaimName"].startswith("pod-pin-")
    assert operator.client.writes == []


async def test_a_copy_of_an_admitted_pod_gets_a_claim_of_its_own(operator):
    await operator.add_node(via="DRA")
    original, _ = await operator.webhook.admit(manifest(use="SIM-0"))
    copy, _ = await operator.webhook.admit(original)
    assert copy["spec"]["resourceClaims"] != original["spec"]["resourceClaims"]
    assert copy["spec"]["containers"] == original["spec"]["containers"]


async def test_a_pinned_pod_is_admitted_only_once_all_inventories_are_known(operator):
    operator.listed.clear()
    admission = asyncio.create_task(operator.webhook.admit(manifest(use="SIM-0")))
    await operator.settle()
    await operator.add_node(via="DRA")
    operator.listed.set()
    pod, _ = await admission
    assert "resourceClaims" in pod["spec"]


async def test_avoiding_an_unknown_device_gets_a_warning_until_a_node_has_it(operator):
    await operator.add_node(devices=2)
    _, warnings = await operator.webhook.admit(manifest(avoid="SIM-3"))
    assert warnings == ["the pod avoids SIM-3, which no node has; compare with `devledger devices`"]
    await operator.add_node(devices=4)
    _, warnings = await operator.webhook.admit(manifest(avoid="SIM-3"))
    assert warnings == []


async def test_a_pod_is_warned_if_only_some_nodes_use_dra(operator):
    await operator.add_node("node-1", via="DRA")
    await operator.add_node("node-2")
    pod, (warning,) = await operator.webhook.admit(manifest(use="node-2/SIM-0"))
    assert pod["spec"]["schedulingGates"] == [GATE]
    assert warning.endswith("this pinned pod can run only on the others")


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        (manifest(uses="SIM-0"), "did you mean devledger.io/use"),
        (manifest(use="SIM-0", spec={"resourceClaims": [{"name": "own"}]}), "a pod with resourceClaims"),
        (manifest(use="SIM-0", spec={"nodeName": "no-agent"}), f"does not serve {GPU} on no-agent"),
        (manifest(memory="1Gi"), f"no node shares {GPU} by memory"),
    ],
    ids=["misspelled", "own claims", "nodeName without an agent", "memory that no node shares"],
)
async def test_a_pin_that_could_never_be_kept_is_refused(operator, pod, words):
    await operator.add_node()
    with pytest.raises(ForbiddenError, match=words):
        await operator.webhook.admit(pod)


async def test_a_malformed_pod_is_refused_as_invalid(operator):
    with pytest.raises(InvalidError, match="priority"):
        await operator.webhook.admit(manifest(use="SIM-0", spec={"priority": "high"}))


async def test_a_pod_may_name_a_node_that_can_steer_it_even_if_that_nodes_spec_is_invalid(operator):
    await operator.add_node()
    operator.client.put(INVENTORIES, operator.client.stored(INVENTORIES, "node-1") | {"spec": {"resources": 7}})
    pod, _ = await operator.webhook.admit(manifest(use="SIM-0", spec={"nodeName": "node-1"}))
    assert pod["spec"]["schedulingGates"] == []


async def test_a_claim_is_refused_until_the_namespaces_quota_counts_it(operator):
    await operator.add_node(via="DRA")
    put_quota(operator, {f"requests.{GPU}": "1"}, namespace="another")
    put_quota(operator, {f"requests.{GPU}": "2"})
    with pytest.raises(ForbiddenError, match=f'{CLASS_QUOTA_KEY}: "2"'):
        await operator.webhook.admit(manifest(use="SIM-0"))

    put_quota(operator, {f"requests.{GPU}": "2", CLASS_QUOTA_KEY: "2"})
    pod, _ = await operator.webhook.admit(manifest(use="SIM-0"))
    assert "resourceClaims" in pod["spec"]


@pytest.mark.parametrize(
    ("verb", "kind", "spec", "words"),
    [
        ("list", QUOTAS, {}, "cannot read the namespace's quotas: no right"),
        ("get", INVENTORIES, {"nodeName": "node-1"}, "cannot read the node's inventory: no right"),
    ],
    ids=["quotas", "inventory"],
)
async def test_a_failed_read_admits_no_pod_and_is_not_blamed_on_the_pod(operator, verb, kind, spec, words):
    await operator.add_node(via="DRA")
    operator.client.fail(verb, kind, ForbiddenError("no right"))
    with pytest.raises(ServerUnavailableError, match=words):
        await operator.webhook.admit(manifest(use="SIM-0", spec=spec))
