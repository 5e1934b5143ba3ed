"""Seeded fleets whose jobs fail, by chance, by their own fault, or on a bad card."""

import random
import string
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Literal

from devledger.api.kinds import DeviceHistory, PastHold
from devledger.api.model import Metadata
from devledger.api.status import EndedBy, HeldDevice
from devledger.devices.identity import hardware_id
from devledger.history.outcomes import Ending
from devledger.history.trials import Card, Trial, sort_trials

RESOURCE = "example.com/gpu"
MODEL = "Simulated A100"
CARD_IDS = [f"SIM-{index}" for index in range(8)]
START = datetime(2026, 3, 1, tzinfo=UTC)

_TEAMS = ("vision", "speech", "search", "research")
_TASKS = ("train", "finetune", "eval", "embed", "distill", "render", "sweep", "pretrain", "score", "index")
_FAILURE = Ending("Failed: Error, exit code 1", EndedBy.WORKLOAD, failed=True, exit_code=1)
_SUCCESS = Ending("Succeeded", EndedBy.WORKLOAD, exit_code=0)
_DELETION = Ending("Deleted", EndedBy.USER)
_EVICTION = Ending("Evicted", EndedBy.CLUSTER)
_OUTCOMES = {(ending.ended_by.value, ending.failed): ending for ending in (_FAILURE, _SUCCESS, _DELETION, _EVICTION)}


@cache
def _cards_of(node: str) -> list[Card]:
    hardware_ids = [hardware_id(node, f"path:/dev/sim{index}") for index in range(len(CARD_IDS))]
    return [Card(name, of_card, RESOURCE, model=MODEL) for name, of_card in zip(CARD_IDS, hardware_ids, strict=True)]


@dataclass(frozen=True)
class Shape:
    nodes: int = 8
    holds: int = 100
    """Of each card, roughly."""
    sizes: tuple[int, ...] = (1, 1, 2, 2, 4, 8)
    """How many cards a pod takes, each as likely."""
    naming: Literal["recurring", "owner", "numbered", "ownerless", "unrelated"] = "recurring"
    """A Job's name is its task's with a number; its task's alone; `job-N`; there is no Job; or names tell nothing."""
    broken: float = 0.05
    """The share of tasks that fail wherever they run."""
    retries: int = 0
    """How often a failed pod is tried again, on the same cards in half of the cases."""
    homes: float = 0
    """The share of tasks that keep to one node."""
    flaky: float = 0
    """The share of tasks that fail three times as often as the rest."""
    spread: float = 0
    """The share of tasks that run on 2 to 4 nodes at once, and fail as one."""
    by_size: bool = False
    """Whether each card adds to a job's chance of failing, so that a job of three has the background rate."""
    outage: bool = False
    """Whether nearly all of the last tenth of the jobs fail."""
    bad: int = 1
    """How many cards fail half of their holds."""
    bad_from: float = 0
    """After which share of the time they do."""
    days: float = 30


@dataclass(frozen=True)
class _Task:
    team: str
    name: str
    rate: float
    home: int | None
    nodes: int


class Fleet:
    def __init__(self, shape: Shape, seed: int, start: datetime = START) -> None:
        self._shape, self._start = shape, start.timestamp()
        self._random = random.Random(seed)
        self._background = self._random.uniform(0.05, 0.15)
        every = [(f"node-{node + 1}", card_id) for node in range(shape.nodes) for card_id in CARD_IDS]
        self.bad = set(self._random.sample(every, shape.bad))
        """Each as its node and its ID."""
        tasks = [self._task(number) for number in range(5 * max(shape.nodes, 8))]
        self.trials: list[Trial] = []
        """The latest end first."""
        held, wanted = 0, shape.holds * len(every)
        while held < wanted:
            pods = list(self._job(self._random.choice(tasks), held / wanted))
            held += sum(len(pod.cards) for pod in pods)
            self.trials += pods
        self.trials = sort_trials(self.trials)

    def _word(self, letters: str, length: int) -> str:
        return "".join(self._random.choices(letters, k=length))

    def _task(self, number: int) -> _Task:
        shape, chance = self._shape, self._random.random
        broken = number % round(1 / shape.broken) == 0 if shape.broken else False
        return _Task(
            team=_TEAMS[number % 4],
            name=_TASKS[number // 4] if number < 40 else f"{_TASKS[number % 10]}-{self._word('aeioulmn', 6)}",
            rate=1 if broken else self._background * (3 if chance() < shape.flaky else 1),
            home=self._random.randrange(shape.nodes) if chance() < shape.homes else None,
            nodes=self._random.randint(2, 4) if chance() < shape.spread else 1,
        )

    def _place(self, task: _Task, size: int) -> dict[str, tuple[Card, ...]]:
        nodes = self._random.sample(range(self._shape.nodes), task.nodes)
        if task.home is not None and task.home not in nodes:
            nodes[0] = task.home
        return {f"node-{node + 1}": tuple(self._random.sample(_cards_of(f"node-{node + 1}"), size)) for node in nodes}

    def _job(self, task: _Task, progress: float) -> Iterator[Trial]:
        shape, chance, number = self._shape, self._random.random, len(self.trials)
        names = {"recurring": f"{task.name}-{number}", "numbered": f"job-{number}"}
        name = (
            self._word(string.ascii_lowercase, 9) if shape.naming == "unrelated" else names.get(shape.naming, task.name)
        )
        owner = None if shape.naming in ("ownerless", "unrelated") else f"Job/{name}"
        size, began = self._random.choice(shape.sizes), self._start + int(progress * shape.days * 86400)
        place = self._place(task, size)
        for _ in range(1 + shape.retries):
            own = 1 - (1 - task.rate) ** (size / 3) if shape.by_size else task.rate
            rate = max(own, 0.9 * (shape.outage and progress > 0.9))
            if progress >= shape.bad_from and any(
                (node, card.id) in self.bad for node in place for card in place[node]
            ):
                rate = max(rate, 0.5)
            failed, ended = chance() < rate, began + self._random.randint(300, 7200)
            ending = _FAILURE if failed else _SUCCESS
            if cut_short := chance() < 0.04:
                ending = self._random.choice((_DELETION, _EVICTION))
            for node, cards in place.items():
                pod = f"{name}-{self._word('bcdfghjklmnpqrstvwxz2456789', 5)}"
                yield Trial(
                    node, task.team, pod, owner, began, ended, ending.ended_by, ending.failed, ending.exit_code, cards
                )
            if cut_short or not failed:
                return
            began, place = ended + 10, place if chance() < 0.5 else self._place(task, size)

    def histories(self) -> list[DeviceHistory]:
        """As the nodes' agents would have written them. A card may have several holders at once."""
        holds: defaultdict[str, list[PastHold]] = defaultdict(list)
        for number, trial in enumerate(reversed(self.trials)):
            assert trial.ended_at is not None
            began, ended = (datetime.fromtimestamp(moment, UTC) for moment in (trial.started_at, trial.ended_at))
            hold = PastHold(
                namespace=trial.namespace,
                pod=trial.pod,
                pod_uid=f"00000000-0000-4000-8000-{number:012x}",
                container="main",
                resource=RESOURCE,
                devices=[
                    HeldDevice(id=card.id, hardware_id=card.hardware_id, kubelet_id=card.id, model=card.model)
                    for card in trial.cards
                ],
                started_at=began,
                ended_at=ended,
                owner=trial.owner,
                **_OUTCOMES[trial.ended_by or "", trial.failed]._asdict(),
                labels={"app": trial.pod.partition("-")[0]},
                pod_created_at=began,
                sequence=len(holds[trial.node]) + 1,
            )
            holds[trial.node].append(hold)
        return [
            DeviceHistory(
                metadata=Metadata(name=node),
                holds=holds[node],
                count=len(holds[node]),
                sequence=len(holds[node]),
                copied_labels=["app"],
                complete_since=datetime.fromtimestamp(self._start - 1, UTC),
            )
            for node in sorted(holds)
        ]
