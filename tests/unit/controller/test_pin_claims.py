"""Pods whose devices come through DRA: the ResourceClaim that the operator makes, and the devices that it keeps."""

import pytest

from devledger.cluster.errors import (
    BadRequestError,
    ForbiddenError,
    InvalidError,
    NotFoundError,
    ServerUnavailableError,
)
from devledger.cluster.kinds import CLAIMS
from devledger.devices import dra
from tests.support.memory_client import merge_patch
from tests.unit.controller.pin_cluster import NAMESPACE, SWEEP_SECONDS, PinCluster, manifest
from tests.unit.placement.builders import GPU, hold, sims


@pytest.fixture
async def operator():
    async with PinCluster().running() as running:
        yield running


def list_expressions(claim):
    expressions = []
    for request in claim["spec"]["devices"]["requests"]:
        expressions += [selector["cel"]["expression"] for selector in request["exactly"]["selectors"]]
    return expressions


def list_named_devices(claim):
    text = " ".join(list_expressions(claim))
    return [device_id for device_id in sims(*range(8)) if device_id in text]


async def create_pod_whose_claim_names_its_devices(operator):
    """No constraint can express a pair of devices in a topology with links."""
    await operator.add_node(devices=8, via="DRA", topology="kunlun-p800")
    await operator.create_pod(manifest(devices=2, use="SIM-0,SIM-1,SIM-4,SIM-5"))
    assert list_named_devices(operator.claim()) == sims(0, 1)


async def test_a_pod_gets_a_claim_that_it_owns_and_that_allows_only_its_devices(operator):
    await operator.add_node(via="DRA")
    await operator.create_pod(manifest(use="SIM-1"))
    claim = operator.claim()
    assert [(owner["kind"], owner["uid"]) for owner in claim["metadata"]["ownerReferences"]] == [("Pod", "pod")]
    assert list_named_devices(claim) == ["SIM-1"]
    assert list_expressions(claim)[0] == dra.class_selector(GPU)
    assert (operator.is_gated(), operator.reserved()) == (False, {})


async def test_there_is_no_claim_until_some_node_has_the_device(operator):
    await operator.add_node("node-1", via="DRA")
    await operator.create_pod(manifest(use="SIM-3"))
    assert operator.claim() is None
    assert "no node has SIM-3" in operator.why_pending()
    await operator.add_node("node-2", devices=4, via="DRA")
    assert list_named_devices(operator.claim()) == ["SIM-3"]


async def test_a_busy_device_is_kept_for_the_pod_until_it_is_scheduled(operator):
    await operator.add_node(via="DRA", held=[hold("SIM-0")])
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.reserved() == {"pod": ["SIM-0"]}
    await operator.report_holds("node-1")
    assert operator.reserved() == {"pod": ["SIM-0"]}
    await operator.change_pod("pod", {"spec": {"nodeName": "node-1"}})
    assert operator.reserved() == {}


async def test_a_free_device_is_given_up_if_the_scheduler_does_not_use_it(operator):
    await operator.add_node(via="DRA", held=[hold("SIM-0")])
    await operator.create_pod(manifest(use="SIM-0"))
    await operator.report_holds("node-1")
    await operator.pass_time(20)
    assert operator.reserved() == {"pod": ["SIM-0"]}
    await operator.pass_time(1)
    assert operator.reserved() == {}
    assert operator.why_pending() == "Unschedulable: node-1 has the devices, but was not chosen by the scheduler"


async def test_a_deleted_claim_is_made_again_at_the_next_sweep(operator):
    await operator.add_node(via="DRA", held=[hold("SIM-0")])
    await operator.create_pod(manifest(use="SIM-0"))
    operator.client.remove(CLAIMS, operator.claim()["metadata"]["name"], NAMESPACE)
    await operator.pass_time(SWEEP_SECONDS)
    assert list_named_devices(operator.claim()) == ["SIM-0"]


async def test_a_new_operator_leaves_a_correct_claim_alone(operator):
    await operator.add_node(via="DRA")
    await operator.create_pod(manifest(use="SIM-0"))
    before = operator.claim()
    await operator.restart_operator()
    assert operator.claim() == before


async def test_a_claim_that_names_its_devices_is_replaced_when_one_is_lost(operator):
    await create_pod_whose_claim_names_its_devices(operator)
    await operator.report_holds("node-1", hold("SIM-0"))
    assert list_named_devices(operator.claim()) == sims(4, 5)
    assert operator.reserved() == {"pod": sims(4, 5)}


@pytest.mark.parametrize(
    "mismatch",
    [{"container": "other"}, {"ids": sims(4)}, {"ids": sims(1, 4, 5)}],
    ids=["container", "too few devices", "too many devices"],
)
async def test_a_reservation_that_does_not_match_its_pod_is_replaced_and_holds_up_no_other_pod(operator, mismatch):
    reservation = {"podUID": "pod", "container": "main", "resource": GPU, "ids": sims(4, 5)} | mismatch
    operator.leading.clear()
    await operator.add_node(devices=8, via="DRA", topology="kunlun-p800", reserved=[reservation])
    await operator.create_pod(manifest(devices=2, use="SIM-0,SIM-1,SIM-4,SIM-5"))
    await operator.create_pod(manifest("bystander", use="SIM-7"))
    operator.leading.set()
    await operator.settle()
    assert operator.reserved() == {"pod": sims(0, 1)}
    assert list_named_devices(operator.claim()) == sims(0, 1)
    assert list_named_devices(operator.claim("bystander")) == sims(7)


@pytest.mark.parametrize(
    "by_scheduler",
    [{"metadata": {"finalizers": ["resource.kubernetes.io/delete-protection"]}}, {"status": {"allocation": {"a": 1}}}],
    ids=["finalizer", "allocation"],
)
async def test_an_outdated_claim_is_replaced_only_once_the_scheduler_has_let_go_of_it(operator, by_scheduler):
    await create_pod_whose_claim_names_its_devices(operator)
    untouched = operator.claim()
    operator.client.put(CLAIMS, merge_patch(untouched, by_scheduler))
    await operator.report_holds("node-1", hold("SIM-0"))
    assert list_named_devices(operator.claim()) == sims(0, 1)

    operator.client.put(CLAIMS, untouched)
    await operator.pass_time(1)
    assert list_named_devices(operator.claim()) == sims(4, 5)


async def test_somebody_elses_claim_of_the_same_name_is_neither_used_nor_deleted(operator):
    await operator.add_node(via="DRA")
    operator.leading.clear()
    await operator.create_pod(manifest(use="SIM-0"))
    name = operator.pod()["spec"]["resourceClaims"][0]["resourceClaimName"]
    foreign = operator.client.put(CLAIMS, {"metadata": {"name": name, "namespace": NAMESPACE}, "spec": {}})
    operator.leading.set()
    await operator.settle()
    assert operator.claim() == foreign
    assert operator.why_pending().endswith(f"another claim has the name {name}; create the pod again")


@pytest.mark.parametrize("error_type", [BadRequestError, ForbiddenError, NotFoundError, InvalidError])
async def test_a_refused_claim_shows_in_the_binding_and_keeps_no_device(operator, error_type):
    await operator.add_node(via="DRA", held=[hold("SIM-0")])
    operator.client.fail("create", CLAIMS, error_type("exceeded quota"), times=100)
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.why_pending().startswith("ClaimRefused: ")
    assert operator.why_pending().endswith(": exceeded quota")
    assert operator.reserved() == {}


async def test_a_refusal_is_forgotten_once_the_claim_is_accepted(operator):
    await operator.add_node(via="DRA", held=[hold("SIM-0")])
    operator.client.fail("create", CLAIMS, ForbiddenError("exceeded quota"), times=3)
    await operator.create_pod(manifest(use="SIM-0"))
    assert operator.why_pending().startswith("ClaimRefused")
    for _ in range(3):
        await operator.pass_time(2)
    assert operator.why_pending().startswith("DeviceBusy")
    assert list_named_devices(operator.claim()) == ["SIM-0"]


async def test_an_outage_is_not_reported_as_a_refusal(operator):
    await operator.add_node(via="DRA")
    operator.client.fail("create", CLAIMS, ServerUnavailableError("down"))
    await operator.create_pod(manifest(use="SIM-0"))
    assert (operator.claim(), operator.why_pending()) == (None, None)
    await operator.pass_time(2)
    assert list_named_devices(operator.claim()) == ["SIM-0"]
