"""From the claims on devledger's own devices to allocations. A claim names a device, and its offer the resource."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from devledger.kubelet.allocation import Allocation
from devledger.kubelet.claim import Claim, ClaimUse
from devledger.ledger.holds import KubeletKey
from devledger.ledger.observations import Observations
from devledger.ledger.offers import Offers


@dataclass(frozen=True)
class Claimed:
    """Beside the holds."""

    kept: frozenset[KubeletKey] = frozenset()
    """What a container may still have or is about to get: it keeps its name and its way of serving."""
    outliving: frozenset[KubeletKey] = frozenset()
    """What the claims of ended pods have not given back."""
    stranded: tuple[ClaimUse, ...] = ()
    """Those that name a device which is not on offer. It may have only just given way, and then comes back."""


def is_served(claim: Claim, offers: Offers) -> bool:
    return all(share.device in offers.by_name for share in claim.shares)


def allocations(use: ClaimUse, offers: Offers) -> Iterator[Allocation]:
    held: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for share in use.claim.shares:
        for container in {container for container, only in use.users if only in (None, share.request)} or [""]:
            held[container, offers.by_name[share.device].resource.name][use.claim.kubelet_id(share)] = share.memory_mib
    for (container, resource), memory in sorted(held.items()):
        divided = {each: mib for each, mib in memory.items() if mib}
        yield Allocation(use.pod_uid, container, resource, tuple(sorted(memory)), use.claim.name, memory_mib=divided)


def live_uses(seen: Observations) -> list[ClaimUse]:
    return [use for use in seen.uses if (pod := seen.pods.by_uid.get(use.pod_uid)) and not pod.ended]


def claimed(seen: Observations, offers: Offers) -> Claimed:
    if not seen.uses and not seen.driver.prepared:
        return Claimed()
    known = {offer.ids[0]: offer for offer, _ in offers.withdrawn if offer.via_dra} | offers.by_name

    def keys(claims: list[Claim]) -> frozenset[KubeletKey]:
        names = (share.device for claim in claims for share in claim.shares)
        return frozenset((known[name].resource.name, name) for name in names if name in known)

    live = live_uses(seen)
    return Claimed(
        kept=keys([*seen.driver.prepared.values(), *(use.claim for use in live)]),
        outliving=keys([use.claim for use in seen.uses if use.outlives_pod]),
        stranded=tuple(use for use in live if not is_served(use.claim, offers)),
    )
