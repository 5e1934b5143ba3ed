"""Works out whether a pod fits one resource on one node: which devices it would get, or the reason why it gets none.

There are two ways to tell:

- If devledger serves the resource and the pod has a pin, the pod is steered to particular devices, so they are
  searched for. If there are none, the reason is found by repeating the search under kinder assumptions, such as "all
  devices are idle", and seeing which assumption makes the pod fit.
- Otherwise the kubelet or another plugin picks the devices, so the replicas are only counted.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

from devledger.api.reasons import Waiting
from devledger.placement.demand import Demand, PlannedAllocation, build_allocation, find_allocation
from devledger.placement.directory import DeviceEntries
from devledger.placement.nodes import DeviceState, Pool
from devledger.placement.pins import Pin
from devledger.placement.rule import Rule
from devledger.placement.selection import FreeDevice, accepts_size, are_together

MISMATCH_REASONS = (Waiting.CARD_UUID_MISMATCH, Waiting.CARD_TYPE_MISMATCH)
"""These say that the node lacks the devices that the pin asks for: by ID (UUID), or by a selector (type)."""

RANKED_REASONS = (
    *MISMATCH_REASONS,
    Waiting.NOT_STEERABLE,
    Waiting.DEVICE_UNHEALTHY,
    Waiting.DEVICE_CORDONED,
    Waiting.EXCLUSIVE_CONFLICT,
    Waiting.DEVICE_BUSY,
    Waiting.INSUFFICIENT_MEMORY,
    Waiting.NUMA_NOT_FIT,
)
"""A node gives the first of these that applies. The later a node's reason is in this list, the closer the pod is to
fitting there. `NUMA_NOT_FIT` stands for any trouble with the topology, including islands and sizes."""

_NO_PIN = Pin()

_ReplicaCounter = Callable[[DeviceState], int]
"""Says how many replicas of a device the pod may take, under some assumption."""


class ResourceFit:
    """Compares what one pod demands of one resource with one node's pool of it."""

    def __init__(
        self,
        demand: Demand,
        rule: Rule,
        pool: Pool,
        ids: Sequence[str],
        device_entries: Sequence[DeviceEntries],
        matches_selector: Sequence[bool],
        share_mib: int | None,
    ) -> None:
        """`ids`, `device_entries` and `matches_selector` have one item for each of the pool's devices."""
        self.demand = demand
        self.resource = demand.resource
        self.rule = rule
        self.pool = pool
        self.ids = ids
        self.device_entries = device_entries
        self.share_mib = share_mib
        """How much of each device's memory the pod takes, or None if it takes entire devices or replicas."""
        self.is_steered = pool.served and rule.pin != _NO_PIN
        self.has_use_list = rule.has_use_list(self.resource)
        self.has_selector = bool(rule.get_selector(self.resource).terms)

        self.allowed_by_id: list[int] = []
        """The positions of the devices that `use` and `avoid` allow."""
        # Another plugin hands out ignored devices too, so they count there, unless the pod asks for devices by ID.
        skips_ignored = pool.served or self.has_use_list
        for position, state in enumerate(pool.device_states):
            if rule.allows(self.resource, device_entries[position]) and not (state.ignored and skips_ignored):
                self.allowed_by_id.append(position)
        self.allowed = [position for position in self.allowed_by_id if matches_selector[position]]
        """The positions of the devices that the entire pin allows, including its selector."""

    @property
    def allowed_states(self) -> list[DeviceState]:
        return [self.pool.device_states[position] for position in self.allowed]

    @property
    def cache_key(self) -> Hashable:
        """Everything that the result of `find_reason` depends on."""
        return (
            self.demand,
            self.pool,
            tuple(self.allowed_by_id),
            tuple(self.allowed),
            self.is_steered,
            self.has_use_list,
            self.has_selector,
            self.share_mib,
            self.rule.pin.exclusive,
            self.rule.pin.together,
            bool(self.rule.mistake),
        )

    def allocate(self) -> PlannedAllocation | None:
        """Returns the devices that the pod would get. If it is not steered, they are only some that it could get."""
        if self.is_steered:
            return self._allocate_assuming(self._count_free)
        if self._find_reason_by_counting():
            return None

        # Without steering, the topology and distinct devices are only preferences.
        free = self.list_free_devices()
        layout = self.pool.layout if self.pool.served else None
        allocation = find_allocation(self.demand, free, layout) or find_allocation(self.demand, free, None)
        if allocation:
            return allocation

        replica_ids: list[str] = []
        for device, replicas in free.items():
            still_needed = self.demand.total - len(replica_ids)
            replica_ids += [device.id] * min(replicas, still_needed)
        if len(replica_ids) < self.demand.total:
            return PlannedAllocation({}, Counter())  # The pod fits only with replicas that belong to no listed device.
        return build_allocation(self.demand, dict(enumerate(replica_ids)))

    def find_reason(self) -> Waiting | None:
        """Returns why the pod does not fit, or None if it does.

        For a steered pod, the questions are in this order. Would it fit if all devices were idle and healthy? Would it
        fit on the healthy ones alone, if they were idle? If so, holders are in the way, and the remaining steps tell
        how: by exclusive use, by leaving only devices that do not go together, by taking the memory, or just by number.
        """
        if not self.is_steered:
            return self._find_reason_by_counting()
        if self.allocate():
            return None
        if not self._allocate_assuming(self._count_capacity):
            return self._find_permanent_reason()
        if not self._allocate_assuming(_only_healthy(self._count_capacity)):
            if self._allocate_assuming(_only_healthy_or_cordoned(self._count_capacity)):
                return Waiting.DEVICE_CORDONED
            return Waiting.DEVICE_UNHEALTHY
        if self._allocate_assuming(_only_healthy(self._count_free_without_exclusive_use)):
            return Waiting.EXCLUSIVE_CONFLICT
        if self.fits_ignoring_topology():
            return Waiting.NUMA_NOT_FIT
        if self.share_mib and not self._allocate_assuming(_only_healthy(self._count_memory_shares)):
            return Waiting.INSUFFICIENT_MEMORY
        return Waiting.DEVICE_BUSY

    def _find_permanent_reason(self) -> Waiting:
        """Returns why the pod would not fit even if all devices were healthy and idle."""
        layout = self.pool.layout
        allowed_capacity = self._list_candidates(self._count_capacity, self.allowed)
        has_impossible_size = self.find_impossible_size() is not None
        if has_impossible_size and find_allocation(self.demand, allowed_capacity, None):
            return Waiting.NUMA_NOT_FIT  # Only the size of the request is in the way.
        if find_allocation(self.demand, allowed_capacity, layout):
            return Waiting.NUMA_NOT_FIT  # Only `together` is in the way.

        if has_impossible_size:
            layout = None
        capacity_without_selector = self._list_candidates(self._count_capacity, self.allowed_by_id)
        if find_allocation(self.demand, capacity_without_selector, layout):
            return Waiting.CARD_TYPE_MISMATCH
        return Waiting.CARD_UUID_MISMATCH

    def find_impossible_size(self) -> int | None:
        """Returns the size of a container's request that the topology never accepts, if there is one."""
        layout = self.pool.layout
        if not self.is_steered or layout is None:
            return None
        for request in self.demand.requests:
            if not accepts_size(layout, request.size):
                return request.size
        return None

    def fits_ignoring_topology(self) -> bool:
        """Whether enough allowed devices are free, if neither the topology nor `together` counted."""
        return find_allocation(self.demand, self.list_free_devices(), None) is not None

    def fits_once_holders_end(self) -> bool:
        if not self.is_steered:
            return self._find_reason_by_counting() in (None, Waiting.DEVICE_BUSY)
        return self._allocate_assuming(self._count_free_once_holders_end) is not None

    def find_positions_worth_waiting_for(self) -> list[int]:
        """Returns the devices that the pod could take once their holders have ended."""
        return [
            position
            for position in self.allowed
            if self._count_free_once_holders_end(self.pool.device_states[position])
        ]

    def list_free_devices(self) -> dict[FreeDevice, int]:
        """Returns the allowed devices that the pod could take right away, each with its number of free replicas."""
        return self._list_candidates(self._count_free, self.allowed)

    def has_allowed_device_with_replicas(self) -> bool:
        return any(state.replicas > 1 for state in self.allowed_states)

    def find_device_reasons(self, node_reason: Waiting) -> Iterator[tuple[str, Waiting | None]]:
        """Yields each device's ID with the first reason against it, or with None if the pod could take it."""
        allowed_by_id = set(self.allowed_by_id)
        allowed = set(self.allowed)
        for position, state in enumerate(self.pool.device_states):
            if state.ignored and self.pool.served:
                continue
            reason: Waiting | None
            if position not in allowed_by_id:
                reason = Waiting.CARD_UUID_MISMATCH
            elif position not in allowed:
                reason = Waiting.CARD_TYPE_MISMATCH
            else:
                reason = self._find_reason_against_allowed_device(state)
            if reason is None and node_reason is Waiting.NUMA_NOT_FIT:
                reason = node_reason  # The device is free, but is part of no acceptable set.
            yield self.ids[position], reason

    def _find_reason_against_allowed_device(self, state: DeviceState) -> Waiting | None:
        if not state.healthy:
            return Waiting.DEVICE_CORDONED if state.cordoned else Waiting.DEVICE_UNHEALTHY
        if self._count_free(state):
            return None
        if self._count_free_without_exclusive_use(state):
            return Waiting.EXCLUSIVE_CONFLICT
        if self.share_mib and not self._count_memory_shares(state):
            return Waiting.INSUFFICIENT_MEMORY
        return Waiting.DEVICE_BUSY

    # The search for a steered pod, and the assumptions under which it runs.

    def _allocate_assuming(self, count_replicas: _ReplicaCounter) -> PlannedAllocation | None:
        candidates = self._list_candidates(count_replicas, self.allowed)
        return find_allocation(self.demand, candidates, self.pool.layout, self.rule.pin.together)

    def _list_candidates(self, count_replicas: _ReplicaCounter, positions: Sequence[int]) -> dict[FreeDevice, int]:
        candidates = {}
        for position in positions:
            state = self.pool.device_states[position]
            replicas = count_replicas(state)
            if not replicas:
                continue
            # Replicas are spread over the devices with the fewest holders. Memory shares are packed instead, as the
            # scheduler does it, which leaves entire devices for the pods that need them.
            holders = 0 if self.share_mib else state.holders
            if state.inherited:
                holders = -1  # A workload's next pod prefers the devices of its last one to any others.
            candidates[FreeDevice(self.ids[position], state.index, state.numa_node, holders, state.failure_rank)] = (
                replicas
            )
        return candidates

    def _count_free(self, state: DeviceState) -> int:
        """Counts what the pod can take of the device as it is."""
        if not state.healthy or state.exclusive:
            return 0
        free = state.count_spare_for_share(self.share_mib)
        if not self.rule.pin.exclusive:
            return free
        permits_exclusive_use = state.replicas == 1 or self.pool.allow_exclusive
        return 1 if free > 0 and not state.holders and not state.kept and permits_exclusive_use else 0

    def _count_free_once_holders_end(self, state: DeviceState) -> int:
        return self._count_free(state.without_holders())

    def _count_capacity(self, state: DeviceState) -> int:
        """Counts what the pod could take of the device if it were healthy, idle and had enough memory."""
        if self.share_mib and state.memory and state.replicas == 1:
            return self.demand.total  # Without replicas, no count limits the shares of a device.
        return state.replicas

    def _count_memory_shares(self, state: DeviceState) -> int:
        """Counts what the pod could take of the device if only the memory that is left mattered."""
        return state.memory_left // self.share_mib if self.share_mib else 0

    def _count_free_without_exclusive_use(self, state: DeviceState) -> int:
        """Counts what the pod could take of the device if neither the pod nor a holder insisted on exclusive use."""
        if state.exclusive and self.share_mib:
            # An exclusive holder has all of the memory, but it is the exclusive use that keeps the pod out.
            return state.without_holders().count_spare_for_share(self.share_mib)
        if self.rule.pin.exclusive and state.memory and not self.share_mib:
            return 1 if state.memory_left > 0 else 0
        return state.count_spare_for_share(self.share_mib)

    # Counting, for a pod that is not steered.

    def _find_reason_by_counting(self) -> Waiting | None:
        """Returns why a pod that is not steered does not fit. Such a pod may get any device of the node."""
        pool = self.pool
        needed = self.demand.total
        allowed = self.allowed_states

        # Unlisted replicas have no known ID or attributes, so they satisfy neither a `use` list nor a selector.
        usable_unlisted = 0 if self.has_use_list or self.rule.mistake else pool.unlisted
        if sum(pool.device_states[position].replicas for position in self.allowed_by_id) + usable_unlisted < needed:
            return Waiting.CARD_UUID_MISMATCH
        if self.has_selector:
            usable_unlisted = 0
        if sum(state.replicas for state in allowed) + usable_unlisted < needed:
            return Waiting.CARD_TYPE_MISMATCH

        if not pool.served and (usable_unlisted < pool.unlisted or self._could_other_plugin_break_pin()):
            return Waiting.NOT_STEERABLE
        if self.share_mib:
            return Waiting.INSUFFICIENT_MEMORY  # Only a resource that devledger serves can be shared by memory.
        if sum(state.replicas for state in allowed if state.healthy or state.cordoned) + usable_unlisted < needed:
            return Waiting.DEVICE_UNHEALTHY
        if sum(state.replicas for state in allowed if state.healthy) + usable_unlisted < needed:
            return Waiting.DEVICE_CORDONED
        if pool.schedulable >= needed:
            return None
        is_blocked_by_holders = pool.free < needed
        if is_blocked_by_holders and pool.served and sum(state.spare for state in allowed if state.healthy) >= needed:
            return Waiting.EXCLUSIVE_CONFLICT
        return Waiting.DEVICE_BUSY

    def _could_other_plugin_break_pin(self) -> bool:
        """Whether some choice among the listed devices would violate the pin.

        A forbidden device counts even if it is busy or unhealthy, because it may be free by the time the pod arrives.
        """
        pool = self.pool
        pin = self.rule.pin
        allowed_and_advertised = list(self._list_candidates(lambda state: state.is_advertised, self.allowed))
        if len(allowed_and_advertised) < sum(state.is_advertised for state in pool.device_states):
            return True
        if pin.exclusive and self.has_allowed_device_with_replicas():
            return True
        if pin.together and any(request.size > 1 for request in self.demand.requests):
            return pool.unlisted > 0 or not are_together(allowed_and_advertised, pin.together, pool.layout)
        return False


def _only_healthy(count_replicas: _ReplicaCounter) -> _ReplicaCounter:
    return lambda state: count_replicas(state) if state.healthy else 0


def _only_healthy_or_cordoned(count_replicas: _ReplicaCounter) -> _ReplicaCounter:
    return lambda state: count_replicas(state) if state.healthy or state.cordoned else 0
