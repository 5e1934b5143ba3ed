"""Turns the DRA claims on devledger's own devices into allocations.

A claim names only devices. The offer of each device tells which resource it belongs to.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from devledger.devices import dra
from devledger.kubelet.allocation import Allocation
from devledger.kubelet.claim import Claim, ClaimUse
from devledger.ledger.holds import KubeletKey
from devledger.ledger.observations import Observations
from devledger.ledger.offers import Offer, Offers


@dataclass(frozen=True)
class ClaimedDevices:
    """Devices that DRA claims keep, whether or not a live hold covers them."""

    active_ids: frozenset[KubeletKey] = frozenset()
    """Devices that a container may still have or is about to get. They keep their name and stay served through DRA."""
    ids_kept_by_ended_pods: frozenset[KubeletKey] = frozenset()
    """Devices that the claims of ended pods have not given back."""
    unserved_uses: tuple[ClaimUse, ...] = ()
    """Claims of live pods that name a device which is not on offer. If it was only just withdrawn, it comes back."""


def is_served(claim: Claim, offers: Offers) -> bool:
    """Tells whether every device of the claim is on offer."""
    return all(share.device in offers.by_name for share in claim.shares)


def list_claim_allocations(use: ClaimUse, offers: Offers, *, admin: bool = False) -> Iterator[Allocation]:
    """Yields one allocation for each container and resource. The claim must be served.

    They have the devices that the claim holds or, with `admin`, those to which it has admin access.
    """
    memory_by_holder: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    large_shares: dict[str, float] = {}
    for share in use.claim.shares:
        if share.admin != admin:
            continue
        offer = offers.by_name[share.device]
        resource = offer.resource.name
        if offer.device.row.replicas and share.part > dra.replica_share(offer.device.row.replicas):
            large_shares[use.claim.kubelet_id(share)] = share.part / dra.FULL_SHARE
        containers = {container for container, request in use.users if request in (None, share.request)}
        if not containers:
            containers = {""}  # The pod holds the device although none of its containers uses it.
        for container in containers:
            memory_by_holder[container, resource][use.claim.kubelet_id(share)] = share.memory_mib

    for (container, resource), memory_by_id in sorted(memory_by_holder.items()):
        kubelet_ids = tuple(sorted(memory_by_id))
        memory_shares = {kubelet_id: mib for kubelet_id, mib in memory_by_id.items() if mib}
        yield Allocation(
            use.pod_uid, container, resource, kubelet_ids, use.claim.name, memory_mib=memory_shares, shares=large_shares
        )


def list_live_uses(seen: Observations) -> list[ClaimUse]:
    """Returns the uses of claims by pods that exist and have not ended."""
    uses = []
    for use in seen.uses:
        pod = seen.pods.by_uid.get(use.pod_uid)
        if pod and not pod.ended:
            uses.append(use)
    return uses


def find_claimed_devices(seen: Observations, offers: Offers) -> ClaimedDevices:
    if not seen.uses and not seen.driver.prepared:
        return ClaimedDevices()
    offers_by_name = {offer.ids[0]: offer for offer, _until in offers.withdrawn if offer.via_dra}
    offers_by_name.update(offers.by_name)

    uses = list_live_uses(seen)
    active_claims = list(seen.driver.prepared.values()) + [use.claim for use in uses]
    claims_of_ended_pods = [use.claim for use in seen.uses if use.outlives_pod]
    return ClaimedDevices(
        active_ids=_collect_keys(active_claims, offers_by_name),
        ids_kept_by_ended_pods=_collect_keys(claims_of_ended_pods, offers_by_name),
        unserved_uses=tuple(use for use in uses if not is_served(use.claim, offers)),
    )


def _collect_keys(claims: Iterable[Claim], offers_by_name: Mapping[str, Offer]) -> frozenset[KubeletKey]:
    keys = set()
    for claim in claims:
        for share in claim.shares:
            if offer := offers_by_name.get(share.device):
                keys.add((offer.resource.name, share.device))
    return frozenset(keys)
