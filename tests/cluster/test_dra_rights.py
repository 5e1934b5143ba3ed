"""How far the rights for DRA reach under the shipped roles and admission policies."""

import pytest

from devledger.controller import device_classes
from devledger.devices import dra
from tests.cluster.test_security import agent_of, operator_of, refused
from tests.support.cluster import resource
from tests.support.dra import API, DRA_GPU, request
from tests.support.waiting import eventually

OURS = [{"cel": {"expression": dra.class_selector(DRA_GPU)}}]
WIDER = [{"cel": {"expression": dra.class_selector(DRA_GPU) + " || true"}}]


@pytest.fixture
def here(simulated_cluster):
    return simulated_cluster


def labelled(body, **metadata):
    return body | {"metadata": body["metadata"] | {"labels": device_classes.MANAGED_BY_LABEL} | metadata}


def test_an_agent_writes_only_its_own_nodes_slices(here):
    def slice_of(name, node, driver=dra.DRIVER, pool=None):
        spec = {"driver": driver, "nodeName": node, "pool": {"name": pool or node, "resourceSliceCount": 1}}
        return resource("ResourceSlice", name, API, spec=spec)

    agent, only_its_own = agent_of(here, "node-1"), "may write only the slices of devledger.io for that node"
    others = [slice_of("node", "node-2"), slice_of("driver", "node-1", "other.example")]
    for other in (*others, slice_of("pool", "node-1", pool="node-2")):
        with refused(only_its_own):
            agent.create(other)
    for made in map(here.create, others):
        name = made["metadata"]["name"]
        with refused(only_its_own):
            agent.request("PUT", agent.path("resourceslices", name), made)
        with refused(only_its_own):
            agent.delete("resourceslices", name)

    agent.create(slice_of("own", "node-1"))
    agent.delete("resourceslices", "own")


def test_the_operator_keeps_only_its_own_classes_of_its_own_driver(here):
    operator = operator_of(here)
    users = here.create(resource("DeviceClass", "users", API, spec={"selectors": OURS}))

    with refused("only DeviceClasses that have its label"):
        operator.request("PUT", operator.path("deviceclasses", "users"), labelled(users))
    with refused("only DeviceClasses that have its label"):
        operator.delete("deviceclasses", "users")
    for spec in ({}, {"selectors": WIDER}):
        with refused("only devices of devledger.io"):
            operator.create(labelled(resource("DeviceClass", "wide", API, spec=spec)))


def test_the_operator_claims_only_its_own_drivers_devices_for_a_pod(here):
    operator, pod = operator_of(here), here.run_pod()
    owners = [{"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}]

    def claim(name, owners=owners, **changed):
        asked = request() | {"exactly": request()["exactly"] | {"selectors": OURS} | changed}
        body = resource("ResourceClaim", name, API, spec={"devices": {"requests": [asked]}})
        return labelled(body, ownerReferences=owners)

    for wrong in (claim("a", owners=[]), claim("b", selectors=[]), claim("c", selectors=WIDER)):
        with refused("may claim only devices of devledger.io"):
            operator.create(wrong, here.namespace)
    here.create(claim("users") | {"metadata": {"name": "users"}})
    with refused("only claims that have its label"):
        operator.delete("resourceclaims", "users", here.namespace)

    for name in ("waiting", "filled"):
        operator.create(claim(name), here.namespace)
    result = {"request": "cards", "driver": dra.DRIVER, "pool": "node-1", "device": "sim-0"}
    here.patch(
        "resourceclaims", "filled", {"status": {"allocation": {"devices": {"results": [result]}}}}, subresource="status"
    )
    operator.delete("resourceclaims", "waiting", here.namespace)
    with refused("no claim that has its devices"):
        operator.delete("resourceclaims", "filled", here.namespace)


def test_from_a_nodes_status_the_operator_removes_only_a_resource_of_which_it_has_none(here):
    operator = operator_of(here)
    here.create(resource("Node", "stale", "v1", status={"capacity": {"cpu": "0", "a.example/x": "1", DRA_GPU: "0"}}))

    def patch(status):
        return operator.patch("nodes", "stale", {"status": status}, subresource="status")["status"]

    for capacity in ({"cpu": None}, {"a.example/x": None}, {DRA_GPU: "1"}, {"b.example/x": "0"}):
        with refused("may only remove an extended resource"):
            patch({"capacity": capacity})
    with refused("may only remove an extended resource"):
        patch({"conditions": [{"type": "Ready", "status": "True"}]})
    left = patch({"capacity": {DRA_GPU: None}, "allocatable": {DRA_GPU: None}})
    assert left["capacity"] == left["allocatable"] == {"cpu": "0", "a.example/x": "1"}
    here.delete("nodes", "stale")
    eventually(lambda: not here.get("deviceinventories", "stale"))
