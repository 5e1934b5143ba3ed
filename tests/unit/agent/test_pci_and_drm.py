"""PCI functions and other vendors' GPUs, served and behind other plugins."""

import pytest

from tests.support.nvml import Nvml, uuid
from tests.support.pci import I350, I350_VF, IRIS, NPU, T4, VFIO, Bus
from tests.unit.agent.lab import CARD, cards

AMD, WHOLE, DIVIDED = "amd.com/gpu", "GPU-00000000000000aa", "GPU-00000000000000bb"


def plug_in(lab):
    bus = Bus(lab.machine.root)
    bus.add_mi300("0000:63:00.0", WHOLE[4:], 1, partitions=1)
    bus.add_mi300("0000:c5:00.0", DIVIDED[4:], 0, partitions=2)
    bus.add("0000:00:02.0", IRIS, nodes=("card20", "renderD150"))
    bus.add("0000:00:0b.0", NPU, nodes=("accel3",))
    bus.add("0000:05:00.0", I350)
    bus.add("0000:05:10.0", I350_VF, parent="0000:05:00.0")
    bus.add("0000:3b:00.0", T4 | VFIO, group=17)
    bus.add("0000:5e:00.0", T4 | VFIO, group=3)


@pytest.fixture
async def plugged(lab):
    plug_in(lab)
    await lab.restart()


async def test_container_gets_kubevirt_s_variable_with_each_address_and_vfio_once(lab, plugged):
    await lab.apply({"name": CARD, "groups": [{"pci": [VFIO]}]})
    await lab.restart(api=False)
    grant = lab.allocator.prepare(CARD, lab.offered())
    assert grant.variables["PCI_RESOURCE_EXAMPLE_COM_CARD"] == "0000:3b:00.0,0000:5e:00.0"
    assert [path for path, *_ in grant.devices] == ["/dev/vfio/17", "/dev/vfio/3", "/dev/vfio/vfio"]


@pytest.mark.parametrize(
    ("kubelet_id", "group", "device", "address"),
    [
        ("0000:63:00.0", None, WHOLE, "0000:63:00.0"),
        ("0000:c5:00.0", None, f"{DIVIDED}-p0", "0000:c5:00.0"),
        ("amdgpu_xcp_0", None, f"{DIVIDED}-p1", "0000:c5:00.0"),
        ("amdgpu_xcp_5", None, "amdgpu_xcp_5", None),
        ("card20-1", None, "pci-0000-00-02.0", "0000:00:02.0"),
        ("accel3-0", None, "pci-0000-00-0b.0", "0000:00:0b.0"),
        ("card20-1", {"drm": {"vendor": "intel"}, "id": "igpu-{number}"}, "igpu-150", "0000:00:02.0"),
        ("0000:05:10.0", {"pci": [{"driver": "igbvf"}]}, "pci-0000-05-10.0", "0000:05:10.0"),
        ("3", {"pci": [VFIO]}, "pci-0000-5e-00.0", "0000:5e:00.0"),
        ("3", None, "3", None),
    ],
)
async def test_other_plugins_ids_resolve(lab, plugged, kubelet_id, group, device, address):
    if group:
        await lab.apply({"name": CARD, "serve": False, "groups": [group]})
    lab.register(CARD, [kubelet_id])
    lab.admit("job", CARD, [kubelet_id])
    await lab.restart()
    assert lab.shown("job") == (device, "Bound", None)
    assert lab.rows()[device].pci_bus_id == address
    assert device not in [row.id for row in lab.status().detected]


async def test_held_gpu_of_another_plugin_is_seen_to_go(lab, plugged):
    lab.register(AMD, ["0000:63:00.0"])
    lab.admit("job", AMD, ["0000:63:00.0"])
    lab.machine.at("/sys/bus/pci/devices/0000:63:00.0").unlink()
    lab.machine.at("/dev/dri/renderD136").unlink()
    await lab.restart()
    assert lab.shown("job") == (WHOLE, "Degraded", "DeviceRemoved")


async def test_agent_that_begins_to_see_such_devices_changes_nothing_else(lab):
    """The stored state names the devices by the plugin's IDs, and they keep those names."""
    lab.machine.touch("/dev/sim0")
    await lab.apply(cards(), expect=[{"count": 1}])
    lab.register(AMD, ["0000:63:00.0", "0000:c5:00.0", "amdgpu_xcp_0"])
    lab.register("gpu.intel.com/i915", [f"card20-{replica}" for replica in range(100)])
    lab.admit("job", AMD, ["0000:63:00.0"])
    before = lab.status()
    lab.inventory["status"] = before.to_json()
    await lab.stop()
    plug_in(lab)
    await lab.start()
    after = lab.status()
    assert len(after.detected) == 6
    assert after.replace(detected=[], sources=before.sources, observed_generation=before.observed_generation) == before

    await lab.apply({"name": AMD, "serve": False, "groups": [{"drm": {"vendor": "amd"}}]})
    assert lab.shown("job") == (WHOLE, "Bound", None)


async def test_a_card_that_only_another_plugin_offers_has_its_type_and_an_inventory_without_it_is_no_change(
    lab, plugged
):
    lab.register(AMD, ["0000:63:00.0", "amdgpu_xcp_0"])
    lab.admit("job", AMD, ["0000:63:00.0"])
    status = lab.status()
    assert {(row.source, row.type) for row in status.devices} == {("kubelet", "gpu"), ("kubelet", "partition")}

    stored = status.replace(devices=[row.replace(type=None, hardware_id=None) for row in status.devices], changes=[])
    await lab.stop()
    lab.inventory["status"] = stored.to_json()
    await lab.start()
    assert (lab.status().changes, lab.status().devices) == ([], status.devices)


async def test_status_has_the_islands_that_were_found_and_a_gpu_that_leaves_stays_listed(lab, built_nvml):
    nvml = Nvml(lab.machine.root, 4, built=built_nvml)
    nvml.add_nodes()
    nvml.add_numa()
    nvml.connect(nvlinks=[(0, 2), (1, 3)])
    await lab.restart()
    await lab.apply({"name": CARD, "topology": "discovered", "groups": [{"nvml": {}}]})
    assert lab.status().to_json()["resources"][0]["topology"] == {"islands": [[0, 2], [1, 3]]}
    assert sorted(await lab.allocator.prefer(CARD, lab.offered()[1:], [], 2)) == [uuid(1), uuid(3)]

    del nvml.gpus[3]
    nvml.save()
    lab.machine.at("/sys/bus/pci/devices/0000:3e:00.0").rename(lab.machine.at("/sys/gone"))
    await lab.restart()
    assert lab.status().resources[0].topology.islands == [[0, 2], [1]]
    assert lab.rows()[uuid(3)].missing_since


async def test_gpu_that_is_divided_gives_way_to_its_partitions_and_is_not_missed(lab):
    bus = Bus(lab.machine.root)
    bus.add_mi300("0000:63:00.0", WHOLE[4:], 0, partitions=1)
    await lab.restart()
    await lab.apply({"name": AMD, "groups": [{"drm": {}}]})
    assert lab.offered(AMD) == [WHOLE]
    bus.write("/sys/bus/pci/devices/0000:63:00.0/current_compute_partition", "DPX")
    bus.kfd_node(129, 0x6301)
    await lab.restart()
    assert list(lab.rows()) == lab.offered(AMD) == [f"{WHOLE}-p0", f"{WHOLE}-p1"]
