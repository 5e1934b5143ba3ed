"""`Verdict`: whether a cordoned device is really kept from new pods, and if not, why."""

from collections.abc import Sequence
from typing import NamedTuple

from devledger.api.cordon import CordonPhase, EnforcedBy, WaitingFor

_PHASES_FROM_WORST = (CordonPhase.NOT_ENFORCED, CordonPhase.PENDING, CordonPhase.CORDONED)


class Verdict(NamedTuple):
    enforced_by: EnforcedBy = EnforcedBy.AGENT
    phase: CordonPhase = CordonPhase.CORDONED
    """`Cordoned`, `Pending` or `NotEnforced`."""
    message: str = ""
    """Why the phase is not `Cordoned`."""
    waiting_for: WaitingFor | None = None
    blockers: tuple[str, ...] = ()
    """The names of the blocker pods that hold the device."""
    test_pod_uids: frozenset[str] = frozenset()
    """The pods to which the device is handed over on purpose."""


LEFT_TO_AGENT = Verdict()
"""The verdict where no other plugin or driver serves the device. Only the agent then has to act."""


def combine_verdicts(verdicts: Sequence[Verdict]) -> Verdict:
    """Returns the verdict on a cordon that covers several rows. It is in force only as far as the worst of them."""
    if not verdicts:
        return LEFT_TO_AGENT
    worst = min(verdicts, key=lambda verdict: _PHASES_FROM_WORST.index(verdict.phase))
    blockers: set[str] = set()
    test_pod_uids: set[str] = set()
    for verdict in verdicts:
        blockers.update(verdict.blockers)
        test_pod_uids.update(verdict.test_pod_uids)
    return worst._replace(blockers=tuple(sorted(blockers)), test_pod_uids=frozenset(test_pod_uids))
