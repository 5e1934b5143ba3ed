"""What the operator concludes from an inventory: its conditions, and whether its node is to be tainted. Pure."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from devledger.api.merge import overlay
from devledger.api.reasons import ConditionType, InventoryReason
from devledger.api.spec import Expectation, OnChange
from devledger.api.status import Condition, Device, Health, InventoryStatus, SourceState
from devledger.discovery import globs

_NOT_READY = (InventoryReason.INVALID_SPEC, InventoryReason.TOO_MANY_DEVICES)

Verdict = tuple[InventoryReason, str]


def blindness(status: InventoryStatus, *, node_exists: bool, silent: bool) -> Verdict | None:
    """Why the inventory may not show the node as it is. Nothing is tainted or evicted on such grounds."""
    if not node_exists:
        return InventoryReason.NODE_NOT_FOUND, "there is no node with this name"
    if status.fingerprint is None:
        return InventoryReason.WAITING_FOR_AGENT, "no agent has reported yet; check that its pod runs on this node"
    if silent:
        return InventoryReason.AGENT_SILENT, "the agent has missed three renewals of its Lease; this is its last report"
    failed = (source for source in status.sources if source.state is SourceState.FAILED)
    return next(((InventoryReason.SOURCE_FAILED, f"{each.name}: {each.message}") for each in failed), None)


def _ready(status: InventoryStatus, blind: Verdict | None) -> Verdict:
    wrong = [problem for problem in status.problems if problem.reason in _NOT_READY]
    if wrong and (blind is None or blind[0] is InventoryReason.SOURCE_FAILED):
        more = f" (and {len(wrong) - 1} more in status.problems)" if wrong[1:] else ""
        return InventoryReason(wrong[0].reason), ": ".join(filter(None, (wrong[0].field, wrong[0].message))) + more
    return blind or (InventoryReason.READY, "the agent reports, and the spec is in force")


def _meant(expectation: Expectation, devices: Sequence[Device]) -> list[Device]:
    matches = globs.matcher(expectation.model or "*")
    return [
        device
        for device in devices
        # A MIG device has its GPU's model in its name, and is no further GPU.
        if (device.resource == expectation.resource if expectation.resource else device.parent is None)
        and (expectation.model is None or matches(device.model or ""))
        and not device.ignored
    ]


def shortfalls(status: InventoryStatus) -> Iterator[tuple[Expectation, int]]:
    for expectation in status.expect:
        meant = _meant(expectation, status.devices)
        # One GPU may have a row in each of several resources.
        healthy = {(each.source == "nvml" or each.resource, each.id) for each in meant if each.health is Health.HEALTHY}
        if len(healthy) < expectation.count:
            yield expectation, len(healthy)


def _as_expected(status: InventoryStatus) -> Verdict:
    missing = [
        f"{found} of {each.count} expected {' '.join(filter(None, (each.model, each.resource, 'devices')))} are healthy"
        for each, found in shortfalls(status)
    ]
    if missing:
        return InventoryReason.DEVICES_MISSING, "; ".join(missing)
    return InventoryReason.AS_EXPECTED, "the expected devices are healthy" if status.expect else "nothing is expected"


def conditions(status: InventoryStatus, blind: Verdict | None, generation: int, now: datetime) -> list[Condition]:
    # Health checks wait for `observedGeneration`, so while an agent reports it is the one that the agent has read.
    agent_reports = blind is None or blind[0] is InventoryReason.SOURCE_FAILED
    observed = status.observed_generation if agent_reports else generation
    result = []
    for kind, (reason, message) in (
        (ConditionType.READY, _ready(status, blind)),
        (ConditionType.AS_EXPECTED, blind if blind and (status.expect or not agent_reports) else _as_expected(status)),
    ):
        unknown = kind is ConditionType.AS_EXPECTED and blind is not None and reason is blind[0]
        condition = Condition(
            type=kind,
            status="True" if reason.value == kind.value else "Unknown" if unknown else "False",
            reason=reason,
            message=message,
            observed_generation=observed,
        )
        before = status.condition(kind)
        same = before is not None and before.status == condition.status
        result.append(condition.replace(last_transition_time=before.last_transition_time if before and same else now))
    return result


def policy(status: InventoryStatus, resource: str | None) -> OnChange:
    own = next((each.on_change for each in status.resources if each.name == resource), None)
    return overlay(status.on_change, own) or OnChange()


def wants_taint(status: InventoryStatus) -> bool:
    for expectation, _ in shortfalls(status):
        resources = {each.resource for each in _meant(expectation, status.devices)}
        if not resources:  # All are gone, so they may have belonged to any resource that has no device left.
            empty = {each.name for each in status.resources} - {each.resource for each in status.devices}
            resources = {expectation.resource} if expectation.resource else {None, *empty}
        if any(policy(status, resource).taint for resource in resources):
            return True
    return False
