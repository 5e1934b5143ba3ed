"""Compares a device with other devices that ran the same jobs, so that it is not blamed for unreliable workloads.

The model is hierarchical, and has three unknowns:

- Each family of jobs has a base failure rate, which is drawn from a discrete prior around the fleet's rate.
- Each job either fails at its family's rate, or is faulty and fails at a high rate of its own.
- The device is healthy, or bad with one of the `SEVERITIES`.

None of these is estimated. All are marginalised, so the result is a Bayes factor. A family that ran on no other device
therefore proves little: a high base rate explains its failures as well as a bad device does.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from devledger.history.attempts import Attempt, group_attempts
from devledger.history.likelihood import SEVERITIES, Counts, log_likelihood, log_mean_exp, log_sum_exp

_BROKEN_RATE = 0.99
"""The failure rate of a job or a family that practically always fails."""

_FAMILY_ODDS_PRIOR = {1 / 8: 0.05, 1 / 4: 0.12, 1 / 2: 0.28, 1: 0.39, 2: 0.1, 4: 0.04, 8: 0.01}
"""Maps a family's odds of failing, as a multiple of the fleet's odds, to the prior probability of that multiple."""
_BROKEN_FAMILY_PRIOR = 1 - sum(_FAMILY_ODDS_PRIOR.values())
"""The remaining families fail at `_BROKEN_RATE`."""

_FAULTY_JOB_RATE_PRIOR = {_BROKEN_RATE: 0.7, 0.75: 0.1, 0.5: 0.1, 0.25: 0.1}
"""Maps the failure rate of a faulty job to its prior probability."""
_LOWEST_FAULTY_JOB_SHARE = 0.01
_PSEUDO_JOBS = 10
"""This many healthy jobs are added to the count, so that a few jobs cannot make faulty ones seem the rule."""


class FleetPrior(NamedTuple):
    """The two parameters of the prior that are estimated from the fleet's own data (empirical Bayes)."""

    failure_rate: float
    faulty_job_share: float


class _JobCounts(NamedTuple):
    """All that a job's likelihood depends on."""

    everywhere: Counts
    on_device: Counts


class JobModel:
    """The model for one set of attempts."""

    def __init__(
        self,
        attempts_by_family: Mapping[int, Sequence[Attempt]],
        attempts_by_retried_job: Mapping[int, Sequence[Attempt]],
        job_count: int,
        fleet_failure_rate: float,
    ) -> None:
        self._attempts_by_family = attempts_by_family
        self._retried_jobs = {job: Counts.of(attempts) for job, attempts in attempts_by_retried_job.items()}
        # A job that was retried and still never succeeded is taken to be faulty.
        faulty_jobs = sum(counts.succeeded == 0 for counts in self._retried_jobs.values())
        faulty_job_share = max(faulty_jobs / (job_count + _PSEUDO_JOBS), _LOWEST_FAULTY_JOB_SHARE)
        self._prior = FleetPrior(fleet_failure_rate, faulty_job_share)
        self._healthy_cache: dict[int, list[float]] = {}

    def log_bayes_factor(self, attempts_on_device: Sequence[Attempt]) -> float:
        """Returns how much better a bad device explains these attempts than their jobs alone do."""
        # Families are independent given the severity, so their log-ratios add up.
        log_ratios = dict.fromkeys(SEVERITIES, 0.0)
        for family, attempts in group_attempts(attempts_on_device, attrgetter("family")).items():
            if_healthy = self._log_joint_if_healthy(family)
            marginal_if_healthy = log_sum_exp(if_healthy)
            jobs = self._count_jobs(attempts)
            for severity in SEVERITIES:
                if_bad = self._log_joint_if_bad(if_healthy, jobs, severity)
                log_ratios[severity] += log_sum_exp(if_bad) - marginal_if_healthy
        return log_mean_exp(list(log_ratios.values()))

    def _count_jobs(self, attempts: Iterable[Attempt]) -> Counter[_JobCounts]:
        """Returns how many of the attempts' jobs have the same counts, and thus the same likelihood."""
        jobs: Counter[_JobCounts] = Counter()
        for job, attempts_of_job in group_attempts(attempts, attrgetter("job")).items():
            counts = Counts.of(attempts_of_job)
            jobs[_JobCounts(self._retried_jobs.get(job, counts), counts)] += 1
        return jobs

    def _log_joint_if_healthy(self, family: int) -> list[float]:
        """Returns log P(rate, all of the family's results) for each of its possible rates, if no device is bad."""
        if family not in self._healthy_cache:
            log_joint = [math.log(prior) for prior in _FAMILY_ODDS_PRIOR.values()]
            log_joint.append(math.log(_BROKEN_FAMILY_PRIOR))
            for counts, job_count in self._count_jobs(self._attempts_by_family[family]).items():
                for index, job_term in enumerate(_job_log_likelihoods(self._prior, counts, 0)):
                    log_joint[index] += job_count * job_term
            self._healthy_cache[family] = log_joint
        return self._healthy_cache[family]

    def _log_joint_if_bad(self, if_healthy: list[float], jobs: Counter[_JobCounts], severity: float) -> list[float]:
        """Returns the same for a bad device. Only the terms of `jobs`, which ran on the device, need replacing."""
        log_joint = if_healthy.copy()
        for counts, job_count in jobs.items():
            bad_terms = _job_log_likelihoods(self._prior, counts, severity)
            healthy_terms = _job_log_likelihoods(self._prior, counts, 0)
            for index, bad_term in enumerate(bad_terms):
                log_joint[index] += job_count * (bad_term - healthy_terms[index])
        return log_joint


def _possible_family_rates(fleet_rate: float) -> list[float]:
    """Returns the failure rate for each multiple in `_FAMILY_ODDS_PRIOR`, and then that of a broken family."""
    rates = [multiple * fleet_rate / (multiple * fleet_rate + 1 - fleet_rate) for multiple in _FAMILY_ODDS_PRIOR]
    return [*rates, _BROKEN_RATE]


@lru_cache(maxsize=4096)  # Jobs have few attempts, so the same few counts come up again and again.
def _job_log_likelihoods(prior: FleetPrior, counts: _JobCounts, severity: float) -> list[float]:
    """Returns the log-likelihood of one job's results for each possible rate of its family.

    Each is a mixture of two cases: the job is faulty, or it fails at the family's rate.
    """
    elsewhere = counts.everywhere.subtract(counts.on_device)

    def log_likelihood_at(rate: float) -> float:
        return log_likelihood(elsewhere, rate) + log_likelihood(counts.on_device, rate, severity)

    faulty_terms = []
    for rate, rate_prior in _FAULTY_JOB_RATE_PRIOR.items():
        faulty_terms.append(math.log(prior.faulty_job_share * rate_prior) + log_likelihood_at(rate))
    if_faulty = log_sum_exp(faulty_terms)

    log_likelihoods = []
    for rate in _possible_family_rates(prior.failure_rate):
        if_not_faulty = math.log(1 - prior.faulty_job_share) + log_likelihood_at(rate)
        log_likelihoods.append(log_sum_exp((if_faulty, if_not_faulty)))
    return log_likelihoods
