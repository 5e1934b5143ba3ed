"""Keeps two pods from having one device through two resources.

Two offers are *twins* if they lead to the same hardware, which their rows say in `sameAs`. The kubelet and the
scheduler count each resource by itself, so neither knows that. Two measures make up for it:

- While a pod holds an offer, its twins are withheld.
- That takes a moment, in which another pod may be given a twin. That pod's container waits until the first pod ends.

Pods may hold twins together only if both are shared, and neither pod has asked to have its device alone.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from devledger.api.reasons import DegradedReason
from devledger.kubelet.claim import Claim
from devledger.ledger import claims
from devledger.ledger.holds import Finding, Hold
from devledger.ledger.observations import Observations
from devledger.ledger.offers import DeviceKey, Offer, Offers


class Obstacle(NamedTuple):
    """Another pod's hold on a twin, for whose end a hold has to wait."""

    offer: Offer
    twin: Offer
    rival: Hold

    @property
    def finding(self) -> Finding:
        cause = f"another pod has {self.offer.device.row.id} as {self.twin.device.row.id} of {self.twin.resource.name}"
        return DegradedReason.DEVICE_FULL, f"{cause}; this pod can start when that one ends, or replace it"


@dataclass(frozen=True)
class Twins:
    """The offers and the live holds of one snapshot. On a node without twins, nothing more is computed."""

    offers: Offers
    holds: Collection[Hold]
    seen: Observations

    def withhold(self) -> Offers:
        """Returns the offers with the twins of every held device withheld."""
        if not self.offers.held or not self._twins_by_device:
            return self.offers
        current = []
        by_id = dict(self.offers.by_id)
        for offer in self.offers.current:
            if not self._is_taken_through_twin(offer):
                current.append(offer)
                continue
            # The scheduler subtracts a device plugin's held IDs from the listed ones, so those must stay listed.
            held_count = 0 if offer.via_dra else self._count_held_ids(offer)
            limited = offer.limit_to(min(held_count, offer.listable_count))
            current.append(limited)
            by_id.update(limited.by_id)
        return replace(self.offers, current=current, by_id=by_id)

    def list_obstacles(self, hold: Hold) -> Iterator[Obstacle]:
        """Yields the holds of other pods that have a twin of one of this hold's devices, and that go first."""
        if not self._twins_by_device:
            return
        for offer in self._list_held_offers(hold):
            for twin in self._twins_by_device.get(offer.device.key, {}).values():
                for rival in self._holds_by_device.get(twin.device.key, ()):
                    if rival.assignment.pod_uid == hold.assignment.pod_uid or rival.recipient == hold.recipient:
                        continue
                    wanted_alone = hold.assignment.exclusive or rival.assignment.exclusive
                    if (wanted_alone or not _are_both_shared(offer, twin)) and self._goes_first(rival, hold):
                        yield Obstacle(offer, twin, rival)

    def find_device_awaiting_unprepare(self, hold: Hold) -> str | None:
        """Returns the ID of a device of the hold whose twin is still prepared for a claim that has no live pod.

        The container of a pod that was deleted by force runs on until the kubelet unprepares its claim.
        """
        if not self._twins_by_device:
            return None
        live_uids = {claim.uid for claim in self._live_claims.values()}
        leftover_claims = [claim for claim in self.seen.driver.prepared.values() if claim.uid not in live_uids]
        taken_names = _collect_taken_names(leftover_claims)
        for offer in self._list_held_offers(hold):
            for twin in self._twins_by_device.get(offer.device.key, {}).values():
                if twin.via_dra and twin.ids[0] in taken_names and not _are_both_shared(offer, twin):
                    return offer.device.row.id
        return None

    def _is_taken_through_twin(self, offer: Offer) -> bool:
        for twin in self._twins_by_device.get(offer.device.key, {}).values():
            if not self._is_in_use(twin):
                continue
            wanted_alone = any(hold.assignment.exclusive for hold in self._holds_by_device.get(twin.device.key, ()))
            if wanted_alone or not _are_both_shared(offer, twin):
                return True
        return False

    def _is_in_use(self, offer: Offer) -> bool:
        if offer.via_dra:
            return offer.ids[0] in self._names_taken_by_claims
        return self._count_held_ids(offer) > 0

    def _count_held_ids(self, offer: Offer) -> int:
        return sum(key in self.offers.held for key in offer.by_id)

    def _goes_first(self, rival: Hold, hold: Hold) -> bool:
        """The earlier hold goes first, unless only the later one has started. A lost state file reorders the holds."""
        rival_has_started = self._has_started(rival)
        if rival_has_started != self._has_started(hold):
            return rival_has_started
        return rival.order < hold.order

    def _has_started(self, hold: Hold) -> bool:
        """A prepared claim counts as started, because the kubelet does not ask about it again."""
        claim = self._get_claim(hold)
        if claim and self.seen.driver.prepared.get(claim.uid) == claim:
            return True
        pod = self.seen.pods.by_uid.get(hold.assignment.pod_uid)
        if pod is None:
            return False
        return any(status.container_id for status in pod.all_statuses if status.name == hold.assignment.container)

    def _list_held_offers(self, hold: Hold) -> list[Offer]:
        """Returns one offer for each device that the hold takes. Admin access takes none."""
        claim = self._get_claim(hold)
        offer_by_device = {}
        for kubelet_id in hold.kubelet_ids:
            offer = self.offers.by_id.get(hold.get_offer_key(kubelet_id))
            if offer and (claim is None or offer.ids[0] in _collect_taken_names([claim])):
                offer_by_device[offer.device.key] = offer
        return list(offer_by_device.values())

    def _get_claim(self, hold: Hold) -> Claim | None:
        return self._live_claims.get((hold.assignment.pod_uid, hold.assignment.claim))

    @cached_property
    def _live_claims(self) -> Mapping[tuple[str, str | None], Claim]:
        """The claims of live pods, by the pod's UID and the claim's name."""
        return {(use.pod_uid, use.claim.name): use.claim for use in claims.list_live_uses(self.seen)}

    @cached_property
    def _names_taken_by_claims(self) -> set[str]:
        return _collect_taken_names([*self._live_claims.values(), *self.seen.driver.prepared.values()])

    @cached_property
    def _holds_by_device(self) -> Mapping[DeviceKey, Sequence[Hold]]:
        holds_by_device = defaultdict(list)
        for hold in self.holds:
            for offer in self._list_held_offers(hold):
                holds_by_device[offer.device.key].append(hold)
        return holds_by_device

    @cached_property
    def _twins_by_device(self) -> Mapping[DeviceKey, Mapping[DeviceKey, Offer]]:
        """It is enough that one row names the other, as that of a device which is held under an earlier spec does."""
        offers_with_aliases = [offer for offer in self.offers.current if offer.device.row.same_as]
        if not offers_with_aliases:
            return {}
        offer_by_alias = {f"{offer.resource.name}={offer.device.row.id}": offer for offer in self.offers.current}
        twins: dict[DeviceKey, dict[DeviceKey, Offer]] = defaultdict(dict)
        for offer in offers_with_aliases:
            for alias in offer.device.row.same_as:
                if twin := offer_by_alias.get(alias):
                    twins[offer.device.key][twin.device.key] = twin
                    twins[twin.device.key][offer.device.key] = offer
        return twins


def _are_both_shared(first: Offer, second: Offer) -> bool:
    return first.max_holders > 1 and second.max_holders > 1


def _collect_taken_names(allocated_claims: Iterable[Claim]) -> set[str]:
    """Returns the names of the devices that the claims have, other than for admin access."""
    names: set[str] = set()
    for claim in allocated_claims:
        names.update(share.device for share in claim.shares if not share.admin)
    return names
