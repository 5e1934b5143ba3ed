from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.api.status import Device
from devledger.placement.topology import Together
from devledger.serving.preferred_allocation import Request, prefer

ROWS = {
    f"{index}{replica}": Device(id=str(index), index=index, numa_node=index // 4, source="paths", health="Healthy")
    for index in range(8)
    for replica in "ab"
}


def ask(available, size, required="", **fields):
    return " ".join(prefer(Request(available.split(), required.split(), size, ROWS, **fields)))


@pytest.mark.parametrize(
    ("available", "size", "fields", "expected"),
    [
        ("2a 1a 3a", 1, {}, "1a"),
        ("0a 1a", 1, {"failure_ranks": {"0": 1}}, "1a"),
        ("0a 1a", 1, {"failure_ranks": {"1": 1, "0": 2}}, "1a"),
        ("0a 1a 4a 5a", 2, {"failure_ranks": {"0": 1}}, "4a 5a"),
        ("0a 1b", 1, {"failure_ranks": {"0": 1}, "holders": {"1": 1}}, "0a"),
        ("0a 1a", 1, {"failure_ranks": {"0": 1}, "allowed": {"0"}}, "0a"),
        ("0a 0b 1a 1b", 2, {}, "0a 1a"),
        ("0a 0b", 2, {}, "0a 0b"),
        ("3a 4a 5a", 2, {}, "4a 5a"),
        ("0a 1a 2a", 1, {"allowed": {"2"}}, "2a"),
        ("0a 1a", 1, {"allowed": {"2"}}, ""),
        ("3a 4a 5a", 2, {"own": ["3", "4"], "together": Together.NUMA}, "4a 5a"),
        ("0a 1a 2a", 1, {"allowed": {"1", "2"}, "own": ["2"]}, "2a"),
        ("0a 1a", 1, {"reserved": Counter("0")}, "1a"),
        ("0a 0b 1a", 1, {"reserved": Counter("0")}, "0a"),
        ("0a", 1, {"reserved": Counter("0")}, "0a"),
        ("0a 1a", 1, {"awaited": {"0"}}, "1a"),
        ("0a 1a", 1, {"awaited": {"1"}, "reserved": Counter("0")}, "1a"),
        ("0a 1a", 1, {"held": {"0a"}}, "1a"),
        ("0b 1a 1b", 1, {"holders": {"0": 1}, "exclusive": True}, "1a"),
        ("0a 1a 5a 6a", 2, {"required": "5a"}, "5a 6a"),
        ("0a 1a 2a 3a 7a", 1, {"topology": "kunlun-p800"}, "7a"),
        ("0a 1a 2a", 3, {"topology": "kunlun-p800"}, "0a 1a 2a"),
    ],
)
def test_the_preference(available, size, fields, expected):
    assert ask(available, size, **fields) == expected


@given(
    st.sets(st.sampled_from(sorted(ROWS))),
    st.integers(1, 8),
    st.none() | st.sets(st.sampled_from("01234567")),
    st.lists(st.sampled_from("01234567")),
    st.sampled_from([None, "kunlun-p800"]),
)
def test_an_answer_has_only_free_allowed_ids_and_is_short_only_for_lack_of_them(free, size, allowed, reserved, layout):
    usable = {each for each in free if allowed is None or ROWS[each].id in allowed}
    answer = ask(" ".join(free), size, allowed=allowed, reserved=Counter(reserved), topology=layout).split()
    assert set(answer) <= usable
    assert len(set(answer)) == len(answer) == min(size, len(usable))
    assert len({ROWS[each].id for each in answer}) == min(size, len({ROWS[each].id for each in usable}))
