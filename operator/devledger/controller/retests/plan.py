"""Decides what the test of a cordon needs next. This module does no I/O."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from devledger.api import names
from devledger.api.cordon import CordonPhase, CordonStatus, DeviceCordon
from devledger.api.retest import RetestRun, RunResult, find_running
from devledger.api.status import Device, Health
from devledger.controller.cordons.plan import find_covered_devices
from devledger.reactions.facts import NodeFacts

_MAX_JOB_NAME_LENGTH = 52  # Leaves room for the suffixes in the names of the Job's pod and claim.


class Action(Enum):
    NONE = auto()
    WAIT = auto()
    START = auto()
    LIFT = auto()


class Step(NamedTuple):
    action: Action
    message: str = ""
    """What the request waits for, or how it has ended."""
    row: Device | None = None
    """The device to start a run on."""


def _collect_device_ids(cordon: DeviceCordon, node: NodeFacts) -> set[str]:
    return {row.id for row in find_covered_devices(cordon, node)}


def list_sharers(cordon: DeviceCordon, node: NodeFacts) -> list[DeviceCordon]:
    """Returns the cordons that ask for the same test of the same device, this one included, sorted by name."""
    device_ids = _collect_device_ids(cordon, node)
    sharers = [cordon]
    for other in node.cordons:
        is_same_request = other.metadata.uid != cordon.metadata.uid and other.spec.test == cordon.spec.test
        if is_same_request and device_ids and _collect_device_ids(other, node) == device_ids:
            sharers.append(other)
    return sorted(sharers, key=lambda sharer: sharer.metadata.name)


def list_runs_of_request(cordon: DeviceCordon) -> list[RetestRun]:
    request = cordon.spec.test
    if request is None:
        return []
    return [run for run in cordon.status.tests if (run.request, run.cron_job) == (request.id, request.from_cron_job)]


def _list_shared_runs(cordon: DeviceCordon, node: NodeFacts) -> list[RetestRun]:
    runs = []
    for sharer in list_sharers(cordon, node):
        runs += list_runs_of_request(sharer)
    return runs


def name_next_job(cordon: DeviceCordon) -> str:
    """The name follows from what the cordon stores, so a retry or a new leader starts no second Job."""
    request = cordon.spec.test
    assert request is not None
    previous_job = cordon.status.tests[-1].job if cordon.status.tests else ""
    identity = f"{cordon.metadata.uid}/{request.id}/{request.from_cron_job}/{previous_job}"
    return names.build_hashed_name(request.from_cron_job.replace(".", "-"), identity, _MAX_JOB_NAME_LENGTH)


def plan_step(cordon: DeviceCordon, status: CordonStatus, node: NodeFacts) -> Step:
    """Plans for a cordon that has no run in progress. `status` is what the cordon would show without a test."""
    request = cordon.spec.test
    if request is None:
        return Step(Action.NONE)
    sharers = list_sharers(cordon, node)
    runs = _list_shared_runs(cordon, node)
    for run in runs:
        if run.keeps_cordon:
            return Step(Action.NONE, run.describe())
    rows = find_covered_devices(cordon, node)
    if sum(run.result is RunResult.PASSED for run in runs) >= request.passes:
        # A handler ignores the fault of a device that has a cordon, so nothing would cordon it again.
        if any(row.health is Health.UNHEALTHY and not row.missing_since for row in rows):
            return Step(Action.WAIT, f"the test {request.from_cron_job} passed, but the device is unhealthy again")
        return Step(Action.LIFT)

    waits = f"the test {request.from_cron_job} waits"
    if sharers[0].metadata.uid != cordon.metadata.uid:
        return Step(Action.WAIT, f"the cordon {sharers[0].metadata.name} shows the test {request.from_cron_job}")
    row = _choose_row(cordon, rows)
    if row is None:
        return Step(Action.WAIT, f"{waits} until the device is present and served")
    if row.health is Health.UNHEALTHY:
        return Step(Action.WAIT, f"{waits} until the device is healthy ({row.reason})")
    if rival := _find_cordon_that_tests_first(cordon, node):
        return Step(Action.WAIT, f"{waits} for the test of the cordon {rival.metadata.name}")
    if _is_held(rows, node):
        return Step(Action.WAIT, f"{waits} until no pod holds the device")
    if status.phase is not CordonPhase.CORDONED or node.untrusted:
        return Step(Action.WAIT, f"{waits} until the cordon is in force on a node that reports")
    return Step(Action.START, row=row)


def _choose_row(cordon: DeviceCordon, rows: Sequence[Device]) -> Device | None:
    """Prefers the device that the cordon names to its other names, and those to a partition."""
    usable = [row for row in rows if row.resource and not (row.missing_since or row.ignored)]
    return min(
        usable,
        key=lambda row: (row.withheld, row.id != cordon.spec.device, row.parent is not None),
        default=None,
    )


def _is_held(rows: Sequence[Device], node: NodeFacts) -> bool:
    """Unlike the cordon's holders, this counts the pod of the previous run."""
    for hold in node.status.assignments:
        if hold.ended_at is None and any(row.resource == hold.resource and row.id in hold.replicas for row in rows):
            return True
    return False


def _find_cordon_that_tests_first(cordon: DeviceCordon, node: NodeFacts) -> DeviceCordon | None:
    """A device has one run at a time. If two requests are ready at once, the cordons' names decide."""
    device_ids = _collect_device_ids(cordon, node)
    for other in node.cordons:
        if other.metadata.uid == cordon.metadata.uid or device_ids.isdisjoint(_collect_device_ids(other, node)):
            continue
        if find_running(other.status.tests):
            return other
        has_ended = any(run.keeps_cordon for run in _list_shared_runs(other, node))
        if other.spec.test and not has_ended and other.metadata.name < cordon.metadata.name:
            return other
    return None
