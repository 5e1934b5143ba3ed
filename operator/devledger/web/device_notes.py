"""Adds to a device of the Fleet view what its row does not say: idle holders, strangers, and a running test.

A view of one namespace is told that a stranger disturbs its device, and never who that is. Its rows may come from
bindings, so the reason why a device is unhealthy is taken from the hold.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from devledger.api.cordon import CordonPhase, DeviceCordon
from devledger.api.device_errors import HealthChange, HoldHealth
from devledger.api.model import Json
from devledger.api.reasons import DegradedReason
from devledger.api.retest import find_running
from devledger.api.status import Assignment, Device, Health
from devledger.api.unheld import Disturbance, UnheldUse
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.queries.census import Census
from devledger.queries.devices import ListedDevice
from devledger.queries.query import GapReason
from devledger.queries.reader import Reader


class RunningTest(NamedTuple):
    node: str
    cron_job: str
    since: datetime


RunningTests = Mapping[str, RunningTest]
"""The tests that run now, by the name of their cordon."""


async def read_running_tests(cluster: Reader) -> RunningTests:
    """Reads the cordons, since an inventory does not show their phase. A user who may not read them gets no tests."""
    tests = {}
    with suppress(ForbiddenError):
        async for item in cluster.items(kinds.CORDONS):
            if item.get("status", {}).get("phase") != CordonPhase.TESTING:
                continue
            cordon = cluster.parse(DeviceCordon, kinds.CORDONS, item)
            if cordon and (run := find_running(cordon.status.tests)):
                tests[cordon.metadata.name] = RunningTest(cordon.node, run.cron_job, run.started_at)
    return tests


class DeviceNotes:
    """The notes on the devices of one node."""

    def __init__(self, census: Census, node: str, namespace: str | None, tests: RunningTests) -> None:
        self._namespace = namespace
        self._tests = tests
        status = census.statuses.get(node)
        self._unheld_uses = status.unheld_uses if status and namespace is None else []
        assignments = status.assignments if status else census.tenant_assignments.get(node, [])

        self._running_by_pod: defaultdict[str, list[Assignment]] = defaultdict(list)
        for assignment in assignments:
            if assignment.ended_at is None:
                self._running_by_pod[assignment.pod_uid].append(assignment)

    def add_to(self, device: Json, row: ListedDevice) -> None:
        """Adds the notes to `device`, which is the row's JSON."""
        is_node_ready = GapReason.NOT_READY not in row.incomplete
        if not is_node_ready:
            device["nodeNotReady"] = True

        holds: list[Assignment] = []
        for holder, holder_json in zip(row.holders, device["holders"], strict=True):
            assignments = self._running_by_pod[holder.pod_uid]
            holds += assignments
            # A node that is not ready cannot report that the holder has resumed its work.
            if is_node_ready and (idle_since := _find_idle_since(row.device, assignments)):
                holder_json["idleSince"] = idle_since

        device |= self._describe_strangers(row.device, holds)
        if test := self._find_test(row.device):
            device["test"] = {"cronJob": test.cron_job, "since": test.since}
        if self._namespace:
            device["othersHidden"] = True
            device |= _describe_from_holds(row.device, holds)

    def _describe_strangers(self, row: Device, holds: Sequence[Assignment]) -> Json:
        uses = [use for use in self._unheld_uses if _is_about(use, row)]
        if uses:
            return {"strangerSince": min(use.since for use in uses), "strangers": [use.user for use in uses]}
        for hold in holds:
            for disturbance in hold.disturbances:
                if disturbance.until is None and _is_about(disturbance, row):
                    return {"strangerSince": disturbance.since}
        return {}

    def _find_test(self, row: Device) -> RunningTest | None:
        if row.cordon is None:
            return None
        for cordon in (row.cordon, *row.cordon.others):
            if cordon.name in self._tests:
                return self._tests[cordon.name]
        return None


def _is_about(note: UnheldUse | Disturbance | HealthChange, row: Device) -> bool:
    if note.hardware_id and row.hardware_id:
        return note.hardware_id == row.hardware_id
    return note.device == row.id


def _find_idle_since(row: Device, assignments: Sequence[Assignment]) -> datetime | None:
    for assignment in assignments:
        for activity in assignment.activity:
            if activity.device == row.id and activity.idle_since:
                return activity.idle_since
    return None


def _describe_from_holds(row: Device, holds: Sequence[Assignment]) -> Json:
    """Returns the fields that a row which is built from a binding lacks."""
    fields: Json = {}
    changes = []
    for hold in holds:
        changes += [change for change in hold.health_changes if _is_about(change, row)]
        for held in hold.devices:
            if held.id == row.id and held.device_replicas and row.replicas is None:
                fields["replicas"] = held.device_replicas

    if changes and row.health is Health.UNHEALTHY and row.reason is None:
        latest = max(changes, key=lambda change: change.time)
        if latest.health is HoldHealth.REMOVED:
            fields["reason"] = DegradedReason.DEVICE_REMOVED
        if latest.health is not HoldHealth.HEALTHY and latest.message:
            fields["message"] = latest.message
    return fields
