"""Schedulers that divide a GPU: Alibaba Cloud's gpushare, KAI Scheduler, and plugins whose IDs measure an amount."""

from datetime import timedelta

import pytest

from devledger.api.core import Pod
from devledger.api.kinds import DeviceBinding, DeviceInventory
from devledger.api.model import now
from devledger.controller.bindings import plan
from devledger.devices.ids import plugin_hash
from devledger.history.bindings import assignments_of
from devledger.history.filters import Filter
from devledger.history.merge import build_records
from devledger.history.recent_usage import UsageBook
from devledger.history.usage import UsageOptions
from devledger.placement.nodes import build_node_view
from tests.support.nvml import Nvml, uuid
from tests.unit.agent.lab import NAME, cards, pod_json, uid
from tests.unit.kubelet.checkpoints import entry

GPU = "nvidia.com/gpu"
GPU_MEMORY = "aliyun.com/gpu-mem"
INDEX = "ALIYUN_COM_GPU_MEM_IDX"
GROUP = "runai-gpu-group"
KAI_NAMESPACE = "kai-resource-reservation"


@pytest.fixture
async def gpus(lab, built_nvml):
    """Two GPUs of 16 GiB. Their minor numbers are not their indexes."""
    nvml = Nvml(lab.machine.root, 2, built=built_nvml)
    for index in range(2):
        nvml.change(index, memory=16 * 2**30)
    await lab.restart()
    return nvml


def shares(lab):
    """What each pod is billed for, by device."""
    status = lab.status()
    records = build_records(NAME, status.assignments, status.devices)
    return {record.pod: {use.id: use.share for use in record.uses} for record in records}


def shares_seen_by_tenant(lab, name):
    spec = {"podName": name, "podUID": uid(name), "nodeName": NAME}
    stored = {"metadata": {"name": name}, "spec": spec, "status": lab.bindings()[name].to_json()}
    [record] = build_records(NAME, assignments_of(DeviceBinding.model_validate(stored)))
    return {use.id: use.share for use in record.uses}


def holders(lab, resource):
    """How many replicas of each device `free` and the operator count as taken."""
    inventory = DeviceInventory.model_validate({"metadata": {"name": NAME}, "status": lab.status().to_json()})
    pool = build_node_view(inventory, None).pools[resource]
    return [state.holders for state in pool.device_states]


def allocated(lab):
    return {resource.name: resource.allocated for resource in lab.status().resources}


def edit(lab, name, **metadata):
    lab.put(lab.pods[name] | {"metadata": lab.pods[name]["metadata"] | metadata})
    lab.refresh()


# Alibaba Cloud's gpushare


def register_gpushare(lab, units=16, gpu_count=2):
    ids = [f"{uuid(gpu)}-_-{unit}" for gpu in range(gpu_count) for unit in range(units)]
    lab.register(GPU_MEMORY, ids)
    return ids


@pytest.mark.parametrize("units", [16, 16_384], ids=["GiB", "MiB"])
async def test_a_gpushare_pod_has_a_quarter_of_the_gpu_that_its_annotation_names(lab, gpus, units):
    ids = register_gpushare(lab, units)
    lab.admit("llm", GPU_MEMORY, ids[: units // 4], annotations={INDEX: "1"})
    for keep_state in (True, False, True):
        [device] = lab.bindings()["llm"].devices
        assert (device.id, device.memory_mib, device.device_memory_mib) == (uuid(1), 4096, 16_384)
        assert shares(lab) == {"llm": {uuid(1): 0.25}}
        assert shares_seen_by_tenant(lab, "llm") == {uuid(1): 0.25}
        assert [(row.id, row.replicas) for row in lab.status().devices] == [(uuid(0), units), (uuid(1), units)]
        assert (allocated(lab), holders(lab, GPU_MEMORY)) == ({GPU_MEMORY: units // 4}, [0, units // 4])
        await lab.restart(keep_state=keep_state)


async def test_gpushare_has_its_share_even_where_its_ids_are_only_counted(lab, gpus):
    ids = register_gpushare(lab, 24_000)
    lab.admit("llm", GPU_MEMORY, ids[:6000], annotations={INDEX: "1"})
    assert (shares(lab), allocated(lab)) == ({"llm": {uuid(1): 0.25}}, {GPU_MEMORY: 6000})


@pytest.mark.parametrize("annotations", [None, {INDEX: "2"}, {INDEX: "-1"}, {INDEX: "one"}])
async def test_a_gpushare_pod_without_a_valid_index_has_its_share_of_an_unknown_gpu(lab, gpus, annotations):
    lab.admit("llm", GPU_MEMORY, register_gpushare(lab)[:4], annotations=annotations)
    assert shares(lab) == {"llm": {"unknown": 0.25}}


async def test_gpushare_needs_no_annotation_and_no_nvml_on_a_node_with_one_gpu(lab):
    lab.admit("llm", GPU_MEMORY, register_gpushare(lab, gpu_count=1)[:8])
    assert shares(lab) == {"llm": {uuid(0): 0.5}}


async def test_a_gpushare_pod_keeps_its_gpu_when_its_annotations_are_edited_or_its_plugin_is_away(lab, gpus):
    lab.admit("llm", GPU_MEMORY, register_gpushare(lab)[:4], annotations={INDEX: "1"})
    edit(lab, "llm", annotations={INDEX: "0", "ALIYUN_COM_GPU_MEM_DEV": "1000"})
    lab.register(GPU_MEMORY, [])
    await lab.restart(api=False)
    await lab.connect()
    assert shares(lab) == {"llm": {uuid(1): 0.25}}


async def test_a_gpushare_pod_is_degraded_by_its_real_gpu_and_not_by_that_of_its_ids(lab, gpus):
    ids = register_gpushare(lab)
    lab.admit("on-0", GPU_MEMORY, ids[16:20], annotations={INDEX: "0"})
    lab.admit("on-1", GPU_MEMORY, ids[:4], annotations={INDEX: "1"})
    lab.register(GPU_MEMORY, ids[:16], capacity=32)
    assert lab.shown("on-0") == (uuid(0), "Bound", None)
    assert lab.shown("on-1") == (uuid(1), "Degraded", "DeviceUnhealthy")


async def test_a_hami_pod_keeps_its_gpu_and_its_memory_when_its_annotation_is_edited(lab, gpus):
    key = "hami.io/vgpu-devices-allocated"
    lab.register(GPU, [f"{uuid(0)}-0", f"{uuid(1)}-0"])
    lab.admit("llm", GPU, [f"{uuid(0)}-0"], annotations={key: f"{uuid(1)},NVIDIA,8192,0:;"})
    edit(lab, "llm", annotations={key: f"{uuid(0)},NVIDIA,1,0:;"})
    assert shares(lab) == {"llm": {uuid(1): 0.5}}


# Plugins that devledger does not know


@pytest.mark.parametrize(
    ("resource", "spelling"),
    [
        ("tencent.com/vcuda-memory", "tencent.com/vcuda-memory-268435456-{}"),
        ("tencent.com/vcuda-core", "tencent.com/vcuda-core-{}"),
        ("vendor.example/gpumem", "{}"),
        ("vendor.example/shared", uuid(0) + "-memory-{}"),
    ],
)
@pytest.mark.parametrize("count", [32, 300])
async def test_ids_that_measure_an_amount_are_one_unknown_device_and_have_no_rows(lab, resource, spelling, count):
    ids = [spelling.format(number) for number in range(count)]
    lab.register(resource, ids)
    lab.admit("llm", resource, ids[: count // 2])
    for _ in ("before a restart", "after it"):
        binding = lab.bindings()["llm"]
        assert ([(device.id, device.unknown) for device in binding.devices], binding.omitted) == (
            [("unknown", True)],
            0,
        )
        assert (lab.rows(), allocated(lab), shares(lab)) == ({}, {resource: count // 2}, {"llm": {"unknown": 1}})
        await lab.restart()


async def test_a_resource_that_only_sounds_like_an_amount_has_devices(lab):
    await lab.apply(cards("example.com/core"), cards("other.example/memory", serve=False))
    lab.register("aws.amazon.com/neuroncore", ["0", "1"])
    lab.register("devic.es/mem", [plugin_hash(0, "/dev/sim2")])
    lab.register("other.example/memory", ["SIM-0", "SIM-1"])
    lab.admit("served", "example.com/core", ["SIM-0", "SIM-1"])
    lab.admit("listed", "other.example/memory", ["SIM-0", "SIM-1"])
    lab.admit("neuron", "aws.amazon.com/neuroncore", ["0", "1"])
    lab.admit("hashed", "devic.es/mem", [plugin_hash(0, "/dev/sim2")])
    device_ids = {name: binding.device_ids for name, binding in lab.bindings().items()}
    assert device_ids == {"served": "SIM-0,SIM-1", "listed": "SIM-0,SIM-1", "neuron": "0,1", "hashed": "sim2"}


# KAI Scheduler


def reserve(lab, group, kubelet_id, namespace=KAI_NAMESPACE, resource=GPU):
    name = f"reservation-{group}"
    pod = pod_json(name, {"resource-reservation": {resource: 1}}, age=7200)
    pod["metadata"] |= {"namespace": namespace, "labels": {GROUP: group}}
    lab.entries.append(entry(uid(name), resource, [kubelet_id], "resource-reservation"))
    lab.put(pod)
    lab.refresh()


def use(lab, name, labels, annotations, age=3600):
    pod = pod_json(name, {"main": {}, "helper": {}}, annotations, age=age, spec={"schedulerName": "kai-scheduler"})
    pod["metadata"]["labels"] = labels
    lab.put(pod)
    lab.refresh()


@pytest.fixture
def kai(lab, gpus):
    """NVIDIA's plugin, and the group `a` on GPU 1."""
    lab.register(GPU, [uuid(0), uuid(1)])
    reserve(lab, "a", uuid(1))


async def test_kais_users_are_billed_for_their_shares_and_its_reservation_pod_is_not(lab, kai):
    use(lab, "half", {GROUP: "a"}, {"gpu-fraction": "0.5"})
    use(lab, "quarter", {GROUP: "a"}, {"gpu-memory": "4096", "gpu-fraction-container-name": "helper"})
    for keep_state in (True, False, True):
        assert shares(lab) == {"half": {uuid(1): 0.5}, "quarter": {uuid(1): 0.25}}
        assert shares_seen_by_tenant(lab, "half") == {uuid(1): 0.5}
        assert {lab.shown(name) for name in lab.pods} == {(uuid(1), "Bound", None)}
        devices = [lab.bindings()[name].devices[0] for name in ("half", "quarter")]
        assert [(device.containers, device.memory_mib) for device in devices] == [(["main"], 8192), (["helper"], 4096)]
        assert (allocated(lab), holders(lab, GPU)) == ({GPU: 1}, [0, 1])
        await lab.restart(keep_state=keep_state)

    records = build_records(NAME, lab.status().assignments)
    [total] = UsageBook().sum_device_hours(records, [], [], Filter(), UsageOptions(), now()).totals
    assert (total.key, total.device_hours) == ("default", pytest.approx(0.75, abs=0.02))


async def test_a_user_of_several_gpus_waits_for_all_of_its_reservation_pods(lab, kai):
    reserve(lab, "b", uuid(0))
    second_entry = lab.entries.pop()
    await lab.restart(keep_state=False)
    labels = {f"{GROUP}/{group}": group for group in ("a", "b", "made-up")}
    use(lab, "wide", labels, {"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"})
    assert shares(lab) == {}
    lab.entries.append(second_entry)
    lab.refresh()
    assert shares(lab) == {"wide": {uuid(0): 0.5, uuid(1): 0.5}}


async def test_a_users_hold_ends_with_the_user_and_outlasts_its_labels_and_its_reservation_pod(lab, kai):
    use(lab, "half", {GROUP: "a"}, {"gpu-fraction": "0.5"})
    edit(lab, "half", annotations={"gpu-fraction": "0.01", "gpu-fraction-container-name": "helper"})
    await lab.restart(api=False)
    await lab.connect()
    edit(lab, "half", labels={}, annotations={})
    await lab.restart()
    lab.delete("reservation-a")
    assert (shares(lab), lab.shown("half")) == ({"half": {uuid(1): 0.5}}, (uuid(1), "Bound", None))

    lab.entries.clear()
    lab.admit("next", GPU, [uuid(1)])
    assert lab.shown("next") == (uuid(1), "Bound", None)
    lab.finish("half")
    assert (lab.bindings()["half"].outcome, shares(lab)["half"]) == ("Succeeded", {uuid(1): 0.5})


async def test_a_user_cannot_hold_a_gpu_from_before_it_was_reserved(lab, kai):
    use(lab, "old", {GROUP: "a"}, {"gpu-fraction": "0.5"}, age=86_400)
    assert now() - lab.bindings()["old"].bound_at < timedelta(hours=3)


@pytest.mark.parametrize(
    ("group", "annotations"),
    [
        ("a", {}),
        ("a", {"gpu-fraction": "0"}),
        ("a", {"gpu-fraction": "nan"}),
        ("a", {"gpu-fraction": "2"}),
        ("a", {"gpu-memory": "-1"}),
        ("elsewhere", {"gpu-fraction": "0.5"}),
    ],
)
async def test_a_pod_needs_a_valid_share_and_a_reservation_pod_on_its_node(lab, kai, group, annotations):
    use(lab, "copy", {GROUP: group}, annotations)
    assert list(lab.bindings()) == ["reservation-a"]


async def test_a_tenants_pod_that_looks_like_a_reservation_pod_is_billed_and_lends_nothing(lab, kai):
    reserve(lab, "b", uuid(0), namespace="default")
    use(lab, "half", {GROUP: "b"}, {"gpu-fraction": "0.5"})
    edit(lab, "reservation-b", labels={GROUP: "a"}, annotations={"gpu-fraction": "0.1"})
    assert shares(lab) == {"reservation-b": {uuid(0): 1}}


async def test_kais_namespace_can_have_another_name(lab, gpus):
    lab.settings = lab.settings.model_copy(update={"kai_namespace": "runai-reservation"})
    await lab.restart()
    reserve(lab, "a", uuid(1), namespace="runai-reservation")
    use(lab, "half", {GROUP: "a"}, {"gpu-fraction": "0.5"})
    assert shares(lab) == {"half": {uuid(1): 0.5}}


async def test_users_of_a_served_device_take_no_replica_and_are_told_of_its_cordon(lab):
    await lab.apply(cards(GPU, count=2))
    reserve(lab, "a", "SIM-1::0")
    use(lab, "early", {GROUP: "a"}, {"gpu-fraction": "0.5"})
    lab.cordon("SIM-1", age=60)
    use(lab, "late", {GROUP: "a"}, {"gpu-fraction": "0.5"}, age=0)
    assert holders(lab, GPU) == [0, 1, 0]
    assert [lab.shown(name) for name in ("early", "late")] == [
        ("SIM-1", "Bound", None),
        ("SIM-1", "Degraded", "DeviceCordoned"),
    ]


def test_the_operator_takes_a_users_outcome_from_the_container_with_the_share():
    statuses = [
        {"name": "helper", "state": {"terminated": {"exitCode": 143, "reason": "Error"}}},
        {"name": "main", "state": {"terminated": {"exitCode": 0}}},
    ]
    obj = pod_json("half", {"main": {}, "helper": {}}, {"gpu-fraction": "0.5"}, "Failed", containerStatuses=statuses)
    assert plan.build_release_patch(Pod.model_validate(obj), now())["outcome"] == "Succeeded"
