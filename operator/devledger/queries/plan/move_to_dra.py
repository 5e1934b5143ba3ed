"""Predicts the wait that Kubernetes 1.34 causes when a resource moves from the device plugin to DRA. It does no I/O.

The Node goes on listing the resource with a capacity of 0, and the scheduler of 1.34 sends no plain limit through DRA
to such a node. The operator can remove the entry only once the kubelet has forgotten the device plugin.
"""

from collections.abc import Iterator

from pydantic import AliasPath, Field

from devledger.api.core import Node
from devledger.api.merge import EffectiveSpec
from devledger.api.status import InventoryStatus, Via
from devledger.queries.plan.forecast import EditOutcome, Effect

_MESSAGE = (
    "on Kubernetes 1.34, pods with a plain limit get no device here until five minutes after the device plugin's "
    "last holder has ended; claims and pinned pods do not wait"
)


class VersionedNode(Node):
    kubelet_version: str = Field(default="", validation_alias=AliasPath("status", "nodeInfo", "kubeletVersion"))


def list_delays(node: VersionedNode, status: InventoryStatus, edited_spec: EffectiveSpec) -> Iterator[Effect]:
    """Yields an effect for each resource whose plain limits the edit would keep waiting on the node."""
    if not node.kubelet_version.startswith("v1.34."):
        return  # The scheduler is never older than a kubelet.
    already_through_dra = {resource.name for resource in status.resources if resource.via is Via.DRA}
    for resource in edited_spec.resources:
        moves_to_dra = resource.serve and resource.via == "DRA" and resource.name not in already_through_dra
        if not moves_to_dra or resource.name not in node.capacity:
            continue
        holders = set()
        for assignment in status.assignments:
            if assignment.resource == resource.name and assignment.ended_at is None:
                holders.add(f"{assignment.namespace}/{assignment.pod}")
        yield Effect(
            node=node.name,
            outcome=EditOutcome.DELAYED,
            resource=resource.name,
            holders=sorted(holders),
            message=_MESSAGE,
        )
