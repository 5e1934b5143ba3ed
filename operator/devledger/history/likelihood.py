"""The probability model that both comparisons of `evidence.py` share.

An attempt on healthy devices fails with some base rate. A bad device also fails a fraction of the attempts that would
have succeeded. That fraction is the device's *severity*, and a healthy device has severity 0:

    P(success) = (1 - base rate) * (1 - severity)

Probabilities are kept as natural logarithms, because a product over thousands of attempts would underflow.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from devledger.history.attempts import Attempt

SEVERITIES = (0.15, 0.3, 0.5, 0.75, 0.95)
"""The severities that a bad device may have. The prior over them is uniform."""

_PSEUDO_COUNT = 10
_LOWEST_RATE = 0.02
"""The floor of an estimated failure rate. Near zero, a single failure would count as strong evidence."""


class Counts(NamedTuple):
    """How many attempts of some set failed, and how many succeeded."""

    failed: int
    succeeded: int

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> "Counts":
        failed = sum(attempt.failed for attempt in attempts)
        return cls(failed, len(attempts) - failed)

    @property
    def total(self) -> int:
        return self.failed + self.succeeded

    def subtract(self, subset: "Counts") -> "Counts":
        return Counts(self.failed - subset.failed, self.succeeded - subset.succeeded)


def log_likelihood(counts: Counts, base_rate: float, severity: float = 0) -> float:
    """Returns the log-probability of a sequence of independent attempts with these counts."""
    success_rate = (1 - base_rate) * (1 - severity)
    return counts.failed * math.log(1 - success_rate) + counts.succeeded * math.log(success_rate)


def estimate_failure_rate(counts: Counts, prior_rate: float = 0.1) -> float:
    """Returns the observed failure rate, shrunk towards `prior_rate` so that a small sample cannot give an extreme.

    This is the posterior mean under a beta prior that weighs as much as `_PSEUDO_COUNT` attempts.
    """
    rate = (counts.failed + _PSEUDO_COUNT * prior_rate) / (counts.total + _PSEUDO_COUNT)
    return max(rate, _LOWEST_RATE)


def log_sum_exp(log_values: Sequence[float]) -> float:
    """Returns the logarithm of the sum of values that are given as logarithms, without underflow."""
    largest = max(log_values)
    return largest + math.log(sum([math.exp(log_value - largest) for log_value in log_values]))


def log_mean_exp(log_values: Sequence[float]) -> float:
    """Returns the logarithm of the mean of the values, which marginalises over a uniform prior."""
    return log_sum_exp(log_values) - math.log(len(log_values))
