"""The last word before each start of a container that has served devices. Pure."""

from collections.abc import Collection, Iterator

from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.api.reasons import DegradedReason
from devledger.devices.device import FLAPPING
from devledger.kubelet.allocation import is_static
from devledger.ledger import findings
from devledger.ledger.arrivals import as_known
from devledger.ledger.conflicts import given_twice
from devledger.ledger.holds import Hold, KubeletKey
from devledger.ledger.snapshot import NodeSnapshot
from devledger.placement.pins import pod_pin

Objection = tuple[str, str]
"""A reason and a message."""


def _is_pinned(pod: Pod) -> bool:
    try:
        return pod_pin(pod) is not None
    except InputError:
        return True


def callers(node: NodeSnapshot, resource: str, ids: tuple[str, ...]) -> list[Hold]:
    """The kubelet does not say whose container it is, but only a fault gives two pods the same IDs."""
    same = [
        hold for hold in node.ledger.live.values() if (hold.assignment.resource, hold.kubelet_ids) == (resource, ids)
    ]
    return [hold for hold in same if hold.key in node.conflicts.on_record] or same


def doubt(node: NodeSnapshot, resource: str, ids: tuple[str, ...]) -> Objection | None:
    """What keeps the agent from judging, and may pass within moments."""
    pods, holds = node.seen.pods, callers(node, resource, ids)
    entries = [
        as_known(each, pods) for each in node.seen.kubelet.current if (each.resource, each.ids) == (resource, ids)
    ]
    unknown = any(each.key not in node.ledger.keys and not is_static(each.pod_uid) for each in entries)
    if not entries:
        unknown = any(map(_is_pinned, node.awaiting(resource))) or not (holds or pods.current)
    if unknown or not all(hold.judged for hold in holds):
        return "PodUnknown", "the agent cannot read this pod from the API server yet, so cannot check its pin"
    for hold in holds:
        for held, other in node.conflicts.rivals(hold):
            if not node.conflicts.overlap(hold, other):
                return "HandOver", f"the last holder of {held.device.row.id} has not ended yet"
    return None


def _doubles(node: NodeSnapshot, holds: list[Hold], starting: Collection[KubeletKey]) -> Iterator[Objection]:
    """Of the pods that were given one device, only one runs at a time."""
    for hold in holds:
        for held, other in node.conflicts.rivals(hold):
            pod = node.seen.pods.by_uid.get(other.assignment.pod_uid)
            running = pod is None or any(status.running_since for status in pod.all_statuses)
            yields = other.order < hold.order and all(other.order != each.order for each in holds)
            if (
                running
                or yields
                or (hold.assignment.resource, held.kubelet_id) in starting
                or not node.seen.pods.current
            ):
                yield given_twice(held)


def _displaced(hold: Hold) -> Iterator[Objection]:
    """The kubelet restarts a container with the host paths of its first start, whoever has them now."""
    given = {*hold.device_paths, *hold.mount_paths}
    for device in (held.device for held in hold.resolved):
        if device.row.reason == DegradedReason.DEVICE_REMOVED:
            yield DegradedReason.DEVICE_REMOVED, f"{device.row.id} is no longer present"
        elif device.row.reason == FLAPPING:  # Its row does not tell whose its path is just now.
            yield DegradedReason.DEVICE_UNHEALTHY, f"{device.row.id} is unhealthy: {device.row.message}"
        then, now = hold.files.get(findings.files_key(device), {}), findings.files_of(device, served=True)
        # The checkpoint still tells where the agent's own record of the first start is lost.
        strange = given and given.isdisjoint((*now, *device.row.paths))
        if lost := sorted(given if strange else then.keys() - now.keys()):
            yield (
                DegradedReason.DEVICE_MOVED,
                f"{device.row.id} is no longer {lost[0]}; replace the pod to get it again",
            )


def objection(
    node: NodeSnapshot, resource: str, ids: tuple[str, ...], starting: Collection[KubeletKey]
) -> Objection | None:
    """`starting` are the IDs of containers that have just been let in."""
    holds = callers(node, resource, ids)
    own = (each for hold in holds for each in (hold.breach, *_displaced(hold)) if each)
    return doubt(node, resource, ids) or next(_doubles(node, holds, starting), None) or next(own, None)
