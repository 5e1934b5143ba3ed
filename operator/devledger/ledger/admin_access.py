"""Lists the containers whose claims have admin access to devices, as a monitor's have.

Such a claim takes nothing from a device's holders. It therefore makes no hold, and nothing that counts or bills holds
can count it by mistake.
"""

from collections.abc import Iterator

from devledger.api.status import AdminAccess
from devledger.kubelet.allocation import Allocation
from devledger.kubelet.claim import get_device_name
from devledger.ledger import claims
from devledger.ledger.holds import Hold
from devledger.ledger.lifecycle import Ledger
from devledger.ledger.observations import Observations
from devledger.ledger.snapshot import NodeSnapshot


def list_holds_with_only_admin_access(ledger: Ledger, seen: Observations) -> list[Hold]:
    """Finds the live holds that a release before 0.2.0 has stored for such claims."""
    admin_keys = {allocation.key for allocation in seen.admin_claims}
    if admin_keys:
        admin_keys -= {allocation.key for allocation in seen.claims}
    own_claims = {(use.pod_uid, use.claim.name) for use in seen.uses if all(share.admin for share in use.claim.shares)}
    if not admin_keys and not own_claims:
        return []
    stored = []
    for key, hold in ledger.live.items():
        if key in admin_keys or (hold.via_dra and (key.pod_uid, key.claim) in own_claims):
            stored.append(hold)
    return stored


def list_admin_access(node: NodeSnapshot) -> Iterator[AdminAccess]:
    allocations = list(node.seen.admin_claims)
    for use in node.seen.uses:
        if claims.is_served(use.claim, node.index.offers):
            allocations += claims.list_claim_allocations(use, node.index.offers, admin=True)

    for allocation in sorted(allocations, key=lambda allocation: allocation.key):
        pod = node.seen.pods.by_uid.get(allocation.pod_uid)
        if pod is None or pod.ended:
            continue
        yield AdminAccess(
            namespace=pod.namespace,
            pod=pod.name,
            pod_uid=pod.uid,
            container=allocation.container,
            resource=allocation.resource,
            claim=allocation.claim or "",
            devices=sorted({_find_device_id(node, allocation, kubelet_id) for kubelet_id in allocation.ids}),
        )


def _find_device_id(node: NodeSnapshot, allocation: Allocation, kubelet_id: str) -> str:
    if offer := node.index.offers.by_id.get((allocation.resource, get_device_name(kubelet_id))):
        return offer.device.row.id
    driver = node.index.drivers.get(allocation.resource)
    if driver and kubelet_id in driver.by_id:
        return driver.by_id[kubelet_id].device.row.id
    return kubelet_id
