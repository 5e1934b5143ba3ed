"""Ranks devices and nodes by the evidence that they make jobs fail.

1. `runs.py` turns the holds into runs.
2. `expectation.py` estimates how likely each run was to fail on sound hardware.
3. `evidence.py` scores each device and each node by how far its failures exceed that.
4. This module decides which scores make a suspect.

A run fails if any of its hardware is bad, so the neighbours of a bad card score high too, and so does its node. The
search is therefore greedy. It accuses whatever has the highest score, sets its runs aside, and scores the others again.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from devledger.history.evidence import Evidence, evaluate_runs, has_repeated_errors, list_error_occasions
from devledger.history.expectation import estimate_failure_chances
from devledger.history.explanation import Finding, explain
from devledger.history.hardware import Hardware, HardwareRegister
from devledger.history.records import NodeChange
from devledger.history.runs import Run, read_runs
from devledger.history.tier import Ranking
from devledger.history.trials import MAX_TRIALS, Card, Scope, Suspect, Trial

_BAYES_FACTOR_PER_DEVICE = 40
"""A suspect's Bayes factor must reach this number times the number of devices.

That corrects for multiple comparisons. The more devices there are, and the more often their scores change, the likelier
it is that some sound device looks bad at some time.
"""
_BAYES_FACTOR_PER_DEVICE_FOR_SERVICES = 0.5
"""The same if only services failed. A card has few of their pods in a month, so its score rarely changes."""
_LOWEST_BAYES_FACTOR = 30
"""The least that is needed, however small the fleet is."""
_MIN_FAILURES = 3
_TIE_MARGIN = math.log(3)
"""Candidates that failed together are tied unless the Bayes factor of one is at least three times that of the other."""


class _Verdict(NamedTuple):
    """What a row needs of a finding. Unlike the finding, it keeps no runs in memory."""

    hardware: Hardware
    is_suspect: bool
    is_undecided: bool
    score: float
    evidence: str


def rank(trials: Iterable[Trial], error_changes: Iterable[NodeChange] = (), most: int | None = MAX_TRIALS) -> Ranking:
    """Ranks the hardware of the first `most` trials, which are read once.

    `trials` must come in the order of `sort_trials`. `error_changes` are changes of the type `DeviceError`.
    """
    remaining_trials = iter(trials)
    verdicts = _judge_hardware(islice(remaining_trials, most), error_changes)
    rows = _build_rows(verdicts)
    rows.sort(key=_worst_first)

    first_unread = next(remaining_trials, None)
    cut_at = _to_datetime(first_unread.ended_at or first_unread.started_at) if first_unread else None
    return Ranking(devices=rows, cut_at=cut_at)


def _judge_hardware(trials: Iterable[Trial], error_changes: Iterable[NodeChange]) -> list[_Verdict]:
    """Returns a verdict on each device and node. The runs are freed on return, before the rows need memory."""
    register = HardwareRegister()
    runs = read_runs(trials, register)
    for change in error_changes:
        register.add_error(change)
    estimate_failure_chances(runs)

    verdicts = []
    for finding in _Search(register, runs).judge_all():
        is_undecided = bool(finding.tied_group)
        verdicts.append(
            _Verdict(finding.hardware, finding.is_suspect, is_undecided, finding.evidence.score, explain(finding))
        )
    return verdicts


class _Search:
    """The greedy search among one fleet's devices and nodes."""

    def __init__(self, register: HardwareRegister, runs: Sequence[Run]) -> None:
        self._device_count = len(register.devices)
        self._run_count = len(runs)
        self._failure_count = sum(run.failed for run in runs)
        self._findings: dict[Hardware, Finding] = {}

        self._devices_by_node: defaultdict[str, list[Hardware]] = defaultdict(list)
        for device in register.devices.values():
            self._devices_by_node[device.node].append(device)
        # Nothing could tell a node from its only device.
        nodes = [node for node in register.nodes.values() if len(self._devices_by_node[node.node]) > 1]

        self._runs_on: dict[Hardware, list[Run]] = {hardware: [] for hardware in (*register.devices.values(), *nodes)}
        for run in runs:
            for hardware in run.hardware:
                if hardware in self._runs_on:
                    self._runs_on[hardware].append(run)

    def judge_all(self) -> Iterator[Finding]:
        """Yields a finding for each device, the most recently held first, and then for each node."""
        self._accuse([hardware for hardware in self._runs_on if has_repeated_errors(hardware.errors)])

        candidates = self._select_convincing(self._runs_on)
        while candidates:
            culprits = self._find_tied(self._pick_leader(candidates))
            self._accuse(culprits, are_tied=len(culprits) > 1)
            candidates = self._select_convincing(candidates)

        for hardware in self._runs_on:
            yield self._findings.get(hardware) or self._describe(hardware)

    def _evaluate(self, hardware: Hardware, without: Container[Run] = ()) -> Evidence:
        """Scores the runs on the hardware that no suspect explains."""
        runs = [run for run in self._runs_on[hardware] if run.explained_by is None and run not in without]
        evidence = evaluate_runs(runs)
        if len(runs) == self._run_count:
            # Nothing ran without it, so nothing shows that other hardware would have done better.
            return evidence._replace(score=min(evidence.score, 0))
        return evidence

    def _compute_threshold(self, evidence: Evidence) -> float:
        only_services_failed = all(run.is_service for run in evidence.failures)
        per_device = _BAYES_FACTOR_PER_DEVICE_FOR_SERVICES if only_services_failed else _BAYES_FACTOR_PER_DEVICE
        return math.log(max(per_device * self._device_count, _LOWEST_BAYES_FACTOR))

    def _select_convincing(
        self, candidates: Iterable[Hardware], without: Container[Run] = ()
    ) -> dict[Hardware, Evidence]:
        """Returns the candidates against which the evidence is strong enough for an accusation."""
        convincing = {}
        for hardware in candidates:
            evidence = self._evaluate(hardware, without)
            if len(evidence.failures) >= _MIN_FAILURES and evidence.score >= self._compute_threshold(evidence):
                convincing[hardware] = evidence
        return convincing

    def _pick_leader(self, candidates: Mapping[Hardware, Evidence]) -> Hardware:
        """Returns the candidate with the highest score, unless that is a node and a few of its devices fit better.

        Two bad cards make their node score higher than either of them does, so the node is compared with both together.
        """
        leader = _pick_highest(candidates)
        if not leader.is_node:
            return leader

        culprits: list[Hardware] = []
        explained_runs: set[Run] = set()
        joint_score = 0.0
        devices = self._select_convincing(self._devices_by_node[leader.node])
        while devices:
            culprit = _pick_highest(devices)
            joint_score += devices[culprit].score
            if culprits:  # Each further bad device makes this explanation less likely from the start.
                joint_score -= self._compute_threshold(devices[culprit])
            culprits.append(culprit)
            explained_runs.update(self._runs_on[culprit])
            devices = self._select_convincing(devices, without=explained_runs)
        return culprits[0] if joint_score > candidates[leader].score else leader

    def _find_tied(self, leader: Hardware) -> list[Hardware]:
        """Returns the leader, and whatever else took part in most of its failures and scores about as high."""
        evidence = self._evaluate(leader)
        failures = evidence.failures
        shared_failures: Counter[Hardware] = Counter()
        for run in failures:
            shared_failures.update(run.hardware)

        tied = set()
        for hardware, shared_count in shared_failures.items():
            shares_most_failures = hardware in self._runs_on and 2 * shared_count > len(failures)
            if shares_most_failures and abs(self._evaluate(hardware).score - evidence.score) < _TIE_MARGIN:
                tied.add(hardware)

        # Where pods take all of a node's devices at once, the node stands for them. The bad part is in it either way.
        for node in [hardware for hardware in tied if hardware.is_node]:
            if tied.issuperset(self._devices_by_node[node.node]):
                tied.difference_update(self._devices_by_node[node.node])
        return sorted(tied, key=attrgetter("name"))

    def _accuse(self, culprits: Sequence[Hardware], *, are_tied: bool = False) -> None:
        """Records the findings of the culprits, and sets their runs aside."""
        tied_group = culprits if are_tied else ()
        for culprit in culprits:
            self._findings[culprit] = self._describe(culprit)._replace(is_suspect=not are_tied, tied_group=tied_group)
        for culprit in culprits:
            for run in self._runs_on[culprit]:
                run.explained_by = run.explained_by or culprit

    def _describe(self, hardware: Hardware) -> Finding:
        runs = self._runs_on[hardware]
        return Finding(
            hardware,
            self._evaluate(hardware),
            explained_runs=Counter(run.explained_by.name for run in runs if run.explained_by),
            other_runs=self._run_count - len(runs),
            other_failures=self._failure_count - sum(run.failed for run in runs),
        )


def _pick_highest(candidates: Mapping[Hardware, Evidence]) -> Hardware:
    return max(candidates, key=lambda hardware: candidates[hardware].score)


def _build_rows(verdicts: Iterable[_Verdict]) -> list[Suspect]:
    """Returns the rows of the verdicts, in which the most recently held device must come first.

    Of several devices that were last held under the same name, all but the latest have been replaced, and are gone.
    """
    rows = []
    names_seen = set()
    for verdict in verdicts:
        hardware = verdict.hardware
        name = hardware.node, hardware.card and hardware.card.resource, hardware.device_id
        is_accused = verdict.is_suspect or verdict.is_undecided
        if is_accused or (hardware.ended_holds and not hardware.is_node):
            rows.append(_build_row(verdict, gone=name in names_seen))
        names_seen.add(name)
    return rows


def _build_row(verdict: _Verdict, *, gone: bool) -> Suspect:
    hardware = verdict.hardware
    card = hardware.card or Card(id="", hardware_id="", resource="")
    return Suspect(
        scope=Scope.NODE if hardware.is_node else Scope.DEVICE,
        node=hardware.node,
        device=hardware.device_id,
        hardware_id=hardware.hardware_id,
        resource=card.resource,
        gone=gone,
        model=card.model and card.model.partition(" MIG ")[0],  # A MIG device's model is its GPU's, plus a profile.
        serial=card.serial,
        holds=hardware.ended_holds,
        failed=hardware.failed_holds,
        hardware_errors=len(list_error_occasions(hardware.errors)),
        suspect=verdict.is_suspect,
        undecided=verdict.is_undecided,
        score=round(verdict.score, 1),
        evidence=verdict.evidence,
        last_failed_at=None if hardware.last_failed_at is None else _to_datetime(hardware.last_failed_at),
    )


def _worst_first(row: Suspect) -> tuple[object, ...]:
    return not row.suspect, not row.undecided, -row.score, -row.failed, row.node, row.device


def _to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
