"""Turns holds into attempts, which are the observations that the statistics treat as independent.

Holds themselves are not independent, and not all of them say anything about a device:

- A pod that was deleted, evicted or lost neither succeeded nor failed, so it makes no attempt.
- The pods of a distributed job all fail if one device does, so together they make one attempt.
- A job that has never succeeded adds nothing by failing again on the same devices, so such repeats are dropped.

Devices, jobs and families are represented by numbers, because names would take several times the memory.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devledger.api.status import EndedBy
from devledger.devices.identity import display_name, infer_hardware_id
from devledger.history.owners import family_of, strip_generated_suffix
from devledger.history.records import UNKNOWN
from devledger.history.trials import Card, Trial

_SIMULTANEOUS_SECONDS = 120
"""Pods of one job that start or end within this time of each other count as doing so together."""


class Attempt(NamedTuple):
    """One run that succeeded or failed: a pod, or the pods of a job that ran together on several nodes."""

    ended_at: float
    failed: bool
    job: int
    family: int
    """A family is the jobs of one namespace whose names differ only in numbers and hashes."""
    devices: tuple[int, ...]
    """The `DeviceStats.number` of each device that it held."""

    @property
    def size_class(self) -> int:
        """A number that is the same for attempts with 2 or 3 devices, for those with 4 to 7, and so on."""
        return len(self.devices).bit_length()


@dataclass(slots=True)
class DeviceStats:
    """The counts of one physical device's holds. The holds of a partition count for the card that it is a part of."""

    number: int
    """The device's index in the list that `read_trials` returns."""
    hardware_id: str
    node: str
    """The node of its latest hold."""
    card: Card
    """The device as its latest hold describes it."""
    holds: int = 0
    failed_holds: int = 0
    inconclusive_holds: int = 0
    """The holds that neither succeeded nor failed."""
    repeated_failures: int = 0
    """The failures that were dropped as repeats of a job that never succeeded."""
    last_failed_at: float | None = None

    @property
    def id(self) -> str:
        return self.card.parent or self.card.id

    @property
    def name(self) -> str:
        return display_name(self.node, self.id)


class _PodRun(NamedTuple):
    """A pod that succeeded or failed. The order of the fields makes a list sort by job, and then by start."""

    job: int
    started_at: float
    ended_at: float
    node: str
    failed: bool
    family: int
    devices: tuple[int, ...]


def read_trials(trials: Iterable[Trial]) -> tuple[list[DeviceStats], list[Attempt]]:
    """Returns the devices, most recently held first, and the attempts, earliest end first.

    `trials` must come with the latest end first.
    """
    devices, runs = _count_holds(trials)

    # The runs are taken off the list job by job, so that their memory is freed while the attempts are built.
    runs.sort()
    attempts: list[Attempt] = []
    while runs:
        runs_of_job = [runs.pop()]
        while runs and runs[-1].job == runs_of_job[0].job:
            runs_of_job.append(runs.pop())
        attempts_of_job = list(_build_attempts(runs_of_job))
        attempts += _drop_repeated_failures(attempts_of_job, devices)

    attempts.sort(key=lambda attempt: (attempt.ended_at, attempt.devices, attempt.failed))
    return devices, attempts


def group_attempts(attempts: Iterable[Attempt], key: Callable[[Attempt], int]) -> dict[int, list[Attempt]]:
    groups = defaultdict(list)
    for attempt in attempts:
        groups[key(attempt)].append(attempt)
    return groups


def _count_holds(trials: Iterable[Trial]) -> tuple[list[DeviceStats], list[_PodRun]]:
    """Returns each device with its counts, and the pods that succeeded or failed on a known device."""
    devices: dict[str, DeviceStats] = {}
    family_numbers: dict[tuple[str, str], int] = {}
    runs: list[_PodRun] = []
    for trial in trials:
        node = sys.intern(trial.node)  # Every run keeps the name, so all runs of a node share one string.
        held = _register_devices(devices, node, trial.cards)
        # An exit code of 0 means that the pod was failed by another container than the one with the device.
        failed = trial.failed and trial.exit_code != 0
        is_conclusive = trial.ended_by == EndedBy.WORKLOAD

        for device in held.values():
            device.holds += 1
            if not is_conclusive:
                device.inconclusive_holds += 1
            if failed:
                device.failed_holds += 1
                if device.last_failed_at is None:
                    device.last_failed_at = trial.ended_at

        if held and is_conclusive:
            job_name = trial.owner or strip_generated_suffix(trial.pod)
            family = family_numbers.setdefault((trial.namespace, family_of(job_name)), len(family_numbers))
            job = hash((trial.namespace, job_name))  # Jobs are too many for a table of their names.
            runs.append(_PodRun(job, trial.started_at, trial.ended_at, node, failed, family, tuple(held)))
    return list(devices.values()), runs


def _register_devices(devices: dict[str, DeviceStats], node: str, cards: Iterable[Card]) -> dict[int, DeviceStats]:
    """Returns the physical devices behind the cards, by number. It adds new ones to `devices`, by hardware ID."""
    held = {}
    for card in cards:
        if card.id == UNKNOWN:
            continue
        hardware_id = infer_hardware_id(node, None, card.parent) if card.parent else card.hardware_id
        device = devices.get(hardware_id)
        if device is None:
            device = DeviceStats(len(devices), hardware_id, node, card)
            devices[hardware_id] = device
        held[device.number] = device
    return held


def _build_attempts(runs_of_job: Sequence[_PodRun]) -> Iterator[Attempt]:
    """Yields one attempt for each distributed run of a job, and one for each of its other pods."""
    for wave in _split_into_waves(runs_of_job):
        job, family = wave[0].job, wave[0].family
        if _is_distributed_run(wave):
            devices: set[int] = set()
            for run in wave:
                devices.update(run.devices)
            ended_at = max(run.ended_at for run in wave)
            yield Attempt(ended_at, wave[0].failed, job, family, tuple(devices))
        else:
            for run in wave:
                yield Attempt(run.ended_at, run.failed, job, family, run.devices)


def _split_into_waves(runs_of_job: Sequence[_PodRun]) -> list[list[_PodRun]]:
    """Groups the pods that started together and ran at the same time. They must come with the latest start first."""
    waves: list[list[_PodRun]] = []
    wave_started_at = math.inf
    for run in runs_of_job:
        if wave_started_at - run.started_at > _SIMULTANEOUS_SECONDS or run.ended_at <= wave_started_at:
            waves.append([])
            wave_started_at = run.started_at
        waves[-1].append(run)
    return waves


def _is_distributed_run(wave: Sequence[_PodRun]) -> bool:
    """Returns whether the pods ran on several nodes, and ended together and with the same result."""
    if len({run.node for run in wave}) == 1:
        return False
    results = {run.failed for run in wave}
    ends = [run.ended_at for run in wave]
    return len(results) == 1 and max(ends) - min(ends) <= _SIMULTANEOUS_SECONDS


def _drop_repeated_failures(attempts_of_job: list[Attempt], devices: Sequence[DeviceStats]) -> Iterable[Attempt]:
    """Keeps one attempt on each set of devices if the job never succeeded, and counts the rest as repeats."""
    if not all(attempt.failed for attempt in attempts_of_job):
        return attempts_of_job
    attempt_by_devices: dict[frozenset[int], Attempt] = {}
    for attempt in attempts_of_job:
        device_set = frozenset(attempt.devices)
        if device_set in attempt_by_devices:
            for number in attempt.devices:
                devices[number].repeated_failures += 1
        else:
            attempt_by_devices[device_set] = attempt
    return attempt_by_devices.values()
