"""What the operator writes to bindings as agents report and pods come and go."""

import pytest

from devledger.cluster.errors import ApiError, BadRequestError, ForbiddenError, NamespaceTerminatingError
from devledger.cluster.kinds import BINDINGS, EVENTS, PODS
from devledger.controller.bindings.plan import build_pending_binding
from tests.support.clock import settle
from tests.unit.controller.world import LEASE_SECONDS, NODE, SWEEP_SECONDS
from tests.unit.placement.builders import hold, pod

END = "2026-01-01T01:00:00Z"
REMOVED = {"reason": "DeviceRemoved", "message": "SIM-0 is gone"}


@pytest.fixture
async def operator(world):
    world.add_node()
    world.add_pod(labels={"app": "train", "secret": "no"})
    operator = await world.start_operator()
    world.take_writes()
    return operator


@pytest.fixture
async def bound(world, operator):
    await world.report(assignments=[hold("SIM-0")])
    world.take_writes()


async def test_a_reported_pod_gets_a_binding_that_it_owns_in_one_write(world, operator):
    await world.report(assignments=[hold("SIM-0")])
    binding = world.binding()
    assert binding["spec"] == {"podName": "holder", "podUID": "holder", "nodeName": NODE}
    assert (binding["status"]["phase"], binding["status"]["deviceIDs"]) == ("Bound", "SIM-0")
    assert binding["metadata"]["labels"] == {"device.devledger.io/SIM-0": "", "app": "train"}
    assert [owner["uid"] for owner in binding["metadata"]["ownerReferences"]] == ["holder"]
    assert world.take_writes() == ["create devicebindings/holder"]


async def test_neither_sweeps_nor_a_restart_write_when_nothing_has_changed(world, operator, bound):
    await world.run_for(2 * SWEEP_SECONDS)
    await world.stop(operator)
    await world.start_operator()
    await world.run_for(2 * SWEEP_SECONDS)
    assert world.take_writes() == []


@pytest.mark.parametrize(
    "claimed",
    [hold("SIM-0", pod="nobody"), hold("SIM-0", podUID="another-uid"), hold("SIM-0", pod="elsewhere")],
    ids=["no such pod", "another UID", "another node"],
)
async def test_a_report_that_the_pod_does_not_confirm_makes_no_binding_and_is_checked_once(world, operator, claimed):
    world.add_pod("elsewhere", node="node-2")
    await world.report(assignments=[claimed])
    await world.run_for(2 * SWEEP_SECONDS)
    assert world.take_writes() == []
    assert world.api.requests["get", "pods", 200] + world.api.requests["get", "pods", 404] == 1


@pytest.mark.parametrize(
    ("verb", "kind", "error"),
    [("get", PODS, BadRequestError("not a name")), ("create", BINDINGS, NamespaceTerminatingError("terminating"))],
)
async def test_a_binding_that_can_never_be_made_is_not_retried(world, operator, verb, kind, error):
    world.api.fail(verb, kind, error)
    await world.report(assignments=[hold("SIM-0")])
    await world.run_for(SWEEP_SECONDS)
    assert world.binding() is None


async def test_a_failure_and_a_recovery_each_post_an_event_before_the_binding_changes(world, bound):
    await world.report(assignments=[hold("SIM-0", **REMOVED)])
    assert (world.binding()["status"]["phase"], world.binding()["status"]["reason"]) == ("Degraded", "DeviceRemoved")
    assert [write.split("/")[0] for write in world.take_writes()] == ["create events", "patch devicebindings"]

    await world.report(assignments=[hold("SIM-0")])
    assert world.binding()["status"]["phase"] == "Bound"
    assert "reason" not in world.binding()["status"]
    assert world.event_reasons() == ["DeviceRemoved", "DeviceRecovered"]


async def test_a_refused_event_does_not_block_the_binding(world, bound):
    world.api.fail("create", EVENTS, ForbiddenError("exceeded quota"), times=10)
    await world.report(assignments=[hold("SIM-0", **REMOVED)])
    assert (world.binding()["status"]["phase"], world.event_reasons()) == ("Degraded", [])


async def test_a_failed_write_is_retried_without_a_second_event(world, bound):
    world.api.fail("patch", BINDINGS, ApiError("etcd is slow"))
    await world.report(assignments=[hold("SIM-0", **REMOVED)])
    assert (world.binding()["status"]["phase"], world.event_reasons()) == ("Degraded", ["DeviceRemoved"])


async def test_a_refused_binding_holds_up_neither_another_pod_nor_the_nodes_conditions(world, operator):
    world.add_pod("other")
    world.api.fail("create", BINDINGS, ForbiddenError("denied by policy"))
    assignments = [hold("SIM-0"), hold("SIM-1", pod="other")]
    await world.report(assignments=assignments, sources=[{"name": "nvml", "state": "Failed"}])
    writes = world.take_writes()
    assert writes.index("create devicebindings/other") < writes.index("create devicebindings/holder")
    assert world.ready()["reason"] == "SourceFailed"


async def test_after_a_conflict_the_binding_is_fetched_and_written_again(world, operator, bound, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(operator.caches.bindings, "put", lambda *_: None)  # The watch misses this edit.
        world.edit(BINDINGS, "holder", {"metadata": {"annotations": {"seen": "yes"}}}, "default")
        await settle()
    await world.report(assignments=[hold("SIM-0", endedAt=END)])
    assert world.api.requests["patch", "devicebindings", 409] == 1
    assert world.binding()["status"]["phase"] == "Released"


@pytest.mark.parametrize(
    "edit",
    [
        {"status": {"deviceIDs": "SIM-7"}},
        {"status": None},
        {"metadata": {"ownerReferences": None}},
        {"metadata": {"labels": {"app": "other"}}},
        {"metadata": {"labels": {"device.devledger.io/SIM-0": None, "device.devledger.io/SIM-7": ""}}},
    ],
    ids=["device", "no status", "no owner", "copied label", "device label"],
)
async def test_an_edited_binding_is_repaired_in_one_write(world, bound, edit):
    def content():
        binding = world.binding()
        return binding.get("status"), binding["metadata"]["labels"], binding["metadata"].get("ownerReferences")

    before = content()
    world.edit(BINDINGS, "holder", edit, "default")
    await settle()
    assert content() == before
    assert world.take_writes() == ["patch devicebindings/holder"]


async def test_a_deleted_binding_comes_back(world, bound):
    world.api.remove(BINDINGS, "holder", "default")
    await settle()
    assert world.binding()["status"]["deviceIDs"] == "SIM-0"


async def test_a_new_pod_of_the_same_name_gets_a_new_binding(world, bound):
    world.api.remove(PODS, "holder", "default")
    world.add_pod(uid="second")
    await world.report(assignments=[hold("SIM-1", podUID="second")])
    assert world.take_writes() == ["delete devicebindings/holder", "create devicebindings/holder"]
    assert (world.binding()["spec"]["podUID"], world.binding()["status"]["deviceIDs"]) == ("second", "SIM-1")


@pytest.mark.parametrize(("pod_phase", "binding_phase"), [("Running", "Bound"), ("Succeeded", "Released")])
async def test_released_is_final_only_once_the_pod_has_ended(world, bound, pod_phase, binding_phase):
    await world.report(assignments=[hold("SIM-0", endedAt=END)])
    world.edit(PODS, "holder", {"status": {"phase": pod_phase}}, "default")
    await world.report(assignments=[hold("SIM-0")])
    assert world.binding()["status"]["phase"] == binding_phase


async def test_a_binding_that_the_agent_has_forgotten_lasts_until_its_pod_ends(world, bound):
    await world.report(assignments=None)
    await world.run_for(SWEEP_SECONDS)
    assert world.binding()["status"]["phase"] == "Bound"

    world.edit(PODS, "holder", {"status": {"phase": "Succeeded"}}, "default")
    await world.run_for(SWEEP_SECONDS)
    status = world.binding()["status"]
    assert (status["phase"], status["releasedAt"], status["releaseEstimated"]) == (
        "Released",
        "2026-03-01T00:02:00Z",
        True,
    )


async def test_on_a_silent_node_a_binding_goes_with_its_pod(world, bound):
    world.running_agents.clear()
    world.api.remove(PODS, "holder", "default")
    await world.run_for(LEASE_SECONDS)
    assert world.binding() is not None
    await world.run_for(SWEEP_SECONDS)
    assert world.binding() is None


async def test_a_pending_binding_is_released_when_its_pod_fails_without_a_device(world, operator):
    waiting = pod(name="holder").replace(namespace="default")
    assert await operator.binding_writer.ensure(build_pending_binding(waiting, "DeviceBusy", "SIM-0 is held"))
    assert (world.binding()["status"]["phase"], world.event_reasons()) == ("Pending", ["DeviceBusy"])
    world.edit(PODS, "holder", {"status": {"phase": "Failed"}}, "default")
    await world.run_for(SWEEP_SECONDS)
    assert (world.binding()["status"]["phase"], world.binding()["status"]["outcome"]) == ("Released", "Failed")


@pytest.mark.parametrize(("pins", "pod_writes"), [(True, ["patch pods/holder"]), (False, [])])
async def test_a_pod_with_a_wrong_device_is_terminated_once_and_only_if_pins_are_on(world, pins, pod_writes):
    world.add_pod()
    world.add_node(assignments=[hold("SIM-0", reason="WrongDevice", message="it wanted SIM-1")])
    await world.start_operator(pins=pins)
    await world.run_for(2 * SWEEP_SECONDS)
    assert [write for write in world.take_writes() if "pods/" in write] == pod_writes
    assert world.api.stored(PODS, "holder", "default")["spec"].get("activeDeadlineSeconds") == (1 if pins else None)
