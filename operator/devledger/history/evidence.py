"""How strongly a card's failures speak against it, as the logarithm of a likelihood ratio.

A bad card is taken to spoil some share of the attempts that would have succeeded. It must stand out in two comparisons,
and the weaker one counts: with the rest of the fleet at the same time, and with the same jobs on other cards.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

_SPOILS = (0.15, 0.3, 0.5, 0.75, 0.95)
"""The shares that a bad card may spoil, each as likely."""
_LOWEST_RATE = 0.02
_ALWAYS = 0.99
_FAMILY_ODDS = {1 / 8: 0.04, 1 / 4: 0.08, 1 / 2: 0.2, 1: 0.45, 2: 0.14, 4: 0.05, 8: 0.02}
"""A family's odds of failing as a multiple of the fleet's, and how likely each is. The remainder fail always."""
_OWN_RATES = {_ALWAYS: 0.7, 0.75: 0.1, 0.5: 0.1, 0.25: 0.1}
"""How often a job fails that has a fault of its own, and how likely each rate is."""
_FEWEST_RECENT = 8
_BAD_THROUGHOUT = 0.8
"""How likely a bad card was so from the first. Else it went bad some doubling of `_FEWEST_RECENT` attempts ago."""


class Attempt(NamedTuple):
    """A pod that succeeded or failed; or the pods of one job on several nodes, which did so together."""

    ended_at: float
    failed: bool
    job: Hashable
    family: Hashable
    """Jobs whose names differ only in numbers and hashes."""
    cards: tuple[int, ...]


class Count(NamedTuple):
    failed: int
    passed: int

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> "Count":
        failed = sum(attempt.failed for attempt in attempts)
        return cls(failed, len(attempts) - failed)


class Case(NamedTuple):
    """What speaks against one card."""

    score: float
    attempts: list[Attempt]
    """Those that the score rests on: all that tell anything, or the latest."""
    recent: bool
    usual: float
    """The share of other attempts that failed meanwhile."""
    hopeless: int
    """How many failures were set aside, since their jobs fail everywhere."""


def _log_sum(logs: Iterable[float]) -> float:
    top = max(logs := list(logs))
    return top + math.log(sum(math.exp(each - top) for each in logs))


def _log_mean(logs: Sequence[float]) -> float:
    return _log_sum(logs) - math.log(len(logs))


def _chance(rate: float, count: Count, spoils: float = 0) -> float:
    passing = (1 - rate) * (1 - spoils)
    return count.failed * math.log(1 - passing) + count.passed * math.log(passing)


def _grouped(attempts: Iterable[Attempt], by: str) -> dict[Hashable, list[Attempt]]:
    groups = defaultdict(list)
    for attempt in attempts:
        groups[getattr(attempt, by)].append(attempt)
    return groups


def _is_hopeless(attempts: Sequence[Attempt]) -> bool:
    """Whether they fail wherever they run. If one card was in every failure, that card may be why."""
    failures = [attempt.cards for attempt in attempts if attempt.failed]
    return len(failures) >= max(3, 0.9 * len(attempts)) and not set(failures[0]).intersection(*failures)


class Evidence:
    def __init__(self, attempts: Sequence[Attempt]) -> None:
        """`attempts` are in the order of their ends."""
        jobs, families = _grouped(attempts, "job"), _grouped(attempts, "family")
        hopeless = {key for groups in (jobs, families) for key, group in groups.items() if _is_hopeless(group)}
        self._telling: list[Attempt] = []
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        self._hopeless: Counter[int] = Counter()
        for attempt in attempts:
            if attempt.job in hopeless or attempt.family in hopeless:
                self._hopeless.update(attempt.cards * attempt.failed)
                continue
            for card in attempt.cards:
                self._places[card].append(len(self._telling))
            self._telling.append(attempt)
        self._failed_before = [0, *accumulate(attempt.failed for attempt in self._telling)]
        self._families = families
        self._jobs = {job: Count.of(group) for job, group in jobs.items()}
        faulty = sum(count.failed > 1 and not count.passed for count in self._jobs.values())
        self._faulty = max(faulty / (len(jobs) + 10), 0.01)
        """The share of jobs that have a fault of their own."""
        usual = _rate(self._failed_before[-1], len(self._telling))
        self._rates = {
            (odds := times * usual / (1 - usual)) / (1 + odds): share for times, share in _FAMILY_ODDS.items()
        }
        self._rates[_ALWAYS] = 1 - sum(_FAMILY_ODDS.values())
        self._job_chances = cache(self._chances_of_job)
        self._family_chances = cache(self._chances_of_family)

    def against(self, card: int) -> Case:
        case = max(self._beside_the_fleet(card), key=lambda case: case.score)
        # Where the quick comparison clears a card, the slow one is spared.
        if case.score > 0:
            weight = self._weight(card, recent=case.recent)
            return case._replace(score=min(case.score, weight + self._beside_the_same_jobs(case.attempts)))
        return case

    def _lengths(self, card: int) -> list[int]:
        """Of the stretches of its latest attempts in which a card may have been bad."""
        return [
            _FEWEST_RECENT << doubled for doubled in range((len(self._places[card]) // _FEWEST_RECENT).bit_length() - 1)
        ]

    def _weight(self, card: int, *, recent: bool) -> float:
        return math.log((1 - _BAD_THROUGHOUT) / len(self._lengths(card)) if recent else _BAD_THROUGHOUT)

    def _beside_the_fleet(self, card: int) -> Iterator[Case]:
        every = self._places[card]
        own = [self._telling[place] for place in every]
        elsewhere = _rate(self._failed_before[-1] - Count.of(own).failed, len(self._telling) - len(own))
        for length in (len(own), *self._lengths(card)):
            attempts, recent = own[-length:], length < len(own)
            count, (first, last) = Count.of(attempts), (every[-length], every[-1] + 1) if own else (0, 0)
            # When all jobs fail for a while, no card is to blame.
            failed = self._failed_before[last] - self._failed_before[first] - count.failed
            usual = max(elsewhere, _rate(failed, last - first - length, elsewhere))
            ratio = _log_mean([_chance(usual, count, spoils) for spoils in _SPOILS]) - _chance(usual, count)
            shown = failed / (last - first - length or 1)
            yield Case(self._weight(card, recent=recent) + ratio, attempts, recent, shown, self._hopeless[card])

    def _beside_the_same_jobs(self, attempts: Sequence[Attempt]) -> float:
        """No family's rate is known, so each is summed out. One that ran nowhere else thus proves little."""
        ratios = [0.0] * len(_SPOILS)
        for family, here in _grouped(attempts, "family").items():
            sound = self._family_chances(family)
            jobs = Counter((self._jobs[job], Count.of(group)) for job, group in _grouped(here, "job").items())
            for place, spoils in enumerate(_SPOILS):
                bad = sound
                for (whole, part), times in jobs.items():
                    changes = zip(bad, self._job_chances(whole, part, spoils), self._job_chances(whole), strict=True)
                    bad = [chance + times * (spoilt - plain) for chance, spoilt, plain in changes]
                ratios[place] += _log_sum(bad) - _log_sum(sound)
        return _log_mean(ratios)

    def _chances_of_job(self, whole: Count, here: Count | None = None, spoils: float = 0) -> list[float]:
        """Of a job's outcomes, at each rate that its family may have, if the card spoils so many of those `here`."""
        here = here or Count(0, 0)
        elsewhere = Count(whole.failed - here.failed, whole.passed - here.passed)

        def at(rate: float) -> float:
            return _chance(rate, elsewhere) + _chance(rate, here, spoils)

        own = _log_sum(math.log(self._faulty * share) + at(rate) for rate, share in _OWN_RATES.items())
        return [_log_sum((own, math.log(1 - self._faulty) + at(rate))) for rate in self._rates]

    def _chances_of_family(self, family: Hashable) -> list[float]:
        """Of its having each rate and the outcomes that it had, among sound cards."""
        chances = [math.log(share) for share in self._rates.values()]
        for count, times in Counter(self._jobs[job] for job in _grouped(self._families[family], "job")).items():
            chances = [chance + times * job for chance, job in zip(chances, self._job_chances(count), strict=True)]
        return chances


def _rate(failed: int, attempts: int, expected: float = 0.1) -> float:
    """Few attempts tell little, so ten at the expected rate are counted with them."""
    return max((failed + 10 * expected) / (attempts + 10), _LOWEST_RATE)
