import pytest

from devledger.agent import others
from devledger.api import limits

NAME = "vendor.example/fpga"
OPAQUE = others.Lookup(resolve=lambda *_: None, present=(), exists=lambda _: True)


def after(*reports):
    seen = []
    for fields in ({"offered": ["a", "b"]}, *reports):
        seen = others.devices_of(others.Report(**{"name": NAME, "held": {}, "capacity": 2, **fields}), seen, OPAQUE)
    return {each.device.row.id: each.device.row.reason or each.device.row.health for each in seen}


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([{"offered": ["a"]}], {"a": "Healthy", "b": "PluginUnhealthy"}),
        ([{"offered": ["a"], "capacity": 1}], {"a": "Healthy"}),
        ([{"offered": ["a"], "capacity": None}], {"a": "Healthy", "b": "PluginUnhealthy"}),
        ([{"offered": ["a"]}, {"offered": ["a", "b"]}], {"a": "Healthy", "b": "Healthy"}),
        ([{"offered": []}], {"a": "Healthy", "b": "Healthy"}),
        ([{"offered": ["a"]}, {"offered": []}], {"a": "Healthy", "b": "PluginUnhealthy"}),
        ([{"offered": [], "unhealthy": ["a"]}], {"a": "PluginUnhealthy", "b": "Healthy"}),
        ([{"offered": [], "silent": True}], {"a": "PluginSilent", "b": "PluginSilent"}),
        ([{"offered": None}], {}),
    ],
    ids=[
        "withdrawn",
        "removed",
        "the node is not listed yet",
        "recovered",
        "the plugin restarts",
        "a restart heals nothing",
        "a pod's status says so",
        "the plugin stays away",
        "the kubelet drops the resource",
    ],
)
def test_health_follows_from_what_the_kubelet_lists(reports, expected):
    assert after(*reports) == expected


@pytest.mark.parametrize(("more", "rows"), [(0, limits.OPAQUE_IDS_LISTED), (1, 0)])
def test_very_many_opaque_ids_are_only_counted(more, rows):
    ids = [f"id-{number}" for number in range(limits.OPAQUE_IDS_LISTED + more)]
    seen = others.devices_of(others.Report(NAME, ids, {}, numa={"id-0": 1}), [], OPAQUE)
    assert len(others.listed(seen)) == rows
    assert others.by_kubelet_id(seen)[NAME, "id-0"].device.row.numa_node == 1
