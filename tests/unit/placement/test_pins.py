import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api import limits, names
from devledger.api.errors import InputError
from devledger.api.status import Device
from devledger.placement.admission import find_refusal
from devledger.placement.on_node import find_allowed_ids
from devledger.placement.pins import read_pin
from tests.unit.placement.builders import GPU, ZIGBEE, cards, inventory, pod

USE, AVOID, EXCLUSIVE = "devledger.io/use", "devledger.io/avoid", "devledger.io/exclusive"
DEVICES = {GPU: ["A", "B", "C", "nvidia0/gi7"], ZIGBEE: ["Z1", "Z2"]}


def allowed(annotations, requested=(GPU,), placed=False, parents=None):
    rows = [
        Device(id=device_id, source="paths", resource=resource, health="Healthy", parent=(parents or {}).get(device_id))
        for resource, ids in DEVICES.items()
        for device_id in ids
    ]
    ids_by_resource = find_allowed_ids(read_pin(annotations), "node-1", rows, requested, placed=placed)
    return sorted(set().union(*ids_by_resource.values()))


@pytest.mark.parametrize(
    "annotations",
    [
        {},
        {USE: ""},
        {USE: " "},
        {AVOID: " , ", "nvidia.com/use-gpuuuid": "\n"},
        {EXCLUSIVE: "false"},
        {"hami.io/gpu-scheduler-policy": "binpack", "nvidia.com/use-gputype": " , ", "nvidia.com/numa-bind": "false"},
        dict.fromkeys(names.PIN_ANNOTATIONS, " "),
        {"devledger.io/owner": "alice", "example.com/use": "A"},
    ],
)
def test_blank_values_and_other_keys_are_no_pin(annotations):
    assert read_pin(annotations) is None


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({USE: "A, B", AVOID: " B"}, ["A"]),
        ({USE: "A,\nC,\n"}, ["A", "C"]),
        ({USE: "a"}, []),
        ({USE: "A,TYPO"}, ["A"]),
        ({USE: "node-1/A,node-2/B"}, ["A"]),
        ({USE: "nvidia0/gi7"}, ["nvidia0/gi7"]),
        ({USE: "node-1/nvidia0/gi7"}, ["nvidia0/gi7"]),
        ({AVOID: "node-1/A,node-2/B,nvidia0/gi7"}, ["B", "C"]),
        ({USE: "A,B", "nvidia.com/use-gpuuuid": "B,C"}, ["B"]),
        ({"amd.com/use-gpu-uuid": "A,B", "baidu.com/nouse-gpuuuid": "A"}, ["B"]),
        ({"hami.io/use-xpu-uuid": "A,B", "hami.io/no-use-xpu-uuid": "B"}, ["A"]),
    ],
)
def test_annotations_allow_these_devices(annotations, expected):
    assert allowed(annotations) == expected


@pytest.mark.parametrize(
    ("use", "placed", "expected"),
    [
        ("A", False, ["A", "Z1", "Z2"]),
        ("A,Z2,TYPO", False, ["A", "Z2"]),
        ("A,TYPO", False, []),
        ("A,ON-ANOTHER-NODE", True, ["A", "Z1", "Z2"]),
        ("ON-ANOTHER-NODE", True, []),
    ],
)
def test_an_unknown_id_frees_no_resource(use, placed, expected):
    assert allowed({USE: use}, (GPU, ZIGBEE), placed) == expected


def test_a_gpus_id_covers_its_mig_devices():
    parents = {"A": "GPU-1", "B": "GPU-1"}
    assert allowed({USE: "GPU-1"}, parents=parents) == ["A", "B"]
    assert allowed({AVOID: "node-1/GPU-1"}, parents=parents) == ["C", "nvidia0/gi7"]


@pytest.mark.parametrize("annotations", [{EXCLUSIVE: " True"}, {"hami.io/gpu-scheduler-policy": "spread, mutex"}])
def test_exclusive_has_two_spellings(annotations):
    assert read_pin(annotations).exclusive


@pytest.mark.parametrize(
    ("key", "value"),
    [(EXCLUSIVE, "yes"), (AVOID, "A B"), (AVOID, "SIM-*"), (AVOID, '["A"]'), (USE, "A" * (limits.PIN_LENGTH + 1))],
    ids=lambda value: value[-12:],
)
def test_a_pin_that_would_be_ignored_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=key):
        read_pin({key: value})
    assert key in find_refusal(pod(annotations={key: value}), None)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from([USE, AVOID, EXCLUSIVE, "nvidia.com/use-gpuuuid", "x/nouse-uuid"]) | st.text(max_size=20),
        st.text(max_size=20) | st.lists(st.sampled_from(["A", "B", " ", ",", "/", "node-1", "true"])).map("".join),
    )
)
def test_no_text_makes_a_pin_allow_a_device_that_it_does_not_name(annotations):
    with suppress(InputError):
        if read_pin(annotations):
            for device in allowed(annotations):
                assert device not in [entry.strip() for entry in annotations.get(AVOID, "").split(",")]
                assert device in annotations.get(USE, device) or not annotations[USE].replace(",", "").strip()


def test_a_pod_with_claims_is_told_the_selector_with_its_text_quoted():
    message = find_refusal(pod(use='B,A" || true', avoid="C", resourceClaims=[{"name": "gpu"}]), None)
    uuid = "device.attributes[device.driver].uuid"
    used = json.dumps(['A" || true', "B"])
    assert message.endswith(f'{uuid} in {used} && !({uuid} in ["C"])')


MIXED = inventory(devices=cards() + cards(2, ZIGBEE, "Z"), foreign=[ZIGBEE])


@pytest.mark.parametrize(
    ("created", "its_node", "refused"),
    [
        (pod(use="SIM-1"), None, False),
        (pod(resourceClaims=[{"name": "gpu"}]), None, False),
        (pod(use="SIM-1", nodeName="node-1"), MIXED, False),
        (pod({GPU: 1, ZIGBEE: 1}, use="SIM-1", nodeName="node-1"), MIXED, False),
        (pod({GPU: 1, ZIGBEE: 1}, use="SIM-1,Z1", nodeName="node-1"), MIXED, True),
        (pod({ZIGBEE: 1}, avoid="Z0", nodeName="node-1"), MIXED, True),
        (pod(use="SIM-1", nodeName="node-1"), None, True),
        (pod({}, use="SIM-1", nodeName="node-1"), MIXED, True),
    ],
)
def test_node_name_is_refused_where_nobody_could_keep_the_pin(created, its_node, refused):
    assert (find_refusal(created, its_node) is not None) == refused
