"""The metrics that the leader reports about the fleet.

A series has a `node` label only while something is wrong on that node, so a healthy fleet has few series at any size.
"""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric

from devledger.controller.caches import Caches
from devledger.controller.inventories.packed import ConditionSummary
from devledger.reactions.budget import Budget
from devledger.reactions.runner import Runner
from devledger.runtime.probes import gauge


def collect_fleet_metrics(caches: Caches, reactions: Runner) -> Iterator[Metric]:
    yield from _collect_binding_metrics(caches)
    yield from _collect_inventory_metrics(caches)
    yield from _collect_budget_metrics(reactions.budget)


def _collect_binding_metrics(caches: Caches) -> Iterator[Metric]:
    counts = Counter((binding.phase or "", binding.reason or "") for binding in caches.bindings.items.values())
    yield gauge("devledger_bindings", "Bindings.", "phase reason", dict(counts.items()))


def _collect_inventory_metrics(caches: Caches) -> Iterator[Metric]:
    counts: Counter[ConditionSummary] = Counter()
    not_true = []
    for node_name, inventory in caches.inventories.items.items():
        for condition in inventory.conditions:
            counts[condition] += 1
            if condition.status != "True":
                not_true.append((node_name, condition.type, condition.status, condition.reason))
    yield gauge("devledger_inventories", "Inventories.", "condition status reason", dict(counts.items()))
    yield gauge(
        "devledger_inventory_condition",
        "1 for each condition that is not True.",
        "node condition status reason",
        dict.fromkeys(not_true, 1),
    )


def _collect_budget_metrics(budget: Budget) -> Iterator[Metric]:
    nodes_by_resource = budget.list_nodes_by_resource()
    disrupted_nodes: set[str] = set()
    for nodes in nodes_by_resource.values():
        disrupted_nodes.update(nodes)
    yield gauge("devledger_disruption_budget", "Nodes that may be disrupted for one resource.", "", {(): budget.size})
    yield gauge("devledger_disruption_used", "Nodes that are disrupted.", "", {(): len(disrupted_nodes)})
    yield gauge(
        "devledger_disruption_resource_used",
        "Nodes that count against one resource's budget.",
        "resource",
        {(resource,): len(nodes) for resource, nodes in nodes_by_resource.items()},
    )
    yield gauge(
        "devledger_disruption_blocked",
        "1 for a failed device whose taint, eviction or cordon the budget holds back.",
        "node device reaction",
        dict.fromkeys(budget.list_blocked(), 1),
    )
