"""The reaction that evicts the pods that hold a failed device, where `onChange.evict` asks for that.

It goes by the node's present holds and not by its changes, so a pod whose device recovers in time is left alone.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from devledger.api.reasons import DegradedReason
from devledger.api.status import Assignment, Change, Device, Health
from devledger.cluster.client import Client
from devledger.cluster.errors import ConflictError, NamespaceTerminatingError, NotFoundError, TooManyRequestsError
from devledger.cluster.kinds import PODS
from devledger.devices.identity import REPORTED
from devledger.reactions.facts import IMMEDIATELY, NodeFacts
from devledger.reactions.reaction import Action, Disruption, DisruptionKind

log = logging.getLogger(__name__)

_DEVICE_FAILURES = {DegradedReason.DEVICE_REMOVED, DegradedReason.DEVICE_UNHEALTHY, DegradedReason.DEVICE_MOVED}


async def evict_pod(client: Client, namespace: str, pod: str, uid: str, cause: str) -> None:
    """Evicts a pod through the Eviction API.

    A pod counts as evicted if it is gone, if another pod has taken its name, or if its namespace is being deleted.
    """
    with suppress(NotFoundError, ConflictError, NamespaceTerminatingError):
        await client.evict(PODS, pod, namespace, uid)
        log.info("evicted %s/%s: %s", namespace, pod, cause)


@dataclass(frozen=True)
class EvictPod(Action):
    apply_once = True  # The pod keeps its hold while it terminates, so the eviction keeps being planned.
    namespace: str
    pod: str
    uid: str
    cause: str = field(compare=False)

    async def apply(self, client: Client) -> bool:
        try:
            await evict_pod(client, self.namespace, self.pod, self.uid, self.cause)
        except TooManyRequestsError as error:  # A PodDisruptionBudget forbids the eviction for now.
            log.warning("cannot evict %s/%s yet: %s", self.namespace, self.pod, error)
            return False
        return True


class EvictReaction:
    name = "evict"
    follows_changes = False

    def plan(self, node: NodeFacts, new_changes: Sequence[Change]) -> list[EvictPod]:
        """Plans one eviction for each pod. Of a pod with several failed holds, the hold that is due first counts."""
        eviction_by_pod_uid: dict[str, EvictPod] = {}
        for hold in node.status.assignments:
            if not _calls_for_eviction(node, hold):
                continue
            failed_rows = _find_failed_rows(node, hold)
            if not failed_rows:
                continue
            eviction = _plan_eviction(node, hold, failed_rows)
            planned = eviction_by_pod_uid.get(hold.pod_uid)
            if planned is None or (eviction.due or IMMEDIATELY) < (planned.due or IMMEDIATELY):
                eviction_by_pod_uid[hold.pod_uid] = eviction
        return list(eviction_by_pod_uid.values())


def _calls_for_eviction(node: NodeFacts, hold: Assignment) -> bool:
    if not hold.reason or hold.ended_at is not None:
        return False
    if _DEVICE_FAILURES.isdisjoint(hold.reasons):
        return False
    if hold.pod_uid not in node.bound_pod_uids:  # An agent must not be able to have a pod of another node evicted.
        return False
    return bool(node.on_change_for(hold.resource).evict)


def _find_held_rows(node: NodeFacts, hold: Assignment) -> list[Device]:
    """Returns a row for each device of the hold. A device that the inventory does not list gets a placeholder."""
    listed_rows = {row.id: row for row in node.status.devices if row.resource == hold.resource}
    held_ids = [device.id for device in hold.devices]
    held_ids.extend(hold.omitted_devices)
    rows = []
    for device_id in dict.fromkeys(held_ids):  # A hold can have several shares of one device.
        row = listed_rows.get(device_id)
        if row is None:
            row = Device(id=device_id, source=REPORTED, resource=hold.resource, health=Health.UNKNOWN)
        rows.append(row)
    return rows


def _find_failed_rows(node: NodeFacts, hold: Assignment) -> list[Device]:
    """Returns the devices that are to blame for a degraded hold, as far as their own sources can be trusted."""
    rows = _find_held_rows(node, hold)
    unhealthy_rows = [row for row in rows if row.health is Health.UNHEALTHY]
    if unhealthy_rows:
        return [row for row in unhealthy_rows if not node.why_rows_are_untrusted([row])]
    # The row of a device that has moved looks healthy, so any device of the hold may be the one.
    if node.why_rows_are_untrusted(rows):
        return []
    return rows


def _find_earliest_fault_start(node: NodeFacts, failed_rows: Sequence[Device]) -> datetime | None:
    """Returns None if any of the faults cannot be dated, since that one may be older than all the others."""
    fault_starts = []
    for row in failed_rows:
        fault_start = node.find_fault_start(row)
        if fault_start is None:
            return None
        fault_starts.append(fault_start)
    return min(fault_starts)


def _plan_eviction(node: NodeFacts, hold: Assignment, failed_rows: Sequence[Device]) -> EvictPod:
    due = node.compute_due_time(hold.resource, _find_earliest_fault_start(node, failed_rows))
    failed_ids = tuple(row.id for row in failed_rows)
    disruption = Disruption(DisruptionKind.EVICTION, failed_ids, hold.resource)
    return EvictPod(hold.namespace, hold.pod, hold.pod_uid, hold.message or "", disruption=disruption, due=due)
