"""Checks whether a DRA claim has room on its devices beside the claims that are already prepared.

The scheduler normally sees to that. But it can miss a claim that it has only just written, and it does not know when a
device's way of sharing has changed under a claim.
"""

from collections.abc import Iterable, Sequence

from devledger.api.reasons import DegradedReason
from devledger.devices import dra
from devledger.kubelet.claim import Claim, Share
from devledger.ledger import claims
from devledger.ledger.holds import Finding
from devledger.ledger.observations import Observations
from devledger.ledger.offers import Offer, Offers


def find_device_without_room(claim: Claim, beside: Iterable[Claim], offers: Offers) -> str | None:
    """Returns the ID of a device that has no room for the claim, if there is one. Admin access takes no room."""
    own_shares = [share for share in claim.shares if not share.admin]
    all_shares = list(own_shares)
    for other in beside:
        if other.uid != claim.uid:
            all_shares.extend(share for share in other.shares if not share.admin)

    for own_share in own_shares:
        offer = offers.by_name[own_share.device]
        shares_of_device = [share for share in all_shares if share.device == own_share.device]
        if not _can_hold_all(offer, shares_of_device):
            return offer.device.row.id
    return None


def _can_hold_all(offer: Offer, shares: Sequence[Share]) -> bool:
    if len(shares) < 2:
        return True
    if not all(share.id for share in shares):  # A share without an ID takes the whole device.
        return False
    if sum(share.part for share in shares) > dra.FULL_SHARE:
        return False
    return sum(share.memory_mib for share in shares) <= (offer.memory_mib or 0)


def find_claims_without_room(seen: Observations, offers: Offers) -> dict[tuple[str, str], Finding]:
    """Returns a finding for each claim that waits for holders which are not about to leave.

    The keys are the pod's UID and the claim's name.
    """
    prepared = seen.driver.prepared
    pods = seen.pods.by_uid
    live_uses = claims.list_live_uses(seen)
    waiting_uses = []
    for use in live_uses:
        if pods[use.pod_uid].phase == "Pending" and prepared.get(use.claim.uid) != use.claim:
            waiting_uses.append(use)
    if not waiting_uses:
        return {}

    staying_uids = {use.claim.uid for use in live_uses if not pods[use.pod_uid].deleted_at}
    staying_claims = [claim for claim in prepared.values() if claim.uid in staying_uids]
    findings: dict[tuple[str, str], Finding] = {}
    for use in waiting_uses:
        if not claims.is_served(use.claim, offers):
            continue
        if device_id := find_device_without_room(use.claim, staying_claims, offers):
            advice = "it starts when one of the holders ends, or replace it"
            message = f"{device_id} has no room left for this pod; {advice}"
            findings[use.pod_uid, use.claim.name] = DegradedReason.DEVICE_FULL, message
    return findings
