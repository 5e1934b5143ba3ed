"""What the agent reports of a cordoned device that another plugin serves, and of the pods that block it."""

import pytest

from devledger.api import names
from tests.support.nvml import uuid
from tests.unit.agent.lab import pod_json, uid
from tests.unit.kubelet import checkpoints

OTHER = "other.example/card"


def admit_blocker(lab, name, kubelet_id, namespace=names.DEFAULT_NAMESPACE):
    pod = pod_json(name, {"main": {OTHER: 1}})
    owner = {"kind": "PriorityClass", "name": names.BLOCKER_CLASS, "controller": True}
    pod["metadata"] |= {"namespace": namespace, "ownerReferences": [owner]}
    lab.entries.append(checkpoints.entry(uid(name), OTHER, [kubelet_id]))
    lab.put(pod)
    lab.refresh()


def read_report(lab):
    [report] = lab.status().blocking
    return report.to_json()


async def test_a_blocker_is_reported_apart_from_the_holders_and_also_after_a_restart(lab):
    lab.register(OTHER, ["a", "b", "c"])
    lab.admit("train", OTHER, ["a"])
    assert lab.status().blocking == []
    lab.cordon("b")
    admit_blocker(lab, "blocker", "b")

    expected = {
        "resource": OTHER,
        "cordoned": [{"kubeletID": "b", "device": "b", "holderUID": uid("blocker")}],
        "blockers": [{"podUID": uid("blocker"), "device": "b", "offered": True}],
        "freeOthers": 1,
    }
    assert read_report(lab) == expected
    status = lab.status()
    assert [hold.pod for hold in status.assignments] == ["train"]
    assert (status.summary.in_use, status.resources[0].allocated) == (1, 1)
    await lab.restart()
    assert read_report(lab) == expected

    lab.register(OTHER, ["a", "c"], capacity=3)
    assert read_report(lab) == {
        "resource": OTHER,
        "blockers": [{"podUID": uid("blocker"), "device": "b"}],
        "freeOthers": 1,
    }
    assert [change.holders for change in lab.status().changes if change.type == "DeviceUnhealthy"] == [[]]


@pytest.mark.parametrize("end", ["finish", "delete"])
async def test_a_blocker_that_ends_leaves_nothing_for_the_history(lab, end):
    lab.register(OTHER, ["a"])
    admit_blocker(lab, "blocker", "a")
    getattr(lab, end)("blocker")
    ledger = lab.node.ledger
    lab.refresh()
    assert (list(ledger.live), list(ledger.ended), lab.status().blocking) == ([], [], [])
    assert lab.node.ledger.last_order == ledger.last_order


async def test_a_tenants_pod_that_poses_as_a_blocker_is_an_ordinary_holder(lab):
    lab.register(OTHER, ["a"])
    admit_blocker(lab, "cheat", "a", namespace="team-a")
    assert ([hold.pod for hold in lab.status().assignments], lab.status().blocking) == (["cheat"], [])


async def test_the_placeholders_of_hami_cannot_be_blocked(lab):
    lab.register(OTHER, [f"{uuid(0)}-0", f"{uuid(0)}-1"])
    lab.cordon(lab.status().devices[0].id)
    assert read_report(lab) == {"resource": OTHER, "placeholders": True}
