import copy

import pytest

from devledger.api.core import Node
from devledger.controller.node_cache import NodeCache

NODE = {"metadata": {"name": "a", "uid": "1"}, "spec": {}, "status": {"capacity": {"example.com/gpu": "8"}}}
CHANGES = {
    "uid": ("metadata", "uid", "2"),
    "created_at": ("metadata", "creationTimestamp", "2026-01-01T00:00:00Z"),
    "unavailable_resources": ("status", "allocatable", {"example.com/gpu": "0"}),
    "labels": ("metadata", "labels", {"zone": "north"}),
    "taints": ("spec", "taints", [{"key": "lab", "effect": "NoSchedule"}]),
    "unschedulable": ("spec", "unschedulable", True),
    "capacity": ("status", "capacity", {"example.com/gpu": "7"}),
}


def changed(part, field, value):
    node = copy.deepcopy(NODE)
    node[part][field] = value
    return node


@pytest.mark.parametrize("field", sorted(Node.model_fields.keys() - {"name"}))
def test_a_change_to_any_field_that_is_kept_is_noticed(field):
    news = []
    cache = NodeCache(lambda _, __, new: news.append(new))
    for node in (NODE, changed("status", "conditions", [{"type": "Ready"}]), changed(*CHANGES[field])):
        cache.put("a", node)
    first, second = news
    assert getattr(first, field) != getattr(second, field)


def test_a_node_that_was_dropped_is_taken_again():
    cache = NodeCache(lambda *_: None)
    cache.put("a", NODE)
    cache.drop("a", None)
    cache.put("a", NODE)
    assert cache.items["a"].capacity == {"example.com/gpu": 8}
