import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from devledger.api.core import Container, Node, Pod

CARD = "example.com/card"


def asked(quantity):
    return Container.model_validate({"name": "main", "resources": {"limits": {CARD: quantity}}}).devices


@pytest.mark.parametrize(
    ("quantity", "count"),
    [(2, 2), ("2", 2), ("1k", 1000), ("1e3", 1000), ("2000m", 2), ("1Ki", 1024), ("3M", 3_000_000), ("2Gi", 2**31)],
)
def test_a_quantity_is_read_as_the_api_server_writes_it(quantity, count):
    assert asked(quantity) == {CARD: count}


@pytest.mark.parametrize("quantity", ["1Ti", "5P", "1E", "1e999999999"])
def test_a_vast_quantity_is_more_than_any_node_has(quantity):
    assert asked(quantity)[CARD] >= 10**12


@pytest.mark.parametrize("quantity", ["", "two", "NaN", "Infinity", "1x", "k", True, [1]])
def test_what_is_no_quantity_is_refused(quantity):
    with pytest.raises(ValidationError, match="is not a quantity"):
        asked(quantity)


@given(st.text("0123456789.eE+-mkMGTPi", max_size=12))
def test_any_text_is_a_count_or_a_validation_error(quantity):
    with contextlib.suppress(ValidationError):
        assert all(count > 0 for count in asked(quantity).values())


def test_a_pods_requests_are_its_extended_resources_with_init_containers_first():
    usual = {"cpu": "100m", "memory": "1Gi", "hugepages-2Mi": "2Mi", "kubernetes.io/batch": "1", "a.example/none": "0"}
    spec = {
        "containers": [{"name": "main", "resources": {"limits": usual | {CARD: "2"}}}],
        "initContainers": [{"name": "flash", "resources": {"requests": {CARD: "1"}}}],
    }
    assert list(Pod.model_validate({"spec": spec}).requests()) == [("flash", CARD, 1), ("main", CARD, 2)]


def test_null_is_read_as_absent():
    state = {"terminated": {"exitCode": 1, "finishedAt": None}}
    pod = Pod.model_validate(
        {
            "metadata": {"name": "job", "creationTimestamp": None, "annotations": None},
            "spec": {"containers": [{"name": "main", "resources": {"limits": None}}], "affinity": None},
            "status": {"phase": "Failed", "containerStatuses": [{"name": "main", "state": state}]},
        }
    )
    assert (pod.ended, pod.annotations, pod.resources, pod.statuses[0].terminated.exit_code) == (True, {}, set(), 1)


def test_a_nodes_capacity_has_only_devices():
    node = Node.model_validate({"metadata": {"name": "a"}, "status": {"capacity": {"pods": "110", CARD: "1k"}}})
    assert node.capacity == {CARD: 1000}


def test_a_copy_with_a_misspelt_field_is_an_error():
    node = Node.model_validate({"metadata": {"name": "a"}})
    assert node.replace(unschedulable=True).unschedulable
    with pytest.raises(TypeError, match="Node has no field 'unschedulabel'"):
        node.replace(unschedulabel=True)
