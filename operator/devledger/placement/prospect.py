"""What one pod can expect of one resource on one node: devices, or the reason why not."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, islice, repeat

from devledger.api import names
from devledger.api.reasons import Waiting
from devledger.placement.demand import Demand, Share, assign, share_of
from devledger.placement.nodes import Pool, Unit
from devledger.placement.pins import Names, Pin, Rule, listing
from devledger.placement.selection import FreeDevice, accepts_size, are_together
from devledger.placement.topology import Together

MISMATCHES = (Waiting.CARD_UUID_MISMATCH, Waiting.CARD_TYPE_MISMATCH)
REASONS = (
    *MISMATCHES,
    Waiting.NOT_STEERABLE,
    Waiting.DEVICE_UNHEALTHY,
    Waiting.DEVICE_CORDONED,
    Waiting.EXCLUSIVE_CONFLICT,
    Waiting.DEVICE_BUSY,
    Waiting.INSUFFICIENT_MEMORY,
    Waiting.NUMA_NOT_FIT,
)
"""A node gives the first that applies. Of the nodes, the one whose reason comes last is the closest to fitting."""

_NO_PIN = Pin()

Room = Callable[[Unit], int]
"""How many replicas of a device the pod may take, under some assumption."""


class Prospect:
    def __init__(
        self,
        demand: Demand,
        rule: Rule,
        pool: Pool,
        ids: Sequence[str],
        called: Sequence[Names],
        matching: Sequence[bool],
        memory: int | None,
    ) -> None:
        """`matching` says of each device whether the selector lets it through. `memory` is the MiB of each share."""
        self.demand, self.pool, self.ids, self.memory = demand, pool, ids, memory
        self._rule, self._called = rule, called
        self._exclusive, self._together = rule.pin.exclusive, rule.pin.together
        self._by_name = rule.constrains(demand.resource)
        self._by_facts = bool(rule.selector(demand.resource).terms)
        self._strict = pool.served and rule.pin != _NO_PIN
        hides_ignored = pool.served or self._by_name
        self.named = [
            position
            for position, unit in enumerate(pool.units)
            if rule.allows(demand.resource, called[position]) and not (unit.ignored and hides_ignored)
        ]
        """The devices that `use` and `avoid` leave."""
        self.allowed = [position for position in self.named if matching[position]]

    @property
    def case(self) -> Hashable:
        """Everything that `reason` depends on."""
        pin = self._strict, self._exclusive, self._together, self._by_name, self._by_facts, bool(self._rule.mistake)
        return self.demand, self.pool, tuple(self.named), tuple(self.allowed), pin, self.memory

    def share(self) -> Share | None:
        """The devices that the pod would get. Under another plugin, they are only what it could get."""
        if self._strict:
            return self._assign(self._room)
        if self._reason_by_count():
            return None
        # Topology and distinct devices are mere wishes here.
        layout = self.pool.layout if self.pool.served else None
        room = self._candidates(self._room)
        if wished := assign(self.demand, room, layout) or assign(self.demand, room, None):
            return wished
        replicas = list(islice(chain.from_iterable(repeat(one.id, n) for one, n in room.items()), self.demand.total))
        return (
            share_of(self.demand, dict(enumerate(replicas)))
            if len(replicas) == self.demand.total
            else Share({}, Counter())
        )

    def reason(self) -> Waiting | None:
        if not self._strict:
            return self._reason_by_count()
        if self.share():
            return None
        if not self._assign(self._capacity):
            return self._never()
        if not self._assign(lambda unit: self._capacity(unit) * unit.healthy):
            but_for_cordons = self._assign(lambda unit: self._capacity(unit) * (unit.healthy or unit.cordoned))
            return Waiting.DEVICE_CORDONED if but_for_cordons else Waiting.DEVICE_UNHEALTHY
        if self._assign(lambda unit: self._but_for_exclusive(unit) * unit.healthy):
            return Waiting.EXCLUSIVE_CONFLICT
        if self._assign(self._room, shaped=False):
            return Waiting.NUMA_NOT_FIT
        lacks_memory = self.memory and not self._assign(lambda unit: self._shares(unit) * unit.healthy)
        return Waiting.INSUFFICIENT_MEMORY if lacks_memory else Waiting.DEVICE_BUSY

    def _never(self) -> Waiting:
        """Why the pod would not fit even if all devices were healthy and idle."""
        if self.impossible_size() and self._assign(self._capacity, shaped=False):
            return Waiting.NUMA_NOT_FIT
        if assign(self.demand, self._candidates(self._capacity), self.pool.layout):
            return Waiting.NUMA_NOT_FIT
        layout = None if self.impossible_size() else self.pool.layout
        but_for_selector = assign(self.demand, self._candidates(self._capacity, self.named), layout)
        return Waiting.CARD_TYPE_MISMATCH if but_for_selector else Waiting.CARD_UUID_MISMATCH

    def impossible_size(self) -> int | None:
        """A container's request that the topology accepts in no state."""
        layout = self.pool.layout
        if not (self._strict and layout):
            return None
        return next((one.size for one in self.demand.requests if not accepts_size(layout, one.size)), None)

    def fits_in_time(self) -> bool:
        """Whether the pod would fit once every present holder has ended."""
        if not self._strict:
            return self._reason_by_count() in (None, Waiting.DEVICE_BUSY)
        return bool(self._assign(lambda unit: self._room(unit.vacated())))

    def worth_waiting_for(self) -> list[int]:
        """The devices that the pod could take once their present holders have ended."""
        return [position for position in self.allowed if self._room(self.pool.units[position].vacated())]

    def verdicts(self, reason: Waiting) -> Iterator[tuple[str, Waiting | None]]:
        """For each device, the first reason that speaks against it."""
        named, allowed = set(self.named), set(self.allowed)
        for position, unit in enumerate(self.pool.units):
            if unit.ignored and self.pool.served:
                continue
            if position not in allowed:
                verdict = Waiting.CARD_TYPE_MISMATCH if position in named else Waiting.CARD_UUID_MISMATCH
                yield self.ids[position], verdict
            else:
                yield self.ids[position], self._against(unit) or (reason if reason is Waiting.NUMA_NOT_FIT else None)

    def _against(self, unit: Unit) -> Waiting | None:
        if not unit.healthy:
            return Waiting.DEVICE_CORDONED if unit.cordoned else Waiting.DEVICE_UNHEALTHY
        if self._room(unit):
            return None
        if self._but_for_exclusive(unit):
            return Waiting.EXCLUSIVE_CONFLICT
        return Waiting.INSUFFICIENT_MEMORY if self.memory and not self._shares(unit) else Waiting.DEVICE_BUSY

    def remarks(self, reason: Waiting) -> Iterator[str]:
        """What the counts do not tell."""
        resource, units = self.demand.resource, self.pool.units
        if reason is Waiting.NOT_STEERABLE and self.reason() is reason:
            yield f"another plugin serves {resource}, and could give the pod a device that its pin does not allow"
        if size := self.impossible_size():
            yield f"the topology of {resource} never accepts {size} devices for a container"
        elif self._strict and not self.share() and self._assign(self._room, shaped=False):
            yield self._no_such_set()
        if self._exclusive and self.pool.served and not self.pool.allow_exclusive and self._any_shared():
            yield f"{resource} is shared, and exclusive use needs allowExclusive in its spec"
        if self.memory and self.reason() is Waiting.INSUFFICIENT_MEMORY:
            yield self._too_little()
        named = [at for at, called in enumerate(self._called) if called - self._rule.pin.avoid and self._by_name]
        for label, positions in (
            ("ignored by the spec", [at for at in named if units[at].ignored]),
            ("withheld for now", [at for at in self.allowed if units[at].withheld and not units[at].cordoned]),
            ("an earlier pod waits for", [at for at in self.allowed if units[at].awaited]),
        ):
            if positions:
                yield f"{label}: {listing([self.ids[at] for at in positions])}"

    def _no_such_set(self) -> str:
        room = self._candidates(self._room)
        among = listing([one.id for one in room])
        if not assign(self.demand, room, self.pool.layout):
            return f"the topology accepts no such set among {among}"
        if self._together is Together.ISLAND:
            lacking = f"{self.demand.resource} has no topology, and so no islands"
            return f"no island has enough of {among}" if self.pool.layout else lacking
        known = any(one.numa_node is not None for one in room)
        return f"no NUMA node has enough of {among}" if known else f"the NUMA nodes of {among} are unknown"

    def _too_little(self) -> str:
        resource, units = self.demand.resource, [self.pool.units[position] for position in self.allowed]
        if not self.pool.share_memory:
            return f"{names.MEMORY_ANNOTATION} needs via: DRA and shareMemory in the spec of {resource}"
        if not (largest := max(unit.memory for unit in units)):
            return f"the devices of {resource} have no attribute memoryMiB to share"
        if largest < (self.memory or 0):
            return f"a share is to have {self.memory} MiB, and the largest device has {largest} MiB"
        left = max(unit.memory_left for unit in units)
        return f"a share is to have {self.memory} MiB, and the most that a device has left is {left} MiB"

    def _any_shared(self) -> bool:
        return any(self.pool.units[position].replicas > 1 for position in self.allowed)

    def _capacity(self, unit: Unit) -> int:
        """Memory, and not a count, is what limits the shares of a device without replicas."""
        return self.demand.total if self.memory and unit.memory and unit.replicas == 1 else unit.replicas

    def _shares(self, unit: Unit) -> int:
        return unit.memory_left // self.memory if self.memory else 0

    def _but_for_exclusive(self, unit: Unit) -> int:
        # An exclusive holder has all of the memory, which is then not what keeps a sharer out.
        if unit.exclusive and self.memory:
            return unit.vacated().spare_for(self.memory)
        if self._exclusive and unit.memory and not self.memory:
            return int(unit.memory_left > 0)
        return unit.spare_for(self.memory)

    def _room(self, unit: Unit) -> int:
        free = unit.spare_for(self.memory) if unit.healthy and not unit.exclusive else 0
        if not self._exclusive:
            return free
        return int(free > 0 and not unit.holders and (unit.replicas == 1 or self.pool.allow_exclusive))

    def _candidates(self, room: Room, positions: Sequence[int] | None = None) -> dict[FreeDevice, int]:
        # Shares are packed, as the scheduler does it, which leaves whole devices for those who need them.
        return {
            FreeDevice(self.ids[position], unit.index, unit.numa_node, 0 if self.memory else unit.holders): free
            for position in (self.allowed if positions is None else positions)
            if (free := room(unit := self.pool.units[position]))
        }

    def _assign(self, room: Room, *, shaped: bool = True) -> Share | None:
        """Unless it is `shaped`, neither the topology nor `together` counts."""
        layout, together = (self.pool.layout, self._together) if shaped else (None, None)
        return assign(self.demand, self._candidates(room), layout, together)

    def _reason_by_count(self) -> Waiting | None:
        """Where the pod is not steered, the kubelet only counts, and any device of the node may fall to it."""
        pool, needed = self.pool, self.demand.total
        allowed = [pool.units[position] for position in self.allowed]
        unlisted = 0 if self._by_name or self._rule.mistake else pool.unlisted
        if sum(pool.units[position].replicas for position in self.named) + unlisted < needed:
            return Waiting.CARD_UUID_MISMATCH
        unlisted *= not self._by_facts
        if sum(unit.replicas for unit in allowed) + unlisted < needed:
            return Waiting.CARD_TYPE_MISMATCH
        if not pool.served and (unlisted < pool.unlisted or self._may_get_wrong_ones()):
            return Waiting.NOT_STEERABLE
        if self.memory:
            return Waiting.INSUFFICIENT_MEMORY
        if sum(unit.replicas for unit in allowed if unit.healthy or unit.cordoned) + unlisted < needed:
            return Waiting.DEVICE_UNHEALTHY
        if sum(unit.replicas for unit in allowed if unit.healthy) + unlisted < needed:
            return Waiting.DEVICE_CORDONED
        if pool.free >= needed:
            return None
        but_for_sharing = pool.served and sum(unit.spare for unit in allowed if unit.healthy) >= needed
        return Waiting.EXCLUSIVE_CONFLICT if but_for_sharing else Waiting.DEVICE_BUSY

    def _may_get_wrong_ones(self) -> bool:
        """A forbidden device that is busy or unhealthy counts too: it may be free by the time the pod arrives."""
        pool, offered = self.pool, list(self._candidates(lambda unit: unit.on_offer))
        if len(offered) < sum(unit.on_offer for unit in pool.units) or (self._exclusive and self._any_shared()):
            return True
        several = self._together and any(one.size > 1 for one in self.demand.requests)
        return bool(several and (pool.unlisted or not are_together(offered, self._together, pool.layout)))
