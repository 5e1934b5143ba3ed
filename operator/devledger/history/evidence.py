"""How strongly a card's failures speak against it, as the logarithm of a likelihood ratio.

A bad card is taken to spoil some share of the attempts that would have succeeded. It must stand out in two comparisons,
and the weaker one counts: with the rest of the fleet at the same time, and with the same jobs on other cards.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

_SPOILS = (0.15, 0.3, 0.5, 0.75, 0.95)
"""The shares that a bad card may spoil, each as likely."""
_LOWEST_RATE = 0.02
_ALWAYS = 0.99
_FAMILY_ODDS = {1 / 8: 0.05, 1 / 4: 0.12, 1 / 2: 0.28, 1: 0.39, 2: 0.1, 4: 0.04, 8: 0.01}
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
    job: int
    family: int
    """Jobs whose names differ only in numbers and hashes."""
    cards: tuple[int, ...]

    @property
    def size(self) -> int:
        """The same for 2 or 3 cards, for 4 to 7, and so on."""
        return len(self.cards).bit_length()


class Count(NamedTuple):
    failed: int
    passed: int

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> "Count":
        failed = sum(attempt.failed for attempt in attempts)
        return cls(failed, len(attempts) - failed)

    def without(self, part: "Count") -> "Count":
        return Count(self.failed - part.failed, self.passed - part.passed)


class Case(NamedTuple):
    """What speaks against one card."""

    score: float
    attempts: int
    """How many the score rests on: all that tell anything, or else the most `recent`."""
    recent: bool
    failures: list[Attempt]
    others: Count
    """The attempts on other cards meanwhile; if there were none, at any time."""
    hopeless: int
    """How many failures were set aside, since their jobs fail everywhere."""


class _Prior(NamedTuple):
    usual: float
    """The fleet's rate of failure."""
    faulty: float
    """The share of jobs that have a fault of their own."""


def _log_sum(logs: Iterable[float]) -> float:
    top = max(logs := list(logs))
    return top + math.log(sum(math.exp(each - top) for each in logs))


def _log_mean(logs: Sequence[float]) -> float:
    return _log_sum(logs) - math.log(len(logs))


def _chance(rate: float, count: Count, spoils: float = 0) -> float:
    passing = (1 - rate) * (1 - spoils)
    return count.failed * math.log(1 - passing) + count.passed * math.log(passing)


def _rate(count: Count, expected: float = 0.1) -> float:
    """Few attempts tell little, so ten at the expected rate are counted with them."""
    return max((count.failed + 10 * expected) / (sum(count) + 10), _LOWEST_RATE)


@lru_cache(maxsize=4096)
def _chances_of_job(prior: _Prior, whole: Count, here: Count, spoils: float) -> list[float]:
    """Of a job's outcomes, at each rate that its family may have, if the card spoils so many of those `here`."""

    def at(rate: float) -> float:
        return _chance(rate, whole.without(here)) + _chance(rate, here, spoils)

    own = _log_sum(math.log(prior.faulty * share) + at(rate) for rate, share in _OWN_RATES.items())
    rates = (times * prior.usual / (times * prior.usual + 1 - prior.usual) for times in _FAMILY_ODDS)
    return [_log_sum((own, math.log(1 - prior.faulty) + at(rate))) for rate in (*rates, _ALWAYS)]


def _grouped(attempts: Iterable[Attempt], by: str) -> dict[int, list[Attempt]]:
    groups = defaultdict(list)
    for attempt in attempts:
        groups[getattr(attempt, by)].append(attempt)
    return groups


def _hopeless(groups: Mapping[int, Sequence[Attempt]]) -> set[int]:
    """Those that fail wherever they run. If one card was in every failure, that card may be why."""
    failures = ((key, [attempt.cards for attempt in group if attempt.failed]) for key, group in groups.items())
    return {
        key
        for key, cards in failures
        if len(cards) >= max(3, 0.9 * len(groups[key])) and not set(cards[0]).intersection(*cards)
    }


class Evidence:
    def __init__(self, attempts: Sequence[Attempt]) -> None:
        """`attempts` are in the order of their ends."""
        # Most jobs have one attempt, and a list for each would be most of the memory.
        tries = Counter(attempt.job for attempt in attempts)
        retried = _grouped((attempt for attempt in attempts if tries[attempt.job] > 1), "job")
        self._families = _grouped(attempts, "family")
        hopeless_jobs, hopeless_families = _hopeless(retried), _hopeless(self._families)
        self._telling: list[Attempt] = []
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        self._hopeless: Counter[int] = Counter()
        for attempt in attempts:
            if attempt.job in hopeless_jobs or attempt.family in hopeless_families:
                self._hopeless.update(attempt.cards * attempt.failed)
                continue
            place = len(self._telling)
            for card in attempt.cards:
                self._places[card].append(place)
            self._telling.append(attempt)
        self._failed_before = [0, *accumulate(attempt.failed for attempt in self._telling)]
        self._sizes = {size: Count.of(group) for size, group in _grouped(self._telling, "size").items()}
        self._retried = {job: Count.of(group) for job, group in retried.items()}
        self._prior = _Prior(
            usual=_rate(self._between(0, len(self._telling))),
            faulty=max(sum(not count.passed for count in self._retried.values()) / (len(tries) + 10), 0.01),
        )
        self._family_chances: dict[int, list[float]] = {}

    def cases(self, cards: Iterable[int]) -> dict[int, Case]:
        return {card: self._against(card) for card in cards}

    def _against(self, card: int) -> Case:
        case = max(self._beside_the_fleet(card), key=lambda case: case.score)
        if not any(case.others):
            return case._replace(score=min(case.score, 0))
        # Where the quick comparison clears a card, the slow one is spared.
        if case.score > 0:
            weight = self._weight(card, recent=case.recent)
            attempts = [self._telling[place] for place in self._places[card][-case.attempts :]]
            return case._replace(score=min(case.score, weight + self._beside_the_same_jobs(attempts)))
        return case

    def _between(self, first: int, end: int) -> Count:
        failed = self._failed_before[end] - self._failed_before[first]
        return Count(failed, end - first - failed)

    def _lengths(self, card: int) -> list[int]:
        """Of the stretches of its latest attempts in which a card may have been bad."""
        return [
            _FEWEST_RECENT << doubled for doubled in range((len(self._places[card]) // _FEWEST_RECENT).bit_length() - 1)
        ]

    def _weight(self, card: int, *, recent: bool) -> float:
        return math.log((1 - _BAD_THROUGHOUT) / len(self._lengths(card)) if recent else _BAD_THROUGHOUT)

    def _elsewhere(self, own: Sequence[Attempt], others: Count) -> float:
        """How often attempts of the same sizes failed on other cards. One with more cards has more ways to fail."""
        overall = _rate(others)
        expected = 0.0
        for size, group in _grouped(own, "size").items():
            expected += len(group) * _rate(self._sizes[size].without(Count.of(group)), overall)
        return expected / len(own) if own else overall

    def _beside_the_fleet(self, card: int) -> Iterator[Case]:
        places = self._places[card]
        own = [self._telling[place] for place in places]
        others = self._between(0, len(self._telling)).without(Count.of(own))
        elsewhere = self._elsewhere(own, others)
        for length in (len(own), *self._lengths(card)):
            failures, recent = [attempt for attempt in own[-length:] if attempt.failed], length < len(own)
            count = Count(len(failures), length - len(failures))
            # When all jobs fail for a while, no card is to blame.
            meanwhile = self._between(places[-length], places[-1] + 1).without(count) if own else others
            usual = max(elsewhere, _rate(meanwhile, elsewhere))
            ratio = _log_mean([_chance(usual, count, spoils) for spoils in _SPOILS]) - _chance(usual, count)
            score = self._weight(card, recent=recent) + ratio
            yield Case(score, length, recent, failures, meanwhile if any(meanwhile) else others, self._hopeless[card])

    def _beside_the_same_jobs(self, attempts: Sequence[Attempt]) -> float:
        """No family's rate is known, so each is summed out. One that ran nowhere else thus proves little."""
        ratios = [0.0] * len(_SPOILS)
        for family, here in _grouped(attempts, "family").items():
            sound, jobs = self._chances_of_family(family), self._jobs(here)
            for place, spoils in enumerate(_SPOILS):
                bad = sound
                for (whole, part), times in jobs.items():
                    spoilt, plain = (_chances_of_job(self._prior, whole, part, each) for each in (spoils, 0))
                    bad = [chance + times * (new - old) for chance, new, old in zip(bad, spoilt, plain, strict=True)]
                ratios[place] += _log_sum(bad) - _log_sum(sound)
        return _log_mean(ratios)

    def _jobs(self, attempts: Iterable[Attempt]) -> Counter[tuple[Count, Count]]:
        """How many jobs have each pair of outcomes: in all, and among these attempts."""
        parts = ((job, Count.of(group)) for job, group in _grouped(attempts, "job").items())
        return Counter((self._retried.get(job, part), part) for job, part in parts)

    def _chances_of_family(self, family: int) -> list[float]:
        """Of its having each rate and the outcomes that it had, among sound cards."""
        if family not in self._family_chances:
            chances = [math.log(share) for share in (*_FAMILY_ODDS.values(), 1 - sum(_FAMILY_ODDS.values()))]
            for (whole, part), times in self._jobs(self._families[family]).items():
                of_job = _chances_of_job(self._prior, whole, part, 0)
                chances = [chance + times * job for chance, job in zip(chances, of_job, strict=True)]
            self._family_chances[family] = chances
        return self._family_chances[family]
