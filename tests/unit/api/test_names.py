import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api import durations, names, selectors

LABEL_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
IDS = st.text() | st.text("a-_.:", min_size=55, max_size=70)


@pytest.mark.parametrize(
    ("device_id", "name"),
    [
        ("SIM-3", "SIM-3"),
        ("a" * 63, "a{63}"),
        ("a" * 64, "a{52}-[0-9a-f]{10}"),
        ("0000:03:02.3", "0000_03_02.3-[0-9a-f]{10}"),
        ("/", "[0-9a-f]{10}"),
    ],
)
def test_an_id_is_its_own_label_where_it_can_be(device_id, name):
    assert re.fullmatch(f"device.devledger.io/{name}", names.device_label(device_id))


@given(st.sets(IDS, min_size=2, max_size=5))
def test_every_id_gets_a_valid_label_of_its_own(ids):
    labels = {names.device_label(each).removeprefix(names.DEVICE_LABEL_PREFIX) for each in ids}
    assert len(labels) == len(ids)
    assert all(map(LABEL_NAME.fullmatch, labels))


def test_a_resource_names_its_variable():
    assert names.ids_variable("example.com/sim-gpu") == "DEVLEDGER_EXAMPLE_COM_SIM_GPU_IDS"


@pytest.mark.parametrize(("text", "seconds"), [("30s", 30), ("1h30m", 5400), ("7d", 604800), ("1.5s500ms", 2)])
def test_a_duration_adds_up_its_parts(text, seconds):
    assert durations.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "-1s", "1w", "1 s", "1s\n", "9999999d"])
def test_what_is_no_duration_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="write it like 30s"):
        durations.parse_duration(text)


@pytest.mark.parametrize(
    ("operator", "values", "met_by"),
    [
        ("In", ["5"], ["5"]),
        ("NotIn", ["5"], [None, "9", "x"]),
        ("Exists", [], ["5", "9", "x"]),
        ("DoesNotExist", [], [None]),
        ("Gt", ["5"], ["9"]),
        ("Lt", ["9"], ["5"]),
        ("Gt", [], []),
        ("Resembles", ["5"], []),
    ],
)
def test_a_selectors_requirement(operator, values, met_by):
    assert [value for value in (None, "5", "9", "x") if selectors.meets_requirement(operator, value, values)] == met_by
