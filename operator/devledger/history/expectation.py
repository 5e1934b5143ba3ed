"""Estimates how likely each run was to fail on sound hardware, from the workload's runs before and after it.

A workload is modelled as a hidden Markov chain. At any time it has one of a few failure rates, from reliable through
flaky to broken, and now and then it changes to another. So a failure amid the workload's successes was unlikely, and
is evidence against the hardware. A failure amid its other failures was to be expected, and is hardly any.

A *belief* is a list with the probability of each rate. The forward-backward algorithm computes two for each run: one
from the earlier runs, and one from the later runs. The run's own result is in neither.

The chances are then scaled to fit the whole fleet, for two causes that no single workload shows: large runs may fail
more often than small ones, and in an outage everything fails at once.

Nothing is learnt from a run that follows a failure on the same device. Otherwise a dead card that takes pod after pod
would make their workload look broken.
"""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from devledger.history.runs import Run, group_runs

_ODDS_PRIOR = {1 / 8: 0.08, 1 / 3: 0.27, 1: 0.48, 3: 0.1, 9: 0.04}
"""Maps a workload's odds of failing, as a multiple of the fleet's odds, to the prior probability of that multiple."""
_BROKEN_RATE = 0.98
_PRIOR = [*_ODDS_PRIOR.values(), 1 - sum(_ODDS_PRIOR.values())]
"""The belief about a workload of which nothing is known. Its last entry is for `_BROKEN_RATE`."""
_CHANGE_PROBABILITY = 0.02
"""The probability that a workload draws a new rate from the prior between two runs."""

_LOWEST_FLEET_RATE = 0.02
"""Near zero, a single failure would count as strong evidence."""

_RUNS_PER_PERIOD = 50
_OUTAGE_ODDS = 1.5
"""A period counts as an outage if its runs' odds of failing were at least this many times the expected odds."""
_PSEUDO_COUNT = 3
"""This many failures and successes are added to both sides of a comparison, so that a few runs change little."""


def estimate_failure_chances(runs: Sequence[Run]) -> None:
    """Sets the `failure_chance` of each run. The runs must come with the earliest start first."""
    rates = _list_possible_rates(_select_informative(runs))
    for runs_of_workload in group_runs(runs, attrgetter("workload")).values():
        _estimate_from_workload(runs_of_workload, rates)

    for similar_runs in group_runs(runs, _classify_run).values():
        _rescale_chances(similar_runs, _compute_excess_odds(similar_runs))

    for start in range(0, len(runs), _RUNS_PER_PERIOD):
        runs_of_period = runs[start : start + _RUNS_PER_PERIOD]
        excess_odds = _compute_excess_odds(runs_of_period)
        if excess_odds >= _OUTAGE_ODDS:
            _rescale_chances(runs_of_period, excess_odds)


def _select_informative(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if not run.follows_failure]


def _estimate_from_workload(runs: Sequence[Run], rates: Sequence[float]) -> None:
    beliefs_from_later_runs = list(_follow_workload(reversed(runs), rates))
    for run, from_earlier in zip(runs, _follow_workload(runs, rates), strict=True):
        from_later = beliefs_from_later_runs.pop()
        # Both beliefs include the prior, which must count only once.
        beliefs = zip(from_earlier, from_later, _PRIOR, strict=True)
        weights = [earlier * later / prior for earlier, later, prior in beliefs]
        run.failure_chance = sum(weight * rate for weight, rate in zip(weights, rates, strict=True)) / sum(weights)


def _classify_run(run: Run) -> tuple[bool, int]:
    """Returns a key that is the same for runs of the same kind and of about the same size."""
    return run.is_service, len(run.hardware).bit_length()


def _compute_excess_odds(runs: Sequence[Run]) -> float:
    """Returns the observed odds of failing among these runs, as a multiple of the expected odds."""
    runs = _select_informative(runs)
    failures = sum(run.failed for run in runs)
    expected_failures = sum(run.failure_chance for run in runs)
    observed_odds = (failures + _PSEUDO_COUNT) / (len(runs) - failures + _PSEUDO_COUNT)
    expected_odds = (expected_failures + _PSEUDO_COUNT) / (len(runs) - expected_failures + _PSEUDO_COUNT)
    return observed_odds / expected_odds


def _rescale_chances(runs: Iterable[Run], odds_multiple: float) -> None:
    for run in runs:
        run.failure_chance = _multiply_odds(run.failure_chance, odds_multiple)


def _multiply_odds(probability: float, multiple: float) -> float:
    odds = multiple * probability / (1 - probability)
    return odds / (1 + odds)


def _list_possible_rates(runs: Sequence[Run]) -> list[float]:
    """Returns the failure rate that each entry of a belief stands for."""
    # Ten made-up runs, of which one failed, keep a small sample from giving an extreme rate.
    fleet_rate = max((sum(run.failed for run in runs) + 1) / (len(runs) + 10), _LOWEST_FLEET_RATE)
    rates = [_multiply_odds(fleet_rate, multiple) for multiple in _ODDS_PRIOR]
    return [*rates, _BROKEN_RATE]


def _follow_workload(runs: Iterable[Run], rates: Sequence[float]) -> Iterator[list[float]]:
    """Yields the belief before each run, given the results of the runs that came before it in `runs`."""
    success_rates = [1 - rate for rate in rates]
    belief = _PRIOR
    for run in runs:
        yield belief
        if run.follows_failure:
            continue
        likelihoods = rates if run.failed else success_rates
        weights = [probability * likelihood for probability, likelihood in zip(belief, likelihoods, strict=True)]
        scale = (1 - _CHANGE_PROBABILITY) / sum(weights)
        belief = [scale * weight + _CHANGE_PROBABILITY * prior for weight, prior in zip(weights, _PRIOR, strict=True)]
