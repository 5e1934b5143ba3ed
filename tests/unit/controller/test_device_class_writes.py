"""The DeviceClasses that the operator creates, repairs and deletes."""

import pytest

from devledger.cluster.errors import ForbiddenError, NotFoundError
from devledger.cluster.kinds import CLAIMS, DEVICE_CLASSES
from devledger.controller.device_classes import MANAGED_BY_LABEL
from devledger.devices import dra
from tests.unit.controller.world import SWEEP_SECONDS
from tests.unit.placement.builders import GPU

CLASS = "sim-gpu.example.com"


@pytest.fixture(autouse=True)
async def operator(world):
    world.add_node()
    await world.start_operator()
    world.take_writes()


async def serve_through_dra(world, *resources):
    await world.report(resources=[{"name": name, "servedBy": "Devledger", "via": "DRA"} for name in resources])


async def test_a_cluster_that_uses_no_dra_is_not_polled(world):
    await world.run_for(3 * SWEEP_SECONDS)
    assert world.api.requests["list", "deviceclasses", 200] == 1


async def test_a_class_is_created_once_and_repaired_after_an_edit(world):
    await serve_through_dra(world, GPU)
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == [f"create deviceclasses/{CLASS}"]
    world.edit(DEVICE_CLASSES, CLASS, {"spec": {"extendedResourceName": None}})
    await world.run_for(SWEEP_SECONDS)
    assert world.api.stored(DEVICE_CLASSES, CLASS)["spec"]["extendedResourceName"] == GPU


async def test_an_unserved_class_stays_until_its_last_claim_has_gone(world):
    await serve_through_dra(world, GPU)
    requests = [{"exactly": {"deviceClassName": CLASS}}]
    world.edit(CLAIMS, "claim", {"spec": {"devices": {"requests": requests}}}, "default")
    await serve_through_dra(world)
    await world.run_for(SWEEP_SECONDS)
    assert world.api.stored(DEVICE_CLASSES, CLASS)
    world.api.remove(CLAIMS, "claim", "default")
    await world.run_for(SWEEP_SECONDS)
    assert world.api.stored(DEVICE_CLASSES, CLASS) is None


async def test_a_users_class_of_the_same_name_is_never_touched(world):
    world.edit(DEVICE_CLASSES, CLASS, {"spec": {}})
    await serve_through_dra(world, GPU)
    await serve_through_dra(world)
    assert world.take_writes() == []


async def test_a_refused_class_holds_up_no_other_and_is_tried_again(world):
    world.api.fail("create", DEVICE_CLASSES, ForbiddenError("denied by policy"))
    await serve_through_dra(world, "example.com/a", "example.com/b")
    assert world.take_writes() == ["create deviceclasses/b.example.com"]
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == ["create deviceclasses/a.example.com"]


async def test_a_cluster_without_the_dra_api_gets_its_class_once_it_has_the_api(world):
    world.api.fail("list", DEVICE_CLASSES, NotFoundError("the server could not find the requested resource"))
    await serve_through_dra(world, GPU)
    await world.run_for(SWEEP_SECONDS - 1)
    assert world.take_writes() == []
    await world.run_for(1)
    assert world.take_writes() == [f"create deviceclasses/{CLASS}"]


def put_vendors_class(world, name):
    world.edit(DEVICE_CLASSES, name, {"spec": {"selectors": [{"cel": {"expression": f"device.driver == '{name}'"}}]}})


@pytest.mark.parametrize(("resource", "taken"), [("amd.com/gpu", "gpu.amd.com"), (GPU, CLASS)])
async def test_a_class_gets_a_name_of_its_own_beside_a_vendors_and_keeps_it(world, resource, taken):
    put_vendors_class(world, taken)
    await serve_through_dra(world, resource)
    assert world.take_writes() == [f"create deviceclasses/{taken}.devledger.io"]
    world.api.remove(DEVICE_CLASSES, taken)
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == []


async def test_a_vendors_name_is_left_free_before_its_driver_is_installed(world):
    await serve_through_dra(world, "nvidia.com/gpu")
    assert world.take_writes() == ["create deviceclasses/gpu.nvidia.com.devledger.io"]


async def test_the_operators_class_under_a_vendors_name_stays_the_only_one(world):
    selectors = [{"cel": {"expression": dra.class_selector("nvidia.com/gpu")}}]
    spec = {"selectors": selectors, "extendedResourceName": "nvidia.com/gpu"}
    world.edit(DEVICE_CLASSES, "gpu.nvidia.com", {"metadata": {"labels": MANAGED_BY_LABEL}, "spec": spec})
    await serve_through_dra(world, "nvidia.com/gpu")
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == []


async def test_a_class_that_a_vendors_manifest_was_applied_over_is_given_up(world):
    await serve_through_dra(world, GPU)
    world.take_writes()
    put_vendors_class(world, CLASS)
    await world.run_for(2 * SWEEP_SECONDS)
    assert world.take_writes() == [f"create deviceclasses/{CLASS}.devledger.io"]
