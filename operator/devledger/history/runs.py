"""Turns holds into runs. A run is one chance for the hardware to make something fail.

Counting pods would mislead, in three ways. Each has a step here:

1. The pods of a Deployment do not end when they crash. So a pod has also failed if it restarted far more often than
   the other pods of its owner.
2. The pods of a gang all go down if one does. So they are merged into one run.
3. A user with a broken script tries again and again, usually on the same card. So retries are set aside.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple, TypeVar

from devledger.api.status import EndedBy
from devledger.history.errors import was_disturbed_around
from devledger.history.hardware import Hardware, HardwareRegister, has_failed, was_interrupted
from devledger.history.owners import family_of, strip_generated_suffix
from devledger.history.trials import Trial

Key = TypeVar("Key", bound=Hashable)

_MINUTE = 60
_HOUR = 3600

_MIN_HOURS_OF_RECURRING_NAME = 4
"""A name identifies a workload only if pods of that name have started in this many different hours."""

_SERVICE_KINDS = ("ReplicaSet/", "StatefulSet/", "DaemonSet/", "ReplicationController/")
_MIN_UNUSUAL_RESTARTS = 2
_UNUSUAL_RESTART_FACTOR = 2
"""A pod's restarts are unusual if they reach this multiple of its siblings', plus `_MIN_UNUSUAL_RESTARTS`."""

_GANG_START_SECONDS = 2 * _MINUTE
_GANG_END_SECONDS = 35 * _MINUTE
"""The peers of a failed pod die when a collective operation times out, which takes 10 or 30 minutes by default."""

_RETRY_SECONDS = _HOUR
_BACKOFF_SECONDS = _MINUTE
"""The Job controller starts its first retries within this time. That is too soon for a person to have fixed the job."""


class Workload(NamedTuple):
    """Runs that are expected to fail alike."""

    namespace: str
    family: str | None = None
    """The jobs' name without numbers and hashes. None stands for all jobs whose names tell nothing."""


@dataclass(slots=True, eq=False)
class Run:
    """One pod, or the pods of a gang."""

    workload: Workload
    job: int
    """A hash of the namespace and the owner, since the names themselves would take several times the memory."""
    hardware: tuple[Hardware, ...]
    """Its devices and their nodes."""
    started_at: float
    ended_at: float
    failed: bool
    succeeded: bool
    """A run that was deleted or still runs has not succeeded, but counts as one that the hardware did not spoil."""
    restarts: int
    has_owner: bool
    is_service: bool
    follows_failure: bool = False
    """Whether its submitter's previous run on one of its devices had just failed."""
    failure_chance: float = 0
    """How likely it was to fail on sound hardware. `expectation.py` sets it."""
    explained_by: Hardware | None = None
    """The suspect that it ran on. `suspects.py` sets it."""

    @property
    def submitter(self) -> Workload:
        """The best guess at who started it. People name a bare pod anew each time, so only its namespace tells."""
        return self.workload if self.has_owner else Workload(self.workload.namespace)


def read_runs(trials: Iterable[Trial], register: HardwareRegister) -> list[Run]:
    """Returns the runs, the earliest start first. It adds every trial to the register."""
    pods = _read_pods(trials, register)
    pods.sort(key=_order_of_runs)
    _pool_names_that_do_not_recur(pods)
    pods = _judge_restarts(pods)

    runs: list[Run] = []
    for pods_of_submitter in group_runs(pods, attrgetter("submitter")).values():
        runs += _drop_retries(list(_merge_gangs(pods_of_submitter)))
    runs.sort(key=_order_of_runs)
    return runs


def group_runs(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def _order_of_runs(run: Run) -> tuple[object, ...]:
    """Times are whole seconds, so ties are common. The names break them, which makes every tier's order the same."""
    first_device = run.hardware[0]
    return run.started_at, run.ended_at, first_device.hardware_id, run.failed


def _read_pods(trials: Iterable[Trial], register: HardwareRegister) -> list[Run]:
    """Returns a run for each pod that really had a known device and was neither interrupted nor disturbed."""
    pods = []
    workloads: dict[Workload, Workload] = {}  # The runs of a workload share one object, which saves memory.
    latest_time = 0.0
    for trial in trials:
        latest_time = max(latest_time, trial.ended_at or trial.started_at)
        hardware = register.add(trial)
        if not hardware or trial.lacks_files or was_interrupted(trial) or _was_disturbed(trial):
            continue

        job_name = trial.owner or strip_generated_suffix(trial.pod)
        workload = Workload(trial.namespace, family_of(job_name))
        is_service = job_name.startswith(_SERVICE_KINDS)
        pod = Run(
            workload=workloads.setdefault(workload, workload),
            job=hash((trial.namespace, job_name)),
            hardware=hardware,
            started_at=trial.started_at,
            ended_at=math.inf if trial.ended_at is None else trial.ended_at,
            # Whether a service's pod was down just when it was deleted is a matter of luck. Its restarts tell more.
            failed=has_failed(trial) and not is_service,
            succeeded=trial.ended_by == EndedBy.WORKLOAD and not trial.failed,
            restarts=trial.restarts,
            has_owner=trial.owner is not None,
            is_service=is_service,
        )
        pods.append(pod)

    for pod in pods:
        pod.ended_at = min(pod.ended_at, latest_time)  # A running pod has lasted at least until then.
    return pods


def _was_disturbed(trial: Trial) -> bool:
    """A pod that had to share its device with a stranger says nothing about the device, however it ended."""
    return was_disturbed_around(trial.disturbances, None if trial.restarts else trial.ended_at)


def _pool_names_that_do_not_recur(pods: Iterable[Run]) -> None:
    """Moves the pods of one-off names to their namespace's workload, which has enough runs to learn from."""
    for workload, pods_of_workload in group_runs(pods, attrgetter("workload")).items():
        start_hours = {pod.started_at // _HOUR for pod in pods_of_workload}
        if len(start_hours) < _MIN_HOURS_OF_RECURRING_NAME:
            pool = Workload(workload.namespace)
            for pod in pods_of_workload:
                pod.workload = pool


def _judge_restarts(pods: Sequence[Run]) -> list[Run]:
    """Marks the pods that restarted unusually often as failed, and returns the pods that say something.

    A service's pod that kept restarting as its siblings did says nothing, since a fault would not have shown in it.
    """
    restarting_jobs = {pod.job for pod in pods if pod.restarts >= _MIN_UNUSUAL_RESTARTS}
    restarting_pods = [pod for pod in pods if pod.job in restarting_jobs]
    silent_pods = set()
    for pods_of_job in group_runs(restarting_pods, attrgetter("job")).values():
        total_restarts = sum(pod.restarts for pod in pods_of_job)
        total_seconds = sum(pod.ended_at - pod.started_at for pod in pods_of_job)
        for pod in pods_of_job:
            seconds = pod.ended_at - pod.started_at
            usual_restarts = 0.0
            if len(pods_of_job) > 1:
                # The extra restart keeps siblings that have only just started from seeming flawless.
                usual_restarts = (total_restarts - pod.restarts + 1) * seconds / max(total_seconds - seconds, 1)
            if pod.restarts >= _MIN_UNUSUAL_RESTARTS + _UNUSUAL_RESTART_FACTOR * usual_restarts:
                pod.failed = True
            elif pod.is_service and pod.restarts >= _MIN_UNUSUAL_RESTARTS:
                silent_pods.add(pod)
    return [pod for pod in pods if pod not in silent_pods]


def _merge_gangs(pods: Sequence[Run]) -> Iterator[Run]:
    """Yields one run for each gang among one submitter's pods, and the other pods as they are."""
    for wave in _split_into_waves(pods):
        if not _is_gang(wave):
            yield from wave
            continue
        hardware: list[Hardware] = []
        for pod in wave:
            hardware += pod.hardware
        yield replace(
            wave[0],
            hardware=tuple(dict.fromkeys(hardware)),
            ended_at=max(pod.ended_at for pod in wave),
            failed=any(pod.failed for pod in wave),
        )


def _split_into_waves(pods: Sequence[Run]) -> Iterator[list[Run]]:
    """Groups the pods that started together and ran at the same time. They must come with the earliest start first."""
    wave = [pods[0]]
    for pod in pods[1:]:
        first = wave[0]
        if pod.started_at - first.started_at > _GANG_START_SECONDS or pod.started_at >= first.ended_at:
            yield wave
            wave = []
        wave.append(pod)
    yield wave


def _is_gang(wave: Sequence[Run]) -> bool:
    """Returns whether the pods shared one fate. If one succeeded while another failed, they were independent."""
    if len(wave) == 1 or any(pod.is_service for pod in wave):
        return False
    if any(pod.failed for pod in wave) and any(pod.succeeded for pod in wave):
        return False
    ends = [pod.ended_at for pod in wave]
    return max(ends) - min(ends) <= _GANG_END_SECONDS


def _drop_retries(runs: Sequence[Run]) -> Iterator[Run]:
    """Yields one submitter's runs, except those that directly follow its failure on the same device within an hour.

    Such a run is kept if its job worked on other devices at that time. The script was then not broken, and the device
    may be a dead one that takes pod after pod.
    """
    successes_by_job = group_runs([run for run in runs if run.succeeded], attrgetter("job"))
    previous_runs: dict[Hardware, Run] = {}
    for run in runs:
        devices = [hardware for hardware in run.hardware if not hardware.is_node]
        for device in devices:
            previous = previous_runs.get(device)
            if previous and previous.failed and run.started_at - previous.ended_at <= _RETRY_SECONDS:
                run.follows_failure = not run.is_service
            previous_runs[device] = run

        if run.follows_failure and not _job_worked_elsewhere(run, devices, successes_by_job.get(run.job, ())):
            for hardware in run.hardware:
                hardware.retries += 1
        else:
            yield run


def _job_worked_elsewhere(run: Run, devices: Iterable[Hardware], successes_of_job: Sequence[Run]) -> bool:
    """Returns whether the job's latest success ran on other devices, during the run or straight before or after it."""
    started_count = bisect_right(successes_of_job, run.ended_at + _BACKOFF_SECONDS, key=attrgetter("started_at"))
    if started_count == 0:
        return False
    success = successes_of_job[started_count - 1]
    return success.ended_at >= run.started_at - _BACKOFF_SECONDS and set(devices).isdisjoint(success.hardware)
