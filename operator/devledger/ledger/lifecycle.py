"""The node's holds, and the steps by which they begin, end and are forgotten."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

from devledger.api import limits
from devledger.api.core import Pod
from devledger.api.status import Assignment
from devledger.history import outcomes
from devledger.kubelet.allocation import Allocation, AllocationKey
from devledger.ledger import holds, shown
from devledger.ledger.holds import Hold, KubeletKey
from devledger.ledger.observations import NodePods


def _by_age(ended: Iterable[Hold]) -> tuple[Hold, ...]:
    return tuple(sorted(ended, key=lambda hold: (hold.assignment.ended_at, hold.order)))


def _latest_end(since: datetime | None, ended: Iterable[Hold]) -> datetime | None:
    return max(filter(None, (since, *(hold.assignment.ended_at for hold in ended))), default=None)


@dataclass(frozen=True)
class Ledger:
    live: Mapping[AllocationKey, Hold] = field(default_factory=dict)
    ended: tuple[Hold, ...] = ()
    """Oldest first."""
    retired: frozenset[str] = frozenset()
    """Ended pods whose holds were forgotten, and must not be found anew in their status."""
    last_order: int = 0
    complete_since: datetime | None = None
    """Every hold that ended after this time is still in `ended`."""
    lost_until: datetime | None = None
    """The last end of a hold that was forgotten before the history had it."""

    @classmethod
    def of(cls, every: Sequence[Hold]) -> "Ledger":
        return cls(
            live={hold.key: hold for hold in every if hold.assignment.ended_at is None},
            ended=_by_age(hold for hold in every if hold.assignment.ended_at),
            last_order=max((hold.order for hold in every), default=0),
        )

    @cached_property
    def keys(self) -> frozenset[AllocationKey]:
        return frozenset((*self.live, *(hold.key for hold in self.ended)))

    @cached_property
    def claimed(self) -> frozenset[tuple[str, str]]:
        """The pod's UID and the resource of each hold through a claim."""
        return frozenset((uid, resource) for uid, _, resource, claim in self.keys if claim)

    @cached_property
    def held(self) -> Mapping[KubeletKey, Hold]:
        return {hold.offered_as(each): hold for hold in self.live.values() for each in hold.kubelet_ids}

    @cached_property
    def unrecorded(self) -> Sequence[Hold]:
        """The ended ones that the history has yet to get, oldest first."""
        return [hold for hold in self.ended if not hold.in_history]

    def adopt(self, published: Iterable[Assignment]) -> "Ledger":
        every = {hold.order: hold for hold in (*self.ended, *self.live.values())}
        order = self.last_order
        # The ended ones first, since a container's later hold counts only once its earlier one is over.
        for assignment in sorted(published, key=lambda each: each.ended_at is None):
            new = Hold.shown_as(assignment, order + 1)
            same_key = [hold for hold in every.values() if hold.key == new.key]
            known = next((hold for hold in same_key if hold.stands_for(new.kubelet_ids)), None)
            if known is None and (assignment.ended_at or all(hold.assignment.ended_at for hold in same_key)):
                every[order := order + 1] = new
            elif known and known.assignment.ended_at is None and assignment.ended_at:
                every[known.order] = replace(known, assignment=assignment)
            elif known and known.assignment.ended_at is None:
                start = {"started_at": assignment.started_at, "start_estimated": assignment.start_estimated}
                every[known.order] = known.with_assignment(**start)
        adopted = Ledger.of(list(every.values()))
        return replace(self, live=adopted.live, ended=adopted.ended, last_order=order)

    def begin(self, allocation: Allocation, pod: Pod, now: datetime, *, first_hand: bool) -> "Ledger":
        """For a container that has had no hold of this resource."""
        if allocation.key in self.keys or pod.uid in self.retired:
            return self
        estimated = pod.started_at is None and not first_hand
        return self._with_new(allocation, pod, min(pod.started_at or now, now), estimated=estimated)

    def follow(self, allocation: Allocation, pod: Pod, now: datetime, *, first_hand: bool) -> "Ledger":
        """Only the checkpoint overrules a hold: a kubelet that has lost its own allocates anew."""
        known = self.live.get(allocation.key)
        if known is None:
            return self.begin(allocation, pod, now, first_hand=first_hand)
        if not known.stands_for(allocation.ids):
            earlier = holds.close(known, now, outcomes.REALLOCATED, estimated=not first_hand)
            return self._with_ended([earlier])._with_new(allocation, pod, now, estimated=not first_hand)
        paths = allocation.device_paths or known.device_paths, allocation.mount_paths or known.mount_paths
        if (allocation.ids, paths) == (known.kubelet_ids, (known.device_paths, known.mount_paths)):
            return self
        # The disk and the inventory keep fewer IDs than the checkpoint has, and a pod's status has no paths.
        unshown = len(allocation.ids) + allocation.omitted - len(known.assignment.devices)
        known = known.with_assignment(omitted=max(unshown, 0))
        return self.update([replace(known, kubelet_ids=allocation.ids, device_paths=paths[0], mount_paths=paths[1])])

    def _with_new(self, allocation: Allocation, pod: Pod, started_at: datetime, *, estimated: bool) -> "Ledger":
        hold = holds.begin(allocation, pod, self.last_order + 1, started_at, estimated=estimated)
        return replace(self, live={**self.live, hold.key: hold}, last_order=hold.order)

    def _with_ended(self, ended: Sequence[Hold]) -> "Ledger":
        over = {hold.key for hold in ended}
        live = {key: hold for key, hold in self.live.items() if key not in over}
        return replace(self, live=live, ended=_by_age((*self.ended, *ended)))

    def update(self, live: Iterable[Hold]) -> "Ledger":
        changed = {hold.key: hold for hold in live if self.live[hold.key] is not hold}
        return replace(self, live={**self.live, **changed}) if changed else self

    def over(self, pods: NodePods) -> list[Hold]:
        """The kubelet leaves finished pods in its checkpoint, so the pod decides who still holds a device."""
        live = self.live.items() if pods.listed else ()
        return [hold for key, hold in live if (pod := pods.by_uid.get(key[0])) is None or pod.ended]

    def end(self, pods: NodePods, last_seen: Mapping[str, Pod], now: datetime) -> "Ledger":
        ended = [
            holds.end(hold, last_seen.get(hold.key[0]), now, first_hand=pods.first_hand) for hold in self.over(pods)
        ]
        return self._with_ended(ended) if ended else self

    def with_job_failures(self, reasons: Mapping[str, str]) -> "Ledger":
        """Corrects the ended holds of pods that a failed Job took with it. `reasons` is keyed by the pod's UID."""
        if not reasons:
            return self
        ended = []
        for hold in self.ended:
            reason = reasons.get(hold.assignment.pod_uid)
            ended.append(holds.with_job_failure(hold, reason) if reason else hold)
        return self if tuple(ended) == self.ended else replace(self, ended=tuple(ended))

    def recorded(self, written: Mapping[int, Assignment]) -> "Ledger":
        """Marks the holds that the history has. One that was corrected during that write is still to be recorded."""
        ended = []
        for hold in self.ended:
            is_recorded = written.get(hold.order) is hold.assignment
            ended.append(replace(hold, in_history=True) if is_recorded else hold)
        return replace(self, ended=tuple(ended))

    def tidy(self, pods: Mapping[str, Pod]) -> "Ledger":
        """Forgets the ended holds that neither the inventory nor the history still needs."""
        ended = tuple(
            hold if hold.pod_gone or hold.key[0] in pods else replace(hold, pod_gone=True) for hold in self.ended
        )
        needed = {hold.order for hold in shown.newest_ended(ended)}
        needed.update(hold.order for hold in self.unrecorded[-limits.UNRECORDED_HOLDS :])
        tidied = replace(self, ended=ended)._forget([hold for hold in ended if hold.order not in needed])
        tidied = replace(tidied, retired=tidied.retired.intersection(pods))
        return self if tidied == self else tidied

    def forget_deleted(self) -> "Ledger":
        return self._forget([hold for hold in self.ended if shown.is_past(hold)])

    def _forget(self, outlived: Sequence[Hold]) -> "Ledger":
        if not outlived:
            return self
        orders = {hold.order for hold in outlived}
        return replace(
            self,
            ended=tuple(hold for hold in self.ended if hold.order not in orders),
            retired=self.retired.union(hold.assignment.pod_uid for hold in outlived),
            complete_since=_latest_end(self.complete_since, outlived),
            lost_until=_latest_end(self.lost_until, (hold for hold in outlived if not hold.in_history)),
        )
