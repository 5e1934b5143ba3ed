"""What the leader tells of the fleet. Only what is wrong has a series that names a node."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric

from devledger.controller.caches import Caches
from devledger.reactions.runner import Runner
from devledger.runtime.probes import gauge


def fleet_metrics(caches: Caches, reactions: Runner) -> Iterator[Metric]:
    bindings = Counter((each.phase or "", each.reason or "") for each in caches.bindings.items.values())
    yield gauge("devledger_bindings", "Bindings.", "phase reason", dict(bindings.items()))

    conditions = [(name, each) for name, packed in caches.inventories.items.items() for each in packed.conditions]
    counted = Counter(each for _, each in conditions)
    yield gauge("devledger_inventories", "Inventories.", "condition status reason", dict(counted.items()))
    yield gauge(
        "devledger_inventory_condition",
        "1 for each condition that is not True.",
        "node condition status reason",
        {(name, kind, status, reason): 1 for name, (kind, status, reason) in conditions if status != "True"},
    )

    budget = reactions.budget
    used = budget.used()
    yield gauge("devledger_disruption_budget", "Nodes that may be disrupted for one resource.", "", {(): budget.size})
    yield gauge("devledger_disruption_used", "Nodes that are disrupted.", "", {(): len(set().union(*used.values()))})
    yield gauge(
        "devledger_disruption_resource_used",
        "Nodes that count against one resource's budget.",
        "resource",
        {(resource,): len(nodes) for resource, nodes in used.items()},
    )
    yield gauge(
        "devledger_disruption_blocked",
        "1 for a failed device whose taint, eviction or cordon the budget holds back.",
        "node device reaction",
        dict.fromkeys(budget.blocked(), 1),
    )
