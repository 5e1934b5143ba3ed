"""Decides whether a container with devices from devledger's device plugin may start. All functions are pure.

The kubelet asks before every start of such a container, and tries a refused one again later. A container is refused
if its pod's pin is broken or cannot be checked yet, if another pod has the same device, or if its host paths no longer
lead to its device.
"""

from collections.abc import Collection, Iterator, Sequence

from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.reasons import DegradedReason
from devledger.devices.device import FLAPPING, HostDevice
from devledger.kubelet.allocation import is_static
from devledger.ledger import findings
from devledger.ledger.arrivals import with_api_pod_uid
from devledger.ledger.conflicts import make_double_allocation_finding
from devledger.ledger.holds import Hold, KubeletKey
from devledger.ledger.snapshot import NodeSnapshot
from devledger.ledger.twins import Twins
from devledger.placement.pins import read_pod_pin

Objection = tuple[str, str]
"""Why the kubelet is refused: a reason, and a message for the user. A finding of the ledger is an objection too."""

POD_UNKNOWN: Objection = (
    "PodUnknown",
    "the agent cannot read this pod from the API server yet, so cannot check its pin",
)


def object_to_handover(device_id: str) -> Objection:
    return "HandOver", f"the last holder of {device_id} has not ended yet"


def find_objection_to_twins(node: NodeSnapshot, holds: Sequence[Hold]) -> Objection | None:
    """Objects if another pod has one of the holds' devices through another resource. See ledger/twins.py."""
    twins = Twins(node.index.offers, node.ledger.live.values(), node.seen)
    for hold in holds:
        for obstacle in twins.list_obstacles(hold):
            if node.conflicts.are_concurrent(hold, obstacle.rival):
                return obstacle.finding
            return object_to_handover(obstacle.offer.device.row.id)
        if device_id := twins.find_device_awaiting_unprepare(hold):
            return object_to_handover(device_id)
    return None


def find_objection(
    node: NodeSnapshot, resource: str, ids: tuple[str, ...], starting: Collection[KubeletKey]
) -> Objection | None:
    """Returns why the container with these sorted IDs must not start, or None if it may.

    `starting` has the IDs of containers that were just allowed to start, and may not show as running yet.
    """
    if transient_objection := find_transient_objection(node, resource, ids):
        return transient_objection
    holds = find_calling_holds(node, resource, ids)
    if double_allocation := _find_double_allocation(node, holds, starting):
        return double_allocation
    for hold in holds:
        objection = hold.breach or next(_list_device_objections(hold), None)
        if objection:
            return objection
    return None


def find_transient_objection(node: NodeSnapshot, resource: str, ids: tuple[str, ...]) -> Objection | None:
    """Returns an objection that may go away within moments, so that it is worth waiting before refusing."""
    holds = find_calling_holds(node, resource, ids)
    if _is_pod_unknown(node, resource, ids, holds) or not all(hold.judged for hold in holds):
        return POD_UNKNOWN
    for hold in holds:
        for held, rival in node.conflicts.list_rivals(hold):
            if not node.conflicts.are_concurrent(hold, rival):
                return object_to_handover(held.device.row.id)
    return find_objection_to_twins(node, holds)


def find_calling_holds(node: NodeSnapshot, resource: str, ids: tuple[str, ...]) -> list[Hold]:
    """Returns the holds of the container that the kubelet is asking about.

    The kubelet names only the IDs, but only a fault gives two pods the same IDs. Holds that are in the kubelet's
    checkpoint are preferred, because it drops a stopped pod's entry before it hands the IDs on.
    """
    holds = []
    for hold in node.ledger.live.values():
        if hold.assignment.resource == resource and hold.kubelet_ids == ids:
            holds.append(hold)
    holds_in_checkpoint = [hold for hold in holds if hold.key in node.conflicts.still_allocated]
    return holds_in_checkpoint or holds


def _is_pod_unknown(node: NodeSnapshot, resource: str, ids: tuple[str, ...], holds: list[Hold]) -> bool:
    """Tells whether the IDs may belong to a pod that the ledger has no hold for yet."""
    pods = node.seen.pods
    allocations = []
    for allocation in node.seen.kubelet.current:
        if allocation.resource == resource and allocation.ids == ids:
            allocations.append(with_api_pod_uid(allocation, pods))
    if allocations:
        without_hold = [allocation for allocation in allocations if allocation.key not in node.ledger.keys]
        # A static pod may never appear on the API server, so it is not waited for.
        return any(not is_static(allocation.pod_uid) for allocation in without_hold)

    # The kubelet's records do not say whose IDs these are. That matters only if they could be a pinned pod's.
    if any(_is_pinned(pod) for pod in node.list_pods_awaiting(resource)):
        return True
    return not holds and not pods.current


def _is_pinned(pod: Pod) -> bool:
    try:
        return read_pod_pin(pod) is not None
    except InputError:
        return True  # An invalid pin is still a pin, and no device satisfies it.


def _find_double_allocation(
    node: NodeSnapshot, holds: list[Hold], starting: Collection[KubeletKey]
) -> Objection | None:
    """Makes sure that, of the pods that were given the same device, only one runs at a time."""
    calling_orders = {hold.order for hold in holds}
    for hold in holds:
        for held, rival in node.conflicts.list_rivals(hold):
            rival_came_first = rival.order < hold.order and rival.order not in calling_orders
            rival_is_starting = (hold.assignment.resource, held.kubelet_id) in starting
            if rival_came_first or rival_is_starting or _may_be_running(node, rival):
                return make_double_allocation_finding(held)
    return None


def _may_be_running(node: NodeSnapshot, hold: Hold) -> bool:
    pod = node.seen.pods.by_uid.get(hold.assignment.pod_uid)
    if pod is None or not node.seen.pods.current:
        return True
    return any(status.running_since for status in pod.all_statuses)


def _list_device_objections(hold: Hold) -> Iterator[Objection]:
    """Yields an objection for each device that may no longer be at the container's host paths.

    The kubelet restarts a container with the host paths of its first start, whichever device has those paths now.
    """
    for held in hold.resolved:
        row = held.device.row
        if row.reason == DegradedReason.DEVICE_REMOVED:
            yield DegradedReason.DEVICE_REMOVED, f"{row.id} is no longer present"
        elif row.reason == FLAPPING:  # The row of a flapping device does not tell whose its path is just now.
            yield DegradedReason.DEVICE_UNHEALTHY, f"{row.id} is unhealthy: {row.message}"
        if lost_paths := _find_lost_paths(hold, held.device):
            message = f"{row.id} is no longer {min(lost_paths)}; replace the pod to get it again"
            yield DegradedReason.DEVICE_MOVED, message


def _find_lost_paths(hold: Hold, device: HostDevice) -> set[str]:
    """Returns the host paths that the container was started with, and that are no longer the device's."""
    current_files = findings.list_device_files(device, served=True)
    # The checkpoint's paths reveal a move even if the agent's own record of the first start is lost.
    checkpoint_paths = {*hold.device_paths, *hold.mount_paths}
    if checkpoint_paths and checkpoint_paths.isdisjoint((*current_files, *device.row.paths)):
        return checkpoint_paths
    files_at_first_start = hold.files.get(findings.make_files_key(device), {})
    return files_at_first_start.keys() - current_files.keys()
