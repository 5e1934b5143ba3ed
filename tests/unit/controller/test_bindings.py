from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api.core import Pod
from devledger.api.kinds import BindingStatus
from devledger.api.status import Assignment
from devledger.controller.bindings.digests import BindingDigest, BindingDigests
from devledger.controller.bindings.plan import (
    Step,
    build_binding,
    build_events,
    build_pending_binding,
    build_release_patch,
    choose_step,
)
from tests.unit.placement.builders import GPU, hold, pod

END = "2026-01-01T01:00:00Z"


def binding(*holds):
    return build_binding("node-1", [Assignment.model_validate(each) for each in holds])


def test_a_device_that_two_containers_have_is_one_entry():
    wanted = binding(hold("B", "A"), hold("A", container="init", startedAt="2025-12-31T23:59:59Z"))
    assert (wanted.key, wanted.spec.node_name) == ("default/holder", "node-1")
    assert wanted.status.to_json() == {
        "phase": "Bound",
        "resources": GPU,
        "deviceIDs": "A,B",
        "boundAt": "2025-12-31T23:59:59Z",
        "devices": [
            {"id": "A", "kubeletID": "A::0", "resource": GPU, "containers": ["init", "main"]},
            {"id": "B", "kubeletID": "B::0", "resource": GPU, "containers": ["main"]},
        ],
    }


def test_a_mig_device_labels_its_binding_with_its_gpu_too():
    wanted = binding(hold(devices=[{"id": "MIG-1", "kubeletID": "MIG-1", "parent": "GPU-A"}]))
    assert wanted.device_labels == {"device.devledger.io/MIG-1", "device.devledger.io/GPU-A"}


@pytest.mark.parametrize(
    ("one", "other", "shown"),
    [
        ({"endedAt": END}, {}, ("Bound", None, None)),
        ({"endedAt": END, "reason": "DeviceMoved"}, {"endedAt": END}, ("Released", None, None)),
        ({"endedAt": END, "reason": "WrongDevice"}, {"endedAt": END}, ("Released", "WrongDevice", None)),
        ({"reason": "DeviceMoved"}, {"reason": "DoubleAllocated"}, ("Degraded", "DoubleAllocated", None)),
        ({"reason": "OfALaterRelease"}, {}, ("Degraded", "OfALaterRelease", None)),
        ({"pin": "Satisfied"}, {"pin": "Unverifiable"}, ("Bound", None, "Unverifiable")),
        ({"pin": "Violated"}, {"pin": "Unverifiable"}, ("Bound", None, "Violated")),
    ],
)
def test_a_binding_shows_the_worst_of_its_assignments(one, other, shown):
    status = binding(hold("A", **one), hold("B", container="side", **other)).status
    assert (status.phase, status.reason, status.pin) == shown
    assert (status.released_at is not None) == (status.phase == "Released")


def test_a_binding_says_what_it_cannot_show():
    shared = {"id": "A", "kubeletID": "A::0", "paths": ["/dev/a", "/dev/ctl"], "memoryMiB": 512}
    placeholder = {"id": "unknown", "kubeletID": "slot-1", "unknown": True}
    cut = hold(devices=[shared, placeholder], omitted=5, omittedDevices={"Z": 2})
    wanted = binding(cut, cut | {"container": "init"})
    assert (wanted.status.device_ids, wanted.status.paths, wanted.status.omitted) == (
        "A,unknown,Z",
        "/dev/a,/dev/ctl",
        5,
    )
    assert wanted.device_labels == {"device.devledger.io/A", "device.devledger.io/Z"}
    assert wanted.status.devices[0].memory_mib == 512


LAST = {"endedAt": "2026-01-01T02:00:00Z", "outcome": "Unknown", "endEstimated": True}


@pytest.mark.parametrize(
    ("later", "shown"), [({}, ("Bound", "B", None, False)), (LAST, ("Released", "B", "Unknown", True))]
)
def test_a_container_that_got_new_devices_shows_only_those(later, shown):
    holds = [hold("A", endedAt=END, outcome="Reallocated"), hold("B", startedAt=END, **later)]
    for status in (binding(*holds).status, binding(*reversed(holds)).status):
        assert (status.phase, status.device_ids, status.outcome, status.release_estimated) == shown


@pytest.mark.parametrize(
    ("statuses", "shown"),
    [
        (
            [{"name": "main", "state": {"terminated": {"exitCode": 3, "finishedAt": END}}}],
            (END, None, "Failed: Error, exit code 3"),
        ),
        ([], (LAST["endedAt"], True, "Failed")),
    ],
)
def test_without_an_agent_the_pod_tells_how_it_ended(statuses, shown):
    ended = Pod.model_validate({"status": {"phase": "Failed", "containerStatuses": statuses}})
    patch = build_release_patch(ended, datetime.fromisoformat(LAST["endedAt"]))
    assert (patch["releasedAt"], patch["releaseEstimated"], patch["outcome"]) == shown


HOLDS = [hold("A", "B"), hold("A", container="init"), hold("A", container="side", replica=1), hold("C", container="")]


@given(st.permutations(HOLDS))
def test_the_order_of_assignments_never_causes_a_write(holds):
    assert binding(*holds) == binding(*HOLDS)


@pytest.mark.parametrize(
    ("before", "after", "posted"),
    [
        ((), ("Bound",), []),
        (("Bound",), ("Released",), []),
        (("Degraded", "WrongDevice", "Violated"), ("Degraded", "WrongDevice", "Violated"), []),
        (("Bound", None, "Satisfied"), ("Bound", None, "Satisfied"), []),
        ((), ("Pending", "DeviceBusy"), ["DeviceBusy!"]),
        (("Pending", "DeviceBusy"), ("Pending", "DeviceBusy"), []),
        (("Pending", "DeviceBusy"), ("Bound", None, "Satisfied"), ["PinSatisfied"]),
        (("Bound", None, "Satisfied"), ("Degraded", "DeviceRemoved", "Satisfied"), ["DeviceRemoved!"]),
        (("Degraded", "DeviceRemoved"), ("Bound",), ["DeviceRecovered"]),
        (("Degraded", "DeviceRemoved"), ("Released",), []),
        ((), ("Degraded", "PinViolated", "Violated"), ["PinViolated!"]),
        ((), ("Degraded", "WrongDevice", "Violated"), ["PinViolated!", "WrongDevice!"]),
    ],
)
def test_a_change_of_a_binding_posts_its_events(before, after, posted):
    status = BindingStatus(**dict(zip(("phase", "reason", "pin"), after, strict=False)))
    assert [each.reason + "!" * each.warning for each in build_events(BindingDigest(*before), status)] == posted


def test_a_second_failure_is_a_new_event_and_a_retry_is_not():
    status = BindingStatus(phase="Degraded", reason="DeviceRemoved")
    first, retry, second = (
        next(build_events(BindingDigest("Bound", version=version), status)) for version in (1, 1, 5)
    )
    assert first == retry != second


def stored(wanted, version=1, **edits):
    labels = dict.fromkeys(wanted.device_labels, "") | {"app": "train"}
    metadata = {
        "uid": "binding",
        "resourceVersion": str(version),
        "labels": labels,
        "ownerReferences": [{"uid": "holder"}],
    }
    return {"metadata": metadata | edits, "spec": wanted.spec.to_json(), "status": wanted.status.to_json()}


WAITING = build_pending_binding(pod(name="holder"), "DeviceBusy", "1/1 DeviceBusy")
BOUND, RELEASED = binding(hold("A")), binding(hold("A", endedAt=END))


@pytest.mark.parametrize(
    ("seen", "wanted", "expected"),
    [
        ([], BOUND, Step.FETCH_POD),
        ([stored(BOUND)], BOUND, Step.NONE),
        ([stored(BOUND)], WAITING, Step.NONE),
        ([stored(BOUND)], RELEASED, Step.WRITE),
        ([stored(BOUND) | {"status": {}}], BOUND, Step.WRITE),
        ([stored(WAITING)], BOUND, Step.FETCH_POD),
        ([stored(RELEASED)], BOUND, Step.FETCH_POD),
        ([stored(RELEASED)], binding(hold("A", podUID="made-again")), Step.FETCH_POD),
        ([stored(BOUND, ownerReferences=[])], BOUND, Step.FETCH_POD),
        ([stored(BOUND, labels={"app": "train"})], BOUND, Step.FETCH_POD),
        ([stored(BOUND), stored(BOUND, 2, labels=dict.fromkeys(BOUND.device_labels, ""))], BOUND, Step.FETCH_POD),
        ([stored(BOUND), stored(BOUND, 2, annotations={"seen": "yes"})], BOUND, Step.NONE),
        ([stored(BOUND, 10), stored(WAITING, 9)], BOUND, Step.FETCH_POD),
    ],
)
def test_what_it_takes_to_bring_a_binding_to_what_is_wanted(seen, wanted, expected):
    digests = BindingDigests(["app"], lambda node: None)
    for each in seen:
        digests.put(BOUND.key, each)
    assert choose_step(digests.items.get(BOUND.key), wanted) is expected


def test_late_news_of_a_binding_only_raises_a_doubt():
    digests = BindingDigests([], lambda node: None)
    digests.put(BOUND.key, stored(BOUND, version=10))
    digests.put(BOUND.key, stored(WAITING, version=9))
    digests.drop(BOUND.key, {"metadata": {"uid": "an-earlier-binding"}})
    assert [(key, each.phase, each.stale) for key, each in digests.on_node("node-1")] == [(BOUND.key, "Bound", True)]
