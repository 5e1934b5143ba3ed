from dataclasses import replace

import pytest

from devledger.api.cordon import DeviceCordon
from devledger.controller.cordons import plan
from devledger.controller.inventories.plan import build_status_patch
from tests.unit.placement.builders import GPU, hold
from tests.unit.reactions.builders import BROKEN, TWO, facts, gpus

CORDONED = {"cordoned": True}
ENFORCED = {"devices": gpus(changed={0: CORDONED})}
HELD = {"assignments": [hold("SIM-0"), hold("SIM-0", container="side"), hold("SIM-1", pod="other")]}
FOREIGN = {"resources": [{"name": GPU, "servedBy": "Other"}]}
LATE = {"assignments": [hold("SIM-0", reason="DeviceCordoned")]}
DIVIDED = {"devices": gpus(parent="SIM-0", prefix="MIG-", **CORDONED), "assignments": [hold("MIG-1")]}
PULLED = CORDONED | BROKEN | {"missingSince": "2026-01-01T00:00:00Z", "pciBusID": "0000:3b:00.0"}
SWAPPED = gpus(changed={0: PULLED, 1: {"pciBusID": PULLED["pciBusID"]}})


def cordon(drain=False, was=None):
    spec = {"node": "node-1", "device": "SIM-0", "by": "alice", "reason": "RMA-123", "drain": drain}
    holders = [{"namespace": "default", "pod": "holder", "podUID": "holder", "state": was}] * bool(was)
    return DeviceCordon(metadata={"uid": "c"}, spec=spec, status={"holders": holders})


@pytest.mark.parametrize(
    ("node", "drain", "phase", "words"),
    [
        (None, False, "NotFound", "there is no node node-1"),
        (replace(facts(**ENFORCED), node=None), False, "NotFound", "there is no node node-1"),
        (facts(devices=[]), False, "NotFound", "no device whose full ID is SIM-0"),
        (facts(), False, "Pending", "waiting for the agent of node-1"),
        (facts(**HELD), True, "Pending", "waiting for the agent of node-1"),
        (facts({"silent": True}), False, "NotEnforced", "node-1 is AgentSilent"),
        (facts({"silent": True}, **ENFORCED), False, "Cordoned", "this is the last report"),
        (facts(**ENFORCED, **HELD), False, "Cordoned", "still held by default/holder"),
        (facts(**ENFORCED, **HELD), True, "Draining", "1 pod left"),
        (facts(**ENFORCED, **HELD, bound=()), True, "Draining", "default/holder: no binding confirms it"),
        (facts(**ENFORCED), True, "Cordoned", "no pod holds it"),
        (facts(devices=gpus(changed={0: PULLED})), False, "Cordoned", "pulled"),
        (facts(devices=SWAPPED), False, "Cordoned", "SIM-1 has replaced it"),
    ],
)
def test_the_status_of_a_cordon(node, drain, phase, words):
    status = plan.compute_status(cordon(drain), node, plan.find_holders(cordon(drain), node))
    assert status.phase == phase
    assert words in status.message


@pytest.mark.parametrize(
    ("fields", "drain", "was", "state", "told"),
    [
        (ENFORCED | HELD, False, None, "Holds", "keeps running"),
        (ENFORCED | HELD, False, "Unconfirmed", "Holds", "keeps running"),
        (ENFORCED | HELD, False, "Holds", "Holds", None),
        (ENFORCED | HELD, False, "Blocked", "Holds", None),
        (HELD, True, None, "Holds", None),
        (ENFORCED | HELD, True, "Holds", "Blocked", "is to be evicted"),
        (ENFORCED | HELD, True, "Blocked", "Blocked", None),
        (ENFORCED | HELD | {"bound": ()}, True, "Evicted", "Evicted", None),
        (ENFORCED | HELD | {"bound": ()}, True, None, "Unconfirmed", None),
        (ENFORCED | HELD | FOREIGN, True, None, "Blocked", "is to be evicted"),
        (ENFORCED | LATE | FOREIGN, True, None, "Holds", None),
        (ENFORCED | LATE, True, None, "Blocked", "is to be evicted"),
        (DIVIDED, True, None, "Blocked", "is to be evicted"),
    ],
)
def test_which_holder_is_evicted_and_what_it_is_told(fields, drain, was, state, told):
    (holder,) = plan.find_holders(cordon(drain, was), facts(**fields))
    event = plan.build_due_event(cordon(drain, was), holder)
    assert (holder.pod, holder.state) == ("holder", state)
    assert (event and event.message) == (told and f"SIM-0 is cordoned by alice (RMA-123); the pod {told}")


@pytest.mark.parametrize(
    ("devices", "expected", "holds"),
    [
        (gpus(changed={0: CORDONED}), "1+1/2", "True"),
        (gpus(changed={0: PULLED, 1: BROKEN}), "0+1/2", "False"),
        (gpus(3, changed={0: CORDONED}), "2/2", "True"),
    ],
)
def test_expected_shows_the_cordoned_apart(devices, expected, holds):
    patch = build_status_patch(facts(devices=devices, **TWO), 3, "2026-01-01T00:00:00Z")
    assert (patch["expected"], patch["conditions"][1]["status"]) == (expected, holds)
    assert ("1 cordoned" in patch["conditions"][1]["message"]) == ("+" in expected)
