"""The agent beside a vendor's DRA driver."""

import pytest

from devledger.agent.observers.dra_objects import parse_foreign_allocations
from devledger.api.core import Pod
from devledger.api.kinds import DeviceInventory
from devledger.devices import dra
from devledger.queries.census import build_census
from devledger.queries.explain import PlacementInputs, predict
from devledger.queries.free import compute_capacities
from devledger.queries.who import Who
from tests.support import pci
from tests.support.nvml import MODEL, Nvml, uuid
from tests.support.vendor_slices import (
    AMD,
    INTEL,
    NVIDIA,
    XID,
    address,
    amd_gpu,
    amd_vfio,
    entry,
    intel_gpu,
    nvidia_gpu,
    nvidia_mig,
    nvidia_vfio,
    resource_slice,
)
from tests.unit.agent.lab import CARD, NAME, ago, cards, pod_json, uid

FIRST, SECOND = "0000:03:00.0", "0000:83:00.0"


class Driver:
    """Gives the agent a driver's slice and claims, and gives them again after a restart."""

    def __init__(self, lab, name):
        self.lab, self.name, self.entries, self.claims = lab, name, [], {}

    def publish(self, *entries, written_at=None):
        self.entries = entries
        published = resource_slice(self.name, NAME, entries, written_at=written_at)
        self.lab.observers.claims.slices.put(self.name, published)
        self.lab.refresh()

    def start_pod(self, name, *devices, admin=()):
        results = [
            {"request": "gpu", "driver": self.name, "pool": NAME, "device": device, "adminAccess": device in admin}
            for device in (*devices, *admin)
        ]
        self.claims[name] = {"status": {"allocation": {"devices": {"results": results}}}}
        wanted = {"resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}
        self.lab.put(pod_json(name, {"main": {}}, spec=wanted, phase="Running", age=60))
        self._read_claim(name)

    def _read_claim(self, name):
        arguments = Pod.model_validate(self.lab.pods[name]), name, (("main", None),), self.claims[name]
        held, admin = (list(parse_foreign_allocations(*arguments, admin=admin)) for admin in (False, True))
        self.lab.observers.claims.put(uid(name), held, [], admin)
        self.lab.refresh()

    def restart_container(self, name):
        running = {"name": "main", "restartCount": 1, "state": {"running": {"startedAt": ago(0)}}}
        self.lab.set_status(name, containerStatuses=[running])

    async def restart_agent(self, *, keep_state=True):
        self.lab.inventory["status"] = self.lab.status().to_json()
        await self.lab.restart(keep_state=keep_state)
        self.publish(*self.entries)
        for name in self.claims:
            self._read_claim(name)


def inventory(lab):
    return DeviceInventory.model_validate({"metadata": {"name": NAME}, "status": lab.status().to_json()})


def count(lab):
    [row] = compute_capacities([inventory(lab)], {}).rows
    return {"capacity": row.capacity, "used": row.used, "free": row.free}


def health(lab):
    return [(row.id, row.reason or row.health) for row in lab.status().devices]


def add_rule(lab, selector, effect="NoSchedule"):
    spec = {"deviceSelector": selector, "taint": {"key": "example.com/repair", "effect": effect}}
    lab.observers.taint_rules.store.put("repair", {"metadata": {"name": "repair"}, "spec": spec})
    lab.refresh()


@pytest.fixture(params=["with NVML", "without NVML"])
async def nvidia(lab, built_nvml, request):
    driver = Driver(lab, NVIDIA)
    driver.nvml = None
    if request.param == "with NVML":
        driver.nvml = Nvml(lab.machine.root, gpus=2, built=built_nvml)
        await lab.restart()
    driver.publish(nvidia_gpu("gpu-0", 0), nvidia_gpu("gpu-1", 1))
    return driver


@pytest.mark.parametrize(
    ("gpu_of_name", "written_seconds_ago", "expected"),
    [(0, 30, "unknown"), (0, 90, uuid(0)), (1, 30, uuid(1))],
    ids=["renamed after the start", "renamed before the start", "written but not renamed"],
)
async def test_a_pod_that_started_in_an_outage_gets_a_gpu_only_if_its_name_is_beyond_doubt(
    lab, nvidia, gpu_of_name, written_seconds_ago, expected
):
    await lab.restart()
    await lab.restart()  # This agent never saw a slice, and must still pass the names on.
    entries = nvidia_gpu("gpu-0", 1 - gpu_of_name), nvidia_gpu("gpu-1", gpu_of_name)
    nvidia.publish(*entries, written_at=ago(written_seconds_ago))
    nvidia.start_pod("train", "gpu-1")
    for _ in range(2):
        [assignment] = lab.status().assignments
        [held] = assignment.devices
        assert (held.id, held.unknown, held.kubelet_id) == (expected, expected == "unknown", f"{NAME}/gpu-1")
        assert "unknown" not in lab.rows()
        await nvidia.restart_agent()

    nvidia.restart_container("train")
    assert lab.status().assignments[-1].devices[0].id == uuid(gpu_of_name)


async def test_two_pods_on_unknown_gpus_do_not_count_as_sharing_one(lab, nvidia):
    await lab.restart()
    nvidia.publish(nvidia_gpu("gpu-0", 1), nvidia_gpu("gpu-1", 0), written_at=ago(30))
    nvidia.start_pod("first", "gpu-0")
    nvidia.start_pod("second", "gpu-1")
    assert [(hold.devices[0].id, hold.reason) for hold in lab.status().assignments] == [("unknown", None)] * 2


@pytest.mark.parametrize("keep_state", [True, False])
async def test_a_hold_keeps_its_gpu_when_the_driver_gives_the_name_to_another(lab, nvidia, keep_state):
    nvidia.start_pod("train", "gpu-1")
    nvidia.publish(nvidia_gpu("gpu-0", 1), nvidia_gpu("gpu-1", 0))
    assert lab.shown("train") == (uuid(1), "Bound", None)
    await nvidia.restart_agent(keep_state=keep_state)
    assert lab.shown("train") == (uuid(1), "Bound", None)
    # The scheduler takes the idle GPU's name for allocated, and hands out the busy one.
    assert count(lab) == {"capacity": 2, "used": 1, "free": 0}
    nvidia.start_pod("late", "gpu-0")
    assert lab.shown("late") == lab.shown("train") == (uuid(1), "Degraded", "DoubleAllocated")


@pytest.mark.parametrize("keep_state", [True, False])
async def test_a_hold_keeps_a_gpu_that_has_no_name_any_more(lab, nvidia, keep_state):
    nvidia.start_pod("train", "gpu-0")
    nvidia.publish(nvidia_gpu("gpu-0", 1))
    await nvidia.restart_agent(keep_state=keep_state)
    assert lab.shown("train") == (uuid(0), "Degraded", "DeviceUnhealthy")
    assert health(lab) == [(uuid(0), "PluginUnhealthy"), (uuid(1), "Healthy")]


@pytest.mark.parametrize("keep_state", [True, False])
async def test_a_container_that_starts_again_gets_what_its_name_means_then(lab, nvidia, keep_state):
    nvidia.start_pod("train", "gpu-1")
    nvidia.publish(nvidia_gpu("gpu-0", 1), nvidia_gpu("gpu-1", 0))
    nvidia.restart_container("train")
    await nvidia.restart_agent(keep_state=keep_state)
    holds = [(hold.devices[0].id, hold.outcome) for hold in lab.status().assignments]
    assert holds == [(uuid(1), "Reallocated"), (uuid(0), None)]


async def test_a_restart_before_the_renaming_moves_nothing(lab, nvidia):
    nvidia.start_pod("train", "gpu-1")
    nvidia.restart_container("train")
    nvidia.publish(nvidia_gpu("gpu-0", 1), nvidia_gpu("gpu-1", 0))
    assert [hold.devices[0].id for hold in lab.status().assignments] == [uuid(1)]


async def amd_node(lab):
    bus = pci.Bus(lab.machine.root)
    bus.add(FIRST, pci.MI210, nodes=("card0", "renderD128"), unique_id="aaaaaaaaaaaaaaa1", serial_number="S1234")
    bus.add(SECOND, pci.MI210, nodes=("card1", "renderD129"), unique_id="aaaaaaaaaaaaaaa2")
    await lab.restart()
    return bus


@pytest.mark.parametrize("on_host", [True, False])
async def test_an_entry_without_a_uuid_is_the_card_at_its_pci_address(lab, on_host):
    ids = ["pci-0000-03-00.0", "pci-0000-83-00.0"]
    if on_host:
        await amd_node(lab)
        ids = ["GPU-aaaaaaaaaaaaaaa1", "GPU-aaaaaaaaaaaaaaa2"]
    amd = Driver(lab, AMD)
    for pod, addresses in (("before", (FIRST, SECOND)), ("after", (SECOND, FIRST))):
        amd.publish(*map(amd_gpu, ("gpu-0-128", "gpu-1-129"), addresses))
        amd.start_pod(pod, "gpu-0-128")
        lab.finish(pod)
    assert [lab.shown(pod)[0] for pod in ("before", "after")] == ids
    assert ([row.id for row in lab.status().devices], lab.status().detected) == (ids, [])


async def test_an_entry_is_joined_by_its_serial_number(lab):
    await amd_node(lab)
    Driver(lab, "cards.example.com").publish(entry("card-5", {"serial": "S1234"}))
    assert list(lab.rows()) == ["GPU-aaaaaaaaaaaaaaa1"]


async def test_entries_that_share_an_address_stay_apart(lab):
    Driver(lab, "net.example.com").publish(*(entry(name, {"pciAddress": FIRST}) for name in ("eth0", "eth1")))
    assert list(lab.rows()) == ["eth0", "eth1"]


async def test_amds_partitions_are_joined_by_their_render_nodes(lab):
    pci.Bus(lab.machine.root).add_mi300(FIRST, "aaaaaaaaaaaaaaa1", 0, partitions=2)
    await lab.restart()
    facts = {"type": "amdgpu-partition", "partitionProfile": "dpx_nps1"}
    Driver(lab, AMD).publish(amd_gpu("gpu-1-128", FIRST, **facts), amd_gpu("gpu-2-129", FIRST, **facts))
    assert [(row.id, row.model) for row in lab.status().devices] == [
        (f"GPU-aaaaaaaaaaaaaaa1-p{number}", "AMD_Instinct dpx_nps1") for number in (0, 1)
    ]


async def test_a_taint_of_the_driver_makes_a_gpu_unhealthy_unless_it_has_no_effect(lab, nvidia):
    nvidia.start_pod("train", "gpu-0")
    nvidia.publish(nvidia_gpu("gpu-0", 0, XID), nvidia_gpu("gpu-1", 1, XID | {"effect": "None"}))
    assert health(lab) == [(uuid(0), "DriverTainted"), (uuid(1), "Healthy")]
    assert lab.rows()[uuid(1)].message == "its driver notes gpu.nvidia.com/xid=74:None"
    assert lab.bindings()["train"].message.endswith("its driver reports gpu.nvidia.com/xid=74:NoSchedule")
    assert count(lab) == {"capacity": 2, "used": 1, "free": 1}

    await lab.restart()  # The slices are not listed yet.
    assert lab.shown("train") == (uuid(0), "Degraded", "DeviceUnhealthy")
    nvidia.publish(nvidia_gpu("gpu-0", 0), nvidia_gpu("gpu-1", 1, XID))
    assert lab.shown("train") == (uuid(0), "Bound", None)
    assert count(lab) == {"capacity": 2, "used": 1, "free": 0}


async def test_intels_health_attribute_counts_where_taints_are_dropped(lab):
    Driver(lab, INTEL).publish(intel_gpu(FIRST, "Unhealthy"), intel_gpu(SECOND, "Healthy"))
    assert health(lab) == [("pci-0000-03-00.0", "DriverTainted"), ("pci-0000-83-00.0", "Healthy")]


@pytest.mark.parametrize(
    ("selector", "effect", "free"),
    [
        ({"driver": NVIDIA, "pool": NAME, "device": "gpu-1"}, "NoSchedule", 1),
        ({}, "NoExecute", 0),
        ({}, "None", 2),
        (None, "NoSchedule", 2),
        ({"driver": AMD}, "NoSchedule", 2),
        ({"pool": "lab-2"}, "NoSchedule", 2),
    ],
)
async def test_a_taint_rule_takes_devices_out_of_free_and_leaves_them_healthy(lab, selector, effect, free):
    Driver(lab, NVIDIA).publish(nvidia_gpu("gpu-0", 0), nvidia_gpu("gpu-1", 1))
    fingerprint = lab.status().fingerprint
    add_rule(lab, selector, effect)
    assert count(lab) == {"capacity": 2, "used": 0, "free": free}
    assert lab.status().fingerprint == fingerprint


async def test_explain_names_the_taint_rule_that_keeps_a_pod_off_its_card(lab):
    await lab.apply(cards() | {"via": "DRA"})
    add_rule(lab, {"driver": dra.DRIVER, "device": dra.device_name(CARD, "SIM-1")})
    pod = pod_json("job", {"main": {CARD: 1}}, {"devledger.io/use": "SIM-1"}, spec={"nodeName": None})
    answer = predict(Pod.model_validate(pod), PlacementInputs([inventory(lab)], {}))
    assert "SIM-1 is tainted example.com/repair:NoSchedule (DeviceTaintRule repair)" in answer.message
    assert count(lab) == {"capacity": 3, "used": 0, "free": 2}


async def test_a_vm_holds_the_gpu_that_is_rebound_for_it(lab, nvidia):
    bus = pci.Bus(lab.machine.root)
    bus.add(address(1), pci.T4)
    both_ways = nvidia_gpu("gpu-0", 0), nvidia_vfio(0), nvidia_gpu("gpu-1", 1), nvidia_vfio(1)
    nvidia.publish(*both_ways)
    assert count(lab) == {"capacity": 2, "used": 0, "free": 2}

    nvidia.start_pod("vm", "gpu-vfio-1")
    if nvidia.nvml:
        del nvidia.nvml.gpus[1]
        nvidia.nvml.save()
    nvidia.publish(nvidia_gpu("gpu-0", 0), nvidia_vfio(0), nvidia_vfio(1))
    for driver in (None, "vfio-pci"):
        bus.bind(address(1), driver)
        await nvidia.restart_agent()
        assert lab.shown("vm") == (uuid(1), "Bound", None)
        assert lab.bindings()["vm"].paths is None
        assert health(lab) == [(uuid(0), "Healthy"), (uuid(1), "Healthy")]
        assert count(lab) == {"capacity": 2, "used": 1, "free": 1}

    lab.finish("vm")  # NVML has not been read again yet.
    nvidia.publish(*both_ways)
    assert health(lab) == [(uuid(0), "Healthy"), (uuid(1), "Healthy")]


async def test_a_vm_holds_the_amd_card_that_the_host_no_longer_shows(lab):
    bus, amd = await amd_node(lab), Driver(lab, AMD)
    amd.publish(amd_gpu("gpu-0-128", FIRST), amd_vfio("gpu-vfio-0", FIRST))
    amd.start_pod("vm", "gpu-vfio-0")
    bus.remove(FIRST)
    bus.add(FIRST, pci.MI210 | pci.VFIO)
    await amd.restart_agent()
    assert lab.shown("vm") == ("GPU-aaaaaaaaaaaaaaa1", "Bound", None)
    assert health(lab) == [("GPU-aaaaaaaaaaaaaaa1", "Healthy")]


async def test_admin_access_is_shown_but_holds_nothing(lab, nvidia):
    nvidia.start_pod("monitor", admin=("gpu-0", "gpu-1"))
    nvidia.start_pod("mixed", "gpu-1", admin=("gpu-0",))
    status = lab.status()
    assert [(access.pod, access.devices) for access in status.admin_access] == [
        ("mixed", [uuid(0)]),
        ("monitor", [uuid(0), uuid(1)]),
    ]
    assert {pod: binding.device_ids for pod, binding in lab.bindings().items()} == {"mixed": uuid(1)}
    assert (status.summary.in_use, count(lab)["free"]) == (1, 1)
    users = Who(uuid(1)).answer_from_census(build_census([inventory(lab)])).rows
    assert [(user.pod, user.state) for user in users] == [("mixed", "Holds"), ("monitor", "AdminAccess")]

    lab.finish("monitor")
    assert [access.pod for access in lab.status().admin_access] == ["mixed"]
    assert not lab.node.ledger.ended


async def test_a_hold_that_was_stored_for_admin_access_ends(lab, nvidia):
    nvidia.start_pod("monitor", "gpu-0")
    nvidia.claims["monitor"]["status"]["allocation"]["devices"]["results"][0]["adminAccess"] = True
    await nvidia.restart_agent()
    status = lab.status()
    assert (status.summary.in_use, [access.pod for access in status.admin_access]) == (0, ["monitor"])


async def test_a_mig_device_has_a_model_of_its_own(lab, nvidia):
    static = nvidia_mig("gpu-1-mig-2g20gb-14-4", 1, "2g.20gb", uuid="MIG-static")
    nvidia.publish(nvidia_gpu("gpu-0", 0), nvidia_mig("gpu-1-mig-1g10gb-19-0", 1, "1g.10gb"), static)
    models = [row.model for row in compute_capacities([inventory(lab)], {}).rows]
    assert models == [MODEL, f"{MODEL} MIG 1g.10gb", f"{MODEL} MIG 2g.20gb"]
    assert lab.rows()["gpu-1-mig-1g10gb-19-0"].parent == uuid(1)


async def test_a_held_mig_device_leaves_neither_its_gpu_nor_an_overlapping_profile_free(lab):
    def counters(*numbers):
        return {f"memory-slice-{number}": {"value": "1"} for number in numbers}

    def taking(device, *numbers):
        return device | {"consumesCounters": [{"counterSet": "gpu-0", "counters": counters(*numbers)}]}

    shared = resource_slice(NVIDIA, NAME, [])
    shared["spec"]["sharedCounters"] = [{"name": "gpu-0", "counters": counters(0, 1, 2)}]
    lab.observers.claims.slices.put("counters", shared)
    nvidia = Driver(lab, NVIDIA)
    nvidia.publish(
        taking(nvidia_gpu("gpu-0", 0), 0, 1, 2),
        taking(nvidia_mig("small-0", 0, "1g.10gb"), 0),
        taking(nvidia_mig("small-2", 0, "1g.10gb"), 2),
        taking(nvidia_mig("large-0", 0, "2g.20gb"), 0, 1),
    )
    nvidia.start_pod("infer", "small-0")
    counts = {row.model: (row.used, row.free) for row in compute_capacities([inventory(lab)], {}).rows}
    assert counts == {MODEL: (0, 0), f"{MODEL} MIG 1g.10gb": (1, 1), f"{MODEL} MIG 2g.20gb": (0, 0)}
