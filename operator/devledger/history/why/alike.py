"""Tells whether a workload fails in the same way on whichever device it gets.

One silently bad card can take a whole distributed job down, and every pod then has the same exit code. So failures
count only if none of them can have caused another, and if no single device or node can be behind all of them.
"""

from collections.abc import Sequence
from datetime import timedelta

from devledger.api.device_errors import LogCoverage
from devledger.history.errors import was_disturbed_around
from devledger.history.outcomes import Outcome
from devledger.history.records import UNKNOWN, HoldRecord
from devledger.history.why.failures import Failure, FailureKind, find_peer_that_left_before, list_fallen_peers

_FAILURES_NEEDED = 3
_MOST_COMPARED = 200
"""Only this many of the latest failures are compared, since each comparison reads all holds."""
_START_UP = timedelta(minutes=1)
_SAME_AGE = timedelta(seconds=3)
_EXIT_CODES_OF_KILLS = (137, 143)  # SIGKILL and SIGTERM come from outside, as at a deadline.


def find_alike_failures(failure: Failure, others: Sequence[Failure], holds: Sequence[HoldRecord]) -> list[Failure]:
    """Returns enough failures like this one to blame the workload, itself included, or else an empty list.

    `others` come earliest first. The caller leaves out those for which the hardware may be to blame.
    """
    is_own_exit = failure.exit_code and failure.exit_code not in _EXIT_CODES_OF_KILLS
    if not is_own_exit or not _list_hardware([failure.hold]) or _was_disturbed(failure):
        return []
    similar = [other for other in others if other.kind is FailureKind.CRASH and other.exit_code == failure.exit_code]
    similar = [other for other in similar if not _was_disturbed(other)]
    candidates = [failure, *reversed(similar[-_MOST_COMPARED:])]

    at_start_up = [candidate for candidate in candidates if _failed_together_at_start_up(candidate, failure)]
    witnesses = _pick_on_separate_devices(at_start_up)
    if len(witnesses) < _FAILURES_NEEDED:
        witnesses = _pick_independent(candidates, holds)
    if len(witnesses) < _FAILURES_NEEDED or failure not in witnesses or _may_be_the_node(witnesses, holds):
        return []
    return witnesses


def _was_disturbed(failure: Failure) -> bool:
    """One stranger that takes every card of a node makes a sound workload fail alike on all of them."""
    return was_disturbed_around(failure.hold.disturbances, failure.time.timestamp() if failure.time else None)


def _failed_together_at_start_up(failure: Failure, other: Failure) -> bool:
    """A pod that is still starting waits for a missing peer. So pods that die at the same early age did so alone."""
    if failure.time is None or other.time is None:
        return False
    if failure.hold.kernel_log is not LogCoverage.COMPLETE:
        return False  # An error that nobody saw may have taken all of them down at once.
    if other.hold.started_at > failure.time or failure.hold.started_at > other.time:
        return False
    age = failure.time - failure.hold.started_at
    other_age = other.time - other.hold.started_at
    return age <= _START_UP and abs(age - other_age) <= _SAME_AGE


def _pick_independent(candidates: Sequence[Failure], holds: Sequence[HoldRecord]) -> list[Failure]:
    """Returns the failures that were each the first of their peers, unless one device took part in all of them."""
    firsts = [candidate for candidate in candidates if not find_peer_that_left_before(candidate, holds)]
    witnesses = _pick_on_separate_devices(firsts)
    hardware_of_attempts = []
    for witness in witnesses:
        hardware_of_attempts.append(_list_hardware([witness.hold, *list_fallen_peers(witness, holds)]))
    if witnesses and set.intersection(*hardware_of_attempts):
        return []
    return witnesses


def _pick_on_separate_devices(candidates: Sequence[Failure]) -> list[Failure]:
    picked = []
    hardware_seen: set[tuple[str, str]] = set()
    for candidate in candidates:
        hardware = _list_hardware([candidate.hold])
        if hardware and hardware.isdisjoint(hardware_seen):
            picked.append(candidate)
            hardware_seen |= hardware
    return picked


def _list_hardware(holds: Sequence[HoldRecord]) -> set[tuple[str, str]]:
    """Returns the node and the ID of each known device. The MIG devices of one GPU count as that GPU."""
    hardware: set[tuple[str, str]] = set()
    for hold in holds:
        hardware.update((hold.node, use.parent or use.id) for use in hold.uses if use.id != UNKNOWN)
    return hardware


def _may_be_the_node(witnesses: Sequence[Failure], holds: Sequence[HoldRecord]) -> bool:
    """Returns whether the failures were all on one node, while the workload succeeded only on others."""
    failing_nodes = {witness.hold.node for witness in witnesses}
    succeeding_nodes = {hold.node for hold in holds if hold.outcome == Outcome.SUCCEEDED}
    return len(failing_nodes) == 1 and bool(succeeding_nodes) and failing_nodes.isdisjoint(succeeding_nodes)
