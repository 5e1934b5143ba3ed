"""Which devices make jobs fail. The strongest case is taken first, and the rest are judged without its holds."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

from devledger.api.status import EndedBy
from devledger.devices.identity import display_name, infer_hardware_id
from devledger.history.evidence import Attempt, Case, Evidence
from devledger.history.owners import family_of, without_suffix
from devledger.history.records import UNKNOWN
from devledger.history.tier import Ranking
from devledger.history.trials import MOST_TRIALS, Card, Suspect, Trial

_ODDS = 5
"""A case must be this many times stronger than the number of devices, since any of them could have had bad luck."""
_FEWEST_FAILURES = 3
_CLEAR_LEAD = math.log(2)
_ROUNDS = 12
_TOGETHER_SECONDS = 120


class _Pod(NamedTuple):
    job: int
    started_at: float
    ended_at: float
    node: str
    failed: bool
    family: int
    cards: tuple[int, ...]


@dataclass(slots=True)
class _Device:
    number: int
    node: str
    card: Card
    holds: int = 0
    failed: int = 0
    untold: int = 0
    """Holds that neither succeeded nor failed."""
    repeats: int = 0
    last_failed_at: float | None = None
    case: Case | None = None
    gone: bool = False
    convicted: bool = False
    alike: Sequence["_Device"] = ()
    """The others of which one is bad, where the holds do not tell which."""
    shared: tuple[str, ...] = ()
    """For each of its failures that another device explains, that one's name."""

    @property
    def id(self) -> str:
        return self.card.parent or self.card.id

    @property
    def name(self) -> str:
        return display_name(self.node, self.id)


def rank(trials: Iterable[Trial], most: int | None = MOST_TRIALS) -> Ranking:
    """`trials` come with the latest end first, and are read once."""
    remaining = iter(trials)
    devices, attempts = _read(islice(remaining, most))
    _mark_replaced(devices)
    _judge(devices, attempts)
    rows = sorted(map(_row, devices), key=_worst_first)
    unread = next(remaining, None)
    return Ranking(devices=rows, cut_at=unread and datetime.fromtimestamp(unread.ended_at, UTC))


def _worst_first(row: Suspect) -> tuple[object, ...]:
    return not row.suspect, not row.undecided, -row.score, -row.failed, row.node, row.device


def _hardware_id(node: str, card: Card) -> str:
    """Returns the hardware ID of the card, or of the one that it is a partition of."""
    return infer_hardware_id(node, None, card.parent) if card.parent else card.hardware_id


def _mark_replaced(devices: Iterable[_Device]) -> None:
    """Of the devices that were last held under one name, all but the latest are gone. They come latest first."""
    places = set()
    for device in devices:
        place = device.node, device.card.resource, device.id
        device.gone = place in places
        places.add(place)


def _read(trials: Iterable[Trial]) -> tuple[list[_Device], list[Attempt]]:
    """Numbers stand for names, which would take several times the room."""
    devices: dict[str, _Device] = {}
    families: dict[tuple[str, str], int] = {}
    pods: list[_Pod] = []
    for trial in trials:
        node, held = sys.intern(trial.node), dict[int, _Device]()
        failed = trial.failed and trial.exit_code != 0  # With 0, another container than the device's failed the pod.
        for card in trial.cards:
            if card.id != UNKNOWN:
                key = _hardware_id(node, card)
                device = devices.get(key) or devices.setdefault(key, _Device(len(devices), node, card))
                held[device.number] = device
        telling = trial.ended_by == EndedBy.WORKLOAD
        for device in held.values():
            device.holds += 1
            device.failed += failed
            device.untold += not telling
            if failed and device.last_failed_at is None:
                device.last_failed_at = trial.ended_at
        if held and telling:
            name = trial.owner or without_suffix(trial.pod)
            family = families.setdefault((trial.namespace, family_of(name)), len(families))
            job = hash((trial.namespace, name))
            pods.append(_Pod(job, trial.started_at, trial.ended_at, node, failed, family, tuple(held)))
    pods.sort()
    numbered, attempts = list(devices.values()), list[Attempt]()
    while pods:
        of_job = [pods.pop()]
        while pods and pods[-1].job == of_job[0].job:
            of_job.append(pods.pop())
        attempts += _without_repeats(list(_attempts(of_job)), numbered)
    attempts.sort(key=lambda attempt: (attempt.ended_at, attempt.cards, attempt.failed))
    return numbered, attempts


def _without_repeats(attempts: list[Attempt], devices: Sequence[_Device]) -> Iterable[Attempt]:
    """A job that has never succeeded tells nothing new by failing again on the same devices."""
    if not all(attempt.failed for attempt in attempts):
        return attempts
    once: dict[frozenset[int], Attempt] = {}
    for attempt in attempts:
        if once.setdefault(frozenset(attempt.cards), attempt) is not attempt:
            for card in attempt.cards:
                devices[card].repeats += 1
    return once.values()


def _attempts(pods: Sequence[_Pod]) -> Iterator[Attempt]:
    """A job's pods that ran side by side on several nodes, and ended alike and at once, are one: a card fails them all.

    The latest start comes first.
    """
    waves: list[list[_Pod]] = []
    for pod in pods:
        latest = waves[-1][0].started_at if waves else math.inf
        if latest - pod.started_at > _TOGETHER_SECONDS or pod.ended_at <= latest:
            waves.append([])
        waves[-1].append(pod)
    for wave in waves:
        (job, *_), _, ends, nodes, fates, (family, *_), cards = zip(*wave, strict=True)
        if len(set(nodes)) > 1 and len(set(fates)) == 1 and max(ends) - min(ends) <= _TOGETHER_SECONDS:
            yield Attempt(max(ends), fates[0], job, family, tuple({card for each in cards for card in each}))
        else:
            yield from (Attempt(pod.ended_at, pod.failed, job, family, pod.cards) for pod in wave)


def _judge(devices: Sequence[_Device], attempts: list[Attempt]) -> None:
    bar, left = math.log(_ODDS * max(len(devices), 1)), list(devices)
    for _ in range(_ROUNDS):
        cases = Evidence(attempts).cases(device.number for device in left)
        for device in left:
            device.case = cases[device.number]
        taken = set[int]()
        for number in sorted(cases, key=lambda number: -cases[number].score):
            case = cases[number]
            if case.score < bar:
                break
            beside = Counter(card for attempt in case.failures for card in attempt.cards)
            # One that failed beside a device just taken is judged again in the next round, without those holds.
            if beside[number] >= _FEWEST_FAILURES and taken.isdisjoint(beside):
                close = (card for card, shared in beside.items() if 2 * shared > beside[number] and card in cases)
                group = [devices[card] for card in sorted(close) if cases[card].score > case.score - _CLEAR_LEAD]
                for device in group:
                    device.alike = [other for other in group if other is not device]
                    device.convicted = not device.alike
                    taken.add(device.number)
        if not taken:
            return
        left = [device for device in left if device.number not in taken]
        for attempt in attempts:
            if attempt.failed and (culprits := taken.intersection(attempt.cards)):
                for card in set(attempt.cards) - culprits:
                    devices[card].shared += (devices[min(culprits)].name,)
        attempts = [attempt for attempt in attempts if taken.isdisjoint(attempt.cards)]


def _counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def _words(device: _Device, case: Case) -> Iterator[str]:
    if case.failures:
        jobs = _counted(len({attempt.job for attempt in case.failures}), "job")
        runs = f"{'its last ' * case.recent}{_counted(case.attempts, 'run')}"
        yield f"{len(case.failures)} of {runs} failed, from {jobs};"
        others = sum(case.others)
        yield f"on other devices {case.others.failed / others:.0%} did." if others else "nothing ran without it."
    else:
        yield "No failure counts against it."
    if device.convicted:
        yield "Neither chance nor the jobs themselves explain that."
    elif device.alike:
        names = ", ".join(other.name for other in device.alike)
        yield f"It ran with {names} too often to tell which of them is bad: run jobs on each alone."
    elif case.failures and any(case.others):
        yield "Chance or the jobs themselves can explain that." if case.score > 0 else "That is nothing unusual."
    aside = [f"{_counted(number, 'failure')} beside {name}" for name, number in Counter(device.shared).items()]
    if case.hopeless:
        aside.append(f"{_counted(case.hopeless, 'failure')} of jobs that fail everywhere")
    if device.repeats:
        aside.append(f"{_counted(device.repeats, 'repeated failure')} of jobs that never succeeded")
    if device.untold:
        aside.append(f"{_counted(device.untold, 'hold')} that neither failed nor succeeded")
    if aside:
        yield f"Set aside: {'; '.join(aside)}."


def _row(device: _Device) -> Suspect:
    assert device.case
    card, last = device.card, device.last_failed_at
    return Suspect(
        node=device.node,
        device=device.id,
        hardware_id=_hardware_id(device.node, card),
        gone=device.gone,
        resource=card.resource,
        model=card.model and card.model.partition(" MIG ")[0],
        serial=card.serial,
        holds=device.holds,
        failed=device.failed,
        suspect=device.convicted,
        undecided=bool(device.alike),
        score=round(device.case.score, 1),
        evidence=" ".join(_words(device, device.case)),
        last_failed_at=None if last is None else datetime.fromtimestamp(last, UTC),
    )
