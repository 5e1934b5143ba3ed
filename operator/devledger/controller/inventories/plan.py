"""What the operator concludes from an inventory: whether to trust it, its conditions, and a lost node's holds. Pure."""

from collections.abc import Sequence
from datetime import datetime

from devledger.api.core import Node
from devledger.api.kinds import DeviceHistory
from devledger.api.model import Json
from devledger.api.reasons import ConditionType, InventoryReason
from devledger.api.status import Assignment, Condition, InventoryStatus, SourceState
from devledger.history.buffer import key_of
from devledger.reactions.expectations import Tally, tallies
from devledger.reactions.facts import NodeFacts, Verdict

_NOT_READY = (InventoryReason.INVALID_SPEC, InventoryReason.TOO_MANY_DEVICES, InventoryReason.STATUS_TOO_LARGE)
_NODE_LOST = "NodeLost"


def ready_reason(status: InventoryStatus) -> str | None:
    ready = status.condition(ConditionType.READY)
    return ready.reason if ready else None


def why_untrusted(
    status: InventoryStatus,
    *,
    node_exists: bool = True,
    silent: bool | None = False,
    unwritten: str | None = None,
    unreadable: str | None = None,
) -> Verdict | None:
    """Why the whole status may not show the node as it is. While `silent` is not known, the last verdict stands."""
    if silent is None:
        silent = ready_reason(status) == InventoryReason.AGENT_SILENT
    if not node_exists:
        return Verdict(InventoryReason.NODE_NOT_FOUND, "there is no node with this name")
    if unreadable:
        return Verdict(InventoryReason.STATUS_UNREADABLE, f"the operator cannot read {unreadable}")
    if unwritten is not None and not silent:
        return Verdict(InventoryReason.STATUS_NOT_WRITTEN, f"the agent cannot write its report: {unwritten}")
    if status.fingerprint is None:
        message = "no agent has reported yet; check that its pod runs on this node"
        return Verdict(InventoryReason.WAITING_FOR_AGENT, message)
    if silent:
        message = "the agent has missed three renewals of its Lease; this is its last report"
        return Verdict(InventoryReason.AGENT_SILENT, message)
    return None


def _ready(node: NodeFacts) -> Verdict:
    if node.untrusted:
        return node.untrusted
    if wrong := [problem for problem in node.status.problems if problem.reason in _NOT_READY]:
        more = f" (and {len(wrong) - 1} more in status.problems)" if wrong[1:] else ""
        message = ": ".join(filter(None, (wrong[0].field, wrong[0].message))) + more
        return Verdict(InventoryReason(wrong[0].reason), message)
    for source in node.status.sources:
        if source.state is SourceState.FAILED:
            return Verdict(InventoryReason.SOURCE_FAILED, f"{source.name}: {source.message}")
    return Verdict(InventoryReason.READY, "the agent reports, and the spec is in force")


def _shortfall(tally: Tally) -> str:
    what = " ".join(filter(None, (tally.expectation.model, tally.expectation.resource, "devices")))
    cordoned = f" and in service, and {tally.cordoned} cordoned" if tally.cordoned else ""
    return f"{tally.healthy} of {tally.expectation.count} expected {what} are healthy{cordoned}"


def _as_expected(node: NodeFacts, counted: Sequence[Tally]) -> tuple[str, Verdict]:
    if short := [_shortfall(tally) for tally in counted if tally.short and not tally.untrusted]:
        return "False", Verdict(InventoryReason.DEVICES_MISSING, "; ".join(short))
    if untrusted := next((tally.untrusted for tally in counted if tally.untrusted), node.untrusted):
        return "Unknown", untrusted
    message = "the expected devices are healthy" if counted else "nothing is expected"
    excused = [_shortfall(tally) for tally in counted if tally.healthy < tally.expectation.count]
    return "True", Verdict(InventoryReason.AS_EXPECTED, "; ".join(excused) or message)


def _expected(counted: Sequence[Tally]) -> str | None:
    """Like `7/8`, or with a cordoned one `7+1/8`. A surplus of one kind does not make up for a lack of another."""
    wanted = sum(tally.expectation.count for tally in counted)
    healthy = sum(min(tally.healthy, tally.expectation.count) for tally in counted)
    cordoned = wanted - healthy - sum(tally.lacking for tally in counted)
    if any(tally.untrusted for tally in counted):
        return f"?/{wanted}"
    return f"{healthy}{f'+{cordoned}' if cordoned else ''}/{wanted}" if counted else None


def status_patch(node: NodeFacts, generation: int, now: datetime) -> Json:
    """The fields of the status that differ from what the operator concludes."""
    status, counted, ready = node.status, tallies(node), _ready(node)
    # Health checks wait for `observedGeneration`, so while an agent reports it is the one that the agent has read.
    observed = generation if node.untrusted else status.observed_generation
    conditions = []
    for kind, holds, (reason, message) in (
        (ConditionType.READY, str(ready.reason is InventoryReason.READY), ready),
        (ConditionType.AS_EXPECTED, *_as_expected(node, counted)),
    ):
        before = status.condition(kind)
        since = before.last_transition_time if before and before.status == holds else now
        fields = {"type": kind, "status": holds, "reason": reason, "message": message}
        conditions.append(Condition(**fields, observed_generation=observed, last_transition_time=since))
    patch: Json = {}
    if conditions != status.conditions:
        patch["conditions"] = [condition.to_json() for condition in conditions]
    if (expected := _expected(counted)) != status.expected:
        patch["expected"] = expected
    return patch


def lost_holds(status: InventoryStatus, renewed_at: datetime | None) -> list[Assignment]:
    """The holds of a node that has gone. Those that were live end when it was last heard."""
    times = [renewed_at, *(change.time for change in status.changes)]
    heard = max(filter(None, times + [hold.ended_at or hold.started_at for hold in status.assignments]), default=None)
    return [
        hold if hold.ended_at else hold.replace(ended_at=heard, end_estimated=True, outcome=_NODE_LOST)
        for hold in status.assignments
    ]


def node_returned(history: DeviceHistory, status: InventoryStatus) -> DeviceHistory:
    """Without the holds that were given up as lost, but that the node's agent now reports as live."""
    live = {key_of(hold) for hold in status.assignments if hold.ended_at is None}
    kept = [hold for hold in history.holds if hold.outcome != _NODE_LOST or key_of(hold) not in live]
    return history.replace(holds=kept, count=len(kept), node_gone_at=None)


def stale_resources(status: InventoryStatus, node: Node) -> list[str]:
    """What the Node still lists from its time under a device plugin. Kubernetes 1.34 sends no limit of it to DRA."""
    stale = (each.resource for each in status.problems if each.reason == "StaleAllocatable")
    return [name for name in stale if name and node.capacity.get(name) == 0]
