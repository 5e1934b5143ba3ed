from datetime import UTC, datetime

import pytest

from devledger.reactions.event import EventReaction
from devledger.reactions.evict import EvictReaction
from devledger.reactions.taint import TaintReaction
from tests.unit.placement.builders import GPU, hold
from tests.unit.reactions.builders import BROKEN, TWO, facts, failed, gpus

BOTH = {"onChange": {"taint": True, "evict": True}, **TWO}
ONE_BROKEN = {"devices": gpus(changed={0: BROKEN})}
DEAD = hold("SIM-0", reason="DeviceUnhealthy")


def taints(node):
    return [action.tainted for action in TaintReaction().plan(node, [])]


def evictions(node):
    return [(action.pod, *action.disruption.devices) for action in EvictReaction().plan(node, [])]


@pytest.mark.parametrize(
    ("healthy", "overall", "own", "tainted"),
    [
        (1, None, None, False),
        (1, True, None, True),
        (2, True, None, False),
        (1, True, False, False),
        (1, None, True, True),
        (0, True, None, True),
        (0, None, True, True),
    ],
)
def test_a_shortfall_taints_only_where_asked(healthy, overall, own, tainted):
    resources = [{"name": GPU, "servedBy": "Other", "onChange": {"taint": own}}]
    node = facts(devices=gpus(healthy), onChange={"taint": overall}, resources=resources, **TWO)
    assert taints(node) == [True] * tainted


@pytest.mark.parametrize(
    ("source", "resource", "failing", "acts"),
    [
        ("nvml", GPU, "nvml", False),
        ("nvml", GPU, "state", True),
        ("nvml", GPU, "dra", True),
        ("nvml", GPU, "checkpoint", True),
        ("paths", GPU, "usb", True),
        ("pci", GPU, "pci", False),
        ("kubelet", GPU, "checkpoint", False),
        ("kubelet", GPU, "podResources", False),
        ("kubelet", GPU, "dra", True),
        ("kubelet", "gpu.example.com", "dra", False),
        ("kubelet", "gpu.example.com", "checkpoint", True),
    ],
)
def test_only_a_devices_own_source_counts(source, resource, failing, acts):
    devices = gpus(source=source, resource=resource, changed={0: BROKEN})
    node = facts(devices=devices, assignments=[DEAD | {"resource": resource}], **BOTH, **failed(failing))
    assert (taints(node), evictions(node)) == ([True] * acts, [("holder", "SIM-0")] * acts)


@pytest.mark.parametrize(
    ("failing", "tainted"),
    [("nvml", False), ("usb", False), ("state", True), ("devicePlugin", True), ("draDriver", True)],
)
def test_where_no_device_is_listed_any_source_of_devices_may_be_hiding_them(failing, tainted):
    assert taints(facts(devices=[], **BOTH, **failed(failing))) == [True] * tainted


@pytest.mark.parametrize("world", [{"silent": True}, {"write_error": "too large"}, {"node_exists": False}])
def test_a_status_that_may_be_old_disrupts_nothing_and_lifts_no_taint(world):
    node = facts(world, assignments=[DEAD], **ONE_BROKEN, **BOTH)
    assert (taints(node), evictions(node)) == ([], [])
    assert taints(facts(world, tainted=True, **ONE_BROKEN, **BOTH)) == []


@pytest.mark.parametrize(
    ("fields", "lifted"),
    [(BOTH, True), (ONE_BROKEN | TWO, True), (ONE_BROKEN | BOTH, False), ({"fingerprint": None}, False)],
)
def test_a_taint_is_lifted_once_a_report_no_longer_calls_for_it(fields, lifted):
    assert taints(facts(tainted=True, **fields)) == [False] * lifted


@pytest.mark.parametrize(
    ("held", "evicted"),
    [
        ([hold("SIM-0", "SIM-1", reason="DeviceRemoved")], [("holder", "SIM-0")]),
        ([hold("SIM-0", reason="DoubleAllocated", otherReasons=["DeviceUnhealthy"])], [("holder", "SIM-0")]),
        ([hold("SIM-1", reason="DeviceMoved")], [("holder", "SIM-1")]),
        ([hold("SIM-1", reason="DeviceUnhealthy", omittedDevices={"SIM-0": 1})], [("holder", "SIM-0")]),
        ([DEAD, DEAD | {"container": "side"}], [("holder", "SIM-0")]),
        ([hold("SIM-1", reason="DoubleAllocated")], []),
        ([DEAD | {"endedAt": "2026-01-01T01:00:00Z"}], []),
        ([hold("SIM-0", pod="of-another-node", reason="DeviceUnhealthy")], []),
    ],
)
def test_who_is_evicted(held, evicted):
    assert evictions(facts(assignments=held, **ONE_BROKEN, **BOTH)) == evicted


GONE = BROKEN | {"reason": "DeviceRemoved", "missingSince": "2026-01-01T00:00:10Z", "pciBusID": "0000:3b:00.0"}
CORDONED = {"cordoned": True}


@pytest.mark.parametrize(
    ("devices", "short"),
    [
        (gpus(changed={0: CORDONED}), False),
        (gpus(changed={0: BROKEN | CORDONED}), False),
        (gpus(changed={0: GONE | CORDONED}), False),
        (gpus(changed={0: CORDONED, 1: BROKEN}), True),
        (gpus(3, changed={0: GONE | CORDONED, 1: BROKEN}), False),
        (gpus(3, changed={0: GONE | CORDONED, 1: BROKEN, 2: {"pciBusID": GONE["pciBusID"]}}), True),
    ],
)
def test_a_cordoned_device_is_a_known_absence_until_another_has_its_slot(devices, short):
    assert taints(facts(devices=devices, **BOTH)) == [True] * short
    assert taints(facts(devices=devices, tainted=True, **BOTH)) == [False] * (not short)


def at(second):
    return f"2026-01-01T00:00:{second:02}Z"


def log(*entries, first=1):
    """Each entry is the second, what happened, and the card's index."""
    common = {"resource": GPU, "model": "NVIDIA H100", "message": ""}
    return [
        {"sequence": sequence, "time": at(second), "type": f"Device{what}", "device": f"SIM-{index}", **common}
        for sequence, (second, what, index) in enumerate(entries, first)
    ]


def due(reaction, node):
    start = datetime(2026, 1, 1, tzinfo=UTC)
    return [action.due and (action.due - start).total_seconds() for action in reaction.plan(node, [])]


@pytest.mark.parametrize(
    ("row", "changes", "after", "second"),
    [
        (BROKEN, log((10, "Unhealthy", 0)), None, 16.5),
        (BROKEN, log((10, "Unhealthy", 0)), "1m", 71.5),
        (BROKEN, log((10, "Unhealthy", 0)), "0s", None),
        (BROKEN, log((2, "Unhealthy", 0), (3, "Recovered", 0), (10, "Unhealthy", 0)), None, 16.5),
        (BROKEN, log((10, "Unhealthy", 0), (12, "Changed", 0), (13, "Unhealthy", 0), (14, "Added", 1)), None, 16.5),
        (GONE, log((2, "Unhealthy", 0), (10, "Removed", 0)), None, 8.5),
        (GONE, log((12, "Added", 1), first=40), None, 16.5),
        (BROKEN, log((12, "Added", 1), first=40), None, 18.5),
        (BROKEN, log((12, "Added", 1)), None, None),
    ],
)
def test_a_disruption_is_due_once_the_fault_has_lasted(row, changes, after, second):
    resources = [{"name": GPU, "servedBy": "Other", "onChange": {"after": after}}]
    node = facts(devices=gpus(changed={0: row}), changes=changes, assignments=[DEAD], resources=resources, **BOTH)
    assert due(TaintReaction(), node) == due(EvictReaction(), node) == [second]


@pytest.mark.parametrize(
    ("devices", "changes", "condition", "seconds"),
    [
        (gpus(changed={0: BROKEN, 1: BROKEN}), log((10, "Unhealthy", 0), (14, "Unhealthy", 1)), "False", [16.5]),
        (gpus(3, changed={0: BROKEN, 1: BROKEN}), log((10, "Unhealthy", 0), (14, "Unhealthy", 1)), "False", [20.5]),
        (gpus(1), log((10, "Removed", 1)), "False", [16.5]),
        (gpus(1), [], "False", [11.5]),
        (gpus(changed={0: BROKEN}), log((1, "Unhealthy", 0)), "False", [11.5]),
        (gpus(1), [], "True", []),
    ],
)
def test_a_shortfall_dates_from_the_fault_that_made_it_or_from_its_condition(devices, changes, condition, seconds):
    conditions = [{"type": "AsExpected", "status": condition, "lastTransitionTime": at(5)}]
    assert due(TaintReaction(), facts(devices=devices, changes=changes, conditions=conditions, **BOTH)) == seconds


@pytest.mark.parametrize(
    ("kind", "lost", "warning"),
    [("DeviceAdded", 0, False), ("DeviceRemoved", 0, True), ("DeviceChanged", 40, True), ("OfALaterRelease", 0, False)],
)
def test_each_change_is_an_event(kind, lost, warning):
    change = {"sequence": 7, "time": "2026-01-01T00:00:00Z", "type": kind, "device": "A", "message": "", "lost": lost}
    node = facts(changes=[change])
    (action,) = EventReaction().plan(node, node.status.changes)
    assert (action.event.reason, action.event.warning, action.sequence) == (kind, warning, 7)
