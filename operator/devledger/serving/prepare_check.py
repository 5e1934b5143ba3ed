"""Decides whether a claim may be prepared. All functions are pure.

Under DRA the kubelet asks only once for all pods and containers of a claim, so this is the last chance to refuse.
"""

from devledger.api.reasons import DegradedReason
from devledger.kubelet.claim import Claim
from devledger.ledger import claims, crowding, findings
from devledger.ledger.holds import Hold
from devledger.ledger.snapshot import NodeSnapshot
from devledger.serving.prestart_check import POD_UNKNOWN, Objection, find_objection_to_twins, object_to_handover


def find_objection(node: NodeSnapshot, uid: str) -> Objection | None:
    """Returns why the claim with this UID must not be prepared, or None if it may be."""
    if transient_objection := find_transient_objection(node, uid):
        return transient_objection
    claim = find_live_claim(node, uid)
    if claim is None:
        return None
    if cordon_objection := _cordoned(node, claim):
        return cordon_objection
    for hold in _find_holds(node, claim):
        if hold.breach:
            return hold.breach
    return None


def find_transient_objection(node: NodeSnapshot, uid: str) -> Objection | None:
    """Returns an objection that may go away within moments, so that it is worth waiting before refusing."""
    claim = find_live_claim(node, uid)
    if claim is None:
        return POD_UNKNOWN
    if not claims.is_served(claim, node.index.offers):
        return "ClaimNotServed", "the claim names a device that is no longer offered; replace the pod"
    holds = _find_holds(node, claim)
    has_only_admin_access = all(share.admin for share in claim.shares)  # That makes no hold.
    if not (holds or has_only_admin_access) or not all(hold.judged for hold in holds):
        return POD_UNKNOWN
    if full_device_objection := _find_full_device(node, claim, holds):
        return full_device_objection
    for hold in holds:
        for reason, message in hold.faults:
            if reason is DegradedReason.DEVICE_REMOVED:
                return reason, message
    if _is_prepared(node, claim):
        return None
    return find_objection_to_twins(node, holds)


def find_live_claim(node: NodeSnapshot, uid: str) -> Claim | None:
    """Returns the claim with this UID, if a pod that has not ended uses it."""
    for use in claims.list_live_uses(node.seen):
        if use.claim.uid == uid:
            return use.claim
    return None


def _find_holds(node: NodeSnapshot, claim: Claim) -> list[Hold]:
    pod_uids = {use.pod_uid for use in node.seen.uses if use.claim.uid == claim.uid}
    holds = []
    for hold in node.ledger.live.values():
        if hold.assignment.pod_uid in pod_uids and hold.assignment.claim == claim.name:
            holds.append(hold)
    return holds


def _is_prepared(node: NodeSnapshot, claim: Claim) -> bool:
    return node.seen.driver.prepared.get(claim.uid) == claim


def _find_full_device(node: NodeSnapshot, claim: Claim, holds: list[Hold]) -> Objection | None:
    """Objects if the claims that are prepared leave no room for this one on one of its devices.

    The scheduler can allocate a full device, because it knows nothing of a container that outlasts its pod.
    """
    if _is_prepared(node, claim):
        return None
    offers = node.index.offers
    full_device_id = crowding.find_device_without_room(claim, node.seen.driver.prepared.values(), offers)
    if not full_device_id:
        return None
    # The ledger has a finding if the other holders are staying. Otherwise they are about to leave.
    finding = crowding.find_claims_without_room(node.seen, offers).get((holds[0].assignment.pod_uid, claim.name))
    return finding or object_to_handover(full_device_id)


def _cordoned(node: NodeSnapshot, claim: Claim) -> Objection | None:
    """Objects if the scheduler chose a cordoned device, from slices that were older than the cordon.

    A claim that is prepared already, or that a pod has held since before the cordon, must go on working.
    """
    holds = _find_holds(node, claim)
    holds_after_cordon = [hold for hold in holds if DegradedReason.DEVICE_CORDONED in hold.assignment.reasons]
    if _is_prepared(node, claim) or not holds_after_cordon:
        return None
    all_pods = {hold.assignment.pod_uid for hold in holds}
    pods_after_cordon = {hold.assignment.pod_uid for hold in holds_after_cordon}
    if all_pods != pods_after_cordon:
        return None
    return next(findings.list_cordon_findings(holds_after_cordon[0], None, node.index, new=False), None)
