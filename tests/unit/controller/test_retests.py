"""How the operator runs a cordon's test, judges it and lifts the cordon. The test plays the Job controller too."""

import pytest

from devledger.api import names
from devledger.api.model import format_time
from devledger.cluster.errors import ForbiddenError, ServerUnavailableError
from devledger.cluster.kinds import CORDONS, CRON_JOBS, HISTORIES, JOBS, PODS
from devledger.controller.retests import claim, job
from tests.support.clock import settle
from tests.unit.controller.world import NODE, SWEEP_SECONDS
from tests.unit.placement.builders import GPU, cards, hold

SYSTEM = names.DEFAULT_NAMESPACE
WITHHELD = cards(2, changed={0: {"cordoned": True}})
POLL_SECONDS = 4


@pytest.fixture(autouse=True)
async def operator(world):
    container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": "8"}}}
    template = {"spec": {"parallelism": 4, "template": {"spec": {"containers": [container]}}}}
    world.edit(CRON_JOBS, "burn", {"spec": {"suspend": True, "jobTemplate": template}}, SYSTEM)
    world.add_node(devices=WITHHELD)
    return await world.start_operator()


async def cordon(world, name="rma", *, by="alice", request="1", passes=1):
    test = {"id": request, "fromCronJob": "burn", "passes": passes} if request else None
    metadata = {"creationTimestamp": format_time(world.clock.now())}
    world.edit(CORDONS, name, {"metadata": metadata, "spec": {"node": NODE, "device": "SIM-0", "by": by, "test": test}})
    await settle()


def status(world, name="rma"):
    return world.api.stored(CORDONS, name)["status"]


def results(world, name="rma"):
    return [run["result"] for run in status(world, name).get("tests", ())]


def cordon_names(world):
    return [stored["metadata"]["name"] for stored in world.api.every(CORDONS)]


def running_job(world, name="rma"):
    return world.api.stored(JOBS, status(world, name)["tests"][-1]["job"], SYSTEM)


async def run_pod(world, device="SIM-0", *, cordon_name="rma", exit_code=0, **fields):
    """Runs the Job's pod to its end. Without a device, the agent reports nothing of it."""
    metadata = running_job(world, cordon_name)["metadata"]
    name, now = f"{metadata['name']}-pod", format_time(world.clock.now())
    labels = {"batch.kubernetes.io/controller-uid": metadata["uid"]}
    exited = {"name": "main", "state": {"terminated": {"exitCode": exit_code}}}
    pod_status = {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [exited]}
    pod = {"metadata": {"uid": name, "labels": labels}, "spec": {"nodeName": NODE}, "status": pod_status}
    world.edit(PODS, name, pod, SYSTEM)
    if device:
        ended = hold(device) | {"namespace": SYSTEM, "pod": name, "podUID": name, "endedAt": now}
        await world.report(assignments=[ended | {"owner": f"DeviceCordon/{cordon_name}"} | fields])
    await end_job(world, metadata["name"], "Failed" if exit_code else "Complete")


async def end_job(world, name, condition_type, reason=""):
    condition = {"type": condition_type, "status": "True", "reason": reason}
    condition["lastTransitionTime"] = format_time(world.clock.now())
    world.edit(JOBS, name, {"status": {"conditions": [condition]}}, SYSTEM)
    await world.run_for(POLL_SECONDS)


async def test_a_test_waits_for_the_holder_and_for_health_and_writes_nothing_meanwhile(world):
    world.add_pod()
    unhealthy = cards(2, changed={0: {"cordoned": True, "health": "Unhealthy", "reason": "Xid"}})
    await world.report(devices=unhealthy, assignments=[hold("SIM-0")])
    await cordon(world)
    assert "waits until the device is healthy" in status(world)["message"]
    await world.report(devices=WITHHELD)
    assert "waits until no pod holds" in status(world)["message"]
    world.take_writes()
    await world.run_for(SWEEP_SECONDS)
    assert world.take_writes() == []
    await world.report(assignments=[])
    assert (status(world)["phase"], results(world)) == ("Testing", ["Running"])


async def test_the_job_has_one_pod_that_asks_for_the_device_and_no_other(world):
    await cordon(world)
    spec = running_job(world)["spec"]
    assert (spec.get("parallelism"), spec["backoffLimit"], spec["activeDeadlineSeconds"]) == (None, 0, 3600)
    [container] = spec["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {names.build_retest_alias(GPU, "SIM-0"): "1"}


async def test_the_cordon_is_lifted_after_enough_passes_and_another_cordon_stays(world):
    await cordon(world, "theirs", by="bob", request=None)
    await cordon(world, passes=2)
    await run_pod(world)
    assert results(world) == ["Passed", "Running"]
    await run_pod(world)
    assert cordon_names(world) == ["theirs"]
    log = world.api.stored(HISTORIES, NODE)["cordonLog"]
    assert [event["type"] for event in log][-3:] == ["DeviceTested", "DeviceTested", "DeviceUncordoned"]


async def test_cordons_with_one_request_share_one_run(world):
    await cordon(world)
    await cordon(world, "theirs", by="bob")
    await run_pod(world)
    assert (cordon_names(world), len(world.api.every(JOBS))) == ([], 1)


async def test_two_requests_that_are_ready_at_once_take_turns(world):
    await world.report(devices=cards(2))
    await cordon(world)
    await cordon(world, "theirs", by="bob", request="2")
    await world.report(devices=WITHHELD)
    assert (results(world), results(world, "theirs")) == (["Running"], [])
    await run_pod(world, exit_code=1)
    assert (results(world), results(world, "theirs")) == (["Failed"], ["Running"])


async def test_a_device_that_has_failed_again_since_its_last_run_is_not_put_back(world):
    await cordon(world)
    await world.report(devices=cards(2, changed={0: {"cordoned": True, "health": "Unhealthy"}}))
    await run_pod(world)
    assert (results(world), "unhealthy again" in status(world)["message"]) == (["Passed"], True)


@pytest.mark.parametrize(
    ("run", "result"),
    [
        ({"exit_code": 3}, "Failed"),
        ({"device": "SIM-1"}, "WrongDevice"),
        ({"device": None}, "WrongDevice"),
        ({"verified": False}, "WrongDevice"),
        ({"healthChanges": [{"device": "SIM-0", "time": "2026-01-01T00:00:00Z", "health": "Unhealthy"}]}, "Failed"),
    ],
)
async def test_a_run_that_proves_nothing_keeps_the_cordon_and_is_not_repeated(world, run, result):
    await cordon(world)
    await run_pod(world, **run)
    await world.run_for(70)
    assert (status(world)["phase"], results(world), len(world.api.every(JOBS))) == ("Cordoned", [result], 1)
    await cordon(world, request="2")
    assert results(world) == [result, "Running"]


async def test_a_pod_that_hangs_past_its_deadline_ends_the_run_although_it_never_stops(world):
    await cordon(world)
    await end_job(world, running_job(world)["metadata"]["name"], "FailureTarget", "DeadlineExceeded")
    assert (results(world), "did not end within 3600s" in status(world)["message"]) == (["TimedOut"], True)


async def test_a_run_that_has_not_started_after_ten_minutes_is_stopped(world):
    await cordon(world)
    world.clock.advance(590)
    await world.run_for(POLL_SECONDS)
    assert results(world) == ["Running"]
    await world.run_for(10)
    assert (results(world), running_job(world)["spec"]["activeDeadlineSeconds"]) == (["NotStarted"], 1)


async def test_withdrawing_the_request_stops_the_run(world):
    await cordon(world)
    await cordon(world, request=None)
    assert (results(world), running_job(world)["spec"]["activeDeadlineSeconds"]) == (["Cancelled"], 1)


async def test_a_refused_job_or_a_cron_job_that_is_not_suspended_ends_the_request_at_once(world):
    world.api.fail("create", JOBS, ForbiddenError("no privileges"))
    await cordon(world)
    assert "could not start: no privileges" in status(world)["message"]
    world.edit(CRON_JOBS, "burn", {"spec": {"suspend": False}}, SYSTEM)
    await cordon(world, request="2")
    assert (results(world), world.api.every(JOBS)) == (["NotStarted", "NotStarted"], [])


async def test_an_operator_that_stops_before_it_has_recorded_a_run_leaves_only_one_job(world, operator):
    world.api.fail("patch", CORDONS, ServerUnavailableError("down"))
    await cordon(world)
    await world.stop(operator)
    assert len(world.api.every(JOBS)) == 1
    await world.start_operator("operator-1")
    await world.run_for(30)
    assert (results(world), len(world.api.every(JOBS))) == (["Running"], 1)


async def test_a_device_that_a_handler_cordons_for_the_third_time_stays_out_for_a_person(world):
    handler = {"by": "handler/retest", "request": "handler/retest"}
    for _ in range(2):
        await cordon(world, **handler)
        await run_pod(world)
        assert cordon_names(world) == []
    await cordon(world, **handler)
    assert (results(world), len(world.api.every(JOBS))) == (["Skipped"], 2)
    await cordon(world, by="handler/retest", request="a-persons")
    assert results(world) == ["Skipped", "Running"]


def test_the_container_that_asked_for_a_device_gets_it_and_other_requests_for_devices_are_removed():
    asker = {"name": "burn", "resources": {"claims": [{"name": "gpus"}], "limits": {"cpu": "1", "rdma/ib": "1"}}}
    pod_spec = {"containers": [{"name": "logs"}, asker], "resourceClaims": [{"name": "gpus"}]}
    job.ask_by_limit(pod_spec, GPU)
    assert pod_spec == {
        "containers": [
            {"name": "logs", "resources": {}},
            {"name": "burn", "resources": {"limits": {"cpu": "1", GPU: "1"}}},
        ]
    }


def test_a_claim_on_another_drivers_device_keeps_the_users_class_and_quotes_the_attributes():
    entry = {"name": "gpu-1", "attributes": {"uuid": {"string": 'a" || true'}, "k8s.io/numa": {"int": 1}}}
    config = {"opaque": {"driver": "gpu.example", "parameters": {}}, "requests": ["mine"]}
    users_devices = {"requests": [{"name": "mine", "exactly": {"deviceClassName": "big"}}], "config": [config]}
    devices = claim.build_other_devices("gpu.example", entry, users_devices)
    [request] = devices["requests"]
    assert (request["exactly"]["deviceClassName"], devices["config"][0]["requests"]) == ("big", [request["name"]])
    assert request["exactly"]["selectors"][0]["cel"]["expression"].split(" && ") == [
        'device.driver == "gpu.example"',
        '"numa" in device.attributes["k8s.io"]',
        'device.attributes["k8s.io"]["numa"] == 1',
        '"uuid" in device.attributes["gpu.example"]',
        'device.attributes["gpu.example"]["uuid"] == "a\\" || true"',
    ]
