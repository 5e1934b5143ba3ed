import pytest

from devledger.devices.ids import make_kubelet_ids
from devledger.sources.control import resolve_control_attachments
from tests.support.machine import RESOURCE, given, ids
from tests.support.pci import AUDIO, BRIDGE, I350, I350_VF, T4, VFIO

PASSED = 'pci: [{vendor: "10de"}]'


@pytest.fixture
def network(bus):
    bus.add("0000:05:00.0", I350, numa_node=1)
    bus.add("10000:01:00.0", I350 | {"driver": None}, root="10000:00", port="10000:00:02.0")
    for address in ("0000:05:11.4", "0000:05:10.0"):
        bus.add(address, I350_VF, parent="0000:05:00.0", numa_node=0)
    bus.add("0000:3b:00.0", T4)


@pytest.fixture
def card(bus):
    bus.add("0000:3a:00.0", BRIDGE, group=17)
    bus.add("0000:3b:00.1", AUDIO | VFIO, group=17)
    bus.add("0000:3b:00.0", T4 | VFIO, group=17)


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ('{vendor: "8086", device: "1520"}', ["0000-05-10.0", "0000-05-11.4"]),
        ('{vendor: "0x10DE"}', ["0000-3b-00.0"]),
        ('{class: "03"}', ["0000-3b-00.0"]),
        ('{class: "020000", driver: igb}', ["0000-05-00.0"]),
        ('{driver: "igb*"}', ["0000-05-00.0", "0000-05-10.0", "0000-05-11.4"]),
        ('{address: "3B:00.0"}', ["0000-3b-00.0"]),
        ('{address: "0000:05:1*"}', ["0000-05-10.0", "0000-05-11.4"]),
        ('{device: "1521"}, {driver: igb}', ["0000-05-00.0", "10000-01-00.0"]),
        ('{class: "0300"}', []),
    ],
)
def test_functions_are_matched_in_the_order_of_the_bus(machine, network, selectors, expected):
    seen = machine.serve(f"pci: [{selectors}]")
    assert ids(seen) == [f"pci-{each}" for each in expected]
    assert [each.reason for each in seen.problems] == ([] if expected else ["GlobMatchesNothing"])


def test_sriov_function_has_its_parent_and_goes_to_the_kubelet_by_its_address(machine, bus, network):
    bus.record("+pci:0000:05:10.0", ID_MODEL_FROM_DATABASE="I350 Ethernet Controller Virtual Function")
    seen = machine.serve('pci: [{device: "1520"}]')
    first, second = seen.devices
    assert first.row.to_json() == {
        "id": "pci-0000-05-10.0",
        "hardwareID": "lab-1/pci:0000:05:10.0",
        "source": "pci",
        "resource": RESOURCE,
        "vendor": "intel",
        "type": "pci",
        "model": "I350 Ethernet Controller Virtual Function",
        "health": "Healthy",
        "pciBusID": "0000:05:10.0",
        "numaNode": 0,
        "parent": "pci-0000-05-00.0",
        "attributes": {
            "vendorID": "8086",
            "deviceID": "1520",
            "class": "020000",
            "driver": "igbvf",
            "pcieRoot": "pci0000:00",
        },
    }
    assert (second.row.model, given(first)) == ("8086:1520", {})
    assert first.values == (("PCIDEVICE_EXAMPLE_COM_CARD", "0000:05:10.0"),)
    assert make_kubelet_ids(first, seen.resources[0]) == ["0000:05:10.0"]


def test_iommu_group_is_one_device_under_its_lowest_matched_address(machine, card):
    seen = machine.apply({"resources": [{"name": "nvidia.com/TU104GL-t4", "groups": [{"pci": [{"vendor": "10de"}]}]}]})
    (found,) = seen.devices
    assert (found.row.id, found.row.health, seen.problems) == ("pci-0000-3b-00.0", "Healthy", ())
    assert given(found) == {"/dev/vfio/17": "/dev/vfio/17"}
    assert [each.host_path for each in resolve_control_attachments(machine.host, [found])] == ["/dev/vfio/vfio"]
    assert dict(found.values) == {
        "PCI_RESOURCE_NVIDIA_COM_TU104GL-T4": "0000:3b:00.0",
        "PCIDEVICE_NVIDIA_COM_TU104GL-T4": "0000:3b:00.0,0000:3b:00.1",
    }


@pytest.mark.parametrize(
    ("driver", "viable"), [(None, True), ("pci-stub", True), ("mlx5_vfio_pci", True), ("snd_hda_intel", False)]
)
@pytest.mark.parametrize("group", [PASSED, 'pci: [{device: "1eb8"}]'])
def test_group_with_a_member_on_a_host_driver_is_listed_with_the_cause(machine, bus, card, group, driver, viable):
    bus.bind("0000:3b:00.1", driver)
    (row,) = (found.row for found in machine.serve(group).devices)
    assert (row.health, row.reason) == (("Healthy", None) if viable else ("Unhealthy", "IOMMUGroupNotViable"))
    assert viable or "0000:3b:00.1 on snd_hda_intel" in row.message


def test_vfio_function_without_a_group_or_its_node_is_not_served(machine, bus, card):
    bus.add("0000:5e:00.0", T4 | VFIO)
    machine.at("/dev/vfio/17").unlink()
    assert [found.row.reason for found in machine.serve(PASSED).devices] == ["DeviceNodeMissing", "IOMMUGroupNotViable"]


def test_group_is_given_without_an_iommu_and_with_the_newer_nodes(machine, card):
    machine.at("/dev/vfio/17").rename(machine.at("/dev/vfio/noiommu-17"))
    machine.touch("/sys/bus/pci/devices/0000:3b:00.0/vfio-dev/vfio4/dev", "/dev/vfio/devices/vfio4", "/dev/iommu")
    (found,) = machine.serve(PASSED).devices
    assert list(given(found)) == ["/dev/vfio/noiommu-17", "/dev/vfio/devices/vfio4"]
    assert [each.host_path for each in resolve_control_attachments(machine.host, [found])] == [
        "/dev/vfio/vfio",
        "/dev/iommu",
    ]


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([f"{{{PASSED}, count: 2}}"], "opens once at a time"),
        (['pci: [{device: "1eb8"}]', 'pci: [{device: "10f8"}]'], "is the same device as"),
    ],
)
def test_group_cannot_be_given_to_two_pods(machine, card, groups, words):
    seen = machine.serve(*groups)
    assert [(each.reason, words in each.message) for each in seen.problems] == [("InvalidSpec", True)]
    assert ids(seen) == []


def test_bus_that_is_out_of_sight_fails_its_source_and_no_other(machine, network):
    machine.touch("/dev/sim0")
    groups = 'pci: [{device: "1eb8"}]', "paths: [{path: /dev/sim0}]"
    machine.serve(*groups)
    machine.at("/sys").rename(machine.at("/elsewhere"))
    seen = machine.serve(*groups)
    assert {found.row.id: found.row.stale for found in seen.devices} == {"pci-0000-3b-00.0": True, "sim0": False}
    assert [each.name for each in seen.sources if each.state == "Failed"] == ["pci"]


async def test_function_that_is_bound_to_vfio_is_seen_at_once(bus, watching):
    bus.add("0000:3b:00.0", T4, group=9)
    async with watching({"resources": [{"name": RESOURCE, "groups": [{"pci": [VFIO]}]}]}) as watcher:
        assert ids(watcher.survey) == []
        bus.bind("0000:3b:00.0", "vfio-pci")
        await watcher.until(lambda seen: [found.row.paths for found in seen.devices] == [["/dev/vfio/9"]])
