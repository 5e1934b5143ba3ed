"""Plugins whose IDs are not simply their devices."""

import pytest

from devledger.agent import metrics
from devledger.agent.observers.dra_objects import list_pod_claims, parse_foreign_allocations, parse_slice
from devledger.api.core import Pod
from devledger.devices.ids import plugin_hash
from devledger.ledger.plugin_ids.dra import EntryKind, SliceDevice, group_devices_by_driver
from tests.support.nvml import Nvml, uuid
from tests.unit.agent.lab import pod_json, uid
from tests.unit.kubelet.checkpoints import entry

GPU = "nvidia.com/gpu"
NUMBER, CORES, MEMORY = (f"volcano.sh/vgpu-{each}" for each in ("number", "cores", "memory"))
ONE, TWO = (f"{uuid(number)},NVIDIA,3000,30:" for number in (1, 2))


@pytest.mark.parametrize(
    ("init", "slots", "expected"),
    [
        ({}, f"{ONE};{TWO};", {"a": uuid(1), "b": uuid(2)}),
        ({}, f";{ONE};{TWO};", {"a": uuid(1), "b": uuid(2)}),
        ({GPU: 1}, f"{TWO};{ONE};{TWO};", {"init": uuid(2), "a": uuid(1), "b": uuid(2)}),
        ({GPU: 1}, f"{ONE};{TWO};", {"init": "unknown", "a": uuid(1), "b": uuid(2)}),
        ({}, f"{ONE};", {"a": "unknown", "b": "unknown"}),
        ({}, None, {"a": "unknown", "b": "unknown"}),
    ],
    ids=["no slot for init", "an empty slot", "init has one", "init has none", "too few slots", "no annotation"],
)
async def test_hamis_slots_go_to_the_containers_that_ask_and_a_placeholder_is_never_shown(lab, init, slots, expected):
    lab.register(GPU, [f"{uuid(gpu)}-{replica}" for gpu in range(3) for replica in range(3)])
    lab.entries = [entry(uid("llm"), GPU, [f"{uuid(0)}-{n}"], container) for n, container in enumerate(expected)]
    first = {"initContainers": [{"name": "init", "resources": {"limits": init}}]}
    annotations = slots and {"hami.io/vgpu-devices-allocated": slots}
    lab.put(pod_json("llm", {"a": {GPU: 1}, "b": {GPU: 1}}, annotations, spec=first))
    lab.refresh()
    shown = {each.container: each.devices[0] for each in lab.status().assignments}
    assert {container: device.id for container, device in shown.items()} == expected
    assert all(device.unknown == (device.id == "unknown") for device in shown.values())


@pytest.mark.parametrize("mebibytes", [1024, 46_068], ids=["listed", "only counted"])
async def test_a_volcano_pod_has_one_device_with_its_share_of_memory(lab, mebibytes):
    for resource, infix, count in ((NUMBER, "", 10), (CORES, "-core", 100), (MEMORY, "-memory", mebibytes)):
        lab.registered[resource] = [f"{uuid(gpu)}{infix}-{n}" for gpu in range(2) for n in range(count)]
    asked = {NUMBER: 1, CORES: 50, MEMORY: 1000}
    lab.entries = [entry(uid("llm"), name, lab.registered[name][:count]) for name, count in asked.items()]
    lab.put(pod_json("llm", {"main": asked}, {"volcano.sh/vgpu-ids-new": f"{uuid(1)},NVIDIA,1000,50:"}))
    lab.refresh()
    for _ in ("before a restart", "after it"):
        assert [(each.id, each.memory_mib) for each in lab.bindings()["llm"].devices] == [(uuid(1), 1000)]
        status = lab.status()
        assert [row.id for row in status.devices] == [uuid(0), uuid(1)]
        counts = {each.name: (each.capacity, each.allocated) for each in status.resources}
        assert counts == {NUMBER: (20, 1), CORES: (200, 50), MEMORY: (2 * mebibytes, 1000)}
        assert len(lab.node.index.plugins[MEMORY].devices) <= 128
        await lab.restart()


async def test_of_very_many_opaque_ids_a_binding_shows_the_first_and_counts_the_rest(lab):
    ids = [f"slot-{number}" for number in range(46_068)]
    lab.register("vendor.example/slot", ids)
    lab.admit("llm", "vendor.example/slot", ids[:20_000])
    for _ in ("before a restart", "after it"):
        [shown], [resource] = lab.status().assignments, lab.status().resources
        assert (len(shown.devices), shown.omitted, shown.reason) == (128, 20_000 - 128, None)
        assert (resource.capacity, resource.allocated, lab.status().devices) == (46_068, 20_000, [])
        await lab.restart()


async def test_two_files_whose_names_no_id_can_spell_are_two_devices(lab):
    lab.machine.touch("/dev/t/串口", "/dev/t/模块")
    lab.register("devic.es/serial", [plugin_hash(0, "/dev/t/串口"), plugin_hash(0, "/dev/t/模块")])
    assert sorted(row.paths for row in lab.rows().values()) == [["/dev/t/串口"], ["/dev/t/模块"]]


async def test_a_mig_devices_series_have_what_dcgm_exporter_knows_it_by(lab, built_nvml):
    [part] = Nvml(lab.machine.root, built=built_nvml).partition(3, [7])
    await lab.restart()
    lab.register("nvidia.com/mig-1g.10gb", [part])
    lab.admit("llm", "nvidia.com/mig-1g.10gb", [part])
    [series] = next(each for each in metrics.collect(lab.node, {}) if each.name == "devledger_binding_info").samples
    assert (series.labels["UUID"], series.labels["GPU_I_ID"]) == (uuid(3), "7")


@pytest.mark.parametrize("resource", ["x.example/card", "deviceclass.resource.kubernetes.io/card"])
async def test_a_plain_limit_that_a_device_class_stands_for_is_read_from_the_schedulers_claim(lab, resource):
    mappings = [
        {"containerName": name, "resourceName": resource, "requestName": f"container-{n}-request-0"}
        for n, name in enumerate("ab")
    ]
    made = {"resourceClaimName": "job-extended-resources-x7k2p", "requestMappings": mappings}
    lab.put(obj := pod_json("job", {"a": {resource: 2}, "b": {resource: 1}}, extendedResourceClaimStatus=made))
    results = [
        {"request": f"container-{container}-request-0", "driver": "x.example", "pool": "lab-1", "device": f"card-{n}"}
        for n, container in enumerate((0, 0, 1))
    ]
    claim = {"status": {"allocation": {"devices": {"results": results}}}}
    [(name, users)] = list_pod_claims(pod := Pod.model_validate(obj))
    assert [(each.container, each.ids, each.claim) for each in parse_foreign_allocations(pod, name, users, claim)] == [
        ("a", ("lab-1/card-0", "lab-1/card-1"), made["resourceClaimName"]),
        ("b", ("lab-1/card-2",), made["resourceClaimName"]),
    ]
    assert lab.observers.pods.by_uid.keys() == {uid("job")}


def test_only_a_pools_newest_slices_count_and_a_partition_names_its_parent():
    def of_generation(generation, **attributes):
        device = {"name": "gpu-0", "attributes": {name: {"string": text} for name, text in attributes.items()}}
        return parse_slice(
            {"spec": {"driver": "d", "pool": {"name": "p", "generation": generation}, "devices": [device]}}
        )

    slices = [of_generation(2, parentUUID=uuid(1)), of_generation(1, uuid=uuid(0))]
    for order in (slices, slices[::-1]):
        assert group_devices_by_driver(order) == {
            "d": {"p/gpu-0": SliceDevice("gpu-0", parent=uuid(1), kind=EntryKind.PARTITION)}
        }
