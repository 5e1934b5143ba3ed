from itertools import combinations, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devledger.api.spec import Topology
from devledger.placement.selection import FreeDevice, choose_devices


def pick(free, size, topology, must_include=()):
    ids = choose_devices(
        [FreeDevice(str(n), n) for n in reversed(free)], size, topology, [str(n) for n in must_include]
    )
    return ids and tuple(map(int, ids))


def kunlun_by_brute_force(free, size):
    wings = [[n for n in free if n < 4], [n for n in free if n >= 4]]
    best_counts = {1: [1, 3, 2, 4], 2: [2, 3, 4], 4: [4], 8: []}
    ranked = []
    for chosen in combinations(free, size) if size in best_counts else ():
        left, right = [n for n in chosen if n < 4], [n - 4 for n in chosen if n >= 4]
        if not left or not right:
            ranked.append((best_counts[size].index(len(wings[bool(right)])), chosen))
        elif left == right:
            ranked.append((4, chosen))
    return min(ranked)[1] if ranked else None


@pytest.mark.parametrize("size", range(1, 10))
def test_kunlun_agrees_with_brute_force_in_every_state_of_eight_cards(size):
    for state in range(256):
        free = [n for n in range(8) if state >> n & 1]
        assert pick(free, size, "kunlun-p800") == kunlun_by_brute_force(free, size), free


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    links=st.sets(st.tuples(st.sampled_from([0, 2, 4, 6]), st.sampled_from([1, 3, 5, 7]))),
    free=st.sets(st.integers(0, 7), min_size=3).map(sorted),
    required=st.integers(0, 2),
    size=st.integers(2, 7),
)
def test_any_links_give_the_lowest_set_that_brute_force_accepts(links, free, required, size):
    must_include = set(free[::-1][:required])
    inside, across = [], []
    for chosen in filter(must_include.issubset, combinations(free, size)):
        even, odd = [n for n in chosen if n % 2 == 0], [n for n in chosen if n % 2]
        if not even or not odd:
            inside.append(chosen)
        elif len(even) == len(odd) and any(set(zip(even, order, strict=True)) <= links for order in permutations(odd)):
            across.append(chosen)
    topology = Topology(islands=[[0, 2, 4, 6], [1, 3, 5, 7]], links=[list(link) for link in links])
    assert pick(free, size, topology, must_include) in (inside or across[:1] or [None])


def test_all_devices_go_together_without_links():
    topology = Topology(islands=[[0, 1], [2, 3], [4, 5]])
    assert pick(range(6), 6, topology) == (0, 1, 2, 3, 4, 5)
    assert pick(range(6), 4, topology) is None


def test_two_islands_of_64_are_joined_without_trying_subsets():
    links = [[n, 64 + (n + step) % 64] for n in range(64) for step in range(8)]
    topology = Topology(islands=[list(range(64)), list(range(64, 128))], links=links)
    assert pick(range(128), 100, topology) == (*range(50), *range(64, 114))


def test_a_device_in_no_island_is_the_last_choice_and_only_by_itself():
    assert pick([8, 0, 1], 1, "kunlun-p800") == (0,)
    assert pick([8, 9], 1, "kunlun-p800") == (8,)
    assert pick([8, 9], 2, "kunlun-p800") is None


@pytest.mark.parametrize(
    ("size", "must_include", "expected"), [(1, "", "a"), (2, "", "bc"), (2, "e", "de"), (3, "", "abc"), (6, "", None)]
)
def test_without_a_topology_one_numa_node_is_preferred(size, must_include, expected):
    candidates = [FreeDevice(name, n, (n + 1) // 2) for n, name in enumerate("abcde")]
    assert choose_devices(candidates, size, None, list(must_include)) == (expected and list(expected))


def test_the_least_shared_device_is_preferred():
    assert choose_devices([FreeDevice("a", 0, None, 2), FreeDevice("b", 1, None, 1)], 1, None) == ["b"]
