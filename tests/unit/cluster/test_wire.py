import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.cluster import kinds
from devledger.cluster.patches import compute_merge_patch
from devledger.cluster.watch import Cache, key_of

KEYS = st.sampled_from("abc")
LEAVES = st.integers(0, 2) | st.sampled_from(["", "x"]) | st.lists(st.integers(0, 1), max_size=2)
OBJECTS = st.dictionaries(KEYS, st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner), max_leaves=4))


def applied(target, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    target = target if isinstance(target, dict) else {}
    merged = target | {key: applied(target.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


@given(OBJECTS, OBJECTS)
def test_the_difference_turns_the_old_object_into_the_new(old, new):
    patch = compute_merge_patch(old, new)
    assert applied(old, patch) == new
    assert bool(patch) == (old != new)


def test_a_patch_names_only_what_has_changed():
    old = {"same": [1], "gone": 1, "summary": {"devices": 8, "healthy": 8}}
    new = {"same": [1], "summary": {"devices": 8, "healthy": 0}}
    assert compute_merge_patch(old, new) == {"gone": None, "summary": {"healthy": 0}}


@pytest.mark.parametrize(
    ("kind", "parts", "path"),
    [
        (kinds.PODS, (), "/api/v1/pods"),
        (kinds.PODS, ("team", "a/b?c", "eviction"), "/api/v1/namespaces/team/pods/a%2Fb%3Fc/eviction"),
        (kinds.INVENTORIES, (None, "lab-1", "status"), "/apis/devledger.io/v1alpha1/deviceinventories/lab-1/status"),
    ],
)
def test_a_name_stays_one_segment_of_its_path(kind, parts, path):
    assert kind.path(*parts) == path


def test_a_cache_tells_only_of_changes_in_what_it_keeps():
    told = []
    cache = Cache(lambda obj: obj["spec"], lambda *change: told.append(change))
    for version, spec in enumerate("aab"):
        obj = {"metadata": {"namespace": "team", "name": "job", "resourceVersion": str(version)}, "spec": spec}
        cache.put(key_of(obj), obj)
    for _ in range(2):
        cache.drop("team/job", None)
    assert told == [("team/job", None, "a"), ("team/job", "a", "b"), ("team/job", "b", None)]
