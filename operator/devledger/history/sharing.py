"""Divides a device among the pods that hold it at the same time, so that its hours are billed at most once.

A use is billed at its own share, which `shares.py` has decided. Where that is too much because of other holders, an
`Adjustment` takes the excess off for a span of time. At each moment:

1. The pods that share a claim are one holder, and divide its share among them.
2. A holder that seems to have the entire device, although there are others, lacks its replica count. It gets an equal
   part, which is an estimate.
3. Shares that add up to more than the device are scaled down to it.

An adjustment depends on all holders of the device, so both tiers compute it before any filter applies. Most devices
have one holder at a time, and need none.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from devledger.history.ticks import WHOLE_DEVICE, to_rate

Ref = TypeVar("Ref")


class Demand(NamedTuple, Generic[Ref]):
    """What one use asks of its device. Its times are seconds since the epoch."""

    ref: Ref
    """Whatever the caller needs to find the use again."""
    start: int
    end: int
    pod_uid: str
    namespace: str
    share: float
    is_memory_share: bool
    claims: Mapping[str, float]
    """The part of `share` that comes from each claim."""
    estimated: bool


class Adjustment(NamedTuple, Generic[Ref]):
    """A correction to one use, for a span of time."""

    ref: Ref
    start: int
    end: int
    rate: int
    """The ticks for each second that are added to the use's time. It is negative."""
    estimated_rate: int
    """The ticks for each second that are added to the use's estimated time."""


class _Holder(NamedTuple):
    """A claim, or a pod that has the device without one."""

    namespace: str
    claim: str
    pod_uid: str


class _Portion(NamedTuple):
    """What one use asks for through one holder."""

    position: int
    rate: int


def compute_adjustments(demands: Iterable[Demand[Ref]]) -> Iterator[Adjustment[Ref]]:
    """Yields the adjustments to the uses of one device, which must come in the order of their starts.

    Only the uses that run at the same time are kept in memory, so the input may be a stream.
    """
    running = _RunningUses[Ref]()
    time = 0
    for demand in demands:
        if demand.end > demand.start and demand.share:
            yield from running.advance(time, demand.start)
            time = demand.start
            running.add(demand)
    yield from running.advance(time, None)


class _RunningUses(Generic[Ref]):
    """The uses of a device at the moment that the sweep has reached."""

    def __init__(self) -> None:
        self._by_end: list[tuple[int, int, Demand[Ref]]] = []
        self._tie_breakers = count()
        self._total_rate = 0
        self._claim_user_count = 0

    def add(self, demand: Demand[Ref]) -> None:
        heapq.heappush(self._by_end, (demand.end, next(self._tie_breakers), demand))
        self._total_rate += to_rate(demand.share)
        self._claim_user_count += bool(demand.claims)

    def advance(self, time: int, until: int | None) -> Iterator[Adjustment[Ref]]:
        """Yields the adjustments from `time` on, and drops the uses that end. Without `until`, all of them do."""
        while self._by_end and (until is None or time < until):
            first_end, _, ending = self._by_end[0]
            step_end = first_end if until is None else min(first_end, until)
            may_be_contended = self._total_rate > WHOLE_DEVICE or self._claim_user_count > 1
            if may_be_contended and step_end > time:
                yield from _adjust([demand for _, _, demand in self._by_end], time, step_end)
            time = step_end
            if first_end == step_end:
                heapq.heappop(self._by_end)
                self._total_rate -= to_rate(ending.share)
                self._claim_user_count -= bool(ending.claims)


def _adjust(demands: list[Demand[Ref]], start: int, end: int) -> Iterator[Adjustment[Ref]]:
    """Yields the adjustments for a span in which exactly these uses run."""
    demands.sort(key=lambda demand: demand.pod_uid)  # The order decides who gets a tick that is left over.
    portions_by_holder = _group_by_holder(demands)

    holder_rates = []
    guessed_positions: set[int] = set()
    for portions in portions_by_holder:
        rate = max(portion.rate for portion in portions)
        has_memory_share = any(demands[portion.position].is_memory_share for portion in portions)
        if rate == WHOLE_DEVICE and not has_memory_share and len(portions_by_holder) > 1:
            rate = -(-WHOLE_DEVICE // len(portions_by_holder))  # It is rounded up, so that no tick is left unbilled.
            guessed_positions.update(portion.position for portion in portions)
        holder_rates.append(rate)
    if sum(holder_rates) > WHOLE_DEVICE:
        holder_rates = _apportion(WHOLE_DEVICE, holder_rates)

    billed_rates = [0] * len(demands)
    for portions, holder_rate in zip(portions_by_holder, holder_rates, strict=True):
        rates = _apportion(holder_rate, [portion.rate for portion in portions])
        for portion, rate in zip(portions, rates, strict=True):
            billed_rates[portion.position] += rate

    for position, (demand, billed_rate) in enumerate(zip(demands, billed_rates, strict=True)):
        change = billed_rate - to_rate(demand.share)
        if not change:
            continue
        estimated_change = 0
        if demand.estimated:
            estimated_change = change
        elif position in guessed_positions:
            estimated_change = billed_rate
        yield Adjustment(demand.ref, start, end, change, estimated_change)


def _group_by_holder(demands: Sequence[Demand[Ref]]) -> list[list[_Portion]]:
    portions_by_holder: defaultdict[_Holder, list[_Portion]] = defaultdict(list)
    for position, demand in enumerate(demands):
        unclaimed_rate = to_rate(demand.share)
        for claim, share in sorted(demand.claims.items()):
            rate = min(to_rate(share), unclaimed_rate)
            if rate:
                portions_by_holder[_Holder(demand.namespace, claim, "")].append(_Portion(position, rate))
                unclaimed_rate -= rate
        if unclaimed_rate:
            portions_by_holder[_Holder(demand.namespace, "", demand.pod_uid)].append(_Portion(position, unclaimed_rate))
    return list(portions_by_holder.values())


def _apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Divides the total in proportion to the weights, into integers that add up to exactly the total."""
    total_weight = sum(weights)
    parts = []
    weight_so_far = 0
    given_so_far = 0
    for weight in weights:
        weight_so_far += weight
        part = total * weight_so_far // total_weight - given_so_far
        parts.append(part)
        given_so_far += part
    return parts
