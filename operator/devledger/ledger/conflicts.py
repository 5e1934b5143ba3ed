"""Compares the live holds with each other.

Two things can be wrong between holds: the kubelet has given one ID to two pods, or two pods share a device although
one of them asked to have it alone. Both count only if the pods really run at the same time, which `overlap` decides.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property

from devledger.api.core import Pod
from devledger.api.reasons import DegradedReason
from devledger.api.status import PinVerdict
from devledger.kubelet.allocation import AllocationKey
from devledger.ledger.findings import choose_breach_reason, with_findings
from devledger.ledger.holds import Finding, Hold, KubeletKey, ResolvedId
from devledger.ledger.offers import DeviceKey

# The kubelet hands a device on as soon as its holder has stopped, which may be before the API server shows that.
_HANDOVER_GRACE = timedelta(seconds=15)


def make_double_allocation_finding(held: ResolvedId) -> Finding:
    """Returns the finding for a kubelet ID that another pod has too."""
    return DegradedReason.DOUBLE_ALLOCATED, f"the kubelet has given {held.device.row.id} to another pod as well"


@dataclass(frozen=True)
class Conflicts:
    """The live holds of one snapshot. The indexes over them are built only when they are needed."""

    holds: Sequence[Hold] = ()
    still_allocated: Collection[AllocationKey] = ()
    """The allocations in the kubelet's checkpoint now. It drops those of a stopped pod before it hands anything on."""
    pods: Mapping[str, Pod] = field(default_factory=dict)
    now: datetime | None = None
    """None while the pods may be stale, since the end of a holder could then have been missed."""

    @property
    def has_contested_ids(self) -> bool:
        return bool(self._holds_by_contested_id)

    def list_rivals(self, hold: Hold) -> Iterator[tuple[ResolvedId, Hold]]:
        """Yields each of the hold's kubelet IDs that another pod or claim has too, with that other hold."""
        if not self._holds_by_contested_id:
            return
        for held in hold.resolved:
            for other in self._holds_by_contested_id.get((hold.assignment.resource, held.kubelet_id), ()):
                if other.recipient != hold.recipient:
                    yield held, other

    def are_concurrent(self, first: Hold, second: Hold) -> bool:
        """Tells whether both holds are surely in effect. If not, one pod may just be taking over from the other."""
        pods = [self.pods.get(hold.assignment.pod_uid) for hold in (first, second)]
        if any(pod and pod.ended for pod in pods):
            return False
        if first.key in self.still_allocated and second.key in self.still_allocated:
            return True
        if self.now is None or any(pod is None or pod.deleted_at for pod in pods):
            return False
        later_start = max(first.assignment.started_at, second.assignment.started_at)
        return self.now - later_start > _HANDOVER_GRACE

    def apply_findings(self, hold: Hold, served: Collection[str], further_findings: Iterable[Finding] = ()) -> Hold:
        """Returns the hold with all of its findings: its own, those that concern other pods, and `further_findings`.

        `served` has the names of the resources that devledger serves.
        """
        double_allocations = [
            make_double_allocation_finding(held)
            for held, other in self.list_rivals(hold)
            if self.are_concurrent(hold, other)
        ]
        double_allocations += self._list_devices_under_two_names(hold)
        hold = self._check_exclusive_use(hold, served=hold.assignment.resource in served)
        return with_findings(hold, [*double_allocations, *further_findings])

    def _list_devices_under_two_names(self, hold: Hold) -> Iterator[Finding]:
        """Another DRA driver has renamed a held device, and the scheduler has allocated the new name as well."""
        if hold.via_dra or not hold.assignment.claim:
            return
        name_by_device = {held.device.key: held.kubelet_id for held in hold.resolved if not held.unknown}
        for other in self.holds:
            for held in other.resolved:
                own_name = name_by_device.get(held.device.key, held.kubelet_id)
                if (
                    own_name != held.kubelet_id
                    and other.recipient != hold.recipient
                    and self.are_concurrent(hold, other)
                ):
                    message = f"another pod has {held.device.row.id} as well, under the name {held.kubelet_id}"
                    yield DegradedReason.DOUBLE_ALLOCATED, message

    def _check_exclusive_use(self, hold: Hold, *, served: bool) -> Hold:
        """Returns the hold with a breach if it is at fault for sharing a device that a pod wants alone."""
        assignment = hold.assignment
        pod = self.pods.get(assignment.pod_uid)
        if not self._has_exclusive_hold or hold.breach or pod is None:
            return hold
        for held in hold.resolved:
            device_id = held.device.row.id
            for other in self._holds_by_device.get((assignment.resource, device_id), ()):
                if _is_at_fault_for_sharing(hold, other, served=served) and self.are_concurrent(hold, other):
                    reason = choose_breach_reason(hold, pod, served=served)
                    message = f"{device_id} has another holder, and is not to be shared"
                    verdict = PinVerdict.VIOLATED if assignment.exclusive else assignment.pin
                    return replace(hold.with_assignment(pin=verdict), breach=(reason, message))
        return hold

    def _list_comparable_ids(self) -> Iterator[tuple[Hold, ResolvedId]]:
        """Leaves out the holds of other DRA drivers, which may give one device to several claims under one ID."""
        for hold in self.holds:
            if hold.assignment.borrowed:
                continue  # It repeats the IDs of a reservation pod on purpose.
            if hold.via_dra or not hold.assignment.claim:
                for held in hold.resolved:
                    yield hold, held

    @cached_property
    def _holds_by_device(self) -> Mapping[DeviceKey, list[Hold]]:
        holds: dict[DeviceKey, list[Hold]] = defaultdict(list)
        for hold, held in self._list_comparable_ids():
            if not held.unknown:
                holds[hold.assignment.resource, held.device.row.id].append(hold)
        return holds

    @cached_property
    def _holds_by_contested_id(self) -> Mapping[KubeletKey, list[Hold]]:
        holds_by_id = defaultdict(list)
        for hold, held in self._list_comparable_ids():
            holds_by_id[hold.assignment.resource, held.kubelet_id].append(hold)
        contested = {}
        for key, holds in holds_by_id.items():
            recipients = {hold.recipient for hold in holds}
            if len(recipients) > 1:
                contested[key] = holds
        return contested

    @cached_property
    def _has_exclusive_hold(self) -> bool:
        return any(hold.assignment.exclusive for hold in self.holds)


def _is_at_fault_for_sharing(hold: Hold, other: Hold, *, served: bool) -> bool:
    """Tells whether `hold` gets the breach for having the same device as `other`.

    Where devledger serves the device it can refuse the later pod, so that one is at fault. Elsewhere it can only report
    that the pin of the exclusive pod is violated.
    """
    if other.assignment.pod_uid == hold.assignment.pod_uid or other.recipient == hold.recipient:
        return False
    if not served:
        return hold.assignment.exclusive
    return other.order < hold.order and (hold.assignment.exclusive or other.assignment.exclusive)
