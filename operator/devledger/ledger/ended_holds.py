"""`EndedHolds`: the ended holds of a ledger, with what is derived from them.

A busy node remembers hundreds of ended holds, and most steps change none of them. Such a step passes the same object on
to the next ledger, so its cached properties are computed only when a hold ends, is recorded or is forgotten.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

from devledger.api import limits
from devledger.api.status import Assignment
from devledger.kubelet.allocation import AllocationKey
from devledger.ledger import shown
from devledger.ledger.holds import Hold


class EndedHolds(tuple[Hold, ...]):
    """Ended holds, oldest first."""

    @cached_property
    def keys(self) -> frozenset[AllocationKey]:
        return frozenset(hold.key for hold in self)

    @cached_property
    def claimed(self) -> frozenset[tuple[str, str]]:
        """The pod's UID and the resource of each hold through a claim."""
        return frozenset((key.pod_uid, key.resource) for key in self.keys if key.claim)

    @cached_property
    def uids_of_existing_pods(self) -> frozenset[str]:
        """The UIDs of the pods that are not yet known to be gone."""
        return frozenset(hold.assignment.pod_uid for hold in self if not hold.pod_gone)

    @cached_property
    def unrecorded(self) -> Sequence[Hold]:
        """The holds that the history has yet to get, oldest first."""
        return [hold for hold in self if not hold.in_history]

    @cached_property
    def unneeded(self) -> Sequence[Hold]:
        """The holds that the inventory has no room for, and that are not kept for the history either."""
        needed_orders = {hold.order for hold in self._newest}
        needed_orders.update(hold.order for hold in self.unrecorded[-limits.UNRECORDED_HOLDS :])
        return [hold for hold in self if hold.order not in needed_orders]

    @cached_property
    def shown_assignments(self) -> Sequence[Assignment]:
        """The assignments that the inventory shows."""
        return [hold.assignment for hold in self._newest if hold.has_devices and not shown.is_past(hold)]

    @cached_property
    def last_run_failed(self) -> Mapping[str, Sequence[str]]:
        """By resource, the IDs of the devices whose last run failed, the oldest failure first."""
        failed_pod_uids = {hold.assignment.pod_uid for hold in self if hold.assignment.failed}
        failed_ids_by_resource: dict[str, dict[str, None]] = {}  # The inner dict is an ordered set.
        for hold in self:
            failed_ids = failed_ids_by_resource.setdefault(hold.assignment.resource, {})
            for device_id in hold.assignment.replicas:
                failed_ids.pop(device_id, None)
                if hold.assignment.pod_uid in failed_pod_uids:
                    failed_ids[device_id] = None
        return {resource: list(failed_ids) for resource, failed_ids in failed_ids_by_resource.items()}

    @cached_property
    def _newest(self) -> Sequence[Hold]:
        return shown.select_newest_ended(self)
