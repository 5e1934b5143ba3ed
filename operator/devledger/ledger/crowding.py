"""Whether a claim has room on its devices beside those that are prepared. Pure."""

from collections.abc import Iterable, Sequence

from devledger.api.reasons import DegradedReason
from devledger.devices import dra
from devledger.kubelet.claim import Claim, Share
from devledger.ledger import claims
from devledger.ledger.holds import Finding
from devledger.ledger.observations import Observations
from devledger.ledger.offers import Offer, Offers


def _fit(shares: Sequence[Share], offer: Offer) -> bool:
    return len(shares) < 2 or (
        all(share.id for share in shares)
        and sum(share.part for share in shares) <= dra.FULL_SHARE
        and sum(share.memory_mib for share in shares) <= (offer.memory_mib or 0)
    )


def crowded(claim: Claim, beside: Iterable[Claim], offers: Offers) -> str | None:
    """The ID of a device that has no room for the claim."""
    others = (each for each in beside if each.uid != claim.uid)
    every = [share for each in (*others, claim) for share in each.shares if not share.admin]
    for name in (share.device for share in claim.shares if not share.admin):
        if not _fit([share for share in every if share.device == name], offer := offers.by_name[name]):
            return offer.device.row.id
    return None


def overfilling(seen: Observations, offers: Offers) -> dict[tuple[str, str], Finding]:
    """By pod UID and claim name, those that wait for holders who are not about to leave.

    The scheduler can miss a claim that it has just written, and knows nothing of terms that changed under one.
    """
    prepared, pods, live = seen.driver.prepared, seen.pods.by_uid, claims.live_uses(seen)
    due = [use for use in live if pods[use.pod_uid].phase == "Pending" and prepared.get(use.claim.uid) != use.claim]
    if not due:
        return {}
    in_use = {use.claim.uid for use in live if not pods[use.pod_uid].deleted_at}
    staying = [claim for claim in prepared.values() if claim.uid in in_use]
    advice = "it starts when one of the holders ends, or replace it"
    return {
        (use.pod_uid, use.claim.name): (DegradedReason.DEVICE_FULL, f"{full} has no room left for this pod; {advice}")
        for use in due
        if claims.is_served(use.claim, offers) and (full := crowded(use.claim, staying, offers))
    }
