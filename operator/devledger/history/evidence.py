"""Scores the evidence that one device is bad.

The score is a log Bayes factor: how much more probable the device's results are if it is bad than if it is healthy.
A score above 0 favours "bad". `likelihood.py` defines both hypotheses.

A high failure rate alone proves little, because of confounders. So a device must stand out in two comparisons, and
its score is the lower of the two:

1. With the rest of the fleet. The base rate is that of attempts of the same size on other devices, or that of other
   devices during the same time if it is higher. This controls for large jobs and for outages.
2. With the same jobs on other devices (`job_model.py`). This controls for workloads that fail often by themselves.

A device may have gone bad only recently, and a long healthy past would hide that. So the first comparison also tries
change points: windows of the last 8, 16, 32, ... attempts. Each window is penalised by its prior probability, and the
one with the highest score is used for both comparisons.

Jobs and families that fail wherever they run are called broken, and their attempts count against no device.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from devledger.history.attempts import Attempt, group_attempts
from devledger.history.job_model import JobModel
from devledger.history.likelihood import SEVERITIES, Counts, estimate_failure_rate, log_likelihood, log_mean_exp

_SHORTEST_WINDOW = 8
_ALWAYS_BAD_PRIOR = 0.8
"""The prior probability that a bad device was bad from its first attempt. The recent windows share the rest equally."""

_BROKEN_MIN_FAILURES = 3
_BROKEN_MIN_FAILURE_RATE = 0.9


class Assessment(NamedTuple):
    """The score of one device, with the observations that it rests on."""

    score: float
    window_length: int
    """How many of the device's latest attempts were used."""
    is_recent_window: bool
    """Whether those are fewer than all of its attempts."""
    failures: list[Attempt]
    """The failed attempts in the window."""
    other_devices: Counts
    """The attempts without this device during the window or, if there were none, at any time."""
    broken_job_failures: int
    """How many of the device's failures were left out because their jobs fail everywhere."""


class Evidence:
    """An index of a fleet's attempts, from which any of its devices can be assessed."""

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        """`attempts` must be in the order of their ends."""
        # Only retried jobs are grouped. Most jobs have one attempt, and a list for each would be most of the memory.
        attempt_count_by_job = Counter(attempt.job for attempt in attempts)
        retried = (attempt for attempt in attempts if attempt_count_by_job[attempt.job] > 1)
        by_retried_job = group_attempts(retried, attrgetter("job"))
        by_family = group_attempts(attempts, attrgetter("family"))
        broken_jobs = _find_broken(by_retried_job)
        broken_families = _find_broken(by_family)

        self._attempts: list[Attempt] = []
        """The attempts that are not of broken jobs."""
        self._indexes_by_device: defaultdict[int, list[int]] = defaultdict(list)
        """Where each device's attempts are in `_attempts`."""
        self._failures_before = array("L", [0])  # A list would need an int object for each entry.
        """Prefix sums of the failures in `_attempts`, which give the counts of any range in constant time."""
        self._broken_job_failures: Counter[int] = Counter()
        for attempt in attempts:
            if attempt.job not in broken_jobs and attempt.family not in broken_families:
                self._add(attempt)
            elif attempt.failed:
                self._broken_job_failures.update(attempt.devices)

        self._fleet_counts = self._count_range(0, len(self._attempts))
        self._counts_by_size = _count_by_size(self._attempts)
        fleet_failure_rate = estimate_failure_rate(self._fleet_counts)
        self._job_model = JobModel(by_family, by_retried_job, len(attempt_count_by_job), fleet_failure_rate)

    def assess(self, device: int) -> Assessment:
        """Returns the assessment of the device with this number."""
        attempts = [self._attempts[index] for index in self._indexes_by_device[device]]
        best = max(self._compare_with_fleet(device, attempts), key=attrgetter("score"))
        if best.other_devices.total == 0:
            # Nothing ran without the device, so nothing shows that another one would have done better.
            return best._replace(score=min(best.score, 0))
        if best.score <= 0:
            # The cheap comparison has cleared the device, so the expensive one is skipped.
            return best

        log_prior = _window_log_prior(best.window_length, len(attempts))
        same_jobs_score = log_prior + self._job_model.log_bayes_factor(attempts[-best.window_length :])
        return best._replace(score=min(best.score, same_jobs_score))

    def _add(self, attempt: Attempt) -> None:
        index = len(self._attempts)
        self._attempts.append(attempt)
        for device in attempt.devices:
            self._indexes_by_device[device].append(index)
        self._failures_before.append(self._failures_before[-1] + attempt.failed)

    def _count_range(self, start: int, stop: int) -> Counts:
        """Returns the counts of `self._attempts[start:stop]`."""
        failed = self._failures_before[stop] - self._failures_before[start]
        return Counts(failed, stop - start - failed)

    def _compare_with_fleet(self, device: int, attempts: Sequence[Attempt]) -> Iterator[Assessment]:
        """Yields an assessment of all the device's attempts, and one of each recent window."""
        indexes = self._indexes_by_device[device]
        others_overall = self._fleet_counts.subtract(Counts.of(attempts))
        rate_for_sizes = self._estimate_rate_for_sizes(attempts, others_overall)

        for length in (len(attempts), *_recent_window_lengths(len(attempts))):
            failures = [attempt for attempt in attempts[-length:] if attempt.failed]
            counts = Counts(len(failures), length - len(failures))

            # When jobs fail on all devices for a while, the base rate rises with them, and no device is blamed.
            others_meanwhile = others_overall
            if attempts:
                others_meanwhile = self._count_range(indexes[-length], indexes[-1] + 1).subtract(counts)
            base_rate = max(rate_for_sizes, estimate_failure_rate(others_meanwhile, rate_for_sizes))

            if_bad = log_mean_exp([log_likelihood(counts, base_rate, severity) for severity in SEVERITIES])
            log_bayes_factor = if_bad - log_likelihood(counts, base_rate)
            yield Assessment(
                score=_window_log_prior(length, len(attempts)) + log_bayes_factor,
                window_length=length,
                is_recent_window=length < len(attempts),
                failures=failures,
                other_devices=others_meanwhile if others_meanwhile.total else others_overall,
                broken_job_failures=self._broken_job_failures[device],
            )

    def _estimate_rate_for_sizes(self, attempts: Sequence[Attempt], others_overall: Counts) -> float:
        """Returns the failure rate that other devices would have with the same mix of attempt sizes.

        The rate is stratified by size because an attempt with more devices has more ways to fail.
        """
        overall_rate = estimate_failure_rate(others_overall)
        if not attempts:
            return overall_rate
        expected_failures = 0.0
        for size_class, counts in _count_by_size(attempts).items():
            others_of_size = self._counts_by_size[size_class].subtract(counts)
            expected_failures += counts.total * estimate_failure_rate(others_of_size, overall_rate)
        return expected_failures / len(attempts)


def _count_by_size(attempts: Sequence[Attempt]) -> dict[int, Counts]:
    by_size = group_attempts(attempts, attrgetter("size_class"))
    return {size_class: Counts.of(group) for size_class, group in by_size.items()}


def _find_broken(groups: Mapping[int, Sequence[Attempt]]) -> set[int]:
    """Returns the jobs or families that fail wherever they run.

    A group does not count if one device took part in all of its failures, because that device may be the cause.
    """
    broken = set()
    for key, attempts in groups.items():
        devices_of_failures = [attempt.devices for attempt in attempts if attempt.failed]
        if len(devices_of_failures) < max(_BROKEN_MIN_FAILURES, _BROKEN_MIN_FAILURE_RATE * len(attempts)):
            continue
        in_every_failure = set(devices_of_failures[0]).intersection(*devices_of_failures)
        if not in_every_failure:
            broken.add(key)
    return broken


def _recent_window_lengths(attempt_count: int) -> list[int]:
    """Returns 8, 16, 32 and so on, up to half of a device's attempts."""
    lengths = []
    length = _SHORTEST_WINDOW
    while 2 * length <= attempt_count:
        lengths.append(length)
        length *= 2
    return lengths


def _window_log_prior(length: int, attempt_count: int) -> float:
    """Returns the log prior probability that a bad device has been bad for exactly its last `length` attempts."""
    if length == attempt_count:
        return math.log(_ALWAYS_BAD_PRIOR)
    return math.log((1 - _ALWAYS_BAD_PRIOR) / len(_recent_window_lengths(attempt_count)))
