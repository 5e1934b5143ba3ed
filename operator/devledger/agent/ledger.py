"""The node's holds, and the steps by which they begin, end and are forgotten."""

import logging
from collections.abc import Iterable, Mapping
from datetime import datetime

from devledger.agent import holds
from devledger.agent.holds import Hold
from devledger.api.core import Pod
from devledger.api.status import Assignment
from devledger.kubelet.allocation import Allocation, Key

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, saved: Iterable[Hold] = (), retired: Iterable[str] = ()) -> None:
        self.holds: dict[Key, Hold] = {hold.key: hold for hold in saved}
        self.retired = set(retired)
        """Ended pods whose holds were forgotten, and must not be found anew in their status."""
        self._order = max((hold.order for hold in self.holds.values()), default=0)
        self._unannounced: set[Key] = set()

    def live(self) -> list[Hold]:
        return sorted((hold for hold in self.holds.values() if hold.live), key=lambda hold: hold.order)

    def adopt(self, assignments: Iterable[Assignment]) -> None:
        """Takes over what an earlier run published, in case its disk lagged behind or was lost."""
        for assignment in assignments:
            key = holds.key_of(assignment)
            known = self.holds.get(key)
            if known is None:
                self._order += 1
                self.holds[key] = Hold(assignment=assignment, order=self._order)
            elif known.live and assignment.ended_at is None:
                self.holds[key] = known.with_assignment(started_at=assignment.started_at)
            elif assignment.ended_at:
                self.holds[key] = known.replace(assignment=assignment)
            self._unannounced.discard(key)

    def begin(self, allocation: Allocation, pod: Pod, now: datetime, *, authoritative: bool) -> bool:
        """Says whether it is new. Only the checkpoint overrules a hold: a kubelet that lost its own allocates anew."""
        known = self.holds.get(allocation.key)
        if pod.uid in self.retired or (known and not (authoritative and known.live)):
            return False
        if known is None or known.kubelet_ids != allocation.ids:
            self._order += 1
            self.holds[allocation.key] = holds.begin(allocation, pod, self._order, now)
            self._unannounced.add(allocation.key)
            return True
        if not (known.device_paths or known.mount_paths) and (allocation.device_paths or allocation.mount_paths):
            paths = {"device_paths": allocation.device_paths, "mount_paths": allocation.mount_paths}
            self.holds[allocation.key] = known.replace(**paths)
        return False

    def over(self, pods: Mapping[str, Pod]) -> list[Hold]:
        """The kubelet leaves finished pods in its checkpoint, so the pod decides who still holds a device."""
        return [hold for hold in self.live() if (pod := pods.get(hold.key[0])) is None or pod.ended]

    def is_new(self, hold: Hold) -> bool:
        return hold.key in self._unannounced

    def update(self, hold: Hold) -> None:
        self.holds[hold.key] = hold
        if self.is_new(hold):
            self._unannounced.remove(hold.key)
            _announce("bind", hold)

    def end(self, hold: Hold, pod: Pod | None, now: datetime) -> None:
        self.holds[hold.key] = ended = holds.end(self.holds[hold.key], pod, now)
        _announce("release", ended)

    def tidy(self, pods: Mapping[str, Pod]) -> None:
        for key, hold in self.holds.items():
            if key[0] not in pods and not hold.pod_gone:
                self.holds[key] = hold.replace(pod_gone=True)
        for hold in holds.outlived(self.holds):
            self.retired.add(self.holds.pop(hold.key).assignment.pod_uid)
        self.retired.intersection_update(pods)

    def forget_deleted(self) -> None:
        """Once the history has them, so that `who --since` never finds a gap between the two."""
        self.holds = {key: hold for key, hold in self.holds.items() if not (hold.pod_gone and hold.in_history)}


def _announce(event: str, hold: Hold) -> None:
    assignment = hold.assignment
    ids = [device.id for device in assignment.devices]
    fields = {
        "event": event,
        "namespace": assignment.namespace,
        "pod": assignment.pod,
        "podUID": assignment.pod_uid,
        "container": assignment.container,
        "resource": assignment.resource,
        "devices": ids,
        "owner": hold.owner,
        "outcome": hold.outcome,
    }
    log.info("%s %s/%s: %s", event, assignment.namespace, assignment.pod, ",".join(ids), extra={"fields": fields})
