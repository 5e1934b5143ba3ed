"""The agent lets a test pod, and no other, have a cordoned device that it serves."""

import pytest

from devledger.api import names
from devledger.devices import dra
from devledger.history.shares import is_billed
from devledger.kubelet.plugin import RefusalError
from tests.unit.agent.lab import CARD, ago, cards, pod_json, uid
from tests.unit.kubelet import checkpoints

ALIAS = names.build_retest_alias(CARD, "SIM-1")
TEST_METADATA = {"namespace": names.DEFAULT_NAMESPACE, "annotations": {names.RETEST_ANNOTATION: "SIM-1"}}
FORGED_METADATA = [
    TEST_METADATA | {"namespace": "team-a"},
    {"namespace": "team-a", "ownerReferences": [{"kind": "DeviceCordon", "name": "SIM-1", "controller": True}]},
    {"namespace": names.DEFAULT_NAMESPACE},
]


def set_result(lab, result):
    run = {"request": "1", "cronJob": "burn", "job": "burn-1", "device": "SIM-1", "resource": CARD}
    run |= {"result": result, "message": "", "startedAt": ago(0)}
    lab.observers.cordons.store.put("SIM-1", lab.cordons["SIM-1"] | {"status": {"tests": [run]}})
    lab.refresh()


async def begin_test(lab, spec):
    await lab.apply(spec)
    lab.cordon("SIM-1", age=60)
    set_result(lab, "Running")


def admit_by_alias(lab, metadata):
    pod = pod_json("burn", {"main": {ALIAS: 1}})
    pod["metadata"] |= metadata
    lab.put(pod)
    lab.register(ALIAS, ["SIM-1"])
    grant = lab.allocator.prepare(ALIAS, ["SIM-1"])
    lab.entries.append(checkpoints.entry(uid("burn"), ALIAS, ["SIM-1"]))
    lab.refresh()
    return grant


async def test_one_replica_is_offered_under_an_alias_only_while_the_test_runs(lab):
    await begin_test(lab, cards(count=2))
    assert [listing.ids for listing in lab.node.alias_listings[ALIAS]] == [("SIM-1::0",)]
    assert lab.offered() == ["SIM-0::0", "SIM-0::1", "SIM-2::0", "SIM-2::1"]
    set_result(lab, "Failed")
    assert lab.node.alias_listings == {}


async def test_a_test_pod_has_an_ordinary_binding_and_is_not_billed(lab):
    await begin_test(lab, cards())
    grant = admit_by_alias(lab, TEST_METADATA)
    await lab.allocator.check(ALIAS, ["SIM-1"])
    assert [host_path for host_path, *_ in grant.devices] == ["/dev/sim1"]
    assert lab.shown("burn") == ("SIM-1", "Bound", None)
    status = lab.status()
    [hold] = status.assignments
    assert (hold.resource, hold.owner, is_billed(hold)) == (CARD, "DeviceCordon/SIM-1", False)
    assert [resource.name for resource in status.resources] == [CARD]


@pytest.mark.parametrize("metadata", FORGED_METADATA)
async def test_another_pod_that_asks_for_the_alias_does_not_start_and_is_billed(lab, metadata):
    await begin_test(lab, cards())
    admit_by_alias(lab, metadata)
    with pytest.raises(RefusalError, match="only its test may have a cordoned device"):
        await lab.allocator.check(ALIAS, ["SIM-1"])
    assert [is_billed(hold) for hold in lab.status().assignments] == [True]


async def test_under_dra_the_device_returns_with_a_taint_and_another_pods_claim_is_refused(lab):
    await begin_test(lab, cards() | {"via": "DRA"})
    taints = {entry.offer.device.row.id: entry.reserved_for for entry in lab.node.pool}
    assert taints == {"SIM-0": None, "SIM-1": dra.KEPT_FOR_TEST, "SIM-2": None}
    claim = lab.claim("tolerant", ("card", "SIM-1"))
    lab.schedule("cheat", claim, annotations=TEST_METADATA["annotations"])
    with pytest.raises(RefusalError, match="DeviceCordoned"):
        await lab.prepare(claim)
    set_result(lab, "Failed")
    assert lab.published() == ["SIM-0", "SIM-2"]
