"""Scores the evidence that one device or node is bad, from its failed runs and from its hardware errors.

Bad hardware spoils a fraction of the runs that would otherwise have succeeded. That fraction is its *severity*:

    P(success) = (1 - the run's failure chance on sound hardware) * (1 - severity)

The score is a log Bayes factor: how much more probable the runs' results are if the hardware is bad than if it is
sound. Neither the severity is known, nor since when it has been bad. So the factor is averaged over several severities,
and over several windows: all of its runs, and only its last 8, 12, 18 and so on.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from devledger.history.runs import Run
from devledger.history.trials import HardwareError

_SEVERITIES = (0.3, 0.5, 0.85)
_SHORTEST_WINDOW = 8
_ALWAYS_BAD_PRIOR = 0.5
"""The prior probability that bad hardware was bad from its first run.

Otherwise it went bad at any later run alike, so the recent windows share the rest in proportion to their lengths.
"""

_SAME_OCCASION_SECONDS = 3600
"""One fault often logs several errors. Those that follow each other within this time are one occasion."""
_REPEAT_SECONDS = 30 * 86400


class Evidence(NamedTuple):
    """The score of one device or node, with the runs that it rests on."""

    score: float
    runs: Sequence[Run]
    """The runs of the window that fits best."""
    is_recent: bool
    """Whether that window leaves out earlier runs."""

    @property
    def failures(self) -> list[Run]:
        return [run for run in self.runs if run.failed]


def evaluate_runs(runs: Sequence[Run]) -> Evidence:
    """Scores the runs of one device or node, which must come with the earliest first."""
    score_by_length = {}
    for length, prior in _list_windows(len(runs)).items():
        score_by_length[length] = math.log(prior) + _compute_log_bayes_factor(runs[len(runs) - length :])
    score = _log_sum_exp(list(score_by_length.values()))

    # With no sign of a fault, the shortest window fits best only because it says least.
    length = max(score_by_length, key=score_by_length.__getitem__) if score > 0 else len(runs)
    return Evidence(score, runs[len(runs) - length :], is_recent=length < len(runs))


def _list_windows(run_count: int) -> dict[int, float]:
    """Maps the length of each window to the prior probability that bad hardware has been bad for just that long."""
    recent_lengths = []
    length = _SHORTEST_WINDOW
    while length < run_count:
        recent_lengths.append(length)
        length += length // 2
    if not recent_lengths:
        return {run_count: 1}
    priors = {run_count: _ALWAYS_BAD_PRIOR}
    for length in recent_lengths:
        priors[length] = (1 - _ALWAYS_BAD_PRIOR) * length / sum(recent_lengths)
    return priors


def _compute_log_bayes_factor(runs: Sequence[Run]) -> float:
    chances_of_failed_runs = [run.failure_chance for run in runs if run.failed]
    unspoilt_count = len(runs) - len(chances_of_failed_runs)
    log_ratios = []
    for severity in _SEVERITIES:
        log_ratio = unspoilt_count * math.log(1 - severity)
        for chance in chances_of_failed_runs:
            chance_if_bad = chance + (1 - chance) * severity
            log_ratio += math.log(chance_if_bad / chance)
        log_ratios.append(log_ratio)
    return _log_sum_exp(log_ratios) - math.log(len(_SEVERITIES))


def _log_sum_exp(log_values: Sequence[float]) -> float:
    """Returns the logarithm of the sum of values that are given as logarithms, without overflow."""
    largest = max(log_values)
    return largest + math.log(sum(math.exp(log_value - largest) for log_value in log_values))


def list_error_occasions(errors: Iterable[HardwareError]) -> list[float]:
    """Returns the time at which each burst of errors began, the earliest first."""
    occasions = []
    previous_time = -math.inf
    for error in sorted(errors):
        if error.time - previous_time > _SAME_OCCASION_SECONDS:
            occasions.append(error.time)
        previous_time = error.time
    return occasions


def has_repeated_errors(errors: Iterable[HardwareError]) -> bool:
    """Returns whether hardware errors occurred on two occasions within 30 days."""
    return any(later - earlier <= _REPEAT_SECONDS for earlier, later in pairwise(list_error_occasions(errors)))
