"""The metrics that the leader reports about the fleet.

A series has a `node` label only while something is wrong on that node, so a healthy fleet has few series at any size.
"""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric

from devledger.controller.caches import Caches
from devledger.controller.inventories.packed import ConditionSummary
from devledger.reactions.budget import Budget, Limit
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
    tainted_nodes: set[str] = set()
    node_counts: dict[tuple[str, ...], int] = {}
    device_counts: dict[tuple[str, ...], int] = {}
    device_limits: dict[tuple[str, ...], int] = {}
    for resource in budget.stored_charges.list_resources():
        device_counts[(resource,)] = 0
        device_limits[(resource,)] = budget.compute_size(Limit(resource, counts_devices=True))
    for limit, charges in budget.collect_charges().items():
        if limit.counts_devices:
            device_counts[(limit.resource,)] = len(charges)
        else:
            node_counts[(limit.resource,)] = len(charges)
            tainted_nodes.update(charge.node for charge in charges)

    yield gauge(
        "devledger_disruption_budget", "Nodes of one resource that may be tainted.", "", {(): budget.node_limit}
    )
    yield gauge("devledger_disruption_used", "Nodes that are tainted.", "", {(): len(tainted_nodes)})
    yield gauge("devledger_disruption_resource_used", "Tainted nodes that have the resource.", "resource", node_counts)
    yield gauge(
        "devledger_disruption_device_budget",
        "Devices that may be disrupted by evictions and handlers' cordons.",
        "resource",
        device_limits,
    )
    yield gauge("devledger_disruption_devices_used", "Devices that count against that.", "resource", device_counts)
    yield gauge(
        "devledger_disruption_blocked",
        "1 for a failed device whose taint, eviction or cordon the budget holds back.",
        "node device reaction",
        dict.fromkeys(budget.list_blocked(), 1),
    )
