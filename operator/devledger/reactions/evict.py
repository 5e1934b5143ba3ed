"""Evicts the holders of a failed device, where `onChange.evict` asks for that."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, Change, Device, Health
from devledger.cluster.client import Client
from devledger.cluster.errors import ApiError, ConflictError, NamespaceTerminatingError, NotFoundError
from devledger.cluster.kinds import PODS
from devledger.devices.identity import REPORTED
from devledger.reactions.facts import AT_ONCE, NodeFacts
from devledger.reactions.reaction import Action, Disruption

log = logging.getLogger(__name__)

_FAILURES = {DegradedReason.DEVICE_REMOVED, DegradedReason.DEVICE_UNHEALTHY, DegradedReason.DEVICE_MOVED}


async def evict(client: Client, namespace: str, pod: str, uid: str, cause: str) -> None:
    """A pod that is gone, or goes with its namespace, counts as evicted."""
    with suppress(NotFoundError, ConflictError, NamespaceTerminatingError):
        await client.evict(PODS, pod, namespace, uid)
        log.info("evicted %s/%s: %s", namespace, pod, cause)


@dataclass(frozen=True)
class EvictPod(Action):
    once = True
    namespace: str
    pod: str
    uid: str
    cause: str = field(compare=False)

    async def apply(self, client: Client) -> bool:
        try:
            await evict(client, self.namespace, self.pod, self.uid, self.cause)
        except ApiError as error:
            if error.status != 429:  # A PodDisruptionBudget.
                raise
            log.warning("cannot evict %s/%s yet: %s", self.namespace, self.pod, error)
            return False
        return True


def _failed(node: NodeFacts, hold: Assignment) -> list[Device]:
    """The devices of a troubled hold that are to blame, if their own sources vouch for that."""
    listed = {row.id: row for row in node.status.devices if row.resource == hold.resource}
    rows = [
        listed.get(each) or Device(id=each, source=REPORTED, resource=hold.resource, health=Health.UNKNOWN)
        for each in dict.fromkeys([*(device.id for device in hold.devices), *hold.omitted_devices])
    ]
    if unhealthy := [row for row in rows if row.health is Health.UNHEALTHY]:
        return [row for row in unhealthy if not node.why_untrusted([row])]
    return [] if node.why_untrusted(rows) else rows  # Its row does not show that a device has moved.


def _eviction(node: NodeFacts, hold: Assignment, failed: Sequence[Device]) -> EvictPod:
    starts = [node.failing_since(row) for row in failed]
    due = node.due(hold.resource, min(filter(None, starts)) if all(starts) else None)
    disruption = Disruption(tuple(row.id for row in failed), evicts=True, resource=hold.resource)
    return EvictPod(hold.namespace, hold.pod, hold.pod_uid, hold.message or "", disruption=disruption, due=due)


class EvictReaction:
    name = "evict"
    follows_changes = False

    def plan(self, node: NodeFacts, new: Sequence[Change]) -> list[EvictPod]:
        evictions: dict[str, EvictPod] = {}
        for hold in node.status.assignments:
            troubled = hold.reason and hold.ended_at is None and not _FAILURES.isdisjoint(hold.reasons)
            asked = troubled and hold.pod_uid in node.bound and node.policy(hold.resource).evict
            if asked and (failed := _failed(node, hold)):
                eviction = _eviction(node, hold, failed)
                evictions[hold.pod_uid] = min(
                    evictions.get(hold.pod_uid, eviction), eviction, key=lambda each: each.due or AT_ONCE
                )
        return list(evictions.values())
