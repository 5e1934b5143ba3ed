"""What the operator concludes from an inventory. Nothing here does I/O.

It decides whether the agent's report can be trusted, computes the conditions `Ready` and `AsExpected`, and ends the
holds of a node that has gone.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from devledger.api.core import Node
from devledger.api.kinds import DeviceHistory
from devledger.api.model import Json
from devledger.api.reasons import ConditionType, InventoryReason
from devledger.api.status import Assignment, InventoryStatus, SourceState
from devledger.controller.conditions import make_condition
from devledger.history import outcomes
from devledger.history.buffer import identify_hold
from devledger.history.errors import coverage_of_unreported_end
from devledger.history.outcomes import Outcome
from devledger.reactions.expectations import Tally, tally_expectations
from devledger.reactions.facts import Distrust, NodeFacts

_NOT_READY_PROBLEMS = (InventoryReason.INVALID_SPEC, InventoryReason.TOO_MANY_DEVICES, InventoryReason.STATUS_TOO_LARGE)


class _Evaluation(NamedTuple):
    """The part of a condition that follows from the node's present state."""

    status: Literal["True", "False", "Unknown"]
    reason: InventoryReason
    message: str


def get_ready_reason(status: InventoryStatus) -> str | None:
    ready = status.condition(ConditionType.READY)
    return ready.reason if ready else None


def find_reason_to_distrust(
    status: InventoryStatus,
    *,
    node_exists: bool = True,
    silent: bool | None = False,
    write_error: str | None = None,
    parse_error: str | None = None,
) -> Distrust | None:
    """Returns why the status as a whole may not show the node as it is, or None if it can be trusted.

    `silent` is None while the agent's liveness is undecided. The stored condition then stands, so that a restart of the
    operator changes nothing. `write_error` is the API server's reason for refusing the agent's status, and
    `parse_error` is why the operator cannot parse it.
    """
    if silent is None:
        silent = get_ready_reason(status) == InventoryReason.AGENT_SILENT
    if not node_exists:
        return Distrust(InventoryReason.NODE_NOT_FOUND, "there is no node with this name")
    if parse_error:
        return Distrust(InventoryReason.STATUS_UNREADABLE, f"the operator cannot read {parse_error}")
    if write_error is not None and not silent:
        return Distrust(InventoryReason.STATUS_NOT_WRITTEN, f"the agent cannot write its report: {write_error}")
    if status.fingerprint is None:
        message = "no agent has reported yet; check that its pod runs on this node"
        return Distrust(InventoryReason.WAITING_FOR_AGENT, message)
    if silent:
        message = "the agent has missed three renewals of its Lease; this is its last report"
        return Distrust(InventoryReason.AGENT_SILENT, message)
    return None


def _evaluate_ready(node: NodeFacts) -> _Evaluation:
    if node.untrusted:
        return _Evaluation("False", node.untrusted.reason, node.untrusted.message)
    problems = [problem for problem in node.status.problems if problem.reason in _NOT_READY_PROBLEMS]
    if problems:
        first = problems[0]
        message = ": ".join(part for part in (first.field, first.message) if part)
        if len(problems) > 1:
            message += f" (and {len(problems) - 1} more in status.problems)"
        return _Evaluation("False", InventoryReason(first.reason), message)
    for source in node.status.sources:
        if source.state is SourceState.FAILED:
            return _Evaluation("False", InventoryReason.SOURCE_FAILED, f"{source.name}: {source.message}")
    return _Evaluation("True", InventoryReason.READY, "the agent reports, and the spec is in force")


def _describe_shortfall(tally: Tally) -> str:
    expectation = tally.expectation
    devices = " ".join(word for word in (expectation.model, expectation.resource, "devices") if word)
    message = f"{tally.healthy_count} of {expectation.count} expected {devices} are healthy"
    if tally.cordoned_count:
        message += f" and in service, and {tally.cordoned_count} cordoned"
    return message


def _evaluate_as_expected(node: NodeFacts, node_tallies: Sequence[Tally]) -> _Evaluation:
    """A tally compares one entry of the spec's `expect` with the devices that the node has."""
    shortfalls = [_describe_shortfall(tally) for tally in node_tallies if tally.has_shortfall and not tally.untrusted]
    if shortfalls:
        return _Evaluation("False", InventoryReason.DEVICES_MISSING, "; ".join(shortfalls))
    for tally in node_tallies:
        if tally.untrusted:
            return _Evaluation("Unknown", tally.untrusted.reason, tally.untrusted.message)
    if node.untrusted:
        return _Evaluation("Unknown", node.untrusted.reason, node.untrusted.message)

    # A cordoned device is out of service on purpose. The condition stays true, and its message mentions the device.
    excused = [_describe_shortfall(tally) for tally in node_tallies if tally.healthy_count < tally.expectation.count]
    if excused:
        message = "; ".join(excused)
    elif node_tallies:
        message = "the expected devices are healthy"
    else:
        message = "nothing is expected"
    return _Evaluation("True", InventoryReason.AS_EXPECTED, message)


def _format_expected_column(node_tallies: Sequence[Tally]) -> str | None:
    """Returns a text like `7/8`, or `7+1/8` if one device is cordoned, or `?/8` if the count cannot be trusted."""
    if not node_tallies:
        return None
    expected = sum(tally.expectation.count for tally in node_tallies)
    if any(tally.untrusted for tally in node_tallies):
        return f"?/{expected}"
    # A surplus of one kind of device does not make up for a lack of another.
    healthy = sum(min(tally.healthy_count, tally.expectation.count) for tally in node_tallies)
    lacking = sum(tally.lacking_count for tally in node_tallies)
    cordoned = expected - healthy - lacking
    if cordoned:
        return f"{healthy}+{cordoned}/{expected}"
    return f"{healthy}/{expected}"


def build_status_patch(node: NodeFacts, generation: int, now: datetime) -> Json:
    """Returns those of the operator's status fields that differ from the stored ones. It is empty if none does."""
    status = node.status
    node_tallies = tally_expectations(node)
    # A GitOps health check waits until a condition's `observedGeneration` is the object's generation. While the agent
    # reports, a condition therefore names the generation that the agent has read, and not the latest.
    observed_generation = generation if node.untrusted else status.observed_generation
    evaluations = {
        ConditionType.READY: _evaluate_ready(node),
        ConditionType.AS_EXPECTED: _evaluate_as_expected(node, node_tallies),
    }
    conditions = []
    for condition_type, evaluation in evaluations.items():
        condition = make_condition(
            status.condition(condition_type),
            type=condition_type,
            status=evaluation.status,
            reason=evaluation.reason,
            message=evaluation.message,
            generation=observed_generation,
            now=now,
        )
        conditions.append(condition)

    patch: Json = {}
    if conditions != status.conditions:
        patch["conditions"] = [condition.to_json() for condition in conditions]
    expected = _format_expected_column(node_tallies)
    if expected != status.expected:
        patch["expected"] = expected
    return patch


def end_holds_of_lost_node(status: InventoryStatus, renewed_at: datetime | None) -> list[Assignment]:
    """Returns the holds of a node that has gone. The live ones end at the node's last sign of life."""
    signs_of_life = [change.time for change in status.changes]
    signs_of_life += [hold.ended_at or hold.started_at for hold in status.assignments]
    if renewed_at:
        signs_of_life.append(renewed_at)
    last_alive_at = max(signs_of_life, default=None)

    holds = []
    for hold in status.assignments:
        if hold.ended_at:
            holds.append(hold)
        else:
            lost = hold.replace(ended_at=last_alive_at, end_estimated=True, **outcomes.NODE_LOST._asdict())
            holds.append(lost.replace(kernel_log=coverage_of_unreported_end(hold)))
    return holds


def undo_node_loss(history: DeviceHistory, status: InventoryStatus) -> DeviceHistory:
    """Returns the history without `nodeGoneAt`, and without the lost holds that the agent reports as still live."""
    live_keys = {identify_hold(hold) for hold in status.assignments if hold.ended_at is None}
    kept_holds = [
        hold for hold in history.holds if hold.outcome != Outcome.NODE_LOST or identify_hold(hold) not in live_keys
    ]
    return history.replace(holds=kept_holds, count=len(kept_holds), node_gone_at=None)


def find_stale_allocatable(status: InventoryStatus, node: Node) -> list[str]:
    """Returns the resources that have moved to DRA, but that the Node still lists with a capacity of 0.

    The entry is left from the device plugin. While it is there, Kubernetes 1.34 does not pass a pod's limit on that
    resource to DRA.
    """
    resources = []
    for problem in status.problems:
        if problem.reason == "StaleAllocatable" and problem.resource and node.capacity.get(problem.resource) == 0:
            resources.append(problem.resource)
    return resources
