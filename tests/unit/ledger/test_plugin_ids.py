import hashlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from devledger.agent.observers.host import HostObserver
from devledger.agent.observers.inbox import Inbox
from devledger.ledger.inquiry import Inquiry
from devledger.ledger.observations import Observations, Questions
from devledger.ledger.plugin_ids import hami
from devledger.ledger.plugin_ids.resolve import Resolver
from tests.support.machine import RESOURCE
from tests.support.nvml import uuid
from tests.unit.ledger.builders import hold

GPU = "nvidia.com/gpu.shared"
fuzz = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def sha1(replica, *paths):
    return hashlib.sha1(f"{replica}{''.join(paths)}".encode()).hexdigest()


class OnHost:
    """A resolver whose questions about the host are answered as the agent does."""

    def __init__(self, host, devices):
        self._devices = devices
        self._observer = HostObserver(host, Observations("lab-1"), Inbox())

    def resolve(self, resource, kubelet_id, devices=(), mounts=(), siblings=1):
        its = hold(ids=map(str, range(siblings)), device_paths=tuple(devices), mount_paths=tuple(mounts))
        questions = Questions()
        while True:
            inquiry = Inquiry(answers := self._observer.answer_questions(questions, []))
            device = Resolver(self._devices, inquiry).resolve(resource, kubelet_id, its)
            if answers.cover(inquiry.questions()):
                return device
            questions |= inquiry.questions()


@pytest.fixture
def slices(nvml):
    return nvml.partition(3, [1, 7])


@pytest.fixture
def resolver(machine, slices, probe):
    probe()
    return OnHost(machine.host, machine.apply({}).devices)


def test_every_shape_of_gpu_id_resolves(resolver, slices):
    whole = [uuid(2), f"{uuid(2)}::0", f"{uuid(2)}::1", "2", "2::3", "nvidia0", "nvidia0/vgpu1", f"{uuid(2)}-3"]
    assert {each: resolver.resolve(GPU, each).key for each in whole} == dict.fromkeys(whole, (GPU, uuid(2)))
    for each in (slices[1], f"{slices[1]}::2", f"MIG-{uuid(3)}/7/0", "nvidia1/gi7", "nvidia1/gi7/vgpu0"):
        row = resolver.resolve(GPU, each).row
        assert (row.id, row.parent) == (slices[1], uuid(3))


def test_unknown_shapes_are_opaque(resolver):
    for each in ("0000:03:02.3", "tegra", "2", "a::1", "", "f" * 40, "nvidia99"):
        assert resolver.resolve("example.com/other", each) is None


@pytest.mark.parametrize(
    ("kubelet_id", "device", "parent"),
    [
        ("GPU-A::1", "GPU-A", None),
        ("nvidia0/vgpu1", "nvidia0", None),
        ("nvidia0/gi7", "nvidia0/gi7", "nvidia0"),
        ("MIG-GPU-A/7/0", "MIG-GPU-A/7/0", "GPU-A"),
        (f"{uuid(1)}-9", uuid(1), None),
    ],
)
def test_replicas_are_one_gpu_even_without_nvml(machine, kubelet_id, device, parent):
    row = OnHost(machine.host, []).resolve(GPU, kubelet_id).row
    assert (row.id, row.parent, row.source) == (device, parent, "kubelet")


@pytest.mark.parametrize(
    ("replica", "group", "devices", "mounts", "siblings"),
    [
        (0, "a", "a", "", 1),
        (9000, "a", "a", "", 1),
        (2, "b", "abc", "", 3),
        (0, "cd", "abcd", "", 2),
        (0, "bc", "abc", "", 2),
        (1, "amb", "ab", "m", 1),
        (0, "bn", "ab", "mn", 2),
        (3, "a", "", "", 1),
    ],
)
def test_hash_is_recomputed_from_the_container_s_paths(machine, replica, group, devices, mounts, siblings):
    group, devices, mounts = ([f"/dev/{letter}" for letter in each] for each in (group, devices, mounts))
    machine.touch(*group)
    row = OnHost(machine.host, []).resolve(RESOURCE, sha1(replica, *group), devices, mounts, siblings).row
    assert (row.id, row.paths, row.source, row.resource) == (group[0][5:], group, "kubelet", RESOURCE)


def test_hash_without_paths_is_guessed_from_the_host(machine):
    machine.touch("/dev/net/tun")
    machine.plug("1-1", serial="A")
    resolver = OnHost(machine.host, [])
    assert resolver.resolve("devic.es/vpn", sha1(999, "/dev/net/tun")).row.id == "net-tun"
    assert resolver.resolve("devic.es/serial", sha1(0, "/dev/ttyUSB0")).row.id == "usb-10c4-ea60-A"


def test_resource_that_is_not_served_names_another_plugin_s_devices(machine):
    machine.touch("/dev/sim1", "/dev/sim2")
    seen = machine.serve('{paths: [{path: /dev/sim*}], id: "SIM-{number}"}', serve=False)
    resolve = OnHost(machine.host, seen.devices).resolve
    for question in (
        [sha1(70, "/dev/sim2")],
        [sha1(0, "/dev/ctl", "/dev/sim2"), ["/dev/ctl", "/dev/sim2"]],
        ["SIM-2"],
        ["opaque", ["/dev/ctl", "/dev/sim2"]],
    ):
        assert resolve(RESOURCE, *question) == seen.devices[1]
    assert resolve(RESOURCE, "opaque", ["/dev/sim1", "/dev/sim2"], siblings=2) is None


@pytest.mark.parametrize(
    ("resource", "paths"),
    [("nvidia.com/GA100_A100_PCIE_40GB", []), ("nvidia.com/gpu", ["/dev/vfio/vfio", "/dev/vfio/1"])],
    ids=["by its resource", "by its files"],
)
def test_the_number_of_an_iommu_group_is_no_gpus_index(resolver, resource, paths):
    assert resolver.resolve(resource, "1", paths) is None


def test_hami_s_annotation_has_a_slot_for_each_container():
    slots = hami.parse_slots(";GPU-A,NVIDIA,3000,0:GPU-B[1-2],NVIDIA,0,0:;")
    assert slots == [[], [("GPU-A", 3000), ("GPU-B", None)], []]


PIECES = st.sampled_from(
    ["GPU-", "MIG-", uuid(2), "nvidia", "/gi", "/vgpu", "/", "::", "-", "7", "9" * 5000, ",:;", ",", ":", ";", "[", "٣"]
)
TEXTS = st.lists(PIECES | st.text(max_size=3), max_size=6).map("".join)


def test_any_id_is_a_listed_gpu_a_part_of_itself_or_opaque(resolver, machine):
    listed = {found.row.id for found in machine.gpus.devices}

    @fuzz
    @given(TEXTS, st.lists(TEXTS, max_size=2), st.integers(1, 3))
    def check(text, paths, siblings):
        found = resolver.resolve(GPU, text, paths, (), siblings)
        assert found is None or found.row.id in listed or text.startswith(found.row.id)

    check()


@fuzz
@given(TEXTS)
def test_any_hami_annotation_gives_only_its_own_text(text):
    assert all(share.device and share.device in text for slot in hami.parse_slots(text) for share in slot)
