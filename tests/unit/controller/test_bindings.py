import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api.kinds import BindingStatus
from devledger.api.status import Assignment
from devledger.controller.bindings import Bindings
from devledger.controller.wanted_bindings import Standing, bound, events, pending
from tests.unit.placement.builders import GPU, hold, pod

END = "2026-01-01T01:00:00Z"


def binding(*holds):
    return bound("node-1", [Assignment.model_validate(each) for each in holds])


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
    assert wanted.labels == {"device.devledger.io/MIG-1", "device.devledger.io/GPU-A"}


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


HOLDS = [hold("A", "B"), hold("A", container="init"), hold("A", container="side", replica=1), hold("C", container="")]


@given(st.permutations(HOLDS))
def test_the_order_of_assignments_never_causes_a_write(holds):
    assert binding(*holds) == binding(*HOLDS)


@pytest.mark.parametrize(
    ("before", "after", "posted"),
    [
        ((), ("Bound",), []),
        (("Bound",), ("Released",), []),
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
    assert [each.reason + "!" * each.warning for each in events(Standing(*before), status)] == posted


def test_a_second_failure_is_a_new_event_and_a_retry_is_not():
    status = BindingStatus(phase="Degraded", reason="DeviceRemoved")
    first, retry, second = (next(events(Standing("Bound", version=version), status)) for version in (1, 1, 5))
    assert first == retry != second


def stored(wanted, version=1):
    metadata = {"uid": "binding", "resourceVersion": str(version), "labels": dict.fromkeys(wanted.labels, "")}
    return {"metadata": metadata, "spec": wanted.spec.to_json(), "status": wanted.status.to_json()}


WAITING = pending(pod(name="holder"), "DeviceBusy", "1/1 DeviceBusy")
BOUND, RELEASED = binding(hold("A")), binding(hold("A", endedAt=END))


@pytest.mark.parametrize(
    ("has", "wanted", "settled"),
    [
        (BOUND, BOUND, True),
        (BOUND, WAITING, True),
        (RELEASED, BOUND, True),
        (WAITING, BOUND, False),
        (BOUND, RELEASED, False),
        (RELEASED, binding(hold("A", podUID="made-again")), False),
    ],
)
def test_a_binding_is_written_only_to_move_it_forward(has, wanted, settled):
    bindings = Bindings(None, [], lambda node: None)
    bindings.put(has.key, stored(has))
    assert bindings.is_settled(wanted) == settled


def test_late_news_of_a_binding_changes_nothing():
    told = []
    bindings = Bindings(None, [], told.append)
    bindings.put(BOUND.key, stored(BOUND, version=10))
    bindings.put(BOUND.key, stored(WAITING, version=9))
    bindings.drop(BOUND.key, {"metadata": {"uid": "an-earlier-binding"}})
    assert [(key, record.phase) for key, record in bindings.on_node("node-1")] == [(BOUND.key, "Bound")]
    assert told == ["node-1"]
