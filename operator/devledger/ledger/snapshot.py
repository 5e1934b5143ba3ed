"""`NodeSnapshot`: all that the agent knows of its node at one instant.

The device plugin, the DRA driver, the status, the metrics and the state file read only this, so they always agree.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from devledger.api.core import Pod
from devledger.api.status import Reservation
from devledger.devices.device import HostDevice
from devledger.kubelet.allocation import AllocationKey, Listing
from devledger.ledger.activity.accounts import Accounts
from devledger.ledger.arrivals import Arrivals
from devledger.ledger.conflicts import Conflicts
from devledger.ledger.device_errors.journal import ErrorJournal
from devledger.ledger.device_index import DeviceIndex
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Observations, Questions
from devledger.ledger.offers import DeviceKey
from devledger.ledger.pool import PoolEntry
from devledger.ledger.slice_names import SliceNames
from devledger.ledger.strangers.tracker import Strangers


@dataclass(frozen=True)
class NodeSnapshot:
    seen: Observations
    """The observations that it was made from."""
    ledger: Ledger = field(default_factory=Ledger)
    arrivals: Arrivals = field(default_factory=Arrivals)
    index: DeviceIndex = field(default_factory=DeviceIndex)
    slice_names: SliceNames = field(default_factory=dict)
    errors: ErrorJournal = field(default_factory=ErrorJournal)
    activity: Accounts = field(default_factory=Accounts)
    strangers: Strangers = field(default_factory=Strangers)
    conflicts: Conflicts = field(default_factory=Conflicts)
    listings: Mapping[str, Sequence[Listing]] = field(default_factory=dict)
    """What the kubelet is to see of each resource that is served as a device plugin."""
    alias_listings: Mapping[str, Sequence[Listing]] = field(default_factory=dict)
    """The same for the alias of each device under test. See retests.py."""
    pool: Sequence[PoolEntry] = ()
    """What the scheduler is to see of the resources that are served through DRA."""
    questions: Questions = field(default_factory=Questions)
    """The snapshot is valid only if `seen.answers` covers these. Otherwise answer them, and repeat the step."""

    @property
    def settling(self) -> bool:
        """Whether it may change within a few seconds although nothing new is observed."""
        if self.arrivals.in_flight_ids or self.arrivals.claimed.unserved_uses:
            return True
        if self.activity.awaits_first_reading or self.strangers.adopted_at is not None:
            return True
        return self.conflicts.has_contested_ids or self.index.settling

    def is_due(self, seen: Observations) -> bool:
        """Tells whether a step with these observations could change anything.

        Missing devices and faults expire with time.
        """
        return seen != self.seen or self.settling or bool(self.index.missing or self.errors.faults)

    def is_due_only_for_reading(self, seen: Observations) -> bool:
        """Tells whether a new reading of the devices' use is all that a step would have to consider."""
        if seen.device_use is self.seen.device_use:
            return False
        return not self.is_due(replace(seen, device_use=self.seen.device_use))

    def differs_only_in_readings(self, earlier: "NodeSnapshot") -> bool:
        """Tells whether nothing has happened since `earlier` but readings that changed no hold and no stranger."""
        if self.strangers.listed != earlier.strangers.listed:
            return False
        seen = replace(self.seen, device_use=earlier.seen.device_use)
        return replace(self, seen=seen, activity=earlier.activity, strangers=earlier.strangers) == earlier

    def list_known_devices(self) -> list[HostDevice]:
        """Returns every device that it knows of, including those without a row."""
        devices = list(self.seen.survey.devices)
        devices.extend(entry.device for entry in self.index.list_devices_of_others())
        devices.extend(offer.device for offer in self.index.offers.current)
        return devices

    def list_unallocated_requests(self, pod: Pod) -> Iterator[tuple[str, str]]:
        """Yields the container and resource of each of the pod's requests to a device plugin that has no hold yet."""
        for container, resource, _count in pod.requests():
            has_plugin = resource in self.seen.kubelet.registered or resource in self.index.offers.via_plugin
            if has_plugin and not self._has_hold(pod.uid, container, resource):
                yield container, resource

    def list_pods_awaiting(self, resource: str) -> list[Pod]:
        """Returns the pods that have yet to get devices of this resource."""
        pods = []
        for pod in self.seen.pods.live():
            if any(requested == resource for _container, requested in self.list_unallocated_requests(pod)):
                pods.append(pod)
        return pods

    def list_due_reservations(self) -> list[Reservation]:
        """Returns the reservations whose pods have not got their devices yet."""
        reservations = []
        for reservation in self.seen.reservations:
            if not self._has_hold(reservation.pod_uid, reservation.container, reservation.resource):
                reservations.append(reservation)
        return reservations

    def list_kept_devices(self) -> list[tuple[DeviceKey, str]]:
        """Returns each replica that other pods are to stay off for a workload, with the UID of the pod that had it.

        A shared device is left out while that pod runs, because other pods are welcome to the rest of it.
        """
        if not self.seen.kept:
            return []
        shared = {offer.device.key for offer in self.index.offers.current if offer.max_holders > 1}
        holder_uids = {hold.assignment.pod_uid for hold in self.ledger.live.values()}
        kept_devices: list[tuple[DeviceKey, str]] = []
        for keep in self.seen.kept:
            is_being_replaced = keep.until is not None or keep.pod_uid not in holder_uids
            for device_id in keep.ids:
                if is_being_replaced or (keep.resource, device_id) not in shared:
                    kept_devices.append(((keep.resource, device_id), keep.pod_uid))
        return kept_devices

    def _has_hold(self, pod_uid: str, container: str, resource: str) -> bool:
        if AllocationKey(pod_uid, container, resource, claim=None) in self.ledger.keys:
            return True
        # A pod's claims are allocated all at once, so the container does not matter for them.
        return (pod_uid, resource) in self.ledger.claimed
