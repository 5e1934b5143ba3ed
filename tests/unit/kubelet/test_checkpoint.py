import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api.core import Pod
from devledger.kubelet import checkpoint
from devledger.kubelet.allocation import (
    Allocation,
    Registered,
    list_allocations_in_status,
    list_unhealthy_ids_in_status,
)
from devledger.kubelet.checkpoint import CheckpointError
from tests.unit.kubelet.checkpoints import content, entry

GPU = "nvidia.com/gpu"
WHOLE = content([entry("uid", GPU, ["A"], devices=["/dev/nvidia3"])], {GPU: ["A", "B"]})
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ({"-1": ["B", "A"]}, [("A", "B")]),
        ({"0": ["B"], "1": ["A", "B"]}, [("A", "B")]),
        ({"0": None, "1": ["A"]}, [("A",)]),
        ({}, []),
        (None, []),
    ],
)
def test_ids_are_gathered_from_every_numa_node(ids, expected):
    assert [each.ids for each in checkpoint.parse(content([entry("uid", GPU, ids)])).allocations] == expected


def test_null_lists_are_empty():
    assert checkpoint.parse(content(None, {GPU: None})) == checkpoint.Checkpoint((), {GPU: Registered()})


def test_host_paths_are_copied_out_and_variables_never():
    paths = {"devices": ["/dev/nvidia3", "/dev/nvidiactl"], "mounts": ["/usr/lib/libcuda.so"]}
    parsed = checkpoint.parse(content([entry("uid", GPU, ["A"], "init", variables={"TOKEN": "hunter2"}, **paths)]))
    assert parsed.allocations == (Allocation("uid", "init", GPU, ("A",), None, *map(tuple, paths.values())),)
    assert "hunter2" not in repr(parsed)


@pytest.mark.parametrize("response", [None, "", "not base64!", "/////w==", "é"])
def test_an_unreadable_response_costs_only_the_paths(response):
    parsed = checkpoint.parse(content([entry("uid", GPU, ["A"]) | {"AllocResp": response}]))
    assert parsed.allocations == (Allocation("uid", "main", GPU, ("A",)),)


@pytest.mark.parametrize(
    "data",
    [b"", b"{}", b"[]", b'{"Data": {}}', WHOLE[:-20], content([entry("uid", GPU, ["A"]) | {"DeviceIDs": ["A"]}])],
    ids=["empty", "no data", "a list", "no entries", "cut short", "IDs without NUMA nodes"],
)
def test_another_format_is_an_error_and_never_an_empty_answer(tmp_path, data):
    (tmp_path / checkpoint.FILE_NAME).write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{checkpoint.FILE_NAME}: not in the known format"):
        checkpoint.read(tmp_path)


def test_no_file_is_no_checkpoint_but_no_directory_is_a_wrong_setting(tmp_path):
    assert checkpoint.read(tmp_path) is None
    with pytest.raises(CheckpointError, match="elsewhere does not exist; set --device-plugin-dir"):
        checkpoint.read(tmp_path / "elsewhere")


@given(st.integers(0, len(WHOLE)), st.integers(0, 8), st.binary(max_size=8))
def test_damaged_bytes_give_a_checkpoint_or_its_error(start, length, noise):
    with contextlib.suppress(CheckpointError):
        assert len(checkpoint.parse(WHOLE[:start] + noise + WHOLE[start + length :]).allocations) <= 1


@given(st.sampled_from(list(entry("", "", []))), VALUES)
def test_any_value_in_any_field_gives_a_checkpoint_or_its_error(field, value):
    data = json.loads(WHOLE)
    data["Data"]["PodDeviceEntries"][0][field] = value
    with contextlib.suppress(CheckpointError):
        assert checkpoint.parse(json.dumps(data).encode()).registered == {GPU: Registered.from_ids({"A", "B"})}


def test_a_pods_status_tells_its_plugins_devices_and_their_health_but_not_its_claims():
    reported = [
        {"name": GPU, "resources": [{"resourceID": "B", "health": "Unhealthy"}, {"resourceID": "A"}]},
        {"name": "claim:gpu", "resources": [{"resourceID": "gpu.example/pool/0"}]},
        {"name": "vendor.example/none"},
    ]
    status = {"initContainerStatuses": [{"name": "init", "allocatedResourcesStatus": reported}]}
    pod = Pod.model_validate({"metadata": {"uid": "uid"}, "status": status})
    assert list(list_allocations_in_status(pod)) == [Allocation("uid", "init", GPU, ("A", "B"))]
    assert list(list_unhealthy_ids_in_status(pod)) == [(GPU, "B")]
