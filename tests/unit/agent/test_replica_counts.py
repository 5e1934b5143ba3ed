"""A hold records how many replicas its device has, which decides the pod's share of it."""

import pytest

from devledger.api.status import Device
from devledger.devices import dra
from devledger.devices.partitions import name_billed_model, select_fleet_rows
from tests.support.nvml import Nvml, uuid
from tests.unit.agent.lab import CARD, cards
from tests.unit.agent.test_shares import GPU, shares, shares_seen_by_tenant


async def test_a_pod_has_its_replicas_of_a_served_device(lab):
    await lab.apply(cards(count=4))
    lab.admit("small", CARD, ["SIM-0::0"])
    lab.admit("large", CARD, ["SIM-0::1", "SIM-0::2", "SIM-1::0"])
    assert shares(lab) == {"small": {"SIM-0": 0.25}, "large": {"SIM-0": 0.5, "SIM-1": 0.25}}
    assert shares_seen_by_tenant(lab, "large") == {"SIM-0": 0.5, "SIM-1": 0.25}


async def test_replicas_that_an_assignment_has_no_room_to_list_count_too(lab):
    await lab.apply(cards(count=200))
    lab.admit("many", CARD, [f"SIM-0::{number}" for number in range(150)])
    assert lab.status().assignments[0].omitted
    assert shares(lab) == {"many": {"SIM-0": pytest.approx(0.75)}}


async def test_a_share_stays_when_another_plugin_is_given_more_replicas(lab, built_nvml):
    Nvml(lab.machine.root, 2, built=built_nvml)
    await lab.restart()
    lab.register(GPU, [f"{uuid(0)}::{number}" for number in range(4)])
    lab.admit("early", GPU, [f"{uuid(0)}::0"])
    lab.register(GPU, [f"{uuid(0)}::{number}" for number in range(8)])
    lab.admit("late", GPU, [f"{uuid(0)}::7"])
    for keep_state in (True, False, True):
        assert shares(lab) == {"early": {uuid(0): 0.25}, "late": {uuid(0): 0.125}}
        lab.put_inventory(**lab.status().to_json())
        await lab.restart(keep_state=keep_state)


async def test_a_claim_that_takes_more_than_one_replica_is_billed_for_what_it_takes(lab):
    await lab.apply(cards(count=4) | {"via": "DRA", "allowExclusive": True})
    for name, device, part in [("usual", "SIM-0", dra.replica_share(4)), ("alone", "SIM-1", dra.FULL_SHARE)]:
        result = {"shareID": name, "consumedCapacity": {dra.SHARE: str(part)}}
        lab.schedule(name, lab.claim(name, ("card", device, result)))
    assert shares(lab) == {"usual": {"SIM-0": 0.25}, "alone": {"SIM-1": 1}}


def build_row(name, **fields):
    return Device(id=name, **{"source": "drm", "health": "Healthy", "resource": "amd.com/gpu"} | fields)


def test_a_partition_has_a_model_of_its_own_and_stands_for_its_gpu():
    facts = {"model": "MI300X", "attributes": {"computePartition": "CPX"}}
    gpu, partition = build_row("gpu", type="gpu", **facts), build_row("p0", type="partition", parent="gpu", **facts)
    assert [name_billed_model(row) for row in (gpu, partition)] == ["MI300X", "MI300X CPX"]
    assert select_fleet_rows([gpu, partition]) == [partition]


def test_partitions_that_a_driver_could_make_are_not_part_of_the_fleet():
    gpu = build_row("gpu", source="nvml", type="gpu", resource="gpu.nvidia.com")
    possible = build_row("gpu-0-mig-1g", source="kubelet", parent="gpu", resource="gpu.nvidia.com")
    assert select_fleet_rows([gpu, possible]) == [gpu]
