"""`Ledger`: a node's holds, and the steps by which they begin, end and are forgotten.

A hold is live from its allocation until its pod finishes or is deleted. It then stays as an ended hold, so that the
inventory can show it and the history can record it. It is forgotten when its pod is gone and the history has it, or
when newer holds need the room. A method that has nothing to change returns the same ledger.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment
from devledger.history import outcomes
from devledger.history.errors import merge_disturbances, merge_errors
from devledger.kubelet.allocation import Allocation, AllocationKey
from devledger.ledger import holds, shown
from devledger.ledger.ended_holds import EndedHolds
from devledger.ledger.holds import Hold, KubeletKey
from devledger.ledger.observations import NodePods


@dataclass(frozen=True)
class Ledger:
    live: Mapping[AllocationKey, Hold] = field(default_factory=dict)
    ended: EndedHolds = field(default_factory=EndedHolds)
    """The ended holds that are still remembered, oldest first."""
    retired: frozenset[str] = frozenset()
    """The UIDs of ended pods whose holds were forgotten. Their statuses must not start those holds again."""
    last_order: int = 0
    """The `order` of the newest hold."""
    complete_since: datetime | None = None
    """Every hold that ended after this time is still in `ended`."""
    lost_until: datetime | None = None
    """The latest end of a hold that was forgotten before the history had it."""
    forgotten_until: datetime | None = None
    """The latest end of any hold that was forgotten."""

    @classmethod
    def from_holds(cls, all_holds: Sequence[Hold]) -> "Ledger":
        """Makes a ledger of live and ended holds in any order."""
        return cls(
            live={hold.key: hold for hold in all_holds if hold.assignment.ended_at is None},
            ended=_sort_by_end(hold for hold in all_holds if hold.assignment.ended_at),
            last_order=max((hold.order for hold in all_holds), default=0),
        )

    @cached_property
    def keys(self) -> frozenset[AllocationKey]:
        """The keys of all holds, live and ended."""
        return self.ended.keys.union(self.live)

    @cached_property
    def claimed(self) -> frozenset[tuple[str, str]]:
        """The pod's UID and the resource of each hold through a claim."""
        return self.ended.claimed.union((key.pod_uid, key.resource) for key in self.live if key.claim)

    @cached_property
    def held(self) -> Mapping[KubeletKey, Hold]:
        """The live holds, by each of their IDs."""
        holds_by_id = {}
        for hold in self.live.values():
            for kubelet_id in hold.kubelet_ids:
                holds_by_id[hold.get_offer_key(kubelet_id)] = hold
        return holds_by_id

    @cached_property
    def in_use(self) -> Sequence[Hold]:
        """The live holds, without those of blocker pods."""
        return [hold for hold in self.live.values() if not hold.is_blocker]

    @property
    def unrecorded(self) -> Sequence[Hold]:
        """The ended holds that the history has yet to get, oldest first."""
        return self.ended.unrecorded

    # Beginning and updating holds

    def adopt(self, published: Iterable[Assignment]) -> "Ledger":
        """Merges in what an earlier run of the agent published, which may be newer than its state file."""
        holds_by_order = {hold.order: hold for hold in (*self.ended, *self.live.values())}
        last_order = self.last_order
        # The ended ones come first, since a container's later hold counts only once its earlier one is over.
        for assignment in sorted(published, key=lambda assignment: assignment.ended_at is None):
            candidate = Hold.from_assignment(assignment, last_order + 1)
            key = candidate.key
            same_key = [hold for hold in holds_by_order.values() if hold.key == key]
            existing = next((hold for hold in same_key if _are_versions_of_one_hold(hold, candidate)), None)
            if existing is None:
                if assignment.ended_at or all(hold.assignment.ended_at for hold in same_key):
                    holds_by_order[candidate.order] = candidate
                    last_order = candidate.order
            elif existing.assignment.ended_at is None:
                holds_by_order[existing.order] = _merge_published(existing, assignment)
        adopted = Ledger.from_holds(list(holds_by_order.values()))
        return replace(self, live=adopted.live, ended=adopted.ended, last_order=last_order)

    def begin(self, allocation: Allocation, pod: Pod, now: datetime, *, watch_caught_up: bool) -> "Ledger":
        """Begins a hold, unless the container has one of this resource, or had one until its pod ended."""
        if allocation.key in self.live:
            return self
        if self.has_come_back(pod, allocation.key, now):
            # The pod's own start time is that of its first run, which is on record already.
            return self._with_new_hold(allocation, pod, now, estimated=True)
        if allocation.key in self.ended.keys or pod.uid in self.retired:
            return self
        started_at = min(pod.started_at or now, now)
        estimated = pod.started_at is None and not watch_caught_up
        return self._with_new_hold(allocation, pod, started_at, estimated=estimated)

    def has_come_back(self, pod: Pod, key: AllocationKey, now: datetime) -> bool:
        """Tells whether a pod that had ended or was deleted is to run again, as after a restore of etcd.

        Its earlier hold may be forgotten by now. But the ledger then saw other holds end after this pod's start, and
        would have kept the pod's hold if it had been running all the time.
        """
        if pod.ended:
            return False
        if key in self.ended.keys or pod.uid in self.retired:
            return True
        if pod.started_at is None or self.forgotten_until is None:
            return False
        return pod.started_at < self.forgotten_until <= now  # A time in the future stems from a wrong clock.

    def follow_checkpoint(self, allocation: Allocation, pod: Pod, now: datetime, *, watch_caught_up: bool) -> "Ledger":
        """Brings the container's hold in line with an allocation from the kubelet's checkpoint.

        Only the checkpoint can overrule a live hold. That happens when a kubelet has lost its checkpoint and gives the
        container other devices.
        """
        hold = self.live.get(allocation.key)
        if hold is None:
            return self.begin(allocation, pod, now, watch_caught_up=watch_caught_up)
        if not hold.has_same_ids(allocation.ids):
            return self.reallocate(allocation, pod, now, estimated=not watch_caught_up)

        # The state file and the inventory keep fewer IDs than the checkpoint has, and a pod's status has no paths.
        device_paths = allocation.device_paths or hold.device_paths
        mount_paths = allocation.mount_paths or hold.mount_paths
        if (allocation.ids, device_paths, mount_paths) == (hold.kubelet_ids, hold.device_paths, hold.mount_paths):
            return self
        omitted = len(allocation.ids) + allocation.omitted - len(hold.assignment.devices)
        hold = hold.with_assignment(omitted=max(omitted, 0))
        hold = replace(hold, kubelet_ids=allocation.ids, device_paths=device_paths, mount_paths=mount_paths)
        return self.update([hold])

    def reallocate(self, allocation: Allocation, pod: Pod, now: datetime, *, estimated: bool) -> "Ledger":
        """Ends the container's live hold, and begins one for the devices that it has got instead."""
        ended = holds.close(self.live[allocation.key], now, outcomes.REALLOCATED, estimated=estimated)
        return self._with_ended_holds([ended])._with_new_hold(allocation, pod, now, estimated=estimated)

    def update(self, live_holds: Iterable[Hold]) -> "Ledger":
        """Replaces live holds with these versions of them."""
        changed = {hold.key: hold for hold in live_holds if self.live[hold.key] is not hold}
        return replace(self, live={**self.live, **changed}) if changed else self

    def with_corrected_holds(self, corrected: Sequence[Hold]) -> "Ledger":
        """Replaces live or ended holds with these versions of them. The history must record an ended one again."""
        ledger = self.update(hold for hold in corrected if hold.assignment.ended_at is None)
        ended_by_order = {hold.order: hold for hold in corrected if hold.assignment.ended_at}
        ended = []
        for hold in self.ended:
            version = ended_by_order.get(hold.order, hold)
            ended.append(hold if version is hold else replace(version, in_history=False))
        return ledger if tuple(ended) == self.ended else replace(ledger, ended=EndedHolds(ended))

    def with_clock_step(self, seconds: int) -> "Ledger":
        """Notes on each live hold that the node's clock was set forward by this much, or back if it is negative."""
        return self.update(hold.with_clock_step(seconds) for hold in self.live.values())

    def with_estimated_starts(self, after_order: int) -> "Ledger":
        """Marks the start of each hold with a higher `order` as an estimate, unless the history has the hold."""
        all_holds = []
        for hold in (*self.ended, *self.live.values()):
            is_in_doubt = hold.order > after_order and not hold.in_history
            all_holds.append(hold.with_assignment(start_estimated=True) if is_in_doubt else hold)
        marked = Ledger.from_holds(all_holds)
        return replace(self, live=marked.live, ended=marked.ended)

    def _with_new_hold(self, allocation: Allocation, pod: Pod, started_at: datetime, *, estimated: bool) -> "Ledger":
        hold = holds.begin(allocation, pod, self.last_order + 1, started_at, estimated=estimated)
        return replace(self, live={**self.live, hold.key: hold}, last_order=hold.order)

    # Ending holds

    def list_holds_to_end(self, pods: NodePods) -> list[Hold]:
        """Returns the live holds whose pod has ended or is gone.

        The checkpoint cannot tell, because the kubelet leaves finished pods in it.
        """
        if not pods.listed:
            return []
        finished = []
        for key, hold in self.live.items():
            pod = pods.by_uid.get(key.pod_uid)
            if pod is None or pod.ended:
                finished.append(hold)
        return finished

    def end_finished_holds(self, pods: NodePods, last_seen_pods: Mapping[str, Pod], now: datetime) -> "Ledger":
        """Ends the holds of `list_holds_to_end`. `last_seen_pods` includes the pods that have just been deleted."""
        ended = []
        for hold in self.list_holds_to_end(pods):
            pod = last_seen_pods.get(hold.assignment.pod_uid)
            ended.append(holds.end(hold, pod, now, watch_caught_up=pods.watch_caught_up))
        return self._with_ended_holds(ended) if ended else self

    def end_early(self, live_holds: Sequence[Hold], now: datetime) -> "Ledger":
        """Ends holds although their pods go on."""
        ended = [holds.close(hold, now, outcomes.UNKNOWN, estimated=True) for hold in live_holds]
        return self._with_ended_holds(ended) if ended else self

    def with_job_failures(self, reasons: Mapping[str, str]) -> "Ledger":
        """Corrects the ended holds of pods that a failed Job took with it. `reasons` is keyed by the pod's UID."""
        if not reasons:
            return self
        ended = []
        for hold in self.ended:
            reason = reasons.get(hold.assignment.pod_uid)
            ended.append(holds.with_job_failure(hold, reason) if reason else hold)
        return self if tuple(ended) == self.ended else replace(self, ended=EndedHolds(ended))

    def mark_recorded(self, written: Mapping[int, Assignment]) -> "Ledger":
        """Marks the holds that the history has. One that was corrected during that write is still to be recorded."""
        ended = []
        for hold in self.ended:
            is_recorded = written.get(hold.order) is hold.assignment
            ended.append(replace(hold, in_history=True) if is_recorded else hold)
        return replace(self, ended=EndedHolds(ended))

    def with_ended_hold(self, hold: Hold) -> "Ledger":
        """Adds a hold that was never live. Its `order` must be the next one."""
        return replace(self._with_ended_holds([hold]), last_order=hold.order)

    def _with_ended_holds(self, newly_ended: Sequence[Hold]) -> "Ledger":
        ended_keys = {hold.key for hold in newly_ended}
        live = {key: hold for key, hold in self.live.items() if key not in ended_keys}
        # Nobody needs the ended hold of a blocker pod, so it is forgotten at once.
        of_users = [hold for hold in newly_ended if not hold.is_blocker]
        retired = self.retired.union(hold.assignment.pod_uid for hold in newly_ended if hold.is_blocker)
        return replace(self, live=live, ended=_sort_by_end((*self.ended, *of_users)), retired=retired)

    # Forgetting holds

    def prune(self, pods: Mapping[str, Pod]) -> "Ledger":
        """Notes which pods are gone, and forgets the ended holds that neither the inventory nor the history needs."""
        ledger = self._mark_gone(self.ended.uids_of_existing_pods.difference(pods))
        ledger = ledger._forget(ledger.ended.unneeded)
        still_retired = frozenset(uid for uid in ledger.retired if uid in pods)
        return ledger if still_retired == ledger.retired else replace(ledger, retired=still_retired)

    def forget_deleted(self) -> "Ledger":
        """Forgets the recorded holds of deleted pods, once the inventory has been written without them."""
        return self._forget([hold for hold in self.ended if shown.is_past(hold)])

    def _mark_gone(self, pod_uids: frozenset[str]) -> "Ledger":
        if not pod_uids:
            return self
        ended = []
        for hold in self.ended:
            ended.append(replace(hold, pod_gone=True) if hold.assignment.pod_uid in pod_uids else hold)
        return replace(self, ended=EndedHolds(ended))

    def _forget(self, forgotten: Sequence[Hold]) -> "Ledger":
        if not forgotten:
            return self
        forgotten_orders = {hold.order for hold in forgotten}
        never_recorded = [hold for hold in forgotten if not hold.in_history]
        return replace(
            self,
            ended=EndedHolds(hold for hold in self.ended if hold.order not in forgotten_orders),
            retired=self.retired.union(hold.assignment.pod_uid for hold in forgotten),
            complete_since=_find_latest_end(forgotten, at_least=self.complete_since),
            lost_until=_find_latest_end(never_recorded, at_least=self.lost_until),
            forgotten_until=_find_latest_end(forgotten, at_least=self.forgotten_until),
        )


def _are_versions_of_one_hold(hold: Hold, other: Hold) -> bool:
    """Compares two holds of one container.

    A later hold can have the same IDs as an earlier one: if the pod has come back, or if another DRA driver has given
    those names to other devices.
    """
    earlier, later = sorted((hold.assignment, other.assignment), key=lambda assignment: assignment.started_at)
    if earlier.ended_at and earlier.ended_at < later.started_at:
        return False
    was_reallocated = earlier.outcome == outcomes.REALLOCATED.outcome
    if earlier.claim and was_reallocated and earlier.started_at < later.started_at:
        return False
    return hold.has_same_ids(other.kubelet_ids)


def _merge_published(live_hold: Hold, published: Assignment) -> Hold:
    """Takes the whole of a published assignment that has ended, and the start and the errors of one that has not."""
    if published.ended_at:
        return replace(live_hold, assignment=published)
    estimated = published.start_estimated or live_hold.clock_step_seconds != 0
    if live_hold.assignment.verified is None and published.verified is not None:
        live_hold = live_hold.with_assignment(verified=published.verified)
        if published.reason == DegradedReason.DEVICE_NOT_IN_CONTAINER:
            live_hold = live_hold.with_assignment(reason=published.reason, message=published.message)
    return live_hold.with_assignment(
        started_at=published.started_at,
        start_estimated=estimated,
        errors=merge_errors([published, live_hold.assignment]),
        health_changes=max(published.health_changes, live_hold.assignment.health_changes, key=len),
        disturbances=merge_disturbances([published, live_hold.assignment]),
    )


def _sort_by_end(ended: Iterable[Hold]) -> EndedHolds:
    return EndedHolds(sorted(ended, key=lambda hold: (hold.assignment.ended_at, hold.order)))


def _find_latest_end(ended: Iterable[Hold], *, at_least: datetime | None) -> datetime | None:
    times = [hold.assignment.ended_at for hold in ended if hold.assignment.ended_at]
    if at_least:
        times.append(at_least)
    return max(times, default=None)
