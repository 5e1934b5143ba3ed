"""How often `suspects` is right about fleets with realistic habits. It needs no cluster."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.figures import Figure, progress
from benchmarks.stage import Size
from benchmarks.working_fleet import DAYS, Habits, WorkingFleet
from devledger.history.suspects import rank

# None of these seeds was used in choosing the method's constants. Fleets of Deployments are quick to simulate.
_SEEDS = range(4_000_000, 4_000_020)
_MANY_SEEDS = range(4_000_000, 4_000_200)


class Case(NamedTuple):
    what: str
    habits: Habits
    target: float | None
    """The least share of faulty fleets whose fault is found, or the greatest share of healthy ones that are accused."""
    days: Sequence[int] = (DAYS,)
    """The days at whose end the fleet is judged."""
    seeds: Sequence[int] = _SEEDS


_EVERY_DAY = range(1, DAYS + 1)
CASES = [
    Case("Healthy fleets of Jobs ever accused, judged every day", Habits("jobs"), 0.05, _EVERY_DAY),
    Case("Healthy fleets of bare pods ever accused, judged every day", Habits("bare pods"), 0.05, _EVERY_DAY),
    Case("Bad card found, where a gang's peers fail 10 minutes later", Habits(gang_share=0.5, fault="card"), 0.9),
    Case(
        "Bad card found, where a gang's peers are deleted",
        Habits(gang_share=0.5, peers="are deleted", fault="card"),
        0.9,
    ),
    Case("Bad card found under bare pods", Habits("bare pods", fault="card"), None),
    Case("Bad node named as a node, and none of its cards", Habits(fault="node"), 0.9),
    Case("Card found that went bad 7 days ago", Habits(fault="card", fault_from_day=DAYS - 7), 0.6),
    Case("Bad card found under Deployments", Habits("deployments", fault="card"), 0.7, seeds=_MANY_SEEDS),
    Case("Healthy fleets of Deployments accused", Habits("deployments"), 0.05, seeds=_MANY_SEEDS),
    Case("Healthy fleets of Deployments ever accused, judged every day", Habits("deployments"), None, _EVERY_DAY),
]


def is_judged_rightly(habits: Habits, seed: int, days: Sequence[int] = (DAYS,)) -> bool:
    """Returns whether the fault is a suspect on each of the days, and nothing else is a suspect or undecided."""
    fleet = WorkingFleet(habits, seed)
    expected = {
        None: set(),
        "card": {(fleet.culprit.node, fleet.culprit.device, "yes")},
        "node": {(fleet.culprit.node, "", "yes")},
    }[habits.fault]
    for day in days:
        rows = rank(fleet.read_trials(day)).devices
        if {(row.node, row.device, row.verdict) for row in rows if row.verdict != "no"} != expected:
            return False
    return True


def _measure_case(case: Case) -> Figure:
    progress(case.what)
    total = len(case.seeds)
    right_count = sum(is_judged_rightly(case.habits, seed, case.days) for seed in case.seeds)
    count = right_count if case.habits.fault else total - right_count
    value = f"{count} of {total}"
    if case.target is None:
        return Figure(case.what, value)
    if case.habits.fault:
        return Figure(case.what, value, target=f"at least {case.target:.0%}", met=count / total >= case.target)
    return Figure(case.what, value, target=f"at most {case.target:.0%}", met=count / total <= case.target)


async def measure(size: Size) -> list[Figure]:
    return [_measure_case(case) for case in CASES]
