"""`doctor`'s check of the taints and evictions that the disruption budget holds back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from devledger.api.kinds import DeviceInventory
from devledger.api.reasons import InventoryReason
from devledger.api.wording import format_short_list
from devledger.queries.checks import Finding, Level

BUDGET_REMEDY = (
    "Find out why so many devices are failing at once. Uncordon those that work, or raise the operator's "
    "--disruption-budget."
)
_ACTION_BY_REACTION = {"taint": "the taint", "evict": "evictions"}


def check_budget(inventories: Iterable[DeviceInventory]) -> Iterator[Finding]:
    """Yields one finding for each kind of disruption that waits, however many nodes it waits on."""
    nodes_by_reaction = defaultdict(list)
    for inventory in inventories:
        name = inventory.metadata.name
        for reaction, devices in inventory.status.held_back.items():
            nodes_by_reaction[reaction].append(f"{name} ({format_short_list(devices)})" if devices else name)
    for reaction, nodes in sorted(nodes_by_reaction.items()):
        action = _ACTION_BY_REACTION.get(reaction, reaction)
        message = f"{InventoryReason.BUDGET_EXCEEDED}: the budget holds back {action} on {format_short_list(nodes)}"
        yield Finding(level=Level.PROBLEM, message=message, remedy=BUDGET_REMEDY)
