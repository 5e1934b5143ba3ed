import errno

import pytest

from devledger.sources import host
from devledger.sources.control import resolve_control_attachments
from tests.support.machine import RESOURCE, given, ids
from tests.support.pci import ARC, CONSOLE, GAUDI2, IRIS, MI210, NPU, T4, VEGA, VFIO

FIRST, SECOND = "GPU-1901eb1e3c2a4f0e", "GPU-a1b2c3d4e5f60718"
IGPU, ACCELERATOR, DESKTOP = "pci-0000-00-02.0", "pci-0000-00-0b.0", "pci-0000-0a-00.0"


@pytest.fixture
def mixed(bus):
    instinct = {"product_name": "AMD Instinct MI210", "mem_info_vram_total": 68702699520}
    nodes = "card3", "renderD128", "controlD67"
    bus.add("0000:63:00.0", MI210, nodes=nodes, unique_id=FIRST[4:], serial_number="6922", numa_node=1, **instinct)
    bus.add("0000:43:00.0", MI210, nodes=("card1", "renderD129"), unique_id=SECOND[4:], numa_node=0, **instinct)
    bus.add("0000:0a:00.0", VEGA, nodes=("card2", "renderD132"), product_name="", mem_info_vram_total=8573157376)
    bus.add("0000:00:02.0", IRIS, nodes=("card10", "card10-DP-1", "renderD130"))
    bus.add("0000:00:0b.0", NPU, nodes=("accel0",))
    bus.add("0000:03:00.0", CONSOLE, nodes=("card0",))
    bus.add("0000:3b:00.0", T4, nodes=("card4", "renderD131"))
    bus.record("+pci:0000:00:02.0", ID_MODEL_FROM_DATABASE="Alder Lake-P GT2 [Iris Xe Graphics]")
    bus.kfd_node(0)


@pytest.fixture
def refused(monkeypatch):
    """Files with these words in their path give EPERM, as the kernel's do. Root could read any plain file."""
    words, text_of = [], host.read_small_text

    def read(path):
        if any(word in path for word in words):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return text_of(path)

    monkeypatch.setattr(host, "read_small_text", read)
    return words


def detected(seen):
    return {found.row.id: found.row for found in seen.detected}


def test_gpus_and_accelerators_are_detected_with_no_configuration(machine, mixed):
    seen = machine.apply({})
    facts = {
        row.id: (row.type, row.model, row.attributes.get("memoryMiB"), row.numa_node, row.paths)
        for row in detected(seen).values()
    }
    assert facts == {
        IGPU: ("gpu", "Alder Lake-P GT2 [Iris Xe Graphics]", None, None, ["/dev/dri/renderD130", "/dev/dri/card10"]),
        ACCELERATOR: ("accelerator", "8086:7d1d", None, None, ["/dev/accel/accel0"]),
        DESKTOP: ("gpu", "1002:687f", 8176, None, ["/dev/dri/renderD132", "/dev/dri/card2"]),
        SECOND: ("gpu", "AMD Instinct MI210", 65520, 0, ["/dev/dri/renderD129", "/dev/dri/card1"]),
        FIRST: ("gpu", "AMD Instinct MI210", 65520, 1, ["/dev/dri/renderD128", "/dev/dri/card3"]),
    }
    assert (seen.devices, seen.problems) == ((), ())


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ("{}", [IGPU, ACCELERATOR, DESKTOP, SECOND, FIRST]),
        ("{vendor: intel}", [IGPU, ACCELERATOR]),
        ('{vendor: "0x1002"}', [DESKTOP, SECOND, FIRST]),
        ('{vendor: amd, models: ["*MI2*"]}', [SECOND, FIRST]),
        ('{models: ["*MI300*"]}', []),
        ('{vendor: "10de"}', []),
    ],
)
def test_group_takes_its_devices_out_of_the_detected_ones(machine, mixed, group, expected):
    seen = machine.serve(f"drm: {group}")
    assert ids(seen) == expected
    assert sorted([*expected, *detected(seen)]) == sorted([IGPU, ACCELERATOR, DESKTOP, SECOND, FIRST])
    assert [each.reason for each in seen.problems] == ([] if expected else ["GlobMatchesNothing"])


def test_served_gpu_has_its_own_two_nodes_and_amd_s_has_kfd(machine, mixed):
    seen = {found.row.id: found for found in machine.serve("drm: {}").devices}
    assert list(given(seen[FIRST])) == ["/dev/dri/renderD128", "/dev/dri/card3"]
    assert [each.host_path for each in resolve_control_attachments(machine.host, [seen[FIRST], seen[SECOND]])] == [
        "/dev/kfd"
    ]
    assert resolve_control_attachments(machine.host, [seen[IGPU]]) == []


@pytest.mark.parametrize("driver", ["mainline", "with virtual devices"])
def test_gaudi_card_has_the_files_and_variables_of_the_vendor_s_plugin(machine, bus, driver):
    for number, address in enumerate(["0000:b3:00.0", "0000:19:00.0"]):
        ports = {f"infiniband_verbs/uverbs{5 - number}/dev": f"231:{197 - number}"}
        if driver == "mainline":
            bus.add(address, GAUDI2, nodes=[f"accel{number}"], module_id=6 + number, **ports)
        else:
            bus.add(address, GAUDI2, **ports)
            directory = f"/sys/devices/virtual/accel/accel{number}"
            bus.write(f"{directory}/device/pci_addr", address)
            bus.write(f"{directory}/device/module_id", 6 + number)
            bus.link(f"/sys/class/accel/accel{number}", directory)
            bus.node(f"/dev/accel/accel{number}")
        bus.link(f"/sys/class/accel/accel_controlD{number}", f"/sys/devices/virtual/accel/accel_controlD{number}")
        bus.node(f"/dev/accel/accel_controlD{number}")
        bus.node(f"/dev/infiniband/uverbs{5 - number}")
    seen = machine.serve("drm: {}")
    assert (ids(seen), seen.problems) == (["pci-0000-19-00.0", "pci-0000-b3-00.0"], ())
    card = seen.devices[0]
    assert list(given(card)) == ["/dev/accel/accel1", "/dev/accel/accel_controlD1", "/dev/infiniband/uverbs4"]
    assert dict(card.values) == {
        "HABANA_VISIBLE_DEVICES": "1",
        "HL_VISIBLE_DEVICES": "/dev/accel/accel1",
        "HABANA_VISIBLE_MODULES": "7",
    }

    machine.at("/dev/accel/accel_controlD1").unlink()
    assert [card.row.reason for card in machine.serve("drm: {}").devices] == ["DeviceNodeMissing", None]


def test_memory_of_an_xe_card_is_what_the_cgroup_controller_tells_or_else_unknown(machine, bus):
    def read_sizes():
        return [row.attributes.get("memoryMiB") for row in detected(machine.apply({})).values()]

    bus.add("0000:00:02.0", IRIS | {"driver": "xe"}, nodes=["renderD128"])
    bus.add("0000:03:00.0", ARC, nodes=["renderD129"])
    bus.add("0000:04:00.0", ARC, nodes=["renderD130"])
    assert read_sizes() == [None, None, None]
    regions = [
        "drm/0000:03:00.0/vram0 8514437120",
        "drm/0000:03:00.0/stolen 67108864",
        "drm/0000:04:00.0/vram0 1073741824",
        "drm/0000:04:00.0/vram1 1073741824",
    ]
    bus.write("/sys/fs/cgroup/dmem.capacity", "\n".join(regions))
    assert read_sizes() == [None, 8120, 2048]


def test_card_like_a_group_s_own_that_its_driver_has_not_started_is_named(machine, bus, mixed):
    bus.add("0000:83:00.0", MI210 | {"driver": None})
    bus.add("0000:a3:00.0", MI210 | VFIO)
    bus.add("0000:63:02.0", MI210 | {"driver": None}, parent="0000:63:00.0")
    problems = machine.serve("drm: {vendor: amd}").problems
    assert [(problem.reason, "0000:83:00.0" in problem.message) for problem in problems] == [("GpuNotListed", True)]
    assert machine.serve("drm: {vendor: intel}").problems == ()


def test_gpu_that_a_path_group_has_keeps_its_id_and_is_not_listed_again(machine, mixed):
    seen = machine.serve("paths: [{path: /dev/dri/renderD130}]")
    assert (ids(seen), IGPU in detected(seen), len(seen.detected)) == (["dri-renderD130"], False, 4)


def test_sriov_function_names_its_gpu_and_gpus_with_one_unique_id_go_by_address(machine, bus):
    bus.add("0000:63:00.0", MI210, nodes=("renderD128",), unique_id=FIRST[4:])
    for minor, address in ((130, "0000:63:02.0"), (129, "0000:63:02.1")):
        bus.add(address, MI210, nodes=(f"renderD{minor}",), parent="0000:63:00.0", unique_id=SECOND[4:])
    parents = {row.id: row.parent for row in detected(machine.apply({})).values()}
    assert parents == {FIRST: None, "pci-0000-63-02.0": FIRST, "pci-0000-63-02.1": FIRST}


def test_only_the_partitions_that_kfd_names_are_served(machine, bus):
    bus.kfd_node(0)
    bus.add_mi300("0000:c5:00.0", FIRST[4:], 0, partitions=2)
    bus.add_mi300("0000:05:00.0", SECOND[4:], 1, partitions=1)
    seen = machine.serve("drm: {vendor: amd}")
    assert {
        each.row.id: (each.row.parent, each.row.attributes["memoryMiB"], *given(each)) for each in seen.devices
    } == {
        SECOND: (None, 196608, "/dev/dri/renderD136", "/dev/dri/card9"),
        f"{FIRST}-p0": (FIRST, 98304, "/dev/dri/renderD128", "/dev/dri/card1"),
        f"{FIRST}-p1": (FIRST, 98304, "/dev/dri/renderD129", "/dev/dri/card2"),
    }
    assert (list(detected(seen)), seen.problems) == ([FIRST], ())


def test_without_the_right_to_read_kfd_a_divided_gpu_says_so_and_whole_ones_are_served(machine, bus, refused):
    bus.add_mi300("0000:c5:00.0", FIRST[4:], 0)
    bus.add_mi300("0000:05:00.0", SECOND[4:], 1, partitions=1)
    refused.append("/kfd/")
    seen = machine.serve("drm: {}")
    assert {found.row.id: found.row.reason for found in seen.devices} == {SECOND: None, FIRST: "PartitionsUnreadable"}
    assert [(each.reason, "Operation not permitted" in each.message) for each in seen.problems] == [
        ("PartitionsUnreadable", True)
    ]


def test_partitions_that_were_served_stay_while_kfd_cannot_be_read(machine, bus, refused):
    bus.add_mi300("0000:c5:00.0", FIRST[4:], 0, partitions=2)
    machine.serve("drm: {}")
    refused.append("/kfd/")
    seen = machine.serve("drm: {}")
    assert {found.row.id: found.row.stale for found in seen.devices} == {f"{FIRST}-p0": True, f"{FIRST}-p1": True}
    assert [each.name for each in seen.sources if each.state == "Failed"] == ["drm"]


def test_gpu_that_is_being_reset_keeps_its_id_and_fails_the_source_only_if_a_spec_needs_it(machine, mixed, refused):
    before = detected(machine.apply({}))
    refused.append("unique_id")
    seen = machine.apply({})
    assert detected(seen) == {name: row.replace(stale=True) for name, row in before.items()}
    assert [each.reason for each in seen.problems] == ["DetectionFailed"]
    assert [each.name for each in seen.sources if each.state == "Failed"] == []
    assert [each.name for each in machine.serve("drm: {}").sources if each.state == "Failed"] == ["drm"]


async def test_gpu_that_comes_or_goes_is_seen_at_once(bus, watching):
    async with watching({"resources": [{"name": RESOURCE, "groups": [{"drm": {"vendor": "amd"}}]}]}) as watcher:
        bus.add("0000:0a:00.0", VEGA, nodes=("card2", "renderD132"))
        bus.add("0000:00:02.0", IRIS, nodes=("card1", "renderD128"))
        await watcher.until(lambda seen: ids(seen) == [DESKTOP] and list(detected(seen)) == [IGPU])
        bus.remove("0000:0a:00.0")
        await watcher.until(lambda seen: not seen.devices)
