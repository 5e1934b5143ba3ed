"""Seeded fleets on which people work for 30 days, with the habits that make a bad card hard to find.

It is a discrete-event simulation of 64 to 128 cards, each with one holder at a time. About 30% of the runs fail:

- Each script fails now and then by chance, and some scripts do so far more often than others.
- Its user sometimes breaks it. It then fails within minutes on every card, until an edit fixes it.
- After a failure the user tries again within minutes, and usually gets the same cards. Some Jobs first retry by
  themselves, up to their `backoffLimit`.
- Some scripts keep to one node, some are sweeps of independent pods, and some are gangs on several nodes.

A fleet may run Deployments instead. Their containers restart in place, and their pods end only in a rollout.

The pods become assignments as an agent writes them, and `history/merge.py` builds the records from those.
"""

import heapq
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from devledger.api.status import Assignment, EndedBy, HeldDevice
from devledger.devices.identity import hardware_id
from devledger.history.merge import build_records
from devledger.history.outcomes import Ending
from devledger.history.trials import Trial, sort_trials, trial_of

DAYS = 30
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_START = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
_CARDS_PER_NODE = 8

_TEAMS = ("vision", "speech", "search", "research", "robotics", "ads")
_TASKS = ("train", "finetune", "eval", "embed", "distill", "render", "pretrain", "score", "index", "align")
_CARELESS_NAMES = ("test", "tmp", "debug", "gpu", "run", "foo", "exp", "new")
_SUFFIX_CHARACTERS = "bcdfghjklmnpqrstvwxz2456789"

_FAILED = Ending("Failed: Error, exit code 1", EndedBy.WORKLOAD, failed=True, exit_code=1)
_SUCCEEDED = Ending("Succeeded", EndedBy.WORKLOAD, exit_code=0)
_DELETED = Ending("Deleted", EndedBy.USER)
_PREEMPTED = Ending("Preempted", EndedBy.CLUSTER)


@dataclass(frozen=True)
class Habits:
    """What runs on a fleet, and what is wrong with it."""

    workloads: Literal["jobs", "bare pods", "deployments"] = "jobs"
    gang_share: float = 0.1
    """The share of scripts that run on 2 to 4 nodes at once."""
    peers: Literal["fail later", "are deleted"] = "fail later"
    """What happens to the other pods of a gang when one fails."""
    fault: Literal["card", "node"] | None = None
    """What spoils half of its runs."""
    fault_from_day: int = 0


class Slot(NamedTuple):
    """A card, by its place."""

    node: str
    device: str


@dataclass
class _Script:
    team: str
    name: str
    number: int
    cards_per_pod: int
    pods: int
    is_gang: bool
    typical_seconds: float
    failure_rate: float
    home: str | None
    numbers_its_jobs: bool
    """Otherwise its user deletes the Job, and applies it again under the same name."""
    backoff_limit: int
    is_broken: bool = False
    backoffs: int = 0
    """How often the controller has retried its present Job."""
    submissions: int = 0
    retry_on: list[list[Slot]] | None = None
    """The cards of each pod of its last run, if the next run is a retry."""


@dataclass
class _Pod:
    namespace: str
    name: str
    owner: str | None
    slots: list[Slot]
    started_at: float
    ended_at: float
    ending: Ending
    restarted_at: list[float] = field(default_factory=list)


class WorkingFleet:
    def __init__(self, habits: Habits, seed: int) -> None:
        self._habits = habits
        self._random = random.Random(seed)
        self._nodes = [f"node-{number + 1}" for number in range(self._random.randint(8, 16))]
        self._slots = {node: [Slot(node, f"SIM-{index}") for index in range(_CARDS_PER_NODE)] for node in self._nodes}
        self._busy_until: dict[Slot, float] = {}
        self._pods: list[_Pod] = []
        self._ended_trials: dict[int, Trial] = {}

        self.culprit = self._random.choice(self._slots[self._random.choice(self._nodes)])
        """The bad card, or a card of the bad node. It is sound if the fleet has no fault."""
        if habits.workloads == "deployments":
            self._run_deployments()
        else:
            self._run_scripts()

    def read_trials(self, day: int = DAYS) -> list[Trial]:
        """Returns what the ranking is given at the end of that day: the running holds, then the latest end first."""
        now = day * _DAY
        trials = []
        for number, pod in enumerate(self._pods):
            if pod.ended_at <= now:
                if number not in self._ended_trials:
                    self._ended_trials[number] = _build_trial(pod, number, now)
                trials.append(self._ended_trials[number])
            elif pod.started_at <= now:
                trials.append(_build_trial(pod, number, now))
        return sort_trials(trials)

    def _make_word(self, characters: str, length: int) -> str:
        return "".join(self._random.choices(characters, k=length))

    def _happens(self, probability: float) -> bool:
        return self._random.random() < probability

    def _is_spoilt(self, slots: list[Slot], now: float) -> bool:
        """Decides whether the fault spoils a pod that starts on these cards."""
        if self._habits.fault is None or now < self._habits.fault_from_day * _DAY:
            return False
        if self._habits.fault == "node":
            return slots[0].node == self.culprit.node and self._happens(0.5)
        return self.culprit in slots and self._happens(0.5)

    def _list_free_slots(self, node: str, now: float) -> list[Slot]:
        return [slot for slot in self._slots[node] if self._busy_until.get(slot, 0) <= now]

    def _add_pod(self, pod: _Pod) -> None:
        self._pods.append(pod)
        for slot in pod.slots:
            self._busy_until[slot] = pod.ended_at

    def _make_script(self, number: int) -> _Script:
        is_gang = self._happens(self._habits.gang_share)
        if is_gang:
            pods, cards_per_pod = self._random.randint(2, 4), self._random.choice((1, 2, 2, 4))
        elif self._happens(0.1):
            pods, cards_per_pod = self._random.randint(3, 6), 1
        else:
            pods, cards_per_pod = 1, self._random.choice((1, 1, 1, 1, 1, 2, 2, 4))
        return _Script(
            team=self._random.choice(_TEAMS),
            name=self._random.choice(_TASKS),  # So two people of one team may use the same name.
            number=number,
            cards_per_pod=cards_per_pod,
            pods=pods,
            is_gang=is_gang,
            typical_seconds=self._random.uniform(1, 4) * _HOUR,
            failure_rate=self._random.uniform(0.25, 0.45) if self._happens(0.1) else self._random.uniform(0.02, 0.15),
            home=self._random.choice(self._nodes) if pods == 1 and self._happens(0.15) else None,
            numbers_its_jobs=self._happens(0.6),
            backoff_limit=self._random.choice((0, 0, 0, 2, 6)) if pods == 1 and self._habits.workloads == "jobs" else 0,
        )

    def _run_scripts(self) -> None:
        scripts: list[_Script] = []
        while sum(script.pods * script.cards_per_pod for script in scripts) < 1.3 * _CARDS_PER_NODE * len(self._nodes):
            scripts.append(self._make_script(len(scripts)))

        submissions = [(self._random.uniform(0, 6 * _HOUR), number) for number in range(len(scripts))]
        heapq.heapify(submissions)
        while submissions[0][0] < DAYS * _DAY:
            now, number = heapq.heappop(submissions)
            heapq.heappush(submissions, (self._submit(scripts[number], now), number))

    def _submit(self, script: _Script, now: float) -> float:
        """Runs the script once if there is room, and returns when its user submits it next."""
        placement = self._place(script, now)
        if placement is None:
            return now + 20 * _MINUTE
        if script.retry_on is None and not script.is_broken:
            script.is_broken = self._happens(0.07)

        pods = self._start_pods(script, placement, now)
        self._decide_endings(script, pods)
        for pod in pods:
            self._add_pod(pod)

        ended_at = max(pod.ended_at for pod in pods)
        has_failed = any(pod.ending.failed for pod in pods)
        if has_failed and script.backoffs < script.backoff_limit:
            script.retry_on = placement
            script.backoffs += 1
            return ended_at + min(5 * 2.0**script.backoffs, 6 * _MINUTE)

        script.backoffs = 0
        if script.is_broken and self._happens(0.3):
            script.is_broken = False
        if has_failed and self._happens(0.85):
            script.retry_on = placement
            return ended_at + self._random.uniform(1, 15) * _MINUTE
        script.retry_on = None
        return ended_at + self._random.expovariate(1 / (3 * _HOUR))

    def _place(self, script: _Script, now: float) -> list[list[Slot]] | None:
        """Returns the cards of each pod, or None if the pods must wait."""
        if script.retry_on and self._happens(0.8):
            last_slots = [slot for slots in script.retry_on for slot in slots]
            if all(self._busy_until[slot] <= now for slot in last_slots):
                return script.retry_on

        nodes = [script.home] if script.home else self._nodes
        free_slots = {node: self._list_free_slots(node, now) for node in nodes}
        placement = []
        for _ in range(script.pods):
            fitting_nodes = [node for node, slots in free_slots.items() if len(slots) >= script.cards_per_pod]
            if not fitting_nodes:
                return None
            node = self._random.choice(fitting_nodes)
            taken = self._random.sample(free_slots[node], script.cards_per_pod)
            free_slots[node] = [] if script.is_gang else [slot for slot in free_slots[node] if slot not in taken]
            placement.append(taken)
        return placement

    def _start_pods(self, script: _Script, placement: list[list[Slot]], now: float) -> list[_Pod]:
        """Returns the pods of one run, as they would end if nothing went wrong."""
        if not script.backoffs:
            script.submissions += 1
        job = f"{script.name}-v{script.number}"  # No two Jobs of a namespace can have one name at a time.
        if script.numbers_its_jobs:
            job += f"-{script.submissions}"
        seconds = script.typical_seconds * self._random.lognormvariate(0, 0.5)
        pods = []
        for index, slots in enumerate(placement):
            if self._habits.workloads == "jobs":
                prefix = f"{job}-{index}" if script.pods > 1 else job
                name, owner = f"{prefix}-{self._make_word(_SUFFIX_CHARACTERS, 5)}", f"Job/{job}"
            elif self._happens(0.5):
                name, owner = f"{self._random.choice(_CARELESS_NAMES)}{self._random.randrange(100)}", None
            else:
                name, owner = self._make_word(string.ascii_lowercase, 8), None
            own_seconds = seconds if script.is_gang else seconds * self._random.uniform(0.7, 1.3)
            started_at = now + self._random.uniform(0, 20)
            pods.append(_Pod(script.team, name, owner, slots, started_at, started_at + own_seconds, _SUCCEEDED))
        return pods

    def _decide_endings(self, script: _Script, pods: list[_Pod]) -> None:
        failure_rate = script.failure_rate / len(pods) if script.is_gang else script.failure_rate
        for pod in pods:
            if script.is_broken:
                pod.ended_at, pod.ending = pod.started_at + self._random.uniform(0.5, 10) * _MINUTE, _FAILED
            elif self._happens(failure_rate) or self._is_spoilt(pod.slots, pod.started_at):
                pod.ended_at, pod.ending = self._random.uniform(pod.started_at + 30, pod.ended_at), _FAILED

        failed_pods = [pod for pod in pods if pod.ending.failed]
        if script.is_gang and failed_pods:
            first = min(failed_pods, key=lambda pod: pod.ended_at)
            for pod in pods:
                if pod is first:
                    continue
                if self._habits.peers == "fail later":
                    pod.ended_at, pod.ending = first.ended_at + 10 * _MINUTE + self._random.uniform(0, 30), _FAILED
                else:
                    pod.ended_at, pod.ending = first.ended_at + self._random.uniform(5, 40), _DELETED
        elif not failed_pods and self._happens(0.08):
            ending = _DELETED if self._happens(0.75) else _PREEMPTED
            stopped_at = self._random.uniform(pods[0].started_at + 30, min(pod.ended_at for pod in pods))
            for pod in pods:
                pod.ended_at, pod.ending = stopped_at, ending

    def _run_deployments(self) -> None:
        """Fills four fifths of the cards with Deployments, each of which is rolled out every few days."""
        rollouts: list[tuple[float, str, int, float, float]] = []
        cards_left = int(0.8 * _CARDS_PER_NODE * len(self._nodes))
        while cards_left:
            replicas = min(cards_left, self._random.choice((1, 2, 2, 3, 4, 4, 6, 8)))
            cards_left -= replicas
            name = f"{self._random.choice(_TEAMS)}/serve-{self._make_word('aeioulmn', 5)}"
            # One in five leaks memory, and its containers restart all the time.
            restarts_per_day = self._random.uniform(0.5, 4) if self._happens(0.2) else self._random.uniform(0, 0.1)
            rollouts.append((0, name, replicas, restarts_per_day, self._random.uniform(1, 5) * _DAY))

        heapq.heapify(rollouts)
        while rollouts[0][0] < DAYS * _DAY:
            now, name, replicas, restarts_per_day, typical_seconds = heapq.heappop(rollouts)
            if self._happens(0.08):  # The new version crashes on every card, and is soon replaced.
                ended_at = now + self._random.uniform(0.3, 4) * _HOUR
                self._roll_out(name, replicas, now, ended_at, _DAY / (5 * _MINUTE))
            else:
                ended_at = now + typical_seconds * self._random.lognormvariate(0, 0.5)
                self._roll_out(name, replicas, now, ended_at, restarts_per_day)
            heapq.heappush(rollouts, (ended_at, name, replicas, restarts_per_day, typical_seconds))

    def _roll_out(self, deployment: str, replicas: int, now: float, ended_at: float, restarts_per_day: float) -> None:
        namespace, _, name = deployment.partition("/")
        replica_set = f"{name}-{self._make_word(_SUFFIX_CHARACTERS, 10)}"
        free_slots = [slot for node in self._nodes for slot in self._list_free_slots(node, now)]
        for slot in self._random.sample(free_slots, replicas):
            own_restarts_per_day = restarts_per_day
            # A spoilt pod crashes every few hours. So does one pod in 50 on a sound card, as with a poisoned cache.
            if self._is_spoilt([slot], now) or self._happens(0.02):
                own_restarts_per_day += self._random.uniform(2, 12)
            pod_name = f"{replica_set}-{self._make_word(_SUFFIX_CHARACTERS, 5)}"
            pod = _Pod(namespace, pod_name, f"ReplicaSet/{replica_set}", [slot], now, ended_at, _DELETED)
            pod.restarted_at = list(self._draw_times(now, ended_at, own_restarts_per_day))
            if pod.restarted_at and ended_at - pod.restarted_at[-1] < 5 * _MINUTE:
                pod.ending = _FAILED  # It is deleted in CrashLoopBackOff.
            self._add_pod(pod)

    def _draw_times(self, start: float, end: float, per_day: float) -> Iterator[float]:
        """Yields the times of a Poisson process."""
        time = start + self._random.expovariate(per_day / _DAY)
        while time < end:
            yield time
            time += self._random.expovariate(per_day / _DAY)


def _to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(_START + int(seconds), UTC)


def _build_trial(pod: _Pod, number: int, now: float) -> Trial:
    """Returns the pod as the ranking gets it at that time, by way of an assignment and a record."""
    devices = []
    for node, device in pod.slots:
        devices.append(HeldDevice(id=device, kubelet_id=device, hardware_id=hardware_id(node, f"path:/dev/{device}")))
    restarts = sum(time <= now for time in pod.restarted_at)
    assignment = Assignment(
        namespace=pod.namespace,
        pod=pod.name,
        pod_uid=f"00000000-0000-4000-8000-{number:012x}",
        container="main",
        resource="example.com/gpu",
        devices=devices,
        owner=pod.owner,
        started_at=_to_datetime(pod.started_at),
        pod_created_at=_to_datetime(pod.started_at),
        restarts=restarts,
    )
    if pod.ended_at <= now:
        assignment = assignment.replace(ended_at=_to_datetime(pod.ended_at), **pod.ending._asdict())
    if restarts:
        assignment = assignment.replace(exit_code=1)
    (record,) = build_records(pod.slots[0].node, [assignment])
    return trial_of(record)
