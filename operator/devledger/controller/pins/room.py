"""Whether a node has the CPU and memory for a pod, as the scheduler counts them. Pure."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from devledger.api import names
from devledger.api.model import Json
from devledger.api.quantities import quantity

Amounts = Counter[str]
"""In thousandths. Devices are left out, since the inventories know them better."""


def _amounts(listed: Json | None) -> Amounts:
    own = (listed or {}).items()
    return Counter({name: quantity(amount, 1000) for name, amount in own if not names.is_extended_resource(name)})


def needs(pod: Json) -> Amounts:
    spec, kept, peak = pod.get("spec", {}), Amounts(), Amounts()
    inits = spec.get("initContainers", [])
    for position, container in enumerate([*inits, *spec.get("containers", ())]):
        own = _amounts(container.get("resources", {}).get("requests"))
        peak |= kept + own
        if position >= len(inits) or container.get("restartPolicy") == "Always":
            kept += own
    return (peak | _amounts(spec.get("resources", {}).get("requests"))) + _amounts(spec.get("overhead"))


class Room(NamedTuple):
    allocatable: Amounts
    taken: list[tuple[int, Amounts]]
    """The priority and the needs of each pod on the node."""

    def lacks(self, wanted: Amounts, *, preempting_below: int | None = None) -> list[str]:
        staying = (own for priority, own in self.taken if preempting_below is None or priority >= preempting_below)
        return sorted((sum(staying, wanted) - self.allocatable).keys() & wanted.keys())


def room_of(node: Json, pods: Iterable[Json]) -> Room:
    live = (pod for pod in pods if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed"))
    taken = [(pod["spec"].get("priority", 0), needs(pod)) for pod in live]
    return Room(_amounts(node.get("status", {}).get("allocatable")), taken)
