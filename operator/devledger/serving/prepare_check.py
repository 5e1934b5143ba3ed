"""The last word before a claim is prepared, which is once for all of its pods and containers. Pure."""

from devledger.api.reasons import DegradedReason
from devledger.kubelet.claim import Claim
from devledger.ledger import claims, crowding, findings
from devledger.ledger.holds import Hold
from devledger.ledger.snapshot import NodeSnapshot
from devledger.serving.prestart_check import Objection


def claim_of(node: NodeSnapshot, uid: str) -> Claim | None:
    return next((use.claim for use in claims.live_uses(node.seen) if use.claim.uid == uid), None)


def _holds(node: NodeSnapshot, claim: Claim) -> list[Hold]:
    pods = {use.pod_uid for use in node.seen.uses if use.claim.uid == claim.uid}
    return [hold for key, hold in node.ledger.live.items() if key[0] in pods and key[3] == claim.name]


def _crowded(node: NodeSnapshot, claim: Claim, holds: list[Hold]) -> Objection | None:
    """The scheduler knows nothing of a container that outlasts its pod."""
    prepared, offers = node.seen.driver.prepared, node.index.offers
    if prepared.get(claim.uid) == claim or not (device := crowding.crowded(claim, prepared.values(), offers)):
        return None
    leaving = "HandOver", f"the last holder of {device} has not ended yet"
    return crowding.overfilling(node.seen, offers).get((holds[0].assignment.pod_uid, claim.name), leaving)


def doubt(node: NodeSnapshot, uid: str) -> Objection | None:
    """What stands in the way, and may pass within moments."""
    claim = claim_of(node, uid)
    if claim and not claims.is_served(claim, node.index.offers):
        return "ClaimNotServed", "the claim names a device that is no longer offered; replace the pod"
    if not claim or not (holds := _holds(node, claim)) or not all(hold.judged for hold in holds):
        return "PodUnknown", "the agent cannot read this pod from the API server yet, so cannot check its pin"
    if crowded := _crowded(node, claim, holds):
        return crowded
    gone = (fault for hold in holds for fault in hold.faults if fault[0] is DegradedReason.DEVICE_REMOVED)
    return next(gone, None)


def _cordoned(node: NodeSnapshot, claim: Claim) -> Objection | None:
    """The scheduler chose from slices that have been replaced. A claim with an earlier holder must go on working."""
    holds, prepared = _holds(node, claim), node.seen.driver.prepared.get(claim.uid) == claim
    late = [hold for hold in holds if DegradedReason.DEVICE_CORDONED in hold.assignment.reasons]
    if prepared or not late or {hold.key[0] for hold in holds} != {hold.key[0] for hold in late}:
        return None
    return next(findings.after_cordon(late[0], None, node.index, new=False), None)


def objection(node: NodeSnapshot, uid: str) -> Objection | None:
    if (found := doubt(node, uid)) or not (claim := claim_of(node, uid)):
        return found
    return _cordoned(node, claim) or next((hold.breach for hold in _holds(node, claim) if hold.breach), None)
