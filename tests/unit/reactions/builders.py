"""The facts of a node with two GPUs."""

from devledger.api import names
from devledger.api.status import InventoryStatus
from devledger.controller.inventories.plan import find_reason_to_distrust
from devledger.reactions.facts import NodeFacts
from tests.unit.placement.builders import cards, node

TWO = {"expect": [{"model": "*H100*", "count": 2}]}
BROKEN = {"health": "Unhealthy"}


def gpus(count=2, **fields):
    return cards(count, **{"source": "nvml", "type": "gpu", "model": "NVIDIA H100", **fields})


def failed(source):
    return {"sources": [{"name": source, "state": "Failed", "message": "no answer"}]}


def facts(world=None, *, name="node-1", tainted=False, bound=("holder",), **fields):
    """`world` has the arguments of `find_reason_to_distrust`, and `fields` those of the status."""
    status = InventoryStatus.model_validate(
        {"fingerprint": "3f9a", "observedGeneration": 3, "devices": gpus(), **fields}
    )
    taints = [{"key": names.TAINT_KEY, "effect": "NoSchedule"}] * tainted
    return NodeFacts(
        name, "uid", status, node(name, taints=taints), bound, find_reason_to_distrust(status, **world or {})
    )
