"""Finds the failures among some holds, and tells which of them may have caused others.

The pods of a distributed job depend on each other. When one dies, its peers fail at a timeout or are deleted, so only
the first failure tells anything. A hold does not say whether its pod had such peers. So pods of one owner that ran at
the same time count as peers, unless they are the replicas of a Deployment or a DaemonSet.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto

from devledger.api.core import Pod, Termination
from devledger.api.status import EndedBy
from devledger.history.outcomes import LOST_CONTAINER_REASONS, Outcome
from devledger.history.records import HoldRecord

PEER_TIMEOUT = timedelta(hours=1)
"""How long a pod may outlive the peer that takes it down. PyTorch's collectives time out after 10 or 30 minutes."""
CLOCK_TOLERANCE = timedelta(seconds=2)
"""Times are whole seconds by each node's own clock, so the order of two that are this close is not known."""

_OUT_OF_MEMORY = "OOMKilled"
_OWNERS_OF_REPLICAS = ("ReplicaSet/", "DaemonSet/")


class FailureKind(Enum):
    CRASH = auto()
    OUT_OF_MEMORY = auto()
    PREEMPTION = auto()
    DISRUPTION = auto()
    """The cluster ended the pod in another way: it was evicted, refused, lost with its node, or denied its files."""
    DISAPPEARANCE = auto()
    """Nobody saw how the pod ended."""


@dataclass(frozen=True, eq=False)
class Failure:
    """A pod's bad end, or else its latest restart in place."""

    hold: HoldRecord
    kind: FailureKind
    time: datetime | None
    exit_code: int | None
    is_restart: bool = False

    @property
    def earliest_time(self) -> datetime:
        """The time by which failures are ordered. A restart at an unknown time was not before the pod's start."""
        return self.time or self.hold.started_at

    @property
    def exact_time(self) -> datetime | None:
        """The time, unless the pod may have ended before it. A lost node's pods end at their time or later."""
        may_be_earlier = self.hold.end_estimated and self.hold.outcome != Outcome.NODE_LOST
        return None if may_be_earlier and not self.is_restart else self.time


def list_failures(holds: Sequence[HoldRecord], live_pods: Mapping[str, Pod]) -> list[Failure]:
    """Returns at most one failure for each pod, the earliest first."""
    failures = []
    for hold in holds:
        kind = _classify_end(hold)
        if kind:
            failures.append(Failure(hold, kind, hold.ended_at, hold.exit_code))
        elif hold.restarts:
            failures.append(_build_restart(hold, live_pods.get(hold.pod_uid)))
    return sorted(failures, key=lambda failure: (failure.earliest_time, failure.hold.pod))


def _classify_end(hold: HoldRecord) -> FailureKind | None:
    """Returns None for a pod that runs, succeeded, was deleted by a user, or went on with other devices."""
    if hold.failed:
        # The kubelet's reason is kept only in the outcome, whose form is `Failed: REASON, exit code N`.
        ran_out_of_memory = (hold.outcome or "").startswith(f"{Outcome.FAILED}: {_OUT_OF_MEMORY}")
        return FailureKind.OUT_OF_MEMORY if ran_out_of_memory else FailureKind.CRASH
    if hold.outcome == Outcome.PREEMPTED:
        return FailureKind.PREEMPTION
    if hold.ended_by in (EndedBy.CLUSTER, EndedBy.NODE) and hold.outcome != Outcome.REALLOCATED:
        return FailureKind.DISRUPTION
    return FailureKind.DISAPPEARANCE if hold.ended_by is EndedBy.UNKNOWN else None


def _build_restart(hold: HoldRecord, pod: Pod | None) -> Failure:
    """A hold only counts its restarts. The time and the reason of the latest are in the pod, while that exists."""
    run = _find_last_restarted_run(hold, pod) if pod else None
    crash = FailureKind.DISRUPTION if hold.lacks_files else FailureKind.CRASH
    if run is None:
        exit_code = None if hold.outcome == Outcome.SUCCEEDED else hold.exit_code
        return Failure(hold, crash, None, exit_code, is_restart=True)
    if run.reason in LOST_CONTAINER_REASONS:
        return Failure(hold, FailureKind.DISRUPTION, run.finished_at, None, is_restart=True)
    kind = FailureKind.OUT_OF_MEMORY if run.reason == _OUT_OF_MEMORY else crash
    return Failure(hold, kind, run.finished_at, run.exit_code, is_restart=True)


def _find_last_restarted_run(hold: HoldRecord, pod: Pod) -> Termination | None:
    runs = []
    for status in pod.all_statuses:
        if status.name in hold.containers and status.last_terminated:
            runs.append(status.last_terminated)
    return max(runs, key=lambda run: run.finished_at or hold.started_at, default=None)


def was_peer_at(hold: HoldRecord, other: HoldRecord, time: datetime) -> bool:
    """Returns whether `hold` ran at that time, and may have depended on the pod `other`."""
    if hold is other or hold.owner != other.owner or (hold.owner or "").startswith(_OWNERS_OF_REPLICAS):
        return False
    return hold.started_at < time and (hold.ended_at is None or time <= hold.ended_at)


def _may_follow_from(failure: Failure, earlier: Failure) -> bool:
    """Returns whether the pod may have failed only because a peer did."""
    if failure.time is None or earlier.time is None:
        return False
    is_in_time = earlier.time <= failure.time <= earlier.time + PEER_TIMEOUT
    return is_in_time and was_peer_at(failure.hold, earlier.hold, earlier.time)


def trace_incident(failures: Sequence[Failure], holds: Sequence[HoldRecord]) -> list[Failure]:
    """Returns the latest failure with those that may have led to it, the earliest first.

    A Job replaces a failed pod while its peers still wait for it. The replacement cannot join them, and fails too. So
    two failures also belong together if one pod ran through both, and then went down.
    """
    *earlier_failures, latest = failures
    peers = list_fallen_peers(latest, holds)
    oldest_peer = min(peers, key=lambda peer: peer.started_at, default=None)
    incident = [latest]
    for earlier in reversed(earlier_failures):
        if latest.earliest_time - earlier.earliest_time > PEER_TIMEOUT:
            break
        is_bridged = oldest_peer and earlier.time and was_peer_at(oldest_peer, earlier.hold, earlier.time)
        if is_bridged or any(_may_follow_from(failure, earlier) for failure in reversed(incident)):
            incident.append(earlier)
    return incident[::-1]


def list_fallen_peers(failure: Failure, holds: Sequence[HoldRecord]) -> list[HoldRecord]:
    """Returns the pods that ran at the time of the failure, and that failed or were deleted soon after it."""
    if failure.time is None:
        return []
    peers = []
    for hold in holds:
        if hold.ended_at is None or hold.outcome == Outcome.SUCCEEDED:
            continue
        ended_soon = -CLOCK_TOLERANCE <= hold.ended_at - failure.time <= PEER_TIMEOUT
        if ended_soon and was_peer_at(hold, failure.hold, min(failure.time, hold.ended_at)):
            peers.append(hold)
    return peers


def find_peer_that_left_before(failure: Failure, holds: Sequence[HoldRecord]) -> HoldRecord | None:
    """Returns the first pod whose failure or deletion may have taken this one down."""
    if failure.time is None:
        return None
    departures = []
    for hold in holds:
        if hold.ended_at is None or hold.outcome == Outcome.SUCCEEDED:
            continue
        is_in_time = failure.time - PEER_TIMEOUT <= hold.ended_at < failure.time
        if is_in_time and was_peer_at(failure.hold, hold, hold.ended_at):
            departures.append(hold)
    return min(departures, key=lambda hold: hold.ended_at or hold.started_at, default=None)
