"""Judges the live holds against each other."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property

from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.api.status import PinVerdict
from devledger.kubelet.allocation import AllocationKey
from devledger.ledger.findings import broken_pin, with_findings
from devledger.ledger.holds import Finding, Hold, KubeletKey, Resolved

# The kubelet hands a device on as soon as its holder has stopped, which may be before the API server shows that.
HANDOVER = timedelta(seconds=15)


def given_twice(held: Resolved) -> Finding:
    return DegradedReason.DOUBLE_ALLOCATED, f"the kubelet has given {held.device.row.id} to another pod as well"


@dataclass(frozen=True)
class Conflicts:
    holds: Sequence[Hold] = ()
    on_record: Collection[AllocationKey] = ()
    """Those that the kubelet's checkpoint has now. It drops a stopped pod's before it hands anything on."""
    pods: Mapping[str, Pod] = field(default_factory=dict)
    now: datetime | None = None
    """None while the pods may be stale, so that a holder's end could have been missed."""

    def _unshared(self) -> Iterator[tuple[Hold, Resolved]]:
        """Another DRA driver may give one device to several claims, under one ID."""
        judged = (hold for hold in self.holds if hold.via_dra or not hold.assignment.claim)
        return ((hold, held) for hold in judged for held in hold.resolved)

    @cached_property
    def _by_device(self) -> Mapping[tuple[str, str], list[Hold]]:
        holders = defaultdict(list)
        for hold, held in self._unshared():
            if not held.unknown:
                holders[hold.assignment.resource, held.device.row.id].append(hold)
        return holders

    @cached_property
    def _contested(self) -> Mapping[KubeletKey, list[Hold]]:
        holders = defaultdict(list)
        for hold, held in self._unshared():
            holders[hold.assignment.resource, held.kubelet_id].append(hold)
        return {key: holds for key, holds in holders.items() if len({hold.taker for hold in holds}) > 1}

    @cached_property
    def _any_exclusive(self) -> bool:
        return any(hold.assignment.exclusive for hold in self.holds)

    @property
    def any_rivals(self) -> bool:
        return bool(self._contested)

    def rivals(self, hold: Hold) -> Iterator[tuple[Resolved, Hold]]:
        """Holds of other pods on the very same kubelet IDs."""
        for held in hold.resolved if self._contested else ():
            for other in self._contested.get((hold.assignment.resource, held.kubelet_id), ()):
                if other.taker != hold.taker:
                    yield held, other

    def overlap(self, one: Hold, other: Hold) -> bool:
        pods = [self.pods.get(hold.assignment.pod_uid) for hold in (one, other)]
        if any(pod and pod.ended for pod in pods):
            return False
        if one.key in self.on_record and other.key in self.on_record:
            return True
        if self.now is None or any(pod is None or pod.deleted_at for pod in pods):
            return False
        return self.now - max(one.assignment.started_at, other.assignment.started_at) > HANDOVER

    def concluded(self, hold: Hold, served: Collection[str], more: Iterable[Finding] = ()) -> Hold:
        """With every finding, its own and those that concern other pods. `served` are devledger's resources."""
        doubles = [given_twice(held) for held, other in self.rivals(hold) if self.overlap(hold, other)]
        return with_findings(self._with_exclusion(hold, served=hold.assignment.resource in served), [*doubles, *more])

    def _with_exclusion(self, hold: Hold, *, served: bool) -> Hold:
        """Of two pods that share against the wish of either, the later is in the wrong where it can be refused."""
        pod, assignment = self.pods.get(hold.assignment.pod_uid), hold.assignment
        if not self._any_exclusive or hold.breach or pod is None:
            return hold
        for device in (held.device.row.id for held in hold.resolved):
            for other in self._by_device.get((assignment.resource, device), ()):
                at_fault = other.order < hold.order if served else assignment.exclusive
                wished = assignment.exclusive or other.assignment.exclusive
                apart = other.assignment.pod_uid != pod.uid and other.taker != hold.taker
                if apart and at_fault and wished and self.overlap(hold, other):
                    breach = (
                        broken_pin(hold, pod, served=served),
                        f"{device} has another holder, and is not to be shared",
                    )
                    verdict = PinVerdict.VIOLATED if assignment.exclusive else assignment.pin
                    return replace(hold.with_assignment(pin=verdict), breach=breach)
        return hold
