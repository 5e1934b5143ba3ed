import pytest

from devledger.api import limits
from devledger.ledger.inquiry import Inquiry
from devledger.ledger.observations import Answers
from devledger.ledger.observed_plugins import ObservedPlugin, PluginReport, observe_plugin
from devledger.ledger.plugin_ids.resolve import Resolver

NAME = "vendor.example/fpga"
OPAQUE = Resolver([], Inquiry(Answers()))


def after(*reports):
    seen = ObservedPlugin()
    for fields in ({"offered": ["a", "b"]}, *reports):
        seen = observe_plugin(
            "node-1", PluginReport(**{"name": NAME, "held": {}, "capacity": 2, **fields}), seen, OPAQUE
        )
    return {each.device.row.id: each.device.row.reason or each.device.row.health for each in seen.devices}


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
    seen = observe_plugin("node-1", PluginReport(NAME, ids, numa={"id-0": 1}), ObservedPlugin(), OPAQUE)
    assert (len(seen.rows), len(seen.devices), seen.capacity) == (rows, rows, len(ids))
    assert [each.row.numa_node for each in seen.rows[:1]] == [1] * bool(rows)
