import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api import limits
from devledger.api.status import Device, Health
from devledger.devices import dra

LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
ROW = Device(id="SIM-0", source="paths", resource="example.com/sim-gpu", health=Health.HEALTHY)


def test_a_class_is_named_after_its_resource():
    assert dra.class_name("example.com/sim-gpu") == "sim-gpu.example.com"


def test_resources_that_read_alike_get_different_classes():
    resources = ["b.c/a", "c/a.b", "b.c/A", "c/a_b", "c/a-b", ".".join(["d" * 60] * 4) + "/" + "n" * 63]
    classes = set(map(dra.class_name, resources))
    assert len(classes) == len(resources)
    assert all(re.fullmatch(rf"{LABEL}(\.{LABEL})*", name) and len(name) <= 253 for name in classes)


@given(st.text(min_size=1))
def test_any_id_gives_a_label_of_its_own(device_id):
    name = dra.device_name("a.b/c", device_id)
    assert re.fullmatch(LABEL, name)
    assert name not in {dra.device_name("a.b/d", device_id), dra.device_name("a.b/c", device_id + "_")}


@given(st.dictionaries(st.text(), st.text(max_size=200) | st.integers(), max_size=40))
def test_any_attributes_fit_the_api(attributes):
    row = ROW.replace(attributes={**attributes, "id": "forged", "memoryMiB": 80})
    published = dra.build_attributes(row, "node-1")
    assert len(published) <= 30
    assert (published["id"], published["memoryMiB"]) == ("SIM-0", 80)
    assert all(re.fullmatch(r"(resource.kubernetes.io/)?[A-Za-z_]\w{0,31}", name, re.ASCII) for name in published)
    assert all(len(str(value).encode()) <= 64 for value in published.values())


def test_attributes_without_room_are_named():
    row = ROW.replace(attributes={f"a{number:02}": number for number in range(29)})
    assert dra.list_unpublished_attributes(row) == ["a27", "a28"]


@pytest.mark.parametrize("replicas", [1, 2, 3, 7, 9_999, limits.REPLICAS_PER_DEVICE])
def test_exactly_as_many_holders_fit_as_there_are_replicas(replicas):
    assert dra.FULL_SHARE // dra.replica_share(replicas) == replicas
